//! Reading JSON records, which follow one another as in JSONL, or stand in an array.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, anyhow, bail};
use serde::Deserializer as _;
use serde::de::{SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::{Place, Record, Row, Shapes};

/// Describes a syntax error in a record, within the value that begins on `line`.
fn not_json(place: impl fmt::Display, line: usize, error: &serde_json::Error) -> anyhow::Error {
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    let cause = cause.replace("recursion limit exceeded", "it is nested past the limit of 127");
    let at = match error.line() {
        ..=1 => format!("column {}", error.column()),
        later => format!("line {}", line + later - 1),
    };
    anyhow!("{place} is not JSON: {cause} at {at}")
}

/// Whether the text begins as records do, with a JSON object or with an array of them.
pub fn are_at_start_of(text: &str) -> bool {
    let text = text.trim_start();
    let first = text.strip_prefix('[').unwrap_or(text).trim_start();
    first.strip_prefix('{').is_some_and(|inside| inside.trim_start().starts_with('"'))
}

/// Collects the items of an array, and keeps those that come before a syntax error.
struct Items<'a, 'json>(&'a mut Vec<&'json RawValue>);

impl<'json> Visitor<'json> for Items<'_, 'json> {
    type Value = ();

    fn expecting(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'json>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(item) = array.next_element()? {
            self.0.push(item);
        }
        Ok(())
    }
}

fn row(place: Place, line: usize, json: &str, shapes: Shapes) -> Result<Row> {
    let value = serde_json::from_str(json).map_err(|error| not_json(place, line, &error))?;
    let Value::Object(mut row) = value else {
        bail!("{place} is not a record, which is a JSON object")
    };
    // A number that serves as text keeps its digits, such as the last of 2.50.
    for (key, value) in row.iter_mut().filter(|(key, x)| x.is_f64() && shapes.columns.may_use(key))
    {
        let written: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
        *value = written[key].get().into();
    }
    Ok(row)
}

pub fn read(json: &str, shapes: Shapes) -> Result<Vec<Record>> {
    let offset = |part: &str| part.as_ptr().addr() - json.as_ptr().addr();
    let mut counted = 0;
    let mut line = 1;
    let mut line_of = |part: &str| {
        line += json[counted..offset(part)].matches('\n').count();
        counted = offset(part);
        line
    };
    let mut records = Vec::new();
    let mut used_keys = BTreeSet::new();
    let mut rest = json;
    loop {
        // A file that was concatenated from several has the byte order mark of each.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let mut values = Deserializer::from_str(rest).into_iter::<&RawValue>();
        let Some(value) = values.next() else { break };
        let first_line = line_of(rest);
        let is_array = rest.starts_with('[');
        let mut items = Vec::new();
        if is_array {
            let outcome = Deserializer::from_str(rest).deserialize_seq(Items(&mut items));
            let number = records.len() + items.len() + 1;
            outcome.map_err(|error| not_json(format!("record {number}"), first_line, &error))?;
        }
        let value = value.map_err(|error| not_json(Place::Line(first_line), first_line, &error))?;
        items.extend((!is_array).then_some(value));
        for item in items {
            let line = line_of(item.get());
            let number = records.len() + 1;
            let place = if is_array { Place::Item { number, line } } else { Place::Line(line) };
            let row = row(place, line, item.get(), shapes)?;
            records.push(shapes.record(place, &row)?);
            if shapes.columns.named().next().is_some() {
                used_keys
                    .extend(row.into_iter().map(|x| x.0).filter(|x| shapes.columns.may_use(x)));
            }
        }
        rest = &rest[value.get().len()..];
    }
    shapes.check_named(&Vec::from_iter(used_keys))?;
    Ok(records)
}
