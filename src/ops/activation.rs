//! Activations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::pointwise::{Binary, Gives, Reads, Slope, Unary};
use super::{axis, keep, require_float, widened};
use crate::device::math::{Real, sigmoid};
use crate::tensor::map::{Function, function};
use crate::{Result, Tensor};

/// √(2/π).
const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

/// (1 + tanh u)/2 for u = √(2/π)·(x + 0.044715·x³), which is the sigmoid of 2u.
#[inline(always)]
fn tanh_gate<C: Real>(x: C) -> (C, C) {
    sigmoid(x * (C::of(2.0 * ROOT_2_OVER_PI) + C::of(2.0 * ROOT_2_OVER_PI * CUBIC) * x * x))
}

#[inline(always)]
fn tanh_slope<C: Real>(x: C) -> C {
    // The slope is 0 or 1 long before here, and x³ must not overflow into 0·∞.
    let x = num_traits::clamp(x, C::of(-40.0), C::of(40.0));
    let (gate, slope) = tanh_gate(x);
    let inner = C::of(2.0 * ROOT_2_OVER_PI) + C::of(6.0 * ROOT_2_OVER_PI * CUBIC) * x * x;
    gate + x * inner * slope
}

#[inline(always)]
fn erf_slope<C: Real>(x: C) -> C {
    x.normal_cdf() + x * C::of(ROOT_2_OVER_PI / 2.0) * (C::of(-0.5) * x * x).exponential()
}

#[inline(always)]
fn silu_slope<C: Real>(x: C) -> C {
    let (gate, slope) = sigmoid(x);
    gate + x * slope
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
    &function!("silu", |x| x * sigmoid(x).0),
    &function!("silu_grad", |grad, x| grad * silu_slope(x)),
);
static GELU: Unary = activation(
    &function!("gelu", |x| x * x.normal_cdf()),
    &function!("gelu_grad", |grad, x| grad * erf_slope(x)),
);
static GELU_TANH: Unary = activation(
    &function!("gelu_tanh", |x| x * tanh_gate(x).0),
    &function!("gelu_tanh_grad", |grad, x| grad * tanh_slope(x)),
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
            &function!("swiglu_gate_grad", |grad, gate, up| grad * up * silu_slope(gate)),
            [0, 1],
        ),
        Slope::Of(&function!("swiglu_up_grad", |grad, gate| grad * (gate * sigmoid(gate).0)), 0),
    ],
    gives: Gives::Same,
};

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
