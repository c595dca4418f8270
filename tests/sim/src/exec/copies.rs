//! `cp.async`. A copy is checked when it is issued, and lands only when its thread waits for it.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use super::access::check_alignment;
use super::global::Region;
use super::{Access, Context, Fault, Row, WARP, each_lane, lanes_in};
use crate::Status;
use crate::ptx::Space;

/// The operands of one instruction. Each lane reads `source_sizes` bytes and fills up with zeros.
pub struct AsyncCopy {
    pub destinations: [u64; WARP],
    pub sources: [u64; WARP],
    pub source_sizes: Row,
    pub size: usize,
}

/// The part of one instruction that has not landed.
struct Pending {
    lanes: u32,
    /// By lane: how many groups it had committed before.
    groups: Row,
    destinations: Row,
    sources: [*mut u8; WARP],
    source_sizes: Row,
    size: usize,
}

/// The copies that a warp has in flight.
#[derive(Default)]
pub struct Copies {
    pending: Vec<Pending>,
    /// By lane: how many groups it has committed.
    committed: Row,
}

impl Context<'_> {
    #[inline(always)]
    pub fn start_copies(&mut self, copy: &AsyncCopy) -> Result<(), Box<Fault>> {
        let (lanes, size) = (self.registers.active, copy.size);
        self.locate(lanes, Space::Shared, &copy.destinations, size, Access::AsyncWrite, |_, _| ())?;
        check_alignment(lanes, &copy.sources, size)?;
        let (region, mut sources) = (&mut { Region::EMPTY }, [std::ptr::null_mut(); WARP]);
        for lane in lanes_in(lanes) {
            let source_size = copy.source_sizes[lane] as usize;
            if source_size > size {
                let problem = format!("a source of {source_size} bytes for a copy of {size}");
                return Err(Fault::new(Status::LaunchFailed, lane, problem));
            } else if source_size > 0 {
                sources[lane] =
                    self.locate_global(region, lane, copy.sources[lane], source_size)?;
            }
        }
        if let Some(counter) = &mut self.counter {
            let reads = lanes_in(lanes).map(|lane| (copy.sources[lane], copy.source_sizes[lane]));
            counter.global(reads.filter(|&(_, bytes)| bytes > 0), size, Access::Read);
        }
        self.copies.pending.push(Pending {
            lanes,
            groups: self.copies.committed,
            destinations: each_lane(|lane| copy.destinations[lane] as u32),
            sources,
            source_sizes: copy.source_sizes,
            size,
        });
        Ok(())
    }

    pub fn commit_copies(&mut self) {
        lanes_in(self.registers.active).for_each(|lane| self.copies.committed[lane] += 1);
    }

    /// Lands the committed copies of the active lanes, but for their `keep` latest groups.
    pub fn wait_for_copies(&mut self, keep: u32) {
        let Copies { pending, committed } = &mut *self.copies;
        pending.retain_mut(|copy| {
            let old = |lane: usize| u32::from(committed[lane] - copy.groups[lane] > keep);
            let due = (0..WARP).fold(0, |due, lane| due | old(lane) << lane)
                & copy.lanes
                & self.registers.active;
            for lane in lanes_in(due) {
                let destination = copy.destinations[lane] as usize;
                copy.read(lane, self.shared.land(self.first_thread + lane, destination, copy.size));
            }
            copy.lanes &= !due;
            copy.lanes != 0
        });
    }
}

impl Pending {
    #[inline(always)]
    fn read(&self, lane: usize, bytes: &mut [u8]) {
        let (source, size) = (self.sources[lane], self.source_sizes[lane] as usize);
        for (index, word) in bytes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            // SAFETY: `start_copies` found `size` bytes at `source`, aligned to at least 4, in an
            // allocation that outlives the launch. Nothing past them is read.
            unsafe {
                if 4 * index + 4 <= size {
                    *word = AtomicU32::from_ptr(source.add(4 * index).cast())
                        .load(Relaxed)
                        .to_ne_bytes();
                    continue;
                }
                *word = [0; 4];
                for at in 4 * index..size {
                    word[at % 4] = AtomicU8::from_ptr(source.add(at)).load(Relaxed);
                }
            }
        }
    }
}
