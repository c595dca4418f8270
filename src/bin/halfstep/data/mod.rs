//! Text, records and token files, and the tokenizers between them.

mod corpus;
mod files;
mod records;
pub mod text;
mod tokenizer;
mod tokens;
mod windows;

pub use corpus::{BUILT_IN, Corpus};
pub use files::Files;
#[cfg(feature = "hub")]
pub use files::NAMES;
pub use tokenizer::Tokenizer;
pub use tokens::Tokens;
pub use windows::Windows;
