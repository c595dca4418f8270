//! Instruments: how fast some work is, against FP32 and the hardware, and where its time goes.
//!
//! ```
//! use halfstep::nn::{Layer, Linear};
//! use halfstep::{Device, Precision, Tensor, lab};
//!
//! let (layer, x) = (Linear::new(64, 64, Device::Cpu)?, Tensor::randn(&[32, 64], Device::Cpu)?);
//! let race = lab::against_fp32(Precision::Bf16, || layer.forward(&x))?;
//! println!("{race}");
//! assert!(race.error < 0.01);
//!
//! let (_, profile) = lab::profile(&layer, || layer.forward(&x)?.gelu())?;
//! println!("{profile}");
//! assert_eq!(profile.kernels.len(), 2);
//! # Ok::<(), halfstep::Error>(())
//! ```

mod cublas;
mod profile;
mod roofline;
mod timing;
mod trace;

pub use cublas::{cublas_matmul, cublas_version};
pub use profile::{Peaks, Profile, Row, profile};
pub use roofline::{Bound, Roofline};
pub use timing::{Race, Timing, against_fp32, relative_error, time};
