//! `halfstep generate`: continuing prompts.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use halfstep::models::{Generator, Sampling};
use halfstep::text::{Completion, Tokenizer};
use halfstep::{Precision, autocast};
use serde_json::json;

use crate::streams::{plural, printable};
use crate::train::{not_negative, size};
use crate::{Failure, hardware, inputs};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// The text to continue. It may repeat, and the continuations come in that order
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// The most tokens to add to each
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_tokens: usize,
    /// What the logits are divided by; 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8, value_parser = not_negative)]
    temperature: f64,
    /// Draw from this many of the likeliest tokens; 0 for all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Draw from the fewest of the likeliest tokens that have this share of the probability. It
    /// applies after --top-k
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f64,
    /// The seed of each prompt's draws
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Prompts that run at once
    #[arg(long, default_value_t = 16, value_parser = size)]
    batch: usize,
    /// The format to multiply in [default: bf16, or fp16 on a GPU without it]
    #[arg(long)]
    precision: Option<Precision>,
    /// Print JSON with the texts, their ids and the figures, when all have ended
    #[arg(long)]
    json: bool,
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
        let mut stdout = std::io::stdout();
        while let Some(Completion { text, is_done, .. }) = outputs.get(self.number) {
            let new = &text[std::mem::replace(&mut self.bytes, text.len())..];
            let new = if stdout.is_terminal() { printable(new) } else { new.into() };
            write!(stdout, "{new}")?;
            if !is_done {
                break;
            }
            writeln!(stdout)?;
            *self = Self { number: self.number + 1, bytes: 0 };
        }
        stdout.flush()
    }
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    let source = inputs::model(&flags.from)?;
    let precision = flags.precision.unwrap_or(device.default_precision());
    let model = source.load_frozen(precision, device)?;
    let tokenizer = source.tokenizer()?;
    let sampling = Sampling::new(flags.max_tokens)
        .temperature(flags.temperature)
        .top_k(if flags.top_k == 0 { usize::MAX } else { flags.top_k })
        .top_p(flags.top_p)
        .seed(flags.seed)
        .vocabulary(tokenizer.vocabulary())
        .ends(tokenizer.ends().to_owned());
    let mut generator = Generator::new(&*model, flags.batch);
    let context = model.config().context();
    let queue = |prompt: &String| {
        let ids = tokenizer.encode_prompt(prompt)?;
        ensure!(!ids.is_empty(), "the prompt is empty of tokens");
        let len = ids.len();
        if len > context {
            say!("warning: a prompt has {len} tokens, of which the model sees the last {context}");
        }
        generator.add(&ids, &sampling)?;
        let mut completion = Completion::new(ids);
        completion.is_done = flags.max_tokens == 0;
        Ok(completion)
    };
    let outputs = flags.prompt.iter().map(queue).collect::<Result<_>>()?;
    autocast(precision, || stream(generator, outputs, &tokenizer, flags.json)).map_err(Failure::Run)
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
