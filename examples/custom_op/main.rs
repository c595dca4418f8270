//! An activation with its own CUDA kernels, used under autocast and recomputation.
//! `docs/custom-ops.md` has the `build.rs` that compiles `mish.cu` in a crate of your own.
//!
//!     cargo run --release --example custom_op -- [--precision P] [--device D]

#[path = "../common/mod.rs"]
mod common;

use halfstep::custom::{self, Arg, Backward, Cast, CudaCode, Forward, Gradients, Grid, Op};
use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Device, Result, Tensor, gradcheck, ops};

static KERNELS: CudaCode = CudaCode::new(include_bytes!(concat!(env!("OUT_DIR"), "/mish.fatbin")));

struct Mish;

fn mish(x: &Tensor) -> Result<Tensor> {
    custom::apply(Mish, &[x])
}

/// Runs a kernel that takes FP32 inputs of one shape, an output like them, and their length.
fn launch(kernel: &'static str, inputs: &[&Tensor]) -> Result<Tensor> {
    let inputs = inputs.iter().map(|x| x.contiguous()).collect::<Result<Vec<_>>>()?;
    let len = inputs[0].len();
    let like = &inputs[0];
    assert!(inputs.iter().all(|x| x.len() == len && x.dtype() == halfstep::DType::F32));
    let mut out = Tensor::empty(like.shape(), like.dtype(), like.device())?;
    let mut args: Vec<_> = inputs.iter().map(Arg::Input).collect();
    args.extend([Arg::Output(&mut out), Arg::I64(len as i64)]);
    // SAFETY: both kernels touch the first `len` floats of each tensor, and write only the last.
    unsafe { KERNELS.launch(kernel, Grid::over(len, 256, 256), &mut args) }?;
    Ok(out)
}

/// On the CPU, built-in ops do the work.
fn gate(x: &Tensor) -> Result<Tensor> {
    (x.exp()? + 1)?.log()?.tanh()
}

impl Op for Mish {
    fn name(&self) -> &'static str {
        "mish"
    }

    /// 16-bit inputs arrive as FP32, so one kernel serves every precision.
    fn cast(&self, _input: usize) -> Cast {
        Cast::Widen
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let x = &inputs[0];
        context.save(x);
        if x.device() == Device::Cpu { x * gate(x)? } else { launch("mish", &[x]) }
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let x = context.saved(0)?;
        if x.device() != Device::Cpu {
            return Ok(vec![Some(launch("mish_grad", &[grad, x])?)]);
        }
        let gate = gate(x)?;
        let slope = (&gate + ((x * (1.0 - gate.pow(2)?)?)? * x.sigmoid()?)?)?;
        Ok(vec![Some((grad * slope)?)])
    }

    /// Second derivatives cannot pass through the kernels, so they use this composed form.
    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        context.composed(grad, &[Some(context.saved(0)?)], |x| &x[0] * gate(&x[0])?)
    }
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    halfstep::seed(1);
    let x = (Tensor::randn(&[300], Device::Cpu)? * 3)?;
    gradcheck(&[&x], |x| mish(&x[0]))?;
    let both_passes = |device| {
        let x = x.to_device(device)?.tracked()?;
        let y = mish(&x)?;
        ops::cat(&[&y, &y.sum(..)?.gradients(&[&x])?[0]], 0)?.to_device(Device::Cpu)
    };
    let difference = (both_passes(device)? - both_passes(Device::Cpu)?)?.abs()?.max(..)?.item()?;
    println!("gradcheck passes; the largest difference of {device} from the CPU: {difference:e}");

    let model = Sequential::new()
        .then(Linear::new(1, 32, device)?)
        .map(mish)
        .then(Linear::new(32, 1, device)?);
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.02)).precision(precision);
    let x = ((Tensor::rand(&[128, 1], device)? - 0.5)? * 6)?;
    let y = x.sin()?;
    let mut loss = f64::NAN;
    for _ in 0..400 {
        let error = optimizer.autocast(|| ops::mse_loss(&model.forward_recomputed(&x)?, &y))?;
        optimizer.backward(&error)?;
        loss = optimizer.step()?.loss;
    }
    println!("{precision} on {device}, squared error in fitting a sine: {loss:.5}");
    Ok(())
}
