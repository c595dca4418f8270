//! The backend on MPI. Every call is made on the communication thread. The collectives are the
//! nonblocking ones, so that each can have a time limit.

use std::time::Duration;

use mpi::environment::{Threading, Universe};
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::{Backend, Patience, Topology};
use crate::ranks::launcher::Launch;
use crate::ranks::timeout::{give_up, poll};
use crate::{Error, Result};

struct Mpi {
    world: SimpleCommunicator,
    topology: Topology,
    timeout: Duration,
    /// Dropping the universe finalizes MPI.
    _universe: Universe,
}

/// Returns a hash of the set of cores that this process may use.
fn hash_of_cores() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    crc32c::crc32c(line.unwrap_or_default().as_bytes())
}

pub fn open(launch: Launch, timeout: Duration) -> Result<Box<dyn Backend>> {
    let (_universe, _) = mpi::initialize_with_threading(Threading::Funneled)
        .ok_or_else(|| Error::ranks("this program has initialized MPI itself"))?;
    let world = _universe.world();
    let count = world.size() as usize;
    if count == 1 && launch.size.is_some() {
        return Err(launch.error(
            "MPI sees only this one; use the mpiexec of the MPI that halfstep was built with, or srun \
             with --mpi=pmi2 for MPICH and --mpi=pmix for Open MPI",
        ));
    }
    let local = world.split_shared(world.rank());
    let own_cores = hash_of_cores();
    let mut cores = vec![0; local.size() as usize];
    local.all_gather_into(&own_cores, &mut cores[..]);
    let topology = Topology {
        rank: world.rank() as usize,
        count,
        local_rank: local.rank() as usize,
        local_count: cores.len(),
        sharing_cores: cores.iter().filter(|&&other| other == own_cores).count(),
    };
    Ok(Box::new(Mpi { world, topology, timeout, _universe }))
}

impl Mpi {
    fn wait<'a, D: ?Sized>(&self, request: Request<'a, D, impl Scope<'a>>, patience: Patience) {
        // Most transfers move only while both sides poll, so a rank spins for long in one.
        let spin = match patience {
            Patience::Transfer => Duration::from_secs(5),
            _ => Duration::from_micros(300),
        };
        let limit = if patience == Patience::Forever { Duration::MAX } else { self.timeout };
        let mut pending = Some(request);
        let test = || pending.take()?.test().map_err(|request| pending = Some(request)).ok();
        if poll(spin, limit, test).is_none() {
            give_up(limit, "the others");
        }
    }
}

/// MPICH over UCX's TCP hangs in `MPI_Finalize` if one rank gets through it while another is still
/// in its last collective. A short sleep lets that rank finish.
impl Drop for Mpi {
    fn drop(&mut self) {
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl Backend for Mpi {
    fn topology(&self) -> Topology {
        self.topology
    }

    fn host(&self) -> String {
        mpi::environment::processor_name().unwrap_or_default()
    }

    fn all_gather(&self, own: &[u64], all: &mut [u64], patience: Patience) {
        scope(|scope| self.wait(self.world.immediate_all_gather_into(scope, own, all), patience));
    }

    fn all_to_all(&self, parts: &[u64], received: &mut [u64]) {
        scope(|scope| {
            let request = self.world.immediate_all_to_all_into(scope, parts, received);
            self.wait(request, Patience::Transfer);
        });
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        scope(|scope| {
            let request = self.world.process_at_rank(0).immediate_broadcast_into(scope, bytes);
            self.wait(request, Patience::Transfer);
        });
    }
}
