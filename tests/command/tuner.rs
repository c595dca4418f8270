//! The tuner, on the simulator: its choices change no bit, and its cache can only save time.

use std::collections::BTreeSet;
use std::fs;

use super::generations::stderr;
use super::instruments::counted;
use super::*;

/// One step, on matrices that are large enough for several variants.
const TRAIN: &str = "train --layers 1 --heads 2 --width 72 --context 68 --batch 2 --steps 1 \
                     --sample 0 --val-fraction 0 --data text.txt --device cuda";

/// Trains with these variables, and returns the run with the names of the kernels that it launched.
fn train(place: &Place, variables: &str, flags: &str) -> (Run, BTreeSet<String>) {
    _ = fs::remove_file(place.path("counts"));
    let caches = place.path("caches");
    let run = place.run(&format!(
        "XDG_CACHE_HOME={} HALFSTEP_SIM_COUNTS=counts {variables} {TRAIN} {flags}",
        caches.display()
    ));
    let names = counted(place).iter().filter_map(|x| Some(x["kernel"].as_str()?.into())).collect();
    (run, names)
}

#[test]
fn every_choice_gives_the_same_bits() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    for (card, seeds) in [("h100", 1..4), ("rtx4090", 1..2)] {
        let train = |mode: &str| {
            train(&place, &format!("HALFSTEP_SIM_GPU={card} HALFSTEP_TUNE={mode}"), "")
        };
        let (built_in, kernels) = train("OFF");
        for seed in seeds {
            let (run, drawn) = train(&format!("random:{seed}"));
            assert!(run.bits() == built_in.bits(), "{card} with seed {seed}");
            assert!(!stderr(&run).contains("warning"), "{}", stderr(&run));
            assert!(drawn.difference(&kernels).any(|name| name.contains("matmul")));
            assert_eq!(run.summary()["peak_bytes"], built_in.summary()["peak_bytes"]);
        }
    }
    assert!(!place.path("caches").exists(), "only timed choices are kept");
    for mode in ["fast", "random", "random:-1"] {
        place.refuses(&format!("HALFSTEP_TUNE={mode} {TRAIN}"), &["HALFSTEP_TUNE", "random:SEED"]);
    }
    // Nor do they send a run that names no device to the CPU.
    for variable in ["HALFSTEP_TUNE", "HALFSTEP_KERNELS"] {
        place.refuses(&format!("{variable}=0 train {MICRO}"), &[variable]);
    }
}

#[test]
fn a_variant_that_gives_other_bits_or_cannot_run_is_left_out() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let (built_in, kernels) = train(&place, "HALFSTEP_TUNE=off", "");
    assert!(!kernels.iter().any(|name| name.starts_with("matmul_bf16_128")));
    for mode in ["on", "random:1"] {
        let variables = format!("HALFSTEP_TUNE={mode} HALFSTEP_SIM_WRONG=matmul_bf16_128");
        let (run, _) = train(&place, &variables, "");
        assert!(stderr(&run).contains("size: 128") && stderr(&run).contains("leaves it out"));
        assert!(run.bits() == built_in.bits());
    }
    let refused = "HALFSTEP_TUNE=on HALFSTEP_REFUSED_KERNELS=matmul_bf16_128_rc";
    std::fs::remove_dir_all(place.path("caches")).unwrap();
    let (run, _) = train(&place, refused, "");
    assert!(stderr(&run).contains("cannot run") && run.bits() == built_in.bits());
}

#[test]
fn choices_are_cached_and_a_bad_cache_costs_only_time() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let (built_in, _) = train(&place, "HALFSTEP_TUNE=off", MICRO);
    let tunes = |variables: &str| {
        let (run, kernels) = train(&place, &format!("HALFSTEP_TUNE= {variables}"), MICRO);
        assert!(run.bits() == built_in.bits() && !stderr(&run).contains("warning"));
        kernels.contains("compare_bytes")
    };
    assert!(tunes("") && !tunes(""));
    let folder = place.path("caches/halfstep/tuning");
    let file = folder.read_dir().unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&file).unwrap();
    // A variant that was never admitted, a file that is cut short, and one that is not text.
    let swapped = text.replace("stages: 3", "stages: 5").replace("stages: 4", "stages: 3");
    for damaged in [swapped.as_bytes(), &text.as_bytes()[..text.len() - 3], &[0xff; 99]] {
        fs::write(&file, damaged).unwrap();
        assert!(tunes("") && !tunes(""));
    }
    fs::write(&file, format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"))).unwrap();
    assert!(!tunes(""));
    assert!(tunes("HALFSTEP_SIM_DRIVER=13010"), "another driver has choices of its own");
    // Not even root can write below a file.
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "").unwrap();
    assert!(tunes("") && tunes(""));
}
