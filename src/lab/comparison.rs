//! The table that a sweep ends with.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, iter};

use serde::{Serialize, Serializer};

use super::finding::printable;
use super::run::median;
use super::sweep::{PRECISION, label};
use super::{Outcome, Trial, report};
use crate::{Precision, Result, disk};

/// What a [`Sweep`](super::Sweep) found. It prints as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The sweep's.
    pub title: String,
    /// Those from which each variant ran.
    pub seeds: Vec<u64>,
    /// In the order in which they ran.
    pub variants: Vec<Variant>,
    /// How many runs had not finished when the sweep was [stopped](super::Run::stop).
    pub unfinished: usize,
    #[serde(skip)]
    pub(super) shown: Vec<String>,
}

/// One combination of settings. Its figures are medians over the seeds, where a run that failed
/// counts as infinitely bad.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Variant {
    /// Its recipe, or each `key=value`.
    pub name: String,
    /// Each key with its value.
    #[serde(serialize_with = "as_map")]
    pub settings: Vec<(String, String)>,
    /// As [`Outcome::loss`].
    pub loss: Option<f64>,
    /// The mean over the seeds of each one's loss, less its loss with the same settings in `fp32`.
    /// There is none if one of those runs failed.
    pub from_fp32: Option<f64>,
    /// The least of those differences and the greatest.
    pub from_fp32_range: Option<[f64; 2]>,
    /// From the least loss of a seed to the greatest. A distance within this may be chance.
    pub seed_spread: Option<f64>,
    /// Of all its runs together.
    pub skipped_steps: u64,
    /// As [`Outcome::step_ms`].
    pub step_ms: Option<f64>,
    /// The greatest [`Outcome::peak_bytes`].
    pub peak_bytes: usize,
    /// One for each seed.
    pub runs: Vec<Outcome>,
}

fn as_map<S: Serializer>(settings: &[(String, String)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(settings.iter().map(|(key, value)| (key, value)))
}

fn range(values: &[f64]) -> Option<[f64; 2]> {
    let end = |pick: fn(f64, f64) -> f64| values.iter().copied().reduce(pick);
    Some([end(f64::min)?, end(f64::max)?])
}

impl Variant {
    fn new(settings: &[(String, String)], runs: Vec<Outcome>) -> Self {
        let all = |figure: fn(&Outcome) -> Option<f64>| {
            runs.iter().filter_map(figure).collect::<Vec<_>>()
        };
        let losses = all(|run| run.loss);
        Self {
            name: label(settings),
            settings: settings.into(),
            loss: median(all(|run| run.loss.or(Some(f64::INFINITY)))).filter(|x| x.is_finite()),
            from_fp32: None,
            from_fp32_range: None,
            seed_spread: range(&losses).filter(|_| losses.len() > 1).map(|[low, high]| high - low),
            skipped_steps: runs.iter().map(|run| run.skipped_steps).sum(),
            step_ms: median(all(|run| (run.steps > 0).then_some(run.step_ms))),
            peak_bytes: runs.iter().map(|run| run.peak_bytes).max().unwrap_or(0),
            runs,
        }
    }

    /// The median of [`Outcome::last`].
    pub fn last(&self, metric: &str) -> Option<f64> {
        median(self.runs.iter().filter_map(|run| run.last(metric)).collect())
    }

    /// Each seed's loss, less that of the same seed in `baseline`.
    fn differences(&self, baseline: &Self) -> Option<Vec<f64>> {
        self.runs
            .iter()
            .zip(&baseline.runs)
            .map(|(own, exact)| Some(own.loss? - exact.loss?))
            .collect()
    }

    fn is_baseline_of(&self, other: &Self) -> bool {
        let is_fp32 = |(key, value): &(String, String)| {
            key == PRECISION && value.parse().is_ok_and(|x: Precision| x == Precision::FP32)
        };
        let mut pairs = self.settings.iter().zip(&other.settings);
        self.settings.iter().any(is_fp32)
            && pairs.all(|(own, theirs)| own == theirs || is_fp32(own))
    }

    fn verdict(&self) -> String {
        let failed = self.runs.iter().filter(|run| run.loss.is_none()).count();
        let failure = match self.runs.len() {
            _ if failed == 0 => None,
            1 => Some("failed".into()),
            all => Some(format!("{failed} of {all} failed")),
        };
        let findings = self.runs.iter().flat_map(|run| &run.findings);
        let faults: BTreeSet<_> = findings.map(|x| x.fault).collect();
        let words = failure.into_iter().chain(faults.iter().map(|x| x.to_string()));
        words.collect::<Vec<_>>().join(", ")
    }
}

/// Four decimal places, unless that would hide the figure or bury it in digits.
pub(super) fn figure(x: f64) -> String {
    match x.abs() {
        0.0 => "0".into(),
        1e-3..1e2 => format!("{x:.4}"),
        1e2..1e6 => format!("{x:.1}"),
        _ => format!("{x:.2e}"),
    }
}

impl Comparison {
    pub(super) fn new(
        title: &str,
        seeds: &[u64],
        shown: &[String],
        trials: &[Trial],
        outcomes: Vec<Outcome>,
    ) -> Self {
        let unfinished = trials.len() - outcomes.len();
        let (mut runs, mut variants) = (trials.iter().zip(outcomes).peekable(), Vec::new());
        while let Some(&(trial, _)) = runs.peek() {
            let own = runs.by_ref().take(seeds.len()).map(|(_, run)| run).collect();
            variants.push(Variant::new(&trial.settings, own));
        }
        for i in 0..variants.len() {
            let baseline = variants.iter().find(|x| x.is_baseline_of(&variants[i]));
            if let Some(all) = baseline.and_then(|baseline| variants[i].differences(baseline)) {
                variants[i].from_fp32 = Some(all.iter().sum::<f64>() / all.len() as f64);
                variants[i].from_fp32_range = range(&all);
            }
        }
        Self { title: title.into(), seeds: seeds.into(), variants, unfinished, shown: shown.into() }
    }

    /// Writes the report, which a sweep with a folder has done there already.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        disk::write(file, report::of_comparison(self).into_string())
    }

    /// The table's head and its rows. The first column and the last are words.
    pub(super) fn cells(&self) -> Vec<Vec<String>> {
        let own = ["run", "loss", "from fp32", "seed spread", "skipped", "ms/step", "peak MB"];
        let has_range = self.seeds.len() > 1 && self.variants.iter().any(|x| x.from_fp32.is_some());
        let head = own.into_iter().chain(self.shown.iter().map(String::as_str));
        let head = head.chain(has_range.then_some("range from fp32")).chain(["findings"]);
        let row = |x: &Variant| {
            let signed = |x: f64| if x > 0.0 { format!("+{}", figure(x)) } else { figure(x) };
            let own = [
                Some(x.name.clone()),
                x.loss.map(figure),
                x.from_fp32.map(signed),
                x.seed_spread.map(figure),
                Some(x.skipped_steps.to_string()),
                x.step_ms.map(|ms| format!("{ms:.2}")),
                Some(format!("{:.2}", x.peak_bytes as f64 / 1e6)),
            ];
            let all = own.into_iter().chain(self.shown.iter().map(|name| x.last(name).map(figure)));
            let range = x.from_fp32_range.map(|ends| ends.map(signed).join("…"));
            let all = all.chain(has_range.then_some(range));
            all.map(|cell| cell.unwrap_or("-".into())).chain([x.verdict()]).collect()
        };
        iter::once(head.map(String::from).collect()).chain(self.variants.iter().map(row)).collect()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.cells();
        let width = |i: usize| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).enumerate().map(|(i, (cell, &width))| match i {
                _ if i == 0 || i + 1 == row.len() => format!("{cell:<0$}", width.min(1000)),
                _ => format!("{cell:>0$}", width.min(1000)),
            });
            printable(cells.collect::<Vec<_>>().join("  ").trim_end())
        };
        f.write_str(&rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
