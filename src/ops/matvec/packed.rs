//! Weight matrices that are quantized to 8 or 4 bits.

use crate::base::error::require;
use crate::ops::embedding::{require_ids, rows};
use crate::{DType, Result, Tensor};

/// A matrix of small signed integers, in which each group of 32 in a row has an FP16 scale. It
/// takes no gradient. [`Affine::packed`](crate::ops::Affine::packed) multiplies by it.
///
/// ```
/// use halfstep::{DType, Device, Tensor, ops::Packed};
///
/// // This is one row of three values in 8 bits, padded to a group of 32.
/// let codes = Tensor::from_slice(&[6u8; 32], &[1, 1, 32], Device::Cpu)?;
/// let scales = Tensor::full(0.5, &[1, 1], DType::F16, Device::Cpu)?;
/// let weight = Packed::new(&codes, &scales, 3)?;
/// assert_eq!(weight.unpack(DType::F32)?.to_vec::<f32>()?, [3.0; 3]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packed {
    codes: Tensor,
    scales: Tensor,
    columns: usize,
}

impl Packed {
    /// How many values share a scale. A row is padded to whole groups.
    pub const GROUP: usize = 32;

    /// Makes a matrix from F16 `scales` of `[rows, groups]` and U8 `codes` of
    /// `[rows, groups, 32 or 16]`, which are in two's complement. In 4 bits, byte i of a group has
    /// value i in its low half, and value i + 16 in its high half.
    pub fn new(codes: &Tensor, scales: &Tensor, columns: usize) -> Result<Self> {
        let fits = (codes.dtype(), scales.dtype()) == (DType::U8, DType::F16)
            && codes.device() == scales.device()
            && matches!(*codes.shape(), [rows, groups, 16 | 32]
                if scales.shape() == [rows, groups] && groups == columns.div_ceil(Self::GROUP));
        require!(
            fits,
            "packed",
            "{codes:?} and {scales:?} are not the codes and scales of {columns} columns"
        );
        // A GPU reads eight bytes at a time.
        let is_aligned = codes.address().is_multiple_of(8);
        let codes = if is_aligned { codes.dense(DType::U8) } else { codes.copied(DType::U8) }?;
        Ok(Self { codes, scales: scales.dense(DType::F16)?, columns })
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.codes.shape()[0], self.columns]
    }

    /// The number of bits in a code, which is 8 or 4.
    pub fn bits(&self) -> usize {
        8 * self.codes.shape()[2] / Self::GROUP
    }

    pub(crate) fn codes(&self) -> &Tensor {
        &self.codes
    }

    pub(crate) fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// Looks up rows as [`embedding`](crate::ops::embedding) does, and unpacks only those, to FP32.
    pub fn rows(&self, ids: &Tensor) -> Result<Tensor> {
        require_ids("embedding", ids, self.shape()[0])?;
        let flat = ids.reshaped(&[ids.len()])?;
        let [_, groups, bytes] = self.codes.dims()?;
        let codes = rows("embedding", &self.codes.flatten(1)?, &flat)?;
        let codes = codes.reshaped(&[ids.len(), groups, bytes])?;
        let picked = Self::new(&codes, &rows("embedding", &self.scales, &flat)?, self.columns)?;
        picked.unpack(DType::F32)?.reshaped(&[ids.shape(), &[self.columns]].concat())
    }
}
