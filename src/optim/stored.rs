//! An optimizer in a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::bucket::{piece_len, piece_of, whole_of};
use super::slot::Slot;
use super::step::State;
use super::{MOST_SKIPS, Optimizer};
use crate::base::error::require;
use crate::checkpoint::contents::{
    Commit, Reader, Snapshot, Stored, Values, Writer, from_json, require_same, to_json,
};
use crate::tensor::Role;
use crate::tensor::random::RoundingRng;
use crate::{Device, Error, Parameter, Result, Tensor, ranks};

#[derive(Serialize, Deserialize)]
struct Saved {
    settings: BTreeMap<String, String>,
    /// Each group's full rate, which a script may have changed.
    rates: Vec<f64>,
    /// The loss scale, the steps since it changed, and the updates. There are none before a step.
    counts: Option<(f32, u32, u32)>,
    skips_in_a_row: u32,
    dice: RoundingRng,
    /// The backward passes of the last step among ranks.
    #[serde(default)]
    passes: u32,
    /// The paths of the parameters that stay in FP32. Some checkpoints have only their count.
    #[serde(default)]
    kept: Option<BTreeSet<String>>,
    parameters: Vec<SavedSlot>,
}

#[derive(Serialize, Deserialize)]
struct SavedSlot {
    path: String,
    group: usize,
    updates: u32,
    /// Names of tensors.
    state: Vec<String>,
    carry: Option<String>,
}

fn paths(slots: &[Slot], model: &[(String, Parameter)]) -> Result<Vec<String>> {
    let known: BTreeMap<_, _> = model.iter().map(|(path, x)| (x.id(), path)).collect();
    let path = |Slot { parameter, .. }: &Slot| {
        let why = || format!("an optimizer has {parameter:?}, which is not in the model");
        let path = known.get(&parameter.id()).ok_or_else(|| Error::op("checkpoint", why()))?;
        Ok(path.to_string())
    };
    slots.iter().map(path).collect()
}

impl Optimizer {
    /// Those that a resumed run must share, as far as an optimizer can tell them.
    pub(super) fn settings(&self) -> BTreeMap<String, String> {
        let kept = self.slots.iter().filter(|slot| self.is_kept(slot));
        let own = [
            ("precision", self.recipe().to_string()),
            ("clip norm", self.clip_norm.to_string()),
            ("count of parameters kept in FP32", kept.count().to_string()),
        ];
        let rules = self.rules.iter().enumerate().map(|(i, rule)| {
            let kind = rule.fused().map_or("custom".into(), |x| {
                format!("{} moments, betas {:?}, epsilon {:e}", x.moments, x.betas, x.epsilon)
            });
            (format!("the rule of group {i}"), format!("{kind}, decay {}", rule.weight_decay))
        });
        let own = own.map(|(name, value)| (format!("the optimizer's {name}"), value));
        own.into_iter().chain(rules).collect()
    }

    fn kept_paths(&self, model: &[(String, Parameter)]) -> BTreeSet<String> {
        let is_kept = |x: &Parameter| self.kept.as_ref().is_some_and(|all| all.contains(&x.id()));
        model.iter().filter(|(_, x)| is_kept(x)).map(|(path, _)| path.clone()).collect()
    }

    /// A slot like `old` with the saved state, or this rank's piece of that.
    fn load_slot(&self, old: &Slot, saved: &SavedSlot, from: &Reader, to: Device) -> Result<Slot> {
        let state = saved.state.iter().map(|name| from.tensor(name)).collect::<Result<Vec<_>>>()?;
        let carry = saved.carry.as_ref().map(|name| from.tensor(name)).transpose()?;
        let len = old.parameter.stored().len();
        let fits = self.rules[old.group].fused().is_none_or(|rule| {
            let shape = [rule.moments as usize, len];
            state.len() <= 1 && state.iter().all(|x| x.shape() == shape && x.dtype().is_float())
        });
        // An empty parameter is never updated, and cannot be cut into pieces.
        let is_stray = len == 0 && (!state.is_empty() || carry.is_some());
        if !fits || is_stray || carry.as_ref().is_some_and(|x| x.len() != len) {
            return Err(Error::Mismatch(format!("the state of {} does not fit it", saved.path)));
        }
        let own = |x: &Tensor| if self.is_sharded() { piece_of(x, len) } else { Ok(x.clone()) };
        let place = |x: Tensor| x.moved(to).map(|x| x.with_role(Role::Optimizer));
        let shape = match self.is_sharded() {
            true => vec![piece_len(len, ranks::count())],
            false => old.parameter.stored().shape().into(),
        };
        let mut slot = Slot::new(old.parameter.clone(), old.group);
        (slot.updates, slot.recipe) = (saved.updates, old.recipe.clone());
        slot.state = state.into_iter().map(|x| place(own(&x)?)).collect::<Result<_>>()?;
        slot.carry = carry.map(|x| place(own(&x)?.reshaped(&shape)?)).transpose()?;
        if self.offloads {
            slot.park()?;
        }
        Ok(slot)
    }
}

impl Stored for Optimizer {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        require!(
            self.is_idle(),
            "checkpoint",
            "save between steps: this optimizer holds gradients"
        );
        let (mut parameters, is_sharded) = (Vec::new(), self.is_sharded());
        for (path, slot) in paths(&self.slots, &to.model)?.into_iter().zip(&mut self.slots) {
            let (has_carry, len) = (slot.has_carry(), slot.parameter.stored().len());
            // A checkpoint holds whole tensors, so that any number of ranks can read it.
            let whole = |x: Snapshot| {
                if !is_sharded {
                    return Ok(x);
                }
                let piece = Tensor::from_bytes(&x.bytes()?, x.dtype, &x.shape, Device::Cpu)?;
                Snapshot::of(&whole_of(&piece, len)?).copied()
            };
            let parked = slot.parked.iter_mut().map(|x| {
                let (dtype, shape) = (x.dtype, x.shape.clone());
                Ok(Snapshot { dtype, shape, values: Values::Copied(x.bytes()?) })
            });
            let all = slot.state.iter().chain(&slot.carry).map(Snapshot::of).map(Ok).chain(parked);
            let mut state = all
                .map(|x: Result<_>| Ok(to.add(&path, whole(x?)?)))
                .collect::<Result<Vec<_>>>()?;
            let carry = state.pop_if(|_| has_carry);
            let (group, updates) = (slot.group, slot.updates);
            parameters.push(SavedSlot { path, group, updates, state, carry });
        }
        let is_dead = !self.before().loss.is_finite() || self.skips_in_a_row >= MOST_SKIPS;
        to.unhealthy_steps = to.unhealthy_steps.max(is_dead.into());
        to_json(Saved {
            settings: self.settings(),
            rates: self.rules.iter().map(|rule| rule.lr).collect(),
            counts: self.latest.map(|x| (x.loss_scale, x.clean_steps, x.updates)),
            skips_in_a_row: self.skips_in_a_row,
            dice: self.dice,
            passes: self.team.passes,
            kept: Some(self.kept_paths(&to.model)),
            parameters,
        })
    }

    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>> {
        let saved: Saved = from_json(saved)?;
        require_same(&saved.settings, &self.settings())?;
        let kept = self.kept_paths(&from.model);
        if let Some(path) = saved.kept.iter().flat_map(|x| x.symmetric_difference(&kept)).next() {
            let [was, is] = if kept.contains(path) { ["was not", "is"] } else { ["was", "is not"] };
            return Err(Error::Mismatch(format!("{path} {was} kept in FP32, and now {is}")));
        }
        let groups = self.slots.iter().map(|slot| slot.group);
        let own = paths(&self.slots, &from.model)?.into_iter().zip(groups);
        if !own.eq(saved.parameters.iter().map(|x| (x.path.clone(), x.group))) {
            return Err(Error::Mismatch(
                "an optimizer has other parameters or groups than the one that was saved".into(),
            ));
        }
        // So that the saved weights are not rounded again.
        self.adopt()?;
        let (device, mut slots) = (self.device()?, Vec::new());
        for (old, saved) in self.slots.iter().zip(&saved.parameters) {
            slots.push(self.load_slot(old, saved, from, device)?);
        }
        Ok(Box::new(move || {
            self.rules.iter_mut().zip(saved.rates).for_each(|(rule, lr)| rule.lr = lr);
            self.latest = saved.counts.map(|(loss_scale, clean_steps, updates)| State {
                loss_scale,
                clean_steps,
                updates,
                ..bytemuck::Zeroable::zeroed()
            });
            (self.slots, self.dice) = (slots, saved.dice);
            (self.skips_in_a_row, self.team.passes) = (saved.skips_in_a_row, saved.passes);
            (self.sums, self.state) = Default::default();
        }))
    }
}
