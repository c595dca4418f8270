//! Instruments. A [`Run`] shows what low precision did to training, and a [`Sweep`] compares runs.
//! The rest tell how fast some work is, against FP32 and the hardware, and where its time goes.
//!
//! ```
//! use halfstep::nn::{Layer, Linear};
//! use halfstep::{Device, Precision, Tensor, lab};
//!
//! let (layer, x) = (Linear::new(64, 64, Device::Cpu)?, Tensor::randn(&[32, 64], Device::Cpu)?);
//! let race = lab::against_fp32(Precision::BF16, || layer.forward(&x))?;
//! println!("{race}");
//! assert!(race.error < 0.01);
//!
//! let (_, profile) = lab::profile(&layer, || layer.forward(&x)?.gelu())?;
//! println!("{profile}");
//! assert_eq!(profile.kernels.len(), 2);
//! # Ok::<(), halfstep::Error>(())
//! ```

mod anomaly;
mod collector;
mod comparison;
mod cublas;
mod curve;
mod diagnosis;
mod files;
mod finding;
mod finished;
mod outcome;
mod paths;
mod profile;
mod reading;
mod replay;
mod report;
mod roofline;
mod run;
mod stored;
mod straggler;
mod sweep;
mod tensorboard;
mod timing;
mod trace;
mod verdict;
mod watcher;

pub use comparison::{Comparison, Variant};
pub use cublas::{cublas_matmul, cublas_version};
pub use files::new_folder;
pub use finding::{Fault, Finding};
pub use outcome::Outcome;
pub use profile::{Peaks, Profile, Row, profile};
pub use reading::{Histogram, Reading};
pub use roofline::{Bound, Roofline};
pub use run::Run;
pub use sweep::{Sweep, Trial, compare};
pub use timing::{Race, Timing, against_fp32, relative_error, time};

pub use crate::tensor::kernel_choice::with_portable_kernels;
pub use collector::tap;
