//! Conversations, and the chat templates that turn them into a model's text.

mod conversation;

pub use conversation::Conversation;
