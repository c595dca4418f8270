//! Reading the data file as tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::text;
use super::tokenizer::Files;
use super::tokens::Tokens;

const BUILT_IN: &str = include_str!(concat!(env!("OUT_DIR"), "/corpus.txt"));

pub struct Corpus {
    /// What messages call it.
    pub name: String,
    pub tokens: Tokens,
    /// The tokenizer's, to save with the model.
    pub files: Files,
}

impl Corpus {
    /// Reads `path` or the built-in text, with the tokenizer of the folder `from` if there is one.
    pub fn read(path: Option<&Path>, from: Option<&Path>) -> Result<Self> {
        let name = path.map_or("the built-in text".into(), |path| path.display().to_string());
        let mut files = from.map(Files::read).transpose()?.unwrap_or_default();
        let mut read = || {
            let is = |kind| {
                path.and_then(Path::extension).is_some_and(|end| end.eq_ignore_ascii_case(kind))
            };
            let text = match path {
                Some(path) if is("bin") => return Tokens::map(path),
                Some(path) => text::read(path)?,
                None => BUILT_IN.replace("\r\n", "\n"),
            };
            let records = is("jsonl").then(|| records(&text)).transpose()?;
            let ids = match (files.tokenizer()?, from, records) {
                (Some(tokenizer), _, None) => tokenizer.encode(&text)?,
                (Some(tokenizer), _, Some(records)) => {
                    tokenizer.encode_records(&records, files.end_token(from).as_ref())?
                }
                (None, Some(from), _) => bail!(
                    "text needs a tokenizer.json in {}; without one, give .bin tokens",
                    from.display()
                ),
                (None, None, records) => {
                    let lines =
                        records.map(|all| all.into_iter().map(|(_, text)| text + "\n").collect());
                    let (characters, ids) = Files::of_characters(&lines.unwrap_or(text));
                    files = characters;
                    ids
                }
            };
            Ok(ids.into())
        };
        let tokens = read().with_context(|| name.clone())?;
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

/// The `text` of each record of JSONL, with its line's number.
fn records(jsonl: &str) -> Result<Vec<(usize, String)>> {
    let record = |(number, line): (usize, &str)| {
        let mut record: Value = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string();
            anyhow!(
                "line {number} is not JSON: {} at column {}",
                cause.split(" at line ").next().unwrap_or_default(),
                error.column()
            )
        })?;
        let keys: Vec<_> =
            record.as_object().into_iter().flat_map(|x| x.keys().take(8).cloned()).collect();
        match record.get_mut("text").map(Value::take) {
            Some(Value::String(text)) => Ok((number, text.replace("\r\n", "\n"))),
            Some(_) => bail!("line {number}: its \"text\" is not a string"),
            None => bail!("line {number} is not a record with \"text\"; its keys are {keys:?}"),
        }
    };
    (1..).zip(jsonl.split('\n')).filter(|(_, line)| !line.trim().is_empty()).map(record).collect()
}
