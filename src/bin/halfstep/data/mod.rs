//! Text, records and token files, and the tokenizers between them.

mod characters;
mod corpus;
mod files;
mod framing;
mod input;
mod records;
mod rows;
pub mod text;
mod token_file;
mod tokenizer;
mod tokens;
mod width;
mod windows;

pub use corpus::{BUILT_IN, Base, Corpus, Reading};
pub use files::Files;
#[cfg(feature = "hub")]
pub use files::NAMES;
pub use rows::{Rows, positions};
pub use tokenizer::Tokenizer;
pub use tokens::Tokens;
pub use windows::{Score, Windows};
