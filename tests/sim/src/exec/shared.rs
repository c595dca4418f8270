//! A block's shared memory, with a record of who touched each part last.
//!
//! Two accesses to the same bytes race if one is a write, they come from different threads, and no
//! barrier (or, within a warp, no `__syncwarp`) lies between them. In a kernel with mbarriers, an
//! [`Order`] may also put one before the other.

use std::ops::Range;

use super::order::{CHUNK, Clock, Order};
use super::{Access, Bytes, Fault, POISON, WARP, lanes_in};
use crate::Status;

/// A stamp records an access as `time | flags | thread`, so that stamps compare by time.
type Stamp = u32;
const THREAD: Stamp = (1 << 10) - 1;
const WARP_OF_THREAD: Stamp = THREAD & !31;
/// On a read: other lanes of that warp, or other warps, have also read since they last met.
const OTHER_LANES: Stamp = 1 << 10;
const OTHER_WARPS: Stamp = 1 << 11;
const TICK: Stamp = 1 << 12;
/// These two are later than any time and belong to no thread, so that no access is ordered after them.
const IN_FLIGHT: Stamp = Stamp::MAX - TICK;
const GAP: Stamp = Stamp::MAX;

#[derive(Clone)]
pub struct SharedLayout {
    /// The static variables, with gaps around them.
    pub variables: Vec<Range<usize>>,
    /// What they take up on a GPU.
    pub static_bytes: usize,
    pub dynamic_start: usize,
    /// No store is narrower, so one stamp can stand for this many bytes.
    pub narrowest_store: usize,
    /// Whether the kernel has mbarriers, TMA or `wgmma`.
    pub is_asynchronous: bool,
}

pub struct Shared {
    pub(super) bytes: Bytes,
    /// The last write and read of each cell of `1 << cell_shift` bytes.
    writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    cell_shift: u32,
    now: Stamp,
    last_barrier: Stamp,
    /// By thread: its last barrier or `__syncwarp`.
    last_sync: Box<[Stamp; THREAD as usize + 1]>,
    order: Option<Order>,
}

impl Shared {
    pub fn new(layout: &SharedLayout, dynamic_bytes: usize) -> Shared {
        let len = layout.dynamic_start + dynamic_bytes;
        let ranges = || layout.variables.iter().cloned().chain(Some(layout.dynamic_start..len));
        let sizes = ranges().fold(layout.narrowest_store, |bits, r| bits | r.start | r.end);
        let cell_shift = sizes.trailing_zeros();
        let mut writes = vec![GAP; len >> cell_shift];
        ranges().for_each(|r| writes[r.start >> cell_shift..r.end >> cell_shift].fill(0));
        Shared {
            bytes: Bytes::poisoned(len),
            reads: vec![0; writes.len()],
            writes,
            cell_shift,
            now: 0,
            last_barrier: 0,
            last_sync: Box::new([0; _]),
            order: None,
        }
    }

    pub fn start_block(&mut self, layout: &SharedLayout, warps: usize) {
        self.bytes.as_mut_slice().fill(POISON);
        if layout.is_asynchronous {
            self.order = Some(Order::new(warps, self.bytes.len));
            self.forget();
        }
        self.barrier();
    }

    pub fn barrier(&mut self) {
        self.tick();
        self.last_barrier = self.now;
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

    /// Checks an access to a chunk by the copy engine or by `wgmma`, on behalf of `thread`.
    #[inline]
    pub fn asynchronous(
        &mut self,
        thread: usize,
        address: usize,
        writes: bool,
    ) -> Result<&mut [u8; CHUNK], Box<Fault>> {
        let (order, warp) = (self.order(), thread / WARP);
        let cells = address >> self.cell_shift..(address + CHUNK) >> self.cell_shift;
        let stamps = self.writes.get(cells.clone()).unwrap_or(&[GAP]);
        let before =
            |times: &[Stamp], x: Stamp| x == 0 || x < IN_FLIGHT && x < times[(x & THREAD) as usize];
        let own = |x: Stamp| x < IN_FLIGHT && (x & (TICK - 1)) as usize == thread;
        let read = |x: &Stamp| {
            *x < self.last_barrier
                || own(*x)
                || *x & (OTHER_WARPS | OTHER_LANES) == 0 && before(order.known(warp), *x)
        };
        let problem = match stamps.iter().copied().find(|&x| !before(order.fenced(warp), x)) {
            Some(GAP) => Some("out of bounds"),
            Some(x) if own(x) || before(order.known(warp), x) => {
                Some("with no proxy fence since a plain write")
            }
            Some(_) => Some("in a race with a plain write"),
            None if writes && !self.reads[cells].iter().all(read) => {
                Some("in a race with a plain read")
            }
            None => order.conflict(warp, address / CHUNK, writes),
        };
        let Some(problem) = problem else {
            return Ok(&mut self.bytes.as_mut_slice().as_chunks_mut().0[address / CHUNK]);
        };
        let what = if writes { "TMA writes" } else { "wgmma reads" };
        let status =
            if problem == "out of bounds" { Status::IllegalAddress } else { Status::LaunchFailed };
        Err(Fault::new(
            status,
            thread % WARP,
            format!("{what} shared address {address:#x} {problem}"),
        ))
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
        if let Some(order) = &self.order {
            let writes = matches!(access, Access::Write | Access::AsyncWrite);
            let conflict = |lane: usize| {
                Some((
                    lane,
                    order.conflict(
                        first_thread / WARP,
                        addresses[lane] as usize / CHUNK,
                        writes,
                    )?,
                ))
            };
            if let Some((lane, problem)) = lanes_in(lanes).find_map(conflict) {
                let problem = format!("access to shared address {:#x} {problem}", addresses[lane]);
                return Err(Fault::new(Status::LaunchFailed, lane, problem));
            }
        }
        let stamp = match size >> self.cell_shift {
            0 | 1 => Shared::stamp::<1>,
            2 => Shared::stamp::<2>,
            4 => Shared::stamp::<4>,
            8 => Shared::stamp::<8>,
            _ => Shared::stamp::<16>,
        };
        match stamp(self, first_thread, lanes, addresses, access) {
            Ok(()) => Ok(self.bytes.words.as_mut_ptr().cast()),
            Err((lane, earlier, kind)) => {
                Err(fault(first_thread + lane, addresses[lane], size, access, earlier, kind))
            }
        }
    }

    /// Stamps `N` cells for each lane, or gives a lane and the earlier access that it races with.
    fn stamp<const N: usize>(
        &mut self,
        first_thread: usize,
        lanes: u32,
        addresses: &[u64; WARP],
        access: Access,
    ) -> Result<(), (usize, Stamp, &'static str)> {
        let (writes, reads) =
            (self.writes.as_chunks_mut::<N>().0, self.reads.as_chunks_mut::<N>().0);
        let (now, barrier, shift) = (self.now, self.last_barrier, self.cell_shift + N.ilog2());
        let syncs = &self.last_sync.as_chunks::<WARP>().0[first_thread / WARP];
        let known = self.order.as_ref().map(|order| order.known(first_thread / WARP));
        for lane in lanes_in(lanes) {
            // An access is aligned to its size.
            let at = (addresses[lane] >> shift) as usize;
            let (Some(writes), Some(reads)) = (writes.get_mut(at), reads.get_mut(at)) else {
                return Err((lane, GAP, ""));
            };
            let me = now | (first_thread + lane) as Stamp;
            let same_warp = |stamp: Stamp| (stamp ^ me) & (OTHER_WARPS | WARP_OF_THREAD) == 0;
            let ordered = |stamp: Stamp| {
                stamp < barrier
                    || (stamp ^ me) & (TICK - 1) == 0
                    || same_warp(stamp) && stamp < syncs[lane]
                    || stamp & (OTHER_WARPS | OTHER_LANES) == 0
                        && known.is_some_and(|known| stamp < known[(stamp & THREAD) as usize])
            };
            let reread = |read: Stamp| match read {
                _ if ordered(read) => me,
                _ if same_warp(read) => me | OTHER_LANES,
                _ => me | OTHER_WARPS,
            };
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
        let cells = address >> self.cell_shift..(address + size) >> self.cell_shift;
        self.writes[cells].fill(self.now | thread as Stamp);
        &mut self.bytes.as_mut_slice()[address..address + size]
    }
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
