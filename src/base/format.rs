//! Number formats as sets of values, and rounding to them. `kernels/round.cuh` mirrors the rounding.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Result};

/// A set of numbers that values are rounded to. FP32, FP16 and BF16 are also [dtypes](DType). The
/// others are simulated: their values are held in FP32.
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
    /// Those of the exponent, or in fixed point those before the point, with the sign.
    upper_bits: u8,
    fraction_bits: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Ieee,
    /// As IEEE, but matmul kernels do the rounding.
    Tf32,
    Ocp,
    Fixed,
}

impl Format {
    /// IEEE single precision.
    pub const FP32: Self = Self::new(Kind::Ieee, 8, 23);
    /// What a GPU's tensor cores make of FP32.
    pub const TF32: Self = Self::new(Kind::Tf32, 8, 10);
    /// Brain floating point.
    pub const BF16: Self = Self::new(Kind::Ieee, 8, 7);
    /// IEEE half precision.
    pub const FP16: Self = Self::new(Kind::Ieee, 5, 10);
    /// The Open Compute Project's E4M3, which reaches 448 and clamps there.
    pub const FP8_E4M3: Self = Self::new(Kind::Ocp, 4, 3);
    /// The Open Compute Project's E5M2, which reaches 57,344 and clamps there.
    pub const FP8_E5M2: Self = Self::new(Kind::Ocp, 5, 2);

    const NAMED: [(&str, Self); 6] = [
        ("fp32", Self::FP32),
        ("tf32", Self::TF32),
        ("bf16", Self::BF16),
        ("fp16", Self::FP16),
        ("fp8e4m3", Self::FP8_E4M3),
        ("fp8e5m2", Self::FP8_E5M2),
    ];

    const fn new(kind: Kind, upper_bits: u8, fraction_bits: u8) -> Self {
        Self { kind, upper_bits, fraction_bits }
    }

    /// `eXmY`: IEEE's rules, with subnormals and infinities, for 2 to 8 exponent bits and 0 to 23
    /// fraction bits.
    pub fn float(exponent_bits: u32, fraction_bits: u32) -> Result<Self> {
        if !(2..=8).contains(&exponent_bits) || fraction_bits > 23 {
            return Err(Error::Setting(format!(
                "e{exponent_bits}m{fraction_bits} is no format: a float has 2 to 8 exponent bits \
                 and 0 to 23 fraction bits"
            )));
        }
        Ok(Self::new(Kind::Ieee, exponent_bits as u8, fraction_bits as u8))
    }

    /// `fixedB.F`: two's complement in 2 to 24 bits, of which `fraction_bits` are after the point.
    /// It clamps.
    pub fn fixed(bits: u32, fraction_bits: u32) -> Result<Self> {
        if !(2..=24).contains(&bits) || fraction_bits > bits {
            return Err(Error::Setting(format!(
                "fixed{bits}.{fraction_bits} is no format: fixed point has 2 to 24 bits, and no \
                 more than those after the point"
            )));
        }
        Ok(Self::new(Kind::Fixed, (bits - fraction_bits) as u8, fraction_bits as u8))
    }

    /// The largest finite value.
    pub fn max(self) -> f32 {
        self.lattice().max
    }

    /// The smallest value above 0.
    pub fn min_positive(self) -> f32 {
        self.lattice().range()[0]
    }

    /// The value nearest to `x`, with ties to even. Infinities and NaN stay as they are.
    pub fn nearest(self, x: f32) -> f32 {
        self.lattice().round(x, None)
    }

    /// The dtype that holds this format's values.
    pub fn dtype(self) -> DType {
        match self {
            Self::FP16 => DType::F16,
            Self::BF16 => DType::BF16,
            _ => DType::F32,
        }
    }

    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::FP16,
            DType::BF16 => Self::BF16,
            _ => Self::FP32,
        }
    }

    pub(crate) fn lattice(self) -> FormatParams {
        let (upper, fraction) = (i32::from(self.upper_bits), i32::from(self.fraction_bits));
        let clamps = matches!(self.kind, Kind::Ocp | Kind::Fixed).into();
        if self.kind == Kind::Fixed {
            // A float whose values are all subnormal.
            let (digits, least_exponent) = (upper + fraction - 1, upper - 1);
            let min = -power(least_exponent);
            return FormatParams {
                digits,
                least_exponent,
                min,
                max: -min - power(-fraction),
                clamps,
            };
        }
        let bias = (1 << (upper - 1)) - 1;
        // OCP's E4M3 has numbers where IEEE has infinities, and all but one of its NaNs.
        let max =
            if self == Self::FP8_E4M3 { 448.0 } else { (2.0 - power(-fraction)) * power(bias) };
        FormatParams { digits: fraction, least_exponent: 1 - bias, min: -max, max, clamps }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, upper_bits, fraction_bits } = *self;
        match Self::NAMED.iter().find(|(_, format)| format == self) {
            Some((name, _)) => f.pad(name),
            None if kind == Kind::Fixed => {
                f.pad(&format!("fixed{}.{fraction_bits}", upper_bits + fraction_bits))
            }
            None => f.pad(&format!("e{upper_bits}m{fraction_bits}")),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let word = name.trim().to_lowercase();
        let numbers = |prefix, between| {
            let (first, second) = word.strip_prefix(prefix)?.split_once(between)?;
            first.parse().ok().zip(second.parse().ok())
        };
        if let Some((_, format)) = Self::NAMED.iter().find(|(known, _)| *known == word) {
            Ok(*format)
        } else if let Some((exponent, fraction)) = numbers("e", 'm') {
            Self::float(exponent, fraction)
        } else if let Some((bits, fraction)) = numbers("fixed", '.') {
            Self::fixed(bits, fraction)
        } else {
            let known = Self::NAMED.map(|(name, _)| name).join(", ");
            Err(Error::Setting(format!("the format {name:?} is not {known}, eXmY or fixedB.F")))
        }
    }
}

/// How a tensor is brought into a [`Format`]. A format alone converts to the plain way: to nearest,
/// and unscaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rounding {
    /// The values to round to.
    pub format: Format,
    /// Whether a value goes to either neighbour, by chances that make it right on average. The
    /// draws follow from the [`seed`](crate::seed), and are the same on every device.
    pub stochastic: bool,
    /// Whether the format is first scaled by the least power of two that lets it hold the tensor's
    /// largest magnitude.
    pub scaled: bool,
}

impl Rounding {
    /// To nearest, and unscaled.
    pub const fn to(format: Format) -> Self {
        Self { format, stochastic: false, scaled: false }
    }

    /// The same, but stochastic.
    pub const fn stochastic(self) -> Self {
        Self { stochastic: true, ..self }
    }

    /// The same, but scaled per tensor.
    pub const fn scaled(self) -> Self {
        Self { scaled: true, ..self }
    }

    /// The dtype that holds the results.
    pub(crate) fn dtype(self) -> DType {
        if self.scaled { DType::F32 } else { self.format.dtype() }
    }

    /// Whether it changes no FP32 value.
    pub(crate) fn is_exact(self) -> bool {
        self.format == Format::FP32
    }
}

impl From<Format> for Rounding {
    fn from(format: Format) -> Self {
        Self::to(format)
    }
}

/// The format's name, and then `-stochastic` and `-scaled` where they hold.
impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stochastic = if self.stochastic { "-stochastic" } else { "" };
        f.pad(&format!("{}{stochastic}{}", self.format, if self.scaled { "-scaled" } else { "" }))
    }
}

impl FromStr for Rounding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut words = name.split('-');
        let plain = Self::to(words.next().unwrap_or_default().parse()?);
        words.try_fold(plain, |rounding, word| match word.trim().to_lowercase().as_str() {
            "stochastic" => Ok(rounding.stochastic()),
            "scaled" => Ok(rounding.scaled()),
            _ => Err(Error::Setting(format!("in {name:?}, {word:?} is not stochastic or scaled"))),
        })
    }
}

/// A format as kernels take it.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct FormatParams {
    /// Between 2ᵉ and 2ᵉ⁺¹, values are 2^(e − digits) apart.
    digits: i32,
    /// Below 2 to this power, they get no closer.
    least_exponent: i32,
    min: f32,
    max: f32,
    /// Whether a value past an end becomes that end, and not infinite.
    clamps: u32,
}

/// 2ⁿ, for n from −126 to 127.
#[inline(always)]
fn power(n: i32) -> f32 {
    f32::from_bits(((n + 127) as u32) << 23)
}

#[inline(always)]
fn exponent(x: f32) -> i32 {
    (x.to_bits() >> 23 & 0xff) as i32 - 127
}

/// x·2ⁿ in two exact steps, since 2ⁿ itself may be outside FP32.
#[inline(always)]
fn shift(x: f32, n: i32) -> f32 {
    x * power(n >> 1) * power(n - (n >> 1))
}

impl FormatParams {
    /// Scaled to hold the magnitude `largest`, as far as FP32's own range lets it.
    pub fn fitted(self, largest: f32) -> Self {
        let fraction = |x: f32| x.to_bits() << 9;
        let by = exponent(largest) - exponent(self.max)
            + i32::from(fraction(largest) > fraction(self.max));
        let by = by.clamp((-125 - self.least_exponent).min(0), (126 - exponent(self.max)).max(0));
        let (min, max) = (shift(self.min, by), shift(self.max, by));
        Self { least_exponent: self.least_exponent + by, min, max, ..self }
    }

    /// The least magnitude above 0, the least normal one, and the greatest.
    pub fn range(&self) -> [f32; 3] {
        let (normal, least) =
            (power(self.least_exponent), shift(1.0, self.least_exponent - self.digits));
        [least, if normal > self.max { least } else { normal }, self.max]
    }

    /// Rounds as if the format had no ends: to nearest, or up in magnitude if `chance`, which is
    /// in [0, 1), is below the share of the way there.
    #[inline(always)]
    pub fn snap(&self, x: f32, chance: Option<f32>) -> f32 {
        let spacing = exponent(x).max(self.least_exponent) - self.digits;
        let steps = shift(x.abs(), -spacing);
        let whole = match chance {
            Some(chance) => steps.floor() + if chance < steps - steps.floor() { 1.0 } else { 0.0 },
            None => steps.round_ties_even(),
        };
        shift(whole, spacing).copysign(x)
    }

    #[inline(always)]
    pub fn is_past(&self, snapped: f32) -> bool {
        (snapped < self.min) | (snapped > self.max)
    }

    #[inline(always)]
    pub fn round(&self, x: f32, chance: Option<f32>) -> f32 {
        let snapped = self.snap(x, chance);
        let end = if x < 0.0 { self.min } else { self.max };
        let end = if self.clamps != 0 { end } else { f32::INFINITY.copysign(x) };
        let rounded = if self.is_past(snapped) { end } else { snapped };
        if x.is_finite() { rounded } else { x }
    }
}
