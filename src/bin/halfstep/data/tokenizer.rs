//! Between text and ids.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{LazyLock, Once};

use anyhow::{Result, anyhow, bail};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokenizers::{Encoding, Token};

use super::characters::Characters;
use super::text::{self, boundary};

/// Text is encoded about this many bytes at a time, since that takes hundreds of times its size.
const PIECE: usize = 1 << 16;
/// Text this many bytes away is taken to change no id.
const REACH: usize = 1024;

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// What it starts a text with, which is one token or none.
    pub(super) start: Vec<u32>,
}

pub(super) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    static POOL: LazyLock<Result<ThreadPool, ThreadPoolBuildError>> =
        LazyLock::new(|| ThreadPoolBuilder::new().num_threads(halfstep::threads()).build());
    if items.len() < 2 {
        return items.iter().map(work).collect();
    }
    let pool = POOL
        .as_ref()
        .map_err(|error| anyhow!("cannot start the threads that tokenize: {error}"))?;
    pool.install(|| items.par_iter().map(work).collect())
}

/// `tokenizers` panics on some files that contradict themselves. Inside `work` that is an error.
pub(super) fn guarded<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                usual(info)
            }
        }));
    });
    let before = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(before);
    outcome
        .unwrap_or_else(|_| bail!("the tokenizer's files are damaged, or do not belong together"))
}

impl Tokenizer {
    pub(super) fn new(inner: tokenizers::Tokenizer) -> Result<Self> {
        // Its template goes around an id that no token has.
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = inner.post_process(text, None, true).map_err(|error| anyhow!(error))?;
        let start = framed.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect();
        Ok(Self { inner, start })
    }

    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        let encoding =
            guarded(|| self.inner.encode_fast(text, false).map_err(|error| anyhow!(error)))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Some tokenizers drop what they do not know, and the others do not say what it was.
    pub(super) fn first_unknown(&self, text: &str) -> Option<char> {
        let is_known = |c: &char| {
            self.ids(&c.to_string()).is_ok_and(|ids| !ids.is_empty() || c.is_whitespace())
        };
        let find = |text: &str| Characters::of([text]).all.into_iter().find(|c| !is_known(c));
        find(text)?;
        // An added token is matched whole, so its characters need none of their own.
        let added = self.inner.get_added_vocabulary().get_vocab().keys();
        find(&added.fold(text.to_owned(), |text, word| text.replace(word, "")))
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(text) {
            bail!("line {}: the model's tokenizer has no token for {c:?}", text::line_of(c, text));
        }
        self.in_pieces(text)
    }

    /// Each piece is encoded after the end of the one before, since some tokenizers mark the start of what they get.
    pub(super) fn in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let end = start + self.cut(&text[start..]);
            pieces.push([boundary(text, start.saturating_sub(REACH)), start, end]);
            start = end;
        }
        let encode = |&[lead, start, end]: &[usize; 3]| {
            let known = if lead < start { self.ids(&text[lead..start])?.len() } else { 0 };
            Ok(self.ids(&text[lead..end])?.into_iter().skip(known).collect::<Vec<_>>())
        };
        Ok(in_parallel(&pieces, encode)?.concat())
    }

    /// The end of the first piece: a space or line break whose sequel changes no id before it.
    fn cut(&self, text: &str) -> usize {
        let bytes = text.as_bytes();
        let is_gap =
            |at: usize| bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace();
        let harmless = |&at: &usize| {
            let (start, end) = (boundary(text, at - REACH), boundary(text, at + REACH));
            let [whole, left] = [start..end, start..at].map(|part| self.ids(&text[part]).ok());
            whole.zip(left).is_some_and(|(whole, left)| whole.starts_with(&left))
        };
        (PIECE..text.len()).filter(|&at| is_gap(at)).take(64).find(harmless).unwrap_or(text.len())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, false).map_err(|error| anyhow!(error)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_text_is_cut_only_where_that_changes_no_id() {
        let text = "ab ba\nbab é ".repeat(PIECE / 6);
        let vocabulary = json!({ "a": 0, "b": 1, " ": 2, "\n": 3, "é": 4, "b ": 5, "ab ": 6 });
        let model =
            json!({ "type": "BPE", "vocab": vocabulary, "merges": [["b", " "], ["a", "b "]] });
        // The second marks the start of whatever it is given.
        for normalizer in [json!(null), json!({ "type": "Prepend", "prepend": "a" })] {
            let tokenizer = Tokenizer::new(
                json!({ "normalizer": normalizer, "model": model }).to_string().parse().unwrap(),
            )
            .unwrap();
            assert!(tokenizer.cut(&text) < 2 * PIECE);
            assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids(&text).unwrap());
        }
    }
}
