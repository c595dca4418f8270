//! What an optimizer tells the lab of a step.

use std::ops::Range;

use super::bucket::whole_of;
use super::step::CHUNK;
use crate::tensor::reduce::sum_to;
use crate::tensor::round::RoundingStats;
use crate::{DType, Device, Parameter, Result, Rounding, Tensor, ranks};

/// How much to tell.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) enum StatsLevel {
    #[default]
    Off,
    /// Two sums for each parameter, which the update's kernel takes on its way.
    Totals,
    /// Also each gradient and each change.
    Detail,
    /// The gradients alone, and nothing is updated.
    GradsOnly,
}

/// What an optimizer has to say of its latest step.
pub(crate) struct StepReport {
    /// There is an entry for each parameter, if a step was taken with statistics on.
    pub updates: Option<Vec<UpdateStats>>,
    /// How the ranks waited for each other, if there are several.
    pub comm: Option<super::CommStats>,
}

/// One parameter's step.
pub(crate) struct UpdateStats {
    pub parameter: Parameter,
    pub rounding: Rounding,
    /// Whether Kahan summation carries what that rounding loses.
    pub is_carried: bool,
    /// How far the rule asked its elements to move, Σ|δ|, and how far they went in that direction.
    /// The carry of Kahan summation counts as part of the weight. Both are 0 in a skipped step.
    pub moved: [f64; 2],
    /// Summed over this rank's micro-batches, and still scaled.
    pub gradient: Option<Tensor>,
    pub change: Option<WeightChange>,
    /// What rounding did to each moment, if the recipe rounds them.
    pub moments: Vec<RoundingStats>,
}

/// A weight, the update that its rule asked for, and what rounding left of that. All are FP32.
pub(crate) struct WeightChange {
    pub before: Tensor,
    pub intended: Tensor,
    pub achieved: Tensor,
}

impl WeightChange {
    /// That of a weight of `shape`, from every rank's change of its piece.
    pub(super) fn gathered(&self, shape: &[usize]) -> Result<Self> {
        let whole = |piece| whole_of(piece, shape.iter().product())?.reshaped(shape);
        let [before, intended, achieved] =
            [&self.before, &self.intended, &self.achieved].map(whole);
        Ok(Self { before: before?, intended: intended?, achieved: achieved? })
    }

    pub(super) fn moved(&self) -> Result<[f64; 2]> {
        let along = self.intended.lt(0)?.if_else((-&self.achieved)?, &self.achieved)?;
        Ok([self.intended.abs()?.sum(..)?.item()?, along.sum(..)?.item()?])
    }
}

/// Where the fused kernels write what an audit needs, by chunk.
#[derive(Default)]
pub(super) struct StatsBuffers {
    /// `[chunks, 2]`, as in [`UpdateStats::moved`].
    pub totals: Option<Tensor>,
    /// The intended and the achieved updates, each of `[chunks × CHUNK]`.
    pub changes: Option<[Tensor; 2]>,
}

impl StatsBuffers {
    pub fn new(audit: StatsLevel, chunks: usize, device: Device) -> Result<Self> {
        let room = || Tensor::empty(&[chunks * CHUNK], DType::F32, device);
        let totals =
            (audit != StatsLevel::Off).then(|| Tensor::zeros(&[chunks, 2], DType::F32, device));
        let changes = if audit == StatsLevel::Detail { Some([room()?, room()?]) } else { None };
        Ok(Self { totals: totals.transpose()?, changes })
    }

    /// Reads the totals back, and gives a function that sums those of some chunks.
    pub fn moved(&self, are_pieces: bool) -> Result<impl Fn(Range<usize>) -> [f64; 2] + use<>> {
        let totals = match &self.totals {
            Some(own) if are_pieces => {
                sum_to(&ranks::all_gather(own)?, own.shape(), DType::F32)?.to_vec()?
            }
            Some(totals) => totals.to_vec::<f32>()?,
            None => Vec::new(),
        };
        Ok(move |chunks: Range<usize>| {
            [0, 1].map(|i| chunks.clone().map(|chunk| f64::from(totals[2 * chunk + i])).sum())
        })
    }

    pub fn change(
        &self,
        first_chunk: usize,
        before: Option<Tensor>,
    ) -> Result<Option<WeightChange>> {
        let (Some([intended, achieved]), Some(before)) = (&self.changes, before) else {
            return Ok(None);
        };
        let part =
            |x: &Tensor| x.narrow(0, first_chunk * CHUNK, before.len())?.reshape(before.shape());
        Ok(Some(WeightChange { intended: part(intended)?, achieved: part(achieved)?, before }))
    }
}
