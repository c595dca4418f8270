//! An output head fused with its cross entropy, which works on a chunk of rows at a time.
//!
//! The backward pass would have to compute each chunk's logits again, which is a third more work.
//! So the forward pass computes the gradients too, for the loss scale that it expects, and the
//! backward pass corrects them if the loss gets another gradient.

use super::{CrossEntropy, DIVIDE_BY_COUNT, Problem, cuda, require_targets};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::ops::matmul::layout::{matrix, operand};
use crate::ops::matmul::{Epilogue, Gemm, require_same_dtype, require_weight};
use crate::ops::{linear, rows_and_width};
use crate::tensor::Context;
use crate::tensor::map::Input;
use crate::tensor::observer::{self, Detail, Site};
use crate::tensor::round::Round;
use crate::{DType, Part, Phase, Precision, Result, Tensor};

const NAME: &str = "linear_cross_entropy";
/// If no loss scale is known, each row's FP16 gradient, which is at most 1, is multiplied by this
/// so that it does not underflow.
const FP16_ROW_SCALE: f64 = 16384.0;

impl CrossEntropy {
    /// Computes the loss of the logits x·`weight`ᵀ, for `x` of `[…, width]` and `weight` of
    /// `[classes, width]`. The logits of at most `chunk` rows exist at once, and none are saved. It runs
    /// as a model's [head](Part::Head). A recipe that simulates the head computes all the logits at
    /// once, since its scales may span them. So do soft targets, and any reduction but the mean.
    pub fn apply_linear(
        self,
        x: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        chunk: usize,
    ) -> Result<Tensor> {
        self.apply_in_chunks(x, weight, targets, chunk, chunk)
    }

    /// Does what [`apply_linear`](Self::apply_linear) does, but saves the logits of up to `unfused`
    /// rows, as a linear layer and a loss do.
    pub(crate) fn apply_in_chunks(
        self,
        x: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        chunk: usize,
        unfused: usize,
    ) -> Result<Tensor> {
        require_weight(NAME, x, weight)?;
        require!(chunk > 0, NAME, "a chunk cannot have 0 rows");
        let last = x.rank() as isize - 1;
        require!(
            self.class_axis.is_none_or(|axis| axis == -1 || axis == last),
            NAME,
            "a head puts the classes on the last axis, so class_axis cannot name another"
        );
        Part::Head.run(|| {
            let Context { autocast, loss_scale, .. } = Context::current();
            let is_chunked = rows_and_width(NAME, x)?[0] > unfused && self.is_fused(targets);
            if !is_chunked || autocast.is_some_and(Precision::is_simulated) {
                return self.class_axis(-1).apply(&linear(x, weight, None)?, targets);
            }
            self.check()?;
            let expected = loss_scale.filter(|scale| scale.device() == x.device());
            let op = LinearCrossEntropyOp { loss: self, chunk, expected };
            autograd::apply(op, &[x, weight, targets])
        })
    }
}

struct LinearCrossEntropyOp {
    loss: CrossEntropy,
    chunk: usize,
    /// The loss scale that is expected as the gradient of the loss.
    expected: Option<std::sync::Arc<Tensor>>,
}

impl LinearCrossEntropyOp {
    /// Sums `losses`, which is `[1, rows]`. The CPU sums chunk by chunk, and a GPU all at once,
    /// since each launch costs time.
    fn total(&self, losses: &Tensor) -> Result<Tensor> {
        if losses.is_cuda() {
            return losses.sum(..);
        }
        let rows = losses.len();
        let of_chunk = |start| losses.narrow(1, start, self.chunk.min(rows - start))?.sum(1);
        let totals = (0..rows).step_by(self.chunk).map(of_chunk).collect::<Result<Vec<_>>>()?;
        crate::ops::cat(&totals, 0)?.sum(..)
    }
}

impl Op for LinearCrossEntropyOp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let [x, weight, targets] = inputs else { unreachable!("three inputs") };
        require_same_dtype(x, weight)?;
        let dtype = x.dtype();
        let wide = dtype.wide();
        let device = x.device();
        require_targets(NAME, x, targets, weight.shape()[0])?;
        let x = &operand(&matrix(x, x.rank() - 1)?)?;
        let weight = &operand(&matrix(weight, 1)?)?;
        let rows = x.shape()[1];
        let targets = targets.dense(DType::I64)?.flatten(0)?;
        let count = &targets.ge(0)?.sum(..)?.cast(wide)?;
        let (row_scale, dx_dtype) = match &self.expected {
            Some(scale) => (DIVIDE_BY_COUNT.to(wide, [&scale.reshaped(&[])?, count])?, dtype),
            None if dtype == DType::F16 => (Tensor::full(FP16_ROW_SCALE, &[], wide, device)?, wide),
            None => (DIVIDE_BY_COUNT.to(wide, [Input::Number(1.0), count.into()])?, dtype),
        };
        let wanted = |i: usize, like: &Tensor, dtype| {
            context
                .tracks(i)
                .then(|| Tensor::empty_aligned(like.shape(), dtype, device))
                .transpose()
        };
        let dx = wanted(0, x, dx_dtype)?;
        let dweight = wanted(1, weight, wide)?;

        // These roundings happen inside the op, so it reports them to the observers itself.
        let report = |phase, tensor, dtype, before: &dyn Fn() -> Result<Tensor>| {
            Round::to_dtype(dtype).report(Site { phase, op: NAME, tensor }, before)
        };
        let terms = x.new_empty(&[2, rows], wide)?;
        for start in (0..rows).step_by(self.chunk) {
            let len = self.chunk.min(rows - start);
            let x = &x.narrow(1, start, len)?;
            let targets = &targets.narrow(0, start, len)?;
            let logits = &Gemm::new(x, &weight.t()?).run(dtype)?.aligned()?;
            report(Phase::Forward, "logits", dtype, &|| Gemm::new(x, &weight.t()?).run(wide))?;
            let stats = &x.new_empty(&[len, 2], wide)?;
            let problem = Problem { logits: &logits.squeeze(0)?, targets, stats, loss: self.loss };
            let terms = &terms.narrow(1, start, len)?;
            if dx.is_some() || dweight.is_some() {
                report(Phase::Backward, "logit gradient", dtype, &|| {
                    problem.forward(terms)?;
                    let out = Tensor::empty_aligned(problem.logits.shape(), wide, device)?;
                    let logits = &problem.logits.widened()?;
                    Problem { logits, ..problem }.backward(&row_scale, &out).map(|()| out)
                })?;
                problem.forward_and_backward(terms, &row_scale)?;
            } else {
                problem.forward(terms)?;
            }
            problem.report_log_z(NAME)?;
            if let Some(dx) = &dx {
                report(Phase::Backward, "stream gradient", dx_dtype, &|| {
                    Gemm::new(logits, weight).run(wide)
                })?;
                Gemm::new(logits, weight).write(&dx.narrow(1, start, len)?)?;
            }
            if let Some(sums) = &dweight {
                let epilogue = Epilogue::add((start > 0).then_some(sums));
                Gemm { epilogue, ..Gemm::new(&logits.t()?, x) }.write(sums)?;
            }
        }
        for gradient in [dx, dweight] {
            context.save_if(gradient.is_some(), gradient.as_ref().unwrap_or(count));
        }
        context.save_all(&[count, &row_scale]);
        // Only a second derivative reads these.
        context.save_all(&[&inputs[0], &inputs[1], &targets]);
        let total = self.total(&terms.narrow(0, 0, 1)?)?;
        DIVIDE_BY_COUNT.to(wide, [&total, count])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let count = context.saved(2)?;
        let row_scale = context.saved(3)?;
        let correction = (DIVIDE_BY_COUNT.to(count.dtype(), [grad, count])? / row_scale)?;
        // The CPU can read the correction without waiting, and skips a pass if it is 1.
        let as_expected = !grad.is_cuda() && correction.item()? == 1.0;
        let corrected = |i| {
            context.gradient(i, |input| {
                let gradient = context.saved(i)?.reshaped(&input.shape)?;
                if as_expected {
                    return Ok(gradient);
                }
                // On a GPU the kernel tests the correction, and scales the saved gradient in place.
                // The watcher has to see the product before it is rounded, so it takes the other
                // path, which gives the same bits.
                let in_place = gradient.is_cuda()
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

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let values = [context.saved(4)?, context.saved(5)?, context.saved(6)?].map(Some);
        context.composed(grad, &values, |inputs| {
            self.loss.composed(&linear(&inputs[0], &inputs[1], None)?, &inputs[2], None)
        })
    }
}
