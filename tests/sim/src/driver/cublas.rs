//! The C interface of `libcublas.so`. Under both names the loader maps one copy of this library,
//! so the two interfaces share a device.

use super::{Out, in_context, put, with_driver};
use crate::device::{Blas, Gemm, Matrix};
use crate::format::Format;
use crate::{Result, Status, Stream};

/// A `cublasStatus_t`.
#[repr(u32)]
pub(super) enum BlasStatus {
    Success = 0,
    NotInitialized = 1,
    InvalidValue = 7,
    ExecutionFailed = 13,
    NotSupported = 15,
}

pub(super) fn translate(status: Status) -> BlasStatus {
    match status {
        Status::Success => BlasStatus::Success,
        Status::NotInitialized | Status::InvalidContext | Status::InvalidHandle => {
            BlasStatus::NotInitialized
        }
        Status::InvalidValue => BlasStatus::InvalidValue,
        Status::NotSupported => BlasStatus::NotSupported,
        _ => BlasStatus::ExecutionFailed,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(blas: Out<Blas>) -> BlasStatus {
    translate(in_context(|device| put(blas, device.create_blas()?)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(blas: Blas) -> BlasStatus {
    translate(in_context(|device| device.destroy_blas(blas)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(blas: Blas, stream: Stream) -> BlasStatus {
    translate(in_context(|device| device.set_blas_stream(blas, stream)))
}

/// The driver's version, as cuBLAS writes one: 120200 is 12.2.0. It needs no handle.
#[unsafe(no_mangle)]
extern "C" fn cublasGetVersion_v2(_blas: Blas, version: Out<u32>) -> BlasStatus {
    translate(with_driver(|driver| put(version, 10 * driver.device.gpu().driver)))
}

fn unsupported<T>(what: String) -> Result<T> {
    Err(Status::NotSupported.because(format!("cublasGemmEx with {what} is not simulated")))
}

fn matrix(address: u64, ty: u32, op: u32, sizes: [i32; 3]) -> Result<Matrix> {
    let format = match ty {
        0 => Format::F32,
        2 => Format::F16,
        14 => Format::Bf16,
        _ => return unsupported(format!("data type {ty}")),
    };
    if op > 1 {
        return unsupported(format!("operation {op}"));
    }
    let [Ok(rows), Ok(columns), Ok(leading)] = sizes.map(usize::try_from) else {
        return Err(Status::InvalidValue.because(format!("a negative size among {sizes:?}")));
    };
    Ok(Matrix { address, format, fp8: None, rows, columns, transposed: op == 1, leading })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGemmEx(
    blas: Blas,
    a_op: u32,
    b_op: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: Option<&f32>,
    a: u64,
    a_type: u32,
    lda: i32,
    b: u64,
    b_type: u32,
    ldb: i32,
    beta: Option<&f32>,
    c: u64,
    c_type: u32,
    ldc: i32,
    compute: u32,
    algorithm: i32,
) -> BlasStatus {
    const COMPUTE_32F: u32 = 68;
    const COMPUTE_32F_FAST_TF32: u32 = 77;
    const DEFAULT: i32 = -1;
    const DEFAULT_TENSOR_OP: i32 = 99;
    translate(in_context(|device| {
        let a = matrix(a, a_type, a_op, [m, k, lda])?;
        let b = matrix(b, b_type, b_op, [k, n, ldb])?;
        let c = matrix(c, c_type, 0, [m, n, ldc])?;
        let tf32 = compute == COMPUTE_32F_FAST_TF32 && a.format == Format::F32;
        let types_fit = a.format == b.format && [a.format, Format::F32].contains(&c.format);
        if !types_fit || !tf32 && compute != COMPUTE_32F {
            let formats = [a.format, b.format, c.format];
            return unsupported(format!("compute type {compute} on {formats:?}"));
        }
        if !matches!(algorithm, DEFAULT | DEFAULT_TENSOR_OP) {
            return unsupported(format!("algorithm {algorithm}"));
        }
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else {
            return Err(Status::InvalidValue.because("a null pointer for alpha or beta"));
        };
        device.gemm(blas, None, Gemm { a, b, c, alpha, beta, tf32 })
    }))
}
