//! A stand-in CUDA driver that interprets PTX, more strictly than a GPU runs it.
//!
//! Loaded as `libcuda.so`, it runs an unchanged program. [`Device`] is the same machine behind a
//! Rust interface. The manual is `docs/simulator.md`.
//!
//! A module goes from `image` (the fatbin) through `ptx` (syntax) and `decode` (a closure per
//! instruction) to `exec` (warps, blocks and memories).

mod decode;
mod device;
mod driver;
mod error;
mod exec;
mod format;
mod fp8;
mod gpu;
mod image;
mod log;
mod ptx;
mod tensor_core;
mod tensor_map;

pub use device::{CaptureMode, Device, Event, Function, Graph, GraphExec, Module, Stream};
pub use error::{Error, Result, Status};
pub use exec::Shape;
pub use gpu::Gpu;
pub use log::Log;
pub use tensor_core::Rule;
pub use tensor_map::TensorMap;
