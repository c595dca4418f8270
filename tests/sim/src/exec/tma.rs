//! The copy engine (TMA): loads of a box into one or more blocks of a cluster, and stores of a box.
//!
//! Bytes move when a copy starts. A load ends through its mbarrier, and a store reads its source until
//! the thread that started it waits for its group.

use std::ops::Range;

use super::global::Region;
use super::order::CHUNK;
use super::shared::{Engine, join_address, split_address};
use super::{Access, Context, Fault, WARP, lanes_in, window};
use crate::Status;
use crate::ptx::Space;
use crate::tensor_map::{ALIGNMENT, TensorMap, swizzled};

/// One lane's operands.
pub struct BoxCopy<'a> {
    pub lane: usize,
    /// The generic address of the tensor map.
    pub map: u64,
    pub corner: &'a [i64],
    /// In im2col mode, the offsets along the width and the height from each window's corner.
    pub tap: Option<[i64; 2]>,
    /// The address of the box in shared memory.
    pub tile: u64,
}

/// A store that may still read its source.
pub struct Store {
    pub thread: usize,
    source: Range<u64>,
    /// How many groups its thread has committed since.
    commits: u32,
}

impl BoxCopy<'_> {
    fn full_corner(&self) -> [i64; 5] {
        std::array::from_fn(|axis| self.corner.get(axis).copied().unwrap_or(0))
    }

    /// Where each chunk of the box lies in a block's shared memory.
    fn chunks(&self, map: &TensorMap) -> impl Iterator<Item = usize> + use<> {
        let (start, span) = (split_address(self.tile).1, map.swizzle as usize);
        (start..start + map.box_bytes()).step_by(CHUNK).map(move |at| swizzled(at, span))
    }
}

impl Context<'_> {
    fn tensor_map(&mut self, copy: &BoxCopy) -> Result<TensorMap, Box<Fault>> {
        let BoxCopy { lane, map, corner, tap, tile } = *copy;
        let offset = map.wrapping_sub(window(Space::Param)) as usize;
        let bytes = self.parameters.as_mut_slice().get(offset..).and_then(|rest| rest.get(..128));
        let map = bytes
            .and_then(TensorMap::read)
            .filter(|map| offset.is_multiple_of(ALIGNMENT) && map.rank as usize == corner.len());
        let Some(map) = map else {
            return Err(
                self.fault("no tensor map of this rank in a __grid_constant__ parameter that is aligned to 128 bytes")
            );
        };
        if map.is_im2col() != tap.is_some() {
            return Err(self.fault("the tensor map and the copy differ in mode: tiled or im2col"));
        }
        if !tile.is_multiple_of(8 * u64::from(map.swizzle))
            || (corner[0] * map.strides[0] as i64) % 16 != 0
        {
            let problem = format!("misaligned: a TMA copy between {corner:?} and {tile:#x}");
            return Err(Fault::new(Status::MisalignedAddress, lane, problem));
        }
        self.counter.iter_mut().for_each(|counter| counter.counts.tma_copies += 1);
        Ok(map)
    }

    /// Moves the part of a box that lies inside its tensor between `bytes` and global memory.
    fn transfer(
        &mut self,
        copy: &BoxCopy,
        map: &TensorMap,
        bytes: &mut [u8],
        access: Access,
    ) -> Result<(), Box<Fault>> {
        let region = &mut { Region::EMPTY };
        let Some(rows) = map.rows(copy.full_corner(), copy.tap) else {
            return Err(self.fault(format!(
                "an im2col copy from {:?} starts outside its bounding box, or has an offset past 255",
                copy.corner
            )));
        };
        for (start, line) in rows.into_iter().zip(bytes.chunks_mut(map.row_bytes())) {
            let Some((offset, address, len)) = map.row(start) else { continue };
            let global = self.locate_global(region, copy.lane, address, len)?;
            let own = line[offset..][..len].as_mut_ptr();
            let (from, to) = if access == Access::Read { (global, own) } else { (own, global) };
            // SAFETY: both have `len` bytes. If another block touches the global ones meanwhile, the
            // kernel has a race of its own.
            unsafe { from.copy_to_nonoverlapping(to, len) };
            self.counter.iter_mut().for_each(|counter| counter.bulk(address, len, access));
        }
        Ok(())
    }

    /// Starts a load. With a multicast `mask`, each block that it names gets the box, and the bytes
    /// at its own barrier, at the same offsets.
    pub fn load_box(
        &mut self,
        copy: &BoxCopy,
        barrier: u64,
        mask: Option<u16>,
    ) -> Result<(), Box<Fault>> {
        let map = self.tensor_map(copy)?;
        let (home, barrier) = split_address(barrier);
        if home != split_address(copy.tile).0 || mask == Some(0) {
            return Err(
                self.fault("a TMA load needs a block to go to, and its mbarrier in that block")
            );
        }
        self.block(home)?;
        let mut bytes = vec![0; map.box_bytes()];
        self.transfer(copy, &map, &mut bytes, Access::Read)?;
        let (clock, own_rank) =
            (self.shared.release(self.first_thread, 1 << copy.lane), self.rank());
        for rank in lanes_in(mask.map_or(1 << home, u32::from)) {
            let slot = self.barrier_at(1 << copy.lane, join_address(rank, barrier))?;
            let (shared, engines) = self.block(rank)?;
            let number = engines.barriers[slot].start_copy(bytes.len());
            if rank != own_rank {
                shared.order_mut().note_remote_copy(slot, number);
            }
            for (offset, chunk) in copy.chunks(&map).zip(bytes.as_chunks::<CHUNK>().0) {
                shared.check_asynchronous(&clock, copy.lane, offset, Engine::Load)?;
                *shared.chunk(offset) = *chunk;
                shared.order_mut().note_copy(offset / CHUNK, slot, number);
            }
        }
        Ok(())
    }

    pub fn store_box(&mut self, copy: &BoxCopy) -> Result<(), Box<Fault>> {
        let map = self.tensor_map(copy)?;
        self.require_own(copy.tile)?;
        if copy.corner.iter().any(|&at| at < 0) {
            return Err(self.fault(format!("a TMA store to the negative corner {:?}", copy.corner)));
        }
        let clock = self.shared.release(self.first_thread, 1 << copy.lane);
        let mut bytes = Vec::with_capacity(map.box_bytes());
        for offset in copy.chunks(&map) {
            self.shared.check_asynchronous(&clock, copy.lane, offset, Engine::Store)?;
            bytes.extend(*self.shared.chunk(offset));
            self.shared.order_mut().start_store(offset / CHUNK);
        }
        let source = copy.tile..copy.tile + bytes.len() as u64;
        self.engines.stores.push(Store {
            thread: self.first_thread + copy.lane,
            source,
            commits: 0,
        });
        self.transfer(copy, &map, &mut bytes, Access::Write)
    }

    /// Whether a store is that of an active lane.
    fn owns_store(&self) -> impl Fn(&Store) -> bool + use<> {
        let (warp, lanes) = (self.warp(), self.registers.active);
        move |store| store.thread / WARP == warp && lanes >> (store.thread % WARP) & 1 != 0
    }

    pub fn commit_stores(&mut self) {
        let owns = self.owns_store();
        self.engines
            .stores
            .iter_mut()
            .filter(|store| owns(store))
            .for_each(|store| store.commits += 1);
    }

    /// Ends the active lanes' stores, but for their `keep` latest groups. Each store then counts as a
    /// read that its thread has just made, so another thread needs a barrier before it overwrites the source.
    pub fn wait_for_stores(&mut self, keep: u32) -> Result<(), Box<Fault>> {
        let owns = self.owns_store();
        for store in self.engines.stores.extract_if(.., |store| owns(store) && store.commits > keep)
        {
            for address in store.source.step_by(CHUNK) {
                self.shared.order_mut().end_store(split_address(address).1 / CHUNK);
                let lanes = 1 << (store.thread % WARP);
                self.shared.touch(
                    self.first_thread,
                    lanes,
                    &[address; WARP],
                    CHUNK,
                    Access::Read,
                )?;
            }
        }
        Ok(())
    }
}
