//! The cases of the benchmark: each kernel at GPT-2's shapes, or at a shape of the caller's.

use std::array::from_fn;

use super::case::{Case, Function, Input, Kind, case, labeled};
use crate::check::vector;
use crate::ops::{self, Activation, Affine, Attention};
use crate::{Device, Result, Tensor};

/// A group of cases that take the same kind of shape.
struct Family {
    /// The names of the shape's axes, joined by `x`.
    axes: &'static str,
    /// Makes the family's cases for a shape with one size for each axis.
    at: fn(&[usize]) -> Vec<Case>,
}

impl Family {
    fn rank(&self) -> usize {
        self.axes.split('x').count()
    }
}

const FAMILIES: [Family; 10] = [
    Family { axes: "MxKxN", at: |shape| matmuls("", shape) },
    Family { axes: "ROWSxWIDTHxHIDDEN", at: fused_mlp },
    Family { axes: "BATCHxHEADSxLENGTHxSIZE", at: attention },
    Family { axes: "ROWSxWIDTH", at: norms },
    Family { axes: "ROWSxWIDTH", at: activations },
    Family { axes: "ROWSxCLASSES", at: cross_entropy },
    Family { axes: "IDSxWIDTHxVOCABULARY", at: embedding_grad },
    Family { axes: "ROWSxWIDTH", at: adamw_step },
    Family { axes: "ROWSxINPUTSxOUTPUTS", at: decode_linear },
    Family { axes: "BATCHxHEADSxKVHEADSxLENGTHxSIZE", at: decode_attention },
];

impl Case {
    /// Returns the cases of every kernel whose shape has as many axes as `sizes`.
    pub fn with_shape(sizes: &[usize]) -> Vec<Self> {
        let families = FAMILIES.iter().filter(|family| family.rank() == sizes.len());
        families.flat_map(|family| (family.at)(sizes)).collect()
    }

    /// Describes the shapes that [`with_shape`](Self::with_shape) takes. Each line names some
    /// kernels and their axes, as in `matmul: MxKxN`.
    pub fn shapes() -> Vec<String> {
        let describe = |family: Family| {
            let cases = (family.at)(&vec![1; family.rank()]);
            let mut kernels: Vec<_> = cases.iter().map(|case| case.kernel).collect();
            kernels.dedup();
            format!("{}: {}", kernels.join(", "), family.axes)
        };
        FAMILIES.map(describe).into()
    }

    /// Returns the standard cases. For a GPU their shapes are those of GPT-2 and ResNet-50 at
    /// batch 64. With `quick` they are small enough for the simulator.
    pub fn built_in(device: Device, quick: bool) -> Vec<Self> {
        let (squares, tokens, rows, batch): (&[usize], _, _, _) = match device {
            _ if quick => (&[72], 32, 32, 1),
            Device::Cpu => (&[1024, 2048], 256, 8192, 1),
            _ => (&[4096, 8192], 65536, 65536, 64),
        };
        let heads = if quick { [batch, 2, 32, 64] } else { [batch, 12, 1024, 64] };
        let width = if quick { 32 } else { 768 };
        let classes = if quick { 101 } else { 50257 };
        let mut cases: Vec<_> =
            squares.iter().map(|&n| matmul("square", [n; 3], [false; 2])).collect();
        for (name, inputs, outputs) in [("qkv", 1, 3), ("mix", 1, 1), ("up", 1, 4), ("down", 4, 1)]
        {
            cases.extend(matmuls(name, &[tokens, inputs * width, outputs * width]));
        }
        // Training makes the logits in chunks of rows, so the head's case has at most 4096.
        let [_, count, length, size] = heads;
        let standard = [
            matmuls("head", &[tokens.min(4096), width, classes]),
            fused_mlp(&[tokens, width, 4 * width]),
            attention(&heads),
            norms(&[rows, width]),
            activations(&[rows / 4, 4 * width]),
            cross_entropy(&[rows / 32, classes]),
            embedding_grad(&[rows.max(256), width, classes]),
            adamw_step(&[rows, width]),
            decode_linear(&[1, width, 4 * width]),
            decode_linear(&[1, width, classes]),
        ];
        cases.extend(standard.into_iter().flatten());
        // Decoding is also timed at the shapes of a Llama with 8 billion parameters, which fill a GPU.
        if !quick {
            cases.extend([1, 32].iter().flat_map(|&rows| decode_linear(&[rows, 4096, 14336])));
        }
        cases.extend(decode_attention(&[1, count, count, length, size]));
        if !quick {
            cases.extend(decode_attention(&[32, count, count, length, size]));
            cases.extend(decode_attention(&[1, 32, 8, 8192, 128]));
        }
        cases.extend(super::conv::cases(device, quick));
        cases
    }
}

fn matmul(label: &str, [m, k, n]: [usize; 3], transposed: [bool; 2]) -> Case {
    let inputs = vec![
        Input { transposed: transposed[0], ..Input::batched(&[m, k]) },
        Input { transposed: transposed[1], ..Input::shared(&[k, n]) },
    ];
    let case = case("matmul", &[m, k, n], inputs, Kind::Forward(|x| x[0].matmul(&x[1])));
    labeled(Case { is_matmul: true, has_hopper_kernel: true, ..case }, label)
}

/// Makes the three matmuls of a linear layer, for its result and for the gradients of its input and
/// its weight.
fn matmuls(layer: &str, shape: &[usize]) -> Vec<Case> {
    let [m, k, n] = from_fn(|axis| shape[axis]);
    vec![
        matmul(layer, [m, k, n], [false, true]),
        matmul(&format!("{layer} dx"), [m, n, k], [false, false]),
        matmul(&format!("{layer} dw"), [n, m, k], [true, false]),
    ]
}

fn fused_mlp(shape: &[usize]) -> Vec<Case> {
    let [rows, width, hidden] = from_fn(|axis| shape[axis]);
    let inputs = vec![
        Input::batched(&[rows, width]),
        Input::shared(&[hidden, width]),
        Input::shared(&[width, hidden]),
    ];
    let mlp: Function = |x| {
        let down = Affine::new(&x[2], None).plus(&x[0]);
        ops::mlp(&x[0], &Affine::new(&x[1], None), Activation::GeluTanh, &down)
    };
    vec![Case { has_hopper_kernel: true, ..case("fused_mlp", shape, inputs, Kind::Forward(mlp)) }]
}

/// Makes the cases of a function's forward and backward passes. The function takes `tensors` inputs
/// of `shape`, and then `vectors` inputs with the shape of one row.
fn both_passes(
    forward: &'static str,
    backward: &'static str,
    shape: &[usize],
    tensors: usize,
    vectors: usize,
    function: Function,
) -> Vec<Case> {
    let mut inputs = vec![Input::batched(shape); tensors];
    inputs.extend(vec![Input::shared(&shape[1..]); vectors]);
    let forward = case(forward, shape, inputs.clone(), Kind::Forward(function));
    inputs.push(Input::batched(shape));
    vec![forward, case(backward, shape, inputs, Kind::Backward(function))]
}

fn attention(shape: &[usize]) -> Vec<Case> {
    let causal: Function = |x| Attention::new().causal().apply(&x[0], &x[1], &x[2]);
    let mut cases = both_passes("attention", "attention_grad", shape, 3, 0, causal);
    cases.iter_mut().for_each(|case| case.has_hopper_kernel = true);
    cases
}

fn norms(shape: &[usize]) -> Vec<Case> {
    let layer_norm: Function = |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5);
    let rms_norm: Function = |x| ops::rms_norm(&x[0], &x[1], 1e-5);
    let mut cases = both_passes("layer_norm", "layer_norm_grad", shape, 1, 2, layer_norm);
    cases.extend(both_passes("rms_norm", "rms_norm_grad", shape, 1, 1, rms_norm));
    cases
}

fn activations(shape: &[usize]) -> Vec<Case> {
    let mut cases = both_passes("gelu_tanh", "gelu_tanh_grad", shape, 1, 0, |x| x[0].gelu_tanh());
    cases.extend(both_passes("silu", "silu_grad", shape, 1, 0, |x| x[0].silu()));
    cases
}

/// Makes the case that runs both passes of the summed cross-entropy.
fn cross_entropy(shape: &[usize]) -> Vec<Case> {
    let gradient: Function = |x| {
        let logits = x[0].tracked()?;
        let [rows, classes] = logits.dims()?;
        let targets: Vec<i64> = (0..rows).map(|row| (row * 31 % classes) as i64).collect();
        let targets = vector(&targets, logits.device())?;
        let loss = (ops::cross_entropy(&logits, &targets)? * rows as f64)?;
        Ok(loss.gradients(&[&logits])?.remove(0))
    };
    vec![case("cross_entropy+grad", shape, vec![Input::batched(shape)], Kind::Forward(gradient))]
}

/// Looks up as many rows of the table `x[0]` as the gradient `x[1]` has. `id` chooses an id from a
/// number between 0 and 1 and from the size of the vocabulary.
fn look_up(x: &[Tensor], id: fn(f64, f64) -> f64) -> Result<Tensor> {
    // The fractional parts of the multiples of the golden ratio are evenly spread but not sorted.
    let spread = |place: usize| (place as f64 * 0.618_033_988_749_895).fract();
    let vocabulary = x[0].shape()[0] as f64;
    let count = x[1].shape()[0];
    let ids: Vec<i64> = (0..count).map(|place| id(spread(place), vocabulary) as i64).collect();
    ops::embedding(&x[0], &vector(&ids, x[0].device())?)
}

fn embedding_grad(shape: &[usize]) -> Vec<Case> {
    // Text follows Zipf's law, and a tokenizer gives its frequent tokens neighboring ids.
    let kinds: [(&str, Function); 3] = [
        ("uniform", |x| look_up(x, |share, count| share * count)),
        ("zipf", |x| look_up(x, |share, count| (count + 1.0).powf(share) - 1.0)),
        ("equal", |x| look_up(x, |_, _| 0.0)),
    ];
    let row = |(label, function)| {
        let inputs = vec![Input::shared(&[shape[2], shape[1]]), Input::shared(&shape[..2])];
        labeled(case("embedding_grad", shape, inputs, Kind::Backward(function)), label)
    };
    kinds.map(row).into()
}

fn adamw_step(shape: &[usize]) -> Vec<Case> {
    vec![case("adamw_step", shape, vec![Input::batched(shape); 2], Kind::Optimizer)]
}

fn decode_linear(shape: &[usize]) -> Vec<Case> {
    let inputs = vec![Input::batched(&shape[..2]), Input::shared(&[shape[2], shape[1]])];
    let linear: Function = |x| Affine::new(&x[1], None).row_by_row(true).apply(&x[0]);
    vec![case("decode_linear", shape, inputs, Kind::Forward(linear))]
}

fn decode_attention(shape: &[usize]) -> Vec<Case> {
    let [batch, heads, shared, length, size] = from_fn(|axis| shape[axis]);
    let cached = Input::batched(&[batch, length, shared, size]);
    let inputs = vec![Input::batched(&[batch, heads, size]), cached.clone(), cached];
    vec![case("decode_attention", shape, inputs, Kind::Paged)]
}
