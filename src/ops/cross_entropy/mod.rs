//! Cross entropy, fused with its softmax, so that no probabilities are stored.

mod classes;
mod composed;
mod cpu;
mod cuda;
mod head;

use self::classes::classes_last;
use super::{Reduction, require_float, rows_and_width};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::{Function, function};
use crate::tensor::observer::{self, Detail, Statistic};
use crate::{DType, Error, Result, Tensor};

const NAME: &str = "cross_entropy";

static DIVIDE_BY_COUNT: Function<2> =
    function!("per_counted", |total, count| total / count.max(1.0));

/// Computes the mean of −log softmax(`logits`)\[target\], for `logits` of `[…, classes]` and
/// integer `targets` of `[…]`.
///
/// Negative targets are ignored, and if all are, the loss is 0. The result is FP32, or F64 for F64.
/// Targets that are floats in the shape of the logits are soft: they give each class's probability.
///
/// PyTorch has the classes on axis 1. Logits that look laid out in that way are an error, which
/// [`CrossEntropy::class_axis`] cures.
///
/// ```
/// use halfstep::{DType, Device, Tensor, ops};
///
/// let logits = Tensor::zeros(&[2, 4], DType::F32, Device::Cpu)?;
/// let targets = Tensor::from_slice(&[3i64, -1], &[2], Device::Cpu)?; // The second is ignored.
/// assert!((ops::cross_entropy(&logits, &targets)?.item()? - 4f64.ln()).abs() < 1e-6);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().apply(logits, targets)
}

/// Computes the mean of −`log_probabilities`\[target\], which is [`cross_entropy`] without its
/// softmax. For the result of [`Tensor::log_softmax`] the two agree, so [`CrossEntropy`] has the
/// other settings.
pub fn nll_loss(log_probabilities: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let loss = CrossEntropy::new();
    let [logs, targets] = loss.checked("nll_loss", log_probabilities, targets)?;
    require_known_classes("nll_loss", &logs, &targets)?;
    loss.of_log_probabilities(&logs.to_dtype(logs.dtype().wide())?, &targets, None, None)
}

/// The settings of a [`cross_entropy`]: label smoothing, a z-loss, the classes' axis and the
/// reduction. It can also weigh the classes, or fuse an output head.
///
/// The unweighted mean for integer targets is fused with its softmax. The other forms are composed
/// of ops, and keep the probabilities in memory.
///
/// ```
/// use halfstep::ops::{self, CrossEntropy};
/// use halfstep::{Device, Tensor};
///
/// let x = Tensor::randn(&[6, 8], Device::Cpu)?;
/// let head = Tensor::randn(&[10, 8], Device::Cpu)?;
/// let targets = Tensor::arange(0..6, Device::Cpu)?;
/// let loss = CrossEntropy::new().smoothing(0.1);
/// let whole = loss.apply(&ops::linear(&x, &head, None)?, &targets)?;
/// // This holds the logits of only two rows at a time.
/// let chunked = loss.apply_linear(&x, &head, &targets, 2)?;
/// assert!((whole.item()? - chunked.item()?).abs() < 1e-4);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct CrossEntropy {
    smoothing: f64,
    z_loss: f64,
    class_axis: Option<isize>,
    reduction: Reduction,
}

impl CrossEntropy {
    /// Makes a loss with no smoothing and no z-loss.
    pub fn new() -> Self {
        Self::default()
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// Adds this multiple of log²Z to each row's loss, where Z is Σe^logit. It keeps the logits
    /// from drifting away from 0 together.
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self { z_loss, ..self }
    }

    /// Names the axis of the logits that has the classes, in place of the last. PyTorch's is 1, as in
    /// logits of `[batch, classes, height, width]` for targets of `[batch, height, width]`.
    pub fn class_axis(self, axis: isize) -> Self {
        Self { class_axis: Some(axis), ..self }
    }

    /// Sets what is done with the losses of the rows. [`Reduction::None`] gives them in the shape of
    /// the logits without their classes, with 0 for an ignored target.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Computes the loss, for `logits` and `targets` as [`cross_entropy`] takes them.
    pub fn apply(self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let [logits, targets] = &self.checked(NAME, logits, targets)?;
        if self.is_fused(targets) {
            return autograd::apply(CrossEntropyOp(self), &[logits, targets]);
        }
        require_known_classes(NAME, logits, targets)?;
        self.composed(logits, targets, None)
    }

    /// Computes the loss with a vector of `weights`, one for each class. As in PyTorch, the mean
    /// divides by the sum of the targets' weights, or by the number of rows if the targets are soft.
    ///
    /// ```
    /// use halfstep::ops::{CrossEntropy, Reduction};
    /// use halfstep::{DType, Device, Tensor};
    ///
    /// let logits = Tensor::zeros(&[2, 2], DType::F32, Device::Cpu)?;
    /// let targets = Tensor::arange(0..2, Device::Cpu)?;
    /// let weights = Tensor::from_slice(&[1.0f32, 3.0], &[2], Device::Cpu)?;
    /// let loss = CrossEntropy::new().reduction(Reduction::Sum);
    /// let total = loss.apply_weighted(&logits, &targets, &weights)?;
    /// assert!((total.item()? - 4.0 * 2f64.ln()).abs() < 1e-6);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn apply_weighted(
        self,
        logits: &Tensor,
        targets: &Tensor,
        weights: &Tensor,
    ) -> Result<Tensor> {
        let [logits, targets] = &self.checked(NAME, logits, targets)?;
        let classes = rows_and_width(NAME, logits)?[1];
        require!(
            weights.shape() == [classes] && weights.device() == logits.device(),
            NAME,
            "the weights {weights:?} are not one for each of {classes} classes on {}",
            logits.device()
        );
        require_known_classes(NAME, logits, targets)?;
        self.composed(logits, targets, Some(weights))
    }

    /// Whether the kernels of this folder can compute the loss.
    fn is_fused(self, targets: &Tensor) -> bool {
        self.reduction == Reduction::Mean && !targets.dtype().is_float()
    }

    /// Checks the settings and the shapes, and returns both tensors with the classes last.
    fn checked(self, op: &'static str, logits: &Tensor, targets: &Tensor) -> Result<[Tensor; 2]> {
        self.check()?;
        require_float(op, logits)?;
        classes_last(op, logits, targets, self.class_axis)
    }

    fn check(self) -> Result<()> {
        let Self { smoothing, z_loss, .. } = self;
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

/// The op for logits that all exist at once. `head.rs` has the op that makes them in chunks.
struct CrossEntropyOp(CrossEntropy);

/// The tensors and settings that the kernels of both passes read.
struct Problem<'a> {
    /// The logits are `[rows, classes]`, and their rows may be padded.
    logits: &'a Tensor,
    targets: &'a Tensor,
    /// This `[rows, 2]` tensor has each row's largest logit m, and 1/Σe^(logit − m).
    stats: &'a Tensor,
    loss: CrossEntropy,
}

impl Problem<'_> {
    fn rows(&self) -> usize {
        self.logits.shape()[0]
    }

    fn classes(&self) -> usize {
        self.logits.shape()[1]
    }

    /// Allocates `[2, rows]`, for each row's loss and for a 1 if the row counts.
    fn empty_terms(&self) -> Result<Tensor> {
        self.stats.new_empty(&[2, self.rows()], self.stats.dtype())
    }

    /// Fills `stats` and [`terms`](Self::empty_terms).
    fn forward(&self, terms: &Tensor) -> Result<()> {
        let &Self { logits, targets, stats, .. } = self;
        let flops = 4 * logits.len();
        Kernel { name: NAME, inputs: &[logits, targets], outputs: &[terms, stats], flops }.launch(
            || with_real!(stats.dtype(), cpu::forward(self, terms)),
            |gpu| cuda::launch(gpu, self, Some(terms), None, 0),
        )
    }

    /// Writes the gradient of each row's loss, times `row_scale`. `out` has the dtype of the
    /// logits.
    fn backward(&self, row_scale: &Tensor, out: &Tensor) -> Result<()> {
        let flops = 4 * out.len();
        Kernel { name: "cross_entropy_grad", inputs: &[self.logits], outputs: &[out], flops }
            .launch(
                || with_real!(row_scale.dtype(), cpu::backward(self, row_scale, out)),
                |gpu| cuda::launch(gpu, self, None, Some((row_scale, out)), 0),
            )
    }

    /// Runs both passes, and replaces the logits with their gradient. A GPU does that in one
    /// launch.
    fn forward_and_backward(&self, terms: &Tensor, row_scale: &Tensor) -> Result<()> {
        let &Self { logits, targets, stats, .. } = self;
        if !logits.is_cuda() {
            self.forward(terms)?;
            return self.backward(row_scale, logits);
        }
        let outputs = &[logits, terms, stats];
        Kernel { name: NAME, inputs: &[logits, targets], outputs, flops: 8 * logits.len() }.launch(
            || (),
            |gpu| {
                cuda::launch(
                    gpu,
                    self,
                    Some(terms),
                    Some((row_scale, logits)),
                    cuda::held_packs(gpu, self)?,
                )
            },
        )
    }

    /// Reports each row's log Z to the observers, under the name `op`. `stats` must be filled.
    fn report_log_z(&self, op: &'static str) -> Result<()> {
        if observer::wanted(Detail::Values) {
            let stats = self.stats.to_vec::<f64>()?;
            let targets = self.targets.to_vec::<i64>()?;
            let counted = stats.chunks(2).zip(targets).filter(|&(_, target)| target >= 0);
            let logs =
                Statistic::LogZ(counted.map(|(stats, _)| stats[0] - stats[1].ln()).collect());
            observer::notify(|observer| observer.on_statistic(op, &logs));
        }
        Ok(())
    }
}

/// Fails unless there is a target for each row of `x`, and each is less than `classes`.
fn require_targets(op: &'static str, x: &Tensor, targets: &Tensor, classes: usize) -> Result<()> {
    let fits = targets.shape() == &x.shape()[..x.rank() - 1];
    require!(fits, op, "the targets {targets:?} do not fit the rows of {x:?}");
    require!(!targets.dtype().is_float(), op, "targets must be integers, not {targets:?}");
    let Some((place, id)) = targets.first_outside(i64::MIN..=classes as i64 - 1)? else {
        return Ok(());
    };
    Err(Error::op(op, format!("target {id}, at place {place}, is past the {classes} classes")))
}

/// Fails unless the targets are soft, or each names a class on the last axis of `logits`.
fn require_known_classes(op: &'static str, logits: &Tensor, targets: &Tensor) -> Result<()> {
    if targets.dtype().is_float() {
        return Ok(());
    }
    require_targets(op, logits, targets, rows_and_width(op, logits)?[1])
}

impl Op for CrossEntropyOp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let logits = &inputs[0];
        let targets = &inputs[1];
        let [rows, classes] = rows_and_width(NAME, logits)?;
        require_targets(NAME, logits, targets, classes)?;
        let logits = &logits.reshaped(&[rows, classes])?.aligned()?;
        let targets = &targets.dense(DType::I64)?;
        let stats = &logits.new_empty(&[rows, 2], logits.dtype().wide())?;
        let problem = Problem { logits, targets, stats, loss: self.0 };
        let terms = problem.empty_terms()?;
        problem.forward(&terms)?;
        problem.report_log_z(NAME)?;
        let sums = terms.sum(1)?;
        let total = sums.select(0, 0)?;
        let count = sums.select(0, 1)?;
        context.save_all(&[logits, targets, stats, &count]);
        DIVIDE_BY_COUNT.to(total.dtype(), [&total, &count])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [logits, targets, stats, count] = context.saved_all()?;
        let logits = &logits.aligned()?;
        let row_scale = &DIVIDE_BY_COUNT.to(count.dtype(), [grad, count])?;
        let out = &Tensor::empty_aligned(logits.shape(), logits.dtype(), logits.device())?;
        Problem { logits, targets, stats, loss: self.0 }.backward(row_scale, out)?;
        Ok(vec![Some(out.reshaped(&context.inputs[0].shape)?), None])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let values = context.saved_all::<2>()?.map(Some);
        context.composed(grad, &values, |inputs| self.0.composed(&inputs[0], &inputs[1], None))
    }
}
