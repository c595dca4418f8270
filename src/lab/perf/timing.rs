//! Timing a closure, alone or against FP32.

use std::fmt;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::roofline::Copier;
use crate::base::error::require;
use crate::device::Timestamp;
use crate::lab::wording::significant;
use crate::{DType, Device, Precision, Result, Tensor, autocast};

/// Work is repeated for this long, but no fewer than `LEAST_RUNS` times and no more than `MOST_RUNS`.
const TIME_BUDGET: Duration = Duration::from_millis(300);
const LEAST_RUNS: usize = 5;
const MOST_RUNS: usize = 99;

/// How long some work takes.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The median time of a run.
    pub seconds: f64,
    /// The distance between the quartiles, as a share of the median.
    pub spread: f64,
    /// How many runs were timed.
    pub runs: usize,
}

/// Times some work by the device's own clock.
///
/// Before each run, `prepare` makes the closure to time, so that setting it up is not counted. The
/// first run is a warm-up. Before each later run, the caches are filled with other data.
///
/// ```
/// use halfstep::{Device, Tensor, lab};
///
/// let x = Tensor::randn(&[64, 64], Device::Cpu)?;
/// let timing = lab::time(Device::Cpu, || Ok(|| x.matmul(&x)))?;
/// assert!(timing.runs >= 5 && timing.seconds > 0.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn time<R, Work: FnOnce() -> Result<R>>(
    device: Device,
    mut prepare: impl FnMut() -> Result<Work>,
) -> Result<Timing> {
    let evictor = Copier::new(device, 1)?;
    prepare()?()?;
    let began = Instant::now();
    let mut times = Vec::new();
    while times.len() < LEAST_RUNS || (times.len() < MOST_RUNS && began.elapsed() < TIME_BUDGET) {
        let work = prepare()?;
        evictor.run()?;
        let before = Timestamp::now(device)?;
        let _result = work()?;
        times.push(Timestamp::now(device)?.since(&before)?);
    }
    times.sort_by(f64::total_cmp);
    let [low, seconds, high] = [1, 2, 3].map(|quarter| times[times.len() * quarter / 4]);
    Ok(Timing { seconds, spread: (high - low) / seconds, runs: times.len() })
}

/// Returns ‖`got` − `want`‖ ÷ ‖`want`‖, computed in F64 on the CPU.
pub fn relative_error(got: &Tensor, want: &Tensor) -> Result<f64> {
    require!(got.shape() == want.shape(), "relative_error", "{got:?} and {want:?} differ in shape");
    let exact = |x: &Tensor| x.moved(Device::Cpu)?.cast(DType::F64);
    let got = exact(got)?;
    let want = exact(want)?;
    let distance = (got - &want)?.norm(..)?.item()?;
    Ok(if distance == 0.0 { 0.0 } else { distance / want.norm(..)?.item()? })
}

/// What [`against_fp32`] found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Race {
    /// The precision that was compared with FP32.
    pub precision: Precision,
    /// The time in that precision.
    pub timing: Timing,
    /// The time in FP32.
    pub fp32: Timing,
    /// The [`relative_error`] of the result against FP32's.
    pub error: f64,
}

/// [Times](time) `work` under [`autocast`] in `precision` and in FP32, and compares the two
/// results. Both get the same random draws, so dropout adds nothing to the error.
///
/// ```
/// use halfstep::{Device, Precision, Tensor, lab};
///
/// let x = Tensor::randn(&[64, 64], Device::Cpu)?;
/// let race = lab::against_fp32(Precision::BF16, || x.matmul(&x))?;
/// println!("BF16 is {:.2} times as fast.", race.speed_up());
/// assert!(race.error > 0.0 && race.error < 0.01);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn against_fp32(precision: Precision, work: impl Fn() -> Result<Tensor>) -> Result<Race> {
    let rng = crate::base::random::RngState::current();
    let run = |precision| rng.replay(|| autocast(precision, &work)).map(|x| x.detach());
    let exact = run(Precision::FP32)?;
    let timing = |precision| time(exact.device(), || Ok(|| run(precision)));
    let error = relative_error(&run(precision)?, &exact)?;
    Ok(Race { precision, timing: timing(precision)?, fp32: timing(Precision::FP32)?, error })
}

impl Race {
    /// Returns how many times as fast as FP32 the precision is.
    pub fn speed_up(&self) -> f64 {
        self.fp32.seconds / self.timing.seconds
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} ms ± {:.0}%", self.seconds * 1e3, self.spread * 50.0)
    }
}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { precision, timing, fp32, error } = self;
        let error = significant(*error, 2);
        write!(
            f,
            "{precision}: {timing}; fp32: {fp32}; {:.2} times as fast, with an error of {error}",
            self.speed_up()
        )
    }
}
