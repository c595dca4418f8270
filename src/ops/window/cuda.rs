//! Launches the kernels of unfolding and pooling.

use super::Geometry;
use crate::device::{Arg, Gpu, Grid, index};
use crate::{Result, Tensor};

const THREADS: usize = 256;

/// Launches a kernel of `kernels/window.cu`, with a thread for each element of the last tensor.
pub(super) fn run<const N: usize>(
    gpu: &Gpu,
    name: &str,
    g: &Geometry,
    tensors: [&Tensor; N],
) -> Result<()> {
    let len = tensors[N - 1].len();
    let pairs = [[g.batch, g.channels], g.image, g.size, g.out, g.stride, g.padding, g.dilation];
    // This array mirrors `Geometry` in `kernels/window.cu`.
    let mut sizes = [index(len)?; 15];
    for (size, &value) in sizes.iter_mut().zip(pairs.as_flattened()) {
        *size = index(value)?;
    }
    let arrays = tensors.map(Tensor::array);
    let args: Vec<_> =
        [&sizes as &dyn Arg].into_iter().chain(arrays.iter().map(|x| x as _)).collect();
    gpu.launch("window", name, Grid::over(len, THREADS, THREADS), &args)
}
