//! The state of Hopper's asynchronous instructions, with groups of `wgmma` and the registers that
//! warps trade.
//!
//! A product's sums are written at once, since any look at them before the wait is a fault.

use super::cluster::Meeting;
use super::mbarrier::Mbarrier;
use super::order::CHUNK;
use super::shared::Engine;
use super::tma::Store;
use super::{Context, Fault, WARP};
use crate::Status;

/// A block's.
#[derive(Default)]
pub struct Engines {
    pub(super) barriers: Vec<Mbarrier>,
    pub(super) stores: Vec<Store>,
    pub(super) meeting: Meeting,
    pub(super) has_exited: bool,
    /// By warp: how many groups of `wgmma` it has committed.
    committed: [u32; 32],
    /// A thread's, summed over the warps that gave them up.
    spare_registers: u32,
    /// Grows whenever a wait may have ended.
    pub events: u64,
    /// Once no warp can go on, waits time out, and each look at the clock finds it a second later.
    pub stalled: bool,
    pub nanoseconds: u64,
}

/// A warp's. Groups are numbered from 1.
#[derive(Default)]
pub struct Products {
    committed: u32,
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

    pub fn warp(&self) -> usize {
        self.first_thread / WARP
    }

    /// A chunk of an operand of the `wgmma` that is starting.
    #[inline(always)]
    pub fn operand_chunk(&mut self, offset: usize) -> Result<[u8; CHUNK], Box<Fault>> {
        let warp = self.warp();
        let clock = &self.shared.order().clocks[warp];
        self.shared.check_asynchronous(clock, 0, offset, Engine::Product)?;
        self.shared.order_mut().note_product(offset / CHUNK, warp, self.products.committed + 1);
        Ok(*self.shared.chunk(offset))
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

    pub fn commit_products(&mut self) {
        self.products.committed += 1;
        self.engines.committed[self.warp()] = self.products.committed;
        self.engines.events += 1;
    }

    /// A group is the work of a whole warpgroup, so it ends only once all four warps have committed
    /// it. CUTLASS relies on that when one thread frees a stage for its warpgroup.
    pub fn wait_for_products(&mut self, keep: u32) -> bool {
        let (warp, Products { committed, retired, .. }) = (self.warp(), &mut *self.products);
        let (warpgroup, due) = (warp / 4 * 4..warp / 4 * 4 + 4, committed.saturating_sub(keep));
        let has_ended = self.engines.committed[warpgroup.clone()].iter().all(|&n| n >= due);
        if has_ended && due > *retired {
            *retired = due;
            self.shared.order_mut().retire(warp, warpgroup, due);
        }
        has_ended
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
