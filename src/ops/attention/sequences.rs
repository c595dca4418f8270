//! Finding where the sequences of packed rows start and end.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::NAME;
use crate::base::error::require;
use crate::device::{Gpu, Grid, index};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// The threads in a block of `kernels/attention_sequences.cu`.
const THREADS: usize = 128;

/// The sequences that are packed into the rows of a batch. Whatever the positions were, the
/// sequences of a row follow each other and cover it, so kernels may index with their bounds.
#[derive(Clone, Debug)]
pub(crate) struct Sequences {
    /// This is I32 of `[batch, 2, length]`. For each token it holds the index of its sequence's
    /// first token, and then the index after its sequence's last token.
    pub(super) bounds: Tensor,
    listed: Arc<OnceLock<Vec<Sequence>>>,
}

/// A row of the batch, and the tokens of one sequence in it.
pub(super) type Sequence = (usize, Range<usize>);

impl Sequences {
    /// Starts a sequence wherever a position is not one more than the one before it, as `transformers`
    /// does. This runs on the device of `positions`, and reads nothing back.
    pub(crate) fn find(positions: &Tensor) -> Result<Self> {
        require!(
            positions.rank() == 2 && !positions.dtype().is_float(),
            NAME,
            "the positions {positions:?} are not integers of [batch, length]"
        );
        let [batch, length] = positions.dims()?;
        require!(length <= i32::MAX as usize, NAME, "a packed row cannot have {length} tokens");
        let positions = &positions.to_dtype(DType::I64)?.to_contiguous()?;
        let bounds = positions.new_empty(&[batch, 2, length], DType::I32)?;
        Kernel { name: "attention_sequences", inputs: &[positions], outputs: &[&bounds], flops: 0 }
            .launch(|| on_cpu(positions, &bounds), |gpu| on_gpu(gpu, positions, &bounds))?;
        Ok(Self { bounds, listed: Arc::default() })
    }

    /// The shape of the positions, which is `[batch, length]`.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.bounds.shape()[0], self.bounds.shape()[2]]
    }

    /// Lists the sequences in order. On a GPU, the first call waits for the bounds.
    pub(super) fn list(&self) -> Result<&[Sequence]> {
        if let Some(listed) = self.listed.get() {
            return Ok(listed);
        }
        let [batch, length] = self.shape();
        let bounds = self.bounds.to_vec::<i32>()?;
        let mut all = Vec::new();
        for row in 0..batch {
            let ends = &bounds[(2 * row + 1) * length..][..length];
            let mut start = 0;
            while let Some(&end) = ends.get(start) {
                all.push((row, start..end as usize));
                start = end as usize;
            }
        }
        Ok(self.listed.get_or_init(|| all))
    }
}

fn on_cpu(positions: &Tensor, bounds: &Tensor) {
    let length = positions.shape()[1];
    // SAFETY: the tensor is new, and only this thread writes it.
    let all = unsafe { bounds.host().slice_mut::<i32>(0, bounds.len()) };
    let rows = positions.host().slice::<i64>(0, positions.len()).chunks(length);
    for (row, bounds) in rows.zip(all.chunks_mut(2 * length)) {
        let (starts, ends) = bounds.split_at_mut(length);
        let mut start = 0;
        for sequence in row.chunk_by(|&before, &next| before.wrapping_add(1) == next) {
            let end = start + sequence.len();
            starts[start..end].fill(start as i32);
            ends[start..end].fill(end as i32);
            start = end;
        }
    }
}

fn on_gpu(gpu: &Gpu, positions: &Tensor, bounds: &Tensor) -> Result<()> {
    let [batch, length] = positions.dims()?;
    let blocks = [batch * length.div_ceil(THREADS), 1, 1];
    let grid = Grid { blocks, threads: THREADS, shared_bytes: 0 };
    let name = "attention_sequences";
    gpu.launch(name, name, grid, &[&positions.address(), &bounds.address(), &index(length)?])
}
