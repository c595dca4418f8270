//! A convolution as a linear layer whose X has a row for each window of the image. Each group has a
//! matrix of its own in a stack. Only a simulated precision needs these matrices.

use super::Geometry;
use crate::{Result, Tensor};

impl Geometry {
    /// The number of elements of one window, in one group.
    fn depth(&self) -> usize {
        self.channels / self.groups * self.taps()
    }

    /// The number of windows in the batch.
    fn windows(&self) -> usize {
        self.batch * self.out[0] * self.out[1]
    }

    /// Unfolds images to matrices with a row for each window.
    pub(super) fn image_matrix(&self, x: &Tensor) -> Result<Tensor> {
        self.unfold(x)?.reshaped(&[self.groups, self.depth(), self.windows()])?.t()
    }

    /// Arranges the weight as matrices with a row for each output.
    pub(super) fn weight_matrix(&self, weight: &Tensor) -> Result<Tensor> {
        weight.reshaped(&[self.groups, self.outputs / self.groups, self.depth()])
    }

    /// Arranges the result, or its gradient, as matrices with a row for each window.
    pub(super) fn out_matrix(&self, y: &Tensor) -> Result<Tensor> {
        let shape = [self.groups, self.outputs / self.groups, self.windows()];
        y.transpose(0, 1)?.reshaped(&shape)?.t()
    }

    /// Views matrices with a column for each window as the result.
    pub(super) fn out_from(&self, columns: &Tensor) -> Result<Tensor> {
        columns.reshaped(&[self.outputs, self.batch, self.out[0], self.out[1]])?.transpose(0, 1)
    }
}
