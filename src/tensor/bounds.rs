//! What the host knows of the integers in a tensor, so that ids are checked without waiting for a
//! GPU.

use std::ops::RangeInclusive;

use super::{Tensor, map};
use crate::{DType, Element, Result};

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// The least and the greatest value that the tensor may hold.
    held: [i64; 2],
    /// The range that all the ops which checked this tensor accept. New values for a graph's input
    /// must be inside it, since a replay does not check them again.
    accepted: [i64; 2],
    /// Whether `held` follows from shapes alone, and so holds in every replay of a graph too.
    is_fixed: bool,
}

const ANY: [i64; 2] = [i64::MIN, i64::MAX];

fn within(inner: [i64; 2], outer: [i64; 2]) -> bool {
    outer[0] <= inner[0] && inner[1] <= outer[1]
}

impl Bounds {
    /// Finds the bounds of I32 or I64 values in the machine's byte order. Other dtypes have none.
    pub fn of(bytes: &[u8], dtype: DType) -> Option<Self> {
        fn ends<T: Element + Into<i64>>(bytes: &[u8]) -> [i64; 2] {
            let values = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
            let widen = |[least, most]: [i64; 2], x: i64| [least.min(x), most.max(x)];
            values.map(T::into).fold([i64::MAX, i64::MIN], widen)
        }
        let held = match dtype {
            DType::I32 => ends::<i32>(bytes),
            DType::I64 => ends::<i64>(bytes),
            _ => return None,
        };
        Some(Self { held, accepted: ANY, is_fixed: false })
    }
}

impl Tensor {
    /// Finds the first of these integers that is outside `range`, and returns its index and value.
    pub(crate) fn first_outside(&self, range: RangeInclusive<i64>) -> Result<Option<(usize, i64)>> {
        let (least, most) = range.clone().into_inner();
        if let Some(Bounds { held, accepted, .. }) = &mut *self.storage.bounds.lock()
            && within(*held, [least, most])
        {
            *accepted = [accepted[0].max(least), accepted[1].min(most)];
            return Ok(None);
        }
        if self.is_meta() {
            return Ok(None);
        }
        Ok(self.to_vec::<i64>()?.into_iter().enumerate().find(|(_, id)| !range.contains(id)))
    }

    /// Notes that the op which made this storage writes only indices from 0 to below `count`,
    /// whatever its inputs hold.
    pub(crate) fn known_below(self, count: usize) -> Self {
        self.known_within(0..=count as i64 - 1)
    }

    /// Notes that the op which made this storage writes only integers in `range`.
    pub(crate) fn known_within(self, range: RangeInclusive<i64>) -> Self {
        let held = [*range.start(), *range.end()];
        *self.storage.bounds.lock() = Some(Bounds { held, accepted: ANY, is_fixed: true });
        self
    }

    /// Notes that each of these integers is one of `source`'s. A graph's inputs change, so only
    /// fixed bounds are noted while one is recorded.
    pub(crate) fn inherit_bounds(&self, source: &Self) {
        let known = *source.storage.bounds.lock();
        *self.storage.bounds.lock() =
            known.filter(|bounds| bounds.is_fixed || !crate::device::is_recording());
    }

    /// Overwrites a graph's contiguous input on a GPU with `new`, of the same shape and dtype, and
    /// returns true. If `new` has an integer that the recorded ops would refuse, it returns false.
    pub(crate) fn refill(&self, new: &Self) -> Result<bool> {
        let gpu = self.device().gpu()?.expect("on a GPU");
        let known = *new.storage.bounds.lock();
        let unknown = known.is_none() && Bounds::of(&[], new.dtype()).is_some();
        let bytes =
            (unknown || new.device() != self.device()).then(|| new.to_bytes()).transpose()?;
        if let Some(new) = bytes.as_ref().map_or(known, |bytes| Bounds::of(bytes, new.dtype())) {
            let mut own = self.storage.bounds.lock();
            let own = own.get_or_insert(Bounds { accepted: ANY, is_fixed: false, ..new });
            if !within(new.held, own.accepted) {
                return Ok(false);
            }
            own.held = new.held;
        }
        match bytes {
            _ if self.is_empty() => {}
            Some(bytes) => gpu.upload(self.address(), &bytes)?,
            None if new.layout.is_contiguous() => {
                gpu.copy(self.address(), new.address(), self.len() * self.dtype().size())?;
            }
            None => map::copy(new, self)?,
        }
        Ok(true)
    }
}
