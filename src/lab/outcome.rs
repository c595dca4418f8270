//! What a run leaves in memory, and its report is drawn from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::curve::{Curve, Span};
use super::watcher::{GAUGES, StepReadings};
use super::{Finding, Reading, files, report};
use crate::{Precision, Result, disk};

/// A finished [`Run`](super::Run). It serializes without its curves and readings.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// As it was given.
    pub name: String,
    /// Where its files are.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
    /// Its optimizer's, with the loss scale that was in use.
    #[serde(skip)]
    pub precision: Option<Precision>,
    /// Skipped ones included.
    pub steps: u64,
    /// For a gradient that was not finite.
    pub skipped_steps: u64,
    /// The last `val_loss` that was logged, or else the mean loss of the last twentieth of the
    /// steps. A run that failed, or whose loss is not finite, has none.
    pub loss: Option<f64>,
    /// The median time of a step that was not watched.
    pub step_ms: f64,
    /// The most bytes that tensors held on the device in such a step.
    pub peak_bytes: usize,
    /// Why it failed.
    pub error: Option<String>,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// Each metric's values by step, in the order of their first.
    #[serde(skip)]
    pub(super) curves: Vec<(String, Curve)>,
    #[serde(skip)]
    pub(super) map: Map,
    /// Of the first watched step that led to a finding, or else of the last.
    #[serde(skip)]
    pub(super) readings: Vec<Reading>,
}

impl Outcome {
    /// The values of a metric, with their steps. Beside those in `metrics.jsonl`, a watched run has
    /// these of the whole model: `flushed`, the share of its rounded gradients; `gradient_error`;
    /// `lost_so_far`; `attention_logit`; and `log_z_squared`. Past 2,048 values, each but the last is
    /// the mean of some neighbouring steps; `metrics.jsonl` has them all.
    pub fn curve(&self, metric: &str) -> Vec<(u64, f64)> {
        self.spans(metric).iter().map(|x| (x.step, x.values[0])).collect()
    }

    fn find(&self, metric: &str) -> Option<&Curve> {
        self.curves.iter().find(|(name, _)| name == metric).map(|(_, curve)| curve)
    }

    pub(super) fn spans(&self, metric: &str) -> &[Span] {
        self.find(metric).map_or(&[], |curve| &curve.spans)
    }

    /// The last of them.
    pub fn last(&self, metric: &str) -> Option<f64> {
        self.spans(metric).last().map(|span| span.values[0])
    }

    /// Writes the report, which a run with a folder has done there already.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        disk::write(file, report::of_run(self).into_string())
    }

    pub(super) fn record(&mut self, metric: &str, step: u64, value: f64) {
        let place = self.curves.iter().position(|(name, _)| name == metric).unwrap_or_else(|| {
            self.curves.push((metric.into(), Curve::default()));
            self.curves.len() - 1
        });
        self.curves[place].1.record(step, value);
    }

    /// Records the `lines` of `metrics.jsonl`, of which it skips any that is damaged, and some [`gauges`](Self::gauges).
    pub(super) fn record_all(&mut self, lines: &[u8], gauges: &Gauges) {
        for (step, metrics) in lines.split(|&byte| byte == b'\n').filter_map(files::parse_line) {
            metrics.iter().for_each(|(name, value)| self.record(name, step, *value));
        }
        for (name, step, value) in gauges {
            self.record(name, *step, value.unwrap_or(f64::NAN));
        }
    }

    pub(super) fn gauges(&self) -> Gauges {
        let gauge = |name: &'static str| {
            self.curve(name).into_iter().map(move |(step, x)| (name.into(), step, Some(x)))
        };
        GAUGES.into_iter().flat_map(gauge).collect()
    }

    pub(super) fn final_loss(&self) -> Option<f64> {
        let tail = || self.find("loss")?.tail();
        self.last("val_loss").or_else(tail).filter(|x| x.is_finite() && self.error.is_none())
    }
}

/// The name, step and value of each of the watcher's figures, which are not in `metrics.jsonl`.
pub(super) type Gauges = Vec<(String, u64, Option<f64>)>;

/// The worst of some figures, by module and step. As a run grows, neighbouring columns merge.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Map {
    /// In the order of the forward pass.
    pub modules: Vec<String>,
    rows: BTreeMap<String, usize>,
    pub columns: Vec<Column>,
    /// How many times the columns have been merged.
    merges: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Column {
    /// Its first step and its last.
    pub steps: [u64; 2],
    sights: u64,
    /// By row, the figures of [`Map::LAYERS`]. It may end before the last row.
    pub cells: Vec<[Option<f32>; 4]>,
}

impl Column {
    fn raise(&mut self, row: usize, layer: usize, value: Option<f32>) {
        self.cells.resize(self.cells.len().max(row + 1), [None; 4]);
        let cell = &mut self.cells[row][layer];
        *cell = cell.iter().copied().chain(value).reduce(f32::max);
    }
}

impl Map {
    pub const LAYERS: [&str; 4] =
        ["Gradient error against FP32", "Flushed to zero", "Overflowed", "Update lost so far"];
    const MOST_COLUMNS: usize = 48;

    /// Whether one from a checkpoint can be added to. A row's number sizes the columns.
    pub fn is_consistent(&self) -> bool {
        self.rows.iter().all(|(module, &row)| self.modules.get(row) == Some(module))
            && self.merges < u64::BITS - 1
            && self.columns.iter().all(|column| column.sights <= 1 << self.merges)
    }

    pub fn add(&mut self, step: u64, sight: &StepReadings) {
        let is_full = |map: &Self| map.columns.last().is_none_or(|x| x.sights == 1 << map.merges);
        if is_full(self) && self.columns.len() == Self::MOST_COLUMNS {
            self.merge();
        }
        if is_full(self) {
            self.columns.push(Column { steps: [step; 2], sights: 0, cells: Vec::new() });
        }
        let column = self.columns.last_mut().expect("pushed above");
        (column.steps[1], column.sights) = (step, column.sights + 1);
        let mut raise = |module: &String, layer, value: f64| {
            let row = *self.rows.entry(module.clone()).or_insert_with(|| {
                self.modules.push(module.clone());
                self.modules.len() - 1
            });
            column.raise(row, layer, (!value.is_nan()).then(|| (value as f32).min(f32::MAX)));
        };
        for x in &sight.readings {
            if x.lost.is_none() {
                raise(&x.module, 1, x.underflow);
            }
            raise(&x.module, 2, x.overflow);
            raise(&x.module, 3, x.lost_so_far.unwrap_or(f64::NAN));
        }
        sight.errors.iter().for_each(|x| raise(&x.module, 0, x.share));
    }

    fn merge(&mut self) {
        let pair = |pair: &[Column]| {
            let steps = [pair[0].steps[0], pair[1].steps[1]];
            let mut both =
                Column { steps, sights: 2 * pair[0].sights, cells: pair[0].cells.clone() };
            for (row, cell) in pair[1].cells.iter().enumerate() {
                cell.iter().enumerate().for_each(|(layer, &value)| both.raise(row, layer, value));
            }
            both
        };
        (self.columns, self.merges) = (self.columns.chunks(2).map(pair).collect(), self.merges + 1);
    }
}
