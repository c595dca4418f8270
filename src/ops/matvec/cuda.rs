use bytemuck::{Pod, Zeroable};

use super::{Factor, Packed};
use crate::base::error::require;
use crate::device::{Gpu, Grid, index};
use crate::tensor::{Array, map};
use crate::{DType, Result, Tensor};

// These mirror `kernels/matvec.cu`.
const VECTOR: usize = 8;
const WARP_INPUTS: usize = 128;
const TILE_ROWS: usize = 8;
const BLOCK_ROWS: usize = 32;
const BLOCK_OUTPUTS: usize = 16;
const UNPACK_WARPS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Weight {
    values: u64,
    scales: u64,
    /// It counts values, or groups if the weight is packed.
    stride: u32,
    bits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Problem {
    x: u64,
    bias: u64,
    residual: Array,
    out: Array,
    x_stride: u64,
    residual_stride: u64,
    rows: u32,
    inputs: u32,
    outputs: u32,
    block_outputs: u32,
}

fn weight(factor: Factor) -> Result<Weight> {
    let (values, scales, stride, bits) = match factor {
        Factor::Rows(x) | Factor::Columns(x) => (x, 0, x.strides()[0], 0),
        Factor::Packed(x) => (x.codes(), x.scales().address(), x.scales().shape()[1], x.bits()),
    };
    Ok(Weight { values: values.address(), scales, stride: index(stride)?, bits: bits as u32 })
}

/// A matrix as the kernels read it: each row is whole, aligned vectors, with zeros past its end.
/// The matrices of published models are like that already, and are not copied.
pub(super) fn operand(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    // Turing's tensor cores have no BF16, and FP32 holds its values exactly.
    let dtype = if gpu.is_turing && x.dtype() == DType::BF16 { DType::F32 } else { x.dtype() };
    let [rows, len] = x.dims()?;
    let is_whole = len.is_multiple_of(VECTOR) && x.strides()[0].is_multiple_of(VECTOR);
    if dtype == x.dtype() && is_whole && x.address().is_multiple_of(16) {
        return Ok(x.detach());
    }
    let padded = Tensor::zeros(&[rows, len.next_multiple_of(VECTOR)], dtype, x.device())?;
    let padded = padded.view(padded.layout.narrow(1, 0, len));
    map::copy(x, &padded).map(|()| padded)
}

pub(super) fn product(gpu: &Gpu, job: &super::Problem) -> Result<()> {
    let [rows, inputs] = job.x.dims()?;
    let outputs = job.out.shape()[1];
    let dtype = job.x.dtype();
    let (layout, weight_dtype) = match job.weight {
        Factor::Rows(weight) => ("rows", weight.dtype()),
        Factor::Columns(weight) => ("columns", weight.dtype()),
        Factor::Packed(_) => ("packed", dtype),
    };
    require!(weight_dtype == dtype, "matvec", "{:?} does not fit a {weight_dtype} weight", job.x);

    // Half as many outputs a block give twice the blocks, and change no sum. Each block reads all
    // of `x`, so that pays only for few rows. In `Columns` it would also waste half of each sector.
    let is_halved = outputs.div_ceil(BLOCK_OUTPUTS) < gpu.multiprocessors
        && rows <= BLOCK_OUTPUTS
        && !matches!(job.weight, Factor::Columns(_));
    let block_outputs = if is_halved { BLOCK_OUTPUTS / 2 } else { BLOCK_OUTPUTS };
    let problem = Problem {
        x: job.x.address(),
        bias: job.bias.map_or(0, Tensor::address),
        residual: job.residual.map(Tensor::array).unwrap_or_default(),
        out: job.out.array(),
        x_stride: job.x.strides()[0] as u64,
        residual_stride: job.residual.map_or(0, |residual| residual.strides()[1] as u64),
        rows: index(rows)?,
        inputs: index(inputs)?,
        outputs: index(outputs)?,
        block_outputs: block_outputs as u32,
    };

    // The warps take equal numbers of turns, as nearly as they can.
    let most_warps = if dtype.has_16_bits() { 16 } else { 8 };
    let shares = inputs.div_ceil(WARP_INPUTS).max(1);
    let warps = shares.div_ceil(shares.div_ceil(most_warps));
    let block_rows = rows.min(BLOCK_ROWS).next_multiple_of(TILE_ROWS);
    let grid = Grid {
        blocks: [outputs.div_ceil(block_outputs), rows.div_ceil(BLOCK_ROWS), 1],
        shared_bytes: warps * block_rows * BLOCK_OUTPUTS * size_of::<f32>(),
        ..Grid::over(1, 1, warps * 32)
    };
    let name = format!("matvec_{layout}_{dtype}");
    gpu.launch("matvec", &name, grid, &[&problem, &weight(job.weight)?])
}

pub(super) fn unpack(gpu: &Gpu, packed: &Packed, out: &Tensor) -> Result<()> {
    let [rows, columns] = packed.shape();
    let sizes = [index(rows)?, index(columns)?, index(out.strides()[0])?];
    let grid = Grid::over(rows, UNPACK_WARPS, UNPACK_WARPS * 32);
    gpu.launch("matvec", "unpack", grid, &[&weight(Factor::Packed(packed))?, &out.array(), &sizes])
}
