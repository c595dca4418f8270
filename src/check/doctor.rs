//! What this machine and this build can do, and what holds them back.

use std::fmt;

use bytesize::ByteSize;
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use serde::Serialize;
use serde_json::{Map, Value};

use super::cgroup;
use super::machine::{self, Machine};
use crate::base::words::plural;
use crate::device::{Level, simd};
use crate::{Device, GpuUnavailable, Precision};

#[derive(Clone, Debug, Serialize)]
struct Finding {
    problem: String,
    cure: String,
}

/// Facts about this machine and this build, and each problem that was found with its cure.
///
/// It prints as a table, and serializes as `facts` and `findings`.
///
/// ```
/// let checkup = halfstep::check::Checkup::of(halfstep::Device::Cpu);
/// assert!(checkup.to_string().contains("processor"));
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Checkup {
    facts: Map<String, Value>,
    findings: Vec<Finding>,
}

impl Checkup {
    /// Examines the host and, unless `device` is the CPU, that GPU and all the machine's cards.
    pub fn of(device: Device) -> Self {
        let mut checkup = Self { facts: Map::new(), findings: Vec::new() };
        checkup.fact("halfstep", env!("CARGO_PKG_VERSION"));
        checkup.examine_host();
        if device != Device::Cpu {
            // The cards come first, because opening the GPU makes this process one of its users.
            checkup.examine_cards();
            checkup.examine_gpu(device);
        }
        checkup
    }

    fn fact(&mut self, name: &str, value: impl ToString) {
        self.facts.insert(name.into(), value.to_string().into());
    }

    fn find(&mut self, holds: bool, problem: impl ToString, cure: impl ToString) {
        if holds {
            self.findings.push(Finding { problem: problem.to_string(), cure: cure.to_string() });
        }
    }

    fn examine_host(&mut self) {
        let system = machine::system();
        self.fact("processor", machine::processor(&system));
        let simd = simd::requested();
        self.fact("simd", simd.as_ref().map_or("unknown".into(), simd::Level::to_string));
        let bf16 = if simd::uses_bf16_dot() { "the dot instruction" } else { "FP32 arithmetic" };
        self.fact("bf16", format!("the CPU's matmuls use {bf16}"));
        if let Err(why) = &simd {
            self.find(true, why, "unset it");
        }
        let is_capped = std::env::var_os("HALFSTEP_SIMD").is_some_and(|level| !level.is_empty());
        self.find(
            is_capped && simd.as_ref().is_ok_and(|level| Some(level) != simd::Level::ALL.last()),
            "HALFSTEP_SIMD caps the CPU's vector instructions",
            "unset it, unless bits must match another machine's",
        );
        self.find(
            !is_capped
                && cfg!(target_arch = "x86_64")
                && simd.is_ok_and(|level| level == simd::Level::Portable),
            "this processor lacks AVX2 or FMA, so CPU kernels are slow",
            "in a virtual machine, pass the host's processor through",
        );

        let all = system.cpus().len();
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = plural(crate::threads(), "thread");
        self.fact("cores", format!("{allowed} of {all} allowed; {threads}"));
        self.find(
            allowed < all,
            format!("affinity or a container's quota allows {allowed} of the {all} cores"),
            "to train faster on the CPU, raise the quota (docker --cpus, Slurm's --cpus-per-task)",
        );
        self.find(
            crate::threads() > allowed,
            "there are more threads than cores, so they will wait for each other",
            "leave out --threads",
        );

        let free = ByteSize(Machine::free_memory());
        let total = ByteSize(system.total_memory());
        let cap = cgroup::limit().map_or(total, |limit| total.min(ByteSize(limit.total)));
        self.fact("memory", format!("{free} free of {cap}"));
        self.find(
            cap < total,
            format!("the container or job allows {cap} of the machine's {total}"),
            "raise its limit (docker --memory, sbatch --mem), or train with --memory or --recompute all",
        );
        self.find(
            free < ByteSize::gib(1),
            format!("only {free} of memory is free"),
            "close other programs, or train with --memory",
        );
        self.find(cfg!(debug_assertions), "this is a debug build", "build with --release");
        self.find(
            std::env::var("HALFSTEP_POOL").is_ok_and(|mode| mode == "strict"),
            "HALFSTEP_POOL=strict allocates every tensor anew, which is slow",
            "unset it outside tests",
        );
    }

    fn examine_gpu(&mut self, device: Device) {
        let built = crate::nvcc_version();
        self.fact(
            "build",
            built.as_ref().map_or("for the CPU only".into(), |(major, minor)| {
                format!("CUDA kernels from nvcc {major}.{minor}")
            }),
        );
        let (name, free) =
            match device.describe().and_then(|name| Ok((name, device.memory()?.limit))) {
                Ok(opened) => opened,
                Err(why) => {
                    self.fact("gpu", "none that can be used");
                    let cure = match why {
                        crate::Error::Setting(_) => "unset it",
                        _ => cure_for_no_gpu(device, built.is_ok()),
                    };
                    return self.find(true, why, cure);
                }
            };
        self.fact("gpu", format!("{name}; {} free for tensors", ByteSize(free as u64)));
        if let Err(why) = device.require(Precision::BF16) {
            self.find(true, why, "fp16 is the default here, with a dynamic loss scale");
        }
        let Ok(Some(gpu)) = device.gpu() else { return };
        self.find(
            gpu.capability == (9, 0) && gpu.level() != Level::Overlap,
            format!("HALFSTEP_KERNELS={} leaves out Hopper's fastest kernels", gpu.level()),
            "unset it, unless they failed their trial",
        );
    }

    /// Lists every card, because NVML numbers cards by their place on the bus and also sees those
    /// that CUDA hides, so its numbers need not match CUDA's.
    fn examine_cards(&mut self) {
        let Ok(nvml) = Nvml::init() else {
            return self.fact(
                "nvml",
                "not found, so nothing is known of MIG, PCIe, throttling or other users",
            );
        };
        for i in 0..nvml.device_count().unwrap_or(0) {
            let Ok(card) = nvml.device_by_index(i) else { continue };
            let is_sliced = card.mig_mode().is_ok_and(|mode| mode.current != 0);
            self.find(
                is_sliced,
                format!("card {i} is in MIG mode, so a process gets only a slice of it"),
                "ask for a whole GPU, or size the run to the slice with halfstep plan",
            );
            let link = [
                card.current_pcie_link_gen(),
                card.max_pcie_link_gen(),
                card.current_pcie_link_width(),
                card.max_pcie_link_width(),
            ];
            let mut facts = vec![if is_sliced { "MIG on" } else { "no MIG" }.to_owned()];
            if let [Ok(generation), Ok(best), Ok(lanes), Ok(most)] = link {
                facts.push(format!("PCIe {generation} x{lanes}, of {best} x{most}"));
                // An idle card drops to a lower generation by design.
                self.find(lanes < most, format!("card {i} has {lanes} of its {most} PCIe lanes, which slows data and --offload"), "look again under load; if it stays so, move it to a full slot");
            }
            if let Ok(reasons) = card.current_throttle_reasons() {
                let hot = ThrottleReasons::SW_THERMAL_SLOWDOWN
                    | ThrottleReasons::HW_THERMAL_SLOWDOWN
                    | ThrottleReasons::HW_SLOWDOWN;
                let starved =
                    ThrottleReasons::SW_POWER_CAP | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
                facts.push(
                    if reasons.intersects(hot | starved) { "throttled" } else { "not throttled" }
                        .into(),
                );
                self.find(
                    reasons.intersects(hot),
                    format!("card {i} is throttled for its heat or its supply"),
                    "check its cooling and its power cables",
                );
                self.find(reasons.intersects(starved), format!("card {i} is throttled by its power limit"), "that is usual under full load; otherwise compare the limit with the default in nvidia-smi -q -d POWER");
            }
            if let Ok(others) = card.running_compute_processes_count() {
                let processes =
                    format!("{others} other process{}", if others == 1 { "" } else { "es" });
                facts.push(processes.clone());
                self.find(
                    others > 0,
                    format!("card {i} shares its time and memory with {processes}"),
                    "find them with nvidia-smi, or choose another card with --device cuda:N",
                );
            }
            self.fact(&format!("card {i}"), facts.join("; "));
        }
    }
}

fn cure_for_no_gpu(device: Device, has_kernels: bool) -> &'static str {
    let ordinal = if let Device::Cuda(ordinal) = device { ordinal } else { 0 };
    match Device::why_unavailable(ordinal) {
        _ if !has_kernels => {
            "training runs on the CPU. To use an NVIDIA GPU, install nvcc 12 or newer, set NVCC to it, and build again. The machine also needs the GPU's driver"
        }
        Some(GpuUnavailable::NoDriver) => {
            "training runs on the CPU. If the machine has an NVIDIA GPU, install its driver, or start the container with --gpus all"
        }
        Some(GpuUnavailable::OldDriver) => {
            "update the driver, or set NVCC to an nvcc no newer than it and build again"
        }
        Some(GpuUnavailable::OldCard) => "use a newer GPU, or --device cpu",
        _ => "check CUDA_VISIBLE_DEVICES and --device, and that nvidia-smi sees the GPU",
    }
}

impl fmt::Display for Checkup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in &self.facts {
            writeln!(f, "{name:<10} {}", value.as_str().unwrap_or_default())?;
        }
        let mut gap = "";
        for Finding { problem, cure } in &self.findings {
            write!(f, "{gap}\n! {problem}\n  Cure: {cure}")?;
            gap = "\n";
        }
        f.write_str(if self.findings.is_empty() { "\nNothing to fix" } else { "" })
    }
}
