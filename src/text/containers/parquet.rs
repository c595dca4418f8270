//! Reading records from a Parquet file. Only the columns that a record may use are decoded.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use super::{catching, past_limit, unpacked_limit};
use crate::text::records::{Place, Record, Row, Shapes};

/// The most levels of lists and structs in a column, as Parquet counts them.
const MAX_DEPTH: usize = 64;
const MAX_FOOTER_MIB: usize = 32;
/// A level of a schema takes at least 5 bytes of the footer, and about 1,120 of the stack.
const STACK_PER_BYTE: usize = 256;
/// What a value is taken to need in memory, beside its text.
const VALUE_BYTES: u64 = 16;

pub fn read(path: &Path, shapes: Shapes) -> Result<Vec<Record>> {
    let mut file = File::open(path)?;
    let mut tail = [0; 8];
    _ = file.seek(SeekFrom::End(-8)).and_then(|_| file.read_exact(&mut tail));
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = tail else {
        bail!("it is not a whole Parquet file, since it does not end as one does")
    };
    let footer = u32::from_le_bytes([a, b, c, d]) as usize;
    ensure!(
        footer <= MAX_FOOTER_MIB << 20,
        "its footer is damaged, or past the limit of {MAX_FOOTER_MIB} MiB"
    );
    // The crate parses a schema by recursion with no limit. A stack that grows with the footer has
    // room for any schema in it, and takes memory only as far as it is used.
    let stack = (2 << 20) + STACK_PER_BYTE * footer;
    thread::scope(|scope| {
        let reading = thread::Builder::new()
            .stack_size(stack)
            .spawn_scoped(scope, || records(file, shapes))?;
        reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn records(file: File, shapes: Shapes) -> Result<Vec<Record>> {
    let limit = unpacked_limit(file.metadata()?.len());
    let reader =
        catching(|| SerializedFileReader::new(file)).context("its Parquet footer is damaged")?;
    check_columns(&reader, shapes, limit)?;

    let schema = reader.metadata().file_metadata().schema();
    let names = Vec::from_iter(schema.get_fields().iter().map(|field| field.name().to_owned()));
    let used = schema.get_fields().iter().filter(|field| shapes.columns.may_use(field.name()));
    let used =
        Type::group_type_builder(schema.name()).with_fields(used.cloned().collect()).build()?;
    // The columns that are not decoded are still named in the error about a record of no shape.
    let blank: Row = names.iter().map(|name| (name.clone(), Value::Null)).collect();
    if used.get_fields().is_empty() {
        shapes.record(Place::Number(1), &blank)?;
    }
    let mut rows = catching(|| reader.get_row_iter(Some(used))).context("its schema is damaged")?;
    let mut records = Vec::new();
    let mut bytes = 0;
    loop {
        let place = Place::Number(records.len() + 1);
        let row = catching(|| rows.next().transpose()).map_err(|error| {
            // The crate's message may list all the bytes of a value.
            let cause = String::from_iter(error.to_string().chars().take(200));
            anyhow::anyhow!("the Parquet data is damaged at or after {place}: {cause}")
        });
        let Some(row) = row? else { break };
        let mut values = Row::new();
        for (name, field) in row.get_column_iter() {
            let value =
                json(field, &mut bytes).with_context(|| format!("{place}: its {name:?}"))?;
            values.insert(name.clone(), value);
        }
        if bytes > limit {
            return Err(past_limit(limit));
        }
        let with_all_names =
            |_| shapes.record(place, &blank.clone().into_iter().chain(values.clone()).collect());
        records.push(shapes.record(place, &values).or_else(with_all_names)?);
    }
    let counted = reader.metadata().file_metadata().num_rows();
    let found = records.len();
    ensure!(counted == found as i64, "its footer counts {counted} records, but it has {found}");
    shapes.check_named(&names)?;
    Ok(records)
}

/// Checks the depth of the schema, and the codec and the size of the columns that will be decoded.
fn check_columns(reader: &impl FileReader, shapes: Shapes, limit: u64) -> Result<()> {
    let mut level = vec![reader.metadata().file_metadata().schema()];
    for _ in 0..=MAX_DEPTH {
        let groups = level.into_iter().filter(|field| field.is_group());
        level = groups.flat_map(Type::get_fields).map(AsRef::as_ref).collect();
    }
    ensure!(level.is_empty(), "a column is nested past the limit of {MAX_DEPTH}");
    let mut bytes = 0u64;
    for chunk in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
        let path = chunk.column_path().parts();
        let Some(name) = path.first().filter(|name| shapes.columns.may_use(name)) else { continue };
        let refused = match chunk.compression() {
            Compression::BROTLI(_) => Some("Brotli"),
            Compression::LZ4 | Compression::LZ4_RAW => Some("LZ4"),
            Compression::LZO => Some("LZO"),
            _ => None,
        };
        if let Some(codec) = refused {
            bail!(
                "its {name:?} is compressed with {codec}; write the file with snappy, gzip or zstd"
            );
        }
        let values = chunk.num_values().unsigned_abs().saturating_mul(VALUE_BYTES);
        bytes = bytes.saturating_add(values.max(chunk.uncompressed_size().unsigned_abs()));
    }
    if bytes > limit { Err(past_limit(limit)) } else { Ok(()) }
}

/// Converts a value, and adds its size to `bytes`.
fn json(field: &Field, bytes: &mut u64) -> Result<Value> {
    let value = match field {
        Field::Null => Value::Null,
        Field::Bool(x) => (*x).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(text) => text.as_utf8().ok().context("it is not text in UTF-8")?.into(),
        Field::Byte(_) | Field::Short(_) | Field::Int(_) | Field::Long(_) => {
            field.to_string().parse()?
        }
        Field::UByte(_) | Field::UShort(_) | Field::UInt(_) | Field::ULong(_) => {
            field.to_string().parse()?
        }
        // A float goes through its shortest digits, so that 0.1 in 32 bits stays 0.1.
        Field::Float(x) => x.to_string().parse::<f64>()?.into(),
        Field::Double(x) => (*x).into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| json(item, bytes)).collect::<Result<_>>()?
        }
        // A struct has the keys of all rows, with a null for each that this row lacks.
        Field::Group(group) => {
            let present = group.get_column_iter().filter(|(_, x)| !matches!(x, Field::Null));
            present.map(|(key, x)| Ok((key.clone(), json(x, bytes)?))).collect::<Result<_>>()?
        }
        Field::MapInternal(map) => {
            let entry = |(key, value): &(Field, Field)| {
                let key = if let Field::Str(key) = key { key.clone() } else { key.to_string() };
                Ok((key, json(value, bytes)?))
            };
            map.entries().iter().map(entry).collect::<Result<_>>()?
        }
        other => catching(|| anyhow::Ok(other.to_string()))?.into(),
    };
    *bytes += VALUE_BYTES + value.as_str().map_or(0, str::len) as u64;
    Ok(value)
}
