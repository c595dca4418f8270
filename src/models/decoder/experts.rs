//! A mixture of experts, which is an MLP in which a router sends each token to a few of many experts.
//!
//! The gate, up and down projections are each one [`Projection`] that holds all experts' matrices as
//! a stack. So the number of launches does not depend on the number of experts, not even in the
//! optimizer, and an expert without tokens has a gradient of zero like any other part of a weight.

use super::projection::{Adapter, Matrix};
use super::spec::RouterSpec;
use super::{Builder, ForwardMode, Projection};
use crate::autograd::Cast;
use crate::models::hf::stacks::expert_name;
use crate::ops::{self, Activation, Groups, Stack};
use crate::tensor::Context;
use crate::{DType, Precision, Result, Tensor, autocast};

/// The layer that chooses each token's experts.
#[derive(Clone, Debug)]
pub struct Router {
    spec: RouterSpec,
    pub layer: Projection,
}

impl Router {
    /// Builds the router. `parent` is the start of its path, with the dot that follows.
    pub fn new(spec: RouterSpec, parent: &str, builder: &mut Builder) -> Result<Self> {
        Ok(Self { spec, layer: builder.linear(parent, spec.layer)? })
    }

    /// Computes the mixture of the experts' MLPs for the normalized stream `x`, plus any `residual`.
    pub fn mix(
        &self,
        [gate, up, down]: [&Projection; 3],
        activation: Activation,
        x: &Tensor,
        residual: Option<&Tensor>,
        mode: &ForwardMode,
    ) -> Result<Tensor> {
        let shape = x.shape();
        let [batch, length, width] = x.dims()?;
        let as_rows = |x: &Tensor| x.reshape(&[batch * length, width]);
        let zeros = || Tensor::zeros(shape, x.dtype().wide(), x.device());
        let residual = as_rows(&residual.cloned().map_or_else(zeros, Ok)?)?;
        let x = as_rows(x)?;
        let routes = self.route(&x, mode)?;

        // The router took `x` in FP32. It is rounded for the experts before its rows are repeated.
        let context = Context::current();
        let is_kept = gate.takes_fp32(&context) || up.takes_fp32(&context);
        let x = if is_kept { x } else { x.to_dtype(context.dtype(Cast::Autocast, x.dtype()))? };
        let x = x.index_select(0, &routes.tokens)?;
        routes.report_inputs(&[gate, up], &x, mode)?;
        let gated = gate.forward_grouped(&x, &routes.groups)?;
        let hidden = activation.gate(&gated, &up.forward_grouped(&x, &routes.groups)?)?;
        // The last projection is linear, so the weights can go on its input, which is the narrower side.
        let hidden = (hidden * &routes.weights)?;
        routes.report_inputs(&[down], &hidden, mode)?;
        let outputs = down.forward_grouped(&hidden, &routes.groups)?;

        let mixture = down.scope(|| match routes.groups {
            Groups::Ends(_) => residual.index_add(0, &routes.tokens, &outputs),
            // The order of a sum on a GPU depends on its shape, and so would depend on the other prompts.
            Groups::RowByRow(_) => {
                let outputs = outputs.reshape(&[batch * length, self.spec.chosen, width])?;
                (0..self.spec.chosen).try_fold(residual, |sum, i| sum + outputs.select(1, i)?)
            }
        });
        mixture?.reshape(shape)
    }

    /// Chooses the experts of each row of `x`, without reading anything back from the device.
    fn route(&self, x: &Tensor, mode: &ForwardMode) -> Result<Routes> {
        let RouterSpec { layer, chosen, normalizes } = self.spec;
        let count = x.shape()[0];
        let device = x.device();
        let logits = autocast(Precision::FP32, || self.layer.forward(x, None, mode))?;
        let [weights, experts] = if normalizes {
            // The softmax of the best logits is their share of the softmax of all, divided by its sum.
            let [best, experts] = logits.topk(chosen, 1)?;
            [best.softmax(1)?, experts]
        } else {
            logits.softmax(1)?.topk(chosen, 1)?
        };
        let weights = weights.reshape(&[count * chosen, 1])?;
        let experts = experts.flatten(0)?;
        let tokens = Tensor::arange(0..count as i64, device)?.unsqueeze(1)?;
        let tokens = tokens.broadcast_to(&[count, chosen])?.flatten(0)?.known_below(count);
        if let ForwardMode::Decode(_) = mode {
            return Ok(Routes { tokens, weights, groups: Groups::RowByRow(experts) });
        }
        // A GPU sorts 32-bit integers in half as many passes.
        let order = experts.to_dtype(DType::I32)?.argsort(0)?;
        let numbers = Tensor::arange(0..layer.outputs as i64, device)?.unsqueeze(1)?;
        Ok(Routes {
            tokens: tokens.index_select(0, &order)?,
            weights: weights.index_select(0, &order)?,
            groups: Groups::Ends(experts.le(numbers)?.sum(1)?),
        })
    }
}

/// The rows that the experts compute. There is one for each token and each expert that it chose.
struct Routes {
    /// Each row's token.
    tokens: Tensor,
    /// The weight of each row in its token's mixture, as `[rows, 1]`.
    weights: Tensor,
    /// Each row's expert.
    groups: Groups,
}

impl Routes {
    /// In a pass that calibrates, reports each expert's rows of `x` as its input in each of `layers`.
    fn report_inputs(&self, layers: &[&Projection], x: &Tensor, mode: &ForwardMode) -> Result<()> {
        let (ForwardMode::Calibrate(hook), Groups::Ends(ends)) = (mode, &self.groups) else {
            return Ok(());
        };
        let mut start = 0;
        for (expert, end) in ends.to_vec::<i64>()?.into_iter().enumerate() {
            let rows = x.narrow(0, start, end as usize - start)?;
            start = end as usize;
            for layer in layers.iter().filter(|_| !rows.is_empty()) {
                hook(&expert_name(&layer.path, expert), &rows)?;
            }
        }
        Ok(())
    }
}

impl Projection {
    /// Applies each expert's matrix in this stack, and its adapter, to that expert's rows of `x`.
    fn forward_grouped(&self, x: &Tensor, groups: &Groups) -> Result<Tensor> {
        let run = |x: &Tensor, stack: Stack, residual: Option<&Tensor>| {
            self.part().run(|| ops::grouped_linear(x, &stack, groups, residual))
        };
        let update = |adapter: &Adapter| {
            let low_rank = adapter.low_rank(x, |a, x| run(x, Stack::Dense(a), None))?;
            run(&low_rank, Stack::Dense(adapter.b.value()), None)
        };
        let stack = match &self.matrix {
            Matrix::Dense(weight) => Stack::Dense(weight.value()),
            Matrix::Packed(packed) => Stack::Packed(packed.value()?, self.spec.matrices()),
        };
        run(x, stack, self.adapter.as_ref().map(update).transpose()?.as_ref())
    }
}
