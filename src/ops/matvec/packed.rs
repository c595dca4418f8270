//! Matrices in 8 or 4 bits.

use super::{cpu, cuda};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::ops::embedding::{require_ids, rows};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

const NAME: &str = "packed";

/// A matrix of small signed integers, in which each group of 32 in a row has an FP16 scale. It takes
/// no gradient. [`Affine::packed`](crate::ops::Affine::packed) multiplies by it.
#[derive(Clone, Debug)]
pub struct Packed {
    codes: Tensor,
    scales: Tensor,
    columns: usize,
}

impl Packed {
    /// How many values share a scale. A row is padded to whole groups.
    pub const GROUP: usize = 32;

    /// A matrix with `scales` of F16 `[rows, groups]` and `codes` of U8 `[rows, groups, 32 or 16]`,
    /// in two's complement. In 4 bits, byte i of a group has value i in its low half, and value
    /// i + 16 in its high one.
    pub fn new(codes: &Tensor, scales: &Tensor, columns: usize) -> Result<Self> {
        let fits = (codes.dtype(), scales.dtype()) == (DType::U8, DType::F16)
            && codes.device() == scales.device()
            && matches!(*codes.shape(), [rows, groups, 16 | 32]
                if scales.shape() == [rows, groups] && groups == columns.div_ceil(Self::GROUP));
        require!(
            fits,
            NAME,
            "{codes:?} and {scales:?} are not the codes and scales of {columns} columns"
        );
        // A GPU reads eight bytes at a time.
        let is_aligned = codes.address().is_multiple_of(8);
        let codes = if is_aligned { codes.dense(DType::U8) } else { codes.copied(DType::U8) }?;
        Ok(Self { codes, scales: scales.dense(DType::F16)?, columns })
    }

    /// The rows and the columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.codes.shape()[0], self.columns]
    }

    /// 8 or 4.
    pub fn bits(&self) -> usize {
        8 * self.codes.shape()[2] / Self::GROUP
    }

    pub(crate) fn codes(&self) -> &Tensor {
        &self.codes
    }

    pub(crate) fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// Its values. FP32 holds them exactly.
    pub fn unpack(&self, dtype: DType) -> Result<Tensor> {
        require!(dtype.is_float(), NAME, "it unpacks to floats, not to {dtype}");
        let out = Tensor::empty_aligned(&self.shape(), dtype, self.codes.device())?;
        let inputs = &[&self.codes, &self.scales];
        Kernel { name: "unpack", inputs, outputs: &[&out], flops: out.len() }
            .launch(|| cpu::unpack(self, &out), |gpu| cuda::unpack(gpu, self, &out))?;
        Ok(out)
    }

    /// As [`embedding`](crate::ops::embedding), in FP32. Only those rows are unpacked.
    pub fn rows(&self, ids: &Tensor) -> Result<Tensor> {
        require_ids("embedding", ids, self.shape()[0])?;
        let (flat, [_, groups, bytes]) = (ids.reshaped(&[ids.len()])?, self.codes.dims()?);
        let codes = rows("embedding", &self.codes.flatten(1)?, &flat)?;
        let codes = codes.reshaped(&[ids.len(), groups, bytes])?;
        let picked = Self::new(&codes, &rows("embedding", &self.scales, &flat)?, self.columns)?;
        let shape: Dims = ids.shape().iter().copied().chain([self.columns]).collect();
        picked.unpack(DType::F32)?.reshaped(&shape)
    }
}
