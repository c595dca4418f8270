//! Records in JSON: one after another, as in JSONL, or in an array.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

pub struct Record {
    /// Where it begins.
    pub line: usize,
    /// What comes before the text, and is not learnt.
    pub prompt: Option<String>,
    pub text: String,
}

impl Record {
    pub fn prompt(&self) -> &str {
        self.prompt.as_deref().unwrap_or_default()
    }

    /// `is_legacy` lets a prompt and a completion win over a `text` beside them.
    fn parse(line: usize, json: &str, is_legacy: bool) -> Result<Self> {
        let record: Value = serde_json::from_str(json).map_err(|error| not_json(line, &error))?;
        let string = |key: &str| match &record[key] {
            Value::String(text) => Ok(text.replace("\r\n", "\n")),
            _ => bail!("line {line}: its {key:?} is not a string"),
        };
        // A table's export has null for each column that a row lacks.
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

/// The error of a value that begins on `line`.
fn not_json(line: usize, error: &serde_json::Error) -> anyhow::Error {
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    let place = match error.line() {
        ..=1 => format!("column {}", error.column()),
        later => format!("line {}", line + later - 1),
    };
    anyhow!("line {line} is not JSON: {cause} at {place}")
}

/// Whether text begins as records do, with a JSON object or with an array of them.
pub fn begin(text: &str) -> bool {
    let text = text.trim_start();
    let first = text.strip_prefix('[').unwrap_or(text).trim_start();
    first.strip_prefix('{').is_some_and(|inside| inside.trim_start().starts_with('"'))
}

fn first_value(json: &str) -> Option<serde_json::Result<&RawValue>> {
    serde_json::Deserializer::from_str(json).into_iter().next()
}

/// Each has a `prompt` and a `completion`, or else a `text`.
pub fn read(json: &str, is_legacy: bool) -> Result<Vec<Record>> {
    let offset = |part: &str| part.as_ptr().addr() - json.as_ptr().addr();
    let (mut counted, mut line) = (0, 1);
    let mut line_of = |part: &str| {
        line += json[counted..offset(part)].matches('\n').count();
        counted = offset(part);
        line
    };
    let (mut records, mut rest) = (Vec::new(), json);
    loop {
        // Files that were joined keep each one's byte order mark.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let Some(value) = first_value(rest) else { return Ok(records) };
        let first_line = line_of(rest);
        let value = value.map_err(|error| not_json(first_line, &error))?;
        let items = serde_json::from_str(value.get()).unwrap_or(vec![value]);
        for item in items {
            records.push(Record::parse(line_of(item.get()), item.get(), is_legacy)?);
        }
        rest = &rest[value.get().len()..];
    }
}
