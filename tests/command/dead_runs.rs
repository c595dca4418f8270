//! A run that has learned nothing, or has made its model worse, must not pass for a success.

use super::resume::checkpoints;
use super::*;

const SMALL: &str = "--device cpu --data text.txt --layers 1 --heads 2 --width 32 --context 16 --batch 4 --sample 0";

fn report(run: &Run) -> String {
    String::from_utf8(run.read("report.html")).unwrap()
}

#[test]
fn a_diverged_run_fails_saves_no_model_and_gives_the_cure_of_its_finding() {
    let place = Place::new();
    for (i, (flags, reason, cure)) in [
        ("--lr 10 --steps 100", "loss rose from", "learning rate"),
        ("--lr 100 --steps 60", "diverged", "learning rate"),
        // Only the last update is deadly, and no validation sees it.
        ("--lr 1e30 --steps 1 --val-fraction 0", "not finite", "learning rate"),
        ("--precision fp16 --loss-scale 2^30 --steps 40", "every step", "lower the loss scale"),
        ("--precision e2m1 --steps 4", "not finite", "FP32"),
        (
            "--precision fp16 --loss-scale 2^30 --steps 60",
            "50 steps in a row",
            "lower the loss scale",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let run = place.fails(&format!("train {SMALL} {flags}"), &i.to_string());
        let summary = run.summary();
        let error = summary["error"].as_str().unwrap();
        assert!(error.contains(reason) && error.contains(cure), "{flags}: {error}");
        assert!(summary["status"] == "failed" && !run.0.join("model").exists());
        assert!(!report(&run).contains("None."), "{flags}");
        let blames_rate = ["learning rate", "--lr"].iter().any(|x| said(&run.1).contains(x));
        assert_eq!(blames_rate, cure == "learning rate", "{flags}: {}", said(&run.1));
    }
}

#[test]
fn a_run_that_only_ends_worse_than_it_began_succeeds_with_a_finding() {
    let place = Place::new();
    let base = place.run(&format!("train {SMALL} --steps 300 --lr 0.01"));
    assert!(base.summary()["findings"] == serde_json::json!([]) && report(&base).contains("None."));
    // The decay shrinks the weights faster than their gradients restore them.
    let worse = place.run(
        "train --device cpu --data text.txt --sample 0 --from runs/0001 --steps 40 --lr 1e-4 --weight-decay 100",
    );
    assert_eq!(worse.summary()["findings"][0]["fault"], "worse_than_start");
    assert!(worse.summary()["status"] == "finished" && said(&worse.1).contains("above its start"));
}

#[test]
fn a_blow_up_after_a_resume_spares_the_model_and_the_last_healthy_checkpoint() {
    let place = Place::new();
    // The rate keeps rising, and is ruinous after a few hundred steps.
    let line =
        format!("train {SMALL} --schedule constant --warmup 10000 --lr 200 --checkpoint-every 3");
    let good = Run(place.path("run"), place.run(&format!("{line} --steps 3 --out run")).1);
    let model = contents(&good.0.join("model"));
    let dead = place.fails(&format!("{line} --steps 300 --resume"), "run");
    assert!(contents(&good.0.join("model")) == model);
    let kept = checkpoints(&dead.0);
    assert!(kept.last().unwrap().ends_with("step-00000300"), "{kept:?}");
    assert!(said(&dead.1).contains(kept[kept.len() - 3].file_name().unwrap().to_str().unwrap()));
    let start = dead.column("loss")[0];
    assert!(place.loss(kept[0].to_str().unwrap(), "text.txt") < 1.5 * start);
    place.fails(&format!("{line} --steps 300 --resume"), "run");
    assert_eq!(checkpoints(&dead.0), kept);
}

#[test]
fn dead_weights_are_never_called_healthy_and_replace_no_model() {
    let place = Place::new();
    let line = format!("train {SMALL} --lr 100 --warmup 0 --steps 20 --checkpoint-every 1");
    assert!(!said(&place.fails(&line, "first").1).contains("healthy"));
    // The weight decay makes the weights grow from step 1,000 on, and the run ends before they overflow.
    let line =
        format!("train {SMALL} --schedule constant --warmup 2000 --lr 2e-3 --weight-decay 2000");
    place.run(&format!("{line} --steps 20 --out late"));
    let model = contents(&place.path("late/model"));
    let words = said(&place.fails(&format!("{line} --steps 1090 --resume"), "late").1);
    assert!(words.contains("blew up in its last steps"), "{words}");
    assert!(contents(&place.path("late/model")) == model);
}

#[test]
fn a_run_that_learns_nothing_or_overflows_only_in_validation_says_why() {
    let place = Place::new();
    let flushed =
        place.run(&format!("train {SMALL} --precision fp16 --loss-scale 2^-30 --steps 5"));
    assert_eq!(flushed.summary()["findings"][0]["fault"], "no_update");
    let mut failed = 0;
    for seed in 1..=8 {
        let output = place.halfstep(&format!(
            "train {SMALL} --precision e2m1 --steps 1 --val-fraction 0.9 --seed {seed}"
        ));
        let words = said(&output);
        failed += usize::from(!output.status.success());
        assert!(words.contains("Cure: ") && !words.contains("learning rate"), "{words}");
    }
    assert!(failed > 0);
}

#[test]
fn a_sweep_fails_only_if_every_run_does() {
    let place = Place::new();
    let all = place.fails(&format!("sweep {SMALL} --steps 60 --set lr=10,100"), "all");
    assert!(all.summary()["status"] == "failed" && report(&all).contains("diverged"));
    let table = place.json(&format!("sweep {SMALL} --steps 60 --set lr=0.01,10"));
    assert!(table["variants"][0]["loss"].is_number() && table["variants"][1]["loss"].is_null());
}

#[test]
fn compare_pairs_its_seeds() {
    let place = Place::new();
    let table =
        place.json(&format!("compare {SMALL} --steps 30 --lr 0.03 --precision e5m2 --seeds 3"));
    let loss = |variant: usize, seed: usize| {
        table["variants"][variant]["runs"][seed]["loss"].as_f64().unwrap()
    };
    let mut differences = [0, 1, 2].map(|seed| loss(1, seed) - loss(0, seed));
    assert_eq!(table["variants"][1]["from_fp32"], differences.iter().sum::<f64>() / 3.0);
    differences.sort_by(f64::total_cmp);
    assert_eq!(
        table["variants"][1]["from_fp32_range"],
        serde_json::json!([differences[0], differences[2]])
    );
}

#[test]
#[cfg(unix)]
fn text_in_memory_is_never_blamed_for_a_wait() {
    let place = Place::new();
    // Three runs keep the machine busy, so the loaders' threads often have to wait for their turn.
    let train =
        format!("\"$0\" train {MICRO} --device cpu --data text.txt --steps 9999999 --threads 2");
    let output = place.shell(&format!(
        "for i in 1 2 3; do {train} --out $i & all=\"$all $!\"; done; until [ -s 1/metrics.jsonl -a -s 2/metrics.jsonl -a -s 3/metrics.jsonl ]; do sleep 0.1; done; sleep 4; kill $all; wait"
    ));
    for out in ["1", "2", "3"] {
        let summary = Run(place.path(out), output.clone()).summary();
        let findings = summary["findings"].as_array().unwrap();
        assert!(findings.iter().all(|x| x["fault"] != "data_wait"), "{findings:?}");
    }
}
