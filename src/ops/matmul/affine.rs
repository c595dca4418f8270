//! Linear layers, with the bias, an activation or a residual in the matmul's epilogue.

use std::sync::Arc;

use parking_lot::Mutex;

use super::product::{Product, Then, matrix, operand};
use super::{gradient, require_alike, require_weight};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::error::require;
use crate::ops::Activation;
use crate::shape::Dims;
use crate::{Result, Tensor};

const NAME: &str = "linear";

/// x·weightᵀ + bias + residual, in one kernel that rounds once.
///
/// ```
/// use halfstep::ops::{self, Activation};
/// use halfstep::{Device, Tensor, nn::Linear};
///
/// let (up, down) = (Linear::new(8, 32, Device::Cpu)?, Linear::new(32, 8, Device::Cpu)?);
/// let x = Tensor::randn(&[4, 8], Device::Cpu)?;
/// // x + down(gelu(up(x))), in two kernels.
/// let y = ops::mlp(&x, &up.affine(), Activation::Gelu, &down.affine().plus(&x))?;
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Affine {
    weight: Tensor,
    bias: Option<Tensor>,
    residual: Option<Tensor>,
}

/// x·`weight`ᵀ + `bias`, as [`Affine::new`] takes them.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Affine::new(weight, bias).apply(x)
}

/// `down` of the activation of `up` of `x`. In both passes the activation is part of a matmul.
pub fn mlp(x: &Tensor, up: &Affine, activation: Activation, down: &Affine) -> Result<Tensor> {
    require!(up.residual.is_none(), "mlp", "only the second layer can add a residual");
    let slopes = Arc::default();
    let hidden = up.run(x, Place::Before(activation, Arc::clone(&slopes)), None)?;
    let slopes = slopes.lock().take();
    down.run(&hidden, Place::After, slopes.as_ref())
}

impl Affine {
    /// For a `weight` of `[outputs, inputs]` and a `bias` of `[outputs]`.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Self {
        Self { weight: weight.clone(), bias: bias.cloned(), residual: None }
    }

    /// Also adds `residual`, which has the result's shape. The result has the wider of their dtypes.
    pub fn plus(self, residual: &Tensor) -> Self {
        Self { residual: Some(residual.clone()), ..self }
    }

    /// From `[…, inputs]` to `[…, outputs]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, Place::Alone, None)
    }

    fn run(&self, x: &Tensor, place: Place, slopes: Option<&Tensor>) -> Result<Tensor> {
        let Self { weight, bias, residual } = self;
        require_weight(NAME, x, weight)?;
        let inputs: Vec<_> =
            [x, weight].into_iter().chain(bias).chain(residual).chain(slopes).collect();
        let (bias, residual) =
            (bias.as_ref().map(|_| 2), residual.as_ref().map(|_| 2 + usize::from(bias.is_some())));
        autograd::apply(Linear { bias, residual, place }, &inputs)
    }
}

/// Where a layer stands to an activation.
enum Place {
    Alone,
    /// Its result is activated, and it leaves the slopes here. It takes its gradient with them
    /// applied already.
    Before(Activation, Arc<Mutex<Option<Tensor>>>),
    /// Its last input is those slopes, which it applies to the gradient of its first.
    After,
}

/// The inputs are x and the weight, and then those whose numbers these are.
struct Linear {
    bias: Option<usize>,
    residual: Option<usize>,
    place: Place,
}

impl Op for Linear {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, input: usize) -> Cast {
        match input {
            0 | 1 => Cast::Autocast,
            _ if Some(input) == self.bias => Cast::Widen,
            _ => Cast::Keep,
        }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (x, weight) = (&inputs[0], &inputs[1]);
        require_alike(x, weight)?;
        let (last, outputs, wide) = (x.rank() - 1, weight.shape()[0], x.dtype().wide());
        let shape: Dims = x.shape()[..last].iter().copied().chain([outputs]).collect();
        let bias = self.bias.map(|i| &inputs[i]).map(|bias| {
            let fits = bias.shape() == [outputs] && bias.dtype() == wide;
            require!(fits, NAME, "the bias {bias:?} does not fit the weight {weight:?}");
            bias.dense(wide)
        });
        let residual = self.residual.map(|i| &inputs[i]).map(|residual| {
            let fits = *residual.shape() == *shape && residual.dtype().wide() == wide;
            require!(
                fits,
                NAME,
                "the residual {residual:?} does not fit {shape:?} of {}",
                x.dtype()
            );
            matrix(&residual.cast(residual.dtype().promote(x.dtype()))?, last)?.aligned()
        });
        let (bias, residual) = (bias.transpose()?, residual.transpose()?);
        let (a, b) = (&operand(&matrix(x, last)?)?, &operand(&matrix(weight, 1)?)?);
        context.save_for(1, a);
        context.save_for(0, b);
        let after = matches!(self.place, Place::After);
        context.save_if(after && context.tracks(0), &inputs[inputs.len() - 1]);

        let then = match &self.place {
            Place::Before(activation, kept) => {
                let slopes =
                    Tensor::empty_aligned(&[1, a.shape()[1], outputs], x.dtype(), x.device())?;
                // A second run is the watcher's.
                kept.lock().get_or_insert(slopes.reshaped(&shape)?);
                Some((*activation, slopes))
            }
            _ => None,
        };
        let then = then
            .as_ref()
            .map_or(Then::add(residual.as_ref()), |(kind, to)| Then::Activate(*kind, to));
        let dtype = residual.as_ref().unwrap_or(x).dtype();
        Product::of(a, &b.t()?).plus(bias.as_ref()).then(then).to(dtype)?.reshaped(&shape)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let last = grad.rank() - 1;

        let rounded = &operand(&matrix(&context.factor(grad)?, last)?)?;
        let mut gradients = vec![
            context.gradient(0, |x| match self.place {
                Place::After => {
                    // Either layer may be kept in FP32.
                    let slopes = context.saved(2)?;
                    let slopes = slopes.cast(slopes.dtype().promote(rounded.dtype()))?;
                    let slopes = matrix(&slopes, last)?.aligned()?;
                    let product = Product::of(rounded, context.saved(1)?);
                    product.then(Then::Times(&slopes)).to(slopes.dtype())?.reshaped(&x.shape)
                }
                _ => gradient(rounded, context.saved(1)?, x, context.take_earlier(0)),
            })?,
            context.gradient(1, |weight| {
                gradient(&rounded.t()?, context.saved(0)?, weight, context.take_earlier(1))
            })?,
        ];
        gradients.extend(self.bias.map(|_| Some(rounded.clone())));
        gradients.extend(self.residual.map(|_| Some(grad.clone())));
        Ok(gradients)
    }
}
