//! An adapter's folder as `--from`. The peer tests hold such folders against `peft` itself.

use std::fs;

use serde_json::json;

use super::*;

const TUNE: &str = "train --device cpu --data text.txt --precision fp32 --lr 0.02 --sample 0";

/// A place with a model in `base`, and a run in `tuned` that adapted it.
fn adapted() -> Place {
    let place = Place::new();
    place.train("--out base");
    let lora = "--lora 2 --lora-alpha 6 --lora-targets c_fc,attn.c_proj";
    place.run(&format!("{TUNE} --from base {lora} --steps 4 --out tuned"));
    place
}

#[test]
fn an_adapter_and_its_checkpoint_act_as_the_merged_model_does() {
    let place = adapted();
    let merged = place.loss("tuned/model", "text.txt");
    assert!(merged < place.loss("base", "text.txt") - 0.01);
    let generate = |from| place.run(&format!("generate --device cpu --prompt the --from {from}")).1;
    place.run("quantize --device cpu --bits 4 --from tuned/model --out merged");
    let packed = fs::read(place.path("merged/model.safetensors")).unwrap();
    for from in ["tuned/adapter", "tuned/checkpoints/step-00000004"] {
        assert_eq!(place.loss(from, "text.txt"), merged);
        assert_eq!(generate(from).stdout, generate("tuned/model").stdout);
        place.run(&format!("quantize --device cpu --bits 4 --from {from} --out packed"));
        assert!(fs::read(place.path("packed/model.safetensors")).unwrap() == packed);
        fs::remove_dir_all(place.path("packed")).unwrap();
    }
}

#[test]
fn an_adapter_of_a_quantized_model_leaves_it_packed() {
    let place = adapted();
    place.run("quantize --device cpu --bits 4 --from base --out packed");
    place.run(&format!("{TUNE} --from packed --lora 2 --lora-alpha 6 --steps 4 --out second"));
    let merged = place.loss("second/model", "text.txt");
    approx::assert_abs_diff_eq!(place.loss("second/adapter", "text.txt"), merged, epsilon = 1e-5);
    let words = said(&place.run("export --from second/adapter --out out.gguf").1);
    assert!(words.contains("cannot keep their integers"), "{words}");
}

#[test]
fn training_goes_on_with_an_adapter_and_resumes() {
    let place = adapted();
    let more = format!("{TUNE} --from tuned/adapter --schedule constant --warmup 0");
    place.run(&format!("{more} --steps 4 --out whole"));
    place.run(&format!("{more} --steps 2 --out parts"));
    place.run(&format!("{more} --steps 4 --out parts --resume"));
    let read = |name: &str| fs::read(place.path(name)).unwrap();
    let weights = |run: &str| read(&format!("{run}/adapter/adapter_model.safetensors"));
    assert!(weights("whole") == weights("parts") && weights("whole") != weights("tuned"));
    assert_eq!(
        read("whole/adapter/adapter_config.json"),
        read("tuned/adapter/adapter_config.json")
    );
    assert!(place.loss("whole/adapter", "text.txt") < place.loss("tuned/adapter", "text.txt"));
}

#[test]
fn an_adapter_finds_its_base_from_another_working_directory() {
    let place = adapted();
    let elsewhere = Place::new();
    let adapter = place.path("tuned/adapter").display().to_string();
    let merged = place.loss("tuned/model", "text.txt");
    // The adapter has the run's tokenizer.
    fs::remove_file(place.path("base/model/tokenizer.json")).unwrap();
    assert_eq!(elsewhere.loss(&adapter, "text.txt"), merged);

    // An earlier release, or a script, wrote the path as it was given.
    let set_base = |base: &str| {
        let key = json!({ "base_model_name_or_path": base });
        place.change_keys("tuned/adapter/adapter_config.json", &key);
    };
    set_base("base/model");
    assert_eq!(elsewhere.loss(&adapter, "text.txt"), merged);
    for (base, words) in [("./gone", "no such model folder"), ("tuned/adapter", "an adapter too")] {
        set_base(base);
        let eval = "eval --data text.txt --from tuned/adapter";
        place.refuses(eval, &["base_model_name_or_path", words]);
    }
}

#[test]
fn a_setting_that_is_not_honoured_is_refused_by_name() {
    let place = adapted();
    let name = "tuned/adapter/adapter_config.json";
    let original = fs::read(place.path(name)).unwrap();
    for (changes, words) in [
        (json!({ "use_dora": true }), "use_dora"),
        (json!({ "peft_type": "IA3" }), "peft_type"),
        (json!({ "modules_to_save": ["lm_head"] }), "modules_to_save"),
        (json!({ "a_later_method": { "rank": 1 } }), "a_later_method"),
        (json!({ "target_modules": ["c_fc"] }), "attn.c_proj has an adapter"),
        (json!({ "target_modules": "(" }), "regular expression"),
        (json!({ "layers_to_transform": 1 }), "not a target"),
        (json!({ "r": 3 }), "shape"),
        (json!({ "r": 0 }), "rank"),
        (json!({ "lora_alpha": -1 }), "alpha"),
        (json!({ "base_model_name_or_path": null }), "base_model_name_or_path"),
    ] {
        place.write(name, &original);
        place.change_keys(name, &changes);
        place.refuses("eval --device cpu --data text.txt --from tuned/adapter", &[words]);
    }
    let line = format!("{TUNE} --from base --lora 2 --lora-targets fc");
    place.refuses(&line, &["\"fc\" matches no layer", "c_attn, c_fc, c_proj"]);
}
