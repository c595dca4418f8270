//! A small training framework with hand-written CUDA kernels, in which low precision is fast,
//! safe by default and exactly reproducible.
//!
//! The loop belongs to you, and names the precision once:
//!
//! ```
//! use halfstep::nn::{Layer, Linear, Module};
//! use halfstep::optim::{AdamW, Optimizer};
//! use halfstep::{Device, Precision, Tensor, ops};
//!
//! let device = Device::best();
//! let model = Linear::new(4, 1, device)?;
//! let mut optimizer =
//!     Optimizer::new(model.parameters(), AdamW::new(0.05)).precision(Precision::FP16);
//! let x = Tensor::randn(&[64, 4], device)?;
//! let y = x.sum(ops::keep(1))?;
//! let mut loss = f64::INFINITY;
//! for _ in 0..100 {
//!     let error = optimizer.autocast(|| ops::mse_loss(&model.forward(&x)?, &y))?;
//!     optimizer.backward(&error)?; // scales the loss
//!     loss = optimizer.step()?.loss; // checks, unscales, clips, and updates or skips
//! }
//! assert!(loss < 0.01);
//! # Ok::<(), halfstep::Error>(())
//! ```

#![warn(missing_docs, missing_debug_implementations)]

/// Gives a type that holds closures or handles a `Debug` which shows the named fields.
macro_rules! debug_with {
    ([$($generics:tt)*] $name:ident $(<$($argument:tt),*>)? $(, $field:ident)*) => {
        impl<$($generics)*> std::fmt::Debug for $name $(<$($argument),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field))*.finish_non_exhaustive()
            }
        }
    };
}

mod autograd;
mod base;
#[cfg(feature = "check")]
pub mod check;
pub mod checkpoint;
pub mod custom;
pub mod data;
mod device;
pub mod disk;
pub mod lab;
pub mod memory;
pub mod models;
pub mod nn;
pub mod ops;
pub mod optim;
pub mod ranks;
mod tensor;
#[cfg(feature = "text")]
pub mod text;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/scripts.md")]
#[doc = include_str!("../docs/custom-ops.md")]
#[doc = include_str!("../docs/precision.md")]
#[doc = include_str!("../docs/formats.md")]
#[doc = include_str!("../docs/instruments.md")]
#[doc = include_str!("../docs/lab.md")]
#[doc = include_str!("../docs/reports.md")]
#[doc = include_str!("../docs/long-runs.md")]
#[doc = include_str!("../docs/published.md")]
#[doc = include_str!("../docs/distributed.md")]
struct Guides;

pub use autograd::{Buffer, Parameter, gradcheck, offload, recompute};
pub use base::dtype::{DType, Element};
pub use base::error::{Error, Result};
pub use base::format::Format;
pub use base::precision::{Accumulator, LossScale, MomentBits, Part, Precision, Weights};
pub use base::rounding::Rounding;
pub use base::scaling::{Group, Scale, Scaling};
pub use device::{CudaLaunch, Device, GpuUnavailable, nvcc_version, set_threads, threads};
#[doc(no_inline)]
pub use half::{bf16, f16};
#[doc(no_inline)]
pub use ndarray;
pub use tensor::Tensor;
pub use tensor::context::{Phase, autocast, eval_mode, no_grad};
pub use tensor::observer::Launch;
pub use tensor::random::seed;
pub use tensor::record::record_launches;
