//! The context in which a thread runs ops: its precision, its modes and its random stream.
//!
//! All the ambient state that can change a result is in this one struct. Code that runs a pass a
//! second time, as recomputation and the lab do, saves the context and [replays](Context::replay) it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::round::history::AmaxHistory;
use super::{Tensor, kept};
use crate::base::random::RngState;
use crate::base::scoped::{self, OnDrop};
use crate::{DType, Format, Part, Precision};

/// The part of a training step in which a kernel runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// A batch is being fetched, inside [`loading`](crate::data::loading).
    Data,
    /// The forward pass, and anything outside the other phases.
    #[default]
    Forward,
    /// The backward pass.
    Backward,
    /// A forward pass that [`recompute`](crate::recompute) repeats.
    Recompute,
    /// The optimizer's step.
    Optimizer,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The dtype in which an op takes an input. Integers and F64 are never cast.
///
/// The cast is part of the op, so that the gradient of an FP32 weight need not be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// The op takes the input as it is.
    Keep,
    /// Inside an autocast scope, the op takes the input in that scope's precision.
    Autocast,
    /// The op takes a 16-bit input in FP32.
    Widen,
}

/// How this thread runs ops. To change it for a call, write
/// `Context { no_grad: true, ..Context::current() }.enter(…)`.
#[derive(Clone, Default)]
pub(crate) struct Context {
    /// The precision of the innermost [`autocast`] scope. It is `None` inside an op.
    pub autocast: Option<Precision>,
    /// Whether FP32 matmuls round their inputs to TF32. Unlike `autocast`, this holds inside ops.
    pub tf32: bool,
    /// The ids of the parameters whose modules stay in FP32 under autocast, if there are any.
    pub kept_in_fp32: Option<Arc<HashSet<u64>>>,
    /// The loss scale that the optimizer will most likely use as the gradient of the loss.
    pub loss_scale: Option<Arc<Tensor>>,
    /// The past amax of each matrix's tensors, if the optimizer's recipe has delayed scales.
    pub amax_history: Option<Arc<AmaxHistory>>,
    /// The parameters that stand for others. Only `autograd::redirect` knows the type.
    pub redirects: Option<Arc<dyn Any + Send + Sync>>,
    /// Whether ops stay out of the graph, as they do inside [`no_grad`].
    pub no_grad: bool,
    /// Whether layers behave as in a trained model, as they do inside [`eval_mode`].
    pub eval_mode: bool,
    pub phase: Phase,
    /// The module of the running op, or else of the innermost module scope. A module is known by the
    /// id of one of its parameters.
    pub module: Option<u64>,
    /// Whether a GPU must use the portable kernels even though it has its own.
    pub portable_kernels: bool,
    /// Whether this pass is an extra one, which must not update buffers or weights.
    pub replaying: bool,
    /// Whether this is inside `gradcheck`, where parameters read as F64 and buffers do not change.
    pub gradcheck: bool,
    /// Whether this is the FP32 pass that another is measured against, in which nothing is rounded.
    pub fp32_reference: bool,
    /// Whether kernels write FP32 where they were asked for 16 bits, which shows a result unrounded.
    pub widen_outputs: bool,
    /// Whether ops are called by another op or by the optimizer, and not by the user's model.
    pub inside_op: bool,
    /// The name of the op whose backward pass is being recorded, for a second derivative.
    pub differentiating: Option<&'static str>,
    /// Whether this is inside a closure of `Sequential::map`, whose parameters no module lists.
    pub in_closure: bool,
    /// Whether each new parameter is split among the ranks, as inside `nn::shard_weights`.
    pub shards_weights: bool,
    /// Whether the tuner is timing kernels, which must then not be tuned in turn.
    pub tuning: bool,
    pub rng: RngState,
    /// While a CUDA graph is recorded, this is the device address of two numbers, so that each replay
    /// draws new values. Dropout adds the first to its draw, and stochastic rounding the second.
    /// Otherwise the address is 0.
    pub rng_offset_address: u64,
}

thread_local!(static CONTEXT: RefCell<Context> = RefCell::default());

impl Context {
    pub fn current() -> Self {
        Self::read(Self::clone)
    }

    /// Reads from the current context without cloning it.
    pub fn read<R>(read: impl FnOnce(&Self) -> R) -> R {
        CONTEXT.with_borrow(read)
    }

    /// Changes this thread's random state, which is the only field that outlasts a scope.
    pub fn update_rng<R>(update: impl FnOnce(&mut RngState) -> R) -> R {
        CONTEXT.with_borrow_mut(|context| update(&mut context.rng))
    }

    /// Runs `body` in this context. The thread's random stream carries on through it.
    pub fn enter<R>(mut self, body: impl FnOnce() -> R) -> R {
        let mut swap = || {
            CONTEXT.with_borrow_mut(|current| {
                self.rng = current.rng;
                std::mem::swap(current, &mut self);
            })
        };
        swap();
        let _restore = OnDrop(swap);
        body()
    }

    /// Runs `body` in this context and from its random state, so that `body` draws what was drawn
    /// when the context was saved. The thread's own random stream does not move.
    pub fn replay<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&CONTEXT, self, body).0
    }

    /// The context for the framework's own arithmetic on tensors, which has no casts and no graph.
    pub fn internal() -> Self {
        Self {
            autocast: None,
            tf32: false,
            no_grad: true,
            eval_mode: false,
            replaying: false,
            gradcheck: false,
            fp32_reference: false,
            inside_op: true,
            ..Self::current()
        }
    }

    fn with_autocast(self, precision: Precision) -> Self {
        let tf32 = precision.forward.format == Format::TF32 && !precision.is_simulated();
        Self { autocast: Some(precision), tf32, ..self }
    }

    /// Whether the module of the parameter with this id stays in FP32.
    pub fn is_kept_in_fp32(&self, parameter: u64) -> bool {
        self.kept_in_fp32.as_ref().is_some_and(|kept| kept.contains(&parameter))
            || kept::status(parameter) == Some(true)
    }

    /// Whether any module stays in FP32 in the model that has the parameter with this id.
    pub fn keeps_any_beside(&self, parameter: u64) -> bool {
        self.kept_in_fp32.is_some() || kept::status(parameter).is_some()
    }

    /// The context of an op on `inputs`. The op belongs to the module of the parameter that it reads,
    /// or else to the innermost module scope, or else to the module of its first input that has one.
    /// If that module is kept in FP32, so is the op.
    pub fn for_op(inputs: &[&Tensor]) -> Self {
        let mut context = Self::current();
        let of_parameter = inputs.iter().find_map(|x| x.owner());
        context.module =
            of_parameter.or(context.module).or_else(|| inputs.iter().find_map(|x| x.module));
        let is_kept = |id| context.is_kept_in_fp32(id);
        if context.autocast.is_some() && context.module.is_some_and(is_kept) {
            return context.with_autocast(Precision::FP32);
        }
        context
    }

    /// The dtype that `cast` gives an input of `dtype`. Integers and F64 are never cast.
    pub fn dtype(&self, cast: Cast, dtype: DType) -> DType {
        match (cast, self.autocast) {
            _ if dtype.wide() != DType::F32 => dtype,
            (Cast::Autocast, Some(precision)) => precision.dtype(),
            (Cast::Autocast, None) if self.fp32_reference => DType::F32,
            (Cast::Widen, _) => DType::F32,
            _ => dtype,
        }
    }

    /// The result's dtype for an op that computes in FP32. Under autocast the result is not rounded.
    pub fn unrounded(dtype: DType) -> DType {
        Self::read(|context| context.autocast.map_or(dtype, |_| context.dtype(Cast::Widen, dtype)))
    }
}

/// Runs `body` in mixed precision: matmuls and attention take their inputs as `precision` says, while
/// sums, norms and losses give FP32.
///
/// Scopes nest, so `autocast(Precision::FP32, …)` makes an FP32 island in a 16-bit model. For
/// training, use [`Optimizer::autocast`](crate::optim::Optimizer::autocast), which also scales the loss.
/// Modules that an optimizer [keeps in FP32](crate::optim::Optimizer::keep_fp32) stay so in either.
///
/// ```
/// use halfstep::{DType, Device, Precision, Tensor, autocast};
///
/// let x = Tensor::randn(&[4, 4], Device::Cpu)?;
/// assert_eq!(autocast(Precision::BF16, || x.matmul(&x))?.dtype(), DType::BF16);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn autocast<R>(precision: Precision, body: impl FnOnce() -> R) -> R {
    let context = Context::current();
    let precision = if context.fp32_reference { Precision::FP32 } else { precision };
    context.with_autocast(precision).enter(body)
}

impl Part {
    /// Runs `body` as this part of a model. Under an autocast whose recipe keeps that part wide,
    /// `body` runs in the [wide format](Precision::wide). Otherwise nothing changes.
    ///
    /// ```
    /// use halfstep::nn::{Layer, Linear};
    /// use halfstep::{Device, Part, Precision, Tensor, autocast};
    ///
    /// let head = Linear::new(32, 10, Device::Cpu)?;
    /// let x = Tensor::randn(&[4, 32], Device::Cpu)?;
    /// let logits = autocast(Precision::NVFP4, || Part::Head.run(|| head.forward(&x)))?;
    /// let in_bf16 = autocast(Precision::BF16, || head.forward(&x))?;
    /// assert_eq!(logits.to_vec::<f32>()?, in_bf16.to_vec::<f32>()?);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        match Context::read(|context| context.autocast.as_ref()?.widened(self)) {
            Some(wide) => autocast(wide, body),
            None => body(),
        }
    }
}

/// Runs `body` without building a graph, so that nothing is saved for a backward pass.
///
/// ```
/// use halfstep::{Device, Tensor, no_grad};
///
/// let x = Tensor::randn(&[3], Device::Cpu)?.tracked()?;
/// assert!(no_grad(|| x.sum(..))?.gradients(&[&x]).is_err());
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let context = Context::current();
    // An op may wrap its backward pass in this, which must not hide that pass from a second derivative.
    let is_recorded = context.differentiating.is_some() && !context.inside_op;
    Context { no_grad: !is_recorded, ..context }.enter(body)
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
    Context { eval_mode: true, ..Context::current() }.enter(body)
}
