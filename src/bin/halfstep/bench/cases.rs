//! The kernels that `halfstep bench` and `cargo bench` time, at the shapes of a GPT-2 step.

use std::cell::RefCell;
use std::rc::Rc;

use halfstep::ops::{self, Activation, Affine, Attention};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Parameter, Precision, Result, Tensor, autocast};

/// What is timed.
pub type Work = Box<dyn FnOnce() -> Result<Tensor>>;
/// Does what must come before it.
pub type Prepare = Box<dyn FnMut() -> Result<Work>>;
type Function = fn(&[Tensor]) -> Result<Tensor>;

#[derive(Clone, Copy)]
enum Kind {
    Forward(Function),
    /// The gradient of the first input, given that the result's is the last input.
    Backward(Function),
    Optimizer,
}

struct Input {
    shape: Vec<usize>,
    transposed: bool,
    /// Whether entry i of its first axis goes into entry i of the result alone.
    batched: bool,
}

pub struct Case {
    pub kernel: &'static str,
    pub shape: String,
    inputs: Vec<Input>,
    kind: Kind,
}

fn input(shape: &[usize], batched: bool) -> Input {
    Input { shape: shape.into(), transposed: false, batched }
}

fn matmul(name: &str, [m, k, n]: [usize; 3], transposed: [bool; 2]) -> Case {
    let inputs = vec![
        Input { transposed: transposed[0], ..input(&[m, k], true) },
        Input { transposed: transposed[1], ..input(&[k, n], false) },
    ];
    let kind = Kind::Forward(|x| x[0].matmul(&x[1]));
    Case { kernel: "matmul", shape: format!("{m}x{k}x{n} {name}"), inputs, kind }
}

/// The gradient of the summed cross entropy, with both of its passes.
fn cross_entropy(x: &[Tensor]) -> Result<Tensor> {
    let (logits, rows) = (x[0].tracked()?, x[0].shape()[0]);
    let targets: Vec<i64> = (0..rows).map(|row| (row * 31 % x[0].shape()[1]) as i64).collect();
    let loss = ops::cross_entropy(&logits, &Tensor::from_slice(&targets, &[rows], x[0].device())?)?;
    Ok((loss * rows as f64)?.gradients(&[&logits])?.remove(0))
}

/// With `quick`, the shapes are small enough for a simulator.
pub fn all(device: Device, quick: bool) -> Vec<Case> {
    let (squares, tokens, rows, heads, width, classes): (&[usize], _, _, _, _, _) = match device {
        _ if quick => (&[64], 32, 32, [1, 2, 32, 64], 32, 101),
        Device::Cpu => (&[1024, 2048], 256, 8192, [1, 12, 1024, 64], 768, 50257),
        _ => (&[4096, 8192], 16384, 65536, [16, 12, 1024, 64], 768, 50257),
    };
    let mut cases: Vec<_> = squares.iter().map(|&n| matmul("square", [n; 3], [false; 2])).collect();
    let layers = [("qkv", 1, 3), ("mix", 1, 1), ("up", 1, 4), ("down", 4, 1)];
    let layers =
        layers.map(|(name, inputs, outputs)| (name, tokens, inputs * width, outputs * width));
    for (name, m, k, n) in layers.into_iter().chain([("head", tokens.min(4096), width, classes)]) {
        cases.extend([
            matmul(name, [m, k, n], [false, true]),
            matmul(&format!("{name} dx"), [m, n, k], [false, false]),
            matmul(&format!("{name} dw"), [n, m, k], [true, false]),
        ]);
    }
    let mlp: Function = |x| {
        let down = Affine::new(&x[2], None).plus(&x[0]);
        ops::mlp(&x[0], &Affine::new(&x[1], None), Activation::GeluTanh, &down)
    };
    let weights = [[4 * width, width], [width, 4 * width]].map(|shape| input(&shape, false));
    let inputs = [input(&[tokens, width], true)].into_iter().chain(weights).collect();
    let shape = format!("{tokens}x{width}x{}", 4 * width);
    cases.push(Case { kernel: "fused_mlp", shape, inputs, kind: Kind::Forward(mlp) });
    let mut add = |kernel, shape: &[usize], batched: usize, vectors: usize, kind| {
        let mut inputs: Vec<_> = (0..batched).map(|_| input(shape, true)).collect();
        inputs.extend((0..vectors).map(|_| input(&shape[1..], false)));
        inputs.extend(matches!(kind, Kind::Backward(_)).then(|| input(shape, true)));
        let shape = shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        cases.push(Case { kernel, shape, inputs, kind });
    };
    let (stream, hidden) = ([rows, width], [rows / 4, 4 * width]);
    // The names, the shape, how many inputs have it, and how many are vectors.
    type Passes<'a> = ([&'static str; 2], &'a [usize], usize, usize, Function);
    let both_passes: [Passes; 5] = [
        (["attention", "attention_grad"], &heads, 3, 0, |x| {
            Attention::new().causal().apply(&x[0], &x[1], &x[2])
        }),
        (["layer_norm", "layer_norm_grad"], &stream, 1, 2, |x| {
            ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)
        }),
        (["rms_norm", "rms_norm_grad"], &stream, 1, 1, |x| ops::rms_norm(&x[0], &x[1], 1e-5)),
        (["gelu_tanh", "gelu_tanh_grad"], &hidden, 1, 0, |x| x[0].gelu_tanh()),
        (["silu", "silu_grad"], &hidden, 1, 0, |x| x[0].silu()),
    ];
    for ([forward, backward], shape, batched, vectors, function) in both_passes {
        add(forward, shape, batched, vectors, Kind::Forward(function));
        add(backward, shape, batched, vectors, Kind::Backward(function));
    }
    add("cross_entropy+grad", &[rows / 32, classes], 1, 0, Kind::Forward(cross_entropy));
    add("adamw_step", &stream, 2, 0, Kind::Optimizer);
    cases
}

const RATE: f64 = 0.01;

impl Case {
    /// Normal values, on the CPU.
    pub fn draw(&self) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(|input| Tensor::randn(&input.shape, Device::Cpu)).collect()
    }

    /// The inputs as a training step holds them: vectors in FP32, and rows on 16-byte boundaries.
    pub fn place(
        &self,
        drawn: &[Tensor],
        precision: Precision,
        device: Device,
    ) -> Result<Vec<Tensor>> {
        let place = |(x, input): (&Tensor, &Input)| {
            let wide = x.rank() == 1 || matches!(self.kind, Kind::Optimizer);
            let x = if input.transposed { x.t()? } else { x.clone() };
            let x = x.to_dtype(if wide { DType::F32 } else { precision.dtype() })?;
            let len = x.shape()[x.rank() - 1];
            let padded = x.pad(-1, [0, len.next_multiple_of(8) - len], 0.0)?.to_device(device)?;
            let x = padded.narrow(-1, 0, len)?;
            if input.transposed { x.t() } else { Ok(x) }
        };
        drawn.iter().zip(&self.inputs).map(place).collect()
    }

    /// The first `count` entries of the first run's result, from F64 arithmetic.
    #[allow(dead_code, reason = "criterion measures no errors")]
    pub fn exact(&self, drawn: &[Tensor], count: usize) -> Result<Tensor> {
        let cut = |(x, input): (&Tensor, &Input)| {
            if input.batched { x.narrow(0, 0, count)? } else { x.clone() }.to_dtype(DType::F64)
        };
        let x = drawn.iter().zip(&self.inputs).map(cut).collect::<Result<Vec<_>>>()?;
        match self.kind {
            // Adam's first step is the rate, against the gradient's sign.
            Kind::Optimizer => &x[0] - ((&x[1] * RATE)? / (x[1].abs()? + 1e-8)?)?,
            _ => self.prepare(x, Precision::FP32)?()?(),
        }
    }

    pub fn prepare(&self, inputs: Vec<Tensor>, precision: Precision) -> Result<Prepare> {
        Ok(match self.kind {
            // The inputs have their dtype already, and autocast would widen a norm's result.
            Kind::Forward(function) => Box::new(move || {
                let x = inputs.clone();
                Ok(Box::new(move || match precision {
                    Precision::TF32 => autocast(precision, || function(&x)),
                    _ => function(&x),
                }))
            }),
            Kind::Backward(function) => Box::new(move || {
                let mut x = inputs.clone();
                x[0] = x[0].tracked()?;
                let y = function(&x)?;
                Ok(Box::new(move || Ok(y.gradients_from(&x[x.len() - 1], &[&x[0]])?.remove(0))))
            }),
            Kind::Optimizer => {
                let (weight, rule) =
                    (Parameter::new(&inputs[0])?, AdamW::new(RATE).weight_decay(0.0));
                let optimizer = Optimizer::new([weight.clone()], rule).precision(precision);
                let optimizer = Rc::new(RefCell::new(optimizer));
                Box::new(move || {
                    // Once there is a 16-bit copy, the update writes it too.
                    weight.value().to_dtype(precision.dtype())?;
                    optimizer.borrow_mut().backward(&(weight.value() * &inputs[1])?.sum(..)?)?;
                    let (optimizer, weight) = (optimizer.clone(), weight.clone());
                    Ok(Box::new(move || optimizer.borrow_mut().step().map(|_| weight.value())))
                })
            }
        })
    }
}
