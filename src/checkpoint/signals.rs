//! Catching the signals that ask a process to stop.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;

use crate::{Error, Result, ranks};

/// A SIGINT within this many milliseconds of the first one is a duplicate. The `timeout` command
/// and MPI launchers pass one interrupt on to both a process and its group.
const DUPLICATE_MS: u64 = 250;

/// Records the signals that ask a process to stop, so that a loop can save a checkpoint after its
/// step.
///
/// The signals are SIGINT and SIGTERM. On Unix they are also SIGHUP, which a closed terminal sends,
/// and SIGUSR1, SIGUSR2 and SIGXCPU, which schedulers send. Any of those four that was being
/// ignored, as under `nohup`, stays ignored.
///
/// ```
/// let signals = halfstep::checkpoint::Signals::catch()?;
/// for step in 1..=3 {
///     // Train for one step here.
///     if signals.received().is_some() {
///         // Save a checkpoint here.
///         break;
///     }
/// }
/// assert_eq!(signals.received(), None);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Debug)]
pub struct Signals(());

#[cfg(unix)]
fn optional_signals() -> Vec<i32> {
    let is_ignored = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        }
    };
    let all = [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU];
    all.into_iter().filter(|&signal| !is_ignored(signal)).collect()
}

#[cfg(not(unix))]
fn optional_signals() -> Vec<i32> {
    Vec::new()
}

fn install() -> std::io::Result<()> {
    let start = Instant::now();
    let first = AtomicU64::new(u64::MAX);
    let exit_if_repeated = move || {
        let now = start.elapsed().as_millis() as u64;
        if now.saturating_sub(first.fetch_min(now, Relaxed)) >= DUPLICATE_MS {
            low_level::exit(128 + SIGINT);
        }
    };
    // SAFETY: the handler only reads the clock and an atomic, and calls `_exit`.
    unsafe { low_level::register(SIGINT, exit_if_repeated) }?;
    for signal in [SIGINT, SIGTERM].into_iter().chain(optional_signals()) {
        let record = move || ranks::LOCAL_SIGNAL.store(signal as u8, Relaxed);
        // SAFETY: the handler only writes an atomic.
        unsafe { low_level::register(signal, record) }?;
    }
    Ok(())
}

impl Signals {
    /// Installs signal handlers for the rest of the process's life. Nothing else in halfstep
    /// installs any. A second SIGINT, a quarter of a second or more after the first, ends the
    /// process at once.
    pub fn catch() -> Result<Self> {
        static INSTALLED: LazyLock<std::io::Result<()>> = LazyLock::new(install);
        INSTALLED
            .as_ref()
            .map(|()| Self(()))
            .map_err(|error| Error::op("signals", error.to_string()))
    }

    /// Returns the number of the last signal that this process itself has caught. Use it in work
    /// that one rank does alone, and use [`Signals::received`] in a training loop.
    pub fn received_here(&self) -> Option<u8> {
        Some(ranks::LOCAL_SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
    }

    /// Returns the number of the last signal, if one has come. With several [ranks], it is a signal
    /// that any of them had caught by their latest step, so all ranks stop after the same step.
    pub fn received(&self) -> Option<u8> {
        let last = if ranks::count() > 1 { &ranks::SHARED_SIGNAL } else { &ranks::LOCAL_SIGNAL };
        Some(last.load(Relaxed)).filter(|&signal| signal != 0)
    }
}
