//! Records and other data, in the forms that people have them.

use std::fs;

use approx::assert_abs_diff_eq;
use serde_json::json;

use super::*;

fn pair(prompt: &str, completion: &str) -> Value {
    json!({ "prompt": prompt, "completion": completion })
}

fn pairs(count: usize) -> Vec<Value> {
    (0..count).map(|i| pair(&TEXT[i % 7..8 + i % 5], &TEXT[10..12 + i % 9])).collect()
}

#[test]
fn a_record_with_a_prompt_is_scored_alone_in_eval_and_in_training() {
    let place = Place::new();
    place.base();
    let (all, mut total, mut count) = (pairs(5), 0.0, 0.0);
    for record in &all {
        place.records("one.jsonl", [record.clone()]);
        let report = place.json("eval --device cpu --from base --data one.jsonl");
        let tokens = record["completion"].as_str().unwrap().len() as f64 + 1.0;
        assert_eq!(report["tokens"].as_f64(), Some(tokens));
        (total, count) = (total + report["loss"].as_f64().unwrap() * tokens, count + tokens);
    }
    place.records("all.jsonl", all.clone());
    place.records("reversed.jsonl", all.into_iter().rev());
    for data in ["all.jsonl", "reversed.jsonl", "all.jsonl --batch 1", "all.jsonl --context 16"] {
        assert_abs_diff_eq!(place.loss("base", data), total / count, epsilon = 1e-5);
    }
    // Each step is an epoch, and moves no weight.
    let line = "train --device cpu --from base --data all.jsonl --precision fp32 --lr 1e-30 --steps 3 --sample 0 --val-fraction 0";
    for rows in
        ["--batch 5", "--batch 1 --accumulate 5 --context 16", "--batch 5 --order sequential"]
    {
        let losses = place.run(&format!("{line} {rows}")).column("loss");
        assert_abs_diff_eq!(losses[..], [total / count; 3][..], epsilon = 1e-5);
    }
}

#[test]
fn records_that_are_too_long_are_counted_and_a_few_short_ones_train() {
    let place = Place::new();
    place.base();
    let long = [
        pair(&"the ".repeat(9), "fox"),
        pair("the", &" fox".repeat(9)),
        pair("the", &" dög".repeat(9)),
    ];
    place.records("some.jsonl", [&pairs(4)[..], &long].concat());
    for command in ["eval", "train --steps 2 --sample 0"] {
        let words =
            said(&place.run(&format!("{command} --device cpu --from base --data some.jsonl")).1);
        assert!(
            words.contains("warning: 3 of 7 records") && words.contains("2 will lose the end"),
            "{words}"
        );
    }
    place.records("last.jsonl", [&pairs(4)[..], &long[..1]].concat());
    place.run("quantize --device cpu --from base --bits 8 --data last.jsonl --out packed");
    place.records("none.jsonl", [long[0].clone()]);
    place.refuses("train --from base --data none.jsonl", &["none.jsonl", "needs a context of 39"]);

    for record in [pair("the", " fox"), pair("", "fox"), json!({ "text": "the fox" })] {
        place.records("few.jsonl", vec![record; 2]);
        for model in ["--from base", "--layers 1 --width 16 --heads 2"] {
            let run = place
                .run(&format!("train --device cpu {model} --data few.jsonl --steps 20 --lr 0.01"));
            assert!(
                run.column("loss")[19] < 0.7 * run.column("loss")[0],
                "{:?}",
                run.column("loss")
            );
        }
    }
}

#[test]
fn adapters_get_a_rate_and_a_length_that_suit_their_records() {
    let place = Place::new();
    place.base();
    place.records("sixty.jsonl", pairs(60));
    let run = place.run("train --device cpu --from base --lora 8 --data sixty.jsonl --sample 0");
    let (summary, words) = (run.summary(), said(&run.1));
    assert!(summary["steps"] == 200 && summary["settings"]["lr"] == 2e-3, "{summary}");
    assert_eq!(summary["settings"]["lora_alpha"], 32.0);
    assert!(["60 records", " tokens", "14.8 epochs"].iter().all(|x| words.contains(x)), "{words}");
    let [before, after] =
        ["base", run.0.to_str().unwrap()].map(|from| place.loss(from, "sixty.jsonl"));
    assert!(after < before - 0.5, "from {before} to {after}");
}

#[test]
fn records_are_read_from_any_json_and_other_kinds_are_refused_by_name() {
    let place = Place::new();
    let (all, train) =
        (pairs(30), |data: &str| place.train(&format!("--context 24 --data {data}")).bits());
    place.records("clean.jsonl", all.clone());
    let (want, lines) =
        (train("clean.jsonl"), fs::read_to_string(place.path("clean.jsonl")).unwrap());
    let pretty = format!("\u{feff}{:#}", json!(all)).replace('\n', "\r\n");
    for (name, saved) in [
        ("a.ndjson", lines.clone()),
        ("b.JSON", lines.clone()),
        ("c.json", pretty.clone()),
        ("d.json", all.iter().map(|record| format!("{record:#}")).collect()),
        ("no-extension", json!(all).to_string()),
        ("e.jsonl", lines.replace('{', "{\"text\":null,")),
    ] {
        place.write(name, saved);
        assert!(train(name) == want, "{name}");
    }
    let both = json!({ "text": "a", "prompt": "b", "completion": "c" });
    for (name, saved, cause) in [
        ("other-columns", &b"question,answer\nWhy?,\"So, so\"\n"[..], "--columns prompt=question"),
        ("damaged", lines.replacen('}', "", 1).as_bytes(), "line 1 is not JSON"),
        ("g.npy", b"\x93NUMPY\x01\0", "NumPy"),
        ("numpy.bin", b"\x93NUMPY\x01\0", "NumPy"),
        ("h.jsonl.gz", b"\x1f\x8b\x08\0", "gzip"),
        ("i.json", br#"{"rows": [{"text": "a"}]}"#, "rows"),
        ("j.json", &pretty.as_bytes()[..300], "not JSON"),
        ("k.jsonl", format!("{lines}{both}").as_bytes(), "line 31 has both"),
    ] {
        place.write(name, saved);
        place.refuses(&format!("train {MICRO} --data {name}"), &[name, cause]);
    }
    #[cfg(unix)]
    {
        let piped = |file: &str| {
            place.shell(&format!("cat {file} | \"$0\" train {MICRO} --device cpu --context 24 --data /dev/stdin --out {file}.run"))
        };
        assert!(Run(place.path("c.json.run"), piped("c.json")).bits() == want);
        assert!(said(&piped("other-columns")).contains("--columns"));
    }
}

#[test]
fn tokens_of_32_bits_are_read_as_such_and_wider_ones_are_refused() {
    let place = Place::new();
    let ids = |last: u32| (0..300).map(|i| i * 7 % 23 + 1).chain([last]);
    place.write_tokens("narrow.bin", ids(9).map(|id| id as u16));
    let bytes = |last| Vec::from_iter(ids(last).flat_map(u32::to_le_bytes));
    let header = [20240801, 7, 301].into_iter().chain([0; 253]).flat_map(i32::to_le_bytes);
    place.write("either.bin", bytes(9));
    place.refuses("train --data either.bin", &["either.bin", ".u32.bin"]);
    place.write("wide.U32.bin", bytes(9));
    place.write("headed.bin", Vec::from_iter(header.chain(bytes(9))));
    let want = place.train("--data narrow.bin").bits();
    assert!(
        place.train("--data wide.U32.bin").bits() == want
            && place.train("--data headed.bin").bits() == want
    );
    place.write("large.bin", bytes(70_000));
    let config: Value =
        serde_json::from_slice(&place.train("--data large.bin").read("model/config.json")).unwrap();
    assert_eq!(config["vocab_size"], 70_001);
    place.write("long.bin", Vec::from_iter(ids(9).flat_map(|id| u64::from(id).to_le_bytes())));
    place.refuses("train --data long.bin", &["long.bin", "64 bits"]);
}

#[test]
fn several_files_read_as_one_however_they_are_named() {
    let place = Place::new();
    place.write_tokens("a.bin", (0..150).map(|i| i % 7));
    place.write_tokens("b,c.bin", (150..300).map(|i| i % 11));
    place.write_tokens("both.bin", (0..300).map(|i| if i < 150 { i % 7 } else { i % 11 }));
    let want = place.train("--data both.bin --lr 0.02").bits();
    place.write("rate.toml", "lr = 0.02\ndata = 'text.txt'");
    place.write("all.toml", "lr = 0.02\ndata = ['a.bin', 'b,c.bin']");
    for data in [
        "--data a.bin --data b,c.bin --lr 0.02",
        "--data a.bin b,c.bin --lr 0.02",
        "--data=a.bin b,c.bin rate.toml",
    ] {
        assert!(place.train(data).bits() == want, "{data}");
    }
    assert!(place.run(&format!("train all.toml {MICRO} --device cpu")).bits() == want);
    assert_eq!(place.loss("runs/0001", "a.bin b,c.bin"), place.loss("runs/0001", "both.bin"));

    place.write("more.txt", "Zürich ".repeat(50));
    place.write("joined.txt", TEXT.repeat(40) + &"Zürich ".repeat(50));
    assert!(
        place.train("--data text.txt more.txt").bits() == place.train("--data joined.txt").bits()
    );
    place.refuses("train --data text.txt a.bin", &["only with the tokenizer that made the tokens"]);
    place.refuses("train --data a.bin absent.bin", &["absent.bin"]);
    place.write("settings", "batchh = 2");
    place.refuses("train --data a.bin settings", &["did you mean"]);
    place.write("none.toml", "data = []");
    place.refuses("train none.toml", &["lists no file"]);
    place.write("short.txt", "fox");
    assert!(said(&place.train("--data text.txt short.txt").1).contains("from short.txt on"));
}

/// Gives `base` a tokenizer like Llama 2's, which puts a start token and a space before a text.
fn like_llama(place: &Place) -> Vec<&'static str> {
    let words =
        ["<s>", "</s>", "▁", "h", "e", "l", "o", "\n", "lo", "▁h", "▁he", "▁hel", "▁hello", "▁lo"];
    place.write_tokens("tokens.bin", (0..400).map(|i| i * 5 % 14));
    place.train("--data tokens.bin --out base --steps 30 --lr 0.03");
    let vocabulary: serde_json::Map<_, _> =
        words.iter().zip(0..).map(|(x, id)| (x.to_string(), id.into())).collect();
    let merges = ["l o", "▁ h", "▁h e", "▁he l", "▁hel lo", "▁ lo"];
    let special = |id: usize| json!({ "id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let template = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let space = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    let tokenizer = json!({
        "added_tokens": [special(0), special(1)],
        "pre_tokenizer": space,
        "decoder": space,
        "post_processor": { "type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } } },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    });
    place.write("base/model/tokenizer.json", tokenizer.to_string());
    place.write(
        "base/model/tokenizer_config.json",
        r#"{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}"#,
    );
    words.into()
}

#[test]
fn a_record_starts_as_a_prompt_does_decodes_to_its_text_and_ends_once() {
    let place = Place::new();
    let words = like_llama(&place);
    let ids = |text: &str| {
        Vec::from_iter(
            text.split(' ').map(|x| words.iter().position(|&word| word == x).unwrap() as u16),
        )
    };
    // The summed loss of some tokens after the first.
    let total = |text: &str| {
        place.write_tokens("these.bin", ids(text));
        place.loss("base", "these.bin") * (ids(text).len() - 1) as f64
    };
    for (record, prompt, whole) in [
        (pair("hel", "lo"), "<s> ▁hel", "<s> ▁hel lo </s>"),
        (pair("hel", " lo</s>"), "<s> ▁hel", "<s> ▁hel ▁lo </s>"),
        (json!({ "text": "hello" }), "", "<s> ▁hello </s>"),
        (json!({ "text": "<s> hello</s>" }), "", "<s> ▁hello </s>"),
    ] {
        place.records("one.jsonl", [record.clone()]);
        let want = total(whole) - if prompt.is_empty() { 0.0 } else { total(prompt) };
        assert!((2.0 * place.loss("base", "one.jsonl") - want).abs() < 1e-5, "{record}");
    }
    let output =
        &place.json("generate --device cpu --from base --prompt hel --max-tokens 1")["outputs"][0];
    assert_eq!(output["prompt_ids"], json!(ids("<s> ▁hel")));
}

#[test]
fn a_tuned_model_keeps_what_its_base_took_for_granted() {
    let place = Place::new();
    like_llama(&place);
    place.write("base/model/tokenizer.model", b"\0\xff\r\n");
    let config = fs::read_to_string(place.path("base/model/config.json")).unwrap();
    let rates = config
        .replace("\"attn_pdrop\": 0.0", "\"attn_pdrop\": 0.2")
        .replace("\"resid_pdrop\": 0.0", "\"resid_pdrop\": 0.2");
    let tune = |flags: &str| {
        place.run(&format!(
            "train --device cpu --from base --data tokens.bin --steps 2 --sample 0 {flags}"
        ))
    };
    let saved = |run: &Run, name: &str| {
        serde_json::from_slice::<Value>(&run.read(&format!("model/{name}"))).unwrap()
    };
    let (none, all) = (tune(""), tune("--dropout 0.2"));

    let tokenizer = saved(&none, "tokenizer_config.json");
    assert_eq!(tokenizer["model_input_names"], json!(["input_ids", "attention_mask"]));
    assert!(
        tokenizer["padding_side"] == "left" && tokenizer["tokenizer_class"] == "LlamaTokenizer"
    );
    assert_eq!(none.read("model/tokenizer.model"), b"\0\xff\r\n");

    place.write("base/model/config.json", &rates);
    let own = tune("");
    let kept = saved(&own, "config.json");
    assert_eq!(
        ["attn_pdrop", "embd_pdrop", "resid_pdrop"].map(|key| kept[key].as_f64().unwrap()),
        [0.2, 0.0, 0.2]
    );
    assert!(
        own.bits() != none.bits()
            && own.bits() != all.bits()
            && tune("--dropout 0").bits() == none.bits()
    );
    place.write(
        "base/model/config.json",
        rates.replace("\"embd_pdrop\": 0.0", "\"embd_pdrop\": 0.2"),
    );
    assert!(tune("").bits() == all.bits());
    place.run("quantize --device cpu --from base --bits 8 --out packed");
    assert!(
        fs::read_to_string(place.path("packed/config.json"))
            .unwrap()
            .contains("\"attn_pdrop\": 0.2")
    );
}

#[test]
fn an_adapter_is_never_ignored() {
    let place = Place::new();
    place.train("--out base");
    place.run(
        "train --device cpu --from base --data text.txt --lora 2 --steps 1 --sample 0 --out tuned",
    );
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(place.path("tuned/adapter").join(name), place.path("base/model").join(name))
            .unwrap();
    }
    for line in [
        "eval --data text.txt",
        "train --data text.txt",
        "generate --prompt the",
        "quantize --bits 8 --out q",
    ] {
        place.refuses(&format!("{line} --from base/model"), &["adapter_config.json"]);
    }
}
