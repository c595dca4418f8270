//! Capturing work on tensors as a CUDA graph, and deciding when the graph may be replayed.
//!
//! A graph holds the addresses of the weights that it uses, and the seed of its random draws. It can
//! stand in for the work only while those stay the same.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::observer::{self, Detail, Observer, observe};
use super::weight::Weight;
use super::{Context, Tensor};
use crate::base::random::RngState;
use crate::device::{Graph, Obstacle, is_dry, is_recording};
use crate::{DType, Device, Result};

/// A CUDA graph, with what it needs in order to be replayed.
pub(crate) struct Capture {
    pub graph: Graph,
    used: UsedWeights,
    /// The random state at the start of the recorded work.
    rng: RngState,
    /// The number of random draws that the work took, and the number of stochastic roundings.
    draws: [u64; 2],
}

/// The observer that notes which weights the recorded work uses.
#[derive(Default)]
struct UsedWeights {
    by_id: HashMap<Option<u64>, UsedWeight>,
    /// The graph reads these 16-bit copies of outdated weights, so they must not be freed.
    copies: Vec<Tensor>,
}

struct UsedWeight {
    cell: Arc<Mutex<Weight>>,
    placement: Placement,
    is_written: bool,
}

/// All that a graph assumes of a weight.
#[derive(PartialEq)]
struct Placement {
    address: u64,
    /// The address and the dtype of the weight's 16-bit copy.
    copy: Option<(u64, DType)>,
    frozen: bool,
}

impl Placement {
    fn of(weight: &Weight) -> Self {
        Self {
            address: weight.tensor.address(),
            copy: weight.tensor.copy_placement(),
            frozen: weight.frozen,
        }
    }
}

impl Observer for UsedWeights {
    fn on_weight(&mut self, cell: &Arc<Mutex<Weight>>, weight: &Weight, is_written: bool) {
        let new = || {
            // Each replay must quantize the weight as it is then.
            weight.tensor.take_codes();
            UsedWeight { cell: cell.clone(), placement: Placement::of(weight), is_written }
        };
        self.by_id.entry(weight.tensor.owner()).or_insert_with(new).is_written |= is_written;
    }

    fn on_cached_cast(&mut self, weight: &Tensor, copy: &Tensor) {
        let used = self.by_id.get(&weight.owner());
        if used.is_none_or(|used| used.placement.address != weight.whole().address()) {
            self.copies.push(copy.clone());
        }
    }
}

impl Capture {
    /// Whether a graph may stand in for work on this thread now. It may not while an instrument looks
    /// at the work, or while the work is not an ordinary pass.
    pub fn is_allowed() -> bool {
        let is_observed = observer::wanted(Detail::Launches) || observer::wanted(Detail::Values);
        let is_extra = Context::read(|x| x.replaying || x.gradcheck || x.fp32_reference);
        !(is_observed || is_extra || is_dry() || is_recording())
    }

    /// Runs `work` on `device`, and returns its result with a graph that repeats it, or with the
    /// reason why none can. See [`Context::rng_offset_address`] for the second argument.
    pub fn record<R>(
        device: Device,
        rng_offset_address: u64,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Result<Self, Obstacle>)> {
        let gpu = device.gpu()?.expect("only a GPU records");
        let context = Context { rng_offset_address, ..Context::current() };
        let rng = context.rng;
        let observed = || {
            let (result, used) = observe::<UsedWeights, _>(work);
            // The graph owns the memory of the FP8 codes that the work made.
            used.by_id.values().for_each(|used| drop(used.cell.lock().tensor.take_codes()));
            Ok((result?, used))
        };
        let ((result, used), graph) = context.enter(|| Graph::record(gpu, observed))?;
        if used.by_id.values().any(|used| used.cell.lock().tensor.device() != device) {
            return Ok((result, Err(Obstacle::Lasting("it has weights on another device"))));
        }
        let draws = RngState::current().since(rng);
        Ok((result, graph.map(|graph| Self { graph, used, rng, draws })))
    }

    /// Whether every weight is still where the graph expects it.
    pub fn weights_are_in_place(&self) -> bool {
        self.used.by_id.values().all(|used| Placement::of(&used.cell.lock()) == used.placement)
    }

    /// Gets the weights that the graph writes ready for that, and says whether it can be replayed.
    pub fn prepare(&self) -> Result<bool> {
        // The seed reaches kernels by value.
        if self.draws != [0; 2] && self.rng.seed != RngState::current().seed {
            return Ok(false);
        }
        for used in self.used.by_id.values().filter(|used| used.is_written) {
            let mut weight = used.cell.lock();
            weight.version += 1;
            weight.tensor.unshare()?;
        }
        Ok(self.weights_are_in_place())
    }

    /// Moves the random stream past the draws of one replay, and returns the two numbers that the
    /// replay must add to the recorded draws and roundings.
    pub fn take_draws(&self) -> [u64; 2] {
        Context::update_rng(|rng| {
            let moved = rng.since(self.rng);
            rng.offset += self.draws[0];
            rng.roundings += self.draws[1];
            moved
        })
    }
}
