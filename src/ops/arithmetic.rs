//! The arithmetic operators and the elementary functions.

use super::pointwise::Derivative::{MinusOne, Of, OfBoth, OfSwapped, One};
use super::pointwise::OutputDType::{Signed, Unrounded};
use super::pointwise::{Binary, Operand, Unary};
use crate::base::error::require;
use crate::device::math::{Real, greater, lesser, only_if, small_pow};
use crate::tensor::map::{self, Function, PRODUCT, function};
use crate::{Result, Tensor};

static QUOTIENT: Function<2> = function!("div", |a, b| a / b);
static ROOT: Function<1> = function!("sqrt", |x| x.sqrt());
static UNLESS_LESS: Function<3> =
    function!("unless_less", |grad, a, b| if a < b { 0.0 } else { grad });
static IF_LESS: Function<3> = function!("if_less", |grad, a, b| only_if(a < b, grad));

static ADD: Binary = Binary::new(&map::ADD, One, One);
static SUB: Binary =
    Binary::new(&function!("sub", |a, b| a - b, integers: a.wrapping_sub(b)), One, MinusOne)
        .with_output(Signed);
static MUL: Binary =
    Binary::new(&PRODUCT, Of(1, &PRODUCT, |grad, b| grad * b), Of(0, &PRODUCT, |grad, a| grad * a));
static DIV: Binary = Binary::new(
    &QUOTIENT,
    Of(1, &QUOTIENT, |grad, b| grad / b),
    OfBoth(&function!("divisor_grad", |grad, a, b| -grad * (a / b / b)), |grad, a, b| {
        (-grad)? * (a / b / b)
    }),
);
static POW: Binary = Binary::new(
    &function!("pow", |a, b| a.powf(b)),
    OfBoth(
        &function!("base_grad", |grad, a, b| only_if(b != 0.0, grad * b * a.powf(b - 1.0))),
        base_grad,
    ),
    OfBoth(
        &function!("exponent_grad", |grad, a, b| only_if(a != 0.0, grad * a.powf(b) * a.ln())),
        |grad, a, b| {
            let base = a.ne(0)?.if_else(a, 1)?;
            grad * base.pow(b)? * base.log()?
        },
    ),
)
.with_output(Unrounded);
/// These exponents need no `powf`. PyTorch treats the same ones specially.
const SMALL_EXPONENTS: [f64; 8] = [-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0];
static SMALL_POW: Binary = Binary::new(
    &function!("small_pow", |a, b| small_pow(a, b)),
    OfBoth(
        &function!("small_pow_grad", |grad, a, b| only_if(
            b != 0.0,
            grad * b * small_pow(a, b - 1.0)
        )),
        base_grad,
    ),
    One,
)
.with_output(Unrounded);
static MAXIMUM: Binary = Binary::new(
    &function!("maximum", |a, b| greater(a, b), integers: a.max(b)),
    OfBoth(&UNLESS_LESS, unless_less),
    OfBoth(&IF_LESS, if_less),
);
static MINIMUM: Binary = Binary::new(
    &function!("minimum", |a, b| lesser(a, b), integers: a.min(b)),
    OfSwapped(&UNLESS_LESS, unless_less),
    OfSwapped(&IF_LESS, if_less),
);

/// Computes grad·b·aᵇ⁻¹, which is 0 for 0⁰.
fn base_grad(grad: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let exponent = (a.ne(0)? + b.ne(0)?)?.if_else((b - 1)?, 0)?;
    grad * b * a.pow(exponent)?
}

fn unless_less(grad: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.lt(b)?.if_else(0, grad)
}

fn if_less(grad: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.lt(b)?.if_else(grad, 0)
}

fn root_curvature(x: &Tensor) -> Result<Tensor> {
    -0.25 / (x * x.sqrt()?)?
}

static ABS: Unary = Unary::piecewise_linear(
    &function!("abs", |x| x.abs(), integers: x.wrapping_abs()),
    &function!("abs_grad", |grad, x| only_if(x != 0.0, if x < 0.0 { -grad } else { grad })),
);
static EXP: Unary = Unary {
    output: Unrounded,
    ..Unary::new(
        &function!("exp", |x| x.exponential()),
        &function!("exp_grad", |grad, x| grad * x.exponential()),
        Tensor::exp,
    )
};
static LOG: Unary = Unary {
    output: Unrounded,
    ..Unary::new(&function!("log", |x| x.ln()), &QUOTIENT, |x| -1 / x / x)
};
static SQRT: Unary =
    Unary::new(&ROOT, &function!("sqrt_grad", |grad, x| grad / (2.0 * x.sqrt())), root_curvature);
/// This square root has the derivative 0 at 0, so that the norm of zeros has a gradient.
pub(super) static NORM_ROOT: Unary = Unary::new(
    &ROOT,
    &function!("norm_grad", |grad, x| only_if(x != 0.0, grad / (2.0 * x.sqrt()))),
    |x| x.ne(0)?.if_else(root_curvature(&x.ne(0)?.if_else(x, 1)?)?, 0),
);
static SIN: Unary = Unary::new(
    &function!("sin", |x| x.sin()),
    &function!("sin_grad", |grad, x| grad * x.cos()),
    |x| x.sin()? * -1,
);
static COS: Unary = Unary::new(
    &function!("cos", |x| x.cos()),
    &function!("cos_grad", |grad, x| -grad * x.sin()),
    |x| x.cos()? * -1,
);

/// Elementwise functions. The operators `+`, `-`, `*` and `/` take an [`Operand`] too, and return a
/// [`Result`]. If one side is a tensor, the other may be such a `Result`, as in `(&a * &b + &c)?`.
impl Tensor {
    /// Computes the absolute value.
    pub fn abs(&self) -> Result<Self> {
        ABS.apply(self)
    }

    /// Raises e to the power of each element. Under autocast the result is FP32.
    pub fn exp(&self) -> Result<Self> {
        EXP.apply(self)
    }

    /// Computes the natural logarithm. Under autocast the result is FP32.
    pub fn log(&self) -> Result<Self> {
        LOG.apply(self)
    }

    /// Computes the square root.
    pub fn sqrt(&self) -> Result<Self> {
        SQRT.apply(self)
    }

    /// Raises each element to the power `exponent`. Under autocast the result is FP32.
    ///
    /// As in PyTorch, the numbers −2, −1, 0, 1, 2, 3 and ±0.5 give products, quotients and square
    /// roots, so that `x.pow(2)` is exactly `x * x`.
    pub fn pow(&self, exponent: impl Into<Operand>) -> Result<Self> {
        let exponent = exponent.into();
        let is_small = exponent.number().is_some_and(|number| SMALL_EXPONENTS.contains(&number));
        if is_small { &SMALL_POW } else { &POW }.apply(self, exponent)
    }

    /// Computes the sine.
    pub fn sin(&self) -> Result<Self> {
        SIN.apply(self)
    }

    /// Computes the cosine.
    pub fn cos(&self) -> Result<Self> {
        COS.apply(self)
    }

    /// Returns the greater of each pair of elements, or NaN if either is NaN. In a tie, this tensor
    /// gets the gradient.
    pub fn maximum(&self, other: impl Into<Operand>) -> Result<Self> {
        MAXIMUM.apply(self, other)
    }

    /// Returns the lesser of each pair of elements, or NaN if either is NaN. In a tie, this tensor
    /// gets the gradient.
    pub fn minimum(&self, other: impl Into<Operand>) -> Result<Self> {
        MINIMUM.apply(self, other)
    }

    /// Limits each element to the range from `least` to `most`.
    pub fn clamp<L, M>(&self, least: L, most: M) -> Result<Self>
    where
        L: Into<Operand> + Into<f64> + Copy,
        M: Into<Operand> + Into<f64> + Copy,
    {
        let low: f64 = least.into();
        let high: f64 = most.into();
        require!(low <= high, "clamp", "there is no range from {low} to {high}");
        self.maximum(least)?.minimum(most)
    }
}

macro_rules! operators {
    (@left $number:ty, $tensor:ty, $trait:ident $method:ident $binary:ident) => {
        impl std::ops::$trait<$tensor> for $number {
            type Output = Result<Tensor>;

            fn $method(self, other: $tensor) -> Result<Tensor> {
                $binary.apply(self, other)
            }
        }
    };
    ($tensor:ty: $($trait:ident $method:ident $binary:ident),*) => {
        $(
            impl<T: Into<Operand>> std::ops::$trait<T> for $tensor {
                type Output = Result<Tensor>;

                fn $method(self, other: T) -> Result<Tensor> {
                    $binary.apply(self, other)
                }
            }

            impl std::ops::$trait<Result<Tensor>> for $tensor {
                type Output = Result<Tensor>;

                fn $method(self, other: Result<Tensor>) -> Result<Tensor> {
                    $binary.apply(self, other?)
                }
            }

            impl std::ops::$trait<$tensor> for Result<Tensor> {
                type Output = Self;

                fn $method(self, other: $tensor) -> Self {
                    $binary.apply(self?, other)
                }
            }

            operators!(@left f64, $tensor, $trait $method $binary);
            operators!(@left i32, $tensor, $trait $method $binary);
        )*

        impl std::ops::Neg for $tensor {
            type Output = Result<Tensor>;

            fn neg(self) -> Result<Tensor> {
                MUL.apply(self, -1)
            }
        }
    };
}
operators!(Tensor: Add add ADD, Sub sub SUB, Mul mul MUL, Div div DIV);
operators!(&Tensor: Add add ADD, Sub sub SUB, Mul mul MUL, Div div DIV);
