//! Arithmetic for CPU kernels, written without branches or calls so that loops over it vectorize.
//! Every SIMD level gives the same bits.

use std::f64::consts::FRAC_1_SQRT_2;

use num_traits::{AsPrimitive, Float, NumAssign};

use crate::Element;

/// A type in which kernels compute: `f32`, `f64` or `i64`.
pub(crate) trait Number:
    Element
    + NumAssign
    + PartialOrd
    + AsPrimitive<u8>
    + AsPrimitive<i32>
    + AsPrimitive<i64>
    + AsPrimitive<f32>
    + AsPrimitive<f64>
{
    fn of<T: AsPrimitive<i64> + AsPrimitive<f32> + AsPrimitive<f64>>(x: T) -> Self;

    /// Addition that wraps for integers, as a GPU's does.
    fn plus(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $plus:path),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn of<T: AsPrimitive<i64> + AsPrimitive<f32> + AsPrimitive<f64>>(x: T) -> Self {
                x.as_()
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}
numbers!(f32: std::ops::Add::add, f64: std::ops::Add::add, i64: i64::wrapping_add);

/// A float type in which kernels compute. `f32` uses approximations that are good to its last bits,
/// and `f64` uses the exact library functions.
pub(crate) trait Real: Number + Float {
    /// Raises e to this power.
    fn exponential(self) -> Self;

    /// The hyperbolic tangent.
    fn hyperbolic_tangent(self) -> Self;

    /// The standard normal distribution function.
    fn normal_cdf(self) -> Self;
}

impl Real for f64 {
    fn exponential(self) -> Self {
        self.exp()
    }

    fn hyperbolic_tangent(self) -> Self {
        self.tanh()
    }

    fn normal_cdf(self) -> Self {
        0.5 * libm::erfc(-self * FRAC_1_SQRT_2)
    }
}

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

impl Real for f32 {
    /// Computes eˣ as 2ⁿ·eʳ with |r| ≤ ln(2)/2. Results under 3e-38 are 0, since subnormals are slow.
    #[inline(always)]
    fn exponential(self) -> Self {
        // Adding this leaves the nearest integer in the low bits of the sum.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        // This is ln 2 in two parts. The first has so few bits that its product with n is exact.
        const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
        // Taylor's series is doubled and multiplied by 2ⁿ⁻¹, because 2¹²⁸ itself is not a float.
        const SERIES: [f32; 7] = [2. / 720., 2. / 120., 2. / 24., 2. / 6., 1., 2., 2.];
        let x = if self > 89.0 { 89.0 } else { self };
        let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
        let n = rounded - ROUNDER;
        let power = f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
        let result = polynomial(n.mul_add(-LN_2.1, n.mul_add(-LN_2.0, x)), SERIES) * power;
        if x < -86.5 { 0.0 } else { result }
    }

    /// Uses Taylor's series near 0, where the quotient of exponentials would cancel.
    #[inline(always)]
    fn hyperbolic_tangent(self) -> Self {
        const SERIES: [f32; 5] = [62. / 2835., -17. / 315., 2. / 15., -1. / 3., 1.];
        let small = (-2.0 * self.abs()).exponential();
        let far = ((1.0 - small) / (1.0 + small)).copysign(self);
        if self.abs() < 0.25 { self * polynomial(self * self, SERIES) } else { far }
    }

    /// Uses formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
    #[inline(always)]
    fn normal_cdf(self) -> Self {
        const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
        let z = self.abs() * FRAC_1_SQRT_2 as f32;
        let t = 1.0 / (1.0 + 0.327_591_1 * z);
        let tail = 0.5 * t * polynomial(t, SERIES) * (-z * z).exponential();
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

/// Folds `term(a[i], b[i])` over sixteen interleaved accumulators, and then joins them pairwise.
/// The order depends on the length alone.
#[inline(always)]
pub(crate) fn fold<C: Copy>(
    a: &[C],
    b: &[C],
    start: C,
    term: impl Fn(C, C) -> C,
    join: impl Fn(C, C) -> C,
) -> C {
    let mut lanes = [start; 16];
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    for (a, b) in a.iter().zip(b) {
        for i in 0..16 {
            lanes[i] = join(lanes[i], term(a[i], b[i]));
        }
    }
    // The lanes are hidden from the compiler, which would otherwise split the loop above into narrow vectors
    // to suit the pairwise sums.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            lanes[i] = join(lanes[i], lanes[i + width]);
        }
    }
    let mut total = lanes[0];
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = join(total, term(a, b));
    }
    total
}

#[inline(always)]
pub(crate) fn sum<C: Number>(x: &[C]) -> C {
    fold(x, x, C::zero(), |x, _| x, C::plus)
}

#[inline(always)]
pub(crate) fn dot<C: Real>(a: &[C], b: &[C]) -> C {
    fold(a, b, C::zero(), |a, b| a * b, C::plus)
}

/// The greater of two numbers, or NaN if either is.
#[inline(always)]
pub(crate) fn greater<C: Number>(a: C, b: C) -> C {
    if a >= b || is_nan(a) { a } else { b }
}

/// The lesser of two numbers, or NaN if either is.
#[inline(always)]
pub(crate) fn lesser<C: Number>(a: C, b: C) -> C {
    if a <= b || is_nan(a) { a } else { b }
}

#[inline(always)]
pub(crate) fn is_nan<C: Number>(x: C) -> bool {
    x.partial_cmp(&x).is_none()
}

/// Returns `x` where the condition holds, and otherwise 0.
#[inline(always)]
pub(crate) fn only_if<C: Number>(condition: bool, x: C) -> C {
    if condition { x } else { C::zero() }
}

/// Raises `x` to a power whose magnitude is 0, 0.5, 1, 1.5, 2 or 3.
#[inline(always)]
pub(crate) fn small_pow<R: Real>(x: R, exponent: R) -> R {
    let magnitude = exponent.abs();
    let factor = |from: f32| if magnitude >= R::of(from) { x } else { R::one() };
    let has_half = magnitude == R::of(0.5f32) || magnitude == R::of(1.5f32);
    let root = if has_half { x.sqrt() } else { R::one() };
    let power = factor(1.0) * factor(2.0) * factor(3.0) * root;
    if exponent < R::zero() { power.recip() } else { power }
}

/// Returns the sigmoid of x and its derivative, neither of which overflows or cancels in the tails.
#[inline(always)]
pub(crate) fn sigmoid<C: Real>(x: C) -> (C, C) {
    sigmoid_given(x, (-x.abs()).exponential())
}

/// Finishes [`sigmoid`], where `small` is e^−|x|.
#[inline(always)]
pub(crate) fn sigmoid_given<C: Real>(x: C, small: C) -> (C, C) {
    let upper = (C::one() + small).recip();
    (if x < C::zero() { small * upper } else { upper }, small * upper * upper)
}

/// The largest value that is not NaN, or −∞.
#[inline(always)]
pub(crate) fn max<C: Real>(x: &[C]) -> C {
    fold(x, x, C::neg_infinity(), |x, _| x, |most, x| if x > most { x } else { most })
}

/// Replaces each x by e^(x − shift).
#[inline(always)]
pub(crate) fn exponentiate<C: Real>(x: &mut [C], shift: C) {
    for x in x {
        *x = (*x - shift).exponential();
    }
}

/// Adds each term to its sum.
#[inline(always)]
pub(crate) fn add<C: Real>(sums: &mut [C], terms: &[C]) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

/// Adds each term, times `factor`, to its sum.
#[inline(always)]
pub(crate) fn add_times<C: Real>(sums: &mut [C], terms: &[C], factor: C) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += term * factor;
    }
}

/// Multiplies each x by `factor`.
#[inline(always)]
pub(crate) fn scale<C: Real>(x: &mut [C], factor: C) {
    for x in x {
        *x *= factor;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_within_three_epsilons() {
        for x in (-86_000..88_700).map(|i| i as f32 / 1000.0) {
            let error = f64::from(x.exponential()) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        let ends = [f32::NEG_INFINITY, -1e30, -0.0, 88.8, 1e30].map(f32::exponential);
        assert_eq!(ends, [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert!(f32::NAN.exponential().is_nan());
    }

    #[test]
    fn the_hyperbolic_tangent_is_within_three_epsilons() {
        for x in (-12_000..12_000).map(|i| (i as f32 + 0.5) / 1000.0).chain([1e-20, 1e20]) {
            let error = f64::from(x.hyperbolic_tangent()) / f64::from(x).tanh() - 1.0;
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
    }

    #[test]
    fn the_normal_distribution_is_within_three_epsilons() {
        for x in (-20_000..20_000).map(|i| i as f32 / 1000.0) {
            let error = f64::from(x.normal_cdf()) - f64::from(x).normal_cdf();
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
    }
}
