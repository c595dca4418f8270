//! The Newton-Schulz iteration, which moves every singular value of a matrix close to 1.
//!
//! One iteration is X ← Q·X, where Q = a·I + b·A + c·A² and A is the Gram matrix X·Xᵀ. A tall matrix
//! takes A = Xᵀ·X and X ← X·Q, so A is always the smaller square and nothing is transposed. Each
//! product is one launch for a whole stack.

use crate::base::shape::Layout;
use crate::ops::matmul::Gemm;
use crate::tensor::map::{self, Function, PRODUCT, function};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Device, Result, Tensor};

const ITERATIONS: usize = 5;

static NORMALIZE: Function<2> =
    function!("frobenius_normalize", |x, squares| x / squares.sqrt().max(1e-7));
/// Computes Q from I, A and A², times a factor.
static POLYNOMIAL: Function<4> = function!("newton_schulz", |identity, gram, squared, factor| {
    factor * (3.4445 * identity - 4.775 * gram + 2.0315 * squared)
});

/// Makes each FP32 matrix of `[count, rows, columns]` nearly orthogonal, in place, and scales it to
/// the root mean square of an update of AdamW, which is about 0.2. A matrix of zeros stays zero.
pub fn orthogonalize(stack: &Tensor) -> Result<()> {
    let [_, rows, columns] = stack.dims()?;
    let short = rows.min(columns);
    let long = rows.max(columns);
    // Every GPU has tensor cores for FP16, and the values of a normalized matrix are in its range.
    let dtype = if stack.is_cuda() { DType::F16 } else { DType::F32 };
    // The next Gram matrix is Q·A·Q, so a long matrix need only be multiplied once, by the product of
    // all Qs. That saves operations from this aspect ratio on, but it is not stable in 16 bits.
    let stays_square = dtype == DType::F32 && 2 * long > 3 * short;
    // This takes a product's factors as a wide matrix has them, and swaps them for a tall one.
    let ordered = |a: Tensor, b: Tensor| if rows <= columns { [a, b] } else { [b, a] };
    let identity = identity(short, stack.device())?;

    let mut x = normalized(stack, dtype)?;
    let mut gram = symmetric(&ordered(x.clone(), x.t()?))?;
    let mut q = polynomial(&identity, &gram, 1.0)?;
    // This is the product of the Qs by which `x` has yet to be multiplied.
    let mut pending = q.clone();
    for iteration in 2..=ITERATIONS {
        let factor = if iteration == ITERATIONS { 0.2 * (long as f64).sqrt() } else { 1.0 };
        if stays_square {
            gram = symmetric(&[symmetric(&[q.clone(), gram])?, q])?;
        } else {
            x = multiply(product(&ordered(q, x)))?;
            gram = symmetric(&ordered(x.clone(), x.t()?))?;
        }
        q = polynomial(&identity, &gram, factor)?;
        // This product is symmetric too, but it is large where X is small, and so are its rounding
        // errors. Mirroring would move those to where X is large.
        pending =
            if stays_square { multiply(product(&ordered(q.clone(), pending)))? } else { q.clone() };
    }
    let last = &ordered(pending, x);
    // A GPU's matmul can write only rows that start on a boundary of 16 bytes.
    if !stack.is_cuda() || columns.is_multiple_of(4) {
        return product(last).write(stack);
    }
    let aligned = Tensor::empty_aligned(stack.shape(), DType::F32, stack.device())?;
    product(last).write(&aligned)?;
    map::copy(&aligned, stack)
}

/// Divides each matrix by its Frobenius norm, and gives the result in `dtype`.
fn normalized(stack: &Tensor, dtype: DType) -> Result<Tensor> {
    let squares = PRODUCT.to(DType::F32, [stack, stack])?;
    let sums = reduce(&squares, ReduceOp::Sum(1.0), |axis| axis > 0, DType::F32)?;
    drop(squares);
    let x = Tensor::empty_aligned(stack.shape(), dtype, stack.device())?;
    NORMALIZE.write([stack.into(), (&sums).into()], &x).map(|()| x)
}

fn identity(size: usize, device: Device) -> Result<Tensor> {
    let identity = Tensor::zeros(&[size, size], DType::F32, device)?;
    let mut diagonal = Layout::contiguous(&[size]);
    diagonal.strides[0] = size + 1;
    map::copy(1.0, &identity.view(diagonal)).map(|()| identity)
}

/// Returns the Q of each Gram matrix, times `factor`.
fn polynomial(identity: &Tensor, gram: &Tensor, factor: f64) -> Result<Tensor> {
    let squared = symmetric(&[gram.clone(), gram.clone()])?;
    let q = Tensor::empty_aligned(gram.shape(), gram.dtype(), gram.device())?;
    POLYNOMIAL
        .write([identity.into(), gram.into(), (&squared).into(), factor.into()], &q)
        .map(|()| q)
}

/// Describes the product of two stacks without split-K, so that a matrix has the same bits in a stack
/// of any size.
fn product([a, b]: &[Tensor; 2]) -> Gemm<'_> {
    Gemm { may_split: false, ..Gemm::new(a, b) }
}

fn multiply(gemm: Gemm) -> Result<Tensor> {
    let Gemm { a, b, .. } = gemm;
    let shape = [a.shape()[0], a.shape()[1], b.shape()[2]];
    let out = Tensor::empty_aligned(&shape, a.dtype(), a.device())?;
    gemm.write(&out).map(|()| out)
}

/// Multiplies factors whose product is symmetric. That holds for a Gram matrix, and for any two
/// polynomials in it.
fn symmetric(factors: &[Tensor; 2]) -> Result<Tensor> {
    multiply(Gemm { is_symmetric: true, ..product(factors) })
}
