//! Starting a collective on a tensor, and waiting for it.

use std::sync::Arc;

use super::thread::Reply;
use super::{Collective, comm, count, rank};
use crate::base::error::require;
use crate::device::Event;
use crate::tensor::map;
use crate::{Result, Tensor};

/// A collective that is in progress, like PyTorch's `Work`.
pub struct Work {
    tensors: Arc<[Tensor]>,
    /// On a GPU, this event follows the kernels that fill the tensors.
    filled: Option<Arc<Event>>,
    reply: Option<Reply<()>>,
}

impl Collective {
    /// Starts this collective on `tensor`, which nothing else may use until [`Work::wait`] returns
    /// it. Each rank's part must be a whole number of 8-byte words. All ranks must give the same
    /// `tag`.
    pub fn start(self, tensor: Tensor, tag: u64) -> Result<Work> {
        self.start_all(vec![tensor], tag)
    }

    /// Starts this collective on each of `tensors`, for which the ranks meet only once. They may be on
    /// the CPU and on one GPU.
    pub fn start_all(self, tensors: Vec<Tensor>, tag: u64) -> Result<Work> {
        let tensors = Arc::<[Tensor]>::from(tensors);
        let Some(comm) = comm() else { return Ok(Work { tensors, filled: None, reply: None }) };
        let mut gpu = None;
        for x in tensors.iter() {
            let words = x.len() * x.dtype().size() / 8;
            require!(words <= i32::MAX as usize, "ranks", "{x:?} is past MPI's limit of 16 GiB");
            gpu = gpu.or(x.device().gpu()?);
        }
        let filled = gpu.map(Event::after_kernels).transpose()?.map(Arc::new);
        let all = tensors.clone();
        let event = filled.clone();
        let reply = comm.submit(move |group| {
            let ready = event.map_or(Ok(()), |event| event.wait());
            // The other ranks may not share an error in the middle of a call, so no further call is
            // safe.
            ready
                .and_then(|()| group.run(self, &all, tag))
                .inspect_err(|error| _ = group.failure.get_or_insert(error.to_string()))
        });
        Ok(Work { tensors, filled, reply: Some(reply) })
    }
}

impl Work {
    /// Waits until the collective is done, and gives the tensors back.
    pub fn wait(self) -> Result<Arc<[Tensor]>> {
        // This rank's own kernels are awaited first, so that their time does not count as waiting
        // for other ranks.
        self.filled.map_or(Ok(()), |event| event.wait())?;
        self.reply.map_or(Ok(()), Reply::wait).map(|()| self.tensors)
    }
}

/// Returns every rank's `x`, stacked along a new first axis.
pub fn all_gather(x: &Tensor) -> Result<Tensor> {
    let all = Tensor::zeros(&[count(), x.len().next_multiple_of(8)], x.dtype(), x.device())?;
    let rows = all.view(all.layout.narrow(1, 0, x.len()));
    map::copy(&x.reshaped(&[1, x.len()])?, &rows.view(rows.layout.narrow(0, rank(), 1)))?;
    if !x.is_empty() {
        Collective::AllGather.start(all, x.len() as u64)?.wait()?;
    }
    rows.reshaped(&[&[count()], x.shape()].concat())
}
