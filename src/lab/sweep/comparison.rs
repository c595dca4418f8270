//! The table that a sweep ends with.

use std::collections::BTreeSet;
use std::{fmt, iter};

use serde::{Serialize, Serializer};

use super::pairing::{self, Paired};
use super::{Sweep, Trial, label};
use crate::lab::wording::{figure, printable};
use crate::lab::{Outcome, median};

/// What a [`Sweep`] found, or what runs that were [read back](Comparison::read) show. It prints as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The sweep's title.
    pub title: String,
    /// The seeds from which the variants ran.
    pub seeds: Vec<u64>,
    /// The variants, in the order in which they ran.
    pub variants: Vec<Variant>,
    /// The number of runs that had not finished when the sweep was
    /// [stopped](crate::lab::Run::stop).
    pub unfinished: usize,
    /// Why some runs that were read back are not paired with FP32, or are left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The metrics that get a column of their own.
    #[serde(skip)]
    pub(crate) shown: Vec<String>,
}

/// One combination of settings, with its runs from every seed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Variant {
    /// The variant's recipe if that is the only key, or else each `key=value`.
    pub name: String,
    /// Each key with its value.
    #[serde(serialize_with = "as_map")]
    pub settings: Vec<(String, String)>,
    /// Whether the device [simulated](crate::Device::simulates) the recipe.
    pub simulated: bool,
    /// The median of [`Outcome::loss`] over the seeds. A run that failed counts as infinitely bad.
    pub loss: Option<f64>,
    /// How much higher the loss is than with the same settings in `fp32`, as a mean over the seeds.
    /// It is `None` if any of those runs failed.
    pub from_fp32: Option<f64>,
    /// The smallest and the largest difference from `fp32` of any seed.
    pub from_fp32_range: Option<[f64; 2]>,
    /// The largest loss of any seed minus the smallest. A difference from `fp32` that is smaller
    /// than this may be chance.
    pub seed_spread: Option<f64>,
    /// The number of skipped steps in all the runs together.
    pub skipped_steps: u64,
    /// The median of [`Outcome::step_ms`] over the seeds.
    pub step_ms: Option<f64>,
    /// The greatest [`Outcome::peak_bytes`].
    pub peak_bytes: usize,
    /// The outcome of the run from each seed.
    pub runs: Vec<Outcome>,
    #[serde(skip)]
    pub(crate) paired: Paired,
}

fn as_map<S: Serializer>(settings: &[(String, String)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(settings.iter().map(|(key, value)| (key, value)))
}

fn range(values: &[f64]) -> Option<[f64; 2]> {
    let end = |pick: fn(f64, f64) -> f64| values.iter().copied().reduce(pick);
    Some([end(f64::min)?, end(f64::max)?])
}

impl Variant {
    pub(super) fn new(settings: &[(String, String)], runs: &[Outcome]) -> Self {
        let losses: Vec<_> = runs.iter().filter_map(|run| run.loss).collect();
        Self {
            name: label(settings),
            settings: settings.into(),
            simulated: runs.iter().any(|run| run.simulated),
            loss: median(runs.iter().map(|run| run.loss.unwrap_or(f64::INFINITY)))
                .filter(|x| x.is_finite()),
            from_fp32: None,
            from_fp32_range: None,
            seed_spread: range(&losses).filter(|_| losses.len() > 1).map(|[low, high]| high - low),
            skipped_steps: runs.iter().map(|run| run.skipped_steps).sum(),
            step_ms: median(runs.iter().filter(|run| run.steps > 0).map(|run| run.step_ms)),
            peak_bytes: runs.iter().map(|run| run.peak_bytes).max().unwrap_or(0),
            runs: runs.into(),
            paired: Paired::default(),
        }
    }

    /// Returns the median over the seeds of a metric's [last value](Outcome::last).
    pub fn last(&self, metric: &str) -> Option<f64> {
        median(self.runs.iter().filter_map(|run| run.last(metric)))
    }

    fn set_paired(&mut self, paired: Paired) {
        let known = Vec::from_iter(paired.by_run.iter().flatten().copied());
        self.from_fp32_range = range(&known).filter(|_| known.len() == paired.pairs);
        self.from_fp32 =
            self.from_fp32_range.map(|_| known.iter().sum::<f64>() / known.len() as f64);
        self.paired = paired;
    }

    /// Lists the variant's failures and faults, for the table's last column.
    pub(crate) fn verdict(&self) -> String {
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

impl Comparison {
    /// Compares the first of the `trials`, which ended with these `outcomes`.
    pub(super) fn of_sweep(sweep: &Sweep, trials: &[Trial], outcomes: &[Outcome]) -> Self {
        let Sweep { title, seeds, shown, .. } = sweep.clone();
        let unfinished = trials.len() - outcomes.len();
        let groups = trials.chunks(seeds.len()).zip(outcomes.chunks(seeds.len()));
        let mut variants: Vec<_> =
            groups.map(|(trials, runs)| Variant::new(&trials[0].settings, runs)).collect();
        for i in 0..variants.len() {
            let own = &variants[i];
            let baseline =
                variants.iter().find(|x| pairing::is_baseline(&x.settings, &own.settings));
            let twins = (0..own.runs.len()).map(|seed| baseline?.runs.get(seed));
            let paired = Paired::new(&own.runs, &Vec::from_iter(twins));
            variants[i].set_paired(paired);
        }
        Self { title, seeds, variants, unfinished, notes: Vec::new(), shown }
    }

    /// Compares variants that come from anywhere, and so pairs runs by all that they state.
    pub(super) fn of_variants(
        mut variants: Vec<Variant>,
        shown: Vec<String>,
        mut notes: Vec<String>,
    ) -> Self {
        let runs = Vec::from_iter(variants.iter().flat_map(|variant| &variant.runs));
        let seeds = BTreeSet::from_iter(runs.iter().filter_map(|run| run.setup.seed()));
        let mut all = Vec::new();
        for variant in &variants {
            let twins = variant.runs.iter().map(|run| pairing::twin(run, &runs, &mut notes));
            all.push(Paired::new(&variant.runs, &Vec::from_iter(twins)));
        }
        if runs.len() == 1 {
            notes.retain(|note| note != pairing::NO_FP32);
        }
        variants.iter_mut().zip(all).for_each(|(variant, paired)| variant.set_paired(paired));
        let seeds = Vec::from_iter(seeds);
        Self { title: "Runs compared".into(), seeds, variants, unfinished: 0, notes, shown }
    }

    /// Returns the table's header and then its rows. The first and the last column hold text, and
    /// the others hold numbers.
    pub(crate) fn cells(&self) -> Vec<Vec<String>> {
        let own = ["run", "loss", "from fp32", "seed spread", "skipped", "ms/step", "peak MB"];
        let has_range = self.variants.iter().any(|x| x.from_fp32.is_some() && x.paired.pairs > 1);
        let has_simulated = self.variants.iter().any(|x| x.simulated);
        let head = own.into_iter().chain(self.shown.iter().map(String::as_str));
        let head = head.chain(has_range.then_some("range from fp32"));
        let head = head.chain(has_simulated.then_some("simulated")).chain(["findings"]);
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
            let range = x.from_fp32_range.filter(|_| x.paired.pairs > 1);
            let range = range.map(|ends| ends.map(signed).join("…"));
            let all = all.chain(has_range.then_some(range));
            let simulated = Some(if x.simulated { "yes" } else { "no" }.into());
            let all = all.chain(has_simulated.then_some(simulated));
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
            let mut line = String::new();
            for (i, cell) in row.iter().enumerate() {
                let width = widths[i].min(1000);
                let is_text = i == 0 || i + 1 == row.len();
                line += &if is_text {
                    format!("{cell:<width$}  ")
                } else {
                    format!("{cell:>width$}  ")
                };
            }
            printable(line.trim_end())
        };
        f.write_str(&rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
