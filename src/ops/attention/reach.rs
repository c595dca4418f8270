//! Which keys a query may see, by its place alone.

use super::sequences::Sequences;
use super::{Attention, NAME};
use crate::base::error::require;
use crate::tensor::observer::{self, Detail};
use crate::{Device, Result, Tensor};

/// The range of keys that each query may see. Neither end of it ever decreases along a row, so the
/// kernels find the scores that they can skip from the first and the last query of a tile.
#[derive(Clone, Debug, Default)]
pub(super) struct Reach {
    /// Whether the range ends at the query's own key. The two fields below are set only if it does.
    pub causal: bool,
    /// The most keys that a query sees. This is less than the number of keys.
    pub window: Option<usize>,
    /// The range starts no earlier than the query's sequence does.
    pub sequences: Option<Sequences>,
}

/// The sequences of packed rows, as an [`Attention`] is given them.
#[derive(Clone, Debug)]
pub(super) enum Packing {
    Positions(Tensor),
    /// A model finds the sequences once for all its blocks.
    Found(Sequences),
}

impl Packing {
    pub fn tensor(&self) -> &Tensor {
        match self {
            Self::Positions(positions) => positions,
            Self::Found(sequences) => &sequences.bounds,
        }
    }
}

impl Attention {
    /// Checks the window and the positions against the shape of the scores.
    pub(super) fn reach(&self, [batch, _, queries, keys]: [usize; 4]) -> Result<Reach> {
        require!(self.window != Some(0), NAME, "a window must hold at least 1 key");
        let sequences = match &self.packing {
            Some(Packing::Positions(positions)) => Some(Sequences::find(positions)?),
            Some(Packing::Found(sequences)) => Some(sequences.clone()),
            None => None,
        };
        if let Some(shape) = sequences.as_ref().map(Sequences::shape) {
            require!(
                shape == [batch, queries] && queries == keys,
                NAME,
                "positions of {shape:?} do not fit a batch of {batch} with {queries} queries and \
                 {keys} keys; packed rows have one position, query and key for each token"
            );
        }
        let window = self.window.filter(|&window| window < keys);
        Ok(Reach { causal: self.causal, window, sequences })
    }
}

impl Reach {
    /// Returns twice the area of the scores that one head must compute, over the whole batch. The
    /// causal edge counts as a straight line, so a causal square of side n has n².
    pub fn doubled_area(&self, [batch, queries, keys]: [usize; 3]) -> Result<usize> {
        let window = self.window.unwrap_or(keys);
        let of_square = |side: usize| side * side - side.saturating_sub(window).pow(2);
        // Only a profile reads the count, so nothing else waits for a GPU's sequences.
        let is_read = |x: &&Sequences| observer::wanted(Detail::Launches) && !x.bounds.is_meta();
        Ok(match self.sequences.as_ref().filter(is_read) {
            Some(all) => all.list()?.iter().map(|(_, tokens)| of_square(tokens.len())).sum(),
            None if self.window.is_some() => {
                batch * (of_square(keys) - of_square(keys.saturating_sub(queries)))
            }
            None => batch * queries * keys * if self.causal { 1 } else { 2 },
        })
    }

    /// Returns masks that broadcast to the scores, and that together hide what is out of reach.
    pub fn masks(&self, queries: usize, keys: usize, device: Device) -> Result<Vec<Tensor>> {
        if !self.causal {
            return Ok(Vec::new());
        }
        let own = Tensor::arange(keys as i64 - queries as i64..keys as i64, device)?;
        let own = own.unsqueeze(1)?;
        let key = Tensor::arange(0..keys as i64, device)?;
        let mut masks = vec![own.ge(&key)?];
        if let Some(window) = self.window {
            masks.push((own - window as i64)?.lt(&key)?);
        }
        if let Some(sequences) = &self.sequences {
            let starts = sequences.bounds.narrow(1, 0, 1)?.to_dtype(key.dtype())?;
            masks.push(starts.unsqueeze(-1)?.le(&key)?);
        }
        Ok(masks)
    }
}
