//! The `halfstep` command. It uses the library through its public API alone.

macro_rules! say {
    ($($words:tt)*) => { crate::streams::say(format!($($words)*)) };
}

macro_rules! show {
    ($($words:tt)*) => { crate::streams::show(format!($($words)*)) };
}

mod allocator;
mod bench;
mod chat;
mod check;
mod diagnose;
mod doctor;
mod eval;
mod export;
mod folder;
mod generate;
mod hardware;
mod inputs;
mod plan;
#[cfg(unix)]
mod process;
mod profile;
mod prompts;
mod quantize;
mod report;
mod round;
mod sampling;
mod staging;
mod streams;
mod sweep;
mod train;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use halfstep::{Error, ranks};

const EXAMPLES: &str = "\
Examples:
  halfstep train --data input.txt --model small
  halfstep compare --precisions fp32,bf16,fp8 --watch 100 --steps 500
  halfstep generate --from runs/0001/model --prompt Once";

/// Trains, tunes and runs language models in mixed precision, on an NVIDIA GPU or on the CPU
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a language model from scratch, or fine-tune a published model such as Llama, Qwen or Gemma
    #[command(
        after_help = "Examples:\n  halfstep train --data input.txt --steps 500 --out runs/first\n  halfstep train --data input.txt --from runs/first/model --lora 8"
    )]
    Train(train::Flags),
    /// Continue prompts
    #[command(
        after_help = "Example:\n  halfstep generate --from runs/first/model --prompt Once --max-tokens 50"
    )]
    Generate(generate::Flags),
    /// Talk to a model that has a chat template, on the terminal or with a turn for each line of stdin
    #[command(
        after_help = "Examples:\n  halfstep chat --from HuggingFaceTB/SmolLM2-135M-Instruct\n  halfstep chat --from runs/first < questions.txt"
    )]
    Chat(chat::Flags),
    /// Measure a model's loss and perplexity on a file
    #[command(after_help = "Example:\n  halfstep eval --from runs/first/model --data input.txt")]
    Eval(eval::Flags),
    /// Shrink a model's weights to 8 or 4 bits
    #[command(
        after_help = "Example:\n  halfstep quantize --from runs/first/model --bits 4 --data input.txt --out packed"
    )]
    Quantize(quantize::Flags),
    /// Write a model as a GGUF file, for llama.cpp and Ollama
    #[command(
        after_help = "Example:\n  halfstep export --from runs/first/model --out first.gguf --bits 8"
    )]
    Export(export::Flags),
    /// Round each tensor of a safetensors file to a number format, and print its error
    #[command(
        after_help = "Example:\n  halfstep round runs/first/model/model.safetensors --format nvfp4 --out rounded.safetensors"
    )]
    Round(round::Flags),
    /// Train once in each precision, from the same weights and batches, and compare the runs
    #[command(
        after_help = "Example:\n  halfstep compare --precisions fp32,bf16,fp8 --watch 100 --steps 500"
    )]
    Compare(sweep::Flags),
    /// Train once for each combination of some settings, and compare the runs
    #[command(after_help = "Example:\n  halfstep sweep --set lr=1e-3,1e-2 --seeds 3 --steps 500")]
    Sweep(sweep::Flags),
    /// Redraw the report of a finished run, or join several, with figures as SVG and numbers as CSV
    #[command(after_help = "Example:\n  halfstep report runs/0001 runs/0002 --out joined")]
    Report(report::Flags),
    /// Find which modules and passes a precision harms, and test cures for it in paired runs
    #[command(after_help = "Example:\n  halfstep diagnose --precision e4m3 --steps 300")]
    Diagnose(diagnose::Flags),
    /// Estimate a run's time, memory and cost from a few of its steps, and name its bottleneck
    #[command(after_help = "Example:\n  halfstep plan --model small --steps 5000 --price 2.5")]
    Plan(plan::Flags),
    /// Show where the time and the memory of a training step go, and write a trace
    #[command(after_help = "Example:\n  halfstep profile --model small --precision fp16")]
    Profile(profile::Flags),
    /// Time the kernels in each precision, against FP32, the roofline and cuBLAS
    #[command(after_help = "Example:\n  halfstep bench --only matmul")]
    Bench(bench::Flags),
    /// Check every kernel of this build against a plain F64 reference
    #[command(after_help = "Example:\n  halfstep check --device cpu")]
    Check(check::Flags),
    /// Describe this machine and this build, and say what to fix
    Doctor(doctor::Flags),
    /// Print a script that completes this command's flags in a shell
    #[command(after_help = "Example:\n  source <(halfstep completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn trains(&self) -> bool {
        matches!(self, Self::Train(_) | Self::Compare(_) | Self::Sweep(_))
    }
}

/// Why the command stops early.
enum Failure {
    /// The usage or the input is bad, and no work has been done.
    Input(anyhow::Error),
    /// The work itself failed.
    Run(anyhow::Error),
    /// The signal with this number asked the command to stop, and there is a checkpoint.
    Stopped(u8),
}

/// A plain `?` blames the input, so the work itself must wrap its errors in [`Failure::Run`].
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Input(error.into())
    }
}

/// Returns the command line, with a flag such as `--data` repeated before each extra file that
/// follows it, as the files of a shell's pattern do.
fn arguments() -> Vec<OsString> {
    let mut words = Vec::<OsString>::new();
    // The flag whose files the latest words were.
    let mut list = None;
    for word in std::env::args_os() {
        let text = word.to_string_lossy();
        let is_value = list.as_ref().is_some_and(|flag| words.last() == Some(flag));
        if !is_value && text.starts_with('-') {
            let flag = text.split('=').next().unwrap_or_default();
            let is_list = flag.strip_prefix("--").is_some_and(|x| train::FILE_LISTS.contains(&x));
            list = is_list.then(|| OsString::from(flag));
        } else if !is_value && list.is_some() && !train::Flags::is_file(word.as_ref()) {
            words.extend(list.clone());
        }
        words.push(word);
    }
    words
}

/// Parses the command line, with the keys of its TOML file before its flags and `last` after them.
fn command(last: &[String]) -> Result<Command> {
    let parsed = match Cli::try_parse_from(arguments()) {
        Err(error) if ranks::count() > 1 => return Err(train::cause(error)),
        parsed => parsed.unwrap_or_else(|error| error.exit()),
    };
    let words = match parsed.command {
        Command::Train(flags) => flags.words_in_file()?,
        Command::Profile(flags) => flags.train.words_in_file()?,
        Command::Diagnose(flags) => flags.train.words_in_file()?,
        Command::Plan(flags) => flags.train.words_in_file()?,
        Command::Compare(flags) | Command::Sweep(flags) => flags.words_in_file()?,
        other => return Ok(other),
    };
    let mut line = arguments();
    // After `--`, a flag would be taken for a file.
    let end = line.iter().position(|word| word == "--").unwrap_or(line.len());
    line.splice(end..end, last.iter().map(OsString::from));
    line.splice(2..2, words.iter().map(OsString::from));
    Ok(Cli::try_parse_from(line).map_err(train::cause)?.command)
}

/// Joins the ranks and then parses the command line, so that no rank waits for one whose line is
/// wrong.
fn start() -> Result<Command> {
    let needs_no_ranks = match Cli::try_parse_from(arguments()) {
        // Clap reports `--help` and `--version` as errors that go to stdout.
        Err(error) if !error.use_stderr() => error.exit(),
        parsed => parsed.is_ok_and(|cli| !cli.command.trains()),
    };
    // A shell from `srun --pty` has a launcher's variables, but no other rank runs what is typed in it.
    if !needs_no_ranks || std::env::var_os("SLURM_PTY_PORT").is_none() {
        ranks::join().or_else(|error| if needs_no_ranks { Ok(()) } else { Err(error) })?;
    }
    let command = train::together(command(&[]))?;
    let name = std::env::args_os().nth(1).unwrap_or_default();
    ranks::require_same([
        ("the subcommand", &*name.to_string_lossy()),
        ("halfstep's version", env!("CARGO_PKG_VERSION")),
    ])?;
    let alone = "only train, compare and sweep run on several ranks; start this without a launcher";
    ensure!(command.trains() || ranks::count() == 1, Error::Ranks(alone.into()));
    Ok(command)
}

fn run() -> Result<(), Failure> {
    match start()? {
        Command::Train(flags) => train::run(flags),
        Command::Generate(flags) => generate::run(&flags),
        Command::Chat(flags) => chat::run(&flags),
        Command::Eval(flags) => eval::run(&flags),
        Command::Quantize(flags) => quantize::run(&flags),
        Command::Export(flags) => export::run(&flags),
        Command::Round(flags) => round::run(&flags),
        Command::Compare(flags) => sweep::compare(flags),
        Command::Sweep(flags) => sweep::run("Settings compared", flags),
        Command::Report(flags) => report::run(&flags),
        Command::Diagnose(flags) => diagnose::run(flags),
        Command::Profile(flags) => profile::run(flags),
        Command::Plan(flags) => plan::run(flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Bench(flags) => bench::run(&flags),
        Command::Check(flags) => check::run(&flags),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "halfstep", &mut script);
            show!("{}", String::from_utf8_lossy(&script));
            Ok(())
        }
    }?;
    streams::check().map_err(Failure::Run)
}

fn main() -> ExitCode {
    #[cfg(unix)]
    process::prepare();
    // The library turns a tokenizer's panic into an error, so such a panic need not be printed.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |x| {
        if !halfstep::text::is_catching_panics() {
            print(x)
        }
    }));
    let (error, status) = match run() {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Stopped(signal)) => return ExitCode::from(128 + signal),
        Err(Failure::Input(error)) => (error, 2),
        Err(Failure::Run(error)) => (error, 1),
    };
    // Rank 0 alone prints an error that all ranks share.
    match (ranks::rank(), error.downcast_ref()) {
        (0, _) | (_, Some(Error::Ranks(_) | Error::Diverged(_))) => {
            say!("error: {error:#}")
        }
        (rank, _) => streams::tell(format!("error: on rank {rank}: {error:#}")),
    }
    ExitCode::from(status)
}
