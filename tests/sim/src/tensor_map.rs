//! Tensor maps: what `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col` accept, and the 128 bytes
//! that they make of it. A real driver's bytes are opaque, so these are our own.

use std::ops::Range;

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
    pub(crate) swizzle: u16,
    /// In im2col mode, how a window moves along the width and the height. The steps are 0 in tiled mode.
    paths: [Path; 2],
}

/// The places of a window's corner along one axis of an image.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Path {
    /// The first place, from the image's first pixel.
    lower: i8,
    /// The limit of the places, from the image's last pixel.
    upper: i8,
    step: u8,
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
            swizzle: swizzle as u16,
            paths: Zeroable::zeroed(),
        };
        map.sizes[..rank].copy_from_slice(sizes);
        map.strides[1..rank].copy_from_slice(strides);
        map.box_sizes[..rank].copy_from_slice(box_sizes);
        Ok(map)
    }

    /// Turns a map of `[channels, width, height, batch]`, whose box is one pixel, into an im2col map.
    /// Its copies take that pixel from each of so many `windows`. The pairs are `[width, height]`.
    pub fn into_im2col(
        mut self,
        [lower, upper]: [[i32; 2]; 2],
        steps: [u32; 2],
        windows: u32,
    ) -> Result<TensorMap> {
        let refuse = |rule| Status::InvalidValue.because(format!("refused a tensor map: {rule}"));
        if !(1..=1024).contains(&windows) {
            return Err(refuse("a column must have 1 to 1,024 pixels"));
        }
        for i in 0..2 {
            let (Ok(lower), Ok(upper)) = (lower[i].try_into(), upper[i].try_into()) else {
                return Err(refuse("the corners must be -128 to 127"));
            };
            if !(1..=8).contains(&steps[i]) {
                return Err(refuse("the element strides must be 1 to 8"));
            }
            self.paths[i] = Path { lower, upper, step: steps[i] as u8 };
            if self.places(i).is_empty() {
                return Err(refuse("the bounding box must have an area"));
            }
        }
        self.box_sizes[1] = windows;
        Ok(self)
    }

    pub(crate) fn is_im2col(&self) -> bool {
        self.paths[0].step > 0
    }

    /// The bounding box of a window's corner, along the width (0) or the height (1).
    fn places(&self, i: usize) -> Range<i64> {
        self.paths[i].lower.into()..self.sizes[i + 1] as i64 + i64::from(self.paths[i].upper)
    }

    /// Lists the coordinates at which the rows of a copy start. In im2col mode, `corner` is the first
    /// window's, `tap` is added to each, and the result is `None` if either is out of its range.
    pub(crate) fn rows(&self, corner: [i64; 5], tap: Option<[i64; 2]>) -> Option<Vec<[i64; 5]>> {
        let count = self.box_bytes() / self.row_bytes();
        let Some(tap) = tap else {
            let start = |mut row: usize| {
                let mut at = corner;
                for (at, &size) in at.iter_mut().zip(&self.box_sizes).skip(1) {
                    *at += (row % size as usize) as i64;
                    row /= size as usize;
                }
                at
            };
            return Some((0..count).map(start).collect());
        };
        let next = |window: &[i64; 5]| {
            let mut next = *window;
            for i in 0..2 {
                next[i + 1] += i64::from(self.paths[i].step);
                if self.places(i).contains(&next[i + 1]) {
                    return Some(next);
                }
                next[i + 1] = self.places(i).start;
            }
            next[3] += 1;
            Some(next)
        };
        let windows = std::iter::successors(Some(corner), next).take(count);
        let is_valid = (0..2).all(|i| self.places(i).contains(&corner[i + 1]) && tap[i] < 256);
        is_valid.then(|| windows.map(|[c, x, y, n, _]| [c, x + tap[0], y + tap[1], n, 0]).collect())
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

    /// What lies inside the tensor of the row that starts at `corner`: its offset in the row, its
    /// address and its length, all in bytes.
    pub(crate) fn row(&self, corner: [i64; 5]) -> Option<(usize, u64, usize)> {
        let [first, end] =
            [0, self.box_sizes[0].into()].map(|at| (corner[0] + at).clamp(0, self.sizes[0] as i64));
        let (element, mut address) =
            (self.strides[0] as usize, self.address + first as u64 * self.strides[0]);
        for (axis, start) in corner.into_iter().enumerate().skip(1) {
            let at = u64::try_from(start).ok().filter(|&at| at < self.sizes[axis])?;
            address += at * self.strides[axis];
        }
        (first < end).then(|| {
            ((first - corner[0]) as usize * element, address, (end - first) as usize * element)
        })
    }
}
