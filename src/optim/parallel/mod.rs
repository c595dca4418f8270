//! Data parallelism: every rank has all the weights, and the ranks sum their gradients in each
//! step.
//!
//! With sharding, a rank receives only its shard of each summed gradient. It updates that shard of
//! the weight, and the ranks then gather the shards. A [sharded weight](crate::nn::shard_weights)
//! leaves out that last part, and its gradient is summed in every backward pass.
//! `docs/distributed.md` describes the whole step.

mod bucket;
mod reducer;

use std::collections::BTreeMap;

pub(super) use bucket::Bucket;
pub(super) use reducer::GradReducer;
use serde::{Deserialize, Serialize};

use super::CommStats;
use super::fused::Entry;
use super::gradients::{GradBuffers, GradSums};
use super::groups::ParamGroups;
use crate::autograd::backward;
use crate::base::error::require;
use crate::base::hash::hash_of;
use crate::device::is_dry;
use crate::ranks::{self, Collective, Work, shard};
use crate::tensor::observer::Wait;
use crate::tensor::{Context, map};
use crate::{DType, Device, Error, Parameter, Precision, Result, Tensor};

/// An optimizer's communication with the other ranks.
pub struct DataParallel {
    /// Whether each rank keeps only its shard of the optimizer's state.
    shards: bool,
    /// Whether any parameter is sharded, which implies that the state is.
    has_sharded_weights: bool,
    reduce_dtype: DType,
    /// The number of backward passes that a step is expected to have. The last one sends its
    /// gradients as they are computed. A wrong guess gives the same sum, but starts it late or
    /// needs a second round.
    accumulation_steps: u32,
    has_compared_settings: bool,
    /// Why the parameters could not be given rank 0's values. [`Self::check`] reports it.
    broadcast_error: Option<String>,
}

/// What a rank tells the others after a round of summing gradients. The floats that must be exact
/// travel as their bits, because JSON has no NaN or infinity.
#[derive(Serialize, Deserialize)]
struct RankStatus {
    /// The weighted sum of the rank's losses.
    loss: u64,
    /// The sum of the weights of its micro-batches.
    weight: u64,
    rates: Vec<u64>,
    accumulation_steps: u32,
    /// Whether it has sent a gradient for each parameter.
    was_sent: Vec<bool>,
    /// Whether it still has gradients, from backward passes that came after this round had begun.
    has_more: bool,
    blocked_ms: f64,
}

/// This rank's shards of the weights in one bucket, side by side in one row.
pub struct WeightShards {
    bucket: Bucket,
    row: Tensor,
}

impl DataParallel {
    pub fn new() -> Self {
        Self {
            shards: false,
            has_sharded_weights: false,
            reduce_dtype: DType::F32,
            accumulation_steps: 0,
            has_compared_settings: false,
            broadcast_error: None,
        }
    }

    /// Returns the communication of the lab's stand-in for this optimizer.
    pub fn for_replay(&self) -> Self {
        let has_sharded_weights = self.has_sharded_weights;
        Self { has_sharded_weights, has_compared_settings: true, ..Self::new() }
    }

    pub fn set_sharding(&mut self, shards: bool) {
        self.shards = shards;
    }

    pub fn set_reduce_dtype(&mut self, dtype: DType) {
        self.reduce_dtype = dtype;
    }

    pub fn is_sharded(&self) -> bool {
        self.shards && ranks::is_joined() || self.has_sharded_weights
    }

    pub fn has_sharded_weights(&self) -> bool {
        self.has_sharded_weights
    }

    /// The number of backward passes that the next step is expected to have.
    pub fn accumulation_steps(&self) -> u32 {
        self.accumulation_steps
    }

    pub fn expect_accumulation_steps(&mut self, steps: u32) {
        self.accumulation_steps = steps;
    }

    /// Gives the parameters of a new group rank 0's values. An error waits for [`Self::check`].
    pub fn register(&mut self, parameters: &[Parameter]) {
        self.has_sharded_weights |= parameters.iter().any(Parameter::is_sharded);
        if self.broadcast_error.is_none() {
            self.broadcast_error = broadcast_parameters(parameters).err().map(|x| x.to_string());
        }
    }

    /// Fails if the parameters could not be broadcast, or if the settings do not fit each other.
    pub fn check(&self, groups: &ParamGroups, recipe: Precision) -> Result<()> {
        self.broadcast_error.as_ref().map_or(Ok(()), |why| Err(Error::ranks(why)))?;
        require!(
            matches!(self.reduce_dtype, DType::F32 | DType::BF16),
            "optimizer",
            "gradients are reduced in f32 or bf16, not in {}",
            self.reduce_dtype
        );
        require!(
            self.has_sharded_weights || !groups.params().iter().any(|x| x.parameter.is_sharded()),
            "optimizer",
            "the parameters were sharded after the optimizer was made; call shard_weights first"
        );
        let needs_whole_tensors = recipe.moments.scaled
            || recipe.weights.rounding().is_some_and(|x| x.scaled)
            || groups.rules().iter().any(|rule| rule.inner.needs_whole_tensors());
        require!(
            !(self.shards || self.has_sharded_weights) || !needs_whole_tensors,
            "optimizer",
            "a custom rule, or scaled weights or moments, need whole tensors and so cannot be sharded"
        );
        Ok(())
    }

    pub fn must_compare_settings(&self) -> bool {
        !self.has_compared_settings && !is_dry()
    }

    /// Fails unless all ranks would compute the same update from the same gradients. `settings` are
    /// the optimizer's other settings.
    pub fn compare_settings(
        &mut self,
        groups: &ParamGroups,
        settings: BTreeMap<String, String>,
    ) -> Result<()> {
        let weights = groups.params().iter().map(|param| param.parameter.stored().checksum());
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let weights = crc32c::crc32c(bytemuck::cast_slice(&weights));
        let device = match groups.device()? {
            Device::Cpu => format!("the CPU with {} (see HALFSTEP_SIMD)", Device::Cpu.kernels()?),
            _ => "a GPU".into(),
        };
        let own = [
            ("the device", device),
            ("the list of parameters kept in FP32", format!("{:?}", groups.indices_in_fp32())),
            ("sharding", self.is_sharded().to_string()),
            ("the dtype of the sums", self.reduce_dtype.to_string()),
            ("the checksum of the weights", format!("{weights:08x}")),
        ];
        ranks::require_same(settings.into_iter().chain(own.map(|(name, x)| (name.into(), x))))?;
        self.has_compared_settings = true;
        Ok(())
    }

    pub fn reducer(&self, device: Device) -> GradReducer {
        let collective =
            if self.is_sharded() { Collective::ReduceScatter } else { Collective::AllReduce };
        GradReducer::new(collective, self.reduce_dtype, device)
    }

    /// Returns the buckets that the backward pass from `loss` must send, unless it is to keep its
    /// gradients. A step's last pass sends them all. With sharded weights every pass sends its own, in
    /// the order in which it completes them, so that no rank holds many whole gradients.
    pub fn buckets_of_pass(
        &self,
        loss: &Tensor,
        buffers: &GradBuffers,
        groups: &ParamGroups,
    ) -> Option<Vec<Bucket>> {
        if self.has_sharded_weights {
            let order = backward::order_of(loss, &groups.leaves());
            return Some(Bucket::in_order(groups.params(), order, ranks::count()));
        }
        let is_last = buffers.accumulation_steps() + 1 == self.accumulation_steps;
        is_last.then(|| self.all_buckets(buffers, groups))
    }

    /// Returns buckets for the parameters that are not frozen, and for any frozen one that has a
    /// gradient because it was frozen during the step.
    fn all_buckets(&self, buffers: &GradBuffers, groups: &ParamGroups) -> Vec<Bucket> {
        let params = groups.params();
        let indices = (0..params.len())
            .filter(|&i| !params[i].parameter.is_frozen() || buffers.gradients()[i].is_some());
        Bucket::newest_first(params, indices, if self.is_sharded() { ranks::count() } else { 1 })
    }

    /// Sums the gradients and the losses of all ranks. With sharding, each gradient of the result
    /// is this rank's shard. It fails if the ranks have different learning `rates`.
    pub fn reduce(
        &mut self,
        mut buffers: GradBuffers,
        groups: &ParamGroups,
        rates: &[f64],
    ) -> Result<(GradSums, CommStats)> {
        let mut blocked = vec![0.0; ranks::count()];
        let mut reducer = buffers.take_reducer();
        let mut needs_round = !reducer.has_begun;
        // A further round is needed only if some rank ran more backward passes than expected.
        let statuses = loop {
            if needs_round {
                reducer.begin_round(self.all_buckets(&buffers, groups));
                buffers.flush(&mut reducer)?;
            }
            reducer.wait_until(0)?;
            let statuses = ranks::gather(&RankStatus {
                loss: buffers.total_loss()?.to_bits(),
                weight: buffers.total_weight().to_bits(),
                rates: rates.iter().map(|rate| rate.to_bits()).collect(),
                accumulation_steps: buffers.accumulation_steps(),
                was_sent: reducer.was_sent.clone(),
                has_more: buffers.gradients().iter().flatten().any(|x| !x.is_empty()),
                blocked_ms: take_waited_ms(),
            })?;
            blocked.iter_mut().zip(&statuses).for_each(|(sum, x)| *sum += x.blocked_ms);
            needs_round = statuses.iter().any(|status| status.has_more);
            if !needs_round {
                break statuses;
            }
        };
        let mut gradients = reducer.sums;
        for (i, gradient) in gradients.iter_mut().enumerate() {
            // A parameter for which no rank had a gradient gets none, and so is not updated.
            gradient.take_if(|_| !statuses.iter().any(|status| status.was_sent[i]));
            if let Some(sum) = gradient.as_mut().filter(|_| !self.is_sharded()) {
                let weight = groups.params()[i].parameter.stored();
                *sum = sum.narrow(1, 0, weight.len())?.reshaped(weight.shape())?;
            }
        }
        let first = &statuses[0];
        if let Some(rank) = statuses.iter().position(|status| status.rates != first.rates) {
            return Err(Error::Ranks(format!("ranks 0 and {rank} have different learning rates")));
        }
        self.accumulation_steps = statuses.iter().map(|x| x.accumulation_steps).fold(0, u32::max);
        let loss: f64 = statuses.iter().map(|x| f64::from_bits(x.loss)).sum();
        let weight = statuses.iter().map(|x| f64::from_bits(x.weight)).sum();
        let losses_are_equal = loss != 0.0
            && loss.is_finite()
            && statuses.iter().all(|x| x.loss == first.loss && x.weight == first.weight);
        let on_device = || Tensor::from_slice(&[loss as f32], &[], groups.device()?);
        let loss = (weight > 0.0).then(on_device).transpose()?;
        let sums = GradSums { gradients, loss, weight, ..buffers.into_sums() };
        Ok((sums, CommStats { blocked, after: 0.0, losses_are_equal }))
    }

    /// Copies this rank's shard out of the weight of each entry, and points the parameter's update
    /// at that copy. Without sharding it does nothing, and a sharded weight needs no such copy.
    pub fn copy_shards(
        &self,
        groups: &mut ParamGroups,
        entries: &[Entry],
    ) -> Result<Vec<WeightShards>> {
        let is_whole = |&index: &usize| !groups.params()[index].parameter.is_sharded();
        let indices =
            entries.iter().filter(|_| self.is_sharded()).map(|x| x.index).filter(is_whole);
        let mut all = Vec::new();
        for bucket in Bucket::newest_first(groups.params(), indices, ranks::count()) {
            let row = Tensor::zeros(&[1, bucket.width()], bucket.dtype, groups.device()?)?;
            for (index, shard) in bucket.views(&row) {
                let param = &mut groups.params_mut()[index];
                let whole = param.parameter.stored();
                shard::copy_own_shard(&whole, &shard)?;
                param.shard = Some(shard);
            }
            all.push(WeightShards { bucket, row });
        }
        Ok(all)
    }
}

/// Writes every rank's updated shards into the weights and their 16-bit copies. Each bucket is
/// unpacked while the next one is being gathered.
pub fn gather_weights(groups: &mut ParamGroups, shards: Vec<WeightShards>) -> Result<()> {
    groups.params_mut().iter_mut().for_each(|param| param.shard = None);
    let unpack = |work: Work, bucket: Bucket| {
        for (index, shards) in bucket.views(&work.wait()?[0]) {
            let weight = &mut groups.params()[index].parameter.write().tensor;
            for whole in weight.unshare()?.iter().chain([&*weight]) {
                shard::zip_with_shards(whole, &shards, |to, from| map::copy(from, to))?;
            }
        }
        Ok(())
    };
    let mut in_flight = None;
    for WeightShards { bucket, row } in shards {
        let buffer = bucket.zeros(row.dtype(), row.device())?;
        map::copy(&row, &bucket.own_row(&buffer))?;
        let work = Collective::AllGather.start(buffer, hash_of(&bucket))?;
        in_flight.replace((work, bucket)).map_or(Ok(()), |(work, bucket)| unpack(work, bucket))?;
    }
    in_flight.map_or(Ok(()), |(work, bucket)| unpack(work, bucket))
}

/// Returns the milliseconds for which this thread has waited for other ranks since the last call.
pub fn take_waited_ms() -> f64 {
    Wait::OtherRanks.take().as_secs_f64() * 1e3
}

/// Gives the parameters rank 0's values on every rank. From here on each rank also has a random
/// stream of its own, so that the ranks draw different dropout masks.
fn broadcast_parameters(parameters: &[Parameter]) -> Result<()> {
    if ranks::count() == 1 || parameters.is_empty() || is_dry() {
        return Ok(());
    }
    Context::update_rng(|rng| rng.per_rank = true);
    let values = Vec::from_iter(parameters.iter().map(Parameter::stored));
    let firsts = ranks::firsts(&values, |i| format!("the optimizer's parameter {i}"))?;
    parameters.iter().zip(firsts).try_for_each(|(x, first)| first?.map_or(Ok(()), |y| x.set(&y)))
}
