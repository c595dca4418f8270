//! The optimizer's part in delayed scaling: it owns the amax history, and moves it on at each step.

use std::sync::Arc;

use super::Optimizer;
use crate::tensor::round::history::AmaxHistory;
use crate::tensor::{Role, map};
use crate::{Result, Tensor, ranks};

impl Optimizer {
    /// Returns the amax history if the recipe has a delayed scale, and makes it at the first call.
    /// The lab's stand-in only borrows the history of the optimizer that it stands for.
    pub(super) fn amax_history(&self) -> Result<Option<&Arc<AmaxHistory>>> {
        let is_needed = self.precision.roundings().iter().any(|x| x.is_delayed());
        if is_needed && self.amax_history.get().is_none() && !self.is_grads_only() {
            self.precision.check()?;
            let parameters = self.groups.params().iter().map(|x| &x.parameter);
            let ids = parameters.filter(|x| x.stored().rank() > 1).map(|x| x.id());
            let mut history = AmaxHistory::new(ids, self.precision, self.device()?)?;
            history.state = history.state.with_role(Role::Optimizer);
            _ = self.amax_history.set(Arc::new(history));
        }
        Ok(self.amax_history.get())
    }

    /// Computes the next step's scales from the history, and starts a new row of it.
    pub(super) fn advance_amax_history(&self) -> Result<()> {
        let Some(history) = self.amax_history.get() else { return Ok(()) };
        // A weight that this step did not write may still have FP8 codes at the old scale.
        self.groups.params().iter().for_each(|x| drop(x.parameter.stored().take_codes()));
        let steps = history.state.shape()[0] - 1;
        let rows = |start, len| history.state.narrow(0, start, len);
        let in_use = rows(0, 1)?;
        let seen = rows(1, 1)?;
        if self.is_distributed() {
            map::copy(&largest_of_ranks(&seen)?, &seen)?;
        }
        let amax = (rows(1, steps)?.max(0)? * f64::from(self.precision.margin).exp2())?;
        // A scale stays as it was if its amax is 0 or not finite. A NaN fails both comparisons.
        let if_finite = amax.lt(f64::INFINITY)?.if_else(&amax, &in_use)?;
        let next = amax.gt(0.0)?.if_else(if_finite, &in_use)?;
        let older = rows(1, steps - 1)?.copied(seen.dtype())?;
        map::copy(&next, &in_use)?;
        map::copy(&older, &rows(2, steps - 1)?)?;
        map::copy(map::Input::Number(0.0), &seen)
    }
}

/// Takes the maximum of each amax over all ranks, so that they have the same scales and any of them
/// can write the checkpoint. The bits of a magnitude sort as it does, and they can carry a NaN.
fn largest_of_ranks(amax: &Tensor) -> Result<Tensor> {
    let own = Vec::from_iter(amax.to_vec::<f32>()?.into_iter().map(f32::to_bits));
    let all = ranks::gather(&own)?;
    let largest = |i: usize| f32::from_bits(all.iter().map(|bits| bits[i]).fold(0, u32::max));
    Tensor::from_slice(&Vec::from_iter((0..own.len()).map(largest)), amax.shape(), amax.device())
}
