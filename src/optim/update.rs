//! What a step remembers about each parameter between its two halves: the kernels, which a CUDA
//! graph can replay, and the work on the host that follows them.

use std::ops::Range;

use super::fused::muon::{self, StackKey};
use super::fused::packing::{self, COUNTS};
use super::fused::{CHUNK, Entry, FusedKernel, FusedUpdate, StatsBuffers};
use super::param_state::ParamState;
use super::{StatsLevel, UpdateStats, WeightChange};
use crate::base::error::require;
use crate::ranks::shard::{own_range, slice};
use crate::tensor::random::RoundingRng;
use crate::tensor::round::{Round, RoundingStats};
use crate::{DType, Device, Result, Tensor, ranks};

/// A step whose kernels are queued on the device.
pub struct QueuedStep {
    /// There is an update for each parameter that has a gradient.
    pub updates: Vec<ParamUpdate>,
    pub stats: StatsBuffers,
    pub rounding_rng: RoundingRng,
}

/// One parameter's part in a [`QueuedStep`].
#[derive(Default)]
pub struct ParamUpdate {
    pub index: usize,
    chunks: Range<usize>,
    /// A new value that the host still has to round and store. It is `None` if the fused kernel
    /// writes the weight in place.
    pub new_weight: Option<Tensor>,
    /// The state that a rule without a fused kernel has returned.
    pub new_state: Option<Vec<Tensor>>,
    /// This rank's gradient. It is kept only for [`StatsLevel::Detail`].
    gradient: Option<Tensor>,
    /// The weight before an update in place. It is kept only for [`StatsLevel::Detail`].
    old_weight: Option<Tensor>,
    /// The new moments before the recipe rounds them. They are kept only for
    /// [`StatsLevel::Detail`].
    unrounded_moments: Option<Tensor>,
    /// The number of moments that the kernel has packed.
    packed_moments: usize,
}

impl QueuedStep {
    /// `local` has this rank's own gradients, if the entries hold sums over the ranks.
    pub fn new(
        entries: &[Entry],
        local: Vec<Option<Tensor>>,
        level: StatsLevel,
        rounding_rng: RoundingRng,
        device: Device,
    ) -> Result<Self> {
        let update = |entry: &Entry| {
            let summed = (level == StatsLevel::Detail).then(|| entry.grad.clone());
            let gradient = local.get(entry.index).cloned().unwrap_or(summed);
            let chunks = entry.chunks.clone();
            ParamUpdate { index: entry.index, chunks, gradient, ..Default::default() }
        };
        let stats = StatsBuffers::new(level, entries, device)?;
        Ok(Self { updates: entries.iter().map(update).collect(), stats, rounding_rng })
    }
}

/// Adds each parameter's weight and state to the entries of `launch`, which so far hold only
/// gradients, and runs it. `updates` are in the order of those entries.
pub fn launch_fused(
    launch: FusedUpdate,
    params: &[ParamState],
    updates: &mut [ParamUpdate],
) -> Result<()> {
    let is_detailed = launch.stats.intended.is_some();
    let key_of = |entry: &Entry| StackKey {
        shape: params[entry.index].parameter.stored().shape().to_vec(),
        shard_len: params[entry.index].updates_shard().then(|| entry.grad.len()),
    };
    let is_muon = launch.rule.kernel == FusedKernel::Nesterov;
    let stack_keys = is_muon.then(|| Vec::from_iter(launch.entries.iter().map(key_of)));
    let mut entries = Vec::new();
    let mut fp32_copies = Vec::new();
    // The parameters stay locked until the kernel that writes them has been launched.
    let mut locks = Vec::new();
    for (entry, update) in launch.entries.iter().zip(updates) {
        let param = &params[entry.index];
        let roundings = param.roundings();
        let mut entry = Entry { moments: param.state[0].clone(), ..entry.clone() };
        if entry.packing.is_some() {
            update.packed_moments = launch.rule.args.moments as usize;
            if param.updates_shard() {
                entry.len = own_range(param.parameter.stored().len(), entry.len).len();
            }
        } else if is_detailed && !roundings.moments.is_exact() {
            // To show the moments before they are rounded, the kernel also updates copies in FP32.
            let moments =
                update.unrounded_moments.insert(entry.moments.copied(DType::F32)?).clone();
            fp32_copies.push([Entry { moments, weight: param.weight_in_fp32()?, ..entry.clone() }]);
        }
        if roundings.is_scaled() {
            entry.weight = update.new_weight.insert(param.weight_in_fp32()?).clone();
        } else {
            update.old_weight = is_detailed.then(|| param.weight_in_fp32()).transpose()?;
            let mut lock = param.parameter.write();
            if param.shard.is_none() {
                // The kernel writes in place, so a weight that some tensor still shares is copied.
                entry.copy = lock.tensor.unshare()?;
            }
            entry.weight = param.shard.as_ref().unwrap_or(&lock.tensor).clone();
            entry.compensation = param.compensation.clone();
            entry.roundings = roundings;
            locks.push(lock);
        }
        entries.push(entry);
    }
    let whole_group = FusedUpdate { entries: &entries, ..launch };
    stack_keys.map_or_else(|| whole_group.run(), |keys| muon::update(whole_group, &keys))?;
    let stats = &StatsBuffers::default();
    fp32_copies.iter().try_for_each(|entries| FusedUpdate { entries, stats, ..launch }.run())
}

impl ParamUpdate {
    /// Fails if an unfused rule has returned a weight that is not finite, or state that has a NaN.
    pub fn require_finite(&self, params: &[ParamState]) -> Result<()> {
        let Some(weight) = &self.new_weight else { return Ok(()) };
        // Zero times an infinity is NaN, so the weight's check finds infinities too.
        for x in [(weight * 0)?].into_iter().chain(self.new_state.iter().flatten().cloned()) {
            require!(
                x.ne(&x)?.sum(..)?.item()? == 0.0,
                "step",
                "the custom rule gave a value that is not finite for {:?}, so no parameter was updated",
                params[self.index].parameter
            );
        }
        Ok(())
    }

    /// Stores the new weight and state, unless the kernel has done so. Returns the change of the
    /// weight if the statistics need it.
    pub fn commit(
        &self,
        param: &mut ParamState,
        stats: &StatsBuffers,
        rng: RoundingRng,
    ) -> Result<Option<WeightChange>> {
        let Some(new_weight) = &self.new_weight else {
            let Some(before) = self.old_weight.clone() else { return Ok(None) };
            let own = |buffer: &Option<Tensor>| {
                let all = buffer.as_ref().expect("detailed statistics have this buffer");
                all.narrow(0, self.chunks.start * CHUNK, before.len())?.reshape(before.shape())
            };
            let intended = own(&stats.intended)?;
            return Ok(Some(WeightChange { intended, achieved: own(&stats.achieved)?, before }));
        };
        match &self.new_state {
            Some(state) => param.state.clone_from(state),
            None => param.round_moments(rng)?,
        }
        param.store_weight(new_weight, rng, stats.totals.is_some())
    }

    /// Returns the statistics of this update. `totals` come from [`StatsBuffers::read_totals`]. In
    /// a sharded optimizer this is a collective, since the statistics describe the whole parameter.
    pub fn stats(
        &self,
        param: &ParamState,
        mut change: Option<WeightChange>,
        buffers: &StatsBuffers,
        totals: &[f32],
        is_sharded: bool,
    ) -> Result<UpdateStats> {
        let weight = param.parameter.stored();
        if is_sharded {
            change = change.map(|shard| shard.sharded(weight.shape()));
        }
        let total = |i| self.chunks.clone().map(|chunk| f64::from(totals[2 * chunk + i])).sum();
        let moved = match &change {
            Some(change) if self.new_weight.is_some() => change.moved()?,
            _ => std::array::from_fn(total),
        };
        let nearest = Round::nearest(param.roundings().moments);
        let whole = |row: Tensor| match is_sharded {
            true => Tensor::from_shard(&row, &[1, weight.len()]).gathered(),
            false => Ok(row),
        };
        let all = self.unrounded_moments.iter();
        let rows = all.flat_map(|all| (0..all.shape()[0]).map(|i| whole(all.narrow(0, i, 1)?)));
        let moments = match buffers.packing.as_ref().filter(|_| self.packed_moments > 0) {
            Some(counts) => self.packing_stats(param, counts, is_sharded)?,
            None => rows.map(|row| nearest.stats(&row?)).collect::<Result<_>>()?,
        };
        Ok(UpdateStats {
            rounding: param.roundings().weight,
            is_compensated: param.has_compensation(),
            moved,
            change,
            moments,
            packing: param.packing.get(),
            ..UpdateStats::new(&param.parameter, self.gradient.clone())
        })
    }

    /// Returns what packing did to each moment, from the `counts` of all chunks of the step.
    fn packing_stats(
        &self,
        param: &ParamState,
        counts: &Tensor,
        is_sharded: bool,
    ) -> Result<Vec<RoundingStats>> {
        let own = slice(counts, 0, self.chunks.clone());
        let counts = if is_sharded { ranks::all_gather(&own)? } else { own }.to_vec::<i32>()?;
        let len = param.parameter.stored().len();
        let of_moment = |i| packing::stats(counts.chunks(COUNTS).skip(i).step_by(2), len);
        Ok((0..self.packed_moments).map(of_moment).collect())
    }
}
