//! Hearing a request to stop.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;

use crate::{Error, Result, ranks};

/// `timeout` and launchers pass one interrupt on to both a process and its group, within this time.
const ECHO_MS: u64 = 250;

/// Notes the signals that ask a process to stop, so that a loop can save a checkpoint after its step.
///
/// They are SIGINT and SIGTERM. On Unix they are also SIGHUP, which a closed terminal sends, and
/// SIGUSR1, SIGUSR2 and SIGXCPU, which schedulers send. Any of those four that was being ignored, as
/// under `nohup`, stays ignored.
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
    let (start, first) = (Instant::now(), AtomicU64::new(u64::MAX));
    let insist = move || {
        let now = start.elapsed().as_millis() as u64;
        if now.saturating_sub(first.fetch_min(now, Relaxed)) >= ECHO_MS {
            low_level::exit(128 + SIGINT);
        }
    };
    // SAFETY: the handler only reads the clock and an atomic, and calls `_exit`.
    unsafe { low_level::register(SIGINT, insist) }?;
    for signal in [SIGINT, SIGTERM].into_iter().chain(optional_signals()) {
        let note = move || ranks::SIGNALS[0].store(signal as u8, Relaxed);
        // SAFETY: the handler only writes an atomic.
        unsafe { low_level::register(signal, note) }?;
    }
    Ok(())
}

impl Signals {
    /// Installs the handlers, for the rest of the process's life. Nothing else in halfstep installs any.
    /// Another SIGINT, a quarter of a second or more after the first, ends the process at once.
    pub fn catch() -> Result<Self> {
        static INSTALLED: LazyLock<std::io::Result<()>> = LazyLock::new(install);
        INSTALLED
            .as_ref()
            .map(|()| Self(()))
            .map_err(|error| Error::op("signals", error.to_string()))
    }

    /// As [`Signals::received`], but of this process alone, for work that a rank does by itself.
    pub fn received_here(&self) -> Option<u8> {
        Some(ranks::SIGNALS[0].load(Relaxed)).filter(|&signal| signal != 0)
    }

    /// The number of the last one, if any has come. Among [ranks], it is one that any of them had
    /// by their latest step, so all stop at the same one.
    pub fn received(&self) -> Option<u8> {
        Some(ranks::SIGNALS[usize::from(ranks::count() > 1)].load(Relaxed))
            .filter(|&signal| signal != 0)
    }
}
