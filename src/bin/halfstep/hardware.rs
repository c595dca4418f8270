//! Choosing a device, and describing the machine.

use std::collections::BTreeMap;
use std::sync::Once;

use anyhow::Result;
use halfstep::{Device, Error};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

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

#[derive(Clone)]
struct Choice(Option<Device>);

fn choice(name: &str) -> Result<Choice, &'static str> {
    if name.eq_ignore_ascii_case("auto") {
        return Ok(Choice(None));
    }
    name.parse().map(Some).map(Choice).map_err(|_| "expected auto, cpu, cuda or cuda:N")
}

/// The bytes that this process could still take.
pub fn free_memory() -> u64 {
    if !sysinfo::IS_SUPPORTED_SYSTEM {
        return u64::MAX;
    }
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(memory);
    let in_group = crate::cgroup::limit().map_or(u64::MAX, |limit| limit.free);
    in_group.min(system.available_memory() + system.free_swap())
}

impl Flags {
    /// Sets the threads, and gives the device unless that is left open.
    pub fn choose(&self) -> Result<Option<Device>> {
        self.threads.map_or(Ok(()), halfstep::set_threads)?;
        Ok(self.device.0)
    }

    /// Opens the device, and on the CPU caps its pool at the memory that is there to be had. The
    /// system would grant more, and kill the process when it was touched.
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
            let bytes = free_memory() / halfstep::ranks::local_count() as u64;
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

/// Measures the roofline now, while its buffers are not held against a model or `--memory`.
pub fn measure(flags: &Flags) -> Result<()> {
    halfstep::lab::Roofline::of(flags.open()?)?;
    Ok(())
}

/// The `device`, `threads`, `hardware` and `software` of a report.
pub fn description(device: Device) -> Result<Value> {
    let cpus =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let processor = cpus.cpus().first().map_or("unknown", |cpu| cpu.brand().trim());
    let system = System::long_os_version().unwrap_or_else(|| std::env::consts::OS.to_owned());
    Ok(json!({
        "device": device.to_string(),
        "threads": halfstep::threads(),
        "hardware": { "device": device.describe()?, "processor": processor },
        "software": { "halfstep": env!("CARGO_PKG_VERSION"), "system": system },
    }))
}

/// A [`description`] as two lines.
pub fn summary(report: &Value) -> String {
    let text = |path| report.pointer(path).and_then(Value::as_str).unwrap_or_default();
    let cublas = report["software"]["cublas"].as_i64().map(|number| format!(", cuBLAS {number}"));
    format!(
        "{}: {}; {} threads of {}\nhalfstep {} on {}{}",
        text("/device"),
        text("/hardware/device"),
        report["threads"],
        text("/hardware/processor"),
        text("/software/halfstep"),
        text("/software/system"),
        cublas.unwrap_or_default(),
    )
}
