//! The statistics of a step that an optimizer reports to the lab.

use crate::tensor::round::RoundingStats;
use crate::{Format, MomentBits, Parameter, Result, Rounding, Tensor};

/// How many statistics a step collects.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum StatsLevel {
    Off,
    /// The step reports [`UpdateStats::moved`], which the update's kernel sums as it goes.
    Totals,
    /// The step also reports each gradient and each weight's change.
    Detail,
    /// The step reports only the gradients, and updates nothing.
    GradsOnly,
}

/// The statistics of an optimizer's latest step.
#[derive(Default)]
pub struct StepReport {
    /// There is an entry for each updated parameter, if a step was taken with statistics on.
    pub updates: Option<Vec<UpdateStats>>,
    /// How long the ranks waited for each other, if there are several.
    pub comm: Option<CommStats>,
}

/// The communication between the ranks in one step.
#[derive(Default)]
pub struct CommStats {
    /// The milliseconds for which each rank waited for the summed gradients. The slowest rank waits
    /// for no other, so its figure is the cost of communication alone.
    pub blocked: Vec<f64>,
    /// The milliseconds for which this rank waited in the rest of the step.
    pub after: f64,
    /// Whether every rank had the same loss to the bit, which suggests that they have the same
    /// data.
    pub losses_are_equal: bool,
}

/// The statistics of one parameter's update.
pub struct UpdateStats {
    pub parameter: Parameter,
    /// How the weight is rounded when it is stored.
    pub rounding: Rounding,
    /// Whether Kahan summation makes up for what that rounding loses.
    pub is_compensated: bool,
    /// The first number is how far the rule asked the elements to move, Σ|δ|, and the second is how
    /// far they went in that direction. The Kahan compensation counts as part of the weight. Both
    /// numbers are 0 in a skipped step.
    pub moved: [f64; 2],
    /// The gradient, summed over this rank's micro-batches and still multiplied by the loss scale.
    /// With sharded weights it is the mean over all ranks, as a sharded tensor.
    pub gradient: Option<Tensor>,
    pub change: Option<WeightChange>,
    /// What rounding did to each moment, if the recipe rounds or packs the moments.
    pub moments: Vec<RoundingStats>,
    /// The size to which the moments are packed, if they are.
    pub packing: Option<MomentBits>,
}

impl UpdateStats {
    /// The statistics of a parameter that has not moved.
    pub(super) fn new(parameter: &Parameter, gradient: Option<Tensor>) -> Self {
        Self {
            parameter: parameter.clone(),
            rounding: Format::FP32.into(),
            is_compensated: false,
            moved: [0.0; 2],
            gradient,
            change: None,
            moments: Vec::new(),
            packing: None,
        }
    }
}

/// A weight, the update that its rule asked for, and what was left of that after rounding, all in
/// FP32. In a sharded optimizer they are sharded tensors.
pub struct WeightChange {
    pub before: Tensor,
    pub intended: Tensor,
    pub achieved: Tensor,
}

impl WeightChange {
    /// Returns the change of a whole weight of `shape` as sharded tensors, from that of this rank's shard.
    pub(super) fn sharded(&self, shape: &[usize]) -> Self {
        let [before, intended, achieved] =
            [&self.before, &self.intended, &self.achieved].map(|x| Tensor::from_shard(x, shape));
        Self { before, intended, achieved }
    }

    /// Computes the two sums of [`UpdateStats::moved`].
    pub(super) fn moved(&self) -> Result<[f64; 2]> {
        let along = self.intended.lt(0)?.if_else((-&self.achieved)?, &self.achieved)?;
        Ok([self.intended.abs()?.sum(..)?.item()?, along.sum(..)?.item()?])
    }
}
