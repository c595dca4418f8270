//! `generate`, `eval`, `quantize` and `--lora`.

use std::fs;

use serde_json::json;

use super::*;

impl Place {
    /// Trains `base/model`, which knows the text.
    pub fn base(&self) {
        self.train(
            "--out base --steps 300 --batch 8 --width 32 --context 24 --lr 0.01 --precision fp32",
        );
    }

    #[track_caller]
    fn printed(&self, line: &str) -> String {
        String::from_utf8(self.run(line).1.stdout).unwrap()
    }
}

#[test]
fn eval_gives_the_validation_loss_and_generate_goes_on_with_the_text() {
    let place = Place::new();
    place.base();
    let text: Vec<char> = TEXT.repeat(40).chars().collect();
    place.write("tail.txt", String::from_iter(&text[text.len() * 9 / 10..]));
    let trained =
        serde_json::from_slice::<Value>(&fs::read(place.path("base/summary.json")).unwrap())
            .unwrap();
    for device in devices() {
        let report = place
            .json(&format!("eval --from base/model --data tail.txt --batch 3 --device {device}"));
        let [loss, perplexity] = ["loss", "perplexity"].map(|key| report[key].as_f64().unwrap());
        assert!(
            (loss - trained["val_loss"].as_f64().unwrap()).abs() < 1e-5 && perplexity == loss.exp()
        );

        let line = format!("generate --from base/model --device {device} --temperature 0");
        let run = place.run(&format!(
            "{line} --prompt lazy --prompt brown --prompt qui --max-tokens 8 --batch 2"
        ));
        assert_eq!(String::from_utf8_lossy(&run.1.stdout), " dög. th\n fox jum\nck brown\n");
        assert!(
            ["first token", "tokens/s"]
                .iter()
                .all(|word| String::from_utf8_lossy(&run.1.stderr).contains(word))
        );
    }
    let line = "generate --from base/model --device cpu --prompt qui";
    assert_eq!(
        place.printed(&format!("{line} --temperature 0 --max-tokens 83")),
        format!("{}\n", &TEXT.repeat(2)[7..])
    );
    assert_eq!(place.printed(&format!("{line} --max-tokens 0")), "\n");
    let [a, b, c] = ["1", "1 --threads 1", "2"]
        .map(|seed| place.printed(&format!("{line} --temperature 3 --seed {seed}")));
    assert!(a == b && a != c);

    place.refuses(&format!("{line} --prompt q€"), &["'€'"]);
    place.refuses(&format!("{line} --top-p 2"), &["top-p"]);
    place.refuses("generate --from base/model --prompt=", &["empty"]);
    place.refuses("eval --from base/model --data text.txt --context 25", &["25", "24 positions"]);
    place.write("one.txt", "q");
    place.refuses("eval --from base/model --data one.txt", &["one.txt", "too short"]);
}

#[test]
fn only_completions_count_however_a_step_is_split() {
    let place = Place::new();
    place.base();
    // Alone in a file, a completion's loss is the whole record's less the prompt's.
    place.records("pair.jsonl", [json!({ "prompt": "the fox over", "completion": " dög" })]);
    place.write("whole.txt", "the fox over dög\n");
    place.write("prompt.txt", "the fox over");
    let [pair, whole, prompt] =
        ["pair.jsonl", "whole.txt", "prompt.txt"].map(|data| place.loss("base/model", data));
    assert!(
        (5.0 * pair - (16.0 * whole - 11.0 * prompt)).abs() < 1e-3,
        "{pair}, {whole}, {prompt}"
    );

    let record = |i: usize| json!({ "prompt": "the lazy ".repeat(i % 5), "completion": "fox ".repeat(1 + i % 3) });
    place.records("mixed.jsonl", (0..40).map(record));
    for device in devices() {
        let [whole, split] = ["--batch 4", "--batch 1 --accumulate 4"].map(|batch| {
            place.run(&format!("train --from base/model --data mixed.jsonl --steps 4 --sample 0 --eval-every 0 --val-fraction 0.05 --precision fp32 --device {device} {batch}"))
        });
        for key in ["loss", "grad_norm"] {
            approx::assert_relative_eq!(
                whole.column(key)[..],
                split.column(key)[..],
                max_relative = 1e-4
            );
        }
    }
    place.records("half.jsonl", [record(1), json!({ "prompt": "the" })]);
    place.refuses(
        "eval --from base/model --data half.jsonl",
        &["half.jsonl", "line 2", "completion"],
    );
}

#[test]
fn a_model_tuned_on_records_answers_and_stops() {
    let place = Place::new();
    place.write("text.txt", "Q: hi A: no, yes\n".repeat(50));
    place.base();
    for (record, more) in [
        (json!({ "text": "Q: hi A: yes" }), ""),
        (json!({ "prompt": "Q: hi A:", "completion": " yes" }), "--lora 4"),
    ] {
        place.records("answers.jsonl", vec![record; 200]);
        let run = place.run(&format!("train --from base/model --data answers.jsonl --device cpu --steps 150 --lr 0.01 --sample 0 {more}"));
        let mut command = Command::new(program());
        command.args([
            "generate",
            "--device",
            "cpu",
            "--temperature",
            "0",
            "--prompt",
            "Q: hi A:",
            "--from",
        ]);
        assert_eq!(command.arg(run.0.join("model")).output().unwrap().stdout, b" yes\n");
    }
}

#[test]
fn a_quantized_model_is_small_and_close_and_takes_adapters_that_resume() {
    let place = Place::new();
    place.base();
    let before = place.loss("base/model", "text.txt");
    for (bits, most) in [(8, 0.45), (4, 0.35)] {
        let report = place.json(&format!(
            "quantize --from base/model --bits {bits} --data text.txt --out q{bits} --device cpu"
        ));
        let number = |key: &str| report[key].as_f64().unwrap();
        assert!(
            number("bytes") < most * number("fp32_bytes")
                && number("perplexity_after") < 1.02 * number("perplexity_before"),
            "{report}"
        );
        assert!((place.loss(&format!("q{bits}"), "text.txt") - before).abs() < 0.02);
    }
    // An empty folder for the result, and the one that an interrupt leaves.
    ["back", "back.partial"].iter().for_each(|name| fs::create_dir(place.path(name)).unwrap());
    place.run("quantize --from q4 --unpack --out back --device cpu");
    assert!((place.loss("back", "text.txt") - place.loss("q4", "text.txt")).abs() < 1e-6);

    place.write("other.txt", "fox over the brown jumps. ".repeat(20));
    for device in devices() {
        assert_eq!(
            place.printed(&format!(
                "generate --from q4 --prompt brown --max-tokens 4 --temperature 0 --device {device}"
            )),
            " fox\n"
        );
        let train = |flags: &str, out: &str| {
            let out = format!("{device}-{out}");
            let line = "--lora 2 --data other.txt --batch 1 --lr 0.02 --schedule constant --warmup 0 --eval-every 3 --sample 0";
            Run(
                place.path(&out),
                place.run(&format!("train {line} --device {device} --out {out} {flags}")).1,
            )
        };
        for from in ["q4", "base/model"] {
            let whole = train(&format!("--from {from} --steps 6"), &format!("{from}-whole"));
            train(&format!("--from {from} --steps 3"), &format!("{from}-parts"));
            let parts = train(
                &format!("--from {from} --steps 6 --resume --recompute all"),
                &format!("{from}-parts"),
            );
            let adapter = |run: &Run| run.read("adapter/adapter_model.safetensors");
            assert!(parts.bits() == whole.bits() && adapter(&parts) == adapter(&whole));
            assert!(
                place.loss(&format!("{device}-{from}-whole/model"), "other.txt")
                    < place.loss(from, "other.txt") - 0.5
            );
        }
    }
    place.refuses("train --from q4 --data text.txt", &["quantized", "--lora"]);
    place.refuses("train --lora 4", &["--from"]);
    place.refuses("quantize --from q4 --bits 4 --out again", &["already"]);
    place.refuses("quantize --from base/model --bits 8 --out q4", &["q4", "--out"]);
    place.refuses("quantize --from base/model --bits 3 --out q3", &["8, 4"]);
    let config = fs::read_to_string(place.path("q8/config.json")).unwrap();
    place.write("q8/config.json", config.replace("\"format_version\": 1", "\"format_version\": 2"));
    place.refuses("eval --from q8 --data text.txt", &["format 2"]);
    place.write("q8/config.json", config.replace("\"bits\": 8", "\"bits\": 4"));
    place.refuses("eval --from q8 --data text.txt", &["codes", "shape"]);
}

#[test]
fn a_model_of_packed_format_1_still_gives_its_text() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/packed-1");
    let line = format!(
        "generate --from {folder} --prompt quick --max-tokens 16 --temperature 0 --device cpu"
    );
    assert_eq!(Place::new().printed(&line), " brown fox jumps\n");
}

#[test]
fn an_old_byte_level_tokenizer_encodes_and_its_characters_print_whole() {
    let place = Place::new();
    // "aö b" and the end token. The ö is two tokens, one for each of its bytes.
    place.write_tokens("tokens.bin", [0, 2, 3, 5, 6].repeat(50));
    place.train("--data tokens.bin --out base --steps 200 --lr 0.02");
    place.write(
        "base/model/vocab.json",
        json!({ "a": 0, "b": 1, "Ã": 2, "¶": 3, "Ġ": 4, "Ġb": 5, "<|endoftext|>": 6 }).to_string(),
    );
    place.write("base/model/merges.txt", "#version: 0.2\r\nĠ b\r\n");
    place.write(
        "base/model/special_tokens_map.json",
        r#"{"eos_token": {"content": "<|endoftext|>"}}"#,
    );
    place.write("same.txt", "aö b<|endoftext|>".repeat(50));
    assert_eq!(place.loss("base/model", "same.txt"), place.loss("base/model", "tokens.bin"));
    let line = "generate --from base/model --device cpu --temperature 0";
    assert_eq!(place.printed(&format!("{line} --prompt a --prompt=")), "ö b\naö b\n");
}

#[test]
fn characters_that_fall_back_to_bytes_print_whole_and_the_tokenizers_settings_count() {
    let place = Place::new();
    place.write_tokens("tokens.bin", (0..11).cycle().take(550));
    place.train("--data tokens.bin --out base --steps 200 --context 16 --lr 0.02");
    let words = "日€😀".bytes().map(|byte| format!("<0x{byte:02X}>"));
    let vocabulary: serde_json::Map<_, _> =
        ["a".into()].into_iter().chain(words).zip((0..).map(Value::from)).collect();
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true });
    place.write(
        "base/model/tokenizer.json",
        json!({ "model": model, "decoder": { "type": "ByteFallback" } }).to_string(),
    );
    let line = "generate --from base/model --device cpu --temperature 0";
    assert_eq!(place.printed(&format!("{line} --prompt a --max-tokens 11")), "日€😀a\n");

    let configure =
        |config: Value| place.write("base/model/tokenizer_config.json", config.to_string());
    configure(json!({ "added_tokens_decoder": { "7": { "content": "<0xF0>", "special": true } } }));
    assert_eq!(
        place.json(&format!("{line} --prompt a<0xF0>"))["outputs"][0]["prompt_ids"],
        json!([0, 7])
    );
    configure(json!({ "add_prefix_space": true }));
    place.refuses(&format!("{line} --prompt a"), &["add_prefix_space"]);
}
