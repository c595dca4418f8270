//! Runs a block: each warp up to the next barrier or wait, in a shuffled order, until all have exited.

use super::registers::AlignedRow;
use super::warp::Control;
use super::{
    ALL_LANES, Barrier, Bytes, Context, Copies, Counter, Engines, Fault, Global, Launch, Op,
    POISON, Preset, Products, Registers, Shared, WARP, each_lane,
};
use crate::{Error, Result, Status};

struct Warp {
    control: Control,
    rows: Vec<AlignedRow>,
    local: Vec<Bytes>,
    copies: Copies,
    products: Products,
    at_barrier: bool,
}

/// The state of a block. A host thread uses one for block after block.
pub struct Block<'a> {
    launch: &'a Launch,
    global: &'a Global,
    index: [u32; 3],
    warps: Vec<Warp>,
    shared: Shared,
    engines: Engines,
    parameters: Bytes,
    pub counter: Option<Counter>,
}

/// Splits a linear index into x, y and z.
fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|n| n as u32)
}

impl<'a> Block<'a> {
    pub fn new(launch: &'a Launch, global: &'a Global, counting: bool) -> Self {
        let Launch { kernel, shape, .. } = launch;
        let warp = |index: usize| {
            let mut rows = vec![AlignedRow([u32::MAX; WARP]); kernel.rows];
            let threads = each_lane(|lane| coordinates((index * WARP + lane) as u64, shape.block));
            for &(reg, preset) in &kernel.presets {
                rows[reg.0 as usize].0 = match preset {
                    Preset::Constant(bits) => {
                        rows[reg.high().0 as usize].0 = [(bits >> 32) as u32; WARP];
                        [bits as u32; WARP]
                    }
                    Preset::ThreadIndex(axis) => each_lane(|lane| threads[lane][axis]),
                    Preset::BlockSize(axis) => [shape.block[axis]; WARP],
                    Preset::BlockIndex(_) => continue,
                    Preset::GridSize(axis) => [shape.grid[axis]; WARP],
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
            launch,
            global,
            index: [0; 3],
            warps: (0..shape.threads().div_ceil(WARP)).map(warp).collect(),
            shared: Shared::new(&kernel.shared, shape.shared as usize),
            engines: Engines::default(),
            parameters: launch.parameters.clone(),
            counter: counting.then(Counter::default),
        }
    }

    pub fn run(&mut self, index: u64, seed: u64) -> Result<()> {
        self.start(index);
        let mut random = fastrand::Rng::with_seed(seed ^ index.rotate_left(32));
        let mut running: Vec<usize> = (0..self.warps.len()).collect();
        loop {
            random.shuffle(&mut running);
            let events = self.engines.events;
            for &index in &running {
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
                    global: self.global,
                    parameters: &mut self.parameters,
                    local,
                    line: 0,
                    counter: self.counter.as_mut(),
                };
                let outcome = control.run(&self.launch.kernel, &mut cx);
                self.warps[index].at_barrier =
                    outcome.map_err(|fault| self.report(index, &fault))?;
            }
            running.retain(|&index| self.warps[index].control.alive != 0);
            if running.is_empty() {
                return self.end();
            }
            let Some(&blocked) = running.iter().find(|&&index| !self.warps[index].at_barrier)
            else {
                self.release(&running)?;
                continue;
            };
            if self.engines.events == events
                && !self.engines.land(&self.shared)
                && std::mem::replace(&mut self.engines.stalled, true)
            {
                let problem = "it waits for registers that no warp gives up";
                return Err(self.report(blocked, &Fault::new(Status::LaunchTimeout, 0, problem)));
            }
        }
    }

    fn end(&mut self) -> Result<()> {
        let trail = |index: usize| self.warps.get(index).map_or(0, |warp| warp.products.trail);
        let odd = (0..self.warps.len())
            .find(|&index| (0..4).any(|i| trail(index / 4 * 4 + i) != trail(index)));
        let problem = match odd {
            Some(_) => "absent warps: the four of a warpgroup did not all run the same wgmma",
            None if self.engines.stalled => "a wait gave up",
            None => {
                self.counter
                    .iter_mut()
                    .for_each(|counter| counter.end_block(self.engines.most_phases()));
                return Ok(());
            }
        };
        Err(self.report(odd.unwrap_or(0), &Fault::new(Status::LaunchFailed, 0, problem)))
    }

    fn start(&mut self, index: u64) {
        let Launch { kernel, shape, registers, .. } = self.launch;
        self.index = coordinates(index, shape.grid);
        self.shared.start_block(&kernel.shared, self.warps.len());
        self.engines = Engines::default();
        for (index, warp) in self.warps.iter_mut().enumerate() {
            warp.control.start(ALL_LANES >> ((index + 1) * WARP).saturating_sub(shape.threads()));
            warp.products = Products::new(kernel.tracked, registers.next_multiple_of(8));
            warp.local.iter_mut().for_each(|bytes| bytes.as_mut_slice().fill(POISON));
            for &(reg, preset) in &kernel.presets {
                if let Preset::BlockIndex(axis) = preset {
                    warp.rows[reg.0 as usize].0 = [self.index[axis]; WARP];
                }
            }
        }
    }

    fn barrier(&self, warp: usize) -> &'a Barrier {
        match &self.launch.kernel.code[self.warps[warp].control.pc].op {
            Op::Barrier(barrier) => barrier,
            _ => unreachable!("the warp is at a barrier"),
        }
    }

    /// Completes the barrier at which all of `waiting` have stopped.
    fn release(&mut self, waiting: &[usize]) -> Result<()> {
        let (first, mut in_favour, mut voters) = (waiting[0], 0, 0);
        for &index in waiting {
            let (Barrier { id, vote }, other) = (self.barrier(index), self.barrier(first).id);
            if *id != other {
                let problem =
                    format!("deadlock: waits at barrier {id}, and warp {first} at barrier {other}");
                return Err(self.report(index, &Fault::new(Status::LaunchTimeout, 0, problem)));
            }
            if let Some(vote) = vote {
                let registers = self.warps[index].registers();
                in_favour += registers.ballot(vote.ballot).count_ones();
                voters += registers.active.count_ones();
            }
        }
        for &index in waiting {
            self.warps[index].at_barrier = false;
            if let Some(vote) = &self.barrier(index).vote {
                let result = [(vote.tally)(in_favour, voters); WARP];
                self.warps[index].registers().set_row(vote.result, &result);
            }
        }
        self.shared.barrier();
        Ok(())
    }

    fn report(&self, warp: usize, fault: &Fault) -> Error {
        let Launch { kernel, shape, .. } = self.launch;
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
}
