//! Between text and ids.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use rayon::prelude::*;

use super::records::Record;
use super::text;

/// Text is encoded about this many bytes at a time, since that takes hundreds of times its size.
const PIECE: usize = 1 << 16;

pub struct Tokenizer(pub(super) tokenizers::Tokenizer);

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    // Only the first call sets the number.
    _ = rayon::ThreadPoolBuilder::new().num_threads(halfstep::threads()).build_global();
    items.par_iter().map(work).collect()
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
        Ok(self.0.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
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
        Ok(self.0.encode_fast(prompt, true).map_err(|error| anyhow!(error))?.get_ids().to_vec())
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

    fn in_pieces(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(self.cut(text));
            pieces.push(piece);
            text = rest;
        }
        Ok(in_parallel(&pieces, |piece| self.ids(piece))?.concat())
    }

    /// The end of the first piece: a space or line break at which cutting changes no id nearby.
    fn cut(&self, text: &str) -> usize {
        let bytes = text.as_bytes();
        let is_gap =
            |at: usize| bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace();
        let harmless = |&at: &usize| {
            let boundary = |from: usize| {
                (from..text.len()).find(|&i| text.is_char_boundary(i)).unwrap_or(text.len())
            };
            let (start, end) = (boundary(at - 1024), boundary(at + 1024));
            let [whole, left, right] =
                [start..end, start..at, at..end].map(|part| self.ids(&text[part]).ok());
            left.zip(right).is_some_and(|(left, right)| whole == Some([left, right].concat()))
        };
        (PIECE..text.len()).filter(|&at| is_gap(at)).take(64).find(harmless).unwrap_or(text.len())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids, false).map_err(|error| anyhow!(error))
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
        // The second marks the start of whatever it is given, so it can never be cut.
        for (normalizer, cuts) in
            [(json!(null), true), (json!({ "type": "Prepend", "prepend": "a" }), false)]
        {
            let tokenizer = Tokenizer(
                json!({ "normalizer": normalizer, "model": model }).to_string().parse().unwrap(),
            );
            assert_eq!(tokenizer.cut(&text) < text.len(), cuts);
            assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids(&text).unwrap());
        }
    }
}
