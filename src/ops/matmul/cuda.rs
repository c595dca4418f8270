//! Chooses a tile and launches `kernels/matmul_<format>.cu`.

use bytemuck::NoUninit;

use super::hopper;
use super::product::{Order, Product, Then};
use crate::device::{Gpu, Grid, index};
use crate::{DType, Format, Result, Tensor};

/// Mirrors `Batch` in `kernels/epilogue.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Batch {
    address: u64,
    stride: u64,
    batch_stride: u64,
}

impl Batch {
    fn of(t: &Tensor) -> Self {
        let (Order::Rows(stride) | Order::Columns(stride)) = Order::of(t);
        Self { address: t.address(), stride: stride as u64, batch_stride: t.strides()[0] as u64 }
    }
}

/// The letters that kernel names have for the orders of the factors.
pub(super) fn orders(p: &Product) -> String {
    [p.a, p.b].map(|x| if let Order::Rows(_) = Order::of(x) { "r" } else { "c" }).concat()
}

/// Mirrors `Product` in `kernels/epilogue.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
pub(super) struct Arguments {
    a: Batch,
    b: Batch,
    out: Batch,
    other: Batch,
    bias: u64,
    sizes: [u32; 3],
    out_is_f32: u32,
    then: u32,
    activation: u32,
}

const LARGE: usize = 128;
const SMALL: usize = 64;
/// With fewer large tiles than this, half of a large GPU would be idle.
const ENOUGH_TILES: usize = 64;

fn tiles(size: usize, [batch, m, n]: [usize; 3]) -> usize {
    batch * m.div_ceil(size) * n.div_ceil(size)
}

/// The side of a block's tile. The large one reads half as much for each product.
fn tile_size(out @ [_, m, n]: [usize; 3]) -> usize {
    if m.min(n) > SMALL && tiles(LARGE, out) >= ENOUGH_TILES { LARGE } else { SMALL }
}

impl Arguments {
    pub fn of(p: &Product, out: &Tensor) -> Result<Self> {
        let [_, m, n] = out.dims()?;
        let rows = |x: &Tensor| Batch { stride: x.strides()[1] as u64, ..Batch::of(x) };
        let (then, activation) = match p.then {
            Then::Store => (0, 0),
            Then::Add(_) => (1, 0),
            Then::Activate(activation, _) => (2, activation as u32),
            Then::Times(_) => (3, 0),
        };
        Ok(Self {
            a: Batch::of(p.a),
            b: Batch::of(p.b),
            out: rows(out),
            other: rows(p.then.tensor().unwrap_or(out)),
            bias: p.bias.map_or(0, Tensor::address),
            sizes: [index(m)?, index(n)?, index(p.a.shape()[2])?],
            out_is_f32: (out.dtype() == DType::F32).into(),
            then,
            activation,
        })
    }
}

pub(super) fn product(gpu: &Gpu, p: &Product, out: &Tensor) -> Result<()> {
    gpu.require(if p.tf32 { Format::TF32 } else { Format::of(p.a.dtype()) })?;
    if hopper::product(gpu, p, out)? { Ok(()) } else { portable(gpu, p, out) }
}

pub(super) fn portable(gpu: &Gpu, p: &Product, out: &Tensor) -> Result<()> {
    let shape = out.dims()?;
    let size = tile_size(shape);
    // The kernels assert these sizes as they compile.
    let (threads, shared_bytes) = match (p.a.dtype() == DType::F32 && !p.tf32, size) {
        (true, LARGE) => (256, 33 << 10),
        (true, _) => (256, 34 << 10),
        (false, _) if gpu.is_turing => (128, 32 << 10),
        (false, LARGE) => (128, 68 << 10),
        (false, _) => (128, 64 << 10),
    };
    let grid = Grid { blocks: [tiles(size, shape), 1, 1], threads, shared_bytes };
    let file = format!("matmul_{}{}", if p.tf32 { "t" } else { "" }, p.a.dtype());
    gpu.launch(&file, &format!("{file}_{size}_{}", orders(p)), grid, &[&Arguments::of(p, out)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_tiles_are_for_products_that_fill_them_and_the_gpu() {
        assert_eq!(tile_size([1, 1024, 1024]), LARGE);
        assert_eq!(tile_size([64, 65, 65]), LARGE);
        assert_eq!(tile_size([1, 768, 768]), SMALL);
        assert_eq!(tile_size([1, 1, 50257]), SMALL);
    }
}
