//! What a launcher's environment says, and the end of the process.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::link::{Alone, Opener};
use crate::{Error, Result};

/// Of MPICH, Open MPI and `srun`. `SLURM_NTASKS` is not among them, since a batch script's one process has it too.
const SIZES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Of launchers that do not give the size.
const SIGNS: [&str; 2] = ["PMI_PORT", "PMIX_RANK"];

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|x| !x.is_empty())
}

/// How to reach the other ranks, unless there is no need to.
pub(super) fn opener() -> Result<Option<Opener>> {
    let size = |name| Some((name, Some(variable(name)?.parse::<usize>().ok()?)));
    let sign = || SIGNS.into_iter().find_map(|name| variable(name).map(|_| (name, None)));
    match SIZES
        .into_iter()
        .find_map(size)
        .or_else(sign)
        .filter(|(_, size)| size.is_none_or(|size| size > 1))
    {
        // One rank then sends its gradients to itself, which tries NCCL on a single GPU.
        None if super::carrier::wish()? == Some(true) => Ok(Some(Box::new(Alone::open))),
        None => Ok(None),
        #[cfg(feature = "mpi")]
        Some((_, size)) => Ok(Some(Box::new(move |limit| super::mpi::open(size, limit)))),
        #[cfg(not(feature = "mpi"))]
        Some((name, size)) => Err(Error::Setting(format!(
            "this is one of {} ranks ({name}), but halfstep was built without MPI; build it with --features mpi",
            size.map_or("a launcher's".into(), |size| size.to_string())
        ))),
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
