//! Prepares the operands of the three products of a matmul or a linear layer.
//!
//! | Product | Result | The sum runs over |
//! |---|---|---|
//! | forward | Y = X·Wᵀ | the columns of X and of W |
//! | dgrad | dX = G·W | the columns of G and the rows of W |
//! | wgrad | dW = Gᵀ·X | the rows of G and of X |
//!
//! Under a simulated precision, X, W and the output's gradient G arrive here unrounded. Each
//! becomes a [`Quantized`], and a product asks that for its operand by the axis that it sums over.
//! Every format has at most one scale for a whole tensor, so one rounded copy serves both axes. A
//! format with scales for blocks would need a copy for each, since its blocks run along the summed
//! axis.

use std::ops::Deref;

use super::layout::{matrix, operand};
use crate::autograd::{Backward, Forward};
use crate::ops::Packed;
use crate::{DType, Result, Tensor};

/// The axis of a matrix that a product sums over.
pub(super) enum SumOver {
    Rows,
    Columns,
}

/// X, W or G with the values that the tensor cores would see.
pub(super) struct Quantized(Tensor);

impl Quantized {
    /// Quantizes X or W, which is the op's input with this index, to the forward format.
    pub fn input(index: usize, inputs: &[Tensor], context: &Forward) -> Result<Self> {
        context.factor(index, &inputs[index]).map(Self)
    }

    /// Quantizes G to the backward format.
    pub fn gradient(grad: &Tensor, context: &Backward) -> Result<Self> {
        context.factor(grad).map(Self)
    }

    /// Returns the X or W that the forward pass quantized and saved in `slot`.
    pub fn saved(slot: usize, context: &Backward) -> Result<Self> {
        context.saved(slot).cloned().map(Self)
    }

    /// Expands a packed weight to a stack of one matrix. It was quantized when it was packed.
    pub fn unpacked(weight: &Packed, dtype: DType) -> Result<Self> {
        matrix(&weight.unpack(dtype)?, 1).map(Self)
    }

    /// Lays a stack of matrices out for the kernels, so that its two products share any copy.
    pub fn stacked(&self) -> Result<Self> {
        operand(self).map(Self)
    }

    /// Merges the leading axes into the rows of one matrix, and lays that out for the kernels.
    pub fn flattened(&self) -> Result<Self> {
        operand(&matrix(self, self.rank() - 1)?).map(Self)
    }

    /// Returns the left operand of a product, `[batch, m, k]`, where k is the summed axis.
    pub fn left(&self, summed: SumOver) -> Result<Tensor> {
        match summed {
            SumOver::Rows => self.t(),
            SumOver::Columns => Ok(self.0.clone()),
        }
    }

    /// Returns the right operand of a product, `[batch, k, n]`, where k is the summed axis.
    pub fn right(&self, summed: SumOver) -> Result<Tensor> {
        match summed {
            SumOver::Rows => Ok(self.0.clone()),
            SumOver::Columns => self.t(),
        }
    }
}

impl Deref for Quantized {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}
