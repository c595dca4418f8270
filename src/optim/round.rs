//! One sum of all gradients over the ranks, a bucket at a time while backward still runs.

use std::collections::VecDeque;

use super::bucket::{Bucket, pair_up};
use super::gradients::ADD_SCALED;
use crate::ranks::{Collective, Pending};
use crate::tensor::Role;
use crate::{DType, Device, Result, Tensor};

/// Buckets that may be on their way at once. Backward waits for the oldest, which bounds their memory.
const IN_FLIGHT: usize = 2;

pub(super) struct Round {
    buckets: Vec<Bucket>,
    collective: Collective,
    wire: (DType, Device),
    /// By slot: whether its gradient is final, and whether one was sent.
    pub is_final: Vec<bool>,
    pub was_sent: Vec<bool>,
    flying: VecDeque<Pending>,
    /// This rank's row of each of the first buckets, summed and in FP32.
    landed: Vec<Tensor>,
}

impl Round {
    pub fn new(buckets: Vec<Bucket>, slots: usize, shards: bool, wire: (DType, Device)) -> Self {
        let collective = if shards { Collective::SumOwn } else { Collective::Sum };
        let (is_final, was_sent) = (vec![false; slots], vec![false; slots]);
        let (flying, landed) = (VecDeque::new(), Vec::new());
        Self { buckets, collective, wire, is_final, was_sent, flying, landed }
    }

    /// Takes the gradients of the buckets that are complete, or of `all`, and sends them times `unit`. Buckets go in one
    /// order on every rank, with zeros for a gradient that it lacks.
    pub fn send(&mut self, gradients: &mut [Option<Tensor>], unit: f64, all: bool) -> Result<()> {
        for next in self.landed.len() + self.flying.len()..self.buckets.len() {
            if !all && self.buckets[next].members.iter().any(|(place, _)| !self.is_final[*place]) {
                break;
            } else if self.flying.len() == IN_FLIGHT {
                self.land()?;
            }
            let bucket = &self.buckets[next];
            let buffer = bucket.zeros(true, self.wire.0, self.wire.1)?.with_role(Role::Gradient);
            for (place, pieces) in bucket.pieces(&buffer) {
                let Some(gradient) = gradients[place].take() else { continue };
                self.was_sent[place] = true;
                pair_up(&gradient, &pieces, |x, to| {
                    ADD_SCALED.write([0.0.into(), x.into(), unit.into()], to)
                })?;
            }
            self.flying.push_back(self.collective.start(buffer, bucket.mark())?);
        }
        Ok(())
    }

    fn land(&mut self) -> Result<()> {
        let Some(oldest) = self.flying.pop_front() else { return Ok(()) };
        let row = self.buckets[self.landed.len()].own_row(&oldest.finish()?);
        let is_final = self.collective == Collective::Sum && row.dtype() == DType::F32;
        self.landed.push(if is_final {
            row
        } else {
            row.copied(DType::F32)?.with_role(Role::Gradient)
        });
        Ok(())
    }

    /// Once all are sent: waits for them, and gives each slot's place with this rank's piece of its sum, as `[1, piece]`.
    pub fn finish(&mut self) -> Result<Vec<(usize, Tensor)>> {
        (0..self.flying.len()).try_for_each(|_| self.land())?;
        let landed = std::mem::take(&mut self.landed);
        Ok(self.buckets.iter().zip(&landed).flat_map(|(bucket, row)| bucket.pieces(row)).collect())
    }
}
