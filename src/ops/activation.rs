//! Elementwise activations. `kernels/elementwise.cu` has the same formulas.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::require_float;
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::device::math::Real;
use crate::tensor::map::{Function, function};
use crate::{Result, Tensor};

/// A function, and the product of an incoming gradient with its slope at x.
struct Activation {
    value: Function<1>,
    gradient: Function<2>,
}

impl Op for &'static Activation {
    fn name(&self) -> &'static str {
        self.value.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let x = &inputs[0];
        require_float(self.name(), x)?;
        context.save(x);
        self.value.like(x, [x.into()])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let x = context.saved(0);
        Ok(vec![Some(self.gradient.like(x, [grad.into(), x.into()])?)])
    }
}

/// √(2/π).
const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

/// The sigmoid of x and its slope, neither of which overflows or cancels in the tails.
#[inline(always)]
fn sigmoid<C: Real>(x: C) -> (C, C) {
    let small = (-x.abs()).exponential();
    let upper = (C::one() + small).recip();
    (if x < C::zero() { small * upper } else { upper }, small * upper * upper)
}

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

static GELU: Activation = Activation {
    value: function!("gelu", |x| x * x.normal_cdf()),
    gradient: function!("gelu_grad", |grad, x| grad * erf_slope(x)),
};

static GELU_TANH: Activation = Activation {
    value: function!("gelu_tanh", |x| x * tanh_gate(x).0),
    gradient: function!("gelu_tanh_grad", |grad, x| grad * tanh_slope(x)),
};

impl Tensor {
    /// GELU in its exact form, x·Φ(x).
    pub fn gelu(&self) -> Result<Self> {
        autograd::apply(&GELU, &[self])
    }

    /// GELU in the tanh approximation that GPT-2 uses.
    pub fn gelu_tanh(&self) -> Result<Self> {
        autograd::apply(&GELU_TANH, &[self])
    }
}
