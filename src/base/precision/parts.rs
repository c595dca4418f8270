//! The values that the parts of a recipe can take, and their names.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, Rounding};

/// How weights are stored between steps.
///
/// ```
/// use halfstep::{Format, Precision, Weights};
///
/// assert_eq!(Precision::BF16.weights, Weights::Master);
/// assert_eq!("bf16-kahan".parse::<Weights>()?, Weights::Kahan(Format::BF16.into()));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Weights {
    /// Weights stay in the dtype in which they were made, which is FP32 unless you chose otherwise.
    /// The forward and backward passes read a rounded copy.
    Master,
    /// Weights are rounded after each update, and there is no FP32 master copy.
    Pure(Rounding),
    /// Weights are rounded after each update, with Kahan summation: a second tensor in the same
    /// format holds what the rounding lost, and adds it to the next update.
    Kahan(Rounding),
}

/// The factor by which the loss is multiplied before the backward pass, so that small FP16 gradients
/// do not underflow. The optimizer divides it out again, as PyTorch's `GradScaler` does.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, LossScale, Precision, Tensor};
///
/// let model = Linear::new(4, 1, Device::Cpu)?;
/// let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1))
///     .precision(Precision::FP16)
///     .loss_scale(LossScale::Static(256.0));
/// let x = Tensor::randn(&[8, 4], Device::Cpu)?;
/// optimizer.backward(&optimizer.autocast(|| model.forward(&x)?.mean(..))?)?;
/// assert_eq!(optimizer.step()?.loss_scale, 256.0);
/// assert_eq!("2^8".parse::<LossScale>()?, LossScale::Static(256.0));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// The scale starts at 2¹⁶. It halves after each overflow, down to 2⁻¹⁴, and doubles after
    /// 2,000 steps without one, up to 2²⁴.
    Dynamic,
    /// The scale is this positive number throughout. A scale of 1 turns scaling off.
    Static(f64),
}

/// The size to which an optimizer packs its moments. Each block of a moment is divided by its
/// largest magnitude, and each value is stored as its index in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MomentBits {
    /// A value takes a byte, in blocks of 256.
    Eight,
    /// A value takes half a byte, in blocks of 128.
    Four,
}

/// How the products of an FP8 matmul are summed. FP8 tensor cores keep only 13 fraction bits of
/// their sums, and the CPU can simulate that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulator {
    /// The device sums in its own way: on its FP8 tensor cores if it has them, and otherwise in FP32.
    Native,
    /// The CPU sums as an H100's tensor cores do.
    H100 {
        /// Whether the short sum is added to an FP32 one after every 128 products.
        promoted: bool,
    },
    /// The CPU sums as the tensor cores of an Ada GPU do.
    Ada {
        /// Whether the short sum is added to an FP32 one after every 128 products.
        promoted: bool,
    },
}

impl Weights {
    /// How the weights are rounded after an update, or `None` for master weights.
    pub fn rounding(self) -> Option<Rounding> {
        if let Self::Pure(rounding) | Self::Kahan(rounding) = self { Some(rounding) } else { None }
    }
}

/// Writes `master`, or the name of a [`Rounding`] with `-kahan` after it where that applies.
impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Master => f.pad("master"),
            Self::Pure(rounding) => rounding.fmt(f),
            Self::Kahan(rounding) => f.pad(&format!("{rounding}-kahan")),
        }
    }
}

impl FromStr for Weights {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_lowercase() {
            name if name == "master" => Ok(Self::Master),
            name if name.contains("-kahan") => name.replace("-kahan", "").parse().map(Self::Kahan),
            name => name.parse().map(Self::Pure),
        }
    }
}

/// Writes `dynamic`, or the factor. A small power of two is written in the form `2^-16`.
impl fmt::Display for LossScale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dynamic => f.pad("dynamic"),
            Self::Static(x) if *x < 0.25 && x.log2().round().exp2() == *x => {
                f.pad(&format!("2^{}", x.log2()))
            }
            Self::Static(factor) => f.pad(&factor.to_string()),
        }
    }
}

impl FromStr for LossScale {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let power = word.trim().strip_prefix("2^").map(|power| power.parse().map(f64::exp2));
        match power.unwrap_or_else(|| word.trim().parse()) {
            Ok(factor) if factor > 0.0 && f64::is_finite(factor) => Ok(Self::Static(factor)),
            _ if word.trim().eq_ignore_ascii_case("dynamic") => Ok(Self::Dynamic),
            _ => Err(Error::Setting(format!(
                "the loss scale must be \"dynamic\" or a finite number above 0, not {word:?}"
            ))),
        }
    }
}

/// Writes `8bit` or `4bit`.
impl fmt::Display for MomentBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Eight { "8bit" } else { "4bit" })
    }
}

impl Accumulator {
    const NAMED: [(&str, Self); 5] = [
        ("native", Self::Native),
        ("h100", Self::H100 { promoted: true }),
        ("h100-unpromoted", Self::H100 { promoted: false }),
        ("ada", Self::Ada { promoted: true }),
        ("ada-unpromoted", Self::Ada { promoted: false }),
    ];
}

/// Writes `native`, `h100` or `ada`, with `-unpromoted` after it where that applies.
impl fmt::Display for Accumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED.iter().find(|(_, x)| x == self).expect("each has a name").0)
    }
}

impl FromStr for Accumulator {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let found = Self::NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
        found.map(|(_, accumulator)| *accumulator).ok_or_else(|| {
            let known = Self::NAMED.map(|(name, _)| name).join(", ");
            Error::Setting(format!("the accumulator {word:?} is not one of {known}"))
        })
    }
}
