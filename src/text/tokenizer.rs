//! Turning text, prompts and records into token ids, and ids back into text.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokenizers::{Encoding, PostProcessor, Token, TruncationDirection};

use super::characters::Characters;
use super::chat::ChatTemplate;
use super::cuts::Cuts;
use super::invalid;
use super::plain::{boundary, line_of};
use super::records::Record;
use crate::{Device, Result, Tensor};

/// Text is encoded about this many bytes at a time, because encoding takes hundreds of times the
/// text's size in memory.
const PIECE: usize = 1 << 16;
/// Where [`Cuts`] proves nothing, text that is this many bytes away from a token is assumed not to
/// change its id.
const REACH: usize = 1024;

/// A Hugging Face tokenizer, with the start and end tokens of its model.
///
/// It comes from [`Tokenizer::open`], [`Pretrained::tokenizer`](super::Pretrained::tokenizer) or
/// [`TokenizerFiles::load`](super::TokenizerFiles::load).
///
/// ```
/// let corpus = halfstep::text::Reader::default().read_str("letters", "abc")?;
/// let tokenizer = corpus.tokenizer_files.load()?;
/// assert_eq!(tokenizer.encode("cab")?, [2, 0, 1]);
/// assert_eq!(tokenizer.decode(&[1, 0])?, "ba");
/// assert!(tokenizer.encode("dab").is_err());
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// The token that the tokenizer puts before a text. It is empty if there is none.
    pub(super) start: Vec<u32>,
    ends: Vec<u32>,
    /// What proves a cut safe. It is worked out for the first text that is long enough to cut.
    cuts: OnceLock<Option<Cuts>>,
    /// The token that fills the short rows of a batch.
    padding: u32,
    pub(super) template: Option<ChatTemplate>,
}

debug_with!([] Tokenizer, ends);

/// The tokens of one record.
pub struct Framed {
    pub ids: Vec<u32>,
    /// How many of the ids are not learned, because they belong to the prompt.
    pub prompt_len: usize,
}

pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    static POOL: LazyLock<Result<ThreadPool, ThreadPoolBuildError>> =
        LazyLock::new(|| ThreadPoolBuilder::new().num_threads(crate::threads()).build());
    if items.len() < 2 {
        return items.iter().map(work).collect();
    }
    let pool = POOL
        .as_ref()
        .map_err(|error| invalid(format!("cannot start the threads that tokenize: {error}")))?;
    pool.install(|| items.par_iter().map(work).collect())
}

/// The number of calls of [`guarded`] that are running, on all threads.
static GUARDS: AtomicUsize = AtomicUsize::new(0);

/// Whether some thread is inside a tokenizer or a file's reader, where a panic is caught.
///
/// The `tokenizers` and `parquet` crates panic on some files that contradict themselves. Halfstep returns an
/// error then, but Rust's default hook still prints the panic. A program's own
/// [hook](std::panic::set_hook) can stay silent while this is true.
pub fn is_catching_panics() -> bool {
    GUARDS.load(Relaxed) > 0
}

/// Runs a call of the `tokenizers` crate, and turns a panic inside it into an error.
pub fn guarded<R>(work: impl FnOnce() -> R) -> Result<R> {
    GUARDS.fetch_add(1, Relaxed);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    GUARDS.fetch_sub(1, Relaxed);
    outcome.map_err(|_| invalid("the tokenizer's files are damaged, or do not belong together"))
}

impl Tokenizer {
    pub(super) fn new(
        ends: Vec<u32>,
        padding: Option<u32>,
        inner: tokenizers::Tokenizer,
    ) -> Result<Self> {
        // To find the start token, apply the tokenizer's template to an id that no token has.
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = inner.post_process(text, None, true).map_err(invalid)?;
        let start = framed.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect();
        let padding = padding.or(ends.first().copied()).unwrap_or(0);
        Ok(Self { inner, start, ends, cuts: OnceLock::new(), padding, template: None })
    }

    /// The number of tokens. A model may have more logits than this, so pass it to
    /// [`Sampling::vocabulary`](crate::models::Sampling::vocabulary).
    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// The tokens that end a text, for [`Sampling::ends`](crate::models::Sampling::ends).
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    pub(super) fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(guarded(|| self.inner.encode_fast(text, false))?.map_err(invalid)?.get_ids().to_vec())
    }

    /// Finds a character that has no token. Some tokenizers silently drop such a character, and the
    /// others fail without naming it.
    pub(super) fn first_unknown(&self, text: &str) -> Option<char> {
        let is_known = |c: &char| {
            self.ids(&c.to_string()).is_ok_and(|ids| !ids.is_empty() || c.is_whitespace())
        };
        let find = |text: &str| Characters::of([text]).all.into_iter().find(|c| !is_known(c));
        find(text)?;
        // An added token is matched whole, so its characters need no tokens of their own.
        let added = self.inner.get_added_vocabulary().get_vocab().keys();
        find(&added.fold(text.to_owned(), |text, word| text.replace(word, "")))
    }

    /// Returns the ids of `text`, with no start or end token. It fails if a character has no token.
    /// A long text is encoded in pieces on all [threads](crate::threads).
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(text) {
            let line = line_of(c, text);
            return Err(invalid(format!(
                "line {line}: the model's tokenizer has no token for {c:?}"
            )));
        }
        self.in_pieces(text)
    }

    /// Encodes `texts` as one batch, and returns its ids and its mask, both I64 of `[texts, length]`.
    /// The mask is 1 at real tokens and 0 at padding.
    ///
    /// Each row has the tokenizer's special tokens, such as BERT's `[CLS]` and `[SEP]`, and its text is
    /// cut so that the row fits in `max_length`. Rows are padded on the right to the longest of them,
    /// with the padding token, or else with the end token.
    ///
    /// ```
    /// use halfstep::Device;
    /// use halfstep::text::{Reader, Tokenizer};
    ///
    /// let folder = tempfile::tempdir().unwrap();
    /// Reader::default().read_str("letters", "abc")?.tokenizer_files.save(&folder)?;
    /// let [ids, mask] = Tokenizer::open(&folder)?.encode_batch(&["cbac", "b"], 3, Device::Cpu)?;
    /// assert_eq!(ids.to_vec::<i64>()?, [2, 1, 0, 1, 0, 0]);
    /// assert_eq!(mask.to_vec::<i64>()?, [1, 1, 1, 1, 0, 0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn encode_batch(
        &self,
        texts: &[impl AsRef<str>],
        max_length: usize,
        device: Device,
    ) -> Result<[Tensor; 2]> {
        let special = self.inner.get_post_processor().map_or(0, |x| x.added_tokens(false));
        if max_length <= special {
            return Err(invalid(format!(
                "a length of {max_length} leaves no room for text beside {special} special tokens"
            )));
        }
        let texts: Vec<&str> = texts.iter().map(AsRef::as_ref).collect();
        let rows = in_parallel(&texts, |text| self.row(text, max_length - special))?;
        let length = rows.iter().map(Vec::len).max().unwrap_or(0);
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        for row in &rows {
            ids.extend((0..length).map(|i| i64::from(*row.get(i).unwrap_or(&self.padding))));
            mask.extend((0..length).map(|i| i64::from(i < row.len())));
        }
        let tensor = |values: &[i64]| Tensor::from_slice(values, &[rows.len(), length], device);
        Ok([tensor(&ids)?, tensor(&mask)?])
    }

    /// Returns the first `limit` ids of `text`, with the tokenizer's special tokens around them.
    fn row(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        let encode = || {
            let mut encoding = self.inner.encode_fast(text, false)?;
            encoding.truncate(limit, 0, TruncationDirection::Right);
            encoding.take_overflowing();
            self.inner.post_process(encoding, None, true)
        };
        Ok(guarded(encode)?.map_err(invalid)?.get_ids().to_vec())
    }

    /// Encodes a text piece by piece. Each piece is encoded with the end of the one before it in
    /// front, because some tokenizers mark the start of whatever they are given.
    fn in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        while start < text.len() {
            let end = start + self.cut(&text[start..]);
            pieces.push(start..end);
            start = end;
        }
        let encode = |&Range { start, end }: &Range<usize>| {
            let lead = boundary(text, start.saturating_sub(REACH));
            let known = if lead < start { self.ids(&text[lead..start])?.len() } else { 0 };
            Ok(self.ids(&text[lead..end])?.into_iter().skip(known).collect::<Vec<_>>())
        };
        Ok(in_parallel(&pieces, encode)?.concat())
    }

    /// Returns where the first piece ends, which is where the text that follows changes no id
    /// before it. Without a proof of that, spaces and line breaks are tried.
    fn cut(&self, text: &str) -> usize {
        if text.len() <= PIECE {
            return text.len();
        }
        if let Some(cuts) = self.cuts.get_or_init(|| Cuts::of(&self.inner)) {
            let mut places = (PIECE..text.len()).filter(|&at| text.is_char_boundary(at));
            let is_safe = |&at: &usize| cuts.is_between(&self.inner, &text[..at], &text[at..]);
            return places.find(is_safe).unwrap_or(text.len());
        }
        let bytes = text.as_bytes();
        let is_gap =
            |at: usize| bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace();
        let harmless = |&at: &usize| {
            let start = boundary(text, at - REACH);
            let end = boundary(text, at + REACH);
            let [whole, left] = [start..end, start..at].map(|part| self.ids(&text[part]).ok());
            whole.zip(left).is_some_and(|(whole, left)| whole.starts_with(&left))
        };
        (PIECE..text.len()).filter(|&at| is_gap(at)).take(64).find(harmless).unwrap_or(text.len())
    }

    /// Returns the text of some ids, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, false))?.map_err(invalid)
    }

    /// Returns what must come before `ids`, which is the start token unless they begin with it.
    fn lead(&self, ids: &[u32]) -> &[u32] {
        if ids.starts_with(&self.start) { &[] } else { &self.start }
    }

    /// Returns the ids to generate from. They are the ids that a training record with this prompt
    /// begins with, so they include the start token if the tokenizer has one. CRLF is read as LF.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let prompt = &prompt.replace("\r\n", "\n");
        if let Some(c) = self.first_unknown(prompt) {
            return Err(invalid(format!(
                "the model's tokenizer has no token for the prompt's {c:?}"
            )));
        }
        let ids = self.in_pieces(prompt)?;
        let mut ids = [self.lead(&ids), &ids].concat();
        // In the training text, a new document follows an end token.
        ids.extend(self.ends.first().filter(|_| prompt.is_empty() && ids.is_empty()));
        Ok(ids)
    }

    /// Encodes a prompt and its completion. The ids decode to the two texts in a row. Where
    /// possible they begin with the prompt's own ids, since the model will later get the prompt
    /// alone.
    fn joined(&self, prompt: &str, completion: &str, is_legacy: bool) -> Result<Framed> {
        let own = self.in_pieces(prompt)?;
        let whole = self.in_pieces(&format!("{prompt}{completion}"))?;
        if whole.starts_with(&own) {
            return Ok(Framed { ids: whole, prompt_len: own.len() });
        }
        // Some tokenizers put a space before whatever they are given. So the completion is encoded
        // after a short lead, which takes that space and is then cut off.
        for lead in ["", "\n", "0", ".", "a"] {
            let Ok(cut) = self.in_pieces(lead) else { continue };
            let Ok(led) = self.in_pieces(&format!("{lead}{completion}")) else { continue };
            let Some(rest) = led.strip_prefix(&cut[..]) else { continue };
            let ids = [&own, rest].concat();
            if is_legacy || self.decode(&ids)? == self.decode(&whole)? {
                return Ok(Framed { ids, prompt_len: own.len() });
            }
        }
        let prompt_len = own.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        Ok(Framed { ids: whole, prompt_len })
    }

    /// Encodes each record from its start token to its end token. A tokenizer without an end token
    /// uses a newline. With `is_legacy`, a record gets no start token, and always gets an end
    /// token, even if it already has one.
    pub(super) fn encode_records(
        &self,
        records: &[Record],
        is_legacy: bool,
    ) -> Result<Vec<Framed>> {
        let all = records.iter().flat_map(Record::texts);
        if let Some(c) = self.first_unknown(&all.collect::<String>()) {
            let record = records.iter().find(|x| x.texts().any(|text| text.contains(c)));
            let place = record.unwrap_or(&records[0]).place;
            return Err(invalid(format!("{place}: the model's tokenizer has no token for {c:?}")));
        }
        let newline = || self.in_pieces("\n").ok().filter(|ids| !ids.is_empty());
        let end = self.ends.first().map(|&id| vec![id]).or_else(newline).ok_or_else(|| {
            invalid("the model's tokenizer has neither an end token nor a newline, to put after each record")
        })?;
        in_parallel(records, |record| {
            let Framed { ids, prompt_len } =
                self.joined(record.prompt().unwrap_or_default(), record.text(), is_legacy)?;
            if is_legacy {
                return Ok(Framed { ids: [ids, end.clone()].concat(), prompt_len });
            }
            let mut lead = self.lead(&ids);
            let has_prompt = record.prompt().is_some();
            if has_prompt && prompt_len == 0 && self.start.is_empty() {
                lead = &end;
            }
            let has_end = ids[prompt_len..].last().is_some_and(|id| self.ends.contains(id));
            let prompt_len = if has_prompt { (lead.len() + prompt_len).max(1) } else { 0 };
            Ok(Framed { ids: [lead, &ids, if has_end { &[] } else { &end }].concat(), prompt_len })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_text_without_white_space_is_cut_for_a_tokenizer_like_llama_2s() {
        let tokens = ["▁", "日", "本", "日本", "▁日本"].map(String::from).into_iter();
        let bytes = (0..=u8::MAX).map(|byte| format!("<{byte:#04X}>"));
        let vocabulary = serde_json::Value::from_iter(tokens.chain(bytes).zip(0..));
        let merges = json!([["日", "本"], ["▁", "日本"]]);
        let parts = json!({
            "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "split": false },
            "model": { "type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": true },
        });
        let tokenizer =
            Tokenizer::new(Vec::new(), None, parts.to_string().parse().unwrap()).unwrap();
        let text = &format!("a{}", "語日本".repeat(PIECE / 4));
        // The first character boundary from `PIECE` on lies inside 日本, and is passed over.
        assert!(text[boundary(text, PIECE)..].starts_with('本'));
        assert_eq!(tokenizer.cut(text), boundary(text, PIECE) + '本'.len_utf8());
        assert!(tokenizer.encode(text).unwrap() == tokenizer.ids(text).unwrap());
    }

    #[test]
    fn a_long_text_is_cut_only_where_that_changes_no_id() {
        let text = "ab ba\nbab é ".repeat(PIECE / 6);
        let vocabulary = json!({ "a": 0, "b": 1, " ": 2, "\n": 3, "é": 4, "b ": 5, "ab ": 6 });
        let model =
            json!({ "type": "BPE", "vocab": vocabulary, "merges": [["b", " "], ["a", "b "]] });
        // The second normalizer marks the start of whatever it is given.
        for normalizer in [json!(null), json!({ "type": "Prepend", "prepend": "a" })] {
            let tokenizer = Tokenizer::new(
                Vec::new(),
                None,
                json!({ "normalizer": normalizer, "model": model }).to_string().parse().unwrap(),
            )
            .unwrap();
            assert!(tokenizer.cut(&text) < 2 * PIECE);
            assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids(&text).unwrap());
        }
    }
}
