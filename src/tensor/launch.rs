//! The one path by which every kernel runs, on either device, and the place to observe them.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::time::{Duration, Instant};

use super::Tensor;
use crate::device::{CudaLaunch, Gpu, Memory, Stamp};
use crate::{DType, Device, Precision, Result, scoped};

/// The part of a training step in which a kernel runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Fetching a batch, inside [`loading`](crate::data::loading).
    Data,
    /// The forward pass, and anything outside the other phases.
    #[default]
    Forward,
    /// The backward pass.
    Backward,
    /// A forward pass repeated for [`recompute`](crate::recompute).
    Recompute,
    /// The optimizer's step.
    Optimizer,
}

/// A kernel that ran, as [`record_launches`] reports it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// What the kernel computes, such as `matmul`. It is the same on both devices.
    pub name: &'static str,
    /// When in the step it ran.
    pub phase: Phase,
    /// Where it ran.
    pub device: Device,
    /// The floating-point operations that the result calls for.
    pub flops: usize,
    /// The bytes of its inputs and outputs.
    pub bytes: usize,
    /// When it began.
    pub start: Instant,
    /// How long it took, by the device's own clock.
    pub time: Duration,
    /// The device's byte counts as it ran.
    pub memory: Memory,
    /// The CUDA kernels that did its work on a GPU, in their order.
    pub cuda: Vec<CudaLaunch>,
    /// The format that a matmul or attention multiplies in. Other kernels compute in FP32.
    pub(crate) precision: Precision,
    pub(crate) owner: Option<u64>,
}

/// What a thread has done while it was observed.
#[derive(Default)]
pub(crate) struct Record {
    /// With the stamps around each, until it is timed.
    launches: Vec<(Launch, Option<[Stamp; 2]>)>,
    /// When each wait for data began, and its length.
    pub waits: Vec<(Instant, Duration)>,
}

/// What an op passes on to its kernels, in both of its passes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// The parameter that this op or the latest one before it read, which names their module.
    pub owner: Option<u64>,
    /// Whether FP32 matmuls may round their inputs to TF32.
    pub tf32: bool,
}

thread_local! {
    static PHASE: RefCell<Phase> = RefCell::default();
    static RECORD: RefCell<Option<Record>> = RefCell::default();
    pub(crate) static ORIGIN: Cell<Origin> = Cell::default();
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Phase {
    pub(crate) fn current() -> Self {
        PHASE.with_borrow(|phase| *phase)
    }

    pub(crate) fn during<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&PHASE, self, body).0
    }
}

impl Record {
    /// Calls `note` if this thread is observed.
    pub fn with<R>(note: impl FnOnce(&mut Self) -> R) -> Option<R> {
        RECORD.with_borrow_mut(|record| record.as_mut().map(note))
    }

    /// Runs `body`, and gives its launches and its waits for data.
    pub fn of<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Launch>, Self)> {
        let (result, record) = scoped::with(&RECORD, Some(Self::default()), body);
        let (result, mut record) = (result?, record.unwrap_or_default());
        let mut firsts = Vec::<(Device, Stamp)>::new();
        let mut launches = Vec::new();
        for (mut launch, stamps) in record.launches.drain(..) {
            if let Some([before, after]) = stamps {
                launch.time = Duration::from_secs_f64(after.since(&before)?.max(0.0));
                // A GPU's clock is tied to the host's at its first kernel.
                match firsts.iter().find(|(device, _)| *device == launch.device) {
                    Some((_, first)) => {
                        launch.start =
                            first.host + Duration::from_secs_f64(before.since(first)?.max(0.0));
                    }
                    None => firsts.push((launch.device, before)),
                }
            }
            launches.push(launch);
        }
        Self::with(|outer| {
            outer.launches.extend(launches.iter().map(|launch| (launch.clone(), None)));
            outer.waits.extend(&record.waits);
        });
        Ok((result, launches, record))
    }
}

/// Runs `body`, and lists the kernels that it launched from this thread.
/// [`lab::profile`](crate::lab::profile) sums them up. Inside a [dry run](crate::memory::needs) it
/// lists those that would have run, whose times mean nothing.
pub fn record_launches<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Launch>)> {
    Record::of(body).map(|(result, launches, _)| (result, launches))
}

/// A kernel that is about to run.
pub(crate) struct Kernel<'a> {
    pub name: &'static str,
    pub inputs: &'a [&'a Tensor],
    pub outputs: &'a [&'a Tensor],
    pub flops: usize,
}

impl Kernel<'_> {
    /// Runs the version for the outputs' device, unless they are all empty.
    pub fn launch(self, cpu: impl FnOnce(), cuda: impl FnOnce(&Gpu) -> Result<()>) -> Result<()> {
        let Some(output) = self.outputs.iter().find(|output| !output.is_empty()) else {
            return Ok(());
        };
        self.inputs.iter().chain(self.outputs).try_for_each(|x| x.require_same_run())?;
        let device = output.device();
        let run = || {
            match device.gpu()? {
                Some(gpu) => cuda(gpu)?,
                None if output.is_phantom() => {}
                None => cpu(),
            }
            Ok(())
        };
        if Record::with(|_| ()).is_none() {
            return run();
        }
        let bytes = self.inputs.iter().chain(self.outputs).map(|x| x.distinct_bytes()).sum();
        let before = Stamp::now(device)?;
        let (result, listed) = CudaLaunch::during(bytes, self.flops, run);
        result.and_then(|()| self.record(device, before, bytes, listed))
    }

    fn record(
        &self,
        device: Device,
        before: Stamp,
        bytes: usize,
        cuda: Vec<CudaLaunch>,
    ) -> Result<()> {
        let (after, origin) = (Stamp::now(device)?, ORIGIN.get());
        let multiplies = self.name == "matmul" || self.name.starts_with("attention");
        let launch = Launch {
            name: self.name,
            phase: Phase::current(),
            device,
            flops: self.flops,
            bytes,
            start: before.host,
            time: Duration::ZERO,
            memory: device.memory()?,
            cuda,
            precision: match self.inputs.first().filter(|_| multiplies).map(|x| x.dtype()) {
                Some(DType::F16) => Precision::FP16,
                Some(DType::BF16) => Precision::BF16,
                _ if origin.tf32 && self.name == "matmul" => Precision::TF32,
                _ => Precision::FP32,
            },
            owner: origin.owner,
        };
        Record::with(|record| record.launches.push((launch, Some([before, after]))));
        Ok(())
    }
}

impl Tensor {
    /// Elements that a broadcast repeats count once.
    fn distinct_bytes(&self) -> usize {
        let axes = self.shape().iter().zip(self.strides());
        let sizes = axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
        sizes.product::<usize>() * self.dtype().size()
    }
}
