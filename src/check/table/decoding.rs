//! Cases of the kernels that generate text: matrix-vector products, packed weights, the paged cache
//! and sampling.

use anyhow::{Result, ensure};
use ndarray::{Array2, Array3, Axis, s};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Array, Case, Row, id_tensor, ids, reference};
use crate::check::differentiable::{compare, random, rounded, roundoff, seeded, upload};
use crate::models::{Config, Generator, GptConfig, Sampling};
use crate::nn::Module;
use crate::ops::{Affine, KvCache, Packed, Paged};
use crate::{DType, Device, Tensor};

pub fn matvec([rows, inputs, outputs]: [usize; 3]) -> Case {
    Case::new(
        "",
        &[&[rows, inputs], &[outputs, inputs], &[outputs], &[rows, outputs]],
        |x| Affine::new(&x[1], Some(&x[2])).plus(&x[3]).row_by_row(true).apply(&x[0]),
        |x| reference::linear(&x[0], &x[1]) + &x[2] + &x[3],
    )
    .terms(rows.max(inputs).max(outputs))
    .roundings(1)
}

/// Returns a function that makes a packed matrix on a device, and the matrix's values. Every code
/// occurs, and the scales are powers of two, so that each format holds the values exactly.
pub fn matrix(
    bits: usize,
    [rows, columns]: [usize; 2],
) -> (impl Fn(Device) -> crate::Result<Packed> + Copy, Array) {
    let groups = columns.div_ceil(32);
    let bytes = 4 * bits;
    let half = 1 << (bits - 1);
    let code = move |row: usize, column: usize| {
        (row * 37 + column * 11 + column / 16) as i32 % (2 * half) - half
    };
    let scale =
        move |row: usize, group: usize| [1.0, -0.5, 2.0][(row + group) % 3] / f64::from(half);
    let pack = move |device| {
        let codes = Array3::from_shape_fn([rows, groups, bytes], |(row, group, i)| {
            let [low, high] = [i, i + 16].map(|i| code(row, 32 * group + i) as u8);
            if bits == 8 { low } else { low & 15 | high << 4 }
        });
        let scales = Array2::from_shape_fn([rows, groups], |(row, group)| scale(row, group) as f32);
        let scales = Tensor::from_ndarray(&scales, device)?.to_dtype(DType::F16)?;
        Packed::new(&Tensor::from_ndarray(&codes, device)?, &scales, columns)
    };
    let values = Array2::from_shape_fn([rows, columns], |(row, column)| {
        f64::from(code(row, column)) * scale(row, column / 32)
    });
    (pack, values.into_dyn())
}

pub fn packed() -> Vec<Case> {
    let mut cases = Vec::new();
    let table = [(8, [1, 7, 3]), (4, [2, 19, 5]), (8, [5, 160, 35]), (4, [10, 301, 37])];
    // The CPU has one kernel for up to three rows and another for more, which takes up to 256 at once.
    let more = [(8, [3, 160, 35]), (4, [1, 150, 37]), (8, [259, 33, 3])];
    for (bits, [rows, inputs, outputs]) in table.into_iter().chain(more) {
        let (pack, values) = matrix(bits, [outputs, inputs]);
        for row_by_row in [true, false] {
            let weight = values.clone();
            let run = move |x: &[Tensor]| {
                let packed = pack(x[0].device())?;
                Affine::packed(&packed, Some(&x[1])).row_by_row(row_by_row).apply(&x[0])
            };
            let label = format!("{bits} bits, row by row: {row_by_row}");
            let case = Case::new(label, &[&[rows, inputs], &[outputs]], run, move |x| {
                reference::linear(&x[0], &weight) + &x[1]
            });
            cases.push(case.terms(inputs.max(outputs)));
        }
        let picked = ids(4, outputs);
        let want = reference::select(&values, 0, &picked);
        let run = move |x: &[Tensor]| {
            let rows = pack(x[0].device())?.rows(&id_tensor(&picked, &x[0])?)?;
            &x[0] * rows.to_dtype(x[0].dtype())?
        };
        cases.push(Case::new(format!("rows in {bits} bits"), &[&[4, inputs]], run, move |x| {
            &x[0] * &want
        }));
    }
    cases
}

/// Multiplies a packed weight by rows that have outliers, as a real model's activations do, and by
/// two rows that are not finite.
fn outliers(bits: usize, rows: usize, dtype: DType, device: Device) -> Result<f64> {
    const OUTLIER: f64 = 500.0;
    let [outputs, inputs] = [19, 160];
    let (pack, weight) = matrix(bits, [outputs, inputs]);
    let mut x = random(&[rows + 2, inputs], &mut seeded());
    x.slice_mut(s![.., 40]).fill(OUTLIER);
    x.slice_mut(s![.., 64..96]).fill(0.0);
    let mut x = rounded(&x, dtype);
    let want = reference::linear(&x.slice(s![..rows, ..]).to_owned().into_dyn(), &weight);
    x[[rows, 3]] = f64::NAN;
    x[[rows + 1, 159]] = f64::NEG_INFINITY;
    // An FP32 residual keeps the sums from being rounded.
    let zeros = Tensor::zeros(&[rows + 2, outputs], DType::F32, device)?;
    let layer = Affine::packed(&pack(device)?, None).plus(&zeros).row_by_row(true);
    let got = layer.apply(&upload(&x, dtype, device)?)?;
    let broken = got.narrow(0, rows, 2)?.to_vec::<f32>()?;
    ensure!(!broken.iter().any(|x| x.is_finite()), "a row that is not finite gave {broken:?}");
    // The CPU moves each of the outlier's neighbors by up to 2⁻¹⁵ of it, and no weight is above 2.
    let neighbors = if device == Device::Cpu { Packed::GROUP - 1 } else { 0 };
    let moved = 2.0 * neighbors as f64 * OUTLIER / 32768.0;
    let arithmetic = roundoff(DType::F32) * (16 + inputs) as f64 * 2.0 * OUTLIER;
    compare(&got.narrow(0, 0, rows)?, &want, |_| moved + arithmetic)
}

/// Checks paged attention in the second of two layers. Two sequences of different lengths are
/// started one after the other, and then grow together by three tokens and by one.
fn paged(
    [heads, shared, size, longest]: [usize; 4],
    window: Option<usize>,
    dtype: DType,
    device: Device,
) -> Result<f64> {
    let lengths = [longest, 5];
    let mut generator = seeded();
    let all = lengths.map(|len| {
        [heads, shared, shared]
            .map(|count| rounded(&random(&[1, count, len, size], &mut generator), dtype))
    });
    let sees = |i, j| j <= i && window.is_none_or(|window| i - j < window);
    let want = all
        .each_ref()
        .map(|qkv| reference::attention(qkv, |[.., i, j]| sees(i, j).then_some(0.0), |_| 1.0));
    let mut caches = lengths.map(|_| KvCache::new([2, shared, size], dtype, device));
    let mut worst = 0f64;
    for (who, new) in [(0..1, longest - 4), (1..2, 1), (0..2, 3), (0..2, 1)] {
        let starts = caches.each_ref().map(KvCache::tokens);
        let joined = |each: [&Array; 2]| {
            let parts = who.clone().map(|i| {
                each[i].slice(s![0, .., starts[i]..starts[i] + new, ..]).permuted_axes([1, 0, 2])
            });
            ndarray::concatenate(Axis(0), &Vec::from_iter(parts)).expect("alike").into_dyn()
        };
        let input =
            |part: usize| upload(&joined(all.each_ref().map(|qkv| &qkv[part])), dtype, device);
        let q = input(0)?;
        let k = input(1)?;
        let v = input(2)?;
        let mut pass = Paged::new(&mut caches[who.clone()], new)?;
        pass.store(1, &k, &v)?;
        pass.store(0, &v, &k)?;
        let got = pass.attend_within(window, 1, &q, (size as f64).sqrt().recip())?;
        // Values are at most 2, and an attention weight has the error of its score.
        let limit = |want: f64| {
            roundoff(dtype) * want.abs() + 2.0 * roundoff(DType::F32) * (16 + longest + size) as f64
        };
        worst = worst.max(compare(&got, &joined(want.each_ref()), limit)?);
    }
    Ok(worst)
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

/// Finds by sorting the token that the uniform number `chance` picks.
fn picked(logits: &[f32], Settings { temperature, top_k, top_p }: Settings, chance: f64) -> u32 {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ids.truncate(if temperature == 0.0 { 1 } else { top_k });
    let best = f64::from(logits[ids[0]]);
    let weight = |id: usize| ((f64::from(logits[id]) - best) / temperature).exp();
    let reaching = |ids: &[usize], share: f64| {
        let mut left = share * ids.iter().map(|&id| weight(id)).sum::<f64>();
        let place = ids.iter().position(|&id| {
            left -= weight(id);
            left <= 0.0
        });
        place.unwrap_or(ids.len() - 1)
    };
    if top_p < 1.0 {
        ids.truncate(reaching(&ids, top_p) + 1);
    } else {
        ids.sort();
    }
    ids[reaching(&ids, chance)] as u32
}

/// Draws tokens with each kind of setting, side by side, from a model whose logits are fixed.
fn sampling(vocabulary: usize, device: Device) -> Result<()> {
    const TOKENS: usize = 4;
    // Many of the logits are equal.
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let logits: Vec<f32> =
        (0..vocabulary).map(|_| random.random_range(-300..100) as f32 / 37.0).collect();
    let mut config = GptConfig::new(vocabulary, TOKENS, 1, 1, 1);
    config.tied = false;
    let model = Config::Gpt(config).create(device)?;
    // A layer norm of width 1 outputs its bias, so the logits are the head's weights.
    model.parameters_matching("ln_f.bias")?[0].set(&Tensor::ones(&[1], DType::F32, device)?)?;
    let head = Tensor::from_slice(&logits, &[vocabulary, 1], device)?;
    model.parameters_matching("lm_head")?[0].set(&head)?;

    let all = usize::MAX;
    let settings =
        [(0.0, all, 1.0), (0.8, all, 1.0), (2.0, 30, 1.0), (1.0, all, 0.7), (3.0, 50, 0.9)]
            .map(|(temperature, top_k, top_p)| Settings { temperature, top_k, top_p });
    let mut generator = Generator::new(&*model, settings.len());
    let mut streams = Vec::new();
    for (seed, Settings { temperature, top_k, top_p }) in (0..).zip(settings) {
        let sampling = Sampling::new(TOKENS).temperature(temperature).top_k(top_k).top_p(top_p);
        generator.add(&[0], &sampling.seed(seed))?;
        streams.push(ChaCha8Rng::seed_from_u64(seed));
    }
    while !generator.is_done() {
        for token in generator.step()? {
            // A GPU computes the probabilities in FP32, which moves each boundary between tokens a
            // little.
            let slack = 16.0 * roundoff(DType::F32);
            let chance: f64 = streams[token.prompt].random();
            let settings = settings[token.prompt];
            let want = [chance - slack, chance + slack].map(|x| picked(&logits, settings, x));
            ensure!(want.contains(&token.id), "{settings:?} gave {}, not {}", token.id, want[0]);
        }
    }
    Ok(())
}

/// Lists the checks that take no gradients: paged attention, outliers and sampling.
pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    let shapes = [
        [1, 1, 1, 270],
        [6, 2, 10, 66],
        [3, 3, 64, 21],
        [18, 1, 8, 7],
        [2, 1, 161, 13],
        [2, 1, 264, 9],
    ];
    // These windows start inside a block and inside a run. The second touches three runs.
    let windows =
        [([2, 1, 6, 70], 1), ([2, 2, 4, 205], 67), ([2, 1, 128, 21], 9), ([4, 1, 256, 14], 5)];
    let windows = windows.map(|(shape, window)| (shape, Some(window)));
    for (shape, window) in shapes.map(|shape| (shape, None)).into_iter().chain(windows) {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            rows.push(Row::new("paged", move |device| paged(shape, window, dtype, device)));
        }
    }
    for (bits, count) in [(8, 1), (4, 1), (8, 5), (4, 5)] {
        for dtype in [DType::BF16, DType::F16] {
            rows.push(Row::new("packed", move |device| outliers(bits, count, dtype, device)));
        }
    }
    for vocabulary in [67, 8301] {
        rows.push(Row::exact("sample", move |device| sampling(vocabulary, device)));
    }
    rows
}
