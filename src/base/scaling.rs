//! How a format is scaled to fit each group of a tensor's values. `kernels/scaling.cuh` computes the
//! same scales on a GPU.

use super::format::{FormatParams, exponent_of, shift};
use crate::Format;

/// Which values of a tensor share a scale, and how that scale is chosen.
///
/// ```
/// use halfstep::{Format, Group, Rounding, Scale, Scaling};
///
/// // This format has 5 bits, and a power of two as the scale of every 8 values.
/// let scaling = Scaling::new(Group::Block(8), Scale::PowerOfTwo);
/// let mine = Rounding::to(Format::finite(2, 2)?).scaled_by(scaling);
/// assert_eq!(mine, "fp5e2m2-block8-pow2".parse()?);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scaling {
    /// The values that share a scale.
    pub group: Group,
    /// The rule that gives a group's scale.
    pub scale: Scale,
    /// With `Some(n)`, a group that is smaller than 10⁻ⁿ is scaled as if it were that large.
    pub epsilon: Option<u8>,
}

/// The values of a tensor that share a scale. In a product, rows and blocks run along the summed
/// axis. Anywhere else they run along the last axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Group {
    /// The whole tensor has one scale.
    Tensor,
    /// Each row has a scale.
    Row,
    /// Each block of this many values in a row has a scale. A row's last block may be shorter.
    Block(usize),
    /// Each square of this many rows and columns has a scale.
    Tile(usize),
}

/// The rule that gives a group's scale. *amax* is the group's largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scale {
    /// The scale is the least power of two at which the format holds amax, as NVIDIA's MX has it.
    PowerOfTwo,
    /// The scale is the power of two that gives amax the format's top exponent, as OCP's MX has it.
    /// The largest values may be clamped.
    Floor,
    /// The scale is the FP32 number that makes amax the format's largest value.
    Float,
    /// The scale is that of `Float`, for the largest amax that the tensor had in
    /// [earlier steps](crate::Precision::amax_history). It needs [`Group::Tensor`]. Outside an
    /// optimizer's autocast there are no earlier steps, and the tensor's own amax is used.
    Delayed,
    /// The scale makes the mean magnitude 1, as in BitNet. It needs [`Group::Tensor`] or
    /// [`Group::Row`].
    Mean,
    /// The scale is a number in this [finite format](Format::finite), times one FP32 scale for the
    /// whole tensor, as in NVFP4.
    TwoLevel(Format),
}

impl Scaling {
    /// The scaling of [`Rounding::scaled`](crate::Rounding::scaled): a power of two for each tensor.
    pub(crate) const PLAIN: Self = Self::new(Group::Tensor, Scale::PowerOfTwo);

    /// Makes a scaling with the epsilon that is usual for `scale`. That is 10⁻¹² for `Float`, 10⁻⁵
    /// for `Mean`, and none for the others.
    pub const fn new(group: Group, scale: Scale) -> Self {
        let epsilon = match scale {
            Scale::Float => Some(12),
            Scale::Mean => Some(5),
            _ => None,
        };
        Self { group, scale, epsilon }
    }

    /// Sets the epsilon to 10 to the power of −`digits`.
    pub const fn epsilon(self, digits: u8) -> Self {
        Self { epsilon: Some(digits), ..self }
    }

    /// The numbers with which a kernel scales a group for `format`.
    pub(crate) fn params(self, format: Format) -> ScaleParams {
        let (rule, scale_format) = match self.scale {
            Scale::PowerOfTwo => (POWER_OF_TWO, format),
            Scale::Floor => (FLOOR, format),
            Scale::Float | Scale::Delayed if format.is_integer() => (STEP, format),
            Scale::Float | Scale::Delayed => (MULTIPLIER, format),
            Scale::Mean => (MEAN, format),
            Scale::TwoLevel(scale_format) => (TWO_LEVEL, scale_format),
        };
        ScaleParams {
            rule,
            epsilon: self.epsilon.map_or(0.0, |digits| 10f64.powi(-i32::from(digits)) as f32),
            element: format.params(),
            scale: scale_format.params(),
        }
    }
}

// These are the values of `ScaleParams::rule`.
const POWER_OF_TWO: u32 = 0;
const FLOOR: u32 = 1;
/// For a float format, torchao first computes the multiplier, and then inverts that.
const MULTIPLIER: u32 = 2;
/// For an integer format, torchao first computes the step between values, and then inverts that.
const STEP: u32 = 3;
const MEAN: u32 = 4;
const TWO_LEVEL: u32 = 5;

/// A [`Scaling`] in the form that kernels take. `kernels/scaling.cuh` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct ScaleParams {
    rule: u32,
    epsilon: f32,
    element: FormatParams,
    /// The format of the lower of two levels of scales.
    scale: FormatParams,
}

/// The greater of `x` and `least`, or NaN if `x` is NaN.
#[inline(always)]
fn at_least(x: f32, least: f32) -> f32 {
    if x < least { least } else { x }
}

impl ScaleParams {
    /// Returns `[multiplier, scale]` for a group. A value x becomes round(x × multiplier) × scale.
    ///
    /// `size` is the group's amax, or its mean magnitude if that is the rule. `tensor_amax` matters
    /// only for two levels. The order of the operations is part of each published format.
    #[inline(always)]
    pub fn factors(&self, size: f32, tensor_amax: f32) -> [f32; 2] {
        let max = self.element.max;
        let floored = at_least(size, self.epsilon);
        // A multiplier stays below this, so that both it and its inverse are normal numbers.
        let limit = shift(1.0, 126);
        let with_inverse = |multiplier: f32| [multiplier, 1.0 / multiplier];
        let powers = |e: i32| [-e, e].map(|e| shift(1.0, e.clamp(-127, 127)));
        let factors = match self.rule {
            POWER_OF_TWO => powers(self.element.exponent_to_hold(floored)),
            FLOOR => powers(exponent_of(floored) - exponent_of(max)),
            MULTIPLIER => with_inverse((max / floored).min(limit)),
            STEP => [(1.0 / at_least(size / max, self.epsilon)).min(limit), size / max],
            MEAN => with_inverse((1.0 / floored).min(limit)),
            _ => {
                let least = self.scale.range()[1];
                let tensor = at_least(tensor_amax / (max * self.scale.max), 1.0 / (limit * least));
                let block = self.scale.round(at_least(floored / max / tensor, least), None);
                [1.0 / tensor / block, tensor * block]
            }
        };
        // No scale fits a group that has an infinity or a NaN, so all of it becomes NaN.
        if size.is_finite() { factors } else { [f32::NAN; 2] }
    }
}
