//! `halfstep profile`: where the time and the memory of a training step go.

use anyhow::Result;
use halfstep::lab;
use halfstep::optim::Captured;
use serde_json::json;

use crate::train::{self, Folder, Setup};
use crate::{Failure, hardware};

/// Steps that fill the pool and make the moments, and the most that are then profiled.
const WARM_UP: u32 = 2;
const STEPS: u32 = 5;

#[derive(clap::Args)]
#[command(mut_arg("steps", |flag| flag.help("Steps to profile, up to 5").hide_default_value(true)))]
#[command(mut_args = train::hiding(&["eval_every", "sample", "watch", "tensorboard", "resume", "checkpoint_every"]))]
pub struct Flags {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub train: train::Flags,
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    hardware::measure(&flags.train.hardware).map_err(Failure::Input)?;
    flags.train.resume = false;
    let mut setup = Setup::new(flags.train).map_err(Failure::Input)?;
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
    let steps = flags.steps.min(STEPS);
    let ((), profile) = lab::profile(&**model, || (WARM_UP..WARM_UP + steps).try_for_each(step))?;

    let mut report = hardware::description(model.device())?;
    (report["steps"], report["settings"], report["profile"]) =
        (json!(steps), json!(flags), json!(profile));
    let trace = folder.path.join(train::TRACE);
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
