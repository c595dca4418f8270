//! Sums and means.

use super::{axes, linear_map};
use crate::autograd::Mode;
use crate::shape::{Dims, Layout};
use crate::tensor::reduce;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// The sum over `axes`, which the result drops. It accumulates in FP32 or wider. The result
    /// has this tensor's dtype, or FP32 under autocast, or I64 for integers.
    pub fn sum(&self, axes: &[isize]) -> Result<Self> {
        self.reduce("sum", self::axes("sum", self, axes)?, false)
    }

    /// The mean over `axes`, as [`Tensor::sum`] computes it. That of integers is FP32.
    pub fn mean(&self, axes: &[isize]) -> Result<Self> {
        self.reduce("mean", self::axes("mean", self, axes)?, true)
    }

    /// The sum of every element.
    pub fn sum_all(&self) -> Result<Self> {
        self.reduce("sum", (0..self.rank()).collect(), false)
    }

    /// The mean of every element.
    pub fn mean_all(&self) -> Result<Self> {
        self.reduce("mean", (0..self.rank()).collect(), true)
    }

    fn reduce(&self, name: &'static str, axes: Dims, mean: bool) -> Result<Self> {
        let dtype = match (self.dtype().is_float(), mean) {
            (true, _) => Mode::current().unrounded(self.dtype()),
            (false, true) => DType::F32,
            (false, false) => DType::I64,
        };
        let count: usize = axes.iter().map(|&axis| self.shape()[axis]).product();
        let divisor = if mean { count as f64 } else { 1.0 };
        let (mut kept, mut with_ones) = (Dims::new(), Dims::from_elem(1, self.rank()));
        for axis in (0..self.rank()).filter(|axis| !axes.contains(axis)) {
            kept.push(self.shape()[axis]);
            with_ones[axis] = self.shape()[axis];
        }
        let forward = move |x: &Self| {
            let total = reduce::sum(x, |axis| axes.contains(&axis), divisor, dtype)?;
            Ok(total.view(Layout::contiguous(&kept)))
        };
        linear_map(name, self, forward, move |grad, x| {
            let share = if mean { (grad / divisor)? } else { grad.clone() };
            share.cast(x.dtype)?.reshaped(&with_ones)?.broadcast_to(&x.shape)
        })
    }
}
