//! A block's shared memory, with a record of who touched each part last.
//!
//! Two accesses to the same bytes race if one is a write, they come from different threads, and no
//! barrier (or, within a warp, no `__syncwarp`) lies between them. In a kernel with mbarriers, an
//! [`Order`] may also put one before the other.

use std::ops::Range;

use super::order::{CHUNK, Clock, Order};
use super::{Access, Bytes, Fault, POISON, Shape, WARP, each_lane, lanes_in};
use crate::Status;

/// A stamp records an access as `time | flags | thread`, so that stamps compare by time.
type Stamp = u32;
const THREAD: Stamp = (1 << 10) - 1;
const WARP_OF_THREAD: Stamp = THREAD & !31;
/// On a read: other lanes of that warp, or other warps, have also read since they last met.
const OTHER_LANES: Stamp = 1 << 10;
const OTHER_WARPS: Stamp = 1 << 11;
const OTHERS: Stamp = OTHER_LANES | OTHER_WARPS;
const TICK: Stamp = 1 << 12;
/// These two are later than any time and belong to no thread, so that no access is ordered after them.
const IN_FLIGHT: Stamp = Stamp::MAX - TICK;
const GAP: Stamp = Stamp::MAX;

/// A shared address holds its block's rank in the cluster from this bit on.
const RANK_SHIFT: u32 = 24;

/// The rank of the block that an address is in, and its offset there.
pub fn split_address(address: u64) -> (usize, usize) {
    ((address >> RANK_SHIFT) as usize, address as usize % (1 << RANK_SHIFT))
}

pub fn join_address(rank: usize, offset: usize) -> u64 {
    ((rank as u64) << RANK_SHIFT).wrapping_add(offset as u64)
}

/// What makes an asynchronous access.
#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Load,
    Store,
    Product,
}

#[derive(Clone)]
pub struct SharedLayout {
    /// The static variables, with gaps around them.
    pub variables: Vec<Range<usize>>,
    /// What they take up on a GPU.
    pub static_bytes: usize,
    pub dynamic_start: usize,
    /// No store is narrower, so one stamp can stand for this many bytes.
    pub narrowest_store: usize,
    /// Whether the kernel has TMA, `wgmma` or any barrier that is not of the whole block.
    pub is_asynchronous: bool,
}

pub struct Shared {
    bytes: Bytes,
    rank: usize,
    /// The last write and read of each cell of `1 << cell_shift` bytes.
    writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    cell_shift: u32,
    now: Stamp,
    last_barrier: Stamp,
    /// By thread: its last barrier or `__syncwarp`.
    last_sync: Box<[Stamp; THREAD as usize + 1]>,
    /// The warps that know the grid before this one to have ended, without the help of `order`.
    after_earlier_grid: u32,
    order: Option<Order>,
}

impl Shared {
    pub fn new(layout: &SharedLayout, rank: usize, dynamic_bytes: usize) -> Shared {
        let len = layout.dynamic_start + dynamic_bytes;
        let ranges = || layout.variables.iter().cloned().chain(Some(layout.dynamic_start..len));
        let sizes = ranges().fold(layout.narrowest_store, |bits, r| bits | r.start | r.end);
        let cell_shift = sizes.trailing_zeros();
        let mut writes = vec![GAP; len >> cell_shift];
        ranges().for_each(|r| writes[r.start >> cell_shift..r.end >> cell_shift].fill(0));
        Shared {
            bytes: Bytes::poisoned(len),
            rank,
            after_earlier_grid: 0,
            reads: vec![0; writes.len()],
            writes,
            cell_shift,
            now: 0,
            last_barrier: 0,
            last_sync: Box::new([0; _]),
            order: None,
        }
    }

    pub fn start_block(&mut self, layout: &SharedLayout, shape: &Shape) {
        self.bytes.as_mut_slice().fill(POISON);
        self.after_earlier_grid = if shape.starts_early { 0 } else { u32::MAX };
        if layout.is_asynchronous {
            self.order = None;
            self.forget();
            let warps = shape.threads().div_ceil(WARP);
            self.order = Some(Order::new(self.rank, shape.cluster_size(), warps, self.bytes.len));
        }
        self.barrier();
    }

    /// `griddepcontrol.wait`.
    pub fn wait_for_earlier_grid(&mut self, warp: usize) {
        self.after_earlier_grid |= 1 << warp;
        self.order.iter_mut().for_each(|order| order.clocks[warp].pass_earlier_grid());
    }

    #[inline]
    pub fn follows_earlier_grid(&self, warp: usize) -> bool {
        self.after_earlier_grid >> warp & 1 != 0
            || self.order.as_ref().is_some_and(|order| order.clocks[warp].follows_earlier_grid())
    }

    pub fn knows_of_all_visits(&self) -> bool {
        self.order.as_ref().is_none_or(Order::knows_of_all_visits)
    }

    pub fn now(&self) -> Stamp {
        self.now
    }

    pub fn barrier(&mut self) {
        self.tick();
        self.last_barrier = self.now;
        if self.after_earlier_grid != 0 {
            self.after_earlier_grid = u32::MAX;
        }
        self.last_sync.fill(self.now);
        self.order.iter_mut().for_each(|order| order.meet(self.now));
    }

    pub fn order(&self) -> &Order {
        self.order.as_ref().expect("the kernel is asynchronous")
    }

    pub fn order_mut(&mut self) -> &mut Order {
        self.order.as_mut().expect("the kernel is asynchronous")
    }

    /// What these lanes pass on to a barrier or a fence.
    pub fn release(&mut self, first_thread: usize, lanes: u32) -> Clock {
        self.tick();
        let met = self.last_sync[first_thread + lanes.trailing_zeros() as usize];
        self.order().release(first_thread / WARP, lanes, [met, self.now])
    }

    /// Checks an access to a chunk by the copy engine or by `wgmma`. The lane that starts it has
    /// `clock`, and may be in another block.
    #[inline(always)]
    pub fn check_asynchronous(
        &self,
        clock: &Clock,
        lane: usize,
        offset: usize,
        engine: Engine,
    ) -> Result<(), Box<Fault>> {
        let (order, chunk, writes) = (self.order(), offset / CHUNK, engine == Engine::Load);
        let cells = offset >> self.cell_shift..(offset + CHUNK) >> self.cell_shift;
        let stamps = self.writes.get(cells.clone()).unwrap_or(&[GAP]);
        let before =
            |times: &[Stamp], x: Stamp| x == 0 || x < IN_FLIGHT && x < times[(x & THREAD) as usize];
        let known = |x: Stamp| before(order.known(clock), x);
        // All lanes of a warp start a `wgmma`, so each has its own writes behind it.
        let fenced =
            |x: Stamp| before(order.fenced(clock), x) && (engine == Engine::Product || known(x));
        let read = |&x: &Stamp| known(x) && (x & OTHERS == 0 || order.all_readers(chunk, known));
        // Most chunks have never had a plain write.
        let is_plain = stamps.iter().fold(0, |any, stamp| any | stamp) != 0;
        let unfenced = if is_plain { stamps.iter().copied().find(|&x| !fenced(x)) } else { None };
        let problem = match unfenced {
            Some(GAP) => Some("out of bounds"),
            Some(x) if known(x) => Some("with no proxy fence since a plain write"),
            Some(_) => {
                Some("in a race with a plain write, which needs a proxy fence and a barrier")
            }
            None if writes && !self.reads[cells].iter().all(read) => {
                Some("in a race with a plain read")
            }
            None => order.conflict(clock, chunk, writes),
        };
        problem
            .map_or(Ok(()), |problem| Err(self.asynchronous_fault(lane, offset, engine, problem)))
    }

    #[cold]
    fn asynchronous_fault(
        &self,
        lane: usize,
        offset: usize,
        engine: Engine,
        problem: &str,
    ) -> Box<Fault> {
        let what = match engine {
            Engine::Load => "TMA writes",
            Engine::Store => "TMA reads",
            Engine::Product => "wgmma reads",
        };
        let status =
            if problem == "out of bounds" { Status::IllegalAddress } else { Status::LaunchFailed };
        let address = join_address(self.rank, offset);
        Fault::new(status, lane, format!("{what} shared address {address:#x} {problem}"))
    }

    #[inline(always)]
    pub fn chunk(&mut self, offset: usize) -> &mut [u8; CHUNK] {
        &mut self.bytes.as_mut_slice().as_chunks_mut().0[offset / CHUNK]
    }

    pub fn sync_warp(&mut self, first_thread: usize, lanes: u32) {
        self.tick();
        lanes_in(lanes).for_each(|lane| self.last_sync[first_thread + lane] = self.now);
    }

    fn tick(&mut self) {
        if self.now >= IN_FLIGHT - 2 * TICK {
            // The clock has run out.
            self.forget();
        }
        self.now += TICK;
    }

    fn forget(&mut self) {
        self.writes.iter_mut().filter(|s| **s < IN_FLIGHT).for_each(|s| *s = 0);
        self.reads.fill(0);
        self.order.iter_mut().for_each(Order::forget_readers);
        (self.now, self.last_barrier) = (TICK, TICK);
        self.last_sync.fill(TICK);
    }

    /// Checks and records an access by some lanes of a warp. Returns where address 0 is.
    pub fn touch(
        &mut self,
        first_thread: usize,
        lanes: u32,
        addresses: &[u64; WARP],
        size: usize,
        access: Access,
    ) -> Result<*mut u8, Box<Fault>> {
        let (warp, base) = (first_thread / WARP, join_address(self.rank, 0));
        let offsets = &each_lane(|lane| addresses[lane].wrapping_sub(base));
        let writes = matches!(access, Access::Write | Access::AsyncWrite);
        if let Some(order) = &self.order {
            for lane in lanes_in(lanes) {
                let chunk = offsets[lane] as usize / CHUNK;
                if let Some(problem) = order.conflict(&order.clocks[warp], chunk, writes) {
                    let problem =
                        format!("access to shared address {:#x} {problem}", addresses[lane]);
                    return Err(Fault::new(Status::LaunchFailed, lane, problem));
                }
            }
        }
        let stamp = match size >> self.cell_shift {
            0 | 1 => Shared::stamp::<1>,
            2 => Shared::stamp::<2>,
            4 => Shared::stamp::<4>,
            8 => Shared::stamp::<8>,
            _ => Shared::stamp::<16>,
        };
        stamp(self, first_thread, lanes, offsets, access).map_err(|(lane, earlier, kind)| {
            fault(first_thread + lane, addresses[lane], size, access, earlier, kind)
        })?;
        if let Some(order) = self.order.as_mut().filter(|_| !writes) {
            for lane in lanes_in(lanes) {
                let (chunk, thread) = (offsets[lane] as usize / CHUNK, first_thread + lane);
                order.note_read(chunk, thread, [self.last_sync[thread], self.now]);
            }
        }
        Ok(self.bytes.words.as_mut_ptr().cast::<u8>().wrapping_sub(base as usize))
    }

    /// Stamps `N` cells for each lane, or gives a lane and the earlier access that it races with.
    fn stamp<const N: usize>(
        &mut self,
        first_thread: usize,
        lanes: u32,
        offsets: &[u64; WARP],
        access: Access,
    ) -> Result<(), (usize, Stamp, &'static str)> {
        let (writes, reads) =
            (self.writes.as_chunks_mut::<N>().0, self.reads.as_chunks_mut::<N>().0);
        let (now, barrier, shift) = (self.now, self.last_barrier, self.cell_shift + N.ilog2());
        let syncs = &self.last_sync.as_chunks::<WARP>().0[first_thread / WARP];
        let order = self.order.as_ref();
        let known = order.map(|order| order.known(&order.clocks[first_thread / WARP]));
        for lane in lanes_in(lanes) {
            // An access is aligned to its size.
            let at = (offsets[lane] >> shift) as usize;
            let (Some(writes), Some(reads)) = (writes.get_mut(at), reads.get_mut(at)) else {
                return Err((lane, GAP, ""));
            };
            let me = now | (first_thread + lane) as Stamp;
            let same_warp = |stamp: Stamp| (stamp ^ me) & (OTHER_WARPS | WARP_OF_THREAD) == 0;
            let follows = inlined(
                #[inline(always)]
                |stamp| {
                    stamp < barrier
                        || (stamp ^ me) & (TICK - 1) == 0
                        || same_warp(stamp) && stamp < syncs[lane]
                        || stamp & OTHERS == 0
                            && known.is_some_and(|known| stamp < known[(stamp & THREAD) as usize])
                },
            );
            // A stamp names only the last of several readers, and an order lists them all.
            let ordered = inlined(
                #[inline(always)]
                |stamp| match order {
                    _ if follows(stamp) => true,
                    Some(order) if stamp & OTHERS != 0 && follows(stamp & !OTHERS) => {
                        order.all_readers(offsets[lane] as usize / CHUNK, follows)
                    }
                    _ => false,
                },
            );
            let reread = inlined(
                #[inline(always)]
                |read| match read {
                    _ if ordered(read) => me,
                    _ if same_warp(read) => me | OTHER_LANES,
                    _ => me | OTHER_WARPS,
                },
            );
            check(writes, ordered).map_err(|stamp| (lane, stamp, "write"))?;
            match access {
                Access::Read | Access::Atomic if alike(reads) => *reads = [reread(reads[0]); N],
                Access::Read | Access::Atomic => *reads = reads.map(reread),
                Access::Write | Access::AsyncWrite => {
                    check(reads, ordered).map_err(|stamp| (lane, stamp, "read"))?;
                    *writes = [if access == Access::Write { me } else { IN_FLIGHT }; N];
                }
            }
        }
        Ok(())
    }

    /// Ends an [`Access::AsyncWrite`], and returns the bytes for it to fill.
    #[inline(always)]
    pub fn land(&mut self, thread: usize, address: usize, size: usize) -> &mut [u8] {
        let (_, address) = split_address(address as u64);
        let cells = address >> self.cell_shift..(address + size) >> self.cell_shift;
        self.writes[cells].fill(self.now | thread as Stamp);
        &mut self.bytes.as_mut_slice()[address..address + size]
    }
}

/// Lets a closure take `#[inline(always)]`, which Rust allows only on an argument.
#[inline(always)]
fn inlined<T, F: Fn(Stamp) -> T>(closure: F) -> F {
    closure
}

/// The cells of an access usually share their history, and then one stands for all.
#[inline(always)]
fn alike<const N: usize>(stamps: &[Stamp; N]) -> bool {
    stamps[1..] == stamps[..N - 1]
}

/// Fails with a stamp that is not `ordered`.
#[inline(always)]
fn check<const N: usize>(
    stamps: &[Stamp; N],
    ordered: impl Fn(Stamp) -> bool,
) -> Result<(), Stamp> {
    if alike(stamps) && ordered(stamps[0]) {
        return Ok(());
    }
    stamps.iter().copied().find(|&stamp| !ordered(stamp)).map_or(Ok(()), Err)
}

#[cold]
fn fault(
    thread: usize,
    address: u64,
    size: usize,
    access: Access,
    earlier: Stamp,
    kind: &str,
) -> Box<Fault> {
    let verb = if access == Access::Read { "read" } else { "write" };
    let what = format!("{verb} of {size} bytes at shared address {address:#x}");
    let (other, lane) = ((earlier & THREAD) as usize, thread % WARP);
    let problem = match earlier {
        GAP => {
            let problem = format!("out of bounds: {what}, outside every shared variable");
            return Fault::new(Status::IllegalAddress, lane, problem);
        }
        IN_FLIGHT => format!("{what} before the cp.async to it was waited for"),
        _ if earlier & OTHER_WARPS != 0 => {
            format!("race: {what}, with no barrier since reads by several warps")
        }
        _ if other / WARP != thread / WARP => {
            format!("race: {what}, with no barrier since a {kind} by thread {other}")
        }
        _ if earlier & OTHER_LANES != 0 => {
            format!("race: {what}, with no __syncwarp since reads by several lanes")
        }
        _ => format!("race: {what}, with no __syncwarp since a {kind} by thread {other}"),
    };
    Fault::new(Status::LaunchFailed, lane, problem)
}
