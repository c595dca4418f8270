//! What the precision experiments share.

use std::path::PathBuf;

use halfstep::Device;
use halfstep::lab::{self, Run, Sweep, Trial};

use crate::common::{self, Outcome};

pub struct Experiment {
    pub device: Device,
    /// The text file to train on, for the experiments that take one.
    pub path: Option<String>,
}

impl Experiment {
    pub fn from_flags() -> Outcome<Self> {
        if std::env::args().any(|word| word.starts_with("--precision")) {
            return Err("an experiment chooses its own precisions".into());
        }
        common::flags().map(|flags| Self { device: flags.device, path: flags.path })
    }
}

/// Runs a sweep in a new folder under `runs/NAME`, and prints its table. Whatever `train` returns
/// is dropped.
pub fn show<T>(
    name: &str,
    sweep: Sweep,
    mut train: impl FnMut(&Trial, &mut Run) -> halfstep::Result<T>,
) -> Outcome {
    let folder = lab::new_folder(PathBuf::from("runs").join(name))?;
    let table = sweep.in_folder(&folder).run(|trial, run| train(trial, run).map(drop))?;
    println!("\n{}\n{table}\nThe report is {}", table.title, folder.join("report.html").display());
    Ok(())
}
