//! The C interface of launches, plain or with attributes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use super::{Out, in_context, put};
use crate::{Device, Function, Result, Shape, Status, Stream};

/// A `CUlaunchConfig`.
#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Stream,
    attributes: *const Attribute,
    attribute_count: u32,
}

/// A `CUlaunchAttribute`. The `id` says how much of the value is set.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: MaybeUninit<u32>,
    value: [MaybeUninit<u32>; 16],
}

impl Config {
    /// # Safety
    /// `attributes` must point to `attribute_count` of them, each with the value that its `id` calls for.
    unsafe fn shape(&self) -> Result<Shape> {
        const IGNORE: u32 = 0;
        const CLUSTER_DIMENSION: u32 = 4;
        const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
        let mut shape = Shape::new(self.grid, self.block, self.shared);
        for index in 0..self.attribute_count as usize {
            // SAFETY: the index is in range.
            let Attribute { id, value, .. } = unsafe { &*self.attributes.add(index) };
            // SAFETY: only the words that `id` calls for are read.
            let word = |at: usize| unsafe { value[at].assume_init() };
            match *id {
                IGNORE => {}
                CLUSTER_DIMENSION => shape.cluster = [0, 1, 2].map(word),
                PROGRAMMATIC_STREAM_SERIALIZATION => shape.starts_early = word(0) != 0,
                _ => {
                    let report = format!("launch attribute {id} is not simulated");
                    return Err(Status::NotSupported.because(report));
                }
            }
        }
        Ok(shape)
    }
}

fn required(config: Option<&Config>) -> Result<&Config> {
    config
        .ok_or_else(|| Status::InvalidValue.because("a null pointer for a launch's configuration"))
}

/// # Safety
/// `arguments` must hold a pointer for each parameter, to a value of its size.
unsafe fn launch(
    device: &mut Device,
    stream: Stream,
    function: Function,
    shape: Shape,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Result<()> {
    let sizes = device.parameter_sizes(function)?;
    if !extra.is_null() || arguments.is_null() && !sizes.is_empty() {
        return Err(Status::InvalidValue.because("arguments must come through kernelParams"));
    }
    // SAFETY: the caller promises these pointers.
    let argument = |(index, size)| unsafe { slice::from_raw_parts(*arguments.add(index), size) };
    let arguments: Vec<_> = sizes.into_iter().enumerate().map(argument).collect();
    device.launch(stream, function, shape, &arguments)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared: u32,
    stream: Stream,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    let shape = Shape::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared);
    // SAFETY: the driver's contract is that of `launch`.
    in_context(|device| unsafe { launch(device, stream, function, shape, arguments, extra) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&Config>,
    function: Function,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    in_context(|device| {
        let config = required(config)?;
        // SAFETY: the driver's contract is that of `shape` and `launch`.
        unsafe { launch(device, config.stream, function, config.shape()?, arguments, extra) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuOccupancyMaxActiveClusters(
    clusters: Out<u32>,
    function: Function,
    config: Option<&Config>,
) -> Status {
    in_context(|device| {
        // SAFETY: the driver's contract is that of `shape`.
        let shape = unsafe { required(config)?.shape()? };
        put(clusters, device.max_active_clusters(function, shape)?)
    })
}
