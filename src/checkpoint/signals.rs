//! Hearing a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::{Error, Result};

/// `timeout` and launchers pass one interrupt on to both a process and its group, within this time.
const ECHO_MS: u64 = 250;

/// Notes SIGINT and SIGTERM, so that a loop can save a checkpoint after its step and stop.
pub struct Signals(Arc<AtomicUsize>);

impl Signals {
    /// Installs the handlers, for the rest of the process's life. Nothing else in halfstep installs any.
    /// Another SIGINT, a quarter of a second or more after the first, ends the process at once.
    pub fn catch() -> Result<Self> {
        let (received, start, first) = (Arc::default(), Instant::now(), AtomicU64::new(u64::MAX));
        let insist = move || {
            let now = start.elapsed().as_millis() as u64;
            if now.saturating_sub(first.fetch_min(now, Relaxed)) >= ECHO_MS {
                low_level::exit(128 + SIGINT);
            }
        };
        // SAFETY: the handler only reads the clock and an atomic, and calls `_exit`.
        unsafe { low_level::register(SIGINT, insist) }
            .and_then(|_| flag::register_usize(SIGINT, Arc::clone(&received), SIGINT as usize))
            .and_then(|_| flag::register_usize(SIGTERM, Arc::clone(&received), SIGTERM as usize))
            .map_err(|error| Error::op("signals", error.to_string()))?;
        Ok(Self(received))
    }

    /// The number of the last one, if any has come.
    pub fn received(&self) -> Option<u8> {
        Some(self.0.load(Relaxed) as u8).filter(|&signal| signal != 0)
    }
}
