//! Prepares the operands of the three products of a matmul, a linear layer or a convolution.
//!
//! | Product | Result | The sum runs over |
//! |---|---|---|
//! | forward | Y = X·Wᵀ | the columns of X and of W |
//! | dgrad | dX = G·W | the columns of G and the rows of W |
//! | wgrad | dW = Gᵀ·X | the rows of G and of X |
//!
//! Under a simulated precision, X, W and the output's gradient G arrive here unrounded. Each
//! becomes a [`Quantized`], and a product asks that for its operand by the axis that it sums over.
//! A scale must factor out of its part of the sum, so rows and blocks run along that axis, and each
//! tensor is rounded twice. With one scale for the tensor, or with square tiles, one rounded copy
//! serves both products.

use super::layout::{matrix, operand};
use super::require_same_dtype;
use crate::autograd::{Backward, Forward};
use crate::ops::Packed;
use crate::tensor::observer::Site;
pub(crate) use crate::tensor::round::SumOver;
use crate::tensor::round::{Round, hadamard};
use crate::{DType, Group, Precision, Result, Tensor};

/// X, W or G, which gives each product the values that the tensor cores would see.
#[derive(Clone)]
pub(crate) struct Quantized {
    pub values: Tensor,
    /// The rounding that `values` still need. It is `None` once they serve every product as they are.
    pending: Option<Pending>,
}

/// A rounding that depends on the product.
#[derive(Clone)]
struct Pending {
    round: Round,
    recipe: Precision,
    /// The axis that this tensor's first product sums over.
    first: SumOver,
}

impl Pending {
    /// Returns `None` for a rounding that treats each value alone, and so can be applied at once.
    fn new(round: Option<&Round>, recipe: Option<Precision>, first: SumOver) -> Option<Self> {
        let (round, recipe) = round.zip(recipe)?;
        let must_wait = round.rounding.groups().is_some() || recipe.hadamard > 0;
        must_wait.then(|| Self { round: round.clone(), recipe, first })
    }

    /// Whether both products take the same rounded values.
    fn serves_both(&self) -> bool {
        let group = self.round.rounding.group();
        !self.recipe.requantize || matches!(group, Group::Tensor | Group::Tile(_))
    }

    /// Whether the values are rounded once and kept. A Hadamard transform needs them unrounded.
    fn is_shared(&self) -> bool {
        self.serves_both() && self.recipe.hadamard == 0
    }

    /// Rounds `x` for a product that sums over `summed`.
    fn apply(&self, x: &Tensor, summed: SumOver) -> Result<Tensor> {
        if summed == self.first || self.serves_both() {
            return self.round.along(x, self.first);
        }
        self.round.redrawn().along(x, summed)
    }
}

impl Quantized {
    /// Takes X or W, which is the op's input with this index. `arrange` makes a stack of matrices of
    /// it, of which the forward product sums over the axis `summed`.
    pub fn input(
        index: usize,
        inputs: &[Tensor],
        context: &Forward,
        summed: SumOver,
        arrange: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let x = &inputs[index];
        match Pending::new(context.inputs[index].round.as_ref(), context.recipe, summed) {
            Some(pending) => Self::waiting(arrange(x)?, pending, context.site(index)),
            None => arrange(&context.factor(index, x)?).map(Self::ready),
        }
    }

    /// Takes G. `arrange` makes a stack of matrices of it, with a column for each output.
    pub fn gradient(
        grad: &Tensor,
        context: &Backward,
        arrange: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        // Only X and W can be reused, since the forward product has no G.
        let recipe = context.recipe.map(|recipe| Precision { requantize: true, ..recipe });
        match Pending::new(context.round, recipe, SumOver::Columns) {
            Some(pending) => Self::waiting(arrange(grad)?, pending, context.site()),
            None => arrange(&context.factor(grad)?).map(Self::ready),
        }
    }

    /// Returns the input with this index, from the `values` that the forward pass saved in `slot`.
    /// `summed` is the axis that the forward product summed over.
    pub fn saved(slot: usize, index: usize, context: &Backward, summed: SumOver) -> Result<Self> {
        let pending = Pending::new(context.inputs[index].round.as_ref(), context.recipe, summed);
        let pending = pending.filter(|pending| !pending.is_shared());
        Ok(Self { values: context.saved(slot)?.clone(), pending })
    }

    /// Makes the input with this index again, as [`Quantized::input`] did, from the input itself.
    /// This is for an op whose matrix is too large to save.
    pub fn again(
        index: usize,
        x: &Tensor,
        context: &Backward,
        arrange: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let input = &context.inputs[index];
        let pending = Pending::new(input.round.as_ref(), context.recipe, SumOver::Columns);
        let values = match (&pending, &input.round) {
            (None, Some(round)) => arrange(&round.along(x, SumOver::Columns)?),
            _ => arrange(x),
        };
        Ok(Self { values: values?, pending })
    }

    /// Expands a packed weight to a stack of one matrix. It was quantized when it was packed.
    pub fn unpacked(weight: &Packed, dtype: DType) -> Result<Self> {
        matrix(&weight.unpack(dtype)?, 1).map(Self::ready)
    }

    fn ready(values: Tensor) -> Self {
        Self { values, pending: None }
    }

    fn waiting(values: Tensor, pending: Pending, site: Site) -> Result<Self> {
        if !pending.round.rounding.is_exact() {
            pending.round.report_along(site, pending.first, || Ok(values.clone()))?;
        }
        if pending.is_shared() {
            return operand(&pending.apply(&values, pending.first)?).map(Self::ready);
        }
        Ok(Self { values, pending: Some(pending) })
    }

    /// The dtype in which products take these values.
    pub fn dtype(&self) -> DType {
        if self.pending.is_some() { DType::F32 } else { self.values.dtype() }
    }

    /// Fails unless this and `other` can be the factors of one product.
    pub fn require_same_dtype(&self, other: &Self) -> Result<()> {
        if self.dtype() == other.dtype() && self.dtype().is_float() {
            return Ok(());
        }
        require_same_dtype(&self.values, &other.values)
    }

    /// Applies the recipe's Hadamard transform, if it has one, for a weight's gradient. The other
    /// factor of that product must be transformed too.
    pub fn mixed(&self) -> Result<Self> {
        let Some(pending) = self.pending.as_ref().filter(|x| x.recipe.hadamard > 0) else {
            return Ok(self.clone());
        };
        let mixed = hadamard(&self.values, pending.recipe.hadamard)?;
        pending.round.redrawn().along(&mixed, SumOver::Rows).map(Self::ready)
    }

    /// Returns the left operand of a product, `[batch, m, k]`, where k is the summed axis.
    pub fn left(&self, summed: SumOver) -> Result<Tensor> {
        let values = self.along(summed)?;
        if summed == SumOver::Rows { values.t() } else { Ok(values) }
    }

    /// Returns the right operand of a product, `[batch, k, n]`, where k is the summed axis.
    pub fn right(&self, summed: SumOver) -> Result<Tensor> {
        let values = self.along(summed)?;
        if summed == SumOver::Columns { values.t() } else { Ok(values) }
    }

    fn along(&self, summed: SumOver) -> Result<Tensor> {
        match &self.pending {
            Some(pending) => pending.apply(&self.values, summed),
            None => Ok(self.values.clone()),
        }
    }

    /// Returns the G whose rows add up to the gradient of a bias. A format with groups exists only
    /// inside products, so the bias then takes `grad`, which `arrange` makes a matrix of.
    pub fn for_bias(
        &self,
        grad: &Tensor,
        context: &Backward,
        arrange: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let has_groups = context.round.is_some_and(|round| round.rounding.groups().is_some());
        if has_groups { arrange(grad) } else { Ok(self.values.clone()) }
    }
}

/// Merges the leading axes into the rows of one matrix, and lays that out for the kernels, so that
/// its two products share any copy.
pub(super) fn flattened(x: &Tensor) -> Result<Tensor> {
    operand(&matrix(x, x.rank() - 1)?)
}
