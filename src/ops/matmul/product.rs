//! One launch of the matmul kernels, outside the graph.

use super::{cpu, cuda};
use crate::autograd::Mode;
use crate::ops::Activation;
use crate::shape::Layout;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::ADD;
use crate::tensor::reduce::{Fold, reduce};
use crate::{DType, Result, Tensor};

/// Which of a matrix's two axes is contiguous, with the stride of the other.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    Rows(usize),
    Columns(usize),
}

impl Order {
    /// The order of a tensor that [`operand`] gave.
    pub fn of(x: &Tensor) -> Self {
        match x.strides() {
            [_, stride, 1] => Self::Rows(*stride),
            strides => Self::Columns(strides[2]),
        }
    }
}

/// A stack of matrices as the kernels take it: in either [`Order`], and aligned on a GPU.
pub(crate) fn operand(x: &Tensor) -> Result<Tensor> {
    match x.strides() {
        [_, 1, stride] if *stride != 1 => x.t()?.aligned()?.t(),
        _ => x.aligned(),
    }
}

/// `x` as a stack of one matrix, whose rows are its first `axes` axes.
pub(crate) fn matrix(x: &Tensor, axes: usize) -> Result<Tensor> {
    let (rows, columns) = x.shape().split_at(axes);
    x.reshaped(&[1, rows.iter().product(), columns.iter().product()])
}

/// What becomes of the sums while they are still in FP32 and in the cache. The tensor has the
/// result's shape and dtype, and [aligned](Tensor::aligned) rows.
#[derive(Clone, Copy)]
pub(crate) enum Then<'a> {
    Store,
    /// Adds the tensor, which may be the result itself.
    Add(&'a Tensor),
    /// Stores their activation instead, and its slope in the tensor.
    Activate(Activation, &'a Tensor),
    /// Multiplies by the tensor.
    Times(&'a Tensor),
}

impl<'a> Then<'a> {
    /// Adds the tensor if there is one.
    pub fn add(tensor: Option<&'a Tensor>) -> Self {
        tensor.map_or(Self::Store, Self::Add)
    }

    pub(super) fn tensor(self) -> Option<&'a Tensor> {
        match self {
            Self::Store => None,
            Self::Add(x) | Self::Activate(_, x) | Self::Times(x) => Some(x),
        }
    }
}

/// `[batch, m, k]` times `[batch, k, n]`, plus a bias of `[n]`.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    /// Contiguous, in the factors' wide type.
    pub bias: Option<&'a Tensor>,
    pub then: Then<'a>,
    pub(super) tf32: bool,
}

impl<'a> Product<'a> {
    pub fn of(a: &'a Tensor, b: &'a Tensor) -> Self {
        let tf32 = Mode::current().tf32 && a.dtype() == DType::F32;
        Self { a, b, bias: None, then: Then::Store, tf32 }
    }

    pub fn plus(self, bias: Option<&'a Tensor>) -> Self {
        Self { bias, ..self }
    }

    pub fn then(self, then: Then<'a>) -> Self {
        Self { then, ..self }
    }

    /// The result, rounded to `dtype`: the factors' own, or its wide type.
    pub fn to(self, dtype: DType) -> Result<Tensor> {
        let ([batch, m, k], n) = (self.a.dims()?, self.b.shape()[2]);
        let parts = parts([m, n, k], self.a.device().gpu()?.map(|gpu| gpu.multiprocessors));
        match self.then {
            _ if batch != 1 || parts == 1 || self.bias.is_some() => {}
            Then::Store => return self.in_parts(parts, dtype),
            Then::Add(x) => {
                return ADD.to(dtype, [x.into(), (&self.in_parts(parts, dtype.wide())?).into()]);
            }
            _ => {}
        }
        let out = Tensor::empty_aligned(&[batch, m, n], dtype, self.a.device())?;
        self.write(&out).map(|()| out)
    }

    /// Fills `out`, which has aligned rows.
    pub fn write(self, out: &Tensor) -> Result<()> {
        let ([batch, m, k], n) = (self.a.dims()?, self.b.shape()[2]);
        if k == 0 {
            let zeros = |shape: &[usize]| Tensor::zeros(shape, self.a.dtype(), out.device());
            let (a, b) = (&zeros(&[batch, m, 1])?, &zeros(&[batch, 1, n])?);
            return Product { a, b, ..self }.write(out);
        }
        let (a, b) = (&operand(self.a)?, &operand(self.b)?);
        let product = Product { a, b, ..self };
        let (mut inputs, mut outputs) = (vec![a, b], vec![out]);
        match self.then {
            Then::Store => {}
            Then::Add(x) | Then::Times(x) => inputs.push(x),
            Then::Activate(_, slopes) => outputs.push(slopes),
        }
        Kernel { name: "matmul", inputs: &inputs, outputs: &outputs, flops: 2 * out.len() * k }
            .launch(
                || with_real!(out.dtype(), cpu::product(&product, out)),
                |gpu| cuda::product(gpu, &product, out),
            )
    }

    /// Multiplies equal parts of the depth as a batch, and sums them in their order.
    fn in_parts(&self, parts: usize, dtype: DType) -> Result<Tensor> {
        let (depth, wide) = (self.a.shape()[2] / parts, self.a.dtype().wide());
        let cut = |x: &Tensor, axis: usize| {
            let mut layout: Layout = x.layout.narrow(axis, 0, depth);
            (layout.shape[0], layout.strides[0]) = (parts, depth * x.strides()[axis]);
            x.view(layout)
        };
        let (a, b) = (cut(&operand(self.a)?, 2), cut(&operand(self.b)?, 1));
        let each = Product::of(&a, &b).to(wide)?;
        reduce(&each, Fold::Sum(1.0), |axis| axis == 0, dtype)
    }
}

/// Into how many parts to cut a long depth, when the result's tiles would leave some of a GPU's
/// `multiprocessors` or the CPU's threads idle. It depends on the shape and the device, so the bits do too.
fn parts([m, n, k]: [usize; 3], multiprocessors: Option<usize>) -> usize {
    let (tiles, least_depth) =
        (m.div_ceil(128) * n.div_ceil(128), if multiprocessors.is_some() { 1024 } else { 2048 });
    // Each part starts on a 16-byte boundary.
    let fits =
        |&parts: &usize| parts == 1 || k.is_multiple_of(8 * parts) && k / parts >= least_depth;
    let all = (0..16).map(|power| 1 << power).take_while(fits);
    // Storing a part's sums and adding them up takes about as long as 512 steps along k.
    let time = |parts: usize, units| {
        (tiles * parts).div_ceil(units) * (k / parts + if parts > 1 { 512 } else { 0 })
    };
    match multiprocessors {
        Some(units) => all.min_by_key(|&parts| time(parts, units)),
        None => all.take_while(|parts| tiles * parts < 16).last(),
    }
    .unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_depth_is_split_where_that_fills_the_device() {
        let on_gpu = |shape| parts(shape, Some(132));
        assert_eq!(
            [[768, 768, 65536], [768, 3072, 65536], [128, 128, 768]].map(on_gpu),
            [16, 8, 1]
        );
        assert_eq!([[64, 64, 50257], [8192; 3], [4096; 3], [50257, 768, 4096]].map(on_gpu), [1; 4]);
        assert_eq!([[16, 9, 50176], [128, 128, 768]].map(|shape| parts(shape, None)), [8, 1]);
    }
}
