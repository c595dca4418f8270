//! Checking the masks and the bias of attention against its scores.

use super::{Attention, NAME};
use crate::base::error::require;
use crate::{DType, Result, Tensor};

/// The shape of the scores, which is `[batch, heads, queries, keys]`.
type Scores = [usize; 4];

impl Attention {
    /// Returns the mask and the key padding as one U8 tensor that broadcasts to the `scores`.
    pub(super) fn joined_mask(&self, scores: Scores) -> Result<Option<Tensor>> {
        if let Some(mask) = &self.mask {
            require!(
                !mask.dtype().is_float(),
                NAME,
                "the mask {mask:?} holds floats; give what is added to the scores to `bias`, or \
                 make a mask of u8 with a comparison"
            );
            require!(
                mask.dtype() == DType::U8,
                NAME,
                "the mask {mask:?} is not u8; give a tokenizer's mask to `key_padding`, or make a \
                 mask of u8 with `ne(0)`"
            );
            require_fit("mask", mask, scores)?;
        }
        let Some(padding) = &self.key_padding else { return Ok(self.mask.clone()) };
        let [batch, _, _, keys] = scores;
        let real = real_tokens(NAME, padding, [batch, keys])?.reshape(&[batch, 1, 1, keys])?;
        self.mask.iter().try_fold(real, |real, mask| real.minimum(mask)).map(Some)
    }
}

/// Checks a padding mask of integers, and returns U8 that is not 0 at its real tokens.
pub(crate) fn real_tokens(op: &'static str, mask: &Tensor, shape: [usize; 2]) -> Result<Tensor> {
    require!(
        mask.shape() == shape && !mask.dtype().is_float(),
        op,
        "the padding mask {mask:?} is not integers of {shape:?}, with 1 for each real token"
    );
    if mask.dtype() == DType::U8 { Ok(mask.clone()) } else { mask.ne(0) }
}

/// Fails unless `x` broadcasts to the `scores`, and its first axis cannot be meant as the batch.
pub(super) fn require_fit(what: &str, x: &Tensor, scores: Scores) -> Result<()> {
    const PADDING: &str = "a padding mask of [batch, keys] goes to `key_padding`";
    require!(
        x.layout.broadcast_to(&scores).is_some(),
        NAME,
        "the {what} {x:?} does not broadcast to [batch, heads, queries, keys], which is {scores:?}; \
         {PADDING}"
    );
    let may_be_batch = scores[0] > 1 && x.shape().first() == Some(&scores[0]);
    require!(
        !(may_be_batch && x.rank() == 2),
        NAME,
        "the {what} {x:?} could be [queries, keys] or [batch, keys]; reshape it to \
         [1, 1, queries, keys] or [batch, 1, 1, keys]; {PADDING}"
    );
    require!(
        !(may_be_batch && x.rank() == 3),
        NAME,
        "the first axis of the {what} {x:?} could be the heads or the batch; give it four axes, with \
         `unsqueeze(0)` for the heads or `unsqueeze(1)` for the batch"
    );
    Ok(())
}
