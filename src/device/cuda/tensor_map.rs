//! Tensor maps, which describe a matrix or the windows of images to Hopper's copy engine (TMA).

use cudarc::driver::sys;

use super::Gpu;

/// Mirrors `TensorMap` in `kernels/hopper.cuh`.
#[repr(C, align(128))]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct TensorMap([u64; 16]);

impl TensorMap {
    /// Describes matrices with contiguous, aligned rows, whose elements have 1 or 2 `bytes`. They are copied
    /// in swizzled boxes that are 128 bytes wide. `axes` has the size and the stride of the columns, the rows and two
    /// batch axes. The result is `None` if TMA cannot take that layout, as when an axis is broadcast.
    pub fn new(
        gpu: &Gpu,
        bytes: usize,
        box_rows: u32,
        address: u64,
        axes: [(usize, usize); 4],
    ) -> Option<Self> {
        let sizes = axes.map(|(size, _)| size as u64);
        let mut map = Self([0; 16]);
        let element = bytes as u64;
        let row = (element * sizes[0]).next_multiple_of(16);
        // The stride of an axis of one entry is never used, but it is checked.
        let strides =
            [1, 2, 3].map(|i| if sizes[i] == 1 { row } else { element * axes[i].1 as u64 });
        let fits = sizes.iter().all(|&size| size < 1 << 30)
            && strides.iter().all(|stride| (element * sizes[0]..1 << 40).contains(stride))
            && strides.iter().all(|stride| stride.is_multiple_of(16));
        // The tensors of a dry run have no address that the driver could describe.
        if super::is_dry() {
            return fits.then_some(map);
        }
        gpu.bind().ok().filter(|()| fits)?;
        // SAFETY: the map has the driver's size and alignment, and each array the length for rank 4.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                match bytes {
                    1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                },
                4,
                address as *mut _,
                sizes.as_ptr(),
                strides.as_ptr(),
                [128 / bytes as u32, box_rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().ok().map(|()| map)
    }
}

/// The path on which TMA's im2col mode moves a window over 16-bit images of
/// `[batch, height, width, channels]`. Each pair is `[horizontal, vertical]`, as the driver has it.
pub(crate) struct Im2col {
    image: [usize; 2],
    /// The first window's corner, from the image's first pixel.
    lower: [i32; 2],
    /// The last window's corner, from the image's last pixel.
    upper: [i32; 2],
    stride: [u32; 2],
}

impl Im2col {
    /// Takes pairs of `[vertical, horizontal]`: the size of an image, the corners of the first and
    /// the last window, the stride, and the distance from a corner to the last tap. The result is
    /// `None` if they are past TMA's limits.
    pub fn new(
        image: [usize; 2],
        [first, last]: [[isize; 2]; 2],
        stride: [usize; 2],
        reach: [usize; 2],
    ) -> Option<Self> {
        let lower = [1, 0].map(|i| first[i] as i32);
        let upper = [1, 0].map(|i| (last[i] - (image[i] as isize - 1)) as i32);
        let fits = lower.iter().chain(&upper).all(|&corner| i8::try_from(corner).is_ok())
            && (0..2).all(|i| stride[i] <= 8 && reach[i] < 256);
        let stride = [1, 0].map(|i| stride[i] as u32);
        fits.then_some(Self { image: [image[1], image[0]], lower, upper, stride })
    }

    /// Describes contiguous images, for swizzled copies of 64 channels of so many `windows`.
    pub fn map(
        &self,
        gpu: &Gpu,
        address: u64,
        batch: usize,
        channels: usize,
        windows: usize,
    ) -> Option<TensorMap> {
        let mut map = TensorMap([0; 16]);
        if super::is_dry() {
            return Some(map);
        }
        let [width, height] = self.image;
        let sizes = [channels, width, height, batch].map(|size| size as u64);
        let strides = [1, width, height * width].map(|pixels| (2 * channels * pixels) as u64);
        gpu.bind().ok()?;
        // SAFETY: the map has the driver's size and alignment, and each array the length for rank 4.
        let status = unsafe {
            sys::cuTensorMapEncodeIm2col(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                address as *mut _,
                sizes.as_ptr(),
                strides.as_ptr(),
                self.lower.as_ptr(),
                self.upper.as_ptr(),
                64,
                windows as u32,
                [1, self.stride[0], self.stride[1], 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().ok().map(|()| map)
    }
}
