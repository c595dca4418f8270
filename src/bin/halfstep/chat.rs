//! `halfstep chat`: a conversation on the terminal, or a turn for each line of stdin.

use std::io::{self, BufRead, ErrorKind, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use halfstep::models::LanguageModel;
use halfstep::text::{Chat, Completion, Conversation, Tokenizer, TokenizerFiles};
use halfstep::{Error, autocast};
use serde_json::json;

use crate::streams::{plural, stream};
use crate::{Failure, hardware, inputs, prompts, sampling};

/// The most bytes in a line, which is more than any model's context holds.
const MAX_LINE: usize = 4 << 20;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("temperature", |flag| flag.default_value("0")))]
#[command(mut_arg("max_tokens", |flag| flag.default_value("512")))]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// The system message that the conversation begins with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Answer each line alone. It is the default for piped lines if the model was tuned on single turns
    #[arg(long)]
    no_history: bool,
    /// Answer each line after the turns before it, which is the default otherwise
    #[arg(long, conflicts_with = "no_history")]
    history: bool,
    #[command(flatten)]
    sampling: sampling::Flags,
    /// Print a line of JSON for each answer, with its text and its ids
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    template: prompts::TemplateFlags,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    let mut source = inputs::model(&flags.from)?;
    flags.template.apply(&mut source.tokenizer_files)?;
    let tokenizer = source.tokenizer()?;
    // A template that is missing or broken is reported before the weights load and the user types.
    let mut trial = flags.opening();
    trial.push("user", "");
    let cure =
        format!("cannot chat with {} (`generate --raw` needs no template)", flags.from.display());
    tokenizer.encode_chat_prompt(&trial).context(cure)?;
    prompts::remark(&source.tokenizer_files, &tokenizer, "`generate --raw` asks as it was taught");
    if let (None, Some(text)) = (&flags.system, source.tokenizer_files.tuned_system_message()) {
        say!(
            "warning: every record of the model's tuning had the system message {text:?}; --system gives it here too"
        );
    }
    let sampling::Flags { temperature, top_k, top_p, precision, .. } = flags.sampling;
    if temperature == 0.0 && (top_k > 1 || top_p < 1.0) {
        say!("warning: --top-k and --top-p change nothing unless --temperature is above 0");
    }
    let precision = precision.unwrap_or(device.default_precision());
    let model = source.load_frozen(precision, device)?;
    let has_history = flags.choose_history(&source.tokenizer_files);
    autocast(precision, || converse(flags, &*model, &tokenizer, has_history))
}

impl Flags {
    /// Decides whether a line follows the turns before it, and says so unless a flag has decided.
    /// A small model that learned single turns gives worse answers to a list of them with history.
    fn choose_history(&self, files: &TokenizerFiles) -> bool {
        if self.history || self.no_history || io::stdin().is_terminal() {
            return !self.no_history;
        } else if files.was_tuned_on_single_turns() {
            say!(
                "The model was tuned on single turns, so each line is answered alone. --history makes them one conversation"
            );
            return false;
        }
        say!("Each line is a turn of one conversation. --no-history answers each alone");
        true
    }

    /// Returns the conversation before the user's first turn.
    fn opening(&self) -> Conversation {
        let mut conversation = Conversation::default();
        self.system.iter().for_each(|text| conversation.push("system", text));
        conversation
    }
}

fn converse(
    flags: &Flags,
    model: &dyn LanguageModel,
    tokenizer: &Tokenizer,
    has_history: bool,
) -> Result<(), Failure> {
    let start = || -> Result<Chat> {
        let mut chat = Chat::new(model, tokenizer, flags.sampling.settings())?;
        chat.conversation = flags.opening();
        Ok(chat)
    };
    let mut chat = start()?;
    let is_typed = io::stdin().is_terminal();
    if is_typed {
        say!("Type a message and Enter. /clear starts again, and Ctrl-D ends");
    }
    for number in 1.. {
        if is_typed {
            _ = write!(io::stderr(), "\n> ");
        }
        let Some(line) = read_line().with_context(|| format!("line {number} of stdin"))? else {
            break;
        };
        let is_clear = is_typed && line.trim() == "/clear";
        if is_clear || !has_history {
            chat = start()?;
        }
        if is_clear || line.trim().is_empty() {
            continue;
        }
        let known = chat.conversation.messages.len();
        match reply(&mut chat, &line, flags.json) {
            Ok(answer) => {
                let dropped = known + 2 - chat.conversation.messages.len();
                remark(&answer, dropped, model.config().context(), flags.sampling.max_tokens);
            }
            Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Err(Error::Setting(reason)) if is_typed => say!("error: {reason}"),
            Err(Error::Setting(reason)) => {
                Err(anyhow::anyhow!("line {number} of stdin: {reason}"))?
            }
            Err(error) => return Err(Failure::Run(error.into())),
        }
    }
    if is_typed {
        say!("");
    }
    Ok(())
}

/// Reads a line without its ending or a byte order mark. Returns `None` at the end of the input.
fn read_line() -> Result<Option<String>> {
    let mut bytes = Vec::new();
    if io::stdin().lock().take(MAX_LINE as u64).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    ensure!(bytes.len() < MAX_LINE, "it is longer than {} MiB", MAX_LINE >> 20);
    let line = String::from_utf8(bytes).ok().filter(|line| !line.contains('\0'));
    let line = line.context("it is not UTF-8 text; save the file as UTF-8")?;
    Ok(Some(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()))
}

/// Answers a line on stdout, as the text comes or else as JSON at its end.
fn reply(chat: &mut Chat, line: &str, as_json: bool) -> halfstep::Result<Completion> {
    let answer = chat.answer(line, |text| Ok(stream(if as_json { "" } else { text })?))?;
    if as_json {
        let report =
            json!({ "text": answer.text, "ids": answer.ids(), "prompt_ids": answer.prompt() });
        stream(&report.to_string())?;
    }
    stream("\n")?;
    Ok(answer)
}

/// Says what the limits have cost this turn.
fn remark(answer: &Completion, dropped: usize, context: usize, max_tokens: usize) {
    if dropped > 0 {
        let messages = plural(dropped, "message");
        say!("To fit the context of {context}, the conversation drops its oldest {messages}");
    }
    let len = answer.prompt().len();
    if len > context {
        say!("warning: the prompt has {len} tokens, of which the model sees the last {context}");
    }
    if answer.ids().len() == max_tokens {
        say!("The answer stopped at --max-tokens {max_tokens}");
    }
}
