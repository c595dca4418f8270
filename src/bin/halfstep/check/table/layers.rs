//! Cases of the ops that layers are made of.

use halfstep::nn::{BatchNorm, Layer, LayerNorm};
use halfstep::ops::{self, Window};
use halfstep::{Parameter, Tensor};
use ndarray::Axis;

use super::{Array, Case, id_tensor, ids, reference};
use crate::check::differentiable::upload;

pub fn embedding((count, width, len): (usize, usize, usize)) -> Case {
    let run =
        move |x: &[Tensor]| ops::embedding(&x[0], &id_tensor(&ids(len, count), &[len], &x[0])?);
    let reference = move |x: &[Array]| reference::select(&x[0], 0, &ids(len, count));
    Case::new(format!("{len} ids"), &[&[count, width]], run, reference).terms(len)
}

pub fn norms() -> Vec<Case> {
    // A GPU holds aligned rows in one pack a thread or in four, and streams the others.
    [&[1, 2][..], &[2, 3, 7], &[67, 132], &[3, 771], &[3, 1028], &[1, 8196]]
        .into_iter()
        .flat_map(both_norms)
        .chain([[67, 132], [3, 1028]].map(rounded_norm))
        .collect()
}

/// The norm before a block's matmul, which under autocast reads FP32 and writes 16 bits.
fn rounded_norm([rows, width]: [usize; 2]) -> Case {
    // Every format holds these exactly.
    let [weight, bias] = [3, 5]
        .map(|period| Array::from_shape_fn(&[width][..], |at| 0.5 + (at[0] % period) as f64 / 4.0));
    let constants = [weight.clone(), bias.clone()];
    let run = move |x: &[Tensor]| {
        let parameter = |values| Parameter::new(&upload(values, x[0].dtype(), x[0].device())?);
        let mut norm = LayerNorm::new(width, x[0].device())?;
        (norm.weight, norm.bias) = (parameter(&constants[0])?, parameter(&constants[1])?);
        norm.epsilon = 0.01;
        norm.forward_rounded(&x[0])
    };
    let reference = move |x: &[Array]| reference::layer_norm(&x[0], &weight, &bias, 0.01);
    Case::new("layer, rounded", &[&[rows, width]], run, reference).terms(width)
}

fn both_norms(shape: &[usize]) -> [Case; 2] {
    let (width, len) = (&shape[shape.len() - 1..], shape.iter().product::<usize>());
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
            let (mean, variance) = (channel.sum() / channel.len() as f64, channel.var(0.0));
            channel.mapv_inplace(|x| (x - mean) / (variance + 1e-5).sqrt());
        }
        y
    };
    Case::new("", &[shape], run, reference).terms(shape.iter().product::<usize>() / shape[1])
}

pub fn cross_entropies() -> Vec<Case> {
    let table = [
        (1, 1, 0.0, 0.0),
        (9, 65, 0.0, 0.0),
        (9, 65, 0.1, 0.0),
        (9, 65, 0.0, 0.1),
        (3, 2501, 0.0, 0.0),
        (2, 1030, 0.3, 0.01),
    ];
    table.map(cross_entropy).into()
}

fn cross_entropy((rows, classes, smoothing, z_loss): (usize, usize, f64, f64)) -> Case {
    let mut targets = ids(rows, classes);
    targets.iter_mut().skip(1).step_by(4).for_each(|target| *target = -100);
    let for_run = targets.clone();
    let run = move |x: &[Tensor]| {
        let loss = ops::CrossEntropy::new().smoothing(smoothing).z_loss(z_loss);
        loss.apply(&x[0], &id_tensor(&for_run, &[rows], &x[0])?)
    };
    Case::new(format!("{smoothing}, {z_loss}"), &[&[rows, classes]], run, move |x| {
        reference::cross_entropy(&x[0], &targets, [smoothing, z_loss])
    })
    .terms(rows)
}

pub fn matmuls() -> Vec<Case> {
    // With the views and both gradients, each shape meets every order of both factors.
    let plain: [[&[usize]; 2]; 10] = [
        [&[1, 1], &[1, 1]],
        [&[2, 0], &[0, 3]],
        [&[5, 7], &[7, 3]],
        [&[67, 299], &[299, 35]],
        [&[129, 168], &[168, 136]],
        [&[3, 9], &[9, 531]],
        [&[600, 9], &[9, 70]],
        // Enough tiles that a GPU takes its large ones.
        [&[16, 130, 133], &[16, 133, 129]],
        [&[3, 17, 8], &[3, 8, 33]],
        [&[2, 3, 4, 5], &[5, 6]],
    ];
    let case = |shapes: [&[usize]; 2]| {
        let longest = shapes.concat().into_iter().max().unwrap_or(0);
        Case::new("", &shapes, |x| x[0].matmul(&x[1]), |x| reference::matmul(&x[0], &x[1]))
            .terms(longest)
    };
    // Each product's gradient is rounded before those of a broadcast are summed.
    let broadcasts = [
        case([&[2, 1, 4, 5], &[3, 5, 6]]).roundings(3),
        case([&[2, 70, 9], &[1, 9, 80]]).roundings(2),
    ];
    plain.map(case).into_iter().chain(broadcasts).collect()
}

pub fn linears() -> Vec<Case> {
    [(&[7][..], 3), (&[2, 33, 40], 65), (&[70, 128], 136)].map(linear).into()
}

fn linear((shape, outputs): (&[usize], usize)) -> Case {
    let (batch, inputs) = (shape[..shape.len() - 1].to_vec(), shape[shape.len() - 1]);
    let rows = batch.iter().product();
    let reference = move |x: &[Array]| {
        let product = reference::linear(&reference::reshape(&x[0], &[rows, inputs]), &x[1]);
        reference::reshape(&(product + &x[2]), &[&batch[..], &[outputs]].concat())
    };
    let run = |x: &[Tensor]| ops::linear(&x[0], &x[1], Some(&x[2]));
    Case::new("", &[shape, &[outputs, inputs], &[outputs]], run, reference)
        .terms(rows.max(inputs).max(outputs))
}

const UNEVEN: Window = Window::uneven([2, 3], [1, 0]);

pub fn convolutions() -> Vec<Case> {
    let table = [
        ([2, 3, 7, 9], [5, 3, 3, 3], Window::new(1, 1), true),
        ([3, 2, 8, 11], [4, 2, 3, 2], UNEVEN, false),
        ([1, 9, 5, 5], [3, 9, 1, 1], Window::new(2, 2), true),
    ];
    let case = |(image, filters, window, biased): ([usize; 4], [usize; 4], Window, bool)| {
        let shapes: [&[usize]; 3] = [&image, &filters, &filters[..1]];
        let run = move |x: &[Tensor]| ops::conv2d(&x[0], &x[1], x.get(2), window);
        let reference = move |x: &[Array]| reference::conv2d(&x[0], &x[1], x.get(2), window);
        Case::new(format!("{window:?}"), &shapes[..2 + usize::from(biased)], run, reference)
            .terms(image[0] * image[2] * image[3])
    };
    table.map(case).into()
}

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
        let run = move |x: &[Tensor]| x[0].max_pool2d(size, window);
        let reference = move |x: &[Array]| reference::pool(&x[0], size, window, largest);
        cases.push(Case::new(format!("max {size:?}"), shape, run, reference).terms(9));

        let mean = move |pixels: &[f64]| pixels.iter().sum::<f64>() / (size[0] * size[1]) as f64;
        let run = move |x: &[Tensor]| x[0].avg_pool2d(size, window);
        let reference = move |x: &[Array]| reference::pool(&x[0], size, window, mean);
        // Each window's share of the gradient is rounded before those of a pixel are summed.
        cases
            .push(Case::new(format!("mean {size:?}"), shape, run, reference).terms(9).roundings(1));
    }
    cases
}
