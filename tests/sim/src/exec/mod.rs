//! Runs decoded kernels: a warp at a time within a cluster of blocks, and clusters across host threads.

mod access;
mod block;
mod cluster;
mod copies;
mod counter;
mod global;
mod hopper;
mod launch;
mod mbarrier;
mod order;
mod registers;
mod shared;
mod tma;
mod warp;

use std::sync::Arc;

pub use access::{Access, resolve, window};
pub use copies::{AsyncCopy, Copies};
pub use counter::{Counter, Counts};
pub use global::Global;
pub use hopper::{Engines, Products};
pub use launch::{Launch, Shape};
pub use registers::{Lane, Reg, Registers, Row, each_lane, lanes_in};
pub use shared::{Shared, SharedLayout, join_address, split_address};
pub use tma::BoxCopy;

use self::cluster::Peers;
use crate::Status;

pub const WARP: usize = 32;
pub const ALL_LANES: u32 = u32::MAX;
/// Fills fresh memory. All ones is a NaN in every floating-point format.
const POISON: u8 = 0xff;

/// A kernel, decoded.
pub struct Kernel {
    pub name: String,
    /// The PTX of its module, for reports.
    pub source: Arc<str>,
    pub code: Vec<Instruction>,
    /// How many rows a warp's register file has, and those that start with a value.
    pub rows: usize,
    pub presets: Vec<(Reg, Preset)>,
    /// The place of each parameter among their bytes.
    pub parameters: Vec<std::ops::Range<usize>>,
    pub shared: SharedLayout,
    pub local_bytes: usize,
    pub max_threads: Option<u32>,
    /// How many registers its `wgmma` hold.
    pub tracked: usize,
    /// Whether it has a `setmaxnreg`.
    pub trades_registers: bool,
}

impl Kernel {
    pub fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |range| range.end)
    }
}

/// A literal or a special register. The numbers of the latter are axes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    /// The address of an offset in the block's shared memory.
    SharedAddress(usize),
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    ClusterIndex(usize),
    Clusters(usize),
    IndexInCluster(usize),
    ClusterSize(usize),
    /// The block's linear index in its cluster, and how many blocks that has.
    Rank,
    Ranks,
    LaneIndex,
    LanesBelow,
    DynamicSharedSize,
}

pub struct Instruction {
    pub op: Op,
    pub guard: Option<Predicate>,
    pub line: usize,
    /// Whether a branch can land here, so that lanes may meet.
    pub joins: bool,
    /// Of lanes that have diverged, those at the lowest rank run first.
    pub rank: usize,
    /// Those of a `wgmma`'s registers that it uses, and whether it only moves one.
    pub tracked: Option<Box<(Vec<usize>, bool)>>,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub reg: Reg,
    pub negated: bool,
}

pub enum Op {
    Run(Action),
    /// Runs once the lanes that `members` names have arrived. None of them may have exited, unless
    /// `excuses_exited`.
    Together {
        members: Reg,
        excuses_exited: bool,
        action: Action,
    },
    /// Runs again and again, with other paths and warps in between, until it gives true.
    Wait(Box<Attempt>),
    /// The same, once all the lanes of the warp have arrived.
    WaitTogether(Box<Attempt>),
    Branch(usize),
    BranchTable(Reg, Vec<usize>),
    Barrier(Barrier),
    Exit,
}

pub struct Barrier {
    pub id: Reg,
    /// How many threads take part, unless the whole block does.
    pub count: Option<Reg>,
    /// False for `bar.arrive`.
    pub waits: bool,
    pub vote: Option<BarrierVote>,
}

pub struct BarrierVote {
    pub result: Reg,
    pub ballot: Predicate,
    /// From the number of threads in favour and the number that voted.
    pub tally: fn(u32, u32) -> u32,
}

pub type Action = Box<dyn Fn(&mut Context) -> Result<(), Box<Fault>> + Send + Sync>;

type Attempt = dyn Fn(&mut Context) -> Result<bool, Box<Fault>> + Send + Sync;

/// What an instruction can reach.
pub struct Context<'a> {
    pub registers: Registers<'a>,
    /// The index within the block of the thread in lane 0.
    pub first_thread: usize,
    pub copies: &'a mut Copies,
    pub products: &'a mut Products,
    pub engines: &'a mut Engines,
    pub shared: &'a mut Shared,
    peers: Peers<'a>,
    pub global: &'a Global,
    pub parameters: &'a mut Bytes,
    /// One per lane, or none if the kernel has no local memory.
    pub local: &'a mut [Bytes],
    /// The PTX line of the instruction.
    pub line: usize,
    pub counter: Option<&'a mut Counter>,
}

/// What went wrong in one lane.
pub struct Fault {
    status: Status,
    lane: usize,
    problem: String,
}

impl Fault {
    #[cold]
    pub fn new(status: Status, lane: usize, problem: impl Into<String>) -> Box<Fault> {
        Box::new(Fault { status, lane, problem: problem.into() })
    }
}

/// Bytes that are aligned for any scalar.
#[derive(Clone)]
pub struct Bytes {
    words: Vec<u64>,
    len: usize,
}

impl Bytes {
    pub fn poisoned(len: usize) -> Bytes {
        Bytes { words: vec![u64::from_ne_bytes([POISON; 8]); len.div_ceil(8)], len }
    }

    #[inline(always)]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    /// A pointer to `size` bytes at `offset`, if they are in range. Earlier pointers stay valid.
    #[inline(always)]
    fn pointer(&mut self, offset: u64, size: usize) -> Option<*mut u8> {
        let fits = offset.checked_add(size as u64)? <= self.len as u64;
        fits.then(|| self.words.as_mut_ptr().cast::<u8>().wrapping_add(offset as usize))
    }
}

/// Boxes an instruction, compiled for AVX2 where the host has it. `run` should be
/// `#[inline(always)]`, as only code that is inlined here gets the wider instructions.
pub fn action<F>(run: F) -> Action
where
    F: Fn(&mut Context) -> Result<(), Box<Fault>> + Send + Sync + 'static,
{
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn widened<F>(run: F) -> Action
        where
            F: Fn(&mut Context) -> Result<(), Box<Fault>> + Send + Sync + 'static,
        {
            // A closure made here inherits the features.
            Box::new(move |cx| run(cx))
        }
        // SAFETY: the host has both features.
        return unsafe { widened(run) };
    }
    Box::new(run)
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}
