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

use super::Conversation;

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

    /// All of the record's text, in pieces.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let turns: &[Value] = match &self.content {
            Content::Chat(conversation) => &conversation.messages,
            _ => &[],
        };
        let said = turns.iter().filter_map(|turn| turn["content"].as_str());
        self.prompt().into_iter().chain([self.text()]).chain(said)
    }
}
