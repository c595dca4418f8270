//! What decoding asks of a GPU, by the simulator's counts.

use super::*;

/// The simulator's log of `generate` with these flags.
fn generated(place: &Place, flags: &str) -> Vec<Value> {
    place.write("counts", "");
    let line = "HALFSTEP_POOL=cached HALFSTEP_SIM_COUNTS=counts generate --from base/model";
    place.run(&format!("{line} --device cuda --precision fp16 {flags}"));
    instruments::counted(place)
}

#[test]
fn a_warm_token_is_one_upload_one_graph_and_one_read_back_of_its_id() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    place.train("--out base --context 16");
    let log = generated(&place, "--prompt t --prompt q --max-tokens 8 --top-k 9 --top-p 0.9");
    let calls: Vec<_> = log.iter().filter(|line| line["call"].is_string()).collect();
    // Two steps read the prompts, one runs plainly, and one is recorded.
    let first = calls.iter().position(|line| line["call"] == "graph_launch").unwrap();
    assert_eq!(calls[first - 1..].len(), 5 * 3, "{:?}", &calls[first - 1..]);
    for step in calls[first - 1..].chunks(3) {
        assert!(step[0]["call"] == "from_pinned", "{step:?}");
        assert!(step[0]["bytes"].as_u64().unwrap() < 512, "{step:?}");
        assert_eq!(step[1]["call"], "graph_launch");
        assert_eq!(*step[2], serde_json::json!({ "call": "read_back", "bytes": 16 }));
    }
}

#[test]
fn many_rows_share_one_read_of_the_weight_and_grouped_heads_one_of_the_cache() {
    if !has_simulator() {
        return;
    }
    // The weight is 256 × 128 and the cache 2 × 256 × 64, so each takes 64 KiB.
    let log = instruments::counts(
        "bench --precision fp16 --only decode --shape 8x256x128 --shape 1x8x1x256x64",
    );
    for kernel in ["matvec_rows_f16", "paged_attention_f16"] {
        let ran = |line: &&Value| line["kernel"] == kernel && line["call"].is_null();
        let line = log.iter().find(ran).expect(kernel);
        assert!(line["bytes_moved"].as_u64().unwrap() < 2 * 65536, "{line}");
        assert!(line["blocks"].as_u64().unwrap() >= 4 && line["bank_conflicts"] == 0, "{line}");
    }
}
