//! Seeded mutations of all that the command reads. `HALFSTEP_FUZZ=N` tries N times as many.

use std::fs;

use rand::seq::{IndexedMutRandom, IndexedRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng as Random;
use serde_json::json;

use super::*;

/// Runs the command line that `mutate` gives, and reports each one that neither works nor fails with a message.
fn fuzz(place: &Place, mut mutate: impl FnMut(&mut Random) -> (String, String)) {
    let times: u64 = std::env::var("HALFSTEP_FUZZ").map_or(1, |times| times.parse().unwrap());
    let (mut faults, mut statuses) = (Vec::new(), Vec::new());
    for seed in 0..100 * times {
        let (line, change) = mutate(&mut Random::seed_from_u64(seed));
        let output = place.halfstep(&format!("RUST_BACKTRACE=0 {line}"));
        let (status, words) = (output.status.code(), String::from_utf8_lossy(&output.stderr));
        if words.contains("panicked") || status != Some(0) && !words.contains("error: ") {
            faults.push(format!("seed {seed}, {change}: {status:?} {words}"));
        }
        statuses.push(status);
        _ = fs::remove_dir_all(place.path("out"));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(
        statuses.contains(&Some(0)) && statuses.contains(&Some(2)),
        "the mutations are all alike"
    );
}

fn mutate_bytes(bytes: &mut Vec<u8>, random: &mut Random) {
    for _ in 0..random.random_range(1..4) {
        let within = *[16, 1100, bytes.len()].choose(random).unwrap();
        let at = random.random_range(0..=within.min(bytes.len()));
        match random.random_range(0..6) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.random()),
            _ => bytes
                .get_mut(at)
                .into_iter()
                .for_each(|x| *x = *[0, 1, 0x7f, 0x80, 0xff].choose(random).unwrap()),
        }
    }
}

/// Changes one value at any depth, mostly to another of its kind, and says how.
fn mutate_json(value: &mut Value, random: &mut Random) -> String {
    let goes_on = random.random_bool(0.95);
    match value {
        Value::Object(all) if goes_on && !all.is_empty() => {
            let key = all.keys().nth(random.random_range(0..all.len())).unwrap().clone();
            if random.random_bool(0.05) {
                all.remove(&key);
                return format!("without {key}");
            }
            return format!("{key} {}", mutate_json(&mut all[&key], random));
        }
        Value::Array(all) if goes_on && !all.is_empty() => {
            let at = random.random_range(0..all.len());
            return format!("{at} {}", mutate_json(&mut all[at], random));
        }
        _ => {}
    }
    let choices = match value {
        Value::Number(_) if goes_on => {
            json!([0, 1, 2, 3, 7, 33, -1, 0.5, 1e38, 1 << 24, u32::MAX, u64::MAX])
        }
        Value::String(_) if goes_on => {
            json!(["", "é\u{0}", "F16", "BF16", "U8", "I32", "F64", "llama", "../x"])
        }
        Value::Bool(_) if goes_on => json!([true, false]),
        _ => json!([null, [], {}, "x", 1, [[]], [0]]),
    };
    *value = choices.as_array().unwrap().choose(random).unwrap().clone();
    format!("= {value}")
}

/// Its header, or its values.
fn mutate_tensors(bytes: &[u8], random: &mut Random) -> (Vec<u8>, String) {
    let (header, data) =
        bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let (mut header, mut data): (Value, _) =
        (serde_json::from_slice(header).unwrap(), data.to_vec());
    let name =
        header.as_object().unwrap().keys().collect::<Vec<_>>().choose(random).unwrap().to_string();
    let change = match (random.random_range(0..4), header[&name]["shape"].as_array_mut()) {
        // These two keep the count of elements, and so get past the file's own checks.
        (0, Some(shape)) => {
            shape.reverse();
            format!("{name} turned")
        }
        (1, Some(shape)) => {
            *shape = vec![shape.iter().map(|x| x.as_u64().unwrap()).product::<u64>().into()];
            format!("{name} flat")
        }
        (2, _) => {
            (0..20).for_each(|_| *data.choose_mut(random).unwrap() = 0xff);
            "values".into()
        }
        _ => mutate_json(&mut header, random),
    };
    let header = header.to_string();
    ([&header.len().to_le_bytes(), header.as_bytes(), &data].concat(), change)
}

#[test]
fn token_files_and_records() {
    let place = Place::new();
    let header = [20240520, 1, 300].into_iter().chain([0; 253]).flat_map(i32::to_le_bytes);
    let tokens: Vec<_> = header.chain((0..300u16).flat_map(|x| (x % 17).to_le_bytes())).collect();
    let records =
        "{\"prompt\": \"thé\", \"completion\": \"fox\"}\r\n{\"text\": \"jumps\"}\n".repeat(20);
    fuzz(&place, |random| {
        let all =
            [("a.bin", &tokens[..]), ("b.bin", &tokens[1024..]), ("c.jsonl", records.as_bytes())];
        let (name, bytes) = all.choose(random).unwrap();
        let mut bytes = bytes.to_vec();
        mutate_bytes(&mut bytes, random);
        place.write(name, bytes);
        (format!("train {MICRO} --steps 1 --device cpu --out out --data {name}"), name.to_string())
    });
}

#[test]
fn tables_and_shapes_of_record() {
    let place = Place::new();
    let table =
        "sep=;\r\nid;Prompt;completion\r\n".to_owned() + &"1;\"th\"\"é\r\n\";fox\r\n".repeat(20);
    let turns = json!([{ "from": "human", "value": "a" }, { "role": "assistant", "content": [{ "type": "text", "text": "b" }] }]);
    let records = json!([
        { "instruction": "a", "input": "b", "output": "c", "history": [] },
        { "text": "the fox", "conversations": turns },
    ]);
    fuzz(&place, |random| {
        let mut records = if random.random() {
            records.clone()
        } else {
            json!([{ "prompt": turns, "completion": turns }])
        };
        let change = mutate_json(&mut records, random);
        let mut bytes = table.clone().into_bytes();
        mutate_bytes(&mut bytes, random);
        place.write("a.json", records.to_string());
        place.write("b.csv", bytes);
        let name = ["a.json", "b.csv"].choose(random).unwrap();
        (
            format!("train {MICRO} --steps 1 --device cpu --out out --data {name}"),
            format!("{name} {change}"),
        )
    });
}

#[test]
#[cfg(feature = "containers")]
fn containers() {
    use halfstep_tests::containers::{Compression, gzip, npy, parquet, zstd};
    let place = Place::new();
    let lines = "{\"prompt\": \"thé\", \"completion\": \"fox\"}\n".repeat(20);
    let table = |codec| parquet(["prompt", "completion"], &[["thé", "fox"]; 3], codec);
    let all = [
        ("a.jsonl.gz", gzip(lines.as_bytes())),
        ("b.jsonl.zst", zstd(lines.as_bytes())),
        ("c.npy", npy("<i2", &[100], &Vec::from_iter(0..100i16))),
        ("d.parquet", table(Compression::UNCOMPRESSED)),
        ("e.parquet", table(Compression::SNAPPY)),
    ];
    fuzz(&place, |random| {
        let (name, mut bytes) = all.choose(random).unwrap().clone();
        // Most changes of length are caught at once, so half of the cases change one byte alone.
        match random.random() {
            true => mutate_bytes(&mut bytes, random),
            false => *bytes.choose_mut(random).unwrap() = random.random(),
        }
        place.write(name, bytes);
        (format!("train {MICRO} --steps 1 --device cpu --out out --data {name}"), name.to_string())
    });
}

/// The checksums are made right again, so that the readers behind them are reached.
#[test]
fn checkpoints() {
    let place = Place::new();
    let flags = "--precision fp16+weights=fp16-kahan --loss-scale 8 --schedule constant --warmup 0 --watch 2";
    let (run, step) = (place.train(flags), "checkpoints/step-00000003");
    fuzz(&place, |random| {
        let sealed: Value =
            serde_json::from_slice(&run.read(&format!("{step}/state.json"))).unwrap();
        let (mut state, mut tensors) =
            (sealed["checkpoint"].clone(), run.read(&format!("{step}/tensors.safetensors")));
        let change;
        match random.random_range(0..8) {
            0 | 1 => (tensors, change) = mutate_tensors(&tensors, random),
            2 => change = mutate_json(&mut state["random"], random),
            _ => change = mutate_json(&mut state["parts"], random),
        }
        state["tensors_crc32c"] = crc32c::crc32c(&tensors).into();
        let sealed =
            json!({ "crc32c": crc32c::crc32c(state.to_string().as_bytes()), "checkpoint": state });
        fs::create_dir_all(place.path(&format!("out/{step}"))).unwrap();
        place.write(&format!("out/{step}/state.json"), sealed.to_string());
        place.write(&format!("out/{step}/tensors.safetensors"), tensors);
        place.write("out/metrics.jsonl", run.read("metrics.jsonl"));
        (
            format!(
                "train {MICRO} {flags} --steps 5 --device cpu --data text.txt --resume --out out"
            ),
            change,
        )
    });
}

#[test]
fn model_folders_dense_and_quantized() {
    let place = Place::new();
    let dense = place.train("--width 32").0.join("model");
    for bits in [8, 4] {
        place.run(&format!(
            "quantize --device cpu --from runs/0001/model --bits {bits} --out {bits}"
        ));
    }
    fuzz(&place, |random| {
        let from =
            [dense.clone(), place.path("8"), place.path("4")].choose(random).unwrap().clone();
        let names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
        let (chosen, mut change) =
            (names[*[0, 0, 0, 1, 1, 1, 2, 3].choose(random).unwrap()], String::new());
        fs::create_dir_all(place.path("model")).unwrap();
        for name in names {
            let mut bytes = fs::read(from.join(name)).unwrap();
            if name == chosen && name.ends_with("json") {
                let mut json: Value = serde_json::from_slice(&bytes).unwrap();
                change = mutate_json(&mut json, random);
                bytes = json.to_string().into();
            } else if name == chosen {
                (bytes, change) = mutate_tensors(&bytes, random);
            }
            place.write(&format!("model/{name}"), bytes);
        }
        let lines = [
            "eval --data text.txt",
            "generate --prompt the --max-tokens 12",
            "train --data text.txt --lora 2 --steps 1 --sample 3 --out out",
        ];
        let line = lines.choose(random).unwrap();
        (format!("{line} --from model --device cpu"), format!("{line}, {chosen}: {change}"))
    });
}

#[test]
fn sizes_and_format_names() {
    let place = Place::new();
    let numbers = [
        "0",
        "1",
        "2",
        "5",
        "8",
        "9",
        "23",
        "24",
        "32",
        "64",
        "-1",
        "1e-45",
        "1e39",
        "nan",
        "4294967296",
        "18446744073709551616",
        "",
    ];
    let flags = [
        "precision=e#m#",
        "precision=fixed#.#",
        "precision=fp32+moments=e#m#-scaled",
        "precision=bf16+weights=fixed#.#-kahan",
        "precision=fp16+loss-scale=#",
        "precision=e#m#-stochastic+é=#",
        "loss-scale=2^#",
        "loss-scale=#^#",
        "memory=#MiB",
        "memory=#.#EB",
        "context=#",
        "heads=#",
        "warmup=#",
        "lr=#",
        "clip=#",
        "betas=0.#,#",
        "val-fraction=0.#",
        "watch=#",
        "eval-every=#",
        "weight-decay=#",
        "threads=#",
    ];
    fuzz(&place, |random| {
        let mut flag = flags.choose(random).unwrap().to_string();
        while flag.contains('#') {
            flag = flag.replacen('#', numbers.choose(random).unwrap(), 1);
        }
        (format!("train {MICRO} --device cpu --data text.txt --out out --{flag}"), flag)
    });
}
