//! Tensor maps, which describe a matrix to Hopper's copy engine (TMA).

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
            && strides.iter().all(|stride| (element * sizes[0]..1 << 40).contains(stride));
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
