//! Runs a cluster: its blocks in turn until all have exited, with the barrier at which they meet.
//! Without a cluster launch, each block is a cluster of its own.

use super::block::{Block, coordinates};
use super::order::Clock;
use super::{Context, Counts, Engines, Fault, Global, Launch, Shared};
use crate::{Result, Status};

/// A block's part in the cluster's barrier.
#[derive(Default)]
pub struct Meeting {
    /// By warp: the lanes that have arrived in this phase, and those that have yet to wait for the last.
    arrived: [u32; 32],
    excused: [u32; 32],
    phases: u32,
    /// What this block has released, and what all had by the end of the last phase.
    gathered: Clock,
    released: Clock,
}

/// The blocks of a cluster on either side of the one that is running.
pub struct Peers<'a> {
    before: &'a mut [Block],
    after: &'a mut [Block],
}

impl Peers<'_> {
    pub fn reborrow(&mut self) -> Peers<'_> {
        Peers { before: self.before, after: self.after }
    }
}

/// The state of a cluster. A host thread uses one for cluster after cluster.
pub struct Cluster<'a> {
    launch: &'a Launch,
    global: &'a Global,
    /// By rank.
    blocks: Vec<Block>,
}

impl<'a> Cluster<'a> {
    pub fn new(launch: &'a Launch, global: &'a Global, counting: bool) -> Self {
        let blocks =
            (0..launch.shape.cluster_size()).map(|rank| Block::new(launch, rank, counting));
        Cluster { launch, global, blocks: blocks.collect() }
    }

    pub fn counts(self) -> impl Iterator<Item = Counts> {
        self.blocks.into_iter().filter_map(|block| Some(block.counter?.counts))
    }

    pub fn run(&mut self, index: u64, seed: u64) -> Result<()> {
        let place = coordinates(index, self.launch.shape.clusters());
        self.blocks.iter_mut().for_each(|block| block.start(self.launch, place));
        let mut random = fastrand::Rng::with_seed(seed ^ index.rotate_left(32));
        let mut running: Vec<usize> = (0..self.blocks.len()).collect();
        loop {
            random.shuffle(&mut running);
            let events = self.events();
            for &rank in &running {
                let (before, rest) = self.blocks.split_at_mut(rank);
                let (block, after) = rest.split_first_mut().expect("the rank is in range");
                block.step(self.launch, self.global, Peers { before, after }, &mut random)?;
            }
            running.retain(|&rank| !self.blocks[rank].engines.has_exited);
            if running.is_empty() {
                return Ok(());
            }
            if self.meet()
                || self.events() != events
                || running.iter().any(|&rank| self.blocks[rank].land())
            {
                continue;
            }
            let first = &self.blocks[running[0]];
            if first.engines.stalled {
                let problem =
                    "it waits for registers that no warp gives up, or for threads that never come";
                let fault = Fault::new(Status::LaunchTimeout, 0, problem);
                return Err(first.report(self.launch, first.blocked_warp().unwrap_or(0), &fault));
            }
            self.blocks.iter_mut().for_each(|block| block.engines.stalled = true);
        }
    }

    fn events(&self) -> u64 {
        self.blocks.iter().map(|block| block.engines.events).sum()
    }

    /// Ends a phase of the cluster's barrier, if every thread has arrived or exited.
    fn meet(&mut self) -> bool {
        let has_arrived = |block: &Block| {
            block
                .living_lanes()
                .zip(block.engines.meeting.arrived)
                .all(|(alive, arrived)| alive & !arrived == 0)
        };
        if !self.blocks.iter().all(has_arrived) {
            return false;
        }
        let mut released = self.blocks[0].shared.order().blank();
        self.blocks.iter().for_each(|block| released.join(&block.engines.meeting.gathered));
        for Block { engines: Engines { meeting, .. }, .. } in &mut self.blocks {
            meeting.phases += 1;
            meeting.excused = std::mem::take(&mut meeting.arrived);
            meeting.released.clone_from(&released);
            meeting.released.pass_cluster_phases(meeting.phases);
        }
        true
    }
}

impl Context<'_> {
    pub(super) fn rank(&self) -> usize {
        self.peers.before.len()
    }

    /// The block of a rank, which may be this one.
    pub(super) fn block(&mut self, rank: usize) -> Result<(&mut Shared, &mut Engines), Box<Fault>> {
        let (own, lane) = (self.rank(), self.first_lane());
        let peer = match rank.checked_sub(own) {
            Some(0) => return Ok((self.shared, self.engines)),
            Some(ahead) => self.peers.after.get_mut(ahead - 1),
            None => self.peers.before.get_mut(rank),
        };
        let problem = match peer {
            Some(Block { shared, engines, .. }) if !engines.has_exited => {
                return Ok((shared, engines));
            }
            Some(_) => format!("access to block {rank} of the cluster, which has exited"),
            None => format!("out of bounds: the cluster has no block {rank}"),
        };
        Err(Fault::new(Status::IllegalAddress, lane, problem))
    }

    /// `barrier.cluster.arrive`. A relaxed arrival orders nothing but the mbarriers that were fenced.
    pub fn arrive_in_cluster(&mut self, is_relaxed: bool) -> Result<(), Box<Fault>> {
        let (warp, lanes) = (self.warp(), self.registers.active);
        let meeting = &mut self.engines.meeting;
        if lanes & (meeting.arrived[warp] | meeting.excused[warp]) != 0 {
            return Err(self.fault("a second barrier.cluster.arrive before the wait for the first"));
        }
        meeting.arrived[warp] |= lanes;
        let (clock, phase) = (self.shared.release(self.first_thread, lanes), meeting.phases + 1);
        if !is_relaxed {
            meeting.gathered.join(&clock);
        }
        self.publish_barriers(&clock, phase, is_relaxed);
        Ok(())
    }

    /// `barrier.cluster.wait`. False while some thread has yet to arrive.
    pub fn wait_in_cluster(&mut self) -> Result<bool, Box<Fault>> {
        let (warp, lanes) = (self.warp(), self.registers.active);
        let meeting = &mut self.engines.meeting;
        if lanes & !(meeting.arrived[warp] | meeting.excused[warp]) != 0 {
            return Err(self.fault("deadlock: a barrier.cluster.wait with no arrival before it"));
        } else if lanes & meeting.arrived[warp] != 0 {
            return Ok(false);
        }
        meeting.excused[warp] &= !lanes;
        self.shared.order_mut().clocks[warp].join(&meeting.released);
        Ok(true)
    }
}
