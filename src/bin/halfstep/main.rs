//! The `halfstep` command. It uses the library through its public API alone.

/// `eprintln!`, without its panic when the stream is closed.
macro_rules! say {
    ($($words:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($words)*);
    }};
}

/// `println!`, without its panic when the stream is closed.
macro_rules! show {
    ($($words:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stdout(), $($words)*);
    }};
}

mod check;
mod hardware;
mod train;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Trains GPTs in mixed precision, on an NVIDIA GPU or on the CPU
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a GPT-2 from scratch, or a GPT-2 or Llama from a Hugging Face folder
    Train(Box<train::Flags>),
    /// Check every kernel of this build against a plain F64 reference
    Check(check::Flags),
}

/// Why the command stops early.
enum Failure {
    /// Bad usage or input, found before any work.
    Input(anyhow::Error),
    /// The work itself failed.
    Run(anyhow::Error),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Train(flags) => train::run(*flags),
        Command::Check(flags) => check::run(&flags),
    };
    let (error, status) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Input(error)) => (error, 2),
        Err(Failure::Run(error)) => (error, 1),
    };
    say!("error: {error:#}");
    ExitCode::from(status)
}
