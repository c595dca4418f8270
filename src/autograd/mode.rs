//! How the thread runs ops: its autocast precision, and whether it builds a graph and trains.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use super::Cast;
use crate::{DType, Format, Precision, Tensor, scoped};

#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub autocast: Option<Precision>,
    pub tracking: bool,
    pub training: bool,
    /// Whether this pass has run before, or will: in a recomputed closure, or in a rehearsal.
    pub replaying: bool,
    /// Whether this is inside `gradcheck`, where parameters read as F64 and buffers do not change.
    pub checking: bool,
    /// Whether FP32 matmuls round their inputs to TF32. Unlike autocast, it holds inside ops.
    pub tf32: bool,
    /// Whether this is the FP32 pass that another is measured against, in which nothing rounds.
    pub exact: bool,
    /// Whether ops here are part of another op, or of an update.
    pub inside: bool,
}

/// What an optimizer tells the forward pass, beside its precision.
#[derive(Clone, Default)]
pub(crate) struct Regime {
    /// The gradient that the loss will most likely get.
    pub loss_scale: Option<Tensor>,
    /// The parameters whose modules stay in FP32, if there are any.
    pub kept: Option<Arc<HashSet<u64>>>,
}

thread_local! {
    static MODE: RefCell<Mode> =
        const { RefCell::new(Mode { tracking: true, inside: false, ..Mode::PLAIN }) };
    static REGIME: RefCell<Regime> = RefCell::default();
}

impl Regime {
    pub fn current() -> Self {
        REGIME.with_borrow(Clone::clone)
    }

    pub fn during<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&REGIME, self, body).0
    }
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
        exact: false,
        inside: true,
    };

    pub fn current() -> Self {
        MODE.with_borrow(|mode| *mode)
    }

    pub fn during<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&MODE, self, body).0
    }

    /// This mode under autocast.
    fn at(self, precision: Precision) -> Self {
        let tf32 = precision.forward.format == Format::TF32 && !precision.is_simulated();
        Self { autocast: Some(precision), tf32, ..self }
    }

    /// The mode of an op of the module that has this parameter.
    pub fn of_module(self, owner: Option<u64>) -> Self {
        let kept =
            |id| REGIME.with_borrow(|all| all.kept.as_ref().is_some_and(|x| x.contains(&id)));
        if self.autocast.is_some() && owner.is_some_and(kept) {
            self.at(Precision::FP32)
        } else {
            self
        }
    }

    /// What `cast` makes of `dtype` in this mode. Integers and F64 are never cast.
    pub fn dtype(self, cast: Cast, dtype: DType) -> DType {
        match (cast, self.autocast) {
            _ if dtype.wide() != DType::F32 => dtype,
            (Cast::Autocast, Some(precision)) => precision.dtype(),
            (Cast::Autocast, None) if self.exact => DType::F32,
            (Cast::Widen, _) => DType::F32,
            _ => dtype,
        }
    }

    /// The result's dtype for an op that computes in FP32: under autocast it is not rounded.
    pub fn unrounded(self, dtype: DType) -> DType {
        if self.autocast.is_some() { self.dtype(Cast::Widen, dtype) } else { dtype }
    }
}

/// Runs `body` in mixed precision: matmuls and attention take their inputs as `precision` says, while
/// sums, norms and losses give FP32.
///
/// Scopes nest, so `autocast(Precision::FP32, …)` makes an FP32 island in a 16-bit model. For
/// training, use [`Optimizer::autocast`](crate::optim::Optimizer::autocast), which also scales the loss.
pub fn autocast<R>(precision: Precision, body: impl FnOnce() -> R) -> R {
    let mode = Mode::current();
    mode.at(if mode.exact { Precision::FP32 } else { precision }).during(body)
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
