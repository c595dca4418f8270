//! Chooses a tile and launches `kernels/hopper_matmul_<format>.cu`.

use super::cuda::{self, Arguments};
use super::product::{Order, Product, Then};
use crate::device::{Gpu, Grid, TensorMap, index};
use crate::{DType, Result, Tensor};

// These mirror `kernels/hopper_matmul.cuh`.
const HEIGHT: usize = 128;
const NARROW: usize = 128;
const WIDE: usize = 256;

/// The width of a tile, by a rough model of time in which a narrow tile takes 10 for each step along k.
/// A wide one reads less, and so takes under twice that, but no products run beside its epilogue.
/// Either gives the same bits.
fn width([batch, m, n, k]: [usize; 4], is_plain: bool, multiprocessors: usize) -> usize {
    let waves = |width| (batch * m.div_ceil(HEIGHT) * n.div_ceil(width)).div_ceil(multiprocessors);
    let epilogue = if is_plain { 2500 } else { 7500 };
    if waves(WIDE) * (18 * k + epilogue) < waves(NARROW) * 10 * k { WIDE } else { NARROW }
}

fn map(gpu: &Gpu, x: &Tensor) -> Option<TensorMap> {
    let (&[batch, rows, columns], step) = (x.shape(), x.strides()[0]) else { return None };
    let (inner, outer) = match Order::of(x) {
        Order::Rows(stride) => (columns, (rows, stride)),
        Order::Columns(stride) => (rows, (columns, stride)),
    };
    let axes = [(inner, 1), outer, (if step == 0 { 1 } else { batch }, step), (1, 0)];
    TensorMap::new(gpu, 64, x.address(), axes)
}

/// False, with nothing done, if this product is for the portable kernels.
pub(super) fn product(gpu: &Gpu, p: &Product, out: &Tensor) -> Result<bool> {
    let ([batch, m, n], k) = (out.dims()?, p.a.shape()[2]);
    // Half a tile or less would be mostly padding.
    if !gpu.is_hopper() || !p.a.dtype().has_16_bits() || m.min(n) <= HEIGHT / 2 {
        return Ok(false);
    }
    let width = width([batch, m, n, k], matches!(p.then, Then::Store), gpu.multiprocessors);
    Ok(gpu.trusts(&name(p, width), || trial(gpu, p, width))?
        && launch(gpu, p, out, width, gpu.multiprocessors)?)
}

fn name(p: &Product, width: usize) -> String {
    format!("hopper_matmul_{}_{width}_{}", p.a.dtype(), cuda::orders(p))
}

fn launch(gpu: &Gpu, p: &Product, out: &Tensor, width: usize, blocks: usize) -> Result<bool> {
    let (Some(a), Some(b)) = (map(gpu, p.a), map(gpu, p.b)) else { return Ok(false) };
    let [batch, m, n] = out.dims()?;
    let tiles = batch * m.div_ceil(HEIGHT) * n.div_ceil(width);
    let grid = Grid { blocks: [tiles.min(blocks), 1, 1], threads: 384, shared_bytes: 227 << 10 };
    let (file, arguments) = (format!("hopper_matmul_{}", p.a.dtype()), Arguments::of(p, out)?);
    gpu.launch(&file, &name(p, width), grid, &[&a, &b, &arguments, &index(tiles)?])?;
    Ok(true)
}

/// A ragged product like `like`, on one block, so that its ring and its loop over tiles both wrap. Its sums are exact.
fn trial(gpu: &Gpu, like: &Product, width: usize) -> Result<bool> {
    let ([m, n, k], device) = ([137, 267, 203], like.a.device());
    // Each row ends within 16 bytes whose rest is not 0.
    let padded = |rows, columns: usize| {
        Tensor::patterned(&[1, rows, columns.next_multiple_of(8)], like.a.dtype(), device)?
            .narrow(2, 0, columns)
    };
    let factor = |like: &Tensor, rows, columns| match Order::of(like) {
        Order::Rows(_) => padded(rows, columns),
        Order::Columns(_) => padded(columns, rows)?.t(),
    };
    let (a, b) = (&factor(like.a, m, k)?, &factor(like.b, k, n)?);
    let bias = Tensor::patterned(&[n], DType::F32, device)?;
    let p = Product::of(a, b).plus(Some(&bias));
    let (got, want) = (padded(m, n)?, padded(m, n)?);
    cuda::portable(gpu, &p, &want)?;
    Ok(launch(gpu, &p, &got, width, 1)? && got.to_bytes()? == want.to_bytes()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_tiles_are_for_deep_products_that_fill_the_gpu() {
        let shapes = [[1, 8192, 8192, 8192], [1, 65536, 3072, 768], [1, 1024, 1024, 8192]];
        assert_eq!(shapes.map(|shape| width(shape, true, 132)), [WIDE, NARROW, NARROW]);
    }
}
