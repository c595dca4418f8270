//! The C interface of `libcuda.so`, over one [`Device`].
//!
//! Each function is sound under the contract that NVIDIA documents for it. Out-pointers are taken
//! as optional references, which have the same layout.
#![allow(non_snake_case)]

mod cublas;
mod cublas_lt;
mod event;
mod graph;
mod launch;
mod nccl;
mod nvml;
mod tensor_map;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fs::File;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::{LazyLock, Mutex};

use crate::image::{FATBIN_HEADER, FATBIN_MAGIC, fatbin_size};
use crate::{Device, Function, Gpu, Module, Result, Status, Stream};

/// The handle of the only context, the primary one.
const CONTEXT: usize = 0xC0DA;

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

struct Driver {
    initialized: bool,
    retains: usize,
    /// Of the card whose context is retained.
    ordinal: i32,
    /// In exclusive-process mode, the lock that the context holds.
    claim: Option<File>,
    device: Device,
}

static DRIVER: LazyLock<Result<Mutex<Driver>>> = LazyLock::new(|| {
    let device = Device::new(Gpu::from_env()?);
    Ok(Mutex::new(Driver { initialized: false, retains: 0, ordinal: 0, claim: None, device }))
});

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn put<T>(out: Out<T>, value: T) -> Result<()> {
    out.ok_or_else(|| Status::InvalidValue.because("a null pointer for a result"))?.write(value);
    Ok(())
}

fn with_driver(call: impl FnOnce(&mut Driver) -> Result<()>) -> Status {
    let outcome = DRIVER
        .as_ref()
        .map_err(Clone::clone)
        .and_then(|driver| call(&mut driver.lock().expect("a panic here aborts the process")));
    let Err(error) = outcome else { return Status::Success };
    // Programs recover from these. A repeated fault has no report.
    let routine = matches!(error.status, Status::OutOfMemory | Status::NotFound | Status::NotReady);
    if !routine && !error.report.is_empty() {
        eprintln!("halfstep-sim: {error}");
    }
    error.status
}

fn initialized(call: impl FnOnce(&mut Driver) -> Result<()>) -> Status {
    with_driver(|driver| match driver.initialized {
        true => call(driver),
        false => Err(Status::NotInitialized.because("cuInit has not been called")),
    })
}

fn on_device(ordinal: i32, call: impl FnOnce(&mut Driver) -> Result<()>) -> Status {
    initialized(|driver| match (0..driver.device.gpu().count).contains(&ordinal) {
        true => call(driver),
        false => Err(Status::InvalidDevice.because(format!("no device {ordinal}"))),
    })
}

fn in_context(call: impl FnOnce(&mut Device) -> Result<()>) -> Status {
    initialized(|driver| match driver.device.fault() {
        _ if CURRENT.get() != CONTEXT || driver.retains == 0 => {
            Err(Status::InvalidContext.because("this thread has no current context"))
        }
        Some(fault) => Err(fault.status.because("")),
        None => call(&mut driver.device),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    with_driver(|driver| {
        driver.initialized = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> Status {
    with_driver(|driver| put(version, driver.device.gpu().driver))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> Status {
    describe(name, Status::describe(code).map(|(name, _)| name))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, text: Out<*const c_char>) -> Status {
    describe(text, Status::describe(code).map(|(_, text)| text))
}

fn describe(out: Out<*const c_char>, text: Option<&'static CStr>) -> Status {
    let written = put(out, text.map_or(std::ptr::null(), CStr::as_ptr)).is_ok();
    if written && text.is_some() { Status::Success } else { Status::InvalidValue }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    initialized(|driver| put(count, driver.device.gpu().count))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, ordinal: i32) -> Status {
    on_device(ordinal, |_| put(uuid, (ordinal as u128 + 1).to_le_bytes()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    on_device(ordinal, |_| put(device, ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(buffer: *mut u8, capacity: i32, ordinal: i32) -> Status {
    on_device(ordinal, |driver| {
        if buffer.is_null() || capacity < 1 {
            return Err(Status::InvalidValue.because("no room for the name"));
        }
        let name = &driver.device.gpu().name;
        let length = name.len().min(capacity as usize - 1);
        // SAFETY: the buffer has `capacity` bytes, and `length` is less.
        unsafe {
            buffer.copy_from(name.as_ptr(), length);
            buffer.add(length).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, ordinal: i32) -> Status {
    on_device(ordinal, |driver| put(value, driver.device.gpu().attribute(attribute)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) -> Status {
    on_device(ordinal, |driver| put(bytes, driver.device.gpu().memory))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) -> Status {
    on_device(ordinal, |driver| {
        if driver.retains > 0 && driver.ordinal != ordinal {
            return Err(Status::NotSupported.because("a process can open only one simulated GPU"));
        }
        if driver.retains == 0 {
            driver.claim = driver.device.gpu().claim(ordinal)?;
        }
        driver.ordinal = ordinal;
        put(context, CONTEXT).map(|()| driver.retains += 1)
    })
}

/// The last release destroys all that the context holds, a fault included.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> Status {
    on_device(ordinal, |driver| {
        let left = driver.retains.checked_sub(1);
        driver.retains =
            left.ok_or_else(|| Status::InvalidContext.because("the context is not retained"))?;
        if driver.retains == 0 {
            driver.device = Device::new(driver.device.gpu().clone());
            driver.claim = None;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    initialized(|_| {
        if !matches!(context, 0 | CONTEXT) {
            return Err(Status::InvalidContext.because("no such context"));
        }
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    initialized(|_| put(context, CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    in_context(Device::synchronize_all)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Stream>, flags: u32) -> Status {
    const NON_BLOCKING: u32 = 1;
    in_context(|device| match flags {
        NON_BLOCKING => put(stream, device.create_stream()),
        _ => Err(Status::NotSupported.because("only non-blocking streams are simulated")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Stream) -> Status {
    in_context(|device| device.synchronize(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Stream) -> Status {
    in_context(|device| device.query(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Stream) -> Status {
    in_context(|device| device.destroy_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    in_context(|device| put(free, device.free_memory()).and(put(total, device.gpu().memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: usize) -> Status {
    in_context(|device| put(address, device.allocate(size)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(start: Out<*mut u8>, size: usize, flags: u32) -> Status {
    in_context(|device| match flags {
        0 => put(start, device.pin(size)?),
        _ => Err(Status::NotSupported.because("only plain pinned memory is simulated")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: usize) -> Status {
    in_context(|device| device.unpin(start))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    in_context(|device| if address == 0 { Ok(()) } else { device.free(address) })
}

/// The driver does not promise to have read pageable memory when this returns, so that is refused.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, size: usize, stream: Stream) -> Status {
    in_context(|device| match size == 0 || device.copy_pinned(stream, (to, from), size, false)? {
        true => Ok(()),
        false => Err(Status::NotSupported.because("an asynchronous upload from pageable memory")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    size: usize,
    stream: Stream,
) -> Status {
    in_context(|device| {
        if device.copy_pinned(stream, (from, to as usize), size, true)? {
            return Ok(());
        }
        let bytes = device.download(stream, from, size)?;
        // SAFETY: `to` points to room for `size` bytes.
        unsafe { to.copy_from(bytes.as_ptr(), size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Stream) -> Status {
    in_context(|device| device.copy(stream, to, from, size))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, size: usize, stream: Stream) -> Status {
    in_context(|device| device.fill(stream, address, size, value))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Module>, image: *const u8) -> Status {
    // SAFETY: the image is a C string or a fatbin, whose header gives its size. The magic number
    // has no zero byte, so the comparison stops within a string.
    let image = unsafe {
        if FATBIN_MAGIC.iter().enumerate().all(|(at, &byte)| *image.add(at) == byte) {
            let size = fatbin_size(slice::from_raw_parts(image, FATBIN_HEADER));
            slice::from_raw_parts(image, size.unwrap_or(FATBIN_HEADER))
        } else {
            CStr::from_ptr(image.cast()).to_bytes()
        }
    };
    in_context(|device| put(module, device.load(image)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Module) -> Status {
    in_context(|device| device.unload(module))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Function>,
    module: Module,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    in_context(|device| put(function, device.function(module, &name)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Function, attribute: u32, value: u32) -> Status {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
    in_context(|device| match attribute {
        MAX_DYNAMIC_SHARED_SIZE_BYTES => device.set_max_dynamic_shared(function, value),
        PREFERRED_SHARED_MEMORY_CARVEOUT => Ok(()),
        _ => Err(Status::NotSupported
            .because(format!("function attribute {attribute} is not simulated"))),
    })
}
