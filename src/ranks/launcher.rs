//! What a launcher's environment says, and the end of the process.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::link::{Alone, Opener};
use crate::{Error, Result};

/// Of MPICH, Open MPI and `srun`. `SLURM_NTASKS` is not among them, since a batch script's one process has it too.
const SIZES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|x| !x.is_empty())
}

/// The variable which says that this process is one of several, and their number if it gives that.
#[derive(Clone, Copy)]
pub(super) struct Launched {
    pub variable: &'static str,
    pub size: Option<usize>,
}

/// A size of 1 may be inherited from an outer launcher, so it hides no other launcher's variables.
fn launched() -> Option<Launched> {
    let size = |name| variable(name)?.parse::<usize>().ok();
    let largest = SIZES.into_iter().rev().max_by_key(|name| size(name))?;
    if size(largest) > Some(1) {
        return Some(Launched { variable: largest, size: size(largest) });
    }
    // These two come without a size. But Open MPI and `srun` set the second beside their own sizes.
    let has_own_size = SIZES[1..].iter().any(|name| size(name).is_some());
    let signs = ["PMI_PORT"].into_iter().chain((!has_own_size).then_some("PMIX_RANK"));
    let variable = signs.into_iter().find(|name| variable(name).is_some())?;
    Some(Launched { variable, size: None })
}

impl Launched {
    /// The error of a process that cannot reach the others, for the reason and with the cure in `problem`.
    pub fn error(self, problem: &str) -> Error {
        let (variable, size) = (self.variable, self.size.map(|size| size.to_string()));
        Error::Setting(format!(
            "{variable} says that the launcher started {} ranks, but {problem}. To run as one process, as in a shell from srun --pty, unset {variable}",
            size.unwrap_or("several".into())
        ))
    }
}

/// How to reach the other ranks, unless there is no need to.
pub(super) fn opener() -> Result<Option<Opener>> {
    match launched() {
        // One rank then sends its gradients to itself, which tries NCCL on a single GPU.
        None if super::carrier::wish()? == Some(true) => Ok(Some(Box::new(Alone::open))),
        None => Ok(None),
        #[cfg(feature = "mpi")]
        Some(launched) => Ok(Some(Box::new(move |limit| super::mpi::open(launched, limit)))),
        #[cfg(not(feature = "mpi"))]
        Some(launched) => {
            Err(launched.error("halfstep was built without MPI; build it with --features mpi"))
        }
    }
}

pub(super) const TIMEOUT: Duration = Duration::from_secs(600);

/// How long a rank waits for the others.
pub(super) fn timeout() -> Result<Duration> {
    let Some(word) = variable("HALFSTEP_TIMEOUT") else { return Ok(TIMEOUT) };
    let seconds = word.parse().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::Setting(format!("HALFSTEP_TIMEOUT is {word:?}, not a number of seconds above 0"))
    })
}

/// Ends this process, which makes a launcher end the others. A collective cannot be cancelled, so nothing else is left to do.
pub(super) fn give_up(limit: Duration, awaited: &str) -> ! {
    let words = format!(
        "error: a rank has waited {limit:?} for {awaited}, so one is dead or stuck; if it is only slow, raise HALFSTEP_TIMEOUT\n"
    );
    _ = std::io::stderr().write_all(words.as_bytes());
    signal_hook::low_level::exit(1)
}

/// Gives a limit to a call that blocks until all ranks have made it.
pub(super) fn within<R>(limit: Duration, awaited: &str, call: impl FnOnce() -> R) -> R {
    std::thread::scope(|scope| {
        let (_running, done) = channel::<()>();
        scope.spawn(move || {
            if done.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                give_up(limit, awaited);
            }
        });
        call()
    })
}

/// Calls `last` when the process exits, after an error or a panic too. So a script has no guard to keep.
pub(super) fn at_exit(last: fn()) {
    static LAST: OnceLock<fn()> = OnceLock::new();
    extern "C" fn call() {
        LAST.get().inspect(|last| last());
    }
    LAST.get_or_init(|| last);
    // SAFETY: `call` takes nothing, and a panic in it aborts.
    unsafe { libc::atexit(call) };
}
