//! Finding the assistant's turns in the text of a conversation.
//!
//! With most templates, a turn lies between the text of the earlier turns, with the prompt for an
//! answer, and the text of the turns up to this one. Both are prefixes of the whole. But Qwen3's
//! template drops the reasoning of earlier turns, and Mistral's moves the tools to the last question.
//! Their turns are found by other means.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Conversation;
use super::isolation::Outcome;
use super::jinja::{self, REASONING, Renderer};

/// The text of a conversation, with the bytes of it that count in the loss.
#[derive(Serialize, Deserialize)]
pub struct Turns {
    pub text: String,
    pub counted: Vec<Range<usize>>,
    /// Whether the last turn that counts follows another text than the model gets as a prompt.
    pub differs_from_prompt: bool,
    /// Whether the template wrote nothing for a turn that has content or calls a tool.
    pub drops_answer: bool,
}

/// What a template writes after an answer.
#[derive(Clone, Copy)]
pub struct Closing<'a> {
    /// The text after the last answer, up to and including its end token. It is empty if there is none.
    pub last: &'a str,
    /// The special tokens, any of which may end an earlier answer instead.
    pub tokens: &'a [&'a str],
}

/// An answer's content may change only this many bytes before it, as it does those of an empty
/// `<think>` block. Beyond that, the difference would take in earlier turns.
const MAX_LEAD: usize = 32;

/// Returns a word that is not in `text`, and that a template's filters will leave as it is.
pub fn marker(text: &str) -> String {
    let numbers = (7_305_918_264u64..).map(|number| number.to_string());
    numbers.into_iter().find(|word| !text.contains(word)).unwrap_or_default()
}

impl Turns {
    /// Renders a conversation, and finds the turns that count.
    pub fn find(
        renderer: &Renderer,
        conversation: &Conversation,
        closing: Closing,
    ) -> Outcome<Self> {
        let text = renderer.render(&renderer.messages, false)?;
        let mut turns =
            Self { text, counted: Vec::new(), differs_from_prompt: false, drops_answer: false };
        let messages = conversation.messages.iter().enumerate().skip(conversation.first_counted);
        for (index, message) in messages.filter(|(_, x)| x["role"] == "assistant") {
            let turn = turns.locate(renderer, index, message, closing);
            let turn = turn.filter(|turn| turns.end() <= turn.start && turn.start <= turn.end);
            let turn = turn.ok_or_else(|| {
                format!(
                    "the text of the earlier turns is not a prefix of the whole, and the assistant's message {} cannot be found in it",
                    index + 1
                )
            })?;
            let has_text = message["content"].as_str().is_some_and(|text| !text.trim().is_empty());
            let is_empty = turns.text[turn.clone()].trim() == closing.last.trim();
            turns.drops_answer |= is_empty && (has_text || calls_tools(message));
            turns.counted.push(turn);
        }
        Ok(turns)
    }

    /// Where the latest turn that has been found ends.
    fn end(&self) -> usize {
        self.counted.last().map_or(0, |turn| turn.end)
    }

    fn locate(
        &mut self,
        renderer: &Renderer,
        index: usize,
        message: &Value,
        closing: Closing,
    ) -> Option<Range<usize>> {
        let render = |count, asks| renderer.render(&renderer.messages[..count], asks).ok();
        let prompt = render(index, true).unwrap_or_default();
        let start = (!prompt.is_empty() && self.text.starts_with(&prompt)).then_some(prompt.len());
        self.differs_from_prompt = start.is_none() && index > 0;
        let so_far = render(index + 1, false).unwrap_or_default();
        if let Some(start) = start
            && let Some(turn) = so_far.get(start..).filter(|_| self.text.starts_with(&so_far))
        {
            return Some(start..start + through(turn, closing.last).len());
        }
        let found = match calls_tools(message) {
            true => self.search(&prompt, &so_far, closing.last)?,
            false => self.compare(renderer, index, message, closing)?,
        };
        Some(start.unwrap_or(found.start)..found.end)
    }

    /// Finds a turn by rendering the conversation with a marker as its content. The turn is what
    /// differs from the real text.
    fn compare(
        &self,
        renderer: &Renderer,
        index: usize,
        message: &Value,
        closing: Closing,
    ) -> Option<Range<usize>> {
        let marker = marker(&self.text);
        let mut marked = message.clone();
        marked.as_object_mut()?.retain(|key, _| !REASONING.contains(&key.as_str()));
        marked["content"] = match message["content"].is_array() {
            true => json!([{ "type": "text", "text": marker }]),
            false => json!(marker),
        };
        let mut messages = renderer.messages.clone();
        messages[index] = jinja::message(&marked);
        let other = renderer.render(&messages, false).ok()?;
        let (before, after) = other.split_once(&marker)?;
        let mut ends = [closing.last].into_iter().chain(closing.tokens.iter().copied());
        let later = ends.find_map(|end| after.strip_prefix(end)).unwrap_or(after);
        let end = self.text.strip_suffix(later)?.len();
        let same = before.chars().zip(self.text.chars()).take_while(|(a, b)| a == b);
        let start = same.map(|(c, _)| c.len_utf8()).sum();
        (before.len() <= start + MAX_LEAD).then_some(start..end)
    }

    /// Finds a turn with tool calls, which a marker cannot replace, by searching for what the
    /// template writes for it while it is the last turn.
    fn search(&self, prompt: &str, so_far: &str, closing: &str) -> Option<Range<usize>> {
        let header = longest_suffix(prompt, so_far)?;
        let turn = through(&so_far[so_far.rfind(header)? + header.len()..], closing);
        let rest = &self.text[self.end()..];
        let kept = longest_suffix(turn, rest)?.trim_start();
        let start = self.end() + rest.find(kept).filter(|_| kept.len() > closing.len())?;
        Some(start..start + kept.len())
    }
}

fn calls_tools(message: &Value) -> bool {
    message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
}

/// Cuts off what follows the last `closing` of a turn, or else the white space at its end.
fn through<'a>(turn: &'a str, closing: &str) -> &'a str {
    match turn.rfind(closing).filter(|_| !closing.is_empty()) {
        Some(at) => &turn[..at + closing.len()],
        None => turn.trim_end(),
    }
}

/// Returns the longest end of `text` that occurs in `other`.
fn longest_suffix<'a>(text: &'a str, other: &str) -> Option<&'a str> {
    let starts = Vec::from_iter(text.char_indices().map(|(at, _)| at));
    let first = starts.partition_point(|&at| !other.contains(&text[at..]));
    Some(&text[*starts.get(first)?..])
}
