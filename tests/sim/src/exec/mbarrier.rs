//! mbarriers, which the threads of a cluster arrive at and its TMA loads report to.
//!
//! A copy's bytes are written at once, since any look at them before the wait is a fault. What comes
//! as late as it can is its end: only when no warp can go on without it.

use std::collections::VecDeque;

use super::access::check_alignment;
use super::order::{Clock, MOST_BARRIERS, Order};
use super::shared::split_address;
use super::{Access, Context, Engines, Fault, Row, Shared, WARP, lanes_in};

pub struct Mbarrier {
    /// Its address, less the block's rank.
    offset: usize,
    count: u32,
    missing: u32,
    /// Expected, less those that have come. Bytes may come before they are expected.
    bytes: i64,
    phases: u64,
    /// What has been released in this phase, and what was up to its start.
    gathered: Clock,
    released: Clock,
    /// The sizes of the copies in flight, and how many there have been.
    copies: VecDeque<usize>,
    issued: u32,
    awaited: bool,
    /// The thread that initialised it, and when.
    initialised: (usize, u32),
    /// Whether a `fence.mbarrier_init` has followed that.
    is_fenced: bool,
    /// How many phases of the cluster's barrier show it to the whole cluster.
    published: Option<u32>,
}

impl Mbarrier {
    fn settle(&mut self) {
        if self.missing == 0 && self.bytes == 0 {
            (self.phases, self.missing, self.awaited) = (self.phases + 1, self.count, false);
            self.released.clone_from(&self.gathered);
        }
    }

    /// Returns the number of the copy.
    pub fn start_copy(&mut self, bytes: usize) -> u32 {
        self.copies.push_back(bytes);
        self.issued += 1;
        self.issued
    }

    fn is_initialised_by(&self, order: &Order, clock: &Clock) -> bool {
        let (thread, time) = self.initialised;
        time < order.known(clock)[thread]
    }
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

    fn slot(&self, offset: usize) -> Option<usize> {
        self.barriers.iter().position(|barrier| barrier.offset == offset)
    }
}

impl Context<'_> {
    fn touch_barrier(
        &mut self,
        lanes: u32,
        address: u64,
        access: Access,
    ) -> Result<(), Box<Fault>> {
        check_alignment(lanes, &[address; WARP], 8)?;
        self.shared.touch(self.first_thread, lanes, &[address; WARP], 8, access).map(drop)
    }

    /// The slot, in its own block, of the mbarrier that these lanes name anywhere in the cluster.
    pub(super) fn barrier_at(&mut self, lanes: u32, address: u64) -> Result<usize, Box<Fault>> {
        let (rank, offset) = split_address(address);
        let phases = self.shared.order().clocks[self.warp()].cluster_phases();
        let (_, engines) = self.block(rank)?;
        let slot = engines.slot(offset);
        let published = slot.and_then(|slot| engines.barriers[slot].published);
        if published.is_none_or(|needed| phases < needed) {
            if rank != self.rank() {
                return Err(self.fault(format!(
                    "no cluster barrier has shown that block {rank} initialised an mbarrier at {address:#x}"
                )));
            }
            self.touch_barrier(lanes, address, Access::Atomic)?;
        }
        slot.ok_or_else(|| self.fault(format!("no mbarrier was initialised at {address:#x}")))
    }

    /// Faults unless a `shared::cta` address is one of this block's.
    pub fn require_own(&self, address: u64) -> Result<(), Box<Fault>> {
        if split_address(address).0 == self.rank() {
            return Ok(());
        }
        Err(self.fault(format!("the shared::cta address {address:#x} is not in this block")))
    }

    pub fn init_barrier(
        &mut self,
        lane: usize,
        address: u64,
        count: u32,
    ) -> Result<(), Box<Fault>> {
        self.touch_barrier(1 << lane, address, Access::Write)?;
        let (_, offset) = split_address(address);
        let is_new = self.engines.slot(offset).is_none();
        if !is_new || self.engines.barriers.len() == MOST_BARRIERS || !(1..1 << 20).contains(&count)
        {
            return Err(self.fault("an mbarrier is initialised once, with a count from 1 to 2^20 - 1; a block may have 64"));
        }
        let blank = self.shared.order().blank();
        self.engines.barriers.push(Mbarrier {
            offset,
            count,
            missing: count,
            bytes: 0,
            phases: 0,
            gathered: blank.clone(),
            released: blank,
            copies: VecDeque::new(),
            issued: 0,
            awaited: false,
            initialised: (self.first_thread + lane, self.shared.now()),
            is_fenced: false,
            published: None,
        });
        Ok(())
    }

    /// `fence.mbarrier_init`, which lets a relaxed arrival at the cluster's barrier publish mbarriers.
    pub fn fence_barriers(&mut self) {
        let clock = self.shared.release(self.first_thread, self.registers.active);
        for barrier in &mut self.engines.barriers {
            barrier.is_fenced |= barrier.is_initialised_by(self.shared.order(), &clock);
        }
    }

    /// Shows the cluster, from the end of its barrier's phase `phase` on, the mbarriers that `clock` knows of.
    pub(super) fn publish_barriers(&mut self, clock: &Clock, phase: u32, is_relaxed: bool) {
        for barrier in &mut self.engines.barriers {
            if barrier.is_initialised_by(self.shared.order(), clock)
                && (barrier.is_fenced || !is_relaxed)
            {
                barrier.published.get_or_insert(phase);
            }
        }
    }

    /// Each active lane makes its barrier expect `bytes` more, and then arrives `counts` times.
    pub fn arrive(
        &mut self,
        addresses: &[u64; WARP],
        counts: &Row,
        bytes: &Row,
    ) -> Result<(), Box<Fault>> {
        let mut left = self.registers.active;
        while left != 0 {
            let first = left.trailing_zeros() as usize;
            let address = addresses[first];
            let together = lanes_in(left).filter(|&lane| addresses[lane] == address);
            let lanes = together.fold(0, |lanes, lane| lanes | 1 << lane);
            left &= !lanes;

            let slot = self.barrier_at(lanes, address)?;
            let clock = self.shared.release(self.first_thread, lanes);
            let entry = self.shared.order().entry(self.first_thread + first);
            let (rank, own_rank) = (split_address(address).0, self.rank());
            let (shared, engines) = self.block(rank)?;
            if rank != own_rank {
                shared.order_mut().note_remote_arrival(&clock, entry);
            }
            engines.events += 1;
            let barrier = &mut engines.barriers[slot];
            if counts[first] > 0 {
                barrier.gathered.join(&clock);
            }
            for lane in lanes_in(lanes) {
                if barrier.missing < counts[lane] || bytes[lane] >= 1 << 20 {
                    return Err(
                        self.fault("more arrivals or bytes than a phase of the mbarrier takes")
                    );
                }
                barrier.missing -= counts[lane];
                barrier.bytes += i64::from(bytes[lane]);
                barrier.settle();
            }
        }
        Ok(())
    }

    /// Whether the latest phase of this parity has ended.
    pub fn has_ended(&mut self, address: u64, parity: u32) -> Result<bool, Box<Fault>> {
        self.require_own(address)?;
        let (slot, warp) = (self.barrier_at(1 << self.first_lane(), address)?, self.warp());
        let barrier = &mut self.engines.barriers[slot];
        let ended = barrier.phases % 2 != u64::from(parity);
        if ended {
            self.shared.order_mut().clocks[warp].join(&barrier.released);
        } else {
            barrier.awaited = true;
        }
        Ok(ended)
    }
}
