use bytemuck::{Pod, Zeroable};

use super::Paged;
use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

// These mirror `kernels/paged.cu`.
const WARPS: usize = 8;
const COLUMNS: usize = 128;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Pages {
    table: u64,
    dtype: u64,
    sizes: [u32; 4],
}

fn pages(pass: &Paged, layer: usize) -> Result<Pages> {
    let width = pass.kind.heads * pass.kind.size;
    let sizes = [index(pass.table.shape()[1])?, index(pass.new)?, index(layer)?, index(width)?];
    Ok(Pages { table: pass.table.address(), dtype: pass.kind.dtype as u64, sizes })
}

pub(super) fn store(gpu: &Gpu, pass: &Paged, layer: usize, [k, v]: [&Tensor; 2]) -> Result<()> {
    let grid = Grid::over(k.shape()[0], 1, 32);
    gpu.launch("paged", "paged_store", grid, &[&pages(pass, layer)?, &k.array(), &v.array()])
}

pub(super) fn attend(
    gpu: &Gpu,
    pass: &Paged,
    layer: usize,
    q: &Tensor,
    scale: f32,
    out: &Tensor,
) -> Result<()> {
    let [tokens, heads, size] = q.dims()?;
    let blocks = [tokens, heads, size.div_ceil(COLUMNS)];
    let grid = Grid { blocks, threads: WARPS * 32, shared_bytes: 0 };
    let (pages, size) = (pages(pass, layer)?, index(size)?);
    gpu.launch("paged", "paged_attention", grid, &[&pages, &q.array(), &out.array(), &size, &scale])
}
