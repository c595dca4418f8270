//! Instruments for studying precision and speed.
//!
//! A [`Run`] shows what low precision did to training, and a [`Sweep`] compares runs.
//! [`diagnose()`] finds what a recipe harms, and tests cures for it. The functions
//! [`time`], [`against_fp32`] and [`profile`] tell how fast some work is and where its time goes.
//!
//! ```
//! use halfstep::nn::{Layer, Linear};
//! use halfstep::{Device, Precision, Tensor, lab};
//!
//! let layer = Linear::new(64, 64, Device::Cpu)?;
//! let x = Tensor::randn(&[32, 64], Device::Cpu)?;
//! let race = lab::against_fp32(Precision::BF16, || layer.forward(&x))?;
//! println!("{race}");
//! assert!(race.error < 0.01);
//!
//! let (_, profile) = lab::profile(&layer, || layer.forward(&x)?.gelu())?;
//! println!("{profile}");
//! assert_eq!(profile.kernels.len(), 2);
//! # Ok::<(), halfstep::Error>(())
//! ```

// Imports go one way: `run` uses `numerics`, `sweep` uses `run`, and `report` reads all three. A run
// or a sweep only calls `write_report` as it ends. `diagnose` uses `sweep`, and `perf` uses none of
// the others.
mod diagnose;
mod numerics;
mod paths;
mod perf;
mod report;
mod round_file;
mod run;
mod sweep;
mod wording;

pub use diagnose::results::{Cure, DiagnosisReport, ModuleHarm, PassHarm, Verdict};
pub use diagnose::{Diagnoser, diagnose};
pub use numerics::collector::tap;
pub use numerics::finding::{Fault, Finding};
pub use numerics::reading::{Histogram, Reading};
pub use perf::cublas::{cublas_matmul, cublas_version};
#[cfg(feature = "check")]
pub(crate) use perf::cublas_lt::cublas_fp8_matmul;
pub use perf::profile::{Peaks, Profile, Row, profile};
pub use perf::roofline::{Bound, Roofline};
pub use perf::timing::{Race, Timing, against_fp32, relative_error, time};
pub use round_file::{RoundedTensor, round_file};
pub use run::{Run, files::new_folder, outcome::Outcome};
pub use sweep::comparison::{Comparison, Variant};
pub use sweep::{Sweep, Trial, compare};

pub use crate::tensor::kernel_choice::with_portable_kernels;

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let middle = values.len().checked_sub(1)?;
    Some(f64::midpoint(values[middle / 2], values[values.len() / 2]))
}
