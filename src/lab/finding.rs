//! Something that went wrong in a run, and its cure.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::reading::{Reading, phase_name};
use crate::Phase;

/// What kind of thing went wrong, from the gravest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// A loss or a gradient was not finite, and no dynamic loss scale mended that.
    NotFinite,
    /// A dynamic loss scale fell below 1.
    ScaleCollapse,
    /// Values that matter were flushed to zero, and gradients are off for it.
    Underflow,
    /// Values were clamped at the end of their format.
    Clamping,
    /// Rounding the weights lost most of an update.
    LostUpdates,
    /// Attention logits have grown far.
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
    /// Steps waited long for their batches.
    DataWait,
    /// Steps waited long for one of the [ranks](crate::ranks).
    Straggler,
    /// All ranks train on the same data.
    SameBatches,
}

/// The first time that a run showed a [`Fault`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub fault: Fault,
    /// When it was found.
    pub step: u64,
    /// Where it arose, as in [`Reading::module`].
    pub module: Option<String>,
    /// The op there.
    pub op: Option<String>,
    /// The part of the step.
    #[serde(serialize_with = "serialize_phase", deserialize_with = "deserialize_phase")]
    pub phase: Option<Phase>,
    /// What was seen, with the figures.
    pub evidence: String,
    /// What to change.
    pub cure: String,
}

fn serialize_phase<S: Serializer>(phase: &Option<Phase>, to: S) -> Result<S::Ok, S::Error> {
    phase.map(phase_name).serialize(to)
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
    pub(super) fn new(fault: Fault, step: u64, evidence: String, cure: impl Into<String>) -> Self {
        Self { fault, step, module: None, op: None, phase: None, evidence, cure: cure.into() }
    }

    pub(super) fn at(self, module: &str, op: Option<&'static str>, phase: Phase) -> Self {
        Self { module: Some(module.into()), op: op.map(String::from), phase: Some(phase), ..self }
    }

    pub(super) fn at_reading(self, reading: &Reading) -> Self {
        self.at(&reading.module, Some(reading.op), reading.phase)
    }

    /// Such as `underflow in head (linear, backward)`.
    pub(super) fn headline(&self) -> String {
        let module = self.module.as_ref().map(|module| format!(" in {module}")).unwrap_or_default();
        let mut details: Vec<_> =
            self.op.clone().into_iter().chain(self.phase.map(phase_name)).collect();
        details.dedup();
        let details =
            if details.is_empty() { "".into() } else { format!(" ({})", details.join(", ")) };
        format!("{}{module}{details}", self.fault)
    }
}

/// Text that cannot drive a terminal, or break a table's line.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, evidence, cure, .. } = self;
        let headline = self.headline();
        f.write_str(&printable(&format!("step {step}: {headline}. {evidence} Cure: {cure}")))
    }
}
