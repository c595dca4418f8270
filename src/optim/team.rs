//! An optimizer on several ranks: what they agree on, and their sums. `docs/distributed.md` tells the whole step.

use serde::{Deserialize, Serialize};

use super::Optimizer;
use super::bucket::Bucket;
use super::gradients::Sums;
use super::round::Round;
use crate::tensor::Context;
use crate::tensor::Role;
use crate::tensor::observer::Wait;
use crate::{DType, Device, Error, Parameter, Result, Tensor, ranks};

pub(super) struct Team {
    pub shards: bool,
    pub wire: DType,
    /// The backward passes that a step is taken to have. The last one sends its gradients as they come. With a wrong guess
    /// the sum is as right, but it starts later or takes a second round.
    pub passes: u32,
    has_agreed: bool,
    /// Why the parameters could not be made rank 0's.
    pub failure: Option<String>,
}

impl Default for Team {
    fn default() -> Self {
        Self { shards: false, wire: DType::F32, passes: 0, has_agreed: false, failure: None }
    }
}

/// How the ranks fared in a step.
#[derive(Default)]
pub(crate) struct CommStats {
    /// The milliseconds for which each waited for sums. The slowest rank's are those of communication alone.
    pub blocked: Vec<f64>,
    /// And this rank's wait for all that followed the sums.
    pub after: f64,
    /// Whether every rank had the same loss, to the bit.
    pub is_one_loss: bool,
}

/// What a rank tells the others after a round. Floats go as their bits.
#[derive(Serialize, Deserialize)]
struct Tally {
    /// The weighted sum of its losses, and the sum of their weights.
    sums: [u64; 2],
    rates: Vec<u64>,
    passes: u32,
    was_sent: Vec<bool>,
    has_more: bool,
    blocked: f64,
}

fn checksum(parameter: &Parameter) -> Result<u32> {
    parameter.stored().to_bytes().map(|bytes| crc32c::crc32c(&bytes))
}

/// Gives every rank the values of rank 0, and from here on a random stream of its own.
pub(super) fn align(parameters: &[Parameter]) -> Result<()> {
    if ranks::count() == 1 || parameters.is_empty() || crate::device::is_dry() {
        return Ok(());
    }
    Context::update_rng(|rng| rng.per_rank = true);
    let kind = |x: Tensor| format!("{}{:?}", x.dtype(), x.shape());
    let kinds = ranks::gather(&Vec::from_iter(parameters.iter().map(|x| kind(x.stored()))))?;
    // One difference is enough to tell, where there may be hundreds.
    let longest = kinds.iter().map(Vec::len).max().unwrap_or(0);
    if let Some(i) = (0..longest).find(|&i| kinds.iter().any(|x| x.get(i) != kinds[0].get(i))) {
        let own = kinds[ranks::rank()].get(i);
        ranks::require_same(own.map(|kind| (format!("the optimizer's parameter {i}"), kind)))?;
    }
    let sums = ranks::gather(&parameters.iter().map(checksum).collect::<Result<Vec<_>>>()?)?;
    for (i, parameter) in parameters.iter().enumerate() {
        if sums.iter().any(|of_rank| of_rank[i] != sums[0][i]) {
            let own = parameter.stored();
            let first = ranks::broadcast(&own.to_bytes()?)?;
            if ranks::rank() > 0 {
                let value = Tensor::from_bytes(&first, own.dtype(), own.shape(), Device::Cpu)?;
                parameter.set(&value)?;
            }
        }
    }
    Ok(())
}

impl Optimizer {
    /// Whether its gradients are summed over ranks. A replay is each rank's own affair.
    pub(super) fn is_shared(&self) -> bool {
        ranks::is_joined() && self.audit != super::StatsLevel::GradsOnly
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.team.shards && self.is_shared()
    }

    /// Before the first gradient: fails unless the ranks would compute the same update from the same sums.
    pub(super) fn agree(&mut self) -> Result<()> {
        if self.team.has_agreed || crate::device::is_dry() {
            return Ok(());
        }
        let mut weights = self.slots.iter().map(|slot| checksum(&slot.parameter));
        let weights = weights
            .try_fold(0, |all, one| one.map(|x| crc32c::crc32c_append(all, &x.to_le_bytes())))?;
        let device = match self.device()? {
            Device::Cpu => format!("the CPU with {} (see HALFSTEP_SIMD)", Device::Cpu.kernels()?),
            _ => "a GPU".into(),
        };
        let kept = (0..self.slots.len()).filter(|&i| self.is_kept(&self.slots[i]));
        let own = [
            ("the device", device),
            ("the list of parameters kept in FP32", format!("{:?}", Vec::from_iter(kept))),
            ("sharding", self.team.shards.to_string()),
            ("the dtype of the sums", self.team.wire.to_string()),
            ("the checksum of the weights", format!("{weights:08x}")),
        ];
        ranks::require_same(
            own.map(|(name, x)| (name.into(), x)).into_iter().chain(self.settings()),
        )?;
        (self.dice, self.team.has_agreed) = (ranks::gather(&self.dice)?[0], true);
        Ok(())
    }

    /// For the parameters that learn, or that have a gradient all the same.
    pub(super) fn round(&self, sums: &Sums) -> Result<Round> {
        let learns =
            |&i: &usize| !self.slots[i].parameter.is_frozen() || sums.gradients[i].is_some();
        let rows = if self.team.shards { ranks::count() } else { 1 };
        let buckets = Bucket::all(&self.slots, (0..self.slots.len()).filter(learns), rows);
        let wire = (self.team.wire, self.device()?);
        Ok(Round::new(buckets, self.slots.len(), self.team.shards, wire))
    }

    /// The sums of all ranks in place of this one's. With sharding, each gradient is this rank's piece.
    pub(super) fn exchange(&mut self, mut own: Sums, rates: &[f64]) -> Result<Sums> {
        let (mut all, mut meeting) = (Sums::new(self.slots.len(), false), CommStats::default());
        let rates: Vec<_> = rates.iter().map(|rate| rate.to_bits()).collect();
        let tallies = loop {
            let mut round = own.round.take().map_or_else(|| self.round(&own), Ok)?;
            // Passes after the round that was sent early wait for the next one.
            round.send(&mut own.gradients, own.unit, true)?;
            let pieces = round.finish()?;
            let loss = own.loss.as_ref().map_or(Ok(0.0), Tensor::item)?;
            let tallies = ranks::gather(&Tally {
                sums: [loss, own.batches].map(|sum| (sum * own.unit).to_bits()),
                rates: rates.clone(),
                passes: own.passes,
                was_sent: round.was_sent,
                has_more: own.gradients.iter().flatten().any(|x| !x.is_empty()),
                blocked: Wait::OtherRanks.take().as_secs_f64() * 1e3,
            })?;
            meeting.blocked.resize(tallies.len(), 0.0);
            meeting.blocked.iter_mut().zip(&tallies).for_each(|(sum, x)| *sum += x.blocked);
            let was_sent = |place: usize| tallies.iter().any(|tally| tally.was_sent[place]);
            for (place, piece) in pieces.into_iter().filter(|(place, _)| was_sent(*place)) {
                let weight = self.slots[place].parameter.stored();
                let sum = match self.team.shards {
                    true => piece.reshaped(&[piece.len()])?,
                    false => piece.narrow(1, 0, weight.len())?.reshaped(weight.shape())?,
                };
                let earlier = all.gradients[place].take();
                let sum = earlier.map_or(Ok(sum.clone()), |earlier| earlier + sum)?;
                all.gradients[place] = Some(sum.with_role(Role::Gradient));
            }
            if !tallies.iter().any(|tally| tally.has_more) {
                break tallies;
            }
        };
        if let Some(rank) = tallies.iter().position(|tally| tally.rates != tallies[0].rates) {
            return Err(Error::Ranks(format!("ranks 0 and {rank} have different learning rates")));
        }
        let [loss, weight] =
            [0, 1].map(|i| tallies.iter().map(|x| f64::from_bits(x.sums[i])).sum::<f64>());
        if weight > 0.0 {
            all.loss = Some(Tensor::from_slice(&[loss as f32], &[], self.device()?)?);
        }
        (all.batches, all.watched) = (weight, own.watched);
        self.team.passes = tallies.iter().map(|tally| tally.passes).max().unwrap_or(0);
        meeting.is_one_loss =
            loss != 0.0 && loss.is_finite() && tallies.iter().all(|x| x.sums == tallies[0].sums);
        self.meeting = Some(meeting);
        Ok(all)
    }
}
