//! NVIDIA's matmul, as a baseline for ours. Training never uses it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use libloading::{Library, Symbol};
use parking_lot::Mutex;

use crate::base::error::require;
use crate::device::{index, is_recording};
use crate::ops::matmul::layout::{Order, matrix, operand};
use crate::tensor::Context;
use crate::{DType, Device, Error, Result, Tensor};

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    let names = [
        "libcublas.so.13",
        "libcublas.so.12",
        // This name is for linking, and may lead to a toolkit's stub.
        "libcublas.so",
        "cublas64_13.dll",
        "cublas64_12.dll",
    ];
    // SAFETY: a library of this name is NVIDIA's, whose start-up code is sound.
    names.into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

pub(super) type Handle = *mut c_void;
/// The signature of `cublasGemmEx`. Each matrix is passed as an address, a type and a leading
/// dimension.
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, &f32,
    u64, c_int, c_int, u64, c_int, c_int, &f32, u64, c_int, c_int, c_int, c_int,
) -> c_int;

/// # Safety
/// `F` must be the signature of the function `name`.
pub(super) unsafe fn call<F>(name: &str, with: impl FnOnce(Symbol<F>) -> c_int) -> Result<()> {
    let library =
        LIBRARY.as_ref().ok_or_else(|| Error::op("cublas", "libcublas could not be loaded"))?;
    // SAFETY: the caller promises that `F` is the function's signature.
    let function =
        unsafe { library.get(name) }.map_err(|why| Error::op("cublas", why.to_string()))?;
    let status = with(function);
    require!(status == 0, "cublas", "{name} failed with the status {status}");
    Ok(())
}

/// Returns the device's cuBLAS handle, which is made on first use and works on halfstep's stream.
pub(super) fn handle(device: Device) -> Result<Handle> {
    static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    let gpu = device.gpu()?.ok_or_else(|| Error::op("cublas", "it runs on GPUs only"))?;
    gpu.bind()?;
    let key = std::ptr::from_ref(gpu).addr();
    let mut handles = HANDLES.lock();
    if let Some(&known) = handles.get(&key) {
        return Ok(known as Handle);
    }
    type Create = unsafe extern "C" fn(&mut Handle) -> c_int;
    type SetStream = unsafe extern "C" fn(Handle, *mut c_void) -> c_int;
    let mut handle = std::ptr::null_mut();
    // SAFETY: these are the documented signatures, and the stream is never destroyed.
    unsafe {
        call::<Create>("cublasCreate_v2", |f| f(&mut handle))?;
        call::<SetStream>("cublasSetStream_v2", |f| f(handle, gpu.stream.cast()))?;
    }
    handles.insert(key, handle as usize);
    Ok(handle)
}

/// Returns cuBLAS's version, such as 130100 for 13.1. It fails if cuBLAS cannot run on this device.
pub fn cublas_version(device: Device) -> Result<i32> {
    type GetVersion = unsafe extern "C" fn(Handle, &mut c_int) -> c_int;
    let handle = handle(device)?;
    let mut version = 0;
    // SAFETY: this is the documented signature.
    unsafe { call::<GetVersion>("cublasGetVersion_v2", |f| f(handle, &mut version)) }?;
    Ok(version)
}

/// Multiplies two matrices of one dtype with `cublasGemmEx`. The sums are in FP32, and the result
/// has no gradient. FP32 inputs are not rounded to TF32, unless that is the autocast precision.
pub fn cublas_matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let handle = handle(a.device())?;
    let [m, k] = a.dims()?;
    let [depth, n] = b.dims()?;
    let alike = (a.dtype(), a.device()) == (b.dtype(), b.device()) && a.dtype().is_float();
    let fits = alike && k == depth && !a.is_empty() && !b.is_empty();
    require!(fits, "cublas", "cannot multiply {a:?} by {b:?}");
    require!(!is_recording(), "cublas", "a captured step cannot call it");
    let out = Tensor::empty_aligned(&[m, n], a.dtype(), a.device())?;
    // These are values of `cudaDataType_t` and `cublasComputeType_t`: 68 is FP32 and 77 is TF32.
    let (kind, compute) = match a.dtype() {
        DType::F16 => (2, 68),
        DType::BF16 => (14, 68),
        _ => (0, if Context::current().tf32 { 77 } else { 68 }),
    };
    let int = |size| index(size).map(|size| size as c_int);
    // cuBLAS is column-major, so it is asked for the transposed product, bᵀ·aᵀ.
    let described = |x: &Tensor| {
        // cuBLAS cannot read a broadcast matrix, so such a matrix is copied.
        let x = if x.strides().contains(&0) { &x.copied(x.dtype())? } else { x };
        let x = operand(&matrix(x, 1)?)?;
        let (transposed, stride) = match Order::of(&x) {
            Order::Rows(stride) => (0, stride.max(x.shape()[2])),
            Order::Columns(stride) => (1, stride.max(x.shape()[1])),
        };
        Ok::<_, Error>((x, transposed, int(stride)?))
    };
    let (a, a_op, lda) = described(a)?;
    let (b, b_op, ldb) = described(b)?;
    let ldc = int(out.strides()[0])?;
    let m = int(m)?;
    let n = int(n)?;
    let k = int(k)?;
    // SAFETY: this is the documented signature, and the sizes are those of the three tensors.
    unsafe {
        call::<GemmEx>("cublasGemmEx", |gemm| {
            gemm(
                handle,
                b_op,
                a_op,
                n,
                m,
                k,
                &1.0,
                b.address(),
                kind,
                ldb,
                a.address(),
                kind,
                lda,
                &0.0,
                out.address(),
                kind,
                ldc,
                compute,
                -1,
            )
        })?;
    }
    Ok(out)
}
