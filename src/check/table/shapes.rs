//! Cases of views, indexing and reductions.

use ndarray::{Axis, Dimension, s};

use super::{Array, Case, id_tensor, ids, reference};
use crate::Tensor;
use crate::ops::{self, keep};

pub fn views() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[2, 3, 10]];
    vec![
        Case::new(
            "reshape",
            shape,
            |x| x[0].reshape(&[4, 15]),
            |x| reference::reshape(&x[0], &[4, 15]),
        )
        .same_bits(),
        Case::new(
            "permute",
            shape,
            |x| x[0].permute(&[2, 0, 1]),
            |x| x[0].clone().permuted_axes(&[2, 0, 1][..]),
        )
        .same_bits(),
        Case::new(
            "narrow",
            shape,
            |x| x[0].narrow(-1, 3, 5),
            |x| x[0].slice(s![.., .., 3..8]).to_owned().into_dyn(),
        )
        .same_bits(),
        Case::new(
            "broadcast_to",
            &[&[3, 1]],
            |x| x[0].broadcast_to(&[5, 3, 6]),
            |x| &x[0] + Array::zeros(&[5, 3, 6][..]),
        )
        .terms(30),
    ]
}

pub fn sums() -> Vec<Case> {
    let table: [(&[usize], &[usize]); 7] = [
        (&[3, 4099], &[1]),
        (&[259, 133], &[0]),
        (&[3, 517], &[0]),
        (&[2, 3, 4, 5], &[0, 2]),
        (&[2, 3, 4, 5], &[1, 2]),
        (&[3, 1, 5], &[0, 1, 2]),
        (&[3, 2], &[]),
    ];
    let cases = table.map(|(shape, axes)| {
        let count: usize = axes.iter().map(|&axis| shape[axis]).product();
        let signed = move || Vec::from_iter(axes.iter().map(|&axis| axis as isize));
        [
            Case::new(
                format!("sum {axes:?}"),
                &[shape],
                move |x| x[0].sum(&signed()[..]),
                |x| reference::sum(&x[0], axes),
            ),
            Case::new(
                format!("mean {axes:?}"),
                &[shape],
                move |x| x[0].mean(&signed()[..]),
                move |x| reference::sum(&x[0], axes) / count as f64,
            ),
        ]
        .map(|case| case.terms(count))
    });
    cases.into_iter().flatten().collect()
}

pub fn indexing() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[3, 5, 7]];
    let joined = |axis, parts: &[&Array]| {
        ndarray::concatenate(Axis(axis), &parts.iter().map(|x| x.view()).collect::<Vec<_>>())
            .expect("shapes that match")
    };
    let selected = |axis: usize, count| {
        let run = move |x: &[Tensor]| {
            x[0].index_select(axis as isize, &id_tensor(&ids(9, count), &x[0])?)
        };
        Case::new(format!("index_select {axis}"), shape, run, move |x| {
            reference::select(&x[0], axis, &ids(9, count))
        })
        .terms(9)
    };
    let gathered = |axis: usize, count, like: [usize; 3]| {
        let all = move || ids(like.iter().product(), count);
        let run = move |x: &[Tensor]| {
            x[0].gather(axis as isize, &id_tensor(&all(), &x[0])?.reshape(&like)?)
        };
        let reference = move |x: &[Array]| {
            let mut ids = all().into_iter();
            Array::from_shape_fn(&like[..], |mut place| {
                place.slice_mut()[axis] = ids.next().expect("one for each place") as usize;
                x[0][place]
            })
        };
        Case::new(format!("gather {axis}"), shape, run, reference).terms(like[axis])
    };
    let border = |len| Array::from_elem(&[3, 5, len][..], 0.5);
    vec![
        Case::new(
            "cat",
            &[&[3, 2, 5], &[3, 4, 5]],
            |x| ops::cat(&[&x[0], &x[1]], 1),
            move |x| joined(1, &[&x[0], &x[1]]),
        )
        .same_bits(),
        Case::new(
            "stack",
            &[&[3, 5], &[3, 5]],
            |x| ops::stack(&[&x[0], &x[1]], -1),
            move |x| joined(2, &[0, 1].map(|i| x[i].clone().insert_axis(Axis(2))).each_ref()),
        )
        .same_bits(),
        Case::new(
            "pad",
            shape,
            |x| x[0].pad(2, [1, 3], 0.5),
            move |x| joined(2, &[&border(1), &x[0], &border(3)]),
        )
        .same_bits(),
        Case::new(
            "unsqueeze, flatten, squeeze",
            shape,
            |x| x[0].unsqueeze(1)?.flatten(-2)?.squeeze(1),
            |x| reference::reshape(&x[0], &[3, 35]),
        )
        .same_bits(),
        selected(0, 3),
        selected(2, 7),
        gathered(1, 5, [2, 8, 7]),
        gathered(2, 7, [3, 4, 1]),
    ]
}

pub fn reductions() -> Vec<Case> {
    type Op = fn(&Tensor, isize) -> crate::Result<Tensor>;
    type Reference = fn(&[f64]) -> f64;
    let ops: [(&str, Op, Reference); 5] = [
        ("max", |x, axis| x.max(axis), |x| x.iter().copied().fold(f64::MIN, f64::max)),
        (
            "min",
            |x, axis| x.min(keep(axis))?.squeeze(axis),
            |x| x.iter().copied().fold(f64::MAX, f64::min),
        ),
        ("var", |x, axis| x.var(axis), |x| ndarray::aview1(x).var(1.0)),
        ("norm", |x, axis| x.norm(axis), |x| x.iter().map(|x| x * x).sum::<f64>().sqrt()),
        ("logsumexp", |x, axis| x.logsumexp(axis), |x| x.iter().map(|x| x.exp()).sum::<f64>().ln()),
    ];
    let mut cases = Vec::new();
    for (shape, axis) in [(&[2, 4099][..], 1), (&[259, 5], 0), (&[3, 2, 131], 1)] {
        for (name, run, fold) in ops {
            let case = Case::new(
                format!("{name} {axis}"),
                &[shape],
                move |x| run(&x[0], axis as isize),
                move |x| x[0].map_axis(Axis(axis), |lane| fold(&lane.to_vec())),
            );
            cases.push(case.terms(shape[axis]));
        }
    }
    for shape in [&[3, 67][..], &[2, 5, 9]] {
        let softmax = |x: &[Array]| x[0].exp() / x[0].exp().sum_axis(Axis(1)).insert_axis(Axis(1));
        let both = [
            Case::new("softmax", &[shape], |x| x[0].softmax(1), softmax),
            Case::new("log_softmax", &[shape], |x| x[0].log_softmax(1), move |x| softmax(x).ln()),
        ];
        cases.extend(both.map(|case| case.terms(shape[1])));
    }
    cases
}
