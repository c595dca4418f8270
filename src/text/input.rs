//! Telling what kind of data a file holds, by its name and by how it begins.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::records::{self, Record};
use super::token_file::TokenFile;
use super::{OnEvent, plain};

/// The largest file of text or records. Those are held in memory, whereas a token file is only read
/// as it is needed.
const MAX_TEXT_MIB: u64 = 4096;

const TO_RECORDS: &str =
    "convert it to JSONL, with \"text\", or \"prompt\" and \"completion\", in each record";

/// The kinds of file that are refused. Each has a description, its extensions, the bytes that it
/// begins with, and advice on converting it.
const REFUSED: [(&str, &[&str], &[u8], &str); 7] = [
    (
        "a NumPy array",
        &["npy"],
        b"\x93NUMPY",
        "write its tokens with .astype('uint32').tofile('tokens.bin')",
    ),
    ("a zip archive", &["zip", "npz", "xlsx"], b"PK\x03\x04", "unpack it, or export its contents"),
    ("compressed with gzip", &["gz"], b"\x1f\x8b\x08", "unpack it first"),
    ("compressed with zstd", &["zst"], b"\x28\xb5\x2f\xfd", "unpack it first"),
    ("a Parquet table", &["parquet"], b"PAR1\x15", TO_RECORDS),
    ("an Arrow table", &["arrow"], b"ARROW1\0", TO_RECORDS),
    ("a CSV or TSV table", &["csv", "tsv"], b"", TO_RECORDS),
];

pub enum Input {
    Tokens(TokenFile),
    Text(String),
    Records(Vec<Record>),
}

fn refuse_other_kinds(extension: &str, head: &[u8]) -> Result<()> {
    for (kind, extensions, magic, cure) in REFUSED {
        if extensions.contains(&extension) || !magic.is_empty() && head.starts_with(magic) {
            bail!("it is {kind}, which halfstep does not read; {cure}");
        }
    }
    Ok(())
}

/// Whether the text looks like CSV: its first line names columns, and the next has as many.
fn is_table(text: &str) -> bool {
    let mut lines = text.lines().map(|line| line.split([',', ';', '\t']));
    let (Some(header), Some(row)) = (lines.next(), lines.next()) else { return false };
    let names: Vec<_> = header.take(1000).map(|name| name.trim_matches('"')).collect();
    // Prose has a space after its commas.
    let is_name = |name: &&str| {
        name.starts_with(char::is_alphabetic)
            && name.len() < 40
            && name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
    };
    names == ["text"]
        || names.len() > 1 && names.iter().all(is_name) && row.take(1000).count() >= names.len()
}

impl Input {
    /// Reads a file. [`Reader`](super::Reader) says what `is_legacy` changes.
    pub fn read(path: &Path, is_legacy: bool, on_event: OnEvent) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_stream = path.metadata().is_ok_and(|kind| !kind.is_file() && !kind.is_dir());
        ensure!(
            !is_stream || crate::ranks::count() == 1,
            "each rank reads the data, so it must be a file and not a pipe"
        );
        if !is_legacy && !is_stream {
            let mut head = Vec::new();
            File::open(path)?.take(8).read_to_end(&mut head)?;
            refuse_other_kinds(&extension, &head)?;
        }
        if extension == "bin" {
            ensure!(!is_stream, "a token file must be a regular file");
            return TokenFile::open(path, is_legacy, on_event).map(Self::Tokens);
        }
        let bytes = plain::bytes(path, MAX_TEXT_MIB)?;
        if !is_legacy {
            refuse_other_kinds(&extension, &bytes)?;
        }
        let text = plain::decode(bytes)?;
        let has_records = match extension.as_str() {
            "jsonl" => true,
            _ if is_legacy => false,
            "json" | "ndjson" => true,
            "txt" => false,
            _ if records::are_at_start_of(&text) => true,
            _ if is_table(&text) => refuse_other_kinds("csv", &[]).map(|()| false)?,
            _ => false,
        };
        Ok(if has_records {
            Self::Records(records::read(&text, is_legacy)?)
        } else {
            Self::Text(text)
        })
    }

    /// Returns all of the input's text, in pieces.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Tokens(_) => Vec::new(),
            Self::Text(text) => vec![text],
            Self::Records(all) => all.iter().flat_map(|x| [x.prompt(), &x.text, "\n"]).collect(),
        }
    }

    /// Keeps only this fraction of the input, from its start.
    pub fn shorten(&mut self, share: f64) {
        let part = |len: usize| (len as f64 * share).ceil() as usize;
        match self {
            Self::Tokens(_) => {}
            Self::Text(text) => text.truncate(plain::boundary(text, part(text.len()))),
            Self::Records(all) => all.truncate(part(all.len())),
        }
    }
}
