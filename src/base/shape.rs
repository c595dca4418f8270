//! Shapes and strides: where a view's elements lie in its storage.

use smallvec::{SmallVec, smallvec};

/// A shape or its strides, with one number for each axis.
pub(crate) type Dims = SmallVec<[usize; 5]>;

/// The number of elements, or `None` if a tensor of this shape could not be addressed.
pub(crate) fn count(shape: &[usize]) -> Option<usize> {
    // Empty axes count as 1 here, so that the strides of an empty tensor cannot overflow either.
    let bound = shape.iter().try_fold(1usize, |n, &size| n.checked_mul(size.max(1)))?;
    (bound <= isize::MAX as usize / 16).then(|| shape.iter().product())
}

/// The shape that `a` and `b` broadcast to by NumPy's rule, or `None` if they are incompatible.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Dims> {
    if a.len() < b.len() {
        return broadcast(b, a);
    }
    let mut shape = Dims::from_slice(a);
    for (size, &other) in shape.iter_mut().rev().zip(b.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

/// Where a view's elements lie in its storage. Element `[i, j, …]` is at
/// `offset + i·strides[0] + j·strides[1] + …`, counted in elements.
#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
}

/// Every op makes several views, and a `SmallVec`'s own clone pushes its elements one by one.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        if self.shape.spilled() || self.strides.spilled() {
            return Self { shape: self.shape.clone(), strides: self.strides.clone(), ..*self };
        }
        // SAFETY: a layout that has nothing on the heap is only plain numbers.
        unsafe { std::ptr::read(self) }
    }
}

impl Layout {
    /// The row-major layout of `shape`, from the start of the storage.
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut strides: Dims = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1);
        }
        Self { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Yields the size and stride of each axis whose size is not 1, innermost first.
    fn strided_axes(&self) -> impl Iterator<Item = (usize, usize)> {
        let axes = self.shape.iter().copied().zip(self.strides.iter().copied());
        axes.rev().filter(|&(size, _)| size != 1)
    }

    pub fn is_contiguous(&self) -> bool {
        let span =
            self.strided_axes().try_fold(1, |n, (size, stride)| (stride == n).then_some(n * size));
        span.is_some() || self.len() == 0
    }

    /// The row-major layout of `shape` with its channels, which are axis 1, moved to the end.
    pub fn channels_last(shape: &[usize]) -> Self {
        let order = Self::channels_last_order(shape.len());
        let stored = Self::contiguous(&order.iter().map(|&axis| shape[axis]).collect::<Dims>());
        let mut strides = stored.strides;
        strides[1..].rotate_right(1);
        Self { shape: shape.into(), strides, offset: 0 }
    }

    /// The axes of [that layout](Layout::channels_last), from the outermost in memory.
    pub fn channels_last_order(rank: usize) -> Dims {
        [0].into_iter().chain(2..rank).chain([1]).collect()
    }

    /// Whether these are sequences or images with their [channels last](Layout::channels_last), and
    /// that differs from row-major.
    pub fn has_channels_last(&self) -> bool {
        let rank = self.shape.len();
        matches!(rank, 3 | 4)
            && self.strides[1] == 1
            && !self.is_contiguous()
            && self.permute(&Self::channels_last_order(rank)).is_contiguous()
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        let pick = |dims: &Dims| axes.iter().map(|&axis| dims[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut part = self.clone();
        part.shape[axis] = len;
        if part.len() > 0 {
            part.offset += start * self.strides[axis];
        }
        part
    }

    /// Repeats elements with a stride of 0 to fill `shape`, or returns `None` if it cannot.
    pub fn broadcast_to(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let mut strides: Dims = smallvec![0; shape.len()];
        for (axis, &size) in self.shape.iter().enumerate() {
            if size == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if size != 1 {
                return None;
            }
        }
        Some(Self { shape: shape.into(), strides, offset: self.offset })
    }

    /// Views the same elements in `shape`, which must have as many. It returns `None` if no strides
    /// can express that, so that the caller has to copy.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut view = Self { offset: self.offset, ..Self::contiguous(shape) };
        if self.is_contiguous() {
            return Some(view);
        }
        // Each new axis, innermost first, is cut from a run of `run` elements that lie `stride`
        // apart. The run grows by the next old axis as long as that keeps its spacing even.
        let mut old_axes = self.strided_axes();
        let (mut run, mut stride) = old_axes.next()?;
        for (&size, new_stride) in shape.iter().zip(&mut view.strides).rev() {
            while !run.is_multiple_of(size) {
                let (next, next_stride) = old_axes.next()?;
                if run == 1 {
                    stride = next_stride;
                } else if next_stride != run * stride {
                    return None;
                }
                run *= next;
            }
            *new_stride = stride;
            run /= size;
            stride *= size;
        }
        Some(view)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(layout: &Layout) -> Vec<usize> {
        layout.shape.iter().zip(&layout.strides).fold(vec![layout.offset], |at, (&size, stride)| {
            at.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect()
        })
    }

    #[test]
    fn a_reshaped_view_visits_the_same_elements() {
        let whole = Layout::contiguous(&[2, 3, 8]).narrow(2, 1, 4);
        let repeated = Layout::contiguous(&[3, 1]).broadcast_to(&[2, 3, 4]).unwrap();
        let shapes: [&[usize]; 6] =
            [&[24], &[6, 4], &[3, 2, 2, 2], &[1, 4, 1, 6], &[2, 12], &[2, 3, 4, 1]];
        let mut views = 0;
        for layout in [whole.permute(&[2, 0, 1]), whole.permute(&[1, 0, 2]), whole, repeated] {
            for view in shapes.iter().filter_map(|shape| layout.reshape(shape)) {
                assert_eq!(offsets(&view), offsets(&layout), "{layout:?} as {view:?}");
                views += 1;
            }
        }
        assert_eq!(views, 6);
    }

    #[test]
    fn shapes_too_large_to_address_have_no_count() {
        assert_eq!(count(&[3, 0, 5]), Some(0));
        assert_eq!(count(&[1 << 40, 1 << 40]), None);
        assert_eq!(count(&[0, 1 << 40, 1 << 40]), None);
    }
}
