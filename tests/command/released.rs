//! Runs that the release 9aa2a29 stored go on as they began, though defaults and the reading of data have changed.
//!
//! That release made the fixtures with the flags below. It stopped each run after a few steps, and gave
//! the expected losses in a twin that was not stopped. The base has dropout rates and a start token.

use std::fs;

use approx::assert_abs_diff_eq;

use super::*;

const COMMON: &str = "--device cpu --precision fp32 --sample 0 --batch 2";
const SHAPE: &str = "--layers 1 --heads 2 --width 4 --context 12";

fn released() -> Place {
    let (place, fixture) =
        (Place::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/runs-9aa2a29"));
    for (path, bytes) in contents(&fixture) {
        let copy = place.0.path().join(path.strip_prefix(&fixture).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::write(copy, bytes)).unwrap();
    }
    place
}

#[test]
fn stopped_runs_end_where_their_unbroken_twins_did() {
    let place = released();
    let scratch = format!("{SHAPE} --steps 200 --lr 0.02");
    for (out, flags, want) in [
        ("records", format!("{scratch} --data records.jsonl"), [0.866163, 1.463310]),
        ("json", format!("{scratch} --data text.txt --data records.json"), [1.930890, 1.927128]),
        ("lora", "--from base/model --lora 2 --data records.jsonl".into(), [3.525616, 3.404573]),
    ] {
        // Its checkpoint finds its tokenizer, though the run kept none.
        place.run(&format!("generate --device cpu --prompt the --max-tokens 2 --from {out}"));
        let output = place.run(&format!("train {COMMON} {flags} --resume --out {out}")).1;
        assert!(said(&output).contains("Resuming from"));
        let summary = Run(place.path(out), output).summary();
        let got = ["loss", "val_loss"].map(|key| summary[key].as_f64().unwrap());
        assert_abs_diff_eq!(got[..], want[..], epsilon = 2e-3);
    }
}

#[test]
fn a_finished_run_stays_as_it_is_and_can_be_extended() {
    let place = released();
    let line = format!("train {COMMON} {SHAPE} --data text.txt --lr 0.05 --resume --out base");
    let before = contents(&place.path("base"));
    place.run(&format!("{line} --steps 6"));
    assert!(contents(&place.path("base")) == before);
    for steps in [9, 12] {
        let output = place.run(&format!("{line} --steps {steps}")).1;
        assert_eq!(Run(place.path("base"), output).metrics().len(), steps);
    }
}

#[test]
fn an_interrupted_sweep_ends_with_the_table_that_it_would_have_had() {
    let place = released();
    let finished = contents(&place.path("sweep/lr=0.01"));
    let line = format!(
        "sweep {COMMON} --from base/model --data records.jsonl --steps 40 --set lr=0.01,0.02 --resume --out sweep"
    );
    for _ in 0..2 {
        let table = place.json(&line);
        let got = [0, 1].map(|i| table["variants"][i]["loss"].as_f64().unwrap());
        assert_abs_diff_eq!(got[..], [2.595636, 2.251935][..], epsilon = 2e-3);
        assert!(contents(&place.path("sweep/lr=0.01")) == finished);
    }
}
