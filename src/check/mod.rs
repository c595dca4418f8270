//! Whether this build is right and fast on this machine. This module needs the feature `check`.
//!
//! - [`op`] checks an op's kernels against a plain F64 reference, as `halfstep check` does.
//! - [`bench`](mod@bench) times the kernels, as `halfstep bench` does.
//! - [`Checkup`] says what holds the machine back, as `halfstep doctor` does.
//!
//! ```
//! use halfstep::{Device, check};
//!
//! assert!(check::ops().contains(&"rotary"));
//! let outcome = check::op("rotary", Device::Cpu)?;
//! assert!(outcome.failures.is_empty() && outcome.worst <= 1.0);
//! # Ok::<(), halfstep::Error>(())
//! ```

pub mod bench;
mod cgroup;
mod differentiable;
mod doctor;
mod exact;
mod fp8;
mod launch_log;
mod machine;
mod muon;
mod optimizer;
mod reference;
mod rounding;
mod scaled;
mod table;

use std::collections::HashSet;

use anyhow::Result;
pub use doctor::Checkup;
pub use machine::Machine;
use serde::{Deserialize, Serialize};

use crate::{Device, Element, Error, Tensor};

/// One case of an op. Its check returns the largest error, as a fraction of that error's tolerance.
struct Row {
    op: &'static str,
    check: Box<dyn Fn(Device) -> Result<f64>>,
}

impl Row {
    fn new(op: &'static str, check: impl Fn(Device) -> Result<f64> + 'static) -> Self {
        Self { op, check: Box::new(check) }
    }

    /// Makes a row whose check allows no error at all.
    fn exact(op: &'static str, check: impl Fn(Device) -> Result<()> + 'static) -> Self {
        Self::new(op, move |device| check(device).map(|()| 0.0))
    }
}

/// Makes a tensor of rank 1.
fn vector(values: &[impl Element], device: Device) -> crate::Result<Tensor> {
    Tensor::from_slice(values, &[values.len()], device)
}

/// How the cases of one op turned out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The op's name.
    pub op: String,
    /// The number of cases that ran.
    pub cases: usize,
    /// The largest error among the cases that passed, as a fraction of its tolerance.
    pub worst: f64,
    /// What was wrong in each case that failed.
    pub failures: Vec<String>,
}

/// Lists the names that [`op`] takes, each once.
///
/// ```
/// let ops = halfstep::check::ops();
/// assert_eq!(ops.iter().filter(|&&op| op == "grouped_linear").count(), 1);
/// ```
pub fn ops() -> Vec<&'static str> {
    let mut seen = HashSet::new();
    table::rows().iter().map(|row| row.op).filter(|&op| seen.insert(op)).collect()
}

/// Checks the values and the gradients of one op on a device, in every format and on views.
///
/// A wrong result is recorded in the outcome, and only an unknown name is an error. The checks
/// [seed](crate::seed) this thread's random stream.
pub fn op(name: &str, device: Device) -> crate::Result<Outcome> {
    let mut outcome = Outcome { op: name.into(), ..Outcome::default() };
    let kernels = device.kernels().ok();
    for row in table::rows().iter().filter(|row| row.op == name) {
        outcome.cases += 1;
        match launch_log::outcome(device, (row.check)(device)) {
            Ok(share) => outcome.worst = outcome.worst.max(share),
            Err(error) => outcome.failures.push(format!("{error:#}")),
        }
    }
    if outcome.cases == 0 {
        let known = ops().join(", ");
        return Err(Error::Setting(format!("there is no op {name:?}; choose from {known}")));
    } else if device.kernels().ok() != kernels {
        outcome.failures.push("a Hopper kernel did not pass its trial".into());
    }
    Ok(outcome)
}
