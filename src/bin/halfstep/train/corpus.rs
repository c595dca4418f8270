//! Reading the data file as tokens.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::text;
use super::tokenizer::Files;

const BUILT_IN: &str = include_str!(concat!(env!("OUT_DIR"), "/corpus.txt"));

/// llm.c's files start with 256 i32: this number, a version, and the count of tokens.
const HEADER_MAGIC: i32 = 20240520;
const HEADER_BYTES: usize = 1024;
/// What its files of 32-bit tokens start with.
const WIDE_MAGIC: i32 = 20240801;

pub struct Corpus {
    /// What messages call it.
    pub name: String,
    pub tokens: Vec<u32>,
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
                Some(path) if is("bin") => return token_file(&std::fs::read(path)?),
                Some(_) if is("jsonl") => {
                    bail!("JSONL is not supported; give plain text or .bin tokens")
                }
                Some(path) => text::read(path)?,
                None => BUILT_IN.replace("\r\n", "\n"),
            };
            match (files.tokenizer()?, from) {
                (Some(tokenizer), _) => tokenizer.encode(&text),
                (None, Some(from)) => {
                    bail!(
                        "text needs a tokenizer.json in {}; without one, give .bin tokens",
                        from.display()
                    )
                }
                (None, None) => {
                    let (characters, ids) = Files::of_characters(&text);
                    files = characters;
                    Ok(ids)
                }
            }
        };
        let tokens = read().with_context(|| name.clone())?;
        ensure!(!tokens.is_empty(), "{name}: the file is empty of tokens");
        Ok(Self { name, tokens, files })
    }

    /// The size of the vocabulary that ends at the largest id.
    pub fn vocabulary(&self) -> usize {
        self.tokens.iter().max().map_or(0, |&id| id as usize + 1)
    }

    pub fn check_ids(&self, vocabulary: usize) -> Result<()> {
        match self.tokens.iter().position(|&id| id as usize >= vocabulary) {
            Some(place) => bail!(
                "{}: token id {} at index {place} is past the model's vocabulary of {vocabulary}",
                self.name,
                self.tokens[place]
            ),
            None => Ok(()),
        }
    }
}

/// Little-endian u16 tokens, bare or after llm.c's header.
fn token_file(mut bytes: &[u8]) -> Result<Vec<u32>> {
    ensure!(bytes.len().is_multiple_of(2), "{} bytes is odd, but a token takes 2", bytes.len());
    let words = bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word));
    match words.take(3).collect::<Vec<_>>()[..] {
        [WIDE_MAGIC, ..] => bail!("llm.c's files of 32-bit tokens are not supported"),
        [HEADER_MAGIC, version, count] if bytes.len() >= HEADER_BYTES => {
            ensure!(version == 1, "the llm.c header has version {version}, not 1");
            bytes = &bytes[HEADER_BYTES..];
            let found = bytes.len() / 2;
            ensure!(
                count.try_into() == Ok(found),
                "the header counts {count} tokens, but {found} follow"
            );
        }
        [HEADER_MAGIC, ..] => bail!("the llm.c header is cut short"),
        _ => {}
    }
    let tokens: Vec<u32> =
        bytes.as_chunks().0.iter().map(|&token| u16::from_le_bytes(token).into()).collect();
    if tokens.len() >= 64 && tokens.iter().skip(1).step_by(2).all(|&id| id == 0) {
        say!("warning: every second token is 0, as if the file held wider integers than u16");
    }
    Ok(tokens)
}
