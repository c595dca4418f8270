//! Where the sequences of a padded or a packed batch are.

use crate::base::error::require;
use crate::ops::{Attention, Sequences, real_tokens};
use crate::{DType, Error, Result, Tensor};

/// Where the sequences of a padded or a packed batch lie, which
/// [`ForwardMode::Padded`](super::ForwardMode) holds. Clones are cheap, and can move into a block
/// that is recomputed:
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
    /// This is U8 of `[batch, length]`, and is 0 at padding. A packed batch has none.
    pub(crate) real: Option<Tensor>,
    /// Only a packed batch has these.
    sequences: Option<Sequences>,
    /// Each token's place in its sequence, as `[batch, length]`. Padding has 0.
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
        Ok(Self { real: Some(real), sequences: None, positions })
    }

    /// Reads the `positions` of packed `ids`, for a model that takes sequences of up to `context` tokens.
    pub(crate) fn packed(positions: &Tensor, ids: &Tensor, context: usize) -> Result<Self> {
        require!(ids.rank() == 2, "model", "ids must be [batch, length], not {ids:?}");
        let fits = positions.shape() == ids.shape()
            && !positions.dtype().is_float()
            && positions.device() == ids.device();
        require!(
            fits,
            "model",
            "the positions {positions:?} are not integers with the shape and device of the ids {ids:?}"
        );
        let length = ids.shape()[1];
        if let Some((place, value)) = positions.first_outside(0..=length.min(context) as i64 - 1)? {
            let reason = match usize::try_from(value) {
                Ok(value) if value < length => format!("the model's context is {context} tokens"),
                _ => format!("it is no token's place in a sequence within a row of {length}"),
            };
            let text = format!("position {value}, at place {place}, is out of range: {reason}");
            return Err(Error::op("model", text));
        }
        let sequences = Some(Sequences::find(positions)?);
        Ok(Self { real: None, sequences, positions: positions.clone() })
    }

    /// Keeps each token's `attention` to the real tokens of its own sequence.
    pub(super) fn confine(&self, attention: Attention) -> Attention {
        let attention = self.real.iter().fold(attention, Attention::key_padding);
        self.sequences.iter().fold(attention, Attention::within)
    }

    /// Returns `targets`, which should be below `classes`, with an ignored one at each padded place.
    pub(crate) fn ignore_in(&self, targets: &Tensor, classes: usize) -> Result<Tensor> {
        let fits = targets.shape() == self.positions.shape() && !targets.dtype().is_float();
        require!(fits, "model", "the targets {targets:?} are not integers in the shape of the ids");
        let Some(real) = &self.real else { return Ok(targets.clone()) };
        let kept = real.if_else(targets.to_dtype(DType::I64)?, -100)?;
        // The host knows the bounds of the given targets, so the loss need not wait for a GPU to check these.
        let valid = i64::MIN..=classes as i64 - 1;
        let is_valid = targets.first_outside(valid.clone())?.is_none();
        Ok(if is_valid { kept.known_within(valid) } else { kept })
    }
}
