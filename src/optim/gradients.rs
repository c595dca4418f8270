//! The gradients of the backward passes since the last step.

use super::round::Round;
use crate::autograd::{Node, backward};
use crate::base::error::require;
use crate::tensor::Role;
use crate::tensor::map::{Function, function};
use crate::{DType, Result, Tensor};

pub(super) static ADD_SCALED: Function<3> =
    function!("add_scaled", |sum, x, factor| sum + x * factor);

/// Weighted FP32 sums over micro-batches. Weights are applied here, not to the loss, so that they
/// do not move 16-bit gradients within their range.
pub(super) struct Sums {
    /// One per parameter, still multiplied by the loss scale.
    pub gradients: Vec<Option<Tensor>>,
    pub loss: Option<Tensor>,
    /// The first weight. The others count in this unit, so that one micro-batch costs no pass.
    pub unit: f64,
    /// The sum of the weights.
    pub batches: f64,
    pub passes: u32,
    /// The sum over the ranks, once it has begun. It takes the gradients away.
    pub round: Option<Round>,
    /// So a watched step keeps them here too, to hold against this rank's replay. Otherwise it is empty.
    pub watched: Vec<Option<Tensor>>,
}

fn accumulate(sum: &mut Option<Tensor>, x: &Tensor, factor: f64) -> Result<()> {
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

impl Sums {
    pub fn new(parameters: usize, is_watched: bool) -> Self {
        let gradients = vec![None; parameters];
        let watched = if is_watched { gradients.clone() } else { Vec::new() };
        Self { gradients, loss: None, unit: 0.0, batches: 0.0, passes: 0, round: None, watched }
    }

    /// Runs backward from `loss`, times `scale`, to `leaves` alone. With a `round`, each gradient joins it when it is whole.
    pub fn add(
        &mut self,
        loss: &Tensor,
        scale: &Tensor,
        weight: f64,
        leaves: &[&Node],
        mut round: Option<Round>,
    ) -> Result<()> {
        self.passes += 1;
        if weight == 0.0 {
            return Ok(());
        } else if self.unit == 0.0 {
            self.unit = weight;
        }
        let factor = weight / self.unit;

        let seed = scale.moved(loss.device())?.copied(loss.dtype())?.reshaped(loss.shape())?;
        let mut reached = false;
        backward::run(loss, seed, leaves, |i, gradient| {
            reached = true;
            accumulate(&mut self.gradients[i], &gradient, factor)?;
            self.gradients[i] = self.gradients[i].take().map(|sum| sum.with_role(Role::Gradient));
            self.watched.get_mut(i).map_or(Ok(()), |sum| accumulate(sum, &gradient, factor))?;
            let Some(round) = &mut round else { return Ok(()) };
            round.is_final[i] = true;
            round.send(&mut self.gradients, self.unit, false)
        })?;
        require!(reached, "backward", "the loss depends on none of this optimizer's parameters");
        if let Some(round) = round {
            self.round.insert(round).send(&mut self.gradients, self.unit, true)?;
        }
        self.batches += factor;
        let loss = loss.copied(loss.dtype())?.moved(scale.device())?.reshaped(&[])?;
        accumulate(&mut self.loss, &loss, factor)
    }
}
