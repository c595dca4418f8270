//! Training in real FP8, on the simulated cards that have it.

use super::instruments::counted;
use super::*;

const CARDS: [&str; 2] = ["h100", "rtx4090"];
const RECIPES: [&str; 4] = ["fp8-tensor", "fp8-delayed", "fp8-row", "fp8-block"];

fn train(place: &Place, settings: &str, flags: &str) -> Run {
    place.run(&format!(
        "{settings} train {MICRO} --data text.txt --val-fraction 0 --device cuda {flags}"
    ))
}

/// The names of the kernels that ran, with the FP8 multiply-adds of each.
fn kernels(place: &Place) -> Vec<(String, u64)> {
    let of = |line: &Value| Some((line["kernel"].as_str()?.into(), line["fp8_products"].as_u64()?));
    counted(place).iter().filter_map(of).collect()
}

#[test]
fn real_fp8_runs_fp8_instructions_and_follows_the_cpus_simulation() {
    if !has_simulator() {
        return;
    }
    for recipe in RECIPES {
        let flags = format!("--precision {recipe} --steps 5");
        let cpu = Place::new();
        let simulated = cpu.train(&format!("{flags} --val-fraction 0"));
        for card in CARDS {
            let place = Place::new();
            let run = train(
                &place,
                &format!("HALFSTEP_SIM_GPU={card} HALFSTEP_SIM_COUNTS=counts"),
                &flags,
            );
            assert!(!said(&run.1).contains("warning"), "{}", said(&run.1));
            // Each of the layer's four matrices has three products in each step, and nothing is
            // rounded in the way of a simulation.
            let kernels = kernels(&place);
            assert!(kernels.iter().filter(|(_, products)| *products > 0).count() >= 4 * 3 * 5);
            assert!(kernels.iter().all(|(name, _)| !name.starts_with("round")));
            assert!(counted(&place).iter().any(|line| line["call"] == "graph_launch"));
            // The two differ in where they round to BF16, which the loss averages over its tokens.
            for (key, tolerance) in [("loss", 2f64.powi(-11)), ("grad_norm", 2f64.powi(-7))] {
                let pairs = Vec::from_iter(run.column(key).into_iter().zip(simulated.column(key)));
                let follows = pairs.iter().all(|(x, y)| (x / y - 1.0).abs() < tolerance);
                assert!(pairs.len() == 5 && follows, "{key} of {recipe} on {card}: {pairs:?}");
            }
        }
    }
}

#[test]
fn the_fp8_kernels_pass_their_check_with_no_bank_conflict() {
    if !has_simulator() {
        return;
    }
    // The tuner's random choices bring in both of Hopper's tiles.
    for (card, names) in [("h100", 2), ("rtx4090", 1)] {
        let place = Place::new();
        let run = place.run(&format!(
            "HALFSTEP_SIM_GPU={card} HALFSTEP_SIM_COUNTS=counts HALFSTEP_TUNE=random:1 \
             check --device cuda --only fp8"
        ));
        assert!(!said(&run.1).contains("warning"), "{}", said(&run.1));
        let mut log = counted(&place);
        log.retain(|line| line["fp8_products"].as_u64() > Some(0));
        assert_eq!(log.iter().find(|line| line["bank_conflicts"] != 0), None);
        let seen =
            std::collections::HashSet::<_>::from_iter(log.iter().map(|x| x["kernel"].as_str()));
        assert_eq!(seen.len(), names, "{seen:?}");
    }
    for wrong in ["ada_matmul_fp8", "fp8_quantize"] {
        let line = format!(
            "HALFSTEP_SIM_GPU=rtx4090 HALFSTEP_SIM_WRONG={wrong} check --device cuda --only fp8"
        );
        assert_eq!(Place::new().halfstep(&line).status.code(), Some(1), "{wrong}");
    }
}

#[test]
fn saving_memory_watching_and_tuning_change_no_bit_of_real_fp8() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    for (card, recipe) in
        [("rtx4090", "fp8-delayed"), ("rtx4090", "fp8-row"), ("h100", "fp8-block")]
    {
        let run = |settings: &str, flags: &str| {
            let flags = format!("--precision {recipe} --steps 4 --accumulate 2 {flags}");
            let run = train(&place, &format!("HALFSTEP_SIM_GPU={card} {settings}"), &flags);
            (run.column("loss"), run.read("model/model.safetensors"))
        };
        let plain = run("", "");
        let others: &[_] = match card {
            "h100" => &[("HALFSTEP_TUNE=random:1", ""), ("HALFSTEP_KERNELS=hopper-basic", "")],
            _ => &[("", "--recompute all"), ("", "--offload"), ("", "--watch 2")],
        };
        for (settings, flags) in others {
            assert!(run(settings, flags) == plain, "{recipe} with {settings} {flags}");
        }
    }
}

#[test]
fn a_weight_is_quantized_once_a_step_and_an_mlp_quantizes_in_its_epilogues() {
    if !has_simulator() {
        return;
    }
    let quantizers = |flags: &str| {
        let line = format!("HALFSTEP_SIM_GPU=h100 profile --dry-run {MICRO} --device cuda {flags}");
        let report =
            Place::new().json(&format!("{} --data text.txt", line.replace("--sample 0", "")));
        let launches = report["kernels"].as_array().unwrap().iter();
        launches.filter(|x| x["name"].as_str().unwrap().starts_with("fp8_quantize")).count()
    };
    // A layer has four weights, four inputs and four gradients. The hidden tensor and its gradient
    // need no kernel of their own.
    assert_eq!(quantizers("--precision fp8-block"), 4 + 6);
    assert_eq!(quantizers("--precision fp8-delayed --accumulate 3"), 4 + 3 * 6);
    assert_eq!(quantizers("--precision fp8-block --recompute all"), 4 + 6 + 3);
    // Current scaling reads each tensor twice, unless its amax comes from a norm or an epilogue.
    assert_eq!(quantizers("--precision fp8-tensor"), 2 * 12 - 6);
}

#[test]
fn other_cards_and_a_failed_trial_simulate() {
    if !has_simulator() {
        return;
    }
    for (settings, recipe, warnings) in [
        ("HALFSTEP_SIM_GPU=a100", "fp8-tensor", 0),
        ("HALFSTEP_SIM_GPU=rtx5090", "fp8-row", 0),
        ("HALFSTEP_SIM_GPU=rtx4090", "mxfp8", 0),
        ("HALFSTEP_SIM_GPU=h100 HALFSTEP_KERNELS=portable", "fp8-block", 0),
        ("HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_WRONG=matmul_fp8", "fp8-block", 1),
    ] {
        let place = Place::new();
        let flags = format!("--precision {recipe} --steps 1");
        let run = train(&place, &format!("{settings} HALFSTEP_SIM_COUNTS=counts"), &flags);
        assert_eq!(said(&run.1).matches("did not pass its trial").count(), warnings);
        assert!(kernels(&place).iter().any(|(name, _)| name.starts_with("round")));
    }
}

#[test]
fn the_summary_says_whether_fp8_was_real() {
    if !has_simulator() {
        return;
    }
    for (settings, recipe, simulated) in [
        ("HALFSTEP_SIM_GPU=h100", "fp8-row", false),
        ("HALFSTEP_SIM_GPU=rtx4090", "fp8-block", false),
        ("HALFSTEP_SIM_GPU=rtx4090", "fp8-block+attention=narrow", true),
        ("HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_WRONG=matmul_fp8", "fp8-row", true),
        ("HALFSTEP_SIM_GPU=a100", "fp8-tensor", true),
    ] {
        let place = Place::new();
        let run = train(&place, settings, &format!("--precision {recipe} --steps 1"));
        assert_eq!(run.summary()["simulated"], simulated, "{recipe} with {settings}");
    }
}

#[test]
fn the_short_accumulator_needs_the_cpu_and_an_fp8_recipe() {
    let place = Place::new();
    let loss = |recipe: &str| place.train(&format!("--precision {recipe}")).column("loss");
    assert_ne!(loss("fp8-tensor+accumulator=ada"), loss("fp8-tensor"));
    for recipe in ["bf16", "mxfp8", "fp8-row+hadamard=16"] {
        let line =
            format!("train --data text.txt --device cpu --precision {recipe}+accumulator=h100");
        place.refuses(&line, &["accumulator", "fp8-tensor"]);
    }
    if has_gpu() {
        let line = "train --data text.txt --device cuda --precision fp8-row+accumulator=h100";
        place.refuses(line, &["accumulator", "only the CPU"]);
    }
}

#[test]
fn bench_times_fp8_against_bf16_fp32_and_cublas_lt() {
    let place = Place::new();
    place.refuses("bench --device cpu --precision fp8-row", &["fp8-row", "Hopper or Ada"]);
    if !has_simulator() {
        return;
    }
    let report = place.json(
        "HALFSTEP_SIM_GPU=h100 bench --device cuda --shape 32x48x16 --precision bf16,fp8-block",
    );
    let rows = report["rows"].as_array().unwrap().iter();
    let rows = Vec::from_iter(rows.filter(|row| row["precision"] == "fp8-block"));
    assert_eq!(rows.len(), 3);
    for row in rows {
        assert!(["speed_up", "bf16", "cublas"].iter().all(|key| row[key].as_f64() > Some(0.0)));
        // Each of two factors is off by about 2.6%.
        assert!((0.02..0.06).contains(&row["error"].as_f64().unwrap()), "{row}");
    }
}

#[test]
fn real_fp8_resumes_with_the_same_bits() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    for card in CARDS {
        let settings = format!("HALFSTEP_SIM_GPU={card}");
        let flags = "--precision fp8-delayed --schedule constant --warmup 0 --checkpoint-every 3";
        let whole = train(&place, &settings, &format!("{flags} --steps 6"));
        train(&place, &settings, &format!("{flags} --steps 3 --out {card}"));
        let resumed = train(&place, &settings, &format!("{flags} --steps 6 --out {card} --resume"));
        assert!(Run(place.path(card), resumed.1).bits().1 == whole.bits().1, "{card}");
    }
}

#[test]
fn a_packed_model_is_simulated_even_on_fp8_tensor_cores() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    place.train("--out base");
    place.run("quantize --device cpu --from base --bits 8 --out packed");
    let tuned = place.run(
        "HALFSTEP_SIM_GPU=h100 train --device cuda --from packed --lora 2 --data text.txt \
         --precision fp8-row --steps 1 --batch 2 --val-fraction 0 --sample 0",
    );
    assert_eq!(tuned.summary()["simulated"], true);
}

#[test]
fn a_short_accumulator_can_be_diagnosed() {
    let flags = "--data text.txt --device cpu --precision fp8-tensor+accumulator=h100-unpromoted";
    let report = Place::new().json(&format!("diagnose {MICRO} {flags}"));
    assert!(!report["modules"].as_array().unwrap().is_empty());
}
