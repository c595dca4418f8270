//! Chooses an engine and launches the kernels of `kernels/attention.cuh`.

use bytemuck::{Pod, Zeroable};

use super::{Gradients, Problem, hopper};
use crate::device::{Arg, Gpu, Grid, index};
use crate::error::require;
use crate::random::Mask;
use crate::{DType, Format, Result, Tensor};

/// The kernels add lengths to each other in 32 bits.
const MAX_LENGTH: usize = 1 << 29;

// These three mirror `Heads`, `Attention` and `Gradients` in `kernels/attention_scores.cuh`.

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Heads {
    address: u64,
    strides: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    tensors: [Heads; 4],
    mask: Heads,
    mask_key_stride: u64,
    lse: u64,
    largest: u64,
    dropout: Mask,
    group: u64,
    heads: u32,
    queries: u32,
    keys: u32,
    head_size: u32,
    reach: i32,
    scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GradientArguments {
    tensors: [Heads; 4],
    delta: u64,
}

impl Heads {
    fn of(t: &Tensor) -> Self {
        Self { address: t.address(), strides: std::array::from_fn(|i| t.strides()[i] as u64) }
    }
}

impl Arguments {
    fn of(p: &Problem) -> Result<Self> {
        let (queries, keys) = (p.q.shape()[2], p.k.shape()[2]);
        let longest = queries.max(keys);
        require!(longest <= MAX_LENGTH, "attention", "a length of {longest}; a GPU takes 2^29");
        Ok(Self {
            tensors: [p.q, p.k, p.v, p.out].map(Heads::of),
            mask: p.mask.map_or(Heads::zeroed(), Heads::of),
            mask_key_stride: p.mask.map_or(0, |mask| mask.strides()[3] as u64),
            lse: p.lse.address(),
            largest: p.largest.map_or(0, Tensor::address),
            dropout: p.dropout,
            group: (p.q.shape()[1] / p.k.shape()[1]) as u64,
            heads: index(p.q.shape()[1])?,
            queries: queries as u32,
            keys: keys as u32,
            head_size: index(p.q.shape()[3])?,
            reach: keys as i32 - if p.causal { queries as i32 } else { 0 },
            scale: p.scale as f32,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pass {
    Forward,
    Dq,
    Dkv,
}

/// Of the result that one block computes.
pub(super) fn width(head_size: usize) -> usize {
    if head_size <= 64 { 64 } else { 128 }
}

impl Pass {
    /// Launches its kernel of `file` over bands of the queries, or of the keys.
    pub fn launch(
        self,
        gpu: &Gpu,
        file: &str,
        p: &Problem,
        shared_bytes: usize,
        arguments: &[&dyn Arg],
    ) -> Result<()> {
        let [batch, heads, queries, head_size] = p.q.dims()?;
        let (length, width) =
            (if self == Self::Dkv { p.k.shape()[2] } else { queries }, width(head_size));
        let blocks = batch * heads * length.div_ceil(8192 / width) * head_size.div_ceil(width);
        let name = format!("{file}_{self:?}_{}_{width}", p.q.dtype()).to_lowercase();
        let grid = Grid { blocks: [blocks, 1, 1], threads: 128, shared_bytes };
        gpu.launch(file, &name, grid, arguments)
    }

    fn run(
        self,
        gpu: &Gpu,
        (p, gradient): (&Problem, Option<&Tensor>),
        arguments: &[&dyn Arg],
        hopper: bool,
    ) -> Result<()> {
        if hopper && hopper::launch(gpu, self, p, gradient, arguments)? {
            return Ok(());
        }
        // The kernels assert these KiB of shared memory as they compile: forward, the same on Turing, and backward.
        let (file, sizes) = match (p.q.dtype(), p.q.shape()[3]) {
            (DType::F32, ..=64) => ("attention_fma", [48, 48, 40]),
            (DType::F32, _) => ("attention_fma", [64, 48, 48]),
            (_, ..=64) => ("attention_mma", [48, 48, 48]),
            (_, ..=128) => ("attention_mma", [80, 48, 64]),
            (_, _) => ("attention_fma", [32, 24, 24]),
        };
        let size = sizes[if self == Self::Forward { gpu.is_turing.into() } else { 2 }];
        self.launch(gpu, file, p, size << 10, arguments)
    }
}

pub(super) fn forward(gpu: &Gpu, p: &Problem) -> Result<()> {
    gpu.require(Format::of(p.q.dtype()))?;
    forward_on(gpu, p, hopper::takes(gpu, p)?)
}

pub(super) fn backward(gpu: &Gpu, p: &Problem, g: &Gradients) -> Result<()> {
    backward_on(gpu, p, g, hopper::takes(gpu, p)?)
}

pub(super) fn forward_on(gpu: &Gpu, p: &Problem, hopper: bool) -> Result<()> {
    Pass::Forward.run(gpu, (p, None), &[&Arguments::of(p)?], hopper)
}

pub(super) fn backward_on(gpu: &Gpu, p: &Problem, g: &Gradients, hopper: bool) -> Result<()> {
    let delta = Tensor::empty(p.lse.shape(), DType::F32, p.lse.device())?;
    let tensors = [g.out, g.q, g.k, g.v].map(Heads::of);
    let arguments: [&dyn Arg; 2] =
        [&Arguments::of(p)?, &GradientArguments { tensors, delta: delta.address() }];

    let [batch, heads, queries] = std::array::from_fn(|axis| p.q.shape()[axis]);
    let blocks = [batch * heads * queries.div_ceil(32), 1, 1];
    let grid = Grid { blocks, threads: 256, shared_bytes: 0 };
    gpu.launch("attention_delta", &format!("attention_delta_{}", p.q.dtype()), grid, &arguments)?;
    Pass::Dq.run(gpu, (p, Some(g.out)), &arguments, hopper)?;
    Pass::Dkv.run(gpu, (p, Some(g.out)), &arguments, hopper)
}
