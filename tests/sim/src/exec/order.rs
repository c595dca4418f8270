//! What is ordered before what, in a cluster that has mbarriers or asynchronous accesses.
//!
//! Each warp has a vector clock, which an arrival leaves in a barrier and a wait takes from it. An
//! access is safe if the warp's clock has passed the accesses that it conflicts with.

use std::ops::Range;

use super::{WARP, lanes_in};

/// The size of the pieces in which the copy engine and `wgmma` touch shared memory.
pub const CHUNK: usize = 16;
pub const MOST_BARRIERS: usize = 64;

/// The first entries of a clock: how many phases of the cluster's barrier have ended, and whether
/// the grid before this one has.
const CLUSTER_PHASES: usize = 0;
const EARLIER_GRID: usize = 1;
const FIRST_SECTION: usize = 2;

/// After its first entries, a clock has a section for each block of the cluster. A section has
/// entries for each thread's plain accesses and for those of them that a proxy fence has followed,
/// as times; for the groups of `wgmma` that have ended in each warp; and for each barrier's copies.
#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn join(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, theirs)| *own = (*own).max(*theirs));
    }

    pub fn cluster_phases(&self) -> u32 {
        self.0[CLUSTER_PHASES]
    }

    pub fn pass_cluster_phases(&mut self, phases: u32) {
        self.0[CLUSTER_PHASES] = phases;
    }

    pub fn follows_earlier_grid(&self) -> bool {
        self.0[EARLIER_GRID] != 0
    }

    pub fn pass_earlier_grid(&mut self) {
        self.0[EARLIER_GRID] = 1;
    }
}

/// One block's clocks, and the accesses to its shared memory that stamps cannot record.
pub struct Order {
    /// Where the four parts of this block's section start in any clock.
    plain_entries: usize,
    fenced_entries: usize,
    product_entries: usize,
    barrier_entries: usize,
    /// By warp.
    pub clocks: Vec<Clock>,
    /// What other blocks have done to this one, which it must know of before it exits.
    visits: Clock,
    chunks: Vec<Chunk>,
    /// By chunk and warp: the last group of `wgmma` that read it.
    products: Vec<u32>,
    /// By chunk and warp: the time of the last plain read, and the lanes that have read.
    readers: Vec<[u32; 2]>,
}

#[derive(Clone, Copy, Default)]
struct Chunk {
    /// The barrier of the last copy to it, and which of that barrier's copies that was.
    barrier: u16,
    copy: u32,
    /// How many TMA stores may still read it.
    stores: u16,
}

impl Order {
    pub fn new(rank: usize, blocks: usize, warps: usize, shared_bytes: usize) -> Order {
        let (threads, chunks) = (warps * WARP, shared_bytes.div_ceil(CHUNK));
        let section = 2 * threads + warps + MOST_BARRIERS;
        let start = FIRST_SECTION + rank * section;
        let blank = Clock(vec![0; FIRST_SECTION + blocks * section]);
        Order {
            plain_entries: start,
            fenced_entries: start + threads,
            product_entries: start + 2 * threads,
            barrier_entries: start + 2 * threads + warps,
            clocks: vec![blank.clone(); warps],
            visits: blank,
            chunks: vec![Chunk::default(); chunks],
            products: vec![0; chunks * warps],
            readers: vec![[0; 2]; chunks * warps],
        }
    }

    pub fn blank(&self) -> Clock {
        Clock(vec![0; self.visits.0.len()])
    }

    /// What the block's warps know between them.
    fn joined(&self) -> Clock {
        let mut all = self.blank();
        self.clocks.iter().for_each(|clock| all.join(clock));
        all
    }

    /// A barrier of the whole block, at time `now`.
    pub fn meet(&mut self, now: u32) {
        let mut all = self.joined();
        all.0[self.plain_entries..self.fenced_entries].fill(now);
        self.clocks.fill(all);
    }

    /// By thread of this block: the time before which `clock` knows of its plain accesses.
    #[inline(always)]
    pub fn known<'a>(&self, clock: &'a Clock) -> &'a [u32] {
        &clock.0[self.plain_entries..self.fenced_entries]
    }

    /// The same, for those that an asynchronous access may follow.
    #[inline(always)]
    pub fn fenced<'a>(&self, clock: &'a Clock) -> &'a [u32] {
        &clock.0[self.fenced_entries..self.product_entries]
    }

    /// What some lanes pass on: their warp's clock, their own accesses up to `now`, and the other
    /// lanes' up to `met`.
    pub fn release(&self, warp: usize, lanes: u32, [met, now]: [u32; 2]) -> Clock {
        let mut clock = self.clocks[warp].clone();
        let own = &mut clock.0[self.entry(warp * WARP)..][..WARP];
        own.iter_mut().for_each(|time| *time = met.max(*time));
        lanes_in(lanes).for_each(|lane| own[lane] = now);
        clock
    }

    /// A proxy fence, by lanes that would release `clock`.
    pub fn fence(&mut self, warp: usize, clock: &Clock) {
        let known = self.known(clock);
        let fenced = &mut self.clocks[warp].0[self.fenced_entries..self.product_entries];
        fenced.iter_mut().zip(known).for_each(|(fenced, known)| *fenced = (*fenced).max(*known));
    }

    /// `warp` learns that this many groups of `wgmma` have ended in all of its warpgroup.
    pub fn retire(&mut self, warp: usize, warpgroup: Range<usize>, groups: u32) {
        let retired = &mut self.clocks[warp].0[self.product_entries..][warpgroup];
        retired.iter_mut().for_each(|retired| *retired = groups.max(*retired));
    }

    pub fn land(&self, clock: &mut Clock, barrier: usize, copies: u32) {
        clock.0[self.barrier_entries + barrier] = copies;
    }

    /// The entry of a thread of this block.
    pub fn entry(&self, thread: usize) -> usize {
        self.plain_entries + thread
    }

    /// A thread of another block, which has this `entry` in `clock`, arrives at a barrier here.
    pub fn note_remote_arrival(&mut self, clock: &Clock, entry: usize) {
        self.visits.0[entry] = clock.0[entry];
    }

    pub fn note_remote_copy(&mut self, barrier: usize, copy: u32) {
        self.visits.0[self.barrier_entries + barrier] = copy;
    }

    pub fn knows_of_all_visits(&self) -> bool {
        self.visits.0.iter().zip(self.joined().0).all(|(&visit, known)| visit <= known)
    }

    /// The asynchronous access, if there is one, that an access at `clock` would race with.
    #[inline(always)]
    pub fn conflict(&self, clock: &Clock, chunk: usize, writes: bool) -> Option<&'static str> {
        let &Chunk { barrier, copy, stores } = self.chunks.get(chunk)?;
        if clock.0[self.barrier_entries + usize::from(barrier)] < copy {
            return Some("before the barrier phase of the TMA copy to it was waited for");
        } else if !writes {
            return None;
        } else if stores > 0 {
            return Some("while a TMA store may still read it");
        }
        let mut reads =
            self.products[self.by_warp(chunk)].iter().zip(&clock.0[self.product_entries..]);
        reads.any(|(group, retired)| group > retired).then_some("while a wgmma may still read it")
    }

    #[inline(always)]
    fn by_warp(&self, chunk: usize) -> Range<usize> {
        chunk * self.clocks.len()..(chunk + 1) * self.clocks.len()
    }

    /// Tests each thread that has read a chunk, as a stamp that is no earlier than its read.
    #[inline(never)]
    pub fn all_readers(&self, chunk: usize, test: impl Fn(u32) -> bool) -> bool {
        let mut warps = self.readers[self.by_warp(chunk)].iter().enumerate();
        warps.all(|(warp, &[time, lanes])| {
            lanes_in(lanes).all(|lane| test(time | (warp * WARP + lane) as u32))
        })
    }

    /// A plain read. It stands for the reads that its warp made before the lanes last `met`.
    #[inline(always)]
    pub fn note_read(&mut self, chunk: usize, thread: usize, [met, now]: [u32; 2]) {
        let [time, lanes] = &mut self.readers[chunk * self.clocks.len() + thread / WARP];
        *lanes = if *time < met { 0 } else { *lanes } | 1 << (thread % WARP);
        *time = now;
    }

    pub fn forget_readers(&mut self) {
        self.readers.fill([0; 2]);
    }

    pub fn note_copy(&mut self, chunk: usize, barrier: usize, copy: u32) {
        (self.chunks[chunk].barrier, self.chunks[chunk].copy) = (barrier as u16, copy);
    }

    pub fn start_store(&mut self, chunk: usize) {
        self.chunks[chunk].stores += 1;
    }

    pub fn end_store(&mut self, chunk: usize) {
        self.chunks[chunk].stores -= 1;
    }

    #[inline(always)]
    pub fn note_product(&mut self, chunk: usize, warp: usize, group: u32) {
        self.products[chunk * self.clocks.len() + warp] = group;
    }
}
