//! Linear layers, with the bias, an activation or a residual in the matmul's epilogue.

use std::sync::Arc;

use parking_lot::Mutex;

use super::product::{Product, Then, matrix, operand};
use super::{gradient, require_alike, require_weight};
use crate::autograd::{self, Backward, Cast, Forward, GradientUse, Gradients, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::ops::{Activation, Packed, matvec};
use crate::{DType, Result, Tensor};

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
#[must_use]
pub struct Affine {
    /// The scales of a packed one, which stand for it in the graph.
    weight: Tensor,
    packed: Option<Packed>,
    bias: Option<Tensor>,
    residual: Option<Tensor>,
    row_by_row: bool,
}

/// x·`weight`ᵀ + `bias`, as [`Affine::new`] takes them.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Affine::new(weight, bias).apply(x)
}

/// `down` of the activation of `up` of `x`. In both passes the activation is part of a matmul.
pub fn mlp(x: &Tensor, up: &Affine, activation: Activation, down: &Affine) -> Result<Tensor> {
    require!(up.residual.is_none(), "mlp", "only the second layer can add a residual");
    if up.row_by_row || down.row_by_row {
        return down.apply(&activation.apply(&up.apply(x)?)?);
    }
    let slopes = Arc::default();
    let hidden = up.run(x, Place::Before(activation, Arc::clone(&slopes)), None)?;
    let slopes = slopes.lock().take();
    down.run(&hidden, Place::After, slopes.as_ref())
}

impl Affine {
    /// For a `weight` of `[outputs, inputs]` and a `bias` of `[outputs]`.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Self {
        let (weight, bias) = (weight.clone(), bias.cloned());
        Self { weight, packed: None, bias, residual: None, row_by_row: false }
    }

    /// For a packed weight. Each pass unpacks it into the dtype of the input, and keeps no copy.
    pub fn packed(weight: &Packed, bias: Option<&Tensor>) -> Self {
        Self { packed: Some(weight.clone()), ..Self::new(weight.scales(), bias) }
    }

    /// Whether to use the matrix-vector kernel, which is faster for up to about 16 rows on the CPU
    /// and 32 on a GPU, and reads a packed weight as it is. No bit of a row's result then depends on
    /// the other rows.
    pub fn row_by_row(self, row_by_row: bool) -> Self {
        Self { row_by_row, ..self }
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
        let Self { weight, packed, bias, residual, row_by_row } = self;
        match packed.as_ref().map(Packed::shape) {
            Some(shape) => require!(
                x.shape().last() == shape.last() && x.dtype().is_float(),
                NAME,
                "the input {x:?} does not fit a packed weight of {shape:?}"
            ),
            None => require_weight(NAME, x, weight)?,
        }
        let inputs: Vec<_> =
            [x, weight].into_iter().chain(bias).chain(residual).chain(slopes).collect();
        let (bias, residual) =
            (bias.as_ref().map(|_| 2), residual.as_ref().map(|_| 2 + usize::from(bias.is_some())));
        let (packed, row_by_row) = (packed.clone(), *row_by_row);
        autograd::apply(Linear { bias, residual, place, packed, row_by_row }, &inputs)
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
    packed: Option<Packed>,
    row_by_row: bool,
}

impl Linear {
    /// A packed weight as the matmul takes it.
    fn unpacked(&self, dtype: DType) -> Option<Result<Tensor>> {
        self.packed.as_ref().map(|packed| matrix(&packed.unpack(dtype)?, 1))
    }
}

impl Op for Linear {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, input: usize) -> Cast {
        match input {
            1 if self.packed.is_some() => Cast::Keep,
            0 | 1 => Cast::Autocast,
            _ if Some(input) == self.bias => Cast::Widen,
            _ => Cast::Keep,
        }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (x, weight) = (&inputs[0], &inputs[1]);
        require_alike(x, if self.packed.is_some() { x } else { weight })?;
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
        let dtype = residual.as_ref().unwrap_or(x).dtype();
        let is_dense = self.packed.is_none();
        let column_sums = self.bias.is_some_and(|bias| context.tracks(bias));
        context.gradient_use = GradientUse { dtype: Some(x.dtype()), column_sums };
        if self.row_by_row {
            let x = &matrix(x, last)?;
            context.save_for(1, x);
            context.save_if(is_dense && context.tracks(0), &matrix(weight, 1)?);
            let (weight, terms) =
                ((weight, self.packed.as_ref()), [bias.as_ref(), residual.as_ref()]);
            return matvec::product(x, weight, terms, dtype)?.reshaped(&shape);
        }
        let b = &self.unpacked(x.dtype()).unwrap_or_else(|| operand(&matrix(weight, 1)?))?;
        let a = &operand(&matrix(x, last)?)?;
        context.save_for(1, a);
        context.save_if(is_dense && context.tracks(0), b);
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
        Product::of(a, &b.t()?).plus(bias.as_ref()).then(then).to(dtype)?.reshaped(&shape)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let last = grad.rank() - 1;
        let rounded = &operand(&matrix(&context.factor(grad)?, last)?)?;
        let weight = || self.unpacked(rounded.dtype()).unwrap_or_else(|| context.saved(1).cloned());
        let mut gradients = vec![
            context.gradient(0, |x| match self.place {
                Place::After => {
                    // Either layer may be kept in FP32.
                    let slopes = context.saved(2)?;
                    let slopes = slopes.cast(slopes.dtype().promote(rounded.dtype()))?;
                    let slopes = matrix(&slopes, last)?.aligned()?;
                    let for_bias = x.gradient_use().column_sums;
                    Product::of(rounded, &weight()?).times(&slopes, for_bias)?.reshaped(&x.shape)
                }
                _ => gradient(rounded, &weight()?, x, context.take_earlier(0)),
            })?,
            context.gradient(1, |weight| {
                gradient(&rounded.t()?, context.saved(0)?, weight, context.take_earlier(1))
            })?,
        ];
        // The caller sums the bias's gradient over its rows.
        let rows = rounded.column_sums().unwrap_or_else(|| rounded.clone());
        gradients.extend(self.bias.map(|_| Some(rows)));
        gradients.extend(self.residual.map(|_| Some(grad.clone())));
        Ok(gradients)
    }
}
