//! The files that define a model's tokenizer and its end tokens.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::chat::ChatTemplate;
use super::tokenizer::{Tokenizer, guarded};
use super::width::MAX_IDS;
use super::{in_file, invalid, plain};
use crate::disk;
use crate::models::Config;

const MAIN: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const SPECIAL: &str = "special_tokens_map.json";
const ADDED: &str = "added_tokens.json";
const VOCABULARY: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const GENERATION: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// The key of `tokenizer_config.json` for what a model's tuning should be remembered by.
const OWN: &str = "halfstep";
const MAX_MIB: u64 = 256;
/// The class in `transformers` that uses `tokenizer.json` unchanged.
const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";
/// SentencePiece's own file. Halfstep only copies it, for other programs to read.
const SENTENCEPIECE: &str = "tokenizer.model";
/// The files that `transformers` reads to encode text and to generate.
pub const NAMES: [&str; 9] =
    [MAIN, CONFIG, SPECIAL, ADDED, VOCABULARY, MERGES, SENTENCEPIECE, TEMPLATE, GENERATION];

/// The files in a model's folder that define its tokenizer, its chat template and its end tokens.
///
/// They are kept as text, so that they can be saved beside a tuned model without being loaded.
///
/// ```
/// let files = halfstep::text::Reader::default().read_str("letters", "abc")?.tokenizer_files;
/// assert_eq!(files.load()?.vocabulary(), 3);
/// let folder = tempfile::tempdir().unwrap();
/// files.save(&folder)?;
/// assert!(folder.path().join("tokenizer.json").exists());
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct TokenizerFiles {
    /// The folder of the model that the files belong to. Errors name it.
    pub(super) model: PathBuf,
    texts: BTreeMap<&'static str, String>,
    sentencepiece: Option<Vec<u8>>,
    /// The `eos_token_id` of `config.json`.
    end: Value,
}

debug_with!([] TokenizerFiles, model);

impl TokenizerFiles {
    /// Reads the files in `folder`, which belong to a model with this config.
    pub(super) fn read(folder: &Path, config: &Config) -> crate::Result<Self> {
        Ok(Self { end: config.to_json()["eos_token_id"].clone(), ..Self::in_folder(folder)? })
    }

    /// Reads the files in `folder` for a model of another architecture. Errors call them `name`.
    pub(super) fn alone(folder: &Path, name: &Path) -> crate::Result<Self> {
        let mut files = Self { model: name.into(), ..Self::in_folder(folder)? };
        if !files.has_tokenizer() {
            return Err(crate::Error::file(name, format!("it has no {MAIN}")));
        }
        // The new model's config will name no end token, so that of the old model's moves over.
        let config = plain::read_to_string(folder.join("config.json"), 16).unwrap_or_default();
        let end =
            serde_json::from_str::<Value>(&config).unwrap_or_default()["eos_token_id"].clone();
        if !end.is_null() {
            files.edit(GENERATION, |config| _ = config.entry("eos_token_id").or_insert(end));
        }
        Ok(files.with_class())
    }

    /// Reads one file in the form of `tokenizer.json`.
    pub(super) fn in_file(path: &Path) -> crate::Result<Self> {
        let texts = [(MAIN, plain::read_to_string(path, MAX_MIB as u32)?)].into();
        Ok(Self { model: path.into(), texts, ..Self::default() }.with_class())
    }

    /// Names a class if there is none, since `transformers` would take that of the new model's family.
    fn with_class(mut self) -> Self {
        if self.texts.contains_key(MAIN) && self.json(CONFIG).get("tokenizer_class").is_none() {
            self.edit(CONFIG, |x| _ = x.insert("tokenizer_class".into(), PLAIN_CLASS.into()));
        }
        self
    }

    fn in_folder(folder: &Path) -> crate::Result<Self> {
        let mut files = Self::default();
        for name in NAMES.into_iter().filter(|name| folder.join(name).exists()) {
            let path = folder.join(name);
            in_file(&path, || {
                let bytes = plain::bytes(&path, MAX_MIB)?;
                if name == SENTENCEPIECE {
                    files.sentencepiece = Some(bytes);
                } else {
                    let contents = plain::decode(bytes)?;
                    if name.ends_with(".json") {
                        serde_json::from_str::<serde::de::IgnoredAny>(&contents)?;
                    }
                    files.texts.insert(name, contents);
                }
                Ok(())
            })?;
        }
        Ok(files)
    }

    /// Writes the files into a folder that exists, in the form that `transformers` loads.
    pub fn save(&self, folder: impl AsRef<Path>) -> crate::Result<()> {
        let folder = folder.as_ref();
        let mut texts = self.texts.clone();
        if self.has_tokenizer() || texts.contains_key(CONFIG) || self.sentencepiece.is_some() {
            texts.insert(CONFIG, format!("{:#}\n", self.config_to_save()));
        }
        texts.iter().try_for_each(|(name, contents)| disk::write(folder.join(name), contents))?;
        self.sentencepiece.iter().try_for_each(|x| disk::write(folder.join(SENTENCEPIECE), x))
    }

    /// Returns the `tokenizer_config.json` to save. It normally keeps its class, so that the
    /// tokenizer behaves in `transformers` as the base model's does. But version 5 of
    /// `transformers` rebuilds a tokenizer from its class, and drops any step that the class lacks.
    /// A tokenizer with such a step gets the plain class instead, with the old class's defaults
    /// written out.
    fn config_to_save(&self) -> Value {
        let mut config = self.json(CONFIG).as_object().cloned().unwrap_or_default();
        let main = self.json(MAIN);
        let mut defaults = vec![("model_input_names", json!(["input_ids", "attention_mask"]))];
        let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        let mut specials = Vec::new();
        let mut is_unusual = false;
        if class.starts_with("Llama") {
            defaults.push(("padding_side", "left".into()));
            specials = vec![("bos_token", "<s>"), ("unk_token", "<unk>")];
            is_unusual = main["decoder"]["type"] == "ByteLevel";
        } else if class.starts_with("GPT2") {
            specials = vec![("bos_token", "<|endoftext|>"), ("unk_token", "<|endoftext|>")];
            is_unusual = main.is_object() && main["pre_tokenizer"]["type"] != "ByteLevel";
        }
        if is_unusual && self.special("eos_token").is_some() {
            // `transformers` would add a special token that the vocabulary lacks, so none is named.
            specials.retain(|(key, word)| {
                self.special(key).is_none() && main["model"]["vocab"].get(word).is_some()
            });
            defaults.extend(specials.into_iter().map(|(key, word)| (key, word.into())));
            config.insert("tokenizer_class".into(), PLAIN_CLASS.into());
        }
        for (key, value) in defaults {
            config.entry(key).or_insert(value);
        }
        config.into()
    }

    fn json(&self, name: &str) -> Value {
        self.texts.get(name).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Returns the text of a special token, such as `eos_token`.
    pub(super) fn special(&self, key: &str) -> Option<String> {
        [CONFIG, SPECIAL].into_iter().find_map(|name| {
            let token = &self.json(name)[key];
            token.get("content").unwrap_or(token).as_str().map(String::from)
        })
    }

    /// Lists the tokens that end a text: the tokenizer's own, and then those that the configs name.
    fn ends(&self, tokenizer: &tokenizers::Tokenizer) -> Vec<u32> {
        let listed = [&self.json(GENERATION)["eos_token_id"], &self.end]
            .map(|ids| ids.as_array().cloned().unwrap_or(vec![ids.clone()]));
        let listed = listed.concat().into_iter().filter_map(|id| id.as_u64()?.try_into().ok());
        let own = self.special("eos_token").and_then(|word| tokenizer.token_to_id(&word));
        own.into_iter().chain(listed.filter(|&id| tokenizer.id_to_token(id).is_some())).collect()
    }

    /// Prefers the files that an adapter has in its `folder`. The base's tokenizer stays only if the
    /// adapter has none, and its chat template only if the adapter has no tokenizer's config.
    pub(super) fn override_with(&mut self, own: Self, folder: &Path) {
        if own.has_tokenizer() {
            self.texts.retain(|&name, _| name == GENERATION);
            self.sentencepiece = own.sentencepiece.clone();
            self.model = folder.into();
        } else if own.texts.contains_key(CONFIG) {
            self.texts.remove("chat_template.jinja");
        }
        self.texts.extend(own.texts);
    }

    /// Makes `id` the end token of generation.
    pub(super) fn end_at(&mut self, id: u32) {
        self.edit(GENERATION, |config| _ = config.insert("eos_token_id".into(), id.into()));
    }

    /// Adds `id` to the end tokens of generation, so that other programs stop there too.
    pub(super) fn also_end_at(&mut self, id: u32) {
        let listed = self.json(GENERATION).get("eos_token_id").unwrap_or(&self.end).clone();
        let mut ids = listed.as_array().cloned().unwrap_or(vec![listed]);
        if !ids.contains(&id.into()) {
            ids.retain(Value::is_u64);
            ids.push(id.into());
            self.edit(GENERATION, |config| _ = config.insert("eos_token_id".into(), ids.into()));
        }
    }

    /// Changes the object in a JSON file, which is created if it is missing.
    fn edit(&mut self, name: &'static str, change: impl FnOnce(&mut Map<String, Value>)) {
        let mut object = self.json(name).as_object().cloned().unwrap_or_default();
        change(&mut object);
        self.texts.insert(name, format!("{:#}\n", Value::from(object)));
    }

    /// Whether the files have a chat template, even if it is broken.
    pub fn has_chat_template(&self) -> bool {
        self.template_entry().is_some()
    }

    fn template_entry(&self) -> Option<Value> {
        let own_file = self.texts.get(TEMPLATE).map(|source| source.as_str().into());
        let entry = own_file.or_else(|| self.json(CONFIG).get("chat_template").cloned());
        entry.filter(|entry| !entry.is_null() && entry != "")
    }

    /// Replaces the chat template. [`ChatTemplate`] has an example.
    pub fn set_chat_template(&mut self, source: &str) {
        self.edit(CONFIG, |config| _ = config.shift_remove("chat_template"));
        self.texts.insert(TEMPLATE, source.into());
    }

    /// Sets a variable of the chat template, such as `enable_thinking`. The variable `now`, as in
    /// `"2025-12-31"`, is the date that `strftime_now` gives. Variables are saved with the files.
    pub fn set_chat_variable(&mut self, name: &str, value: impl Into<Value>) {
        let known = self.json(CONFIG)[OWN]["chat_variables"].as_object().cloned();
        let mut variables = known.unwrap_or_default();
        variables.insert(name.into(), value.into());
        self.remember("chat_variables", variables.into());
    }

    /// Whether the model was last tuned on prompts that bypassed its chat template.
    pub fn was_tuned_raw(&self) -> bool {
        self.json(CONFIG)[OWN]["raw"] == true
    }

    /// Whether the model was last tuned on conversations that each had only one turn of the user's.
    pub fn was_tuned_on_single_turns(&self) -> bool {
        self.json(CONFIG)[OWN]["single_turns"] == true
    }

    /// The system message that every conversation of the model's last tuning began with, if they shared one.
    pub fn tuned_system_message(&self) -> Option<String> {
        self.json(CONFIG)[OWN]["system"].as_str().map(String::from)
    }

    /// Notes how the records of a tuning were read.
    pub(super) fn set_tuning(
        &mut self,
        is_raw: bool,
        has_single_turns: bool,
        system: Option<String>,
    ) {
        if system != self.tuned_system_message() {
            self.remember("system", system.into());
        }
        if is_raw != self.was_tuned_raw() {
            self.remember("raw", is_raw.into());
        }
        if has_single_turns != self.was_tuned_on_single_turns() {
            self.remember("single_turns", has_single_turns.into());
        }
    }

    fn remember(&mut self, key: &str, value: Value) {
        let mut own = self.json(CONFIG)[OWN].as_object().cloned().unwrap_or_default();
        own.insert(key.into(), value);
        self.edit(CONFIG, |config| _ = config.insert(OWN.into(), own.into()));
    }

    /// Returns the variables of the chat template, which are the special tokens and the user's own.
    fn chat_variables(&self, tokenizer: &Tokenizer) -> Map<String, Value> {
        let config = self.json(CONFIG);
        let mut variables = Map::new();
        // Some configs leave these two to their class.
        for (key, ids) in [("bos_token", &tokenizer.start[..]), ("eos_token", tokenizer.ends())] {
            let id = ids.first().filter(|_| config.get(key).is_none());
            let word = id.and_then(|&id| tokenizer.inner.id_to_token(id));
            variables.extend(word.map(|word| (key.into(), word.into())));
        }
        for listed in [&self.json(SPECIAL), &config["extra_special_tokens"], &config] {
            for (key, token) in listed.as_object().into_iter().flatten() {
                let word = token.get("content").unwrap_or(token);
                if key.ends_with("_token") && word.is_string() {
                    variables.insert(key.clone(), word.clone());
                }
            }
        }
        variables.extend(config[OWN]["chat_variables"].as_object().cloned().unwrap_or_default());
        variables
    }

    /// Whether the files define a tokenizer. A model that learned from token files alone has none.
    pub fn has_tokenizer(&self) -> bool {
        self.texts.contains_key(MAIN) || self.texts.contains_key(MERGES)
    }

    /// Builds the tokenizer that the files define.
    pub fn load(&self) -> crate::Result<Tokenizer> {
        in_file(&self.model, || guarded(|| self.build())?.context("cannot load its tokenizer"))
    }

    fn build(&self) -> Result<Tokenizer> {
        let mut inner = match (self.texts.get(MAIN), self.texts.get(MERGES)) {
            (Some(json), _) => parse(json).context(MAIN)?,
            (None, Some(merges)) => self.byte_pairs(merges).context("vocab.json and merges.txt")?,
            _ => bail!(
                "there is no tokenizer.json, so the model can take only .bin tokens, and no text"
            ),
        };
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        let config = self.json(CONFIG);
        inner.set_encode_special_tokens(config["split_special_tokens"] == true);
        inner.add_tokens(self.added()?.into_values()).map_err(invalid)?;
        let largest = inner.get_vocab(true).into_values().max().unwrap_or(0);
        ensure!(largest < MAX_IDS, "the token id {largest} is past the limit of 2²⁴");
        let first = inner.encode("a", false).ok().and_then(|x| x.get_tokens().first().cloned());
        if let Some((asked, first)) = config["add_prefix_space"].as_bool().zip(first) {
            ensure!(
                asked == first.starts_with(['Ġ', '▁']),
                "add_prefix_space {asked} in {CONFIG} contradicts {MAIN}"
            );
        }
        let mut tokenizer = Tokenizer::new(self.ends(&inner), self.padding(&inner), inner)?;
        let template = |entry| ChatTemplate::new(&entry, self.chat_variables(&tokenizer));
        tokenizer.template = self.template_entry().map(template);
        Ok(tokenizer)
    }

    /// Chooses the token that pads a batch. Some configs leave its usual spelling to their class.
    fn padding(&self, tokenizer: &tokenizers::Tokenizer) -> Option<u32> {
        let named = self.special("pad_token");
        let mut words = named.as_deref().into_iter().chain(["[PAD]", "<pad>"]);
        words.find_map(|word| tokenizer.token_to_id(word))
    }

    /// Returns the added tokens that the tokenizer's config lists, by id.
    fn added(&self) -> Result<BTreeMap<u32, AddedToken>> {
        let token = |(id, own): (&String, &Value)| {
            let is = |key: &str| own[key] == true;
            let token =
                AddedToken::from(own["content"].as_str().unwrap_or_default(), is("special"))
                    .lstrip(is("lstrip"))
                    .rstrip(is("rstrip"))
                    .single_word(is("single_word"))
                    .normalized(is("normalized"));
            Ok((id.parse().context(CONFIG)?, token))
        };
        let config = self.json(CONFIG);
        config["added_tokens_decoder"].as_object().into_iter().flatten().map(token).collect()
    }

    /// Builds a byte-level BPE tokenizer like GPT-2's from `vocab.json` and `merges.txt`, which is
    /// how older versions of `transformers` saved it.
    fn byte_pairs(&self, merges: &str) -> Result<tokenizers::Tokenizer> {
        let config = self.json(CONFIG);
        let vocabulary = self.json(VOCABULARY);
        let mut vocabulary = vocabulary.as_object().cloned().context("there is no vocabulary")?;
        ensure!(config["add_bos_token"] != true, "add_bos_token in {CONFIG} needs a {MAIN}");
        let mut added = self.json(ADDED).as_object().cloned().unwrap_or_default();
        added.extend(self.added()?.into_iter().map(|(id, token)| (token.content, id.into())));
        let named = ["eos_token", "bos_token", "unk_token"]
            .map(|key| self.special(key).unwrap_or("<|endoftext|>".into()));
        vocabulary.extend(added.clone());
        let whole = named.iter().filter(|&word| vocabulary.contains_key(word)).chain(added.keys());
        let whole: Vec<_> = whole.map(|word| AddedToken::from(word, true)).collect();
        let merges: Vec<_> = merges
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with("#version"))
            .collect();
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": config["add_prefix_space"] == true, "trim_offsets": true });
        let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": merges });
        let all = json!({ "pre_tokenizer": bytes, "decoder": bytes, "model": model });
        let mut tokenizer = parse(&all.to_string())?;
        tokenizer.add_special_tokens(whole).map_err(invalid)?;
        Ok(tokenizer)
    }

    /// Replaces the files with those of a tokenizer whose ids are the indices of these characters.
    pub(super) fn use_characters(&mut self, characters: &[char]) {
        let vocabulary: Value = characters.iter().enumerate().map(|(id, &c)| (c, id)).collect();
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
            "tokenizer_class": PLAIN_CLASS,
            "clean_up_tokenization_spaces": false,
            "model_input_names": ["input_ids", "attention_mask"],
        });
        self.texts = [(MAIN, format!("{main:#}\n")), (CONFIG, format!("{config:#}\n"))].into();
    }
}

impl Tokenizer {
    /// Loads the tokenizer in the Hugging Face folder of a model of any architecture.
    /// [`Tokenizer::encode_batch`] has an example.
    pub fn open(folder: impl AsRef<Path>) -> crate::Result<Self> {
        let folder = folder.as_ref();
        let files = TokenizerFiles { model: folder.into(), ..TokenizerFiles::in_folder(folder)? };
        in_file(folder, || {
            ensure!(folder.is_dir(), "there is no such folder");
            ensure!(files.has_tokenizer(), "it has no {MAIN}");
            Ok(())
        })?;
        files.load()
    }
}

/// Parses a `tokenizer.json` through `FromStr`, because going through serde would compile the whole
/// parser into this crate again.
fn parse(json: &str) -> Result<tokenizers::Tokenizer> {
    Ok(json.parse().map_err(invalid)?)
}
