//! The choice between a GPU's portable kernels and Hopper's own, which must first pass a trial.

use std::io::Write;

use super::context::Context;
use crate::device::{Gpu, Level, is_dry, on_own_thread, simd};
use crate::{Device, Error, Result};

/// Runs `body` on the portable kernels, on a GPU that also has its own. The environment variable
/// `HALFSTEP_KERNELS=portable` does the same for a whole process.
pub fn with_portable_kernels<R>(body: impl FnOnce() -> R) -> R {
    Context { portable_kernels: true, ..Context::current() }.enter(body)
}

impl Device {
    /// Names the hardware and its software: a GPU's name, driver and compiler, or the CPU's SIMD level.
    pub fn describe(self) -> Result<String> {
        let kernels = self.kernels()?;
        Ok(match self.gpu()? {
            Some(gpu) => format!("{}, {kernels} kernels", gpu.description),
            None => format!("{} with {kernels} kernels", std::env::consts::ARCH),
        })
    }

    /// Names the kernels that this device runs now. On a GPU that is `portable`, `hopper`, or a level between them such as
    /// `hopper-basic`. On the CPU it is the SIMD level.
    pub fn kernels(self) -> Result<String> {
        Ok(match self.gpu()? {
            Some(gpu) => gpu.level().to_string(),
            None => simd::requested()?.to_string(),
        })
    }
}

impl Gpu {
    /// The level of the kernels that this thread is to use.
    pub fn level(&self) -> Level {
        if Context::read(|context| context.portable_kernels) {
            Level::Portable
        } else {
            *self.max_level.lock()
        }
    }

    /// Whether this thread is to use Hopper's kernels.
    pub fn is_hopper(&self) -> bool {
        self.level() > Level::Portable
    }

    /// Runs `body` on a thread of its own, where no profile, graph, random stream or peak of memory sees it.
    pub fn aside<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        let portable_kernels = Context::read(|context| context.portable_kernels);
        self.pool.keeping_peaks(|| {
            on_own_thread(|| Context { portable_kernels, ..Context::default() }.enter(body))
        })
    }

    /// Whether to use the Hopper kernel `name`. The first time, `agrees` holds it against the
    /// portable one. For as long as that fails, the whole GPU goes down a [`Level`].
    pub fn trusts(&self, name: &str, agrees: impl Fn() -> Result<bool> + Sync) -> Result<bool> {
        let mut proven = self.proven.lock();
        if !self.is_hopper() || is_dry() || proven.contains(name) {
            return Ok(self.is_hopper());
        }
        // The trial must not be blamed for a fault in earlier work.
        self.synchronize()?;
        let mut first_failure = None;
        while self.is_hopper() {
            let Some(why) = self.failure(name, &agrees)? else { break };
            first_failure.get_or_insert(why);
            let lower = self.level().below();
            *self.max_level.lock() = lower;
            proven.clear();
        }
        if let Some(why) = first_failure {
            let level = self.level();
            _ = writeln!(
                std::io::stderr(),
                "warning: {name} did not pass its trial: {why}. Using the {level} kernels from here on"
            );
        }
        Ok(self.is_hopper() && proven.insert(name.into()))
    }

    /// Runs a trial, and says why it failed, if it did.
    fn failure(
        &self,
        name: &str,
        agrees: impl Fn() -> Result<bool> + Send,
    ) -> Result<Option<String>> {
        match self.aside(agrees) {
            Ok(true) => Ok(None),
            Ok(false) => Ok(Some("its result differs from the portable kernel's".into())),
            // A trap spoils the whole context, while a refusal leaves it as it was.
            Err(Error::Cuda(why)) if self.synchronize().is_err() => Err(Error::Cuda(format!(
                "{why}, in the trial of {name}; set HALFSTEP_KERNELS={}",
                self.level().below()
            ))),
            Err(Error::Cuda(why)) => Ok(Some(format!("it failed {why}"))),
            Err(error) => Err(error),
        }
    }
}
