//! Turns the addresses of a warp into host pointers, checking each one.

use super::global::{FIRST_ADDRESS, Region};
use super::{Context, Fault, WARP, lanes_in};
use crate::Status;
use crate::ptx::Space;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    /// Atomics race with writes, but not with each other.
    Atomic,
    /// The start of a `cp.async`.
    AsyncWrite,
}

const WINDOW_SIZE: u64 = 1 << 40;
const WINDOWS: [Space; 3] = [Space::Shared, Space::Local, Space::Param];

/// Where a state space starts among generic addresses.
pub fn window(space: Space) -> u64 {
    WINDOWS.iter().position(|&s| s == space).map_or(0, |index| (index as u64 + 1) * WINDOW_SIZE)
}

#[inline(always)]
pub fn resolve(generic: u64) -> (Space, u64) {
    match WINDOWS.get(((generic / WINDOW_SIZE) as usize).wrapping_sub(1)) {
        Some(&space) if generic < FIRST_ADDRESS => (space, generic % WINDOW_SIZE),
        _ => (Space::Global, generic),
    }
}

impl Context<'_> {
    /// Calls `visit` with each of `lanes` and a pointer to the `size` bytes at its address. The
    /// pointer is aligned to `size`, or to 8 if that is less, and valid until the block ends.
    #[inline(always)]
    pub fn locate(
        &mut self,
        lanes: u32,
        space: Space,
        addresses: &[u64; WARP],
        size: usize,
        access: Access,
        mut visit: impl FnMut(usize, *mut u8),
    ) -> Result<(), Box<Fault>> {
        check_alignment(lanes, addresses, size)?;
        let region = &mut { Region::EMPTY };
        // A loop apiece for the two spaces that matter to speed.
        if space == Space::Shared {
            let start = self.shared.touch(self.first_thread, lanes, addresses, size, access)?;
            for lane in lanes_in(lanes) {
                visit(lane, start.wrapping_add(addresses[lane] as usize));
            }
        } else if space == Space::Global {
            for lane in lanes_in(lanes) {
                visit(lane, self.locate_global(region, lane, addresses[lane], size)?);
            }
        } else {
            for lane in lanes_in(lanes) {
                visit(lane, self.locate_any(region, lane, (space, addresses[lane]), size, access)?);
            }
        }
        if let Some(counter) = &mut self.counter {
            counter.request(self.line, lanes, space, addresses, size, access);
        }
        Ok(())
    }

    /// `region` remembers the last allocation, which the next lane is likely to want.
    #[inline(always)]
    pub(super) fn locate_global(
        &self,
        region: &mut Region,
        lane: usize,
        address: u64,
        size: usize,
    ) -> Result<*mut u8, Box<Fault>> {
        if let Some(pointer) = region.pointer(address, size) {
            return Ok(pointer);
        }
        if !self.shared.follows_earlier_grid(self.first_thread / WARP) {
            let problem = "access to global memory before griddepcontrol.wait, in a grid that may start early";
            return Err(Fault::new(Status::LaunchFailed, lane, problem));
        }
        *region = self.global.near(address);
        region.pointer(address, size).ok_or_else(|| {
            let problem = format!("out of bounds: {}", self.global.describe(address, size));
            Fault::new(Status::IllegalAddress, lane, problem)
        })
    }

    fn locate_any(
        &mut self,
        region: &mut Region,
        lane: usize,
        (space, address): (Space, u64),
        size: usize,
        access: Access,
    ) -> Result<*mut u8, Box<Fault>> {
        let (space, address) =
            if space == Space::Generic { resolve(address) } else { (space, address) };
        let pointer = match space {
            Space::Shared => {
                let start = self.shared.touch(
                    self.first_thread,
                    1 << lane,
                    &[address; WARP],
                    size,
                    access,
                )?;
                Some(start.wrapping_add(address as usize))
            }
            Space::Local => self.local.get_mut(lane).and_then(|bytes| bytes.pointer(address, size)),
            Space::Param => {
                self.parameters.pointer(address, size).filter(|_| access == Access::Read)
            }
            Space::Const => self.global.near(address).pointer(address, size),
            _ => return self.locate_global(region, lane, address, size),
        };
        pointer.ok_or_else(|| {
            let problem = format!("out of bounds: {size} bytes at {space:?} address {address:#x}");
            Fault::new(Status::IllegalAddress, lane, problem)
        })
    }
}

#[inline(always)]
pub(super) fn check_alignment(
    lanes: u32,
    addresses: &[u64; WARP],
    size: usize,
) -> Result<(), Box<Fault>> {
    let misaligned = |address: u64| address & (size as u64 - 1) != 0;
    if misaligned(addresses.iter().fold(0, |bits, address| bits | address))
        && let Some(lane) = lanes_in(lanes).find(|&lane| misaligned(addresses[lane]))
    {
        let problem = format!("misaligned: {size} bytes at address {:#x}", addresses[lane]);
        return Err(Fault::new(Status::MisalignedAddress, lane, problem));
    }
    Ok(())
}
