//! What the watcher records about one tensor in one step, which is a line of `numerics.jsonl`.

use serde::{Serialize, Serializer};

use crate::tensor::round::RoundingStats;
use crate::{Phase, Rounding};

/// The reading of a [tapped](crate::lab::tap) tensor has this in place of an op's name.
pub(super) const TAP: &str = "tap";

/// What a reading is a reading of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An input, an output or a gradient of the op with this name.
    Op(Phase, &'static str),
    /// A tensor that the user has tapped, or its gradient.
    Tap(Phase),
    /// The gradient of a parameter.
    Gradient,
    /// The change that the optimizer's rule asked for in a parameter.
    Update,
    /// One of a parameter's moments, if the recipe rounds them.
    Moment,
}

/// One tensor in a watched step, measured before it was rounded.
///
/// Each share is a share of the tensor's nonzero values. A gradient is measured as its format saw
/// it, multiplied by the loss scale.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reading {
    /// The number of the step, counted from 1.
    pub step: u64,
    /// The path of the module that the op [belongs to](crate::nn::module_scope), or the name of a
    /// [`tap`](crate::lab::tap). An output head that shares an embedding's weights has that
    /// embedding's path.
    pub module: String,
    /// The phase of the step: forward, backward or optimizer. Files call the last one `update`.
    #[serde(serialize_with = "serialize_phase")]
    pub phase: Phase,
    /// The op's name.
    pub op: &'static str,
    /// The tensor's role in the op, such as `output` or `input gradient`.
    pub tensor: String,
    /// The name of the format that the tensor was rounded to.
    pub format: String,
    /// The number of values in the tensor.
    pub count: u64,
    /// The number of values that are not 0.
    pub nonzero: u64,
    /// The share that rounding flushed to 0. For an update, this is the share that moved no weight.
    pub underflow: f64,
    /// The share that rounding made subnormal.
    pub subnormal: f64,
    /// The share that rounding made infinite or clamped.
    pub overflow: f64,
    /// The share that was not finite before rounding.
    pub not_finite: f64,
    /// The largest finite magnitude.
    pub largest: f32,
    /// The format's smallest magnitude above 0, its smallest normal one and its largest. For a
    /// scaled format, they include the scale.
    pub range: [f32; 3],
    /// The histogram of the tensor's magnitudes.
    pub histogram: Histogram,
    /// For a parameter's gradient, the relative error against an FP32 replay of the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    /// For an update, its norm divided by the weight's norm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_ratio: Option<f64>,
    /// For an update, the share of the intended movement that did not happen in the steps since the
    /// last reading. Unbiased rounding loses 0 on average, so the share can be negative.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<f64>,
    /// For an update, the share of the intended movement that did not happen in the whole run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_so_far: Option<f64>,
    /// For the output of attention, the largest logit that any query saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention_logit: Option<f64>,
    /// For the output of a cross entropy, the log Z that is farthest from 0. Z is the denominator
    /// of the softmax.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_z: Option<f64>,
    /// For the output of a cross entropy, the mean of log²Z.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_z_squared: Option<f64>,
    #[serde(skip)]
    pub(crate) kind: Kind,
    /// The rounding that `format` names.
    #[serde(skip)]
    pub(crate) rounding: Rounding,
    /// Whether the op belongs to an output head that shares the weights of `module`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_tied_head: bool,
}

/// Counts of magnitudes by power of two.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// The exponent of the first bin. Bin i counts the magnitudes from 2^(first + i) up to twice
    /// that. FP32's subnormals are counted at −127.
    pub first: i32,
    /// The count of each bin, from the first bin that is not empty to the last.
    pub counts: Vec<u64>,
}

impl Histogram {
    /// Returns each bin's exponent with its count.
    pub fn bins(&self) -> impl Iterator<Item = (i32, u64)> + Clone {
        (self.first..).zip(self.counts.iter().copied())
    }
}

/// Returns the name that a phase has in files and reports.
pub fn phase_name(phase: Phase) -> String {
    if phase == Phase::Optimizer { "update".into() } else { phase.to_string() }
}

pub(super) fn serialize_phase<S: Serializer>(
    &phase: &(impl Into<Option<Phase>> + Copy),
    to: S,
) -> Result<S::Ok, S::Error> {
    phase.into().map(phase_name).serialize(to)
}

/// Returns `part` ÷ `whole`, except that 0 ÷ 0 is 0.
pub(super) fn share(part: f64, whole: f64) -> f64 {
    if part == 0.0 { 0.0 } else { part / whole }
}

impl Reading {
    pub(super) fn new(
        step: u64,
        module: &str,
        kind: Kind,
        tensor: &str,
        stats: &RoundingStats,
    ) -> Self {
        let (phase, op) = match kind {
            Kind::Op(phase, op) => (phase, op),
            Kind::Tap(phase) => (phase, TAP),
            Kind::Gradient => (Phase::Backward, "parameter"),
            Kind::Update => (Phase::Optimizer, "update"),
            Kind::Moment => (Phase::Optimizer, "moment"),
        };
        let counts = &stats.histogram;
        let nonzero = stats.nonzero();
        let end = counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let start = counts.iter().position(|&count| count > 0).unwrap_or(0);
        let nonzero_share = |count| share(count as f64, nonzero as f64);
        Self {
            step,
            module: module.into(),
            phase,
            op,
            tensor: tensor.into(),
            format: stats.rounding.to_string(),
            count: stats.len,
            nonzero,
            underflow: nonzero_share(stats.flushed),
            subnormal: nonzero_share(stats.subnormal),
            overflow: nonzero_share(stats.overflowed),
            not_finite: nonzero_share(stats.not_finite),
            largest: stats.largest,
            range: stats.range(),
            histogram: Histogram { first: start as i32 - 127, counts: counts[start..end].into() },
            error: None,
            update_ratio: None,
            lost: None,
            lost_so_far: None,
            attention_logit: None,
            log_z: None,
            log_z_squared: None,
            kind,
            rounding: stats.rounding,
            is_tied_head: false,
        }
    }

    /// Names the tensor within its module, as in `linear output` or `weight gradient`.
    pub(crate) fn label(&self) -> String {
        match self.kind {
            Kind::Op(_, op) => format!("{op} {}", self.tensor),
            Kind::Moment => format!("optimizer state (moment {})", self.tensor),
            _ => self.tensor.clone(),
        }
    }

    /// Estimates what share of the summed magnitudes was too small for the format. This says more
    /// than the number of flushed values, because many can matter little, as in the far tail of a
    /// softmax.
    pub(super) fn flushed_magnitude(&self) -> f64 {
        let sum = |below: f64| {
            let bins = self.histogram.bins().map(|(exponent, count)| (2f64.powi(exponent), count));
            bins.filter(|bin| bin.0 < below).map(|(size, count)| size * count as f64).sum()
        };
        share(sum(f64::from(self.range[0]) / 2.0), sum(f64::INFINITY))
    }
}
