//! Launches the kernels of `kernels/matvec.cu`.

use bytemuck::NoUninit;

use super::{Packed, Problem, WeightLayout};
use crate::base::error::require;
use crate::device::{Gpu, Grid, index};
use crate::tensor::{Array, map};
use crate::{DType, Result, Tensor};

// These constants and structs mirror `kernels/matvec.cu`, where `Args` is `Problem`.
const VECTOR: usize = 8;
const WARP_INPUTS: usize = 128;
const TILE_ROWS: usize = 8;
const BLOCK_ROWS: usize = 32;
const BLOCK_OUTPUTS: usize = 16;
const UNPACK_WARPS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Weight {
    values: u64,
    scales: u64,
    /// The stride counts values, or groups if the weight is packed.
    stride: u32,
    bits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Args {
    x: u64,
    bias: u64,
    chosen: u64,
    residual: Array,
    out: Array,
    x_stride: u64,
    residual_stride: u64,
    rows: u32,
    inputs: u32,
    outputs: u32,
    block_outputs: u32,
}

fn weight(layout: WeightLayout) -> Result<Weight> {
    let (values, scales) = layout.parts();
    Ok(Weight {
        values: values.address(),
        scales: scales.map_or(0, Tensor::address),
        stride: index(scales.map_or(values.strides()[0], |scales| scales.shape()[1]))?,
        bits: if let WeightLayout::Packed(x) = layout { x.bits() as u32 } else { 0 },
    })
}

/// Lays a matrix out as the kernels read it: each row is whole, aligned vectors, with zeros past
/// its end. The matrices of published models are like that already, and are not copied.
pub(super) fn operand(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    // Turing's tensor cores have no BF16, and FP32 holds its values exactly.
    let dtype = if gpu.is_turing() && x.dtype() == DType::BF16 { DType::F32 } else { x.dtype() };
    let [rows, len] = x.dims()?;
    let is_whole = len.is_multiple_of(VECTOR) && x.strides()[0].is_multiple_of(VECTOR);
    if dtype == x.dtype() && is_whole && x.address().is_multiple_of(16) {
        return Ok(x.detach());
    }
    let padded = Tensor::zeros(&[rows, len.next_multiple_of(VECTOR)], dtype, x.device())?;
    let padded = padded.view(padded.layout.narrow(1, 0, len));
    map::copy(x, &padded).map(|()| padded)
}

pub(super) fn multiply(gpu: &Gpu, problem: &Problem) -> Result<()> {
    let &Problem { x, bias, residual, chosen, out, .. } = problem;
    let [rows, inputs] = x.dims()?;
    let outputs = out.shape()[1];
    let dtype = x.dtype();
    let (layout, weight_dtype) = match problem.weight {
        WeightLayout::Rows(weight) => ("rows", weight.dtype()),
        WeightLayout::Columns(weight) => ("columns", weight.dtype()),
        WeightLayout::Packed(_) => ("packed", dtype),
    };
    require!(weight_dtype == dtype, "matvec", "{x:?} does not fit a {weight_dtype} weight");

    // Halving the outputs of a block gives twice the blocks, and changes no sum. Each block reads
    // all of `x`, so that pays only for few rows. With `Columns` it would also waste half of each
    // memory sector.
    let is_halved = outputs.div_ceil(BLOCK_OUTPUTS) < gpu.multiprocessors
        && rows <= BLOCK_OUTPUTS
        && chosen.is_none()
        && !matches!(problem.weight, WeightLayout::Columns(_));
    let block_outputs = if is_halved { BLOCK_OUTPUTS / 2 } else { BLOCK_OUTPUTS };
    let args = Args {
        x: x.address(),
        bias: bias.map_or(0, Tensor::address),
        chosen: chosen.map_or(0, Tensor::address),
        residual: residual.map(Tensor::array).unwrap_or_default(),
        out: out.array(),
        x_stride: x.strides()[0] as u64,
        residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64),
        rows: index(rows)?,
        inputs: index(inputs)?,
        outputs: index(outputs)?,
        block_outputs: block_outputs as u32,
    };

    // The inputs are dealt to the warps as evenly as possible.
    let most_warps = if dtype.has_16_bits() { 16 } else { 8 };
    let shares = inputs.div_ceil(WARP_INPUTS).max(1);
    let warps = shares.div_ceil(shares.div_ceil(most_warps));
    let most_rows = if chosen.is_some() { 1 } else { BLOCK_ROWS };
    let block_rows = rows.min(most_rows).next_multiple_of(TILE_ROWS);
    let grid = Grid {
        blocks: [outputs.div_ceil(block_outputs), rows.div_ceil(most_rows), 1],
        shared_bytes: warps * block_rows * BLOCK_OUTPUTS * size_of::<f32>(),
        threads: warps * 32,
    };
    let family = if chosen.is_some() { "matvec_stack" } else { "matvec" };
    let name = format!("{family}_{layout}_{dtype}");
    gpu.launch("matvec", &name, grid, &[&args, &weight(problem.weight)?])
}

pub(super) fn unpack(gpu: &Gpu, packed: &Packed, out: &Tensor) -> Result<()> {
    let [rows, columns] = packed.shape();
    let sizes = [index(rows)?, index(columns)?, index(out.strides()[0])?];
    let grid = Grid::over(rows, UNPACK_WARPS, UNPACK_WARPS * 32);
    gpu.launch(
        "matvec",
        "unpack",
        grid,
        &[&weight(WeightLayout::Packed(packed))?, &out.array(), &sizes],
    )
}
