//! The transport over MPI. Every call is on the link's thread, and none blocks, so that each can have a limit.

use std::time::Duration;

use mpi::environment::{Threading, Universe};
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::launcher::{Launched, give_up};
use super::link::{Place, Transport, poll};
use crate::{Error, Result};

/// Most transfers move only while both sides poll.
const IN_TRANSFER: Duration = Duration::from_secs(5);
const IN_MEETING: Duration = Duration::from_micros(300);

struct Mpi {
    world: SimpleCommunicator,
    limit: Duration,
    /// Dropping it finalizes MPI.
    _universe: Universe,
}

/// The cores that this process may use, in any form that tells two sets apart.
fn cores() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    crc32c::crc32c(line.unwrap_or_default().as_bytes())
}

pub(super) fn open(launched: Launched, limit: Duration) -> Result<(Box<dyn Transport>, Place)> {
    let (_universe, _) = mpi::initialize_with_threading(Threading::Funneled)
        .ok_or_else(|| Error::ranks("this program has initialized MPI itself"))?;
    let world = _universe.world();
    let count = world.size() as usize;
    if count == 1 && launched.size.is_some() {
        return Err(launched.error(
            "MPI sees only this one; use the mpiexec of the MPI that halfstep was built with, or srun \
             with --mpi=pmi2 for MPICH and --mpi=pmix for Open MPI",
        ));
    }
    let local = world.split_shared(world.rank());
    let mut all = vec![0; local.size() as usize];
    local.all_gather_into(&cores(), &mut all[..]);
    let place = Place {
        rank: world.rank() as usize,
        count,
        local_rank: local.rank() as usize,
        local_count: all.len(),
        sharing_cores: all.iter().filter(|&&other| other == all[local.rank() as usize]).count(),
    };
    Ok((Box::new(Mpi { world, limit, _universe }), place))
}

impl Mpi {
    fn finish<'a, D: ?Sized>(
        &self,
        request: Request<'a, D, impl Scope<'a>>,
        alert: Duration,
        limit: Duration,
    ) {
        let mut request = Some(request);
        let is_done = || {
            request = request.take().and_then(|request| request.test().err());
            request.is_none()
        };
        if !poll(alert, limit, is_done) {
            give_up(limit, "the others");
        }
    }
}

/// MPICH over UCX's TCP hangs in `MPI_Finalize` if one rank gets through it while another is still in its last collective.
impl Drop for Mpi {
    fn drop(&mut self) {
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl Transport for Mpi {
    fn meet(&self, own: &[u64], all: &mut [u64], has_limit: bool) {
        let limit = if has_limit { self.limit } else { Duration::MAX };
        scope(|scope| {
            self.finish(self.world.immediate_all_gather_into(scope, own, all), IN_MEETING, limit);
        });
    }

    fn all_gather(&self, own: &[u64], all: &mut [u64]) {
        scope(|scope| {
            let request = self.world.immediate_all_gather_into(scope, own, all);
            self.finish(request, IN_TRANSFER, self.limit);
        });
    }

    fn all_to_all(&self, parts: &[u64], received: &mut [u64]) {
        scope(|scope| {
            let request = self.world.immediate_all_to_all_into(scope, parts, received);
            self.finish(request, IN_TRANSFER, self.limit);
        });
    }

    fn host(&self) -> String {
        mpi::environment::processor_name().unwrap_or_default()
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        scope(|scope| {
            let request = self.world.process_at_rank(0).immediate_broadcast_into(scope, bytes);
            self.finish(request, IN_TRANSFER, self.limit);
        });
    }
}
