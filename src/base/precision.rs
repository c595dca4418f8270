//! Recipes: which formats a training step uses, and where.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Format, Result, Rounding};

/// A precision recipe, which says what format each part of training uses. Start from a preset, change
/// any fields, and give it to [`Optimizer::precision`](crate::optim::Optimizer::precision).
///
/// If both passes round to nearest and without scaling to the same one of FP32, TF32, BF16 and FP16,
/// kernels really compute in that format. Any other recipe is simulated. Everything is then computed
/// in FP32, but each matmul, convolution and attention rounds its inputs by `forward`, and the
/// gradient of its result by `backward`.
///
/// A recipe parses from the name of a preset or a format, followed by any changes:
///
/// ```
/// use halfstep::{Format, Precision, Rounding};
///
/// let mut lean = Precision::BF16_KAHAN;
/// lean.moments = Rounding::to(Format::BF16).stochastic();
/// assert_eq!(lean, "bf16-kahan+moments=bf16-stochastic".parse()?);
/// assert!(!lean.is_simulated() && Precision::FP8.is_simulated());
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Precision {
    /// How the inputs of matmuls, convolutions and attention are rounded.
    pub forward: Rounding,
    /// How the gradients of the results of matmuls, convolutions and attention are rounded.
    pub backward: Rounding,
    /// How weights are stored between steps.
    pub weights: Weights,
    /// How AdamW's moments and SGD's momentum are rounded between steps.
    pub moments: Rounding,
    /// The format of a model's residual stream. It is FP32, or else the 16-bit format of both
    /// passes, which moves fewer bytes. A model applies it by calling
    /// [`Tensor::to_residual`](crate::Tensor::to_residual).
    pub residual: Format,
    /// The loss scale. An FP16 backward pass is an error if this is `None`, so to train in FP16
    /// without scaling, ask for a static scale of 1.
    pub loss_scale: Option<LossScale>,
}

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

impl Precision {
    /// FP32 throughout, without TF32.
    pub const FP32: Self = Self::mixed(Format::FP32);
    /// FP32, but matmuls and convolutions round their inputs to 10 fraction bits, which lets a GPU
    /// use its tensor cores.
    pub const TF32: Self = Self::mixed(Format::TF32);
    /// BF16 with FP32 master weights. BF16 has FP32's range, so it needs no loss scaling.
    pub const BF16: Self = Self::mixed(Format::BF16);
    /// FP16 with FP32 master weights and a dynamic loss scale.
    pub const FP16: Self = Self { loss_scale: Some(LossScale::Dynamic), ..Self::FP16_UNSCALED };
    /// FP16 with FP32 master weights and no loss scaling.
    pub const FP16_UNSCALED: Self = Self::unscaled(Format::FP16);
    /// FP16 with FP16 weights and a dynamic loss scale.
    pub const FP16_PURE: Self = Self { weights: Weights::Pure(Self::FP16.forward), ..Self::FP16 };
    /// BF16 with BF16 weights.
    pub const BF16_PURE: Self = Self { weights: Weights::Pure(Self::BF16.forward), ..Self::BF16 };
    /// BF16 with BF16 weights whose updates round stochastically.
    pub const BF16_STOCHASTIC: Self =
        Self { weights: Weights::Pure(Self::BF16.forward.stochastic()), ..Self::BF16 };
    /// BF16 with BF16 weights and Kahan summation.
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

    /// Makes a recipe with both passes in `format`, and everything else in FP32.
    const fn mixed(format: Format) -> Self {
        Self {
            forward: Rounding::to(format),
            backward: Rounding::to(format),
            weights: Weights::Master,
            moments: Rounding::to(Format::FP32),
            residual: Format::FP32,
            loss_scale: None,
        }
    }

    /// Makes a recipe with both passes in `format`, FP32 weights and moments, and neither loss
    /// scaling nor per-tensor scaling.
    pub const fn unscaled(format: Format) -> Self {
        Self { loss_scale: Some(LossScale::Static(1.0)), ..Self::mixed(format) }
    }

    /// Whether both passes are computed in FP32 and then rounded, because no kernel works in this
    /// recipe's formats.
    pub fn is_simulated(self) -> bool {
        let native = [Format::FP32, Format::TF32, Format::BF16, Format::FP16].map(Rounding::to);
        self.forward != self.backward || !native.contains(&self.forward)
    }

    /// The dtype of a matmul's inputs and output.
    pub fn dtype(self) -> DType {
        if self.is_simulated() { DType::F32 } else { self.forward.dtype() }
    }

    /// The dtype of the residual stream. This fails if the kernels cannot keep the stream in the
    /// format that the recipe asks for.
    pub(crate) fn residual_dtype(self) -> Result<DType> {
        let dtype = self.residual.dtype();
        if self.residual == Format::FP32 || dtype.has_16_bits() && dtype == self.dtype() {
            return Ok(dtype);
        }
        Err(Error::Setting(format!(
            "in {self}, the residual stream cannot be {}: it must be fp32, or the 16-bit format \
             of both passes, as in bf16+residual=bf16",
            self.residual
        )))
    }

    /// Whether this recipe sets a loss scale of its own, as `fp16+loss-scale=256` does.
    pub fn has_own_loss_scale(self) -> bool {
        self.loss_scale != self.shortest_name().1.loss_scale
    }

    /// Returns the shortest name that parses to this recipe, and the recipe that the name starts from.
    fn shortest_name(self) -> (String, Self) {
        let format = self.forward.format.to_string();
        let bases = Self::PRESETS.into_iter().chain(format.parse().map(|base| (&*format, base)));
        let names = bases.map(|(name, base)| (format!("{name}{}", self.suffixes(base)), base));
        names.min_by_key(|(name, _)| name.len()).expect("there are presets")
    }

    /// Lists how this recipe differs from `base`, as the `+field=value` suffixes of its name.
    fn suffixes(self, base: Self) -> String {
        let fields = |Self { forward, backward, weights, moments, residual, loss_scale }| {
            let loss_scale = loss_scale.map_or("none".into(), |scale| scale.to_string());
            [
                format!("+forward={forward}"),
                format!("+backward={backward}"),
                format!("+weights={weights}"),
                format!("+moments={moments}"),
                format!("+residual={residual}"),
                format!("+loss-scale={loss_scale}"),
            ]
        };
        fields(self).into_iter().filter(|field| !fields(base).contains(field)).collect()
    }

    /// Applies one `field=value` from a recipe's name.
    fn with_change(mut self, change: &str) -> Result<Self> {
        let (field, value) = change.split_once('=').unwrap_or((change, ""));
        match field.trim() {
            "forward" => self.forward = value.parse()?,
            "backward" => self.backward = value.parse()?,
            "weights" => self.weights = value.parse()?,
            "moments" => self.moments = value.parse()?,
            "residual" => self.residual = value.parse()?,
            "loss-scale" | "loss_scale" if value.trim() == "none" => self.loss_scale = None,
            "loss-scale" | "loss_scale" => self.loss_scale = Some(value.parse()?),
            _ => {
                return Err(Error::Setting(format!(
                    "{change:?} does not set forward, backward, weights, moments, residual or loss-scale"
                )));
            }
        }
        Ok(self)
    }
}

/// Writes the shortest name that parses to this recipe.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.shortest_name().0)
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
                    "{name:?} does not say which tensors to round that way; write \
                     {format}+forward={first}, or name backward, weights or moments"
                ),
                Err(_) => format!("{name:?} is not a preset ({known}), and {error}"),
            })
        };
        let base = match Self::PRESETS.iter().find(|(known, _)| *known == first.replace('_', "-")) {
            Some((_, preset)) => *preset,
            None => Self::unscaled(first.parse().map_err(unknown)?),
        };
        let recipe = words.try_fold(base, Self::with_change)?;
        recipe.residual_dtype().and(Ok(recipe))
    }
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
