//! The part of cuBLASLt that multiplies FP8 matrices. A descriptor is a pointer to its own data.

use super::cublas::{BlasStatus, translate};
use super::{Out, in_context, put};
use crate::device::{Blas, Gemm, Matrix};
use crate::format::Format;
use crate::fp8::Fp8;
use crate::{Result, Status, Stream};

#[derive(Default)]
struct Operation {
    /// Whether A and B are transposed.
    transposed: [u64; 2],
    /// The addresses of their scales, or 0 for a scale of 1.
    scales: [u64; 2],
}

struct Layout {
    ty: u32,
    sizes: [usize; 3],
}

fn unsupported<T>(what: &str) -> Result<T> {
    Err(Status::NotSupported.because(format!("cublasLtMatmul {what}")))
}

fn create<T>(to: Out<*mut T>, descriptor: T) -> BlasStatus {
    translate(in_context(|_| put(to, Box::into_raw(Box::new(descriptor)))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(
    to: Out<*mut Operation>,
    compute: u32,
    scale: u32,
) -> BlasStatus {
    // These are `CUBLAS_COMPUTE_32F` and `CUDA_R_32F`.
    if (compute, scale) == (68, 0) {
        create(to, Operation::default())
    } else {
        BlasStatus::NotSupported
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    operation: &mut Operation,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> BlasStatus {
    let (field, expected) = match attribute {
        3 | 4 => (&mut operation.transposed[attribute as usize - 3], 4),
        17 | 18 => (&mut operation.scales[attribute as usize - 17], 8),
        _ => return BlasStatus::NotSupported,
    };
    if size != expected {
        return BlasStatus::InvalidValue;
    }
    // SAFETY: the value has `size` bytes.
    let bytes = unsafe { std::slice::from_raw_parts(value, size) };
    *field = bytes.iter().rfold(0, |x, &byte| x << 8 | u64::from(byte));
    BlasStatus::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(_: Box<Operation>) -> BlasStatus {
    BlasStatus::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    to: Out<*mut Layout>,
    ty: u32,
    rows: usize,
    columns: usize,
    leading: usize,
) -> BlasStatus {
    create(to, Layout { ty, sizes: [rows, columns, leading] })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(_: Box<Layout>) -> BlasStatus {
    BlasStatus::Success
}

impl Layout {
    fn matrix(&self, address: u64, transposed: bool, scale: u64) -> Result<Matrix> {
        let (format, fp8, width) = match self.ty {
            14 => (Format::Bf16, None, 2),
            28 => (Format::F32, Some((Fp8::E4m3, scale)), 1),
            29 => (Format::F32, Some((Fp8::E5m2, scale)), 1),
            _ => return unsupported("is simulated only for FP8 factors and a BF16 result"),
        };
        let [rows, columns, leading] = self.sizes;
        if [address as usize, rows * width, leading * width].iter().any(|x| !x.is_multiple_of(16)) {
            return unsupported("in FP8 needs addresses and columns in multiples of 16 bytes");
        }
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        Ok(Matrix { address, format, fp8, rows, columns, transposed, leading })
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    blas: Blas,
    operation: &Operation,
    alpha: &f32,
    a: u64,
    a_layout: &Layout,
    b: u64,
    b_layout: &Layout,
    beta: &f32,
    c: u64,
    _c_layout: &Layout,
    d: u64,
    d_layout: &Layout,
    algorithm: usize,
    _workspace: u64,
    _workspace_bytes: usize,
    stream: Stream,
) -> BlasStatus {
    translate(in_context(|device| {
        if device.gpu().arch < 89 || operation.transposed != [1, 0] {
            return unsupported("in FP8 needs compute capability 8.9, and A alone transposed");
        } else if c != d || algorithm != 0 {
            return unsupported("is simulated only in place, and with the default algorithm");
        }
        let a = a_layout.matrix(a, true, operation.scales[0])?;
        let b = b_layout.matrix(b, false, operation.scales[1])?;
        let c = d_layout.matrix(d, false, 0)?;
        match [a.fp8, b.fp8, c.fp8].map(|x| x.map(|(format, _)| format)) {
            [Some(Fp8::E4m3), Some(_), None] | [Some(_), Some(Fp8::E4m3), None] => {}
            _ => return unsupported("needs two FP8 factors, of which one is E4M3"),
        }
        if [a.rows, a.columns, b.columns] != [c.rows, b.rows, c.columns] {
            return Err(Status::InvalidValue.because("the matrices of cublasLtMatmul do not fit"));
        }
        let gemm = Gemm { a, b, c, alpha: *alpha, beta: *beta, tf32: false };
        device.gemm(blas, Some(stream), gemm)
    }))
}
