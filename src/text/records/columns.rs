//! The parts that a record may have, and the user's names for the columns that hold them.

use std::fmt;
use std::str::FromStr;

use crate::text::invalid;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Text,
    Pair,
    Messages,
    Alpaca,
}

/// Each part of a record, as the usual names of its column and the shape that it belongs to. The
/// first name is the part's own. A part without a shape may come with any.
const PARTS: [(&[&str], Option<Shape>); 10] = [
    (&["text"], Some(Shape::Text)),
    (&["prompt"], Some(Shape::Pair)),
    (&["completion"], Some(Shape::Pair)),
    (&["messages", "conversations", "conversation"], Some(Shape::Messages)),
    (&["instruction"], Some(Shape::Alpaca)),
    (&["input", "context"], Some(Shape::Alpaca)),
    (&["output", "response"], Some(Shape::Alpaca)),
    (&["history"], Some(Shape::Alpaca)),
    (&["system", "system_prompt"], None),
    (&["tools"], None),
];

/// Says which columns hold the parts of a record, for data that does not use the usual names.
///
/// It is parsed from the words of the command's `--columns`. The parts are `text`; `prompt` and
/// `completion`; `messages`; `instruction`, `input`, `output` and `history`; and with any of
/// those, `system` and `tools`. A part that is not named keeps its usual column.
///
/// ```
/// let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("sums.csv");
/// std::fs::write(&path, "question,answer\n1+1=,2\n").unwrap();
/// let mut reader = halfstep::text::Reader::default();
/// reader.columns = "prompt=question,completion=answer".parse()?;
/// assert_eq!(reader.read(&[path], |_| ())?.records, 1);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Columns {
    /// Each part that was named, with its column.
    named: Vec<(&'static str, String)>,
    /// The shape that the named parts belong to, which every record must then have.
    pub(super) shape: Option<Shape>,
}

impl Columns {
    pub(super) fn named(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.named.iter().map(|(part, column)| (*part, column.as_str()))
    }

    /// The column that was named for a part.
    pub(super) fn of(&self, part: &str) -> Option<&str> {
        self.named().find(|(known, _)| *known == part).map(|(_, column)| column)
    }

    /// The names that a part's column may have, the likeliest first.
    pub(super) fn names<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a str> {
        let named = self.of(part);
        let own = PARTS.iter().filter(move |(names, _)| named.is_none() && names[0] == part);
        let is_free = |name: &&str| self.named().all(|(_, column)| !is_alike(column, name));
        named.into_iter().chain(own.flat_map(|(names, _)| names.iter().copied()).filter(is_free))
    }

    /// Whether a column of this name may hold a part of a record.
    pub(in crate::text) fn may_use(&self, column: &str) -> bool {
        let parts = PARTS.iter().filter(|(_, x)| x.zip(self.shape).is_none_or(|(a, b)| a == b));
        parts.flat_map(|(names, _)| self.names(names[0])).any(|name| is_alike(name, column))
    }
}

/// Whether two names differ only in their case, in the spaces around them, or in having spaces for
/// underscores.
pub fn is_alike(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|name| {
        name.trim().chars().flat_map(char::to_lowercase).map(|c| if c == ' ' { '_' } else { c })
    });
    a.eq(b)
}

impl FromStr for Columns {
    type Err = Error;

    fn from_str(words: &str) -> Result<Self> {
        let mut columns = Self::default();
        for pair in words.split(',') {
            let split = pair.split_once('=').filter(|(_, column)| !column.trim().is_empty());
            let (part, column) = split.ok_or_else(|| {
                invalid("expected PART=COLUMN, as in prompt=question,completion=answer")
            })?;
            let known = PARTS.iter().find(|(names, _)| names.iter().any(|x| is_alike(x, part)));
            let &(&[part, ..], shape) = known.unwrap_or(&(&[], None)) else {
                let all = PARTS.map(|(names, _)| names[0]).join(", ");
                return Err(invalid(format!(
                    "{part:?} is not a part of a record; the part comes before the =, and is one of {all}"
                )));
            };
            if columns.of(part).is_some() {
                return Err(invalid(format!("the column of {part} is named twice")));
            }
            if shape.zip(columns.shape).is_some_and(|(own, earlier)| own != earlier) {
                return Err(invalid(format!(
                    "{part} does not go with {columns}; a record has a text, a prompt and a completion, messages, or an instruction, an input and an output"
                )));
            }
            columns.shape = columns.shape.or(shape);
            columns.named.push((part, column.trim().into()));
        }
        Ok(columns)
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let pairs = self.named().map(|(part, column)| format!("{part}={column}"));
        to.write_str(&Vec::from_iter(pairs).join(","))
    }
}
