//! A model's chat template, and the limits under which it runs.

use std::cell::LazyCell;
use std::sync::OnceLock;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Conversation;
use super::isolation::{self, Limits, Outcome};
use super::jinja::{self, Renderer};
use super::turns::marker;
use crate::Result;
use crate::text::invalid;

/// The Jinja program that turns a [`Conversation`] into a model's text, as `apply_chat_template` of
/// `transformers` does. It comes from [`Tokenizer::template`](crate::text::Tokenizer::template).
///
/// A template runs in a child process, with limits on its time and memory. It is not compiled until
/// it is used, so a model whose template is broken still loads.
///
/// ```
/// use halfstep::text::{Conversation, Reader};
///
/// let mut files = Reader::default().read_str("letters", "abc")?.tokenizer_files;
/// files.set_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}");
/// let mut conversation = Conversation::default();
/// conversation.push("user", "Hi");
/// assert_eq!(files.load()?.template().unwrap().render(&conversation, true)?, "user: Hi");
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct ChatTemplate {
    /// The template, or the reason why the model's files give none that can be used.
    source: Outcome<String>,
    /// The template for conversations with tools, if the model has one of its own for them.
    pub(in crate::text) tool_use: Option<String>,
    /// The special tokens, and what the user has set.
    pub(in crate::text) variables: Map<String, Value>,
    example: OnceLock<[String; 2]>,
}

debug_with!([] ChatTemplate, variables);

impl ChatTemplate {
    /// Takes a template as `tokenizer_config.json` has it, which is a string or a list of named
    /// ones.
    pub(in crate::text) fn new(entry: &Value, variables: Map<String, Value>) -> Self {
        let named = |name: &str| {
            let listed = entry.as_array().into_iter().flatten().find(|x| x["name"] == name);
            listed.map_or(&entry[name], |x| &x["template"]).as_str().map(String::from)
        };
        let source = entry.as_str().map(String::from).or_else(|| named("default"));
        let fault = "chat_template in tokenizer_config.json has no template named default";
        let source = source.ok_or(fault.into());
        Self { source, tool_use: named("tool_use"), variables, example: OnceLock::new() }
    }

    /// The template's Jinja text. It is empty if the model has only named templates, and no default.
    pub fn source(&self) -> &str {
        self.source.as_deref().unwrap_or_default()
    }

    /// Whether the template asks for the date, and gets 26 July 2024 since the variable `now` is not
    /// [set](crate::text::TokenizerFiles::set_chat_variable). It never gets the clock's date.
    pub fn uses_default_date(&self) -> bool {
        self.source().contains("strftime_now") && !self.variables.contains_key("now")
    }

    /// Returns the text of a conversation. With `add_generation_prompt`, it ends with the header of
    /// an answer.
    pub fn render(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let render = |x: &Renderer, _: &_| x.render(&x.messages, add_generation_prompt);
        let text = self.run(std::slice::from_ref(conversation), render).collect::<Outcome<_>>();
        text.map_err(invalid)
    }

    /// Does some work with the template on each conversation, within limits. The caller must stop at
    /// the first error.
    pub(super) fn run<R: Serialize + DeserializeOwned>(
        &self,
        conversations: &[Conversation],
        work: impl Fn(&Renderer, &Conversation) -> Outcome<R>,
    ) -> impl Iterator<Item = Outcome<R>> {
        let compile = |source: &str| jinja::compile(source, &self.variables);
        let default = LazyCell::new(move || compile(self.source.as_ref()?));
        let tool_use = LazyCell::new(move || self.tool_use.as_deref().map(compile));
        let outcomes = isolation::map(conversations, limits, move |conversation| {
            conversation.check()?;
            let for_tools = conversation.tools.as_ref().and_then(|_| (*tool_use).clone());
            let jinja = for_tools.unwrap_or_else(|| (*default).clone())?;
            work(&Renderer::new(jinja, conversation), conversation)
        });
        outcomes.map(|outcome| outcome.map_err(|why| format!("the chat template fails: {why}")))
    }

    /// Returns what the template writes before and after the answer to one question. Both are empty
    /// if it cannot render that.
    pub(super) fn example(&self) -> &[String; 2] {
        self.example.get_or_init(|| {
            let answer = marker(self.source());
            let mut conversation = Conversation::default();
            conversation.push("user", "Hello");
            conversation.push("assistant", &answer);
            let text = self.render(&conversation, false).unwrap_or_default();
            <[&str; 2]>::from(text.split_once(&answer).unwrap_or_default()).map(String::from)
        })
    }
}

/// Returns limits that are far above what published templates need. Finding the turns renders the
/// conversation again for each message, so the time grows with both its length and its size.
fn limits(conversation: &Conversation) -> Limits {
    let bytes = conversation.bytes();
    let for_size = Duration::from_micros(bytes * conversation.messages.len() as u64);
    Limits { cpu_time: Duration::from_secs(3) + for_size, memory: (256 << 20) + 256 * bytes }
}
