//! The figures behind a report's heatmaps, which show each module over the steps of a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::watcher::StepReadings;

/// The title of each layer of the heatmap. A layer is one figure, drawn as a table of its own.
pub const LAYERS: [&str; 4] =
    ["Gradient error against FP32", "Flushed to zero", "Overflowed", "Update lost so far"];
const GRADIENT_ERROR: usize = 0;
const FLUSHED: usize = 1;
const OVERFLOWED: usize = 2;
const LOST: usize = 3;

const MOST_COLUMNS: usize = 48;

/// The worst value of each layer, with a row for each module and a column for some watched steps.
/// As a run grows, neighboring columns merge.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Heatmap {
    /// The module of each row, in the order of the forward pass.
    pub modules: Vec<String>,
    rows: BTreeMap<String, usize>,
    pub columns: Vec<Column>,
    /// How many times the columns have been merged in pairs.
    merges: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    /// The column's first step and its last.
    pub steps: [u64; 2],
    #[serde(rename = "sights")]
    watched_steps: u64,
    /// For each row, the value of each of the [`LAYERS`]. The last rows may be missing.
    pub cells: Vec<[Option<f32>; 4]>,
}

impl Column {
    /// Raises a cell to `value`, if that is greater.
    fn raise(&mut self, row: usize, layer: usize, value: Option<f32>) {
        self.cells.resize(self.cells.len().max(row + 1), [None; 4]);
        let cell = &mut self.cells[row][layer];
        *cell = cell.iter().copied().chain(value).reduce(f32::max);
    }

    /// Joins the first two columns of `pair`, which are full.
    fn merged(pair: &[Self]) -> Self {
        let mut both = pair[0].clone();
        both.steps[1] = pair[1].steps[1];
        both.watched_steps *= 2;
        for (row, cell) in pair[1].cells.iter().enumerate() {
            cell.iter().enumerate().for_each(|(layer, &value)| both.raise(row, layer, value));
        }
        both
    }
}

impl Heatmap {
    /// Whether a heatmap from a file is safe to add to. A damaged row number would otherwise decide
    /// how much memory a column takes.
    pub fn is_consistent(&self) -> bool {
        self.rows.iter().all(|(module, &row)| self.modules.get(row) == Some(module))
            && self.merges < u64::BITS - 1
            && self.columns.iter().all(|column| column.watched_steps <= 1 << self.merges)
    }

    pub fn add(&mut self, step: u64, watched: &StepReadings) {
        let is_full =
            |map: &Self| map.columns.last().is_none_or(|x| x.watched_steps == 1 << map.merges);
        if is_full(self) && self.columns.len() == MOST_COLUMNS {
            self.columns = self.columns.chunks(2).map(Column::merged).collect();
            self.merges += 1;
        }
        if is_full(self) {
            self.columns.push(Column { steps: [step; 2], watched_steps: 0, cells: Vec::new() });
        }
        let column = self.columns.last_mut().expect("pushed above");
        column.steps[1] = step;
        column.watched_steps += 1;
        let mut raise = |module: &String, layer, value: f64| {
            let row = *self.rows.entry(module.clone()).or_insert_with(|| {
                self.modules.push(module.clone());
                self.modules.len() - 1
            });
            column.raise(row, layer, (!value.is_nan()).then(|| (value as f32).min(f32::MAX)));
        };
        for x in &watched.readings {
            // Only an update has `lost_so_far`, and its flushed share says little.
            match x.lost_so_far {
                Some(lost) => raise(&x.module, LOST, lost),
                None => raise(&x.module, FLUSHED, x.underflow),
            }
            raise(&x.module, OVERFLOWED, x.overflow);
        }
        watched.errors.iter().for_each(|x| raise(&x.module, GRADIENT_ERROR, x.relative()));
    }
}
