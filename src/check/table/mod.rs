//! The table of ops. The shapes are odd, and just large enough to take each kernel past one tile,
//! one chunk or one turn of its pipeline.

mod attention;
mod attention_bias;
mod attention_reach;
mod composed;
mod conv_tiles;
mod convolutions;
mod decoding;
mod elementwise;
mod fused;
mod grouped;
mod images;
mod layers;
mod ordering;
mod shapes;

use super::differentiable::{Case, SEED};
use super::reference::Array;
use super::{Row, exact, fp8, optimizer, reference, rounding, vector};
use crate::Tensor;

pub fn rows() -> Vec<Row> {
    let families = [
        ("view", shapes::views()),
        ("index", shapes::indexing()),
        ("sum", shapes::sums()),
        ("reduction", shapes::reductions()),
        ("arithmetic", elementwise::arithmetic()),
        ("function", elementwise::functions()),
        ("activation", elementwise::activations()),
        ("loss", elementwise::losses()),
        ("dropout", [&[3, 5][..], &[33, 303]].map(elementwise::dropout).into()),
        (
            "embedding",
            [[5, 3, 7], [11, 131, 300], [2100, 8, 70], [3, 4, 1100]].map(layers::embedding).into(),
        ),
        ("norm", layers::norms()),
        ("group_norm", [([2, 6, 5], 3), ([1, 4, 33], 1)].map(images::group_norm).into()),
        ("resize", images::resizings()),
        ("cross_entropy", layers::cross_entropies()),
        ("matmul", layers::matmuls()),
        ("linear", layers::linears()),
        ("grouped_linear", grouped::cases()),
        ("fused", fused::cases()),
        (
            "matvec",
            [[1, 3, 2], [5, 141, 37], [35, 136, 24], [1, 2056, 3]].map(decoding::matvec).into(),
        ),
        ("packed", decoding::packed()),
        ("batch_norm", [&[5, 3][..], &[3, 4, 5, 7]].map(layers::batch_norm).into()),
        ("conv1d", convolutions::sequences()),
        ("conv2d", convolutions::images()),
        ("conv_tiles", conv_tiles::cases()),
        ("conv_transpose1d", convolutions::transposed_sequences()),
        ("conv_transpose2d", convolutions::transposed_images()),
        ("pooling", layers::poolings()),
        ("rotary", [[3, 5, 2], [2, 9, 22]].map(attention::rotary).into()),
        (
            "rms_norm_rotary",
            [
                ([2, 3, 1, 2], 0.0),
                ([2, 19, 3, 32], 0.0),
                ([1, 5, 2, 22], 1.0),
                ([1, 5, 2, 256], 0.0),
                ([1, 2, 2, 260], 1.0),
            ]
            .map(attention::rms_norm_rotary)
            .into(),
        ),
        ("attention", attention::attentions()),
        ("attention", attention_bias::cases()),
        ("attention_window", attention_reach::windows()),
        ("attention_packed", attention_reach::packed()),
    ];
    let rows = families
        .into_iter()
        .flat_map(|(op, cases)| cases.into_iter().map(move |case| case.row(op)));
    rows.chain(decoding::rows())
        .chain(grouped::rows())
        .chain(ordering::rows())
        .chain(composed::rows())
        .chain(exact::rows())
        .chain(fp8::rows())
        .chain(optimizer::rows())
        .chain(rounding::rows())
        .chain(super::scaled::rows())
        .collect()
}

/// Runs an op in F64 on the CPU from the usual seed, to read off the factors of its dropout mask.
/// Every other dtype, device and pass must then use the same mask.
fn drawn(run: impl FnOnce() -> crate::Result<Tensor>) -> Array {
    crate::seed(SEED);
    run().and_then(|factors| factors.to_ndarray()).expect("a small op on the CPU")
}

/// Makes `len` ids below `count`, unsorted and with repeats.
fn ids(len: usize, count: usize) -> Vec<i64> {
    (0..len).map(|i| (((i % 53).pow(2) * 31 + count - 1) % count) as i64).collect()
}

/// Makes a vector of ids on the device of `like`.
fn id_tensor(ids: &[i64], like: &Tensor) -> crate::Result<Tensor> {
    vector(ids, like.device())
}
