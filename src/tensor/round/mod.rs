//! Rounding a tensor to a format, and counting what that does to it.

mod cpu;
mod cuda;
mod stats;

pub(crate) use stats::RoundingStats;

use super::Tensor;
use super::launch::Kernel;
use super::observer::{self, Site};
use super::random::RoundingRng;
use super::reduce::{ReduceOp, reduce};
use crate::base::format::FormatParams;
use crate::{DType, Format, Result, Rounding};

// These mirror `kernels/round.cu`.
/// The number of elements in one CPU task or CUDA block.
const CHUNK: usize = 16384;
/// The statistics kernel writes a count for each exponent field of FP32, of which this is the last.
/// The constants below are the indices of its other results.
const NOT_FINITE: usize = 255;
const FLUSHED: usize = 256;
const SUBNORMAL: usize = 257;
const OVERFLOWED: usize = 258;
const LARGEST: usize = 259;
const COUNTS: usize = 260;

/// One rounding of a tensor, with its random draws fixed.
#[derive(Clone, Copy)]
pub(crate) struct Round {
    pub rounding: Rounding,
    rng: RoundingRng,
}

/// A [`Round`] in the form that kernels take, before any scaling.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Rounder {
    pub params: FormatParams,
    stochastic: u32,
    rng: RoundingRng,
}

struct Job {
    /// The values to round, which are contiguous.
    x: Tensor,
    rounder: Rounder,
    /// The least and the greatest element of `x`, if the format is scaled.
    ends: Option<[Tensor; 2]>,
}

impl Rounder {
    /// Returns this rounder with a random draw that is `draws` later.
    pub fn after(self, draws: u64) -> Self {
        Self { rng: self.rng.after(draws), ..self }
    }
}

impl Round {
    /// Takes the thread's next rounding draw, if the rounding is stochastic.
    pub fn new(rounding: impl Into<Rounding>) -> Self {
        let rounding = rounding.into();
        Self::with(
            rounding,
            if rounding.stochastic { RoundingRng::take() } else { RoundingRng::default() },
        )
    }

    /// The rounding that storing a value in `dtype` does.
    pub fn to_dtype(dtype: DType) -> Self {
        Self::new(Format::of(dtype))
    }

    /// Tells the observers that this rounding is applied at `site`. Only if one of them asks is `before`
    /// called, for the values before rounding.
    pub fn report(self, site: Site, before: impl Fn() -> Result<Tensor>) -> Result<()> {
        observer::try_notify(|observer| observer.on_rounding(site, &|| self.stats(&before()?)))
    }

    /// Rounds to nearest, even if `rounding` is stochastic. It takes no random draw.
    pub fn nearest(rounding: Rounding) -> Self {
        Self::new(Rounding { stochastic: false, ..rounding })
    }

    pub fn with(rounding: Rounding, rng: RoundingRng) -> Self {
        Self { rounding, rng }
    }

    pub fn rounder(self) -> Rounder {
        let Rounding { format, stochastic, .. } = self.rounding;
        Rounder { params: format.params(), stochastic: stochastic.into(), rng: self.rng }
    }

    fn job(self, x: &Tensor) -> Result<Job> {
        let x = x.dense(x.dtype().min(DType::F32))?;
        let ends = (self.rounding.scaled && !x.is_empty()).then(|| x.ends()).transpose()?;
        Ok(Job { x, rounder: self.rounder(), ends })
    }

    /// Rounds the floats in `x`, and stores them in `dtype`, which must be able to hold them.
    pub fn apply(self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let job = self.job(x)?;
        let out = x.empty_like(dtype)?;
        Kernel { name: "round_to", inputs: &[x], outputs: &[&out], flops: x.len() }
            .launch(|| cpu::round(&job, &out), |gpu| cuda::round(gpu, &job, &out))?;
        Ok(out)
    }

    /// Counts what [`Round::apply`] would do to `x`.
    pub fn stats(self, x: &Tensor) -> Result<RoundingStats> {
        let job = self.job(x)?;
        let counts = &Tensor::zeros(&[COUNTS], DType::I64, x.device())?;
        if !x.is_empty() {
            Kernel { name: "rounding_stats", inputs: &[x], outputs: &[counts], flops: x.len() }
                .launch(|| cpu::stats(&job, counts), |gpu| cuda::stats(gpu, &job, counts))?;
        }
        Ok(RoundingStats::new(self.rounding, x.len(), &counts.to_vec()?))
    }
}

impl Tensor {
    /// Returns the least and the greatest element in FP32. Both are NaN if any element is.
    pub(crate) fn ends(&self) -> Result<[Self; 2]> {
        let end = |op| reduce(self, op, |_| true, self.dtype().wide())?.cast(DType::F32);
        Ok([end(ReduceOp::Min)?, end(ReduceOp::Max)?])
    }
}
