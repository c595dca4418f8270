//! Launches `kernels/hopper_attention.cu`.

use super::cuda::{self, Pass};
use super::{Gradients, Problem};
use crate::device::{Arg, Gpu, TensorMap};
use crate::{DType, Result, Tensor};

fn map(gpu: &Gpu, x: &Tensor) -> Option<TensorMap> {
    let axes = [3, 2, 1, 0].map(|axis| (x.shape()[axis], x.strides()[axis]));
    TensorMap::new(gpu, 32, x.address(), axes)
}

/// Whether `p` is for Hopper's kernels, as far as its dtype and head size say.
pub(super) fn takes(gpu: &Gpu, p: &Problem) -> Result<bool> {
    let (dtype, size) = (p.q.dtype(), p.q.shape()[3]);
    if !gpu.is_hopper() || !dtype.has_16_bits() || size > 128 {
        return Ok(false);
    }
    let width = cuda::width(size);
    gpu.trusts(&format!("hopper_attention_{dtype}_{width}"), || trial(gpu, p, width))
}

/// False, with nothing done, if the copy engine cannot take the tensors. `gradient` is the output's.
pub(super) fn launch(
    gpu: &Gpu,
    pass: Pass,
    p: &Problem,
    gradient: Option<&Tensor>,
    arguments: &[&dyn Arg],
) -> Result<bool> {
    let (of_queries, of_keys) = ([p.q, gradient.unwrap_or(p.q)], [p.k, p.v]);
    let factors = if pass == Pass::Dkv { [of_keys, of_queries] } else { [of_queries, of_keys] };
    let [Some(a), Some(b), Some(c), Some(d)] =
        [0, 1, 2, 3].map(|i| map(gpu, factors[i / 2][i % 2]))
    else {
        return Ok(false);
    };
    let maps = [a, b, c, d];
    // The kernels assert these KiB of tiles as they compile. Their barriers follow.
    let tiles = match (cuda::width(p.q.shape()[3]), pass) {
        (64, Pass::Forward) => 64,
        (64, _) => 56,
        (_, Pass::Forward) => 112,
        (_, _) => 80,
    };
    pass.launch(gpu, "hopper_attention", p, (tiles << 10) + 32, &[arguments, &[&maps]].concat())
        .map(|()| true)
}

/// Both passes of causal heads like `like`'s: cut from one projection, narrower than their tiles, and with ragged
/// lengths that wrap each ring.
fn trial(gpu: &Gpu, like: &Problem, width: usize) -> Result<bool> {
    let (dtype, device) = (like.q.dtype(), like.q.device());
    let [queries, keys] = [100, 200].map(|length| [2, 2, length, width - 8]);
    let all = Tensor::patterned(&[2, 200, 8, width - 8], dtype, device)?.transpose(1, 2)?;
    let [q, incoming, k, v] = [(0, 100), (2, 100), (4, 200), (6, 200)]
        .map(|(head, length)| all.narrow(1, head, 2)?.narrow(2, 0, length));
    let (q, incoming, k, v) = (&q?, &incoming?, &k?, &v?);
    let run = |hopper| {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, dtype, device);
        let [out, dq, dk, dv] = &[zeros(&queries)?, zeros(&queries)?, zeros(&keys)?, zeros(&keys)?];
        let (lse, dropout) =
            (&Tensor::zeros(&queries[..3], DType::F32, device)?, bytemuck::Zeroable::zeroed());
        let p = Problem {
            q,
            k,
            v,
            out,
            lse,
            largest: None,
            mask: None,
            causal: true,
            scale: 0.25,
            dropout,
        };
        cuda::forward_on(gpu, &p, hopper)?;
        cuda::backward_on(gpu, &p, &Gradients { out: incoming, q: dq, k: dk, v: dv }, hopper)?;
        let values = |x: &Tensor| x.to_device(crate::Device::Cpu)?.to_vec::<f32>();
        [out, dq, dk, dv].map(values).into_iter().collect::<Result<Vec<_>>>()
    };
    // The two may sum in other orders, and so round apart by a few of BF16's last places.
    let agree = |(got, want): (Vec<f32>, Vec<f32>)| {
        let limit = want.iter().fold(0f32, |most, x| most.max(x.abs())) / 64.0;
        got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= limit)
    };
    Ok(run(true)?.into_iter().zip(run(false)?).all(agree))
}
