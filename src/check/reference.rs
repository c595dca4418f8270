//! Each op as its plainest formula in F64. These share no code with the kernels.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use ndarray::{Array1, Array2, Array3, ArrayView1, ArrayView2, Axis, s};

use crate::ops::Window;

pub type Array = ndarray::ArrayD<f64>;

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

pub fn select(x: &Array, axis: usize, ids: &[i64]) -> Array {
    x.select(Axis(axis), &Vec::from_iter(ids.iter().map(|&id| id as usize)))
}

pub fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + libm::erf(x / SQRT_2))
}

pub fn gelu_tanh(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// Sums over `axes`, which must be in ascending order.
pub fn sum(x: &Array, axes: &[usize]) -> Array {
    axes.iter().rev().fold(x.clone(), |x, &axis| x.sum_axis(Axis(axis)))
}

pub fn matmul(a: &Array, b: &Array) -> Array {
    let (a_batch, &[m, k]) = split(a);
    let (b_batch, &[_, n]) = split(b);
    let batch = (Array::zeros(a_batch) + Array::zeros(b_batch)).shape().to_vec();
    let count = batch.iter().product();
    let stack = |x: &Array, rows, columns| {
        let whole =
            x.broadcast([&batch[..], &[rows, columns]].concat()).expect("shapes that broadcast");
        Array3::from_shape_vec([count, rows, columns], whole.iter().copied().collect())
            .expect("as many values as the shape")
    };
    let a = stack(a, m, k);
    let b = stack(b, k, n);
    let products = a.outer_iter().zip(b.outer_iter()).map(|(a, b)| a.dot(&b));
    shaped(&[&batch[..], &[m, n]].concat(), products.flatten())
}

/// Applies a `weight` of shape `[outputs, inputs]`.
pub fn linear(x: &Array, weight: &Array) -> Array {
    matmul(x, &swap_last(weight))
}

fn split(x: &Array) -> (&[usize], &[usize; 2]) {
    x.shape().split_last_chunk().expect("two axes or more")
}

pub fn layer_norm(x: &Array, weight: &Array, bias: &Array, epsilon: f64) -> Array {
    let normal = |row: ArrayView1<f64>| {
        (&row - row.sum() / row.len() as f64) / (row.var(0.0) + epsilon).sqrt()
    };
    shaped(x.shape(), x.rows().into_iter().flat_map(normal)) * weight + bias
}

pub fn rms_norm(x: &Array, weight: &Array, epsilon: f64) -> Array {
    let normal = |row: ArrayView1<f64>| &row / (row.dot(&row) / row.len() as f64 + epsilon).sqrt();
    shaped(x.shape(), x.rows().into_iter().flat_map(normal)) * weight
}

pub fn cross_entropy(logits: &Array, targets: &[i64], smoothing: f64, z_loss: f64) -> Array {
    let loss = |(row, &target): (ArrayView1<f64>, &i64)| {
        let log_z = row.exp().sum().ln();
        let each = log_z - &row;
        (1.0 - smoothing) * each[target as usize]
            + smoothing * each.sum() / each.len() as f64
            + z_loss * log_z * log_z
    };
    let counted = logits.rows().into_iter().zip(targets).filter(|(_, target)| **target >= 0);
    shaped(&[], [counted.map(loss).collect::<Array1<f64>>().mean().unwrap_or(0.0)])
}

/// Rotates an `x` of shape `[heads, positions, size]`, whose positions start at `first`.
pub fn rotary(x: &Array, first: usize, base: f64) -> Array {
    let half = x.shape()[2] / 2;
    Array::from_shape_fn(x.shape(), |at| {
        let pair = at[2] % half;
        let angle = (first + at[1]) as f64 / base.powf(pair as f64 / half as f64);
        let [a, b] = [pair, pair + half].map(|i| x[[at[0], at[1], i]]);
        if at[2] < half {
            a * angle.cos() - b * angle.sin()
        } else {
            b * angle.cos() + a * angle.sin()
        }
    })
}

/// Slides a window over images, and builds an output with `channels` channels. `each` computes one
/// element from the image's number, the output channel, and the pixels that the window covers. Each
/// pixel is given as its row and column in the window, and then in the image.
fn over_windows(
    x: &Array,
    channels: usize,
    size: [usize; 2],
    window: Window,
    each: impl Fn(usize, usize, &[[usize; 4]]) -> f64,
) -> Array {
    let extent = |i: usize| (size[i] - 1) * window.dilation[i] + 1;
    let count =
        |i: usize| (x.shape()[2 + i] + 2 * window.padding[i] - extent(i)) / window.stride[i] + 1;
    Array::from_shape_fn(&[x.shape()[0], channels, count(0), count(1)][..], |at| {
        let pixel = |i: usize, tap: usize| {
            (at[2 + i] * window.stride[i] + tap * window.dilation[i])
                .checked_sub(window.padding[i])
                .filter(|&p| p < x.shape()[2 + i])
        };
        let taps = ndarray::indices((size[0], size[1])).into_iter();
        let inside = taps.filter_map(|(i, j)| Some([i, j, pixel(0, i)?, pixel(1, j)?]));
        each(at[0], at[1], &Vec::from_iter(inside))
    })
}

pub fn conv2d(x: &Array, weight: &Array, bias: Option<&Array>, window: Window) -> Array {
    let [outputs, inputs] = [weight.shape()[0], weight.shape()[1]];
    over_windows(x, outputs, *split(weight).1, window, |n, out, taps| {
        let first = out / (outputs / window.groups) * inputs;
        let term = |c, [i, j, row, column]: [usize; 4]| {
            weight[[out, c, i, j]] * x[[n, first + c, row, column]]
        };
        let channel = |c| taps.iter().map(|&tap| term(c, tap)).sum::<f64>();
        (0..inputs).map(channel).sum::<f64>() + bias.map_or(0.0, |bias| bias[[out]])
    })
}

/// Adds each pixel's copy of its filters to the result, and crops the padding off that.
pub fn conv_transpose2d(x: &Array, weight: &Array, bias: Option<&Array>, window: Window) -> Array {
    let place = |i: usize, pixel, tap| pixel * window.stride[i] + tap * window.dilation[i];
    let side = |i: usize| {
        place(i, x.shape()[2 + i] - 1, weight.shape()[2 + i] - 1) + 1 + window.output_padding[i]
    };
    let [inputs, outputs] = [weight.shape()[0] / window.groups, weight.shape()[1]];
    let shape = [x.shape()[0], window.groups * outputs, side(0), side(1)];
    let mut y = Array::from_shape_fn(&shape[..], |at| bias.map_or(0.0, |bias| bias[[at[1]]]));
    for (at, pixel) in x.indexed_iter() {
        for (tap, factor) in weight.index_axis(Axis(0), at[1]).indexed_iter() {
            let out = at[1] / inputs * outputs + tap[0];
            y[[at[0], out, place(0, at[2], tap[1]), place(1, at[3], tap[2])]] += pixel * factor;
        }
    }
    let [rows, columns] = [0, 1].map(|i| window.padding[i]..side(i) - window.padding[i]);
    y.slice(s![.., .., rows, columns]).to_owned().into_dyn()
}

pub fn pool(x: &Array, size: [usize; 2], window: Window, fold: impl Fn(&[f64]) -> f64) -> Array {
    over_windows(x, x.shape()[1], size, window, |n, c, taps| {
        fold(&taps.iter().map(|&[.., row, column]| x[[n, c, row, column]]).collect::<Vec<_>>())
    })
}

/// Computes attention. `offset` is added to a score, or is `None` if the query may not see the key, and
/// `factor` is dropout's multiplier. Both take the index `[batch, head, query, key]`.
pub fn attention(
    qkv: &[Array],
    offset: impl Fn([usize; 4]) -> Option<f64>,
    factor: impl Fn([usize; 4]) -> f64,
) -> Array {
    let q = &qkv[0];
    let mut out = Array::zeros(q.shape());
    for (b, h) in ndarray::indices((q.shape()[0], q.shape()[1])) {
        let shared = |x: &Array| h * x.shape()[1] / q.shape()[1];
        let [q, k, v]: [ArrayView2<f64>; 3] =
            [0, 1, 2].map(|i| qkv[i].slice(s![b, shared(&qkv[i]), .., ..]));
        let scores = q.dot(&k.t()) / (q.ncols() as f64).sqrt();
        let raw = Array2::from_shape_fn(scores.dim(), |(i, j)| {
            offset([b, h, i, j]).map_or(0.0, |offset| (scores[[i, j]] + offset).exp())
        });
        let sums = raw.sum_axis(Axis(1)).mapv(|sum| if sum == 0.0 { 1.0 } else { sum });
        let weights =
            Array2::from_shape_fn(raw.dim(), |(i, j)| raw[[i, j]] / sums[i] * factor([b, h, i, j]));
        out.slice_mut(s![b, h, .., ..]).assign(&weights.dot(&v));
    }
    out
}
