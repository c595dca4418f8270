//! Turns as data sets write them, made into the messages that chat templates take.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// Each role of a chat template, with the speakers that stand for it in ShareGPT and its relatives.
const ROLES: [(&str, &[&str]); 4] = [
    ("system", &["system"]),
    ("user", &["user", "human", "prompter"]),
    ("assistant", &["assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"]),
    ("tool", &["tool", "observation", "function_response"]),
];

pub fn turn(role: &str, content: String) -> Value {
    json!({ "role": role, "content": content })
}

/// Returns a string with LF for CRLF, or a number or a truth value as it is written.
pub fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Parses a value that a table holds as a string of JSON. Any other value stays as it is.
fn parsed(value: &Value) -> Result<Cow<'_, Value>> {
    let Value::String(text) = value else { return Ok(Cow::Borrowed(value)) };
    ensure!(
        !text.trim_start_matches(['[', '{']).starts_with('\''),
        "it has Python's quotes and is not JSON; write the column with json.dumps"
    );
    Ok(Cow::Owned(serde_json::from_str(text).context("it is a string that is not JSON")?))
}

/// Returns the items of a list that may be written as a string. An empty string has none.
fn items(value: &Value) -> Result<Vec<Value>> {
    if value == "" {
        return Ok(Vec::new());
    }
    let Value::Array(items) = parsed(value)?.into_owned() else { bail!("it is not a list") };
    Ok(items)
}

/// Whether a value is meant as a list of turns, even if it is written as a string.
pub fn are_in(value: &Value) -> bool {
    let has_speaker = |list: &Value| ["role", "from"].iter().any(|key| list[0].get(key).is_some());
    match value.as_str().map(str::trim_start) {
        Some(text) if text.starts_with("[{'") => text.contains("'role': "),
        Some(text) => text.starts_with('[') && parsed(value).is_ok_and(|x| has_speaker(&x)),
        None => has_speaker(value),
    }
}

/// Reads a list of turns, each with a `role` and a `content`, or with a `from` and a `value`.
pub fn read(list: &Value) -> Result<Vec<Value>> {
    let turns = items(list)?;
    ensure!(!turns.is_empty(), "there are no turns");
    let read = |(number, turn)| message(turn).with_context(|| format!("turn {number}"));
    (1..).zip(&turns).map(read).collect()
}

fn message(turn: &Value) -> Result<Value> {
    let Ok(Value::Object(mut turn)) = parsed(turn).map(Cow::into_owned) else {
        bail!("it is not an object with a \"role\" and a \"content\"")
    };
    // A table gives each turn the keys of all turns, and templates test whether a key is there.
    turn.retain(|_, value| !value.is_null());
    let has_role = turn.contains_key("role");
    let keys = || Vec::from_iter(turn.keys().take(8));
    let Some(Value::String(speaker)) = turn.get("role").or(turn.get("from")) else {
        bail!("it has no \"role\" or \"from\" that is a string; its keys are {:?}", keys())
    };
    let said = match turn.get("content").or(turn.get("value")) {
        Some(said) => content(said)?,
        None if turn.contains_key("tool_calls") => String::new(),
        None => bail!("it has no \"content\" or \"value\"; its keys are {:?}", keys()),
    };
    let name = speaker.trim().to_lowercase();
    let role = match ROLES.iter().find(|(_, speakers)| speakers.contains(&name.as_str())) {
        Some((role, _)) => role.to_string(),
        None if name == "function_call" => return calls(said),
        // The template decides what other roles there are.
        None if has_role => speaker.clone(),
        None => bail!("it is from {speaker:?}, where human, gpt, system or tool is expected"),
    };
    turn.retain(|key, _| key != "from" && key != "value");
    turn.insert("role".into(), role.into());
    turn.insert("content".into(), said.into());
    Ok(turn.into())
}

/// Returns the text of a turn's content, which is a string or a list of parts.
fn content(content: &Value) -> Result<String> {
    let of_part = |part: &Value| {
        let kind = part["type"].as_str().unwrap_or("text");
        ensure!(
            kind.ends_with("text"),
            "it has a part of the type {kind:?}, and only text is read"
        );
        text_of(part.get("text").unwrap_or(part)).context("its content is not text")
    };
    content
        .as_array()
        .map_or(std::slice::from_ref(content), Vec::as_slice)
        .iter()
        .map(of_part)
        .collect()
}

/// Makes the assistant's turn from ShareGPT's `function_call`, which holds one call or a list.
fn calls(json: String) -> Result<Value> {
    let functions = match parsed(&json.into()).context("its call")?.into_owned() {
        Value::Array(functions) => functions,
        function => vec![function],
    };
    let calls =
        functions.iter().map(|function| json!({ "type": "function", "function": function }));
    Ok(json!({ "role": "assistant", "content": "", "tool_calls": Vec::from_iter(calls) }))
}

/// Reads Alpaca's `history`, which is a list of earlier instructions with their outputs.
pub fn history(list: &Value) -> Result<Vec<Value>> {
    let mut turns = Vec::new();
    for pair in items(list)? {
        let Some([asked, answered]) = pair.as_array().map(Vec::as_slice) else {
            bail!("it is not a list of pairs of an instruction and an output")
        };
        turns.extend([turn("user", content(asked)?), turn("assistant", content(answered)?)]);
    }
    Ok(turns)
}

/// Reads a list of the schemas of tools. An empty list is the same as none.
pub fn tools(list: &Value) -> Result<Option<Value>> {
    let tools = items(list)?;
    let tools: Vec<_> = tools.iter().map(|x| Ok(parsed(x)?.into_owned())).collect::<Result<_>>()?;
    Ok((!tools.is_empty()).then(|| tools.into()))
}

/// Returns the index from which the assistant's turns are learned. That is `start`, unless later
/// turns of the assistant have a `weight` of 0, as in OpenAI's format.
pub fn first_counted(messages: &[Value], start: usize) -> Result<usize> {
    let mut first = start;
    let mut has_learned = false;
    let answers = messages.iter().enumerate().skip(start).filter(|x| x.1["role"] == "assistant");
    for (index, turn) in answers {
        if turn["weight"].as_f64() == Some(0.0) {
            ensure!(
                !has_learned,
                "a turn with a \"weight\" of 0 follows one that is learned, and only the first turns can be left out"
            );
            first = index + 1;
        } else {
            has_learned = true;
        }
    }
    Ok(first)
}
