//! Cases of attention and rotary embeddings.

use std::cell::LazyCell;

use With::{Causal, Dropout, Groups, Mask};
use ndarray::Axis;

use super::{Array, Case, drawn, reference};
use crate::ops::{Attention, Rotary};
use crate::{DType, Device, Tensor};

pub fn rotary(shape: [usize; 3]) -> Case {
    let run = move |x: &[Tensor]| {
        Rotary::new(1000..1000 + shape[1], shape[2], 500.0, x[0].device())?.apply(&x[0])
    };
    Case::new("", &[&shape], run, |x| reference::rotary(&x[0], 1000, 500.0))
}

/// Makes the case of an RMS norm and a rotation of `[batch, length, heads, size]`. The angles are
/// the second of two heads' in one table, as Gemma's local ones are.
pub fn rms_norm_rotary((shape, offset): ([usize; 4], f64)) -> Case {
    let [batch, length, heads, size] = shape;
    let run = move |x: &[Tensor]| {
        let periods = [Rotary::periods(size, 7.0)?, Rotary::periods(size, 500.0)?].concat();
        let both = Rotary::with_periods(9..9 + length, &periods, &vec![1.0; size], x[0].device())?;
        both.part(1, size)?.apply_to_normalized(&[&x[0], &x[1]], 0.01, offset, false)
    };
    let reference = move |x: &[Array]| {
        let mut out = reference::rms_norm(&x[0], &(&x[1] + offset), 0.01);
        for mut sequence in out.outer_iter_mut() {
            sequence.swap_axes(0, 1);
            let rotated = reference::rotary(&sequence.to_owned(), 9, 500.0);
            sequence.assign(&rotated);
        }
        out
    };
    Case::new("", &[&shape, &[size]], run, reference)
        .terms(size.max(batch * length * heads))
        .roundings(usize::from(size > 256))
}

#[derive(Debug, PartialEq)]
enum With {
    Causal,
    Mask,
    Dropout,
    /// All the query heads share two key and value heads.
    Groups,
}

pub fn attentions() -> Vec<Case> {
    // The sizes are the batch, the heads, the queries, the keys and the head size.
    let table: [([usize; 5], &[With]); 14] = [
        ([1, 1, 1, 1, 1], &[Causal]),
        ([2, 2, 19, 19, 7], &[Causal, Dropout]),
        ([1, 2, 70, 70, 32], &[Causal]),
        ([1, 1, 201, 201, 64], &[Causal, Dropout]),
        ([2, 1, 21, 75, 12], &[Mask]),
        ([1, 1, 75, 21, 24], &[Causal]),
        ([1, 1, 67, 83, 80], &[Causal, Mask, Dropout]),
        ([1, 1, 9, 70, 128], &[]),
        ([1, 2, 35, 37, 161], &[Causal, Mask, Dropout]),
        ([2, 6, 13, 13, 10], &[Causal, Dropout, Groups]),
        ([1, 4, 9, 20, 16], &[Mask, Groups]),
        // A GPU sums half of each group in its kernel, and the halves afterwards.
        ([1, 8, 66, 7, 8], &[Dropout, Groups]),
        ([1, 1, 7, 66, 200], &[]),
        ([1, 1, 5, 5, 384], &[Causal]),
    ];
    let packed = [packed_attention(3, 5), packed_attention(2, 16)];
    table.map(|(shape, with)| attention(shape, with)).into_iter().chain(packed).collect()
}

/// On tensor cores, three values are rounded to 16 bits on the way to a gradient of Q or K: the
/// softmax's weights, the output, and the gradient of the scores.
pub const ATTENTION_ROUNDINGS: usize = 3;

/// Reads off the factors that the fused op's dropout gives each weight, when they are first needed.
pub fn dropout_factors(
    [batch, heads, queries, keys]: [usize; 4],
    rate: f64,
) -> LazyCell<Array, impl FnOnce() -> Array> {
    // With equal scores and the identity matrix as values, the output is the dropout mask divided
    // by the number of keys.
    LazyCell::new(move || {
        drawn(|| {
            let zeros = |len| Tensor::zeros(&[batch, heads, len, keys], DType::F64, Device::Cpu);
            let identity = Tensor::from_ndarray(&ndarray::Array2::<f64>::eye(keys), Device::Cpu)?;
            let q = zeros(queries)?;
            let k = zeros(keys)?;
            let v = (zeros(keys)? + identity)?;
            Attention::new().dropout(rate).apply(&q, &k, &v)? * keys as f64
        })
    })
}

fn attention([batch, heads, queries, keys, size]: [usize; 5], with: &'static [With]) -> Case {
    let has = move |feature| with.contains(&feature);
    let rate = if has(Dropout) { 0.25 } else { 0.0 };
    // Query 2 sees nothing, and query 3 nothing in its first tile.
    let allowed = |b: usize, i: usize, j: usize| {
        i != 2 && (i != 3 || j >= 64) && !(b + 3 * i + j).is_multiple_of(5)
    };
    let run = move |x: &[Tensor]| {
        let mut attention = Attention::new().dropout(rate);
        if has(Causal) {
            attention = attention.causal();
        }
        if has(Mask) {
            let mask = ndarray::Array4::from_shape_fn((batch, 1, queries, keys), |(b, _, i, j)| {
                u8::from(allowed(b, i, j))
            });
            attention = attention.mask(&Tensor::from_ndarray(&mask, x[0].device())?);
        }
        attention.apply(&x[0], &x[1], &x[2])
    };
    let factors = dropout_factors([batch, heads, queries, keys], rate);
    let reference = move |x: &[Array]| {
        let sees = |[b, _, i, j]: [usize; 4]| {
            (!has(Causal) || j + queries <= i + keys) && (!has(Mask) || allowed(b, i, j))
        };
        reference::attention(x, |place| sees(place).then_some(0.0), |place| factors[place])
    };
    let q = [batch, heads, queries, size];
    let kv = [batch, if has(Groups) { 2 } else { heads }, keys, size];
    Case::new(format!("{with:?}"), &[&q, &kv, &kv], run, reference)
        .terms(size + keys.max(queries))
        // The parts of a group's gradient of K and V may be rounded before they are summed.
        .roundings(ATTENTION_ROUNDINGS + usize::from(has(Groups)))
}

fn packed_attention(heads: usize, size: usize) -> Case {
    let batch = 2;
    let len = 11;
    let reference = move |x: &[Array]| {
        let split = reference::reshape(&x[0], &[batch, len, 3, heads, size])
            .permuted_axes(&[2, 0, 3, 1, 4][..]);
        let parts = [0, 1, 2].map(|i| split.index_axis(Axis(0), i).to_owned());
        let out = reference::attention(&parts, |[_, _, i, j]| (j <= i).then_some(0.0), |_| 1.0);
        reference::reshape(&out.permuted_axes(&[0, 2, 1, 3][..]), &[batch, len, heads * size])
    };
    Case::new(
        "packed",
        &[&[batch, len, 3 * heads * size]],
        move |x| Attention::new().causal().apply_packed(&x[0], heads),
        reference,
    )
    .terms(size + len)
    .roundings(ATTENTION_ROUNDINGS)
}
