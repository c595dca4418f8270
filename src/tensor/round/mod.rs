//! Rounding a tensor to a format, and counting what that does to it.

mod cpu;
mod cuda;
mod groups;
mod hadamard;
pub(crate) mod history;
mod stats;

pub(crate) use groups::{Scaled, SumOver};
pub(crate) use hadamard::hadamard;
use history::Delayed;
pub(crate) use stats::RoundingStats;

use super::launch::Kernel;
use super::observer::{self, Site};
use super::random::{RoundingRng, used_on_host};
use super::reduce::{ReduceOp, reduce};
use super::{Context, Tensor};
use crate::base::format::FormatParams;
use crate::{DType, Format, Precision, Result, Rounding};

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

/// The three tensors that a layer multiplies: its input, its weight and its result's gradient. They
/// are in the order of [`Precision::roundings`].
#[derive(Clone, Copy)]
pub(crate) enum Factor {
    X,
    W,
    G,
}

/// One rounding of a tensor, with its random draws fixed.
#[derive(Clone)]
pub(crate) struct Round {
    pub rounding: Rounding,
    rng: RoundingRng,
    /// In a CUDA graph, this is the device address of the number that each replay adds to the draw.
    /// Otherwise it is 0.
    draw_offset: u64,
    /// The amax history of this tensor, if its scale is delayed and an optimizer keeps one.
    pub delayed: Option<Box<Delayed>>,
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
    draw_offset: u64,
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
        if !rounding.stochastic {
            return Self::with(rounding, RoundingRng::default());
        }
        let draw_offset = match Context::read(|context| context.rng_offset_address) {
            0 => {
                used_on_host();
                0
            }
            address => address + size_of::<u64>() as u64,
        };
        Self { draw_offset, ..Self::with(rounding, RoundingRng::take()) }
    }

    /// Makes the rounding that `recipe` gives a factor of the op that runs in `context`.
    pub fn of_factor(factor: Factor, recipe: Precision, context: &Context) -> Self {
        let rounding = recipe.roundings()[factor as usize];
        // Validation and replays must not change the scales of later steps.
        let records = !context.no_grad && !context.replaying;
        let history = context.amax_history.as_ref().filter(|_| rounding.is_delayed());
        let delayed = history.and_then(|x| x.entries(context.module?, factor as usize, records));
        Self { delayed: delayed.map(Box::new), ..Self::new(rounding) }
    }

    /// Returns this rounding with other random draws, for a tensor's second product.
    pub fn redrawn(&self) -> Self {
        Self { rng: self.rng.after(1 << 61), ..self.clone() }
    }

    /// The rounding that storing a value in `dtype` does.
    pub fn to_dtype(dtype: DType) -> Self {
        Self::new(Format::of(dtype))
    }

    /// Tells the observers that this rounding is applied at `site`. Only if one of them asks is `before`
    /// called, for the values before rounding.
    pub fn report(&self, site: Site, before: impl Fn() -> Result<Tensor>) -> Result<()> {
        self.report_along(site, SumOver::Columns, before)
    }

    /// Does what [`Round::report`] does, for groups that run along the axis `summed`.
    pub fn report_along(
        &self,
        site: Site,
        summed: SumOver,
        before: impl Fn() -> Result<Tensor>,
    ) -> Result<()> {
        let measure = || self.stats_along(&before()?, summed);
        observer::try_notify(|observer| observer.on_rounding(site, &measure))
    }

    /// Rounds to nearest, even if `rounding` is stochastic. It takes no random draw.
    pub fn nearest(rounding: Rounding) -> Self {
        Self::new(Rounding { stochastic: false, ..rounding })
    }

    pub fn with(rounding: Rounding, rng: RoundingRng) -> Self {
        Self { rounding, rng, draw_offset: 0, delayed: None }
    }

    pub fn rounder(&self) -> Rounder {
        let Rounding { format, stochastic, .. } = self.rounding;
        Rounder { params: format.params(), stochastic: stochastic.into(), rng: self.rng }
    }

    fn job(&self, x: &Tensor) -> Result<Job> {
        let x = x.dense(x.dtype().min(DType::F32))?;
        let is_fitted = self.rounding.scaled && self.rounding.groups().is_none() && !x.is_empty();
        let ends = is_fitted.then(|| x.ends()).transpose()?;
        Ok(Job { x, rounder: self.rounder(), draw_offset: self.draw_offset, ends })
    }

    /// Rounds the floats in `x`, and stores them in `dtype`, which must be able to hold them. Any
    /// groups run along the last axis.
    pub fn apply(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.apply_along(x, SumOver::Columns, dtype)
    }

    /// Rounds `x` into FP32, as a factor of a product that sums over the axis `summed`.
    pub fn along(&self, x: &Tensor, summed: SumOver) -> Result<Tensor> {
        match x.strides() {
            _ if self.rounding.is_exact() => x.cast(DType::F32),
            // A transposed matrix is rounded as it is stored, which spares a copy.
            [.., 1, last] if *last != 1 && self.rounding.groups().is_some() => {
                let other = if summed == SumOver::Rows { SumOver::Columns } else { SumOver::Rows };
                let mut axes = Vec::from_iter(0..x.rank());
                axes.swap(x.rank() - 2, x.rank() - 1);
                let swapped = |x: &Tensor| x.view(x.layout.permute(&axes));
                Ok(swapped(&self.apply_along(&swapped(x), other, DType::F32)?))
            }
            _ => self.apply_along(x, summed, DType::F32),
        }
    }

    fn apply_along(&self, x: &Tensor, summed: SumOver, dtype: DType) -> Result<Tensor> {
        Ok(self.launch(x, summed, dtype)?.derived_from(x, || {
            let round = self.clone();
            move |x: &Tensor| round.launch(x, summed, dtype)
        }))
    }

    fn launch(&self, x: &Tensor, summed: SumOver, dtype: DType) -> Result<Tensor> {
        if self.rounding.stochastic && !x.is_cuda() {
            used_on_host();
        }
        if let Some(scaling) = self.rounding.groups().filter(|_| !x.is_empty()) {
            return Scaled::new(self, scaling, x, summed)?.apply(self, true, dtype);
        }
        let job = self.job(x)?;
        let out = x.empty_like(dtype)?;
        Kernel { name: "round_to", inputs: &[x], outputs: &[&out], flops: x.len() }
            .launch(|| cpu::round(&job, &out), |gpu| cuda::round(gpu, &job, &out))?;
        Ok(out)
    }

    /// Counts what [`Round::apply`] would do to `x`.
    pub fn stats(&self, x: &Tensor) -> Result<RoundingStats> {
        self.stats_along(x, SumOver::Columns)
    }

    fn stats_along(&self, x: &Tensor, summed: SumOver) -> Result<RoundingStats> {
        let job = match self.rounding.groups().filter(|_| !x.is_empty()) {
            Some(scaling) => {
                // Looking at a tensor must not enter it in the amax history.
                let mut round = self.clone();
                round.delayed.iter_mut().for_each(|delayed| delayed.seen = None);
                self.job(&Scaled::new(&round, scaling, x, summed)?.apply(
                    self,
                    false,
                    DType::F32,
                )?)
            }
            None => self.job(x),
        }?;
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
