//! Launches the kernels of `kernels/elementwise.cu`.

use bytemuck::{Pod, Zeroable};

use super::{Input, Map};
use crate::base::error::require;
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror `kernels/elementwise.cu`.
const MAX_AXES: usize = 8;
const THREADS: usize = 256;
/// An operand with this in place of a dtype is a number, which its address field holds.
const NUMBER: u64 = 255;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Operand {
    array: Array,
    strides: [u64; MAX_AXES],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Walk {
    out: Operand,
    inputs: [Operand; 4],
    row_length: u64,
    sizes: [u32; MAX_AXES],
    axes: u32,
    packs: u32,
    pack: u64,
}

pub(super) fn run<const N: usize>(
    gpu: &Gpu,
    map: &Map<N>,
    name: &'static str,
    integers: bool,
) -> Result<()> {
    let axes = map.axes.len();
    require!(axes <= MAX_AXES, name, "{axes} axes that cannot merge; a GPU takes {MAX_AXES}");
    let row_length = map.axes[0].size;
    let tensors = map.inputs.iter().zip(map.axes[0].inputs);
    let tensors = tensors.filter_map(|(input, stride)| Some((input.tensor()?, stride)));
    let narrow = |(x, stride): (&Tensor, usize)| x.pack() == 8 && stride == 1;
    let pack = if tensors.chain([(map.out, map.axes[0].out)]).all(narrow) { 8 } else { 4 };
    let packs = map.out.len() / row_length * row_length.div_ceil(pack);
    let mut walk = Walk {
        row_length: row_length as u64,
        axes: axes as u32,
        packs: index(packs)?,
        pack: pack as u64,
        ..Zeroable::zeroed()
    };
    walk.out.array = map.out.array();
    for (operand, input) in walk.inputs.iter_mut().zip(map.inputs) {
        operand.array = match input {
            Input::Tensor(tensor) => tensor.array(),
            Input::Number(x) if integers => Array { address: x as i64 as u64, dtype: NUMBER },
            Input::Number(x) => Array { address: (x as f32).to_bits().into(), dtype: NUMBER },
        };
    }
    for (i, axis) in map.axes.iter().enumerate() {
        walk.sizes[i] = if i == 0 { axis.size.div_ceil(pack) } else { axis.size } as u32;
        walk.out.strides[i] = axis.out as u64;
        for (operand, stride) in walk.inputs.iter_mut().zip(axis.inputs) {
            operand.strides[i] = stride as u64;
        }
    }
    let kernel = format!("map_{name}{}", if integers { "_i64" } else { "" });
    gpu.launch("elementwise", &kernel, Grid::over(packs, THREADS, THREADS), &[&walk])
}
