//! One launch of the matmul kernels, outside the graph.

use super::{cpu, cuda};
use crate::base::shape::Layout;
use crate::ops::Activation;
use crate::tensor::Context;
use crate::tensor::host::with_real;
use crate::tensor::launch::{Kernel, KernelKind};
use crate::tensor::map::ADD;
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Device, Result, Tensor};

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

    /// The same epilogue on another tensor.
    pub(super) fn with(self, tensor: &Tensor) -> Then<'_> {
        match self {
            Self::Store => Then::Store,
            Self::Add(_) => Then::Add(tensor),
            Self::Activate(activation, _) => Then::Activate(activation, tensor),
            Self::Times(_) => Then::Times(tensor),
        }
    }

    /// The numbers of the epilogue and of its activation in `kernels/product.cuh`.
    pub(super) fn code(self) -> (u32, u32) {
        match self {
            Self::Store => (0, 0),
            Self::Add(_) => (1, 0),
            Self::Activate(activation, _) => (2, activation as u32),
            Self::Times(_) => (3, 0),
        }
    }

    pub(super) fn name(self) -> String {
        match self {
            Self::Store => "store".into(),
            Self::Add(_) => "add".into(),
            Self::Activate(activation, _) => format!("{activation:?}"),
            Self::Times(_) => "times".into(),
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
    /// A GPU fills this with partial sums of the result's columns. It goes only with [`Then::Times`].
    pub(super) column_sums: Option<&'a Tensor>,
    pub(super) tf32: bool,
}

impl<'a> Product<'a> {
    pub fn of(a: &'a Tensor, b: &'a Tensor) -> Self {
        let tf32 = Context::current().tf32 && a.dtype() == DType::F32;
        Self { a, b, bias: None, then: Then::Store, column_sums: None, tf32 }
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
        // A GPU splits k in `write`.
        let parts = if self.a.device() == Device::Cpu { cpu_parts([m, n, k]) } else { 1 };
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

    /// Multiplies the result, which is one matrix, by `slopes`. If a bias `needs_column_sums` of
    /// that, a GPU [leaves them](Tensor::keep_column_sums) with it.
    pub fn times(self, slopes: &'a Tensor, needs_column_sums: bool) -> Result<Tensor> {
        let product = self.then(Then::Times(slopes));
        let can_sum = slopes.device() != Device::Cpu
            && slopes.dtype() == self.a.dtype()
            && slopes.shape()[2].is_multiple_of(8);
        if !needs_column_sums || !can_sum {
            return product.to(slopes.dtype());
        }
        let sums = cuda::empty_column_sums(slopes)?;
        let out = Product { column_sums: Some(&sums), ..product }.to(slopes.dtype())?;
        out.keep_column_sums(&sums);
        Ok(out)
    }

    /// The tensors that the epilogue reads, and those that it writes.
    pub(super) fn epilogue_tensors(&self, out: &'a Tensor) -> (Vec<&'a Tensor>, Vec<&'a Tensor>) {
        let mut inputs = Vec::new();
        let mut outputs = vec![out];
        match self.then {
            Then::Store => {}
            Then::Add(x) | Then::Times(x) => inputs.push(x),
            Then::Activate(_, slopes) => outputs.push(slopes),
        }
        outputs.extend(self.column_sums);
        (inputs, outputs)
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
        if let Some(gpu) = out.device().gpu()?.filter(|_| !out.is_empty()) {
            return cuda::write(gpu, product, out);
        }
        let (mut inputs, outputs) = product.epilogue_tensors(out);
        inputs.splice(..0, [a, b]);
        Kernel { name: "matmul", inputs: &inputs, outputs: &outputs, flops: 2 * out.len() * k }
            .launch_as(
                KernelKind::Matmul,
                || with_real!(out.dtype(), cpu::product(&product, out)),
                |_| Ok(()),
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
        reduce(&each, ReduceOp::Sum(1.0), |axis| axis == 0, dtype)
    }
}

/// Into how many equal parts the CPU cuts a long depth, when the result's tiles would leave its
/// threads idle. This depends on the shape alone, as the bits must.
fn cpu_parts([m, n, k]: [usize; 3]) -> usize {
    let tiles = m.div_ceil(128) * n.div_ceil(128);
    let fits =
        |&parts: &usize| k.is_multiple_of(8 * parts) && k / parts >= 2048 && tiles * parts < 16;
    [2, 4, 8].into_iter().take_while(fits).last().unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_splits_a_long_depth_with_few_tiles() {
        assert_eq!([[16, 9, 50176], [128, 128, 768], [768, 768, 65536]].map(cpu_parts), [8, 1, 1]);
    }
}
