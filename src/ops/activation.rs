//! Activations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::pointwise::{Binary, Gives, Reads, Slope, Unary};
use super::{axis, keep, require_float, widened};
use crate::device::math::{Real, sigmoid};
use crate::device::simd::vectorized;
use crate::tensor::map::{Function, function};
use crate::{Result, Tensor};

/// √(2/π).
const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

// Each of these four gives the value and the slope.

/// Its gate is (1 + tanh u)/2 for u = √(2/π)·(x + 0.044715·x³), which is the sigmoid of 2u.
#[inline(always)]
fn gelu_tanh<C: Real>(x: C) -> (C, C) {
    // The gate is 0 or 1 long before here, and x³ must not overflow into 0·∞.
    let (square, linear) = (x * x, C::of(2.0 * ROOT_2_OVER_PI));
    let square = if square > C::of(1600.0) { C::of(1600.0) } else { square };
    let (gate, slope) = sigmoid(x * square.mul_add(C::of(2.0 * ROOT_2_OVER_PI * CUBIC), linear));
    let inner = square.mul_add(C::of(6.0 * ROOT_2_OVER_PI * CUBIC), linear);
    (x * gate, (inner * slope).mul_add(x, gate))
}

#[inline(always)]
fn gelu<C: Real>(x: C) -> (C, C) {
    let (gate, density) = (x.normal_cdf(), (C::of(-0.5) * x * x).exponential());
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

const fn activation(value: &'static Function<1>, gradient: &'static Function<2>) -> Unary {
    Unary { value, gradient: (gradient, Reads::Input), gives: Gives::Same }
}

static RELU: Unary = Unary {
    value: &function!("relu", |x| if x < 0.0 { 0.0 } else { x }),
    gradient: (&function!("relu_grad", |grad, y| if y <= 0.0 { 0.0 } else { grad }), Reads::Output),
    gives: Gives::Same,
};
static TANH: Unary = activation(
    &function!("tanh", |x| x.hyperbolic_tangent()),
    &function!("tanh_grad", |grad, x| grad * 4.0 * sigmoid(2.0 * x).1),
);
static SIGMOID: Unary = activation(
    &function!("sigmoid", |x| sigmoid(x).0),
    &function!("sigmoid_grad", |grad, x| grad * sigmoid(x).1),
);
static SILU: Unary = activation(
    &function!("silu", |x| silu(x).0),
    &function!("silu_grad", |grad, x| grad * silu(x).1),
);
static GELU: Unary = activation(
    &function!("gelu", |x| gelu(x).0),
    &function!("gelu_grad", |grad, x| grad * gelu(x).1),
);
static GELU_TANH: Unary = activation(
    &function!("gelu_tanh", |x| gelu_tanh(x).0),
    &function!("gelu_tanh_grad", |grad, x| grad * gelu_tanh(x).1),
);
static LEAKY_RELU: Binary = Binary {
    value: &function!("leaky_relu", |x, slope| if x > 0.0 { x } else { x * slope }),
    slopes: [
        Slope::OfBoth(
            &function!("leaky_relu_grad", |grad, x, slope| if x > 0.0 {
                grad
            } else {
                grad * slope
            }),
            [0, 1],
        ),
        Slope::One,
    ],
    gives: Gives::Same,
};
static SWIGLU: Binary = Binary {
    value: &function!("swiglu", |gate, up| gate * sigmoid(gate).0 * up),
    slopes: [
        Slope::OfBoth(
            &function!("swiglu_gate_grad", |grad, gate, up| grad * up * silu(gate).1),
            [0, 1],
        ),
        Slope::Of(&function!("swiglu_up_grad", |grad, gate| grad * (gate * sigmoid(gate).0)), 0),
    ],
    gives: Gives::Same,
};

/// An activation that [`mlp`](super::mlp) can fuse.
// `kernels/activation.cuh` repeats the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::gelu_tanh`], as in the published GPT-2.
    GeluTanh,
    /// [`Tensor::gelu`].
    Gelu,
    /// [`Tensor::silu`], as in Llama.
    Silu,
    /// [`Tensor::relu`].
    Relu,
}

impl Activation {
    /// The activation of `x`.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::GeluTanh => &GELU_TANH,
            Self::Gelu => &GELU,
            Self::Silu => &SILU,
            Self::Relu => &RELU,
        }
        .apply(x)
    }

    /// Writes the value and the slope at each of `x`.
    pub(super) fn with_slope<C: Real>(self, x: &[C], values: &mut [C], slopes: &mut [C]) {
        #[inline(always)]
        fn each<C: Real>(x: &[C], [values, slopes]: [&mut [C]; 2], both: impl Fn(C) -> (C, C)) {
            for ((&x, value), slope) in x.iter().zip(values).zip(slopes) {
                (*value, *slope) = both(x);
            }
        }
        let into = [values, slopes];
        vectorized(
            #[inline(always)]
            || match self {
                Self::GeluTanh => each(x, into, gelu_tanh),
                Self::Gelu => each(x, into, gelu),
                Self::Silu => each(x, into, silu),
                Self::Relu => each(x, into, relu),
            },
        );
    }
}

/// SiLU of `gate`, times `up`, in one pass.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    [gate, up].into_iter().try_for_each(|x| require_float("swiglu", x))?;
    SWIGLU.apply(gate, up)
}

/// Activations.
impl Tensor {
    /// max(x, 0).
    pub fn relu(&self) -> Result<Self> {
        RELU.apply(self)
    }

    /// x where it is positive, and `slope`·x elsewhere.
    pub fn leaky_relu(&self, slope: f64) -> Result<Self> {
        require_float("leaky_relu", self)?;
        LEAKY_RELU.apply(self, slope)
    }

    /// The hyperbolic tangent.
    pub fn tanh(&self) -> Result<Self> {
        TANH.apply(self)
    }

    /// 1/(1 + e⁻ˣ).
    pub fn sigmoid(&self) -> Result<Self> {
        SIGMOID.apply(self)
    }

    /// x·sigmoid(x).
    pub fn silu(&self) -> Result<Self> {
        SILU.apply(self)
    }

    /// GELU in its exact form, x·Φ(x).
    pub fn gelu(&self) -> Result<Self> {
        GELU.apply(self)
    }

    /// GELU in the tanh approximation that GPT-2 uses.
    pub fn gelu_tanh(&self) -> Result<Self> {
        GELU_TANH.apply(self)
    }

    /// eˣ/Σeˣ along an axis. It computes in FP32 or wider, and under autocast gives FP32.
    pub fn softmax(&self, along: isize) -> Result<Self> {
        axis("softmax", self, along)?;
        widened("softmax", self, |x| {
            let powers = (x - x.peak(keep(along))?)?.exp()?;
            &powers / powers.sum(keep(along))?
        })
    }

    /// The logarithm of [`Tensor::softmax`], without its underflow.
    pub fn log_softmax(&self, along: isize) -> Result<Self> {
        axis("log_softmax", self, along)?;
        widened("log_softmax", self, |x| {
            let shifted = (x - x.peak(keep(along))?)?;
            &shifted - shifted.exp()?.sum(keep(along))?.log()?
        })
    }
}
