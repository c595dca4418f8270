//! Counts what decides a kernel's time on a GPU: bank conflicts, and sectors of global memory.
//!
//! A request is one memory instruction of one warp.

use std::collections::{BTreeSet, HashSet};

use super::access::resolve;
use super::{ALL_LANES, Access, WARP, lanes_in};
use crate::ptx::Space;

const BANKS: usize = 32;
const BANK_BYTES: usize = 4;
const SECTOR_BYTES: u64 = 32;
const WIDEST: usize = 16;

/// `docs/simulator.md` defines each of these.
#[derive(Default)]
pub struct Counts {
    pub blocks: u64,
    pub shared_requests: u64,
    pub bank_conflicts: u64,
    pub conflict_lines: BTreeSet<usize>,
    pub global_requests: u64,
    pub sectors: u64,
    pub bytes_asked: u64,
    pub bytes_wide: u64,
    pub bytes_moved: u64,
    pub most_loads: u64,
    pub wgmma: u64,
    pub fp8_products: u64,
    pub tma_copies: u64,
    pub tma_bytes_read: u64,
    pub barrier_phases: u64,
}

impl Counts {
    pub fn add(&mut self, other: Counts) {
        self.blocks += other.blocks;
        self.shared_requests += other.shared_requests;
        self.bank_conflicts += other.bank_conflicts;
        self.conflict_lines.extend(other.conflict_lines);
        self.global_requests += other.global_requests;
        self.sectors += other.sectors;
        self.bytes_asked += other.bytes_asked;
        self.bytes_wide += other.bytes_wide;
        self.bytes_moved += other.bytes_moved;
        self.most_loads = self.most_loads.max(other.most_loads);
        self.wgmma += other.wgmma;
        self.fp8_products += other.fp8_products;
        self.tma_copies += other.tma_copies;
        self.tma_bytes_read += other.tma_bytes_read;
        self.barrier_phases = self.barrier_phases.max(other.barrier_phases);
    }
}

/// The counts of the blocks that one host thread runs.
#[derive(Default)]
pub struct Counter {
    pub counts: Counts,
    /// The warp that is running, and how many global loads each warp of the current block has run.
    pub warp: usize,
    loads: [u64; 32],
    /// The sectors that the current block has touched.
    read: HashSet<u64>,
    written: HashSet<u64>,
    scratch: Vec<u64>,
}

impl Counter {
    /// A row of a TMA copy.
    pub fn bulk(&mut self, address: u64, len: usize, access: Access) {
        self.counts.bytes_asked += len as u64;
        self.counts.bytes_wide += len as u64;
        let sectors = address / SECTOR_BYTES..(address + len as u64).div_ceil(SECTOR_BYTES);
        if access == Access::Read {
            self.counts.tma_bytes_read += len as u64;
            self.read.extend(sectors);
        } else {
            self.written.extend(sectors);
        }
    }

    pub fn end_block(&mut self, barrier_phases: u64) {
        self.counts.barrier_phases = self.counts.barrier_phases.max(barrier_phases);
        self.counts.blocks += 1;
        let loads = std::mem::take(&mut self.loads);
        self.counts.most_loads = loads.into_iter().fold(self.counts.most_loads, u64::max);
        self.counts.bytes_moved += SECTOR_BYTES * (self.read.len() + self.written.len()) as u64;
        self.read.clear();
        self.written.clear();
    }

    /// Counts an access of `size` bytes a lane. With generic addresses it may be two requests.
    #[cold]
    pub fn request(
        &mut self,
        line: usize,
        lanes: u32,
        space: Space,
        addresses: &[u64; WARP],
        size: usize,
        access: Access,
    ) {
        let home =
            |lane: usize| if space == Space::Generic { resolve(addresses[lane]).0 } else { space };
        let within = |wanted| lanes_in(lanes).filter(move |&lane| home(lane) == wanted);
        // The window of shared memory starts at bank 0, so generic addresses serve as they are.
        let shared = within(Space::Shared).fold(0, |mask, lane| mask | 1 << lane);
        if shared != 0 {
            self.shared(line, shared, addresses, size);
        }
        self.global(within(Space::Global).map(|lane| (addresses[lane], size as u32)), size, access);
    }

    /// Lanes are served in groups that could fill the banks once: the warp, its halves or its
    /// quarters. A quarter is also one matrix of an `ldmatrix`.
    fn shared(&mut self, line: usize, lanes: u32, addresses: &[u64; WARP], size: usize) {
        self.counts.shared_requests += 1;
        let group = BANKS / size.div_ceil(BANK_BYTES);
        for first in (0..WARP).step_by(group) {
            // Accesses are aligned, so two of them share all their banks or none, and the first
            // word of each tells which.
            let members = lanes_in(lanes & ALL_LANES >> (WARP - group) << first);
            let words = members.map(|lane| addresses[lane] / BANK_BYTES as u64);
            let mut depths = [0; BANKS];
            for &word in distinct(&mut self.scratch, words) {
                depths[word as usize % BANKS] += 1;
            }
            if let Some(wavefronts @ 2..) = depths.into_iter().max() {
                self.counts.bank_conflicts += wavefronts - 1;
                self.counts.conflict_lines.insert(line);
            }
        }
    }

    /// Takes each lane's address and how many bytes it wants, of an access `size` wide. Being
    /// aligned, an access lies in one sector.
    #[cold]
    pub fn global(&mut self, lanes: impl Iterator<Item = (u64, u32)>, size: usize, access: Access) {
        let mut asked = 0;
        let sectors = lanes.map(|(address, bytes)| {
            asked += u64::from(bytes);
            address / SECTOR_BYTES
        });
        let sectors = distinct(&mut self.scratch, sectors);
        self.counts.global_requests += u64::from(!sectors.is_empty());
        self.loads[self.warp] += u64::from(access == Access::Read && !sectors.is_empty());
        self.counts.sectors += sectors.len() as u64;
        self.counts.bytes_asked += asked;
        self.counts.bytes_wide += if size == WIDEST { asked } else { 0 };
        if access != Access::Write {
            self.read.extend(sectors);
        }
        if access != Access::Read {
            self.written.extend(sectors);
        }
    }
}

fn distinct(scratch: &mut Vec<u64>, values: impl Iterator<Item = u64>) -> &[u64] {
    scratch.clear();
    scratch.extend(values);
    scratch.sort_unstable();
    scratch.dedup();
    scratch
}
