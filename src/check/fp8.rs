//! Checks the FP8 kernels: the quantizer against the simulated rounding, and a linear layer's three
//! products against F64. The CPU runs its short accumulator, and a GPU without FP8 its simulation.

use anyhow::{Context, Result, ensure};

use super::Row;
use crate::lab::relative_error;
use crate::ops::matmul::fp8::quantizer::Request;
use crate::ops::{self, Activation, Affine};
use crate::tensor::round::{Round, SumOver};
use crate::{Accumulator, DType, Device, Format, Parameter, Precision, Rounding, Tensor, autocast};

/// Each has a recipe, and the tokens, the inputs and the outputs of a layer. Between them they have
/// every format and scaling on both sides, ragged edges, and split-K.
const CASES: [(&str, [usize; 3]); 7] = [
    ("fp8-tensor", [137, 141, 267]),
    ("fp8-row", [135, 250, 504]),
    ("fp8-block", [259, 133, 264]),
    ("fp8-block", [2200, 9, 17]),
    ("fp8-row", [1, 1, 1]),
    ("fp8-delayed+forward-weights=fp8-row-e5m2", [20, 24, 16]),
    ("fp8-row+forward-inputs=fp8-tile-e5m2-floor", [33, 130, 5]),
];

pub fn rows() -> Vec<Row> {
    let row = |(name, shape): (&'static str, [usize; 3])| {
        Row::new("fp8", move |device| {
            check(name, shape, device).with_context(|| format!("{name} at {shape:?}"))
        })
    };
    CASES.map(row).into()
}

fn check(name: &str, shape: [usize; 3], device: Device) -> Result<f64> {
    let mut recipe: Precision = name.parse()?;
    if device == Device::Cpu {
        recipe.accumulator = Accumulator::H100 { promoted: true };
    } else if device.require(recipe).is_err() {
        recipe.wide = Format::FP32;
    }
    crate::seed(1);
    if device == Device::Cpu || !device.simulates(recipe) {
        for rounding in recipe.roundings() {
            quantizes(rounding, shape, device)
                .with_context(|| format!("quantizing to {rounding}"))?;
        }
    }
    fuses(recipe, shape, device)?;
    multiplies(recipe, shape, device)
}

/// Draws values whose sizes differ by row and by column, so that a misplaced scale shows.
fn draw(rows: usize, columns: usize) -> crate::Result<Tensor> {
    let sizes = |shape: &[usize]| Tensor::randn(shape, Device::Cpu)?.exp();
    (Tensor::randn(&[rows, columns], Device::Cpu)? * sizes(&[rows, 1])?)? * sizes(&[1, columns])?
}

/// The codes times their scales must be the values of the simulated rounding, in both orders.
fn quantizes(rounding: Rounding, [rows, columns, _]: [usize; 3], device: Device) -> Result<()> {
    let x = draw(rows, columns)?.reshape(&[1, rows, columns])?.to_dtype(DType::BF16)?;
    let round = Round::new(rounding);
    let request = Request { round: round.clone(), orders: [true; 2] };
    let orders = request.quantize(&x.to_device(device)?.aligned()?, false)?;
    for (codes, x) in orders.iter().flatten().zip([x.clone(), x.t()?]) {
        let want = round.along(&x, SumOver::Columns)?.to_vec::<f32>()?;
        let same = codes.values()?.iter().zip(&want).all(|(x, y)| x.to_bits() == y.to_bits());
        ensure!(same, "the codes of {x:?} are not those of the simulated rounding");
    }
    Ok(())
}

/// An MLP fuses its activation and its quantizers into the products. With ReLU, which commutes with
/// rounding, that must change no number.
fn fuses(recipe: Precision, [tokens, width, hidden]: [usize; 3], device: Device) -> Result<()> {
    let width = width.min(24);
    let drawn = |rows, columns| draw(rows, columns)?.to_device(device);
    let up = Parameter::new(&drawn(hidden, width)?)?;
    let down = Parameter::new(&drawn(width, hidden)?)?;
    let x = drawn(tokens, width)?.tracked()?;
    let grad = drawn(tokens, width)?.to_dtype(recipe.dtype())?;
    let results = |fused: bool| {
        let weights = [up.value(), down.value()];
        let [up, down] = weights.each_ref().map(|weight| Affine::new(weight, None));
        let y = autocast(recipe, || match fused {
            true => ops::mlp(&x, &up, Activation::Relu, &down),
            false => down.apply(&up.apply(&x)?.relu()?),
        })?;
        let gradients = y.gradients_from(&grad, &[&x, &weights[0], &weights[1]])?;
        [y].iter().chain(&gradients).map(Tensor::to_vec::<f32>).collect::<crate::Result<Vec<_>>>()
    };
    ensure!(results(true)? == results(false)?, "a fused MLP differs from its two layers");
    Ok(())
}

fn multiplies(
    recipe: Precision,
    [tokens, inputs, outputs]: [usize; 3],
    device: Device,
) -> Result<f64> {
    // A sum of 128 products cuts 136 terms at most. Each cut is below 2⁻¹³ of the largest term so
    // far, and their signs are random, so they add up as a root of squares.
    let tolerance = 136f64.sqrt() * 2f64.powi(-13);
    let x = draw(tokens, inputs)?;
    let weight = draw(outputs, inputs)?;
    let grad = draw(tokens, outputs)?;
    let residual = draw(tokens, outputs)?;
    let bias = Tensor::randn(&[outputs], Device::Cpu)?;

    // The FP32 residual keeps the result from being rounded.
    let tracked = [x.to_device(device)?.tracked()?, weight.to_device(device)?.tracked()?];
    let layer = Affine::new(&tracked[1], Some(&bias.to_device(device)?));
    let layer = layer.plus(&residual.to_device(device)?);
    let y = autocast(recipe, || layer.apply(&tracked[0]))?;
    let gradients = y.gradients_from(&grad.to_device(device)?, &tracked.each_ref())?;

    let [of_x, of_weight, of_grad] = recipe.roundings();
    let rounded = |x: &Tensor, rounding| Round::new(rounding).along(x, SumOver::Columns);
    let wide = |x: &Tensor| x.to_dtype(DType::F64);
    let product = |a: &Tensor, of_a, b: &Tensor, of_b| {
        wide(&rounded(a, of_a)?)?.matmul(&wide(&rounded(b, of_b)?)?.t()?)
    };
    let exact = [
        ((product(&x, of_x, &weight, of_weight)? + wide(&bias)?)? + wide(&residual)?)?,
        product(&grad, of_grad, &weight.t()?, of_weight)?,
        product(&grad.t()?, of_grad, &x.t()?, of_x)?,
    ];
    let mut worst = 0f64;
    for ((name, got), want) in ["Y", "dX", "dW"].iter().zip([y].iter().chain(&gradients)).zip(exact)
    {
        let error = relative_error(got, &want)?;
        ensure!(error <= tolerance, "{name} is off by {error:e}, where {tolerance:e} is allowed");
        worst = worst.max(error / tolerance);
    }
    Ok(worst)
}
