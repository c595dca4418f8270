//! Reading text files.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::OnEvent;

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

/// Decodes a file of records, which a spreadsheet or a shell on Windows may also have saved as
/// UTF-16 without a byte order mark, or in Windows-1252.
pub fn decode_saved(name: &str, mut bytes: Vec<u8>, on_event: OnEvent) -> Result<String> {
    match bytes[..] {
        [1..0x80, 0, _, 0, ..] => drop(bytes.splice(..0, *b"\xff\xfe")),
        [0, 1..0x80, 0, ..] => drop(bytes.splice(..0, *b"\xfe\xff")),
        _ if is_western(&bytes) => {
            let text = encoding_rs::WINDOWS_1252.decode_without_bom_handling(&bytes).0;
            let first = text.chars().find(|c| !c.is_ascii()).unwrap_or_default();
            let line = line_of(first, &text);
            report!(
                on_event,
                Warning,
                "{name} is not UTF-8, and is read as Windows-1252, by which line {line} has {first:?}"
            );
            bytes = text.into_owned().into_bytes();
        }
        _ => {}
    }
    decode(bytes)
}

/// Whether bytes that are not UTF-8 look like Windows-1252. Damaged UTF-8 has some whole characters
/// beyond ASCII, and text in another script has long runs of high bytes.
fn is_western(bytes: &[u8]) -> bool {
    let is_unused = |byte| [0, 0x81, 0x8d, 0x8f, 0x90, 0x9d, 0xff].contains(byte);
    !bytes.is_ascii()
        && bytes.utf8_chunks().all(|chunk| chunk.valid().is_ascii())
        && !bytes.iter().any(is_unused)
        && bytes.split(u8::is_ascii).all(|run| run.len() < 5)
}

/// Returns the number of the first line that contains `character`.
pub fn line_of(character: char, text: &str) -> usize {
    1 + text.chars().take_while(|&c| c != character).filter(|&c| c == '\n').count()
}

/// Returns the first character boundary at `at` or later, or else the end of the text.
pub fn boundary(text: &str, at: usize) -> usize {
    (at..text.len()).find(|&i| text.is_char_boundary(i)).unwrap_or(text.len())
}
