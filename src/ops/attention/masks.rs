//! Checking the masks and the bias of attention against its scores.

use super::{Attention, NAME};
use crate::base::error::require;
use crate::{DType, Error, Result, Tensor};

/// The shape of the scores, which is `[batch, heads, queries, keys]`.
type Scores = [usize; 4];

impl Attention {
    /// Returns all the masks and key paddings as one U8 tensor that broadcasts to the `scores`.
    pub(super) fn joined_mask(&self, scores: Scores) -> Result<Option<Tensor>> {
        for mask in &self.masks {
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
        let [batch, _, _, keys] = scores;
        let real = |x| real_tokens(NAME, x, [batch, keys])?.reshape(&[batch, 1, 1, keys]);
        let all = self.key_paddings.iter().map(real).chain(self.masks.iter().cloned().map(Ok));
        all.reduce(|joined, mask| joined?.minimum(mask?)).transpose()
    }

    /// Returns the sum of the biases, which broadcasts to the `scores`.
    pub(super) fn joined_bias(&self, scores: Scores) -> Result<Option<Tensor>> {
        for bias in &self.biases {
            let is_float = bias.dtype().is_float();
            require!(
                is_float,
                NAME,
                "the bias {bias:?} is not floats; a mask of u8 goes to `mask`"
            );
            require_fit("bias", bias, scores)?;
        }
        self.biases.iter().cloned().map(Ok).reduce(|sum, bias| sum? + bias).transpose()
    }
}

/// Checks a padding mask of integers, and returns U8 that is not 0 at its real tokens.
pub(crate) fn real_tokens(op: &'static str, mask: &Tensor, shape: [usize; 2]) -> Result<Tensor> {
    require!(
        mask.shape() == shape && !mask.dtype().is_float(),
        op,
        "the padding mask {mask:?} is not integers of {shape:?}, with 1 for each real token"
    );
    if mask.dtype() == DType::U8 {
        return Ok(mask.clone());
    }
    // Other values most likely mean that ids or targets were given in the mask's place.
    let Some((place, value)) = mask.first_outside(0..=1)? else { return mask.ne(0) };
    Err(Error::op(
        op,
        format!("a padding mask holds 0 and 1, but this has {value} at place {place}"),
    ))
}

/// Fails unless `x` broadcasts to the `scores`, and its first axis cannot be meant as the batch.
fn require_fit(what: &str, x: &Tensor, scores: Scores) -> Result<()> {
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
