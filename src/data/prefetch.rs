//! Loading batches on background threads, and copying them to a GPU while it computes.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::loading;
use crate::base::error::require;
use crate::base::random::RngState;
use crate::tensor::observer::Wait;
use crate::tensor::pinned::{InFlight, PinnedTensor};
use crate::{Device, Error, Result, Tensor};

/// A batch that a [`Prefetch`] can move to a device. Tensors implement it, and so do arrays, vectors
/// and pairs of batches. Implement it to load a struct of your own.
pub trait Batch: Send + 'static {
    /// Returns all of the batch's tensors, in the same order at every call.
    fn tensors(&mut self) -> Vec<&mut Tensor>;
}

impl Batch for Tensor {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        vec![self]
    }
}

impl<B: Batch, const N: usize> Batch for [B; N] {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.iter_mut().flat_map(B::tensors).collect()
    }
}

impl<B: Batch> Batch for Vec<B> {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.iter_mut().flat_map(B::tensors).collect()
    }
}

impl<A: Batch, B: Batch> Batch for (A, B) {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.0.tensors().into_iter().chain(self.1.tensors()).collect()
    }
}

/// A batch on its way to the device.
struct Staged<B, T> {
    batch: B,
    /// There is one entry for each tensor of the batch, which is `None` if the tensor is on the
    /// device already. `T` is a [`PinnedTensor`] before the copies start, and [`InFlight`] after.
    copies: Vec<Option<T>>,
}

/// A thread that runs a loader.
struct Worker<B> {
    /// The thread sends each batch with the time that loading it took.
    receiver: Receiver<(Result<Staged<B, PinnedTensor>>, Duration)>,
    thread: JoinHandle<()>,
}

/// Copies the tensors that must go from the CPU to a GPU into pinned memory, and moves the batch's
/// other tensors to `device` at once.
fn pin_memory<B: Batch>(mut batch: B, device: Device) -> Result<Staged<B, PinnedTensor>> {
    let pin = |x: &mut Tensor| {
        if x.device() == Device::Cpu && device != Device::Cpu {
            return PinnedTensor::bound_for(x, device).map(Some);
        }
        *x = x.to_device(device)?;
        Ok(None)
    };
    let copies = batch.tensors().into_iter().map(pin).collect::<Result<_>>()?;
    Ok(Staged { batch, copies })
}

/// An iterator that loads batches on background threads and yields them on a device, as a PyTorch
/// `DataLoader` does with `num_workers` and `pin_memory`.
///
/// Each thread keeps up to two batches ready. For a GPU it puts them in pinned memory, and the next
/// batch is copied from there while the current step runs.
///
/// ```
/// use halfstep::data::Prefetch;
/// use halfstep::{Device, Tensor};
///
/// let load = |number: u64| Tensor::randn(&[32, 8], Device::Cpu)? + number as f64;
/// for batch in Prefetch::numbered(0..10, 2, Device::best(), load)? {
///     assert_eq!(batch?.device(), Device::best());
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Prefetch<B> {
    /// The workers supply batches in rotation.
    workers: Vec<Worker<B>>,
    /// The index of the worker that has the next batch.
    turn: usize,
    device: Device,
    /// The next batch, whose copies to the GPU have started.
    ahead: Option<Result<Staged<B, InFlight>>>,
    /// The part of the latest wait in which the worker was not loading but waiting for a core.
    idle: Duration,
}

debug_with!([B] Prefetch<B>, device);

impl<B: Batch> Prefetch<B> {
    /// Runs any iterator of batches on one background thread. That thread's random stream follows
    /// from the calling thread's [`seed`](crate::seed).
    ///
    /// ```
    /// use halfstep::data::Prefetch;
    /// use halfstep::{Device, Tensor};
    ///
    /// let loader = (1..=3).map(|rows| Tensor::randn(&[rows, 8], Device::Cpu));
    /// let batches: Vec<Tensor> = Prefetch::new(loader, Device::Cpu)?.collect::<Result<_, _>>()?;
    /// assert_eq!(batches[2].shape(), [3, 8]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn new(
        loader: impl IntoIterator<Item = Result<B>, IntoIter: Send + 'static>,
        device: Device,
    ) -> Result<Self> {
        Self::spawn([loader.into_iter()], device)
    }

    /// Calls `load` with each of `numbers`, on 1 to 256 threads, and yields the batches in order.
    ///
    /// Each call has a random stream that depends only on the [`seed`](crate::seed), the rank and
    /// its number. So the number of threads does not change the batches, and a resumed run only has
    /// to start `numbers` at its step.
    pub fn numbered(
        numbers: Range<u64>,
        threads: usize,
        device: Device,
        load: impl Fn(u64) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        require!(
            (1..=256).contains(&threads),
            "prefetch",
            "threads must be from 1 to 256, not {threads}"
        );
        let load = Arc::new(load);
        let rng = RngState::current();
        let loader = |worker| {
            let load = load.clone();
            let own_numbers = numbers.clone().skip(worker).step_by(threads);
            own_numbers.map(move |number| rng.branch(number).replay(|| load(number)))
        };
        Self::spawn((0..threads).map(loader), device)
    }

    /// Starts one worker for each of `loaders`.
    fn spawn(
        loaders: impl IntoIterator<Item: Iterator<Item = Result<B>> + Send + 'static>,
        device: Device,
    ) -> Result<Self> {
        let rng = RngState::current().branch(u64::MAX);
        let start_worker = |mut loader: _| {
            let (sender, receiver) = sync_channel(1);
            let mut send_next = move || {
                let start = Instant::now();
                let batch: Result<B> = Iterator::next(&mut loader)?;
                let staged = batch.and_then(|batch| pin_memory(batch, device));
                sender.send((staged, start.elapsed())).ok()
            };
            // The thread ends when its loader does, or when the `Prefetch` is dropped.
            let thread = std::thread::Builder::new()
                .name("halfstep-data".into())
                .spawn(move || rng.replay(|| while send_next().is_some() {}))
                .map_err(|error| {
                    Error::op("prefetch", format!("cannot start a thread: {error}"))
                })?;
            Ok(Worker { receiver, thread })
        };
        let workers = loaders.into_iter().map(start_worker).collect::<Result<_>>()?;
        Ok(Self { workers, turn: 0, device, ahead: None, idle: Duration::ZERO })
    }

    /// Takes the next batch from its worker, and starts its copies to the GPU. If the worker has
    /// panicked, the panic continues here.
    fn receive(&mut self) -> Option<Result<Staged<B, InFlight>>> {
        let start = Instant::now();
        let Ok((staged, load_time)) = self.workers.get(self.turn)?.receiver.recv() else {
            let ended = take(&mut self.workers).swap_remove(self.turn).thread;
            return ended.join().map_or_else(|panic| std::panic::resume_unwind(panic), |()| None);
        };
        self.idle += start.elapsed().saturating_sub(load_time);
        self.turn = (self.turn + 1) % self.workers.len();
        Some(staged.and_then(|Staged { batch, copies }| {
            let started = copies.into_iter().map(|copy| copy.map(|mut x| x.fetch()).transpose());
            Ok(Staged { batch, copies: started.collect::<Result<_>>()? })
        }))
    }
}

impl<B: Batch> Iterator for Prefetch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let batch = loading(|| {
            let staged = self.ahead.take().or_else(|| self.receive())?;
            if self.device != Device::Cpu {
                self.ahead = self.receive();
            }
            Some(staged.and_then(|Staged { mut batch, copies }| {
                for (x, copy) in batch.tensors().into_iter().zip(copies) {
                    if let Some(copy) = copy {
                        *x = copy.land()?;
                    }
                }
                Ok(batch)
            }))
        });
        // A faster loader would not have shortened the idle time, so it is not a wait for data.
        Wait::Data.update(|total| *total = total.saturating_sub(take(&mut self.idle)));
        batch
    }
}
