//! Recognizing a tokenizer's steps as one of the few fixed procedures that llama.cpp has.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::base::words::printable;

/// Llama 3's rule for splitting a text into words. Qwen's has single digits.
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The rule of Mistral's newer tokenizers, which also starts a word at a capital.
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The character that stands for a space in SentencePiece's tokens.
pub const SPACE: &str = "▁";

/// How llama.cpp is to tokenize.
#[derive(Clone, Copy, PartialEq)]
pub enum Procedure {
    /// Byte-level BPE, on the words of the rule with this name.
    Bytes { rule: &'static str, composes: bool },
    /// SentencePiece's BPE, which falls back to bytes.
    Pieces(Prefix),
    /// A token for each character.
    Characters,
}

/// Where a tokenizer puts a space before text.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefix {
    Never,
    /// At the start, and after each added token. This is what llama.cpp can do.
    Always,
    /// The same, unless a space is there already.
    UnlessSpace,
    /// Only at the very start, unless a space is there already.
    First,
}

/// Lists the steps of a normalizer or a pre-tokenizer, whose sequences have their steps under `key`.
fn steps<'a>(step: &'a Value, key: &str) -> Vec<&'a Value> {
    match step[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter((!step.is_null()).then_some(step)),
    }
}

/// Whether `step` has all the keys of the object `wanted`, with the same values.
fn is(step: &Value, wanted: Value) -> bool {
    wanted.as_object().into_iter().flatten().all(|(key, value)| step[key] == *value)
}

/// Returns the regular expression of a step that makes each match a word.
fn words_of(step: &Value) -> Option<&str> {
    let is_split = is(step, json!({ "type": "Split", "behavior": "Isolated", "invert": false }));
    step["pattern"]["Regex"].as_str().filter(|_| is_split)
}

fn unknown<T>(kind: &str, step: &Value) -> Result<T> {
    bail!("llama.cpp has no {kind} like {}", printable(&step.to_string()))
}

impl Procedure {
    /// Reads a whole `tokenizer.json`.
    pub fn of(json: &Value) -> Result<Self> {
        let model = &json["model"];
        let normalizers = steps(&json["normalizer"], "normalizers");
        let splitters = steps(&json["pre_tokenizer"], "pretokenizers");
        if let ([], [step]) = (&normalizers[..], &splitters[..])
            && model["type"] == "WordLevel"
            && words_of(step) == Some(r"[\s\S]")
        {
            return Ok(Self::Characters);
        }
        ensure!(model["type"] == "BPE", "its model is {}, and not BPE", model["type"]);
        for key in ["dropout", "continuing_subword_prefix", "end_of_word_suffix"] {
            let value = &model[key];
            ensure!(value.is_null() || value == "" || value == 0.0, "llama.cpp has no {key}");
        }
        match splitters.split_last() {
            Some((last, others)) if last["type"] == "ByteLevel" => {
                if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
                    return unknown("normalizer", step);
                }
                let rule = byte_rule(others, last, model["ignore_merges"] == true)?;
                Ok(Self::Bytes { rule, composes: !normalizers.is_empty() })
            }
            _ => {
                let kind = "it is neither byte-level BPE nor BPE with byte_fallback";
                ensure!(model["byte_fallback"] == true, kind);
                ensure!(model["ignore_merges"] != true, "llama.cpp has no ignore_merges for it");
                prefix(&normalizers, &splitters, &model["vocab"]).map(Self::Pieces)
            }
        }
    }
}

/// Names the rule by which `splitters` and then the step `bytes` make words. With `ignores_merges`, a
/// word that is a token is taken whole.
fn byte_rule(splitters: &[&Value], bytes: &Value, ignores_merges: bool) -> Result<&'static str> {
    ensure!(bytes["add_prefix_space"] != true, "llama.cpp has no add_prefix_space for it");
    let qwen_words = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}");
    // Each rule has a name for when merges are followed, and one for when they are ignored.
    let names = match (splitters, bytes["use_regex"] == true) {
        ([], true) => [Some("gpt-2"), None],
        ([step], true) if is(step, json!({ "type": "Digits", "individual_digits": true })) => {
            [Some("smollm"), None]
        }
        ([step], false) if words_of(step) == Some(LLAMA3_WORDS) => {
            [Some("smaug-bpe"), Some("llama-bpe")]
        }
        ([step], false) if words_of(step) == Some(&qwen_words) => [Some("qwen2"), None],
        ([step], false) if words_of(step) == Some(TEKKEN_WORDS) => [None, Some("tekken")],
        _ => return unknown("pre_tokenizer", splitters.first().unwrap_or(&bytes)),
    };
    match names[usize::from(ignores_merges)] {
        Some(name) => Ok(name),
        None => {
            bail!("llama.cpp has its pre_tokenizer, but not with ignore_merges {ignores_merges}")
        }
    }
}

/// Checks that the steps only mark spaces as SentencePiece does, and tells where they add one.
fn prefix(normalizers: &[&Value], splitters: &[&Value], vocabulary: &Value) -> Result<Prefix> {
    let space = json!({ "String": " " });
    let mut prefix = Prefix::Never;
    let mut marks_spaces = false;
    for step in normalizers {
        if is(step, json!({ "type": "Replace", "pattern": space, "content": SPACE })) {
            marks_spaces = true;
        } else if is(step, json!({ "type": "Prepend", "prepend": SPACE }))
            && prefix == Prefix::Never
        {
            prefix = Prefix::Always;
        } else {
            return unknown("normalizer", step);
        }
    }
    for step in splitters {
        if is(step, json!({ "type": "Metaspace", "replacement": SPACE })) {
            let mut tokens = vocabulary.as_object().into_iter().flatten();
            let spans_words = |token: &str| token.rfind(SPACE).is_some_and(|at| at > 0);
            ensure!(
                step["split"] != true || !tokens.any(|(token, _)| spans_words(token)),
                "llama.cpp would ignore the split of its Metaspace"
            );
            marks_spaces = true;
            prefix = match step["prepend_scheme"].as_str() {
                Some("always") if prefix == Prefix::Never => Prefix::UnlessSpace,
                Some("first") if prefix == Prefix::Never => Prefix::First,
                _ => prefix,
            };
        } else if !(marks_spaces
            && is(step, json!({ "type": "Split", "pattern": space, "invert": false })))
        {
            // Gemma splits at spaces when none is left, which does nothing.
            return unknown("pre_tokenizer", step);
        }
    }
    ensure!(marks_spaces, "it does not write spaces as {SPACE}, and llama.cpp would");
    Ok(prefix)
}
