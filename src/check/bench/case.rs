//! One case of the benchmark: its random inputs, its exact result, and the work that is timed.

use std::cell::RefCell;
use std::rc::Rc;

use crate::ops::{Attention, KvCache, Paged};
use crate::optim::{AdamW, Optimizer};
use crate::{DType, Device, Parameter, Precision, Result, Tensor, autocast};

/// One run of a [`Case`], which is the work to time.
pub type Work<'a> = Box<dyn FnOnce() -> Result<Tensor> + 'a>;
/// Sets up the next run of a [`Case`]. Calling it is not part of the work to time.
pub type Prepare<'a> = Box<dyn FnMut() -> Result<Work<'a>> + 'a>;
pub type Function = fn(&[Tensor]) -> Result<Tensor>;

pub enum Kind {
    Forward(Function),
    /// The gradient of the function's first input. The last input is the gradient of its result.
    Backward(Function),
    Optimizer,
    /// The attention of one new token in each sequence. The inputs are the queries, and then the
    /// keys and the values of all tokens.
    Paged,
}

#[derive(Clone)]
pub struct Input {
    pub shape: Vec<usize>,
    pub transposed: bool,
    pub batched: bool,
    /// If the input is contiguous, with no padding, these are its axes from the outermost in memory.
    pub order: Option<[usize; 4]>,
}

impl Input {
    /// Makes an input whose entry i, along the first axis, affects only entry i of the result.
    pub fn batched(shape: &[usize]) -> Self {
        Self { shape: shape.into(), transposed: false, batched: true, order: None }
    }

    /// Makes an input that every entry of the result may depend on.
    pub fn shared(shape: &[usize]) -> Self {
        Self { batched: false, ..Self::batched(shape) }
    }
}

/// One kernel at one shape.
///
/// ```
/// use halfstep::check::bench::Case;
/// use halfstep::{Device, Precision};
///
/// let matmul = &Case::with_shape(&[4, 8, 2])[0];
/// let product = matmul.with_work(Precision::FP32, Device::Cpu, |mut prepare| prepare()?())?;
/// assert_eq!((matmul.kernel, product.shape()), ("matmul", &[4, 2][..]));
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Case {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The sizes joined by `x`, and any words that tell cases of the same sizes apart.
    pub shape: String,
    pub(super) inputs: Vec<Input>,
    pub(super) kind: Kind,
    /// Whether the case is one plain matmul, which TF32 changes and cuBLAS can do too.
    pub(super) is_matmul: bool,
    /// Whether Hopper has a kernel of its own for this case in 16 bits.
    pub(super) has_hopper_kernel: bool,
}

debug_with!([] Case, kernel, shape);

pub(super) fn case(kernel: &'static str, shape: &[usize], inputs: Vec<Input>, kind: Kind) -> Case {
    let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
    Case {
        kernel,
        shape: sizes.join("x"),
        inputs,
        kind,
        is_matmul: false,
        has_hopper_kernel: false,
    }
}

/// Appends a label to a case's shape.
pub(super) fn labeled(case: Case, label: &str) -> Case {
    Case { shape: format!("{} {}", case.shape, label.trim()).trim().into(), ..case }
}

const RATE: f64 = 0.01;

impl Case {
    /// Draws inputs on `device`, and calls `time` with the means to run the case again and again.
    /// This is for a harness of your own, such as criterion.
    pub fn with_work<R>(
        &self,
        precision: Precision,
        device: Device,
        time: impl FnOnce(Prepare) -> Result<R>,
    ) -> Result<R> {
        let inputs = self.place(&self.draw()?, precision, device)?;
        time(self.prepare(inputs, precision, &mut Vec::new())?)
    }

    /// Draws normally distributed inputs on the CPU.
    pub(super) fn draw(&self) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(|input| Tensor::randn(&input.shape, Device::Cpu)).collect()
    }

    /// Moves the inputs to the device as a training step holds them. Vectors are in FP32, and rows
    /// start on 16-byte boundaries. Long rows that need padding start on a cache line.
    pub(super) fn place(
        &self,
        drawn: &[Tensor],
        precision: Precision,
        device: Device,
    ) -> Result<Vec<Tensor>> {
        let place = |(x, input): (&Tensor, &Input)| {
            let wide = x.rank() == 1 || matches!(self.kind, Kind::Optimizer);
            let x = if input.transposed { x.t()? } else { x.clone() };
            let x = x.to_dtype(if wide { DType::F32 } else { precision.dtype() })?;
            if let Some(order) = input.order {
                let stored = x.view(x.layout.permute(&order)).to_contiguous()?.to_device(device)?;
                let mut back = [0, 1, 2, 3];
                back.sort_by_key(|&place| order[place]);
                return Ok(stored.view(stored.layout.permute(&back)));
            }
            let len = x.shape()[x.rank() - 1];
            let unit = if len >= 1024 && len % 8 != 0 { 64 } else { 8 };
            let padded =
                x.pad(-1, [0, len.next_multiple_of(unit) - len], 0.0)?.to_device(device)?;
            let x = padded.narrow(-1, 0, len)?;
            if input.transposed { x.t() } else { Ok(x) }
        };
        drawn.iter().zip(&self.inputs).map(place).collect()
    }

    /// Computes the first few entries of the first run's result in F64.
    pub(super) fn exact(&self, drawn: &[Tensor]) -> Result<Tensor> {
        let count = if drawn[0].rank() > 2 { 1 } else { drawn[0].shape()[0].min(16) };
        let cut = |(x, input): (&Tensor, &Input)| {
            if input.batched { x.narrow(0, 0, count)? } else { x.clone() }.to_dtype(DType::F64)
        };
        let x = drawn.iter().zip(&self.inputs).map(cut).collect::<Result<Vec<_>>>()?;
        match self.kind {
            // Adam's first step moves each weight by the learning rate, against its gradient's
            // sign.
            Kind::Optimizer => &x[0] - ((&x[1] * RATE)? / (x[1].abs()? + 1e-8)?)?,
            Kind::Paged => {
                let [_, heads, size] = x[0].dims()?;
                let q = x[0].reshape(&[count, heads, 1, size])?;
                let k = x[1].transpose(1, 2)?;
                let v = x[2].transpose(1, 2)?;
                Attention::new().apply(&q, &k, &v)?.reshape(x[0].shape())
            }
            _ => self.prepare(x, Precision::FP32, &mut Vec::new())?()?(),
        }
    }

    /// Returns the function that sets up each run. `caches` must start empty, and holds the keys
    /// and values of a case that decodes.
    pub(super) fn prepare<'a>(
        &self,
        inputs: Vec<Tensor>,
        precision: Precision,
        caches: &'a mut Vec<KvCache>,
    ) -> Result<Prepare<'a>> {
        Ok(match self.kind {
            // Only TF32 needs autocast. The inputs have their dtype already, and autocast would
            // widen a norm's result.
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
                    let pass = pass.clone();
                    let q = inputs[0].clone();
                    Ok(Box::new(move || pass.attend(0, &q, scale)))
                })
            }
            Kind::Optimizer => {
                let weight = Parameter::new(&inputs[0])?;
                let rule = AdamW::new(RATE).weight_decay(0.0);
                let optimizer = Optimizer::new([weight.clone()], rule).precision(precision);
                let optimizer = Rc::new(RefCell::new(optimizer.without_autocast()));
                Box::new(move || {
                    // This makes the weight's 16-bit copy, which the update then has to write too.
                    weight.value().to_dtype(precision.dtype())?;
                    optimizer.borrow_mut().backward(&(weight.value() * &inputs[1])?.sum(..)?)?;
                    let optimizer = optimizer.clone();
                    let weight = weight.clone();
                    Ok(Box::new(move || optimizer.borrow_mut().step().map(|_| weight.value())))
                })
            }
        })
    }
}

/// Stores keys and values of shape `[batch, length, heads, size]` in the caches, and returns the
/// pass that decodes the last token.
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
