//! Chooses a tile and launches `kernels/matmul_mma.cu` or `kernels/matmul_fma.cu`.

use bytemuck::NoUninit;

use super::{Order, Product};
use crate::device::{Gpu, Grid, index};
use crate::{DType, Result, Tensor};

/// Mirrors `Batch` in `kernels/matmul.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Batch {
    address: u64,
    stride: u64,
    batch_stride: u64,
}

impl Batch {
    fn new(t: &Tensor, stride: usize) -> Self {
        Self { address: t.address(), stride: stride as u64, batch_stride: t.strides()[0] as u64 }
    }

    /// With the letter that kernel names have for its order.
    fn operand(t: &Tensor) -> (Self, char) {
        match Order::of(t) {
            Order::Rows(stride) => (Self::new(t, stride), 'r'),
            Order::Columns(stride) => (Self::new(t, stride), 'c'),
        }
    }
}

/// Mirrors `Product` in `kernels/matmul.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Arguments {
    a: Batch,
    b: Batch,
    out: Batch,
    bias: u64,
    sizes: [u32; 3],
    out_is_f32: u32,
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

pub(super) fn product(gpu: &Gpu, p: &Product) -> Result<()> {
    let out @ [_, m, n] = std::array::from_fn(|axis| p.out.shape()[axis]);
    let ((a, a_order), (b, b_order)) = (Batch::operand(p.a), Batch::operand(p.b));
    let arguments = Arguments {
        a,
        b,
        out: Batch::new(p.out, p.out.strides()[1]),
        bias: p.bias.map_or(0, Tensor::address),
        sizes: [index(m)?, index(n)?, index(p.a.shape()[2])?],
        out_is_f32: (p.out.dtype() == DType::F32).into(),
    };
    let (dtype, size) = (p.a.dtype(), tile_size(out));
    // The kernels assert these sizes as they compile.
    let (file, threads, shared_bytes) = match (dtype, size) {
        (DType::F32, LARGE) => ("matmul_fma", 256, 33 << 10),
        (DType::F32, _) => ("matmul_fma", 256, 34 << 10),
        (_, LARGE) => ("matmul_mma", 128, 68 << 10),
        (_, _) => ("matmul_mma", 128, 64 << 10),
    };
    let grid = Grid { blocks: [tiles(size, out), 1, 1], threads, shared_bytes };
    gpu.launch(file, &format!("matmul_{dtype}_{size}_{a_order}{b_order}"), grid, &[&arguments])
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
