//! `halfstep generate`: continuing prompts.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use halfstep::autocast;
use halfstep::models::Generator;
use halfstep::text::{Completion, Conversation, Tokenizer, TokenizerFiles};
use serde_json::json;

use crate::streams::{self, plural};
use crate::train::size;
use crate::{Failure, hardware, inputs, prompts, sampling};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// The text to continue, or with a chat template a user's turn. It may repeat, and the outputs
    /// come in that order
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    #[command(flatten)]
    sampling: sampling::Flags,
    /// Prompts that run at once
    #[arg(long, default_value_t = 16, value_parser = size)]
    batch: usize,
    /// Print JSON with the texts, their ids and the figures, when all have ended
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    prompts: prompts::Flags,
    #[command(flatten)]
    hardware: hardware::Flags,
}

/// Prints completions in their order, each as soon as those before it have ended.
#[derive(Default)]
struct Printer {
    /// The number of the completion that is being printed.
    number: usize,
    /// How many of its bytes have been printed.
    bytes: usize,
}

impl Printer {
    fn print(&mut self, outputs: &[Completion]) -> std::io::Result<()> {
        while let Some(Completion { text, is_done, .. }) = outputs.get(self.number) {
            streams::stream(&text[std::mem::replace(&mut self.bytes, text.len())..])?;
            if !is_done {
                break;
            }
            streams::stream("\n")?;
            *self = Self { number: self.number + 1, bytes: 0 };
        }
        Ok(())
    }
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    let mut source = inputs::model(&flags.from)?;
    flags.prompts.template.apply(&mut source.tokenizer_files)?;
    let tokenizer = source.tokenizer()?;
    let is_chat = tokenizer.template().is_some() && !flags.prompts.raw;
    let prompts = encode(&flags.prompt, &tokenizer, is_chat.then_some(&source.tokenizer_files))?;
    let precision = flags.sampling.precision.unwrap_or(device.default_precision());
    let model = source.load_frozen(precision, device)?;
    let end_of_turn = is_chat.then(|| tokenizer.end_of_turn()).flatten();
    let ends = tokenizer.ends().iter().copied().chain(end_of_turn);
    let sampling = flags.sampling.settings().vocabulary(tokenizer.vocabulary()).ends(ends);
    let mut generator = Generator::new(&*model, flags.batch);
    let context = model.config().context();
    let queue = |ids: Vec<u32>| {
        ensure!(!ids.is_empty(), "the prompt is empty of tokens");
        let len = ids.len();
        if len > context {
            say!("warning: a prompt has {len} tokens, of which the model sees the last {context}");
        }
        generator.add(&ids, &sampling)?;
        let mut completion = Completion::new(ids);
        completion.is_done = flags.sampling.max_tokens == 0;
        Ok(completion)
    };
    let outputs = prompts.into_iter().map(queue).collect::<Result<_>>()?;
    autocast(precision, || stream(generator, outputs, &tokenizer, flags.json)).map_err(Failure::Run)
}

/// Encodes the prompts. With the files of a chat template, each is a user's turn, unless it is in
/// that form already.
fn encode(
    prompts: &[String],
    tokenizer: &Tokenizer,
    chat: Option<&TokenizerFiles>,
) -> Result<Vec<Vec<u32>>> {
    let mut turns = 0;
    let encode = |prompt: &String| {
        if chat.is_none() || tokenizer.is_formatted(prompt) {
            return Ok(tokenizer.encode_prompt(prompt)?);
        }
        turns += 1;
        let mut conversation = Conversation::default();
        conversation.push("user", &prompt.replace("\r\n", "\n"));
        let cure = |why| anyhow!("{why}; --raw takes a prompt as it is, without the template");
        tokenizer.encode_chat_prompt(&conversation).map_err(cure)
    };
    let all = prompts.iter().map(encode).collect::<Result<_>>()?;
    if let Some(files) = chat.filter(|_| turns > 0) {
        say!("The model has a chat template, so a prompt is a user's turn. --raw turns that off");
        prompts::remark(files, tokenizer, "add --raw to ask as it was taught");
    }
    if chat.is_some() && turns < prompts.len() {
        say!("A prompt that already holds the chat template's special tokens is taken as it is");
    }
    Ok(all)
}

fn stream(
    mut generator: Generator,
    mut outputs: Vec<Completion>,
    tokenizer: &Tokenizer,
    as_json: bool,
) -> Result<()> {
    let start = Instant::now();
    let mut first = None;
    let mut count = 0;
    let mut printer = Printer::default();
    loop {
        match if as_json { Ok(()) } else { printer.print(&outputs) } {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
            outcome => outcome.context("cannot print")?,
        }
        if generator.is_done() {
            break;
        }
        for token in generator.step()? {
            outputs[token.prompt].push(token, tokenizer)?;
            count += 1;
        }
        first.get_or_insert(start.elapsed().as_secs_f64());
    }
    let first = first.unwrap_or_default();
    let taken = generator.peak_cache_bytes();
    let used = generator.used_cache_bytes();
    let rate = (count > 1).then(|| f64::from(count - 1) / (start.elapsed().as_secs_f64() - first));
    let then = rate.map_or(String::new(), |rate| format!(", then {rate:.1} tokens/s"));
    say!(
        "{}: the first token after {:.0} ms{then}. The KV cache peaked at {}, {:.1}% unused",
        plural(count, "token"),
        1e3 * first,
        ByteSize(taken as u64),
        100.0 * (taken - used) as f64 / taken.max(1) as f64
    );
    if as_json {
        let each = outputs
            .iter()
            .map(|x| json!({ "text": x.text, "ids": x.ids(), "prompt_ids": x.prompt() }));
        let report = json!({
            "outputs": Vec::from_iter(each),
            "first_token_ms": 1e3 * first,
            "tokens_per_s": rate,
            "cache_bytes": taken,
            "cache_used_bytes": used,
        });
        show!("{report:#}");
    }
    Ok(())
}
