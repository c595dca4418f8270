//! Training on several processes, which `mpiexec` or `srun` starts. It needs the feature `mpi`.
//!
//! Begin `main` with [`join`]. From then on each rank has its own GPU and its share of a
//! [`Dataset`](crate::data::Dataset)'s batches, an [`Optimizer`](crate::optim::Optimizer) averages the
//! gradients of all ranks, and only rank 0 writes files. Without a launcher there is one rank, and nothing changes.
//!
//! ```
//! use halfstep::ranks;
//!
//! ranks::join()?;
//! let correct = ranks::sum(7.0)?;
//! if ranks::rank() == 0 {
//!     println!("{correct} on {} ranks", ranks::count());
//! }
//! # Ok::<(), halfstep::Error>(())
//! ```
//!
//! All ranks must make the same *collective* calls in the same order: [`gather`], [`sum`], [`require_same`],
//! [`carrier`], making and stepping an optimizer, saving and resuming a checkpoint, a run's
//! [`baseline`](crate::lab::Run::baseline) and [`verdict`](crate::lab::Run::verdict), and
//! [`new_folder`](crate::lab::new_folder). If they do not, or if one has ended, the call fails.

mod carrier;
mod launcher;
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub use carrier::carrier;
use link::{Call, Link};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use tensors::{Collective, Pending, all_gather};

use crate::{Error, Result, device};

static LINK: OnceLock<Link> = OnceLock::new();

/// The signal that this process has caught, and the one that all ranks know of. 0 is none.
pub(crate) static SIGNALS: [AtomicU8; 2] = [const { AtomicU8::new(0) }; 2];

/// Joins the other ranks, if a launcher started any. Call it before all else; a second call does nothing.
///
/// It fails in a build without the feature `mpi` that finds itself among several ranks.
pub fn join() -> Result<()> {
    static JOINING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _one_at_a_time = JOINING.lock();
    let Some(open) = launcher::opener()?.filter(|_| !is_joined()) else { return Ok(()) };
    // A wrong limit is told only after joining, or the others would wait for this rank.
    let timeout = launcher::timeout();
    let link = Link::start(open, *timeout.as_ref().unwrap_or(&launcher::TIMEOUT))?;
    let place = &LINK.get_or_init(|| link).place;

    crate::base::random::set_rank(place.rank);
    device::set_place(place.local_rank, place.count);
    device::set_threads((device::threads() / place.sharing_cores).max(1))?;
    launcher::at_exit(|| LINK.get().into_iter().for_each(Link::leave));
    timeout.map(drop)
}

/// This process's number, from 0.
pub fn rank() -> usize {
    LINK.get().map_or(0, |link| link.place.rank)
}

/// How many ranks there are.
pub fn count() -> usize {
    LINK.get().map_or(1, |link| link.place.count)
}

/// How many of them are on this machine.
pub fn local_count() -> usize {
    LINK.get().map_or(1, |link| link.place.local_count)
}

pub(crate) fn host(rank: usize) -> &'static str {
    LINK.get().and_then(|link| link.hosts.get(rank)).map_or("", String::as_str)
}

/// Whether gradients go through a link, which they can on one rank too.
pub(crate) fn is_joined() -> bool {
    LINK.get().is_some()
}

/// A dry run tells the other ranks nothing, and takes them to be like this one.
fn link() -> Option<&'static Link> {
    LINK.get().filter(|_| !device::is_dry())
}

/// Every rank's `value`, in the order of the ranks. It goes as JSON, which has no NaN or infinity.
pub fn gather<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<T>> {
    let failed = |error| Error::op("gather", format!("JSON cannot carry this value: {error}"));
    let own = serde_json::to_vec(value).map_err(failed)?;
    let mark = crc32c::crc32c(std::any::type_name::<T>().as_bytes()).into();
    let all = match link() {
        None => vec![own; count()],
        Some(link) => {
            let (all, signal) =
                link.run(move |world| Ok((world.gather(&own, mark)?, world.signal)))?;
            SIGNALS[1].store(signal, Relaxed);
            all
        }
    };
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(failed)).collect()
}

/// The sum of every rank's `value`. All get the same bits.
pub fn sum(value: f64) -> Result<f64> {
    Ok(gather(&value.to_bits())?.into_iter().map(f64::from_bits).sum())
}

/// Fails on all ranks, and names each difference, unless they give the same values under the same names.
pub fn require_same(
    settings: impl IntoIterator<Item = (impl ToString, impl ToString)>,
) -> Result<()> {
    let own = settings.into_iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let all = gather(&own.collect::<BTreeMap<_, _>>())?;
    let differs = |name: &String| {
        let value = |rank: usize| all[rank].get(name).map_or("not set", String::as_str);
        let rank = (1..all.len()).find(|&rank| value(rank) != value(0))?;
        Some(format!("{name} is {} on rank 0, and {} on rank {rank}", value(0), value(rank)))
    };
    let names: BTreeSet<_> = all.iter().flat_map(BTreeMap::keys).collect();
    match &names.into_iter().filter_map(differs).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        differences => Err(Error::Ranks(format!("the ranks differ: {}", differences.join("; ")))),
    }
}

/// Rank 0's bytes, for the other ranks. What they give is ignored, and rank 0 gets none back.
pub(crate) fn broadcast(bytes: &[u8]) -> Result<Vec<u8>> {
    // In pieces, so that rank 0 needs no second copy, and no count overflows.
    const PIECE: usize = 64 << 20;
    let Some(link) = link() else { return Ok(bytes.into()) };
    let (len, mut all) = (gather(&bytes.len())?[0], Vec::new());
    all.reserve_exact(if rank() == 0 { 0 } else { len });
    for start in (0..len).step_by(PIECE) {
        let range = start..len.min(start + PIECE);
        let mut piece = if rank() == 0 { bytes[range].into() } else { vec![0; range.len()] };
        let piece = link.run(move |world| {
            world.meet(Call::Broadcast, start as u64, 0)?;
            world.transport.broadcast(&mut piece);
            Ok(piece)
        })?;
        all.extend(if rank() == 0 { &[][..] } else { &piece });
    }
    Ok(all)
}

/// Runs `work` on rank 0 alone, and gives all ranks its result.
pub(crate) fn on_first<T: Serialize + DeserializeOwned>(
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if count() == 1 {
        return work();
    }
    let own = (rank() == 0).then(work).transpose();
    let told = gather(&own.as_ref().map(|x| serde_json::json!(x)).map_err(Error::to_string))?;
    match (own?, told.into_iter().next().expect("there is a rank 0")) {
        (Some(value), _) => Ok(value),
        (None, Ok(value)) => serde_json::from_value(value).map_err(Error::ranks),
        (None, Err(error)) => Err(Error::Ranks(format!("rank 0 failed: {error}"))),
    }
}
