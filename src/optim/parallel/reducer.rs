//! One sum of all gradients over the ranks, which is sent a bucket at a time while backward still
//! runs.

use std::collections::VecDeque;
use std::slice::SliceIndex;

use super::DataParallel;
use super::bucket::Bucket;
use crate::optim::groups::ParamGroups;
use crate::optim::{ADD_SCALED, hash_of};
use crate::ranks::shard::zip_with_shards;
use crate::ranks::{self, Collective, Work};
use crate::tensor::Role;
use crate::{DType, Device, Result, Tensor};

/// The number of buckets that may be in flight at once. Backward then waits for the oldest one,
/// which bounds the memory of their buffers.
const MAX_IN_FLIGHT: usize = 2;

/// Sums gradients over the ranks, like the reducer of PyTorch's `DistributedDataParallel`. Every
/// rank sends the buckets in the same order, with zeros for any gradient that it lacks.
pub struct GradReducer {
    buckets: Vec<Bucket>,
    collective: Collective,
    dtype: DType,
    device: Device,
    /// Whether each parameter's gradient is complete.
    is_ready: Vec<bool>,
    /// Whether this rank has sent a gradient for each parameter.
    pub was_sent: Vec<bool>,
    in_flight: VecDeque<Work>,
    /// This rank's row of each bucket that has been summed, in FP32.
    summed: Vec<Tensor>,
}

impl GradReducer {
    /// Makes a reducer for the parameters that are not frozen, and for any frozen one that is among
    /// `gradients` because it was frozen during the step.
    pub fn new(
        parallel: &DataParallel,
        groups: &ParamGroups,
        gradients: &[Option<Tensor>],
    ) -> Result<Self> {
        let DataParallel { shards, reduce_dtype, .. } = *parallel;
        let params = groups.params();
        let indices = (0..params.len())
            .filter(|&i| !params[i].parameter.is_frozen() || gradients[i].is_some());
        Ok(Self {
            buckets: Bucket::all(params, indices, if shards { ranks::count() } else { 1 }),
            collective: if shards { Collective::ReduceScatter } else { Collective::AllReduce },
            dtype: reduce_dtype,
            device: groups.device()?,
            is_ready: vec![false; params.len()],
            was_sent: vec![false; params.len()],
            in_flight: VecDeque::new(),
            summed: Vec::new(),
        })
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
        for next in self.summed.len() + self.in_flight.len()..self.buckets.len() {
            if self.buckets[next].members.iter().any(|(index, _)| !self.is_ready[*index]) {
                break;
            }
            self.wait_until(MAX_IN_FLIGHT - 1)?;
            let bucket = &self.buckets[next];
            let buffer = bucket.zeros(self.dtype, self.device)?.with_role(Role::Gradient);
            for (index, shards) in bucket.views(&buffer) {
                let Some(gradient) = gradients[index].take() else { continue };
                self.was_sent[index] = true;
                zip_with_shards(&gradient, &shards, |from, to| {
                    ADD_SCALED.write([0.0.into(), from.into(), factor.into()], to)
                })?;
            }
            self.in_flight.push_back(self.collective.start(buffer, hash_of(bucket))?);
        }
        Ok(())
    }

    /// Waits for the oldest buckets, until no more than `left` are in flight.
    fn wait_until(&mut self, left: usize) -> Result<()> {
        for work in self.in_flight.drain(..self.in_flight.len().saturating_sub(left)) {
            let mut row = self.buckets[self.summed.len()].own_row(&work.wait()?[0]);
            // A shard is copied out so that the rest of its buffer can be freed.
            if self.collective == Collective::ReduceScatter || row.dtype() != DType::F32 {
                row = row.copied(DType::F32)?.with_role(Role::Gradient);
            }
            self.summed.push(row);
        }
        Ok(())
    }

    /// Waits for all buckets, which must have been sent. Returns each parameter's index with this
    /// rank's shard of its summed gradient, as `[1, shard length]`.
    pub fn finish(&mut self) -> Result<Vec<(usize, Tensor)>> {
        self.wait_until(0)?;
        Ok(self
            .buckets
            .iter()
            .zip(&self.summed)
            .flat_map(|(bucket, row)| bucket.views(row))
            .collect())
    }
}
