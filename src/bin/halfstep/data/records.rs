//! Records in JSONL.

use anyhow::{Result, anyhow, bail};
use serde_json::Value;

pub struct Record {
    pub line: usize,
    /// What comes before the text, and is not learnt.
    pub prompt: String,
    pub text: String,
}

/// Each has a `prompt` and a `completion`, or else a `text`.
pub fn read(jsonl: &str) -> Result<Vec<Record>> {
    let record = |(line, json): (usize, &str)| {
        let record: Value = serde_json::from_str(json).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            anyhow!("line {line} is not JSON: {cause} at column {}", error.column())
        })?;
        let string = |key: &str| match &record[key] {
            Value::String(text) => Ok(text.replace("\r\n", "\n")),
            _ => bail!("line {line}: its {key:?} is not a string"),
        };
        let has = |key| record.get(key).is_some();
        if has("prompt") && has("completion") {
            Ok(Record { line, prompt: string("prompt")?, text: string("completion")? })
        } else if has("text") {
            Ok(Record { line, prompt: String::new(), text: string("text")? })
        } else {
            let keys: Vec<_> =
                record.as_object().into_iter().flat_map(|x| x.keys().take(8)).collect();
            bail!(
                "line {line} is not a record with \"text\", or with \"prompt\" and \"completion\"; its keys are {keys:?}"
            )
        }
    };
    // Files that were joined keep each one's byte order mark.
    let lines = jsonl.split('\n').map(|line| line.trim_start_matches('\u{feff}'));
    (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty()).map(record).collect()
}
