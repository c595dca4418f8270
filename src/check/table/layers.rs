//! Cases of the ops that layers are made of.

use ndarray::Axis;

use super::{Array, Case, id_tensor, ids, reference};
use crate::check::differentiable::upload;
use crate::nn::{BatchNorm, Layer, LayerNorm};
use crate::ops::{self, Window};
use crate::{Parameter, Tensor};

pub fn embedding([count, width, len]: [usize; 3]) -> Case {
    Case::new(
        format!("{len} ids"),
        &[&[count, width]],
        move |x| ops::embedding(&x[0], &id_tensor(&ids(len, count), &x[0])?),
        move |x| reference::select(&x[0], 0, &ids(len, count)),
    )
    .terms(len)
}

pub fn norms() -> Vec<Case> {
    // A GPU keeps an aligned row in registers, in one or four packs per thread, and streams any
    // other row. These shapes take all three paths.
    [&[1, 2][..], &[2, 3, 7], &[67, 132], &[3, 771], &[3, 1028], &[1, 8196]]
        .into_iter()
        .flat_map(both_norms)
        .chain([[67, 132], [3, 1028]].map(rounded_norm))
        .collect()
}

/// Makes the case of the norm before a block's matmul, which under autocast reads FP32 and writes
/// 16 bits.
fn rounded_norm([rows, width]: [usize; 2]) -> Case {
    // This makes the weight and the bias, whose values every format holds exactly.
    let ramp = move |period: usize| {
        Array::from_shape_fn(&[width][..], |at| 0.5 + (at[0] % period) as f64 / 4.0)
    };
    let run = move |x: &[Tensor]| {
        let parameter = |values| Parameter::new(&upload(&values, x[0].dtype(), x[0].device())?);
        let mut norm = LayerNorm::new(width, x[0].device())?;
        norm.weight = parameter(ramp(3))?;
        norm.bias = parameter(ramp(5))?;
        norm.epsilon = 0.01;
        norm.forward_rounded(&x[0])
    };
    Case::new("layer, rounded", &[&[rows, width]], run, move |x| {
        reference::layer_norm(&x[0], &ramp(3), &ramp(5), 0.01)
    })
    .terms(width)
}

fn both_norms(shape: &[usize]) -> [Case; 2] {
    let width = &shape[shape.len() - 1..];
    let len = shape.iter().product::<usize>();
    [
        Case::new(
            "layer",
            &[shape, width, width],
            |x| ops::layer_norm(&x[0], &x[1], &x[2], 0.01),
            |x| reference::layer_norm(&x[0], &x[1], &x[2], 0.01),
        ),
        Case::new(
            "rms",
            &[shape, width],
            |x| ops::rms_norm(&x[0], &x[1], 0.01),
            |x| reference::rms_norm(&x[0], &x[1], 0.01),
        ),
    ]
    .map(|case| case.terms(width[0].max(len / width[0])))
}

pub fn batch_norm(shape: &[usize]) -> Case {
    let run = |x: &[Tensor]| BatchNorm::new(x[0].shape()[1], x[0].device())?.forward(&x[0]);
    let reference = |x: &[Array]| {
        let mut y = x[0].clone();
        for mut channel in y.axis_iter_mut(Axis(1)) {
            let mean = channel.sum() / channel.len() as f64;
            let variance = channel.var(0.0);
            channel.mapv_inplace(|x| (x - mean) / (variance + 1e-5).sqrt());
        }
        y
    };
    Case::new("", &[shape], run, reference).terms(shape.iter().product::<usize>() / shape[1])
}

pub fn cross_entropies() -> Vec<Case> {
    vec![
        cross_entropy(1, 1, 0.0, 0.0),
        cross_entropy(9, 65, 0.0, 0.0),
        cross_entropy(9, 65, 0.1, 0.0),
        cross_entropy(9, 65, 0.0, 0.1),
        cross_entropy(3, 2501, 0.0, 0.0),
        cross_entropy(2, 1030, 0.3, 0.01),
    ]
}

fn cross_entropy(rows: usize, classes: usize, smoothing: f64, z_loss: f64) -> Case {
    let mut targets = ids(rows, classes);
    targets.iter_mut().skip(1).step_by(4).for_each(|target| *target = -100);
    let for_run = targets.clone();
    let run = move |x: &[Tensor]| {
        let loss = ops::CrossEntropy::new().smoothing(smoothing).z_loss(z_loss);
        loss.apply(&x[0], &id_tensor(&for_run, &x[0])?)
    };
    Case::new(format!("{smoothing}, {z_loss}"), &[&[rows, classes]], run, move |x| {
        reference::cross_entropy(&x[0], &targets, smoothing, z_loss)
    })
    .terms(rows)
}

pub fn matmuls() -> Vec<Case> {
    // Across the views and both gradients, each shape is run with both layouts of both factors.
    let plain: [[&[usize]; 2]; 10] = [
        [&[1, 1], &[1, 1]],
        [&[2, 0], &[0, 3]],
        [&[5, 7], &[7, 3]],
        [&[67, 299], &[299, 35]],
        [&[129, 168], &[168, 136]],
        [&[3, 9], &[9, 531]],
        [&[600, 9], &[9, 70]],
        // This shape has enough tiles for a GPU to choose its large ones.
        [&[16, 130, 133], &[16, 133, 129]],
        [&[3, 17, 8], &[3, 8, 33]],
        [&[2, 3, 4, 5], &[5, 6]],
    ];
    let case = |shapes: [&[usize]; 2]| {
        let longest = shapes.concat().into_iter().max().unwrap_or(0);
        Case::new("", &shapes, |x| x[0].matmul(&x[1]), |x| reference::matmul(&x[0], &x[1]))
            .terms(longest)
    };
    // Where a factor is broadcast, each product's gradient is rounded before they are summed.
    let broadcasts = [
        case([&[2, 1, 4, 5], &[3, 5, 6]]).roundings(3),
        case([&[2, 70, 9], &[1, 9, 80]]).roundings(2),
    ];
    plain.map(case).into_iter().chain(broadcasts).collect()
}

pub fn linears() -> Vec<Case> {
    vec![linear(&[7], 3), linear(&[2, 33, 40], 65), linear(&[70, 128], 136)]
}

fn linear(shape: &[usize], outputs: usize) -> Case {
    let batch = shape[..shape.len() - 1].to_vec();
    let inputs = shape[shape.len() - 1];
    let rows = batch.iter().product();
    let reference = move |x: &[Array]| {
        let product = reference::linear(&reference::reshape(&x[0], &[rows, inputs]), &x[1]);
        reference::reshape(&(product + &x[2]), &[&batch[..], &[outputs]].concat())
    };
    Case::new(
        "",
        &[shape, &[outputs, inputs], &[outputs]],
        |x| ops::linear(&x[0], &x[1], Some(&x[2])),
        reference,
    )
    .terms(rows.max(inputs).max(outputs))
}

const UNEVEN: Window = Window::uneven([2, 3], [1, 0]);

pub fn poolings() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[2, 3, 7, 9]];
    let doubled = |x: &[Array]| {
        Array::from_shape_fn(&[2, 3, 14, 18][..], |at| x[0][[at[0], at[1], at[2] / 2, at[3] / 2]])
    };
    let mut cases =
        vec![Case::new("upsample", shape, |x| x[0].upsample_nearest2d(2), doubled).terms(4)];
    let windows = [([2, 2], Window::new(2, 0)), ([3, 2], UNEVEN), ([3, 3], Window::new(1, 1))];
    for (size, window) in windows {
        let largest = |pixels: &[f64]| pixels.iter().copied().fold(f64::MIN, f64::max);
        cases.push(
            Case::new(
                format!("max {size:?}"),
                shape,
                move |x| x[0].max_pool2d(size, window),
                move |x| reference::pool(&x[0], size, window, largest),
            )
            .terms(9),
        );

        let mean = move |pixels: &[f64]| pixels.iter().sum::<f64>() / (size[0] * size[1]) as f64;
        // Each window's share of the gradient is rounded before a pixel's shares are summed.
        cases.push(
            Case::new(
                format!("mean {size:?}"),
                shape,
                move |x| x[0].avg_pool2d(size, window),
                move |x| reference::pool(&x[0], size, window, mean),
            )
            .terms(9)
            .roundings(1),
        );
    }
    cases
}
