//! A whole training step as one CUDA graph.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::update::Queued;
use super::{Optimizer, Step};
use crate::base::error::require;
use crate::device::Obstacle;
use crate::tensor::capture::Capture;
use crate::tensor::{Context, each};
use crate::{DType, Device, Result, Tensor};

/// After this many recordings in a row that were never replayed, no more are made.
const MOST_ATTEMPTS: u32 = 4;

/// A training step that a GPU replays as one CUDA graph, which spares the host all its launches.
/// It gives the same bits as `autocast`, `backward` and `step`, which is what it runs on the CPU.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{AdamW, Captured, Optimizer};
/// use halfstep::{Device, Tensor, ops};
///
/// let model = Linear::new(4, 1, Device::best())?;
/// let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
/// let mut captured = Captured::new(|[x, y]| ops::mse_loss(&model.forward(x)?, y));
/// for _ in 0..5 {
///     let x = Tensor::randn(&[8, 4], Device::Cpu)?;
///     let y = x.sum(ops::keep(1))?;
///     let step = captured.step(&mut optimizer, &[[x, y]])?;
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// The second step is recorded, and later ones do not call the closure. So its result must depend
/// only on its inputs, on parameters and buffers, and on dropout; the borrow checker keeps the rest
/// from changing, unless it is behind a lock or an atomic. Its ops must run on its own thread.
///
/// A step that does not fit the graph, such
/// as a short last batch or one after a change of settings, runs in the usual way. The graph keeps
/// the step's working memory until it is dropped.
#[must_use]
pub struct Captured<F, const N: usize> {
    loss: F,
    replay: Option<Replay<N>>,
    /// Of the latest step.
    signature: Option<u64>,
    attempts: u32,
    obstacle: Option<&'static str>,
    records: bool,
}

debug_with!([F, const N: usize] Captured<F, N>, obstacle);

/// A graph, and what must hold for it to run.
struct Replay<const N: usize> {
    capture: Capture,
    signature: u64,
    /// [`Optimizer::places`] as the graph has them.
    places: u64,
    queued: Queued,
    inputs: Vec<[Tensor; N]>,
    /// How far the random stream is past the recording, as an I64, and then each group's rate.
    dials: Tensor,
}

impl<F: Fn(&[Tensor; N]) -> Result<Tensor> + Sync, const N: usize> Captured<F, N> {
    /// The step for a function from a micro-batch to its loss.
    pub fn new(loss: F) -> Self {
        Self { loss, replay: None, signature: None, attempts: 0, obstacle: None, records: true }
    }

    /// Whether to record a graph at all. One holds more memory than a plain step does, and holds it between steps.
    pub fn graph(self, records: bool) -> Self {
        Self { records, ..self }
    }

    /// Why steps on a GPU are not replayed, once that is known.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.obstacle
    }

    /// Runs both passes for each micro-batch, and updates by their mean gradient. The inputs are
    /// moved to the optimizer's device; from the CPU, that costs a replay no launch. A step that
    /// fails leaves no gradients behind.
    pub fn step(&mut self, optimizer: &mut Optimizer, batches: &[[Tensor; N]]) -> Result<Step> {
        require!(!batches.is_empty(), "step", "there is no micro-batch");
        let tracked = batches.as_flattened().iter().find(|x| x.node.is_some());
        require!(
            tracked.is_none(),
            "step",
            "no gradient reaches an input: detach {tracked:?}, or compute it in the closure"
        );
        self.run(optimizer, batches).inspect_err(|_| optimizer.drop_gradients())
    }

    fn run(&mut self, optimizer: &mut Optimizer, batches: &[[Tensor; N]]) -> Result<Step> {
        let device = optimizer.device()?;
        let may_replay = self.records && Capture::is_allowed();
        if optimizer.is_shared() && optimizer.is_idle() {
            optimizer.team.passes = batches.len() as u32;
            self.obstacle = (device != Device::Cpu).then_some("its gradients go to other ranks");
        }
        if device != Device::Cpu && self.obstacle.is_none() && may_replay && optimizer.is_idle() {
            let signature = signature(optimizer, batches);
            let repeated = self.signature.replace(signature) == Some(signature);
            match self.replay.take_if(|replay| replay.signature == signature) {
                Some(replay)
                    if replay.places == optimizer.places(&replay.queued)
                        && replay.capture.prepare()? =>
                {
                    if let Some(step) = self.replay.insert(replay).run(optimizer, batches)? {
                        self.attempts = 0;
                        return Ok(step);
                    }
                }
                stale if repeated => {
                    drop((stale, self.replay.take()));
                    return self.record(optimizer, batches, signature);
                }
                _ => {}
            }
        }
        // A graph's inputs are copies that belong to no module, so these must belong to none either.
        let input = |x: &Tensor| x.moved(device).map(Tensor::without_module);
        for batch in batches {
            self.backward(optimizer, &each(batch, input)?)?;
        }
        optimizer.step()
    }

    fn backward(&self, optimizer: &mut Optimizer, batch: &[Tensor; N]) -> Result<()> {
        let loss = optimizer.autocast(|| (self.loss)(batch))?;
        optimizer.backward(&loss)
    }

    fn record(
        &mut self,
        optimizer: &mut Optimizer,
        batches: &[[Tensor; N]],
        signature: u64,
    ) -> Result<Step> {
        let (device, rates) = (optimizer.device()?, optimizer.rates()?);
        let staged = |x: &Tensor| {
            let staged = Tensor::empty(x.shape(), x.dtype(), device)?;
            staged.refill(x).map(|_| staged)
        };
        let inputs = batches.iter().map(|batch| each(batch, staged)).collect::<Result<Vec<_>>>()?;
        let dials = dials(0, &rates)?.moved(device)?;
        let work = || {
            inputs.iter().try_for_each(|batch| self.backward(optimizer, batch))?;
            optimizer.queue_step(&dials.narrow(0, 2, rates.len())?)
        };
        let (queued, graph) = Capture::record(device, dials.address(), work)?;
        let step = optimizer.finish_step(&queued, &rates)?;

        self.attempts += 1;
        let graph = match graph {
            _ if optimizer.has_custom_rule() => Err(Obstacle::Lasting("it has a custom rule")),
            _ if queued.ends_on_host() => {
                Err(Obstacle::Lasting("its weights or moments are scaled"))
            }
            Ok(capture) if self.attempts > MOST_ATTEMPTS || !capture.weights_are_in_place() => {
                Err(Obstacle::Unsettled)
            }
            graph => graph,
        };
        match graph {
            Ok(capture) => {
                let places = optimizer.places(&queued);
                self.replay = Some(Replay { capture, signature, places, queued, inputs, dials });
            }
            Err(Obstacle::Lasting(why)) => self.obstacle = Some(why),
            Err(Obstacle::Unsettled) if self.attempts > MOST_ATTEMPTS => {
                self.obstacle =
                    Some("its shapes, its seed or the places of its tensors keep changing");
            }
            Err(Obstacle::Unsettled) => {}
        }
        Ok(step)
    }
}

impl<const N: usize> Replay<N> {
    /// `None` if an integer is outside what the recorded ops accept.
    fn run(&self, optimizer: &mut Optimizer, batches: &[[Tensor; N]]) -> Result<Option<Step>> {
        optimizer.check()?;
        for (staged, x) in self.inputs.as_flattened().iter().zip(batches.as_flattened()) {
            if !staged.refill(x)? {
                return Ok(None);
            }
        }
        let rates = optimizer.rates()?;
        self.dials.refill(&dials(self.capture.take_draws(), &rates)?)?;
        self.capture.graph.launch()?;
        optimizer.finish_step(&self.queued, &rates).map(Some)
    }
}

fn dials(draws: u64, rates: &[f64]) -> Result<Tensor> {
    let mut bytes = draws.to_ne_bytes().to_vec();
    bytes.extend(rates.iter().flat_map(|&rate| (rate as f32).to_ne_bytes()));
    Tensor::from_bytes(&bytes, DType::F32, &[2 + rates.len()], Device::Cpu)
}

/// Of all that reaches a step's kernels by value.
fn signature<const N: usize>(optimizer: &Optimizer, batches: &[[Tensor; N]]) -> u64 {
    let mut hasher = DefaultHasher::new();
    let context = Context::current();
    optimizer.hash_settings(&mut hasher);
    (context.eval_mode, context.no_grad, context.portable_kernels, context.module, batches.len())
        .hash(&mut hasher);
    batches.as_flattened().iter().for_each(|x| (x.shape(), x.dtype()).hash(&mut hasher));
    hasher.finish()
}
