//! NVIDIA's FP8 matmul, as a baseline for ours.
//!
//! cuBLAS depends on cuBLASLt, so on Linux its library finds these functions too, and its handle
//! serves as theirs.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::cublas::{Handle, call, handle};
use crate::ops::matmul::fp8::Fp8;
use crate::{DType, Result, Tensor};

/// The workspace that NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

/// The signature of `cublasLtMatmul`. Each matrix is passed as an address and a layout.
#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    Handle, Handle, &f32, u64, Handle, u64, Handle, &f32, u64, Handle, u64, Handle,
    Handle, u64, usize, Handle,
) -> c_int;

/// A descriptor, with the name of the function that destroys it.
struct Descriptor(Handle, &'static str);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is the documented signature, and the descriptor is not used again.
        _ = unsafe { call::<unsafe extern "C" fn(Handle) -> c_int>(self.1, |f| f(self.0)) };
    }
}

/// Describes a row-major matrix of the `cudaDataType_t` `kind`. cuBLASLt sees its transposition.
fn layout(x: &Tensor, kind: c_int) -> Result<Descriptor> {
    type Create = unsafe extern "C" fn(&mut Handle, c_int, u64, u64, i64) -> c_int;
    let [_, rows, columns] = x.dims()?.map(|size| size as u64);
    let stride = x.strides()[1] as i64;
    let mut layout = null_mut();
    // SAFETY: this is the documented signature.
    unsafe {
        call::<Create>("cublasLtMatrixLayoutCreate", |f| {
            f(&mut layout, kind, columns, rows, stride)
        })
    }?;
    Ok(Descriptor(layout, "cublasLtMatrixLayoutDestroy"))
}

/// Prepares `a`·`b`ᵀ in BF16, for matrices with one scale each, and returns the function that runs
/// it. cuBLASLt promotes its sums to FP32, as halfstep does. The result is `None` if cuBLASLt cannot
/// take these sizes, which must be multiples of 16.
pub(crate) fn cublas_fp8_matmul<'a>(
    a: &'a Fp8,
    b: &'a Fp8,
) -> Result<Option<impl Fn() -> Result<Tensor> + 'a>> {
    type Create = unsafe extern "C" fn(&mut Handle, c_int, c_int) -> c_int;
    type Set = unsafe extern "C" fn(Handle, c_int, *const c_void, usize) -> c_int;
    let device = a.codes.device();
    let [_, m, k] = a.codes.dims()?;
    let n = b.codes.shape()[1];
    let fits = cfg!(target_os = "linux") && [m, n, k].iter().all(|size| size.is_multiple_of(16));
    let Some(gpu) = device.gpu()?.filter(|_| fits) else { return Ok(None) };
    let handle = handle(device)?;
    let mut operation = null_mut();
    // SAFETY: this is the documented signature. The numbers ask for FP32 sums and FP32 scales.
    unsafe { call::<Create>("cublasLtMatmulDescCreate", |f| f(&mut operation, 68, 0)) }?;
    let operation = Descriptor(operation, "cublasLtMatmulDescDestroy");
    // cuBLASLt is column-major, so it is asked for b·aᵀ. The attributes say that its first factor is
    // transposed, and where the two scales are.
    let scales = [b, a].map(|x| x.scales.address().to_ne_bytes());
    for (attribute, value) in [(3, &1i32.to_ne_bytes()[..]), (17, &scales[0]), (18, &scales[1])] {
        // SAFETY: this is the documented signature, and each value has its attribute's size.
        unsafe {
            call::<Set>("cublasLtMatmulDescSetAttribute", |f| {
                f(operation.0, attribute, value.as_ptr().cast(), value.len())
            })
        }?;
    }
    let out = Tensor::empty_aligned(&[1, m, n], DType::BF16, device)?;
    let workspace = Tensor::empty(&[WORKSPACE_BYTES], DType::U8, device)?;
    let of_factor = |x: &Fp8| layout(&x.codes, if x.is_e5m2() { 29 } else { 28 });
    let descriptors = [operation, of_factor(b)?, of_factor(a)?, layout(&out, 14)?];
    Ok(Some(move || {
        let [operation, of_b, of_a, of_out] = descriptors.each_ref().map(|x| x.0);
        let [b, a, to, space] = [&b.codes, &a.codes, &out, &workspace].map(Tensor::address);
        let stream = gpu.stream.cast();
        gpu.bind()?;
        // SAFETY: this is the documented signature, and the layouts are those of the tensors.
        unsafe {
            call::<Matmul>("cublasLtMatmul", |f| {
                f(
                    handle,
                    operation,
                    &1.0,
                    b,
                    of_b,
                    a,
                    of_a,
                    &0.0,
                    to,
                    of_out,
                    to,
                    of_out,
                    null_mut(),
                    space,
                    WORKSPACE_BYTES,
                    stream,
                )
            })
        }?;
        out.squeeze(0)
    }))
}
