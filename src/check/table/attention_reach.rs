//! Cases of attention within a sliding window, and within packed sequences.

use With::{Bias, Dropout, Groups, Padding, Queries, Window};

use super::attention::{ATTENTION_ROUNDINGS, dropout_factors};
use super::{Array, Case, id_tensor, reference};
use crate::Tensor;
use crate::ops::Attention;

#[derive(Clone, Copy, Debug, PartialEq)]
enum With {
    Window(usize),
    /// There are this many queries, and not one for each key.
    Queries(usize),
    Dropout,
    /// Every fifth key is padding.
    Padding,
    /// All the query heads share one key and value head.
    Groups,
    /// A bias makes the op take its composed form.
    Bias,
}

pub fn windows() -> Vec<Case> {
    // The sizes are the heads, the keys and the head size.
    let table: [([usize; 3], &[With]); 9] = [
        ([2, 9, 3], &[Window(1)]),
        ([2, 41, 6], &[Window(7), Dropout, Padding, Groups]),
        // This window is so wide that some steps are wholly inside it.
        ([1, 270, 8], &[Window(170)]),
        ([1, 203, 16], &[Window(35), Dropout]),
        // No query sees the first keys, which fill a whole block on a GPU.
        ([2, 240, 8], &[Window(20), Queries(21), Groups]),
        ([1, 21, 8], &[Window(5), Queries(75)]),
        ([1, 135, 128], &[Window(40)]),
        ([2, 100, 256], &[Window(30), Queries(36), Groups]),
        ([2, 12, 4], &[Window(3), Queries(7), Bias]),
    ];
    table.map(|([heads, keys, size], with)| case(&[&[keys]], false, heads, size, with)).into()
}

pub fn packed() -> Vec<Case> {
    // Each row of the batch has the lengths of its sequences. The heads and their size follow.
    type Entry = (&'static [&'static [usize]], [usize; 2], &'static [With]);
    let table: [Entry; 7] = [
        (&[&[3, 1, 1, 6], &[11]], [2, 3], &[]),
        (&[&[5, 37, 2], &[19, 25]], [2, 6], &[Dropout, Padding, Groups]),
        (&[&[64, 1, 190, 15]], [1, 8], &[]),
        (&[&[70, 99, 31]], [1, 16], &[Window(45), Dropout]),
        (&[&[67, 60, 8]], [1, 128], &[]),
        (&[&[35, 31, 9]], [2, 256], &[Groups]),
        (&[&[4, 8], &[9, 3]], [2, 4], &[Window(5), Bias]),
    ];
    table.map(|(rows, [heads, size], with)| case(rows, true, heads, size, with)).into()
}

fn case(
    rows: &[&[usize]],
    is_packed: bool,
    heads: usize,
    size: usize,
    with: &'static [With],
) -> Case {
    let has = move |feature| with.contains(&feature);
    let batch = rows.len();
    let keys: usize = rows[0].iter().sum();
    let window = with.iter().find_map(|x| if let Window(keys) = *x { Some(keys) } else { None });
    let queries =
        with.iter().find_map(|x| if let Queries(count) = *x { Some(count) } else { None });
    let queries = queries.unwrap_or(keys);
    let rate = if has(Dropout) { 0.25 } else { 0.0 };
    let positions = Vec::from_iter(rows.concat().into_iter().flat_map(|length| 0..length as i64));
    let is_real = move |place: usize| !has(Padding) || place % 5 != 2;

    let own_positions = positions.clone();
    let run = move |x: &[Tensor]| {
        let of_tokens = |values: &[i64]| id_tensor(values, &x[0])?.reshape(&[batch, keys]);
        let mut attention = window.into_iter().fold(Attention::new(), Attention::window);
        if is_packed {
            attention = attention.packed(&of_tokens(&own_positions)?);
        }
        if has(Padding) {
            let real = Vec::from_iter((0..batch * keys).map(|place| is_real(place).into()));
            attention = attention.key_padding(&of_tokens(&real)?);
        }
        x.get(3)
            .into_iter()
            .fold(attention, Attention::bias)
            .dropout(rate)
            .apply(&x[0], &x[1], &x[2])
    };
    let factors = dropout_factors([batch, heads, queries, keys], rate);
    let reference = move |x: &[Array]| {
        let added = |[b, _, i, j]: [usize; 4]| {
            let own = (i + keys).checked_sub(queries)?;
            let distance = own.checked_sub(j)?;
            let sees = distance <= positions[b * keys + own] as usize
                && window.is_none_or(|window| distance < window)
                && is_real(b * keys + j);
            sees.then(|| x.get(3).map_or(0.0, |bias| bias[[j]]))
        };
        reference::attention(&x[..3], added, |place| factors[place])
    };
    let q = [batch, heads, queries, size];
    let kv = [batch, if has(Groups) { 1 } else { heads }, keys, size];
    let shapes: [&[usize]; 4] = [&q, &kv, &kv, &[keys]];
    Case::new(format!("{rows:?} {with:?}"), &shapes[..3 + usize::from(has(Bias))], run, reference)
        .terms(size + keys.max(queries))
        // The parts of a group's gradient of K and V may be rounded before they are summed.
        .roundings(ATTENTION_ROUNDINGS + usize::from(has(Groups)))
}
