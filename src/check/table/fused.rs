//! Cases of ops that do several things in one kernel, or that add to a gradient from another op.

use super::reference::linear;
use super::{Array, Case, id_tensor, ids, reference};
use crate::Tensor;
use crate::ops::{self, Activation, Affine};

/// Makes the case of a block's second half, x + down(activation(up(x))). The weights are scaled by
/// a power of two, to keep the sums near 1.
fn mlp([rows, width, hidden]: [usize; 3], activation: Activation, each: fn(f64) -> f64) -> Case {
    const SCALE: f64 = 0.125;
    let run = move |x: &[Tensor]| {
        let [up, down] =
            [1, 3].map(|i| (&x[i] * SCALE).map(|weight| Affine::new(&weight, Some(&x[i + 1]))));
        ops::mlp(&x[0], &up?, activation, &down?.plus(&x[0]))
    };
    let reference = move |x: &[Array]| {
        let hidden = (linear(&x[0], &x[1]) * SCALE + &x[2]).mapv(each);
        linear(&hidden, &x[3]) * SCALE + &x[4] + &x[0]
    };
    let shapes: [&[usize]; 5] =
        [&[rows, width], &[hidden, width], &[hidden], &[width, hidden], &[width]];
    // The activation, its derivative and its gradient are rounded on the way.
    Case::new(format!("{activation:?}"), &shapes, run, reference)
        .terms(rows.max(width + hidden))
        .roundings(3)
}

/// Makes the case of a tied embedding and head. The logits and their gradient are rounded on the
/// way.
fn head([rows, classes, chunk]: [usize; 3], z_loss: f64) -> Case {
    const WIDTH: usize = 12;
    let mut targets = ids(rows, classes);
    targets[1] = -100;
    let picked = move || ids(rows + 1, classes).split_off(1);
    let for_run = targets.clone();
    let run = move |x: &[Tensor]| {
        let stream = (ops::embedding(&x[0], &id_tensor(&picked(), &x[0])?)? * 0.125)?;
        let targets = id_tensor(&for_run, &x[0])?;
        ops::CrossEntropy::new().z_loss(z_loss).apply_linear(&stream, &x[0], &targets, chunk)
    };
    let reference = move |x: &[Array]| {
        let stream = reference::select(&x[0], 0, &picked()) * 0.125;
        reference::cross_entropy(&linear(&stream, &x[0]), &targets, 0.0, z_loss)
    };
    Case::new(format!("head, {chunk} of {rows}"), &[&[classes, WIDTH]], run, reference)
        .terms(rows + WIDTH)
        .roundings(2)
}

/// Makes the case of a linear layer with a residual and then a norm. The norm's backward kernel
/// also sums the gradient of the layer's bias.
fn linear_then_norm([rows, width]: [usize; 2]) -> Case {
    let run = |x: &[Tensor]| {
        let stream = Affine::new(&x[1], Some(&x[2])).plus(&x[3]).apply(&x[0])?;
        ops::layer_norm(&stream, &x[4], &x[5], 0.01)
    };
    let reference = |x: &[Array]| {
        reference::layer_norm(&(linear(&x[0], &x[1]) + &x[2] + &x[3]), &x[4], &x[5], 0.01)
    };
    let shapes: [&[usize]; 6] =
        [&[rows, 3], &[width, 3], &[width], &[rows, width], &[width], &[width]];
    Case::new("linear, norm", &shapes, run, reference).terms(rows.max(width)).roundings(2)
}

pub fn cases() -> Vec<Case> {
    let residual_norm = Case::new(
        "x + norm",
        &[&[35, 21], &[21], &[21]],
        |x| &x[0] + ops::layer_norm(&x[0], &x[1], &x[2], 0.01)?,
        |x| &x[0] + reference::layer_norm(&x[0], &x[1], &x[2], 0.01),
    );
    let shared_weight = Case::new(
        "a long depth, twice",
        &[&[4096, 3], &[4096, 3], &[5, 3]],
        |x| ops::cat(&[&ops::linear(&x[0], &x[2], None)?, &ops::linear(&x[1], &x[2], None)?], 1),
        |x| ndarray::concatenate![ndarray::Axis(1), linear(&x[0], &x[2]), linear(&x[1], &x[2])],
    );
    vec![
        mlp([70, 24, 136], Activation::GeluTanh, reference::gelu_tanh),
        mlp([130, 72, 136], Activation::GeluTanh, reference::gelu_tanh),
        mlp([5, 7, 13], Activation::Gelu, reference::gelu),
        mlp([3, 9, 67], Activation::Silu, |x| x / (1.0 + (-x).exp())),
        mlp([2, 3, 5], Activation::Relu, |x| x.max(0.0)),
        head([23, 37, 8], 0.0),
        head([9, 11, 4], 0.1),
        head([5, 1031, 3], 0.0),
        linear_then_norm([35, 136]),
        residual_norm.terms(35).roundings(1),
        shared_weight.terms(4096).roundings(1),
    ]
}
