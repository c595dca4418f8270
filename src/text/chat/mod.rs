//! Conversations, and the chat templates that turn them into a model's text.

mod conversation;
mod date;
mod encode;
mod isolation;
mod jinja;
mod json;
mod records;
mod session;
mod template;
mod turns;

pub use conversation::Conversation;
pub use encode::EncodedConversation;
pub use records::RecordEncoder;
pub use session::Chat;
pub use template::ChatTemplate;

#[cfg(all(doctest, feature = "hub"))]
#[doc = include_str!("../../../docs/chat.md")]
struct Guide;
