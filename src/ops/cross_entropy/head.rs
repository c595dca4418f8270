//! An output head together with its cross entropy, a chunk of rows at a time.
//!
//! Backward would need each chunk's logits again, at a third more work. So the forward pass
//! computes the gradients too, for the loss scale that it expects, and backward corrects them if
//! the loss gets another gradient.

use super::{PER_COUNTED, Rows, cross_entropy, require_targets};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op, expected_gradient};
use crate::error::require;
use crate::ops::matmul::product::{Product, Then, matrix, operand};
use crate::ops::matmul::{require_alike, require_weight};
use crate::ops::{linear, rows_and_width};
use crate::{DType, Device, Result, Tensor};

const NAME: &str = "linear_cross_entropy";
/// With no loss scale to expect, each row's FP16 gradient, which is at most 1, is lifted by this.
const LIFT: f64 = 16384.0;

/// The [`cross_entropy`] of x·`weight`ᵀ, for `x` of `[…, width]` and `weight` of `[classes, width]`.
/// The logits of at most `chunk` rows exist at once, and none are saved.
pub fn linear_cross_entropy(
    x: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    chunk: usize,
) -> Result<Tensor> {
    require_weight(NAME, x, weight)?;
    require!(chunk > 0, NAME, "a chunk cannot have 0 rows");
    if rows_and_width(NAME, x)?[0] <= chunk {
        return cross_entropy(&linear(x, weight, None)?, targets);
    }
    let expected = expected_gradient().filter(|scale| scale.device() == x.device());
    autograd::apply(Head { chunk, expected }, &[x, weight, targets])
}

struct Head {
    chunk: usize,
    expected: Option<Tensor>,
}

impl Op for Head {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (x, weight, targets) = (&inputs[0], &inputs[1], &inputs[2]);
        require_alike(x, weight)?;
        let (dtype, wide, device) = (x.dtype(), x.dtype().wide(), x.device());
        require_targets(NAME, x, targets, weight.shape()[0])?;
        let (x, weight) = (&operand(&matrix(x, x.rank() - 1)?)?, &operand(&matrix(weight, 1)?)?);
        let (rows, targets) = (x.shape()[1], targets.dense(DType::I64)?.flatten(0)?);
        let count = &targets.ge(0)?.sum(..)?.cast(wide)?;
        let (share, dx_dtype) = match &self.expected {
            Some(scale) => {
                (PER_COUNTED.like(count, [(&scale.reshaped(&[])?).into(), count.into()])?, dtype)
            }
            None if dtype == DType::F16 => (Tensor::full(LIFT, &[], wide, device)?, wide),
            None => (PER_COUNTED.like(count, [1.0.into(), count.into()])?, dtype),
        };
        let share = &share;
        let wanted = |i: usize, like: &Tensor, dtype| {
            context
                .tracks(i)
                .then(|| Tensor::empty_aligned(like.shape(), dtype, device))
                .transpose()
        };
        let (dx, dweight) = (wanted(0, x, dx_dtype)?, wanted(1, weight, wide)?);

        let mut totals = Vec::new();
        for start in (0..rows).step_by(self.chunk) {
            let len = self.chunk.min(rows - start);
            let (x, targets) = (&x.narrow(1, start, len)?, &targets.narrow(0, start, len)?);
            let logits = &Product::of(x, &weight.t()?).to(dtype)?;
            let stats = &Tensor::empty(&[len, 2], wide, device)?;
            let job = Rows { logits: &logits.squeeze(0)?, targets, stats, smoothing: 0.0 };
            totals.push(job.forward()?.narrow(0, 0, 1)?);
            if dx.is_some() || dweight.is_some() {
                job.backward(share, job.logits)?;
            }
            if let Some(dx) = &dx {
                Product::of(logits, weight).write(&dx.narrow(1, start, len)?)?;
            }
            if let Some(sums) = &dweight {
                Product::of(&logits.t()?, x)
                    .then(Then::add((start > 0).then_some(sums)))
                    .write(sums)?;
            }
        }
        for gradient in [dx, dweight] {
            context.save_if(gradient.is_some(), gradient.as_ref().unwrap_or(count));
        }
        [count, share].into_iter().for_each(|tensor| context.save(tensor));
        let total = crate::ops::cat(&totals.iter().collect::<Vec<_>>(), 0)?.sum(..)?;
        PER_COUNTED.like(count, [(&total).into(), count.into()])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (count, share) = (context.saved(2)?, context.saved(3)?);
        let correction = (PER_COUNTED.like(count, [grad.into(), count.into()])? / share)?;
        // The CPU can look, and spare itself a pass.
        let as_expected = grad.device() == Device::Cpu && correction.item()? == 1.0;
        let corrected = |i| {
            context.gradient(i, |input| {
                let gradient = context.saved(i)?.reshaped(&input.shape)?;
                if as_expected { Ok(gradient) } else { gradient * &correction }
            })
        };
        Ok(vec![corrected(0)?, corrected(1)?, None])
    }
}
