//! Activation functions and the softmax.

mod cpu;
mod cuda;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::pointwise::Derivative::{Of, OfBoth, One};
use super::pointwise::{Binary, Unary};
use super::{axis, keep, require_float, widened};
use crate::device::math::{Real, sigmoid, sigmoid_given};
use crate::device::simd::vectorized;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::function;
use crate::{Result, Tensor};

/// The constant √(2/π).
const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;
/// The number of elements in a pack, which is one vector load in `kernels/packs.cuh`.
const PACK: usize = 4;

// Each of the next four functions returns the value and the derivative.

/// The gate is (1 + tanh u)/2 for u = √(2/π)·(x + 0.044715·x³), which is the sigmoid of 2u.
#[inline(always)]
fn gelu_tanh<C: Real>(x: C) -> (C, C) {
    gelu_tanh_given(x, sigmoid(gelu_logit(x).0))
}

#[inline(always)]
fn gelu<C: Real>(x: C) -> (C, C) {
    let gate = x.normal_cdf();
    let density = (C::of(-0.5) * x * x).exponential();
    (x * gate, gate + x * C::of(ROOT_2_OVER_PI / 2.0) * density)
}

#[inline(always)]
fn silu<C: Real>(x: C) -> (C, C) {
    let (gate, slope) = sigmoid(x);
    (x * gate, x.mul_add(slope, gate))
}

#[inline(always)]
fn relu<C: Real>(x: C) -> (C, C) {
    if x <= C::zero() { (C::zero(), C::zero()) } else { (x, C::one()) }
}

/// Returns the 2u of [`gelu_tanh`], and its derivative.
#[inline(always)]
fn gelu_logit<C: Real>(x: C) -> (C, C) {
    // x² is capped so that x³ cannot overflow into 0·∞. The gate is 0 or 1 long before the cap.
    let square = x * x;
    let linear = C::of(2.0 * ROOT_2_OVER_PI);
    let square = if square > C::of(1600.0) { C::of(1600.0) } else { square };
    let logit = x * square.mul_add(C::of(2.0 * ROOT_2_OVER_PI * CUBIC), linear);
    (logit, square.mul_add(C::of(6.0 * ROOT_2_OVER_PI * CUBIC), linear))
}

/// Finishes [`gelu_tanh`], given the sigmoid of 2u and its derivative.
#[inline(always)]
fn gelu_tanh_given<C: Real>(x: C, (gate, slope): (C, C)) -> (C, C) {
    (x * gate, (gelu_logit(x).1 * slope).mul_add(x, gate))
}

/// Returns the first two derivatives of the sigmoid.
fn sigmoid_derivatives(x: &Tensor) -> Result<[Tensor; 2]> {
    let gate = x.sigmoid()?;
    let complement = (-x)?.sigmoid()?;
    let slope = (&gate * &complement)?;
    let curvature = (&slope * (complement - gate))?;
    Ok([slope, curvature])
}

/// Computes the second derivative of x·sigmoid(w), where w = 2·√(2/π)·(x + 0.044715·x³).
fn gelu_tanh_curvature(x: &Tensor) -> Result<Tensor> {
    // As in `gelu_logit`, x is capped where the curvature has long been 0.
    let x = &x.clamp(-40, 40)?;
    let linear = 2.0 * ROOT_2_OVER_PI;
    let quadratic = ((x * x)? * (linear * CUBIC))?;
    let [slope, curvature] = sigmoid_derivatives(&(x * (&quadratic + linear))?)?;
    let inner = ((&quadratic * 3)? + linear)?;
    slope * ((quadratic * 12)? + 2.0 * linear) + (curvature * x * inner.pow(2)?)?
}

static RELU: Unary = Unary {
    saves_output: true,
    ..Unary::piecewise_linear(
        &function!("relu", |x| if x < 0.0 { 0.0 } else { x }),
        &function!("relu_grad", |grad, y| if y <= 0.0 { 0.0 } else { grad }),
    )
};
static TANH: Unary = Unary::new(
    &function!("tanh", |x| x.hyperbolic_tangent()),
    &function!("tanh_grad", |grad, x| grad * 4.0 * sigmoid(2.0 * x).1),
    |x| TANH.apply_gradient(&(x.tanh()? * -2)?, x),
);
static SIGMOID: Unary = Unary::new(
    &function!("sigmoid", |x| sigmoid(x).0),
    &function!("sigmoid_grad", |grad, x| grad * sigmoid(x).1),
    |x| sigmoid_derivatives(x).map(|[_, curvature]| curvature),
);
static SILU: Unary = Unary::new(
    &function!("silu", |x| silu(x).0),
    &function!("silu_grad", |grad, x| grad * silu(x).1),
    |x| sigmoid_derivatives(x).and_then(|[slope, curvature]| slope * 2 + (curvature * x)?),
);
static GELU: Unary = Unary::new(
    &function!("gelu", |x| gelu(x).0),
    &function!("gelu_grad", |grad, x| grad * gelu(x).1),
    |x| {
        let square = x.clamp(-40, 40)?.pow(2)?;
        ((&square * -0.5)?.exp()? * (ROOT_2_OVER_PI / 2.0))? * (2 - square)
    },
);
static GELU_TANH: Unary = Unary::new(
    &function!("gelu_tanh", |x| gelu_tanh(x).0),
    &function!("gelu_tanh_grad", |grad, x| grad * gelu_tanh(x).1),
    gelu_tanh_curvature,
);
static LEAKY_RELU: Binary = Binary::new(
    &function!("leaky_relu", |x, slope| if x > 0.0 { x } else { x * slope }),
    OfBoth(
        &function!("leaky_relu_grad", |grad, x, slope| if x > 0.0 { grad } else { grad * slope }),
        |grad, x, slope| x.gt(0)?.if_else(grad, (grad * slope)?),
    ),
    One,
);
static SWIGLU: Binary = Binary::new(
    &function!("swiglu", |gate, up| gate * sigmoid(gate).0 * up),
    OfBoth(
        &function!("swiglu_gate_grad", |grad, gate, up| grad * up * silu(gate).1),
        |grad, gate, up| SILU.apply_gradient(&(grad * up)?, gate),
    ),
    Of(
        0,
        &function!("swiglu_up_grad", |grad, gate| grad * (gate * sigmoid(gate).0)),
        |grad, gate| grad * gate.silu(),
    ),
)
.with_joint_gradient(|inputs| gate_gradients("swiglu_grad", Activation::Silu, inputs));
static GEGLU: Binary = Binary::new(
    &function!("geglu", |gate, up| gelu_tanh(gate).0 * up),
    OfBoth(
        &function!("geglu_gate_grad", |grad, gate, up| grad * up * gelu_tanh(gate).1),
        |grad, gate, up| GELU_TANH.apply_gradient(&(grad * up)?, gate),
    ),
    Of(0, &function!("geglu_up_grad", |grad, gate| grad * gelu_tanh(gate).0), |grad, gate| {
        grad * gate.gelu_tanh()
    }),
)
.with_joint_gradient(|inputs| gate_gradients("geglu_grad", Activation::GeluTanh, inputs));

/// Computes both gradients of activation(gate)·up from `[grad, gate, up]`, if those are alike and in
/// whole packs, as a gated MLP's are.
fn gate_gradients(
    name: &'static str,
    activation: Activation,
    inputs: [&Tensor; 3],
) -> Result<Option<[Tensor; 2]>> {
    let grad = inputs[0];
    let dtype = grad.dtype();
    let is_alike = |x: &Tensor| x.shape() == grad.shape() && x.dtype() == dtype;
    let is_packed =
        |x: &Tensor| x.layout.is_contiguous() && x.starts_on_pack() && x.len().is_multiple_of(PACK);
    if !inputs.iter().all(|x| is_alike(x) && is_packed(x)) {
        return Ok(None);
    }
    let dgate = grad.empty_like(dtype)?;
    // When the watcher runs an op a second time, every new tensor is widened to FP32.
    if dgate.dtype() != dtype {
        return Ok(None);
    }
    let dup = grad.empty_like(dtype)?;
    let outputs = [&dgate, &dup];
    Kernel { name, inputs: &inputs, outputs: &outputs, flops: 2 * grad.len() }.launch(
        || with_real!(dtype.wide(), cpu::gate_grad(activation, inputs, outputs)),
        |gpu| cuda::gate_grad(gpu, activation, inputs, outputs),
    )?;
    Ok(Some([dgate, dup]))
}

/// An activation that [`mlp`](super::mlp) can fuse.
// `kernels/activation.cuh` lists these in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// This is [`Tensor::gelu_tanh`], as in the published GPT-2.
    GeluTanh,
    /// This is [`Tensor::gelu`].
    Gelu,
    /// This is [`Tensor::silu`], as in Llama.
    Silu,
    /// This is [`Tensor::relu`].
    Relu,
}

impl Activation {
    /// Applies the activation to `x`.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.unary().apply(x)
    }

    /// Computes activation(`gate`)·`up`, as a gated MLP does.
    pub(crate) fn gate(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => swiglu(gate, up),
            Self::GeluTanh => GEGLU.apply(gate, up),
            Self::Gelu | Self::Relu => self.apply(gate)? * up,
        }
    }

    /// Multiplies `grad` by the activation's derivative at `x`. ReLU's formula is written for its
    /// output, and holds for its input too.
    pub(super) fn apply_gradient(self, grad: &Tensor, x: &Tensor) -> Result<Tensor> {
        self.unary().apply_gradient(grad, x)
    }

    fn unary(self) -> &'static Unary {
        match self {
            Self::GeluTanh => &GELU_TANH,
            Self::Gelu => &GELU,
            Self::Silu => &SILU,
            Self::Relu => &RELU,
        }
    }

    /// Writes the value and the derivative at each element of `x`.
    pub(super) fn with_derivative<C: Real>(self, x: &[C], values: &mut [C], derivatives: &mut [C]) {
        #[inline(always)]
        fn each<C: Real>(
            x: &[C],
            values: &mut [C],
            derivatives: &mut [C],
            both: impl Fn(C) -> (C, C),
        ) {
            for ((&x, value), slope) in x.iter().zip(values).zip(derivatives) {
                (*value, *slope) = both(x);
            }
        }
        vectorized(
            #[inline(always)]
            || match self {
                // Each step waits for the one before it. In three short loops, the processor works
                // on more elements at once than in a long one. The outputs hold what passes between.
                Self::GeluTanh => {
                    for (logit, &x) in derivatives.iter_mut().zip(x) {
                        *logit = gelu_logit(x).0;
                    }
                    for (small, logit) in values.iter_mut().zip(&*derivatives) {
                        *small = (-logit.abs()).exponential();
                    }
                    for ((&x, value), slope) in x.iter().zip(values).zip(derivatives) {
                        (*value, *slope) = gelu_tanh_given(x, sigmoid_given(*slope, *value));
                    }
                }
                Self::Gelu => each(x, values, derivatives, gelu),
                Self::Silu => each(x, values, derivatives, silu),
                Self::Relu => each(x, values, derivatives, relu),
            },
        );
    }
}

/// Computes silu(`gate`)·`up` in one kernel.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    [gate, up].into_iter().try_for_each(|x| require_float("swiglu", x))?;
    SWIGLU.apply(gate, up)
}

/// Activation functions.
impl Tensor {
    /// Computes max(x, 0).
    pub fn relu(&self) -> Result<Self> {
        RELU.apply(self)
    }

    /// Returns x where it is positive, and `slope`·x elsewhere.
    pub fn leaky_relu(&self, slope: f64) -> Result<Self> {
        require_float("leaky_relu", self)?;
        LEAKY_RELU.apply(self, slope)
    }

    /// Computes the hyperbolic tangent.
    pub fn tanh(&self) -> Result<Self> {
        TANH.apply(self)
    }

    /// Computes 1/(1 + e⁻ˣ).
    pub fn sigmoid(&self) -> Result<Self> {
        SIGMOID.apply(self)
    }

    /// Computes x·sigmoid(x).
    pub fn silu(&self) -> Result<Self> {
        SILU.apply(self)
    }

    /// Computes GELU in its exact form, x·Φ(x).
    pub fn gelu(&self) -> Result<Self> {
        GELU.apply(self)
    }

    /// Computes GELU in the tanh approximation that GPT-2 uses.
    pub fn gelu_tanh(&self) -> Result<Self> {
        GELU_TANH.apply(self)
    }

    /// Computes eˣ/Σeˣ along an axis, in FP32 or wider. Under autocast the result is FP32.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&[1000.0f32, 1000.0, f32::NEG_INFINITY], &[3], Device::Cpu)?;
    /// assert_eq!(x.softmax(-1)?.to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn softmax(&self, along: isize) -> Result<Self> {
        axis("softmax", self, along)?;
        widened("softmax", self, |x| {
            let powers = (x - x.finite_max(keep(along))?)?.exp()?;
            &powers / powers.sum(keep(along))?
        })
    }

    /// Computes the logarithm of [`Tensor::softmax`], and stays accurate where that would
    /// underflow.
    pub fn log_softmax(&self, along: isize) -> Result<Self> {
        axis("log_softmax", self, along)?;
        widened("log_softmax", self, |x| {
            let shifted = (x - x.finite_max(keep(along))?)?;
            &shifted - shifted.exp()?.sum(keep(along))?.log()?
        })
    }
}
