//! A decoding step as one CUDA graph.

use std::collections::HashSet;
use std::sync::Arc;

use crate::autograd::{Mode, Regime, Uses, watch};
use crate::device::{Gpu, Graph, is_dry, is_recording};
use crate::random::Draws;
use crate::shape::Dims;
use crate::tensor::each;
use crate::tensor::launch::Record;
use crate::{DType, Device, Precision, Result, Tensor};

/// Each input starts at a multiple of this many bytes in the upload.
const ALIGNMENT: usize = 16;

/// The tokens' ids, their encoded positions, the table of their caches, and their draws.
pub(super) type Inputs = [Tensor; 4];

/// Runs decoding steps, and replays a graph for those that are like the ones before. A replay is one
/// upload of the step's inputs, one launch, and one read-back of the ids.
#[derive(Default)]
pub(super) struct Replayer {
    replay: Option<Replay>,
    latest: Option<Signature>,
    /// How many steps in a row have had the latest signature and were not replays.
    streak: u64,
    /// How many recordings in a row were never replayed. Each doubles the wait for the next.
    wasted: u32,
}

/// All that decides which kernels a step launches, except for where the weights lie.
#[derive(Clone, PartialEq)]
struct Signature {
    shapes: [Dims; 4],
    cache_dtype: DType,
    precision: Option<Precision>,
    kept_in_fp32: Option<Arc<HashSet<u64>>>,
}

struct Replay {
    graph: Graph,
    signature: Signature,
    uses: Uses,
    /// The graph begins by copying its parts of this into `_inputs`.
    upload: Tensor,
    _inputs: Inputs,
    ids: Tensor,
}

/// One step of some sequences.
pub(super) struct Step<'a, F> {
    /// All that changes from one step to the next, on the CPU. A replay does not check its integers
    /// as the ops would, so the caller makes sure that they are in range.
    pub inputs: &'a Inputs,
    pub sequences: usize,
    pub cache_dtype: DType,
    pub device: Device,
    /// Takes the inputs on the device, and fills an I64 tensor with an id for each sequence.
    pub work: F,
}

impl<F: FnOnce(&Inputs, &Tensor) -> Result<()>> Step<'_, F> {
    /// Runs the step without a graph.
    pub fn run(self) -> Result<Vec<i64>> {
        let (inputs, ids) = self.on_device()?;
        (self.work)(&inputs, &ids)?;
        ids.to_vec()
    }

    fn on_device(&self) -> Result<(Inputs, Tensor)> {
        let inputs = each(self.inputs, |x| x.moved(self.device))?;
        Ok((inputs, Tensor::empty(&[self.sequences], DType::I64, self.device)?))
    }

    /// The bytes of all the inputs, one after another.
    fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for input in self.inputs {
            bytes.extend(input.to_bytes()?);
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        Ok(bytes)
    }

    /// Runs the step, and also gives a graph of it if a graph can repeat it.
    fn record(self, gpu: &'static Gpu, signature: Signature) -> Result<(Vec<i64>, Option<Replay>)> {
        let device = self.device;
        let (inputs, ids) = self.on_device()?;
        let bytes = self.bytes()?;
        let upload = Tensor::from_slice(&bytes, &[bytes.len()], device)?;
        let work = || {
            let mut from = upload.address();
            for input in &inputs {
                let bytes = input.len() * input.dtype().size();
                gpu.copy(input.address(), from, bytes)?;
                from += bytes.next_multiple_of(ALIGNMENT) as u64;
            }
            (self.work)(&inputs, &ids)
        };
        let ((outcome, uses), draws) = Draws::of(0, || Uses::of(|| Graph::record(gpu, work)));
        let ((), graph) = outcome?;
        let chosen = ids.to_vec()?;
        let can_repeat = !draws.on_host && uses.are_on(device) && uses.are_in_place();
        let graph = graph.ok().filter(|_| can_repeat);
        let replay =
            graph.map(|graph| Replay { graph, signature, uses, upload, _inputs: inputs, ids });
        Ok((chosen, replay))
    }
}

impl Replayer {
    /// Gives the same ids as [`Step::run`].
    pub fn run(
        &mut self,
        step: Step<impl FnOnce(&Inputs, &Tensor) -> Result<()>>,
    ) -> Result<Vec<i64>> {
        let mode = Mode::current();
        let is_observed = Record::with(|_| ()).is_some() || watch::is_on() || is_dry();
        let is_nested = is_recording() || mode.replaying || mode.checking || mode.exact;
        let Some(gpu) = step.device.gpu()?.filter(|_| !is_observed && !is_nested) else {
            return step.run();
        };
        let signature = Signature {
            shapes: step.inputs.each_ref().map(|x| x.shape().into()),
            cache_dtype: step.cache_dtype,
            precision: mode.autocast,
            kept_in_fp32: Regime::current().kept,
        };

        // A weight that was written in place needs no new graph, but one that moved does.
        self.replay.take_if(|replay| !replay.uses.are_in_place());
        if let Some(replay) = self.replay.as_ref().filter(|replay| replay.signature == signature) {
            self.streak = 0;
            self.wasted = 0;
            gpu.upload(replay.upload.address(), &step.bytes()?)?;
            replay.graph.launch()?;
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
