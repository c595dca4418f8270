//! The flags and the defaults of a tuning job.

use std::fs;

use approx::assert_abs_diff_eq;
use serde_json::json;

use super::*;

/// Flags for a small model from scratch, without a length.
const SCRATCH: &str =
    "train --device cpu --layers 1 --heads 2 --width 16 --context 24 --sample 0 --precision fp32";
const TUNE: &str = "train --device cpu --precision fp32 --sample 0";
/// On `other.txt`, this run's loss first falls and then rises.
const OVERFITS: &str = "--data text.txt --val-data other.txt --lr 0.02 --eval-every 4 --steps 40";

fn pairs(count: usize) -> impl Iterator<Item = Value> {
    (0..count)
        .map(|i| json!({ "prompt": TEXT[i % 7..8 + i % 5], "completion": TEXT[10..12 + i % 9] }))
}

fn with_other_text() -> Place {
    let place = Place::new();
    place.write("other.txt", "the hot oer te  rue the e oo eh ".repeat(3));
    place
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// Leaves a finished run as a kill would have, just after its checkpoint of `step`.
fn rewind(run: &Path, step: u32) {
    for checkpoint in run.join("checkpoints").read_dir().unwrap().map(|x| x.unwrap().path()) {
        if !checkpoint.ends_with(format!("step-{step:08}")) {
            fs::remove_dir_all(checkpoint).unwrap();
        }
    }
    fs::remove_dir_all(run.join("model")).unwrap();
    fs::remove_file(run.join("summary.json")).unwrap();
}

#[test]
fn epochs_stand_in_for_steps_in_flags_files_sweeps_and_resumes() {
    let place = Place::new();
    place.records("ten.jsonl", pairs(10));
    let line = format!("{SCRATCH} --data ten.jsonl --batch 3");
    let by_steps = place.run(&format!("{line} --steps 6"));
    assert!(place.run(&format!("{line} --epochs 2")).bits() == by_steps.bits());
    place.write("run.toml", "steps = 50");
    assert!(place.run(&format!("{line} --epochs 2 run.toml")).bits() == by_steps.bits());
    for (epochs, steps) in [(0.5, 2), (3.0, 9)] {
        let output = place.run(&format!("{line} --epochs {epochs} --resume --out longer")).1;
        assert_eq!(Run(place.path("longer"), output).metrics().len(), steps);
    }
    let sweep = line.replacen("train", "sweep", 1);
    place.run(&format!("{sweep} --set epochs=1,2 --out sweep"));
    assert_eq!(Run(place.path("sweep/epochs=2"), by_steps.1).summary()["steps"], 6);

    place.refuses(&format!("{line} --epochs 2 --steps 6"), &["--steps", "--epochs"]);
    place.refuses(&format!("{line} --epochs 0"), &["--epochs"]);
    place.refuses(&format!("{line} --epochs 1e30"), &["--epochs"]);
}

#[test]
fn validation_data_is_scored_as_eval_scores_it_and_is_never_trained_on() {
    let place = Place::new();
    place.records("train.jsonl", pairs(9));
    fs::create_dir(place.path("held")).unwrap();
    place.records("held/a.jsonl", pairs(14).skip(9));
    // The training data lacks these characters.
    place.records("held/b.jsonl", [json!({ "prompt": "A?", "completion": "Ä the" })]);
    let line = format!("{SCRATCH} --data train.jsonl --batch 3 --epochs 1");
    let run = place.run(&format!("{line} --val-data held"));
    let summary = run.summary();
    assert!(summary["steps"] == 3 && summary["real_token_share"] == 1.0, "{summary}");
    let scored = place.loss(run.0.to_str().unwrap(), "held");
    assert_abs_diff_eq!(number(&summary["val_loss"]), scored, epsilon = 1e-5);
    place.write("run.toml", "val_data = ['held/a.jsonl', 'held/b.jsonl']");
    for same in ["--val-data held/a.jsonl held/b.jsonl", "run.toml"] {
        assert!(place.run(&format!("{line} {same}")).bits() == run.bits(), "{same}");
    }

    let resume = format!("{line} --resume --out {}", run.0.display());
    place.refuses(&format!("{resume} --val-data held/b.jsonl held/a.jsonl"), &["--val-data was"]);
    let both = format!("{line} --val-data held --val-fraction 0.2");
    place.refuses(&both, &["--val-data", "--val-fraction"]);
    place.refuses(&format!("{line} --val-data missing.jsonl"), &["missing.jsonl"]);
    place.write_tokens("tokens.bin", 0..9);
    place.refuses(&format!("{line} --val-data tokens.bin"), &["tokens.bin", "tokenizer"]);
}

#[test]
fn the_validation_before_step_1_scores_the_base_and_changes_no_bit() {
    let place = with_other_text();
    let base = place.train("").0.display().to_string();
    let line = format!("{TUNE} --from {base} --data text.txt --val-data other.txt --steps 3");
    let run = place.run(&line);
    let initial = number(&run.summary()["initial_val_loss"]);
    assert_abs_diff_eq!(initial, place.loss(&base, "other.txt"), epsilon = 1e-5);
    assert!(said(&run.1).contains(&format!("step 0/3  val_loss {initial:.4}")));
    assert_eq!(run.column("step"), [1.0, 2.0, 3.0]);

    // Neither of these validates between its steps, and only the first does before them.
    let noisy = format!("{line} --dropout 0.2 --precision bf16+forward=e4m3-stochastic");
    let [with, without] = [9, 0].map(|every| place.run(&format!("{noisy} --eval-every {every}")));
    assert!(with.bits() == without.bits());
    assert!(with.summary()["initial_val_loss"].is_f64());
    assert!(without.summary()["initial_val_loss"].is_null());
}

#[test]
fn the_best_step_is_saved_across_a_kill_and_an_extension() {
    let place = with_other_text();
    let line = format!("{SCRATCH} {OVERFITS} --schedule constant --warmup 0");
    let plain = place.run(&line);
    assert_eq!(plain.summary()["model_step"], 40);
    let losses = plain.column("val_loss");
    let lowest = losses.iter().copied().fold(f64::INFINITY, f64::min);
    let step = 4 + 4 * losses.iter().position(|&loss| loss == lowest).unwrap();
    assert!(step < 30, "{losses:?}");

    let keeps = format!("{line} --keep-best --checkpoint-every 30 --resume --out best");
    let best = Run(place.path("best"), place.run(&keeps).1);
    let summary = best.summary();
    assert!(summary["model_step"] == step && summary["best_val_loss"] == lowest, "{summary}");
    let want = (plain.timeless(), place.run(&format!("{line} --steps {step}")).bits().1);
    assert!(best.bits() == want);
    rewind(&best.0, 30);
    place.run(&keeps);
    assert!(best.bits() == want);

    // A longer run goes on from the last step's weights, and not from the best.
    place.run(&format!("{keeps} --steps 44"));
    assert!(best.bits() == (place.run(&format!("{line} --steps 44")).timeless(), want.1));
    place.refuses(&format!("{keeps} --steps 50 --val-tokens 30"), &["--val-tokens"]);
    place.refuses(&format!("{SCRATCH} --keep-best --val-fraction 0"), &["--keep-best"]);
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_agree_on_packed_losses_and_on_the_best_step() {
    let place = Place::new();
    place.records("train.jsonl", pairs(12));
    place.records("held.jsonl", vec![json!({ "prompt": "the", "completion": "ee  cc  ee" }); 5]);
    let line = format!(
        "{SCRATCH} --data train.jsonl --val-data held.jsonl --lr 0.02 --steps 12 --keep-best"
    );
    let alone = place.run(&format!("{line} --batch 4"));
    let output = place.shell(&format!("mpiexec -n 2 \"$0\" {line} --batch 2 --shard --out two"));
    assert!(output.status.success(), "{}", said(&output));
    let two = Run(place.path("two"), output);
    assert_abs_diff_eq!(two.column("loss")[..], alone.column("loss")[..], epsilon = 1e-4);
    let summary = two.summary();
    assert!(summary["model_step"] == alone.summary()["model_step"] && summary["model_step"] != 12);
    let scored = place.loss("two", "held.jsonl");
    assert_abs_diff_eq!(scored, number(&summary["best_val_loss"]), epsilon = 1e-5);
}

#[test]
fn an_adapter_has_its_alpha_and_targets_and_can_be_trained_further() {
    let place = with_other_text();
    place.train("--out base");
    let data = "--data text.txt --val-data other.txt --steps 4 --lr 0.02";
    let lora = "--lora 2 --lora-alpha 6 --lora-targets c_attn,c_fc";
    place.run(&format!("{TUNE} {data} --from base {lora} --out first"));
    let further = place.run(&format!("{TUNE} {data} --from first/adapter"));
    let config: Value =
        serde_json::from_slice(&further.read("adapter/adapter_config.json")).unwrap();
    assert!(config["r"] == 2 && config["lora_alpha"] == 6, "{config}");
    assert_eq!(config["target_modules"], json!(["c_attn", "c_fc"]));
    let summary = further.summary();
    for from in ["first", "first/checkpoints/step-00000004"] {
        let before = place.loss(from, "other.txt");
        assert_abs_diff_eq!(number(&summary["initial_val_loss"]), before, epsilon = 1e-5);
    }
    let after = place.loss(&format!("{}/adapter", further.0.display()), "other.txt");
    assert_abs_diff_eq!(number(&summary["val_loss"]), after, epsilon = 1e-5);

    for (flags, words) in [
        ("--from first/adapter --lora 4", &["rank 2", "--lora"][..]),
        ("--from base --lora-alpha 4", &["--lora-alpha", "need --lora"]),
        ("--from base --lora 2 --lora-targets q_proj", &["q_proj", "c_attn"]),
        ("--from base --lora 2 --lora-targets c_attn,c_fc --resume --out first", &["alpha"]),
    ] {
        place.refuses(&format!("{TUNE} {data} {flags}"), words);
    }
}

#[test]
fn a_model_saved_in_16_bits_takes_half_the_room_and_scores_alike() {
    let place = Place::new();
    let size_and_loss = |flags: &str| {
        let run = place.train(&format!("--width 64 {flags}"));
        let size = run.read("model/model.safetensors").len() as f64;
        (size, place.loss(run.0.to_str().unwrap(), "text.txt"))
    };
    let (whole, want) = size_and_loss("");
    for dtype in ["bf16", "fp16"] {
        let (size, loss) = size_and_loss(&format!("--save-dtype {dtype}"));
        assert!(size < 0.51 * whole, "{size} of {whole}");
        assert_abs_diff_eq!(loss, want, epsilon = want / 256.0);
    }
}

#[test]
fn resuming_a_finished_run_converts_its_model_to_another_save_dtype() {
    let place = Place::new();
    let resume = |flags: &str| {
        let output = place.train(&format!("--keep-best --resume --out out {flags}")).1;
        Run(place.path("out"), output)
    };
    let first = resume("").bits();
    let want = place.train("--keep-best --save-dtype bf16").bits();
    assert!(resume("--save-dtype bf16").bits() == want && want != first);
    for flags in ["--save-dtype bf16", ""] {
        assert!(said(&resume(flags).1).contains("nothing is changed"));
    }
    // The weights come from the checkpoint, so they get their other bits back.
    assert!(resume("--save-dtype fp32").bits() == first);
}

#[test]
fn a_model_from_scratch_takes_the_tokenizer_that_is_named() {
    let place = Place::new();
    let vocabulary = json!({ "?": 0, "the": 1, "fox": 2, "lazy": 3, "unused": 4 });
    let words = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
    });
    fs::create_dir(place.path("bert")).unwrap();
    place.write("bert/config.json", r#"{"model_type": "bert"}"#);
    place.write("bert/tokenizer.json", words.to_string());
    place.write("words.json", words.to_string());
    let run = place.train("--tokenizer words.json");
    let config: Value = serde_json::from_slice(&run.read("model/config.json")).unwrap();
    assert_eq!(config["vocab_size"], 5);
    let name = run.0.to_str().unwrap();
    let report = place.json(&format!("eval --device cpu --from {name} --data text.txt"));
    // Each sentence has nine words and a full stop, and the first word is no target.
    assert_eq!(report["tokens"], 40 * 10 - 1);
    for same in ["bert", "bert/tokenizer.json", name] {
        assert!(place.train(&format!("--tokenizer {same}")).bits() == run.bits(), "{same}");
    }
    place.refuses(&format!("train --tokenizer bert --from {name}"), &["--tokenizer", "--from"]);
    place.refuses("train --tokenizer text.txt", &["text.txt", "tokenizer"]);
    place.refuses("train --tokenizer ./nowhere", &["nowhere", "no such"]);
}

#[test]
fn the_default_length_grows_with_the_records_and_covers_them_all() {
    let place = Place::new();
    place.train("--out base --context 1100");
    for (records, flags, steps) in
        [(6, "--lora 2", 20), (600, "--lora 2", 405), (60, "", 41), (10_000, "--lora 2", 2250)]
    {
        place.records("some.jsonl", pairs(records));
        let plan = place.json(&format!("plan --device cpu --from base --data some.jsonl {flags}"));
        assert_eq!(plan["settings"]["steps"], steps, "{records} records");
        assert_eq!(plan["settings"]["context"], 1024);
    }
}

#[test]
fn the_memory_that_is_planned_holds_the_fullest_packed_step() {
    let place = Place::new();
    let long = json!({ "prompt": "the", "completion": TEXT.repeat(4) });
    place.records("mixed.jsonl", pairs(30).chain([long]).chain(pairs(9)));
    let flags = "--device cpu --layers 2 --heads 2 --width 32 --context 256 --batch 4 --epochs 2 \
                 --data mixed.jsonl --sample 0";
    let plan = place.json(&format!("plan {flags}"));
    let peak = number(&place.run(&format!("train {flags}")).summary()["peak_bytes"]);
    let planned = number(&plan["peak_bytes"]);
    assert!(peak <= planned && planned < 1.25 * peak, "{peak} bytes, and {planned} planned");
}

#[test]
fn a_run_of_the_last_release_keeps_its_length_and_its_alpha() {
    let place = Place::new();
    for release in ["runs-9aa2a29", "runs-9d682c2"] {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(release);
        fs::remove_dir_all(place.path("lora")).ok();
        for (path, bytes) in contents(&fixture) {
            let copy = place.0.path().join(path.strip_prefix(&fixture).unwrap());
            fs::create_dir_all(copy.parent().unwrap())
                .and_then(|()| fs::write(copy, bytes))
                .unwrap();
        }
    }
    let flags = "--batch 2 --from base/model --lora 2 --dropout 0 --data records.jsonl";
    let output = place.run(&format!("{TUNE} {flags} --resume --out lora")).1;
    assert!(said(&output).contains("Resuming from the checkpoint of step 20"));
    let summary = Run(place.path("lora"), output).summary();
    assert_eq!(summary["steps"], 26);
    // The release 9d682c2 ended on these in a run that was not stopped.
    let got = ["loss", "val_loss"].map(|key| number(&summary[key]));
    assert_abs_diff_eq!(got[..], [3.578497, 3.578056][..], epsilon = 1e-5);
}
