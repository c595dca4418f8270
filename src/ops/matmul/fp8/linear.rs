//! The three products of a linear layer in FP8.
//!
//! The forward pass quantizes X and W in both orders. It multiplies the first, and saves the second
//! with their scales in slots 0 to 3, so that backward holds one byte for each value.

use super::super::gemm::{Epilogue, Fp8Factors, Gemm};
use super::super::gradient_of;
use super::super::layout::matrix;
use super::super::quantize::flattened;
use super::Fp8;
use super::quantizer::{Pass, Request};
use crate::autograd::{Backward, Forward, Input};
use crate::tensor::Context;
use crate::tensor::round::{Factor, Round};
use crate::{Accumulator, DType, Device, Precision, Result, Tensor};

/// The number of slots that [`forward`] fills.
const SLOTS: usize = 4;

/// Whether a layer multiplies `x` and `weight` in FP8 under `recipe`: on a GPU's tensor cores, or in
/// the CPU's simulation of them.
pub(in super::super) fn applies(recipe: Precision, x: &Tensor, weight: &Tensor) -> Result<bool> {
    if [x, weight].iter().any(|x| x.is_empty() || x.dtype().wide() != DType::F32) {
        return Ok(false);
    }
    if recipe.accumulator == Accumulator::Native {
        return x.device().runs_in_fp8(recipe);
    }
    x.device().require(recipe).and(Ok(true))
}

/// Says how a layer with this `weight` will quantize its input, if a GPU will do that.
pub(in super::super) fn input_request(weight: &Tensor) -> Result<Option<Request>> {
    let context = Context::for_op(&[weight]);
    // Only a parameter says which module's recipe and amax history the layer will have.
    let recipe = context.autocast.filter(|_| weight.owner().is_some() && !weight.is_empty());
    let Some(recipe) = recipe else { return Ok(None) };
    let orders = [true, weight.node.is_some() && !context.no_grad];
    let request = || Request { round: Round::of_factor(Factor::X, recipe, &context), orders };
    Ok(weight.device().runs_in_fp8(recipe)?.then(request))
}

/// Runs `product`, whose result is of `shape` and `dtype`. If a later product asks for that result in
/// FP8, the kernel also runs the first pass for it, which is left with the result.
fn with_next(
    next: Option<&Request>,
    shape: [usize; 2],
    dtype: DType,
    device: Device,
    product: impl FnOnce(Option<&Pass>) -> Result<Tensor>,
) -> Result<Tensor> {
    // The watcher's second run of an op writes FP32, which no later product reads.
    let next = next.filter(|_| dtype == DType::BF16 && !Context::read(|x| x.widen_outputs));
    let pass = next.map(|request| request.first_pass(shape, device)).transpose()?;
    let result = product(pass.as_ref())?;
    if let Some(pass) = pass {
        pass.keep(&result);
    }
    Ok(result)
}

fn round_of(input: &Input) -> &Round {
    input.round.as_ref().expect("the recipe rounds both factors")
}

/// Computes X·Wᵀ + `bias` with its epilogue, as a stack of one matrix of `dtype`.
pub(in super::super) fn forward(
    inputs: &[Tensor],
    bias: Option<&Tensor>,
    epilogue: Epilogue,
    dtype: DType,
    next: Option<&Request>,
    context: &mut Forward,
) -> Result<Tensor> {
    let mut quantized = |index: usize| -> Result<_> {
        let round = round_of(&context.inputs[index]).clone();
        let values = flattened(&inputs[index])?;
        round.report(context.site(index), || Ok(values.clone()))?;
        let is_saved = context.tracks(1 - index);
        // A weight that is being trained keeps its codes for the step's other micro-batches.
        let keeps = context.tracks(index);
        let [now, later] = Request { round, orders: [true, is_saved] }.quantize(&values, keeps)?;
        let now = now.expect("it was asked for");
        // The codes of a sharded weight are not kept, but made again for the backward pass.
        let again = || {
            let round = round_of(&context.inputs[index]).clone();
            move |x: &Tensor| Request::by_columns(round.clone(), x).map(|again| again.codes)
        };
        let later = later.map(|x| Fp8 { codes: x.codes.derived_from(&values, again), ..x });
        let Fp8 { codes, scales, .. } = later.as_ref().unwrap_or(&now);
        context.save_if(is_saved, codes);
        context.save_if(is_saved, scales);
        Result::Ok(now)
    };
    let a = &quantized(0)?;
    let b = &quantized(1)?;
    let accumulator = context.recipe.map_or(Accumulator::Native, |recipe| recipe.accumulator);
    let shape = [a, b].map(|x| x.codes.shape()[1]);
    with_next(next, shape, dtype, a.codes.device(), |next| {
        Fp8Factors { a, b, accumulator, next }
            .with_gemm(|gemm| Gemm { bias, epilogue, ..gemm }.run(dtype))
    })
}

/// Computes the gradients of X and W. With `has_derivative`, that of X is multiplied by the
/// activation's derivative, which the op saved after the factors.
pub(in super::super) fn backward(
    grad: &Tensor,
    has_derivative: bool,
    context: &Backward,
) -> Result<[Option<Tensor>; 2]> {
    let (recipe, round) = context.recipe.zip(context.round).expect("the op has a recipe");
    let accumulator = recipe.accumulator;
    let orders = [0, 1].map(|input| context.wants(input));
    if orders == [false; 2] {
        return Ok([None, None]);
    }
    let values = flattened(grad)?;
    round.report(context.site(), || Ok(values.clone()))?;
    let g = Request { round: round.clone(), orders }.quantize(&values, false)?;
    let g = |order: usize| g[order].as_ref().expect("it was asked for");
    let saved = |index: usize| {
        Result::<_>::Ok(Fp8 {
            codes: context.saved(2 * index)?.clone(),
            scales: context.saved(2 * index + 1)?.clone(),
            rounding: round_of(&context.inputs[index]).rounding,
        })
    };
    let dgrad = context.gradient(0, |x| {
        let factors = Fp8Factors { a: g(0), b: &saved(1)?, accumulator, next: None };
        if !has_derivative {
            return factors.with_gemm(|gemm| gradient_of(gemm, x, context.take_earlier(0)));
        }
        // The dtypes differ if only one of the two layers is kept in FP32.
        let derivative = context.saved(SLOTS)?;
        let derivative = derivative.cast(derivative.dtype().promote(recipe.dtype()))?;
        let derivative = matrix(&derivative, grad.rank() - 1)?.aligned()?;
        let [_, rows, columns] = derivative.dims()?;
        // This layer alone reads the MLP's hidden tensor, so this is all of that tensor's gradient.
        let wanted = x.gradient_use();
        let next = x.gradient_round().filter(|_| wanted.fp8_orders != [false; 2]);
        let next = next.map(|round| Request { round: round.clone(), orders: wanted.fp8_orders });
        with_next(next.as_ref(), [rows, columns], derivative.dtype(), grad.device(), |next| {
            Fp8Factors { next, ..factors }
                .with_gemm(|gemm| gemm.run_times(&derivative, wanted.column_sums))
        })?
        .reshaped(&x.shape)
    })?;
    let wgrad = context.gradient(1, |weight| {
        Fp8Factors { a: g(1), b: &saved(0)?, accumulator, next: None }
            .with_gemm(|gemm| gradient_of(gemm, weight, context.take_earlier(1)))
    })?;
    Ok([dgrad, wgrad])
}
