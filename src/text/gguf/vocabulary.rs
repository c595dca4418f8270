//! The keys that describe a tokenizer's tokens to llama.cpp, with its special ones and its chat template.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::container::Keys;
use super::splitting::{Prefix, Procedure, SPACE};
use crate::text::chat::{ChatTemplate, Conversation};
use crate::text::tokenizer::guarded;
use crate::text::{OnEvent, Tokenizer, TokenizerFiles, invalid};

/// The kinds of tokens. The numbers are the file's.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal = 1,
    Special = 3,
    Added = 4,
    /// The token stands for a row of the embedding that the tokenizer does not use.
    Filler = 5,
    Byte = 6,
}

struct Token {
    text: String,
    kind: Kind,
}

/// The rank of each pair of tokens that merges.
type Ranks<'a> = HashMap<(&'a str, &'a str), usize>;

/// Adds the keys of the tokenizer in `files`, for a model whose embedding has so many `rows`.
pub fn describe(
    files: &TokenizerFiles,
    rows: usize,
    keys: &mut Keys,
    on_event: OnEvent,
) -> Result<()> {
    let tokenizer = files.load()?;
    let json = guarded(|| tokenizer.inner.to_string(false))?.map_err(invalid)?;
    let json: Value = serde_json::from_str(&json)?;
    let procedure = Procedure::of(&json)?;
    let mut tokens = tokens(&tokenizer, rows)?;
    let pairs = json["model"]["merges"].as_array().into_iter().flatten();
    let merges = Vec::from_iter(pairs.filter_map(|x| x[0].as_str().zip(x[1].as_str())));
    let chat = first_chat_prompt(&tokenizer, on_event);
    match procedure {
        Procedure::Bytes { rule, composes } => {
            let merges = Vec::from_iter(merges.iter().map(|(a, b)| format!("{a} {b}")));
            keys.add("tokenizer.ggml.model", "gpt2");
            keys.add("tokenizer.ggml.pre", rule);
            keys.add("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
            if rule == "tekken" {
                report!(
                    on_event,
                    Warning,
                    "llama.cpp may split words with combining marks, as in Hindi or Thai, differently from this tokenizer"
                );
            }
            if composes {
                report!(
                    on_event,
                    Notice,
                    "llama.cpp does not normalize text to NFC, so give it accents that are composed"
                );
            }
        }
        Procedure::Pieces(prefix) => {
            let ranks = merges.iter().copied().zip(0..).collect();
            keys.add("tokenizer.ggml.model", "llama");
            keys.add("tokenizer.ggml.scores", piece_scores(&mut tokens, &ranks)?);
            let starts_special = chat.as_ref().and_then(|ids| tokens.get(*ids.first()? as usize));
            let starts_special = starts_special.is_some_and(|token| token.kind == Kind::Special);
            let adds_space = adds_space(&tokenizer, prefix, starts_special, on_event)?;
            keys.add("tokenizer.ggml.add_space_prefix", adds_space);
        }
        Procedure::Characters => {
            // llama.cpp's other procedures would take some character for the end of the text.
            keys.add("tokenizer.ggml.model", "rwkv");
            for token in tokens.iter_mut().filter(|token| token.kind == Kind::Normal) {
                token.text = token.text.bytes().map(|byte| format!("\\x{byte:02x}")).collect();
            }
        }
    }
    keys.add("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(|x| x.text.as_str())));
    keys.add("tokenizer.ggml.token_type", Vec::from_iter(tokens.iter().map(|x| x.kind as i32)));
    if procedure != Procedure::Characters || !tokenizer.ends().is_empty() {
        describe_start(files, &tokenizer, chat.as_deref(), keys, on_event)?;
        describe_ends(&tokenizer, rows, keys, on_event)?;
    }
    describe_template(files, &tokenizer, keys, on_event);
    Ok(())
}

/// Lists a token for each of the embedding's `rows`.
fn tokens(tokenizer: &Tokenizer, rows: usize) -> Result<Vec<Token>> {
    let inner = &tokenizer.inner;
    ensure!(!inner.get_encode_special_tokens(), "llama.cpp has no split_special_tokens");
    let added = inner.get_added_tokens_decoder();
    // Gemma's text models come with an added token for images, which has no row.
    let largest = inner.get_vocab(false).into_values().max().unwrap_or(0);
    ensure!((largest as usize) < rows, "it has the id {largest}, and the model only {rows} tokens");
    let token = |id: u32| {
        let Some(own) = added.get(&id) else {
            return Ok(match inner.id_to_token(id) {
                Some(text) => Token { text, kind: Kind::Normal },
                None => Token { text: format!("[PAD{id}]"), kind: Kind::Filler },
            });
        };
        let text = own.content.clone();
        ensure!(
            !(own.lstrip || own.rstrip || own.single_word),
            "llama.cpp would ignore the lstrip, rstrip or single_word of the added token {text:?}"
        );
        Ok(Token { text, kind: if own.special { Kind::Special } else { Kind::Added } })
    };
    let tokens = (0..rows as u32).map(token).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    for Token { text, .. } in &tokens {
        ensure!(seen.insert(text), "the token {text:?} has two ids, and llama.cpp allows one");
    }
    Ok(tokens)
}

/// Runs BPE on `text`. It returns the number of pieces that are left, and the rank of the last merge.
fn merge(text: &str, ranks: &Ranks) -> (usize, Option<usize>) {
    let mut cuts = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
    let mut last = None;
    let rank = |cut: &[usize]| ranks.get(&(&text[cut[0]..cut[1]], &text[cut[1]..cut[2]])).copied();
    while let Some((best, index)) =
        cuts.windows(3).zip(1..).filter_map(|(x, i)| Some((rank(x)?, i))).min()
    {
        cuts.remove(index);
        last = Some(best);
    }
    (cuts.len() - 1, last)
}

/// Marks the tokens of bytes, and gives each token its score. llama.cpp has no list of merges here: it
/// joins any two neighbours that spell a token, the one of the highest score first. A span of text only
/// ever merges as it would alone, so a token's score is the rank of the merge that completes it there.
fn piece_scores(tokens: &mut [Token], ranks: &Ranks) -> Result<Vec<f32>> {
    let mut bytes: HashSet<_> = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
    let mut scores = Vec::new();
    for token in tokens.iter_mut() {
        let (pieces, rank) = merge(&token.text, ranks);
        if bytes.remove(&token.text) {
            token.kind = Kind::Byte;
        } else if token.kind == Kind::Added && token.text.contains(SPACE) {
            // llama.cpp would print an added token's marks, and not the spaces that they stand for.
            token.kind = Kind::Normal;
        }
        ensure!(
            token.kind != Kind::Normal || pieces != 2,
            "no merge makes the token {:?}, which llama.cpp would make",
            token.text
        );
        scores.push(-(rank.unwrap_or(ranks.len()) as f32));
    }
    // An ASCII character needs no byte if it is a token itself, as Gemma's tab is.
    for token in tokens.iter().filter(|token| token.text.len() == 1) {
        bytes.remove(&format!("<0x{:02X}>", token.text.as_bytes()[0]));
    }
    let missing = bytes.into_iter().min().unwrap_or_default();
    ensure!(
        missing.is_empty(),
        "it has no token {missing}, which llama.cpp needs for byte_fallback"
    );
    Ok(scores)
}

/// Chooses whether llama.cpp puts a space at the start of a text and after each special token, which
/// are one setting there. If no choice fits all texts, chats come first.
fn adds_space(
    tokenizer: &Tokenizer,
    prefix: Prefix,
    chat_starts_special: bool,
    on_event: OnEvent,
) -> Result<bool> {
    let added = tokenizer.inner.get_added_tokens_decoder();
    let normalized = added.values().filter(|token| token.normalized).map(|x| &x.content).min();
    if let Some(text) = normalized.filter(|_| prefix == Prefix::Always) {
        let fault = "is normalized, so this tokenizer finds it only after a space";
        report!(on_event, Warning, "the added token {text:?} {fault}, but llama.cpp anywhere");
    }
    let difference = match prefix {
        Prefix::Never | Prefix::Always => return Ok(prefix == Prefix::Always),
        Prefix::First if chat_starts_special => {
            let cure = "llama.cpp will tokenize chats as this tokenizer does. Start a plain prompt with a space there";
            report!(on_event, Notice, "{cure}, which this tokenizer adds by itself");
            return Ok(false);
        }
        Prefix::First => "follows a special token, or starts with a space",
        Prefix::UnlessSpace => "starts with a space, or has one after a special token",
    };
    report!(
        on_event,
        Warning,
        "llama.cpp will add a space that this tokenizer does not, where text {difference}"
    );
    Ok(true)
}

/// Returns the ids that ask for an answer to one question, if the tokenizer has a chat template.
fn first_chat_prompt(tokenizer: &Tokenizer, on_event: OnEvent) -> Option<Vec<u32>> {
    tokenizer.template()?;
    let mut conversation = Conversation::default();
    conversation.push("user", "Hello");
    let ids = tokenizer.encode_chat_prompt(&conversation);
    ids.inspect_err(|why| report!(on_event, Warning, "the chat template is copied, but {why}")).ok()
}

/// Adds the start token, which is also the template's `bos_token`, and whether to put it before a text.
fn describe_start(
    files: &TokenizerFiles,
    tokenizer: &Tokenizer,
    chat: Option<&[u32]>,
    keys: &mut Keys,
    on_event: OnEvent,
) -> Result<()> {
    let start = &tokenizer.start;
    ensure!(
        start.len() <= 1,
        "its post_processor puts several tokens before a text, and llama.cpp one"
    );
    let named = files.special("bos_token").and_then(|word| tokenizer.inner.token_to_id(&word));
    // Without this key, llama.cpp would take some ordinary token for the start.
    if let Some(&id) = start.first().or(named.as_ref()).or(tokenizer.ends().first()) {
        keys.add("tokenizer.ggml.bos_token_id", id);
    }
    // llama.cpp would put the start token before a chat too, even if the template does not.
    let suits_chat = chat.is_none_or(|ids| ids.starts_with(start));
    if !suits_chat {
        let word = tokenizer.decode(start)?;
        report!(
            on_event,
            Notice,
            "The chat template has no {word:?}, so llama.cpp will add none to a plain prompt either"
        );
    }
    keys.add("tokenizer.ggml.add_bos_token", !start.is_empty() && suits_chat);
    keys.add("tokenizer.ggml.add_eos_token", false);
    Ok(())
}

/// Adds the tokens at which generation stops. A file has room for three.
fn describe_ends(
    tokenizer: &Tokenizer,
    rows: usize,
    keys: &mut Keys,
    on_event: OnEvent,
) -> Result<()> {
    let (own, others) = tokenizer.ends().split_first().unzip();
    let mut ends = Vec::from_iter(own.copied().into_iter().chain(tokenizer.end_of_turn()));
    ends.extend(others.unwrap_or_default());
    let mut seen = HashSet::new();
    ends.retain(|&id| (id as usize) < rows && seen.insert(id));
    ends.first().context("it has no eos_token, and llama.cpp would stop at an ordinary token")?;
    for (key, &id) in ["eos", "eot", "eom"].iter().zip(&ends) {
        keys.add(&format!("tokenizer.ggml.{key}_token_id"), id);
    }
    if let Some(rest @ [_, ..]) = ends.get(3..) {
        report!(
            on_event,
            Warning,
            "llama.cpp may not stop at the end tokens {rest:?}, since a file names only three"
        );
    }
    Ok(())
}

/// Returns the system turn that `template` inserts into a conversation that has none.
fn default_system_turn(template: &ChatTemplate) -> Option<String> {
    const MARK: &str = "halfstep-system-turn";
    let render = |system: Option<&str>| {
        let mut conversation = Conversation::default();
        system.into_iter().for_each(|text| conversation.push("system", text));
        conversation.push("user", "Hello");
        template.render(&conversation, true).ok()
    };
    let marked = render(Some(MARK))?;
    let (before, after) = marked.split_once(MARK)?;
    Some(render(None)?.strip_prefix(before)?.strip_suffix(after)?.into())
}

/// Adds the chat template, and tells the user what a program that loads the file would miss.
fn describe_template(
    files: &TokenizerFiles,
    tokenizer: &Tokenizer,
    keys: &mut Keys,
    on_event: OnEvent,
) {
    let Some(template) = tokenizer.template().filter(|x| !x.source().is_empty()) else { return };
    keys.add("tokenizer.chat_template", template.source());
    if let Some(source) = &template.tool_use {
        keys.add("tokenizer.chat_templates", vec!["tool_use"]);
        keys.add("tokenizer.chat_template.tool_use", source.as_str());
    }
    if let Some(text) = files.tuned_system_message() {
        report!(
            on_event,
            Notice,
            "The model was tuned with a system message, so give it to llama.cpp with -sys, or to Ollama's Modelfile as SYSTEM {text:?}"
        );
    } else if let Some(text) = default_system_turn(template).filter(|text| !text.is_empty()) {
        report!(
            on_event,
            Notice,
            "Ollama leaves out the template's system turn, unless the Modelfile has SYSTEM {text:?}"
        );
    }
    let mut variables = template.variables.clone();
    variables.retain(|name, _| !name.ends_with("_token") && name != "now");
    if !variables.is_empty() {
        let variables = Value::from(variables);
        report!(
            on_event,
            Notice,
            "A GGUF file has no place for the template's variables, so give llama.cpp --chat-template-kwargs with {variables}"
        );
    }
    if files.was_tuned_raw() {
        report!(
            on_event,
            Notice,
            "The model was tuned without its chat template, so prompt it with llama-completion -no-cnv"
        );
    }
}
