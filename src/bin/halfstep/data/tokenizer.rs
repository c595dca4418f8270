//! Between text and ids.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Context, Result, anyhow, bail};
use rayon::prelude::*;

use super::records::Record;
use super::text;

/// Text is encoded about this many bytes at a time, since that takes hundreds of times its size.
const PIECE: usize = 1 << 16;
/// Text this many bytes away is taken to change no id.
const REACH: usize = 1024;

pub struct Tokenizer(pub(super) tokenizers::Tokenizer);

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    // Only the first call sets the number.
    _ = rayon::ThreadPoolBuilder::new().num_threads(halfstep::threads()).build_global();
    items.par_iter().map(work).collect()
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

/// The first character that starts at `at` or later, or the end.
fn boundary(text: &str, at: usize) -> usize {
    (at..text.len()).find(|&i| text.is_char_boundary(i)).unwrap_or(text.len())
}

pub(super) fn distinct(text: &str) -> BTreeSet<char> {
    // One at a time, since collecting would first copy and sort the whole text.
    let mut characters = BTreeSet::new();
    characters.extend(text.chars());
    characters
}

impl Tokenizer {
    pub fn vocabulary(&self) -> usize {
        self.0.get_vocab_size(true)
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        self.framed(text, false)
    }

    fn framed(&self, text: &str, with_special: bool) -> Result<Vec<u32>> {
        let encoding =
            guarded(|| self.0.encode_fast(text, with_special).map_err(|error| anyhow!(error)))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Some tokenizers drop what they do not know, and the others do not say what it was.
    fn first_unknown(&self, text: &str) -> Option<char> {
        let is_known = |c: &char| {
            self.ids(&c.to_string()).is_ok_and(|ids| !ids.is_empty() || c.is_whitespace())
        };
        let find = |text: &str| distinct(text).into_iter().find(|c| !is_known(c));
        find(text)?;
        // An added token is matched whole, so its characters need none of their own.
        let added = self.0.get_added_vocabulary().get_vocab().keys();
        find(&added.fold(text.to_owned(), |text, word| text.replace(word, "")))
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(text) {
            bail!("line {}: the model's tokenizer has no token for {c:?}", text::line_of(c, text));
        }
        self.in_pieces(text)
    }

    /// The ids of a prompt, after any token that the tokenizer starts a text with.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(prompt) {
            bail!("the model's tokenizer has no token for the prompt's {c:?}");
        }
        self.framed(prompt, true)
    }

    /// The ids of the records, each followed by `end` or else a newline, and where their prompts lie.
    pub fn encode_records(
        &self,
        records: &[Record],
        end: Option<u32>,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let all = records.iter().flat_map(|x| [x.prompt.as_str(), &x.text]);
        if let Some(c) = self.first_unknown(&all.collect::<String>()) {
            let record = records.iter().find(|x| x.prompt.contains(c) || x.text.contains(c));
            let line = record.map_or(0, |x| x.line);
            bail!("line {line}: the model's tokenizer has no token for {c:?}");
        }
        let end =
            end.map(|id| vec![id]).or_else(|| self.ids("\n").ok().filter(|ids| !ids.is_empty()));
        let end = end.context("the model's tokenizer has neither an end token nor a newline, to put after each record")?;
        let encode = |Record { prompt, text, .. }: &Record| {
            let (prompt_ids, mut ids) =
                (self.in_pieces(prompt)?, self.in_pieces(&format!("{prompt}{text}"))?);
            // No token may span the two, since the model will be given the prompt alone.
            if !ids.starts_with(&prompt_ids) {
                ids = [prompt_ids.clone(), self.in_pieces(text)?].concat();
            }
            Ok((prompt_ids.len(), ids))
        };
        let (mut ids, mut prompts) = (Vec::new(), Vec::new());
        for (prompt_len, own) in in_parallel(records, encode)? {
            prompts.push(ids.len()..ids.len() + prompt_len);
            ids.extend(own.iter().chain(&end));
        }
        Ok((ids, prompts))
    }

    /// Each piece is encoded after the end of the one before, since some tokenizers mark the start of what they get.
    fn in_pieces(&self, text: &str) -> Result<Vec<u32>> {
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
        guarded(|| self.0.decode(ids, false).map_err(|error| anyhow!(error)))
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
            let tokenizer = Tokenizer(
                json!({ "normalizer": normalizer, "model": model }).to_string().parse().unwrap(),
            );
            assert!(tokenizer.cut(&text) < 2 * PIECE);
            assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids(&text).unwrap());
        }
    }
}
