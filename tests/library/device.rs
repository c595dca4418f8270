//! Moving data to a device, and counting its memory.

use super::*;

#[test]
fn uploads_arrive_whole_though_their_source_changes_at_once() {
    // Together these go round the ring of pinned memory twice, and one is larger than the ring.
    let lengths = [1, 700_001, 3, 1 << 20, 4_500_000, 5, 900_000, 1 << 20, 77];
    on_each_device(|device| {
        let mut source = Vec::new();
        let mut tensors = Vec::new();
        for (first, len) in (0..).zip(lengths) {
            source.clear();
            source.extend(first..first + len);
            tensors.push(Tensor::from_slice::<i32>(&source, &[source.len()], device)?);
            source.fill(-1);
        }
        for ((first, len), tensor) in (0..).zip(lengths).zip(tensors) {
            assert!(tensor.to_vec::<i32>()?.into_iter().eq(first..first + len), "{len} elements");
        }
        Ok(())
    });
}

#[test]
fn a_gpus_large_tensors_count_as_whole_granules() {
    const MIB: usize = 1 << 20;
    on_each_device(|device| {
        for (bytes, on_gpu) in [(MIB / 2, MIB / 2), (MIB * 5 / 4, 2 * MIB), (5 * MIB, 6 * MIB)] {
            let work = || Tensor::zeros(&[bytes], DType::U8, device).map(drop);
            let reserved = halfstep::memory::needs(device, work)?.reserved;
            assert_eq!(reserved, if device == Device::Cpu { bytes } else { on_gpu });
        }
        Ok(())
    });
}
