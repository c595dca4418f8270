//! Runs attention on a GPU. Hopper's kernels are used once they have passed a trial, and the tuner
//! chooses the variant of each launch.

use super::cuda::{self, Launch};
use super::hopper::{self, Maps};
use super::random_run::RandomRun;
use super::variant::AttentionKernel::{Dkv, Dq, Forward};
use super::variant::Backend;
use super::{Gradients, Problem, Reach};
use crate::device::Gpu;
use crate::tensor::tune::tuned;
use crate::{DType, Device, Format, Result, Tensor};

pub(super) fn forward(gpu: &Gpu, problem: &Problem) -> Result<()> {
    gpu.require(Format::of(problem.q.dtype()))?;
    let maps = maps_if_trusted(gpu, problem, problem.q)?;
    run_tuned(Launch { gpu, kernel: Forward, problem, backward: None, maps: maps.as_ref() })
}

pub(super) fn backward(gpu: &Gpu, problem: &Problem, gradients: &Gradients) -> Result<()> {
    let maps = maps_if_trusted(gpu, problem, gradients.out)?;
    let statistics = cuda::empty_statistics(problem.q)?;
    let backward = Some((gradients, &statistics));
    [Dq, Dkv].into_iter().try_for_each(|kernel| {
        run_tuned(Launch { gpu, kernel, problem, backward, maps: maps.as_ref() })
    })
}

/// Runs the variant that the tuner finds fastest on random tensors of the launch's shapes.
fn run_tuned(launch: Launch) -> Result<()> {
    let Launch { gpu, kernel, problem: &Problem { q, k, reach, .. }, .. } = launch;
    // The work of packed rows depends on their sequences, and each batch has another length.
    if reach.sequences.is_some() {
        return launch.run(launch.variants()[0]);
    }
    let on_hopper = launch.maps.is_some();
    let shapes = [q.dims()?, k.dims()?];
    let dtype = q.dtype();
    let backend = launch.backend();
    let causal = reach.causal;
    let window = reach.window.map_or_else(String::new, |keys| format!(" window={keys}"));
    let problem =
        format!("attention {kernel:?} {backend:?} {dtype} {shapes:?} causal={causal}{window}");
    let prepare = || {
        let summed = launch.summed_heads();
        let mut run =
            RandomRun::new(shapes[0], shapes[1], summed, reach.clone(), dtype, q.device())?;
        for earlier in [Forward, Dq].into_iter().filter(|&other| other < kernel) {
            run = run.after(gpu, earlier, on_hopper, None)?;
        }
        Ok(move |variant| Ok(run.after(gpu, kernel, on_hopper, Some(variant))?.results(kernel)))
    };
    launch.run(tuned(gpu, &problem, &launch.variants(), prepare)?)
}

/// Returns the tensor maps for `p`, if it is to run on Hopper's kernels. The forward pass has no
/// `dout`, and gives Q in its place.
fn maps_if_trusted(gpu: &Gpu, p: &Problem, dout: &Tensor) -> Result<Option<Maps>> {
    if !gpu.is_hopper() || Backend::portable(gpu, p) != Backend::Mma {
        return Ok(None);
    }
    let dtype = p.q.dtype();
    let size = Backend::Hopper.size(p.q.shape()[3]);
    let name = format!("hopper_attention_{dtype}_{size}");
    let is_trusted = gpu.trusts(&name, || trial(gpu, size, dtype, p.q.device()))?;
    Ok(if is_trusted { hopper::maps(gpu, p, dout) } else { None })
}

/// Checks Hopper's three kernels, with their column sums, against the portable ones. The heads are
/// causal, grouped and narrower than their tiles. Their ragged lengths make each pipeline wrap
/// around, and make warpgroups skip steps.
fn trial(gpu: &Gpu, size: usize, dtype: DType, device: Device) -> Result<bool> {
    let head = size - 8;
    let causal = Reach { causal: true, ..Reach::default() };
    let inputs = RandomRun::new([2, 2, 136, head], [2, 1, 264, head], 2, causal, dtype, device)?;
    let results = |on_hopper| {
        let mut run = inputs.clone();
        let mut results = Vec::new();
        for kernel in [Forward, Dq, Dkv] {
            run = run.after(gpu, kernel, on_hopper, None)?;
            results.extend(run.results(kernel));
        }
        let read = |result: &Tensor| {
            let values = result.to_device(Device::Cpu)?.to_vec::<f32>()?;
            // The next run may be given the same memory, and must not find the right answer there.
            result.spoil().map(|()| values)
        };
        results.iter().map(read).collect::<Result<Vec<_>>>()
    };
    // The two may sum in different orders, and so differ by a few of BF16's last places.
    let agree = |(got, want): (Vec<f32>, Vec<f32>)| {
        let limit = want.iter().fold(0f32, |max, x| max.max(x.abs())) / 64.0;
        got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= limit)
    };
    Ok(results(true)?.into_iter().zip(results(false)?).all(agree))
}
