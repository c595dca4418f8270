//! Printing, from rank 0 alone and without a panic when a stream is closed.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use halfstep::ranks;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static LOST: OnceLock<std::io::Error> = OnceLock::new();

/// Prints a line on this rank's stderr. It takes one write, so that ranks' lines do not mix.
pub fn tell(line: String) {
    _ = stderr().write_all((line + "\n").as_bytes());
}

/// Prints a line on stderr, if this is rank 0.
pub fn say(line: String) {
    if ranks::rank() == 0 {
        tell(line);
    }
}

/// Prints a line on stdout, if this is rank 0. A failure is kept for [`check`] to return later.
pub fn show(line: String) {
    if ranks::rank() == 0 {
        _ = writeln!(stdout(), "{line}").map_err(|error| LOST.set(error));
    }
}

/// Prints a piece of a model's text on stdout at once. A terminal gets none of its control characters.
pub fn stream(text: &str) -> std::io::Result<()> {
    let mut stdout = stdout();
    let text = if stdout.is_terminal() { printable(text) } else { text.into() };
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// Prints a result on stdout, either as JSON or as a table.
pub fn show_as(as_json: bool, json: impl serde::Serialize, table: impl Display) {
    show(if as_json { format!("{:#}", serde_json::json!(json)) } else { table.to_string() })
}

/// Shows a progress bar on a terminal until it is dropped. `template` is in indicatif's notation.
pub fn bar(len: usize, template: &str) -> ProgressBar {
    ProgressBar::new(len as u64)
        .with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_finish(ProgressFinish::AndClear)
}

/// Replaces the control characters that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// Writes a count with its noun, as in "1 token" and "2 tokens".
pub fn plural(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Fails if output was lost, unless that was because its reader had gone.
pub fn check() -> Result<()> {
    match LOST.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot print: {error}"),
        _ => Ok(()),
    }
}
