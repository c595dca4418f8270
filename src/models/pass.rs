//! The kinds of forward pass, and the parts of a model that generation and quantization work with.

use std::cell::RefCell;
use std::ops::Range;

use super::projection::Projection;
use crate::memory::Savings;
use crate::ops::{Attention, Paged};
use crate::{Result, Tensor};

/// What a layer shows its input to.
pub type Note<'a> = dyn Fn(&Projection, &Tensor) -> Result<()> + 'a;

#[allow(missing_debug_implementations, reason = "no user can name it")]
pub enum Pass<'a> {
    /// Whole sequences, as in training.
    Plain,
    /// The same, while each layer shows its input.
    Calibrating(&'a Note<'a>),
    /// One whole sequence, whose keys and values are kept.
    Prefilling(Cached<'a>),
    /// The next tokens of some sequences, side by side as if they were one. Every kernel takes
    /// each token by itself.
    Decoding(Cached<'a>),
}

/// What a pass with caches knows of its tokens, beside their ids.
#[derive(Debug)]
pub struct Cached<'a> {
    pub paged: RefCell<Paged<'a>>,
    /// What [`Parts::encode_positions`] made of their positions, on the model's device.
    pub positions: &'a Tensor,
}

/// Only this crate can name it, and so only this crate has language models.
pub trait Parts {
    /// All that a cached pass needs to know of these positions, as one tensor on the CPU. A graph
    /// replays the pass with other positions, so the pass may learn of them in no other way.
    #[doc(hidden)]
    fn encode_positions(&self, positions: &[usize]) -> Result<Tensor>;

    /// The residual stream before the first block.
    #[doc(hidden)]
    fn embed(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor>;

    #[doc(hidden)]
    fn blocks(&self, numbers: Range<usize>, x: Tensor, pass: &Pass) -> Result<Tensor>;

    /// The residual stream after its last norm.
    #[doc(hidden)]
    fn normalised(&self, stream: &Tensor) -> Result<Tensor>;

    /// The token embedding and the head, which may be one.
    #[doc(hidden)]
    fn tables(&self) -> [&Projection; 2];

    /// Those of a block.
    #[doc(hidden)]
    fn layers(&self, block: usize) -> Vec<&Projection>;
}

impl<'a> Pass<'a> {
    pub(super) fn is_decoding(&self) -> bool {
        matches!(self, Self::Decoding(_))
    }

    pub(super) fn is_cached(&self) -> bool {
        self.cached().is_some()
    }

    fn cached(&self) -> Option<&Cached<'a>> {
        match self {
            Self::Prefilling(cached) | Self::Decoding(cached) => Some(cached),
            Self::Plain | Self::Calibrating(_) => None,
        }
    }

    /// The tokens' [encoded](Parts::encode_positions) positions, or `None` if each row counts from 0.
    pub(super) fn positions(&self) -> Option<&Tensor> {
        self.cached().map(|cached| cached.positions)
    }

    /// Causal attention in a block, from `[batch, length, heads, head size]` to `[batch, length, width]`.
    pub(super) fn attend(
        &self,
        block: usize,
        [q, k, v]: [Tensor; 3],
        (scale, dropout): (f64, f64),
    ) -> Result<Tensor> {
        if let Some(Cached { paged, .. }) = self.cached() {
            paged.borrow_mut().store(block, &k.squeeze(0)?, &v.squeeze(0)?)?;
        }
        if let Self::Decoding(Cached { paged, .. }) = self {
            return paged.borrow().attend(block, &q.squeeze(0)?, scale)?.flatten(1)?.unsqueeze(0);
        }
        let [q, k, v] = [q, k, v].map(|x| x.transpose(1, 2));
        let attention = Attention::new().causal().scale(scale).dropout(dropout);
        attention.apply(&q?, &k?, &v?)?.transpose(1, 2)?.flatten(2)
    }

    /// Passes `x` through some blocks in turn.
    pub(super) fn through<B: Clone + Send + 'static>(
        &self,
        (blocks, numbers): (&[B], Range<usize>),
        x: Tensor,
        savings: Savings,
        forward: impl Fn(&B, &Tensor, &Pass) -> Result<Tensor> + Clone + Send + 'static,
    ) -> Result<Tensor> {
        numbers.into_iter().try_fold(x, |x, i| match self {
            Self::Plain => {
                let (block, forward) = (blocks[i].clone(), forward.clone());
                savings.block(i, &x.to_residual()?, move |x| forward(&block, x, &Pass::Plain))
            }
            _ => forward(&blocks[i], &x.to_residual()?, self),
        })
    }
}
