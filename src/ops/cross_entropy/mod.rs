//! Cross entropy, fused with its softmax, so that no probabilities are stored.

mod cpu;
mod cuda;

use super::{require_float, rows_and_width};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::{Function, function};
use crate::{DType, Error, Result, Tensor};

static PER_COUNTED: Function<2> = function!("per_counted", |total, count| total / count.max(1.0));

/// The mean of −log softmax(`logits`)\[target\], for `logits` of `[…, classes]` and integer
/// `targets` of `[…]`.
///
/// Negative targets are ignored, and if all are, the loss is 0. The result is FP32, or F64 for F64.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    cross_entropy_smoothed(logits, targets, 0.0)
}

/// [`cross_entropy`] with label smoothing: the share `smoothing` of each target is spread evenly over all classes.
pub fn cross_entropy_smoothed(logits: &Tensor, targets: &Tensor, smoothing: f64) -> Result<Tensor> {
    require!(
        (0.0..=1.0).contains(&smoothing),
        "cross_entropy",
        "the smoothing {smoothing} is not in [0, 1]"
    );
    autograd::apply(CrossEntropy { smoothing }, &[logits, targets])
}

struct CrossEntropy {
    smoothing: f64,
}

/// What both passes read.
struct Rows<'a> {
    /// `[rows, classes]`, whose rows may be padded.
    logits: &'a Tensor,
    targets: &'a Tensor,
    /// `[rows, 2]`: each row's largest logit m, and 1/Σe^(logit − m).
    stats: &'a Tensor,
    rows: usize,
    classes: usize,
    smoothing: f64,
}

impl Op for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (name, logits, targets) = (self.name(), &inputs[0], &inputs[1]);
        require_float(name, logits)?;
        let [rows, classes] = rows_and_width(name, logits)?;
        let fits = targets.shape() == &logits.shape()[..logits.rank() - 1];
        require!(fits, name, "the targets {targets:?} do not fit the logits {logits:?}");
        require!(!targets.dtype().is_float(), name, "targets must be integers, not {targets:?}");
        if let Some((place, id)) = targets.first_outside(i64::MIN..=classes as i64 - 1)? {
            let reason = format!("target {id}, at place {place}, is past the {classes} classes");
            return Err(Error::op(name, reason));
        }
        let (wide, device) = (logits.dtype().wide(), logits.device());
        let logits = &logits.reshaped(&[rows, classes])?.aligned()?;
        let (targets, stats) =
            (&targets.dense(DType::I64)?, &Tensor::empty(&[rows, 2], wide, device)?);
        // Each row's loss, and then 1 for each row that counts.
        let terms = &Tensor::empty(&[2, rows], wide, device)?;
        let (job, flops) = (
            Rows { logits, targets, stats, rows, classes, smoothing: self.smoothing },
            4 * logits.len(),
        );
        Kernel { name, inputs: &[logits, targets], outputs: &[terms, stats], flops }.launch(
            || with_real!(wide, cpu::forward(&job, terms)),
            |gpu| cuda::forward(gpu, &job, terms),
        )?;
        let sums = terms.sum(1)?;
        let (total, count) =
            (sums.narrow(0, 0, 1)?.reshape(&[])?, sums.narrow(0, 1, 1)?.reshape(&[])?);
        [logits, targets, stats, &count].into_iter().for_each(|tensor| context.save(tensor));
        PER_COUNTED.like(&total, [(&total).into(), (&count).into()])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [logits, targets, stats, count] = context.saved_all()?;
        let [rows, classes] = logits.dims()?;
        let share = &PER_COUNTED.like(count, [grad.into(), count.into()])?;
        let out = &Tensor::empty_aligned(logits.shape(), logits.dtype(), logits.device())?;
        let (job, flops) = (
            Rows { logits, targets, stats, rows, classes, smoothing: self.smoothing },
            4 * logits.len(),
        );
        Kernel { name: "cross_entropy_grad", inputs: &[logits], outputs: &[out], flops }.launch(
            || with_real!(share.dtype(), cpu::backward(&job, share, out)),
            |gpu| cuda::backward(gpu, &job, share, out),
        )?;
        Ok(vec![Some(out.reshaped(&context.inputs[0].shape)?), None])
    }
}
