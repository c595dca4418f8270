//! Encoding a tensor's values as llama.cpp reads them, a few rows at a time.

use half::{bf16, f16};

use super::container::Encoding;
use crate::models::Projection;
use crate::models::decoder::projection::Matrix;
use crate::models::quantize::gptq;
use crate::ops::Packed;
use crate::{DType, Result, Tensor};

/// About this many values are encoded at a time.
const VALUES_AT_ONCE: usize = 1 << 22;

/// A tensor on the CPU, whose rows are along its first axis. A stack of experts is one tall matrix.
pub enum Values {
    /// FP32 values that are stored as they are.
    Exact(Tensor),
    /// FP32 values that are rounded to this 16-bit dtype.
    Rounded(Tensor, DType),
    /// FP32 values that are packed in so many bits.
    ToPack(Tensor, usize),
    /// Integers and scales that are kept.
    Packed(Packed),
}

/// Calls `work` with the start and the length of each run of rows. A run is a multiple of `unit` long.
fn in_runs(
    rows: usize,
    columns: usize,
    unit: usize,
    mut work: impl FnMut(usize, usize) -> Result<()>,
) -> Result<()> {
    let step = VALUES_AT_ONCE.div_ceil(columns).next_multiple_of(unit);
    (0..rows).step_by(step).try_for_each(|start| work(start, step.min(rows - start)))
}

/// Chooses the 16-bit dtype that changes `matrix` least. That is BF16 for weights that came in BF16,
/// or that FP16 would overflow on, and otherwise nearly always FP16.
fn closest_dtype(matrix: &Tensor) -> Result<DType> {
    let [rows, columns] = matrix.dims()?;
    let mut errors = [0.0; 2];
    in_runs(rows, columns, 1, |start, count| {
        for x in matrix.narrow(0, start, count)?.to_vec::<f32>()? {
            errors[0] += f64::from(f16::from_f32(x).to_f32() - x).powi(2);
            errors[1] += f64::from(bf16::from_f32(x).to_f32() - x).powi(2);
        }
        Ok(())
    })?;
    Ok(if errors[0] <= errors[1] { DType::F16 } else { DType::BF16 })
}

/// Encodes rows as blocks, each of which is a scale and then 32 integers.
fn blocks(codes: &Tensor, scales: &Tensor) -> Result<Vec<u8>> {
    let size = codes.shape()[2];
    // Q4_0 adds 8 to each integer, where the packed format has two's complement.
    let flip = if size == Packed::GROUP { 0 } else { 0x88 };
    let mut bytes = Vec::new();
    for (scale, codes) in scales.to_bytes()?.chunks(2).zip(codes.to_bytes()?.chunks(size)) {
        bytes.extend(scale);
        bytes.extend(codes.iter().map(|byte| byte ^ flip));
    }
    Ok(bytes)
}

/// Reorders each head's rows, so that row 2i is the old row i, and row 2i + 1 the old row i + half.
fn interleave(bytes: &[u8], rows: usize, head_size: usize) -> Vec<u8> {
    let row = bytes.len() / rows;
    let mut ordered = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(row * head_size) {
        let (first, second) = head.split_at(head.len() / 2);
        for (a, b) in first.chunks(row).zip(second.chunks(row)) {
            ordered.extend(a);
            ordered.extend(b);
        }
    }
    ordered
}

impl Values {
    /// Takes a layer's matrix, with any adapter merged in. It gets 16 bits if there are no `bits`, or
    /// if its rows are not whole blocks.
    pub fn of_matrix(layer: &Projection, bits: Option<usize>) -> Result<Self> {
        let has_whole_blocks = layer.spec.inputs.is_multiple_of(Packed::GROUP);
        if let (Matrix::Packed(packed), None, true) =
            (&layer.matrix, &layer.adapter, has_whole_blocks)
        {
            return packed.value().map(Self::Packed);
        }
        let matrix = layer.merge_adapter(layer.cpu_weight()?)?;
        Ok(match bits.filter(|_| has_whole_blocks) {
            Some(bits) => Self::ToPack(matrix, bits),
            None => closest_dtype(&matrix).map(|dtype| Self::Rounded(matrix, dtype))?,
        })
    }

    pub fn encoding(&self) -> Encoding {
        let packed = |bits| if bits == 8 { Encoding::Q8_0 } else { Encoding::Q4_0 };
        match self {
            Self::Exact(_) => Encoding::F32,
            Self::Rounded(_, DType::F16) => Encoding::F16,
            Self::Rounded(..) => Encoding::BF16,
            Self::ToPack(_, bits) => packed(*bits),
            Self::Packed(matrix) => packed(matrix.bits()),
        }
    }

    /// Hands the encoded bytes to `write`, in order. `interleaved` is the size of the heads whose two
    /// halves are interleaved, if they are.
    pub fn encode(
        &self,
        interleaved: Option<usize>,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let [rows, columns] = match self {
            Self::Exact(x) | Self::Rounded(x, _) | Self::ToPack(x, _) => {
                [x.shape()[0], x.len() / x.shape()[0]]
            }
            Self::Packed(matrix) => matrix.shape(),
        };
        in_runs(rows, columns, interleaved.unwrap_or(1), |start, count| {
            let run = |x: &Tensor| x.narrow(0, start, count);
            let bytes = match self {
                Self::Exact(x) => run(x)?.to_bytes()?,
                Self::Rounded(x, dtype) => run(x)?.dense(*dtype)?.to_bytes()?,
                Self::ToPack(x, bits) => {
                    let packed = gptq::pack(&run(x)?, *bits, None)?;
                    blocks(packed.codes(), packed.scales())?
                }
                Self::Packed(matrix) => blocks(&run(matrix.codes())?, &run(matrix.scales())?)?,
            };
            match interleaved {
                Some(head_size) => write(&interleave(&bytes, count, head_size)),
                None => write(&bytes),
            }
        })
    }
}
