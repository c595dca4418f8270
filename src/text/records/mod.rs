//! Records: the rows of JSON, CSV and Parquet files, as what a model learns from each.

mod columns;
pub mod json;
mod shapes;
pub mod table;
mod turns;

use std::fmt;

pub use columns::Columns;
use serde_json::Value;
pub use shapes::{Row, Shapes};

use super::{Conversation, OnEvent};
use crate::base::words::{plural, printable};

pub struct Record {
    pub place: Place,
    pub content: Content,
}

/// What a model learns from a record.
#[derive(Debug, PartialEq)]
pub enum Content {
    /// A text, all of which is learned.
    Text(String),
    /// A completion that is learned, after a prompt that is not.
    Pair {
        prompt: String,
        completion: String,
    },
    Chat(Conversation),
}

/// Where a record lies in its file, for messages. Lines and records count from 1.
#[derive(Clone, Copy)]
pub enum Place {
    /// The line on which the record begins.
    Line(usize),
    /// A record of a JSON array, which may share its line with all the others.
    Item { number: usize, line: usize },
    /// A record of a file that has no lines.
    #[cfg(feature = "containers")]
    Number(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(line) => write!(to, "line {line}"),
            Self::Item { number, line } => write!(to, "record {number} on line {line}"),
            #[cfg(feature = "containers")]
            Self::Number(number) => write!(to, "record {number}"),
        }
    }
}

impl Record {
    /// The prompt, if the record is a prompt and a completion.
    pub fn prompt(&self) -> Option<&str> {
        match &self.content {
            Content::Pair { prompt, .. } => Some(prompt),
            _ => None,
        }
    }

    /// The text or the completion. A conversation has neither, and gives an empty string.
    pub fn text(&self) -> &str {
        match &self.content {
            Content::Text(text) | Content::Pair { completion: text, .. } => text,
            Content::Chat(_) => "",
        }
    }

    fn turns(&self) -> &[Value] {
        match &self.content {
            Content::Chat(conversation) => &conversation.messages,
            _ => &[],
        }
    }

    /// All of the record's text, in pieces.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let said = self.turns().iter().filter_map(|turn| turn["content"].as_str());
        self.prompt().into_iter().chain([self.text()]).chain(said)
    }
}

/// Warns of records in the file `name` that can be learned, but are probably not what was meant.
pub fn warn_of_slips(name: &str, records: &[Record], on_event: OnEvent) {
    const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
    let is_blank = |text: &Value| text.as_str().is_some_and(|text| text.trim().is_empty());
    let is_silent = |turn: &Value| {
        turn["role"] == "assistant" && is_blank(&turn["content"]) && turn["tool_calls"].is_null()
    };
    let mut unanswered = records.iter().filter(|record| match record.prompt() {
        Some(_) => record.text().trim().is_empty(),
        None => record.turns().iter().any(is_silent),
    });
    if let Some(Record { place, .. }) = unanswered.next() {
        let count = plural(1 + unanswered.count(), "record");
        report!(on_event, Warning, "in {name}, the answer is empty in {count}, first at {place}");
    }
    let mut roles = records.iter().flat_map(|record| {
        record.turns().iter().filter_map(|turn| Some((record.place, turn["role"].as_str()?)))
    });
    if let Some((place, role)) = roles.find(|(_, role)| !ROLES.contains(role)) {
        let role = printable(role);
        report!(
            on_event,
            Warning,
            "in {name}, {place} has a turn of the unusual role {role}, which is not learned"
        );
    }
}
