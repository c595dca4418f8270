//! `halfstep doctor`: what this machine and this build can do, and what holds them back.

use bytesize::ByteSize;
use halfstep::{Device, Precision};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use serde::Serialize;
use serde_json::json;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

#[derive(Serialize)]
struct Finding {
    problem: String,
    cure: String,
}

#[derive(Default)]
struct Report {
    facts: Vec<(String, String)>,
    findings: Vec<Finding>,
}

impl Report {
    fn fact(&mut self, name: &str, value: impl ToString) {
        self.facts.push((name.into(), value.to_string()));
    }

    fn find(&mut self, holds: bool, problem: impl ToString, cure: impl ToString) {
        self.findings.extend(
            holds.then(|| Finding { problem: problem.to_string(), cure: cure.to_string() }),
        );
    }

    fn of_host(&mut self) {
        let kinds = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(kinds);
        self.fact("processor", system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()));
        let simd = Device::Cpu.kernels();
        self.fact("simd", simd.as_deref().unwrap_or("unknown"));
        if let Err(why) = &simd {
            self.find(true, why, "unset it");
        }
        let is_capped = std::env::var_os("HALFSTEP_SIMD").is_some_and(|level| !level.is_empty());
        self.find(
            is_capped && simd.as_ref().is_ok_and(|level| level != "avx512"),
            "HALFSTEP_SIMD caps the CPU's vector instructions",
            "unset it, unless bits must match another machine's",
        );
        self.find(
            !is_capped
                && cfg!(target_arch = "x86_64")
                && simd.is_ok_and(|level| level == "portable"),
            "this processor lacks AVX2 or FMA, so CPU kernels are slow",
            "in a virtual machine, pass the host's processor through",
        );

        let (all, allowed) =
            (system.cpus().len(), std::thread::available_parallelism().map_or(1, usize::from));
        self.fact("cores", format!("{allowed} of {all} allowed; {} threads", halfstep::threads()));
        self.find(
            allowed < all,
            format!("affinity or a container's quota allows {allowed} of the {all} cores"),
            "to train faster on the CPU, raise the quota (docker --cpus, Slurm's --cpus-per-task)",
        );
        self.find(
            halfstep::threads() > allowed,
            "there are more threads than cores, so they will wait for each other",
            "leave out --threads",
        );

        let [free, total] = [hardware::free_memory(), system.total_memory()].map(ByteSize);
        let cap =
            crate::cgroup::limit().map(|limit| ByteSize(limit.total)).filter(|&cap| cap < total);
        self.fact("memory", format!("{free} free of {}", cap.unwrap_or(total)));
        self.find(
            cap.is_some(),
            format!("the container or job allows {} of the machine's {total}", cap.unwrap_or(total)),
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

    fn of_gpu(&mut self, device: Device) {
        let built = halfstep::nvcc_version();
        self.fact(
            "build",
            built.as_ref().map_or("for the CPU only".into(), |(major, minor)| {
                format!("CUDA kernels from nvcc {major}.{minor}")
            }),
        );
        let opened = device.describe().and_then(|name| Ok((name, device.memory()?.limit)));
        let (name, free) = match opened {
            Ok(opened) => opened,
            Err(why) => {
                self.fact("gpu", "none that can be used");
                let cure = match why {
                    halfstep::Error::Setting(_) => "unset it",
                    _ => cure_for_no_gpu(&why.to_string(), built.is_ok()),
                };
                return self.find(true, why, cure);
            }
        };
        self.fact("gpu", format!("{name}; {} free for tensors", ByteSize(free as u64)));
        if let Err(why) = device.require(Precision::BF16) {
            self.find(true, why, "fp16 is the default here, with a dynamic loss scale");
        }
        let kernels = device.kernels().unwrap_or_default();
        self.find(
            name.contains("sm_90,") && kernels != "hopper",
            format!("HALFSTEP_KERNELS={kernels} leaves out Hopper's fastest kernels"),
            "unset it, unless they failed their trial",
        );
    }

    /// NVML numbers cards by their place on the bus, and sees those that CUDA hides. So all are listed.
    fn of_cards(&mut self) {
        let Ok(nvml) = Nvml::init() else {
            return self.fact(
                "nvml",
                "not found, so nothing is known of MIG, PCIe, throttling or other users",
            );
        };
        for (i, card) in (0..nvml.device_count().unwrap_or(0))
            .filter_map(|i| Some((i, nvml.device_by_index(i).ok()?)))
        {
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
                facts.push(format!("{others} other processes"));
                self.find(others > 0, format!("{others} other processes compute on card {i}, and share its time and memory"), "find them with nvidia-smi, or choose another card with --device cuda:N");
            }
            self.fact(&format!("card {i}"), facts.join("; "));
        }
    }
}

fn cure_for_no_gpu(why: &str, has_kernels: bool) -> &'static str {
    if why.contains("no NVIDIA driver") {
        "training runs on the CPU. If the machine has an NVIDIA GPU, install its driver, or start the container with --gpus all"
    } else if !has_kernels {
        "install nvcc 12 or newer, set NVCC to it, and build again"
    } else if why.contains("the driver supports") {
        "update the driver, or set NVCC to an nvcc no newer than it and build again"
    } else if why.contains("compute capability") {
        "use a newer GPU, or --device cpu"
    } else {
        "check CUDA_VISIBLE_DEVICES and --device, and that nvidia-smi sees the GPU"
    }
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let asked = flags.hardware.choose().map_err(Failure::Input)?;
    let mut report = Report::default();
    report.fact("halfstep", env!("CARGO_PKG_VERSION"));
    report.of_host();
    if asked != Some(Device::Cpu) {
        // Before this process becomes one of a card's users.
        report.of_cards();
        report.of_gpu(asked.unwrap_or(Device::Cuda(0)));
    }
    if flags.json {
        let facts = serde_json::Value::from_iter(report.facts);
        show!("{:#}", json!({ "facts": facts, "findings": report.findings }));
        return Ok(());
    }
    report.facts.iter().for_each(|(name, value)| show!("{name:<10} {value}"));
    for Finding { problem, cure } in &report.findings {
        show!("\n! {problem}\n  Cure: {cure}");
    }
    if report.findings.is_empty() {
        show!("\nNothing to fix");
    }
    Ok(())
}
