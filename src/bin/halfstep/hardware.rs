//! Choosing and opening a device.

use std::collections::BTreeMap;
use std::sync::Once;

use anyhow::{Context, Result};
use halfstep::check::Machine;
use halfstep::{Device, Error};
use parking_lot::Mutex;
use serde_json::{Value, json};

/// The flags that every subcommand takes.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Flags {
    /// auto, cpu, cuda or cuda:N. Among ranks, auto and cuda take the GPU of the local rank
    #[arg(long, default_value = "auto", value_parser = choice)]
    device: Choice,
    /// CPU threads [default: the cores that the process may use, or a rank's share of them]
    #[arg(long)]
    threads: Option<usize>,
}

/// A device, or none for `auto`. The alias keeps clap from treating the flag as optional.
type Choice = Option<Device>;

fn choice(name: &str) -> Result<Choice> {
    if name.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    name.parse().map(Some).context("expected auto, cpu, cuda or cuda:N")
}

impl Flags {
    /// Sets the number of threads, and returns the device unless it is `auto`.
    pub fn choose(&self) -> Result<Option<Device>> {
        self.threads.map_or(Ok(()), halfstep::set_threads)?;
        Ok(self.device)
    }

    /// Opens the device. On the CPU it caps the pool at the memory that is free, because the system
    /// would grant more and then kill the process when that memory was touched.
    pub fn open(&self) -> Result<Device> {
        let device = match self.choose()?.map_or_else(Device::own_gpu, Ok) {
            Err(why @ Error::CudaUnavailable(_)) => {
                static SAID: Once = Once::new();
                SAID.call_once(|| say!("Using the CPU. {why}"));
                Device::Cpu
            }
            device => device?,
        };
        device.synchronize()?;
        if device == Device::Cpu {
            let bytes = Machine::free_memory() / halfstep::ranks::local_count() as u64;
            device.limit_memory(bytes.try_into().unwrap_or(usize::MAX))?;
        } else {
            // The next run of a sweep must not inherit this one's `--memory`.
            static FIRST: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());
            let limit = device.memory()?.limit;
            device.limit_memory(*FIRST.lock().entry(device.to_string()).or_insert(limit))?;
        }
        Ok(device)
    }
}

/// Adds the keys that describe the machine to a JSON report.
pub fn described(mut report: Value, device: Device) -> Result<Value> {
    for (key, value) in json!(Machine::of(device)?).as_object().into_iter().flatten() {
        report[key] = value.clone();
    }
    Ok(report)
}
