//! Something that went wrong in a run, and its cure.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use super::reading::{Reading, phase_name, serialize_phase};
use crate::Phase;
use crate::lab::wording::printable;

/// The kinds of things that can go wrong in a run, with the most serious first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// A loss or a gradient was not finite, and no dynamic loss scale fixed that.
    NotFinite,
    /// A dynamic loss scale fell below 1.
    ScaleCollapse,
    /// Values that matter were flushed to zero, which made the gradients wrong.
    Underflow,
    /// Values were too large for their format, and were clamped.
    Clamping,
    /// Rounding the weights lost most of an update.
    LostUpdates,
    /// The attention logits have grown very large.
    AttentionLogits,
    /// The output logits have drifted far from 0.
    OutputLogits,
    /// Gradients stay far from FP32's, though little was flushed.
    GradientError,
    /// The loss jumped.
    LossSpike,
    /// The run ended with a higher loss than it began with.
    WorseThanStart,
    /// Every step was skipped, or had a gradient of zero.
    NoUpdate,
    /// The optimizer has a precision, but the forward pass ran outside its autocast.
    UnusedPrecision,
    /// Steps spent much of their time waiting for batches.
    DataWait,
    /// Steps spent much of their time waiting for one of the [ranks](crate::ranks).
    Straggler,
    /// All ranks train on the same data.
    SameBatches,
}

/// The first time that a run showed a [`Fault`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of fault.
    pub fault: Fault,
    /// The step at which the fault was found.
    pub step: u64,
    /// The module in which the fault arose, named as in [`Reading::module`]. You can pass this path
    /// to [`parameters_matching`](crate::nn::Module::parameters_matching) or to `--keep-fp32`.
    pub module: Option<String>,
    /// The op in which the fault arose.
    pub op: Option<String>,
    /// The phase of the step in which the fault arose.
    #[serde(serialize_with = "serialize_phase", deserialize_with = "deserialize_phase")]
    pub phase: Option<Phase>,
    /// A description of what was seen, with the figures.
    pub evidence: String,
    /// Advice on what to change.
    pub cure: String,
    /// Whether the op belongs to an output head that shares the weights of `module`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_tied_head: bool,
    /// The share of the gradient's error that went when `module` alone was kept in FP32, if replays
    /// have found that no other module's is greater.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub harm: Option<f64>,
}

fn deserialize_phase<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Phase>, D::Error> {
    let name = Option::<String>::deserialize(from)?;
    let all = [Phase::Data, Phase::Forward, Phase::Backward, Phase::Recompute, Phase::Optimizer];
    Ok(all.into_iter().find(|&phase| Some(phase_name(phase)) == name))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotFinite => "a non-finite value",
            Self::ScaleCollapse => "a collapsing loss scale",
            Self::Underflow => "underflow",
            Self::Clamping => "clamping",
            Self::LostUpdates => "lost updates",
            Self::AttentionLogits => "growing attention logits",
            Self::OutputLogits => "growing output logits",
            Self::GradientError => "inexact gradients",
            Self::LossSpike => "a loss spike",
            Self::WorseThanStart => "a loss above its start",
            Self::NoUpdate => "no update",
            Self::UnusedPrecision => "a precision that never ran",
            Self::DataWait => "waiting for data",
            Self::Straggler => "a straggler",
            Self::SameBatches => "the same batches on all ranks",
        })
    }
}

impl Finding {
    /// Makes a finding about no module in particular. Its step is filled in when it is raised.
    pub(crate) fn new(fault: Fault, evidence: impl Into<String>, cure: &str) -> Self {
        Self {
            fault,
            step: 0,
            module: None,
            op: None,
            phase: None,
            evidence: evidence.into(),
            cure: cure.into(),
            is_tied_head: false,
            harm: None,
        }
    }

    pub(super) fn at(self, module: &str, op: Option<&str>, phase: Phase) -> Self {
        Self { module: Some(module.into()), op: op.map(String::from), phase: Some(phase), ..self }
    }

    pub(super) fn at_reading(mut self, reading: &Reading) -> Self {
        self.is_tied_head = reading.is_tied_head;
        self.at(&reading.module, Some(reading.op), reading.phase)
    }

    /// Says what went wrong and where, as in `underflow in head (linear, backward)`.
    pub(crate) fn headline(&self) -> String {
        let Self { fault, module: Some(module), op, phase, .. } = self else {
            return self.fault.to_string();
        };
        let mut details = Vec::from_iter(op.iter().cloned().chain(phase.map(phase_name)));
        details.dedup();
        let details = details.join(", ");
        if self.is_tied_head {
            format!("{fault} in the output head ({details}), which shares the weights of {module}")
        } else {
            format!("{fault} in {module} ({details})")
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, evidence, cure, .. } = self;
        let headline = self.headline();
        f.write_str(&printable(&format!("step {step}: {headline}. {evidence} Cure: {cure}")))
    }
}
