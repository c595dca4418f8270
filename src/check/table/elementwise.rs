//! Cases of elementwise ops.

use std::cell::LazyCell;

use ndarray::{Zip, arr0};

use super::{Array, Case, drawn, reference};
use crate::{DType, Device, Result, Tensor, ops};

/// Makes a case whose formula reads the same on tensors as on the reference's arrays.
macro_rules! formula {
    ($label:expr, $shapes:expr, $formula:expr) => {
        Case::new($label, $shapes, $formula, $formula)
    };
}

pub fn arithmetic() -> Vec<Case> {
    let pairs: [[&[usize]; 2]; 4] =
        [[&[], &[]], [&[9, 1031], &[9, 1031]], [&[2, 5, 12], &[12]], [&[3, 1, 5], &[4, 1]]];
    let mut cases = Vec::new();
    for shapes in &pairs {
        let operators = [
            formula!("+", shapes, |x| &x[0] + &x[1]),
            formula!("-", shapes, |x| &x[0] - &x[1]),
            formula!("*", shapes, |x| &x[0] * &x[1]),
            formula!("/", shapes, |x| &x[0] / &x[1]),
        ];
        cases.extend(operators.map(|case| case.terms(15)));
    }
    let shape: &[&[usize]] = &[&[3, 7]];
    let with_numbers = [
        formula!("x + 0.3", shape, |x| &x[0] + 0.3),
        formula!("0.3 - x", shape, |x| 0.3 - &x[0]),
        Case::new("x * 3", shape, |x| &x[0] * 3, |x| &x[0] * 3.0),
        Case::new("x / 3", shape, |x| &x[0] / 3, |x| &x[0] / 3.0),
        formula!("3 / x", shape, |x| 3.0 / &x[0]),
        formula!("-x", shape, |x| -&x[0]),
    ];
    cases.into_iter().chain(with_numbers.map(Case::same_bits)).collect()
}

pub fn dropout(shape: &'static [usize]) -> Case {
    let factors =
        LazyCell::new(|| drawn(|| Tensor::ones(shape, DType::F64, Device::Cpu)?.dropout(0.3)));
    Case::new("0.3", &[shape], |x| x[0].dropout(0.3), move |x| &x[0] * &*factors).same_bits()
}

type Unary = fn(&Tensor) -> Result<Tensor>;
type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Makes the case of a unary op on inputs that are multiplied by `by`. That must be a power of two,
/// so that the product is exact.
fn unary(name: &str, run: Unary, reference: fn(f64) -> f64, by: f64) -> Case {
    Case::new(
        format!("{name} of {by}x"),
        &[&[5, 207]],
        move |x| run(&(&x[0] * by)?),
        move |x| (&x[0] * by).mapv(reference),
    )
}

fn pairwise(x: &[Array], each: fn(f64, f64) -> f64) -> Array {
    Zip::from(&x[0]).and_broadcast(&x[1]).map_collect(|&a, &b| each(a, b))
}

fn binary(name: &str, run: Binary, each: fn(f64, f64) -> f64) -> Case {
    Case::new(name, &[&[3, 37], &[37]], move |x| run(&x[0], &x[1]), move |x| pairwise(x, each))
        .terms(3)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn functions() -> Vec<Case> {
    let one = |name, run, reference| unary(name, run, reference, 2.0);
    vec![
        one("abs", Tensor::abs, f64::abs),
        one("exp", Tensor::exp, f64::exp),
        one("log", |x| x.abs()?.log(), |x| x.abs().ln()),
        one("sqrt", |x| x.abs()?.sqrt(), |x| x.abs().sqrt()),
        one("sin", Tensor::sin, f64::sin),
        one("cos", Tensor::cos, f64::cos),
        one("pow 3", |x| x.pow(3), |x| x.powi(3)),
        one("pow -0.5", |x| x.abs()?.pow(-0.5), |x| x.abs().powf(-0.5)),
        one("clamp", |x| x.clamp(-1.5, 2.5), |x| x.clamp(-1.5, 2.5)),
        one("if_else", |x| x.gt(1)?.if_else(x, 0.5), |x| if x > 1.0 { x } else { 0.5 }),
        binary("pow", |a, b| a.abs()?.pow(b), |a, b| a.abs().powf(b)),
        binary("maximum", |a, b| a.maximum(b), f64::max),
        binary("minimum", |a, b| a.minimum(b), f64::min),
        binary("if_else", |a, b| b.le(0)?.if_else(a, b), |a, b| if b <= 0.0 { a } else { b }),
    ]
}

pub fn activations() -> Vec<Case> {
    let both = |name, run, reference| [0.5, 4.0].map(|by| unary(name, run, reference, by));
    let table = [
        both("relu", Tensor::relu, |x| x.max(0.0)),
        both("leaky_relu", |x| x.leaky_relu(0.2), |x| x.max(0.2 * x)),
        both("tanh", Tensor::tanh, f64::tanh),
        both("sigmoid", Tensor::sigmoid, sigmoid),
        both("silu", Tensor::silu, |x| x * sigmoid(x)),
        both("gelu", Tensor::gelu, reference::gelu),
        both("gelu_tanh", Tensor::gelu_tanh, reference::gelu_tanh),
    ];
    let geglu = |gate: &Tensor, up: &Tensor| ops::Activation::GeluTanh.gate(gate, up);
    let gates = [
        binary("swiglu", ops::swiglu, |gate, up| gate * sigmoid(gate) * up),
        binary("geglu", geglu, |gate, up| reference::gelu_tanh(gate) * up),
        // With operands of one shape in whole packs, one kernel computes both gradients.
        Case::new(
            "swiglu, joint",
            &[&[9, 1028], &[9, 1028]],
            |x| ops::swiglu(&x[0], &x[1]),
            |x| &x[0] * x[0].mapv(sigmoid) * &x[1],
        ),
        Case::new(
            "geglu, joint",
            &[&[9, 1028], &[9, 1028]],
            move |x| geglu(&x[0], &x[1]),
            |x| x[0].mapv(reference::gelu_tanh) * &x[1],
        ),
    ];
    table.into_iter().flatten().chain(gates).collect()
}

pub fn losses() -> Vec<Case> {
    let case = |name, run: Binary, each: fn(f64, f64) -> f64| {
        Case::new(
            name,
            &[&[3, 11], &[3, 11]],
            move |x| run(&x[0], &x[1]),
            move |x| arr0(pairwise(x, each).sum() / 33.0).into_dyn(),
        )
        .terms(33)
    };
    vec![
        case("mse", ops::mse_loss, |x, y| (x - y).powi(2)),
        case("l1", ops::l1_loss, |x, y| (x - y).abs()),
        case(
            "huber",
            |x, y| ops::huber_loss(x, y, 1.5),
            |x, y| match (x - y).abs() {
                near @ ..1.5 => near * near / 2.0,
                far => 1.5 * (far - 0.75),
            },
        ),
        case("bce", ops::bce_with_logits, |x, y| {
            -y * sigmoid(x).ln() - (1.0 - y) * sigmoid(-x).ln()
        }),
    ]
}
