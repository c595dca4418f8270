//! A whole training step as one CUDA graph.

use std::collections::VecDeque;

use super::update::QueuedStep;
use super::{Optimizer, Step};
use crate::base::error::require;
use crate::base::hash::hash_of;
use crate::device::Obstacle;
use crate::tensor::capture::Capture;
use crate::tensor::{Context, each};
use crate::{DType, Device, Result, Tensor};

/// Recording stops after this many graphs in a row were never replayed, or more if several are kept.
const MAX_ATTEMPTS: usize = 4;

/// A training step that a GPU replays as one CUDA graph, which spares the host all its launches. It
/// gives the same bits as calling `autocast`, `backward` and `step`. On the CPU it just calls
/// those.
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
///     assert!(step.loss.is_finite());
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// The second step is recorded, and later steps do not call the closure. The closure's result must
/// therefore depend only on its inputs, on parameters and buffers, and on dropout. The borrow
/// checker keeps anything else from changing, unless it is behind a lock or an atomic. The closure
/// must run its ops on the thread that calls it.
///
/// A step that does not fit the graph runs in the usual way. Examples are a short last batch, and
/// the first step after a change of settings. The graph keeps the step's working memory until it is
/// dropped.
#[must_use]
pub struct Captured<F, const N: usize> {
    loss: F,
    replays: Vec<Replay<N>>,
    /// The most graphs that are kept at once.
    most: usize,
    /// The [`signature`]s of the latest steps. A step is recorded when its signature repeats.
    recent: VecDeque<u64>,
    /// The number of graphs that have been recorded since the last replay.
    attempts: usize,
    obstacle: Option<&'static str>,
}

debug_with!([F, const N: usize] Captured<F, N>, obstacle);

/// A recorded graph, with its input buffers and the conditions under which it may be replayed.
struct Replay<const N: usize> {
    capture: Capture,
    signature: u64,
    /// The result of [`hash_addresses`] when the graph was recorded.
    addresses: u64,
    queued: QueuedStep,
    inputs: Vec<[Tensor; N]>,
    /// The [`scalars`] on the device, where the graph's kernels read them.
    scalars: Tensor,
}

impl<F: Fn(&[Tensor; N]) -> Result<Tensor> + Sync, const N: usize> Captured<F, N> {
    /// Creates the step from a function that takes a micro-batch of `N` tensors and returns its
    /// loss.
    pub fn new(loss: F) -> Self {
        let recent = VecDeque::new();
        Self { loss, replays: Vec::new(), most: 1, recent, attempts: 0, obstacle: None }
    }

    /// Sets whether to record a graph at all. A graph needs more memory than a plain step does, and
    /// keeps that memory between steps.
    pub fn graph(self, records: bool) -> Self {
        self.graphs(records.into())
    }

    /// Sets how many graphs may be kept, for steps that come in several shapes. Each keeps a step's
    /// working memory. Once there are `most` of them, a step of another shape runs in the usual way.
    pub fn graphs(self, most: usize) -> Self {
        Self { most, ..self }
    }

    /// The reason why steps on a GPU are not replayed, once there is one.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.obstacle
    }

    /// Runs forward and backward for each micro-batch, and updates with their mean gradient. The
    /// inputs are moved to the optimizer's device. In a replay, moving them from the CPU needs no
    /// kernel launch. A step that fails leaves no gradients behind.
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
        let may_replay = self.most > 0 && Capture::is_allowed();
        if optimizer.is_distributed() && optimizer.is_idle() {
            optimizer.parallel.expect_accumulation_steps(batches.len() as u32);
            self.obstacle = (device != Device::Cpu).then_some("its gradients go to other ranks");
        }
        if device != Device::Cpu && self.obstacle.is_none() && may_replay && optimizer.is_idle() {
            let signature = signature(optimizer, batches);
            let repeated = self.recent.contains(&signature);
            self.recent.push_front(signature);
            self.recent.truncate(self.most);
            let known = self.replays.iter().position(|replay| replay.signature == signature);
            // A single graph follows the latest shape. Several would only take turns at being recorded.
            let has_room = self.most == 1 || self.replays.len() < self.most || known.is_some();
            match known.map(|index| self.replays.swap_remove(index)) {
                Some(replay)
                    if replay.addresses == hash_addresses(optimizer, &replay.queued)
                        && replay.capture.prepare()? =>
                {
                    let step = replay.run(optimizer, batches);
                    self.replays.push(replay);
                    if let Some(step) = step? {
                        self.attempts = 0;
                        return Ok(step);
                    }
                }
                stale if repeated && has_room => {
                    drop(stale);
                    self.replays.truncate(self.most - 1);
                    return self.record(optimizer, batches, signature);
                }
                _ => {}
            }
        }
        // A graph's inputs are copies that belong to no module, so these must belong to none
        // either.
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

    /// Runs a step while recording it, and keeps the graph if it can be replayed.
    fn record(
        &mut self,
        optimizer: &mut Optimizer,
        batches: &[[Tensor; N]],
        signature: u64,
    ) -> Result<Step> {
        let device = optimizer.device()?;
        let rates = optimizer.rates()?;
        let staged = |x: &Tensor| {
            let staged = Tensor::empty(x.shape(), x.dtype(), device)?;
            staged.refill(x).map(|_| staged)
        };
        let inputs = batches.iter().map(|batch| each(batch, staged)).collect::<Result<Vec<_>>>()?;
        let scalars = scalars([0; 2], &rates)?.moved(device)?;
        let work = || {
            inputs.iter().try_for_each(|batch| self.backward(optimizer, batch))?;
            let sums = optimizer.reduce_gradients(&rates)?;
            optimizer.queue_step(sums, &rates, &scalars.narrow(0, 4, rates.len())?)
        };
        let (queued, graph) = Capture::record(device, scalars.address(), work)?;
        let step = optimizer.finish_step(&queued, &rates)?;

        self.attempts += 1;
        let gives_up = self.attempts >= MAX_ATTEMPTS.saturating_add(self.most);
        let graph = match graph {
            _ if !optimizer.groups.is_fused() => Err(Obstacle::Lasting("it has a custom rule")),
            // A graph cannot replay the host's part in storing a weight.
            _ if queued.updates.iter().any(|update| update.new_weight.is_some()) => {
                Err(Obstacle::Lasting("its weights or moments are scaled"))
            }
            Ok(capture) if gives_up || !capture.weights_are_in_place() => Err(Obstacle::Unsettled),
            graph => graph,
        };
        match graph {
            Ok(capture) => {
                let addresses = hash_addresses(optimizer, &queued);
                self.replays.push(Replay {
                    capture,
                    signature,
                    addresses,
                    queued,
                    inputs,
                    scalars,
                });
            }
            Err(Obstacle::Lasting(why)) => self.obstacle = Some(why),
            Err(Obstacle::Unsettled) if gives_up => {
                self.obstacle =
                    Some("its shapes, its seed or the places of its tensors keep changing");
            }
            Err(Obstacle::Unsettled) => {}
        }
        if self.obstacle.is_some() {
            self.replays.clear();
        }
        Ok(step)
    }
}

impl<const N: usize> Replay<N> {
    /// Replays the graph on these inputs. Returns `None` if an integer input, such as a token id,
    /// is outside the range that the recorded ops were checked for.
    fn run(&self, optimizer: &mut Optimizer, batches: &[[Tensor; N]]) -> Result<Option<Step>> {
        optimizer.check()?;
        for (staged, x) in self.inputs.as_flattened().iter().zip(batches.as_flattened()) {
            if !staged.refill(x)? {
                return Ok(None);
            }
        }
        let rates = optimizer.rates()?;
        self.scalars.refill(&scalars(self.capture.take_draws(), &rates)?)?;
        self.capture.graph.launch()?;
        optimizer.finish_step(&self.queued, &rates).map(Some)
    }
}

/// Packs the numbers that change from one replay to the next. The first four words hold `draws`,
/// which is how far the random stream has moved since the recording. Each group's learning rate
/// follows.
fn scalars(draws: [u64; 2], rates: &[f64]) -> Result<Tensor> {
    let mut bytes = bytemuck::bytes_of(&draws).to_vec();
    bytes.extend(rates.iter().flat_map(|&rate| (rate as f32).to_ne_bytes()));
    Tensor::from_bytes(&bytes, DType::F32, &[4 + rates.len()], Device::Cpu)
}

/// Hashes everything that reaches a step's kernels by value. A graph fits only steps with its
/// signature.
fn signature<const N: usize>(optimizer: &Optimizer, batches: &[[Tensor; N]]) -> u64 {
    let Context { eval_mode, no_grad, portable_kernels, module, .. } = Context::current();
    let Optimizer { groups, clip_norm, rounding_rng, stats_level, .. } = optimizer;
    hash_of((
        (eval_mode, no_grad, portable_kernels, module),
        optimizer.recipe().hash_key(),
        (groups.hash_settings(), clip_norm.to_bits(), rounding_rng, stats_level),
        (batches.len(), optimizer.sums_losses),
        Vec::from_iter(batches.as_flattened().iter().map(|x| (x.shape(), x.dtype()))),
    ))
}

/// Hashes the addresses of the state that `queued` writes, and the number of updates that each of
/// its parameters has missed. A graph fixes these too.
fn hash_addresses(optimizer: &Optimizer, queued: &QueuedStep) -> u64 {
    let Optimizer { groups, scaler, .. } = optimizer;
    let params = queued.updates.iter().map(|update| &groups.params()[update.index]);
    let addresses = Vec::from_iter(params.clone().flat_map(|x| x.tensors().map(Tensor::address)));
    let missed = Vec::from_iter(params.map(|x| x.missed_updates(scaler.latest())));
    let amax_history = optimizer.amax_history.get().map(|history| history.state.address());
    hash_of((scaler.state_address(), amax_history, addresses, missed))
}
