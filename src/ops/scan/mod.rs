//! Running sums and products.

mod cpu;
mod cuda;

use super::{axis, linear_map, rows_and_width};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// These accumulate in FP32 or wider. The result has this tensor's dtype, or FP32 under autocast,
/// and is I64 for integers.
impl Tensor {
    /// Returns the sum of each element and all those before it along an axis.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::arange(1..5, Device::Cpu)?;
    /// assert_eq!(x.cumsum(0)?.to_vec::<i64>()?, [1, 3, 6, 10]);
    /// assert_eq!(x.cumprod(0)?.to_vec::<i64>()?, [1, 2, 6, 24]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn cumsum(&self, along: isize) -> Result<Self> {
        let scan = Scan::new(Combine::Sum, self, along)?;
        linear_map(
            "cumsum",
            self,
            move |x| scan.run(x),
            move |grad, _| grad.flip(along)?.cumsum(along)?.flip(along),
        )
    }

    /// Returns the product of each element and all those before it along an axis. Its gradient
    /// divides by nothing, and so is right where elements are 0.
    pub fn cumprod(&self, along: isize) -> Result<Self> {
        autograd::apply(Cumprod(Scan::new(Combine::Product, self, along)?), &[self])
    }
}

#[derive(Clone, Copy)]
enum Combine {
    Sum,
    Product,
}

impl Combine {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "cumsum",
            Self::Product => "cumprod",
        }
    }
}

#[derive(Clone, Copy)]
struct Scan {
    combine: Combine,
    along: isize,
    /// The dtype of the result.
    dtype: DType,
}

impl Scan {
    fn new(combine: Combine, x: &Tensor, along: isize) -> Result<Self> {
        axis(combine.name(), x, along)?;
        let dtype = if x.dtype().is_float() { Context::unrounded(x.dtype()) } else { DType::I64 };
        Ok(Self { combine, along, dtype })
    }

    /// Scans `x`, outside the graph.
    fn run(self, x: &Tensor) -> Result<Tensor> {
        let name = self.combine.name();
        let x = x.detach().transpose(self.along, -1)?;
        let matrix = &x.to_contiguous()?.reshaped(&rows_and_width(name, &x)?)?;
        let out = &matrix.empty_like(self.dtype)?;
        if matrix.is_cuda() {
            cuda::scan(self.combine, matrix, out)?;
        } else {
            Kernel { name, inputs: &[matrix], outputs: &[out], flops: out.len() }
                .launch(|| cpu::scan(self.combine, matrix, out), |_| Ok(()))?;
        }
        out.reshaped(x.shape())?.transpose(self.along, -1)
    }
}

struct Cumprod(Scan);

impl Cumprod {
    /// Computes the gradient at i, which is the product of the x before i, times
    /// `sums[i]` = `grad[i]` + `x[i + 1]`·`sums[i + 1]`. Each round doubles the number of terms
    /// that these sums have, so an axis of n entries takes log₂ n rounds.
    fn gradient(&self, grad: &Tensor, x: &Tensor) -> Result<Tensor> {
        let along = self.0.along;
        let len = x.shape()[axis(self.name(), x, along)?];
        if len < 2 {
            return Ok(grad.clone());
        }
        let ahead = |x: &Tensor, by| x.narrow(along, by, len - by)?.pad(along, [0, by], 0.0);
        let mut sums = grad.to_dtype(x.dtype())?;
        let mut factors = ahead(x, 1)?;
        for round in 0..len.next_power_of_two().ilog2() {
            sums = (&sums + &factors * ahead(&sums, 1 << round)?)?;
            factors = (&factors * ahead(&factors, 1 << round)?)?;
        }
        sums * x.narrow(along, 0, len - 1)?.pad(along, [1, 0], 1.0)?.cumprod(along)?
    }
}

impl Op for Cumprod {
    fn name(&self) -> &'static str {
        self.0.combine.name()
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        context.save(&inputs[0]);
        self.0.run(&inputs[0])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let x = context.saved(0)?;
        Ok(vec![Some(self.gradient(grad, &x.to_dtype(x.dtype().wide())?)?)])
    }
}
