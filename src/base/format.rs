//! Number formats, and rounding to them. `kernels/round.cuh` does the same rounding on a GPU.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Result};

/// A number format, which is the set of values that a number can be rounded to.
///
/// FP32, FP16 and BF16 are also [dtypes](DType). The values of every other format are held in FP32
/// tensors. A format parses from its name, such as `bf16`, `fp4e2m1`, `e3m2`, `int8` or
/// `fixed16.8`.
///
/// ```
/// use halfstep::Format;
///
/// assert_eq!(Format::FP8_E4M3.nearest(0.3), 0.3125);
/// assert_eq!("e3m2".parse::<Format>()?.max(), 14.0);
/// assert_eq!(Format::fixed(16, 8)?.nearest(1000.0), 128.0 - 1.0 / 256.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    kind: Kind,
    /// The number of exponent bits. For fixed point and integers it is the number of integer bits,
    /// including the sign.
    upper_bits: u8,
    fraction_bits: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    /// A float with subnormals, which overflows to infinity.
    Ieee,
    /// A float that follows IEEE's rules, and that matmul kernels round to by themselves.
    Tf32,
    /// A float like the Open Compute Project's, which saturates at its largest value.
    Ocp,
    /// A fixed-point format, which saturates at both ends.
    Fixed,
    /// The whole numbers of a range that is symmetric about 0. They saturate at both ends.
    Integer,
}

impl Format {
    /// IEEE single precision.
    pub const FP32: Self = Self::new(Kind::Ieee, 8, 23);
    /// TensorFloat-32, to which a GPU's tensor cores round FP32: 8 exponent and 10 fraction bits.
    pub const TF32: Self = Self::new(Kind::Tf32, 8, 10);
    /// bfloat16: 8 exponent and 7 fraction bits.
    pub const BF16: Self = Self::new(Kind::Ieee, 8, 7);
    /// IEEE half precision: 5 exponent and 10 fraction bits.
    pub const FP16: Self = Self::new(Kind::Ieee, 5, 10);
    /// The Open Compute Project's E4M3, which clamps larger magnitudes to 448.
    pub const FP8_E4M3: Self = Self::new(Kind::Ocp, 4, 3);
    /// The Open Compute Project's E5M2, which clamps larger magnitudes to 57,344.
    pub const FP8_E5M2: Self = Self::new(Kind::Ocp, 5, 2);
    /// The Open Compute Project's FP6 E2M3, which clamps larger magnitudes to 7.5.
    pub const FP6_E2M3: Self = Self::new(Kind::Ocp, 2, 3);
    /// The Open Compute Project's FP6 E3M2, which clamps larger magnitudes to 28.
    pub const FP6_E3M2: Self = Self::new(Kind::Ocp, 3, 2);
    /// The Open Compute Project's FP4 E2M1, which clamps larger magnitudes to 6.
    pub const FP4_E2M1: Self = Self::new(Kind::Ocp, 2, 1);
    /// The integers from −127 to 127.
    pub const INT8: Self = Self::new(Kind::Integer, 8, 0);
    /// The three values −1, 0 and 1.
    pub const TERNARY: Self = Self::new(Kind::Integer, 2, 0);

    const NAMED: [(&str, Self); 5] = [
        ("fp32", Self::FP32),
        ("tf32", Self::TF32),
        ("bf16", Self::BF16),
        ("fp16", Self::FP16),
        ("ternary", Self::TERNARY),
    ];

    const fn new(kind: Kind, upper_bits: u8, fraction_bits: u8) -> Self {
        Self { kind, upper_bits, fraction_bits }
    }

    /// Makes the float format `eXmY`, with 2 to 8 exponent bits and 0 to 23 fraction bits. It
    /// follows IEEE's rules, so it has subnormals and overflows to infinity.
    pub fn float(exponent_bits: u32, fraction_bits: u32) -> Result<Self> {
        if !(2..=8).contains(&exponent_bits) || fraction_bits > 23 {
            return Err(Error::Setting(format!(
                "e{exponent_bits}m{fraction_bits} is not a valid format: a float has 2 to 8 \
                 exponent bits and 0 to 23 fraction bits"
            )));
        }
        Ok(Self::new(Kind::Ieee, exponent_bits as u8, fraction_bits as u8))
    }

    /// Makes the float format `fpNeXmY` of N = 1 + X + Y bits, with 1 to 7 exponent bits and 0 to
    /// 16 fraction bits. As in the Open Compute Project's FP6 and FP4, every encoding is a finite
    /// number, and larger magnitudes are clamped. `fp8e4m3` and `fp8e5m2` are OCP's FP8, which
    /// spend some encodings on NaN and infinity.
    pub fn finite(exponent_bits: u32, fraction_bits: u32) -> Result<Self> {
        if !(1..=7).contains(&exponent_bits) || fraction_bits > 16 {
            return Err(Error::Setting(format!(
                "a finite float has 1 to 7 exponent bits and 0 to 16 fraction bits, not \
                 {exponent_bits} and {fraction_bits}"
            )));
        }
        Ok(Self::new(Kind::Ocp, exponent_bits as u8, fraction_bits as u8))
    }

    /// Makes the format `intN` of 2 to 24 bits, whose range is symmetric: `int4` goes from −7 to 7.
    pub fn integer(bits: u32) -> Result<Self> {
        if !(2..=24).contains(&bits) {
            return Err(Error::Setting(format!(
                "int{bits} is not a valid format: an integer has 2 to 24 bits"
            )));
        }
        Ok(Self::new(Kind::Integer, bits as u8, 0))
    }

    /// Whether this format's values are evenly spaced, as integers and fixed point are.
    pub(crate) fn is_fixed_point(self) -> bool {
        matches!(self.kind, Kind::Fixed | Kind::Integer)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.kind == Kind::Integer
    }

    /// Whether this is a float that clamps, as those of [`Format::finite`] do.
    pub(crate) fn is_finite_float(self) -> bool {
        self.kind == Kind::Ocp
    }

    /// The number of bits that a value would take in memory, without any scale.
    pub fn bits(self) -> u32 {
        u32::from(self.upper_bits + self.fraction_bits) + u32::from(!self.is_fixed_point())
    }

    /// Makes the fixed-point format `fixedB.F`: two's complement in 2 to 24 bits, of which
    /// `fraction_bits` come after the point. Values outside its range are clamped.
    pub fn fixed(bits: u32, fraction_bits: u32) -> Result<Self> {
        if !(2..=24).contains(&bits) || fraction_bits > bits {
            return Err(Error::Setting(format!(
                "fixed{bits}.{fraction_bits} is not a valid format: fixed point has 2 to 24 bits \
                 in all, which include the fraction bits"
            )));
        }
        Ok(Self::new(Kind::Fixed, (bits - fraction_bits) as u8, fraction_bits as u8))
    }

    /// The largest finite value.
    pub fn max(self) -> f32 {
        self.params().max
    }

    /// The smallest value above 0. For a float format, that is its smallest subnormal.
    pub fn min_positive(self) -> f32 {
        self.params().range()[0]
    }

    /// Rounds `x` to this format's nearest value, with ties to even. Infinities and NaN stay as
    /// they are.
    pub fn nearest(self, x: f32) -> f32 {
        self.params().round(x, None)
    }

    /// The dtype that holds this format's values.
    pub fn dtype(self) -> DType {
        match self {
            Self::FP16 => DType::F16,
            Self::BF16 => DType::BF16,
            _ => DType::F32,
        }
    }

    /// The format of a 16-bit dtype, and FP32 for any other dtype.
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::FP16,
            DType::BF16 => Self::BF16,
            _ => Self::FP32,
        }
    }

    /// The numbers that describe this format to the rounding kernels.
    pub(crate) fn params(self) -> FormatParams {
        let upper = i32::from(self.upper_bits);
        let fraction = i32::from(self.fraction_bits);
        let clamps = (!matches!(self.kind, Kind::Ieee | Kind::Tf32)).into();
        if self.is_fixed_point() {
            // Fixed point is evenly spaced, so it rounds as a float whose values are all subnormal.
            let least_exponent = upper - 1;
            let max = power_of_two(least_exponent) - power_of_two(-fraction);
            return FormatParams {
                digits: least_exponent + fraction,
                least_exponent,
                min: if self.is_integer() { -max } else { -power_of_two(least_exponent) },
                max,
                clamps,
            };
        }
        let bias = (1 << (upper - 1)) - 1;
        // IEEE's rules reserve the top exponent for infinity and NaN, and so does E5M2. OCP's E4M3
        // reserves only the last encoding of that exponent, and its smaller floats reserve none.
        let reserves_top = !self.is_finite_float() || self == Self::FP8_E5M2;
        let max = if self == Self::FP8_E4M3 {
            448.0
        } else {
            (2.0 - power_of_two(-fraction)) * power_of_two(bias + i32::from(!reserves_top))
        };
        FormatParams { digits: fraction, least_exponent: 1 - bias, min: -max, max, clamps }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, upper_bits, fraction_bits } = *self;
        let bits = self.bits();
        f.pad(&match (Self::NAMED.iter().find(|(_, format)| format == self), kind) {
            (Some((name, _)), _) => name.to_string(),
            (None, Kind::Fixed) => format!("fixed{bits}.{fraction_bits}"),
            (None, Kind::Integer) => format!("int{bits}"),
            (None, Kind::Ocp) => format!("fp{bits}e{upper_bits}m{fraction_bits}"),
            (None, _) => format!("e{upper_bits}m{fraction_bits}"),
        })
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let word = name.trim().to_lowercase();
        // The name of a finite float starts with its size, such as the `fp4` of `fp4e2m1`.
        let size = word.split_once('e').map_or("", |(size, _)| size);
        let numbers = |prefix: &str, between| {
            let (first, second) = word.strip_prefix(prefix)?.split_once(between)?;
            first.parse().ok().zip(second.parse().ok())
        };
        if let Some((_, format)) = Self::NAMED.iter().find(|(known, _)| *known == word) {
            Ok(*format)
        } else if let Some((exponent, fraction)) = numbers("e", 'm') {
            Self::float(exponent, fraction)
        } else if let Some((bits, fraction)) = numbers("fixed", '.') {
            Self::fixed(bits, fraction)
        } else if let Some(bits) = word.strip_prefix("int").and_then(|bits| bits.parse().ok()) {
            Self::integer(bits)
        } else if let Some((exponent, fraction)) = numbers(&format!("{size}e"), 'm')
            && size.starts_with("fp")
        {
            let format = Self::finite(exponent, fraction)?;
            if format.to_string() != word {
                let bits = format.bits();
                return Err(Error::Setting(format!("{word} has {bits} bits, so write {format}")));
            }
            Ok(format)
        } else {
            let known = Self::NAMED.map(|(name, _)| name).join(", ");
            Err(Error::Setting(format!(
                "the format {name:?} is not one of {known}, fp8e4m3, fp8e5m2, fp6e2m3, fp6e3m2, \
                 fp4e2m1, fpNeXmY, eXmY, intN or fixedB.F"
            )))
        }
    }
}

/// The numbers that describe a format to the rounding kernels. `kernels/round.cuh` has the same
/// struct, so the order of the fields matters.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct FormatParams {
    /// The number of fraction bits: between 2ᵉ and 2ᵉ⁺¹, the format's values are 2^(e − digits)
    /// apart.
    digits: i32,
    /// The exponent of the smallest normal value. Below that value, the spacing stays constant.
    least_exponent: i32,
    pub min: f32,
    pub max: f32,
    /// This is 1 if a value outside `min..=max` is clamped, and 0 if it becomes infinite.
    clamps: u32,
}

/// Computes 2ⁿ, for n from −126 to 127.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits(((n + 127) as u32) << 23)
}

/// The unbiased exponent of `x`.
#[inline(always)]
pub(super) fn exponent_of(x: f32) -> i32 {
    (x.to_bits() >> 23 & 0xff) as i32 - 127
}

/// Computes x·2ⁿ in two exact steps, since 2ⁿ itself may be outside FP32's range.
#[inline(always)]
pub(super) fn shift(x: f32, n: i32) -> f32 {
    x * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

impl FormatParams {
    /// The least e for which the format, times 2ᵉ, holds the magnitude `largest`.
    #[inline(always)]
    pub(super) fn exponent_to_hold(&self, largest: f32) -> i32 {
        let fraction = |x: f32| x.to_bits() << 9;
        exponent_of(largest) - exponent_of(self.max)
            + i32::from(fraction(largest) > fraction(self.max))
    }

    /// Scales the format by the smallest power of two that lets it hold the magnitude `largest`.
    /// The scale is limited so that the format stays within FP32's range.
    pub fn fitted(self, largest: f32) -> Self {
        let by = self
            .exponent_to_hold(largest)
            .clamp((-125 - self.least_exponent).min(0), (126 - exponent_of(self.max)).max(0));
        Self {
            least_exponent: self.least_exponent + by,
            min: shift(self.min, by),
            max: shift(self.max, by),
            ..self
        }
    }

    /// Returns the smallest magnitude above 0, the smallest normal one, and the largest. Fixed
    /// point has no subnormals, so there the first two are equal.
    pub fn range(&self) -> [f32; 3] {
        let normal = power_of_two(self.least_exponent);
        let least = shift(1.0, self.least_exponent - self.digits);
        [least, if normal > self.max { least } else { normal }, self.max]
    }

    /// Rounds `x` as if the format could not overflow. Without a `chance`, it rounds to nearest.
    ///
    /// For stochastic rounding, `chance` is a uniform draw from [0, 1). The magnitude then rounds
    /// up if the draw is below the fraction of the gap between its two neighbors that it covers.
    #[inline(always)]
    pub fn snap(&self, x: f32, chance: Option<f32>) -> f32 {
        let spacing = exponent_of(x).max(self.least_exponent) - self.digits;
        let steps = shift(x.abs(), -spacing);
        let whole = match chance {
            Some(chance) => steps.floor() + if chance < steps - steps.floor() { 1.0 } else { 0.0 },
            None => steps.round_ties_even(),
        };
        shift(whole, spacing).copysign(x)
    }

    /// Whether a result of [`Self::snap`] is outside the format's range.
    #[inline(always)]
    pub fn is_past(&self, snapped: f32) -> bool {
        (snapped < self.min) | (snapped > self.max)
    }

    /// Rounds `x` as [`Self::snap`] does, and then clamps it or makes it infinite if it is out of
    /// range. Infinities and NaN stay as they are, so that the optimizer still sees them.
    #[inline(always)]
    pub fn round(&self, x: f32, chance: Option<f32>) -> f32 {
        let snapped = self.snap(x, chance);
        let end = if x < 0.0 { self.min } else { self.max };
        let end = if self.clamps != 0 { end } else { f32::INFINITY.copysign(x) };
        let rounded = if self.is_past(snapped) { end } else { snapped };
        if x.is_finite() { rounded } else { x }
    }

    /// Scales `x`, rounds it and scales it back. A value past the format's range is clamped, but
    /// infinities and NaN stay as they are.
    #[inline(always)]
    pub fn round_scaled(&self, x: f32, [multiplier, scale]: [f32; 2], chance: Option<f32>) -> f32 {
        let rounded = self.snap((x * multiplier).max(self.min).min(self.max), chance) * scale;
        if x.is_finite() { rounded } else { x }
    }
}
