//! The commands `bench` and `profile`, and what the simulator counts in a step.

use super::*;

fn json_of(output: &Output) -> Value {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("autocast"), "{errors}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn bench_rows_have_errors_that_their_formats_explain() {
    for device in devices() {
        // On the simulator, each run's copy through the cache takes longer than its kernel.
        let only = if device == "cpu" { "x" } else { "head" };
        let report = json_of(&Place::new().halfstep(&format!(
            "bench --quick --json --precision tf32,bf16 --only {only} --device {device}"
        )));
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.len(), if device == "cpu" { 16 * 3 + 22 * 2 } else { 9 });
        for row in rows {
            let number = |key: &str| row[key].as_f64().unwrap();
            let roundoff = match (row["kernel"].as_str(), row["precision"].as_str()) {
                (Some("adamw_step"), _) | (_, Some("fp32")) => 2f64.powi(-24),
                (_, Some("tf32")) => 2f64.powi(-11),
                _ => 2f64.powi(-8),
            };
            assert!((0.05..16.0).contains(&(number("error") / roundoff)), "{row}");
            assert!(
                ["seconds", "speed_up", "roofline", "gb_per_s"].iter().all(|key| number(key) > 0.0),
                "{row}"
            );
            assert_eq!(row["cublas"].is_number(), report["software"]["cublas"].is_number());
        }
        assert!(device == "cpu" || !has_simulator() || report["software"]["cublas"].is_number());
    }
    Place::new().refuses("bench --only fourier", &["fourier", "matmul"]);
}

#[test]
fn bench_takes_a_shape_for_the_kernels_that_have_as_many_axes() {
    let place = Place::new();
    let rows = |flags: &str| -> Vec<String> {
        let line = format!("bench --device cpu --json --precision fp32 {flags}");
        let report = json_of(&place.halfstep(&line));
        let name = |row: &Value| {
            assert!(row["error"].as_f64().unwrap() < 16.0 * 2f64.powi(-24), "{row}");
            format!("{} {}", row["kernel"].as_str().unwrap(), row["shape"].as_str().unwrap())
        };
        report["rows"].as_array().unwrap().iter().map(name).collect()
    };
    assert_eq!(rows("--shape 3x5x7"), ["matmul 3x5x7", "matmul 3x7x5 dx", "matmul 7x3x5 dw"]);
    assert_eq!(
        rows("--only decode --shape 2x4x2x9x6 --shape 2x5x3"),
        ["decode_attention 2x4x2x9x6", "decode_linear 2x5x3"]
    );
    place.refuses("bench --only attention --shape 4x4", &["2 sizes", "BATCHxHEADSxLENGTHxSIZE"]);
    place.refuses("bench --shape 4x0x4", &["4x0x4"]);
    let output = place.halfstep("bench --device cpu --json --precision fp32 --only decode_attention --shape 1x3x2x16x8 --shape 1x2x2x16x8");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["failures"][0].is_string() && report["rows"][0]["shape"] == "1x2x2x16x8");
}

#[test]
fn profile_counts_each_kind_of_memory_and_keeps_earlier_runs() {
    let place = Place::new();
    place.write("run.toml", "precision = 'bf16'\nsteps = 2");
    for device in devices() {
        let line = format!(
            "profile run.toml --data text.txt --layers 1 --heads 1 --width 8 --context 8 --device {device} --out {device}"
        );
        let report = json_of(&place.halfstep(&format!("{line} --json")));
        let bytes = |kind: &str| report["profile"]["memory"][kind].as_u64().unwrap();
        assert_eq!(
            (report["steps"].as_u64(), bytes("optimizer")),
            (Some(2), 2 * bytes("gradients"))
        );
        assert!((bytes("gradients") + 1..bytes("gradients") * 3 / 2).contains(&bytes("weights")));
        let modules = report["profile"]["modules"].as_array().unwrap();
        assert!(modules.iter().any(|row| row["name"] == "transformer.h.0.mlp.c_proj"));
        assert!(place.path(&format!("{device}/trace.json")).is_file());
        place.refuses(&line, &["already holds"]);
    }
}

/// Runs a command on the simulator, and returns the lines that the simulator logged.
pub fn counts(line: &str) -> Vec<Value> {
    let place = Place::new();
    place.write_tokens("tokens.bin", (0..2000).map(|i| i * 7 % 1021));
    place.run(&format!("HALFSTEP_POOL=cached HALFSTEP_SIM_COUNTS=counts {line} --device cuda"));
    counted(&place)
}

pub fn counted(place: &Place) -> Vec<Value> {
    let text = std::fs::read_to_string(place.path("counts")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_warm_step_is_one_launch_and_one_read_back() {
    if !has_simulator() {
        return;
    }
    let log = counts(
        "train --data tokens.bin --val-fraction 0 --layers 1 --width 16 --heads 1 \
         --context 8 --batch 2 --steps 6 --dropout 0.1 --precision fp16",
    );
    let calls: Vec<_> = log.iter().filter_map(|line| line["call"].as_str()).collect();
    let from = calls.iter().position(|&call| call == "graph_launch").unwrap();
    // Two uploads are the next step's ids and targets, and one is the learning rate with the random
    // stream's offset. None comes from pageable memory, which the simulator logs as `upload`.
    assert!(!calls.contains(&"upload"));
    let step = ["graph_launch", "read_back", "from_pinned", "from_pinned", "from_pinned"];
    let calls: Vec<_> = calls[from..].iter().copied().filter(|&call| call != "pin").collect();
    assert_eq!(calls[..12], step.repeat(3)[..12]);
}

#[test]
fn a_dry_run_lists_the_launches_of_a_real_step() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let card = "HALFSTEP_SIM_GPU=h100 HALFSTEP_TUNE=off";
    let flags = "--device cuda --data text.txt --val-fraction 0 --sample 0 --layers 1 --heads 1 \
                 --width 128 --context 120 --batch 1 --accumulate 2 --steps 3";
    let report = json_of(&place.halfstep(&format!("{card} profile --dry-run --json {flags}")));
    let listed = report["kernels"].as_array().unwrap();
    assert_eq!((report["launches"].as_u64(), place.runs()), (Some(listed.len() as u64), 0));
    assert!(listed.iter().any(|x| x["name"].as_str().unwrap().starts_with("hopper_matmul")));

    place.run(&format!("{card} HALFSTEP_POOL=cached HALFSTEP_SIM_COUNTS=counts train {flags}"));
    let log = counted(&place);
    let ran = log.iter().filter(|line| line["call"].is_null());
    let ran: Vec<_> = ran.map(|line| [&line["kernel"], &line["blocks"]]).collect();
    let step: Vec<_> = listed.iter().map(|launch| [&launch["name"], &launch["blocks"]]).collect();
    // Two steps are compared, so that a list that lacks the start of a step cannot pass.
    assert!(ran.windows(2 * step.len()).any(|two| two == step.repeat(2)), "{ran:?} lacks {step:?}");
    place.refuses("profile --dry-run --device cpu", &["--device cuda"]);
}

#[test]
fn a_gpt2_step_fills_an_h100_with_few_launches_and_bytes() {
    if !has_simulator() {
        return;
    }
    for batch in [4, 24, 64] {
        let report = json_of(&Place::new().halfstep(&format!(
            "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_MULTIPROCESSORS=true \
             profile --dry-run --json --device cuda --model gpt2 --batch {batch}"
        )));
        let number = |of: &Value, key: &str| of[key].as_f64().unwrap();
        // The limit is 12% under the 193.6 GB that release 9aa2a29 moves at batch 64, by the same
        // count.
        assert!(number(&report, "launches") <= 500.0 && number(&report, "bytes") <= 170e9);
        let kernels = report["kernels"].as_array().unwrap();
        let is_large = |x: &&Value| number(x, "flops") > 10e9 || number(x, "bytes") > 50e6;
        let large: Vec<_> = kernels.iter().filter(is_large).collect();
        assert!(large.len() > 50);
        let narrow = large.iter().find(|x| number(x, "blocks") < 100.0);
        assert!(narrow.is_none(), "at batch {batch}: {narrow:?}");
    }
}

#[test]
fn aligned_matmuls_and_attention_move_16_bytes_at_a_time() {
    if !has_simulator() {
        return;
    }
    let log = counts(
        "train --data tokens.bin --val-fraction 0 --layers 1 --width 64 --heads 1 \
         --context 64 --batch 1 --steps 1",
    );
    for op in ["matmul", "attention_mma"] {
        let lines = log
            .iter()
            .filter(|line| line["kernel"].as_str().is_some_and(|name| name.starts_with(op)));
        let [wide, asked] = ["bytes_wide", "bytes_asked"]
            .map(|key| lines.clone().filter_map(|line| line[key].as_f64()).sum::<f64>());
        // The rest is biases, the ragged edge of the logits, and a few numbers for each query.
        assert!(wide / asked > 0.9, "{op}: {wide} of {asked}");
    }
}

#[test]
fn a_warm_step_takes_no_more_memory_from_the_system() {
    let reserved = |steps| {
        let run = format!(
            "HALFSTEP_POOL=cached train --device cpu --data text.txt {MICRO} --val-fraction 0 --steps {steps}"
        );
        let place = Place::new();
        place.run(&run).summary()["reserved_bytes"].as_u64().unwrap()
    };
    // The loader is up to five batches of 1,024 bytes ahead, depending on its timing. One more block
    // in each step would add 10,240.
    assert!(reserved(20).abs_diff(reserved(60)) <= 5 * 1024);
}
