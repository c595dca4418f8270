//! The state of Hopper's asynchronous instructions: mbarriers and the copies that they wait for,
//! groups of `wgmma`, and the registers that warps trade.
//!
//! A copy's bytes and a product's sums are written at once, since any look at them before the wait is
//! a fault. What comes as late as it can is their end: a copy's, only when no warp can go on without it.

use std::collections::VecDeque;

use super::order::{CHUNK, Clock, MOST_BARRIERS};
use super::{Access, Context, Fault, Shared, WARP, lanes_in};
use crate::Status;
use crate::ptx::Space;
use crate::tensor_map::{TensorMap, swizzled};

struct Mbarrier {
    address: u64,
    count: u32,
    missing: u32,
    /// Expected, less those that have come.
    bytes: i64,
    phases: u64,
    /// What has been released in this phase, and what was up to its start.
    gathered: Clock,
    released: Clock,
    /// The sizes of the copies in flight, and how many there have been.
    copies: VecDeque<usize>,
    issued: u32,
    awaited: bool,
}

impl Mbarrier {
    fn settle(&mut self) {
        if self.missing == 0 && self.bytes == 0 {
            (self.phases, self.missing, self.awaited) = (self.phases + 1, self.count, false);
            self.released.clone_from(&self.gathered);
        }
    }
}

/// A block's.
#[derive(Default)]
pub struct Engines {
    barriers: Vec<Mbarrier>,
    /// A thread's, summed over the warps that gave them up.
    spare_registers: u32,
    /// Grows whenever a wait may have ended.
    pub events: u64,
    /// Once no warp can go on, waits time out, and each look at the clock finds it a second later.
    pub stalled: bool,
    pub nanoseconds: u64,
}

impl Engines {
    /// Ends copies until a barrier that a warp waits for changes its phase. False if it had none.
    pub fn land(&mut self, shared: &Shared) -> bool {
        let mut all = self.barriers.iter_mut().enumerate();
        let Some((slot, barrier)) = all.find(|(_, x)| x.awaited && !x.copies.is_empty()) else {
            return false;
        };
        while barrier.awaited
            && let Some(bytes) = barrier.copies.pop_front()
        {
            let landed = barrier.issued - barrier.copies.len() as u32;
            shared.order().land(&mut barrier.gathered, slot, landed);
            barrier.bytes -= bytes as i64;
            barrier.settle();
        }
        true
    }

    pub fn most_phases(&self) -> u64 {
        self.barriers.iter().map(|barrier| barrier.phases).max().unwrap_or(0)
    }
}

/// A warp's. Groups are numbered from 1.
#[derive(Default)]
pub struct Products {
    pub committed: u32,
    retired: u32,
    fences: u32,
    /// By register that a `wgmma` uses: its last group, and the fences before another instruction last used it.
    registers: Vec<[u32; 2]>,
    /// A hash of the lines of its `wgmma`, which a warpgroup must share.
    pub trail: u64,
    /// As `setmaxnreg` counts them.
    register_count: u32,
}

impl Products {
    pub fn new(tracked: usize, register_count: u32) -> Products {
        Products { registers: vec![[0; 2]; tracked], register_count, ..Products::default() }
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }
}

impl Context<'_> {
    pub fn fault(&self, problem: impl Into<String>) -> Box<Fault> {
        Fault::new(Status::LaunchFailed, self.first_lane(), problem)
    }

    pub fn first_lane(&self) -> usize {
        self.registers.active.trailing_zeros() as usize
    }

    fn warp(&self) -> usize {
        self.first_thread / WARP
    }

    fn touch_barrier(
        &mut self,
        lane: usize,
        address: u64,
        access: Access,
    ) -> Result<Option<usize>, Box<Fault>> {
        super::access::check_alignment(1 << lane, &[address; WARP], 8)?;
        self.shared.touch(self.first_thread, 1 << lane, &[address; WARP], 8, access)?;
        Ok(self.engines.barriers.iter().position(|barrier| barrier.address == address))
    }

    fn barrier_at(&mut self, lane: usize, address: u64) -> Result<usize, Box<Fault>> {
        let slot = self.touch_barrier(lane, address, Access::Atomic)?;
        slot.ok_or_else(|| self.fault(format!("no mbarrier was initialised at {address:#x}")))
    }

    pub fn init_barrier(
        &mut self,
        lane: usize,
        address: u64,
        count: u32,
    ) -> Result<(), Box<Fault>> {
        let is_new = self.touch_barrier(lane, address, Access::Write)?.is_none();
        if !is_new || self.engines.barriers.len() == MOST_BARRIERS || !(1..1 << 20).contains(&count)
        {
            return Err(self.fault("an mbarrier is initialised once, with a count from 1 to 2^20 - 1; a block may have 64"));
        }
        let blank = self.shared.order().blank();
        self.engines.barriers.push(Mbarrier {
            address,
            count,
            missing: count,
            bytes: 0,
            phases: 0,
            gathered: blank.clone(),
            released: blank,
            copies: VecDeque::new(),
            issued: 0,
            awaited: false,
        });
        Ok(())
    }

    pub fn arrive(
        &mut self,
        addresses: &[u64; WARP],
        bytes: &[u32; WARP],
    ) -> Result<(), Box<Fault>> {
        for lane in lanes_in(self.registers.active) {
            let slot = self.barrier_at(lane, addresses[lane])?;
            if self.engines.barriers[slot].missing == 0 || bytes[lane] >= 1 << 20 {
                return Err(self.fault("more arrivals or bytes than a phase of the mbarrier takes"));
            }
            let barrier = &mut self.engines.barriers[slot];
            barrier.gathered.join(&self.shared.release(self.first_thread, 1 << lane));
            (barrier.missing, barrier.bytes) =
                (barrier.missing - 1, barrier.bytes + i64::from(bytes[lane]));
            barrier.settle();
        }
        self.engines.events += 1;
        Ok(())
    }

    /// Whether the latest phase of this parity has ended.
    pub fn has_ended(&mut self, address: u64, parity: u32) -> Result<bool, Box<Fault>> {
        let (slot, warp) = (self.barrier_at(self.first_lane(), address)?, self.warp());
        let barrier = &mut self.engines.barriers[slot];
        let ended = barrier.phases % 2 != u64::from(parity);
        if ended {
            self.shared.order_mut().clocks[warp].join(&barrier.released);
        } else {
            barrier.awaited = true;
        }
        Ok(ended)
    }

    /// Starts the copy of the box at `corner`, of the map at the generic address `map`.
    pub fn copy_box(
        &mut self,
        lane: usize,
        [to, map, barrier]: [u64; 3],
        corner: &[i64],
    ) -> Result<(), Box<Fault>> {
        let offset = map.wrapping_sub(super::window(Space::Param)) as usize;
        let bytes = self.parameters.as_mut_slice().get(offset..).and_then(|rest| rest.get(..128));
        let map = bytes
            .and_then(TensorMap::read)
            .filter(|map| offset.is_multiple_of(64) && map.rank as usize == corner.len());
        let Some(map) = map else {
            return Err(
                self.fault("no tensor map of this rank in an aligned __grid_constant__ parameter")
            );
        };
        let (to, span, row_bytes) = (to as usize, map.swizzle as usize, map.row_bytes());
        if !to.is_multiple_of(8 * span) || (corner[0] * map.strides[0] as i64) % 16 != 0 {
            return Err(Fault::new(
                Status::MisalignedAddress,
                lane,
                format!("misaligned: a TMA copy from {corner:?} to {to:#x}"),
            ));
        }
        let (slot, warp) = (self.barrier_at(lane, barrier)?, self.warp());
        let barrier = &mut self.engines.barriers[slot];
        barrier.copies.push_back(row_bytes * map.box_rows());
        barrier.issued += 1;
        let (copy, mut line) = (barrier.issued, vec![0; row_bytes]);
        let corner = std::array::from_fn(|axis| corner.get(axis).copied().unwrap_or(0));
        for row in 0..map.box_rows() {
            line.fill(0);
            if let Some((offset, address, len)) = map.row(corner, row) {
                let from =
                    self.locate_global(&mut { super::global::Region::EMPTY }, lane, address, len)?;
                // SAFETY: `len` bytes were found there. If another block writes them meanwhile, the
                // kernel has a race of its own.
                unsafe { from.copy_to_nonoverlapping(line[offset..][..len].as_mut_ptr(), len) };
                self.counter.iter_mut().for_each(|counter| counter.bulk(address, len));
            }
            for (i, bytes) in line.as_chunks::<CHUNK>().0.iter().enumerate() {
                let address = swizzled(to + row * row_bytes + i * CHUNK, span);
                *self.shared.asynchronous(warp * WARP + lane, address, true)? = *bytes;
                self.shared.order_mut().note_copy(address / CHUNK, slot, copy);
            }
        }
        self.counter.iter_mut().for_each(|counter| counter.counts.tma_copies += 1);
        Ok(())
    }

    /// A chunk of an operand of the `wgmma` that is starting.
    #[inline(always)]
    pub fn operand_chunk(&mut self, address: usize) -> Result<[u8; CHUNK], Box<Fault>> {
        let (bytes, warp) =
            (*self.shared.asynchronous(self.first_thread, address, false)?, self.warp());
        self.shared.order_mut().note_product(address / CHUNK, warp, self.products.committed + 1);
        Ok(bytes)
    }

    /// A `wgmma` takes over these tracked registers.
    pub fn start_product(&mut self, registers: &[usize]) -> Result<(), Box<Fault>> {
        let Products { committed, fences, trail, registers: states, .. } = &mut *self.products;
        *trail = trail.wrapping_mul(31).wrapping_add(self.line as u64);
        if registers.iter().any(|&register| states[register][1] == *fences) {
            return Err(self.fault("no wgmma.fence since a register of this wgmma was last used"));
        }
        registers.iter().for_each(|&register| states[register][0] = *committed + 1);
        self.counter.iter_mut().for_each(|counter| counter.counts.wgmma += 1);
        Ok(())
    }

    /// Another instruction uses them. A move needs no fence after it, since ptxas removes it.
    #[cold]
    pub fn use_registers(&mut self, registers: &[usize], is_move: bool) -> Result<(), Box<Fault>> {
        for &register in registers {
            let [group, fences] = &mut self.products.registers[register];
            if *group > self.products.retired {
                return Err(self.fault("a register of a wgmma is used before its wgmma.wait_group"));
            } else if !is_move {
                *fences = self.products.fences;
            }
        }
        Ok(())
    }

    pub fn wait_for_products(&mut self, keep: u32) {
        let (warp, Products { committed, retired, .. }) = (self.warp(), &mut *self.products);
        *retired = committed.saturating_sub(keep).max(*retired);
        self.shared.order_mut().retire(warp, *retired);
    }

    /// False while the block has too few to spare.
    pub fn set_register_count(&mut self, count: u32, grows: bool) -> Result<bool, Box<Fault>> {
        let now = self.products.register_count;
        if count != now && grows != (count > now) {
            return Err(self.fault(format!("setmaxnreg goes the wrong way, from {now} to {count}")));
        }
        let Some(spare) = (self.engines.spare_registers + now).checked_sub(count) else {
            return Ok(false);
        };
        (self.engines.spare_registers, self.products.register_count) = (spare, count);
        self.engines.events += 1;
        Ok(true)
    }
}
