//! Collectives of tensors. Each works in place, on a contiguous tensor that is cut into a part for each rank.

use std::sync::Arc;

use half::bf16;

use super::link::{Call, Reply, World};
use super::{count, rank};
use crate::base::error::require;
use crate::device::{Event, Pinned};
use crate::tensor::map;
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Collective {
    /// All parts become their sums over the ranks, in FP32 or BF16.
    Sum,
    /// Only the rank's own part does.
    SumOwn,
    /// Each rank's own part goes to all.
    Gather,
}

/// A collective that the link's thread is running.
pub(crate) struct Pending {
    tensor: Tensor,
    /// On a GPU, after the kernels that fill the tensor.
    filled: Option<Arc<Event>>,
    reply: Option<Reply<()>>,
}

impl Collective {
    /// Nothing else may use `tensor` until it is back, and its parts are whole 8-byte words. The ranks must give one `mark`.
    pub fn start(self, tensor: Tensor, mark: u64) -> Result<Pending> {
        let Some(link) = super::link() else {
            return Ok(Pending { tensor, filled: None, reply: None });
        };
        let words = tensor.len() * tensor.dtype().size() / 8;
        require!(words <= i32::MAX as usize, "ranks", "{tensor:?} is past MPI's limit of 16 GiB");
        let filled = tensor.device().gpu()?.map(Event::after_kernels).transpose()?.map(Arc::new);
        let (x, fence) = (tensor.clone(), filled.clone());
        let reply = link.submit(move |world| {
            let outcome =
                fence.map_or(Ok(()), |x| x.wait()).and_then(|()| world.run(self, &x, mark));
            outcome.inspect_err(|error| world.break_off(error))
        });
        Ok(Pending { tensor, filled, reply: Some(reply) })
    }
}

impl Pending {
    pub fn finish(self) -> Result<Tensor> {
        // Apart, since the wait for this rank's own kernels is not one for the others.
        self.filled.map_or(Ok(()), |fence| fence.wait())?;
        self.reply.map_or(Ok(()), Reply::wait).map(|()| self.tensor)
    }
}

/// Every rank's `x`, along a new first axis.
pub(crate) fn all_gather(x: &Tensor) -> Result<Tensor> {
    let all = Tensor::zeros(&[count(), x.len().next_multiple_of(8)], x.dtype(), x.device())?;
    let rows = all.view(all.layout.narrow(1, 0, x.len()));
    map::copy(&x.reshaped(&[1, x.len()])?, &rows.view(rows.layout.narrow(0, rank(), 1)))?;
    if !x.is_empty() {
        Collective::Gather.start(all, x.len() as u64)?.finish()?;
    }
    rows.reshaped(&[&[count()], x.shape()].concat())
}

impl World {
    fn run(&mut self, kind: Collective, x: &Tensor, mark: u64) -> Result<()> {
        let (bytes, limit) = (x.len() * x.dtype().size(), self.timeout);
        self.meet(if kind == Collective::Gather { Call::Gather } else { Call::Sum }, mark, 0)?;
        let Some(gpu) = x.device().gpu()? else {
            // SAFETY: nothing else uses the tensor until the reply.
            let all: &mut [u8] = unsafe { x.host().slice_mut(0, bytes) };
            self.on_host(kind, x.dtype(), bytemuck::cast_slice_mut(all));
            return Ok(());
        };
        let carrier = self.carrier(x.device(), gpu)?;
        if let Ok(nccl) = &carrier.nccl {
            return nccl.run(kind, x, &carrier.lane, limit);
        }
        let mut host = Pinned::new(gpu, bytes)?;
        carrier.lane.copy(&mut host, x.address(), true)?;
        self.on_host(kind, x.dtype(), bytemuck::cast_slice_mut(host.contents()?));
        self.carrier(x.device(), gpu)?.lane.copy(&mut host, x.address(), false)
    }

    /// MPI only moves the parts, as many bytes as a ring all-reduce would. They are added here, in FP32 and in the order
    /// of the ranks, so no bit depends on the MPI, on its algorithms or on the network.
    fn on_host(&mut self, kind: Collective, dtype: DType, all: &mut [u64]) {
        let (part, [received, own]) = (all.len() / self.place.count, &mut self.scratch);
        let place = self.place.rank * part..(self.place.rank + 1) * part;
        if kind != Collective::Gather {
            received.resize(received.len().max(all.len()), 0);
            let received = &mut received[..all.len()];
            self.transport.all_to_all(all, received);
            match dtype {
                DType::BF16 => add(received, &mut all[place.clone()], bf16::from_f32),
                _ => add(received, &mut all[place.clone()], |sum| sum),
            }
        }
        if kind != Collective::SumOwn {
            own.clear();
            own.extend_from_slice(&all[place]);
            self.transport.all_gather(own, all);
        }
    }
}

fn add<T: bytemuck::Pod + Into<f32>>(parts: &[u64], out: &mut [u64], round: impl Fn(f32) -> T) {
    // Few enough to stay in the nearest cache.
    const RUN: usize = 1024;
    let (parts, out): (&[T], &mut [T]) =
        (bytemuck::cast_slice(parts), bytemuck::cast_slice_mut(out));
    let len = out.len();
    for (run, out) in out.chunks_mut(RUN).enumerate() {
        let mut sums = [0f32; RUN];
        for part in parts.chunks(len) {
            sums.iter_mut().zip(&part[run * RUN..]).for_each(|(sum, &x)| *sum += x.into());
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = round(sum));
    }
}
