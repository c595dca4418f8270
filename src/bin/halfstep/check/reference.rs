//! Each op as its plainest formula, in F64, sharing no code with the kernels.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Ix2, s};

use super::differentiable::Array;

fn shaped(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Array {
    Array::from_shape_vec(shape, values.into_iter().collect()).expect("as many values as the shape")
}

pub fn reshape(x: &Array, shape: &[usize]) -> Array {
    shaped(shape, x.iter().copied())
}

pub fn swap_last(x: &Array) -> Array {
    let mut swapped = x.clone();
    swapped.swap_axes(x.ndim() - 2, x.ndim() - 1);
    swapped
}

pub fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + libm::erf(x / SQRT_2))
}

pub fn gelu_tanh(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// `axes` ascend.
pub fn sum(x: &Array, axes: &[usize]) -> Array {
    axes.iter().rev().fold(x.clone(), |x, &axis| x.sum_axis(Axis(axis)))
}

pub fn matmul(a: &Array, b: &Array) -> Array {
    let ((a_batch, &[m, k]), (b_batch, &[_, n])) = (split(a), split(b));
    let batch = (Array::zeros(a_batch) + Array::zeros(b_batch)).shape().to_vec();
    let count = batch.iter().product();
    let stack = |x: &Array, rows, columns| {
        let whole =
            x.broadcast([&batch[..], &[rows, columns]].concat()).expect("shapes that broadcast");
        shaped(&[count, rows, columns], whole.iter().copied())
    };
    let (a, b) = (stack(a, m, k), stack(b, k, n));
    let products = a.outer_iter().zip(b.outer_iter()).map(|(a, b)| matrix(a).dot(&matrix(b)));
    shaped(&[&batch[..], &[m, n]].concat(), products.flatten())
}

fn split(x: &Array) -> (&[usize], &[usize; 2]) {
    x.shape().split_last_chunk().expect("two axes or more")
}

fn matrix(x: ndarray::ArrayViewD<'_, f64>) -> ArrayView2<'_, f64> {
    x.into_dimensionality::<Ix2>().expect("two axes")
}

pub fn layer_norm(x: &Array, weight: &Array, bias: &Array, epsilon: f64) -> Array {
    let normal = |row: ArrayView1<f64>| {
        (&row - row.sum() / row.len() as f64) / (row.var(0.0) + epsilon).sqrt()
    };
    shaped(x.shape(), x.rows().into_iter().flat_map(normal)) * weight + bias
}

pub fn cross_entropy(logits: &Array, targets: &[i64]) -> Array {
    let counted = logits.rows().into_iter().zip(targets).filter(|(_, target)| **target >= 0);
    let losses: Array1<f64> =
        counted.map(|(row, &target)| row.exp().sum().ln() - row[target as usize]).collect();
    shaped(&[], [losses.mean().unwrap_or(0.0)])
}

/// `sees` and `factor`, which is dropout's, take `[batch, head, query, key]`.
pub fn attention(
    [q, k, v]: [&Array; 3],
    sees: impl Fn([usize; 4]) -> bool,
    factor: impl Fn([usize; 4]) -> f64,
) -> Array {
    let mut out = Array::zeros(q.shape());
    for (b, h) in ndarray::indices((q.shape()[0], q.shape()[1])) {
        let [q, k, v]: [ArrayView2<f64>; 3] = [q, k, v].map(|x| x.slice(s![b, h, .., ..]));
        let scores = q.dot(&k.t()) / (q.ncols() as f64).sqrt();
        let raw = Array2::from_shape_fn(scores.dim(), |(i, j)| {
            if sees([b, h, i, j]) { scores[[i, j]].exp() } else { 0.0 }
        });
        let sums = raw.sum_axis(Axis(1)).mapv(|sum| if sum == 0.0 { 1.0 } else { sum });
        let weights =
            Array2::from_shape_fn(raw.dim(), |(i, j)| raw[[i, j]] / sums[i] * factor([b, h, i, j]));
        out.slice_mut(s![b, h, .., ..]).assign(&weights.dot(&v));
    }
    out
}
