//! Chatting with a model, one turn after another.

use super::Conversation;
use crate::Result;
use crate::models::{Generator, LanguageModel, Sampling};
use crate::text::{Completion, Tokenizer};

/// A conversation with a model that has a chat template.
///
/// The model keeps its KV cache between turns, and reads only what is new. When the conversation
/// outgrows the model's context, the oldest turns are dropped, but never a system message.
///
/// ```no_run
/// use halfstep::models::Sampling;
/// use halfstep::text::{Chat, Pretrained};
///
/// let pretrained = Pretrained::open("HuggingFaceTB/SmolLM2-135M-Instruct", |_| ())?;
/// let tokenizer = pretrained.tokenizer()?;
/// let model = pretrained.load_frozen(halfstep::Precision::FP32, halfstep::Device::best())?;
/// let mut chat = Chat::new(&*model, &tokenizer, Sampling::new(100).temperature(0.0))?;
/// println!("{}", chat.answer("Why is the sky blue?", |_| Ok(()))?.text);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Chat<'a> {
    /// The turns that the model will see. Push a system message here, or clear it to start again.
    pub conversation: Conversation,
    tokenizer: &'a Tokenizer,
    generator: Generator<'a, dyn LanguageModel + 'a>,
    sampling: Sampling,
    /// The most tokens in a prompt that leaves room for an answer.
    max_prompt: usize,
}

debug_with!(['a] Chat<'a>, conversation);

impl<'a> Chat<'a> {
    /// Starts an empty conversation. The end tokens and the vocabulary of `sampling` are replaced by
    /// the tokenizer's.
    pub fn new(
        model: &'a dyn LanguageModel,
        tokenizer: &'a Tokenizer,
        sampling: Sampling,
    ) -> Result<Self> {
        tokenizer.require_template()?;
        sampling.check()?;
        let context = model.config().context();
        let ends = tokenizer.ends().iter().copied().chain(tokenizer.end_of_turn());
        Ok(Self {
            conversation: Conversation::default(),
            tokenizer,
            generator: Generator::new(model, 1).reusing_caches(),
            max_prompt: context - sampling.max_tokens.min(context / 2),
            sampling: sampling.ends(ends).vocabulary(tokenizer.vocabulary()),
        })
    }

    /// Adds a user's turn and the model's answer to the conversation, and returns the answer.
    /// `on_text` gets each piece of it as it comes. After an error, the conversation is as it was.
    pub fn answer(
        &mut self,
        question: &str,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Completion> {
        let mut conversation = self.conversation.clone();
        conversation.push("user", question);
        let mut prompt = self.tokenizer.encode_chat_prompt(&conversation)?;
        while prompt.len() > self.max_prompt && forget(&mut conversation) {
            prompt = self.tokenizer.encode_chat_prompt(&conversation)?;
        }
        // An answer that an error cut short may still be running.
        self.generator.cancel();
        self.generator.add(&prompt, &self.sampling)?;
        let mut answer = Completion::new(prompt);
        while !self.generator.is_done() {
            for token in self.generator.step()? {
                on_text(answer.push(token, self.tokenizer)?)?;
            }
        }
        conversation.push("assistant", &answer.text);
        self.conversation = conversation;
        Ok(answer)
    }
}

/// Drops the older half of the user's turns, with their answers, and returns whether there were any
/// to drop. The model must then read the rest again, so dropping many at once makes that rare.
fn forget(conversation: &mut Conversation) -> bool {
    let messages = &mut conversation.messages;
    let questions = Vec::from_iter((0..messages.len()).filter(|&i| messages[i]["role"] == "user"));
    let first_kept = questions[questions.len() / 2];
    let mut numbers = 0..;
    messages.retain(|x| numbers.next() >= Some(first_kept) || x["role"] == "system");
    questions.len() > 1
}
