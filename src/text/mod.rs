//! Tokenizers, text data, and published models by name. This module needs the feature `text`.
//!
//! - [`Pretrained`] finds a model in a folder or, with the feature `hub`, on the Hugging Face hub.
//! - [`Tokenizer`] turns text into token ids and back, and [`Completion`] decodes a stream of them.
//! - [`ChatTemplate`] renders a [`Conversation`], and [`Chat`] holds one with a model.
//! - [`Reader`] reads text, records and token files as a [`Corpus`].
//! - [`Batches`] draws training batches from a corpus, and [`Evaluation`] scores a model on one.
//!
//! Nothing here prints. A call that may take long reports what it does as [`Event`]s.
//!
//! ```
//! use halfstep::models::{Gpt, GptConfig, LanguageModel};
//! use halfstep::text::{BatchConfig, Batches, Reader};
//!
//! let corpus = Reader::default().read_str("a rhyme", &"hey diddle diddle ".repeat(9))?;
//! let model = Gpt::new(&GptConfig::new(corpus.vocabulary(), 8, 1, 2, 16), halfstep::Device::Cpu)?;
//! let batches = Batches::new(corpus, BatchConfig::new(4, 8))?;
//! let [ids, targets, _] = &batches.step(0)?[0];
//! assert!(model.loss(ids, targets)?.item()? > 0.0);
//! # Ok::<(), halfstep::Error>(())
//! ```

/// Formats a sentence, and hands it to a caller's callback as the given kind of [`Event`].
macro_rules! report {
    ($on_event:expr, $kind:ident, $($words:tt)*) => {
        ($on_event)($crate::text::Event::$kind(&format!($($words)*)))
    };
}

mod adapter;
mod batches;
mod characters;
mod chat;
mod completion;
#[cfg(feature = "containers")]
mod containers;
mod corpus;
mod cuts;
mod evaluation;
mod example;
mod files;
mod folder;
mod gguf;

#[cfg(feature = "hub")]
pub mod hub;
mod input;
mod packing;
mod pair;
mod plain;
mod pretrained;
mod records;
mod rows;
mod token_file;
mod tokenizer;
mod tokens;
mod width;

use std::fmt::Display;
use std::path::Path;

pub use batches::{BatchConfig, Batches, MicroBatch};
pub use chat::{Chat, ChatTemplate, Conversation, EncodedConversation};
pub use completion::Completion;
pub use corpus::{Corpus, Reader};
pub use evaluation::{Evaluation, Score};
pub use example::Example;
pub use files::TokenizerFiles;
pub use gguf::Gguf;
pub use packing::PackedBatch;
pub use plain::read_to_string;
pub use pretrained::Pretrained;
pub use records::Columns;
pub use tokenizer::{Tokenizer, is_catching_panics};

use crate::{Error, Result};

/// What a slow call reports while it works. To ignore all events, pass `|_| ()` as the callback.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A sentence for the user, about a choice that was made or a wait that has begun.
    Notice(&'a str),
    /// A sentence for the user, about a fault that does not stop the call.
    Warning(&'a str),
    /// The data with this name is about to be read or tokenized, which may take much memory.
    Loading(&'a str),
    /// More of a large file has been downloaded.
    #[non_exhaustive]
    Download {
        /// The bytes that have arrived.
        received: u64,
        /// The size of the file.
        total: u64,
    },
}

#[cfg(all(doctest, feature = "hub"))]
#[doc = include_str!("../../docs/text.md")]
struct Guide;

type OnEvent<'a> = &'a dyn Fn(Event);

/// Runs `work`, and turns its error, with all of its causes, into the error of the named file.
fn in_file<R>(name: impl AsRef<Path>, work: impl FnOnce() -> anyhow::Result<R>) -> Result<R> {
    work().map_err(|error| Error::file(name.as_ref(), format!("{error:#}")))
}

/// Splits an id on the hub, which is NAME or OWNER/NAME with an optional @REVISION, into the
/// repository and the revision. It returns `None` for a name of any other form.
fn split_hub_id(id: &str) -> Option<(&str, &str)> {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (repository, revision) = id.split_once('@').unwrap_or((id, "main"));
    let is_id = repository.split('/').count() <= 2 && repository.split('/').all(is_word);
    // A revision becomes a path in the cache. These are most of git's rules for a reference's name.
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && !part.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
    };
    (is_id && revision.split('/').all(is_part)).then_some((repository, revision))
}

/// Makes the error for text, ids or settings that cannot be used, where no file is to blame.
fn invalid(reason: impl Display) -> Error {
    Error::Setting(reason.to_string())
}
