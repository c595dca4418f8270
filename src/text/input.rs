//! Telling what kind of data a file holds, by its name and by how it begins.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

#[cfg(feature = "containers")]
use super::containers::{compressed, npy, parquet};
use super::records::{Record, Shapes, json, table};
use super::token_file::TokenFile;
use super::{OnEvent, plain};

/// The largest file of text or records. Those are held in memory, whereas a token file is only read
/// as it is needed.
pub const MAX_TEXT_MIB: u64 = 4096;

/// The extensions of data files. In a folder, only files with these are read.
pub const EXTENSIONS: [&str; 9] =
    ["txt", "jsonl", "ndjson", "json", "csv", "tsv", "parquet", "bin", "npy"];

/// A kind of file that is not text.
#[derive(Clone, Copy, PartialEq)]
enum Binary {
    Gzip,
    Zstd,
    Parquet,
    Npy,
    /// A kind that is not read, with advice on converting it.
    Refused(&'static str),
}

const UNPACK: Binary = Binary::Refused("unpack it first");

/// Each kind has a description, its extensions, and the bytes that it begins with.
const BINARIES: [(Binary, &str, &[&str], &[u8]); 10] = [
    (Binary::Gzip, "compressed with gzip", &["gz", "gzip"], b"\x1f\x8b\x08"),
    (Binary::Zstd, "compressed with zstd", &["zst", "zstd"], b"\x28\xb5\x2f\xfd"),
    (Binary::Parquet, "a Parquet table", &["parquet"], b"PAR1\x15"),
    (Binary::Npy, "a NumPy array", &["npy"], b"\x93NUMPY"),
    (
        Binary::Refused("save it as CSV"),
        "a spreadsheet",
        &["xlsx", "xls", "ods"],
        b"\xd0\xcf\x11\xe0",
    ),
    (UNPACK, "a zip archive", &["zip", "npz"], b"PK\x03\x04"),
    (UNPACK, "a tar archive", &["tar", "tgz"], b""),
    (UNPACK, "compressed with xz", &["xz"], b"\xfd7zXZ\0"),
    (UNPACK, "compressed with bzip2", &["bz2"], b"BZh91AY&"),
    (Binary::Refused("save it as Parquet or JSONL"), "an Arrow table", &["arrow"], b"ARROW1\0"),
];

/// Finds the kind of a file that is not text, by its first bytes or else by its extension. It fails
/// if that kind is not read.
fn binary(extension: &str, head: &[u8]) -> Result<Option<Binary>> {
    let by_name = BINARIES.iter().find(|(_, _, extensions, _)| extensions.contains(&extension));
    let by_head = BINARIES.iter().find(|(.., magic)| !magic.is_empty() && head.starts_with(magic));
    // A spreadsheet is a zip archive too, and its name tells more.
    let refused = by_name.filter(|(kind, ..)| matches!(kind, Binary::Refused(_)));
    let Some(&(kind, description, ..)) = refused.or(by_head).or(by_name) else { return Ok(None) };
    if let Binary::Refused(advice) = kind {
        bail!("it is {description}, which halfstep does not read; {advice}");
    }
    ensure!(
        cfg!(feature = "containers"),
        "it is {description}, which needs a build with the feature `containers`"
    );
    Ok(Some(kind))
}

/// What a file's name says about it, in lower case.
pub struct Name {
    /// The extension of the contents, which comes before that of gzip or zstd.
    pub extension: String,
    /// The last extension.
    outer: String,
}

impl Name {
    pub fn of(path: &Path) -> Self {
        let last =
            |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let outer = last(path);
        let is_compressed = BINARIES[..2].iter().any(|x| x.2.contains(&outer.as_str()));
        let extension = if is_compressed { last(&path.with_extension("")) } else { outer.clone() };
        Self { extension, outer }
    }
}

pub enum Input {
    Tokens(TokenFile),
    Text(String),
    Records(Vec<Record>),
}

impl Input {
    /// Reads a file. [`Reader`](super::Reader) says what `is_legacy` changes.
    pub fn read(path: &Path, shapes: Shapes, on_event: OnEvent) -> Result<Self> {
        let Name { extension, outer } = Name::of(path);
        let is_stream = path.metadata().is_ok_and(|kind| !kind.is_file() && !kind.is_dir());
        ensure!(
            !is_stream || crate::ranks::count() == 1,
            "each rank reads the data, so it must be a file and not a pipe"
        );
        let mut head = Vec::new();
        let mut kind = None;
        if !shapes.is_legacy && !is_stream {
            File::open(path)?.take(8).read_to_end(&mut head)?;
            kind = binary(&outer, &head)?;
        }
        match kind {
            #[cfg(feature = "containers")]
            Some(Binary::Parquet) => return parquet::read(path, shapes).map(Self::Records),
            #[cfg(feature = "containers")]
            Some(Binary::Npy) => return npy::open(path).map(Self::Tokens),
            None if outer == "bin" && !is_stream => {
                return TokenFile::open(path, shapes.is_legacy, on_event).map(Self::Tokens);
            }
            _ => {}
        }
        let in_place = "a token file or a Parquet table is read in place, so it must be a regular file that is not compressed";
        ensure!(extension != "bin", in_place);
        let bytes = plain::bytes(path, MAX_TEXT_MIB)?;
        if shapes.is_legacy {
            let text = plain::decode(bytes)?;
            let has_records = outer == "jsonl";
            return Ok(if has_records {
                Self::Records(json::read(&text, shapes)?)
            } else {
                Self::Text(text)
            });
        }
        let bytes = match binary(&outer, &bytes)? {
            #[cfg(feature = "containers")]
            Some(Binary::Gzip) => compressed::gzip(&{ bytes })?,
            #[cfg(feature = "containers")]
            Some(Binary::Zstd) => compressed::zstd(&{ bytes })?,
            _ => bytes,
        };
        match binary(&extension, &bytes)? {
            Some(Binary::Gzip | Binary::Zstd) => bail!("it is compressed twice; unpack it once"),
            Some(_) => bail!(in_place),
            None => Self::parse(&path.display().to_string(), &extension, bytes, shapes, on_event),
        }
    }

    /// Reads the bytes of a text file as what its extension or else its beginning says it is.
    fn parse(
        name: &str,
        extension: &str,
        bytes: Vec<u8>,
        shapes: Shapes,
        on_event: OnEvent,
    ) -> Result<Self> {
        let is_json = ["jsonl", "ndjson", "json"].contains(&extension);
        let is_table = ["csv", "tsv"].contains(&extension);
        let text = match is_json || is_table {
            true => plain::decode_saved(name, bytes, on_event)?,
            false => plain::decode(bytes)?,
        };
        // With --columns, the user has said that there are columns.
        let has_columns = *shapes.columns != super::Columns::default();
        let is_unknown = !is_json && !is_table && extension != "txt";
        Ok(if is_json || is_unknown && json::are_at_start_of(&text) {
            Self::Records(json::read(&text, shapes)?)
        } else if is_table || is_unknown && (has_columns || table::is_at_start_of(&text)) {
            Self::Records(table::read(name, &text, extension == "tsv", shapes, on_event)?)
        } else {
            // Excel saves "Unicode Text" as a table with tabs, under this extension.
            let has_tabs = text.lines().next().is_some_and(|header| header.contains('\t'));
            if has_tabs && table::is_at_start_of(&text) {
                report!(
                    on_event,
                    Warning,
                    "{name} begins like a table, but is read as plain text; rename it to .tsv for its records"
                );
            }
            Self::Text(text)
        })
    }

    /// Returns all of the input's text, in pieces.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Tokens(_) => Vec::new(),
            Self::Text(text) => vec![text],
            Self::Records(all) => all.iter().flat_map(|x| x.texts().chain(["\n"])).collect(),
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
