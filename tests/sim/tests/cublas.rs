//! The stand-in for cuBLAS, called through cudarc's declarations of the real one.

mod common;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use common::simulated;
use cudarc::cublas::sys::cublasComputeType_t::{self as Compute, *};
use cudarc::cublas::sys::cublasOperation_t::{self as Op, *};
use cudarc::cublas::sys::cublasStatus_t::{self as Status, *};
use cudarc::cublas::sys::cudaDataType_t::{self as Type, *};
use cudarc::cublas::sys::{self as blas, cublasGemmAlgo_t::CUBLAS_GEMM_DFALT};
use cudarc::driver::{CudaContext, result, sys};
use half::{bf16, f16};

const NAN: f32 = f32::NAN;

fn encode(ty: Type, values: &[f32]) -> Vec<u8> {
    let bytes = |&x: &f32| match ty {
        CUDA_R_16F => f16::from_f32(x).to_ne_bytes().to_vec(),
        CUDA_R_16BF => bf16::from_f32(x).to_ne_bytes().to_vec(),
        _ => x.to_ne_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

#[derive(Clone, Copy)]
struct Product {
    ops: [Op; 2],
    /// m, n and k.
    sizes: [i32; 3],
    /// alpha and beta.
    factors: [f32; 2],
    matrices: [&'static [f32]; 3],
    types: [Type; 3],
    leading: [i32; 3],
    compute: Compute,
}

/// [1 2 3; 4 5 6] times [1 0; 0 1; 2 2] is [7 8; 16 17]. Each column is padded by one.
const PLAIN: Product = Product {
    ops: [CUBLAS_OP_N; 2],
    sizes: [2, 2, 3],
    factors: [2.0, -1.0],
    matrices: [
        &[1.0, 4.0, NAN, 2.0, 5.0, NAN, 3.0, 6.0],
        &[1.0, 0.0, 2.0, NAN, 0.0, 1.0, 2.0],
        &[1.0, 2.0, 99.0, 3.0, 4.0],
    ],
    types: [CUDA_R_32F; 3],
    leading: [3, 4, 3],
    compute: CUBLAS_COMPUTE_32F,
};
const RESULT: [f32; 5] = [13.0, 30.0, 99.0, 13.0, 30.0];

struct Library {
    _context: Arc<CudaContext>,
    handle: blas::cublasHandle_t,
    stream: sys::CUstream,
}

impl Library {
    fn new() -> Library {
        let (_context, mut handle) = (CudaContext::new(0).unwrap(), null_mut());
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        let mut version = 0;
        // SAFETY: the pointers are to live values, and the stream exists.
        unsafe {
            blas::cublasCreate_v2(&mut handle).result().unwrap();
            blas::cublasSetStream_v2(handle, stream.cast()).result().unwrap();
            blas::cublasGetVersion_v2(handle, &mut version).result().unwrap();
        }
        assert_eq!(version, 130000);
        Library { _context, handle, stream }
    }

    /// The bytes of C. Some uploads are still queued at the call, so a right result shows that the
    /// product took its turn on the stream.
    fn run(&self, product: Product) -> Result<Vec<u8>, Status> {
        let Product { ops, sizes: [m, n, k], factors, matrices, types, leading, compute } = product;
        let mut bytes = [0, 1, 2].map(|i| encode(types[i], matrices[i]));
        let [alpha, beta] = factors.each_ref().map(|x| (&raw const *x).cast());
        // SAFETY: each copy is the size of its allocation, and the simulator checks the product.
        unsafe {
            let [a, b, c] = bytes.each_ref().map(|bytes| {
                let address = result::malloc_sync(bytes.len()).unwrap();
                result::memcpy_htod_async(address, common::pinned(bytes), self.stream).unwrap();
                address as *mut c_void
            });
            #[rustfmt::skip]
            let status = blas::cublasGemmEx(
                self.handle, ops[0], ops[1], m, n, k, alpha, a, types[0], leading[0],
                b, types[1], leading[1], beta, c, types[2], leading[2], compute, CUBLAS_GEMM_DFALT,
            );
            result::memcpy_dtoh_async(&mut bytes[2], c as u64, self.stream).unwrap();
            if status == CUBLAS_STATUS_SUCCESS { Ok(bytes[2].clone()) } else { Err(status) }
        }
    }

    #[track_caller]
    fn expect(&self, product: Product, c: &[f32]) {
        assert_eq!(self.run(product), Ok(encode(product.types[2], c)));
    }
}

#[test]
fn every_format_and_transpose_gives_the_product() {
    simulated(&[], || {
        let library = Library::new();
        let transposes: [&[f32]; 2] =
            [&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[1.0, 0.0, 0.0, 1.0, 2.0, 2.0]];
        for ty in [CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF] {
            for (out, flips) in
                [ty, CUDA_R_32F].into_iter().flat_map(|t| (0..4).map(move |f| (t, f)))
            {
                let mut product = Product { types: [ty, ty, out], ..PLAIN };
                for i in (0..2).filter(|i| flips >> i & 1 == 1) {
                    product.ops[i] = CUBLAS_OP_T;
                    (product.matrices[i], product.leading[i]) = (transposes[i], [3, 2][i]);
                }
                library.expect(product, &RESULT);
            }
        }
    });
}

#[test]
fn zero_factors_and_sizes_drop_their_term_and_tf32_rounds_the_inputs() {
    simulated(&[], || {
        let library = Library::new();
        const FINE: f32 = 1.0 + 1.0 / 4096.0;
        let matrices: [&[f32]; 3] = [&[FINE], &[1.0], &[NAN]];
        let single = Product { sizes: [1; 3], factors: [1.0, 0.0], matrices, ..PLAIN };
        library.expect(single, &[FINE]);
        library.expect(Product { compute: CUBLAS_COMPUTE_32F_FAST_TF32, ..single }, &[1.0]);
        library.expect(Product { sizes: [2, 2, 0], ..PLAIN }, &[-1.0, -2.0, 99.0, -3.0, -4.0]);
        library.expect(Product { sizes: [0, 2, 3], ..PLAIN }, PLAIN.matrices[2]);
    });
}

#[test]
fn bad_sizes_other_types_and_destroyed_handles_are_refused() {
    simulated(&[], || {
        let library = Library::new();
        for leading in [[1, 4, 3], [3, 2, 3], [3, 4, 1], [4, 4, 3], [3, 5, 3], [3, 4, 4]] {
            assert_eq!(library.run(Product { leading, ..PLAIN }), Err(CUBLAS_STATUS_INVALID_VALUE));
        }
        let negative = Product { sizes: [2, -1, 3], ..PLAIN };
        assert_eq!(library.run(negative), Err(CUBLAS_STATUS_INVALID_VALUE));
        for product in [
            Product { types: [CUDA_R_64F; 3], ..PLAIN },
            Product { types: [CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F], ..PLAIN },
            Product { types: [CUDA_R_32F, CUDA_R_32F, CUDA_R_16F], ..PLAIN },
            Product { types: [CUDA_R_16F; 3], compute: CUBLAS_COMPUTE_32F_FAST_TF32, ..PLAIN },
            Product { compute: CUBLAS_COMPUTE_16F, ..PLAIN },
            Product { ops: [CUBLAS_OP_C; 2], ..PLAIN },
        ] {
            assert_eq!(library.run(product), Err(CUBLAS_STATUS_NOT_SUPPORTED));
        }
        library.expect(PLAIN, &RESULT);
        // SAFETY: the handle is live, and the simulator checks later uses of it.
        unsafe { blas::cublasDestroy_v2(library.handle) }.result().unwrap();
        assert_eq!(library.run(PLAIN), Err(CUBLAS_STATUS_NOT_INITIALIZED));
    });
}
