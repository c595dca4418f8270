//! Samples the next token of each sequence from its logits, on the device that has them.

mod cpu;
mod cuda;

use bytemuck::{Pod, Zeroable};

use crate::tensor::launch::Kernel;
use crate::{DType, Device, Result, Tensor};

/// The settings and the random number for one token. `kernels/sample.cu` mirrors it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct SampleParams {
    pub temperature: f64,
    pub top_p: f64,
    /// A uniform random number in [0, 1). The sampled token is the first at which the cumulative
    /// probability passes it. Under top-p the tokens are in order of falling probability, and
    /// otherwise in order of id.
    pub chance: f64,
    pub top_k: u64,
    /// The logits from this id on are ignored.
    pub vocabulary: u64,
}

impl SampleParams {
    /// Packs `draws` into a tensor on the CPU, as [`sample`] takes them.
    pub fn tensor(draws: &[Self]) -> Result<Tensor> {
        let shape = [draws.len(), size_of::<Self>() / DType::I64.size()];
        Tensor::from_slice::<i64>(bytemuck::cast_slice(draws), &shape, Device::Cpu)
    }
}

/// Fills `ids`, an I64 tensor of `[rows]`, with a token for each row of `logits`, or with −1 if one
/// of the row's logits is not finite. `draws` has a [`SampleParams`] for each row.
pub(crate) fn sample(logits: &Tensor, draws: &Tensor, ids: &Tensor) -> Result<()> {
    let logits = &logits.dense(DType::F32)?;
    Kernel { name: "sample", inputs: &[logits, draws], outputs: &[ids], flops: logits.len() }
        .launch(|| cpu::sample(logits, draws, ids), |gpu| cuda::sample(gpu, logits, draws, ids))
}
