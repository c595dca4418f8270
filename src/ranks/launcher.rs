//! The environment variables that a launcher sets, and those by which a user configures the ranks.

use std::time::Duration;

use crate::{Error, Result};

/// The variables in which MPICH, Open MPI and `srun` give the number of ranks. `SLURM_NTASKS` is
/// not among them, because the single process of a batch script has it too.
const SIZE_VARIABLES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|x| !x.is_empty())
}

/// The evidence that a launcher started this process as one of several.
#[derive(Clone, Copy)]
pub struct Launch {
    /// The environment variable that shows it.
    variable: &'static str,
    /// The number of ranks, if that variable gives it.
    pub size: Option<usize>,
}

/// Looks for a launcher's variables. A size of 1 may be inherited from an outer launcher, so it
/// does not hide the variables of another one.
pub fn detect() -> Option<Launch> {
    let size = |name| variable(name)?.parse::<usize>().ok();
    let largest = SIZE_VARIABLES.into_iter().rev().max_by_key(|name| size(name))?;
    if size(largest) > Some(1) {
        return Some(Launch { variable: largest, size: size(largest) });
    }
    // PMI_PORT and PMIX_RANK show a launcher but give no size. Open MPI and `srun` set PMIX_RANK
    // even for a single rank, so it counts only if neither of them has given a size.
    let has_size = SIZE_VARIABLES[1..].iter().any(|name| size(name).is_some());
    let mut candidates = ["PMI_PORT"].into_iter().chain((!has_size).then_some("PMIX_RANK"));
    Some(Launch { variable: candidates.find(|name| variable(name).is_some())?, size: None })
}

impl Launch {
    /// Makes the error of a process that cannot reach the others. `problem` has the reason and the
    /// cure.
    pub fn error(self, problem: &str) -> Error {
        let variable = self.variable;
        let size = self.size.map_or("several".into(), |size| size.to_string());
        Error::Setting(format!(
            "{variable} says that the launcher started {size} ranks, but {problem}. To run as one \
             process, as in a shell from srun --pty, unset {variable}"
        ))
    }
}

/// The setting `HALFSTEP_NCCL`.
#[derive(PartialEq)]
pub enum NcclMode {
    IfAvailable,
    Require,
    Off,
}

impl NcclMode {
    pub fn read() -> Result<Self> {
        match variable("HALFSTEP_NCCL").as_deref() {
            None => Ok(Self::IfAvailable),
            Some("require") => Ok(Self::Require),
            Some("off") => Ok(Self::Off),
            Some(other) => {
                Err(Error::Setting(format!("HALFSTEP_NCCL is {other:?}, not require or off")))
            }
        }
    }
}

/// Reads `HALFSTEP_TIMEOUT`, which is how long a rank waits for the others.
pub fn timeout() -> Result<Duration> {
    let Some(text) = variable("HALFSTEP_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.parse().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::Setting(format!("HALFSTEP_TIMEOUT is {text:?}, not a number of seconds above 0"))
    })
}
