//! Reading the data files as tokens.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::characters::Characters;
use super::framing::Framed;
use super::input::Input;
use super::records::Record;
use super::tokens::{Part, UNCOUNTED};
use super::{Files, Tokenizer, Tokens};
use crate::allocator;

pub const BUILT_IN: &str = include_str!("../../../../assets/corpus.txt");

/// The text that stands for all of the data in an estimate.
const SAMPLE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Reading {
    /// Whether to read the data as a run with the first version of the defaults did, so that one can
    /// resume. Only the last file counts, only `.jsonl` has records, and those form one stream.
    pub is_legacy: bool,
    /// Whether a model's tokenizer may stop after a sample, which is enough to time a step.
    pub is_estimate: bool,
}

/// The folder of the model whose tokenizer is to be used, and that tokenizer's files.
pub type Base<'a> = Option<(&'a Path, &'a Files)>;

/// The tokens of a record, or of a file that has none.
pub struct Span {
    pub range: Range<usize>,
    pub has_prompt: bool,
}

#[derive(Default)]
pub struct Corpus {
    /// What messages call it.
    pub name: String,
    pub tokens: Tokens,
    /// The tokenizer's, to save with the model.
    pub files: Files,
    pub records: usize,
    /// Where each record lies, if each is to be scored alone. Otherwise the tokens are one stream.
    pub spans: Option<Vec<Span>>,
    /// How many times as large the data is as what was tokenized. It is 1 but in an estimate.
    pub scale: f64,
    /// What tokenizing the rest would take.
    pub time_saved: Duration,
}

enum Encoder {
    Characters(Characters),
    Model(Box<Tokenizer>),
    /// All the files hold tokens already.
    None,
}

impl Corpus {
    pub fn read(paths: &[PathBuf], base: Base, reading: Reading) -> Result<Arc<Self>> {
        type Key = (Vec<PathBuf>, Option<PathBuf>, Reading);
        /// So that the runs of a sweep tokenize their text once.
        static LATEST: Mutex<Option<(Key, Arc<Corpus>)>> = Mutex::new(None);
        let key = (paths.to_vec(), base.map(|(folder, _)| folder.into()), reading);
        let mut latest = LATEST.lock();
        if let Some((_, corpus)) = latest.as_ref().filter(|(known, _)| *known == key) {
            return Ok(corpus.clone());
        }
        let mut inputs = Vec::new();
        for path in &paths[if reading.is_legacy { paths.len() - 1 } else { 0 }..] {
            let name = path.display().to_string();
            let input = allocator::loading(&name, || Input::read(path, reading.is_legacy))?;
            inputs.push((name, input));
        }
        Ok(latest.insert((key, Self::new(inputs, base, reading)?)).1.clone())
    }

    /// Of [`BUILT_IN`], or of the `kept` one of the build that began a run.
    pub fn built_in(kept: Option<&str>, base: Base) -> Result<Arc<Self>> {
        let text = Input::Text(kept.unwrap_or(BUILT_IN).replace("\r\n", "\n"));
        Self::new(vec![("the built-in text".into(), text)], base, Reading::default())
    }

    fn new(mut inputs: Vec<(String, Input)>, base: Base, reading: Reading) -> Result<Arc<Self>> {
        let name = match &inputs[..] {
            [(only, _)] => only.clone(),
            all => format!("the {} files from {} on", all.len(), all[0].0),
        };
        let files = base.map(|(_, files)| files.clone()).unwrap_or_default();
        let mut corpus = Self { name: name.clone(), files, scale: 1.0, ..Self::default() };
        let encoder = allocator::loading(&name, || corpus.encoder(&inputs, base))?;
        let has_tokens = inputs.iter().any(|(_, input)| matches!(input, Input::Tokens(_)));
        if reading.is_estimate && base.is_some() && !has_tokens {
            let bytes: usize = inputs.iter().flat_map(|(_, x)| x.texts()).map(str::len).sum();
            corpus.scale = (bytes as f64 / SAMPLE_BYTES as f64).max(1.0);
            inputs.iter_mut().for_each(|(_, input)| input.shorten(corpus.scale.recip()));
        }
        let is_one_line = |record: &Record| !record.text.contains('\n');
        let are_lines =
            |(_, x): &(_, Input)| matches!(x, Input::Records(all) if all.iter().all(is_one_line));
        let (are_lines, start) = (inputs.iter().all(are_lines), Instant::now());
        let (mut spans, mut last) = (Vec::new(), None);
        for (name, input) in inputs {
            let before = corpus.tokens.len;
            allocator::loading(&name, || {
                let part = corpus.encode(input, &encoder, reading, &mut spans)?;
                if let Part::Marked(ids) = &part {
                    last = ids.last().copied();
                }
                Ok(corpus.tokens.push(&name, part)?)
            })?;
            ensure!(corpus.tokens.len > before, "{name}: the file is empty of tokens");
        }
        corpus.time_saved = start.elapsed().mul_f64(corpus.scale - 1.0);
        // A newline that only ever ends a record can end generation too.
        let has_end = matches!(&encoder, Encoder::Model(x) if !corpus.files.ends(x).is_empty());
        if let Some(newline) = last.filter(|_| are_lines && !has_end) {
            corpus.files.end_at(newline);
        }
        let has_prompts = spans.iter().any(|span| span.has_prompt);
        corpus.spans = (has_prompts && !reading.is_legacy).then_some(spans);
        Ok(Arc::new(corpus))
    }

    /// Without a `base`, it makes the tokenizer's files too.
    fn encoder(&mut self, inputs: &[(String, Input)], base: Base) -> Result<Encoder> {
        let holds_tokens = |(_, input): &(String, Input)| matches!(input, Input::Tokens(_));
        if inputs.iter().all(holds_tokens) {
            return Ok(Encoder::None);
        } else if let Some((from, files)) = base {
            let (from, cure) = (from.display(), "without one, give .bin tokens");
            let found = files
                .tokenizer()
                .with_context(|| format!("cannot load the tokenizer of {from}"))?;
            let found =
                found.with_context(|| format!("text needs a tokenizer.json in {from}; {cure}"))?;
            return Ok(Encoder::Model(found.into()));
        }
        ensure!(
            !inputs.iter().any(holds_tokens),
            "token files and text go together only with --from, whose tokenizer made the tokens"
        );
        let characters = Characters::of(inputs.iter().flat_map(|(_, input)| input.texts()));
        self.files.use_characters(&characters.all);
        Ok(Encoder::Characters(characters))
    }

    /// The tokens of the next file. It adds their `spans`.
    fn encode(
        &mut self,
        input: Input,
        encoder: &Encoder,
        reading: Reading,
        spans: &mut Vec<Span>,
    ) -> Result<Part> {
        let start = self.tokens.len;
        let part = match (input, encoder) {
            (Input::Tokens(file), _) => Part::File(file),
            (Input::Text(text), Encoder::Characters(all)) => all.encode_in_place(text),
            (Input::Text(text), Encoder::Model(tokenizer)) => {
                Part::Marked(tokenizer.encode(&text)?)
            }
            (Input::Records(records), _) => {
                let mut all = Vec::new();
                for (record, (ids, prompt_len)) in
                    records.iter().zip(self.frame(&records, encoder, reading)?)
                {
                    let at = start + all.len();
                    spans.push(Span {
                        range: at..at + ids.len(),
                        has_prompt: record.prompt.is_some(),
                    });
                    all.extend(ids[..prompt_len].iter().map(|id| id | UNCOUNTED));
                    all.extend(&ids[prompt_len..]);
                }
                self.records += records.len();
                return Ok(Part::Marked(all));
            }
            (Input::Text(_), Encoder::None) => unreachable!("text has an encoder"),
        };
        spans.push(Span { range: start..start + part.len(), has_prompt: false });
        Ok(part)
    }

    fn frame(
        &self,
        records: &[Record],
        encoder: &Encoder,
        reading: Reading,
    ) -> Result<Vec<Framed>> {
        let characters = match encoder {
            Encoder::Model(x) => {
                return x.encode_records(records, &self.files.ends(x), reading.is_legacy);
            }
            Encoder::Characters(characters) => characters,
            Encoder::None => unreachable!("records have an encoder"),
        };
        // The newline is the end token, and so it also stands for an empty prompt.
        let frame = |record: &Record| {
            let is_empty = record.prompt.as_deref() == Some("") && !reading.is_legacy;
            let prompt = if is_empty { "\n" } else { record.prompt() };
            (characters.encode(&format!("{prompt}{}\n", record.text)), prompt.chars().count())
        };
        Ok(records.iter().map(frame).collect())
    }

    /// What a resumed run knows its data by.
    pub fn fingerprint(&self) -> String {
        format!("{} tokens with the checksum {:08x}", self.tokens.len, self.tokens.checksum)
    }

    /// The size of the vocabulary that ends at the largest id.
    pub fn vocabulary(&self) -> usize {
        self.tokens.largest as usize + 1
    }

    pub fn check_ids(&self, vocabulary: usize) -> Result<()> {
        if let Some((name, place, id)) = self.tokens.first_past(vocabulary)? {
            bail!(
                "{name}: token id {id} at index {place} is past the model's vocabulary of {vocabulary}"
            );
        }
        Ok(())
    }
}
