//! Telling by a row's keys which shape of record it has, and taking its content.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::columns::{Shape, is_alike};
use super::{Columns, Content, Place, Record, turns};
use crate::text::Conversation;

/// The values of one record, by the names of their columns.
pub type Row = Map<String, Value>;

/// The parts that a record may lack. They never decide its shape.
const OPTIONAL: [&str; 4] = ["input", "history", "system", "tools"];

/// How rows are read as records.
#[derive(Clone, Copy)]
pub struct Shapes<'a> {
    pub columns: &'a Columns,
    /// Whether the records will go through a chat template.
    pub is_chat: bool,
    /// Whether a `text` beside a prompt and a completion is ignored instead of being an error.
    pub is_legacy: bool,
}

/// How closely a row must keep to the usual form of a record. Each level is tried only if the one
/// before finds no shape, so a loose reading never changes the meaning of a regular record.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Exact,
    /// Names may differ in case and in spaces.
    AlikeNames,
    /// An empty cell of a CSV file is also an empty string, and not only a missing value.
    EmptyCells,
}

/// A row, seen as the parts of a record.
struct Parts<'a> {
    shapes: Shapes<'a>,
    row: &'a Row,
    reading: Reading,
    /// Whether the row comes from a CSV file, where every value is a string.
    has_cells: bool,
}

impl Shapes<'_> {
    /// Reads a row of JSON or Parquet.
    pub fn record(self, place: Place, row: &Row) -> Result<Record> {
        self.read(place, row, false)
    }

    pub(super) fn read(self, place: Place, row: &Row, has_cells: bool) -> Result<Record> {
        let mut named = self.columns.named().filter(|(part, _)| !OPTIONAL.contains(part));
        let lacks = |column| !row.keys().any(|key| is_alike(key, column));
        if let Some((_, column)) = named.find(|&(_, column)| lacks(column)) {
            bail!("{place} has no {column:?}, which --columns names; {}", keys_of(row));
        }
        for reading in [Reading::Exact, Reading::AlikeNames, Reading::EmptyCells] {
            let parts = Parts { shapes: self, row, reading, has_cells };
            if let Some(shape) = parts.shape().map_err(|cause| anyhow!("{place} {cause}"))? {
                let content = parts.content(shape).with_context(|| place.to_string())?;
                return Ok(Record { place, content });
            }
        }
        let needed = ["text", "prompt", "completion", "messages", "instruction", "output"];
        let mut names = needed.into_iter().flat_map(|part| self.columns.names(part));
        let is_null = |name: &&str| row.get(*name).is_some_and(Value::is_null);
        let cause = match names.find(is_null) {
            Some(name) => format!("Its {name:?} is null"),
            None => format!("To use other columns, add {}", suggestion(row)),
        };
        bail!(
            "{place} is not a record with \"text\", \"prompt\" and \"completion\", \"messages\", or \"instruction\" and \"output\"; {}. {cause}",
            keys_of(row)
        )
    }

    /// Fails if `--columns` names a column that is not among the keys of a file's rows.
    pub fn check_named(self, keys: &[String]) -> Result<()> {
        for (_, column) in self.columns.named() {
            let is_found = keys.iter().any(|key| is_alike(key, column));
            ensure!(is_found, "no record has {column:?}, which --columns names");
        }
        Ok(())
    }
}

fn keys_of(row: &Row) -> String {
    let keys = row.keys().take(24).map(|key| String::from_iter(key.chars().take(40)));
    format!("its keys are {:?}", Vec::from_iter(keys))
}

/// Guesses the flag that would make a record of a row.
fn suggestion(row: &Row) -> String {
    // The flag is there to be pasted into a shell, so only harmless names go into it.
    let is_plain = |key: &&String| {
        (1..40).contains(&key.len())
            && key.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
    };
    let keys = || row.keys().filter(is_plain);
    let first = |names: &[&str]| names.iter().find_map(|x| keys().find(|key| is_alike(key, x)));
    let prompt = first(&["prompt", "question", "query", "instruction", "input", "problem", "q"]);
    let completion =
        first(&["completion", "answer", "response", "output", "solution", "chosen", "target", "a"]);
    let turns = keys().find(|key| turns::are_in(&row[*key]));
    let text = first(&["content", "body", "document", "story"]);
    let words = match (prompt.zip(completion), turns, text, &Vec::from_iter(keys())[..]) {
        (Some((a, b)), ..) | (_, None, None, &[a, b]) => format!("prompt={a},completion={b}"),
        (_, Some(turns), ..) => format!("messages={turns}"),
        (_, _, Some(text), _) | (.., &[text]) => format!("text={text}"),
        _ => return "--columns prompt=KEY,completion=KEY, or text=KEY, or messages=KEY".into(),
    };
    let quote = if words.contains(' ') { "'" } else { "" };
    format!("--columns {quote}{words}{quote}")
}

impl<'a> Parts<'a> {
    /// Returns the columns that may hold a part, with their values. A table has a null or an empty
    /// cell in each column that a row does not use.
    fn all(&self, part: &'a str) -> impl Iterator<Item = (&'a String, &'a Value)> {
        let Self { row, reading, has_cells, .. } = *self;
        let is_absent = move |value: &Value| {
            value.is_null() || has_cells && reading != Reading::EmptyCells && value == ""
        };
        let is_loose = reading != Reading::Exact || OPTIONAL.contains(&part);
        let called = move |name: &'a str| {
            row.iter().filter(move |(key, _)| *key == name || is_loose && is_alike(key, name))
        };
        self.shapes.columns.names(part).flat_map(called).filter(move |(_, x)| !is_absent(x))
    }

    fn has(&self, part: &'a str) -> bool {
        self.all(part).next().is_some()
    }

    /// Returns a part's column and value. Where two columns may hold it, only the part's own name
    /// settles which does.
    fn get(&self, part: &'a str) -> Result<Option<(&'a String, &'a Value)>> {
        let own = self.shapes.columns.of(part).unwrap_or(part);
        if let Some(found) = self.all(part).find(|(key, _)| *key == own) {
            return Ok(Some(found));
        }
        let mut all = self.all(part);
        let first = all.next();
        if let Some(((first, _), (second, _))) = first.zip(all.next()) {
            bail!(
                "both {first:?} and {second:?} may be its {part}; choose with --columns {part}=KEY"
            );
        }
        Ok(first)
    }

    /// Returns a part as text, which is empty if the row lacks it.
    fn string(&self, part: &'a str) -> Result<String> {
        let Some((key, value)) = self.get(part)? else { return Ok(String::new()) };
        let is_by_column = value.get("0").is_some();
        let advice =
            if is_by_column { "; save a pandas table with orient=\"records\"" } else { "" };
        turns::text_of(value).with_context(|| format!("its {key:?} is not a string{advice}"))
    }

    /// Returns a part as turns. A prompt or a completion that is only text is one turn of `role`.
    fn turns(&self, part: &'a str, role: &str) -> Result<Vec<Value>> {
        match self.get(part)?.filter(|_| part == "messages" || self.has_turns(part)) {
            Some((key, value)) => turns::read(value).with_context(|| format!("its {key:?}")),
            None => Ok(vec![turns::turn(role, self.string(part)?)]),
        }
    }

    fn has_turns(&self, part: &'a str) -> bool {
        self.all(part).any(|(_, x)| x.is_array() || self.has_cells && turns::are_in(x))
    }

    /// Returns the row's shape, if it has one. An error continues a sentence about the row.
    fn shape(&self) -> Result<Option<Shape>> {
        let fits = |shape: &Shape| match shape {
            Shape::Text => self.has("text"),
            Shape::Pair => self.has("prompt") && self.has("completion"),
            Shape::Messages => self.has("messages"),
            Shape::Alpaca => self.has("instruction") && self.has("output"),
        };
        if let Some(shape) = self.shapes.columns.shape {
            return Ok(Some(shape).filter(fits));
        }
        let is_strict = !self.shapes.is_legacy && self.reading != Reading::EmptyCells;
        let other = ["prompt", "completion"].into_iter().find(|part| self.has(part));
        if let Some(other) = other.filter(|_| is_strict && self.has("text")) {
            bail!(
                "has both \"text\" and {other:?}, so it is not clear what to learn; choose with --columns text=text or --columns prompt=prompt"
            );
        }
        // A text beside turns or an instruction is the same record, written out for a model that
        // has no chat template.
        let order = match self.shapes.is_chat {
            true => [Shape::Pair, Shape::Messages, Shape::Alpaca, Shape::Text],
            false => [Shape::Pair, Shape::Text, Shape::Alpaca, Shape::Messages],
        };
        let shape = order.into_iter().find(fits);
        ensure!(
            !is_strict || shape != Some(Shape::Messages) || !self.has("completion"),
            "has both turns and a \"completion\", so it is not clear what to learn; choose with --columns messages=KEY or --columns prompt=KEY"
        );
        Ok(shape)
    }

    fn content(&self, shape: Shape) -> Result<Content> {
        match shape {
            Shape::Text => Ok(Content::Text(self.string("text")?)),
            Shape::Messages => self.chat(self.turns("messages", "user")?, Vec::new()),
            Shape::Pair => self.pair(),
            Shape::Alpaca => self.alpaca(),
        }
    }

    fn pair(&self) -> Result<Content> {
        let has_turns = self.has_turns("prompt") || self.has_turns("completion");
        if has_turns || self.shapes.is_chat && (self.has("system") || self.has("tools")) {
            return self
                .chat(self.turns("prompt", "user")?, self.turns("completion", "assistant")?);
        }
        let mut prompt = self.string("prompt")?;
        if self.shapes.columns.of("system").is_some() {
            prompt = paragraphs([self.string("system")?, prompt]);
        }
        Ok(Content::Pair { prompt, completion: self.string("completion")? })
    }

    fn alpaca(&self) -> Result<Content> {
        let prompt = paragraphs([self.string("instruction")?, self.string("input")?]);
        let output = self.string("output")?;
        let mut earlier = match self.get("history")? {
            Some((key, value)) => turns::history(value).with_context(|| format!("its {key:?}"))?,
            None => Vec::new(),
        };
        if self.shapes.is_chat || !earlier.is_empty() {
            earlier.extend([turns::turn("user", prompt), turns::turn("assistant", output)]);
            return self.chat(earlier, Vec::new());
        }
        // The line break is learned, so that the instruction alone serves as a prompt later.
        let prompt = paragraphs([self.string("system")?, prompt]);
        Ok(Content::Pair { prompt, completion: format!("\n{output}") })
    }

    /// Makes a conversation with the row's system prompt and tools. If there is a `completion`,
    /// only its turns are learned.
    fn chat(&self, mut messages: Vec<Value>, completion: Vec<Value>) -> Result<Content> {
        let system = self.string("system")?;
        if !system.is_empty() && messages.first().is_none_or(|turn| turn["role"] != "system") {
            messages.insert(0, turns::turn("system", system));
        }
        let start = if completion.is_empty() { 0 } else { messages.len() };
        messages.extend(completion);
        let first_counted = turns::first_counted(&messages, start)?;
        let tools = match self.get("tools")? {
            Some((key, value)) => turns::tools(value).with_context(|| format!("its {key:?}"))?,
            None => None,
        };
        Ok(Content::Chat(Conversation { messages, tools, first_counted }))
    }
}

/// Joins two texts with an empty line, unless one of them is blank.
fn paragraphs([first, second]: [String; 2]) -> String {
    match [&first, &second].map(|text| text.trim().is_empty()) {
        [_, true] => first,
        [true, _] => second,
        _ => format!("{first}\n\n{second}"),
    }
}
