//! The one path by which every kernel runs, on either device.

use std::rc::Rc;
use std::time::Duration;

use super::observer::{self, Detail, Launch};
use super::{Context, Tensor};
use crate::device::{CudaLaunch, Gpu, Timestamp};
use crate::{DType, Error, Precision, Result};

/// A kernel that is about to run.
pub(crate) struct Kernel<'a> {
    pub name: &'static str,
    pub inputs: &'a [&'a Tensor],
    pub outputs: &'a [&'a Tensor],
    pub flops: usize,
}

/// The kind of a kernel tells a profile which of the device's peak rates to hold it against.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KernelKind {
    /// A matmul multiplies in the dtype of its inputs, or in TF32 if the context allows that.
    Matmul,
    /// Attention multiplies in the dtype of its inputs.
    Attention,
    /// Every other kernel computes in FP32.
    Other,
}

impl Kernel<'_> {
    /// Runs the version for the outputs' device, unless the outputs are all empty.
    pub fn launch(self, cpu: impl FnOnce(), cuda: impl FnOnce(&Gpu) -> Result<()>) -> Result<()> {
        self.launch_as(KernelKind::Other, cpu, cuda)
    }

    /// Does what [`Kernel::launch`] does, for a kernel that may run on tensor cores.
    pub fn launch_as(
        self,
        kind: KernelKind,
        cpu: impl FnOnce(),
        cuda: impl FnOnce(&Gpu) -> Result<()>,
    ) -> Result<()> {
        let Some(output) = self.outputs.iter().find(|output| !output.is_empty()) else {
            return Ok(());
        };
        self.inputs.iter().chain(self.outputs).try_for_each(|x| x.require_same_run())?;
        if let Some(x) = self.inputs.iter().chain(self.outputs).find(|x| x.is_sharded()) {
            let reason = format!("{x:?} is sharded among the ranks; gather it with contiguous()");
            return Err(Error::op(self.name, reason));
        }
        let run = || {
            match output.device().gpu()? {
                Some(gpu) => cuda(gpu)?,
                None if output.is_meta() => {}
                None => cpu(),
            }
            Ok(())
        };
        if observer::wanted(Detail::Launches) {
            return self.run_observed(kind, output, Box::new(run));
        }
        run()
    }

    /// Times `run`, and reports the launch to the observers.
    fn run_observed(
        &self,
        kind: KernelKind,
        output: &Tensor,
        run: Box<dyn FnOnce() -> Result<()> + '_>,
    ) -> Result<()> {
        let device = output.device();
        let bytes = self.inputs.iter().chain(self.outputs).map(|x| x.distinct_bytes()).sum();
        let before = Timestamp::now(device)?;
        let (result, cuda) = CudaLaunch::during(bytes, self.flops, run);
        result?;
        let times = Rc::new([before, Timestamp::now(device)?]);
        let context = Context::current();
        let launch = Launch {
            name: self.name,
            phase: context.phase,
            device,
            flops: self.flops,
            bytes,
            start: times[0].host,
            time: Duration::ZERO,
            memory: device.memory()?,
            cuda,
            precision: match self.inputs.first().map(|x| x.dtype()) {
                _ if kind == KernelKind::Other => Precision::FP32,
                Some(DType::U8) => Precision::FP8,
                Some(DType::F16) => Precision::FP16,
                Some(DType::BF16) => Precision::BF16,
                _ if context.tf32 && kind == KernelKind::Matmul => Precision::TF32,
                _ => Precision::FP32,
            },
            module: context.module,
        };
        observer::notify(|observer| observer.on_launch(&launch, &times));
        Ok(())
    }
}

impl Tensor {
    /// The bytes of this tensor, where the elements that a broadcast repeats count once.
    fn distinct_bytes(&self) -> usize {
        let axes = self.shape().iter().zip(self.strides());
        let sizes = axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
        sizes.product::<usize>() * self.dtype().size()
    }
}
