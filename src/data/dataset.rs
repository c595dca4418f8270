//! Datasets that fit in tensors.

use rand::SeedableRng;
use rand::seq::SliceRandom;

use super::loading;
use crate::base::error::require;
use crate::tensor::each;
use crate::{Result, Tensor, ranks};

/// Tensors whose first axes line up, such as images and their labels, and a choice of their rows.
/// Shuffling and splitting copy no data.
///
/// ```
/// use halfstep::{Device, Tensor, data::Dataset};
///
/// let (x, y) = (Tensor::randn(&[100, 4], Device::Cpu)?, Tensor::arange(0..100, Device::Cpu)?);
/// let (training, held_out) = Dataset::new([x, y])?.shuffled(1).split(0.2)?;
/// assert_eq!((training.len(), held_out.len()), (80, 20));
/// for epoch in 0..3 {
///     for batch in training.shuffled(epoch).batches(32) {
///         let [x, y] = batch?; // 32, 32 and 16 rows
///         assert_eq!(x.shape()[0], y.len());
///     }
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dataset<const N: usize> {
    tensors: [Tensor; N],
    rows: Vec<i64>,
}

impl<const N: usize> Dataset<N> {
    /// All rows of `tensors`, in order. Batches are on the tensors' devices.
    pub fn new(tensors: [Tensor; N]) -> Result<Self> {
        let len = tensors.first().and_then(|x| x.shape().first());
        let aligned = len.is_some() && tensors.iter().all(|x| x.shape().first() == len);
        require!(aligned, "dataset", "the first axes of {tensors:?} are not of one size");
        // Once, so that no batch has to copy a whole strided tensor.
        let tensors = each(&tensors, |x| x.dense(x.dtype()))?;
        let rows = Tensor::arange(0..tensors[0].shape()[0] as i64, crate::Device::Cpu)?.to_vec()?;
        Ok(Self { tensors, rows })
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The same rows in the order that `seed` gives. For epochs, use a new seed each time.
    pub fn shuffled(&self, seed: u64) -> Self {
        let mut shuffled = self.clone();
        shuffled.rows.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(seed));
        shuffled
    }

    /// The first rows, and the last `fraction` of them, rounded to the nearest row.
    pub fn split(&self, fraction: f64) -> Result<(Self, Self)> {
        require!(
            (0.0..=1.0).contains(&fraction),
            "split",
            "the fraction {fraction} is not in [0, 1]"
        );
        let (first, last) =
            self.rows.split_at(self.len() - (self.len() as f64 * fraction).round() as usize);
        let part = |rows: &[i64]| Self { tensors: self.tensors.clone(), rows: rows.into() };
        Ok((part(first), part(last)))
    }

    /// One pass over the rows, `size` at a time. The last batch has what is left.
    ///
    /// Among [ranks], each gets `size` rows of its own, and all get as many batches. They share what is left
    /// evenly, and one that would get no row repeats another's.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = Result<[Tensor; N]>> + use<N> {
        let (all, rank, count) = (self.clone(), ranks::rank(), ranks::count());
        let together = size.saturating_mul(count).max(1);
        (0..all.len()).step_by(together).map(move |start| {
            require!(size > 0, "batches", "the size of a batch cannot be 0");
            let len = together.min(all.len() - start);
            let [first, end] = [rank, rank + 1].map(|rank| start + rank * len / count);
            loading(|| all.select(&all.rows[first..end.max(first + 1)]))
        })
    }

    /// All the rows as one batch, on every rank.
    pub fn tensors(&self) -> Result<[Tensor; N]> {
        self.select(&self.rows)
    }

    fn select(&self, rows: &[i64]) -> Result<[Tensor; N]> {
        each(&self.tensors, |x| {
            x.index_select(0, &Tensor::from_slice(rows, &[rows.len()], x.device())?)
        })
    }
}
