//! The Newton-Schulz iteration, which moves every singular value of a matrix close to 1.
//!
//! One iteration is X ← Q·X, where Q = a·I + b·A + c·A² and A is the Gram matrix X·Xᵀ. A tall matrix
//! takes A = Xᵀ·X and X ← X·Q, so A is always the smaller square and nothing is transposed. Each
//! product is one launch for a whole stack.

use crate::base::shape::Layout;
use crate::ops::matmul::Gemm;
use crate::tensor::map::{self, Function, PRODUCT, function};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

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
    let [count, rows, columns] = stack.dims()?;
    let device = stack.device();
    let short = rows.min(columns);
    let long = rows.max(columns);
    // Every GPU has tensor cores for FP16, and the values of a normalized matrix are in its range.
    let dtype = if stack.is_cuda() { DType::F16 } else { DType::F32 };
    // The next Gram matrix is Q·A·Q, so a long matrix need only be multiplied once, by the product of
    // all Qs. That saves operations from this aspect ratio on, but it is not stable in 16 bits.
    let stays_square = dtype == DType::F32 && 2 * long > 3 * short;

    let empty =
        |rows, columns, dtype| Tensor::empty_aligned(&[count, rows, columns], dtype, device);
    // Without split-K, a matrix has the same bits in a stack of any size.
    let multiply_into = |a: &Tensor, b: &Tensor, out: &Tensor| {
        Gemm { may_split: false, ..Gemm::new(a, b) }.write(out)
    };
    let multiply = |a: &Tensor, b: &Tensor| {
        let out = empty(a.shape()[1], b.shape()[2], dtype)?;
        multiply_into(a, b, &out).map(|()| out)
    };
    // Puts the factors of a product in the order that suits the shape.
    let ordered = |a: Tensor, b: Tensor| if rows <= columns { [a, b] } else { [b, a] };
    let gram_of = |x: &Tensor| {
        let [a, b] = ordered(x.clone(), x.t()?);
        multiply(&a, &b)
    };
    let identity = Tensor::zeros(&[short * short], dtype, device)?;
    let mut diagonal = Layout::contiguous(&[short]);
    diagonal.strides[0] = short + 1;
    map::copy(1.0, &identity.view(diagonal))?;
    let identity = identity.reshaped(&[short, short])?;
    let polynomial = |gram: &Tensor, factor: f64| {
        let q = empty(short, short, dtype)?;
        let squared = multiply(gram, gram)?;
        let inputs = [(&identity).into(), gram.into(), (&squared).into(), factor.into()];
        POLYNOMIAL.write(inputs, &q).map(|()| q)
    };

    let squares = PRODUCT.to(DType::F32, [stack, stack])?;
    let sums = reduce(&squares, ReduceOp::Sum(1.0), |axis| axis > 0, DType::F32)?;
    drop(squares);
    let mut x = empty(rows, columns, dtype)?;
    NORMALIZE.write([stack.into(), (&sums).into()], &x)?;

    let mut gram = gram_of(&x)?;
    // This is the product of the Qs by which `x` has yet to be multiplied.
    let mut pending = None;
    let after = |pending: Option<Tensor>, q: Tensor| match pending {
        Some(earlier) => {
            let [a, b] = ordered(q, earlier);
            multiply(&a, &b)
        }
        None => Ok(q),
    };
    for _ in 1..ITERATIONS {
        let q = polynomial(&gram, 1.0)?;
        if stays_square {
            gram = multiply(&multiply(&q, &gram)?, &q)?;
            pending = Some(after(pending, q)?);
        } else {
            x = after(Some(x), q)?;
            gram = gram_of(&x)?;
        }
    }
    let last = polynomial(&gram, 0.2 * (long as f64).sqrt())?;
    let [a, b] = ordered(after(pending, last)?, x);
    // A GPU's matmul can write only rows that start on a boundary of 16 bytes.
    if !stack.is_cuda() || columns.is_multiple_of(4) {
        return multiply_into(&a, &b, stack);
    }
    let out = empty(rows, columns, DType::F32)?;
    multiply_into(&a, &b, &out)?;
    map::copy(&out, stack)
}
