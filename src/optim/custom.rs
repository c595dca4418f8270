//! Running custom rules before anything moves, so that one which fails leaves no half of a step.

use std::collections::HashMap;

use super::rule::Kind;
use super::step::Entry;
use super::{Optimizer, Update};
use crate::base::error::require;
use crate::tensor::Role;
use crate::{Result, Tensor};

/// What a custom rule has made of one parameter.
pub(super) struct Proposal {
    pub weight: Tensor,
    pub state: Vec<Tensor>,
}

impl Optimizer {
    /// Runs the custom rules for a step that has been decided on. `places` numbers the slots of
    /// `entries`, and the result has their proposals under those numbers. A skipped step has none.
    pub(super) fn propose(
        &mut self,
        places: &[usize],
        entries: &[Entry],
    ) -> Result<HashMap<usize, Proposal>> {
        let mut proposals = HashMap::new();
        if !self.has_custom_rule() {
            return Ok(proposals);
        }
        let (decision, rates) = (self.read_state()?, self.rates()?);
        for (&place, entry) in places.iter().zip(entries).filter(|_| decision.skipped == 0) {
            let slot = &mut self.slots[place];
            let Kind::Custom(rule) = &self.rules[slot.group].kind else { continue };
            slot.prepare(None)?;
            let old = &slot.parameter.value().detach();
            let grad = &((&entry.grad / decision.used_scale)? * decision.factor)?;
            let (lr, count) = (rates[slot.group], slot.updates + 1);
            let mut state = slot.state.clone();
            let weight = rule(Update { weight: old, grad, state: &mut state, lr, count })?;
            require!(
                weight.shape() == old.shape(),
                "step",
                "the custom rule's result {weight:?} does not fit the parameter {old:?}"
            );
            let state = state.into_iter().map(|x| x.with_role(Role::Optimizer)).collect();
            proposals.insert(place, Proposal { weight, state });
        }
        // These wait for the device, so they come after all the rules have been queued.
        for place in places {
            let Some(Proposal { weight, state }) = proposals.get(place) else { continue };
            let has_nan = |x: &Tensor| Ok::<_, crate::Error>(x.ne(x)?.sum(..)?.item()? > 0.0);
            // Zero times an infinity is NaN.
            let mut is_bad = has_nan(&(weight * 0)?)?;
            for tensor in state {
                is_bad = is_bad || has_nan(tensor)?;
            }
            require!(
                !is_bad,
                "step",
                "the custom rule gave a value that is not finite for {:?}, so no parameter was updated",
                self.slots[*place].parameter
            );
        }
        Ok(proposals)
    }
}
