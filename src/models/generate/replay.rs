//! Recording a decoding step as a CUDA graph, and replaying it.

use std::collections::HashSet;
use std::sync::Arc;

use crate::base::shape::Dims;
use crate::device::Gpu;
use crate::tensor::capture::Capture;
use crate::tensor::{Context, each};
use crate::{DType, Device, Precision, Result, Tensor};

/// Each input starts at a multiple of this many bytes in the upload.
const ALIGNMENT: usize = 16;

/// The tensors that a graph takes as inputs: the tokens' ids, their encoded positions, the block table
/// of their caches, and their sampling settings.
pub type Inputs = [Tensor; 4];

/// The work of a step. It takes the inputs on the device, and fills an I64 tensor with an id for each
/// sequence.
type Work<'a> = dyn FnOnce(&Inputs, &Tensor) -> Result<()> + 'a;

/// Runs decoding steps, and replays a graph for each step that is like the ones before. A replay is
/// one upload of the step's inputs, one launch, and one read-back of the ids.
#[derive(Default)]
pub struct Replayer {
    replay: Option<Replay>,
    /// The signature of the latest step that was not a replay.
    latest: Option<Signature>,
    /// The number of steps in a row that had the latest signature and were not replays.
    streak: u64,
    /// The number of recordings in a row that were never replayed. Each one doubles the wait before
    /// the next recording.
    wasted: u32,
}

/// Everything that decides which kernels a step launches, except for the weights' addresses.
#[derive(Clone, PartialEq)]
struct Signature {
    shapes: [Dims; 4],
    cache_dtype: DType,
    precision: Option<Precision>,
    kept_in_fp32: Option<Arc<HashSet<u64>>>,
    portable_kernels: bool,
}

/// A recorded step, with the tensors that its graph reads and writes.
struct Replay {
    capture: Capture,
    signature: Signature,
    /// The bytes of all the inputs. The graph begins by copying each part of them into `_inputs`.
    upload: Tensor,
    _inputs: Inputs,
    ids: Tensor,
}

/// One decoding step of a batch of sequences.
pub struct Step<'a> {
    /// Everything that changes from one step to the next, on the CPU. A replay does not check indices
    /// as the ops would, so the caller must make sure that they are in range.
    pub inputs: &'a Inputs,
    pub sequences: usize,
    pub cache_dtype: DType,
    pub device: Device,
    pub work: Box<Work<'a>>,
}

impl Step<'_> {
    /// Runs the step without a graph.
    pub fn run(self) -> Result<Vec<i64>> {
        let (inputs, ids) = self.on_device()?;
        (self.work)(&inputs, &ids)?;
        ids.to_vec()
    }

    /// Moves the inputs to the device, and allocates the tensor of the chosen ids there.
    fn on_device(&self) -> Result<(Inputs, Tensor)> {
        let inputs = each(self.inputs, |x| x.moved(self.device))?;
        Ok((inputs, Tensor::empty(&[self.sequences], DType::I64, self.device)?))
    }

    /// Joins the bytes of all the inputs for one upload.
    fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for input in self.inputs {
            bytes.extend(input.to_bytes()?);
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        Ok(bytes)
    }

    /// Runs the step, and also returns a recording of it if a graph can repeat it.
    fn record(self, gpu: &'static Gpu, signature: Signature) -> Result<(Vec<i64>, Option<Replay>)> {
        let (inputs, ids) = self.on_device()?;
        let bytes = self.bytes()?;
        let upload = Tensor::from_slice(&bytes, &[bytes.len()], self.device)?;
        let work = || {
            let mut from = upload.address();
            for input in &inputs {
                let bytes = input.len() * input.dtype().size();
                gpu.copy(input.address(), from, bytes)?;
                from += bytes.next_multiple_of(ALIGNMENT) as u64;
            }
            (self.work)(&inputs, &ids)
        };
        let ((), capture) = Capture::record(self.device, 0, work)?;
        let chosen = ids.to_vec()?;
        let capture = capture.ok().filter(Capture::weights_are_in_place);
        let replay =
            capture.map(|capture| Replay { capture, signature, upload, _inputs: inputs, ids });
        Ok((chosen, replay))
    }
}

impl Replayer {
    /// Runs the step, by a graph if there is one for it. The ids are the same as [`Step::run`] gives.
    pub fn run(&mut self, step: Step) -> Result<Vec<i64>> {
        let context = Context::current();
        let Some(gpu) = step.device.gpu()?.filter(|_| Capture::is_allowed()) else {
            return step.run();
        };
        let signature = Signature {
            shapes: step.inputs.each_ref().map(|x| x.shape().into()),
            cache_dtype: step.cache_dtype,
            precision: context.autocast,
            kept_in_fp32: context.kept_in_fp32,
            portable_kernels: context.portable_kernels,
        };

        // A weight that was written in place needs no new graph, but one that moved does.
        self.replay.take_if(|replay| !replay.capture.weights_are_in_place());
        if let Some(replay) = self.replay.as_ref().filter(|replay| replay.signature == signature) {
            self.streak = 0;
            self.wasted = 0;
            gpu.upload(replay.upload.address(), &step.bytes()?)?;
            replay.capture.graph.launch()?;
            return replay.ids.to_vec();
        }

        let is_repeated = self.latest.replace(signature.clone()).as_ref() == Some(&signature);
        self.streak = if is_repeated { self.streak + 1 } else { 1 };
        if self.streak <= 1 << self.wasted {
            return step.run();
        }
        self.streak = 0;
        self.wasted = (self.wasted + 1).min(16);
        self.replay = None;
        let (ids, replay) = step.record(gpu, signature)?;
        self.replay = replay;
        Ok(ids)
    }
}
