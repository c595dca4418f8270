//! Gradient accumulation over the backward passes of one step.

use super::ADD_SCALED;
use super::groups::ParamGroups;
use super::parallel::{Bucket, GradReducer};
use crate::autograd::backward;
use crate::base::error::require;
use crate::tensor::Role;
use crate::{DType, Result, Tensor};

/// Weighted FP32 sums over the micro-batches of a step. Dividing by `weight` gives the means.
#[derive(Default)]
pub struct GradSums {
    /// Each parameter's gradient, still multiplied by the loss scale.
    pub gradients: Vec<Option<Tensor>>,
    pub loss: Option<Tensor>,
    /// The sum of the micro-batches' weights.
    pub weight: f64,
    /// The gradients that the lab compares with its replay. They are this rank's own, or with sharded
    /// weights the means over the ranks. They are kept only in a watched step among ranks, and
    /// otherwise the list is empty.
    pub local: Vec<Option<Tensor>>,
}

/// The gradients that have accumulated since the last step.
///
/// A micro-batch's weight multiplies its gradients and not its loss, so that the weight does not
/// move 16-bit gradients within their range.
#[derive(Default)]
pub struct GradBuffers {
    sums: GradSums,
    /// The first nonzero weight. The sums count weights in this unit, so that a step with one
    /// micro-batch needs no kernel to multiply its gradients.
    unit: f64,
    accumulation_steps: u32,
    /// Whether the passes count as one micro-batch of weight 1, so that nothing divides their sum.
    sums_losses: bool,
    /// The sum over the ranks, if there are several. It takes gradients out of `sums`.
    reducer: Option<GradReducer>,
}

/// Adds `x` times `factor` to `sum`.
fn add_to(sum: &mut Option<Tensor>, x: &Tensor, factor: f64) -> Result<()> {
    if sum.is_none() && factor == 1.0 {
        *sum = Some(x.dense(DType::F32)?);
        return Ok(());
    }
    let total = x.empty_like(DType::F32)?;
    ADD_SCALED
        .write([sum.as_ref().map_or(0.0.into(), Into::into), x.into(), factor.into()], &total)?;
    *sum = Some(total);
    Ok(())
}

impl GradBuffers {
    /// Makes empty buffers. `keeps_local` asks for [`GradSums::local`].
    pub fn new(
        parameters: usize,
        keeps_local: bool,
        sums_losses: bool,
        reducer: Option<GradReducer>,
    ) -> Self {
        let mut buffers = Self { sums_losses, reducer, ..Self::default() };
        buffers.resize(parameters);
        if keeps_local {
            buffers.sums.local = vec![None; parameters];
        }
        buffers
    }

    /// Makes room for this many parameters. A group can be added between two backward passes.
    pub fn resize(&mut self, parameters: usize) {
        self.sums.gradients.resize(parameters, None);
        self.reducer.iter_mut().for_each(|reducer| reducer.resize(parameters));
    }

    /// The number of backward passes so far.
    pub fn accumulation_steps(&self) -> u32 {
        self.accumulation_steps
    }

    /// The gradients that have not been sent to other ranks.
    pub fn gradients(&self) -> &[Option<Tensor>] {
        &self.sums.gradients
    }

    /// The weighted sum of the losses, under the weights that the user gave.
    pub fn total_loss(&self) -> Result<f64> {
        Ok(self.sums.loss.as_ref().map_or(Ok(0.0), Tensor::item)? * self.unit)
    }

    /// The sum of the weights that the user gave.
    pub fn total_weight(&self) -> f64 {
        self.sums.weight * self.unit
    }

    pub fn into_sums(self) -> GradSums {
        self.sums
    }

    /// Runs backward from `loss` times `scale`, and adds the gradients of the parameters under `weight`.
    /// If there are `buckets`, each goes to the other ranks as soon as its gradients are complete.
    pub fn accumulate(
        &mut self,
        loss: &Tensor,
        scale: &Tensor,
        weight: f64,
        groups: &ParamGroups,
        buckets: Option<Vec<Bucket>>,
    ) -> Result<()> {
        self.accumulation_steps += 1;
        // A pass that counts for nothing must still run if the other ranks need this one's shards.
        if weight == 0.0 && !groups.params().iter().any(|param| param.parameter.is_sharded()) {
            return Ok(());
        } else if self.unit == 0.0 {
            self.unit = weight;
        }
        let factor = weight / self.unit;

        let GradSums { gradients, local, .. } = &mut self.sums;
        let mut reducer = self.reducer.as_mut().filter(|_| buckets.is_some());
        reducer.as_mut().zip(buckets).into_iter().for_each(|(x, buckets)| x.begin_round(buckets));
        // Scaling the loss is the same as starting backward from the scale in place of 1.
        let seed = scale.moved(loss.device())?.copied(loss.dtype())?.reshaped(loss.shape())?;
        let mut reached = false;
        backward::run(loss, seed, &groups.leaves(), |i, gradient| {
            reached = true;
            if weight > 0.0 {
                add_to(&mut gradients[i], &gradient, factor)?;
                gradients[i] = gradients[i].take().map(|sum| sum.with_role(Role::Gradient));
                local.get_mut(i).map_or(Ok(()), |sum| add_to(sum, &gradient, factor))?;
            }
            reducer
                .as_mut()
                .map_or(Ok(()), |reducer| reducer.mark_ready(i..=i, gradients, self.unit))
        })?;
        require!(reached, "backward", "the loss depends on none of this optimizer's parameters");
        reducer.map_or(Ok(()), |reducer| reducer.mark_ready(.., gradients, self.unit))?;
        if weight == 0.0 {
            return Ok(());
        }
        self.sums.weight =
            if self.sums_losses { self.unit.recip() } else { self.sums.weight + factor };
        let loss = loss.copied(loss.dtype())?.moved(scale.device())?.reshaped(&[])?;
        add_to(&mut self.sums.loss, &loss, factor)
    }

    pub fn take_reducer(&mut self) -> GradReducer {
        self.reducer.take().expect("a step among ranks has a reducer")
    }

    /// Sends all the buckets of the round that `reducer` has begun.
    pub fn flush(&mut self, reducer: &mut GradReducer) -> Result<()> {
        reducer.mark_ready(.., &mut self.sums.gradients, self.unit)
    }
}
