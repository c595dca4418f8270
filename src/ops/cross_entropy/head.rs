//! An output head together with its cross entropy, a chunk of rows at a time.
//!
//! Backward would need each chunk's logits again, at a third more work. So the forward pass
//! computes the gradients too, for the loss scale that it expects, and backward corrects them if
//! the loss gets another gradient.

use super::{CrossEntropy, PER_COUNTED, Rows, cuda, require_targets};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::ops::matmul::product::{Product, Then, matrix, operand};
use crate::ops::matmul::{require_alike, require_weight};
use crate::ops::{linear, rows_and_width};
use crate::tensor::Context;
use crate::tensor::observer::{self, Detail, Site};
use crate::tensor::round::Round;
use crate::{DType, Device, Phase, Precision, Result, Tensor};

const NAME: &str = "linear_cross_entropy";
/// With no loss scale to expect, each row's FP16 gradient, which is at most 1, is lifted by this.
const LIFT: f64 = 16384.0;

impl CrossEntropy {
    /// The loss of x·`weight`ᵀ, for `x` of `[…, width]` and `weight` of `[classes, width]`. The logits
    /// of at most `chunk` rows exist at once, and none are saved. A simulated precision takes them
    /// all at once, since it scales whole tensors.
    pub fn apply_linear(
        self,
        x: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        chunk: usize,
    ) -> Result<Tensor> {
        require_weight(NAME, x, weight)?;
        require!(chunk > 0, NAME, "a chunk cannot have 0 rows");
        let simulated = Context::current().autocast.is_some_and(Precision::is_simulated);
        if rows_and_width(NAME, x)?[0] <= chunk || simulated {
            return self.apply(&linear(x, weight, None)?, targets);
        }
        self.check()?;
        let expected = Context::current().loss_scale.filter(|scale| scale.device() == x.device());
        autograd::apply(Head { loss: self, chunk, expected }, &[x, weight, targets])
    }
}

struct Head {
    loss: CrossEntropy,
    chunk: usize,
    expected: Option<std::sync::Arc<Tensor>>,
}

impl Head {
    /// The sum of `losses`, `[1, rows]`. A GPU takes it at once, since each launch costs time.
    fn total(&self, losses: &Tensor) -> Result<Tensor> {
        if losses.device() != Device::Cpu {
            return losses.sum(..);
        }
        let rows = losses.len();
        let of_chunk = |start| losses.narrow(1, start, self.chunk.min(rows - start))?.sum(1);
        let totals = (0..rows).step_by(self.chunk).map(of_chunk).collect::<Result<Vec<_>>>()?;
        crate::ops::cat(&totals, 0)?.sum(..)
    }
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

        // These roundings are inside the op, so it shows them to the watcher itself.
        let note = |phase, tensor, dtype, before: &dyn Fn() -> Result<Tensor>| {
            Round::to_dtype(dtype).report(Site { phase, op: NAME, tensor }, before)
        };
        let terms = Tensor::empty(&[2, rows], wide, device)?;
        for start in (0..rows).step_by(self.chunk) {
            let len = self.chunk.min(rows - start);
            let (x, targets) = (&x.narrow(1, start, len)?, &targets.narrow(0, start, len)?);
            let logits = &Product::of(x, &weight.t()?).to(dtype)?.aligned()?;
            note(Phase::Forward, "logits", dtype, &|| Product::of(x, &weight.t()?).to(wide))?;
            let stats = &Tensor::empty(&[len, 2], wide, device)?;
            let job = Rows { logits: &logits.squeeze(0)?, targets, stats, loss: self.loss };
            let terms = &terms.narrow(1, start, len)?;
            if dx.is_some() || dweight.is_some() {
                note(Phase::Backward, "logit gradient", dtype, &|| {
                    job.forward(terms)?;
                    let out = Tensor::empty_aligned(job.logits.shape(), wide, device)?;
                    let logits = &job.logits.widened()?;
                    Rows { logits, ..job }.backward(share, &out).map(|()| out)
                })?;
                job.forward_and_backward(terms, share)?;
            } else {
                job.forward(terms)?;
            }
            job.note_normalisers(NAME)?;
            if let Some(dx) = &dx {
                note(Phase::Backward, "stream gradient", dx_dtype, &|| {
                    Product::of(logits, weight).to(wide)
                })?;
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
        let total = self.total(&terms.narrow(0, 0, 1)?)?;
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
                if as_expected {
                    return Ok(gradient);
                }
                // A GPU looks for itself, and corrects the saved gradient in place. The watcher has to
                // see the product before it is rounded, which gives the same bits.
                let in_place = gradient.device() != Device::Cpu
                    && gradient.dtype() == input.dtype
                    && gradient.layout.is_contiguous()
                    && !observer::wanted(Detail::Values);
                if in_place {
                    cuda::rescale(&gradient, &correction).map(|()| gradient)
                } else {
                    gradient * &correction
                }
            })
        };
        Ok(vec![corrected(0)?, corrected(1)?, None])
    }
}
