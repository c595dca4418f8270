//! A sharded update: each rank updates its piece of every weight, and then all gather the pieces.

use super::Optimizer;
use super::bucket::{Bucket, cut, pair_up};
use crate::ranks::{self, Collective, Pending};
use crate::tensor::map;
use crate::{Result, Tensor};

impl Optimizer {
    /// Gives the slots at `places` their pieces, which are views of the rows that it returns.
    pub(super) fn cut_weights(&mut self, places: &[usize]) -> Result<Vec<(Bucket, Tensor)>> {
        let (mut rows, device) = (Vec::new(), self.device()?);
        for bucket in Bucket::all(&self.slots, places.iter().copied(), ranks::count()) {
            let row = bucket.zeros(false, bucket.dtype, device)?;
            for (place, piece) in bucket.pieces(&row) {
                let whole = self.slots[place].parameter.stored();
                cut(&whole.reshaped(&[1, whole.len()])?, &piece)?;
                self.slots[place].piece = Some(piece.reshaped(&[piece.len()])?);
            }
            rows.push((bucket, row));
        }
        Ok(rows)
    }

    /// Writes every rank's pieces into the weights and their 16-bit copies, each bucket while the next is on its way.
    pub(super) fn gather_weights(&mut self, rows: Vec<(Bucket, Tensor)>) -> Result<()> {
        self.slots.iter_mut().for_each(|slot| slot.piece = None);
        let mut flying = None;
        for (bucket, row) in rows {
            let buffer = bucket.zeros(true, row.dtype(), row.device())?;
            map::copy(&row, &bucket.own_row(&buffer))?;
            let next = (Collective::Gather.start(buffer, bucket.mark())?, bucket);
            flying.replace(next).map_or(Ok(()), |before| self.unpack(before))?;
        }
        flying.map_or(Ok(()), |last| self.unpack(last))
    }

    fn unpack(&self, (pending, bucket): (Pending, Bucket)) -> Result<()> {
        for (place, pieces) in bucket.pieces(&pending.finish()?) {
            let weight = &mut self.slots[place].parameter.write().tensor;
            for whole in weight.unshare()?.iter().chain([&*weight]) {
                pair_up(whole, &pieces, |to, from| map::copy(from, to))?;
            }
        }
        Ok(())
    }
}
