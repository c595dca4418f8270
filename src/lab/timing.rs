//! Timing a closure.

use std::fmt;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::roofline::Copier;
use crate::base::error::require;
use crate::device::Timestamp;
use crate::{DType, Device, Precision, Result, Tensor, autocast};

/// Timing goes on for this long, within these numbers of runs.
const PATIENCE: Duration = Duration::from_millis(300);
const RUNS: [usize; 2] = [5, 99];

/// How long some work takes.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The median.
    pub seconds: f64,
    /// The distance between the quartiles, as a share of the median.
    pub spread: f64,
    /// How many runs were timed.
    pub runs: usize,
}

/// Times the closures that `prepare` makes, by the device's own clock. One run warms up, and
/// before each of the others the caches are filled with other data.
///
/// ```
/// # use halfstep::{Device, Tensor, lab};
/// let x = Tensor::randn(&[64, 64], Device::Cpu)?;
/// let timing = lab::time(Device::Cpu, || Ok(|| x.matmul(&x)))?;
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn time<R, Work: FnOnce() -> Result<R>>(
    device: Device,
    mut prepare: impl FnMut() -> Result<Work>,
) -> Result<Timing> {
    let evictor = Copier::new(device, 1)?;
    prepare()?()?;
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < RUNS[0] || (times.len() < RUNS[1] && began.elapsed() < PATIENCE) {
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

/// ‖`got` − `want`‖ ÷ ‖`want`‖, computed in F64 on the CPU.
pub fn relative_error(got: &Tensor, want: &Tensor) -> Result<f64> {
    require!(got.shape() == want.shape(), "relative_error", "{got:?} is unlike {want:?}");
    let exact = |x: &Tensor| x.moved(Device::Cpu)?.cast(DType::F64);
    let (got, want) = (exact(got)?, exact(want)?);
    let distance = (got - &want)?.norm(..)?.item()?;
    Ok(if distance == 0.0 { 0.0 } else { distance / want.norm(..)?.item()? })
}

/// What [`against_fp32`] found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Race {
    /// The precision that raced.
    pub precision: Precision,
    /// Its time.
    pub timing: Timing,
    /// FP32's time.
    pub fp32: Timing,
    /// The [`relative_error`] of its result, from FP32's.
    pub error: f64,
}

/// [Times](time) `work` under [`autocast`] in `precision` and in FP32, and compares its results
/// from the same random draws.
pub fn against_fp32(precision: Precision, work: impl Fn() -> Result<Tensor>) -> Result<Race> {
    let position = crate::base::random::RngState::current();
    let run = |precision| position.replay(|| autocast(precision, &work)).map(|x| x.detach());
    let exact = run(Precision::FP32)?;
    let timing = |precision| time(exact.device(), || Ok(|| run(precision)));
    let error = relative_error(&run(precision)?, &exact)?;
    Ok(Race { precision, timing: timing(precision)?, fp32: timing(Precision::FP32)?, error })
}

impl Race {
    /// How many times as fast as FP32 the precision is.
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
        write!(f, "{precision}: {timing}; fp32: {fp32}; ")?;
        write!(f, "{:.2} times as fast, with an error of {error:.1e}", self.speed_up())
    }
}
