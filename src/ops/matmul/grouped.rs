//! The grouped matmul, in which each row is multiplied by one matrix of a stack. The experts of a
//! mixture run on it. Only the device knows which rows take which matrix, so nothing is read back,
//! and a CUDA graph can replay the op with other groups.

use super::quantize::Quantized;
use super::quantize::SumOver::{Columns, Rows};
use super::{Epilogue, Gemm, cpu, cuda};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::ops::{Packed, matvec};
use crate::tensor::host::with_real;
use crate::tensor::launch::{Kernel, KernelKind};
use crate::{DType, Result, Tensor};

const NAME: &str = "grouped_linear";

/// Says which matrix of a stack each row takes. No kernel checks the I64 values.
#[derive(Clone, Debug)]
pub(crate) enum Groups {
    /// The rows are sorted by their matrix. The tensor has each group's last row plus 1, so it ends
    /// with the number of rows. A group may be empty.
    Ends(Tensor),
    /// The tensor has the index of each row's matrix, and only those matrices are read. This is for
    /// decoding: no bit of a row's result depends on the other rows, and there is no gradient.
    RowByRow(Tensor),
}

/// The weights of a grouped matmul.
pub(crate) enum Stack {
    /// The tensor is `[groups, outputs, inputs]`.
    Dense(Tensor),
    /// The matrix has the rows of this many matrices, one after another.
    Packed(Packed, usize),
}

/// Multiplies each row of `x`, which is `[rows, inputs]`, by the transpose of its own matrix, and
/// adds any `residual` of the result's shape and dtype. The result is `[rows, outputs]`.
pub(crate) fn grouped_linear(
    x: &Tensor,
    stack: &Stack,
    groups: &Groups,
    residual: Option<&Tensor>,
) -> Result<Tensor> {
    // The scales of a packed stack stand for it in the graph.
    let (weight, packed, shape) = match stack {
        Stack::Dense(weight) => (weight, None, weight.dims()?),
        Stack::Packed(packed, count) => {
            let [rows, inputs] = packed.shape();
            (packed.scales(), Some(packed.clone()), [*count, rows / count, inputs])
        }
    };
    let [rows, inputs] = x.dims()?;
    let (indices, len, row_by_row) = match groups {
        Groups::Ends(ends) => (ends, shape[0], false),
        Groups::RowByRow(ids) => (ids, rows, true),
    };
    let fits = inputs == shape[2]
        && (indices.shape(), indices.dtype()) == (&[len], DType::I64)
        && residual.is_none_or(|residual| residual.shape() == [rows, shape[1]]);
    require!(fits, NAME, "{x:?} and {groups:?} do not fit a stack of {shape:?}");
    let inputs = Vec::from_iter([x, weight, indices].into_iter().chain(residual));
    autograd::apply(GroupedLinear { shape, packed, row_by_row }, &inputs)
}

/// The three products of a grouped linear layer. X and G have a row for each token, and W and its
/// gradient have a matrix for each group.
#[derive(Clone, Copy, PartialEq)]
enum Product {
    /// Y = X·Wᵀ.
    Forward,
    /// dX = G·W.
    InputGradient,
    /// dW = Gᵀ·X. It is zero for an empty group.
    WeightGradient,
}

impl Product {
    /// Computes the product of `a` and `b`, which come untransposed as stacks of matrices, plus any
    /// `addend`. The result is a stack too.
    fn run(
        self,
        [a, b]: [&Tensor; 2],
        ends: &Tensor,
        addend: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Tensor> {
        let ends = &ends.dense(DType::I64)?;
        let a = a.aligned()?;
        let b = b.aligned()?;
        let divides_k = self == Self::WeightGradient;
        let a = &if divides_k { a.t()? } else { a };
        let b = &if self == Self::Forward { b.t()? } else { b };
        let [_, m, k] = a.dims()?;
        let n = b.shape()[2];
        let shape = [if divides_k { ends.len() } else { 1 }, m, n];
        let out = &Tensor::empty_aligned(&shape, dtype, a.device())?;
        let addend = addend.map(|x| x.cast(dtype)?.reshaped(&shape)?.aligned()).transpose()?;
        let gemm = Gemm { epilogue: Epilogue::add(addend.as_ref()), ..Gemm::new(a, b) };
        let orders = match self {
            Self::Forward => "rc",
            Self::InputGradient => "rr",
            Self::WeightGradient => "cr",
        };
        let inputs = &Vec::from_iter([a, b, ends].into_iter().chain(&addend));
        Kernel { name: "grouped_matmul", inputs, outputs: &[out], flops: 2 * m * n * k }
            .launch_as(
                KernelKind::Matmul,
                || with_real!(dtype, cpu::multiply_groups(&gemm, ends, divides_k, out)),
                |gpu| cuda::multiply_groups(gpu, gemm, ends, orders, out),
            )?;
        Ok(out.clone())
    }
}

/// Makes a stack of one matrix, laid out so that its two products share any copy.
fn stacked(x: &Tensor) -> Result<Tensor> {
    x.unsqueeze(0)?.aligned()
}

/// The op of [`grouped_linear`]. Its inputs are x, the weights, the groups and any residual.
struct GroupedLinear {
    /// The shape of the stack, `[groups, outputs, inputs]`.
    shape: [usize; 3],
    packed: Option<Packed>,
    row_by_row: bool,
}

impl GroupedLinear {
    fn unpacked(&self, dtype: DType) -> Option<Result<Tensor>> {
        self.packed.as_ref().map(|packed| packed.unpack(dtype)?.reshaped(&self.shape))
    }

    fn ends<'a>(&self, context: &'a Backward) -> Result<&'a Tensor> {
        require!(!self.row_by_row, NAME, "the kernel for decoding has no gradient");
        context.saved(2)
    }
}

impl Op for GroupedLinear {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, input: usize) -> Cast {
        if input == 0 || input == 1 && self.packed.is_none() { Cast::Autocast } else { Cast::Keep }
    }

    fn quantizes_operands(&self) -> bool {
        true
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        require!(
            !context.tracks(1) || context.recipe.is_none_or(|recipe| recipe.hadamard == 0),
            NAME,
            "a recipe's Hadamard transform would mix the tokens of different experts; set hadamard \
             to 0, or keep the experts in FP32"
        );
        let x = Quantized::input(0, inputs, context, Columns, stacked)?;
        let dtype = x.dtype();
        let dense = || Quantized::input(1, inputs, context, Columns, Tensor::aligned);
        let dense = self.packed.is_none().then(dense).transpose()?;
        x.require_same_dtype(dense.as_ref().unwrap_or(&x))?;
        context.save_for(1, &x.values);
        let weight = dense.as_ref().unwrap_or(&x);
        context.save_if(dense.is_some() && context.tracks(0), &weight.values);
        context.save(&inputs[2]);
        let x = &x.left(Columns)?;
        let dense = dense.map(|weight| weight.left(Columns)).transpose()?;
        let residual = inputs.get(3);
        let product = if self.row_by_row {
            let weight = dense.as_ref().unwrap_or(&inputs[1]);
            let packed = self.packed.as_ref();
            matvec::multiply_chosen(x, weight, packed, self.shape[1], &inputs[2], residual)?
        } else {
            let weight =
                &dense.map(Ok).or_else(|| self.unpacked(dtype)).expect("dense or packed")?;
            Product::Forward.run([x, weight], &inputs[2], residual, dtype)?.squeeze(0)?
        };
        product.cast(context.result_dtype(dtype))
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let ends = self.ends(context)?;
        let g = Quantized::gradient(grad, context, stacked)?;
        let gradient = |input: usize, product: Product, factors: [&Tensor; 2]| {
            let own = &context.inputs[input];
            let dtype = if own.dtype == g.dtype() { own.dtype } else { own.dtype.wide() };
            let earlier = context.take_earlier(input);
            product.run(factors, ends, earlier.as_ref(), dtype)?.reshaped(&own.shape)
        };
        let dgrad = context.gradient(0, |_| {
            let saved = || Quantized::saved(1, 1, context, Columns)?.right(Rows);
            let weight = self.unpacked(g.dtype()).unwrap_or_else(saved)?;
            gradient(0, Product::InputGradient, [&g.left(Columns)?, &weight])
        })?;
        let wgrad = context.gradient(1, |_| {
            let x = Quantized::saved(0, 0, context, Columns)?;
            gradient(1, Product::WeightGradient, [&g.right(Rows)?, &x.right(Rows)?])
        })?;
        Ok(vec![dgrad, wgrad, None, Some(grad.clone())])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let ends = self.ends(context)?;
        let input = |i| context.input(i, context.saved(i)?);
        let dgrad = context.gradient(0, |_| {
            let weight = self.unpacked(grad.dtype()).unwrap_or_else(|| input(1))?;
            by_groups(grad, weight.t()?, ends)
        })?;
        let wgrad =
            context.gradient(1, |_| autograd::apply(WeightGradient, &[grad, &input(0)?, ends]))?;
        Ok(vec![dgrad, wgrad, None, Some(grad.clone())])
    }
}

fn by_groups(x: &Tensor, weight: Tensor, ends: &Tensor) -> Result<Tensor> {
    grouped_linear(x, &Stack::Dense(weight), &Groups::Ends(ends.clone()), None)
}

/// The gradient of the weights as an op, for a second derivative. Its inputs are G, X and the ends.
struct WeightGradient;

impl Op for WeightGradient {
    fn name(&self) -> &'static str {
        NAME
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        inputs.iter().for_each(|input| context.save(input));
        let factors = [&stacked(&inputs[0])?, &stacked(&inputs[1])?];
        Product::WeightGradient.run(factors, &inputs[2], None, inputs[0].dtype())
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [g, x, ends] = context.saved_all()?;
        Ok(vec![
            context.gradient(0, |_| by_groups(x, grad.clone(), ends))?,
            context.gradient(1, |_| by_groups(g, grad.t()?, ends))?,
        ])
    }
}
