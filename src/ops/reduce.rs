//! Reductions over any axes.

use std::ops::RangeFull;

use super::arithmetic::NORM_ROOT;
use super::compare::truth;
use super::{axes, linear_map, widened};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::device::math::is_nan;
use crate::tensor::Context;
use crate::tensor::map::{Function, function};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

/// The axes of a reduction: one axis, an array of them, or `..` for all. The result drops these
/// axes, unless they are wrapped in [`keep`].
///
/// ```
/// use halfstep::{Device, Tensor, ops::keep};
///
/// let x = Tensor::rand(&[2, 3, 4], Device::Cpu)?;
/// assert_eq!(x.sum(-1)?.shape(), [2, 3]);
/// assert_eq!(x.mean(keep([0, 2]))?.shape(), [1, 3, 1]);
/// assert!(x.max(..)?.item()? < 1.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Axes {
    /// The axes that were listed, or `None` for all.
    listed: Option<Vec<isize>>,
    kept: bool,
}

/// Leaves the reduced `axes` in the result with size 1, as PyTorch's `keepdim` does.
pub fn keep(axes: impl Into<Axes>) -> Axes {
    Axes { kept: true, ..axes.into() }
}

impl From<&[isize]> for Axes {
    fn from(axes: &[isize]) -> Self {
        Self { listed: Some(axes.into()), kept: false }
    }
}

impl<const N: usize> From<[isize; N]> for Axes {
    fn from(axes: [isize; N]) -> Self {
        axes[..].into()
    }
}

impl From<isize> for Axes {
    fn from(axis: isize) -> Self {
        [axis].into()
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { listed: None, kept: false }
    }
}

/// The axes of a reduction after they were checked against a tensor, with the shapes that follow.
struct Reduction {
    /// The name of the op.
    name: &'static str,
    axes: Dims,
    /// The tensor's shape with 1 for each reduced axis.
    kept: Dims,
    /// The tensor's shape with 1 for each axis that is not reduced.
    reduced: Dims,
    result: Dims,
}

static ATTAINS: Function<2> =
    function!("attains", |x, end| truth(x == end || is_nan(x)), integers: truth(x == end));

impl Reduction {
    fn new(op: &'static str, x: &Tensor, given: impl Into<Axes>) -> Result<Self> {
        let given = given.into();
        let all = || 0..x.rank();
        let axes =
            given.listed.map_or_else(|| Ok(all().collect()), |listed| axes(op, x, &listed))?;
        let sizes = |reduced| {
            all()
                .map(|i| if axes.contains(&i) == reduced { x.shape()[i] } else { 1 })
                .collect::<Dims>()
        };
        let kept = sizes(false);
        let result = all().filter(|i| given.kept || !axes.contains(i)).map(|i| kept[i]).collect();
        Ok(Self { name: op, reduced: sizes(true), axes, kept, result })
    }

    fn count(&self) -> usize {
        self.reduced.iter().product()
    }

    fn reduce(&self, x: &Tensor, op: ReduceOp, dtype: DType) -> Result<Tensor> {
        reduce(x, op, |axis| self.axes.contains(&axis), dtype)
    }

    /// Numbers the positions within the reduced axes, in row-major order.
    fn indices(&self, x: &Tensor) -> Result<Tensor> {
        Tensor::arange(0..self.count() as i64, x.device())?.reshaped(&self.reduced)
    }

    /// Returns the first index at which `x` equals `extreme`.
    fn first(&self, x: &Tensor, extreme: &Tensor) -> Result<Tensor> {
        let count = i32::try_from(self.count()).unwrap_or(-1);
        require!(count >= 0, "argmax", "{x:?} has more than 2^31 - 1 places to choose from");
        let hits = ATTAINS.to(DType::U8, [x, extreme])?;
        self.reduce(
            &hits.if_else(self.indices(x)?.cast(DType::I32)?, count)?,
            ReduceOp::Min,
            DType::I64,
        )
    }

    /// Returns the index of the first maximum or minimum, in the shape of the result.
    fn index_of(&self, x: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let some = self.count() > 0 || self.kept.contains(&0);
        require!(some, self.name, "{x:?} has no elements to compare");
        let x = &x.gathered()?;
        let first = self.first(x, &self.reduce(x, op, x.dtype())?)?;
        first.known_below(self.count()).reshaped(&self.result)
    }

    fn sum(self, x: &Tensor, divisor: Option<f64>) -> Result<Tensor> {
        let dtype = match (x.dtype().is_float(), divisor) {
            (true, _) => Context::unrounded(x.dtype()),
            (false, Some(_)) => DType::F32,
            (false, None) => DType::I64,
        };
        let name = self.name;
        let kept = self.kept.clone();
        let forward = move |x: &Tensor| {
            self.reduce(x, ReduceOp::Sum(divisor.unwrap_or(1.0)), dtype)?.reshaped(&self.result)
        };
        linear_map(name, x, forward, move |grad, x| {
            let share = divisor.map_or_else(|| Ok(grad.clone()), |divisor| grad / divisor)?;
            share.cast(x.dtype)?.reshaped(&kept)?.broadcast_to(&x.shape)
        })
    }
}

/// The op of `max` and `min`.
struct MinMax {
    op: ReduceOp,
    reduction: Reduction,
}

impl Op for MinMax {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let x = &inputs[0];
        let extreme = self.reduction.reduce(x, self.op, x.dtype())?;
        if context.tracks(0) {
            context.save(&self.reduction.first(x, &extreme)?);
        }
        extreme.reshaped(&self.reduction.result)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let chosen = context.saved(0)?.eq(self.reduction.indices(grad)?)?;
        Ok(vec![Some(chosen.if_else(grad.reshape(&self.reduction.kept)?, 0)?)])
    }
}

/// Reductions over [`Axes`]. Sums are accumulated in FP32 or wider, and the result has this
/// tensor's dtype, or FP32 under autocast.
impl Tensor {
    /// Returns the sum. The sum of integers is I64.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::arange(0..6, Device::Cpu)?.reshape(&[2, 3])?;
    /// assert_eq!(x.sum(0)?.to_vec::<i64>()?, [3, 5, 7]);
    /// assert_eq!(x.sum(..)?.item()?, 15.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn sum(&self, axes: impl Into<Axes>) -> Result<Self> {
        Reduction::new("sum", self, axes)?.sum(self, None)
    }

    /// Returns the mean. The mean of integers is FP32.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::arange(0..4, Device::Cpu)?.reshape(&[2, 2])?;
    /// assert_eq!(x.mean(-1)?.to_vec::<f32>()?, [0.5, 2.5]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn mean(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("mean", self, axes)?;
        let count = reduction.count() as f64;
        reduction.sum(self, Some(count))
    }

    /// Returns the unbiased variance, which divides by n − 1 as PyTorch's does.
    pub fn var(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        let reduction = Reduction::new("var", self, axes.clone())?;
        let divisor = reduction.count().saturating_sub(1) as f64;
        widened("var", self, |x| {
            let centered = (x - x.mean(keep(axes))?)?;
            reduction.sum(&(&centered * &centered)?, Some(divisor))
        })
    }

    /// Returns the Euclidean norm.
    pub fn norm(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("norm", self, axes)?;
        widened("norm", self, |x| NORM_ROOT.apply(&reduction.sum(&(x * x)?, None)?))
    }

    /// Computes log Σeˣ without overflow.
    pub fn logsumexp(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        let shape = Reduction::new("logsumexp", self, axes.clone())?.result;
        widened("logsumexp", self, |x| {
            let max = x.finite_max(keep(axes.clone()))?;
            (x - &max)?.exp()?.sum(axes)?.log()? + max.reshape(&shape)?
        })
    }

    /// Returns the greatest element, or NaN if any element is NaN. In a tie, the first gets the
    /// gradient.
    pub fn max(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("max", self, axes)?;
        autograd::apply(MinMax { op: ReduceOp::Max, reduction }, &[self])
    }

    /// Returns the least element, or NaN if any element is NaN. In a tie, the first gets the
    /// gradient.
    pub fn min(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("min", self, axes)?;
        autograd::apply(MinMax { op: ReduceOp::Min, reduction }, &[self])
    }

    /// Returns the index of the first greatest element, as I64. Over several axes, the index counts
    /// in row-major order.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let logits = Tensor::from_slice(&[0.1f32, 0.7, 0.2, 0.9, 0.0, 0.9], &[2, 3], Device::Cpu)?;
    /// assert_eq!(logits.argmax(-1)?.to_vec::<i64>()?, [1, 0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn argmax(&self, axes: impl Into<Axes>) -> Result<Self> {
        Reduction::new("argmax", self, axes)?.index_of(self, ReduceOp::Max)
    }

    /// Does what [`Tensor::argmax`] does, for the first least element.
    pub fn argmin(&self, axes: impl Into<Axes>) -> Result<Self> {
        Reduction::new("argmin", self, axes)?.index_of(self, ReduceOp::Min)
    }

    /// Sums a mask, for the op named `op`.
    pub(super) fn count(&self, op: &'static str, axes: impl Into<Axes>) -> Result<Self> {
        Reduction::new(op, self, axes)?.sum(self, None)
    }

    /// Returns the maximum as a finite constant, which is what to subtract before exponentiating.
    pub(super) fn finite_max(&self, axes: Axes) -> Result<Self> {
        let most = if self.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        if self.is_empty() {
            self.detach().sum(axes)
        } else {
            self.detach().max(axes)?.clamp(-most, most)
        }
    }
}
