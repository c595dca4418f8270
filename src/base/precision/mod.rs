//! Recipes: which formats a training step uses, and where. `names.rs` reads and writes their names.

mod names;
mod parts;

use std::hash::Hash;

pub use parts::{Accumulator, LossScale, MomentBits, Weights};

use crate::{DType, Error, Format, Group, Result, Rounding, Scale, Scaling};

/// A precision recipe, which says what format each part of training uses. Start from a preset, change
/// any fields, and give it to [`Optimizer::precision`](crate::optim::Optimizer::precision).
///
/// If both passes round to nearest and without scaling to the same one of FP32, TF32, BF16 and FP16,
/// kernels really compute in that format. Any other recipe is simulated: each product rounds its
/// factors, and multiplies them in FP32. A GPU with FP8 tensor cores runs the four `fp8-` presets
/// on those instead.
///
/// A linear layer has three products, of its input X, its weight W and its result's gradient G.
/// Each product rounds both of its factors along the axis that it sums over.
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
///
/// let mut ablated = Precision::NVFP4;
/// ablated.hadamard = 0;
/// assert_eq!(ablated.to_string(), "nvfp4+hadamard=0");
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Precision {
    /// How the inputs of matmuls, convolutions and attention are rounded.
    pub forward: Rounding,
    /// How a product rounds W, if not by `forward`.
    pub forward_weights: Option<Rounding>,
    /// How the gradients of the results of matmuls, convolutions and attention are rounded.
    pub backward: Rounding,
    /// Whether the backward products round X and W anew, along their own summed axes. If not, they
    /// reuse the values of the forward product.
    pub requantize: bool,
    /// The size of the Hadamard transform that mixes the tokens of X and G before they are rounded
    /// for the weight's gradient. It is a power of two up to 128, or 0 for no transform.
    pub hadamard: usize,
    /// The format of all that a simulated recipe does not round: the tensors between ops, and the
    /// [parts](Part) that stay wide. It is FP32, BF16 or FP16.
    pub wide: Format,
    /// Whether attention's own products stay wide. Its projections do not follow this setting.
    pub wide_attention: bool,
    /// Whether the output head stays wide.
    pub wide_head: bool,
    /// The percentage of a model's linear layers that stay wide, counted from the last one.
    pub wide_layers: u32,
    /// The number of past steps from which a [delayed scale](Scale::Delayed) is taken.
    pub amax_history: usize,
    /// A delayed scale leaves room for values that are 2 to this power larger than the past ones.
    pub margin: u32,
    /// How the products of an FP8 matmul are summed.
    pub accumulator: Accumulator,
    /// How weights are stored between steps.
    pub weights: Weights,
    /// How AdamW's moments and the momentum of Muon or SGD are rounded between steps.
    pub moments: Rounding,
    /// The size to which the moments are packed between steps, if they are. `moments` must then be
    /// FP32, in which the moments of a tensor that is too small to pack stay.
    pub moment_bits: Option<MomentBits>,
    /// The format of a model's residual stream. It is FP32, or else the 16-bit format of both
    /// passes, which moves fewer bytes. A model applies it by calling
    /// [`Tensor::to_residual`](crate::Tensor::to_residual).
    pub residual: Format,
    /// The loss scale. An FP16 backward pass is an error if this is `None`, so to train in FP16
    /// without scaling, ask for a static scale of 1.
    pub loss_scale: Option<LossScale>,
}

/// A part of a model that a recipe may keep [wide](Precision::wide). Language models mark their
/// parts themselves, and another model does so with [`Part::run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// The products of attention itself, without its projections.
    Attention,
    /// The output head.
    Head,
    /// A linear layer other than the head.
    Layer {
        /// The layer's place in the order in which the layers run, from 0.
        index: usize,
        /// The number of such layers in the model.
        count: usize,
    },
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

    /// Transformer Engine's current scaling: E4M3 forward and E5M2 backward, scaled per tensor.
    pub const FP8_TENSOR: Self = Self::fp8_by_tensor(Scale::Float);
    /// Transformer Engine's delayed scaling, which takes each tensor's scale from earlier steps.
    pub const FP8_DELAYED: Self = Self::fp8_by_tensor(Scale::Delayed);
    /// torchao's row-wise recipe: E4M3, with a power of two as the scale of each row.
    pub const FP8_ROW: Self = Self::narrow(
        Rounding::to(Format::FP8_E4M3)
            .scaled_by(Scaling::new(Group::Row, Scale::PowerOfTwo).epsilon(12)),
    );
    /// DeepSeek-V3's recipe: E4M3 in blocks of 128, W in tiles of 128 × 128, and BF16 moments.
    pub const FP8_BLOCK: Self = Self {
        forward_weights: Some(Rounding::fp8(Group::Tile(128))),
        moments: Rounding::to(Format::BF16),
        ..Self::narrow(Rounding::fp8(Group::Block(128)))
    };
    /// MXFP8: E4M3 in blocks of 32, each with a power of two as its scale.
    pub const MXFP8: Self = Self::narrow(Rounding::mx(Format::FP8_E4M3));
    /// The recipe of MXFP8, in E2M3.
    pub const MXFP6: Self = Self::narrow(Rounding::mx(Format::FP6_E2M3));
    /// The recipe of NVFP4, in MXFP4 and with a Hadamard transform of 32.
    pub const MXFP4: Self = Self::four_bits(Rounding::mx(Format::FP4_E2M1), 32);
    /// NVIDIA's NVFP4 recipe: E2M1 in blocks of 16 under two levels of scales, W in square tiles,
    /// stochastic gradients, a Hadamard transform, and the last 15% of the layers in BF16.
    pub const NVFP4: Self = Self::four_bits(Rounding::NVFP4, 16);
    /// torchao's INT8 training, with one scale along the whole summed axis of each factor.
    pub const INT8: Self = Self::narrow(Rounding::integers(Format::INT8));
    /// BitNet b1.58: W is ternary, X is INT8 by token, and G is not rounded.
    pub const BITNET: Self = Self {
        forward_weights: Some(Rounding::integers(Format::TERNARY)),
        backward: Rounding::to(Format::FP32),
        requantize: false,
        ..Self::narrow(
            Rounding::to(Format::INT8).scaled_by(Scaling::new(Group::Row, Scale::Float).epsilon(5)),
        )
    };

    /// Makes a recipe with both passes in `format`, and everything else in FP32.
    const fn mixed(format: Format) -> Self {
        Self {
            forward: Rounding::to(format),
            forward_weights: None,
            backward: Rounding::to(format),
            requantize: true,
            hadamard: 0,
            wide: Format::FP32,
            wide_attention: false,
            wide_head: false,
            wide_layers: 0,
            amax_history: 1024,
            margin: 0,
            accumulator: Accumulator::Native,
            weights: Weights::Master,
            moments: Rounding::to(Format::FP32),
            moment_bits: None,
            residual: Format::FP32,
            loss_scale: None,
        }
    }

    /// Makes a recipe that is BF16, but for linear layers whose factors are rounded by `rounding`.
    const fn narrow(rounding: Rounding) -> Self {
        Self {
            forward: rounding,
            backward: rounding,
            wide: Format::BF16,
            wide_attention: true,
            wide_head: true,
            ..Self::FP32
        }
    }

    const fn fp8_by_tensor(scale: Scale) -> Self {
        let scaling = Scaling { epsilon: None, ..Scaling::new(Group::Tensor, scale) };
        Self {
            backward: Rounding::to(Format::FP8_E5M2).scaled_by(scaling),
            ..Self::narrow(Rounding::to(Format::FP8_E4M3).scaled_by(scaling))
        }
    }

    /// Makes NVFP4's recipe for a `rounding` in blocks of `size`.
    const fn four_bits(rounding: Rounding, size: usize) -> Self {
        let in_tiles = Scaling { group: Group::Tile(size), ..rounding.scaling };
        Self {
            forward_weights: Some(rounding.scaled_by(in_tiles)),
            backward: rounding.stochastic(),
            hadamard: size,
            wide_layers: 15,
            ..Self::narrow(rounding)
        }
    }

    /// Makes a recipe with both passes in `format`, FP32 weights and moments, and neither loss
    /// scaling nor per-tensor scaling.
    pub const fn unscaled(format: Format) -> Self {
        Self { loss_scale: Some(LossScale::Static(1.0)), ..Self::mixed(format) }
    }

    /// How a product rounds W.
    pub fn weight_rounding(self) -> Rounding {
        self.forward_weights.unwrap_or(self.forward)
    }

    /// How a product rounds X, W and G.
    pub(crate) fn roundings(self) -> [Rounding; 3] {
        [self.forward, self.weight_rounding(), self.backward]
    }

    /// Whether products round their factors to a format that is not FP32, TF32, BF16 or FP16
    /// throughout. [`Device::simulates`](crate::Device::simulates) says whether a device has to
    /// emulate that.
    pub fn is_simulated(self) -> bool {
        self.roundings() != [self.forward; 3] || !self.forward.is_native() || self.hadamard > 0
    }

    /// Whether the products of a linear layer are of a kind that FP8 tensor cores can multiply.
    pub(crate) fn is_fp8(self) -> bool {
        let fits = |rounding: &Rounding| {
            let Scaling { group, scale, .. } = rounding.scaling;
            let groups = [Group::Tensor, Group::Row, Group::Block(128), Group::Tile(128)];
            let scales = [Scale::PowerOfTwo, Scale::Floor, Scale::Float, Scale::Delayed];
            [Format::FP8_E4M3, Format::FP8_E5M2].contains(&rounding.format)
                && !rounding.stochastic
                && (!rounding.scaled || groups.contains(&group) && scales.contains(&scale))
        };
        self.roundings().iter().all(fits) && self.requantize && self.hadamard == 0
    }

    /// Whether the weights or the moments are rounded to a format that FP32 numbers have to hold.
    pub(crate) fn emulates_storage(self) -> bool {
        let is_held = |x: Rounding| !x.is_exact() && x.dtype() == DType::F32;
        is_held(self.moments) || self.weights.rounding().is_some_and(is_held)
    }

    /// The dtype of a matmul's output, and of its inputs before any simulated rounding.
    pub fn dtype(self) -> DType {
        if self.is_simulated() { self.wide.dtype() } else { self.forward.dtype() }
    }

    /// The recipe in which `part` of a model runs, if that part stays wide.
    pub(crate) fn widened(&self, part: Part) -> Option<Self> {
        let is_wide = match part {
            Part::Attention => self.wide_attention,
            Part::Head => self.wide_head,
            Part::Layer { index, count } => {
                let wide = (count.saturating_mul(self.wide_layers as usize) + 50) / 100;
                self.wide_layers > 0 && index >= count.saturating_sub(wide.max(1))
            }
        };
        is_wide.then(|| Self::mixed(self.wide))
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

    /// A value that hashes alike for recipes that differ at most in the factor of a static loss scale.
    pub(crate) fn hash_key(self) -> impl Hash {
        (
            (self.roundings(), self.requantize, self.hadamard, self.accumulator),
            (self.wide, self.wide_attention, self.wide_head, self.wide_layers),
            (self.amax_history, self.margin),
            (self.weights, self.moments, self.moment_bits, self.residual),
            self.loss_scale.map(|mode| mode == LossScale::Dynamic),
        )
    }

    /// Fails, and says why, if a field is out of its range or does not fit another.
    pub fn check(self) -> Result<()> {
        let stored = [self.moments].into_iter().chain(self.weights.rounding());
        self.roundings().into_iter().chain(stored.clone()).try_for_each(Rounding::check)?;
        let rules = [
            (
                [Format::FP32, Format::BF16, Format::FP16].contains(&self.wide),
                "wide must be fp32, bf16 or fp16",
            ),
            (
                [0, 2, 4, 8, 16, 32, 64, 128].contains(&self.hadamard),
                "hadamard must be a power of two from 2 to 128, or 0 for no transform",
            ),
            (
                self.requantize || self.hadamard == 0,
                "a Hadamard transform needs requantize=true, since X is rounded after it",
            ),
            (
                self.moment_bits.is_none() || self.moments == Format::FP32.into(),
                "the moments are packed, so the field `moments` must be FP32",
            ),
            (self.wide_layers <= 100, "wide-layers is a percentage, up to 100"),
            ((1..=65536).contains(&self.amax_history), "amax-history must be 1 to 65536 steps"),
            (
                self.accumulator == Accumulator::Native || self.is_fp8(),
                "an accumulator needs a recipe that FP8 tensor cores can run, such as fp8-tensor: \
                 E4M3 or E5M2 rounded to nearest, scaled by tensor, row, block128 or tile128",
            ),
            (self.margin <= 32, "margin must be 0 to 32"),
            (
                !stored.into_iter().any(Rounding::is_delayed),
                "only the factors of products can have a delayed scale, not weights or moments",
            ),
        ];
        match rules.iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(Error::Setting(format!("in {self}, {rule}"))),
            None => self.residual_dtype().map(drop),
        }
    }
}
