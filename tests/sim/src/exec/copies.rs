//! `cp.async`. A copy is checked when it is issued, and lands only when its thread waits for it.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use super::access::check_alignment;
use super::global::Region;
use super::{Access, Context, Fault, Row, WARP, lanes_in};
use crate::Status;
use crate::ptx::Space;

/// The operands of one instruction. Each lane reads `source_sizes` bytes and fills up with zeros.
pub struct AsyncCopy {
    pub destinations: [u64; WARP],
    pub sources: [u64; WARP],
    pub source_sizes: Row,
    pub size: usize,
}

struct Pending {
    source: *mut u8,
    destination: u32,
    group: u32,
    lane: u8,
    size: u8,
    source_size: u8,
}

/// The copies that a warp has in flight.
#[derive(Default)]
pub struct Copies {
    pending: Vec<Pending>,
    /// By lane: how many groups it has committed.
    committed: [u32; WARP],
}

impl Context<'_> {
    #[inline(always)]
    pub fn start_copies(&mut self, copy: &AsyncCopy) -> Result<(), Box<Fault>> {
        let (lanes, size) = (self.registers.active, copy.size);
        self.locate(lanes, Space::Shared, &copy.destinations, size, Access::AsyncWrite, |_, _| ())?;
        check_alignment(lanes, &copy.sources, size)?;
        let region = &mut { Region::EMPTY };
        for lane in lanes_in(lanes) {
            let source_size = copy.source_sizes[lane] as usize;
            let source = match source_size {
                0 => std::ptr::null_mut(),
                _ if source_size > size => {
                    let problem = format!("a source of {source_size} bytes for a copy of {size}");
                    return Err(Fault::new(Status::LaunchFailed, lane, problem));
                }
                _ => self.locate_global(region, lane, copy.sources[lane], source_size)?,
            };
            self.copies.pending.push(Pending {
                source,
                destination: copy.destinations[lane] as u32,
                group: self.copies.committed[lane],
                lane: lane as u8,
                size: size as u8,
                source_size: source_size as u8,
            });
        }
        Ok(())
    }

    pub fn commit_copies(&mut self) {
        lanes_in(self.registers.active).for_each(|lane| self.copies.committed[lane] += 1);
    }

    /// Lands the committed copies of the active lanes, but for their `keep` latest groups.
    pub fn wait_for_copies(&mut self, keep: u32) {
        let Copies { pending, committed } = &mut *self.copies;
        pending.retain(|copy| {
            let lane = usize::from(copy.lane);
            if self.registers.active & 1 << lane == 0 || committed[lane] - copy.group <= keep {
                return true;
            }
            let thread = self.first_thread + lane;
            let bytes = self.shared.land(thread, copy.destination as usize, copy.size.into());
            for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                *word = copy.word(4 * index);
            }
            false
        });
    }
}

impl Pending {
    #[inline(always)]
    fn word(&self, offset: usize) -> [u8; 4] {
        let (source, size) = (self.source, usize::from(self.source_size));
        // SAFETY: `start_copies` found `size` bytes at `source`, aligned to at least 4, in an
        // allocation that outlives the launch. Nothing past them is read.
        unsafe {
            if offset + 4 <= size {
                return AtomicU32::from_ptr(source.add(offset).cast()).load(Relaxed).to_ne_bytes();
            }
            let mut word = [0; 4];
            for at in offset..size {
                word[at - offset] = AtomicU8::from_ptr(source.add(at)).load(Relaxed);
            }
            word
        }
    }
}
