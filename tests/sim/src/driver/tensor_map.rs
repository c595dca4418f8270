//! `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`.

use std::slice::from_raw_parts;

use super::in_context;
use crate::tensor_map::ALIGNMENT;
use crate::{Result, Status, TensorMap};

/// The arguments that both calls take, in their order.
struct Request {
    map: *mut TensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    /// The interleave, the swizzle, the L2 promotion and the fill.
    options: [u32; 4],
}

fn not_simulated<T>() -> Result<T> {
    Err(Status::NotSupported.because("this kind of tensor map is not simulated"))
}

impl Request {
    /// Checks the request and writes the map. `finish` is given the function that makes a tiled map
    /// from the sizes of a box.
    ///
    /// # Safety
    ///
    /// The pointers must be as the driver's manual asks.
    unsafe fn encode(
        self,
        call: &str,
        finish: impl FnOnce(&dyn Fn(&[u32]) -> Result<TensorMap>) -> Result<TensorMap>,
    ) -> Status {
        // By `CUtensorMapDataType`.
        const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];
        let Request { map, data_type, rank, address, sizes, strides, options } = self;
        let [interleave, swizzle, l2_promotion, fill] = options;
        in_context(|device| {
            if device.gpu().arch < 90 {
                return Err(Status::NotSupported.because("tensor maps need compute capability 9.0"));
            } else if device.gpu().wrong.as_deref() == Some(call) {
                return Err(Status::InvalidValue
                    .because("refused a tensor map, as HALFSTEP_SIM_WRONG asks"));
            } else if map.is_null()
                || !map.addr().is_multiple_of(ALIGNMENT)
                || !(1..=5).contains(&rank)
            {
                return Err(Status::InvalidValue
                    .because("a tensor map is aligned to 128 bytes, and has a rank of 1 to 5"));
            }
            let rank = rank as usize;
            // SAFETY: the arrays have these lengths.
            let (sizes, strides) =
                unsafe { (from_raw_parts(sizes, rank), from_raw_parts(strides, rank - 1)) };
            let is_plain = (interleave, fill) == (0, 0) && swizzle.max(l2_promotion) <= 3;
            let Some(&element) = ELEMENT_BYTES.get(data_type as usize).filter(|_| is_plain) else {
                return not_simulated();
            };
            let encoded = finish(&|box_sizes| {
                TensorMap::new(element, address, sizes, strides, box_sizes, 16 << swizzle)
            })?;
            // SAFETY: `map` points to 128 aligned bytes.
            unsafe { map.write(encoded) };
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut TensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Status {
    let options = [interleave, swizzle, l2_promotion, fill];
    let request = Request { map, data_type, rank, address, sizes, strides, options };
    // SAFETY: the caller's arrays have an entry for each axis.
    unsafe {
        request.encode("cuTensorMapEncodeTiled", |tiled| {
            if from_raw_parts(element_strides, rank as usize).iter().any(|&stride| stride != 1) {
                return not_simulated();
            }
            tiled(from_raw_parts(box_sizes, rank as usize))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeIm2col(
    map: *mut TensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    lower_corner: *const [i32; 2],
    upper_corner: *const [i32; 2],
    channels: u32,
    pixels: u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Status {
    let options = [interleave, swizzle, l2_promotion, fill];
    let request = Request { map, data_type, rank, address, sizes, strides, options };
    // SAFETY: the caller's strides have an entry for each axis, and with four axes a corner has two.
    unsafe {
        request.encode("cuTensorMapEncodeIm2col", |tiled| {
            let &[1, across, down, 1] = from_raw_parts(element_strides, rank as usize) else {
                return not_simulated();
            };
            let corners = [*lower_corner, *upper_corner];
            tiled(&[channels, 1, 1, 1])?.into_im2col(corners, [across, down], pixels)
        })
    }
}
