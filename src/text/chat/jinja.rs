//! minijinja, set up as `transformers` sets up Jinja.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use minijinja_contrib::pycompat;
use serde_json::Map;

use super::Conversation;
use super::date::Date;
use super::isolation::Outcome;
use super::json::tojson;

const NAME: &str = "template";
/// The keys under which a message may hold the assistant's reasoning.
pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The most characters of a template's own complaint that an error repeats.
const MAX_COMPLAINT: usize = 400;

/// Compiles a template, which will see these variables beside those of each conversation.
pub fn compile(
    source: &str,
    variables: &Map<String, serde_json::Value>,
) -> Outcome<Environment<'static>> {
    let refusal = |reason: String| Error::new(ErrorKind::InvalidOperation, reason);
    let date = match variables.get("now") {
        Some(now) => now.as_str().unwrap_or(&now.to_string()).parse()?,
        None => Date::default(),
    };
    let mut jinja = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    jinja.set_syntax(syntax.map_err(describe)?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(pycompat::unknown_method_callback);
    jinja.add_filter("tojson", tojson);
    jinja.add_function("raise_exception", move |words: String| Err::<(), _>(refusal(words)));
    jinja.add_function("strftime_now", move |pattern: &str| date.format(pattern).map_err(refusal));
    // In Python, `None` cannot be iterated, and whatever has a length is a sequence.
    jinja.add_test("iterable", |x: &Value| !x.is_none() && x.try_iter().is_ok());
    jinja.add_test("sequence", |x: &Value| x.is_undefined() || x.len().is_some());
    jinja.add_filter("length", length);
    jinja.add_filter("count", length);
    for (name, value) in variables {
        jinja.add_global(name.clone(), Serde(value));
    }
    // `generation` marks the assistant's text and prints nothing, as `with` does. The parser finds
    // each such tag, so the same word in a string or a comment is left alone.
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    while let Err(error) = jinja.add_template_owned(NAME, source.clone()) {
        let word = error.range().unwrap_or_default();
        match source.get(word.clone()) {
            Some("generation") => source.replace_range(word, "with"),
            Some("endgeneration") => source.replace_range(word, "endwith"),
            _ => return Err(describe(error)),
        }
    }
    Ok(jinja)
}

/// Returns the length of a value. In Jinja, that of an undefined one is 0.
fn length(value: &Value) -> Result<usize, Error> {
    match value.kind() {
        ValueKind::Undefined => Ok(0),
        ValueKind::Iterable => Ok(value.try_iter()?.count()),
        _ => minijinja::filters::length(value),
    }
}

/// Describes an error in one line that is safe to print.
fn describe(error: Error) -> String {
    let words = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it takes too much time or memory".into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}, {detail}"),
        (kind, None) => kind.to_string(),
    };
    let words = words.chars().take(MAX_COMPLAINT).map(|c| if c.is_control() { ' ' } else { c });
    let place = error.line().map(|line| format!(" (at its line {line})")).unwrap_or_default();
    words.chain(place.chars()).collect()
}

/// Converts a message as `transformers` does, which drops its nulls and gives its reasoning under
/// the names that templates read.
pub fn message(message: &serde_json::Value) -> Value {
    let mut keys = Map::new();
    let reasoning = REASONING.iter().map(|&key| &message[key]).find(|x| !x.is_null());
    keys.extend(reasoning.map(|text| ("thinking".into(), text.clone())));
    let own = message.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    keys.extend(own.map(|(key, value)| (key.clone(), value.clone())));
    keys.extend(reasoning.map(|text| ("reasoning_content".into(), text.clone())));
    Serde(keys).into()
}

/// A template that is ready to render one conversation, or parts and variations of it.
pub struct Renderer {
    jinja: Environment<'static>,
    pub messages: Vec<Value>,
    tools: Value,
    /// The most bytes of text that the template may write.
    max_len: usize,
}

impl Renderer {
    /// Sets limits that grow with the conversation. They leave room for a template that goes over
    /// all of the messages again for each message.
    pub fn new(mut jinja: Environment<'static>, conversation: &Conversation) -> Self {
        let bytes = conversation.bytes();
        let count = conversation.messages.len() as u64;
        jinja.set_fuel(Some(1_000_000 + bytes * (16 + count)));
        Self {
            jinja,
            messages: conversation.messages.iter().map(message).collect(),
            tools: Serde(&conversation.tools).into(),
            max_len: (1 << 18) + 32 * bytes as usize,
        }
    }

    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Outcome<String> {
        let mut context = vec![
            ("messages", messages.to_vec().into()),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        // A variable may stand in for the tools or the documents.
        for (name, value) in [("tools", self.tools.clone()), ("documents", ().into())] {
            if !value.is_none() || self.jinja.globals().all(|(known, _)| known != name) {
                context.push((name, value));
            }
        }
        let template = self.jinja.get_template(NAME).map_err(describe)?;
        let text = template.render(Value::from_pairs(context)).map_err(describe)?;
        match text.len() {
            0 => Err("it writes no text".into()),
            len if len > self.max_len => Err(format!("it writes too much text, {len} bytes")),
            _ => Ok(text),
        }
    }
}
