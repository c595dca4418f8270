//! The op of a linear layer: its three products, and what their epilogues compute.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::fp8::linear as fp8;
use super::fp8::quantizer::Request;
use super::layout::matrix;
use super::quantize::SumOver::{Columns, Rows};
use super::quantize::{Quantized, flattened};
use super::{Epilogue, Gemm, gradient};
use crate::autograd::{self, Backward, Cast, Forward, GradientUse, Gradients, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::ops::{Activation, Packed, matvec, rows_and_width};
use crate::{DType, Error, Result, Tensor};

pub(super) const NAME: &str = "linear";

/// The part of an MLP's activation that a layer computes in its epilogues.
pub(super) enum Fusion {
    None,
    /// The first layer activates its result, and leaves the activation's derivative in the mutex.
    /// The gradient that it receives has been multiplied by that derivative already. In FP8, it
    /// also starts on the second layer's request to quantize that result.
    Activation(Activation, Arc<Mutex<Hidden>>, Option<Box<Request>>),
    /// The second layer takes the derivative as its last input, and multiplies dX by it.
    ActivationGrad(Box<FirstLayer>),
}

/// What the first layer of an MLP leaves for the second.
#[derive(Default)]
pub(super) struct Hidden {
    pub derivative: Option<Tensor>,
    /// The first layer's input, as it multiplied it. There is none in FP8.
    pub input: Option<Tensor>,
}

/// What the second layer of an MLP needs for a second derivative, which runs the first layer again.
pub(super) struct FirstLayer {
    pub activation: Activation,
    pub packed: Option<Packed>,
    pub has_bias: bool,
    /// Its input, its weight and any bias. The forward pass moves them to the slots from 3 on.
    pub tensors: Mutex<Vec<Tensor>>,
}

impl FirstLayer {
    /// Computes the values that the activation took.
    fn preactivation(&self, context: &Backward) -> Result<Tensor> {
        let saved = |slot| context.saved(slot).map(Tensor::detach).map_err(|_| no_fp8_curvature());
        let op = Linear {
            bias: self.has_bias.then_some(2),
            residual: None,
            fusion: Fusion::None,
            packed: self.packed.clone(),
            row_by_row: false,
            is_fp8: OnceLock::new(),
        };
        let inputs = (3..5 + usize::from(self.has_bias)).map(saved).collect::<Result<Vec<_>>>()?;
        autograd::apply(op, &Vec::from_iter(&inputs))
    }
}

fn no_fp8_curvature() -> Error {
    let reason = "a layer that multiplied on FP8 tensor cores has no second derivative; run it under \
                  autocast(Precision::BF16, …), or name it in keep_fp32";
    Error::op(NAME, reason)
}

/// The op of an [`Affine`](super::Affine). Inputs 0 and 1 are x and the weight.
pub(super) struct Linear {
    /// The index of the bias among the inputs.
    pub bias: Option<usize>,
    /// The index of the residual among the inputs.
    pub residual: Option<usize>,
    pub fusion: Fusion,
    pub packed: Option<Packed>,
    pub row_by_row: bool,
    /// Whether the forward pass multiplied in FP8, which decides what it saved.
    pub is_fp8: OnceLock<bool>,
}

fn result_shape(inputs: &[Tensor]) -> Dims {
    let leading = &inputs[0].shape()[..inputs[0].rank() - 1];
    leading.iter().copied().chain([inputs[1].shape()[0]]).collect()
}

impl Linear {
    /// Checks the bias and the residual, and lays them out for a product in `dtype`.
    fn addends(&self, inputs: &[Tensor], dtype: DType) -> Result<[Option<Tensor>; 2]> {
        let shape = result_shape(inputs);
        let last = shape.len() - 1;
        let outputs = shape[last];
        let bias = self.bias.map(|i| {
            let bias = &inputs[i];
            let fits = bias.shape() == [outputs] && bias.dtype() == dtype.wide();
            require!(fits, NAME, "the bias {bias:?} does not fit the weight {:?}", inputs[1]);
            bias.dense(dtype.wide())
        });
        let residual = self.residual.map(|i| {
            let residual = &inputs[i];
            let fits = *residual.shape() == *shape && residual.dtype().wide() == dtype.wide();
            require!(fits, NAME, "the residual {residual:?} does not fit {shape:?} of {dtype}");
            matrix(&residual.cast(residual.dtype().promote(dtype))?, last)?.aligned()
        });
        Ok([bias.transpose()?, residual.transpose()?])
    }

    fn gradient_use(&self, dtype: DType, context: &Forward) -> GradientUse {
        let column_sums = self.bias.is_some_and(|bias| context.tracks(bias));
        GradientUse { dtype: Some(dtype), column_sums, fp8_orders: [false; 2] }
    }

    /// Saves the derivative that the second layer of an MLP takes, after the factors.
    fn save_derivative(&self, inputs: &[Tensor], context: &mut Forward) {
        let has_derivative = matches!(self.fusion, Fusion::ActivationGrad(_));
        context.save_if(has_derivative && context.tracks(0), &inputs[inputs.len() - 1]);
    }

    /// Passes the first layer of an MLP on to the second, which saves it. Unless the first weight is
    /// frozen, its own op has saved the same tensors, so that takes no memory.
    fn save_first_layer(&self, x: &Tensor, context: &mut Forward) {
        match &self.fusion {
            Fusion::None => {}
            Fusion::Activation(_, shared, _) => _ = shared.lock().input.get_or_insert(x.clone()),
            Fusion::ActivationGrad(first) => {
                std::mem::take(&mut *first.tensors.lock())
                    .iter()
                    .for_each(|x| context.save_for(0, x));
            }
        }
    }

    /// Allocates the derivative that the first layer of an MLP writes, and shares it.
    fn empty_derivative(&self, inputs: &[Tensor], dtype: DType) -> Result<Option<Tensor>> {
        let Fusion::Activation(_, shared, _) = &self.fusion else { return Ok(None) };
        let shape = result_shape(inputs);
        let (leading, outputs) = shape.split_at(shape.len() - 1);
        let sizes = [1, leading.iter().product(), outputs[0]];
        let derivative = Tensor::empty_aligned(&sizes, dtype, inputs[0].device())?;
        // The watcher may run this op a second time, which must not replace the first result.
        shared.lock().derivative.get_or_insert(derivative.reshaped(&shape)?);
        Ok(Some(derivative))
    }

    /// Makes the forward epilogue, whose `tensor` is the derivative or the residual.
    fn epilogue<'a>(&self, tensor: Option<&'a Tensor>) -> Epilogue<'a> {
        match (&self.fusion, tensor) {
            (Fusion::Activation(activation, ..), Some(x)) => Epilogue::Activate(*activation, x),
            _ => Epilogue::add(tensor),
        }
    }

    /// Runs the forward pass in FP8. The result is in `wide`, unless the residual is wider.
    fn forward_in_fp8(
        &self,
        inputs: &[Tensor],
        wide: DType,
        context: &mut Forward,
    ) -> Result<Tensor> {
        let [bias, residual] = self.addends(inputs, wide)?;
        let dtype = residual.as_ref().map_or(wide, Tensor::dtype);
        let fp8_orders = [0, 1].map(|input| context.tracks(input) && inputs[0].is_cuda());
        context.gradient_use = GradientUse { fp8_orders, ..self.gradient_use(dtype, context) };
        let derivative = self.empty_derivative(inputs, dtype)?;
        let epilogue = self.epilogue(derivative.as_ref().or(residual.as_ref()));
        let next =
            if let Fusion::Activation(.., next) = &self.fusion { next.as_deref() } else { None };
        let product = fp8::forward(inputs, bias.as_ref(), epilogue, dtype, next, context)?;
        self.save_derivative(inputs, context);
        if let Fusion::ActivationGrad(first) = &self.fusion {
            first.tensors.lock().clear();
        }
        product.reshaped(&result_shape(inputs))
    }

    /// Appends the gradients of the bias and the residual. `rows` makes the matrix whose rows add
    /// up to the first, and the caller sums them.
    fn with_addends(
        &self,
        factors: [Option<Tensor>; 2],
        grad: &Tensor,
        rows: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Gradients> {
        let mut gradients = Vec::from(factors);
        if self.bias.is_some() {
            let rows = rows()?;
            gradients.push(Some(rows.column_sums().unwrap_or(rows)));
        }
        gradients.extend(self.residual.map(|_| Some(grad.clone())));
        Ok(gradients)
    }
}

impl Op for Linear {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, input: usize) -> Cast {
        match input {
            1 if self.packed.is_some() => Cast::Keep,
            0 | 1 => Cast::Autocast,
            _ if Some(input) == self.bias => Cast::Widen,
            _ => Cast::Keep,
        }
    }

    fn quantizes_operands(&self) -> bool {
        true
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let packed = self.packed.as_ref();
        if let Some(recipe) = context.recipe.filter(|_| packed.is_none() && !self.row_by_row) {
            let applies = fp8::applies(recipe, &inputs[0], &inputs[1])?;
            if *self.is_fp8.get_or_init(|| applies) {
                return self.forward_in_fp8(inputs, recipe.dtype(), context);
            }
        }
        // The matrix-vector kernel lays its operands out in its own way.
        let arrange =
            |x: &Tensor| if self.row_by_row { matrix(x, x.rank() - 1) } else { flattened(x) };
        let x = Quantized::input(0, inputs, context, Columns, arrange)?;
        let dtype = x.dtype();
        let weight = match packed {
            Some(_) if self.row_by_row => None,
            Some(packed) => Some(Quantized::unpacked(packed, dtype)?),
            None => Some(Quantized::input(1, inputs, context, Columns, arrange)?),
        };
        x.require_same_dtype(weight.as_ref().unwrap_or(&x))?;
        let shape = result_shape(inputs);
        let [bias, residual] = self.addends(inputs, dtype)?;
        let out_dtype = residual.as_ref().map_or(dtype, Tensor::dtype);
        let result_dtype = context.result_dtype(dtype);
        let result_dtype =
            self.residual.map_or(result_dtype, |i| inputs[i].dtype().promote(result_dtype));
        // A simulated precision rounds the gradient in its own way, so no kernel can do that early.
        if context.recipe.is_none() {
            context.gradient_use = self.gradient_use(dtype, context);
        }
        context.save_for(1, &x.values);
        context
            .save_if(packed.is_none() && context.tracks(0), &weight.as_ref().unwrap_or(&x).values);
        let saved_x = &x.values;
        let x = &x.left(Columns)?;
        let weight = weight.map(|weight| weight.left(Columns)).transpose()?;
        let Some(weight) = weight.as_ref().filter(|_| !self.row_by_row) else {
            let weight = weight.map_or_else(|| Ok(inputs[1].clone()), |x| x.squeeze(0))?;
            let product =
                matvec::multiply(x, &weight, packed, bias.as_ref(), residual.as_ref(), out_dtype)?;
            return product.cast(result_dtype)?.reshaped(&shape);
        };
        self.save_derivative(inputs, context);
        self.save_first_layer(saved_x, context);
        let derivative = self.empty_derivative(inputs, dtype)?;
        let epilogue = self.epilogue(derivative.as_ref().or(residual.as_ref()));
        Gemm { bias: bias.as_ref(), epilogue, ..Gemm::new(x, &weight.t()?) }
            .run(out_dtype)?
            .cast(result_dtype)?
            .reshaped(&shape)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        if self.is_fp8.get() == Some(&true) {
            let has_derivative = matches!(self.fusion, Fusion::ActivationGrad(_));
            let factors = fp8::backward(grad, has_derivative, context)?;
            return self.with_addends(factors, grad, || flattened(grad));
        }
        let g = Quantized::gradient(grad, context, flattened)?;
        let dgrad = context.gradient(0, |x| {
            let weight = match &self.packed {
                Some(packed) => Quantized::unpacked(packed, g.dtype()),
                None => Quantized::saved(1, 1, context, Columns),
            };
            let a = &g.left(Columns)?;
            let b = &weight?.right(Rows)?;
            let Fusion::ActivationGrad(_) = self.fusion else {
                return gradient(a, b, x, context.take_earlier(0));
            };
            // The dtypes differ if only one of the two layers is kept in FP32.
            let derivative = context.saved(2)?;
            let derivative = derivative.cast(derivative.dtype().promote(g.dtype()))?;
            let derivative = matrix(&derivative, grad.rank() - 1)?.aligned()?;
            Gemm::new(a, b).run_times(&derivative, x.gradient_use().column_sums)?.reshaped(&x.shape)
        })?;
        let wgrad = context.gradient(1, |weight| {
            let x = Quantized::saved(0, 0, context, Columns)?.mixed()?;
            gradient(&g.mixed()?.left(Rows)?, &x.right(Rows)?, weight, context.take_earlier(1))
        })?;
        self.with_addends([dgrad, wgrad], grad, || g.for_bias(grad, context, flattened))
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        if self.is_fp8.get() == Some(&true) {
            return Err(no_fp8_curvature());
        }
        let rows = |x: &Tensor| x.reshape(&rows_and_width(NAME, x)?);
        let input = |i| context.input(i, context.saved(i)?);
        // The node of an MLP's hidden tensor takes the gradient from before the activation, so it
        // stands for the values from there.
        let before = match &self.fusion {
            Fusion::ActivationGrad(first) if context.inputs[0].is_tracked() => {
                Some((first.activation, context.input(0, &first.preactivation(context)?)?))
            }
            _ => None,
        };
        let dgrad = context.gradient(0, |_| {
            let weight =
                self.packed.as_ref().map_or_else(|| input(1), |x| x.unpack(grad.dtype()))?;
            let dx = rows(grad)?
                .matmul(&weight)?
                .reshape(&context.inputs[0].shape)?
                .to_dtype(grad.dtype())?;
            before
                .as_ref()
                .map_or(Ok(dx.clone()), |(activation, x)| activation.apply_gradient(&dx, x))
        })?;
        let wgrad = context.gradient(1, |_| {
            let x =
                before.as_ref().map_or_else(|| input(0), |(activation, x)| activation.apply(x))?;
            rows(grad)?.t()?.matmul(&rows(&x)?)
        })?;
        let addends = self.bias.iter().chain(&self.residual).map(|_| Some(grad.clone()));
        Ok([dgrad, wgrad].into_iter().chain(addends).collect())
    }
}
