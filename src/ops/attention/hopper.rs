//! What the kernels of `kernels/hopper_attention.cu` need from the host, and their trial.

use super::Problem;
use super::cuda::{Engine, Pass, Variant};
use super::sample::Sample;
use crate::device::{Gpu, TensorMap};
use crate::{DType, Device, Result, Tensor};

/// The tensor maps of Q, the output's gradient, K and V.
pub(super) type Maps = [TensorMap; 4];

/// `None` if the copy engine cannot take one of the tensors.
pub(super) fn maps(gpu: &Gpu, p: &Problem, dout: &Tensor) -> Option<Maps> {
    let map = |x: &Tensor| {
        let axes = [3, 2, 1, 0].map(|axis| (x.shape()[axis], x.strides()[axis]));
        TensorMap::new(gpu, 64, x.address(), axes)
    };
    Some([map(p.q)?, map(dout)?, map(p.k)?, map(p.v)?])
}

/// The maps for `p`, if it is to run on Hopper's kernels. The forward pass gives Q for `dout`.
pub(super) fn maps_if_trusted(gpu: &Gpu, p: &Problem, dout: &Tensor) -> Result<Option<Maps>> {
    if !gpu.is_hopper() || Engine::portable(gpu, p) != Engine::Mma {
        return Ok(None);
    }
    let (dtype, device) = (p.q.dtype(), p.q.device());
    let size = Engine::Hopper.size(p.q.shape()[3]);
    let name = format!("hopper_attention_{dtype}_{size}");
    let is_trusted = gpu.trusts(&name, || trial(gpu, size, dtype, device))?;
    Ok(if is_trusted { maps(gpu, p, dout) } else { None })
}

/// The warpgroups and stages that a block may have, with the built-in choice first. That one fills
/// a multiprocessor with as many warpgroups as the kernel's launch bounds leave registers for.
pub(super) fn blocks(pass: Pass, size: usize) -> &'static [(usize, usize)] {
    match (size, pass) {
        (64, Pass::Dkv) => &[(1, 3), (1, 2), (3, 4)],
        (64, _) => &[(2, 4), (2, 3), (1, 2), (4, 4)],
        (128, Pass::Forward) => &[(3, 4), (2, 4), (1, 2)],
        (128, _) => &[(2, 4), (2, 3), (1, 2)],
        (_, Pass::Forward) => &[(2, 2), (1, 3)],
        (_, _) => &[(1, 2)],
    }
}

/// A block's own tiles, its ring, its barriers and its statistics.
pub(super) fn shared_bytes(pass: Pass, size: usize, variant: Variant) -> usize {
    let own_tiles = variant.warpgroups * if pass == Pass::Forward { 1 } else { 2 };
    let statistics = if pass == Pass::Dkv { variant.warpgroups * 2048 } else { 0 };
    (own_tiles + 2 * variant.stages) * 64 * size * 2 + 128 + statistics
}

/// Holds all three passes against the portable ones, with their column sums. The heads are causal,
/// grouped and narrower than their tiles. Their ragged lengths wrap each ring, and make warpgroups
/// skip steps.
fn trial(gpu: &Gpu, size: usize, dtype: DType, device: Device) -> Result<bool> {
    let shapes = [[2, 2, 136, size - 8], [2, 1, 264, size - 8]];
    let inputs = Sample::new(shapes, 2, true, dtype, device)?;
    let run = |on_hopper| {
        let mut sample = inputs.clone();
        let mut results = Vec::new();
        for pass in [Pass::Forward, Pass::Dq, Pass::Dkv] {
            sample = sample.after(gpu, pass, on_hopper, None)?;
            results.extend(sample.results(pass));
        }
        let read = |result: &Tensor| {
            let values = result.to_device(Device::Cpu)?.to_vec::<f32>()?;
            // The next run may be given the same memory, and must not find the right answer there.
            result.spoil().map(|()| values)
        };
        results.iter().map(read).collect::<Result<Vec<_>>>()
    };
    // The two may sum in other orders, and so round apart by a few of BF16's last places.
    let agree = |(got, want): (Vec<f32>, Vec<f32>)| {
        let limit = want.iter().fold(0f32, |most, x| most.max(x.abs())) / 64.0;
        got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= limit)
    };
    Ok(run(true)?.into_iter().zip(run(false)?).all(agree))
}
