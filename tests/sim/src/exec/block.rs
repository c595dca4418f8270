//! A block: its warps, which run in a shuffled order up to their next barrier or wait, and its barriers.

use super::cluster::Peers;
use super::order::Clock;
use super::registers::AlignedRow;
use super::shared::join_address;
use super::warp::Control;
use super::{
    ALL_LANES, Barrier, Bytes, Context, Copies, Counter, Engines, Fault, Global, Launch, Op,
    POISON, Preset, Products, Reg, Registers, Shared, WARP, each_lane,
};
use crate::{Error, Result, Status};

/// A block has this many barriers, which `bar` names by number.
const BARRIERS: usize = 16;

struct Warp {
    control: Control,
    rows: Vec<AlignedRow>,
    local: Vec<Bytes>,
    copies: Copies,
    products: Products,
    at_barrier: bool,
}

/// A phase of a barrier that was given a count of threads.
#[derive(Default)]
struct NamedBarrier {
    count: u32,
    arrived: u32,
    waiting: Vec<usize>,
    gathered: Clock,
}

/// The state of the block that has one rank in its cluster.
pub struct Block {
    rank: usize,
    index: [u32; 3],
    warps: Vec<Warp>,
    /// The warps that have not exited.
    running: Vec<usize>,
    named_barriers: [NamedBarrier; BARRIERS],
    pub shared: Shared,
    pub engines: Engines,
    parameters: Bytes,
    pub counter: Option<Counter>,
}

/// Splits a linear index into x, y and z.
pub fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|n| n as u32)
}

impl Block {
    pub fn new(launch: &Launch, rank: usize, counting: bool) -> Self {
        let Launch { kernel, shape, .. } = launch;
        let place = coordinates(rank as u64, shape.cluster);
        let warp = |index: usize| {
            let mut rows = vec![AlignedRow([u32::MAX; WARP]); kernel.rows];
            let threads = each_lane(|lane| coordinates((index * WARP + lane) as u64, shape.block));
            for &(reg, preset) in &kernel.presets {
                let high = if let Preset::Constant(bits) = preset { bits >> 32 } else { 0 };
                rows[reg.high().0 as usize].0 = [high as u32; WARP];
                rows[reg.0 as usize].0 = match preset {
                    Preset::Constant(bits) => [bits as u32; WARP],
                    Preset::SharedAddress(offset) => [join_address(rank, offset) as u32; WARP],
                    Preset::ThreadIndex(axis) => each_lane(|lane| threads[lane][axis]),
                    Preset::BlockSize(axis) => [shape.block[axis]; WARP],
                    Preset::BlockIndex(_) | Preset::ClusterIndex(_) => continue,
                    Preset::GridSize(axis) => [shape.grid[axis]; WARP],
                    Preset::Clusters(axis) => [shape.clusters()[axis]; WARP],
                    Preset::IndexInCluster(axis) => [place[axis]; WARP],
                    Preset::ClusterSize(axis) => [shape.cluster[axis]; WARP],
                    Preset::Rank => [rank as u32; WARP],
                    Preset::Ranks => [shape.cluster_size() as u32; WARP],
                    Preset::LaneIndex => each_lane(|lane| lane as u32),
                    Preset::LanesBelow => each_lane(|lane| (1 << lane) - 1),
                    Preset::DynamicSharedSize => [shape.shared; WARP],
                };
            }
            let lanes_with_local = if kernel.local_bytes > 0 { WARP } else { 0 };
            let local = vec![Bytes::poisoned(kernel.local_bytes); lanes_with_local];
            Warp {
                control: Control::default(),
                rows,
                local,
                copies: Copies::default(),
                products: Products::default(),
                at_barrier: false,
            }
        };
        Block {
            rank,
            index: [0; 3],
            warps: (0..shape.threads().div_ceil(WARP)).map(warp).collect(),
            running: Vec::new(),
            named_barriers: Default::default(),
            shared: Shared::new(&kernel.shared, rank, shape.shared as usize),
            engines: Engines::default(),
            parameters: launch.parameters.clone(),
            counter: counting.then(Counter::default),
        }
    }

    /// Starts as a block of the cluster at `cluster`.
    pub fn start(&mut self, launch: &Launch, cluster: [u32; 3]) {
        let Launch { kernel, shape, registers, .. } = launch;
        let place = coordinates(self.rank as u64, shape.cluster);
        self.index = [0, 1, 2].map(|axis| cluster[axis] * shape.cluster[axis] + place[axis]);
        self.shared.start_block(&kernel.shared, shape);
        self.engines = Engines::default();
        self.named_barriers = Default::default();
        self.running.extend(0..self.warps.len());
        for (index, warp) in self.warps.iter_mut().enumerate() {
            warp.control.start(ALL_LANES >> ((index + 1) * WARP).saturating_sub(shape.threads()));
            warp.products = Products::new(kernel.tracked, registers.next_multiple_of(8));
            warp.local.iter_mut().for_each(|bytes| bytes.as_mut_slice().fill(POISON));
            for &(reg, preset) in &kernel.presets {
                match preset {
                    Preset::BlockIndex(axis) => warp.rows[reg.0 as usize].0.fill(self.index[axis]),
                    Preset::ClusterIndex(axis) => warp.rows[reg.0 as usize].0.fill(cluster[axis]),
                    _ => {}
                }
            }
        }
    }

    /// Runs each warp as far as it can go.
    pub fn step(
        &mut self,
        launch: &Launch,
        global: &Global,
        mut peers: Peers,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        random.shuffle(&mut self.running);
        for turn in 0..self.running.len() {
            let index = self.running[turn];
            let Warp { control, rows, local, copies, products, at_barrier: false } =
                &mut self.warps[index]
            else {
                continue;
            };
            self.counter.iter_mut().for_each(|counter| counter.warp = index);
            let mut cx = Context {
                registers: Registers { rows, active: 0 },
                first_thread: index * WARP,
                copies,
                products,
                engines: &mut self.engines,
                shared: &mut self.shared,
                peers: peers.reborrow(),
                global,
                parameters: &mut self.parameters,
                local,
                line: 0,
                counter: self.counter.as_mut(),
            };
            let outcome = control.run(&launch.kernel, &mut cx).and_then(|at_barrier| {
                if at_barrier { self.arrive(launch, index) } else { Ok(()) }
            });
            outcome.map_err(|fault| self.report(launch, index, &fault))?;
        }
        self.running.retain(|&index| self.warps[index].control.alive != 0);
        match self.blocked_warp() {
            _ if self.running.is_empty() => self.end(launch),
            None => self.release(launch),
            Some(_) => Ok(()),
        }
    }

    /// A warp that waits for something other than a barrier of the block.
    pub fn blocked_warp(&self) -> Option<usize> {
        self.running.iter().copied().find(|&index| !self.warps[index].at_barrier)
    }

    /// By warp.
    pub fn living_lanes(&self) -> impl Iterator<Item = u32> {
        self.warps.iter().map(|warp| warp.control.alive)
    }

    /// As [`Engines::land`].
    pub fn land(&mut self) -> bool {
        self.engines.land(&self.shared)
    }

    fn end(&mut self, launch: &Launch) -> Result<()> {
        let trail = |index: usize| self.warps.get(index).map_or(0, |warp| warp.products.trail);
        let odd = (0..self.warps.len())
            .find(|&index| (0..4).any(|i| trail(index / 4 * 4 + i) != trail(index)));
        let (thread, problem) = if let Some(warp) = odd {
            (warp * WARP, "absent warps: the four of a warpgroup did not all run the same wgmma")
        } else if self.engines.stalled {
            (0, "a wait gave up")
        } else if let Some(store) = self.engines.stores.first() {
            (store.thread, "the block exits while a TMA store may still read its shared memory")
        } else if !self.shared.knows_of_all_visits() {
            (0, "the block exits while another may still arrive at its mbarriers or copy to it")
        } else {
            self.engines.has_exited = true;
            let phases = self.engines.most_phases();
            self.counter.iter_mut().for_each(|counter| counter.end_block(phases));
            return Ok(());
        };
        let fault = Fault::new(Status::LaunchFailed, thread % WARP, problem);
        Err(self.report(launch, thread / WARP, &fault))
    }

    fn barrier<'a>(&self, launch: &'a Launch, warp: usize) -> &'a Barrier {
        match &launch.kernel.code[self.warps[warp].control.pc].op {
            Op::Barrier(barrier) => barrier,
            _ => unreachable!("the warp is at a barrier"),
        }
    }

    /// A warp has reached a barrier. If that has a count of threads, the warp may complete it.
    fn arrive(&mut self, launch: &Launch, index: usize) -> Result<(), Box<Fault>> {
        let &Barrier { id, count, waits, .. } = self.barrier(launch, index);
        let warp = &mut self.warps[index];
        warp.at_barrier = waits;
        let id = warp.uniform(id)?;
        let refuse = |problem| Err(Fault::new(Status::LaunchFailed, 0, problem));
        let Some(barrier) = self.named_barriers.get_mut(id as usize) else {
            return refuse(format!("there is no barrier {id}"));
        };
        let Some(count) = count else { return Ok(()) };
        let count = warp.uniform(count)?;
        if count == 0 || !count.is_multiple_of(WARP as u32) {
            return refuse(format!(
                "barrier {id} counts {count} threads, which are not whole warps"
            ));
        } else if barrier.arrived > 0 && barrier.count != count {
            return refuse(format!(
                "barrier {id} counts both {} and {count} threads",
                barrier.count
            ));
        }
        barrier.count = count;
        barrier.arrived += WARP as u32;
        barrier.gathered.join(&self.shared.release(index * WARP, warp.control.alive));
        barrier.waiting.extend(waits.then_some(index));
        if barrier.arrived == count {
            let NamedBarrier { waiting, gathered, .. } = std::mem::take(barrier);
            for index in waiting {
                self.warps[index].at_barrier = false;
                self.shared.order_mut().clocks[index].join(&gathered);
            }
        }
        self.engines.events += 1;
        Ok(())
    }

    /// Completes the barrier of the whole block, at which all running warps must have stopped.
    fn release(&mut self, launch: &Launch) -> Result<()> {
        let id_of = |warp: usize| self.warps[warp].first(self.barrier(launch, warp).id);
        let first = self.running[0];
        for &index in &self.running {
            let (id, other) = (id_of(index), id_of(first));
            let problem = if id != other {
                format!("deadlock: waits at barrier {id}, and warp {first} at barrier {other}")
            } else if self.barrier(launch, index).count.is_some() {
                let NamedBarrier { arrived, count, .. } = self.named_barriers[id as usize];
                format!("deadlock: {arrived} of {count} threads have arrived at barrier {id}")
            } else {
                continue;
            };
            return Err(self.report(launch, index, &Fault::new(Status::LaunchTimeout, 0, problem)));
        }
        let (mut in_favour, mut voters) = (0, 0);
        for &index in &self.running {
            if let Some(vote) = &self.barrier(launch, index).vote {
                let registers = self.warps[index].registers();
                in_favour += registers.ballot(vote.ballot).count_ones();
                voters += registers.active.count_ones();
            }
        }
        for &index in &self.running {
            self.warps[index].at_barrier = false;
            if let Some(vote) = &self.barrier(launch, index).vote {
                let result = [(vote.tally)(in_favour, voters); WARP];
                self.warps[index].registers().set_row(vote.result, &result);
            }
        }
        self.shared.barrier();
        self.engines.events += 1;
        Ok(())
    }

    pub fn report(&self, launch: &Launch, warp: usize, fault: &Fault) -> Error {
        let Launch { kernel, shape, .. } = launch;
        let line = kernel.code[self.warps[warp].control.pc].line;
        let thread = coordinates((warp * WARP + fault.lane) as u64, shape.block);
        fault.status.because(format!(
            "{}{}\n  in kernel {}, block {:?}, thread {thread:?}\n  at {}",
            if self.engines.stalled { "deadlock, and then: " } else { "" },
            fault.problem,
            kernel.name,
            self.index,
            crate::ptx::quote(&kernel.source, line),
        ))
    }
}

impl Warp {
    fn registers(&mut self) -> Registers<'_> {
        Registers { rows: &mut self.rows, active: self.control.alive }
    }

    /// A register's value in the first living lane.
    fn first(&self, reg: Reg) -> u32 {
        self.rows[reg.0 as usize].0[self.control.alive.trailing_zeros() as usize]
    }

    /// An operand of a barrier, on which all living lanes must agree.
    fn uniform(&self, reg: Reg) -> Result<u32, Box<Fault>> {
        let (row, value) = (&self.rows[reg.0 as usize].0, self.first(reg));
        let others = (0..WARP).fold(0, |lanes, lane| lanes | u32::from(row[lane] != value) << lane);
        match (others & self.control.alive).trailing_zeros() as usize {
            WARP => Ok(value),
            lane => Err(Fault::new(
                Status::LaunchFailed,
                lane,
                "the lanes of a warp name different barriers",
            )),
        }
    }
}
