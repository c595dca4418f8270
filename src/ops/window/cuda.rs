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
    let pairs = [[g.batch, g.channels], g.image, g.size, g.out, g.window.stride, g.window.padding];
    // Mirrors `Geometry` there.
    let mut sizes = [index(tensors[N - 1].len())?; 13];
    for (size, &value) in sizes.iter_mut().zip(pairs.as_flattened()) {
        *size = index(value)?;
    }
    let arrays = tensors.map(Tensor::array);
    let args: Vec<_> =
        [&sizes as &dyn Arg].into_iter().chain(arrays.iter().map(|x| x as _)).collect();
    gpu.launch("window", name, Grid::over(tensors[N - 1].len(), THREADS, THREADS), &args)
}
