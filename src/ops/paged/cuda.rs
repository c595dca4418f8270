//! Launches the kernels of `kernels/paged.cu`.

use bytemuck::NoUninit;

use super::{BLOCK, Paged};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{DType, Result, Tensor};

// These constants, and the structs below, mirror `kernels/paged.cu`.
pub(super) const VECTOR: usize = 8;
const RUN: usize = 64;
const MAX_WARPS: usize = 8;
const STORE_THREADS: usize = 128;
const JOIN_WARPS: usize = 4;
const SCRATCH_BYTES: usize = 384;

/// The most query heads that a block takes. With eight warps they need 48 KiB of shared memory.
const MAX_HEADS: usize = 16;
/// The most tokens that a launch takes. This bounds the memory for their partial results.
const MAX_TOKENS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Pages {
    table: u64,
    table_width: u32,
    new_tokens: u32,
    layer: u32,
    heads: u32,
    size: u32,
    stride: u32,
    window: u64,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Heads {
    array: Array,
    token_stride: u64,
    head_stride: u64,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Runs {
    data: u64,
    first_token: u32,
    query_heads: u32,
    runs: u32,
    size: u32,
}

fn pages(paged: &Paged, layer: usize, window: usize) -> Result<Pages> {
    let Paged { spec, table, new, .. } = paged;
    index(spec.heads * spec.stride())?;
    Ok(Pages {
        table: table.address(),
        table_width: index(table.shape()[1])?,
        new_tokens: index(*new)?,
        layer: index(layer)?,
        heads: index(spec.heads)?,
        size: index(spec.size)?,
        stride: index(spec.stride())?,
        window: window as u64,
    })
}

fn heads(x: &Tensor) -> Heads {
    let strides = x.strides();
    Heads { array: x.array(), token_stride: strides[0] as u64, head_stride: strides[1] as u64 }
}

pub(super) fn store(gpu: &Gpu, paged: &Paged, layer: usize, k: &Tensor, v: &Tensor) -> Result<()> {
    let width = paged.spec.heads * paged.spec.stride();
    let blocks = [k.shape()[0], width.div_ceil(4 * STORE_THREADS), 2];
    let grid = Grid { blocks, threads: STORE_THREADS, shared_bytes: 0 };
    let dtype = paged.spec.dtype as u64;
    let pages = pages(paged, layer, usize::MAX)?;
    gpu.launch("paged", "paged_store", grid, &[&pages, &dtype, &heads(k), &heads(v)])
}

/// The launches depend on the block table's width and not on the sequences' lengths, so a CUDA
/// graph of them stays valid while the sequences grow.
pub(super) fn attend(
    gpu: &Gpu,
    paged: &Paged,
    layer: usize,
    window: usize,
    q: &Tensor,
    scale: f32,
    out: &Tensor,
) -> Result<()> {
    let [tokens, query_heads, size] = q.dims()?;
    index(tokens)?;
    let pages = pages(paged, layer, window)?;
    let runs_of_table = ((paged.table.shape()[1] - 1) * BLOCK).div_ceil(RUN);
    let run_count = runs_of_table.min((window - 1).div_ceil(RUN) + 1);
    let shape = [tokens.min(MAX_TOKENS), query_heads, run_count, 2 + size];
    let results = q.new_empty(&shape, DType::F32)?;

    let group = query_heads / paged.spec.heads;
    let together = group.min(MAX_HEADS);
    let slabs = size.div_ceil(32);
    let warps = slabs.min(MAX_WARPS);
    let name = format!("paged_attention_{}", paged.spec.dtype);
    for first_token in (0..tokens).step_by(MAX_TOKENS) {
        let count = MAX_TOKENS.min(tokens - first_token);
        let runs = Runs {
            data: results.address(),
            first_token: index(first_token)?,
            query_heads: index(query_heads)?,
            runs: index(run_count)?,
            size: index(size)?,
        };
        let head_blocks = paged.spec.heads * group.div_ceil(together);
        let blocks = [count * run_count, head_blocks, slabs.div_ceil(warps)];
        let shared_bytes = together * warps * SCRATCH_BYTES;
        let grid = Grid { blocks, shared_bytes, threads: warps * 32 };
        gpu.launch("paged", &name, grid, &[&pages, &heads(q), &runs, &index(together)?, &scale])?;

        let blocks = [count * query_heads, slabs, 1];
        let grid = Grid { blocks, threads: JOIN_WARPS * 32, shared_bytes: 0 };
        gpu.launch("paged", "paged_join", grid, &[&pages, &runs, &out.array()])?;
    }
    Ok(())
}
