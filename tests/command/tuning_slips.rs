//! Tuning jobs in which a slip would cost weights, or spoil a loss, if nothing said so.

use std::fs;

use serde_json::json;

use super::*;
use crate::chats::{save_model, template, turns};

const TUNE: &str = "train --device cpu --precision fp32 --batch 2 --sample 0";

/// A place with the model `base`, and six chats in `set/chats.jsonl` and two in `set/other.jsonl`.
fn place() -> Place {
    let place = Place::new();
    save_model(&place.path("base"), template("qwen2"), 128);
    fs::create_dir(place.path("set")).unwrap();
    let chat = |answer: &str| json!({ "messages": turns(&["a?", answer]) });
    place.records("set/chats.jsonl", ["xy"; 6].map(chat));
    place.records("set/other.jsonl", ["xz", "xw"].map(chat));
    place
}

#[test]
fn a_folder_does_not_stand_for_its_validation_data_or_for_a_run_in_it() {
    let place = place();
    let line = format!("{TUNE} --from base --data set --val-data ./set/other.jsonl --out set/run");
    for steps in ["--steps 1", "--steps 2 --resume"] {
        let words = said(&place.run(&format!("{line} {steps}")).1);
        assert!(words.contains("6 records") && !words.contains("warning"), "{words}");
    }
    let both = "--data set/other.jsonl --val-data set/other.jsonl --steps 1";
    let words = said(&place.run(&format!("{TUNE} --from base {both}")).1);
    assert!(words.contains("both trained and validated on"), "{words}");
}

#[test]
fn the_best_weights_outlive_a_divergence_and_are_what_a_sweep_compares() {
    let place = place();
    let data = "--from base --data set/chats.jsonl --val-data set/other.jsonl --keep-best";
    let run =
        place.fails(&format!("{TUNE} {data} --lr 30 --warmup 16 --steps 16 --eval-every 1"), "z");
    let lowest = run.summary()["best_val_loss"].as_f64().unwrap();
    assert!(!place.path("z/model").exists());
    approx::assert_relative_eq!(
        place.loss("z/best-so-far", "set/other.jsonl"),
        lowest,
        max_relative = 1e-4
    );
    let words = said(&place.run("eval --device cpu --from z --data set/other.jsonl").1);
    assert!(words.contains("z/best-so-far"), "{words}");

    let flags = "--device cpu --precision fp32 --set lr=0.03 --steps 40 --eval-every 2";
    place.run(&format!("sweep {data} {flags} --out s"));
    let read =
        |name: &str| serde_json::from_slice::<Value>(&fs::read(place.path(name)).unwrap()).unwrap();
    let summary = read("s/lr=0.03/summary.json");
    assert!(summary["best_val_loss"].as_f64() < summary["val_loss"].as_f64(), "{summary}");
    assert_eq!(read("s/summary.json")["variants"][0]["loss"], summary["best_val_loss"]);
}

#[test]
fn an_adapter_opens_only_on_the_base_that_it_was_trained_on() {
    let place = place();
    let tune = format!("{TUNE} --data set/chats.jsonl --lora 2");
    place.run(&format!("{tune} --from base --steps 2 --out a"));
    place.run(&format!("{tune} --from a --steps 2 --out b"));
    let eval = "eval --device cpu --from b/adapter --data set";
    let checksum = fs::read_to_string(place.path("b/adapter/base_checksum.txt")).unwrap();
    place.write("b/adapter/base_checksum.txt", format!("\u{feff}{}\r\n", checksum.to_uppercase()));
    place.run(eval);
    place.run(&format!("{tune} --from base --steps 4 --out a --resume"));
    place.refuses(eval, &["not those that the adapter was trained on"]);
    // This run goes on with the old base, which is in its checkpoint.
    place.run(&format!("{tune} --from a --steps 3 --out b --resume"));
    place.refuses(eval, &["not those that the adapter was trained on"]);
    fs::remove_file(place.path("b/adapter/base_checksum.txt")).unwrap();
    place.run(eval);
    let words = said(&place.run(&format!("{tune} --from a/checkpoints/step-00000004 --steps 1")).1);
    assert!(words.contains("only as long as the checkpoint"), "{words}");
}

#[test]
fn records_and_flags_that_look_like_slips_are_warned_of() {
    let place = place();
    place.write("empty.csv", "prompt,completion\nWhy,a\nHow,\nWho,\n");
    place.write("excel.txt", "prompt\tcompletion\nWhy\ta\n");
    let mut misspelt = json!({ "messages": turns(&["a", "b", "c", "d"]) });
    misspelt["messages"][1]["role"] = "asistant".into();
    place.records("role.jsonl", [misspelt]);
    for (flags, warning) in [
        ("empty.csv", "empty in 2 records, first at line 3"),
        ("excel.txt", "rename it to .tsv"),
        ("role.jsonl", "line 1 has a turn of the unusual role asistant"),
        ("set --chat-var thinkng=false", "--chat-var thinkng changes nothing"),
    ] {
        let words = said(&place.run(&format!("eval --device cpu --from base --data {flags}")).1);
        assert!(words.contains(warning), "{words}");
    }
}

#[test]
#[cfg(unix)]
fn chat_recalls_the_system_message_that_all_records_had() {
    let place = place();
    for (second, is_recalled) in [("be red", true), ("be blue", false)] {
        let record = |system| json!({ "system": system, "prompt": "a?", "completion": "b" });
        place.records("red.jsonl", ["be red", second].map(record));
        let run = place.run(&format!("{TUNE} --from base --data red.jsonl --steps 1"));
        let chat = format!("$0 chat --device cpu --from {} < /dev/null", run.0.display());
        assert_eq!(said(&place.shell(&chat)).contains("system message \"be red\""), is_recalled);
    }
}
