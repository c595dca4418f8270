//! The sum of a step's gradients over the ranks, which is sent a bucket at a time while backward still
//! runs.

use std::collections::VecDeque;
use std::slice::SliceIndex;

use super::bucket::Bucket;
use crate::base::hash::hash_of;
use crate::optim::ADD_SCALED;
use crate::ranks::shard::zip_with_shards;
use crate::ranks::{Collective, Work};
use crate::tensor::Role;
use crate::tensor::map::ADD;
use crate::{DType, Device, Result, Tensor};

/// The number of buckets that may be in flight at once. Backward then waits for the oldest one,
/// which bounds the memory of their buffers.
const MAX_IN_FLIGHT: usize = 2;

/// Sums gradients over the ranks, like the reducer of PyTorch's `DistributedDataParallel`. A step has
/// one *round* of buckets or more. Every rank sends a round's buckets in the same order, with zeros for
/// any gradient that it lacks.
pub struct GradReducer {
    collective: Collective,
    dtype: DType,
    device: Device,
    /// Whether any round has begun.
    pub has_begun: bool,
    unsent: VecDeque<Bucket>,
    in_flight: VecDeque<(Bucket, Work)>,
    /// Whether each parameter's gradient is complete in this round.
    is_ready: Vec<bool>,
    /// Whether this rank has sent a gradient for each parameter.
    pub was_sent: Vec<bool>,
    /// This rank's row of each parameter's sum over the rounds so far, as `[1, length]` in FP32.
    pub sums: Vec<Option<Tensor>>,
}

impl GradReducer {
    pub fn new(collective: Collective, dtype: DType, device: Device) -> Self {
        Self {
            collective,
            dtype,
            device,
            has_begun: false,
            unsent: VecDeque::new(),
            in_flight: VecDeque::new(),
            is_ready: Vec::new(),
            was_sent: Vec::new(),
            sums: Vec::new(),
        }
    }

    /// Makes room for this many parameters.
    pub fn resize(&mut self, parameters: usize) {
        self.is_ready.resize(parameters, false);
        self.was_sent.resize(parameters, false);
        self.sums.resize(parameters, None);
    }

    /// Begins a round with these buckets. Those of the round before must all have been sent.
    pub fn begin_round(&mut self, buckets: Vec<Bucket>) {
        self.has_begun = true;
        self.unsent = buckets.into();
        self.is_ready.fill(false);
    }

    /// Notes that the gradients at `indices` are complete, and sends the buckets that are now
    /// ready. Their gradients are taken out of `gradients`, and multiplied by `factor`.
    pub fn mark_ready(
        &mut self,
        indices: impl SliceIndex<[bool], Output = [bool]>,
        gradients: &mut [Option<Tensor>],
        factor: f64,
    ) -> Result<()> {
        self.is_ready[indices].fill(true);
        while let Some(bucket) = self.unsent.pop_front() {
            if bucket.members.iter().any(|(index, _)| !self.is_ready[*index]) {
                self.unsent.push_front(bucket);
                break;
            }
            self.wait_until(MAX_IN_FLIGHT - 1)?;
            let buffer = bucket.zeros(self.dtype, self.device)?.with_role(Role::Gradient);
            for (index, shards) in bucket.views(&buffer) {
                let Some(gradient) = gradients[index].take() else { continue };
                self.was_sent[index] = true;
                zip_with_shards(&gradient, &shards, |from, to| {
                    ADD_SCALED.write([0.0.into(), from.into(), factor.into()], to)
                })?;
            }
            let work = self.collective.start(buffer, hash_of(&bucket))?;
            self.in_flight.push_back((bucket, work));
        }
        Ok(())
    }

    /// Waits for the oldest buckets, until no more than `left` are in flight.
    pub fn wait_until(&mut self, left: usize) -> Result<()> {
        for (bucket, work) in self.in_flight.drain(..self.in_flight.len().saturating_sub(left)) {
            let mut row = bucket.own_row(&work.wait()?[0]);
            // A shard is copied out so that the rest of its buffer can be freed.
            if self.collective == Collective::ReduceScatter || row.dtype() != DType::F32 {
                row = row.copied(DType::F32)?.with_role(Role::Gradient);
            }
            for (index, part) in bucket.views(&row) {
                let sum = match self.sums[index].take() {
                    Some(earlier) => ADD.to(DType::F32, [&earlier, &part])?,
                    None => part,
                };
                self.sums[index] = Some(sum.with_role(Role::Gradient));
            }
        }
        Ok(())
    }
}
