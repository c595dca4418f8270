//! Reading JSON records, which follow one another as in JSONL, or stand in an array.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

pub struct Record {
    /// The line of the file on which the record begins.
    pub line: usize,
    /// The prompt that comes before the text. The model does not learn to predict it.
    pub prompt: Option<String>,
    pub text: String,
}

impl Record {
    pub fn prompt(&self) -> &str {
        self.prompt.as_deref().unwrap_or_default()
    }

    /// Parses one record. With `is_legacy`, a `text` beside a prompt and a completion is ignored
    /// instead of being an error.
    fn parse(line: usize, json: &str, is_legacy: bool) -> Result<Self> {
        let record: Value = serde_json::from_str(json).map_err(|error| not_json(line, &error))?;
        let string = |key: &str| match &record[key] {
            Value::String(text) => Ok(text.replace("\r\n", "\n")),
            _ => bail!("line {line}: its {key:?} is not a string"),
        };
        // A table that was exported to JSON has null for each column that a row lacks.
        let has = |key: &str| !record[key].is_null();
        let other = ["prompt", "completion"].into_iter().find(|key| has(key));
        if let Some(key) = other.filter(|_| has("text") && !is_legacy) {
            bail!(
                "line {line} has both \"text\" and {key:?}, so it is not clear what to learn; keep one of them"
            );
        } else if has("prompt") && has("completion") {
            return Ok(Self { line, prompt: Some(string("prompt")?), text: string("completion")? });
        }
        let keys: Vec<_> = record.as_object().into_iter().flat_map(|x| x.keys().take(8)).collect();
        ensure!(
            record.get("text").is_some(),
            "line {line} is not a record with \"text\", or with \"prompt\" and \"completion\"; its keys are {keys:?}"
        );
        Ok(Self { line, prompt: None, text: string("text")? })
    }
}

/// Describes a syntax error in the value that begins on `line`.
fn not_json(line: usize, error: &serde_json::Error) -> anyhow::Error {
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    let place = match error.line() {
        ..=1 => format!("column {}", error.column()),
        later => format!("line {}", line + later - 1),
    };
    anyhow!("line {line} is not JSON: {cause} at {place}")
}

/// Whether the text begins as records do, with a JSON object or with an array of them.
pub fn are_at_start_of(text: &str) -> bool {
    let text = text.trim_start();
    let first = text.strip_prefix('[').unwrap_or(text).trim_start();
    first.strip_prefix('{').is_some_and(|inside| inside.trim_start().starts_with('"'))
}

/// Reads all records. Each has a `prompt` and a `completion`, or else a `text`.
pub fn read(json: &str, is_legacy: bool) -> Result<Vec<Record>> {
    let offset = |part: &str| part.as_ptr().addr() - json.as_ptr().addr();
    let mut counted = 0;
    let mut line = 1;
    let mut line_of = |part: &str| {
        line += json[counted..offset(part)].matches('\n').count();
        counted = offset(part);
        line
    };
    let mut records = Vec::new();
    let mut rest = json;
    loop {
        // A file that was concatenated from several has the byte order mark of each.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let mut values = Deserializer::from_str(rest).into_iter::<&RawValue>();
        let Some(value) = values.next() else { return Ok(records) };
        let first_line = line_of(rest);
        let value = value.map_err(|error| not_json(first_line, &error))?;
        let items = serde_json::from_str(value.get()).unwrap_or(vec![value]);
        for item in items {
            records.push(Record::parse(line_of(item.get()), item.get(), is_legacy)?);
        }
        rest = &rest[value.get().len()..];
    }
}
