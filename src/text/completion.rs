//! Decoding generated tokens one at a time.

use super::Tokenizer;
use crate::Result;
use crate::models::Token;

/// The text that a [`Generator`](crate::models::Generator) has added to one prompt so far.
///
/// Decoding each token alone would go wrong, because a character may span several tokens, and a
/// token's text may depend on the token before it, as a leading space does.
///
/// ```
/// use halfstep::models::{Generator, Gpt, GptConfig, Sampling};
/// use halfstep::text::{Completion, Reader};
///
/// let tokenizer = Reader::default().read_str("letters", "abc")?.tokenizer_files.load()?;
/// let model = Gpt::new(&GptConfig::new(3, 8, 1, 2, 16), halfstep::Device::Cpu)?;
/// let mut completion = Completion::new(tokenizer.encode_prompt("ab")?);
/// let mut generator = Generator::new(&model, 1);
/// generator.add(completion.prompt(), &Sampling::new(5))?;
/// while !generator.is_done() {
///     for token in generator.step()? {
///         print!("{}", completion.push(token, &tokenizer)?);
///     }
/// }
/// assert_eq!(completion.text, tokenizer.decode(completion.ids())?);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Completion {
    /// The generated text, without the prompt. It only ever grows.
    pub text: String,
    /// Whether the last token has come.
    pub is_done: bool,
    /// The prompt's ids, followed by the generated ones.
    all: Vec<u32>,
    prompt_len: usize,
    /// Decoding starts at this id, so that new tokens are decoded after some old ones.
    start: usize,
    /// How many of the ids the prompt and `text` cover.
    decoded: usize,
}

impl Completion {
    /// Starts an empty completion of the prompt with these ids.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt_len: prompt.len(), decoded: prompt.len(), all: prompt, ..Self::default() }
    }

    /// The ids of the prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.all[..self.prompt_len]
    }

    /// The generated ids, without an end token.
    pub fn ids(&self) -> &[u32] {
        &self.all[self.prompt_len..]
    }

    /// Adds a token, and returns the new text. That is empty while a character is incomplete.
    pub fn push(&mut self, token: Token, tokenizer: &Tokenizer) -> Result<&str> {
        self.all.extend((!token.is_end).then_some(token.id));
        self.is_done = token.is_last;
        let known = self.text.len();
        let before = tokenizer.decode(&self.all[self.start..self.decoded])?;
        let after = tokenizer.decode(&self.all[self.start..])?;
        if self.is_done || !after.ends_with(char::REPLACEMENT_CHARACTER) {
            let same = before.chars().zip(after.chars()).take_while(|(a, b)| a == b).count();
            self.text.extend(after.chars().skip(same));
            self.start = self.decoded;
            self.decoded = self.all.len();
        }
        Ok(&self.text[known..])
    }
}
