//! Each generation of GPU, on the simulator.

use super::instruments::{counted, counts};
use super::*;

/// Large enough for Hopper's matmul.
const WIDER: &str = "--layers 1 --heads 2 --width 128 --context 60 --batch 2 --steps 2 --sample 0 --val-fraction 0 --data text.txt --device cuda";

pub fn stderr(run: &Run) -> String {
    String::from_utf8_lossy(&run.1.stderr).into()
}

#[test]
fn every_hopper_kernel_runs_wgmma_and_tma_and_wraps_its_ring_and_its_tiles() {
    if !has_simulator() {
        return;
    }
    let mut seen = std::collections::HashSet::new();
    for op in ["matmul", "deep_matmul", "attention"] {
        let mut log = counts(&format!("HALFSTEP_SIM_GPU=h100 check --only {op}"));
        log.retain(|line| {
            line["blocks"].is_number() && line["kernel"].as_str().unwrap().starts_with("hopper")
        });
        let number = |line: &Value, key: &str| line[key].as_u64().unwrap();
        assert!(log.iter().all(|x| number(x, "wgmma") > 0
            && number(x, "tma_copies") > 0
            && number(x, "bank_conflicts") == 0));
        // A barrier's third phase is the first that repeats a parity. A trial has one block.
        let wraps =
            |x: &&Value| number(x, "barrier_phases") >= if op == "attention" { 2 } else { 3 };
        let wrapped = log.iter().filter(wraps).filter(|x| op == "attention" || x["blocks"] == 2);
        seen.extend(wrapped.map(|line| line["kernel"].as_str().unwrap().to_owned()));
    }
    // Attention has two formats, three sizes and three passes. The library's own test of the matmul
    // runs each of its tiles.
    let count = |op: &str| seen.iter().filter(|name| name.contains(op)).count();
    assert!(count("attention") == 18 && count("matmul") >= 2, "{seen:?}");
}

#[test]
fn every_level_gives_the_same_bits_and_clusters_read_less() {
    if !has_simulator() {
        return;
    }
    let train = |level: &str| {
        let place = Place::new();
        let run = place.run(&format!(
            "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_COUNTS=counts HALFSTEP_KERNELS={level} \
             train {WIDER} --context 128 --steps 1"
        ));
        assert!(stderr(&run).contains(&format!("{level} kernels")), "{}", stderr(&run));
        assert!(!stderr(&run).contains("warning"), "{}", stderr(&run));
        let log = counted(&place);
        (run.bits(), log.iter().filter_map(|line| line["tma_bytes_read"].as_u64()).sum::<u64>())
    };
    let runs = ["hopper", "hopper-clusters", "hopper-stores", "hopper-basic"].map(train);
    assert!(runs.iter().all(|(bits, _)| *bits == runs[0].0));
    assert!(runs[1].1 < runs[2].1, "{} bytes with multicast, {} without", runs[1].1, runs[2].1);
}

#[test]
fn a_kernel_that_fails_its_trial_is_named_and_the_run_is_a_portable_one() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let train =
        |settings: &str| place.run(&format!("HALFSTEP_SIM_GPU=h100 {settings} train {WIDER}"));
    let kernels = |run: &Run| {
        run.summary()["hardware"]["device"]
            .as_str()
            .unwrap()
            .rsplit(", ")
            .next()
            .unwrap()
            .to_owned()
    };
    let (hopper, portable) =
        (train(""), train("HALFSTEP_KERNELS=Portable HALFSTEP_SIM_WRONG=hopper"));
    assert_eq!([&hopper, &portable].map(kernels), ["hopper kernels", "portable kernels"]);
    assert!(!stderr(&hopper).contains("warning") && !stderr(&portable).contains("warning"));
    // In the simulator, wgmma sums as mma does.
    assert!(hopper.bits() == portable.bits());
    for (wrong, named) in [
        ("hopper_matmul", "hopper_matmul_bf16"),
        ("hopper_attention_forward", "hopper_attention"),
        ("hopper_attention_dq", "hopper_attention"),
        ("hopper_attention_dkv", "hopper_attention"),
    ] {
        let run = train(&format!("HALFSTEP_SIM_WRONG={wrong}"));
        assert!(
            stderr(&run).matches("warning:").count() == 1 && stderr(&run).contains(named),
            "{}",
            stderr(&run)
        );
        assert!(run.bits() == portable.bits() && kernels(&run) == "portable kernels");
    }
    let check = place.halfstep(
        "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_WRONG=hopper check --device cuda --only matmul",
    );
    assert_eq!(check.status.code(), Some(1));
    place.refuses(
        &format!("HALFSTEP_KERNELS=fast train {WIDER}"),
        &["HALFSTEP_KERNELS", "portable"],
    );
}

#[test]
fn attention_fails_its_trial_when_its_tensor_maps_are_refused() {
    if has_simulator() {
        let check = Place::new().halfstep(
            "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_WRONG=cuTensorMapEncodeTiled check --device cuda --only attention",
        );
        let said = String::from_utf8_lossy(&[check.stdout, check.stderr].concat()).into_owned();
        assert_eq!(check.status.code(), Some(1));
        assert!(said.contains("hopper_attention") && said.contains("copy engine"), "{said}");
    }
}

#[test]
fn a_graph_replays_hoppers_kernels() {
    if has_simulator() {
        let log = counts(&format!("HALFSTEP_SIM_GPU=h100 train {WIDER} --steps 4"));
        let replays = log.iter().skip_while(|line| line["call"] != "graph_launch");
        assert!(replays.filter(|line| line["wgmma"].as_u64() > Some(0)).count() > 10);
    }
}

#[test]
fn turing_trains_in_fp16_and_refuses_bf16() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let run = place.run(&format!("HALFSTEP_SIM_GPU=t4 train {WIDER}"));
    assert_eq!(run.summary()["settings"]["precision"], "fp16");
    assert_eq!(run.column("loss_scale")[0], 65536.0);
    let all = place.run(&format!("HALFSTEP_SIM_GPU=t4 compare {WIDER} --json"));
    assert_eq!(all.summary()["variants"].as_array().unwrap().len(), 2);
    for line in [
        "train --precision bf16",
        "train --precision bf16-kahan",
        "train --precision tf32",
        "compare --precisions fp16,bf16",
        "bench --precision bf16",
    ] {
        place.refuses(
            &format!("HALFSTEP_SIM_GPU=t4 {line} --device cuda"),
            &["T4", "Ampere", "use fp16"],
        );
    }
}

#[test]
fn a_newer_card_compiles_the_portable_kernels() {
    if has_simulator() {
        let place = Place::new();
        let run = place.run(&format!("HALFSTEP_SIM_GPU=rtx5090 train {WIDER}"));
        assert!(stderr(&run).contains("sm_120") && stderr(&run).contains("portable kernels"));
    }
}

#[test]
fn bench_times_both_kinds_of_kernel_on_hopper() {
    if has_simulator() {
        let output = Place::new().halfstep("HALFSTEP_SIM_GPU=h100 bench --quick --json --precision bf16 --only attention_grad --device cuda");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            report["rows"][0]["portable"].is_null()
                && report["rows"][1]["portable"].as_f64() > Some(0.0)
        );
    }
}
