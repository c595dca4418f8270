//! The CPU's worker threads, and their scratch memory.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

static THREADS: LazyLock<AtomicUsize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from).into());
static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
    rayon::ThreadPoolBuilder::new().num_threads(threads().max(2) - 1).build().unwrap()
});

/// The number of threads that CPU kernels use: by default, the cores that the process may use.
pub fn threads() -> usize {
    THREADS.load(Ordering::Relaxed)
}

/// Sets the number of threads that CPU kernels use. It changes no bit of any result.
pub fn set_threads(count: usize) -> Result<()> {
    if !(1..=1024).contains(&count) {
        return Err(Error::Setting(format!("{count} threads is not from 1 to 1024")));
    }
    THREADS.store(count, Ordering::Relaxed);
    Ok(())
}

/// Runs `task(0)` to `task(count - 1)`, each once, on all threads.
pub(crate) fn parallel(count: usize, task: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || loop {
        let i = next.fetch_add(1, Ordering::Relaxed);
        if i >= count {
            break;
        }
        task(i)
    };
    POOL.in_place_scope(|s| {
        for _ in 1..threads().min(count) {
            s.spawn(|_| work())
        }
        work()
    });
}

/// Runs `task` on consecutive ranges of `0..count`, on all threads. A range holds as many items
/// of `size` elements as are worth handing to another thread.
pub(crate) fn parallel_ranges(
    count: usize,
    size: usize,
    task: impl Fn(std::ops::Range<usize>) + Sync,
) {
    const TASK_ELEMENTS: usize = 8192;
    let step = TASK_ELEMENTS.div_ceil(size.max(1));
    parallel(count.div_ceil(step), |i| task(i * step..count.min((i + 1) * step)));
}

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
    memory.resize(memory.len().max(needed), CacheLine([0; 64]));
    let mut rest = &mut memory[..];
    let result = body(lengths.map(|len| {
        let buffer = rest.split_off_mut(..lines(len)).expect("sized above");
        &mut bytemuck::cast_slice_mut(buffer)[..len]
    }));
    SCRATCH.with_borrow_mut(|spare| spare.push(memory));
    result
}
