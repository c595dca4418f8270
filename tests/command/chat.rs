//! Chat templates in `train`, `eval`, `generate` and `chat`.

use halfstep::text::Tokenizer;
use serde_json::{Value, json};

use crate::chats::{save_model, template, turns};
use crate::{Place, said};

const TRAIN: &str = "train --device cpu --batch 2 --steps 2 --sample 0";
const GENERATE: &str = "generate --device cpu --temperature 0 --max-tokens 8";

/// A place with the model `base`, and the same two exchanges in `pairs.jsonl` and `chats.jsonl`.
fn place(template: impl Into<Value>) -> Place {
    let place = Place::new();
    save_model(&place.path("base"), template, 128);
    let pairs = [["a?", "xy"], ["b?", "z"]];
    place.records("pairs.jsonl", pairs.map(|[a, b]| json!({ "prompt": a, "completion": b })));
    place.records("chats.jsonl", pairs.map(|pair| json!({ "messages": turns(&pair) })));
    place
}

fn prompt_of(place: &Place, output: &Value) -> String {
    let ids: Vec<u32> = serde_json::from_value(output["prompt_ids"].clone()).unwrap();
    Tokenizer::open(place.path("base")).unwrap().decode(&ids).unwrap()
}

fn asked(place: &Place, flags: &str) -> String {
    prompt_of(place, &place.json(&format!("{GENERATE} {flags}"))["outputs"][0])
}

#[test]
fn a_prompt_is_a_users_turn_unless_it_is_raw_or_formatted() {
    let place = place(template("gemma"));
    let turn = "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n";
    assert_eq!(asked(&place, "--from base --prompt Hi"), turn);
    assert_eq!(asked(&place, "--from base --prompt Hi --raw"), "<s>Hi");
    assert_eq!(asked(&place, "--from base --prompt <s><start_of_turn>Hi"), "<s><start_of_turn>Hi");

    let eval = |flags: &str| place.json(&format!("eval --device cpu --from base --data {flags}"));
    assert_eq!(eval("pairs.jsonl"), eval("chats.jsonl"));
    assert_eq!(eval("chats.jsonl")["tokens"], 5);
    assert_ne!(eval("pairs.jsonl --raw")["loss"], eval("pairs.jsonl")["loss"]);
    place.records("own.jsonl", [json!({ "prompt": turn, "completion": "Ho" })]);
    assert_eq!(eval("own.jsonl"), eval("own.jsonl --raw"));
    place.records("ended.jsonl", [json!({ "prompt": "Hi", "completion": "Ho<end_of_turn>" })]);
    assert_eq!(eval("ended.jsonl")["tokens"], 3);

    for line in [
        &format!("{GENERATE} --prompt Hi"),
        &format!("{TRAIN} --data pairs.jsonl"),
        "eval --device cpu --data pairs.jsonl",
    ] {
        for (flag, says) in [("", true), ("--raw", false)] {
            let words = said(&place.run(&format!("{line} --from base {flag}")).1);
            assert_eq!(words.contains("a user's turn"), says, "{words}");
        }
    }
}

#[test]
fn a_base_model_learns_a_given_template_and_stops_at_its_end_token() {
    let place = place(Value::Null);
    place.refuses(
        &format!("{TRAIN} --from base --data chats.jsonl"),
        &["chats.jsonl", "--chat-template"],
    );
    place.refuses(&format!("{TRAIN} --data chats.jsonl"), &["chats.jsonl", "--from"]);
    place.refuses("chat --device cpu --from base", &["no chat template", "--chat-template"]);

    place.write("own.jinja", template("qwen3"));
    let flags = "--chat-template own.jinja --chat-var enable_thinking=False";
    let long = "--steps 150 --lr 1e-2 --dropout 0 --val-fraction 0 --sample 9";
    let run = place.run(&format!("{TRAIN} --from base --data chats.jsonl {flags} {long}"));
    assert_eq!(run.read("model/chat_template.jinja"), template("qwen3").as_bytes());
    let generation: Value =
        serde_json::from_slice(&run.read("model/generation_config.json")).unwrap();
    assert!(generation["eos_token_id"].as_array().unwrap().contains(&json!(259)));
    assert!(asked(&place, "--from runs/0001 --prompt a?").ends_with("</think>\n\n"));

    std::fs::remove_file(run.0.join("model/generation_config.json")).unwrap();
    let answers = place.run(&format!("{GENERATE} --from runs/0001 --prompt a? --prompt b?"));
    assert_eq!(answers.1.stdout, b"xy\nz\n");
}

#[test]
fn the_sample_answers_a_held_out_prompt() {
    let place = place(template("gemma"));
    let run =
        place.run(&format!("{TRAIN} --from base --data chats.jsonl --val-fraction 0.5 --sample 3"));
    let words = said(&run.1);
    assert!(
        words.contains("held-out")
            && words.contains("user\nb?")
            && words.contains("answer is:\nz\n"),
        "{words}"
    );
    assert!(!run.1.stdout.is_empty());
}

#[test]
fn a_broken_template_is_named_and_raw_goes_without_it() {
    let place = place("{% for %}");
    for line in [
        &format!("{GENERATE} --prompt Hi"),
        &format!("{TRAIN} --data pairs.jsonl"),
        "eval --device cpu --data pairs.jsonl",
    ] {
        place.refuses(&format!("{line} --from base"), &["chat template", "syntax", "--raw"]);
        place.run(&format!("{line} --from base --raw"));
    }
    place.run(&format!("{TRAIN} --from base --data text.txt"));
}

#[test]
fn a_record_that_the_template_refuses_is_named() {
    let place = place(template("gemma"));
    let records =
        |last: &[Value]| [json!({ "messages": turns(&["a", "b"]) }), json!({ "messages": last })];
    place.records("odd.jsonl", records(&[turns(&["a"]), turns(&["b", "c"])].concat()));
    place.refuses(
        "eval --device cpu --from base --data odd.jsonl",
        &["odd.jsonl", "line 2", "must alternate"],
    );
    place.records("open.jsonl", records(&turns(&["a"])));
    place.refuses("eval --device cpu --from base --data open.jsonl", &["line 2", "assistant"]);
}

#[test]
fn a_template_that_loses_part_of_a_record_is_warned_of() {
    let system = json!({ "role": "system", "content": "S" });
    let call = json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "f", "arguments": {} } }] });
    for (source, messages, words) in [
        (
            template("mistral"),
            [vec![system], turns(&["a", "b"])].concat(),
            "prompts that it will not get",
        ),
        (template("smollm3"), [turns(&["a"]), vec![call]].concat(), "an empty answer"),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}".into(),
            turns(&["a", "b"]),
            "where it ends",
        ),
    ] {
        let place = place(source);
        place.records("one.jsonl", [json!({ "messages": messages })]);
        let warnings = said(&place.run("eval --device cpu --from base --data one.jsonl").1);
        assert!(
            warnings.contains(words) && warnings.matches("warning:").count() == 1,
            "{warnings}"
        );
    }
}

#[test]
fn a_run_on_plain_prompts_resumes_on_them_and_its_model_says_so() {
    let place = place(template("qwen2"));
    let line = format!("{TRAIN} --from base --data pairs.jsonl --schedule constant --warmup 0");
    let whole = place.run(&format!("{line} --raw --steps 4"));
    let part = place.run(&format!("{line} --raw"));
    // The settings of such a run are those that a release without chat templates stored.
    assert!(!part.summary()["fixed_settings"].to_string().contains("raw"));
    place.run(&format!("{line} --steps 4 --resume --out runs/0002"));
    assert_eq!(part.read("model/model.safetensors"), whole.read("model/model.safetensors"));
    let words = said(&place.run(&format!("{GENERATE} --from runs/0002 --prompt a?")).1);
    assert!(words.contains("tuned with --raw"), "{words}");

    place.run(&line);
    place.refuses(
        &format!("{line} --raw --steps 4 --resume --out runs/0003"),
        &["cannot resume", "prompts"],
    );
    place.run(&format!("{line} --steps 4 --resume --out runs/0003"));
}

#[test]
#[cfg(unix)]
fn piped_lines_stand_alone_only_for_a_model_that_learned_single_turns() {
    let place = place(template("qwen2"));
    place.records("long.jsonl", [json!({ "messages": turns(&["a", "b", "c", "d"]) })]);
    place.run(&format!("{TRAIN} --from base --data pairs.jsonl"));
    place.run(&format!("{TRAIN} --from runs/0001 --data long.jsonl"));
    for (flags, has_history) in [("0001", false), ("0001 --history", true), ("0002", true)] {
        let chat = format!("$0 chat --device cpu --json --max-tokens 1 --from runs/{flags}");
        let output = place.shell(&format!("printf 'a?\\nb?' | {chat} | tail -n 1"));
        let last = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(prompt_of(&place, &last).contains("a?"), has_history, "{flags}");
    }
}

#[test]
#[cfg(unix)]
fn each_line_of_stdin_is_a_turn() {
    let place = place(template("qwen2"));
    place.write("lines.txt", "\u{feff}a?\r\n\r\n  \nb?\nc?");
    let chat = |flags: &str| {
        place.shell(&format!("$0 chat --device cpu --from base --max-tokens 2 {flags} < lines.txt"))
    };
    let answers = |flags: &str| -> Vec<Value> {
        let output = chat(&format!("--json {flags}"));
        assert!(output.status.success(), "{}", said(&output));
        let lines = String::from_utf8(output.stdout).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let turn = |role: &str, text: &str| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let all = answers("--system S");
    let text = |index: usize| all[index]["text"].as_str().unwrap();
    let [system, header] = [&*turn("system", "S"), "<|im_start|>assistant\n"];
    let history = turn("user", "a?") + &turn("assistant", text(0));
    assert_eq!(
        prompt_of(&place, &all[1]),
        format!("{system}{history}{}{header}", turn("user", "b?"))
    );
    assert_eq!(
        chat("--system S").stdout,
        format!("{}\n{}\n{}\n", text(0), text(1), text(2)).as_bytes()
    );

    let alone = place.json(
        &format!("{GENERATE} --from base --max-tokens 2 --prompt c?").replace("--max-tokens 8", ""),
    );
    assert_eq!(answers("--no-history")[2], alone["outputs"][0]);

    place.write("lines.txt", "again\n".repeat(9));
    assert_eq!(answers("").len(), 9);
    assert!(said(&chat("")).contains("drops its oldest"));
    place.write("lines.txt", b"a?\n\xff\n");
    let output = chat("");
    assert!(output.status.code() == Some(2) && said(&output).contains("line 2 of stdin"));
}
