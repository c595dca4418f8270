//! The library's behaviour, through its public API, on the CPU and on a GPU if there is one.
//! Many tests restate a fault that another framework shipped.

mod attention;
mod attention_layers;
mod autograd;
mod captured;
#[cfg(feature = "cli")]
mod chat;
#[cfg(feature = "cli")]
#[path = "../chats.rs"]
mod chats;
mod context;
mod convolutions;
mod copies;
mod custom;
mod decoding;
mod device;
#[path = "../devices.rs"]
mod devices;
mod diagnose;
mod diagnosis;
mod ergonomics;
mod experts;
mod expressions;
mod families;
mod formats;
mod fp8;
mod functions;
mod fused;
#[cfg(feature = "cli")]
mod gpu_conv;
mod indexing;
mod lab;
mod long_runs;
mod losses;
mod model;
mod modules;
mod moments;
mod muon;
mod ops;
mod optimizer;
#[cfg(feature = "cli")]
mod packed_records;
mod packed_weights;
mod packing;
mod padding;
mod ported;
mod published;
#[cfg(feature = "mpi")]
mod ranks;
mod recipes;
mod recompute;
#[cfg(feature = "cli")]
mod records;
mod report;
mod report_files;
mod rotary;
mod rows;
mod safe_defaults;
mod saving;
mod scaled;
mod second_order;
mod state_dict;
#[cfg(feature = "cli")]
mod text;
mod watcher;

use std::io::Write;

use devices::on_each_device;
use halfstep::{DType, Device, Parameter, Result, Tensor};

fn tensor(values: &[f32], shape: &[usize], device: Device) -> Tensor {
    Tensor::from_slice(values, shape, device).unwrap()
}

fn half(values: &[f32], shape: &[usize], device: Device) -> Tensor {
    tensor(values, shape, device).to_dtype(DType::F16).unwrap()
}

fn ids(values: &[i64], shape: &[usize], device: Device) -> Tensor {
    Tensor::from_slice(values, shape, device).unwrap()
}

fn parameter(values: &[f32], shape: &[usize], device: Device) -> Parameter {
    Parameter::new(&tensor(values, shape, device)).unwrap()
}

fn values(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

/// The gradient of the sum of `y`.
fn gradient(y: &Tensor, x: &Tensor) -> Vec<f32> {
    values(&y.sum(..).unwrap().gradients(&[x]).unwrap()[0])
}

/// The expected values are given to four decimal places.
#[track_caller]
fn assert_near(got: &[f32], want: &[f32]) {
    approx::assert_abs_diff_eq!(got, want, epsilon = 1e-4);
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
