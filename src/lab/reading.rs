//! What the watcher records of one tensor in one step: a line of `numerics.jsonl`.

use serde::{Serialize, Serializer};

use crate::Phase;
use crate::tensor::round::RoundingStats;

/// One tensor in a watched step, measured before it was rounded. Shares are of its values that
/// are not 0. Gradients are as their format saw them, with the loss scale.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reading {
    /// From 1.
    pub step: u64,
    /// The path of the module whose parameters the op read, or else the latest op before it. For a
    /// [`tap`](super::tap), its name.
    pub module: String,
    /// Forward, backward or the optimizer's, which files call `update`.
    #[serde(serialize_with = "serialize_phase")]
    pub phase: Phase,
    /// The op's name.
    pub op: &'static str,
    /// Which of the op's tensors, such as `output` or `input gradient`.
    pub tensor: String,
    /// What it was rounded to.
    pub format: String,
    /// How many values it has.
    pub count: u64,
    /// How many of them are not 0.
    pub nonzero: u64,
    /// The share that rounding made 0. Of an update, the share that left no trace.
    pub underflow: f64,
    /// The share that it made subnormal.
    pub subnormal: f64,
    /// The share that it made infinite, or clamped.
    pub overflow: f64,
    /// The share that was not finite already.
    pub not_finite: f64,
    /// The largest finite magnitude.
    pub largest: f32,
    /// The format's least magnitude above 0, its least normal one and its greatest, as scaled.
    pub range: [f32; 3],
    /// Of the magnitudes.
    pub histogram: Histogram,
    /// Of a parameter's gradient: its distance from that of an FP32 replay, as a share of that one's norm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    /// Of an update: its norm, as a share of the weight's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_ratio: Option<f64>,
    /// Of an update: the share of the intended movement that did not happen, over the steps since
    /// the last reading. Unbiased rounding gives 0 on average, and so may give less.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<f64>,
    /// The same, over the whole run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_so_far: Option<f64>,
    /// Of an attention's output: the largest logit that a query saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention_logit: Option<f64>,
    /// Of a cross entropy's output: the log Z that is farthest from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_z: Option<f64>,
    /// There too, the mean of log²Z.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_z_squared: Option<f64>,
}

/// Counts of magnitudes by power of two.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// Entry i counts those from 2^(first + i) up to twice that. FP32's subnormals are at −127.
    pub first: i32,
    /// From the first that is not 0 to the last.
    pub counts: Vec<u64>,
}

impl Histogram {
    /// Each exponent with its count.
    pub fn bins(&self) -> impl Iterator<Item = (i32, u64)> + Clone {
        (self.first..).zip(self.counts.iter().copied())
    }
}

pub(super) fn phase_name(phase: Phase) -> String {
    if phase == Phase::Optimizer { "update".into() } else { phase.to_string() }
}

fn serialize_phase<S: Serializer>(phase: &Phase, to: S) -> Result<S::Ok, S::Error> {
    phase_name(*phase).serialize(to)
}

/// `part` ÷ `whole`, and 0 of nothing.
pub(super) fn share(part: f64, whole: f64) -> f64 {
    if part == 0.0 { 0.0 } else { part / whole }
}

impl Reading {
    pub(super) fn new(
        step: u64,
        (module, phase, op, tensor): (&str, Phase, &'static str, &str),
        census: &RoundingStats,
    ) -> Self {
        let (counts, nonzero) = (&census.histogram, census.nonzero());
        let end = counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let start = counts.iter().position(|&count| count > 0).unwrap_or(0);
        let [underflow, subnormal, overflow, not_finite] =
            [census.flushed, census.subnormal, census.overflowed, census.not_finite]
                .map(|count| share(count as f64, nonzero as f64));
        Self {
            step,
            module: module.into(),
            phase,
            op,
            tensor: tensor.into(),
            format: census.rounding.to_string(),
            count: census.len,
            nonzero,
            underflow,
            subnormal,
            overflow,
            not_finite,
            largest: census.largest,
            range: census.range(),
            histogram: Histogram { first: start as i32 - 127, counts: counts[start..end].into() },
            error: None,
            update_ratio: None,
            lost: None,
            lost_so_far: None,
            attention_logit: None,
            log_z: None,
            log_z_squared: None,
        }
    }

    /// About what share of the summed magnitudes lay too low for the format. Many values that are
    /// flushed may matter little, as the far tail of a softmax does.
    pub(super) fn flushed_magnitude(&self) -> f64 {
        let sum = |below: f64| {
            let bins = self.histogram.bins().map(|(exponent, count)| (2f64.powi(exponent), count));
            bins.filter(|bin| bin.0 < below).map(|(size, count)| size * count as f64).sum()
        };
        share(sum(f64::from(self.range[0]) / 2.0), sum(f64::INFINITY))
    }
}
