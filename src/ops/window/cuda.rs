use super::Geometry;
use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

const THREADS: usize = 256;

/// Mirrors `Geometry` in `kernels/window.cu`, for a launch over the elements of `written`.
fn plan(g: &Geometry, written: &Tensor) -> Result<(Grid, [u32; 13])> {
    let pairs = [[g.batch, g.channels], g.image, g.size, g.out, g.window.stride, g.window.padding];
    let mut sizes = [index(written.len())?; 13];
    for (size, &value) in sizes.iter_mut().zip(pairs.as_flattened()) {
        *size = index(value)?;
    }
    Ok((Grid::over(written.len(), THREADS, THREADS), sizes))
}

pub(super) fn unfold(
    gpu: &Gpu,
    g: &Geometry,
    x: &Tensor,
    outside: f64,
    columns: &Tensor,
) -> Result<()> {
    let (grid, sizes) = plan(g, columns)?;
    gpu.launch("window", "unfold", grid, &[&sizes, &x.array(), &(outside as f32), &columns.array()])
}

pub(super) fn fold(gpu: &Gpu, g: &Geometry, columns: &Tensor, x: &Tensor) -> Result<()> {
    let (grid, sizes) = plan(g, x)?;
    gpu.launch("window", "fold", grid, &[&sizes, &columns.array(), &x.array()])
}
