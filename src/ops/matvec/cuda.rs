use bytemuck::{Pod, Zeroable};

use super::{Factor, Packed};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror `kernels/matvec.cu`.
const WARPS: usize = 4;
const ROWS: usize = 4;
const DEEP_WARPS: usize = 16;
const SLAB: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Weight {
    values: Array,
    scales: u64,
    /// In values, or in groups if it is packed.
    stride: u32,
    bits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Problem {
    tensors: [Array; 3],
    bias: u64,
    sizes: [u32; 4],
}

fn weight(factor: Factor) -> Result<Weight> {
    let (values, scales, stride, bits) = match factor {
        Factor::Rows(x) | Factor::Columns(x) => (x, 0, x.strides()[0], 0),
        Factor::Packed(x) => (x.codes(), x.scales().address(), x.scales().shape()[1], x.bits()),
    };
    Ok(Weight { values: values.array(), scales, stride: index(stride)?, bits: bits as u32 })
}

pub(super) fn product(gpu: &Gpu, job: &super::Problem) -> Result<()> {
    let ([rows, inputs], outputs) = (job.x.dims()?, job.out.shape()[1]);
    let problem = Problem {
        tensors: [Some(job.x), job.residual, Some(job.out)]
            .map(|x| x.map(Tensor::array).unwrap_or_default()),
        bias: job.bias.map_or(0, Tensor::address),
        sizes: [index(rows)?, index(inputs)?, index(outputs)?, 0],
    };
    let (name, blocks, warps) = match job.weight {
        Factor::Columns(_) => ("matvec_columns", [outputs.div_ceil(SLAB), rows, 1], DEEP_WARPS),
        _ => ("matvec_rows", [outputs.div_ceil(WARPS), rows.div_ceil(ROWS), 1], WARPS),
    };
    let grid = Grid { blocks, threads: warps * 32, shared_bytes: 0 };
    gpu.launch("matvec", name, grid, &[&problem, &weight(job.weight)?])
}

pub(super) fn unpack(gpu: &Gpu, packed: &Packed, out: &Tensor) -> Result<()> {
    let [rows, columns] = packed.shape();
    let sizes = [index(rows)?, index(columns)?, index(out.strides()[0])?];
    let grid = Grid::over(rows, WARPS, WARPS * 32);
    gpu.launch("matvec", "unpack", grid, &[&weight(Factor::Packed(packed))?, &out.array(), &sizes])
}
