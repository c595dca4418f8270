//! Proving where a text can be cut for a tokenizer that does not split it into words.
//!
//! The tokenizers of Llama 2, Mistral and Gemma write each space as `▁`, perhaps put a `▁` in front,
//! and then merge pairs over the whole text. Each merge makes a token of the vocabulary, which is a
//! stretch of that text. So if no stretch that crosses some place is a token, no merge crosses it,
//! and the merges on either side are those that would be made without the other.

use std::collections::HashSet;

use serde_json::{Value, json};
use tokenizers::{Model, ModelWrapper, Tokenizer};

const SPACE: char = '▁';
/// Testing a place takes time that grows with the square of the longest token's characters.
const MAX_TOKEN: usize = 128;

/// What must be known about such a tokenizer, beside its vocabulary.
pub struct Cuts {
    /// The characters in the longest token.
    longest: usize,
    /// The added tokens, which are matched before any merge.
    added: HashSet<String>,
    /// Whether some added token takes in the white space around it.
    strips: bool,
}

fn normalized(text: &str) -> String {
    text.chars().map(|c| if c == ' ' { SPACE } else { c }).collect()
}

/// Whether the steps before the merges do only what this module's argument allows for.
fn only_marks_spaces(tokenizer: &Tokenizer) -> bool {
    let steps = |part: Value, key: &str| match part {
        Value::Null => Vec::new(),
        _ => part[key].as_array().cloned().unwrap_or(vec![part]),
    };
    let normalizers = steps(json!(tokenizer.get_normalizer()), "normalizers");
    let pre_tokenizers = steps(json!(tokenizer.get_pre_tokenizer()), "pretokenizers");
    let mut is_marked = false;
    for (index, step) in normalizers.iter().chain(&pre_tokenizers).enumerate() {
        let is_mark = |key: &str| step[key] == SPACE.to_string();
        let finds_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str() {
            Some("Prepend") if index == 0 && is_mark("prepend") => {}
            Some("Replace") if finds_spaces && is_mark("content") => is_marked = true,
            Some("Metaspace") if is_mark("replacement") => is_marked = true,
            // Gemma splits at spaces when none is left.
            Some("Split") if finds_spaces && is_marked && step["invert"] == false => {}
            _ => return false,
        }
    }
    is_marked
}

impl Cuts {
    /// Returns `None` for a tokenizer about which the argument does not hold.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let is_plain = model.dropout.is_none_or(|rate| rate == 0.0)
            && affixes.into_iter().flatten().all(String::is_empty)
            && !model.ignore_merges;
        if !is_plain || !model.byte_fallback || !only_marks_spaces(tokenizer) {
            return None;
        }
        // A character without a token must become bytes that never merge, and not an unknown token
        // that may fuse with the next.
        let vocabulary = model.get_vocab();
        let has = |token: String| vocabulary.contains_key(&token);
        let is_covered = |byte: u8| {
            has(format!("<{byte:#04X}>")) || byte.is_ascii() && has(char::from(byte).into())
        };
        let merges_bytes = vocabulary.keys().any(|token| token.len() > 6 && token.contains("<0x"));
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let strips = added.values().any(|token| token.lstrip || token.rstrip);
        let added = HashSet::from_iter(added.values().map(|token| normalized(&token.content)));
        let longest = vocabulary.keys().chain(&added).map(|token| token.chars().count()).max()?;
        let holds = (0..=u8::MAX).all(is_covered) && !merges_bytes && longest <= MAX_TOKEN;
        holds.then_some(Self { longest, added, strips })
    }

    /// Whether no token can cross the place between two texts, and no added token touches it.
    pub fn is_between(&self, tokenizer: &Tokenizer, left: &str, right: &str) -> bool {
        if self.strips && left.ends_with(char::is_whitespace) {
            return false;
        }
        let starts = || left.char_indices().rev().map(|(at, _)| &left[at..]);
        let ends = || right.char_indices().map(|(at, c)| &right[..at + c.len_utf8()]);
        let is_token = |token: &str| tokenizer.get_model().token_to_id(token).is_some();
        // The shortest stretches come first, since one of them nearly always rules a place out.
        for (taken, before) in [""].into_iter().chain(starts()).take(self.longest + 1).enumerate() {
            let room = if taken == 0 { 0 } else { self.longest - taken };
            for after in [""].into_iter().chain(ends()).take(room + 1) {
                // The stretch may also begin a text, and so have the mark in front.
                let marked = normalized(&format!(" {before}{after}"));
                let own = &marked[SPACE.len_utf8()..];
                let crosses = !after.is_empty() && (is_token(own) || is_token(&marked));
                if crosses || self.added.contains(own) {
                    return false;
                }
            }
        }
        !ends().take(self.longest).any(|after| self.added.contains(&normalized(after)))
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Makes a tokenizer with random merges, some of which cross spaces and lines.
    fn random_tokenizer(random: &mut ChaCha8Rng, mut parts: Value) -> Tokenizer {
        let mut tokens = ["▁", "a", "b", "語", "\n", "<", ">"].map(String::from).to_vec();
        let mut merges = Vec::new();
        while merges.len() < 30 {
            let pair = [(); 2].map(|()| tokens.choose(random).unwrap().clone());
            if !tokens.contains(&pair.concat()) {
                tokens.push(pair.concat());
                merges.push(pair);
            }
        }
        tokens.extend((0..=u8::MAX).map(|byte| format!("<{byte:#04X}>")));
        let vocabulary = Value::from_iter(tokens.into_iter().zip(0..));
        parts["model"] =
            json!({ "type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": true });
        let mut tokenizer: Tokenizer = parts.to_string().parse().unwrap();
        let added = ["<b>", "\n\n"].map(|word| {
            tokenizers::AddedToken::from(word, false)
                .normalized(random.random())
                .single_word(random.random_bool(0.2))
                .lstrip(word == "<b>" && random.random_bool(0.2))
                .rstrip(word == "<b>" && random.random_bool(0.2))
        });
        tokenizer.add_tokens(added).unwrap();
        tokenizer
    }

    #[test]
    fn each_place_that_is_allowed_keeps_the_ids_of_the_whole_text() {
        let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
        let prepend = json!({ "type": "Prepend", "prepend": "▁" });
        let metaspace = |scheme: &str| json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
        let split = json!({ "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false });
        let kinds = [
            json!({ "normalizer": { "type": "Sequence", "normalizers": [prepend, replace] } }),
            json!({ "pre_tokenizer": metaspace("first") }),
            json!({ "pre_tokenizer": metaspace("always") }),
            json!({ "normalizer": replace, "pre_tokenizer": split }),
        ];
        let random = &mut ChaCha8Rng::seed_from_u64(1);
        let mut counts = [0; 2];
        for parts in kinds.iter().cycle().take(80) {
            let tokenizer = random_tokenizer(random, parts.clone());
            let cuts = Cuts::of(&tokenizer).unwrap();
            let words = ["a", "b", "a", "b", " ", " ", "語", "é", "\n", "<b>", "<", "▁"];
            let text = String::from_iter((0..60).map(|_| *words.choose(random).unwrap()));
            let ids = |text: &str| tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec();
            let places = Vec::from_iter(text.char_indices().map(|(at, _)| at));
            for (index, &at) in places.iter().enumerate().skip(1) {
                let is_allowed = cuts.is_between(&tokenizer, &text[..at], &text[at..]);
                counts[usize::from(is_allowed)] += 1;
                if is_allowed {
                    let lead = *places[..index].choose(random).unwrap();
                    let right = ids(&text[lead..]).split_off(ids(&text[lead..at]).len());
                    assert_eq!([ids(&text[..at]), right].concat(), ids(&text), "{text:?} at {at}");
                }
            }
        }
        assert!(counts.iter().all(|&count| count > 1000), "{counts:?}");

        let other = random_tokenizer(random, json!({ "normalizer": { "type": "NFKC" } }));
        assert!(Cuts::of(&other).is_none());
    }
}
