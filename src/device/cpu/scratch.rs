//! Working memory for CPU kernels. It belongs to a thread, and is not counted in the pool.

use std::cell::RefCell;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

thread_local!(static SCRATCH: RefCell<Vec<Vec<CacheLine>>> = RefCell::default());

/// Lends `body` buffers of the given lengths, with arbitrary contents, each on its own cache
/// lines. The thread keeps the memory for its next call.
pub(crate) fn scratch<T: bytemuck::Pod, const N: usize, R>(
    lengths: [usize; N],
    body: impl FnOnce([&mut [T]; N]) -> R,
) -> R {
    let lines = |len: usize| (len * size_of::<T>()).div_ceil(size_of::<CacheLine>());
    let mut memory = SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_default();
    let needed = lengths.map(lines).iter().sum();
    if memory.len() < needed {
        memory = Vec::with_capacity(needed);
        crate::device::pool::advise(memory.spare_capacity_mut());
        memory.resize(needed, CacheLine([0; 64]));
    }
    let mut rest = &mut memory[..];
    let result = body(lengths.map(|len| {
        let buffer = rest.split_off_mut(..lines(len)).expect("sized above");
        &mut bytemuck::cast_slice_mut(buffer)[..len]
    }));
    SCRATCH.with_borrow_mut(|spare| spare.push(memory));
    result
}
