//! `cuTensorMapEncodeTiled`.

use std::slice::from_raw_parts;

use super::in_context;
use crate::tensor_map::ALIGNMENT;
use crate::{Status, TensorMap};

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
    // By `CUtensorMapDataType`.
    const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];
    in_context(|device| {
        if device.gpu().arch < 90 {
            return Err(Status::NotSupported.because("tensor maps need compute capability 9.0"));
        } else if device.gpu().wrong.as_deref() == Some("cuTensorMapEncodeTiled") {
            return Err(
                Status::InvalidValue.because("refused a tensor map, as HALFSTEP_SIM_WRONG asks")
            );
        } else if map.is_null() || !map.addr().is_multiple_of(ALIGNMENT) || !(1..=5).contains(&rank)
        {
            return Err(Status::InvalidValue
                .because("a tensor map is aligned to 128 bytes, and has a rank of 1 to 5"));
        }
        let rank = rank as usize;
        // SAFETY: the arrays have these lengths.
        let (sizes, strides, box_sizes, element_strides) = unsafe {
            (
                from_raw_parts(sizes, rank),
                from_raw_parts(strides, rank - 1),
                from_raw_parts(box_sizes, rank),
                from_raw_parts(element_strides, rank),
            )
        };
        let is_plain = (interleave, fill) == (0, 0)
            && swizzle.max(l2_promotion) <= 3
            && element_strides.iter().all(|&stride| stride == 1);
        let Some(&element) = ELEMENT_BYTES.get(data_type as usize).filter(|_| is_plain) else {
            return Err(Status::NotSupported.because("this kind of tensor map is not simulated"));
        };
        let encoded = TensorMap::new(element, address, sizes, strides, box_sizes, 16 << swizzle)?;
        // SAFETY: `map` points to 128 aligned bytes.
        unsafe { map.write(encoded) };
        Ok(())
    })
}
