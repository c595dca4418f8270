//! Printing, from rank 0 alone and without a panic when a stream is closed.

use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use halfstep::ranks;

static LOST: OnceLock<std::io::Error> = OnceLock::new();

/// A line on any rank's stderr. It is one write, since others may be telling theirs.
pub fn tell(line: String) {
    _ = stderr().write_all((line + "\n").as_bytes());
}

/// A line on stderr.
pub fn say(line: String) {
    if ranks::rank() == 0 {
        tell(line);
    }
}

/// A line on stdout. A failure does not stop the work, and [`check`] gives it afterwards.
pub fn show(line: String) {
    if ranks::rank() == 0 {
        _ = writeln!(stdout(), "{line}").map_err(|error| LOST.set(error));
    }
}

/// Fails if output was lost, unless its reader had gone.
pub fn check() -> Result<()> {
    match LOST.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot print: {error}"),
        _ => Ok(()),
    }
}
