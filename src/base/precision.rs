//! Recipes: which formats a training step uses, and where.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Format, Result, Rounding};

/// A recipe for training: a preset, or one whose fields you have changed.
///
/// With both passes to nearest in FP32, TF32, BF16 or FP16, and unscaled, kernels really work in that
/// format. Any other pair is simulated: all is computed in FP32, but each matmul, convolution and
/// attention rounds its inputs by `forward`, and the gradient that reaches it by `backward`.
///
/// It parses from a preset's name or a format's, followed by any changes:
///
/// ```
/// use halfstep::{Format, Precision, Rounding};
///
/// let mut lean = Precision::BF16_KAHAN;
/// lean.moments = Rounding::to(Format::BF16).stochastic();
/// assert_eq!(lean, "bf16-kahan+moments=bf16-stochastic".parse()?);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Precision {
    /// Of the inputs of matmuls, convolutions and attention.
    pub forward: Rounding,
    /// Of the gradients of their results.
    pub backward: Rounding,
    /// How weights are kept between steps.
    pub weights: Weights,
    /// Of the moments of AdamW and SGD.
    pub moments: Rounding,
    /// The format of a model's residual stream: FP32, or the 16-bit format of both passes, which
    /// moves fewer bytes. A model applies it with [`Tensor::to_residual`](crate::Tensor::to_residual).
    pub residual: Format,
    /// With none, FP16 gradients are an error. To go without, ask for a static scale of 1.
    pub loss_scale: Option<LossScale>,
}

/// How weights are kept between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Weights {
    /// As they were made, which is FP32 unless you chose otherwise. The passes read a rounded copy.
    Master,
    /// Rounded after each update, with no copy in FP32.
    Pure(Rounding),
    /// As pure weights, with a second tensor in their format that carries what each rounding lost
    /// into the next update.
    Kahan(Rounding),
}

/// What the loss is multiplied by before the backward pass, to lift small FP16 gradients into range.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// Starts at 2¹⁶. It halves on an overflow, down to 2⁻¹⁴, and doubles after 2,000 clean steps,
    /// up to 2²⁴.
    Dynamic,
    /// A fixed positive factor. 1 is no scaling.
    Static(f64),
}

impl Precision {
    /// True FP32 throughout.
    pub const FP32: Self = Self::mixed(Format::FP32);
    /// FP32, but matmuls and convolutions round their inputs to 10 fraction bits, which lets a GPU
    /// use its tensor cores.
    pub const TF32: Self = Self::mixed(Format::TF32);
    /// BF16, which has FP32's range and so needs no loss scaling.
    pub const BF16: Self = Self::mixed(Format::BF16);
    /// FP16, with a dynamic loss scale.
    pub const FP16: Self = Self { loss_scale: Some(LossScale::Dynamic), ..Self::FP16_UNSCALED };
    /// FP16 with no loss scaling.
    pub const FP16_UNSCALED: Self = Self::unscaled(Format::FP16);
    /// FP16, with FP16 weights.
    pub const FP16_PURE: Self = Self { weights: Weights::Pure(Self::FP16.forward), ..Self::FP16 };
    /// BF16, with BF16 weights.
    pub const BF16_PURE: Self = Self { weights: Weights::Pure(Self::BF16.forward), ..Self::BF16 };
    /// BF16, with BF16 weights whose updates round stochastically.
    pub const BF16_STOCHASTIC: Self =
        Self { weights: Weights::Pure(Self::BF16.forward.stochastic()), ..Self::BF16 };
    /// BF16, with BF16 weights and Kahan summation.
    pub const BF16_KAHAN: Self = Self { weights: Weights::Kahan(Self::BF16.forward), ..Self::BF16 };
    /// Simulated FP8: E4M3 forward and E5M2 backward, scaled per tensor.
    pub const FP8: Self = Self {
        forward: Rounding::to(Format::FP8_E4M3).scaled(),
        backward: Rounding::to(Format::FP8_E5M2).scaled(),
        ..Self::FP32
    };

    const PRESETS: [(&str, Self); 10] = [
        ("fp32", Self::FP32),
        ("tf32", Self::TF32),
        ("bf16", Self::BF16),
        ("fp16", Self::FP16),
        ("fp16-unscaled", Self::FP16_UNSCALED),
        ("fp16-pure", Self::FP16_PURE),
        ("bf16-pure", Self::BF16_PURE),
        ("bf16-stochastic", Self::BF16_STOCHASTIC),
        ("bf16-kahan", Self::BF16_KAHAN),
        ("fp8", Self::FP8),
    ];

    const fn mixed(format: Format) -> Self {
        let (both, moments) = (Rounding::to(format), Rounding::to(Format::FP32));
        Self {
            forward: both,
            backward: both,
            weights: Weights::Master,
            moments,
            residual: Format::FP32,
            loss_scale: None,
        }
    }

    /// Both passes in `format` with no scaling of any kind, and FP32 weights and moments.
    pub const fn unscaled(format: Format) -> Self {
        Self { loss_scale: Some(LossScale::Static(1.0)), ..Self::mixed(format) }
    }

    /// Whether the passes are computed in FP32 and rounded, since no kernels work that way.
    pub fn is_simulated(self) -> bool {
        let native = [Format::FP32, Format::TF32, Format::BF16, Format::FP16].map(Rounding::to);
        self.forward != self.backward || !native.contains(&self.forward)
    }

    /// The dtype of a matmul's inputs and output.
    pub fn dtype(self) -> DType {
        if self.is_simulated() { DType::F32 } else { self.forward.dtype() }
    }

    /// The dtype of the residual stream. It is an error if no kernel can keep it in that format.
    pub(crate) fn residual_dtype(self) -> Result<DType> {
        let dtype = self.residual.dtype();
        if self.residual == Format::FP32 || dtype.has_16_bits() && dtype == self.dtype() {
            return Ok(dtype);
        }
        Err(Error::Setting(format!(
            "in {self}, the residual stream cannot be {}: it is fp32, or else bf16 or fp16 \
             where both passes are, as in bf16+residual=bf16",
            self.residual
        )))
    }

    /// What follows the name of `base` in the name of this recipe.
    fn changes(self, base: Self) -> String {
        let parts = |p: Self| {
            let scale = p.loss_scale.map_or("none".into(), |scale| scale.to_string());
            [
                format!("+forward={}", p.forward),
                format!("+backward={}", p.backward),
                format!("+weights={}", p.weights),
                format!("+moments={}", p.moments),
                format!("+residual={}", p.residual),
                format!("+loss-scale={scale}"),
            ]
        };
        parts(self).into_iter().filter(|part| !parts(base).contains(part)).collect()
    }

    fn changed(self, change: &str) -> Result<Self> {
        let (part, value) = change.split_once('=').unwrap_or((change, ""));
        Ok(match part.trim() {
            "forward" => Self { forward: value.parse()?, ..self },
            "backward" => Self { backward: value.parse()?, ..self },
            "weights" => Self { weights: value.parse()?, ..self },
            "moments" => Self { moments: value.parse()?, ..self },
            "residual" => Self { residual: value.parse()?, ..self },
            "loss-scale" | "loss_scale" if value.trim() == "none" => {
                Self { loss_scale: None, ..self }
            }
            "loss-scale" | "loss_scale" => Self { loss_scale: Some(value.parse()?), ..self },
            _ => {
                return Err(Error::Setting(format!(
                    "{change:?} does not set forward, backward, weights, moments, residual or loss-scale"
                )));
            }
        })
    }
}

/// The shortest name that parses to this recipe.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = self.forward.format.to_string();
        let bases = Self::PRESETS.into_iter().chain(format.parse().map(|base| (&*format, base)));
        let names = bases.map(|(name, base)| format!("{name}{}", self.changes(base)));
        f.pad(&names.min_by_key(String::len).unwrap_or_default())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lowered = name.to_lowercase();
        let mut words = lowered.split('+').map(str::trim);
        let first = words.next().unwrap_or_default();
        let unknown = |error| {
            let known = Self::PRESETS.map(|(name, _)| name).join(", ");
            Error::Setting(match first.parse::<Rounding>() {
                Ok(Rounding { format, .. }) => format!(
                    "{name:?} does not say what to round that way; write {format}+forward={first}, \
                     and likewise backward, weights or moments"
                ),
                Err(_) => format!("{name:?} is not a preset ({known}), and {error}"),
            })
        };
        let base = match Self::PRESETS.iter().find(|(known, _)| *known == first.replace('_', "-")) {
            Some((_, preset)) => *preset,
            None => Self::unscaled(first.parse().map_err(unknown)?),
        };
        let recipe = words.try_fold(base, Self::changed)?;
        recipe.residual_dtype().and(Ok(recipe))
    }
}

impl Weights {
    /// How they are rounded, unless they are masters.
    pub fn rounding(self) -> Option<Rounding> {
        if let Self::Pure(rounding) | Self::Kahan(rounding) = self { Some(rounding) } else { None }
    }
}

/// `master`, or a [`Rounding`], after which `-kahan` may follow.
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

/// `dynamic`, or the factor, which may be a power of two such as `2^-16`.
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
                "the loss scale {word:?} is not dynamic, or a finite number above 0"
            ))),
        }
    }
}
