//! The table of ops. Shapes are odd, and just large enough to take each kernel past one tile, one
//! chunk or one turn of its pipeline.

use std::cell::LazyCell;

use halfstep::ops::{self, Attention};
use halfstep::{DType, Device, Tensor};
use ndarray::{Axis, s};

use super::differentiable::{Array, Case, SEED};
use super::{Row, exact, optimizer, reference};

pub fn rows() -> Vec<Row> {
    let families: [(&str, Vec<Case>); 11] = [
        ("view", views()),
        ("arithmetic", arithmetic()),
        ("gelu", gelu()),
        ("sum", sums()),
        ("dropout", [&[3, 5][..], &[33, 303]].map(dropout).into()),
        ("embedding", [(5, 3, 7), (11, 131, 300), (2100, 8, 70)].map(embedding).into()),
        ("layer_norm", [&[1, 2][..], &[2, 3, 7], &[67, 132], &[3, 771]].map(layer_norm).into()),
        ("cross_entropy", [(1, 1), (9, 65), (3, 2501)].map(cross_entropy).into()),
        ("matmul", matmuls()),
        ("linear", [(&[7][..], 3), (&[2, 33, 40], 65), (&[70, 128], 136)].map(linear).into()),
        ("attention", attentions()),
    ];
    let rows = families
        .into_iter()
        .flat_map(|(op, cases)| cases.into_iter().map(move |case| case.row(op)));
    rows.chain(exact::rows()).chain(optimizer::rows()).collect()
}

fn views() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[2, 3, 10]];
    let repeated = |x: &Array| x.broadcast(&[5, 3, 6][..]).expect("it broadcasts").to_owned();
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
            move |x| repeated(&x[0]),
        )
        .terms(30),
    ]
}

fn arithmetic() -> Vec<Case> {
    let pairs: [[&[usize]; 2]; 4] =
        [[&[], &[]], [&[9, 1031], &[9, 1031]], [&[2, 5, 12], &[12]], [&[3, 1, 5], &[4, 1]]];
    let mut cases = Vec::new();
    for shapes in &pairs {
        cases.extend([
            Case::new("+", shapes, |x| &x[0] + &x[1], |x| &x[0] + &x[1]).terms(15),
            Case::new("-", shapes, |x| &x[0] - &x[1], |x| &x[0] - &x[1]).terms(15),
            Case::new("*", shapes, |x| &x[0] * &x[1], |x| &x[0] * &x[1]).terms(15),
            Case::new("/", shapes, |x| &x[0] / &x[1], |x| &x[0] / &x[1]).terms(15),
        ]);
    }
    let shape: &[&[usize]] = &[&[3, 7]];
    let with_numbers = [
        Case::new("x + 0.3", shape, |x| &x[0] + 0.3, |x| &x[0] + 0.3),
        Case::new("0.3 - x", shape, |x| 0.3 - &x[0], |x| 0.3 - &x[0]),
        Case::new("x * 3", shape, |x| &x[0] * 3, |x| &x[0] * 3.0),
        Case::new("x / 3", shape, |x| &x[0] / 3, |x| &x[0] / 3.0),
        Case::new("3 / x", shape, |x| 3.0 / &x[0], |x| 3.0 / &x[0]),
        Case::new("-x", shape, |x| -&x[0], |x| -&x[0]),
    ];
    cases.into_iter().chain(with_numbers.map(Case::same_bits)).collect()
}

fn gelu() -> Vec<Case> {
    // Multiplying by 4 rounds nothing, and reaches the tails.
    let cases = [1.0, 4.0].map(|by| {
        let shape: &[&[usize]] = &[&[5, 207]];
        [
            Case::new(
                format!("erf of {by}x"),
                shape,
                move |x| (&x[0] * by)?.gelu(),
                move |x| (&x[0] * by).mapv(reference::gelu),
            ),
            Case::new(
                format!("tanh of {by}x"),
                shape,
                move |x| (&x[0] * by)?.gelu_tanh(),
                move |x| (&x[0] * by).mapv(reference::gelu_tanh),
            ),
        ]
    });
    cases.into_iter().flatten().collect()
}

fn sums() -> Vec<Case> {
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
        let signed = move || axes.iter().map(|&axis| axis as isize).collect::<Vec<_>>();
        [
            Case::new(
                format!("sum {axes:?}"),
                &[shape],
                move |x| x[0].sum(&signed()),
                |x| reference::sum(&x[0], axes),
            ),
            Case::new(
                format!("mean {axes:?}"),
                &[shape],
                move |x| x[0].mean(&signed()),
                move |x| reference::sum(&x[0], axes) / count as f64,
            ),
        ]
        .map(|case| case.terms(count))
    });
    cases.into_iter().flatten().collect()
}

/// What `run` gives in F64 on the CPU. It reads the factors of a dropout mask off an op, so that
/// every other dtype, device and pass is held to the same mask.
fn drawn(run: impl FnOnce() -> halfstep::Result<Tensor>) -> Array {
    halfstep::seed(SEED);
    run().and_then(|factors| factors.to_ndarray()).expect("a small op on the CPU")
}

fn dropout(shape: &'static [usize]) -> Case {
    let factors =
        LazyCell::new(|| drawn(|| Tensor::ones(shape, DType::F64, Device::Cpu)?.dropout(0.3)));
    Case::new("0.3", &[shape], |x| x[0].dropout(0.3), move |x| &x[0] * &*factors).same_bits()
}

/// `len` ids below `count`, in no order, with repeats.
fn ids(len: usize, count: usize) -> Vec<i64> {
    (0..len).map(|i| ((i % 53).pow(2) * 31 + count - 1) % count).map(|id| id as i64).collect()
}

fn embedding((count, width, len): (usize, usize, usize)) -> Case {
    let run = move |x: &[Tensor]| {
        ops::embedding(&x[0], &Tensor::from_slice(&ids(len, count), &[len], x[0].device())?)
    };
    let rows: Vec<usize> = ids(len, count).into_iter().map(|id| id as usize).collect();
    Case::new(format!("{len} ids"), &[&[count, width]], run, move |x| x[0].select(Axis(0), &rows))
        .terms(len)
}

fn layer_norm(shape: &[usize]) -> Case {
    let (width, len) = (&shape[shape.len() - 1..], shape.iter().product::<usize>());
    let run = |x: &[Tensor]| ops::layer_norm(&x[0], &x[1], &x[2], 0.01);
    Case::new("", &[shape, width, width], run, |x| reference::layer_norm(&x[0], &x[1], &x[2], 0.01))
        .terms(width[0].max(len / width[0]))
}

fn cross_entropy((rows, classes): (usize, usize)) -> Case {
    let mut targets = ids(rows, classes);
    targets.iter_mut().skip(1).step_by(4).for_each(|target| *target = -100);
    let for_run = targets.clone();
    let run = move |x: &[Tensor]| {
        ops::cross_entropy(&x[0], &Tensor::from_slice(&for_run, &[rows], x[0].device())?)
    };
    Case::new("", &[&[rows, classes]], run, move |x| reference::cross_entropy(&x[0], &targets))
        .terms(rows)
}

fn matmuls() -> Vec<Case> {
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
    plain.map(case).into_iter().chain([case([&[2, 1, 4, 5], &[3, 5, 6]]).roundings(3)]).collect()
}

fn linear((shape, outputs): (&[usize], usize)) -> Case {
    let (batch, inputs) = (shape[..shape.len() - 1].to_vec(), shape[shape.len() - 1]);
    let rows = batch.iter().product();
    let reference = move |x: &[Array]| {
        let product = reference::matmul(
            &reference::reshape(&x[0], &[rows, inputs]),
            &reference::swap_last(&x[1]),
        );
        reference::reshape(&(product + &x[2]), &[&batch[..], &[outputs]].concat())
    };
    let run = |x: &[Tensor]| ops::linear(&x[0], &x[1], Some(&x[2]));
    Case::new("", &[shape, &[outputs, inputs], &[outputs]], run, reference)
        .terms(rows.max(inputs).max(outputs))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum With {
    Causal,
    Mask,
    Dropout,
}

fn attentions() -> Vec<Case> {
    use With::{Causal, Dropout, Mask};
    // Batch, heads, queries, keys and the head size.
    let table: [([usize; 5], &[With]); 10] = [
        ([1, 1, 1, 1, 1], &[Causal]),
        ([2, 2, 19, 19, 7], &[Causal, Dropout]),
        ([1, 2, 70, 70, 32], &[Causal]),
        ([1, 1, 201, 201, 64], &[Causal, Dropout]),
        ([2, 1, 21, 75, 12], &[Mask]),
        ([1, 1, 75, 21, 24], &[Causal]),
        ([1, 1, 67, 83, 80], &[Causal, Mask, Dropout]),
        ([1, 1, 9, 70, 128], &[]),
        ([1, 2, 35, 37, 161], &[Causal, Mask, Dropout]),
        ([1, 1, 5, 5, 384], &[Causal]),
    ];
    table
        .map(attention)
        .into_iter()
        .chain([packed_attention(3, 5), packed_attention(2, 16)])
        .collect()
}

/// On tensor cores, three 16-bit values lie on the way to a gradient of Q or K: the softmax's
/// weights, the output, and the scores' gradient.
const ATTENTION_ROUNDINGS: usize = 3;

fn attention(([batch, heads, queries, keys, size], with): ([usize; 5], &'static [With])) -> Case {
    let has = move |feature| with.contains(&feature);
    let rate = if has(With::Dropout) { 0.25 } else { 0.0 };
    // Query 2 sees nothing, and query 3 nothing in its first tile.
    let allowed = |b: usize, i: usize, j: usize| {
        i != 2 && (i != 3 || j >= 64) && !(b + 3 * i + j).is_multiple_of(5)
    };
    let run = move |x: &[Tensor]| {
        let mut attention = Attention::new().dropout(rate);
        if has(With::Causal) {
            attention = attention.causal();
        }
        if has(With::Mask) {
            let mask = ndarray::Array4::from_shape_fn((batch, 1, queries, keys), |(b, _, i, j)| {
                u8::from(allowed(b, i, j))
            });
            attention = attention.mask(&Tensor::from_ndarray(&mask, x[0].device())?);
        }
        attention.apply(&x[0], &x[1], &x[2])
    };
    // With equal scores and the identity for values, the output is the mask ÷ keys.
    let factors = LazyCell::new(move || {
        drawn(|| {
            let zeros = |len| Tensor::zeros(&[batch, heads, len, keys], DType::F64, Device::Cpu);
            let identity = Tensor::from_ndarray(&ndarray::Array2::<f64>::eye(keys), Device::Cpu)?;
            Attention::new().dropout(rate).apply(
                &zeros(queries)?,
                &zeros(keys)?,
                &(zeros(keys)? + identity)?,
            )? * keys as f64
        })
    });
    let reference = move |x: &[Array]| {
        let sees = |[b, _, i, j]: [usize; 4]| {
            (!has(With::Causal) || j + queries <= i + keys)
                && (!has(With::Mask) || allowed(b, i, j))
        };
        reference::attention([&x[0], &x[1], &x[2]], sees, |place| factors[place])
    };
    let (q, kv) = ([batch, heads, queries, size], [batch, heads, keys, size]);
    Case::new(format!("{with:?}"), &[&q, &kv, &kv], run, reference)
        .terms(size + keys.max(queries))
        .roundings(ATTENTION_ROUNDINGS)
}

fn packed_attention(heads: usize, size: usize) -> Case {
    let (batch, len) = (2, 11);
    let reference = move |x: &[Array]| {
        let split = reference::reshape(&x[0], &[batch, len, 3, heads, size])
            .permuted_axes(&[2, 0, 3, 1, 4][..]);
        let parts = [0, 1, 2].map(|i| split.index_axis(Axis(0), i).to_owned());
        let out = reference::attention(parts.each_ref(), |[_, _, i, j]| j <= i, |_| 1.0);
        reference::reshape(&out.permuted_axes(&[0, 2, 1, 3][..]), &[batch, len, heads * size])
    };
    let run = move |x: &[Tensor]| Attention::new().causal().apply_packed(&x[0], heads);
    Case::new("packed", &[&[batch, len, 3 * heads * size]], run, reference)
        .terms(size + len)
        .roundings(ATTENTION_ROUNDINGS)
}
