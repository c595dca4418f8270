//! Batches that background threads prepare, and a GPU copies while it computes.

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

/// What a loader gives: a tensor, or arrays, vectors and pairs of them.
pub trait Batch: Send + 'static {
    /// Each of its tensors, always in one order.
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

/// A batch, and for each of its tensors that has to move to a GPU, how far that has got.
type Moving<B, Stage> = Result<(B, Vec<Option<Stage>>)>;

/// It sends each batch with the time that loading it took.
type Worker<B> = (Receiver<(Moving<B, PinnedTensor>, Duration)>, JoinHandle<()>);

/// Pins a batch's tensors that go from the CPU to a GPU, and moves the others to `device`.
fn stage<B: Batch>(batch: Result<B>, device: Device) -> Moving<B, PinnedTensor> {
    let one = |x: &mut Tensor| {
        if x.device() == Device::Cpu && device != Device::Cpu {
            return PinnedTensor::bound_for(x, device).map(Some);
        }
        *x = x.to_device(device)?;
        Ok(None)
    };
    let mut batch = batch?;
    let parked = batch.tensors().into_iter().map(one).collect::<Result<_>>()?;
    Ok((batch, parked))
}

/// An iterator over a loader's batches, on a device. Each thread keeps up to two ready. For a GPU it
/// puts them in pinned memory, from which the next is copied while the present step runs.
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
    /// They take turns.
    workers: Vec<Worker<B>>,
    turn: usize,
    device: Device,
    ahead: Option<Moving<B, InFlight>>,
    /// The part of the latest wait in which the loader's thread was not loading, but waiting for a core.
    idle: Duration,
}

debug_with!([B] Prefetch<B>, device);

impl<B: Batch> Prefetch<B> {
    /// Runs any loader on one thread, whose random stream follows from this thread's [`seed`](crate::seed).
    pub fn new(
        loader: impl IntoIterator<Item = Result<B>, IntoIter: Send + 'static>,
        device: Device,
    ) -> Result<Self> {
        Self::of([loader.into_iter()], device)
    }

    /// Calls `load` with each of `numbers`, on 1 to 256 threads, and gives the batches in order. Each call has
    /// a random stream that follows from the [`seed`](crate::seed) and its number alone. So the threads change no bit,
    /// and a resumed run only has to start from its step.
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
        let (load, position) = (Arc::new(load), RngState::current());
        let share = |first| {
            let (load, own) = (load.clone(), numbers.clone().skip(first).step_by(threads));
            own.map(move |number| position.branch(number).replay(|| load(number)))
        };
        Self::of((0..threads).map(share), device)
    }

    fn of(
        loaders: impl IntoIterator<Item: Iterator<Item = Result<B>> + Send + 'static>,
        device: Device,
    ) -> Result<Self> {
        let position = RngState::current().branch(u64::MAX);
        let start = |mut loader: _| {
            let (sender, receiver) = sync_channel(1);
            let mut send_next = move || {
                let start = Instant::now();
                let staged = stage(Iterator::next(&mut loader)?, device);
                sender.send((staged, start.elapsed())).ok()
            };
            let work = move || position.replay(|| while send_next().is_some() {});
            let thread = std::thread::Builder::new().name("halfstep-data".into()).spawn(work);
            let refused = |error| Error::op("prefetch", format!("no thread: {error}"));
            Ok((receiver, thread.map_err(refused)?))
        };
        let workers = loaders.into_iter().map(start).collect::<Result<_>>()?;
        Ok(Self { workers, turn: 0, device, ahead: None, idle: Duration::ZERO })
    }

    /// Takes the next batch from its thread, and starts its copies. A loader's panic is raised here.
    fn receive(&mut self) -> Option<Moving<B, InFlight>> {
        let start = Instant::now();
        let Ok((staged, load_time)) = self.workers.get(self.turn)?.0.recv() else {
            let ended = std::mem::take(&mut self.workers).swap_remove(self.turn).1;
            return ended.join().map_or_else(|panic| std::panic::resume_unwind(panic), |()| None);
        };
        self.idle += start.elapsed().saturating_sub(load_time);
        self.turn = (self.turn + 1) % self.workers.len();
        Some(staged.and_then(|(batch, parked)| {
            let fetch =
                |parked: Option<PinnedTensor>| parked.map(|mut parked| parked.fetch()).transpose();
            Ok((batch, parked.into_iter().map(fetch).collect::<Result<_>>()?))
        }))
    }
}

impl<B: Batch> Iterator for Prefetch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let batch = loading(|| {
            let moving = self.ahead.take().or_else(|| self.receive())?;
            if self.device != Device::Cpu {
                self.ahead = self.receive();
            }
            Some(moving.and_then(|(mut batch, copies)| {
                for (x, copy) in batch.tensors().into_iter().zip(copies) {
                    if let Some(copy) = copy {
                        *x = copy.land()?;
                    }
                }
                Ok(batch)
            }))
        });
        // No faster loader could have saved this part of the wait.
        let idle = std::mem::take(&mut self.idle);
        Wait::Data.update(|total| *total = total.saturating_sub(idle));
        batch
    }
}
