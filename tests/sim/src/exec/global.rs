//! Global memory: allocations of exact size, far apart, at addresses that are never used twice.

use std::collections::BTreeMap;

use super::Bytes;
use crate::{Result, Status};

/// Above the windows of generic addresses.
pub const FIRST_ADDRESS: u64 = 1 << 44;
/// No 32-bit index reaches from one allocation into another.
const SPACING: u64 = 1 << 36;
/// The alignment that the driver promises. Allocations have no more.
const ALIGNMENT: u64 = 256;

/// Where an allocation lies, on the device and on the host.
#[derive(Clone, Copy)]
pub struct Region {
    start: u64,
    len: u64,
    host: *mut u8,
}

impl Region {
    pub const EMPTY: Region = Region { start: 0, len: 0, host: std::ptr::null_mut() };

    #[inline(always)]
    pub fn pointer(&self, address: u64, size: usize) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.start);
        let fits = offset <= self.len && size as u64 <= self.len - offset;
        fits.then(|| self.host.wrapping_add(offset as usize))
    }
}

#[derive(Default)]
pub struct Global {
    allocations: BTreeMap<u64, (Region, Bytes)>,
    slots_taken: u64,
    pub used: usize,
}

// SAFETY: a region points into the heap buffer that is stored beside it, which any thread may own.
unsafe impl Send for Global {}
// SAFETY: through `&Global`, kernels reach the buffers only with atomic operations.
unsafe impl Sync for Global {}

impl Global {
    pub fn allocate(&mut self, len: usize) -> u64 {
        let start = FIRST_ADDRESS + self.slots_taken * SPACING + ALIGNMENT;
        self.slots_taken += len as u64 / SPACING + 2;
        self.used += len;
        let mut bytes = Bytes::poisoned(len);
        let region = Region { start, len: len as u64, host: bytes.words.as_mut_ptr().cast() };
        self.allocations.insert(start, (region, bytes));
        start
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let Some((_, bytes)) = self.allocations.remove(&address) else {
            return Err(Status::InvalidValue.because(format!("{address:#x} is no allocation")));
        };
        self.used -= bytes.len;
        Ok(())
    }

    /// The allocation nearest to an address, if one is near.
    pub fn near(&self, address: u64) -> Region {
        let below = self.allocations.range(..address.saturating_add(SPACING / 2)).next_back();
        let region = below.map(|(_, (region, _))| *region);
        region.filter(|r| address < r.start + r.len + SPACING / 2).unwrap_or(Region::EMPTY)
    }

    /// Says why an access is out of bounds.
    pub fn describe(&self, address: u64, size: usize) -> String {
        let Region { start, len, .. } = self.near(address);
        let access = format!("{size} bytes at global address {address:#x}");
        match address.wrapping_sub(start) as i64 {
            _ if start == 0 => format!("{access} are in no live allocation"),
            offset => format!("{access} are at offset {offset} of an allocation of {len} bytes"),
        }
    }

    pub fn copy(&mut self, to: u64, from: u64, size: usize) -> Result<()> {
        let from = self.slice(from, size)?.as_ptr();
        let to = self.slice(to, size)?.as_mut_ptr();
        // SAFETY: both ranges are within live allocations, and `self` is borrowed exclusively.
        unsafe { to.copy_from(from, size) };
        Ok(())
    }

    pub fn slice(&mut self, address: u64, size: usize) -> Result<&mut [u8]> {
        if size == 0 {
            return Ok(&mut []);
        }
        let pointer = self.near(address).pointer(address, size);
        let pointer =
            pointer.ok_or_else(|| Status::InvalidValue.because(self.describe(address, size)))?;
        // SAFETY: the range is within a live allocation, and `self` is borrowed exclusively.
        Ok(unsafe { std::slice::from_raw_parts_mut(pointer, size) })
    }
}
