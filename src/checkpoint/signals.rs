//! Hearing a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Result};

/// Notes SIGINT and SIGTERM, so that a loop can save a checkpoint after its step and stop.
pub struct Signals(Arc<AtomicUsize>);

impl Signals {
    /// Installs the handlers, for the rest of the process's life. Nothing else in halfstep installs any.
    /// A second SIGINT ends the process at once.
    pub fn catch() -> Result<Self> {
        let (received, interrupted) =
            (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, interrupted.clone())
            .and_then(|_| flag::register(SIGINT, interrupted))
            .and_then(|_| flag::register_usize(SIGINT, received.clone(), SIGINT as usize))
            .and_then(|_| flag::register_usize(SIGTERM, received.clone(), SIGTERM as usize))
            .map_err(|error| Error::op("signals", error.to_string()))?;
        Ok(Self(received))
    }

    /// The number of the last one, if any has come.
    pub fn received(&self) -> Option<u8> {
        Some(self.0.load(Relaxed) as u8).filter(|&signal| signal != 0)
    }
}
