//! Reading text files.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

/// Reads a text file, or a pipe, of at most `max_mib` MiB. The text must be in UTF-8, or in the
/// encoding that its byte order mark names. CRLF is read as LF.
///
/// ```
/// let file = tempfile::NamedTempFile::new().unwrap();
/// std::fs::write(&file, "\u{feff}saved\r\non Windows").unwrap();
/// assert_eq!(halfstep::text::read_to_string(&file, 1)?, "saved\non Windows");
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn read_to_string(path: impl AsRef<Path>, max_mib: u32) -> crate::Result<String> {
    super::in_file(&path, || decode(bytes(path.as_ref(), max_mib.into())?))
}

pub fn bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let limit = max_mib << 20;
    // A pipe or a device reports no length, so the limit is checked again after reading.
    let len = file.metadata()?.len();
    ensure!(len <= limit, "it is past the limit of {max_mib} MiB");
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is past the limit of {max_mib} MiB");
    Ok(bytes)
}

/// Decodes bytes as [`read_to_string`] describes. Text in UTF-8 is not copied.
pub fn decode(mut bytes: Vec<u8>) -> Result<String> {
    let (text, encoding, damaged) = encoding_rs::UTF_8.decode(&bytes);
    let line = |of| line_of(of, &text);
    if damaged {
        let name = encoding.name();
        let line = line(char::REPLACEMENT_CHARACTER);
        bail!("line {line} is not valid {name}; save the file as UTF-8");
    } else if text.contains('\0') {
        bail!("line {} has a NUL byte, so this is not UTF-8 text", line('\0'));
    }
    let len = text.len();
    if let Cow::Owned(text) = text {
        bytes = text.into_bytes();
    }
    // Any bytes before the text are its byte order mark, and are dropped here with each CR.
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

/// Returns the number of the first line that contains `character`.
pub fn line_of(character: char, text: &str) -> usize {
    1 + text.chars().take_while(|&c| c != character).filter(|&c| c == '\n').count()
}

/// Returns the first character boundary at `at` or later, or else the end of the text.
pub fn boundary(text: &str, at: usize) -> usize {
    (at..text.len()).find(|&i| text.is_char_boundary(i)).unwrap_or(text.len())
}
