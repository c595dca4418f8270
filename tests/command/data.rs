use approx::assert_abs_diff_eq;
use halfstep::models::Config;
use halfstep::{Device, Tensor};

use super::*;

fn header(count: u16) -> impl Iterator<Item = u16> {
    // 20240520, 1 and the count, as little-endian i32.
    [0xd888, 0x0134, 1, 0, count].into_iter().chain([0; 507])
}

fn tokens(count: u16) -> impl Iterator<Item = u16> {
    (0..count).map(|i| i * 7 % 23)
}

#[test]
fn text_gives_the_same_run_however_it_was_saved() {
    let (place, text) = (Place::new(), TEXT.repeat(40));
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let clean = place.train("").bits();
    for saved in [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        place.write("saved.txt", saved);
        assert!(place.train("--data saved.txt").bits() == clean);
    }
}

#[test]
fn tokens_give_the_same_run_with_and_without_a_header() {
    let place = Place::new();
    place.write_tokens("bare.bin", tokens(300));
    place.write_tokens("HEADED.BIN", header(300).chain(tokens(300)));
    let bare = place.train("--data bare.bin");
    assert!(place.train("--data HEADED.BIN").bits() == bare.bits());
    assert_eq!(Config::read(bare.0.join("model")).unwrap().vocabulary(), 23);
    assert!(!bare.0.join("model/tokenizer.json").exists());
}

#[test]
fn bad_data_is_refused_with_the_files_name() {
    let place = Place::new();
    place.write("empty.txt", "");
    place.write("latin.txt", b"one\ncaf\xe9 ".repeat(50));
    place.write("bare16.txt", b"a\0b\0".repeat(50));
    place.write("odd.bin", [1; 601]);
    place.write("records.jsonl", TEXT);
    place.write_tokens("miscounted.bin", header(301).chain(tokens(300)));
    place.write_tokens("cut.bin", header(300).take(100));
    for (file, cause) in [
        ("missing.txt", "No such file"),
        ("empty.txt", "empty"),
        ("latin.txt", "line 2 is not valid UTF-8"),
        ("bare16.txt", "NUL"),
        ("odd.bin", "601 bytes"),
        ("records.jsonl", "line 1 is not JSON"),
        ("miscounted.bin", "301 tokens, but the file has 300"),
        ("cut.bin", "cut short"),
    ] {
        place.refuses(&format!("train {MICRO} --data {file}"), &[file, cause]);
    }
}

#[test]
fn a_window_needs_one_token_more_than_the_context() {
    let place = Place::new();
    for order in ["random", "sequential"] {
        let line = format!(
            "train --device cpu {MICRO} --data short.bin --context 16 --batch 1 --val-fraction 0 --order {order}"
        );
        for count in [0, 16] {
            place.write_tokens("short.bin", tokens(count));
            place.refuses(&line, &["short.bin"]);
        }
        place.write_tokens("short.bin", tokens(17));
        assert!(place.run(&line).summary()["val_loss"].is_null());
        place.refuses(&format!("{line} --batch 2 --order sequential"), &["short.bin", "33"]);
    }
}

#[test]
fn what_the_model_has_no_token_for_is_refused() {
    let place = Place::new();
    place.write_tokens("wide.bin", 0..65);
    place.train("--data wide.bin");
    place.write_tokens("past.bin", 0..=65);
    place.refuses(
        "train --from runs/0001/model --data past.bin",
        &["past.bin", "id 65", "index 65", "vocabulary of 65"],
    );
    place.refuses("train --from runs/0001/model --data text.txt", &["text.txt", "tokenizer.json"]);
    place.train("");
    place.write("other.txt", TEXT.repeat(9) + "€");
    place
        .refuses("train --from runs/0002/model --data other.txt", &["other.txt", "line 10", "'€'"]);
}

#[test]
fn rows_and_validation_windows_lie_where_the_manual_says() {
    let place = Place::new();
    place.write_tokens("tokens.bin", tokens(85));
    let folder = place.train("--data tokens.bin --lr 0.05").0.join("model");
    let model = Config::read(&folder).unwrap().load(&folder, Device::Cpu).unwrap();
    let all: Vec<i64> = tokens(85).map(i64::from).collect();
    let total = |start: usize, len: usize| {
        let [ids, targets] = [start, start + 1]
            .map(|at| Tensor::from_slice(&all[at..at + len], &[1, len], Device::Cpu).unwrap());
        model.loss(&ids, &targets).unwrap().item().unwrap() * len as f64
    };
    // 21 tokens are held out. Of the other 64, a fourth step would lack its last target.
    let run = place.run(
        "train --device cpu --from runs/0001/model --data tokens.bin --precision fp32 --lr 1e-30 \
         --order sequential --val-fraction 0.242 --batch 1 --accumulate 2 --steps 4 --eval-every 0",
    );
    let want = [0, 16, 32, 0].map(|at| (total(at, 8) + total(at + 8, 8)) / 16.0);
    assert_abs_diff_eq!(run.column("loss")[..], want[..], epsilon = 1e-6);
    let want = (total(64, 8) + total(72, 8) + total(80, 4)) / 20.0;
    assert_abs_diff_eq!(run.column("val_loss")[..], [want][..], epsilon = 1e-6);
}

#[test]
fn records_read_as_their_texts_however_the_file_was_saved() {
    let place = Place::new();
    let texts: Vec<String> =
        (0..30).map(|i| format!("record {i}\u{2028}of \"two\"\nlines")).collect();
    place.write("plain.txt", texts.join("\n") + "\n");
    let plain = place.train("--data plain.txt");
    let lines: Vec<_> =
        texts.iter().map(|text| serde_json::json!({ "id": 1, "text": text }).to_string()).collect();
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 5] = [
        lines.join("\n").into(),
        format!("\u{feff}{}\r\n", lines.join("\r\n")).into(),
        format!("\u{feff}{}", lines.join("\r\n\u{feff}")).into(),
        format!("\n{}\n\n", lines.join("\n \n")).into(),
        utf16(format!("\u{feff}{}", lines.join("\r\n"))),
    ];
    for bytes in saved {
        place.write("records.JSONL", bytes);
        assert!(place.train("--data records.JSONL").bits() == plain.bits());
    }
    for (seventh, cause) in [
        (&lines[6][..20], "not JSON"),
        (r#"{"body": "a"}"#, "--columns text=body"),
        (r#"{"text": [1]}"#, "not a string"),
        ("[1]", "not a record"),
    ] {
        place.write("bad.jsonl", [&lines[..6], &[seventh.into()], &lines[7..]].concat().join("\n"));
        place.refuses(&format!("train {MICRO} --data bad.jsonl"), &["bad.jsonl", "line 7", cause]);
    }

    // A model's own end token takes the newline's place.
    let (model, tuned) = (plain.0.join("model"), |data: &str| {
        place
            .run(&format!(
                "train --from runs/0001/model --device cpu --steps 2 --sample 0 --data {data}"
            ))
            .bits()
    });
    assert!(tuned("records.JSONL") == tuned("plain.txt"));
    place.write("ended.txt", texts.join("w") + "w");
    std::fs::write(model.join("tokenizer_config.json"), r#"{"eos_token": {"content": "w"}}"#)
        .unwrap();
    assert!(tuned("records.JSONL") == tuned("ended.txt"));
}

#[test]
fn every_command_that_reads_data_takes_other_columns_and_a_folder() {
    let place = Place::new();
    let texts = Vec::from_iter((0..30).map(|i| format!("record {i}")));
    place.records("plain.jsonl", texts.iter().map(|text| serde_json::json!({ "text": text })));
    std::fs::create_dir(place.path("set")).unwrap();
    for (name, texts) in [("set/9.csv", &texts[..10]), ("set/10.csv", &texts[10..])] {
        place.write(name, format!("body,id\n{},1\n", texts.join(",1\n")));
    }
    let (want, named) = (place.train("--data plain.jsonl").bits(), "set --columns text=body");
    assert!(place.train(&format!("--data {named}")).bits() == want);
    let model = "runs/0001/model";
    assert_eq!(place.loss(model, named), place.loss(model, "plain.jsonl"));
    for (out, data) in [("a", named), ("b", "plain.jsonl")] {
        place.run(&format!(
            "quantize --device cpu --from {model} --bits 8 --data {data} --out {out}"
        ));
    }
    assert!(contents(&place.path("a")).into_values().eq(contents(&place.path("b")).into_values()));
    place.refuses("train --data set", &["9.csv", "line 2", "--columns text=body"]);
    place.refuses("train --columns text=body", &["--columns needs --data"]);
}
