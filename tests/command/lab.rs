use super::*;

fn lines(run: &Run, name: &str) -> Vec<Value> {
    let text = String::from_utf8(run.read(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn watching_writes_numerics_and_changes_no_bit() {
    let place = Place::new();
    for device in devices() {
        let flags =
            format!("--device {device} --precision fp16 --loss-scale 1e-4 --steps 5 --dropout 0.1");
        let plain = place.train(&flags);
        let watched = place.train(&format!("{flags} --watch 4"));
        assert!(plain.bits() == watched.bits() && !plain.0.join("numerics.jsonl").exists());
        let numerics = lines(&watched, "numerics.jsonl");
        let mut seen: Vec<_> =
            numerics.iter().map(|x| format!("{} {}", x["step"], x["phase"])).collect();
        seen.dedup();
        let phases =
            |step| ["forward", "backward", "update"].map(|phase| format!("{step} {phase:?}"));
        assert_eq!(seen, [1, 5].map(phases).concat());
        assert!(numerics.iter().all(|x| x["overflow"] == 0.0 && x["module"].is_string()));
        assert!(
            numerics
                .iter()
                .any(|x| x["phase"] == "backward" && x["underflow"].as_f64() > Some(0.5))
        );
        assert_eq!(watched.summary()["findings"][0]["fault"], "underflow");
        assert!(said(&watched.1).contains("raise the loss scale"));
    }
}

#[test]
fn a_finding_in_a_gpts_tied_head_says_so_and_gives_a_path_to_keep() {
    let place = Place::new();
    let flags = "--precision fp16 --loss-scale 1e-6 --steps 1 --watch 1";
    let run = place.train(flags);
    let warning = said(&run.1);
    for words in ["underflow in the output head", "shares the weights of transformer.wte"] {
        assert!(warning.contains(words), "{warning}");
    }
    assert_eq!(run.summary()["findings"][0]["module"], "transformer.wte");
    let kept = place.train(&format!("{flags} --keep-fp32 transformer.wte"));
    assert!(!said(&kept.1).contains("output head"), "{}", said(&kept.1));
}

#[test]
fn every_recipe_trains_and_repeats_at_any_thread_count() {
    let place = Place::new();
    let exact = place.train("--precision fp32").column("loss");
    for recipe in
        ["fp16-unscaled", "fp16-pure", "bf16-pure", "bf16-stochastic", "bf16-kahan", "fp8", "e5m6"]
    {
        let flags = format!("--precision {recipe}");
        let [first, second] = [1, 3].map(|n| place.train(&format!("{flags} --threads {n}")));
        assert!(first.bits() == second.bits(), "{recipe}");
        for device in devices() {
            let losses = place.train(&format!("{flags} --device {device}")).column("loss");
            assert!(losses != exact && (losses[2] - exact[2]).abs() < 0.02, "{recipe}: {losses:?}");
        }
    }
    let kept = place.train("--precision e2m1 --keep-fp32 h.,wte --keep-fp32 ln_f,wpe");
    assert_eq!(kept.column("loss"), exact);
}

#[test]
fn a_failed_run_names_the_source_in_its_report() {
    let place = Place::new();
    let line =
        format!("train {MICRO} --device cpu --precision fp16 --lr 3000 --steps 80 --out run");
    let output = place.halfstep(&line);
    assert_eq!(output.status.code(), Some(1));
    let run = Run(place.path("run"), output);
    let finding = &run.summary()["findings"][0];
    assert!(
        finding["module"].as_str().unwrap().contains("h.0") && finding["op"].is_string(),
        "{finding}"
    );
    let report = String::from_utf8(run.read("report.html")).unwrap();
    assert!(report.contains("a non-finite value in") && report.contains("failed after"));
}

#[test]
fn compare_gives_each_recipe_the_run_that_train_would_and_records_a_failure() {
    let place = Place::new();
    let failing = "fp16+loss-scale=1e30";
    let flags = format!("--data text.txt --device cpu {MICRO} --steps 60 --dropout 0.1");
    let all = place.run(&format!("compare --precisions fp32,BF16,{failing} --json {flags}"));
    let table: Value = serde_json::from_slice(&all.1.stdout).unwrap();
    let alone = place.train("--steps 60 --dropout 0.1");
    let own = Run(all.0.join("bf16"), all.1.clone());
    assert!(own.bits() == alone.bits());
    assert_eq!(table["variants"][1]["loss"], alone.summary()["val_loss"]);
    // Up to five batches of 256 bytes are loaded ahead.
    let [own, alone] = [own, alone].map(|run| run.summary()["peak_bytes"].as_u64().unwrap());
    assert!(own.abs_diff(alone) <= 5 * 256);
    let failed = &table["variants"][2];
    assert!(failed["name"] == failing && failed["loss"].is_null() && failed["skipped_steps"] == 50);
    assert!(String::from_utf8(all.read("report.html")).unwrap().contains("lower the loss scale"));
}

#[test]
fn sweep_runs_every_combination_and_seed() {
    let place = Place::new();
    place.write("run.toml", "qk_layernorm = true\nz_loss = 0.01\nlr = 0.5");
    let flags = format!("--data text.txt --device cpu {MICRO}");
    let all = place.run(&format!(
        "sweep run.toml --set lr=1e-3,1e-2 --set qk_layernorm=false,true --seeds 2 {flags}"
    ));
    assert_eq!(String::from_utf8_lossy(&all.1.stdout).lines().count(), 5);
    let last = Run(all.0.join("lr=1e-2,qk-layernorm=false/seed-2"), all.1.clone());
    assert!(last.bits() == place.train("--lr 1e-2 --z-loss 0.01 --seed 2").bits());
    let normed = all.0.join("lr=1e-2,qk-layernorm=true/seed-1/model");
    let tuned = place.run(&format!(
        "train --from {} --data text.txt --device cpu --steps 1 --sample 0",
        normed.display()
    ));
    assert!(tuned.summary()["parameters"].as_u64() > last.summary()["parameters"].as_u64());
}

#[test]
fn a_bad_sweep_is_refused_before_any_run() {
    let place = Place::new();
    for (line, cause) in [
        ("sweep", "--set"),
        ("sweep --set lr", "KEY=A,B"),
        ("sweep --set lrr=1", "did you mean \"lr\""),
        ("sweep --set lr=1e-3,-1", "--lr"),
        ("sweep --set lr=1 --set LR=2", "twice"),
        ("sweep --set heads=2,3", "3 heads"),
        ("sweep --set data=text.txt,none.txt", "none.txt"),
        ("sweep --set out=a,b", "--out"),
        ("sweep --set seed=1,2 --seeds 2", "twice"),
        ("compare --precisions bf16,fp7", "fp7"),
        ("compare --precisions bf16,BF16", "twice"),
        ("compare --precisions fp16+loss-scale=256 --loss-scale dynamic", "has its own"),
        ("compare --precisions bf16 --precision fp8", "not both"),
        ("sweep --set keep-fp32=none,mlp --keep-fp32 attn", "not both"),
        ("train --precision e5m2-stochastic", "e5m2+forward=e5m2-stochastic"),
        ("compare --keep-fp32 nowhere", "nowhere"),
        ("train --keep-fp32 nowhere", "nowhere"),
    ] {
        place.refuses(&format!("{line} --device cpu {MICRO}"), &[cause]);
    }
}

#[test]
fn precisions_override_the_precision_of_a_file() {
    let place = Place::new();
    place.write("run.toml", "precision = 'fp16'");
    place.run(&format!("compare run.toml {MICRO} --data text.txt --device cpu --precisions bf16"));
    assert!(place.path("runs/0001/bf16").exists() && !place.path("runs/0001/fp16").exists());
}
