//! What is ordered before what, in a block that has mbarriers or asynchronous accesses.
//!
//! Each warp has a vector clock, which an arrival leaves in a barrier and a wait takes from it. An
//! access is safe if the warp's clock has passed the accesses that it conflicts with.

use super::{WARP, lanes_in};

/// The size of the pieces in which the copy engine and `wgmma` touch shared memory.
pub const CHUNK: usize = 16;
pub const MOST_BARRIERS: usize = 64;

/// Entries for each thread's plain accesses and for those of them that a proxy fence has followed,
/// as times; for the groups of `wgmma` that each warp has waited for; and for each barrier's copies.
#[derive(Clone)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn join(&mut self, other: &Clock) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, theirs)| *own = (*own).max(*theirs));
    }
}

pub struct Order {
    threads: usize,
    /// By warp.
    pub clocks: Vec<Clock>,
    /// By chunk: the barrier of the last copy to it, and which of that barrier's copies that was.
    copies: Vec<(usize, u32)>,
    /// By chunk and warp: the last group of `wgmma` that read it.
    products: Vec<u32>,
}

impl Order {
    pub fn new(warps: usize, shared_bytes: usize) -> Order {
        let (threads, chunks) = (warps * WARP, shared_bytes.div_ceil(CHUNK));
        Order {
            threads,
            clocks: vec![Clock(vec![0; 2 * threads + warps + MOST_BARRIERS]); warps],
            copies: vec![(0, 0); chunks],
            products: vec![0; chunks * warps],
        }
    }

    pub fn blank(&self) -> Clock {
        Clock(vec![0; self.clocks[0].0.len()])
    }

    /// A barrier of the whole block, at time `now`.
    pub fn meet(&mut self, now: u32) {
        let mut all = self.blank();
        self.clocks.iter().for_each(|clock| all.join(clock));
        all.0[..self.threads].fill(now);
        self.clocks.fill(all);
    }

    /// By thread: the time before which `warp` knows of its plain accesses.
    pub fn known(&self, warp: usize) -> &[u32] {
        &self.clocks[warp].0[..self.threads]
    }

    /// The same, for those that it may follow with an asynchronous access.
    pub fn fenced(&self, warp: usize) -> &[u32] {
        &self.clocks[warp].0[self.threads..2 * self.threads]
    }

    /// What some lanes pass on: their warp's clock, their own accesses up to `now`, and the other
    /// lanes' up to `met`.
    pub fn release(&self, warp: usize, lanes: u32, [met, now]: [u32; 2]) -> Clock {
        let mut clock = self.clocks[warp].clone();
        let own = &mut clock.0[warp * WARP..][..WARP];
        own.iter_mut().for_each(|time| *time = met.max(*time));
        lanes_in(lanes).for_each(|lane| own[lane] = now);
        clock
    }

    /// A proxy fence, by lanes that would release `known`.
    pub fn fence(&mut self, warp: usize, known: &Clock) {
        let fenced = &mut self.clocks[warp].0[self.threads..2 * self.threads];
        fenced.iter_mut().zip(&known.0).for_each(|(fenced, known)| *fenced = (*fenced).max(*known));
    }

    pub fn retire(&mut self, warp: usize, groups: u32) {
        self.clocks[warp].0[2 * self.threads + warp] = groups;
    }

    fn barrier_entry(&self, barrier: usize) -> usize {
        2 * self.threads + self.clocks.len() + barrier
    }

    pub fn land(&self, clock: &mut Clock, barrier: usize, copies: u32) {
        clock.0[self.barrier_entry(barrier)] = copies;
    }

    /// The asynchronous access, if there is one, that an access by `warp` would race with.
    #[inline]
    pub fn conflict(&self, warp: usize, chunk: usize, writes: bool) -> Option<&'static str> {
        let (clock, warps) = (&self.clocks[warp].0, self.clocks.len());
        let &(barrier, copy) = self.copies.get(chunk)?;
        if clock[self.barrier_entry(barrier)] < copy {
            return Some("before the barrier phase of the TMA copy to it was waited for");
        }
        let mut reads =
            self.products[chunk * warps..][..warps].iter().zip(&clock[2 * self.threads..]);
        (writes && reads.any(|(group, retired)| group > retired))
            .then_some("while a wgmma may still read it")
    }

    pub fn note_copy(&mut self, chunk: usize, barrier: usize, copy: u32) {
        self.copies[chunk] = (barrier, copy);
    }

    pub fn note_product(&mut self, chunk: usize, warp: usize, group: u32) {
        self.products[chunk * self.clocks.len() + warp] = group;
    }
}
