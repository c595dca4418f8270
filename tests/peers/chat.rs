//! Chat templates against `transformers`, and a published model against its recorded results.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use halfstep::Result;
use halfstep::text::{Conversation, Pretrained};
use serde_json::{Value, json};

use crate::chats::{save_model, template, turns};

/// What templates take for granted of Jinja and of Python.
const PYTHON: &str = "{{ [none, true, 1.0, 'it\\'s', {'a': 'b\\n'}] }} {{ none }} {{ missing }}\r
{{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }} {{ 1 is sequence }} {{ missing|length }}
{{ messages|tojson(indent=0) }} {{ messages|tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{{ [1e-7, 1e16, 1e15, 0.00001, -2.5, [], {}, {1: 2}]|tojson(indent='\t') }} {{ '<&>'|tojson + '<' }}
{{ ' a b '.split() }} {{ 'a,b,c'.split(',', 1) }} {{ 'ab'.startswith(('x', 'a')) }} {{ 'héllo'[1:3] }} {{ 7 // 2 }}
{{ messages|map(attribute='role')|unique|join(', ')|title }} {{ documents is none }} {{ eos_token }}\n";

fn conversations() -> Vec<Conversation> {
    let mut ruled =
        turns(&[" Héllo <b> & 'you'\n", "<think>\nhm\n</think>\n\n\"Hi\" </s>", "🙂?", "No\u{7f}"]);
    ruled.insert(0, json!({ "role": "system", "content": "Be brief. " }));
    ruled[4]["reasoning"] = "so".into();
    let function = json!({ "name": "add", "arguments": { "b": 2.5, "a": ["<é>", null, true] } });
    let mut called = Conversation::new(turns(&["Sum?", "3"]));
    let call =
        json!({ "role": "assistant", "content": null, "tool_calls": [{ "function": function }] });
    called.messages.splice(1..1, [call, json!({ "role": "tool", "content": "3" })]);
    let schema =
        json!({ "name": "add", "description": "It's a \"sum\"", "parameters": { "required": [] } });
    called.tools = Some(json!([{ "type": "function", "function": schema }]));
    vec![Conversation::new(turns(&["Hi"])), Conversation::new(ruled), called]
}

#[test]
#[ignore = "needs transformers"]
fn saved_templates_render_as_in_transformers() -> Result<()> {
    let root = tempfile::tempdir()?;
    let styles = ["llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma"];
    let mut cases = Vec::new();
    for (name, source) in
        styles.map(|x| (x, template(x))).into_iter().chain([("python", PYTHON.into())])
    {
        let folder = root.path().join(name);
        save_model(&folder, "an older template", 8);
        let mut files = Pretrained::open(&folder, |_| ())?.tokenizer_files;
        files.set_chat_template(&source);
        for thinks in [true, false] {
            files.set_chat_variable("enable_thinking", thinks);
            files.save(&folder)?;
            let tokenizer = files.load()?;
            for (conversation, asks) in conversations().iter().flat_map(|x| [(x, true), (x, false)])
            {
                let text = tokenizer.template().unwrap().render(conversation, asks).ok();
                let ids = match asks {
                    true => tokenizer.encode_chat_prompt(conversation).ok(),
                    false => tokenizer.encode_conversation(conversation).ok().map(|x| x.ids),
                };
                let Conversation { messages, tools, .. } = conversation;
                let arguments = json!({ "tools": tools, "add_generation_prompt": asks, "enable_thinking": thinks });
                cases.push(json!({ "folder": folder, "messages": messages, "arguments": arguments, "text": text, "ids": ids }));
            }
        }
    }
    std::fs::write(root.path().join("cases.json"), json!(cases).to_string())?;
    crate::python("chat.py", root.path());
    Ok(())
}

#[test]
#[ignore = "needs a model from the hub, and recorded results in $HALFSTEP_SHARED/reference/chat"]
fn an_instruct_model_matches_its_recorded_chats() -> Result<()> {
    let shared = std::env::var_os("HALFSTEP_SHARED").expect("HALFSTEP_SHARED is not set");
    let folder = Path::new(&shared).join("reference/chat");
    let cases: Value = serde_json::from_slice(&std::fs::read(folder.join("cases.json"))?).unwrap();
    let from = cases["from"].as_str().unwrap();
    let tokenizer = match Pretrained::open(from, |_| ()) {
        Err(error) if error.to_string().contains("taken for a model on the hub") => {
            return Ok(writeln!(
                std::io::stderr(),
                "SKIPPED, since the hub did not serve it: {error}"
            )?);
        }
        opened => opened?.tokenizer()?,
    };
    let run = |words: &[&str]| -> Value {
        let mut command = Command::new(halfstep_tests::command());
        command.args(words).args([
            "--json",
            "--device",
            "cpu",
            "--precision",
            "fp32",
            "--from",
            from,
        ]);
        let output = command.output().unwrap();
        let words = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout).expect(&words)
    };
    let check_loss = |data: &Path, want: &Value| {
        let report = run(&["eval", "--data", data.to_str().unwrap()]);
        let [got, want, epsilon] =
            [&report["loss"], want, &cases["tolerance"]["fp32"]].map(|x| x.as_f64().unwrap());
        approx::assert_abs_diff_eq!(got, want, epsilon = epsilon);
        report["tokens"].clone()
    };
    assert_eq!(check_loss(&folder.join("records.jsonl"), &cases["loss"]), cases["counted_tokens"]);

    let scratch = tempfile::tempdir()?;
    let record = scratch.path().join("record.jsonl");
    for case in cases["conversations"].as_array().unwrap() {
        let conversation = Conversation::new(case["messages"].as_array().unwrap().clone());
        assert_eq!(tokenizer.template().unwrap().render(&conversation, false)?, case["text"]);
        let tokens = tokenizer.encode_conversation(&conversation)?;
        assert_eq!(json!(tokens.ids), case["ids"]);
        assert_eq!(Value::from_iter(tokens.counted.into_iter().map(u8::from)), case["counted"]);
        std::fs::write(&record, json!({ "messages": case["messages"] }).to_string())?;
        check_loss(&record, &case["loss"]);
    }
    for case in cases["answers"].as_array().unwrap() {
        let count = case["ids"].as_array().unwrap().len().to_string();
        let prompt = case["prompt"].as_str().unwrap();
        let report =
            run(&["generate", "--temperature", "0", "--max-tokens", &count, "--prompt", prompt]);
        for key in ["prompt_ids", "ids", "text"] {
            assert_eq!(report["outputs"][0][key], case[key]);
        }
    }
    Ok(())
}
