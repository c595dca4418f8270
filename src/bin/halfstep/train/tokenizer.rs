//! The tokenizer of a run: a model folder's own, or the characters of a text.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use super::text;

const MAIN_FILE: &str = "tokenizer.json";
const CONFIG_FILE: &str = "tokenizer_config.json";
/// What `transformers` reads beside the main file.
const OTHER_FILES: [&str; 5] =
    [CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What `save` writes, by name.
    files: Vec<(&'static str, String)>,
}

fn distinct(text: &str) -> BTreeSet<char> {
    // One at a time, since collecting would first copy and sort the whole text.
    let mut characters = BTreeSet::new();
    characters.extend(text.chars());
    characters
}

impl Tokenizer {
    fn new(files: Vec<(&'static str, String)>) -> Result<Self> {
        let mut inner: tokenizers::Tokenizer = serde_json::from_str(&files[0].1)?;
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Self { inner, files })
    }

    /// The tokenizer whose ids number the characters of `text` in order, and the text's ids.
    pub fn of_characters(text: &str) -> Result<(Self, Vec<u32>)> {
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
        Ok((Self::new(files)?, ids.collect()))
    }

    /// A model folder's tokenizer, if it has one.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        if !folder.join(MAIN_FILE).exists() {
            return Ok(None);
        }
        let mut files = Vec::new();
        for name in [MAIN_FILE].into_iter().chain(OTHER_FILES) {
            let path = folder.join(name);
            if path.exists() {
                files.push((name, text::read(&path).with_context(|| path.display().to_string())?));
            }
        }
        Self::new(files).map(Some).with_context(|| folder.join(MAIN_FILE).display().to_string())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(name, contents)| {
            let path = folder.join(name);
            fs::write(&path, contents).with_context(|| path.display().to_string())
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        // Some tokenizers drop what they do not know, and the others do not say what it was.
        for c in distinct(text) {
            let alone = self.inner.encode_fast(c.to_string(), false);
            let known = alone.is_ok_and(|ids| !ids.is_empty() || c.is_whitespace());
            ensure!(known, "the model's tokenizer has no token for the character {c:?}");
        }
        Ok(self.inner.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|error| anyhow!(error))
    }
}
