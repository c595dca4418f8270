//! The libraries that move bytes between ranks: MPI for host memory, and NCCL for a GPU's memory.

#[cfg(feature = "mpi")]
mod mpi;
pub mod nccl;

use std::time::Duration;

#[cfg(feature = "mpi")]
use self::mpi::open as open_mpi;

use super::launcher::Launch;
use crate::Result;

/// A collective on a tensor. Each works in place, on a contiguous tensor that is cut into one equal
/// part for each rank. The sums take FP32 or BF16.
#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    /// Every part becomes its sum over the ranks.
    AllReduce,
    /// Only this rank's own part becomes its sum over the ranks.
    ReduceScatter,
    /// Each rank's own part is copied to all ranks.
    AllGather,
    /// This is an all-gather of sharded weights, which errors tell from other ones.
    GatherWeights,
}

impl Collective {
    pub fn sums(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }
}

/// This process's position among the ranks.
#[derive(Clone, Copy)]
pub struct Topology {
    pub rank: usize,
    pub count: usize,
    /// This rank's number among the ranks on its machine.
    pub local_rank: usize,
    pub local_count: usize,
    /// The number of ranks that may run on the same cores as this one, itself included.
    pub sharing_cores: usize,
}

/// How a rank waits in a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// All ranks have reached the call, so this one spins to keep the data moving.
    Transfer,
    /// The others may be long in coming, so this rank soon sleeps and leaves the core to compute.
    Rendezvous,
    /// The rank waits as in a rendezvous, but without a time limit.
    Forever,
}

/// Collectives on host memory. A call that exceeds the time limit ends the whole job. The default
/// methods are those of a single rank, which exchanges data only with itself.
pub trait Backend {
    fn topology(&self) -> Topology {
        Topology { rank: 0, count: 1, local_rank: 0, local_count: 1, sharing_cores: 1 }
    }

    /// The name of this machine.
    fn host(&self) -> String {
        "this machine".into()
    }

    /// Fills part r of `all` with the `own` of rank r.
    fn all_gather(&self, own: &[u64], all: &mut [u64], _: Patience) {
        all.copy_from_slice(own);
    }

    /// Sends part r of `parts` to rank r, and fills part r of `received` from rank r.
    fn all_to_all(&self, parts: &[u64], received: &mut [u64]) {
        received.copy_from_slice(parts);
    }

    /// Overwrites the bytes with those of rank 0.
    fn broadcast(&self, _: &mut [u8]) {}
}

struct SingleRank;

impl Backend for SingleRank {}

/// Connects to the ranks of `launch`. Without a launch, this process is the only rank.
pub fn open(launch: Option<Launch>, timeout: Duration) -> Result<Box<dyn Backend>> {
    launch.map_or(Ok(Box::new(SingleRank)), |launch| open_mpi(launch, timeout))
}

#[cfg(not(feature = "mpi"))]
fn open_mpi(launch: Launch, _: Duration) -> Result<Box<dyn Backend>> {
    Err(launch.error("halfstep was built without MPI; build it with --features mpi"))
}
