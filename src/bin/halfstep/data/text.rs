//! Reading text files.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

/// A file's text, as [`decode`] gives it.
pub fn read(path: &Path, most_mib: u64) -> Result<String> {
    decode(bytes(path, most_mib)?)
}

pub fn bytes(path: &Path, most_mib: u64) -> Result<Vec<u8>> {
    let (file, most) = (File::open(path)?, most_mib << 20);
    // A pipe or a device tells no length.
    let len = file.metadata()?.len();
    ensure!(len <= most, "it is past the limit of {most_mib} MiB");
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(most + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most, "it is past the limit of {most_mib} MiB");
    Ok(bytes)
}

/// Text in UTF-8, or in what a byte order mark says, with CRLF read as LF. UTF-8 is not copied.
pub fn decode(mut bytes: Vec<u8>) -> Result<String> {
    let (text, encoding, damaged) = encoding_rs::UTF_8.decode(&bytes);
    let line = |of| line_of(of, &text);
    if damaged {
        let (name, line) = (encoding.name(), line(char::REPLACEMENT_CHARACTER));
        bail!("line {line} is not valid {name}; save the file as UTF-8");
    } else if text.contains('\0') {
        bail!("line {} has a NUL byte, so this is not UTF-8 text", line('\0'));
    }
    let len = text.len();
    if let Cow::Owned(text) = text {
        bytes = text.into_bytes();
    }
    // What lies before the text is its byte order mark.
    let mut kept = 0;
    for at in bytes.len() - len..bytes.len() {
        if !bytes[at..].starts_with(b"\r\n") {
            bytes[kept] = bytes[at];
            kept += 1;
        }
    }
    bytes.truncate(kept);
    Ok(String::from_utf8(bytes)?)
}

/// The number of the first line that has a character.
pub fn line_of(character: char, text: &str) -> usize {
    1 + text.chars().take_while(|&c| c != character).filter(|&c| c == '\n').count()
}

/// Without the control characters that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// Where the first character at `at` or later starts, or the end.
pub fn boundary(text: &str, at: usize) -> usize {
    (at..text.len()).find(|&i| text.is_char_boundary(i)).unwrap_or(text.len())
}
