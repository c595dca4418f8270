//! Checks the optimizer's kernels against their formulas in F64.

use anyhow::{Context, Result, ensure};
use rand::Rng;

use super::differentiable::{compare, random, rounded, roundoff, seeded, upload};
use super::reference::Array;
use super::{Row, vector};
use crate::optim::{AdamW, Optimizer, Sgd};
use crate::{DType, Device, MomentBits, Parameter, Precision, Tensor};

const RATE: f64 = 0.1;
const BETA1: f64 = 0.9;
const BETA2: f64 = 0.99;
const DECAY: f64 = 0.2;
const CLIP: f64 = 3.0;

pub fn rows() -> impl Iterator<Item = Row> {
    let plain = [Precision::FP32, Precision::BF16, Precision::FP16].map(|precision| {
        Row::new("optimizer", move |device| check(precision, device).context(precision))
    });
    let packed = [MomentBits::Eight, MomentBits::Four].map(|bits| {
        Row::new("packed_moments", move |device| check_packed(bits, device).context(bits))
    });
    plain.into_iter().chain(packed).chain([super::muon::row()])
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
        .precision(precision)
        .without_autocast();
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

/// Returns the tables of the first and the second moment, each in no particular order.
fn tables(bits: MomentBits) -> [Vec<f32>; 2] {
    // Decade i has the midpoints of `parts` × 2ⁱ equal parts of [0.1, 1], times a power of ten.
    let decades = |count: i32, parts: i32| {
        (0..count).flat_map(move |i| {
            let n = parts << i;
            let midpoint = move |j| 0.1 + 0.9 * (f64::from(j) + 0.5) / f64::from(n);
            (0..n).map(move |j| (midpoint(j) * 10f64.powi(i + 1 - count)) as f32)
        })
    };
    let signed = |count| decades(count, 1).flat_map(|x| [x, -x]).chain([0.0, 1.0]).collect();
    match bits {
        MomentBits::Eight => [signed(7), decades(7, 2).chain([0.0, 1.0]).collect()],
        MomentBits::Four => [signed(3), (1..=16).map(|i| i as f32 / 16.0).collect()],
    }
}

/// Replaces each value of a moment with the one that packing keeps for it.
fn round_to_table(moment: &mut [f32], table: &[f32]) {
    for block in moment.chunks_mut(if table.len() == 256 { 256 } else { 128 }) {
        let scale = block.iter().fold(1e-12f32, |largest, x| largest.max(x.abs()));
        for x in block {
            let rank = |entry: f32| ((f64::from(*x / scale) - f64::from(entry)).abs(), -entry);
            let closer = |a: f32, b: f32| if rank(a) < rank(b) { a } else { b };
            *x = table.iter().copied().fold(table[0], closer) * scale;
        }
    }
}

/// Checks each update of AdamW and of SGD with packed moments. The reference keeps its moments in
/// FP32, so it has the very same codes, and a single wrong one spoils an element of the next update.
fn check_packed(bits: MomentBits, device: Device) -> Result<f64> {
    let mut generator = seeded();
    let tables = tables(bits);
    // The lengths span chunks with a ragged end, are just too small to pack, and are just enough.
    let lengths = [8192 + 257, 4095, 4096, 4096 + 127];
    let sgd = lengths.len() - 1;
    let zeros = |len: usize| Tensor::zeros(&[len], DType::F32, device);
    let parameters =
        lengths.iter().map(|&len| Parameter::new(&zeros(len)?)).collect::<Result<Vec<_>, _>>()?;
    let mut moments = lengths.map(|len| [vec![0f32; len], vec![0f32; len]]);
    let mut optimizer =
        Optimizer::new(parameters[..sgd].to_vec(), AdamW::new(RATE).betas(BETA1, BETA2))
            .group(parameters[sgd..].to_vec(), Sgd::new(RATE).momentum(BETA1))
            .precision(Precision { moment_bits: Some(bits), ..Precision::FP32 });
    // Elements differ in size by enough to reach every entry, and the first block has only zeros.
    let mut size =
        |i| if i < 256 { 0.0 } else { 10f32.powf(-8.0 * generator.random::<f32>().powi(3)) };
    let sizes = lengths.map(|len| Vec::from_iter((0..len).map(&mut size)));
    let mut updates = 0;
    let mut worst = 0f64;
    for factor in [1.0, f32::INFINITY, 0.5, 2.0] {
        let mut draw = |size: &f32| size * factor * generator.random_range(-1.0..1.0);
        let gradients = sizes.each_ref().map(|sizes| Vec::from_iter(sizes.iter().map(&mut draw)));
        let mut loss = Tensor::zeros(&[], DType::F32, device)?;
        for (parameter, gradient) in parameters.iter().zip(&gradients) {
            // A weight that starts at 0 ends as its update, with no digit lost.
            parameter.set(&zeros(gradient.len())?)?;
            loss = (loss + (parameter.value() * vector(gradient, device)?)?.sum(..)?)?;
        }
        optimizer.backward(&loss)?;
        let step = optimizer.step()?;
        ensure!(step.skipped != factor.is_finite(), "{step:?} for gradients of size {factor}");
        if step.skipped {
            continue;
        }
        updates += 1;
        for (i, [first, second]) in moments.iter_mut().enumerate() {
            let elements = gradients[i].iter().zip(first.iter_mut().zip(second.iter_mut()));
            let want = ndarray::Array1::from_iter(elements.map(|(&g, (m, v))| {
                if i == sgd {
                    *m = BETA1 as f32 * *m + g;
                    return -RATE * f64::from(*m);
                }
                *m = BETA1 as f32 * *m + (1.0 - BETA1) as f32 * g;
                *v = BETA2 as f32 * *v + (1.0 - BETA2) as f32 * g * g;
                let spread = (f64::from(*v) / (1.0 - BETA2.powi(updates))).sqrt() + 1e-8;
                -RATE * f64::from(*m) / (1.0 - BETA1.powi(updates)) / spread
            }));
            // An update rounds about ten times, and so do its two bias corrections together.
            let limit = |want: f64| 20.0 * roundoff(DType::F32) * want.abs();
            if lengths[i] >= 4096 {
                worst = worst.max(compare(&parameters[i].value(), &want.into_dyn(), limit)?);
                round_to_table(first, &tables[0]);
                round_to_table(second, &tables[1]);
            } else {
                // A GPU may fuse the products of FP32 moments, which matters where their terms
                // cancel. So here the limit is that of the largest update.
                let largest = want.fold(0f64, |largest, x| largest.max(x.abs()));
                let got = parameters[i].value();
                worst = worst.max(compare(&got, &want.into_dyn(), |_| limit(largest))?);
            }
        }
    }
    Ok(worst)
}
