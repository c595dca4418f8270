//! Describing the machine that a measurement was made on.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::cgroup;
use crate::base::words::plural;
use crate::{Device, Result};

/// The hardware and the software that a measurement ran on.
///
/// It prints as two lines, and serializes as the keys `device`, `threads`, `hardware` and `software`.
///
/// ```
/// let machine = halfstep::check::Machine::of(halfstep::Device::Cpu)?;
/// assert!(machine.to_string().starts_with("cpu: "));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    device: String,
    threads: usize,
    hardware: Value,
    software: Value,
    /// The two lines that it prints as.
    #[serde(skip)]
    text: String,
}

/// Asks the system about its processors and its memory.
pub fn system() -> System {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    System::new_with_specifics(memory.with_cpu(CpuRefreshKind::nothing()))
}

pub fn processor(system: &System) -> &str {
    system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim())
}

impl Machine {
    /// Describes this machine, with `device` as the one that computes.
    pub fn of(device: Device) -> Result<Self> {
        let os = System::long_os_version().unwrap_or(std::env::consts::OS.into());
        let model = device.describe()?;
        let system = system();
        let processor = processor(&system);
        let threads = crate::threads();
        let version = env!("CARGO_PKG_VERSION");
        Ok(Self {
            device: device.to_string(),
            threads,
            hardware: json!({ "device": model, "processor": processor }),
            software: json!({ "halfstep": version, "system": os }),
            text: format!(
                "{device}: {model}; {} of {processor}\nhalfstep {version} on {os}",
                plural(threads, "thread")
            ),
        })
    }

    /// The bytes of host memory that this process could still take, with any limit of its container
    /// or job taken into account. It is `u64::MAX` where the system does not tell.
    pub fn free_memory() -> u64 {
        if !sysinfo::IS_SUPPORTED_SYSTEM {
            return u64::MAX;
        }
        let system = system();
        let in_group = cgroup::limit().map_or(u64::MAX, |limit| limit.free);
        in_group.min(system.available_memory() + system.free_swap())
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
