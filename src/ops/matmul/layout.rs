//! The layouts in which the matmul kernels take their operands.

use crate::{Result, Tensor};

/// Whether a matrix is row-major or column-major, with the stride of its rows or of its columns.
/// BLAS calls that stride the leading dimension.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Rows(usize),
    Columns(usize),
}

impl Order {
    /// The order of a tensor that [`operand`] returned.
    pub fn of(x: &Tensor) -> Self {
        match x.strides() {
            [_, stride, 1] => Self::Rows(*stride),
            strides => Self::Columns(strides[2]),
        }
    }
}

/// Lays a stack of matrices out as the kernels take it: in either [`Order`], and aligned on a GPU.
/// It is copied only if need be.
pub(crate) fn operand(x: &Tensor) -> Result<Tensor> {
    match x.strides() {
        [_, 1, stride] if *stride != 1 => x.t()?.aligned()?.t(),
        _ => x.aligned(),
    }
}

/// Reshapes `x` to a stack of one matrix, whose rows are the first `axes` axes of `x`.
pub(crate) fn matrix(x: &Tensor, axes: usize) -> Result<Tensor> {
    let (rows, columns) = x.shape().split_at(axes);
    x.reshaped(&[1, rows.iter().product(), columns.iter().product()])
}
