//! Tensor maps: what `cuTensorMapEncodeTiled` accepts, and the 128 bytes that it makes of it. A real
//! driver's bytes are opaque, so these are our own.

use bytemuck::{Pod, Zeroable};

use crate::{Result, Status};

/// The alignment of `CUtensorMap` in the header of CUDA 13. Older headers ask for 64.
pub const ALIGNMENT: usize = 128;
const MAGIC: u64 = u64::from_le_bytes(*b"tile map");

/// A tensor in global memory, and the box of it that one copy moves. Axes run from the innermost.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TensorMap {
    magic: u64,
    pub(crate) address: u64,
    pub(crate) sizes: [u64; 5],
    /// In bytes. The first is an element's size.
    pub(crate) strides: [u64; 5],
    pub(crate) box_sizes: [u32; 5],
    pub(crate) rank: u32,
    /// The bytes within which chunks are swizzled. 16 is no swizzle.
    pub(crate) swizzle: u64,
}

/// Where a byte of shared memory really lies: its 16-byte chunk's place within `span` bytes is XORed
/// with the number of its 128-byte line.
#[inline(always)]
pub fn swizzled(address: usize, span: usize) -> usize {
    address ^ (address >> 3 & (span - 16))
}

impl TensorMap {
    /// `strides` are of the axes after the first. `swizzle` is 16 for none, 32, 64 or 128.
    pub fn new(
        element: u64,
        address: u64,
        sizes: &[u64],
        strides: &[u64],
        box_sizes: &[u32],
        swizzle: u64,
    ) -> Result<TensorMap> {
        let row = u64::from(box_sizes.first().copied().unwrap_or(0)) * element;
        let rules = [
            ((1..=5).contains(&sizes.len()), "the rank must be 1 to 5"),
            (address != 0 && address.is_multiple_of(16), "the address must be a multiple of 16"),
            (sizes.iter().all(|size| (1..=1 << 32).contains(size)), "sizes must be 1 to 2^32"),
            (
                strides.iter().all(|x| x.is_multiple_of(16) && (16..1 << 40).contains(x)),
                "strides must be multiples of 16, above 0 and below 2^40",
            ),
            (
                box_sizes.iter().all(|size| (1..=256).contains(size)),
                "a box's sizes must be 1 to 256",
            ),
            (row.is_multiple_of(16), "a box's rows must be a multiple of 16 bytes"),
            (swizzle == 16 || row == swizzle, "a box's rows must be as long as the swizzle"),
        ];
        if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(Status::InvalidValue.because(format!("refused a tensor map: {rule}")));
        }
        let rank = sizes.len();
        let mut map = TensorMap {
            magic: MAGIC,
            address,
            sizes: [1; 5],
            strides: [element; 5],
            box_sizes: [1; 5],
            rank: rank as u32,
            swizzle,
        };
        map.sizes[..rank].copy_from_slice(sizes);
        map.strides[1..rank].copy_from_slice(strides);
        map.box_sizes[..rank].copy_from_slice(box_sizes);
        Ok(map)
    }

    pub(crate) fn read(bytes: &[u8]) -> Option<TensorMap> {
        Some(bytemuck::pod_read_unaligned::<TensorMap>(bytes)).filter(|map| map.magic == MAGIC)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.box_sizes[0] as usize * self.strides[0] as usize
    }

    pub(crate) fn box_bytes(&self) -> usize {
        self.row_bytes() * self.box_sizes[1..].iter().map(|&size| size as usize).product::<usize>()
    }

    /// What lies inside the tensor of a row of the box at `corner`: its offset in the row, its
    /// address and its length, all in bytes.
    pub(crate) fn row(&self, corner: [i64; 5], mut row: usize) -> Option<(usize, u64, usize)> {
        let [first, end] =
            [0, self.box_sizes[0].into()].map(|at| (corner[0] + at).clamp(0, self.sizes[0] as i64));
        let (element, mut address) =
            (self.strides[0] as usize, self.address + first as u64 * self.strides[0]);
        for (axis, start) in corner.into_iter().enumerate().skip(1) {
            let size = self.box_sizes[axis] as usize;
            let at = u64::try_from(start + (row % size) as i64)
                .ok()
                .filter(|&at| at < self.sizes[axis])?;
            (address, row) = (address + at * self.strides[axis], row / size);
        }
        (first < end).then(|| {
            ((first - corner[0]) as usize * element, address, (end - first) as usize * element)
        })
    }
}
