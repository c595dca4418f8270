//! The part of a reading that a report draws, which can be read back from `numerics.jsonl`.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use serde::Deserialize;

use crate::{Error, Result};

/// A [`Reading`](crate::lab::Reading) as `numerics.jsonl` has it. JSON has no infinity or NaN, so
/// such a figure is `None`.
#[derive(Clone, Debug, Deserialize)]
pub struct TensorRow {
    pub step: u64,
    pub module: String,
    pub phase: String,
    op: String,
    tensor: String,
    pub format: String,
    pub nonzero: u64,
    pub underflow: Option<f64>,
    pub subnormal: Option<f64>,
    pub overflow: Option<f64>,
    pub range: [Option<f32>; 3],
    pub histogram: Bins,
    pub error: Option<f64>,
    pub update_ratio: Option<f64>,
    pub lost_so_far: Option<f64>,
    #[serde(default)]
    pub is_tied_head: bool,
}

/// A [`Histogram`](crate::lab::Histogram), whose first exponent cannot be far out of range.
#[derive(Clone, Debug, Deserialize)]
pub struct Bins {
    pub first: i16,
    pub counts: Vec<u64>,
}

impl TensorRow {
    /// Returns each bin's exponent with its count.
    pub fn bins(&self) -> impl Iterator<Item = (i32, u64)> + Clone {
        (self.histogram.first.into()..).zip(self.histogram.counts.iter().copied())
    }

    pub fn is_update(&self) -> bool {
        self.op == "update"
    }

    /// Names the tensor within its module, as in `linear output` or `weight gradient`.
    pub fn label(&self) -> String {
        match &*self.op {
            "tap" | "parameter" | "update" => self.tensor.clone(),
            "moment" => format!("optimizer state (moment {})", self.tensor),
            op => format!("{op} {}", self.tensor),
        }
    }
}

/// Reads the rows of the last watched step up to step `last`, or else of the first watched step.
pub fn read(path: &Path, last: u64) -> Result<Vec<TensorRow>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file.map_err(|error| Error::file(path, error))?,
    };
    let mut rows = Vec::<TensorRow>::new();
    for (number, line) in (1..).zip(BufReader::new(file).lines()) {
        let damaged = |why: String| Error::file(path, format!("line {number} is damaged: {why}"));
        let line = line.map_err(|error| damaged(error.to_string()))?;
        let row = serde_json::from_str::<TensorRow>(line.trim_start_matches('\u{feff}'))
            .map_err(|error| damaged(error.to_string()))?;
        match rows.last() {
            Some(before) if before.step == row.step => {}
            Some(_) if row.step > last => break,
            _ => rows.clear(),
        }
        rows.push(row);
    }
    Ok(rows)
}
