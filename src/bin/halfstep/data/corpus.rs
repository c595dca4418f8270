//! Reading the data file as tokens.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::records::{self, Record};
use super::{Files, Tokenizer, Tokens, text};

const BUILT_IN: &str = include_str!(concat!(env!("OUT_DIR"), "/corpus.txt"));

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
    /// Reads `path` or the built-in text, with the tokenizer of the folder `from` if there is one.
    pub fn read(path: Option<&Path>, from: Option<&Path>) -> Result<Self> {
        /// So that the runs of a sweep tokenize their text once.
        static LATEST: Mutex<Option<([Option<PathBuf>; 2], Corpus)>> = Mutex::new(None);
        let (key, mut latest) = ([path, from].map(|x| x.map(PathBuf::from)), LATEST.lock());
        if let Some((_, corpus)) = latest.as_ref().filter(|(known, _)| *known == key) {
            return Ok(corpus.clone());
        }
        let name = path.map_or("the built-in text".into(), |path| path.display().to_string());
        let mut files = from.map(Files::read).transpose()?.unwrap_or_default();
        let tokens = Arc::new(tokens(path, from, &mut files).with_context(|| name.clone())?);
        ensure!(tokens.len > 0, "{name}: the file is empty of tokens");
        Ok(latest.insert((key, Self { name, tokens, files })).1.clone())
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
fn tokens(path: Option<&Path>, from: Option<&Path>, files: &mut Files) -> Result<Tokens> {
    let is =
        |kind| path.and_then(Path::extension).is_some_and(|end| end.eq_ignore_ascii_case(kind));
    let text = match path {
        Some(path) if is("bin") => return Tokens::map(path),
        Some(path) => text::read(path, MOST_TEXT_MIB)?,
        None => BUILT_IN.replace("\r\n", "\n"),
    };
    let records = is("jsonl").then(|| records::read(&text)).transpose()?;
    let tokenizer = from.map(|from| tokenizer_of(from, files)).transpose()?;
    let Some(records) = records else {
        return Ok(match tokenizer {
            Some(tokenizer) => tokenizer.encode(&text)?.into(),
            None => files.use_characters(&text).into(),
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
