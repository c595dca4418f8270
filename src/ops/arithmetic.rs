//! The operators, and the elementary functions.

use super::pointwise::{Binary, Gives, Operand, Reads, Slope, Unary};
use crate::base::error::require;
use crate::device::math::{Real, greater, lesser, only_if, small_pow};
use crate::tensor::map::{self, Function, function};
use crate::{Result, Tensor};

static PRODUCT: Function<2> = function!("mul", |a, b| a * b, integers: a.wrapping_mul(b));
static QUOTIENT: Function<2> = function!("div", |a, b| a / b);
static ROOT: Function<1> = function!("sqrt", |x| x.sqrt());
static UNLESS_LESS: Function<3> =
    function!("unless_less", |grad, a, b| if a < b { 0.0 } else { grad });
static IF_LESS: Function<3> = function!("if_less", |grad, a, b| only_if(a < b, grad));

static ADD: Binary = Binary { value: &map::ADD, slopes: [Slope::One; 2], gives: Gives::Same };
static SUB: Binary = Binary {
    value: &function!("sub", |a, b| a - b, integers: a.wrapping_sub(b)),
    slopes: [Slope::One, Slope::Constant(&PRODUCT, -1.0)],
    gives: Gives::Signed,
};
static MUL: Binary = Binary {
    value: &PRODUCT,
    slopes: [Slope::Of(&PRODUCT, 1), Slope::Of(&PRODUCT, 0)],
    gives: Gives::Same,
};
static DIV: Binary = Binary {
    value: &QUOTIENT,
    slopes: [
        Slope::Of(&QUOTIENT, 1),
        Slope::OfBoth(&function!("divisor_grad", |grad, a, b| -grad * (a / b / b)), [0, 1]),
    ],
    gives: Gives::Same,
};
static POW: Binary = Binary {
    value: &function!("pow", |a, b| a.powf(b)),
    slopes: [
        Slope::OfBoth(
            &function!("base_grad", |grad, a, b| only_if(b != 0.0, grad * b * a.powf(b - 1.0))),
            [0, 1],
        ),
        Slope::OfBoth(
            &function!("exponent_grad", |grad, a, b| only_if(a != 0.0, grad * a.powf(b) * a.ln())),
            [0, 1],
        ),
    ],
    gives: Gives::Unrounded,
};
/// The exponents that need no `powf`. They are the ones that PyTorch treats so.
const SMALL_EXPONENTS: [f64; 8] = [-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0];
static SMALL_POW: Binary = Binary {
    value: &function!("small_pow", |a, b| small_pow(a, b)),
    slopes: [
        Slope::OfBoth(
            &function!("small_pow_grad", |grad, a, b| only_if(
                b != 0.0,
                grad * b * small_pow(a, b - 1.0)
            )),
            [0, 1],
        ),
        Slope::One,
    ],
    gives: Gives::Unrounded,
};
static MAXIMUM: Binary = Binary {
    value: &function!("maximum", |a, b| greater(a, b), integers: a.max(b)),
    slopes: [Slope::OfBoth(&UNLESS_LESS, [0, 1]), Slope::OfBoth(&IF_LESS, [0, 1])],
    gives: Gives::Same,
};
static MINIMUM: Binary = Binary {
    value: &function!("minimum", |a, b| lesser(a, b), integers: a.min(b)),
    slopes: [Slope::OfBoth(&UNLESS_LESS, [1, 0]), Slope::OfBoth(&IF_LESS, [1, 0])],
    gives: Gives::Same,
};

static ABS: Unary = Unary {
    value: &function!("abs", |x| x.abs(), integers: x.wrapping_abs()),
    gradient: (
        &function!("abs_grad", |grad, x| only_if(x != 0.0, if x < 0.0 { -grad } else { grad })),
        Reads::Input,
    ),
    gives: Gives::Same,
};
static EXP: Unary = Unary {
    value: &function!("exp", |x| x.exponential()),
    gradient: (&function!("exp_grad", |grad, x| grad * x.exponential()), Reads::Input),
    gives: Gives::Unrounded,
};
static LOG: Unary = Unary {
    value: &function!("log", |x| x.ln()),
    gradient: (&QUOTIENT, Reads::Input),
    gives: Gives::Unrounded,
};
static SQRT: Unary = Unary {
    value: &ROOT,
    gradient: (&function!("sqrt_grad", |grad, x| grad / (2.0 * x.sqrt())), Reads::Input),
    gives: Gives::Same,
};
/// The square root with the slope 0 at 0, so that the norm of zeros has a gradient.
pub(super) static NORM_ROOT: Unary = Unary {
    value: &ROOT,
    gradient: (
        &function!("norm_grad", |grad, x| only_if(x != 0.0, grad / (2.0 * x.sqrt()))),
        Reads::Input,
    ),
    gives: Gives::Same,
};
static SIN: Unary = Unary {
    value: &function!("sin", |x| x.sin()),
    gradient: (&function!("sin_grad", |grad, x| grad * x.cos()), Reads::Input),
    gives: Gives::Same,
};
static COS: Unary = Unary {
    value: &function!("cos", |x| x.cos()),
    gradient: (&function!("cos_grad", |grad, x| -grad * x.sin()), Reads::Input),
    gives: Gives::Same,
};

/// Elementwise functions. The operators `+`, `-`, `*` and `/` take an [`Operand`] too, and return
/// a [`Result`]. Beside a tensor, the other side may be one: `(&a * &b + &c)?`.
impl Tensor {
    /// The absolute value.
    pub fn abs(&self) -> Result<Self> {
        ABS.apply(self)
    }

    /// e to the power of each element. Under autocast the result is FP32.
    pub fn exp(&self) -> Result<Self> {
        EXP.apply(self)
    }

    /// The natural logarithm. Under autocast the result is FP32.
    pub fn log(&self) -> Result<Self> {
        LOG.apply(self)
    }

    /// The square root.
    pub fn sqrt(&self) -> Result<Self> {
        SQRT.apply(self)
    }

    /// Each element to the power `exponent`. Under autocast the result is FP32.
    ///
    /// As in PyTorch, the numbers −2, −1, 0, 1, 2, 3 and ±0.5 give products, quotients and square
    /// roots, so that `x.pow(2)` is exactly `x * x`.
    pub fn pow(&self, exponent: impl Into<Operand>) -> Result<Self> {
        let exponent = exponent.into();
        let is_small = exponent.number().is_some_and(|number| SMALL_EXPONENTS.contains(&number));
        if is_small { &SMALL_POW } else { &POW }.apply(self, exponent)
    }

    /// The sine.
    pub fn sin(&self) -> Result<Self> {
        SIN.apply(self)
    }

    /// The cosine.
    pub fn cos(&self) -> Result<Self> {
        COS.apply(self)
    }

    /// The greater of each pair, or NaN if either is. In a tie, this tensor gets the gradient.
    pub fn maximum(&self, other: impl Into<Operand>) -> Result<Self> {
        MAXIMUM.apply(self, other)
    }

    /// The lesser of each pair, or NaN if either is. In a tie, this tensor gets the gradient.
    pub fn minimum(&self, other: impl Into<Operand>) -> Result<Self> {
        MINIMUM.apply(self, other)
    }

    /// Limits each element to the range from `least` to `most`.
    pub fn clamp<L, M>(&self, least: L, most: M) -> Result<Self>
    where
        L: Into<Operand> + Into<f64> + Copy,
        M: Into<Operand> + Into<f64> + Copy,
    {
        let (low, high): (f64, f64) = (least.into(), most.into());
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
