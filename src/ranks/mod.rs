//! Data-parallel training on several processes, which `mpiexec` or `srun` starts. Each process is a
//! *rank*. Running on more than one rank needs the feature `mpi`.
//!
//! Begin `main` with [`join`]. From then on each rank has its own GPU and its share of a
//! [`Dataset`](crate::data::Dataset)'s batches, an [`Optimizer`](crate::optim::Optimizer) averages
//! the gradients of all ranks, and only rank 0 writes files. Without a launcher there is one rank,
//! so the same program also runs alone.
//!
//! ```
//! use halfstep::ranks;
//!
//! ranks::join()?;
//! let correct = ranks::sum(7.0)?; // Each rank has 7 correct answers.
//! assert_eq!(correct, 7.0 * ranks::count() as f64);
//! if ranks::rank() == 0 {
//!     println!("{correct} answers were correct");
//! }
//! # Ok::<(), halfstep::Error>(())
//! ```
//!
//! All ranks must make the same *collective* calls in the same order. If they do not, or if a rank
//! has ended, the call fails. These calls are collective:
//!
//! - [`gather`], [`sum`], [`require_same`] and [`carrier`];
//! - making an optimizer, and taking a step with it;
//! - making, reading or setting a [sharded](crate::nn::shard_weights) parameter;
//! - saving a checkpoint, resuming from one, and saving a model that has sharded parameters;
//! - a run's [`baseline`](crate::lab::Run::baseline) and [`verdict`](crate::lab::Run::verdict), and
//!   [`new_folder`](crate::lab::new_folder).

mod backend;
mod collective;
mod gatherer;
mod launcher;
pub(crate) mod pieces;
mod process_group;
pub(crate) mod shard;
mod thread;
mod timeout;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub(crate) use backend::Collective;
pub(crate) use collective::{Work, all_gather};
pub(crate) use gatherer::{free_gathered, sharded_value};
use launcher::NcclMode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use thread::CommThread;

use crate::base::words::printable;
use crate::{Device, Error, Result, Tensor, device};

static COMM: OnceLock<CommThread> = OnceLock::new();

thread_local! {
    /// The number of ranks that the dry run on this thread assumes, in place of the real one.
    pub(crate) static ASSUMED_COUNT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The number of the last signal that this process has caught, or 0.
pub(crate) static LOCAL_SIGNAL: AtomicU8 = AtomicU8::new(0);
/// A signal that some rank had caught by the latest [`gather`], or 0. It is the same on all ranks.
pub(crate) static SHARED_SIGNAL: AtomicU8 = AtomicU8::new(0);

/// Joins the other ranks, if a launcher started any. Call it before anything else. A second call
/// does nothing, and the process leaves by itself when it exits.
///
/// It fails if a launcher started several ranks of a build that lacks the feature `mpi`.
pub fn join() -> Result<()> {
    static JOINING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _one_at_a_time = JOINING.lock();
    let launch = launcher::detect();
    // If NCCL is required, a single rank sends its gradients to itself, which tests NCCL on one
    // GPU.
    if is_joined() || launch.is_none() && NcclMode::read()? != NcclMode::Require {
        return Ok(());
    }
    // An invalid timeout is reported only after joining, or else the others would wait for this
    // rank.
    let timeout = launcher::timeout();
    let comm = CommThread::start(launch, *timeout.as_ref().unwrap_or(&launcher::DEFAULT_TIMEOUT))?;
    let topology = COMM.get_or_init(|| comm).topology;

    crate::base::random::set_rank(topology.rank);
    device::set_place(topology.local_rank, topology.count);
    device::set_threads((device::threads() / topology.sharing_cores).max(1))?;
    // This also runs after an error or a panic, so a script has no guard to keep.
    extern "C" fn leave() {
        COMM.get().map(CommThread::leave);
    }
    // SAFETY: `leave` takes no arguments, and a panic in it aborts.
    unsafe { libc::atexit(leave) };
    timeout.map(drop)
}

/// The number of this process among the ranks, counted from 0.
pub fn rank() -> usize {
    COMM.get().filter(|_| ASSUMED_COUNT.get().is_none()).map_or(0, |comm| comm.topology.rank)
}

/// The number of ranks, which PyTorch calls the world size.
pub fn count() -> usize {
    ASSUMED_COUNT.get().or(COMM.get().map(|comm| comm.topology.count)).unwrap_or(1)
}

/// The number of ranks on this machine.
pub fn local_count() -> usize {
    COMM.get().map_or(1, |comm| comm.topology.local_count)
}

/// The name of the machine on which `rank` runs.
pub(crate) fn host(rank: usize) -> &'static str {
    COMM.get().and_then(|comm| comm.hosts.get(rank)).map_or("", String::as_str)
}

/// Whether gradients go through collectives. That can be so on a single rank too.
pub(crate) fn is_joined() -> bool {
    ASSUMED_COUNT.get().map_or(COMM.get().is_some(), |count| count > 1)
}

/// The thread that talks to the other ranks. A dry run has none: it tells the others nothing, and
/// assumes that they are like this rank.
fn comm() -> Option<&'static CommThread> {
    COMM.get().filter(|_| !device::is_dry())
}

/// Runs `work` on this rank's disk. The other ranks wait for it however long it takes, as a
/// checkpoint of a large model may need, unless this process stops or its machine is gone.
pub(crate) fn while_busy<R>(work: impl FnOnce() -> R) -> R {
    match comm() {
        Some(comm) => comm.while_busy(work),
        None => work(),
    }
}

/// Returns every rank's `value`, in the order of the ranks. The values travel as JSON, which has no
/// NaN or infinity.
///
/// ```
/// use halfstep::ranks;
///
/// let all = ranks::gather(&ranks::rank())?;
/// assert_eq!(all, Vec::from_iter(0..ranks::count()));
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn gather<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<T>> {
    let failed = |error| Error::op("gather", format!("JSON cannot carry this value: {error}"));
    let own = serde_json::to_vec(value).map_err(failed)?;
    let tag = crc32c::crc32c(std::any::type_name::<T>().as_bytes()).into();
    let all = match comm() {
        None => vec![own; count()],
        Some(comm) => comm
            .submit(move |group| {
                group.gather(&own, tag).inspect(|_| SHARED_SIGNAL.store(group.signal, Relaxed))
            })
            .wait()?,
    };
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(failed)).collect()
}

/// Returns the sum of every rank's `value`. All ranks get the same bits.
pub fn sum(value: f64) -> Result<f64> {
    Ok(gather(&value.to_bits())?.into_iter().map(f64::from_bits).sum())
}

/// Checks that all ranks give the same values under the same names. If they do not, it fails on all
/// ranks and names each difference.
///
/// ```
/// halfstep::ranks::require_same([("batch", 32), ("epochs", 10)])?;
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn require_same(
    settings: impl IntoIterator<Item = (impl ToString, impl ToString)>,
) -> Result<()> {
    let own = settings.into_iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let all = gather(&BTreeMap::from_iter(own))?;
    let differs = |name: &String| {
        let value = |rank: usize| all[rank].get(name).map_or("not set", String::as_str);
        let rank = (1..all.len()).find(|&rank| value(rank) != value(0))?;
        let [first, other] = [0, rank].map(|rank| printable(value(rank)));
        Some(format!("{name} is {first} on rank 0, and {other} on rank {rank}"))
    };
    let names = BTreeSet::from_iter(all.iter().flat_map(BTreeMap::keys));
    match &Vec::from_iter(names.into_iter().filter_map(differs))[..] {
        [] => Ok(()),
        differences => Err(Error::Ranks(format!("the ranks differ: {}", differences.join("; ")))),
    }
}

/// Names the backend that carries the gradients of `device` between the ranks, such as `MPI` or
/// `NCCL 2.32.0`. Returns `None` if there are no ranks to carry them to.
pub fn carrier(device: Device) -> Result<Option<String>> {
    comm().map(|comm| comm.submit(move |group| group.backend_name(device)).wait()).transpose()
}

/// Returns rank 0's `bytes` on every rank. The other ranks' `bytes` are ignored.
pub(crate) fn broadcast(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    // The bytes go in chunks, so that rank 0 needs no second copy of them and no MPI count
    // overflows.
    const CHUNK: usize = 64 << 20;
    let mut all = Cow::Borrowed(bytes);
    let Some(comm) = comm().filter(|_| count() > 1) else { return Ok(all) };
    let len = gather(&bytes.len())?[0];
    if rank() > 0 {
        all = vec![0; len].into();
    }
    for start in (0..len).step_by(CHUNK) {
        let range = start..len.min(start + CHUNK);
        let chunk = all[range.clone()].into();
        let chunk = comm.submit(move |group| group.broadcast(chunk, start as u64)).wait()?;
        if let Cow::Owned(all) = &mut all {
            all[range].copy_from_slice(&chunk);
        }
    }
    Ok(all)
}

/// Returns rank 0's version of each of `tensors` on the CPU, or `None` where this rank has those
/// values already. It fails if the ranks' shapes differ, and calls tensor i `name(i)`.
pub(crate) fn firsts(
    tensors: &[Tensor],
    name: impl Fn(usize) -> String,
) -> Result<impl Iterator<Item = Result<Option<Tensor>>>> {
    let describe = |x: &Tensor| {
        let kind = if x.is_sharded() { "sharded " } else { "" };
        Ok((format!("{kind}{}{:?}", x.dtype(), x.shape()), x.checksum()?))
    };
    let all = gather(&tensors.iter().map(describe).collect::<Result<Vec<_>>>()?)?;
    let shape = |rank: usize, i: usize| all[rank].get(i).map(|(shape, _)| shape);
    // Only the first difference is reported, because there may be hundreds.
    let longest = all.iter().map(Vec::len).fold(0, usize::max);
    if let Some(i) = (0..longest).find(|&i| (1..count()).any(|r| shape(r, i) != shape(0, i))) {
        require_same(shape(rank(), i).map(|shape| (name(i), shape)))?;
    }
    // Ranks that were seeded alike already have the same values, so only those that differ are
    // sent.
    Ok(tensors.iter().enumerate().map(move |(i, own)| {
        if all.iter().all(|of_rank| of_rank[i] == all[0][i]) {
            return Ok(None);
        }
        let bytes = own.to_bytes()?;
        let bytes = broadcast(&bytes)?;
        let first = || Tensor::from_bytes(&bytes, own.dtype(), own.shape(), Device::Cpu);
        (rank() > 0).then(first).transpose()
    }))
}

/// Runs `work` on rank 0 alone, and gives its result or its error to all ranks.
pub(crate) fn on_first<T: Serialize + DeserializeOwned>(
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if count() == 1 {
        return work();
    }
    let own = (rank() == 0).then(work).transpose();
    let all = gather(&own.as_ref().map(|x| serde_json::json!(x)).map_err(Error::to_string))?;
    match (own?, &all[0]) {
        (Some(value), _) => Ok(value),
        (None, Ok(value)) => T::deserialize(value).map_err(Error::ranks),
        (None, Err(error)) => Err(Error::Ranks(format!("rank 0 failed: {error}"))),
    }
}
