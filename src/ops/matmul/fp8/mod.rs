//! Products in FP8, for the tensor cores of Hopper and Ada and for the CPU's simulation of them.
//!
//! `quantizer.rs` makes [`Fp8`] matrices, `cuda.rs` and `cpu.rs` multiply two of them, and
//! `linear.rs` has the three products of a linear layer. `docs/kernels/fp8.md` describes them all.

pub(super) mod cpu;
pub(super) mod cuda;
pub(super) mod linear;
pub(crate) mod quantizer;

use crate::device::index;
use crate::{DType, Device, Format, Group, Result, Rounding, Tensor};

/// The number of products after which a short sum is added to an FP32 one. It is also the size of a
/// block or a tile that shares a scale. It mirrors `FP8_BLOCK` in `kernels/fp8.cuh`.
pub(super) const BLOCK: usize = 128;

/// A matrix of one byte for each value, with its scales. A product sums along its rows.
#[derive(Clone)]
pub(crate) struct Fp8 {
    /// This tensor is `[1, outer, depth]` in U8, with aligned rows.
    pub codes: Tensor,
    /// These FP32 numbers are laid out as [`Fp8::layout`] says.
    pub scales: Tensor,
    pub rounding: Rounding,
}

/// Where each scale of a matrix is. It mirrors `Scales` in `kernels/fp8.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Scales {
    address: u64,
    last_tile: u32,
    tile_stride: u32,
    row_stride: u32,
    block_stride: u32,
}

impl Scales {
    /// The index of the scale of a row, in block number `block` of its depth.
    fn index(&self, row: usize, block: usize) -> usize {
        row / BLOCK * self.tile_stride as usize
            + row % BLOCK * self.row_stride as usize
            + block * self.block_stride as usize
    }
}

/// Lists the magnitude of each code from 0 to 127. Those that are not finite are NaN.
fn magnitudes(format: Format) -> [f32; 128] {
    let (fraction_bits, bias) = if format == Format::FP8_E5M2 { (2, 15) } else { (3, 7) };
    std::array::from_fn(|code| {
        let binade = (code >> fraction_bits).max(1);
        let steps = code - ((binade - 1) << fraction_bits);
        let magnitude = steps as f32 * 2f32.powi(binade as i32 - bias - fraction_bits);
        if magnitude <= format.max() { magnitude } else { f32::NAN }
    })
}

impl Fp8 {
    fn empty([outer, depth]: [usize; 2], rounding: Rounding, device: Device) -> Result<Self> {
        let tiles = outer.div_ceil(BLOCK);
        let count = match rounding.group() {
            Group::Tensor => 1,
            Group::Row => tiles * BLOCK,
            Group::Block(_) => tiles * BLOCK * depth.div_ceil(BLOCK),
            Group::Tile(_) => tiles * depth.div_ceil(BLOCK),
        };
        index(count.max(outer).max(depth))?;
        Ok(Self {
            codes: Tensor::empty_aligned(&[1, outer, depth], DType::U8, device)?,
            scales: Tensor::empty(&[count], DType::F32, device)?,
            rounding,
        })
    }

    /// Describes the scales. Those of one block of the depth lie together, in whole tiles of rows.
    fn layout(&self) -> Scales {
        let tiles = self.codes.shape()[1].div_ceil(BLOCK) as u32;
        let rows = BLOCK as u32;
        let [tile_stride, row_stride, block_stride] = match self.rounding.group() {
            Group::Tensor => [0, 0, 0],
            Group::Row => [rows, 1, 0],
            Group::Block(_) => [rows, 1, tiles * rows],
            Group::Tile(_) => [1, 0, tiles],
        };
        let address = self.scales.address();
        Scales { address, last_tile: tiles - 1, tile_stride, row_stride, block_stride }
    }

    /// Reads each code times its scale, row by row.
    #[cfg(feature = "check")]
    pub fn values(&self) -> Result<Vec<f32>> {
        let depth = self.codes.shape()[2];
        let layout = self.layout();
        let magnitudes = magnitudes(self.rounding.format);
        let scales = self.scales.to_vec::<f32>()?;
        let value = |(i, code): (usize, u8)| {
            let scale = scales[layout.index(i / depth, i % depth / BLOCK)];
            magnitudes[usize::from(code % 128)] * if code < 128 { scale } else { -scale }
        };
        Ok(self.codes.to_vec::<u8>()?.into_iter().enumerate().map(value).collect())
    }

    pub fn is_e5m2(&self) -> bool {
        self.rounding.format == Format::FP8_E5M2
    }
}
