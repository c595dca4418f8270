//! Reading the data file as tokens.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::records::{self, Record};
use super::{Files, Tokenizer, Tokens, text};

pub const BUILT_IN: &str = include_str!("../../../../assets/corpus.txt");

/// Text and its tokens are held in memory, where a token file is only mapped.
const MOST_TEXT_MIB: u64 = 4096;

#[derive(Clone)]
pub struct Corpus {
    /// What messages call it.
    pub name: String,
    pub tokens: Arc<Tokens>,
    /// The tokenizer's, to save with the model.
    pub files: Files,
}

impl Corpus {
    /// Reads `path`, with the tokenizer of the folder `from` if there is one.
    pub fn read(path: &Path, from: Option<&Path>) -> Result<Self> {
        /// So that the runs of a sweep tokenize their text once.
        static LATEST: Mutex<Option<([Option<PathBuf>; 2], Corpus)>> = Mutex::new(None);
        let (key, mut latest) = ([Some(path), from].map(|x| x.map(PathBuf::from)), LATEST.lock());
        if let Some((_, corpus)) = latest.as_ref().filter(|(known, _)| *known == key) {
            return Ok(corpus.clone());
        }
        let is = |kind| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(kind));
        let is_stream = path.metadata().is_ok_and(|kind| !kind.is_file() && !kind.is_dir());
        let corpus = Self::new(path.display().to_string(), from, |files| {
            ensure!(
                !is_stream || halfstep::ranks::count() == 1,
                "each rank reads the data, so it must be a file and not a pipe"
            );
            if is("bin") {
                return Tokens::map(path);
            }
            tokens(&text::read(path, MOST_TEXT_MIB)?, is("jsonl"), from, files)
        })?;
        Ok(latest.insert((key, corpus)).1.clone())
    }

    /// Of [`BUILT_IN`], or of the `kept` one of the build that began a run.
    pub fn built_in(kept: Option<&str>, from: Option<&Path>) -> Result<Self> {
        let text = kept.unwrap_or(BUILT_IN).replace("\r\n", "\n");
        Self::new("the built-in text".into(), from, |files| tokens(&text, false, from, files))
    }

    fn new(
        name: String,
        from: Option<&Path>,
        read: impl FnOnce(&mut Files) -> Result<Tokens>,
    ) -> Result<Self> {
        let mut files = from.map(Files::read).transpose()?.unwrap_or_default();
        let tokens = Arc::new(read(&mut files).with_context(|| name.clone())?);
        ensure!(tokens.len > 0, "{name}: the file is empty of tokens");
        Ok(Self { name, tokens, files })
    }

    /// The size of the vocabulary that ends at the largest id.
    pub fn vocabulary(&self) -> usize {
        self.tokens.largest as usize + 1
    }

    pub fn check_ids(&self, vocabulary: usize) -> Result<()> {
        let suspects = if self.vocabulary() > vocabulary { 0..self.tokens.len } else { 0..0 };
        match self.tokens.ids(suspects).enumerate().find(|&(_, id)| id as usize >= vocabulary) {
            Some((place, id)) => bail!(
                "{}: token id {id} at index {place} is past the model's vocabulary of {vocabulary}",
                self.name
            ),
            None => Ok(()),
        }
    }
}

/// Without `from`, it makes the `files` too.
fn tokens(text: &str, is_jsonl: bool, from: Option<&Path>, files: &mut Files) -> Result<Tokens> {
    let records = is_jsonl.then(|| records::read(text)).transpose()?;
    let tokenizer = from.map(|from| tokenizer_of(from, files)).transpose()?;
    let Some(records) = records else {
        return Ok(match tokenizer {
            Some(tokenizer) => tokenizer.encode(text)?.into(),
            None => files.use_characters(text).into(),
        });
    };
    let end = tokenizer.as_ref().and_then(|tokenizer| files.ends(tokenizer).first().copied());
    let (mut ids, prompts) = match tokenizer {
        Some(tokenizer) => tokenizer.encode_records(&records, end)?,
        None => records_by_character(&records, files),
    };
    // A newline that only ever ends a record can end generation too.
    if let (None, Some(&last)) = (end, ids.last())
        && records.iter().all(|x| !x.text.contains('\n'))
    {
        files.end_at(last);
    }
    prompts.into_iter().flatten().for_each(|place| ids[place] |= Tokens::UNCOUNTED);
    Ok(ids.into())
}

fn tokenizer_of(from: &Path, files: &Files) -> Result<Tokenizer> {
    let (from, cure) = (from.display(), "without one, give .bin tokens");
    let found =
        files.tokenizer().with_context(|| format!("cannot load the tokenizer of {from}"))?;
    found.with_context(|| format!("text needs a tokenizer.json in {from}; {cure}"))
}

/// The ids of the records, each followed by a newline, and where their prompts lie.
fn records_by_character(records: &[Record], files: &mut Files) -> (Vec<u32>, Vec<Range<usize>>) {
    let (mut all, mut prompts, mut count) = (String::new(), Vec::new(), 0);
    for Record { prompt, text, .. } in records {
        all.extend([prompt, text, "\n"]);
        prompts.push(count..count + prompt.chars().count());
        count += prompt.chars().count() + text.chars().count() + 1;
    }
    (files.use_characters(&all), prompts)
}
