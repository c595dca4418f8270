//! Picking a record on which to try a tuned model.

use super::Corpus;
use super::rows::Rows;
use super::tokens::MASKED;
use crate::Result;

/// A record on which to try a model, from [`Batches::example`](super::Batches::example).
///
/// ```
/// use halfstep::text::{BatchConfig, Batches, Reader};
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("pair.jsonl");
/// std::fs::write(&path, r#"{"prompt": "a", "completion": "b"}"#)?;
/// let batches = Batches::new(Reader::default().read(&[path], |_| ())?, BatchConfig::new(1, 8))?;
/// assert_eq!(batches.example()?.unwrap().prompt, [1]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Example {
    /// The ids before the first token that counts in the loss.
    pub prompt: Vec<u32>,
    /// The ids of the completion or of the assistant's first turn, with any end token.
    pub answer: Vec<u32>,
    /// Whether the record is kept out of training.
    pub is_held_out: bool,
}

impl Example {
    /// Returns the first of these rows that has a prompt.
    pub(super) fn first(corpus: &Corpus, rows: &Rows, is_held_out: bool) -> Result<Option<Self>> {
        for row in rows.iter().take_while(|_| corpus.has_prompts()) {
            let marked = corpus.tokens.marked(row)?;
            let prompt = Vec::from_iter(marked.iter().map_while(|id| id.checked_sub(MASKED)));
            let answer = marked[prompt.len()..].iter().copied().take_while(|&id| id < MASKED);
            if !prompt.is_empty() {
                return Ok(Some(Self { answer: answer.collect(), prompt, is_held_out }));
            }
        }
        Ok(None)
    }
}
