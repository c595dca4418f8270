//! `halfstep diagnose` on faults that are planted in a very small GPT.

use super::*;

const SMALL: &str = "--device cpu --threads 1 --data text.txt --layers 1 --heads 2 --width 32 \
                     --context 16 --batch 4 --steps 100 --lr 3e-3 --eval-every 50 --sample 0";
const FOUR_BITS: &str = "--precision fp8+forward=e2m1-scaled+backward=e2m1-scaled";

fn flags(cure: &Value) -> String {
    let words = cure["flags"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    Vec::from_iter(words).join(" ")
}

/// Diagnoses a fault, and asserts that the best cure closes 70% of the gap when `train` is given it.
#[track_caller]
fn cured(place: &Place, fault: &str) -> Value {
    let report = place.json(&format!("diagnose {SMALL} {fault}"));
    let best = &report["cures"][0];
    assert!(best["recovered"].as_f64() >= Some(0.7), "{fault}: {report:#}");
    assert!(report["work"].as_f64().unwrap() <= 8.0 && best["wide_flops"].as_f64() < Some(1.0));
    let run = place.run(&format!("train {SMALL} {fault} {}", flags(best)));
    assert_eq!(run.summary()["val_loss"], best["loss"], "{fault} {}", flags(best));
    report
}

#[test]
fn each_planted_fault_is_put_in_its_pass_and_cured() {
    let place = Place::new();
    for (fault, pass, words) in [
        ("--precision fp16 --loss-scale 2^-20", "backward", "--loss-scale"),
        ("--precision fp16+loss-scale=2^30", "backward", "--precision fp16"),
        ("--precision bf16+weights=e5m3", "weights", "weights="),
        ("--precision bf16+moments=fp8e4m3", "moments", "moments="),
        ("--precision fp8+backward=fp8e4m3 --loss-scale 2^-4", "backward", "--"),
        ("--precision fp32+forward=fixed8.8", "forward", "forward=fixed8."),
        ("--precision fixed12.4+weights=fixed12.6", "", "weights=fixed12.6-"),
    ] {
        let report = cured(&place, fault);
        assert!(report["passes"][0]["pass"].as_str().unwrap().starts_with(pass), "{report:#}");
        assert!(flags(&report["cures"][0]).contains(words), "{report:#}");
    }
}

/// Scales in blocks cure this fault equally well, and the SIMD level decides which comes first.
#[test]
fn a_margin_that_wastes_the_range_is_cured_at_no_cost() {
    let report = cured(&Place::new(), "--precision fp8-delayed+margin=20");
    let cures = report["cures"].as_array().unwrap();
    let free = cures.iter().find(|cure| flags(cure).starts_with("--precision fp8-tensor"));
    let is_whole = |cure: &Value| cure["recovered"].as_f64() > Some(0.99);
    assert!(free.is_some_and(|cure| is_whole(cure) && cure["extra_bits"] == 0.0), "{report:#}");
}

#[test]
fn every_cure_gives_its_loss_beside_the_modules_that_a_file_keeps() {
    let place = Place::new();
    place.write("run.toml", "keep_fp32 = 'mlp.c_fc'\nloss_scale = 4");
    let fault = format!("run.toml {FOUR_BITS} --dropout 0.1");
    let report = cured(&place, &fault);
    let kept = report["modules"].as_array().unwrap().iter();
    assert!(kept.filter(|x| x["module"] == "transformer.h.0.mlp.c_fc").eq([&serde_json::json!(
        { "module": "transformer.h.0.mlp.c_fc", "harm": 0.0 }
    )]));
    for cure in &report["cures"].as_array().unwrap()[1..] {
        let run = place.run(&format!("train {SMALL} {fault} {}", flags(cure)));
        assert_eq!(run.summary()["val_loss"], cure["loss"], "{}", flags(cure));
    }
}

#[test]
fn the_tied_head_comes_first_in_the_ranking_and_in_the_finding() {
    let place = Place::new();
    place.write_tokens("text.u16.bin", (0..4000u32).map(|i| (i * i % 251) as u16));
    let line = format!("{} {FOUR_BITS}", SMALL.replace("text.txt", "text.u16.bin"));
    let first = place.json(&format!("diagnose {line}"));
    assert_eq!(first["modules"][0]["module"], "lm_head");
    assert_eq!(place.runs(), 0);
    let text = place.run(&format!("diagnose {line} --out saved")).1.stdout;
    assert!(String::from_utf8(text).unwrap().contains("lm_head (the output head"));
    let again: Value = serde_json::from_slice(
        &Run(place.path("saved"), place.halfstep("-V")).read("summary.json"),
    )
    .unwrap();
    assert!(["modules", "passes", "cures"].iter().all(|key| again[key] == first[key]));

    let [plain, watched] =
        ["", "--watch 5"].map(|x| place.run(&format!("train {line} --steps 12 {x}")));
    assert!(plain.bits() == watched.bits());
    let finding = &watched.summary()["findings"][0];
    assert!(finding["is_tied_head"] == true && finding["harm"].is_number(), "{finding}");
    let warning = said(&watched.1);
    assert!(warning.contains("keeping lm_head in FP32") && warning.contains("not been tested"));
    assert!(warning.contains("halfstep diagnose") && !warning.contains("exponent bits"));
}

#[test]
fn there_is_nothing_to_cure_in_16_bits() {
    let place = Place::new();
    for recipe in ["bf16", "fp16", "bf16 --lr 0.05", "fp16 --lr 0.05", "fp16 --steps 5"] {
        let report = place.json(&format!("diagnose {SMALL} --precision {recipe}"));
        assert!(
            report["cures"] == serde_json::json!([]) && report["verdict"] != "harmed",
            "{report:#}"
        );
        assert!(report["modules"][0]["harm"].is_number());
    }
}

#[test]
fn a_run_that_fails_in_fp32_too_is_not_blamed_on_its_precision() {
    let report = Place::new().json(&format!("diagnose {SMALL} --lr 100"));
    assert!(report["verdict"] == "fails_in_fp32" && report["cures"] == serde_json::json!([]));
    assert!(report["fp32_error"].as_str().unwrap().contains("learning rate"), "{report:#}");
}

#[test]
fn a_gpu_is_diagnosed_like_the_cpu() {
    if has_gpu() {
        let line = format!("{MICRO} --data text.txt --device cuda --lr 0.02 --precision fp16");
        let fault = format!("{line} --steps 6 --loss-scale 2^-30");
        let place = Place::new();
        let best = &place.json(&format!("diagnose {fault}"))["cures"][0];
        let run = place.run(&format!("train {fault} {}", flags(best)));
        assert_eq!(run.summary()["val_loss"], best["loss"]);
    }
}

#[test]
fn what_cannot_be_diagnosed_is_refused_by_name() {
    let place = Place::new();
    place.train("--out taken");
    for (flags, cause) in [
        ("--resume --out taken", "--resume"),
        ("--out taken", "already holds"),
        ("--keep-fp32 nowhere", "nowhere"),
        ("--data none.txt", "none.txt"),
    ] {
        place.refuses(&format!("diagnose {SMALL} {flags}"), &[cause]);
    }
}

#[test]
fn healthy_runs_of_the_published_recipes_raise_no_finding() {
    let place = Place::new();
    let fp8 = ["fp8-tensor", "fp8-delayed", "fp8-row", "fp8-block", "mxfp8"];
    for recipe in fp8.into_iter().chain(["mxfp6", "mxfp4", "nvfp4", "int8", "bitnet"]) {
        let run = place.run(&format!("train {SMALL} --steps 30 --watch 5 --precision {recipe}"));
        assert_eq!(run.summary()["findings"], serde_json::json!([]), "{recipe}");
    }
}

#[test]
fn a_report_passes_over_a_diagnosis_among_the_runs() {
    let place = Place::new();
    place.train("");
    place.run(&format!("diagnose {MICRO} --device cpu --data text.txt --out runs/diagnosis"));
    assert_eq!(place.json("report runs")["variants"].as_array().unwrap().len(), 1);
    place.refuses("report runs/diagnosis", &["holds no run"]);
}
