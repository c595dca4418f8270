//! Cross entropy, fused with its softmax, so that no probabilities are stored.

mod cpu;
mod cuda;
mod head;

use super::{require_float, rows_and_width};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::{Function, function};
use crate::tensor::observer::{self, Detail, Statistic};
use crate::{DType, Device, Error, Result, Tensor};

const NAME: &str = "cross_entropy";

static PER_COUNTED: Function<2> = function!("per_counted", |total, count| total / count.max(1.0));

/// The mean of −log softmax(`logits`)\[target\], for `logits` of `[…, classes]` and integer
/// `targets` of `[…]`.
///
/// Negative targets are ignored, and if all are, the loss is 0. The result is FP32, or F64 for F64.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().apply(logits, targets)
}

/// [`cross_entropy`], and its settings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct CrossEntropy {
    smoothing: f64,
    z_loss: f64,
}

impl CrossEntropy {
    /// With no smoothing and no z-loss.
    pub fn new() -> Self {
        Self::default()
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// Adds this multiple of log²Z to each row's loss, where Z is Σe^logit. It keeps the logits from
    /// drifting away from 0 together.
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self { z_loss, ..self }
    }

    /// The loss of `logits`, as [`cross_entropy`] takes them.
    pub fn apply(self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.check()?;
        autograd::apply(Whole(self), &[logits, targets])
    }

    fn check(self) -> Result<()> {
        let Self { smoothing, z_loss } = self;
        require!(
            (0.0..=1.0).contains(&smoothing),
            NAME,
            "the smoothing {smoothing} is not in [0, 1]"
        );
        require!(
            z_loss >= 0.0 && (z_loss as f32).is_finite(),
            NAME,
            "the z-loss cannot be {z_loss}"
        );
        Ok(())
    }
}

/// The op on logits that all exist at once.
struct Whole(CrossEntropy);

/// What both passes read.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// `[rows, classes]`, whose rows may be padded.
    logits: &'a Tensor,
    targets: &'a Tensor,
    /// `[rows, 2]`: each row's largest logit m, and 1/Σe^(logit − m).
    stats: &'a Tensor,
    loss: CrossEntropy,
}

impl Rows<'_> {
    fn rows(&self) -> usize {
        self.logits.shape()[0]
    }

    fn classes(&self) -> usize {
        self.logits.shape()[1]
    }

    /// A place for each row's loss, and for a 1 if the row counts: `[2, rows]`.
    fn empty_terms(&self) -> Result<Tensor> {
        Tensor::empty(&[2, self.rows()], self.stats.dtype(), self.stats.device())
    }

    /// Fills `stats` and [`terms`](Self::empty_terms).
    fn forward(&self, terms: &Tensor) -> Result<()> {
        let &Self { logits, targets, stats, .. } = self;
        let (name, flops) = (NAME, 4 * logits.len());
        Kernel { name, inputs: &[logits, targets], outputs: &[terms, stats], flops }.launch(
            || with_real!(stats.dtype(), cpu::forward(self, terms)),
            |gpu| cuda::run(gpu, self, Some(terms), None),
        )
    }

    /// Writes the gradient of each row's loss, times `share`. `out` has the dtype of the logits.
    fn backward(&self, share: &Tensor, out: &Tensor) -> Result<()> {
        let (name, flops) = ("cross_entropy_grad", 4 * out.len());
        Kernel { name, inputs: &[self.logits], outputs: &[out], flops }.launch(
            || with_real!(share.dtype(), cpu::backward(self, share, out)),
            |gpu| cuda::run(gpu, self, None, Some((share, out))),
        )
    }

    /// Runs both passes, and replaces the logits with their gradient. A GPU takes one launch.
    fn forward_and_backward(&self, terms: &Tensor, share: &Tensor) -> Result<()> {
        let &Self { logits, targets, stats, .. } = self;
        if logits.device() == Device::Cpu {
            self.forward(terms)?;
            return self.backward(share, logits);
        }
        let (inputs, outputs) = (&[logits, targets], &[logits, terms, stats]);
        Kernel { name: NAME, inputs, outputs, flops: 8 * logits.len() }
            .launch(|| (), |gpu| cuda::run(gpu, self, Some(terms), Some((share, logits))))
    }

    /// Tells the watcher of each row's log Z, under the name `op`, once `stats` is filled.
    fn note_normalisers(&self, op: &'static str) -> Result<()> {
        if observer::wanted(Detail::Values) {
            let (stats, targets) = (self.stats.to_vec::<f64>()?, self.targets.to_vec::<i64>()?);
            let counted = stats.chunks(2).zip(targets).filter(|&(_, target)| target >= 0);
            let logs =
                Statistic::LogZ(counted.map(|(stats, _)| stats[0] - stats[1].ln()).collect());
            observer::notify(|observer| observer.on_statistic(op, &logs));
        }
        Ok(())
    }
}

/// Fails unless there is a target for each row of `x`, and none is past the classes.
fn require_targets(op: &'static str, x: &Tensor, targets: &Tensor, classes: usize) -> Result<()> {
    let fits = targets.shape() == &x.shape()[..x.rank() - 1];
    require!(fits, op, "the targets {targets:?} do not fit the rows of {x:?}");
    require!(!targets.dtype().is_float(), op, "targets must be integers, not {targets:?}");
    let Some((place, id)) = targets.first_outside(i64::MIN..=classes as i64 - 1)? else {
        return Ok(());
    };
    Err(Error::op(op, format!("target {id}, at place {place}, is past the {classes} classes")))
}

impl Op for Whole {
    fn name(&self) -> &'static str {
        NAME
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (name, logits, targets) = (self.name(), &inputs[0], &inputs[1]);
        require_float(name, logits)?;
        let [rows, classes] = rows_and_width(name, logits)?;
        require_targets(name, logits, targets, classes)?;
        let (logits, targets) =
            (&logits.reshaped(&[rows, classes])?.aligned()?, &targets.dense(DType::I64)?);
        let stats = &Tensor::empty(&[rows, 2], logits.dtype().wide(), logits.device())?;
        let job = Rows { logits, targets, stats, loss: self.0 };
        let terms = job.empty_terms()?;
        job.forward(&terms)?;
        job.note_normalisers(NAME)?;
        let sums = terms.sum(1)?;
        let (total, count) =
            (sums.narrow(0, 0, 1)?.reshape(&[])?, sums.narrow(0, 1, 1)?.reshape(&[])?);
        [logits, targets, stats, &count].into_iter().for_each(|tensor| context.save(tensor));
        PER_COUNTED.like(&total, [(&total).into(), (&count).into()])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [logits, targets, stats, count] = context.saved_all()?;
        let logits = &logits.aligned()?;
        let share = &PER_COUNTED.like(count, [grad.into(), count.into()])?;
        let out = &Tensor::empty_aligned(logits.shape(), logits.dtype(), logits.device())?;
        Rows { logits, targets, stats, loss: self.0 }.backward(share, out)?;
        Ok(vec![Some(out.reshaped(&context.inputs[0].shape)?), None])
    }
}
