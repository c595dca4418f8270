//! `halfstep profile`: where the time and the memory of a training step go.

use anyhow::{Result, ensure};
use halfstep::check::Machine;
use halfstep::optim::Captured;
use halfstep::{CudaLaunch, Device, lab};
use serde::Serialize;
use serde_json::json;

use crate::folder::{Folder, TRACE};
use crate::streams::{plural, show_as};
use crate::train::{self, Plan, TrainState};
use crate::{Failure, hardware};

/// The steps that run first, to fill the pool and create the optimizer's moments.
const WARM_UP: u32 = 2;
/// The most steps that are profiled.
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
    flags.train.resume = false;
    flags.train.reader.is_estimate = true;
    if flags.dry_run {
        return Ok(list(flags)?);
    }
    // The roofline is measured first, so that its buffers do not count against the model's memory.
    lab::Roofline::of(flags.train.hardware.open()?)?;
    let mut state = TrainState::new(Plan::new(flags.train)?)?;
    let folder = Folder::create(state.plan.flags.out.clone())?;
    measure(&mut state, &folder, flags.json).map_err(|error| train::before_any_step(folder, error))
}

fn measure(state: &mut TrainState, folder: &Folder, as_json: bool) -> Result<()> {
    let TrainState { plan: Plan { flags, batches, .. }, model, optimizer, .. } = state;
    let mut captured = Captured::new(flags.loss(&**model));
    let mut ahead = batches.prefetch_packed(0..(WARM_UP + STEPS).into(), model.device())?;
    let mut step =
        |_| captured.step(optimizer, &ahead.next().expect("as many as the steps")?).map(drop);
    // These steps are recorded too, which keeps a CUDA graph from being made and holding memory.
    halfstep::record_launches(|| (0..WARM_UP).try_for_each(&mut step))?;
    let steps = flags.steps().min(STEPS);
    let ((), profile) = lab::profile(&**model, || (WARM_UP..WARM_UP + steps).try_for_each(step))?;

    let figures = json!({ "steps": steps, "settings": flags, "profile": profile });
    let report = hardware::described(figures, model.device())?;
    let trace = folder.path.join(TRACE);
    profile.write_trace(&trace)?;
    folder.write_summary(report.clone())?;
    let machine = Machine::of(model.device())?;
    let steps = format!("{} in {}", plural(steps, "step"), flags.precision());
    show_as(as_json, report, format!("{machine}\n{steps}, with no CUDA graph\n\n{profile}"));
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
    let plan = Plan::new(flags.train)?;
    let device = plan.device;
    ensure!(device != Device::Cpu, "--dry-run lists CUDA launches, so it needs --device cuda");
    let mut kernels = Vec::new();
    for op in plan.launches()? {
        let listed = |launch| Listed { launch, op: op.name, phase: op.phase.to_string() };
        kernels.extend(op.cuda.into_iter().map(listed));
    }
    let bytes: usize = kernels.iter().map(|kernel| kernel.launch.bytes).sum();
    let flops: usize = kernels.iter().map(|kernel| kernel.launch.flops).sum();
    let launches = kernels.len();
    let figures =
        json!({ "launches": launches, "bytes": bytes, "flops": flops, "kernels": kernels });
    let totals = format!(
        "{launches} launches, {:.3} GB, {:.1} GFLOP",
        bytes as f64 / 1e9,
        flops as f64 / 1e9
    );
    let text = format!("{}\n\n{}\n\n{totals}", Machine::of(device)?, table(&kernels));
    show_as(flags.json, hardware::described(figures, device)?, text);
    Ok(())
}

/// Formats the launches as a table. Equal launches share a row, in the place of the first of them.
fn table(kernels: &[Listed]) -> String {
    let width = kernels.iter().map(|kernel| kernel.launch.name.len()).max().unwrap_or(0);
    let mut rows = Vec::<(String, usize)>::new();
    for Listed { launch, phase, .. } in kernels {
        let CudaLaunch { name, blocks, .. } = launch;
        let megabytes = launch.bytes as f64 / 1e6;
        let gigaflops = launch.flops as f64 / 1e9;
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
