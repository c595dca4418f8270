//! Cases of attention with a bias, and with key padding.

use ndarray::{Array2, Array4, Axis};

use super::attention::{ATTENTION_ROUNDINGS, dropout_factors};
use super::{Array, Case, reference};
use crate::Tensor;
use crate::ops::Attention;

pub fn cases() -> Vec<Case> {
    vec![
        biased([2, 3, 5, 7, 4], 3, &[2, 3, 5, 7], false),
        biased([2, 4, 19, 35, 6], 2, &[4, 1, 35], true),
        biased([1, 2, 21, 9, 3], 1, &[21, 9], true),
        packed_with_bias(),
        padded(false),
        padded(true),
    ]
}

/// Whether key `j` of sequence `b` is a real token. The first sequence is padded on the left, the
/// second on the right, and the third has no tokens.
fn is_real(b: usize, j: usize) -> bool {
    [j >= 3, j < 5, false][b]
}

fn padding(batch: usize, keys: usize, like: &Tensor) -> crate::Result<Tensor> {
    let mask = Array2::from_shape_fn((batch, keys), |(b, j)| i64::from(is_real(b, j)));
    Tensor::from_ndarray(&mask, like.device())
}

/// The sizes are the batch, the heads, the queries, the keys and the head size. With `is_masked`, the
/// attention is causal and has dropout and padding, and a second bias hides the last key with −∞.
fn biased(sizes: [usize; 5], shared: usize, bias: &[usize], is_masked: bool) -> Case {
    let [batch, heads, queries, keys, size] = sizes;
    let scores = [batch, heads, queries, keys];
    let rate = if is_masked { 0.25 } else { 0.0 };
    let run = move |x: &[Tensor]| {
        let mut attention = Attention::new().bias(&x[3]);
        if is_masked {
            let is_last = Tensor::arange(0..keys as i64, x[0].device())?.eq(keys as f64 - 1.0)?;
            let bias = is_last.if_else(f64::NEG_INFINITY, 0.0)?;
            attention = attention.bias(&bias).causal().key_padding(&padding(batch, keys, &x[0])?);
        }
        attention.dropout(rate).apply(&x[0], &x[1], &x[2])
    };
    // These factors come from the fused kernel, so the two forms must draw the same mask.
    let factors = dropout_factors(scores, rate);
    let reference = move |x: &[Array]| {
        let bias = x[3].broadcast(&scores[..]).expect("a bias that fits");
        let offset = |place @ [b, _, i, j]: [usize; 4]| {
            let sees = !is_masked || j + queries <= i + keys && is_real(b, j) && j + 1 < keys;
            sees.then(|| bias[place])
        };
        reference::attention(x, offset, |place| factors[place])
    };
    let kv = [batch, shared, keys, size];
    Case::new("bias", &[&[batch, heads, queries, size], &kv, &kv, bias], run, reference)
        .terms(size + keys.max(heads * queries))
        .roundings(ATTENTION_ROUNDINGS)
}

fn packed_with_bias() -> Case {
    let [batch, len, heads, size] = [2, 6, 3, 5];
    let run = move |x: &[Tensor]| Attention::new().bias(&x[1]).apply_packed(&x[0], heads);
    let reference = move |x: &[Array]| {
        let split = reference::reshape(&x[0], &[batch, len, 3, heads, size])
            .permuted_axes(&[2, 0, 3, 1, 4][..]);
        let parts = [0, 1, 2].map(|i| split.index_axis(Axis(0), i).to_owned());
        let out = reference::attention(&parts, |[_, h, i, j]| Some(x[1][[0, h, i, j]]), |_| 1.0);
        reference::reshape(&out.permuted_axes(&[0, 2, 1, 3][..]), &[batch, len, heads * size])
    };
    Case::new(
        "packed bias",
        &[&[batch, len, 3 * heads * size], &[1, heads, len, len]],
        run,
        reference,
    )
    .terms(size + len)
    .roundings(ATTENTION_ROUNDINGS)
}

/// Key padding in the fused kernels. With `is_masked`, it joins a mask and causality.
fn padded(is_masked: bool) -> Case {
    let [batch, heads, queries, keys, size] = [3, 2, 3, 67, 8];
    let allowed = |h: usize, i: usize, j: usize| !(h + i + j).is_multiple_of(3);
    let run = move |x: &[Tensor]| {
        let mut attention = Attention::new().key_padding(&padding(batch, keys, &x[0])?);
        if is_masked {
            let shape = (1, heads, queries, keys);
            let mask = Array4::from_shape_fn(shape, |(_, h, i, j)| 2 * u8::from(allowed(h, i, j)));
            attention = attention.causal().mask(&Tensor::from_ndarray(&mask, x[0].device())?);
        }
        attention.apply(&x[0], &x[1], &x[2])
    };
    let offset = move |[b, h, i, j]: [usize; 4]| {
        let passes = !is_masked || j + queries <= i + keys && allowed(h, i, j);
        (is_real(b, j) && passes).then_some(0.0)
    };
    let kv = [batch, heads, keys, size];
    let reference = move |x: &[Array]| reference::attention(x, offset, |_| 1.0);
    Case::new("key padding", &[&[batch, heads, queries, size], &kv, &kv], run, reference)
        .terms(size + keys)
        .roundings(ATTENTION_ROUNDINGS)
}
