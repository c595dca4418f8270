//! Checks the optimizer's kernels against their formulas in F64.

use anyhow::{Context, Result, ensure};

use super::Row;
use super::differentiable::{compare, random, rounded, roundoff, seeded, upload};
use super::reference::Array;
use crate::optim::{AdamW, Optimizer, Sgd};
use crate::{DType, Device, Parameter, Precision, Tensor};

const RATE: f64 = 0.1;
const BETA1: f64 = 0.9;
const BETA2: f64 = 0.99;
const DECAY: f64 = 0.2;
const CLIP: f64 = 3.0;

pub fn rows() -> [Row; 3] {
    [Precision::FP32, Precision::BF16, Precision::FP16].map(|precision| {
        Row::new("optimizer", move |device| check(precision, device).context(precision))
    })
}

/// Applies update number `updates` to a weight. The rule is SGD if there is a `momentum`, and
/// otherwise AdamW.
fn update(
    w: &mut Array,
    m: &mut Array,
    v: &mut Array,
    g: Array,
    momentum: Option<f64>,
    updates: i32,
) {
    let decay = if w.ndim() >= 2 { DECAY } else { 0.0 };
    if let Some(momentum) = momentum {
        *m = &*m * momentum + g + &*w * decay;
        return w.scaled_add(-RATE, m);
    }
    *m = &*m * BETA1 + &g * (1.0 - BETA1);
    *v = &*v * BETA2 + &g * &g * (1.0 - BETA2);
    let spread = (&*v / (1.0 - BETA2.powi(updates))).sqrt() + 1e-8;
    *w *= 1.0 - RATE * decay;
    *w -= &(&*m / (1.0 - BETA1.powi(updates)) / spread * RATE);
}

fn check(precision: Precision, device: Device) -> Result<f64> {
    let mut generator = seeded();
    let mut draw = |shape: &[usize]| rounded(&random(shape, &mut generator), DType::F32);
    let upload = |x: &Array| upload(x, DType::F32, device);
    // There are more tensors than one launch takes, and one of them spans several chunks.
    let last = [vec![131, 133], vec![2, 3], vec![5], vec![3, 3], vec![7], vec![2, 5]];
    let shapes = (1..66).map(|len| vec![len]).chain(last);
    let mut weights: Vec<Array> = shapes.map(|shape| draw(&shape)).collect();
    let mut m: Vec<Array> = weights.iter().map(|w| w * 0.0).collect();
    let mut v = m.clone();
    let parameters =
        weights.iter().map(|w| Parameter::new(&upload(w)?)).collect::<Result<Vec<_>, _>>()?;
    // SGD updates the last four tensors, two with momentum and two without.
    let sgd = parameters.len() - 4;
    let plain = parameters.len() - 2;
    let descent = Sgd::new(RATE).weight_decay(DECAY);
    let adam = AdamW::new(RATE).betas(BETA1, BETA2).weight_decay(DECAY);
    let mut optimizer = Optimizer::new(parameters[..sgd].to_vec(), adam)
        .group(parameters[sgd..plain].to_vec(), descent.momentum(BETA1))
        .group(parameters[plain..].to_vec(), descent)
        .clip_norm(CLIP)
        .precision(precision);
    let mut updates = 0;
    let mut worst = 0f64;
    // In the four steps, the gradients are clipped, overflow, are not clipped, and come in two
    // micro-batches.
    for (size, micro_batches) in [(1.0, 1), (f64::INFINITY, 1), (1.0 / 128.0, 1), (1.0, 2)] {
        let mut gradients: Vec<Array> = weights.iter().map(|w| w * 0.0).collect();
        for _ in 0..micro_batches {
            let mut loss = Tensor::zeros(&[], DType::F32, device)?;
            for (parameter, mean) in parameters.iter().zip(&mut gradients) {
                let gradient = draw(mean.shape()) * size;
                loss = (loss + (parameter.value() * upload(&gradient)?)?.sum(..)?)?;
                mean.scaled_add(1.0 / f64::from(micro_batches), &gradient);
            }
            optimizer.backward(&loss)?;
        }
        let step = optimizer.step()?;
        let norm = gradients.iter().map(|g| (g * g).sum()).sum::<f64>().sqrt();
        let is_close = (step.grad_norm / norm - 1.0).abs() < 16.0 * roundoff(DType::F32);
        let is_right = if norm.is_finite() { is_close && !step.skipped } else { step.skipped };
        ensure!(is_right, "{step:?} for a norm of {norm}");
        if !step.skipped {
            updates += 1;
            for (i, gradient) in gradients.into_iter().enumerate() {
                let momentum = (i >= sgd).then_some(if i < plain { BETA1 } else { 0.0 });
                let clipped = gradient * (CLIP / norm).min(1.0);
                update(&mut weights[i], &mut m[i], &mut v[i], clipped, momentum, updates);
            }
        }
        for (parameter, want) in parameters.iter().zip(&weights) {
            // Each update rounds a weight of up to 2 three times, and a step of up to 0.1 about ten
            // times.
            let limit = f64::from(updates) * roundoff(DType::F32) * (3.0 * 2.0 + 10.0 * RATE);
            worst = worst.max(compare(&parameter.value(), want, |_| limit)?);
            // From the second step on, this cast returns the 16-bit copy that the update wrote.
            let copy = parameter.value().to_dtype(precision.dtype())?;
            let fresh = (parameter.value() * 1.0)?.to_dtype(precision.dtype())?;
            compare(&copy, &fresh.to_ndarray()?, |_| 0.0).context("the 16-bit copy")?;
        }
    }
    Ok(worst)
}
