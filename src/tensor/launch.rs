//! The one path by which every kernel runs, on either device, and the place to observe them.

use std::cell::RefCell;

use super::Tensor;
use crate::device::Gpu;
use crate::{Result, scoped};

/// The part of a training step in which a kernel runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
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
    /// The floating-point operations that the result calls for.
    pub flops: usize,
    /// The bytes of its inputs and outputs.
    pub bytes: usize,
}

thread_local! {
    static PHASE: RefCell<Phase> = RefCell::default();
    static RECORD: RefCell<Option<Vec<Launch>>> = RefCell::default();
}

impl Phase {
    pub(crate) fn during<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&PHASE, self, body).0
    }
}

/// Runs `body`, and lists the kernels that it launched from this thread.
pub fn record_launches<R>(body: impl FnOnce() -> R) -> (R, Vec<Launch>) {
    let (result, launches) = scoped::with(&RECORD, Some(Vec::new()), body);
    let launches = launches.unwrap_or_default();
    RECORD.with_borrow_mut(|outer| outer.as_mut().map(|outer| outer.extend_from_slice(&launches)));
    (result, launches)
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
        match output.device().gpu()? {
            Some(gpu) => cuda(gpu)?,
            None => cpu(),
        }
        RECORD.with_borrow_mut(|record| {
            if let Some(record) = record {
                let tensors = self.inputs.iter().chain(self.outputs);
                let bytes = tensors.map(|tensor| tensor.len() * tensor.dtype().size()).sum();
                let phase = PHASE.with_borrow(|phase| *phase);
                record.push(Launch { name: self.name, phase, flops: self.flops, bytes });
            }
        });
        Ok(())
    }
}
