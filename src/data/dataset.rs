//! Datasets that fit in tensors.

use rand::SeedableRng;
use rand::seq::SliceRandom;

use super::loading;
use crate::base::error::require;
use crate::tensor::each;
use crate::{Result, Tensor, ranks};

/// Tensors with the same number of rows, such as images and their labels. It does the work of
/// PyTorch's `TensorDataset`, `random_split` and `DataLoader`.
///
/// A dataset holds a list of row indices, so shuffling and splitting it copy no data.
///
/// ```
/// use halfstep::{Device, Tensor, data::Dataset};
///
/// let x = Tensor::randn(&[100, 4], Device::Cpu)?;
/// let y = Tensor::arange(0..100, Device::Cpu)?;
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
    /// Makes a dataset of all the rows of `tensors`, in order. Their first axes must have the same
    /// size. Each tensor of a batch is on the device of the tensor that it comes from.
    pub fn new(tensors: [Tensor; N]) -> Result<Self> {
        let len = tensors.first().and_then(|x| x.shape().first());
        let aligned = len.is_some() && tensors.iter().all(|x| x.shape().first() == len);
        require!(aligned, "dataset", "the first axes of {tensors:?} do not have the same size");
        // A strided tensor is copied here, once, so that no batch has to copy all of it.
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

    /// Returns the same rows in a random order that depends only on `seed`. Use a new seed for each
    /// epoch.
    pub fn shuffled(&self, seed: u64) -> Self {
        let mut shuffled = self.clone();
        shuffled.rows.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(seed));
        shuffled
    }

    /// Splits off the last `fraction` of the rows, rounded to the nearest row, and returns the
    /// rest and that part. For a random split, shuffle first.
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

    /// Iterates once over the rows, `size` at a time. The last batch may be smaller.
    ///
    /// With several [ranks], each rank gets `size` rows of its own, and all get the same number of
    /// batches. They divide the last rows evenly, and a rank that would get none repeats a row of
    /// another rank.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = Result<[Tensor; N]>> + use<N> {
        let all = self.clone();
        let rank = ranks::rank();
        let world_size = ranks::count();
        let global_size = size.saturating_mul(world_size).max(1);
        (0..all.len()).step_by(global_size).map(move |start| {
            require!(size > 0, "batches", "the size of a batch cannot be 0");
            let len = global_size.min(all.len() - start);
            let first = start + rank * len / world_size;
            let end = start + (rank + 1) * len / world_size;
            loading(|| all.select(&all.rows[first..end.max(first + 1)]))
        })
    }

    /// Returns all the rows as one batch. Every rank gets all of them.
    pub fn tensors(&self) -> Result<[Tensor; N]> {
        self.select(&self.rows)
    }

    fn select(&self, rows: &[i64]) -> Result<[Tensor; N]> {
        each(&self.tensors, |x| {
            x.index_select(0, &Tensor::from_slice(rows, &[rows.len()], x.device())?)
        })
    }
}
