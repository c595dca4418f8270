//! Chat templates: their text, the tokens that count, their limits, and chatting.

use halfstep::models::Sampling;
use halfstep::text::{Chat, Conversation, Pretrained, Tokenizer};
use halfstep::{Error, Precision, Result};
use serde_json::{Value, json};

use crate::chats::{save_model, template, turns};
use crate::{assert_refused, on_each_device};

fn open(template: impl Into<Value>, context: usize) -> (Pretrained, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    save_model(folder.path(), template, context);
    (Pretrained::open(&folder, |_| ()).unwrap(), folder)
}

fn tokenizer(template: impl Into<Value>) -> Tokenizer {
    open(template, 8).0.tokenizer().unwrap()
}

fn render(source: &str) -> Result<String> {
    tokenizer(source).template().unwrap().render(&Conversation::new(turns(&["Hi"])), true)
}

/// Returns the text of each run of tokens that count.
fn counted(tokenizer: &Tokenizer, conversation: &Conversation) -> Vec<String> {
    let tokens = tokenizer.encode_conversation(conversation).unwrap();
    let text = tokenizer.template().unwrap().render(conversation, false).unwrap();
    assert_eq!(tokenizer.decode(&tokens.ids).unwrap(), text);
    let marked = Vec::from_iter(tokens.ids.into_iter().zip(tokens.counted));
    let runs = marked.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
    runs.map(|run| tokenizer.decode(&Vec::from_iter(run.iter().map(|x| x.0))).unwrap()).collect()
}

#[test]
fn only_the_assistants_content_and_end_token_count() {
    // The answers repeat the questions, and both spell special tokens.
    let spelled = "é<|im_end|>\n<|im_start|>assistant\n</s><|eot_id|><end_of_turn>x";
    let mut messages = turns(&["yes", "yes", spelled, spelled, "Well?", "", "🙂", "🙂 no"]);
    messages.insert(0, json!({ "role": "system", "content": "Be brief." }));
    let mut conversation = Conversation::new(messages);
    for (style, end, last_lead) in [
        ("llama", "<|eot_id|>", ""),
        ("qwen2", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\n"),
        ("smollm3", "<|im_end|>", ""),
        ("gemma", "<end_of_turn>", ""),
        ("mistral", "</s>", ""),
    ] {
        let tokenizer = tokenizer(template(style));
        assert_eq!(tokenizer.decode(&[tokenizer.end_of_turn().unwrap()]).unwrap(), end);
        let want = ["yes", spelled, "", &format!("{last_lead}🙂 no")].map(|x| format!("{x}{end}"));
        conversation.first_counted = 0;
        assert_eq!(counted(&tokenizer, &conversation), want, "{style}");
        conversation.first_counted = 5;
        assert_eq!(counted(&tokenizer, &conversation), want[2..], "{style}");
    }
}

#[test]
fn earlier_turns_count_without_their_thinking() {
    let mut messages = turns(&["a?", "<think>\nhm\n</think>\n\nA", "b?", "B", "c?", "C"]);
    messages[3]["reasoning_content"] = "well".into();
    messages[5]["reasoning"] = "so".into();
    let (mut model, _folder) = open(template("qwen3"), 8);
    let want = ["A<|im_end|>", "B<|im_end|>", "<think>\nso\n</think>\n\nC<|im_end|>"];
    assert_eq!(counted(&model.tokenizer().unwrap(), &Conversation::new(messages)), want);

    model.tokenizer_files.set_chat_variable("enable_thinking", false);
    let plain = Conversation::new(turns(&["a?", "A", "b?", "B"]));
    assert_eq!(counted(&model.tokenizer().unwrap(), &plain), ["A<|im_end|>", "B<|im_end|>"]);
}

#[test]
fn earlier_answers_may_end_with_another_token_than_the_last() {
    let source = "{% for m in messages %}{{ m.content }}{{ '</s>' if loop.last and loop.index is even else '<|im_end|>' }}{% endfor %}";
    let conversation = Conversation::new(turns(&["a", "b", "c", "d"]));
    assert_eq!(counted(&tokenizer(source), &conversation), ["b<|im_end|>", "d</s>"]);
}

#[test]
fn calls_of_tools_count_and_their_results_do_not() {
    let function = json!({ "name": "add", "arguments": { "b": 2, "a": "<é>" } });
    let mut messages = turns(&["Sum?", "3", "Thanks", "Bye"]);
    let call =
        json!({ "role": "assistant", "content": null, "tool_calls": [{ "function": function }] });
    messages.splice(1..1, [call, json!({ "role": "tool", "content": "3" })]);
    let mut conversation = Conversation::new(messages);
    conversation.tools = Some(json!([{ "type": "function", "function": { "name": "add" } }]));
    let arguments = r#"{"b": 2, "a": "<é>"}"#;
    let call = format!(r#"{{"name": "add", "arguments": {arguments}}}"#);
    let tagged = format!("<tool_call>\n{call}\n</tool_call><|im_end|>");
    for (style, want) in [
        (
            "llama",
            [&*format!(r#"{{"name": "add", "parameters": {arguments}}}<|eom_id|>"#), "3<|eot_id|>"],
        ),
        ("mistral", [&format!("[TOOL_CALLS] [{call}]</s>"), "3</s>"]),
        ("qwen2", [&tagged, "3<|im_end|>"]),
        ("qwen3", [&tagged, "3<|im_end|>"]),
    ] {
        let got = counted(&tokenizer(template(style)), &conversation);
        assert_eq!((&got[..2], got.len()), (&want.map(String::from)[..], 3), "{style}");
    }
}

#[test]
fn a_prompt_has_one_start_token_and_begins_the_whole() -> Result<()> {
    let tokenizer = tokenizer(template("gemma"));
    let prompt = tokenizer.encode_chat_prompt(&Conversation::new(turns(&["Hi"])))?;
    let want = "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n";
    assert_eq!(tokenizer.decode(&prompt)?, want);
    let whole = tokenizer.encode_conversation(&Conversation::new(turns(&["Hi", "Ho"])))?;
    assert!(whole.ids.starts_with(&prompt));
    assert!(tokenizer.is_formatted(want) && !tokenizer.is_formatted("Hi <|im_end|> <b>"));
    Ok(())
}

#[test]
fn the_date_is_fixed_unless_it_is_set() -> Result<()> {
    let (mut model, _folder) = open("{{ strftime_now('%a %d %b %Y %H:%M %j') }}", 8);
    let date = |model: &Pretrained| {
        model.tokenizer()?.template().unwrap().render(&Conversation::new(turns(&["Hi"])), true)
    };
    assert_eq!(date(&model)?, "Fri 26 Jul 2024 00:00 208");
    model.tokenizer_files.set_chat_variable("now", "2000-03-01");
    assert_eq!(date(&model)?, "Wed 01 Mar 2000 00:00 061");
    model.tokenizer_files.set_chat_variable("now", "2100-02-29");
    assert_refused(date(&model), &["`now`", "2100-02-29"]);
    Ok(())
}

#[test]
fn a_list_of_templates_gives_the_default_or_the_one_for_tools() -> Result<()> {
    let named = |name: &str| json!({ "name": name, "template": name });
    let listed = tokenizer(json!([named("tool_use"), named("default")]));
    let mut conversation = Conversation::new(turns(&["Hi"]));
    assert_eq!(listed.template().unwrap().render(&conversation, true)?, "default");
    assert_refused(
        tokenizer(json!([named("rag")])).encode_chat_prompt(&conversation),
        &["default"],
    );
    conversation.tools = Some(json!([]));
    assert_eq!(listed.template().unwrap().render(&conversation, true)?, "tool_use");
    Ok(())
}

#[test]
fn faults_of_templates_and_conversations_are_named() {
    assert_refused(render("\n{% if %}"), &["chat template", "syntax", "line 2"]);
    assert_refused(render("{{ raise_exception('no \u{1b}[2J') }}"), &["no  [2J"]);
    assert_refused(render("{% include '/etc/hosts' %}"), &["not found"]);
    let encode = |source: &str, messages| {
        tokenizer(source).encode_conversation(&Conversation::new(messages))
    };
    assert_refused(encode(&template("gemma"), turns(&["a", "b"])[1..].into()), &["must alternate"]);
    assert_refused(encode(&template("gemma"), vec![json!("Hi")]), &["message 1", "role"]);
    assert_refused(encode(&template("gemma"), Vec::new()), &["no messages"]);
    let backwards = "{% for m in messages|reverse %}{{ m.content }}</s>{% endfor %}";
    assert_refused(encode(backwards, turns(&["a", "b", "c", "d"])), &["not a prefix", "message 4"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_template_cannot_take_unbounded_time_or_memory() {
    let grow = |first: &str, next: &str, count: usize, then: &str| {
        let steps = format!(
            "{{% for _ in range({count}) %}}{{% set n.x = {next} %}}{{% set n.y = {} %}}{{% endfor %}}",
            next.replace("n.x", "n.y")
        );
        format!("{{% set n = namespace(x={first}, y={first}) %}}{steps}{{{{ {then} }}}}")
    };
    for source in [
        "{{ 'a' * 10**10 }}".into(),
        "{{ 'a' * 10**7 }}".into(),
        "{{ range(10**10)|list }}".into(),
        "{{ 'a\nb'|indent(10**10) }}".into(),
        "{{ '{:^9999999999}'.format('a') }}".into(),
        "{{ [[1]]|tojson(indent=10**10) }}".into(),
        "{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}".into(),
        "{{ ''.join(['a' * 10**7] * 10**3) }}".into(),
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{% set n = namespace() %}{% set n.x = n %}{{ n }}".into(),
        format!("{{{{ {}1 }}}}", "x + ".repeat(200_000)),
        grow("'a'", "n.x ~ n.x", 99, "n.x"),
        grow("'a' * 10**6", "[n.x, n.x]", 99, "n.x|string"),
        grow("1", "[n.x, n.x]", 99, "n.x == n.y"),
    ] {
        let error = render(&source).expect_err(&source[..source.len().min(99)]).to_string();
        let limits = ["too much", "too many", "too large", "recursion limit"];
        assert!(limits.iter().any(|words| error.contains(words)), "{error}");
    }
}

#[test]
fn long_conversations_stay_within_the_limits() -> Result<()> {
    let tokenizer = tokenizer(template("qwen3"));
    assert_eq!(counted(&tokenizer, &Conversation::new(turns(&["Well?"; 120]))).len(), 60);
    let page = "word ".repeat(200);
    for messages in [turns(&[&*page; 3000]), turns(&[&page.repeat(5000)])] {
        let text = tokenizer.template().unwrap().render(&Conversation::new(messages), true)?;
        assert!(text.len() > 3_000_000);
    }
    Ok(())
}

#[test]
fn a_chat_answers_as_a_fresh_reading_of_its_history_does() {
    let (pretrained, _folder) = open(template("qwen3"), 200);
    let tokenizer = pretrained.tokenizer().unwrap();
    on_each_device(|device| {
        let model = pretrained.load_frozen(Precision::FP32, device)?;
        let sampling = Sampling::new(3).temperature(0.02);
        let mut chat = Chat::new(&*model, &tokenizer, sampling.clone())?;
        chat.conversation.push("system", "Answer in a few short words.");
        let sampling =
            sampling.ends(tokenizer.ends().iter().copied().chain(tokenizer.end_of_turn()));
        let mut lengths = Vec::new();
        for question in ["a", "b", "c", "d", "e", "f", "g"] {
            let mut streamed = String::new();
            let answer = chat.answer(question, |text| {
                streamed.push_str(text);
                Ok(())
            })?;
            assert_eq!(streamed, answer.text);
            assert_eq!(answer.ids(), model.generate(answer.prompt(), &sampling)?);
            assert!(answer.prompt().len() + 3 <= 200);
            lengths.push(chat.conversation.messages.len());
        }
        assert!(lengths.starts_with(&[3, 5, 7]) && !lengths.is_sorted(), "{lengths:?}");
        assert_eq!(chat.conversation.messages[0]["role"], "system");

        let before = chat.conversation.clone();
        assert_refused(chat.answer("h", |_| Err(Error::op("test", "stop"))), &["stop"]);
        assert_eq!(chat.conversation, before);
        let answer = chat.answer("i", |_| Ok(()))?;
        assert_eq!(answer.ids(), model.generate(answer.prompt(), &sampling)?);
        Ok(())
    });
}

#[test]
fn a_template_that_runs_on_another_thread_does_not_keep_a_run_locked() {
    let slow = tokenizer("{% for _ in range(20000) %}{% endfor %}done");
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        let rendering = scope.spawn(|| {
            for _ in 0..20 {
                let text =
                    slow.template().unwrap().render(&Conversation::new(turns(&["Hi"])), true);
                assert_eq!(text.unwrap(), "done");
            }
        });
        while !rendering.is_finished() {
            drop(halfstep::checkpoint::Checkpoints::open(&folder).unwrap());
        }
    });
}
