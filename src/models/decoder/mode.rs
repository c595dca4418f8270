//! The kinds of forward pass, and the two things that differ among them: attention and positions.

use std::cell::RefCell;

use super::padding::Padding;
use super::rope::Rope;
use crate::ops::{self, Attention, Paged, Rotary};
use crate::{Result, Tensor};

/// A function that is given the path and the input of each projection that runs.
type InputHook<'a> = dyn Fn(&str, &Tensor) -> Result<()> + 'a;

/// What a forward pass of a [`LanguageModel`](crate::models::LanguageModel) is for: training, with or
/// without padding or packing, calibrating a quantization, or generating with a KV cache.
///
/// A model does not need to look at the mode. It hands the mode to each
/// [`Projection`](crate::models::Projection), and leaves attention and positions to it.
///
/// ```
/// use halfstep::models::ForwardMode;
/// use halfstep::{Device, Tensor};
///
/// // A batch of 3 sequences of 5 tokens, with 2 heads of size 8.
/// let x = Tensor::randn(&[3, 5, 2, 8], Device::Cpu)?;
/// assert_eq!(ForwardMode::Full.attend(0, &x, &x, &x, 0.35, 0.0)?.shape(), [3, 5, 16]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[non_exhaustive]
pub enum ForwardMode<'a> {
    /// The pass reads whole sequences with no cache, as in training.
    Full,
    /// The pass reads whole sequences of different lengths, which are either padded or packed end to end.
    /// Attention and positions are those of each sequence alone.
    Padded(&'a Padding),
    /// The pass reads whole sequences, and each projection reports its input for GPTQ.
    #[doc(hidden)]
    Calibrate(&'a InputHook<'a>),
    /// The pass reads one whole prompt, and stores its keys and values in the cache.
    #[doc(hidden)]
    Prefill(CacheState<'a>),
    /// The pass reads the next tokens of some sequences, laid side by side in one row of the batch.
    /// Every kernel takes each token by itself.
    #[doc(hidden)]
    Decode(CacheState<'a>),
}

debug_with!(['a] ForwardMode<'a>);

/// The KV caches of a pass, and the positions of its tokens.
#[derive(Debug)]
pub struct CacheState<'a> {
    pub paged: RefCell<Paged<'a>>,
    /// The tables of the model's [`Rope`] at the tokens' positions, or else the positions themselves.
    /// A CUDA graph replays the pass at other positions, so the pass may learn them only from here.
    pub positions: &'a Tensor,
}

impl<'a> ForwardMode<'a> {
    pub(super) fn cache(&self) -> Option<&CacheState<'a>> {
        match self {
            Self::Prefill(cache) | Self::Decode(cache) => Some(cache),
            _ => None,
        }
    }

    /// Returns where the sequences of the batch lie, if it is padded or packed.
    pub fn padding(&self) -> Option<&'a Padding> {
        if let Self::Padded(padding) = self { Some(padding) } else { None }
    }

    /// Whether the pass may train, which it does with no cache and no calibration.
    pub(super) fn trains(&self) -> bool {
        matches!(self, Self::Full | Self::Padded(_))
    }

    /// Returns the settings of attention among the tokens of this pass.
    pub(super) fn attention(&self, scale: f64, dropout: f64) -> Attention {
        let causal = Attention::new().causal().scale(scale).dropout(dropout);
        self.padding().into_iter().fold(causal, |causal, padding| padding.confine(causal))
    }

    /// Looks up a learned `table` of `[context, width]` at the positions of `ids`, and returns
    /// `[length, width]`, or `[batch, length, width]` for a padded or packed batch. This is for a model that has
    /// no [`rope`](crate::models::LanguageModel::rope).
    pub fn position_embeddings(&self, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
        match self {
            Self::Prefill(cache) | Self::Decode(cache) => ops::embedding(table, cache.positions),
            Self::Padded(padding) => ops::embedding(table, &padding.positions),
            _ => table.narrow(0, 0, ids.shape()[1]),
        }
    }

    /// Returns the rotary embeddings at the positions of `stream`, which is `[batch, length, width]`.
    /// `rope` must be what the model's [`rope`](crate::models::LanguageModel::rope) returns. The result
    /// applies to `[batch, heads, length, head size]`.
    pub fn rotary(&self, rope: Rope, stream: &Tensor) -> Result<Rotary> {
        let in_order = || rope.at(0..stream.shape()[1], stream.device());
        match self {
            Self::Prefill(cache) | Self::Decode(cache) => Rotary::from_tensor(cache.positions),
            Self::Padded(padding) => in_order()?.pick(&padding.positions),
            _ => in_order(),
        }
    }

    /// Computes causal attention for the block with the index `block`, through the KV cache if the
    /// pass has one. The scores are multiplied by `scale`, which is usually 1/√(head size).
    ///
    /// `q`, `k` and `v` are `[batch, length, heads, head size]`, and `k` and `v` may have fewer heads.
    /// The result is `[batch, length, heads × head size]`.
    pub fn attend(
        &self,
        block: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        scale: f64,
        dropout: f64,
    ) -> Result<Tensor> {
        self.attend_within(None, block, q, k, v, scale, dropout)
    }

    /// Does what [`attend`](ForwardMode::attend) does, but with a sliding `window` each token sees only
    /// that many tokens, itself among them. Padding counts towards the window, as in `transformers`.
    #[allow(clippy::too_many_arguments)]
    pub fn attend_within(
        &self,
        window: Option<usize>,
        block: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        scale: f64,
        dropout: f64,
    ) -> Result<Tensor> {
        if let Some(cache) = self.cache() {
            let mut paged = cache.paged.borrow_mut();
            paged.store(block, &k.squeeze(0)?, &v.squeeze(0)?)?;
            if let Self::Decode(_) = self {
                let heads = paged.attend_within(window, block, &q.squeeze(0)?, scale)?;
                return heads.flatten(1)?.unsqueeze(0);
            }
        }
        let attention = window.into_iter().fold(self.attention(scale, dropout), Attention::window);
        let heads =
            attention.apply(&q.transpose(1, 2)?, &k.transpose(1, 2)?, &v.transpose(1, 2)?)?;
        heads.transpose(1, 2)?.flatten(2)
    }
}
