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

/// The axes of a reduction: one, several, or `..` for all. The result drops them, unless they come
/// through [`keep`].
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
    /// `None` for all.
    listed: Option<Vec<isize>>,
    kept: bool,
}

/// The same axes, left in the result with size 1: PyTorch's `keepdim`.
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

/// Axes, checked against a tensor.
#[derive(Clone)]
struct Reduction {
    axes: Dims,
    /// The tensor's shape with 1 for each of them, and with 1 for each of the others.
    kept: Dims,
    folded: Dims,
    result: Dims,
}

static ATTAINS: Function<2> =
    function!("attains", |x, end| truth(x == end || is_nan(x)), integers: truth(x == end));

impl Reduction {
    fn new(op: &'static str, x: &Tensor, given: impl Into<Axes>) -> Result<Self> {
        let (given, all) = (given.into(), || 0..x.rank());
        let axes =
            given.listed.map_or_else(|| Ok(all().collect()), |listed| axes(op, x, &listed))?;
        let sizes = |folded| {
            all()
                .map(|i| if axes.contains(&i) == folded { x.shape()[i] } else { 1 })
                .collect::<Dims>()
        };
        let (kept, folded) = (sizes(false), sizes(true));
        let result = all().filter(|i| given.kept || !axes.contains(i)).map(|i| kept[i]).collect();
        Ok(Self { axes, kept, folded, result })
    }

    fn count(&self) -> usize {
        self.folded.iter().product()
    }

    fn fold(&self, x: &Tensor, fold: ReduceOp, dtype: DType) -> Result<Tensor> {
        reduce(x, fold, |axis| self.axes.contains(&axis), dtype)
    }

    /// Numbers the places within the folded axes, in row-major order.
    fn places(&self, x: &Tensor) -> Result<Tensor> {
        Tensor::arange(0..self.count() as i64, x.device())?.reshaped(&self.folded)
    }

    /// The first place at which `x` attains its `extreme`.
    fn first(&self, x: &Tensor, extreme: &Tensor) -> Result<Tensor> {
        let count = i32::try_from(self.count()).unwrap_or(-1);
        require!(count >= 0, "argmax", "{x:?} has more than 2^31 - 1 places to choose from");
        let hits = ATTAINS.to(DType::U8, [x.into(), extreme.into()])?;
        self.fold(
            &hits.if_else(self.places(x)?.cast(DType::I32)?, count)?,
            ReduceOp::Min,
            DType::I64,
        )
    }

    fn sum(self, name: &'static str, x: &Tensor, divisor: Option<f64>) -> Result<Tensor> {
        let dtype = match (x.dtype().is_float(), divisor) {
            (true, _) => Context::unrounded(x.dtype()),
            (false, Some(_)) => DType::F32,
            (false, None) => DType::I64,
        };
        let kept = self.kept.clone();
        let forward = move |x: &Tensor| {
            self.fold(x, ReduceOp::Sum(divisor.unwrap_or(1.0)), dtype)?.reshaped(&self.result)
        };
        linear_map(name, x, forward, move |grad, x| {
            let share = divisor.map_or_else(|| Ok(grad.clone()), |divisor| grad / divisor)?;
            share.cast(x.dtype)?.reshaped(&kept)?.broadcast_to(&x.shape)
        })
    }
}

struct Extreme(ReduceOp, Reduction);

impl Op for Extreme {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let extreme = self.1.fold(&inputs[0], self.0, inputs[0].dtype())?;
        if context.tracks(0) {
            context.save(&self.1.first(&inputs[0], &extreme)?);
        }
        extreme.reshaped(&self.1.result)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let chosen = context.saved(0)?.eq(self.1.places(grad)?)?;
        Ok(vec![Some(chosen.if_else(grad.reshaped(&self.1.kept)?, 0)?)])
    }
}

/// Reductions over [`Axes`]. Those that sum do so in FP32 or wider. They give this tensor's dtype,
/// or FP32 under autocast.
impl Tensor {
    /// The sum. That of integers is I64.
    pub fn sum(&self, axes: impl Into<Axes>) -> Result<Self> {
        Reduction::new("sum", self, axes)?.sum("sum", self, None)
    }

    /// The mean. That of integers is FP32.
    pub fn mean(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("mean", self, axes)?;
        let count = reduction.count() as f64;
        reduction.sum("mean", self, Some(count))
    }

    /// The variance, divided by n − 1 as in PyTorch.
    pub fn var(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        let reduction = Reduction::new("var", self, axes.clone())?;
        let divisor = reduction.count().saturating_sub(1) as f64;
        widened("var", self, |x| {
            let centred = (x - x.mean(keep(axes))?)?;
            reduction.sum("var", &(&centred * &centred)?, Some(divisor))
        })
    }

    /// The Euclidean norm.
    pub fn norm(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("norm", self, axes)?;
        widened("norm", self, |x| NORM_ROOT.apply(&reduction.sum("norm", &(x * x)?, None)?))
    }

    /// log Σeˣ, without overflow.
    pub fn logsumexp(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        let shape = Reduction::new("logsumexp", self, axes.clone())?.result;
        widened("logsumexp", self, |x| {
            let peak = x.peak(keep(axes.clone()))?;
            (x - &peak)?.exp()?.sum(axes)?.log()? + peak.reshape(&shape)?
        })
    }

    /// The greatest element, or NaN if there is one. In a tie, the first gets the gradient.
    pub fn max(&self, axes: impl Into<Axes>) -> Result<Self> {
        autograd::apply(Extreme(ReduceOp::Max, Reduction::new("max", self, axes)?), &[self])
    }

    /// The least element, or NaN if there is one. In a tie, the first gets the gradient.
    pub fn min(&self, axes: impl Into<Axes>) -> Result<Self> {
        autograd::apply(Extreme(ReduceOp::Min, Reduction::new("min", self, axes)?), &[self])
    }

    /// The place of the first greatest element, as I64. Over several axes it counts in row-major
    /// order.
    pub fn argmax(&self, axes: impl Into<Axes>) -> Result<Self> {
        let reduction = Reduction::new("argmax", self, axes)?;
        let some = reduction.count() > 0 || reduction.kept.contains(&0);
        require!(some, "argmax", "{self:?} has no elements to compare");
        reduction
            .first(self, &reduction.fold(self, ReduceOp::Max, self.dtype())?)?
            .reshaped(&reduction.result)
    }

    /// What to subtract before exponentiating: the maximum, as a finite constant.
    pub(super) fn peak(&self, axes: Axes) -> Result<Self> {
        let most = if self.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        if self.is_empty() {
            self.detach().sum(axes)
        } else {
            self.detach().max(axes)?.clamp(-most, most)
        }
    }
}
