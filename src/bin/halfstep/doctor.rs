//! `halfstep doctor`: what this machine and this build can do, and what holds them back.

use halfstep::Device;
use halfstep::check::Checkup;

use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.choose()?;
    let checkup = Checkup::of(device.unwrap_or(Device::Cuda(0)));
    crate::streams::show_as(flags.json, &checkup, &checkup);
    Ok(())
}
