//! The filter `tojson` of `transformers`, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    /// The text between two items.
    comma: String,
    /// The text between a key and its value.
    colon: String,
    sort_keys: bool,
}

pub fn tojson(value: &Value, ensure_ascii: Option<Value>, named: Kwargs) -> Result<String, Error> {
    let is_set = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let indent = named.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0)),
    });
    let [comma, colon] = match named.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| refusal("separators must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = is_set(ensure_ascii.or(named.get("ensure_ascii")?));
    let style =
        Style { ensure_ascii, indent, comma, colon, sort_keys: is_set(named.get("sort_keys")?) };
    named.assert_all_used()?;
    style.dump(value, 0)
}

fn refusal(reason: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason)
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(value.clone().try_into()?),
            ValueKind::String => self.quote(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key.as_str().map_or_else(|| self.dump(key, 0), |x| Ok(x.into()))?;
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{item}", self.quote(&name), self.colon))
                };
                let entries = keys.iter().map(entry).collect::<Result<_, Error>>()?;
                format!("{{{}}}", self.join(entries, depth))
            }
            other => return Err(refusal(format!("tojson cannot write a value that is {other}"))),
        })
    }

    /// Lays out what stands between the brackets of a list or an object.
    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.comma);
        };
        let outer = format!("\n{}", indent.repeat(depth));
        let inner = format!("{outer}{indent}");
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Writes a float as Python does, whose exponent has a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(x, power)| Some((x, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
