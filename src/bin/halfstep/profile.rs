//! `halfstep profile`: where the time and the memory of a training step go.

use anyhow::{Result, ensure};
use halfstep::optim::Captured;
use halfstep::{CudaLaunch, Device, lab};
use serde::Serialize;
use serde_json::json;

use crate::folder::{Folder, TRACE};
use crate::train::{self, Plan, Setup};
use crate::{Failure, hardware};

/// Steps that fill the pool and make the moments, and the most that are then profiled.
const WARM_UP: u32 = 2;
const STEPS: u32 = 5;

#[derive(clap::Args)]
#[command(mut_arg("steps", |flag| flag.help("Steps to profile, up to 5")))]
#[command(mut_args = train::hiding(&["eval_every", "sample", "watch", "tensorboard", "resume", "checkpoint_every"]))]
pub struct Flags {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// List the CUDA launches of one warm step, without running them
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pub train: train::Flags,
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    (flags.train.resume, flags.train.reading.is_estimate) = (false, true);
    if flags.dry_run {
        return list(flags).map_err(Failure::Input);
    }
    hardware::measure(&flags.train.hardware).map_err(Failure::Input)?;
    let mut setup = Plan::new(flags.train).and_then(Setup::new).map_err(Failure::Input)?;
    let folder = Folder::create(setup.flags.out.clone()).map_err(Failure::Input)?;
    measure(&mut setup, &folder, flags.json).map_err(|error| train::before_any_step(folder, error))
}

fn measure(setup: &mut Setup, folder: &Folder, as_json: bool) -> Result<()> {
    let Setup { flags, model, optimizer, batches, .. } = setup;
    let mut captured = Captured::new(train::loss(&**model, flags));
    let mut ahead = batches.from(0..WARM_UP + STEPS, model.device())?;
    let mut step =
        |_| captured.step(optimizer, &ahead.next().expect("as many as the steps")?).map(drop);
    // Observed too, so that no graph holds memory.
    halfstep::record_launches(|| (0..WARM_UP).try_for_each(&mut step))?;
    let steps = flags.steps().min(STEPS);
    let ((), profile) = lab::profile(&**model, || (WARM_UP..WARM_UP + steps).try_for_each(step))?;

    let mut report = hardware::description(model.device())?;
    (report["steps"], report["settings"], report["profile"]) =
        (json!(steps), json!(flags), json!(profile));
    let trace = folder.path.join(TRACE);
    profile.write_trace(&trace)?;
    folder.summarise(report.clone())?;
    if as_json {
        show!("{report:#}");
    } else {
        show!(
            "{}\n{steps} steps in {}, with no CUDA graph\n\n{profile}",
            hardware::summary(&report),
            flags.precision()
        );
    }
    say!("Open {} at https://ui.perfetto.dev", trace.display());
    Ok(())
}

/// A CUDA launch, with the op and the phase that it belongs to.
#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    launch: CudaLaunch,
    op: &'static str,
    phase: String,
}

/// Prints the CUDA launches of one warm step.
fn list(mut flags: Flags) -> Result<()> {
    flags.train.out = None;
    let (device, launches) = Plan::new(flags.train)?.launches()?;
    ensure!(device != Device::Cpu, "--dry-run lists CUDA launches, so it needs --device cuda");
    let mut kernels = Vec::new();
    for op in launches {
        let listed = |launch| Listed { launch, op: op.name, phase: op.phase.to_string() };
        kernels.extend(op.cuda.into_iter().map(listed));
    }
    let bytes: usize = kernels.iter().map(|kernel| kernel.launch.bytes).sum();
    let flops: usize = kernels.iter().map(|kernel| kernel.launch.flops).sum();
    let mut report = hardware::description(device)?;
    if flags.json {
        report["launches"] = json!(kernels.len());
        report["bytes"] = json!(bytes);
        report["flops"] = json!(flops);
        report["kernels"] = json!(kernels);
        show!("{report:#}");
    } else {
        show!("{}\n\n{}", hardware::summary(&report), table(&kernels));
        let (gigabytes, gigaflops) = (bytes as f64 / 1e9, flops as f64 / 1e9);
        show!("\n{} launches, {gigabytes:.3} GB, {gigaflops:.1} GFLOP", kernels.len());
    }
    Ok(())
}

/// Launches that are alike share a row, which stands where the first of them came.
fn table(kernels: &[Listed]) -> String {
    let width = kernels.iter().map(|kernel| kernel.launch.name.len()).max().unwrap_or(0);
    let mut rows = Vec::<(String, usize)>::new();
    for Listed { launch, phase, .. } in kernels {
        let CudaLaunch { name, blocks, .. } = launch;
        let (megabytes, gigaflops) = (launch.bytes as f64 / 1e6, launch.flops as f64 / 1e9);
        let text =
            format!("{phase:<9} {name:<width$} {blocks:>8} {megabytes:>10.2} {gigaflops:>11.2}");
        match rows.iter_mut().find(|(known, _)| *known == text) {
            Some((_, count)) => *count += 1,
            None => rows.push((text, 1)),
        }
    }
    let heading =
        format!("phase     {:<width$}   blocks    MB each  GFLOP each  launches", "kernel");
    rows.iter().fold(heading, |table, (text, count)| format!("{table}\n{text} {count:>9}"))
}
