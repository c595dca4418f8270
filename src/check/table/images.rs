//! Cases of group norm, and of the ops that give an image another size.

use ndarray::s;

use super::{Array, Case};
use crate::ops;

const IMAGE: [usize; 4] = [2, 3, 6, 7];

/// Makes images of `size` from the value of each pixel.
fn images(size: [usize; 2], pixel: impl Fn([usize; 4]) -> f64) -> Array {
    let shape = [IMAGE[0], IMAGE[1], size[0], size[1]];
    Array::from_shape_fn(&shape[..], |at| pixel([at[0], at[1], at[2], at[3]]))
}

pub fn resizings() -> Vec<Case> {
    let sizes = [[1, 1], [4, 3], [3, 16], [6, 7]];
    let bilinears = sizes.into_iter().flat_map(|size| [false, true].map(|x| bilinear(size, x)));
    bilinears.chain(sizes.into_iter().flat_map(adaptive)).collect()
}

/// Each pixel's weight falls off linearly with its distance from the point that is sampled.
fn bilinear(size: [usize; 2], align_corners: bool) -> Case {
    let weight = move |side: usize, to: usize, from: usize| {
        let [old, new, to] = [IMAGE[2 + side], size[side], to].map(|n| n as f64);
        let point = match align_corners {
            true => to * (old - 1.0) / (new - 1.0).max(1.0),
            false => ((to + 0.5) * old / new - 0.5).clamp(0.0, old - 1.0),
        };
        (1.0 - (point - from as f64).abs()).max(0.0)
    };
    let reference = move |x: &[Array]| {
        images(size, |[n, c, row, column]| {
            let plane = x[0].slice(s![n, c, .., ..]);
            plane
                .indexed_iter()
                .map(|((i, j), x)| x * weight(0, row, i) * weight(1, column, j))
                .sum()
        })
    };
    let label = format!("bilinear {size:?}, aligned {align_corners}");
    Case::new(label, &[&IMAGE], move |x| x[0].resize_bilinear2d(size, align_corners), reference)
        .terms(16)
}

fn adaptive(size: [usize; 2]) -> [Case; 2] {
    let pool = move |combine: fn(Vec<f64>) -> f64| {
        move |x: &[Array]| {
            images(size, |[n, c, row, column]| {
                let [rows, columns] = [(0, row), (1, column)].map(|(side, i)| {
                    let edge = |i: usize| (i * IMAGE[2 + side]) as f64 / size[side] as f64;
                    edge(i).floor() as usize..edge(i + 1).ceil() as usize
                });
                combine(x[0].slice(s![n, c, rows, columns]).iter().copied().collect())
            })
        }
    };
    let mean = pool(|pixels| pixels.iter().sum::<f64>() / pixels.len() as f64);
    let largest = pool(|pixels| pixels.into_iter().fold(f64::MIN, f64::max));
    [
        Case::new(
            format!("mean {size:?}"),
            &[&IMAGE],
            move |x| x[0].adaptive_avg_pool2d(size),
            mean,
        ),
        Case::new(
            format!("max {size:?}"),
            &[&IMAGE],
            move |x| x[0].adaptive_max_pool2d(size),
            largest,
        ),
    ]
    .map(|case| case.terms(42))
}

/// `shape` is `[batch, channels, length]`.
pub fn group_norm((shape, groups): ([usize; 3], usize)) -> Case {
    let reference = move |x: &[Array]| {
        let members = shape[1] / groups;
        Array::from_shape_fn(&shape[..], |at| {
            let first = at[1] / members * members;
            let group = x[0].slice(s![at[0], first..first + members, ..]);
            let centered = x[0][&at] - group.sum() / group.len() as f64;
            centered / (group.var(0.0) + 0.01).sqrt() * x[1][[at[1]]] + x[2][[at[1]]]
        })
    };
    Case::new(
        format!("{groups} groups"),
        &[&shape, &shape[1..2], &shape[1..2]],
        move |x| ops::group_norm(&x[0], groups, &x[1], &x[2], 0.01),
        reference,
    )
    .terms(shape.iter().product())
}
