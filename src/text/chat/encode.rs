//! Turning conversations into token ids, with the assistant's tokens marked.

use std::ops::Range;

use super::turns::{Closing, Turns};
use super::{ChatTemplate, Conversation};
use crate::Result;
use crate::text::tokenizer::{guarded, in_parallel};
use crate::text::{Tokenizer, invalid};

/// This many conversations are tokenized at a time, so that their texts are never all in memory.
const CHUNK: usize = 256;

/// The tokens of a whole conversation. [`Tokenizer::encode_conversation`] has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EncodedConversation {
    /// The ids of the template's text, with no start or end token added.
    pub ids: Vec<u32>,
    /// Whether each token counts in the loss, as the assistant's content and its end token do.
    pub counted: Vec<bool>,
    /// Whether the last answer follows another text than the model gets when it is asked for it.
    pub(in crate::text) differs_from_prompt: bool,
    /// Whether the template wrote nothing for an answer that is not empty.
    pub(in crate::text) drops_answer: bool,
}

impl Tokenizer {
    /// The model's chat template, if it has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    pub(super) fn require_template(&self) -> Result<&ChatTemplate> {
        self.template().ok_or_else(|| {
            invalid("the model has no chat template; take an instruct model, or give a template with --chat-template FILE")
        })
    }

    /// Finds the token with which the template ends an answer. Returns its id, and the text from the
    /// end of the answer through that token.
    fn closing(&self) -> Option<(u32, &str)> {
        let [_, after] = self.template()?.example();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let visible = added.iter().filter(|(_, token)| !token.content.trim().is_empty());
        // The first special token is best, and the longest of those that begin at one place.
        let ranked = visible.filter_map(|(&id, token)| {
            let at = after.find(&token.content)?;
            Some((!token.special, at, std::cmp::Reverse(at + token.content.len()), id))
        });
        ranked.min().map(|(.., end, id)| (id, &after[..end.0]))
    }

    /// The token with which the chat template ends an answer. The model's config may not list it
    /// among the [`ends`](Self::ends), so add it to those of a chat.
    pub fn end_of_turn(&self) -> Option<u32> {
        self.closing().map(|(id, _)| id)
    }

    /// Whether a prompt holds one of the special tokens that the chat template writes, so that it
    /// must not be put through the template again.
    pub fn is_formatted(&self, prompt: &str) -> bool {
        self.formatting_tokens().iter().any(|token| prompt.contains(token))
    }

    /// Lists the special tokens that the chat template writes.
    pub(in crate::text) fn formatting_tokens(&self) -> Vec<&str> {
        let Some(template) = self.template() else { return Vec::new() };
        let [before, after] = template.example();
        let end = self.end_of_turn();
        let is_written = |word: &&str| {
            !word.trim().is_empty()
                && [before, after, template.source()].iter().any(|x| x.contains(word))
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let special = added.iter().filter(|(id, token)| token.special || end == Some(**id));
        special.map(|(_, token)| token.content.as_str()).filter(is_written).collect()
    }

    /// Returns the ids from which to generate the assistant's next turn.
    pub fn encode_chat_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let text = self.require_template()?.render(conversation, true)?;
        self.require_known(&text)?;
        self.ids(&text)
    }

    /// Returns the tokens of a whole conversation, as training and evaluation take them.
    ///
    /// ```
    /// use halfstep::text::{Conversation, Reader};
    ///
    /// let mut files = Reader::default().read_str("letters", "abc?")?.tokenizer_files;
    /// files.set_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}");
    /// let mut conversation = Conversation::default();
    /// conversation.push("user", "a?");
    /// conversation.push("assistant", "bc");
    /// let tokens = files.load()?.encode_conversation(&conversation)?;
    /// assert_eq!(tokens.counted, [false, false, true, true]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn encode_conversation(&self, conversation: &Conversation) -> Result<EncodedConversation> {
        self.encode_conversations(std::slice::from_ref(conversation)).swap_remove(0)
    }

    /// Encodes the conversations in order. The results may stop short after one that is an error.
    pub(in crate::text) fn encode_conversations(
        &self,
        conversations: &[Conversation],
    ) -> Vec<Result<EncodedConversation>> {
        let template = match self.require_template() {
            Ok(template) => template,
            Err(error) => return vec![Err(error)],
        };
        let tokens = self.formatting_tokens();
        let closing =
            Closing { last: self.closing().map_or("", |(_, text)| text), tokens: &tokens };
        let mut rendered = template.run(conversations, |x, own| Turns::find(x, own, closing));
        let mut all = Vec::new();
        while all.len() < conversations.len() {
            let mut failure = None;
            let chunk = rendered.by_ref().take(CHUNK);
            let chunk = chunk.map_while(|turns| turns.map_err(|why| failure = Some(why)).ok());
            let chunk = Vec::from_iter(chunk);
            // The search for unknown characters is slow, so it is made only once if there are none.
            let is_known =
                self.require_known(&String::from_iter(chunk.iter().map(|x| &*x.text))).is_ok();
            let encode = |turns: &Turns| {
                let known = if is_known { Ok(()) } else { self.require_known(&turns.text) };
                Ok(known.and_then(|()| self.encode_turns(turns)))
            };
            let known = all.len();
            all.extend(in_parallel(&chunk, encode).unwrap_or_else(|error| vec![Err(error)]));
            all.extend(failure.map(|why| Err(invalid(why))));
            if all[known..].iter().any(Result::is_err) {
                break;
            }
        }
        all
    }

    fn require_known(&self, text: &str) -> Result<()> {
        let refuse = |c| Err(invalid(format!("the model's tokenizer has no token for {c:?}")));
        self.first_unknown(text).map_or(Ok(()), refuse)
    }

    /// Encodes a text in one piece. A token counts if any of its bytes does.
    fn encode_turns(&self, turns: &Turns) -> Result<EncodedConversation> {
        let encoding = guarded(|| self.inner.encode(&*turns.text, false))?.map_err(invalid)?;
        let counts = |&(start, end): &(usize, usize)| {
            let next = turns.counted.partition_point(|turn| turn.end <= start);
            turns.counted.get(next).is_some_and(|Range { start: first, .. }| *first < end)
        };
        let mut counted = Vec::from_iter(encoding.get_offsets().iter().map(counts));
        // Nothing comes before the first token to predict it from.
        counted.iter_mut().take(1).for_each(|first| *first = false);
        let ids = encoding.get_ids().to_vec();
        let Turns { differs_from_prompt, drops_answer, .. } = *turns;
        Ok(EncodedConversation { ids, counted, differs_from_prompt, drops_answer })
    }
}
