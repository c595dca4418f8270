//! Llama and Qwen3 from scratch, with `--arch`.

use super::*;

#[test]
fn a_new_llama_or_qwen3_learns_and_saves_a_model_that_the_other_commands_open() {
    let place = Place::new();
    for arch in ["llama", "qwen3"] {
        let run = place.train(&format!("--arch {arch} --steps 30 --lr 0.01 --precision fp32"));
        let config: Value = serde_json::from_slice(&run.read("model/config.json")).unwrap();
        assert_eq!(config["model_type"], arch);
        assert_eq!(run.summary()["settings"]["arch"], arch);
        let from = run.0.display().to_string();
        assert!(place.loss(&from, "text.txt") < run.column("loss")[0] - 0.5);
        place.run(&format!("generate --device cpu --from {from} --prompt the --max-tokens 3"));
        place.run(&format!("export --from {from} --out {arch}.gguf"));
    }
}

#[test]
fn each_family_has_about_the_parameters_of_its_preset() {
    let place = Place::new();
    let count = |arch| {
        let flags = "--data text.txt --batch 1 --context 4 --steps 1 --val-fraction 0 --sample 0";
        let run = place.run(&format!("train --device cpu --arch {arch} {flags}"));
        run.summary()["parameters"].as_f64().unwrap()
    };
    let gpt2 = count("gpt2");
    for arch in ["llama", "qwen3"] {
        assert!((count(arch) / gpt2 - 1.0).abs() < 0.02, "{arch}");
    }
}

#[test]
fn a_new_qwen3_resumes_with_the_same_bits_and_only_as_a_qwen3() {
    let place = Place::new();
    let flags =
        format!("train --device cpu {MICRO} --data text.txt --schedule constant --warmup 0");
    let whole = place.run(&format!("{flags} --arch qwen3 --steps 6"));
    place.run(&format!("{flags} --arch qwen3 --out parts"));
    let resume = format!("{flags} --steps 6 --out parts --resume");
    place.refuses(&format!("{resume} --arch llama"), &["cannot resume", "qwen3", "llama"]);
    let parts = Run(place.path("parts"), place.run(&format!("{resume} --arch qwen3")).1);
    assert!(parts.weights("model") == whole.weights("model"));
}

#[test]
fn flags_that_do_not_fit_the_family_are_refused() {
    let place = Place::new();
    place.refuses("train --arch mamba", &["mamba", "qwen3"]);
    place.refuses("train --arch llama --from model", &["--from", "--arch"]);
    place.refuses("train --arch llama --qk-layernorm", &["--qk-layernorm", "qwen3"]);
    for heads in [3, 16] {
        let line = format!("train --arch qwen3 --width 16 --heads {heads}");
        place.refuses(&line, &["--width 16", "--heads"]);
    }
}
