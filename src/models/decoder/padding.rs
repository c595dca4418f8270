//! Where the real tokens of a padded batch are.

use crate::base::error::require;
use crate::ops::real_tokens;
use crate::{DType, Result, Tensor};

/// The mask and the positions of a padded batch, which [`ForwardMode::Padded`](super::ForwardMode)
/// holds. Clones are cheap, and can move into a block that is recomputed:
///
/// ```
/// use halfstep::models::ForwardMode;
/// use halfstep::{Result, Tensor, recompute};
///
/// fn block(x: &Tensor, mode: &ForwardMode) -> Result<Tensor> {
///     let padding = mode.padding().cloned();
///     recompute(x, move |x| {
///         let mode = padding.as_ref().map_or(ForwardMode::Full, ForwardMode::Padded);
///         mode.attend(0, x, x, x, 0.25, 0.0)
///     })
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Padding {
    /// This is U8 of `[batch, length]`, and is 0 at padding.
    pub(crate) real: Tensor,
    /// The number of real tokens before each real token, as `[batch, length]`. Padding has 0.
    pub(crate) positions: Tensor,
}

impl Padding {
    /// Reads the `mask` of `ids`, which are `[batch, length]`.
    pub(crate) fn new(mask: &Tensor, ids: &Tensor) -> Result<Self> {
        let [batch, length] = ids.dims()?;
        let real = real_tokens("model", mask, [batch, length])?;
        let together = mask.device() == ids.device();
        require!(together, "model", "the mask {mask:?} is not on the device of the ids {ids:?}");
        let counts = real.ne(0)?.to_dtype(DType::I64)?.cumsum(1)?;
        let positions = real.if_else((counts - 1)?, 0)?.known_below(length);
        Ok(Self { real, positions })
    }

    /// Returns `targets`, which should be below `classes`, with an ignored one at each padded place.
    pub(crate) fn ignore_in(&self, targets: &Tensor, classes: usize) -> Result<Tensor> {
        let fits = targets.shape() == self.real.shape() && !targets.dtype().is_float();
        require!(fits, "model", "the targets {targets:?} are not integers in the shape of the ids");
        let kept = self.real.if_else(targets.to_dtype(DType::I64)?, -100)?;
        // The host knows the bounds of the given targets, so the loss need not wait for a GPU to check these.
        let valid = i64::MIN..=classes as i64 - 1;
        let is_valid = targets.first_outside(valid.clone())?.is_none();
        Ok(if is_valid { kept.known_within(valid) } else { kept })
    }
}
