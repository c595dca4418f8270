//! What a run leaves in memory. Its report is drawn from this.

use std::path::PathBuf;

use serde::Serialize;

use super::curve::{Curve, Span, tail};
use super::files;
use super::setup::Setup;
use super::tensor_row::TensorRow;
use crate::Precision;
use crate::lab::Finding;
use crate::lab::numerics::{heatmap::Heatmap, watcher::WATCHED_METRICS};

/// The results of a finished [`Run`](super::Run). It serializes without its curves and readings.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's name.
    pub name: String,
    /// The folder that holds the run's files.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
    /// The optimizer's precision, with the loss scale that was in use.
    #[serde(skip)]
    pub precision: Option<Precision>,
    /// Whether the device [simulated](crate::Device::simulates) the recipe.
    pub simulated: bool,
    /// The number of steps, including those that were skipped.
    pub steps: u64,
    /// The number of steps that were skipped because a gradient was not finite.
    pub skipped_steps: u64,
    /// The loss that was [set](super::Run::set_loss), or else the last `val_loss` that was logged, or
    /// else the mean loss of the last twentieth of the steps. A run that failed, or whose loss is not
    /// finite, has none.
    pub loss: Option<f64>,
    /// The median time of a step that was not watched, in milliseconds.
    pub step_ms: f64,
    /// The most bytes that tensors held on the device in a step that was not watched.
    pub peak_bytes: usize,
    /// The reason why the run failed, if it did.
    pub error: Option<String>,
    /// The findings, with the most serious first.
    pub findings: Vec<Finding>,
    /// The curve of each metric, in the order in which the metrics first appeared.
    #[serde(skip)]
    pub(crate) curves: Vec<(String, Curve)>,
    #[serde(skip)]
    pub(crate) heatmap: Heatmap,
    /// The readings of the first watched step that led to a finding, or else of the last one.
    #[serde(skip)]
    pub(crate) tensors: Vec<TensorRow>,
    #[serde(skip)]
    pub(crate) setup: Setup,
    /// What [`Run::set_loss`](super::Run::set_loss) was given.
    #[serde(skip)]
    pub(crate) given_loss: Option<f64>,
}

impl Outcome {
    /// Returns the values of a metric, each with its step.
    ///
    /// Besides the metrics in `metrics.jsonl`, a watched run has five for the whole model:
    /// `flushed` (the share of rounded gradients that became 0), `gradient_error`, `lost_so_far`,
    /// `attention_logit` and `log_z_squared`.
    ///
    /// A curve has at most 2,048 points. In a longer run, each point but the last is the mean of
    /// some neighboring steps, and only `metrics.jsonl` has every step.
    pub fn curve(&self, metric: &str) -> Vec<(u64, f64)> {
        self.spans(metric).iter().map(|x| (x.step, x.mean)).collect()
    }

    pub(crate) fn spans(&self, metric: &str) -> &[Span] {
        self.curves.iter().find(|(name, _)| name == metric).map_or(&[], |(_, curve)| &curve.spans)
    }

    /// Returns the last value of a metric.
    pub fn last(&self, metric: &str) -> Option<f64> {
        self.spans(metric).last().map(|span| span.mean)
    }

    pub(crate) fn record(&mut self, metric: &str, step: u64, value: f64) {
        let index = self.curves.iter().position(|(name, _)| name == metric).unwrap_or_else(|| {
            self.curves.push((metric.into(), Curve::default()));
            self.curves.len() - 1
        });
        self.curves[index].1.record(step, value);
    }

    /// Records the `lines` of `metrics.jsonl` and the stored metrics of watched steps. A damaged
    /// line is skipped.
    pub(crate) fn record_all(&mut self, lines: &[u8], watched_metrics: &WatchedMetrics) {
        for (step, metrics) in lines.split(|&byte| byte == b'\n').filter_map(files::parse_line) {
            metrics.iter().for_each(|(name, value)| self.record(name, step, *value));
        }
        for (name, step, value) in watched_metrics {
            self.record(name, *step, value.unwrap_or(f64::NAN));
        }
    }

    pub(crate) fn watched_metrics(&self) -> WatchedMetrics {
        let points = |name: &'static str| {
            self.curve(name).into_iter().map(move |(step, x)| (name.into(), step, Some(x)))
        };
        WATCHED_METRICS.into_iter().flat_map(points).collect()
    }

    /// Fills in what follows from the curves of a run that has ended.
    pub(crate) fn conclude(&mut self) {
        let loss = self.given_loss.or(self.last("val_loss")).or(tail(self.spans("loss")));
        self.loss = loss.filter(|x| x.is_finite() && self.error.is_none());
        // A run that failed does not tell how long it was meant to be.
        if self.error.is_none() {
            self.setup.fill("steps", self.steps);
        }
    }
}

/// The name, step and value of each metric that a watched step gave. These are not in
/// `metrics.jsonl`, so they are stored with the run.
pub type WatchedMetrics = Vec<(String, u64, Option<f64>)>;
