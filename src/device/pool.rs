//! A caching allocator per device, so that a warm step asks the system for nothing.
//!
//! A GPU has one stream, so a freed buffer can be handed out at once: the kernels of its next
//! owner queue behind those of its last.

use std::alloc::Layout;
use std::cell::Cell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::cuda::graph::{is_recording, recording};
use super::{Buffer, Device, Memory, on_own_thread};
use crate::{Error, Result};

pub(super) static HOST: LazyLock<Pool> = LazyLock::new(|| Pool::new(Device::Cpu, usize::MAX));

/// New memory is filled with this byte, because a float whose bits are all ones is NaN.
const POISON: u8 = 0xff;

thread_local! {
    /// A dry run has a thread to itself, on which these pools stand in for the CPU's and the device's.
    static DRY: Cell<Option<[&'static Pool; 2]>> = const { Cell::new(None) };
}

/// Whether this thread only counts bytes, and runs no kernel.
pub(crate) fn is_dry() -> bool {
    DRY.get().is_some()
}

pub(super) fn dry_pool(device: Device) -> Option<&'static Pool> {
    DRY.get().map(|pools| pools[usize::from(device != Device::Cpu)])
}

/// Runs `work` on pools that only count bytes. See [`needs`](crate::memory::needs).
pub(crate) fn dry_run(device: Device, work: impl FnOnce() -> Result<()> + Send) -> Result<Memory> {
    // A tensor could outlive the run, so the pools are never freed. Each takes a few words.
    let pools = [Device::Cpu, device].map(|device| {
        &*Box::leak(Box::new(Pool { is_dry: true, ..Pool::new(device, usize::MAX) }))
    });
    on_own_thread(|| {
        DRY.set(Some(pools));
        work()
    })?;
    let state = pools[usize::from(device != Device::Cpu)].state.lock();
    Ok(Memory { peak: state.memory.peak, limit: device.memory()?.limit, ..state.fullest })
}

pub(crate) struct Pool {
    pub device: Device,
    /// Whether this pool belongs to a dry run, and so hands out buffers without memory.
    pub is_dry: bool,
    state: Mutex<State>,
}

struct State {
    /// The addresses of free blocks, by size.
    cache: HashMap<usize, Vec<u64>>,
    memory: Memory,
    /// Whether each buffer gets an allocation of its own. See [`Device::bypass_pool`].
    bypassed: bool,
    /// Whether a buffer may take a larger block. See [`Device::share_blocks`].
    shares: bool,
    recent_peak: usize,
    /// In a dry run, these are the counts at the moment when the most bytes were reserved.
    fullest: Memory,
}

/// Rounds a size up by at most a sixteenth, so that buffers of similar sizes can share blocks.
pub(super) fn block_size(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 32).max(256))
}

/// The driver maps a GPU's memory in granules of this size. Blocks of up to half a granule share them.
const GRANULE: usize = 2 << 20;

/// Says how many of a GPU's `free` bytes its pool may take. The rest is for what the driver allocates
/// later: kernels' code as it is first used, graphs, cuBLAS's workspace, the unused ends of shared
/// granules and, among several ranks, NCCL's buffers. A nearly full card still gets three quarters.
pub(super) fn usable_bytes(free: usize, ranks: usize) -> usize {
    const FOR_THE_DRIVER: usize = 512 << 20;
    const FOR_NCCL: usize = 1 << 30;
    let room = FOR_THE_DRIVER + if ranks > 1 { FOR_NCCL } else { 0 };
    free - room.min(free / 4 / GRANULE * GRANULE)
}

/// Host blocks start on a cache line.
fn host_layout(block: usize) -> Option<Layout> {
    Layout::from_size_align(block, 64).ok()
}

/// Asks for huge pages wherever a range covers one. A matmul strides over more small pages than
/// the processor's TLB holds.
pub(super) fn advise<T>(_range: *mut [T]) {
    #[cfg(target_os = "linux")]
    if _range.len() * size_of::<T>() >= 1 << 16 {
        let start = _range.cast::<u8>();
        let skipped = _range.addr() % 4096;
        let len = skipped + _range.len() * size_of::<T>();
        // SAFETY: this advice changes no contents, and a refusal does no harm.
        unsafe { libc::madvise(start.wrapping_sub(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

impl Pool {
    pub(super) fn new(device: Device, limit: usize) -> Self {
        let bypassed = std::env::var("HALFSTEP_POOL").is_ok_and(|mode| mode == "strict");
        let memory = Memory { limit, ..Memory::default() };
        let state = State {
            cache: HashMap::new(),
            memory,
            bypassed,
            shares: false,
            recent_peak: 0,
            fullest: memory,
        };
        Self { device, is_dry: false, state: Mutex::new(state) }
    }

    pub(super) fn memory(&self) -> Memory {
        self.state.lock().memory
    }

    pub(super) fn reset_peaks(&self) {
        let memory = &mut self.state.lock().memory;
        memory.peak = memory.live;
        memory.peak_saved = memory.saved;
    }

    /// Runs `body`, which frees all that it allocates, and leaves the peaks as they were.
    pub fn keeping_peaks<R>(&self, body: impl FnOnce() -> R) -> R {
        let peak = self.memory().peak;
        let recent_peak = self.state.lock().recent_peak;
        let result = body();
        let state = &mut *self.state.lock();
        state.memory.peak = peak.max(state.memory.live);
        state.recent_peak = recent_peak.max(state.memory.live);
        result
    }

    /// Returns the most bytes that were live at once since the last call.
    pub fn take_recent_peak(&self) -> usize {
        let state = &mut *self.state.lock();
        std::mem::replace(&mut state.recent_peak, state.memory.live)
    }

    pub(super) fn limit(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.memory.limit = bytes;
        self.empty_cache(&mut state);
    }

    pub(super) fn bypass(&self) {
        let mut state = self.state.lock();
        state.bypassed = true;
        self.empty_cache(&mut state);
    }

    pub(super) fn share(&self, shares: bool) {
        self.state.lock().shares = shares;
    }

    /// Counts bytes into, or out of, one of the kinds of live bytes.
    pub fn count(&self, kind: fn(&mut Memory) -> &mut usize, change: isize) {
        let memory = &mut self.state.lock().memory;
        *kind(memory) = kind(memory).wrapping_add_signed(change);
        memory.peak_saved = memory.peak_saved.max(memory.saved);
    }

    /// Returns a buffer with arbitrary contents. It tries the blocks that a graph being recorded has
    /// freed, the cache, and the system, and makes room by giving back the first two.
    pub fn allocate(&'static self, bytes: usize) -> Result<Buffer> {
        let mut state = self.state.lock();
        let mut block = if state.bypassed { bytes.max(1) } else { block_size(bytes) };
        let on_gpu = self.device != Device::Cpu;
        let spare = (on_gpu && !state.bypassed).then(|| recording(|graph| graph.reuse(block)));
        let spare = spare.flatten().flatten().map(|spare| ManuallyDrop::new(spare).address);
        // A graph keeps its blocks, and reuses those that it has freed by their exact size.
        if state.shares && !state.bypassed && !is_recording() {
            block = self.shared_block(&mut state, block);
        }
        let mut address = spare.or_else(|| state.cache.get_mut(&block)?.pop());
        if address.is_none() {
            address = self.reserve(&mut state, block)?;
        }
        if address.is_none() {
            self.empty_cache(&mut state);
            address = self.reserve(&mut state, block)?;
        }
        if address.is_none()
            && let Some(spares) = recording(|graph| graph.give_up()).filter(|_| on_gpu)
        {
            for spare in spares.into_iter().map(ManuallyDrop::new) {
                self.release(&mut state.memory, spare.address, spare.block);
            }
            address = self.reserve(&mut state, block)?;
        }
        let memory = &mut state.memory;
        let address = address.ok_or_else(|| Error::OutOfMemory {
            device: self.device.to_string(),
            requested: bytes,
            live: memory.live,
            breakdown: memory.breakdown(),
        })?;
        memory.live += bytes;
        memory.peak = memory.peak.max(memory.live);
        state.recent_peak = state.recent_peak.max(state.memory.live);
        if self.is_dry && state.memory.reserved >= state.fullest.reserved {
            state.fullest = state.memory;
        }
        if on_gpu {
            recording(|graph| graph.allocated(address));
        }
        Ok(Buffer { pool: self, address, bytes, block })
    }

    /// Returns the size of the smallest cached block that is from once to twice as large as `block`.
    /// If there is none, a new block will take the place of a smaller one, which this frees.
    fn shared_block(&self, state: &mut State, block: usize) -> usize {
        let cached =
            || state.cache.iter().filter(|(_, all)| !all.is_empty()).map(|(&size, _)| size);
        if let Some(larger) = cached().filter(|&size| size >= block && size / 2 <= block).min() {
            return larger;
        }
        if let Some(smaller) = cached().filter(|size| (block / 2..block).contains(size)).max()
            && let Some(address) = state.cache.get_mut(&smaller).and_then(Vec::pop)
        {
            self.release(&mut state.memory, address, smaller);
        }
        block
    }

    /// The bytes that a block takes from the system.
    fn footprint(&self, block: usize) -> usize {
        if self.device == Device::Cpu || block <= GRANULE / 2 {
            return block;
        }
        block.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX)
    }

    /// Takes a block from the system, or gives `None` if there is no room.
    fn reserve(&self, state: &mut State, block: usize) -> Result<Option<u64>> {
        if self.footprint(block) > state.memory.limit.saturating_sub(state.memory.reserved) {
            return Ok(None);
        }
        let address = match self.device.gpu()? {
            _ if self.is_dry => Some(256),
            Some(gpu) => gpu.allocate(block, state.bypassed.then_some(POISON))?,
            None => host_layout(block).and_then(|layout| {
                // SAFETY: the size is not zero. The block is filled before use, so that slices
                // of it never hold uninitialized bytes.
                unsafe {
                    let start = std::ptr::NonNull::new(std::alloc::alloc(layout))?;
                    advise(std::ptr::slice_from_raw_parts_mut(start.as_ptr(), block));
                    start.write_bytes(POISON, block);
                    Some(start.as_ptr() as u64)
                }
            }),
        };
        state.memory.reserved += address.map_or(0, |_| self.footprint(block));
        Ok(address)
    }

    fn release(&self, memory: &mut Memory, address: u64, block: usize) {
        memory.reserved -= self.footprint(block);
        match (self.device.gpu(), host_layout(block)) {
            _ if self.is_dry => {}
            (Ok(Some(gpu)), _) => gpu.free(address),
            // SAFETY: `reserve` allocated this block with this layout, and no buffer refers to it.
            (Ok(None), Some(layout)) => unsafe { std::alloc::dealloc(address as *mut u8, layout) },
            _ => unreachable!("the block came from this device"),
        }
    }

    fn empty_cache(&self, state: &mut State) {
        for (block, addresses) in state.cache.drain() {
            for address in addresses {
                self.release(&mut state.memory, address, block);
            }
        }
    }
}

impl Buffer {
    /// Makes a buffer of this one's pool that has no memory.
    pub fn absent(&self) -> Self {
        Self { pool: self.pool, address: 0, bytes: 0, block: 0 }
    }

    pub fn is_absent(&self) -> bool {
        self.block == 0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.is_absent() {
            return;
        }
        self.pool.state.lock().memory.live -= self.bytes;
        // A graph keeps the blocks that it touched, but they no longer count as live.
        let on_gpu = self.pool.device != Device::Cpu;
        if on_gpu && recording(|graph| graph.freed(Self { bytes: 0, ..*self })).is_some() {
            return;
        }
        let mut state = self.pool.state.lock();
        if state.bypassed || self.pool.is_dry {
            self.pool.release(&mut state.memory, self.address, self.block);
        } else {
            state.cache.entry(self.block).or_default().push(self.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(limit: usize) -> &'static Pool {
        let pool = Pool::new(Device::Cpu, limit);
        pool.state.lock().bypassed = false;
        Box::leak(Box::new(pool))
    }

    #[test]
    fn a_freed_block_is_reused_and_bytes_are_counted() {
        let pool = pool(usize::MAX);
        let first = pool.allocate(1000).unwrap();
        let _kept = pool.allocate(10).unwrap();
        let address = first.address;
        drop(first);
        let again = pool.allocate(990).unwrap();
        assert_eq!(again.address, address);
        let memory = pool.memory();
        assert_eq!((memory.live, memory.peak, memory.reserved), (1000, 1010, 1024 + 256));
    }

    #[test]
    fn shared_blocks_keep_the_cache_small_while_sizes_change() {
        let reserved_after = |shares| {
            let pool = pool(usize::MAX);
            pool.share(shares);
            for kib in (40..=64).chain((33..64).rev()) {
                drop([pool.allocate(kib << 10).unwrap(), pool.allocate(kib << 10).unwrap()]);
            }
            pool.memory().reserved
        };
        assert_eq!(reserved_after(true), 2 * (64 << 10));
        assert!(reserved_after(false) > 20 * (64 << 10));
    }

    #[test]
    fn a_gpu_keeps_room_for_the_driver_and_more_among_ranks() {
        assert_eq!(usable_bytes(80 << 30, 1), (80 << 30) - (512 << 20));
        assert_eq!(usable_bytes(80 << 30, 8), (80 << 30) - (1536 << 20));
        assert_eq!(usable_bytes(1 << 30, 8), 768 << 20);
    }

    #[test]
    fn a_capped_pool_empties_its_cache_before_it_refuses() {
        let pool = pool(4096);
        drop(pool.allocate(3000).unwrap());
        let _held = pool.allocate(2048).unwrap();
        let refusal = pool.allocate(2049).err().unwrap();
        assert!(matches!(refusal, Error::OutOfMemory { requested: 2049, live: 2048, .. }));
    }
}
