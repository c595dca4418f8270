//! Control flow within a warp.
//!
//! Lanes that branch apart form separate paths. The path at the lowest rank runs first and paths
//! merge where they meet. A path waits at a `.sync` instruction for the lanes that it names.

use super::{ALL_LANES, Context, Fault, Kernel, Op, Reg, lanes_in};
use crate::Status;

/// A warp that takes this many branches in one block is taken to hang.
const BRANCH_LIMIT: u32 = 1 << 24;

struct Path {
    pc: usize,
    lanes: u32,
    waiting: bool,
    /// Whether that is for another warp or a copy.
    blocked: bool,
}

#[derive(Default)]
pub struct Control {
    paths: Vec<Path>,
    /// The lanes that have not exited.
    pub alive: u32,
    /// The instruction at which the warp last stopped: a barrier, a wait, an exit or a fault.
    pub pc: usize,
    branches: u32,
}

impl Control {
    pub fn start(&mut self, lanes: u32) {
        (self.alive, self.branches) = (lanes, 0);
        self.park(0, lanes, false);
    }

    /// Runs until no lane can go on. Returns whether the warp has reached a barrier.
    pub fn run(&mut self, kernel: &Kernel, cx: &mut Context) -> Result<bool, Box<Fault>> {
        self.paths.iter_mut().for_each(|path| path.waiting &= !std::mem::take(&mut path.blocked));
        loop {
            let ready = self.paths.iter().enumerate().filter(|(_, path)| !path.waiting);
            let Some((index, _)) = ready.min_by_key(|(_, path)| kernel.code[path.pc].rank) else {
                return match self.paths.iter().find(|path| path.blocked) {
                    Some(path) => {
                        self.pc = path.pc;
                        Ok(false)
                    }
                    None if self.paths.is_empty() => Ok(false),
                    None => Err(self.deadlock(kernel)),
                };
            };
            let Path { pc, lanes, .. } = self.paths.swap_remove(index);
            if self.follow(kernel, cx, pc, lanes)? {
                return Ok(true);
            }
        }
    }

    /// Runs one path until another may be due. Returns whether the warp has reached a barrier.
    fn follow(
        &mut self,
        kernel: &Kernel,
        cx: &mut Context,
        mut pc: usize,
        mut lanes: u32,
    ) -> Result<bool, Box<Fault>> {
        loop {
            self.pc = pc;
            let instruction = &kernel.code[pc];
            cx.line = instruction.line;
            cx.registers.active = lanes;
            if let Some(guard) = instruction.guard {
                cx.registers.active = cx.registers.ballot(guard);
            }
            let active = cx.registers.active;
            if let Some((registers, is_move)) =
                instruction.tracked.as_deref().filter(|_| active != 0)
            {
                cx.use_registers(registers, *is_move)?;
            }
            let mut next = pc + 1;
            match &instruction.op {
                _ if active == 0 => {}
                Op::Run(action) => action(cx)?,
                Op::Together { members, excuses_exited, action } => {
                    let named = named_lanes(cx, *members)?;
                    if named & self.alive & !lanes != 0 {
                        self.park(pc, lanes, true);
                        return Ok(false);
                    }
                    require(named & if *excuses_exited { self.alive } else { ALL_LANES }, active)?;
                    action(cx)?;
                }
                Op::WaitTogether(_) if lanes != self.alive => {
                    self.park(pc, lanes, true);
                    return Ok(false);
                }
                Op::Wait(attempt) | Op::WaitTogether(attempt) => {
                    if matches!(instruction.op, Op::WaitTogether(_)) {
                        require(ALL_LANES, active)?;
                    }
                    if !attempt(cx)? {
                        self.park(pc, lanes, true);
                        self.paths.iter_mut().for_each(|path| path.blocked |= path.pc == pc);
                        return Ok(false);
                    }
                }
                Op::Branch(target) => {
                    self.count_branch(cx)?;
                    if active == lanes {
                        next = *target;
                    } else {
                        self.park(*target, active, false);
                        self.park(next, lanes & !active, false);
                        return Ok(false);
                    }
                }
                Op::BranchTable(index, targets) => {
                    self.count_branch(cx)?;
                    for lane in lanes_in(active) {
                        let index = cx.registers.row(*index)[lane];
                        let Some(&target) = targets.get(index as usize) else {
                            let problem = format!("no branch target {index}");
                            return Err(Fault::new(Status::LaunchFailed, lane, problem));
                        };
                        self.park(target, 1 << lane, false);
                    }
                    self.park(next, lanes & !active, false);
                    return Ok(false);
                }
                Op::Barrier(_) if lanes != self.alive => {
                    self.park(pc, lanes, true);
                    return Ok(false);
                }
                Op::Barrier(_) => {
                    require(self.alive, active)?;
                    self.park(next, lanes, false);
                    return Ok(true);
                }
                Op::Exit => {
                    cx.commit_copies();
                    cx.wait_for_copies(0);
                    self.alive &= !active;
                    self.paths.iter_mut().for_each(|path| path.waiting = false);
                    lanes &= !active;
                    if lanes == 0 {
                        return Ok(false);
                    }
                }
            }
            pc = next;
            if !self.paths.is_empty() && kernel.code[pc].joins {
                self.park(pc, lanes, false);
                return Ok(false);
            }
        }
    }

    fn park(&mut self, pc: usize, lanes: u32, waiting: bool) {
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            _ if lanes == 0 => {}
            Some(path) => {
                *path = Path { pc, lanes: path.lanes | lanes, waiting: false, blocked: false }
            }
            None => self.paths.push(Path { pc, lanes, waiting, blocked: false }),
        }
    }

    fn count_branch(&mut self, cx: &Context) -> Result<(), Box<Fault>> {
        // Once all is stalled, a wait has little time to give up.
        self.branches += if cx.engines.stalled { 1 << 12 } else { 1 };
        if self.branches < BRANCH_LIMIT {
            return Ok(());
        }
        let problem = if cx.engines.stalled {
            "hang: the wait has no bound".into()
        } else {
            format!("hang: the warp has taken {BRANCH_LIMIT} branches")
        };
        Err(Fault::new(Status::LaunchTimeout, cx.first_lane(), problem))
    }

    fn deadlock(&mut self, kernel: &Kernel) -> Box<Fault> {
        let describe = |path: &Path| {
            format!("lanes {:#010x} wait at line {}", path.lanes, kernel.code[path.pc].line)
        };
        let paths: Vec<_> = self.paths.iter().map(describe).collect();
        self.pc = self.paths[0].pc;
        let lane = self.paths[0].lanes.trailing_zeros() as usize;
        Fault::new(Status::LaunchTimeout, lane, format!("deadlock: {}", paths.join(", ")))
    }
}

/// All the lanes that the active lanes name in their member masks.
fn named_lanes(cx: &Context, members: Reg) -> Result<u32, Box<Fault>> {
    let masks = cx.registers.row(members);
    if masks.iter().fold(ALL_LANES, |common, mask| common & mask) == ALL_LANES {
        return Ok(ALL_LANES);
    }
    lanes_in(cx.registers.active).try_fold(0, |named, lane| {
        if masks[lane] & 1 << lane == 0 {
            let problem = format!("the lane is not in its own mask {:#010x}", masks[lane]);
            return Err(Fault::new(Status::LaunchFailed, lane, problem));
        }
        Ok(named | masks[lane])
    })
}

fn require(needed: u32, active: u32) -> Result<(), Box<Fault>> {
    if needed & !active == 0 {
        return Ok(());
    }
    let problem = format!("absent lanes: {:#010x} do not take part", needed & !active);
    Err(Fault::new(Status::LaunchFailed, active.trailing_zeros() as usize, problem))
}
