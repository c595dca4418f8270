//! Launches the kernels of `kernels/activation.cu`.

use super::{Activation, PACK};
use crate::device::{Gpu, Grid};
use crate::{Result, Tensor};

const THREADS: usize = 256;

/// This struct mirrors `Args` in `kernels/activation.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    inputs: [u64; 3],
    outputs: [u64; 2],
    dtype: u64,
    activation: u64,
    packs: u64,
}

pub(super) fn gate_grad(
    gpu: &Gpu,
    activation: Activation,
    inputs: [&Tensor; 3],
    outputs: [&Tensor; 2],
) -> Result<()> {
    let dtype = inputs[0].dtype();
    let packs = inputs[0].len() / PACK;
    let args = Args {
        inputs: inputs.map(Tensor::address),
        outputs: outputs.map(Tensor::address),
        dtype: dtype as u64,
        activation: activation as u64,
        packs: packs as u64,
    };
    let name = format!("gate_grad_{}", 8 * dtype.size());
    gpu.launch("activation", &name, Grid::over(packs, THREADS, THREADS), &[&args])
}
