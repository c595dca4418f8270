//! Measuring speed: timing a closure, profiling its kernels, and finding a device's peak rates.

pub mod cublas;
#[cfg(feature = "check")]
pub mod cublas_lt;
pub mod profile;
pub mod roofline;
pub mod timing;
