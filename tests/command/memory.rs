//! `--memory`, `--offload`, `plan` and `doctor`.

use super::*;

/// Its activations outweigh its weights.
const DEEP: &str = "--layers 4 --heads 2 --width 32 --context 32 --batch 8 --steps 3 --dropout 0.1 --val-fraction 0.05";

fn number(value: &Value, key: &str) -> u64 {
    value[key].as_u64().unwrap_or_else(|| panic!("no {key} in {value}"))
}

/// With the pool's cache, which the simulator's checks of the copy stream need.
fn train(place: &Place, flags: &str) -> Run {
    place.run(&format!("HALFSTEP_POOL=cached train --data text.txt --sample 0 {DEEP} {flags}"))
}

#[test]
fn a_cap_is_kept_with_the_fewest_savings_and_the_same_bits() {
    let place = Place::new();
    for device in devices() {
        let free = train(&place, &format!("--device {device}"));
        let (peak, mut last) = (number(&free.summary(), "peak_bytes"), 0);
        for percent in [130, 85, 70] {
            let cap = peak * percent / 100;
            let run = train(&place, &format!("--device {device} --memory {cap}"));
            let summary = run.summary();
            assert!(
                run.bits() == free.bits()
                    && number(&summary, "reserved_bytes").max(number(&summary, "peak_bytes"))
                        <= cap
            );
            let recomputed = number(&summary["savings"], "recomputed");
            assert!(
                if percent > 100 { recomputed == 0 } else { (last + 1..4).contains(&recomputed) },
                "{summary}"
            );
            last = recomputed;
        }
    }
}

#[test]
fn what_cannot_fit_is_refused_with_settings_that_do() {
    let place = Place::new();
    for device in devices() {
        let line = format!(
            "HALFSTEP_POOL=cached train --data text.txt --sample 0 {DEEP} --device {device} --steps 1 --watch 2 --batch 48 --memory 5.8MB"
        );
        place.refuses(&line, &["too large for memory", "of weights", "of activations"]);
        let message = String::from_utf8(place.halfstep(&line).stderr).unwrap();
        let cures: Vec<_> = message.split_once("would fit: ").unwrap().1.split("; or ").collect();
        assert_eq!(cures.len(), 2, "{message}");
        cures.iter().for_each(|cure| _ = place.run(&format!("{line} {cure}")));
    }
    place.refuses("train --device cpu --memory 2GB!", &["--memory", "2GiB"]);
    place.refuses("train --device cpu --offload", &["nothing to offload"]);
}

#[test]
fn the_cures_hold_for_many_small_micro_batches() {
    let place = Place::new();
    for device in devices() {
        for flags in
            ["--memory 1KB", "--batch 1 --accumulate 16 --memory 1KB", "--batch 32 --memory 150KB"]
        {
            let line = format!(
                "HALFSTEP_POOL=cached train --data text.txt {MICRO} --val-fraction 0.01 --device {device} {flags}"
            );
            let message = String::from_utf8(place.halfstep(&line).stderr).unwrap();
            for cure in message.split_once("would fit: ").expect(&message).1.split("; or ") {
                place.run(&format!("{line} {cure}"));
            }
        }
    }
}

#[test]
fn each_run_of_a_sweep_has_its_own_cap() {
    let place = Place::new();
    for device in devices() {
        let flags = format!("--data text.txt {DEEP} --steps 2 --device {device}");
        let free = place.run(&format!("train {flags} --sample 0")).summary();
        let tight = number(&free, "peak_bytes") * 7 / 10;
        place.run(&format!("sweep {flags} --set memory={tight},100MB --out {device}"));
        let runs = place
            .path(device)
            .read_dir()
            .unwrap()
            .flatten()
            .map(|entry| entry.path().join("summary.json"));
        let summaries = runs
            .filter_map(|path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok());
        assert_eq!(summaries.filter(|summary| summary["savings"]["recomputed"] == 0).count(), 1);
    }
}

#[test]
fn offloading_changes_no_bit_and_with_recomputation_halves_the_peak() {
    if !has_gpu() {
        return;
    }
    let place = Place::new();
    for recipe in [
        "fp16",
        "bf16-kahan --accumulate 2 --watch 2 --batch 2",
        "bf16+moments=fp16-scaled --batch 2",
    ] {
        let run = |more| train(&place, &format!("--device cuda --precision {recipe} {more}"));
        let [free, offloaded, both] = ["", "--offload", "--offload --recompute all"].map(run);
        assert!(offloaded.bits() == free.bits() && both.bits() == free.bits(), "{recipe}");
        let [free, offloaded, both] =
            [free, offloaded, both].map(|run| number(&run.summary(), "peak_bytes"));
        assert!(
            offloaded < free && (recipe != "fp16" || 2 * both <= free),
            "{recipe}: {free}, {offloaded}, {both}"
        );
    }
    let floor = train(&place, "--device cuda --batch 2 --recompute all");
    let cap = number(&floor.summary(), "peak_bytes") * 9 / 10;
    let capped = train(&place, &format!("--device cuda --batch 2 --memory {cap}"));
    assert!(capped.bits() == floor.bits() && capped.summary()["savings"]["optimizer"] == true);
}

#[test]
fn plan_foretells_the_peak_and_its_largest_batch_just_fits() {
    let place = Place::new();
    for flags in ["", "--watch 2 --accumulate 3", "--recompute all"] {
        let flags = format!("--device cpu --memory 20MB {flags}");
        let output = place.halfstep(&format!(
            "HALFSTEP_POOL=cached plan --data text.txt {DEEP} {flags} --json --price 3600"
        ));
        let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
        let (foretold, real) =
            (number(&plan, "peak_bytes"), number(&train(&place, &flags).summary(), "peak_bytes"));
        assert!(foretold.abs_diff(real) * 20 <= real, "{flags}: {foretold} for {real}");
        approx::assert_relative_eq!(
            plan["cost"].as_f64().unwrap(),
            plan["total_s"].as_f64().unwrap()
        );
        assert!(plan["shares"][plan["bottleneck"].as_str().unwrap()].as_f64() >= Some(0.2));
        let largest = number(&plan, "largest_batch_with_savings");
        train(&place, &format!("{flags} --batch {largest}"));
        place.refuses(
            &format!(
                "HALFSTEP_POOL=cached train --data text.txt {DEEP} {flags} --batch {}",
                largest + 1
            ),
            &["too large"],
        );
    }
}

fn problems(place: &Place, line: &str) -> String {
    let report: Value =
        serde_json::from_slice(&place.run(&format!("{line} --json")).1.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert!(
        findings.iter().all(|x| !x["cure"].as_str().unwrap().is_empty())
            && report["facts"]["memory"].is_string()
    );
    findings.iter().map(|x| x["problem"].as_str().unwrap()).collect::<Vec<_>>().join("\n")
}

#[test]
fn doctor_names_each_trouble_and_needs_no_gpu() {
    let place = Place::new();
    assert!(
        problems(&place, "HALFSTEP_SIMD=portable doctor --device cpu").contains("HALFSTEP_SIMD")
    );
    assert!(problems(&place, "doctor --device cpu --threads 1024").contains("more threads"));
    if !has_simulator() {
        return;
    }
    assert!(!problems(&place, "doctor").contains("card"));
    for (setting, words) in [
        ("HALFSTEP_SIM_TROUBLE=1", &["MIG", "4 of its 16", "heat", "2 other processes"][..]),
        ("HALFSTEP_SIM_DRIVER=11080", &["driver supports CUDA 11.8"]),
        ("HALFSTEP_SIM_GPU=v100", &["oldest supported"]),
        ("HALFSTEP_SIM_GPU=t4", &["cannot multiply in bf16"]),
        ("HALFSTEP_SIM_GPU=h100 HALFSTEP_KERNELS=portable", &["leaves out Hopper's"]),
    ] {
        let found = problems(&place, &format!("{setting} doctor"));
        assert!(words.iter().all(|word| found.contains(word)), "{found}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn one_allowed_core_gives_one_thread() {
    let place = Place::new();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let first = status
        .split_once("Cpus_allowed_list:")
        .unwrap()
        .1
        .trim()
        .split(['-', ',', '\n'])
        .next()
        .unwrap();
    let line = format!("train --device cpu {MICRO} --val-fraction 0 --out run");
    let output = Command::new("taskset")
        .args(["-c", first, program()])
        .args(line.split(' '))
        .current_dir(&place.0)
        .output();
    assert_eq!(Run(place.path("run"), output.unwrap()).summary()["threads"], 1);
}

#[test]
fn plan_projects_ranks_by_the_cost_of_a_ring() {
    let (place, plan) =
        (Place::new(), format!("plan --device cpu --data text.txt {MICRO} --ranks 6"));
    let output = place.run(&format!("{plan} --bandwidth 8Mbit/s --latency 0 --json")).1;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rows = report["projection"].as_array().unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|x| x["ranks"].as_u64().unwrap())), [1, 2, 4, 6]);
    let number = |x: &Value| x.as_f64().unwrap();
    let ring = 2.0 * 5.0 / 6.0 * 4.0 * number(&report["parameters"]) / 1e3;
    approx::assert_relative_eq!(
        number(&rows[3]["step_ms"]),
        number(&report["step_ms"]) + ring,
        max_relative = 1e-9
    );
    assert_eq!(rows[0]["efficiency"], 1.0);
    let table = place.run(&format!("{plan} --bandwidth 1MB/s --shard")).1.stdout;
    assert!(String::from_utf8_lossy(&table).contains("a projection, not a measurement"));
    place.refuses(&plan, &["--bandwidth"]);
    place.refuses(&format!("{plan} --bandwidth 10gb/s"), &["bits or bytes"]);
}
