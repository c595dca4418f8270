//! Cases of sorting, scans, and ops that write or find entries by index.

use anyhow::{Result, ensure};
use ndarray::{Axis, Dimension, Slice};
use rand::Rng;

use super::{Array, Case, Row, id_tensor, ids, vector};
use crate::check::differentiable::seeded;
use crate::{DType, Device, Tensor};

const DTYPES: [DType; 6] = [DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32];

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::from_iter(sorts().into_iter().map(|case| case.row("sort")));
    // These rows share a tile, fill one, take one merge, and take two.
    for shape in [[300, 5], [2, 1024], [2, 1100], [1, 8300]] {
        rows.push(Row::exact("sort", move |device| orders(shape, device)));
    }
    rows.push(Row::exact("sort", extreme_orders));
    rows.extend(scans().into_iter().map(|case| case.row("scan")));
    rows.push(Row::exact("scan", exact_scans));
    rows.extend(scatters().into_iter().map(|case| case.row("scatter")));
    rows.push(Row::exact("scatter", exact_scatters));
    rows.extend(masks().into_iter().map(|case| case.row("mask")));
    rows.push(Row::exact("mask", logic));
    rows.push(Row::exact("mask", nonzeros));
    rows
}

/// Changes a copy of each line of `x` along an axis.
fn along(x: &Array, axis: usize, change: impl Fn(&mut [f64])) -> Array {
    let mut out = x.clone();
    for mut lane in out.lanes_mut(Axis(axis)) {
        let mut values = lane.to_vec();
        change(&mut values);
        lane.assign(&ndarray::aview1(&values));
    }
    out
}

/// Draws integers below `bound`, and gives them as a tensor of `dtype` too.
fn drawn(shape: &[usize], bound: i64, dtype: DType, device: Device) -> Result<(Vec<i64>, Tensor)> {
    let mut generator = seeded();
    let count = shape.iter().product();
    let values = Vec::from_iter((0..count).map(|_| generator.random_range(0..bound)));
    let tensor = Tensor::from_slice(&values, shape, Device::Cpu)?.to_dtype(dtype)?;
    Ok((values, tensor.to_device(device)?))
}

fn expect(name: &str, got: crate::Result<Tensor>, dtype: DType, want: &[i64]) -> Result<()> {
    let got = got?;
    ensure!(got.dtype() == dtype && got.to_vec::<i64>()? == want, "{name} gives {got}");
    Ok(())
}

/// The lines are short, so that a finite difference does not change their order.
fn sorts() -> Vec<Case> {
    let falling = |x: &Array, axis| along(x, axis, |x| x.sort_by(|a, b| b.total_cmp(a)));
    let values = |[values, _]: [Tensor; 2]| values;
    let cases = [
        Case::new(
            "sort",
            &[&[3, 19]],
            move |x| x[0].sort(-1).map(values),
            |x| along(&x[0], 1, |x| x.sort_by(f64::total_cmp)),
        ),
        Case::new(
            "sort_descending",
            &[&[5, 2, 3]],
            move |x| x[0].sort_descending(0).map(values),
            move |x| falling(&x[0], 0),
        ),
        Case::new(
            "topk",
            &[&[2, 9, 3]],
            move |x| x[0].topk(2, 1).map(values),
            move |x| falling(&x[0], 1).slice_axis(Axis(1), Slice::from(..2)).to_owned(),
        ),
    ];
    cases.map(Case::same_bits).into()
}

/// Returns the indices that sort each row of `width` values stably by `key`.
fn stable_order(values: &[i64], width: usize, key: impl Fn(i64) -> i64) -> Vec<i64> {
    let order = |row: &[i64]| {
        let mut indices = Vec::from_iter(0..width as i64);
        indices.sort_by_key(|&i| key(row[i as usize]));
        indices
    };
    values.chunks(width).flat_map(order).collect()
}

/// Checks the order of rows with many ties.
fn orders(shape: [usize; 2], device: Device) -> Result<()> {
    let width = shape[1];
    // The dtypes differ only in how an element is read, so the short rows test them all.
    for &dtype in if width < 1024 { &DTYPES[..] } else { &[DType::I64, DType::F32] } {
        let (values, x) = drawn(&shape, (width as i64).min(200), dtype, device)?;
        let rising = stable_order(&values, width, |x| x);
        expect(&format!("argsort of {x:?}"), x.argsort(1), DType::I64, &rising)?;
        let falling = stable_order(&values, width, |x| -x);
        let best = Vec::from_iter(falling.chunks(width).flat_map(|row| &row[..4]).copied());
        expect(&format!("topk of {x:?}"), x.topk(4, 1).map(|[_, ids]| ids), DType::I64, &best)?;
        let least = Vec::from_iter(rising.iter().step_by(width).copied());
        expect(&format!("argmin of {x:?}"), x.argmin(1), DType::I64, &least)?;
    }
    Ok(())
}

/// Checks the order of zeros, infinities and NaNs of both signs, and of integers of any size.
fn extreme_orders(device: Device) -> Result<()> {
    let falling = |x: &Tensor| x.sort_descending(0).map(|[_, indices]| indices);
    let floats = [f32::NAN, 0.0, f32::INFINITY, -0.0, -f32::NAN, -1.0, f32::NEG_INFINITY, -2.0];
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        let x = vector(&floats, device)?.to_dtype(dtype)?;
        expect("argsort of floats", x.argsort(0), DType::I64, &[6, 7, 5, 1, 3, 2, 0, 4])?;
        expect("sort_descending of floats", falling(&x), DType::I64, &[0, 4, 2, 1, 3, 5, 7, 6])?;
    }
    let x = vector(&[i32::MAX, -1, i32::MIN, 0], device)?;
    expect("argsort of i32", x.argsort(0), DType::I64, &[2, 1, 3, 0])?;
    let x = vector(&[i64::MAX, 1 << 32, -1, i64::MAX - 1, i64::MIN, 1 << 31, 5], device)?;
    expect("argsort of i64", x.argsort(0), DType::I64, &[4, 2, 6, 5, 1, 3, 0])?;
    expect("sort_descending of i64", falling(&x), DType::I64, &[0, 3, 1, 5, 6, 2, 4])
}

fn scans() -> Vec<Case> {
    let running = |x: &Array, axis, combine: fn(f64, f64) -> f64| {
        along(x, axis, |x| (1..x.len()).for_each(|i| x[i] = combine(x[i - 1], x[i])))
    };
    let sum = |shape: &[usize], axis: usize| {
        let run = move |x: &[Tensor]| x[0].cumsum(axis as isize);
        Case::new("cumsum", &[shape], run, move |x| running(&x[0], axis, |a, b| a + b))
            .terms(shape[axis])
    };
    let product = |shape: &[usize], axis: usize| {
        let run = move |x: &[Tensor]| x[0].cumprod(axis as isize);
        Case::new("cumprod", &[shape], run, move |x| running(&x[0], axis, |a, b| a * b))
            .terms(shape[axis])
    };
    vec![
        sum(&[70, 3], 1),
        sum(&[2, 13, 3], 1),
        sum(&[2, 261], 1),
        product(&[3, 1], 1),
        product(&[4, 3], 0),
        product(&[3, 9], 1),
    ]
}

/// Checks rows that take one, two and three levels of chunks, on numbers that are never rounded.
fn exact_scans(device: Device) -> Result<()> {
    for (shape, dtype) in [
        ([3, 128], DType::U8),
        ([3, 131], DType::I32),
        ([1, 16_500], DType::I64),
        ([2, 16_500], DType::F32),
    ] {
        let (values, x) = drawn(&shape, 2, dtype, device)?;
        let running = |start: i64, combine: fn(i64, i64) -> i64| {
            let scan = move |row: &[i64]| {
                let next = |so_far: &mut i64, &x: &i64| {
                    *so_far = combine(*so_far, x);
                    Some(*so_far)
                };
                Vec::from_iter(row.iter().scan(start, next))
            };
            Vec::from_iter(values.chunks(shape[1]).flat_map(scan))
        };
        expect("cumsum", x.cumsum(1), dtype.wide(), &running(0, |sum, x| sum + x))?;
        let signs = (1 - (&x * 2)?)?;
        expect("cumprod", signs.cumprod(1), dtype.wide(), &running(1, |a, x| a * (1 - 2 * x)))?;
    }
    Ok(())
}

fn scatters() -> Vec<Case> {
    // The source is `x[1]`, and the ids have the shape `like`.
    let scatter = |adds: bool, axis: usize, shapes: [&[usize]; 2], like: [usize; 2]| {
        let count = shapes[0][axis];
        let all = move || ids(like.iter().product(), count);
        let run = move |x: &[Tensor]| {
            let ids = id_tensor(&all(), &x[0])?.reshape(&like)?;
            match adds {
                true => x[0].scatter_add(axis as isize, &ids, &x[1]),
                false => x[0].scatter(axis as isize, &ids, &x[1]),
            }
        };
        let reference = move |x: &[Array]| {
            let mut out = x[0].clone();
            for (from, id) in ndarray::indices(&like[..]).into_iter().zip(all()) {
                let mut to = from.clone();
                to.slice_mut()[axis] = id as usize;
                out[&to] = x[1][&from] + if adds { out[&to] } else { 0.0 };
            }
            out
        };
        let case = Case::new(format!("adds {adds}, axis {axis}"), &shapes, run, reference);
        if adds { case.terms(like[axis]) } else { case.same_bits() }
    };
    let index_add = |axis: usize, shapes: [&[usize]; 2]| {
        let all = ids(shapes[1][axis], shapes[0][axis]);
        let for_run = all.clone();
        let run =
            move |x: &[Tensor]| x[0].index_add(axis as isize, &id_tensor(&for_run, &x[0])?, &x[1]);
        let reference = move |x: &[Array]| {
            let mut out = x[0].clone();
            for (entry, &id) in x[1].axis_iter(Axis(axis)).zip(&all) {
                out.index_axis_mut(Axis(axis), id as usize).scaled_add(1.0, &entry);
            }
            out
        };
        Case::new(format!("index_add {axis}"), &shapes, run, reference).terms(shapes[1][axis])
    };
    let flip = |axis: usize| {
        let run = move |x: &[Tensor]| x[0].flip(axis as isize);
        Case::new("flip", &[&[3, 5, 7]], run, move |x| along(&x[0], axis, <[f64]>::reverse))
            .same_bits()
    };
    vec![
        scatter(false, 1, [&[3, 7], &[4, 10]], [2, 9]),
        scatter(false, 0, [&[5, 3], &[4, 3]], [4, 3]),
        scatter(true, 1, [&[3, 7], &[4, 10]], [2, 9]),
        scatter(true, 0, [&[5, 3], &[70, 3]], [70, 3]),
        index_add(0, [&[5, 12], &[70, 12]]),
        index_add(2, [&[2, 3, 7], &[2, 3, 9]]),
        flip(0),
        flip(2),
    ]
}

/// Checks every dtype, with more ids than fit in one block.
fn exact_scatters(device: Device) -> Result<()> {
    const COUNT: usize = 40;
    let (picked, ids) = drawn(&[1100], COUNT as i64 - 1, DType::I32, device)?;
    let terms = Vec::from_iter((0..picked.len() as i64).map(|i| i % 5));
    let mut last = [7; COUNT];
    let mut sums = [7; COUNT];
    for (&id, &term) in picked.iter().zip(&terms) {
        last[id as usize] = term;
        sums[id as usize] += term;
    }
    for dtype in DTYPES {
        let x = Tensor::full(7.0, &[COUNT], dtype, device)?;
        let source = vector(&terms, device)?.to_dtype(dtype)?;
        expect("scatter", x.scatter(0, &ids, &source), dtype, &last)?;
        expect("scatter_add", x.scatter_add(0, &ids, &source), dtype, &sums)?;
    }
    let x = Tensor::arange(0..4, device)?.reshape(&[2, 2])?;
    let source = Tensor::from_slice(&[1, -(1 << 53), 10, 0i64], &[2, 2], device)?;
    let sums = x.index_add(0, &vector(&[1u8, 1], device)?, &source);
    expect("index_add", sums, DType::I64, &[0, 1, 13, 3 - (1 << 53)])
}

fn masks() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[2, 4, 5]];
    let kept = |x: &Array, keeps: fn(isize) -> bool| {
        let diagonal = |at: &ndarray::IxDyn| at[2] as isize - at[1] as isize;
        Array::from_shape_fn(x.shape(), |at| if keeps(diagonal(&at)) { x[at] } else { 0.0 })
    };
    let cases = [
        Case::new("tril", shape, |x| x[0].tril(-1), move |x| kept(&x[0], |k| k <= -1)),
        Case::new("triu", shape, |x| x[0].triu(2), move |x| kept(&x[0], |k| k >= 2)),
        Case::new(
            "masked_fill",
            shape,
            |x| x[0].masked_fill(&x[0].lt(0)?, 0.5),
            |x| x[0].mapv(|x| if x < 0.0 { 0.5 } else { x }),
        ),
    ];
    cases.map(Case::same_bits).into()
}

fn logic(device: Device) -> Result<()> {
    for dtype in DTYPES {
        let a = Tensor::from_slice(&[0u8, 2], &[2, 1], device)?.to_dtype(dtype)?;
        let b = vector(&[0.0, f32::NAN], device)?;
        expect("logical_and", a.logical_and(&b), DType::U8, &[0, 0, 0, 1])?;
        expect("logical_or", a.logical_or(&b), DType::U8, &[0, 1, 1, 1])?;
        expect("logical_xor", a.logical_xor(&b), DType::U8, &[0, 1, 1, 0])?;
        expect("logical_not", a.logical_not(), DType::U8, &[1, 0])?;
        let x = Tensor::from_slice(&[0u8, 0, 0, 3, 1, 2], &[3, 2], device)?.to_dtype(dtype)?;
        expect("any", x.any(1), DType::U8, &[0, 1, 1])?;
        expect("all", x.all(1), DType::U8, &[0, 0, 1])?;
    }
    expect("one_hot", vector(&[2, 0], device)?.one_hot(3), DType::I64, &[0, 0, 1, 1, 0, 0])
}

fn nonzeros(device: Device) -> Result<()> {
    for dtype in [DType::U8, DType::I64, DType::BF16] {
        let (values, x) = drawn(&[3, 11, 13], 2, dtype, device)?;
        let offsets = (0..).zip(values).filter(|&(_, value)| value != 0);
        let want = offsets.flat_map(|(at, _)| [at / (11 * 13), at / 13 % 11, at % 13]);
        expect("nonzero", x.nonzero(), DType::I64, &Vec::from_iter(want))?;
    }
    Ok(())
}
