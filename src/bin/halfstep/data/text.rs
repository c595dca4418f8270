//! Reading text files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

/// A file's text: UTF-8, or what a byte order mark says, with CRLF read as LF.
pub fn read(path: &Path, most_mib: u64) -> Result<String> {
    let (file, most, mut bytes) = (File::open(path)?, most_mib << 20, Vec::new());
    // A pipe or a device tells no length.
    let fits = file.metadata()?.len() <= most
        && file.take(most + 1).read_to_end(&mut bytes)? as u64 <= most;
    ensure!(fits, "it is past the limit of {most_mib} MiB");
    let (text, encoding, damaged) = encoding_rs::UTF_8.decode(&bytes);
    let line = |of| line_of(of, &text);
    if damaged {
        let (name, line) = (encoding.name(), line(char::REPLACEMENT_CHARACTER));
        bail!("line {line} is not valid {name}; save the file as UTF-8");
    } else if text.contains('\0') {
        bail!("line {} has a NUL byte, so this is not UTF-8 text", line('\0'));
    }
    Ok(text.replace("\r\n", "\n"))
}

/// The number of the first line that has a character.
pub fn line_of(character: char, text: &str) -> usize {
    1 + text.chars().take_while(|&c| c != character).filter(|&c| c == '\n').count()
}

/// Without the control characters that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
