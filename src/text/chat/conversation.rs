//! The turns of a conversation, as a chat template takes them.

use serde_json::{Value, json};

/// The messages that a chat template renders.
///
/// ```
/// let mut conversation = halfstep::text::Conversation::default();
/// conversation.push("user", "What is the capital of France?");
/// conversation.push("assistant", "Paris.");
/// assert_eq!(conversation.messages[1]["content"], "Paris.");
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// JSON objects with a `role` and a `content`. A template may read other keys of theirs too,
    /// such as `tool_calls`.
    pub messages: Vec<Value>,
    /// The JSON schemas of the functions that the assistant may call.
    pub tools: Option<Value>,
    /// The assistant's turns count in the loss from this index of `messages` on.
    pub first_counted: usize,
}

impl Conversation {
    /// Makes a conversation without tools, in which all of the assistant's turns count.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Appends a message. The usual roles are `system`, `user` and `assistant`.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// Returns the size of the messages and the tools as JSON.
    pub(super) fn bytes(&self) -> u64 {
        self.messages.iter().chain(&self.tools).map(|json| json.to_string().len() as u64).sum()
    }

    /// Refuses what no template can render.
    pub(super) fn check(&self) -> Result<(), String> {
        match self.messages.iter().position(|message| !message["role"].is_string()) {
            Some(index) => Err(format!("message {} is not an object with a role", index + 1)),
            None if self.messages.is_empty() => Err("there are no messages".into()),
            None => Ok(()),
        }
    }
}
