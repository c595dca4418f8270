//! Training with `--optimizer muon`.

use super::*;

const MUON: &str = "--optimizer muon --lr 0.01 --schedule constant --warmup 0";

#[test]
fn muon_keeps_one_moment_for_the_blocks_matrices_and_resumes_to_the_bit() {
    let place = Place::new();
    let whole = place.train(&format!("{MUON} --steps 4 --eval-every 2"));
    let adamw = place.train("--steps 4");
    let bytes = |run: &Run| run.summary()["optimizer_bytes"].as_u64().unwrap();
    assert_eq!(bytes(&adamw) - bytes(&whole), 4 * 12 * 16 * 16);

    place.train(&format!("{MUON} --steps 2 --eval-every 2 --out broken"));
    let resume = format!("{MUON} --steps 4 --eval-every 2 --out broken --resume");
    let other_rule = format!("train --device cpu {MICRO} {} --optimizer adamw", with_text(&resume));
    place.refuses(&other_rule, &["--optimizer was \"muon\""]);
    let resumed = Run(place.path("broken"), place.train(&resume).1);
    assert!(resumed.bits() == whole.bits());
}

#[test]
fn the_momentum_changes_the_run_and_must_stay_the_same_in_a_resume() {
    let place = Place::new();
    let bits = |more: &str| place.train(&format!("{MUON} --steps 3 {more}")).bits();
    let default = bits("");
    assert!(default == bits("--momentum 0.95"));
    assert!(default != bits("--momentum 0.5"));
    place.train(&format!("{MUON} --steps 3 --out default"));
    let resume = with_text(&format!("{MUON} --steps 4 --out default --resume --momentum 0.5"));
    place.refuses(&format!("train --device cpu {MICRO} {resume}"), &["--momentum was 0.95"]);
    place.train(&format!("{MUON} --steps 4 --out default --resume --momentum 0.95"));
}

#[test]
fn muon_trains_adapters() {
    let place = Place::new();
    place.train("--out base");
    let flags = with_text("--from base --lora 2 --batch 4 --steps 8 --sample 0");
    let summary = place.run(&format!("train --device cpu {MUON} {flags}")).summary();
    let [before, after] =
        ["initial_val_loss", "val_loss"].map(|key| summary[key].as_f64().unwrap());
    assert!(after < before, "{before} {after}");
}
