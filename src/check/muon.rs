//! Checks Muon's updates against its formulas in F64.

use anyhow::{Result, ensure};
use ndarray::{Array2, ArrayView2};

use super::Row;
use super::differentiable::{compare, random, rounded, roundoff, seeded, upload};
use super::reference::Array;
use crate::optim::{Muon, Optimizer};
use crate::{DType, Device, Parameter, Tensor};

const RATE: f64 = 0.1;
const MOMENTUM: f64 = 0.8;
const DECAY: f64 = 0.5;
const CLIP: f64 = 3.0;

pub fn row() -> Row {
    Row::new("muon", check)
}

/// Returns the direction in which a matrix moves for this Nesterov `step`.
fn direction(step: ArrayView2<f64>) -> Array2<f64> {
    if step.nrows() > step.ncols() {
        return direction(step.t()).reversed_axes();
    }
    let mut x = &step / step.pow2().sum().sqrt().max(1e-7);
    for _ in 0..5 {
        let gram = x.dot(&x.t());
        x = &x * 3.4445 + (&gram * -4.775 + gram.dot(&gram) * 2.0315).dot(&x);
    }
    x * 0.2 * (step.ncols() as f64).sqrt()
}

fn check(device: Device) -> Result<f64> {
    let mut generator = seeded();
    let mut draw = |shape: &[usize]| rounded(&random(shape, &mut generator), DType::F32);
    let upload = |x: &Array| upload(x, DType::F32, device);
    // Two matrices share a stack with another between them, and one spans two chunks.
    let shapes: [&[usize]; 7] =
        [&[8, 24], &[19, 5], &[8, 24], &[3, 12, 9], &[12, 16], &[1, 3], &[9, 1000]];
    let mut weights = shapes.map(&mut draw);
    let mut momenta = shapes.map(Array::zeros);
    let parameters =
        weights.iter().map(|w| Parameter::new(&upload(w)?)).collect::<Result<Vec<_>, _>>()?;
    let rule = Muon::new(RATE).momentum(MOMENTUM).weight_decay(DECAY);
    let mut optimizer = Optimizer::new(parameters.clone(), rule).clip_norm(CLIP);
    // An element of a direction is below 1. It takes about four roundings in each of five iterations,
    // and those that follow can multiply an error by about 3. A weight takes a few more in FP32.
    let products = if device == Device::Cpu { DType::F32 } else { DType::F16 };
    let limit = RATE * 60.0 * roundoff(products) + 6.0 * roundoff(DType::F32);
    let mut worst = 0f64;
    // In the four steps, the gradients are zero, are clipped, overflow, and are not clipped.
    for size in [0.0, 1.0, f64::INFINITY, 1.0 / 64.0] {
        let gradients = shapes.map(|shape| draw(shape) * size);
        let mut loss = Tensor::zeros(&[], DType::F32, device)?;
        for (parameter, gradient) in parameters.iter().zip(&gradients) {
            loss = (loss + (parameter.value() * upload(gradient)?)?.sum(..)?)?;
        }
        optimizer.backward(&loss)?;
        let step = optimizer.step()?;
        ensure!(step.skipped != size.is_finite(), "{step:?} for gradients of size {size}");
        let norm = gradients.iter().map(|g| g.pow2().sum()).sum::<f64>().sqrt();
        for (i, gradient) in gradients.into_iter().enumerate() {
            if !step.skipped {
                let fresh = gradient * (CLIP / norm).min(1.0) * (1.0 - MOMENTUM);
                momenta[i] = &momenta[i] * MOMENTUM + &fresh;
                let nesterov = &momenta[i] * MOMENTUM + fresh;
                let (_, &[rows, columns]) = shapes[i].split_last_chunk().expect("it is a matrix");
                let stacked = (nesterov.len() / (rows * columns), rows, columns);
                weights[i] *= 1.0 - RATE * DECAY;
                let mut matrices = weights[i].view_mut().into_shape_with_order(stacked)?;
                let steps = nesterov.into_shape_with_order(stacked)?;
                for (mut matrix, step) in matrices.outer_iter_mut().zip(steps.outer_iter()) {
                    matrix.scaled_add(-RATE, &direction(step));
                }
            }
            worst = worst.max(compare(&parameters[i].value(), &weights[i], |_| limit)?);
            // Each update is checked alone.
            weights[i] = parameters[i].value().to_ndarray()?;
        }
    }
    Ok(worst)
}
