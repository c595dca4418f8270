//! How the thread runs ops: its autocast precision, and whether it builds a graph and trains.

use std::cell::RefCell;

use super::Cast;
use crate::{DType, Precision, Tensor, scoped};

#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub autocast: Option<Precision>,
    pub tracking: bool,
    pub training: bool,
    /// Whether this is the second run of a recomputed closure.
    pub replaying: bool,
    /// Whether this is inside `gradcheck`, where parameters read as F64 and buffers do not change.
    pub checking: bool,
    /// Whether FP32 matmuls round their inputs to TF32. Unlike autocast, it holds inside ops.
    pub tf32: bool,
}

thread_local! {
    static MODE: RefCell<Mode> = const { RefCell::new(Mode { tracking: true, ..Mode::PLAIN }) };
    static EXPECTED: RefCell<Option<Tensor>> = RefCell::default();
}

/// Runs a forward pass whose loss will most likely get this gradient, which is the loss scale.
pub(crate) fn expecting<R>(gradient: Option<Tensor>, body: impl FnOnce() -> R) -> R {
    scoped::with(&EXPECTED, gradient, body).0
}

pub(crate) fn expected_gradient() -> Option<Tensor> {
    EXPECTED.with_borrow(Clone::clone)
}

impl Mode {
    /// No casts and no graph: the mode inside an op.
    pub const PLAIN: Self = Self {
        autocast: None,
        tracking: false,
        training: true,
        replaying: false,
        checking: false,
        tf32: false,
    };

    pub fn current() -> Self {
        MODE.with_borrow(|mode| *mode)
    }

    pub fn during<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&MODE, self, body).0
    }

    /// What `cast` makes of `dtype` in this mode. Integers and F64 are never cast.
    pub fn dtype(self, cast: Cast, dtype: DType) -> DType {
        match (cast, self.autocast) {
            _ if dtype.wide() != DType::F32 => dtype,
            (Cast::Autocast, Some(precision)) => precision.dtype(),
            (Cast::Widen, _) => DType::F32,
            _ => dtype,
        }
    }

    /// The result's dtype for an op that computes in FP32: under autocast it is not rounded.
    pub fn unrounded(self, dtype: DType) -> DType {
        if self.autocast.is_some() { self.dtype(Cast::Widen, dtype) } else { dtype }
    }
}

/// Runs `body` in mixed precision: matmuls and attention take their inputs in `precision`, while
/// sums, norms and losses give FP32.
///
/// Scopes nest, so `autocast(Precision::Fp32, …)` makes an FP32 island in a 16-bit model. For
/// training, use [`Optimizer::autocast`](crate::optim::Optimizer::autocast), which also scales the loss.
pub fn autocast<R>(precision: Precision, body: impl FnOnce() -> R) -> R {
    Mode { autocast: Some(precision), tf32: precision == Precision::Tf32, ..Mode::current() }
        .during(body)
}

/// Runs `body` without building a graph, so that nothing is saved for a backward pass.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    Mode { tracking: false, ..Mode::current() }.during(body)
}

/// Runs `body` as a trained model runs: dropout does nothing, and batch norm uses its running
/// statistics. Outside it, layers train. Gradients still flow, unless [`no_grad`] stops them.
///
/// ```
/// use halfstep::{DType, Device, Tensor, eval_mode};
///
/// let x = Tensor::ones(&[3], DType::F32, Device::Cpu)?;
/// assert_eq!(eval_mode(|| x.dropout(0.9))?.to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn eval_mode<R>(body: impl FnOnce() -> R) -> R {
    Mode { training: false, ..Mode::current() }.during(body)
}
