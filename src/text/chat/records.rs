//! Putting the records of a corpus through the chat template.

use std::mem::take;

use super::Conversation;
use crate::Result;
use crate::base::words::plural;
use crate::text::records::{Content, Place, Record};
use crate::text::tokens::MASKED;
use crate::text::{OnEvent, Tokenizer, TokenizerFiles, invalid};

/// Encodes the records that are conversations or that become one, and counts what it does.
pub struct RecordEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// Whether a prompt and its completion become two turns.
    wraps_prompts: bool,
    /// The number of records that were encoded, including those whose prompt became a turn.
    encoded: usize,
    /// The number of records whose prompt became a turn.
    wrapped: usize,
    /// The number of records whose prompt was left as it is.
    plain: usize,
    /// The number of records whose last answer follows another text than a prompt for it would.
    differing: usize,
    /// The number of records with an answer for which the template wrote nothing.
    emptied: usize,
    /// Whether some record has several turns of the user's.
    has_history: bool,
    /// The system message that all conversations so far begin with. It is `None` before the first.
    system: Option<Option<String>>,
}

impl<'a> RecordEncoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, wraps_prompts: bool) -> Self {
        Self {
            tokenizer,
            wraps_prompts,
            encoded: 0,
            wrapped: 0,
            plain: 0,
            differing: 0,
            emptied: 0,
            has_history: false,
            system: None,
        }
    }

    /// Removes the records that go through the template. For each of the original records, it returns
    /// the ids with their [`MASKED`] bits, or `None` if the record was left.
    pub fn extract(&mut self, records: &mut Vec<Record>) -> Result<Vec<Option<Vec<u32>>>> {
        let wraps = self.wraps_prompts && records.iter().any(|x| x.prompt().is_some());
        let formatting = if wraps { self.tokenizer.formatting_tokens() } else { Vec::new() };
        let end = wraps.then(|| self.tokenizer.end_of_turn()).flatten();
        let end = self.tokenizer.decode(end.as_slice())?;
        let mut all = vec![None; records.len()];
        let mut conversations = Vec::new();
        let mut origins: Vec<(usize, Place, &str)> = Vec::new();
        for (index, Record { place, content }) in take(records).into_iter().enumerate() {
            match content {
                Content::Chat(conversation) => {
                    let questions = conversation.messages.iter().filter(|x| x["role"] == "user");
                    self.has_history |= questions.count() > 1;
                    conversations.push(conversation);
                    origins.push((index, place, ""));
                }
                Content::Pair { prompt, completion }
                    if wraps && !formatting.iter().any(|token| prompt.contains(token)) =>
                {
                    let mut conversation = Conversation::default();
                    conversation.push("user", &prompt);
                    // The template adds the end token, and one is enough.
                    conversation
                        .push("assistant", completion.strip_suffix(&end).unwrap_or(&completion));
                    conversations.push(conversation);
                    let cure = "; --raw takes a prompt as it is, without the template";
                    origins.push((index, place, cure));
                    self.wrapped += 1;
                }
                content => {
                    self.plain += usize::from(matches!(content, Content::Pair { .. }));
                    records.push(Record { place, content });
                }
            }
        }
        if conversations.is_empty() {
            return Ok(all);
        }
        for conversation in &conversations {
            let first = conversation.messages.first().filter(|turn| turn["role"] == "system");
            let own = first.and_then(|turn| turn["content"].as_str());
            let shared = self.system.get_or_insert_with(|| own.map(String::from));
            shared.take_if(|shared| Some(shared.as_str()) != own);
        }
        let encoded = self.tokenizer.encode_conversations(&conversations);
        for ((index, place, cure), tokens) in origins.into_iter().zip(encoded) {
            let tokens = tokens.map_err(|why| invalid(format!("{place}: {why}{cure}")))?;
            if !tokens.counted.contains(&true) {
                return Err(invalid(format!("{place} has no turn of the assistant's to learn")));
            }
            self.encoded += 1;
            self.differing += usize::from(tokens.differs_from_prompt);
            self.emptied += usize::from(tokens.drops_answer);
            let mark = |(id, counts)| if counts { id } else { id | MASKED };
            all[index] = Some(tokens.ids.into_iter().zip(tokens.counted).map(mark).collect());
        }
        Ok(all)
    }

    /// Tells the user how the records were read, and notes it in the files that a tuned model gets.
    /// Returns whether any went through the template.
    pub fn finish(self, files: &mut TokenizerFiles, on_event: OnEvent) -> bool {
        let Self {
            tokenizer,
            wraps_prompts,
            encoded,
            wrapped,
            plain,
            differing,
            emptied,
            has_history,
            system,
        } = self;
        let Some(template) = tokenizer.template().filter(|_| encoded + plain > 0) else {
            return false;
        };
        if wrapped > 0 {
            report!(
                on_event,
                Notice,
                "The model has a chat template, so a prompt is a user's turn. --raw turns that off"
            );
        }
        if plain > 0 && wraps_prompts {
            let records = plural(plain, "record");
            report!(
                on_event,
                Notice,
                "In {records}, the prompt already holds the chat template's special tokens, and is taken as it is"
            );
        }
        if wrapped > 0 && files.was_tuned_raw() {
            report!(
                on_event,
                Warning,
                "the model was tuned with --raw, on prompts without its chat template; add --raw to read these as it was taught"
            );
        }
        files.set_tuning(
            encoded == 0 && !wraps_prompts,
            encoded > 0 && !has_history,
            system.flatten(),
        );
        if encoded == 0 {
            return false;
        }
        if differing > 0 {
            let records = plural(differing, "record");
            report!(
                on_event,
                Warning,
                "in {records}, the chat template writes another text before the last answer than it does to ask for one, so the model learns from prompts that it will not get"
            );
        }
        if emptied > 0 {
            let records = plural(emptied, "record");
            report!(
                on_event,
                Warning,
                "in {records}, the chat template leaves out an answer's content or its tool calls, so the model learns an empty answer there"
            );
        }
        if template.uses_default_date() {
            report!(
                on_event,
                Notice,
                "The chat template's date is fixed, so that runs repeat. --chat-var now=YYYY-MM-DD sets it"
            );
        }
        match tokenizer.end_of_turn() {
            Some(id) => files.also_end_at(id),
            None => report!(
                on_event,
                Warning,
                "the chat template ends an answer with none of the tokenizer's special tokens, so generation cannot tell where it ends; a template can write eos_token there"
            ),
        }
        true
    }
}
