use serde_json::json;

use super::*;

#[test]
fn a_bad_setting_is_named() {
    let place = Place::new();
    for flags in [
        "--steps 0",
        "--batch 0",
        "--context 0",
        "--accumulate 0",
        "--layers 0",
        "--heads 0",
        "--width -4",
        "--lr 0",
        "--lr nan",
        "--clip inf",
        "--weight-decay -1",
        "--betas 0.9",
        "--betas 0.9,1",
        "--momentum 0.9",
        "--momentum 1 --optimizer muon",
        "--dropout 1",
        "--val-fraction 1",
        "--loss-scale 0",
        "--precision fp64",
        "--device tpu",
        "--batch 99999999999",
    ] {
        place.refuses(&format!("train {MICRO} {flags}"), &[flags.split(' ').next().unwrap()]);
    }
    place.refuses(&format!("train {MICRO} --threads 0"), &["threads"]);
    place.refuses(&format!("train {MICRO} --device cpu --loss-scale 1e300"), &["loss scale"]);
    place.refuses("train --heads 3 --width 16", &["3 heads", "width 16"]);
    place.refuses(&format!("HALFSTEP_SIMD=sse train {MICRO} --device cpu"), &["HALFSTEP_SIMD"]);
    place.refuses("check --only softmin", &["softmin", "matmul"]);
}

#[test]
fn a_bad_settings_file_is_named_with_its_key() {
    let place = Place::new();
    for (contents, cause) in [
        ("wieght_decay = 0.1", "did you mean \"weight-decay\""),
        ("weight_decay = 0.1\nweight-decay = 0.2", "twice"),
        ("lr = nan", "--lr"),
        ("steps = true", "steps"),
        ("\nsteps = ", "line 2"),
    ] {
        place.write("run.toml", contents);
        let output = place.halfstep("train run.toml");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2)
                && message.contains("run.toml")
                && message.contains(cause),
            "{message}"
        );
    }
    place.refuses("train text.txt", &["text.txt", "--data"]);
    place.refuses("train missing.toml", &["missing.toml"]);
}

#[test]
fn a_model_too_large_for_memory_is_refused() {
    let place = Place::new();
    place.refuses("train --device cpu --width 1048576", &["too large for memory"]);
    place.refuses("train --device cpu --batch 16000000", &["too large for memory"]);
    if has_simulator() {
        let line = format!("HALFSTEP_SIM_MEMORY=64000 train {MICRO} --data text.txt --device cuda");
        place.refuses(&line, &["too large for memory", "of optimizer state", "--memory 62KiB"]);
        place.run(&format!("{line} --memory 62KiB"));
    }
}

#[test]
fn a_damaged_model_folder_is_refused() {
    let place = Place::new();
    let weights = place.train("").read("model/model.safetensors");
    let line = "train --device cpu --from runs/0001/model --data text.txt";
    place.refuses("train --from runs", &["no config.json, no model/ and no whole checkpoint"]);
    place.refuses("train --from nowhere", &["nowhere"]);
    place.refuses(&format!("{line} --context 9"), &["--context 9", "8 positions"]);
    place.refuses(&format!("{line} --layers 2"), &["--from", "--layers"]);
    for len in [0, 5, 100, weights.len() - 1] {
        place.write("runs/0001/model/model.safetensors", &weights[..len]);
        place.refuses(line, &["model.safetensors"]);
    }
    for file in ["tokenizer_config.json", "tokenizer.json", "config.json"] {
        place.write(&format!("runs/0001/model/{file}"), "{\"n_embd\": ");
        place.refuses(line, &[&format!("model/{file}")]);
    }
}

#[test]
fn an_earlier_run_is_left_untouched() {
    let place = Place::new();
    let run = place.train("");
    let before = run.bits();
    place.refuses(&format!("train {MICRO} --out runs/0001"), &["runs/0001", "already holds a run"]);
    place.refuses(&format!("train {MICRO} --device cpu --out text.txt"), &["text.txt"]);
    assert!(run.bits() == before);
}

#[test]
fn without_a_usable_gpu_auto_takes_the_cpu_and_cuda_is_an_error() {
    let place = Place::new();
    let mut faults = Vec::new();
    if has_simulator() {
        faults.extend([
            ("HALFSTEP_SIM_DRIVER=11080", "update the driver"),
            ("HALFSTEP_SIM_GPU=v100", "oldest supported is 7.5"),
        ]);
    }
    // This hides the simulator, and a real driver's GPUs.
    faults.push(("LD_LIBRARY_PATH= CUDA_VISIBLE_DEVICES=", "CUDA is not available"));
    for (environment, cause) in faults {
        place.refuses(&format!("{environment} train {MICRO} --device cuda"), &[cause]);
        let run = place.run(&format!("{environment} train {MICRO} --val-fraction 0"));
        assert_eq!(run.summary()["device"], "cpu");
        assert!(String::from_utf8_lossy(&run.1.stderr).contains(cause));
    }
    place.refuses(&format!("train {MICRO} --device cuda:99"), &["CUDA is not available"]);
}

#[test]
fn what_is_past_a_stated_limit_is_refused() {
    let place = Place::new();
    let config = place.train("").0.join("model/config.json");
    let eval = "eval --device cpu --data text.txt --from runs/0001/model";
    for (text, word) in [
        (r#"{"n_layer": 10001}"#.into(), "10000"),
        (format!("{{\"a\": {}", "[".repeat(200)), "recursion"),
    ] {
        std::fs::write::<_, String>(&config, text).unwrap();
        place.refuses(eval, &["config.json", word]);
    }
    for path in [config, place.path("run.toml")] {
        std::fs::File::create(path).unwrap().set_len(1 << 36).unwrap();
    }
    place.refuses(eval, &["config.json", "16 MiB"]);
    place.refuses("train run.toml", &["run.toml", "16 MiB"]);
    place.refuses("train --device cpu --data run.toml", &["run.toml", "4096 MiB"]);
    if cfg!(unix) {
        place.refuses("train /dev/zero", &["16 MiB"]);
    }
}

#[test]
fn a_model_folder_that_contradicts_itself_is_refused() {
    let place = Place::new();
    let folder = place.train("").0.join("model");
    let generate = "generate --device cpu --prompt a --from runs/0001/model";
    let pairs = |vocab, merges| json!({ "type": "BPE", "vocab": vocab, "merges": merges });
    let start = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }]);
    let template = json!({ "type": "TemplateProcessing", "single": start, "pair": start, "special_tokens": {} });
    let letters = json!({ "a": 0, "b": 1 });
    let whole = std::fs::read(folder.join("tokenizer.json")).unwrap();
    for (tokenizer, word) in [
        (json!({ "model": pairs(letters.clone(), vec![["a", "b"]]) }), "tokenizer"),
        (json!({ "model": pairs(letters, vec![]), "post_processor": template }), "damaged"),
        (json!({ "model": pairs(json!({ "a": 1u32 << 31 }), vec![]) }), "2147483648"),
    ] {
        std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
        place.refuses(generate, &[word]);
    }
    std::fs::write(folder.join("tokenizer.json"), whole).unwrap();
    std::fs::rename(folder.join("model.safetensors"), place.path("runs/0001/w")).unwrap();
    let index = r#"{"weight_map": {"a": "../w"}}"#;
    std::fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
    place.refuses(generate, &["../w", "not a file of this folder"]);
}
