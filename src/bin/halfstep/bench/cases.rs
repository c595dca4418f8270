//! One row of a benchmark: its random inputs, its exact result, and the work that is timed.

use std::cell::RefCell;
use std::rc::Rc;

use halfstep::ops::{Attention, KvCache, Paged};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Parameter, Precision, Result, Tensor, autocast};

/// What is timed.
pub type Work<'a> = Box<dyn FnOnce() -> Result<Tensor> + 'a>;
/// Does what must come before it.
pub type Prepare<'a> = Box<dyn FnMut() -> Result<Work<'a>> + 'a>;
pub type Function = fn(&[Tensor]) -> Result<Tensor>;

#[derive(Clone, Copy)]
pub enum Kind {
    Forward(Function),
    /// The gradient of the first input, given that the result's is the last input.
    Backward(Function),
    Optimizer,
    /// Attention of one new token in each sequence. The inputs are the queries, and the keys and
    /// values of all tokens.
    Paged,
}

#[derive(Clone)]
pub struct Input {
    pub shape: Vec<usize>,
    pub transposed: bool,
    pub batched: bool,
}

impl Input {
    /// An input whose entry i, along the first axis, goes into entry i of the result alone.
    pub fn batched(shape: &[usize]) -> Self {
        Self { shape: shape.into(), transposed: false, batched: true }
    }

    /// An input that every entry of the result may depend on.
    pub fn shared(shape: &[usize]) -> Self {
        Self { batched: false, ..Self::batched(shape) }
    }
}

pub struct Case {
    pub kernel: &'static str,
    pub shape: String,
    pub inputs: Vec<Input>,
    pub kind: Kind,
}

const RATE: f64 = 0.01;

impl Case {
    /// Normal values, on the CPU.
    pub fn draw(&self) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(|input| Tensor::randn(&input.shape, Device::Cpu)).collect()
    }

    /// The inputs as a training step holds them: vectors in FP32, and rows on 16-byte boundaries.
    /// Long rows that need padding start on a cache line.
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
            let unit = if len >= 1024 && len % 8 != 0 { 64 } else { 8 };
            let padded =
                x.pad(-1, [0, len.next_multiple_of(unit) - len], 0.0)?.to_device(device)?;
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
            Kind::Paged => {
                let [_, heads, size] = x[0].dims()?;
                let q = x[0].reshape(&[count, heads, 1, size])?;
                let (k, v) = (x[1].transpose(1, 2)?, x[2].transpose(1, 2)?);
                Attention::new().apply(&q, &k, &v)?.reshape(x[0].shape())
            }
            _ => self.prepare(x, Precision::FP32, &mut Vec::new())?()?(),
        }
    }

    /// `caches` starts empty, and holds the keys and values of a row that decodes.
    pub fn prepare<'a>(
        &self,
        inputs: Vec<Tensor>,
        precision: Precision,
        caches: &'a mut Vec<KvCache>,
    ) -> Result<Prepare<'a>> {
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
            Kind::Paged => {
                let pass = Rc::new(last_token(&inputs[1], &inputs[2], caches)?);
                let scale = 1.0 / (inputs[0].shape()[2] as f64).sqrt();
                Box::new(move || {
                    let (pass, q) = (pass.clone(), inputs[0].clone());
                    Ok(Box::new(move || pass.attend(0, &q, scale)))
                })
            }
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

/// Stores keys and values of `[batch, length, heads, size]`, and gives the pass of the last token.
fn last_token<'a>(k: &Tensor, v: &Tensor, caches: &'a mut Vec<KvCache>) -> Result<Paged<'a>> {
    let [batch, length, heads, size] = k.dims()?;
    caches.resize_with(batch, || KvCache::new([1, heads, size], k.dtype(), k.device()));
    let store = |pass: &mut Paged, start, count| {
        let tokens = |x: &Tensor| x.narrow(1, start, count)?.reshape(&[batch * count, heads, size]);
        pass.store(0, &tokens(k)?, &tokens(v)?)
    };
    if length > 1 {
        store(&mut Paged::new(caches.iter_mut(), length - 1)?, 0, length - 1)?;
    }
    let mut pass = Paged::new(caches, 1)?;
    store(&mut pass, length - 1, 1)?;
    Ok(pass)
}
