//! The tokenizer of a run: a model folder's own, or the characters of a text.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use super::text;

const MAIN_FILE: &str = "tokenizer.json";
const CONFIG_FILE: &str = "tokenizer_config.json";
/// What else `transformers` reads to encode text and to generate.
const OTHER_FILES: [&str; 7] = [
    CONFIG_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
];
/// Text is encoded about this many bytes at a time, since that takes hundreds of times its size.
const PIECE: usize = 1 << 18;

/// The files of a model folder beside its config and weights, by name.
#[derive(Default)]
pub struct Files(Vec<(&'static str, String)>);

impl Files {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for name in
            [MAIN_FILE].into_iter().chain(OTHER_FILES).filter(|name| folder.join(name).exists())
        {
            let read = || {
                let contents = text::read(&folder.join(name))?;
                if name.ends_with(".json") {
                    serde_json::from_str::<serde::de::IgnoredAny>(&contents)?;
                }
                anyhow::Ok(contents)
            };
            files.push((name, read().with_context(|| folder.join(name).display().to_string())?));
        }
        Ok(Self(files))
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, contents)| {
            let path = folder.join(name);
            fs::write(&path, contents).with_context(|| path.display().to_string())
        })
    }

    /// The end token's text as the tokenizer's files give it, or else its id as the `folder`'s config does.
    pub fn end_token(&self, folder: Option<&Path>) -> Option<Value> {
        let named = |file: &str| {
            let token =
                serde_json::from_str::<Value>(&self.0.iter().find(|(name, _)| *name == file)?.1)
                    .ok()?
                    .get("eos_token")?
                    .clone();
            Some(token.get("content").cloned().unwrap_or(token)).filter(Value::is_string)
        };
        let numbered = || {
            let config: Value =
                serde_json::from_str(&text::read(&folder?.join("config.json")).ok()?).ok()?;
            let id = config.get("eos_token_id")?;
            Some(id.get(0).unwrap_or(id).clone())
                .filter(|id| id.as_u64() < config["vocab_size"].as_u64())
        };
        named(CONFIG_FILE).or_else(|| named("special_tokens_map.json")).or_else(numbered)
    }

    /// The tokenizer that these files define, if they have its main file.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let Some((_, json)) = self.0.iter().find(|(name, _)| *name == MAIN_FILE) else {
            return Ok(None);
        };
        let mut inner: tokenizers::Tokenizer = serde_json::from_str(json).context(MAIN_FILE)?;
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Some(Tokenizer(inner)))
    }

    /// The files of a tokenizer whose ids number the characters of `text` in order, and the text's ids.
    pub fn of_characters(text: &str) -> (Self, Vec<u32>) {
        let characters: Vec<char> = distinct(text).into_iter().collect();
        let vocabulary: serde_json::Map<_, _> =
            characters.iter().enumerate().map(|(id, c)| (c.to_string(), id.into())).collect();
        let main = json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {
                "type": "Split",
                "pattern": { "Regex": "[\\s\\S]" },
                "behavior": "Isolated",
                "invert": false,
            },
            // The unknown token is not in the vocabulary, so a new character is an error.
            "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>" },
            "decoder": { "type": "Fuse" },
        });
        // Without its class, `transformers` takes this for GPT-2's tokenizer and drops the spaces.
        let config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": false,
            "model_input_names": ["input_ids", "attention_mask"],
        });
        let files =
            vec![(MAIN_FILE, format!("{main:#}\n")), (CONFIG_FILE, format!("{config:#}\n"))];
        let ids = text.chars().map(|c| characters.partition_point(|&other| other < c) as u32);
        (Self(files), ids.collect())
    }
}

pub struct Tokenizer(tokenizers::Tokenizer);

fn distinct(text: &str) -> BTreeSet<char> {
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
    fn first_unknown(&self, characters: BTreeSet<char>) -> Option<char> {
        characters.into_iter().find(|c| {
            !self.ids(&c.to_string()).is_ok_and(|ids| !ids.is_empty() || c.is_whitespace())
        })
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(distinct(text)) {
            bail!("line {}: the model's tokenizer has no token for {c:?}", text::line_of(c, text));
        }
        self.in_pieces(text)
    }

    /// The ids of each text, after its line's number, followed by the `end` token or else a newline.
    pub fn encode_records(
        &self,
        records: &[(usize, String)],
        end: Option<&Value>,
    ) -> Result<Vec<u32>> {
        if let Some(c) =
            self.first_unknown(records.iter().flat_map(|(_, text)| distinct(text)).collect())
        {
            let line =
                records.iter().find(|(_, text)| text.contains(c)).map_or(0, |record| record.0);
            bail!("line {line}: the model's tokenizer has no token for {c:?}");
        }
        let named = end.and_then(|end| {
            end.as_str()
                .map_or_else(|| end.as_u64()?.try_into().ok(), |word| self.0.token_to_id(word))
        });
        let end =
            named.map(|id| vec![id]).or_else(|| self.ids("\n").ok().filter(|ids| !ids.is_empty()));
        let end = end.context("the model's tokenizer has neither an end token nor a newline, to put after each record")?;
        records.iter().try_fold(Vec::new(), |mut ids, (_, text)| {
            ids.extend(self.in_pieces(text)?.iter().chain(&end));
            Ok(ids)
        })
    }

    fn in_pieces(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(self.cut(text));
            ids.extend(self.ids(piece)?);
            text = rest;
        }
        Ok(ids)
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
            let files = Files(vec![(
                MAIN_FILE,
                json!({ "normalizer": normalizer, "model": model }).to_string(),
            )]);
            let tokenizer = files.tokenizer().unwrap().unwrap();
            assert_eq!(tokenizer.cut(&text) < text.len(), cuts);
            assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids(&text).unwrap());
        }
    }
}
