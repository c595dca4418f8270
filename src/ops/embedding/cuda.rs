//! Launches the kernels of `kernels/embedding.cu`.

use crate::base::error::require;
use crate::device::{Gpu, Grid, index};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

// These constants mirror `kernels/embedding.cu` and its headers.
const WARPS: usize = 8;
const THREADS: usize = WARPS * 32;
const TILE: usize = 1024;
const WAYS: usize = 8;
const SEGMENT: usize = 64;

pub(super) fn gather(gpu: &Gpu, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let count = index(ids.len())?;
    let width = index(table.shape()[1])?;
    let lanes = width.div_ceil(4).min(32).next_power_of_two();
    let grid = Grid::over(ids.len(), THREADS / lanes as usize, THREADS);
    let name = format!("embedding_{}", table.dtype().wide());
    gpu.launch(
        "embedding",
        &name,
        grid,
        &[&table.array(), &ids.address(), &out.array(), &count, &width, &lanes],
    )
}

pub(super) fn add_integers(gpu: &Gpu, terms: &Tensor, ids: &Tensor, sums: &Tensor) -> Result<()> {
    let count = index(terms.len())?;
    let width = index(sums.shape()[1])?;
    gpu.launch(
        "embedding",
        "embedding_add_i64",
        Grid::over(terms.len(), THREADS, THREADS),
        &[&terms.address(), &ids.address(), &sums.address(), &count, &width],
    )
}

pub(super) fn last_positions(gpu: &Gpu, ids: &Tensor, last: &Tensor) -> Result<()> {
    let grid = Grid::over(ids.len(), THREADS, THREADS);
    let count = index(ids.len())?;
    gpu.launch("embedding", "last_positions", grid, &[&ids.address(), &last.address(), &count])
}

/// This struct mirrors `Scatter` in `kernels/embedding.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Scatter {
    keys: u64,
    table: u64,
    carries: u64,
    places: u32,
    packs: u32,
}

/// The launches that add the gradient at each position to its id's row of a table, and their
/// tensors. `kernels/embedding.cu` describes the three steps.
pub(super) struct Plan {
    /// The gradient at each position, in a dtype that the kernel for its alignment takes.
    pub grad: Tensor,
    /// A run of equal ids may cross from one segment into the next. This `[segments, width]` tensor
    /// takes each segment's sum of a run that began before it.
    pub carries: Tensor,
    keys: Tensor,
    /// The number of elements that one lane takes of a row.
    pack: usize,
    args: Scatter,
}

impl Plan {
    /// Runs the first step, which sorts the positions by id.
    pub fn new(grad: &Tensor, ids: &Tensor, table: &Tensor) -> Result<Self> {
        let [count, width] = table.dims()?;
        // A sort key has 32 bits for the id, and the greatest id marks the end of the keys.
        let fits = u32::try_from(count).is_ok();
        require!(fits, "cuda", "cannot add to {count} entries by index; the limit is 2^32 - 1");
        let is_aligned = width.is_multiple_of(4) && grad.starts_on_pack() && table.starts_on_pack();
        let pack = if is_aligned { 4 } else { 1 };
        let grad = if is_aligned { grad.clone() } else { grad.dense(DType::F32)? };
        let keys = sorted_keys(ids)?;
        let carries = ids.new_empty(&[ids.len().div_ceil(SEGMENT), width], DType::F32)?;
        let args = Scatter {
            keys: keys.address(),
            table: table.address(),
            carries: carries.address(),
            places: index(ids.len())?,
            packs: index(width / pack)?,
        };
        Ok(Self { grad, carries, keys, pack, args })
    }

    /// How many warps it takes to span a row.
    fn slabs(&self) -> usize {
        (self.args.packs as usize).div_ceil(32)
    }

    /// Runs the second step, which sums the runs of equal ids within each segment.
    pub fn sum_segments(&self, gpu: &Gpu, ids: &Tensor) -> Result<()> {
        let name = format!("embedding_grad_{}x{}", self.pack, 8 * self.grad.dtype().size());
        // Small blocks spread over the GPU, but a block that sorts the ids needs its threads.
        let warps = if ids.len() <= TILE { WARPS } else { 2 };
        let grid = Grid::over(self.carries.shape()[0] * self.slabs(), warps, warps * 32);
        gpu.launch("embedding", &name, grid, &[&self.args, &self.grad.array(), &ids.address()])
    }

    /// Runs the third step, which adds the carries to the table.
    pub fn join_carries(&self) -> Result<()> {
        // The first segment has no carry. Each of the others changes one row of the table at most.
        let later = self.carries.shape()[0] - 1;
        let rows = &self.carries.narrow(0, 1, later)?;
        let name = format!("embedding_join_{}", self.pack);
        let grid = Grid::over(later * self.slabs(), 1, THREADS);
        let inputs = &[&self.keys, rows];
        Kernel { name: "embedding_join", inputs, outputs: &[rows], flops: rows.len() }
            .launch(|| (), |gpu| gpu.launch("embedding", &name, grid, &[&self.args]))
    }
}

/// Returns keys that pair each id with its position, in sorted order. If they fit in one tile, they
/// are left for the next kernel to fill in.
fn sorted_keys(ids: &Tensor) -> Result<Tensor> {
    let count = index(ids.len())?;
    let mut keys = ids.empty_like(DType::I64)?;
    if ids.len() <= TILE {
        return Ok(keys);
    }
    let name = "embedding_sort";
    let grid = Grid::over(ids.len(), TILE, TILE / 2);
    Kernel { name, inputs: &[ids], outputs: &[&keys], flops: 0 }.launch(
        || (),
        |gpu| gpu.launch("embedding", name, grid, &[&ids.address(), &keys.address(), &count]),
    )?;
    let name = "embedding_merge";
    let grid = Grid::over(ids.len(), THREADS, THREADS);
    let mut length = TILE;
    while length < ids.len() {
        let merged = ids.empty_like(DType::I64)?;
        let from = keys.address();
        let to = merged.address();
        let sorted = length as u32;
        Kernel { name, inputs: &[&keys], outputs: &[&merged], flops: 0 }.launch(
            || (),
            |gpu| gpu.launch("embedding", name, grid, &[&from, &to, &count, &sorted]),
        )?;
        keys = merged;
        length *= WAYS;
    }
    Ok(keys)
}
