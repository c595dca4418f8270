//! Ops that rearrange or convert elements. A rearranged tensor shares its memory where strides
//! allow.

use super::{axes, axis, linear_map};
use crate::base::error::require;
use crate::base::shape::{self, Dims};
use crate::tensor::{Context, each, map};
use crate::{DType, Device, Error, Precision, Result, Tensor};

/// The size of the one axis that [`Tensor::reshape`] works out by itself, as −1 is in PyTorch.
pub const INFER: usize = usize::MAX;

/// Replaces an [`INFER`] in `shape` so that it has `len` elements. It returns `None` unless exactly
/// one shape does.
fn inferred(shape: &[usize], len: usize) -> Option<Dims> {
    let mut shape = Dims::from_slice(shape);
    if let Some(open) = shape.iter().position(|&size| size == INFER) {
        shape[open] = 1;
        shape[open] = len.checked_div(shape::count(&shape)?)?;
    }
    (shape::count(&shape)? == len).then_some(shape)
}

impl Tensor {
    /// Returns the same elements, in row-major order, in another shape. One size may be [`INFER`].
    ///
    /// ```
    /// use halfstep::{Device, Tensor, ops::INFER};
    ///
    /// let x = Tensor::arange(0..6, Device::Cpu)?.reshape(&[INFER, 3])?;
    /// assert_eq!(x.t()?.reshape(&[6])?.to_vec::<i64>()?, [0, 3, 1, 4, 2, 5]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let shape = inferred(shape, self.len()).ok_or_else(|| {
            let shape = format!("{shape:?}").replace(&INFER.to_string(), "INFER");
            Error::op("reshape", format!("{self:?} cannot take the shape {shape}"))
        })?;
        if *shape == *self.shape() {
            return Ok(self.clone());
        }
        linear_map("reshape", self, move |x| x.reshaped(&shape), |grad, x| grad.reshaped(&x.shape))
    }

    /// Merges the axes from `first` to the last into one.
    pub fn flatten(&self, first: isize) -> Result<Self> {
        let (kept, merged) = self.shape().split_at(axis("flatten", self, first)?);
        self.reshape(&[kept, &[merged.iter().product()]].concat())
    }

    /// Removes an axis of size 1.
    pub fn squeeze(&self, along: isize) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        require!(
            shape.remove(axis("squeeze", self, along)?) == 1,
            "squeeze",
            "axis {along} of {self:?} is not of size 1"
        );
        self.reshape(&shape)
    }

    /// Adds an axis of size 1, which is axis `at` of the result.
    pub fn unsqueeze(&self, at: isize) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        let rank = self.rank() as isize + 1;
        require!((-rank..rank).contains(&at), "unsqueeze", "{self:?} cannot get an axis {at}");
        shape.insert(at.rem_euclid(rank) as usize, 1);
        self.reshape(&shape)
    }

    /// Returns the same values, laid out in row-major order with no gaps. Only a kernel of your own
    /// needs this.
    pub fn contiguous(&self) -> Result<Self> {
        linear_map("contiguous", self, Self::to_contiguous, |grad, _| Ok(grad.clone()))
    }

    /// Reorders the axes, so that axis `i` of the result is axis `order[i]` of this tensor. As in
    /// every op, a negative axis counts from the end.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::randn(&[2, 3, 4], Device::Cpu)?;
    /// assert_eq!(x.permute(&[-1, 0, 1])?.shape(), [4, 2, 3]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn permute(&self, order: &[isize]) -> Result<Self> {
        require!(order.len() == self.rank(), "permute", "{order:?} is not an order for {self:?}");
        let order = axes("permute", self, order)?;
        let mut inverse: Dims = (0..order.len()).collect();
        inverse.sort_by_key(|&i| order[i]);
        linear_map(
            "permute",
            self,
            move |x| Ok(x.view(x.layout.permute(&order))),
            move |grad, _| Ok(grad.view(grad.layout.permute(&inverse))),
        )
    }

    /// Swaps two axes.
    pub fn transpose(&self, a: isize, b: isize) -> Result<Self> {
        let mut order: Vec<isize> = (0..self.rank() as isize).collect();
        order.swap(axis("transpose", self, a)?, axis("transpose", self, b)?);
        self.permute(&order)
    }

    /// Swaps the last two axes.
    pub fn t(&self) -> Result<Self> {
        self.transpose(-2, -1)
    }

    /// Returns `len` entries of an axis, from `start` on.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::arange(0..6, Device::Cpu)?.reshape(&[2, 3])?;
    /// assert_eq!(x.narrow(1, 1, 2)?.to_vec::<i64>()?, [1, 2, 4, 5]); // x[:, 1:3]
    /// assert_eq!(x.select(0, 1)?.to_vec::<i64>()?, [3, 4, 5]); // x[1]
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn narrow(&self, along: isize, start: usize, len: usize) -> Result<Self> {
        let axis = axis("narrow", self, along)?;
        let fits = start.checked_add(len).is_some_and(|end| end <= self.shape()[axis]);
        require!(fits, "narrow", "axis {along} of {self:?} has no {len} entries from {start} on");
        if len == self.shape()[axis] {
            return Ok(self.clone());
        }
        let part = move |x: &Self| x.view(x.layout.narrow(axis, start, len));
        linear_map(
            "narrow",
            self,
            move |x| Ok(part(x)),
            move |grad, x| {
                let whole = Self::zeros(&x.shape, x.dtype, grad.device())?;
                map::copy(grad, &part(&whole)).map(|()| whole)
            },
        )
    }

    /// Returns entry `index` of an axis, and drops that axis.
    pub fn select(&self, along: isize, index: usize) -> Result<Self> {
        let fits = index < self.shape()[axis("select", self, along)?];
        require!(fits, "select", "axis {along} of {self:?} has no entry {index}");
        self.narrow(along, index, 1)?.squeeze(along)
    }

    /// Cuts an axis into `N` equal parts.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let [q, k, v] = Tensor::randn(&[5, 12], Device::Cpu)?.chunk(-1)?;
    /// assert!([q, k, v].iter().all(|part| part.shape() == [5, 4]));
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn chunk<const N: usize>(&self, along: isize) -> Result<[Self; N]> {
        let len = self.shape()[axis("chunk", self, along)?];
        require!(len.is_multiple_of(N), "chunk", "axis {along} of {self:?} has no {N} equal parts");
        each(&std::array::from_fn(|i| i), |i| self.narrow(along, i * (len / N), len / N))
    }

    /// Repeats elements to fill `shape`, by NumPy's rule, without copying them.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let shape = Dims::from_slice(shape);
        let repeat = move |x: &Self| {
            let misfit = || Error::op("broadcast_to", format!("{x:?} cannot fill {shape:?}"));
            Ok(x.view(shape::count(&shape).and(x.layout.broadcast_to(&shape)).ok_or_else(misfit)?))
        };
        linear_map("broadcast_to", self, repeat, |grad, _| Ok(grad.clone()))
    }

    /// Lays copies of this tensor side by side, `counts[i]` of them along axis `i`. If there are more
    /// counts than axes, the first counts add axes.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::arange(0..2, Device::Cpu)?;
    /// assert_eq!(x.repeat(&[2])?.to_vec::<i64>()?, [0, 1, 0, 1]);
    /// assert_eq!(x.repeat(&[3, 1])?.shape(), [3, 2]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn repeat(&self, counts: &[usize]) -> Result<Self> {
        require!(counts.len() >= self.rank(), "repeat", "{counts:?} lacks an axis of {self:?}");
        let sizes = [&vec![1; counts.len() - self.rank()], self.shape()].concat();
        let single: Dims = sizes.iter().flat_map(|&size| [1, size]).collect();
        let copies: Dims = counts.iter().zip(&sizes).flat_map(|(&n, &size)| [n, size]).collect();
        require!(shape::count(&copies).is_some(), "repeat", "{counts:?} copies are too many");
        let merged: Dims = copies.chunks(2).map(|pair| pair[0] * pair[1]).collect();
        self.reshape(&single)?.broadcast_to(&copies)?.reshape(&merged)
    }

    /// Converts the elements to `dtype`. Floats round to nearest, and become infinite past the
    /// range of `dtype`. A float that becomes an integer is truncated toward zero and clamped.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        let is_reference = Context::read(|context| context.fp32_reference && !context.inside_op);
        let dtype = if is_reference && dtype.has_16_bits() { DType::F32 } else { dtype };
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        linear_map("to_dtype", self, move |x| x.cast(dtype), |grad, _| Ok(grad.clone()))
    }

    /// Rounds a model's residual stream to 16 bits, if the recipe of the
    /// [`autocast`](crate::autocast) scope [asks for that](crate::Precision::residual). The
    /// built-in models call it before each block.
    ///
    /// ```
    /// use halfstep::{DType, Device, Tensor, autocast};
    ///
    /// let x = Tensor::randn(&[2, 8], Device::Cpu)?;
    /// assert_eq!(autocast("bf16".parse()?, || x.to_residual())?.dtype(), DType::F32);
    /// assert_eq!(autocast("bf16+residual=bf16".parse()?, || x.to_residual())?.dtype(), DType::BF16);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn to_residual(&self) -> Result<Self> {
        match Context::read(|context| context.autocast)
            .map(Precision::residual_dtype)
            .transpose()?
        {
            Some(dtype) if dtype.has_16_bits() && self.dtype() == DType::F32 => {
                self.to_dtype(dtype)
            }
            _ => Ok(self.clone()),
        }
    }

    /// Copies the elements to `device`. Gradients flow back to this tensor's device.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let home = self.device();
        linear_map("to_device", self, move |x| x.moved(device), move |grad, _| grad.moved(home))
    }
}
