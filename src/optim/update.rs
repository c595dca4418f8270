//! A step in two halves: the kernels, which a graph can replay, and what follows on the host.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::audit::{Books, Change};
use super::gradients::Sums;
use super::rule::Kind;
use super::step::{self, DRAWS, Entry, Job, Settings, State};
use super::{Account, Audit, Optimizer, Step, Update};
use crate::autograd::Mode;
use crate::error::require;
use crate::tensor::Role;
use crate::tensor::round::Round;
use crate::{DType, Format, LossScale, Phase, Result, Rounding, Tensor};

/// A step whose kernels have been queued.
pub(super) struct Queued {
    /// Of the slots that had a gradient.
    parts: Vec<Part>,
    books: Books,
}

struct Part {
    place: usize,
    chunks: Range<usize>,
    /// What the host still has to apply: a custom rule's gradient, or a new value that is not rounded.
    pending: Option<Tensor>,
    /// For an audit in detail.
    gradient: Option<Tensor>,
    before: Option<Tensor>,
    /// There too: the new moments before the recipe rounds them.
    moments: Option<Tensor>,
}

impl Queued {
    pub fn ends_on_host(&self) -> bool {
        self.parts.iter().any(|part| part.pending.is_some())
    }
}

impl Optimizer {
    /// Queues the kernels that decide on the step and run the fused rules.
    pub(super) fn queue_step(&mut self, rates: &Tensor) -> Result<Queued> {
        Phase::Optimizer.during(|| Mode::PLAIN.during(|| self.queue(rates)))
    }

    fn queue(&mut self, rates: &Tensor) -> Result<Queued> {
        let (state, updates) = (&self.state()?.clone(), self.before().updates);
        let Some(Sums { gradients, loss: Some(loss), batches, .. }) = self.sums.take() else {
            unreachable!("a backward pass came before")
        };
        let settings = Settings {
            clip: self.clip_norm as f32,
            batches: batches as f32,
            growth_interval: if self.scaling() == Some(LossScale::Dynamic) { 2000 } else { 0 },
            least_scale: 2f32.powi(-14),
            greatest_scale: 2f32.powi(24),
        };
        let (mut entries, mut groups, mut locks) = (Vec::<Entry>::new(), Vec::new(), Vec::new());
        let (mut parts, mut twins, detailed) =
            (Vec::new(), Vec::new(), self.audit == Audit::Detail);
        for (place, (slot, grad)) in self.slots.iter_mut().zip(gradients).enumerate() {
            let Some(grad) = grad.filter(|grad| !grad.is_empty()) else { continue };
            let rule = &self.rules[slot.group];
            slot.fill(rule.fused())?;
            let (gradient, mut before) = (detailed.then(|| grad.clone()), None);
            let watches_moments =
                detailed && rule.fused().is_some() && !slot.roundings()[1].is_exact();
            let twin = || {
                Ok::<_, crate::Error>(Entry {
                    moments: slot.state[0].copied(DType::F32)?,
                    ..slot.unrounded(grad.clone())?
                })
            };
            let twin = watches_moments.then(twin).transpose()?;
            let (entry, pending) = if rule.fused().is_none() {
                (Entry::of(grad.clone()), Some(grad))
            } else if slot.is_scaled() {
                let entry = slot.unrounded(grad)?;
                let new = entry.weight.clone();
                (entry, Some(new))
            } else {
                before =
                    detailed.then(|| slot.parameter.stored().copied(DType::F32)).transpose()?;
                let (moments, carry, roundings) =
                    (slot.state[0].clone(), slot.carry.clone(), slot.roundings());
                let mut lock = slot.parameter.write();
                let (copy, weight) = (lock.tensor.unshare()?, lock.tensor.clone());
                locks.push(lock);
                (Entry { weight, copy, moments, carry, roundings, ..Entry::of(grad) }, None)
            };
            let decay = if entry.weight.rank() >= 2 { rule.weight_decay as f32 } else { 0.0 };
            let (missed, first_chunk) = (updates - slot.updates, step::chunks(&entries).end);
            let entry = Entry { decay, missed, first_chunk, ..entry };
            parts.push(Part {
                place,
                chunks: first_chunk..entry.end_chunk(),
                pending,
                gradient,
                before,
                moments: twin.as_ref().map(|twin| twin.moments.clone()),
            });
            twins.extend(twin.map(|twin| (slot.group, [Entry { decay, missed, ..twin }])));
            entries.push(entry);
            groups.push(slot.group);
        }
        let books = Books::new(self.audit, step::chunks(&entries).len(), state.device())?;
        step::decide(&entries, &settings, state, &loss)?;
        for (group, rule) in self.rules.iter().enumerate() {
            let Some(rule) = rule.fused() else { continue };
            let [start, end] = [0, 1].map(|i| groups.partition_point(|&g| g < group + i));
            let (entries, rate) = (&entries[start..end], &rates.narrow(0, group, 1)?);
            let job = Job { entries, rule, state, rate, dice: self.dice, books: &books };
            job.run()?;
            for (_, entries) in twins.iter().filter(|twin| twin.0 == group) {
                Job { entries, books: &Books::default(), ..job }.run()?;
            }
        }
        Ok(Queued { parts, books })
    }

    /// Reads the decision back, counts an update that was not skipped, and applies what is pending.
    pub(super) fn finish_step(&mut self, queued: &Queued, rates: &[f64]) -> Result<Step> {
        let state: State = bytemuck::cast_slice(&self.state()?.to_vec::<f32>()?)[0];
        let skipped = self.latest.insert(state).skipped != 0;
        self.skips_in_a_row = if skipped { self.skips_in_a_row + 1 } else { 0 };
        queued.parts.iter().for_each(|part| self.slots[part.place].updates += u32::from(!skipped));
        let (moved, mut accounts) = (queued.books.moved()?, Vec::new());
        let mut finish = |part: &Part| {
            let change = match &part.pending {
                _ if skipped => None,
                Some(pending) => self.apply(part.place, pending, rates)?,
                None => queued.books.change(part.chunks.start, part.before.clone())?,
            };
            if self.audit != Audit::Off {
                let moved = match change.as_ref().filter(|_| part.pending.is_some()) {
                    Some(change) => change.moved()?,
                    None => moved(part.chunks.clone()),
                };
                let (slot, gradient) = (&self.slots[part.place], part.gradient.clone());
                let (parameter, [rounding, of_moments]) =
                    (slot.parameter.clone(), slot.roundings());
                let nearest = Round::new(Rounding { stochastic: false, ..of_moments });
                let rows = part
                    .moments
                    .iter()
                    .flat_map(|all| (0..all.shape()[0]).map(|i| all.narrow(0, i, 1)));
                let moments = rows.map(|row| nearest.census(&row?)).collect::<Result<_>>()?;
                let is_carried = slot.carry.is_some();
                accounts.push(Account {
                    parameter,
                    rounding,
                    is_carried,
                    moved,
                    gradient,
                    change,
                    moments,
                });
            }
            Ok::<_, crate::Error>(())
        };
        let all = || queued.parts.iter().try_for_each(&mut finish);
        Phase::Optimizer.during(|| Mode::PLAIN.during(all))?;
        self.accounts = (self.audit != Audit::Off).then_some(accounts);
        let [loss, grad_norm, loss_scale] =
            [state.loss, state.grad_norm, state.used_scale].map(f64::from);
        Ok(Step { loss, grad_norm, lr: rates[0], loss_scale, skipped })
    }

    fn apply(&mut self, place: usize, pending: &Tensor, rates: &[f64]) -> Result<Option<Change>> {
        let State { used_scale, factor, updates, .. } = self.before();
        let (slot, dice) = (&mut self.slots[place], self.dice.after(DRAWS * u64::from(updates)));
        let new = match &self.rules[slot.group].kind {
            Kind::Fused(_) => slot.settle_moments(dice).map(|()| pending.clone())?,
            Kind::Custom(rule) => {
                let weight = &slot.parameter.value().detach();
                let grad = &((pending / used_scale)? * factor)?;
                let (lr, count) = (rates[slot.group], slot.updates);
                let new = rule(Update { weight, grad, state: &mut slot.state, lr, count })?;
                slot.state.iter().for_each(|tensor| _ = tensor.clone().with_role(Role::Optimizer));
                new
            }
        };
        slot.settle(&new, dice, self.audit != Audit::Off)
    }

    /// An understudy's step, which only hands over the gradients.
    pub(super) fn rehearse(&mut self, lr: f64) -> Result<Step> {
        require!(
            self.accounts.is_none(),
            "step",
            "a step that the lab may replay must step only once"
        );
        let Sums { gradients, loss, batches, .. } = self.sums.take().expect("checked by the step");
        let account = |(slot, gradient): (&super::slot::Slot, _)| {
            let (parameter, rounding) = (slot.parameter.clone(), Format::FP32.into());
            Account {
                parameter,
                rounding,
                is_carried: false,
                moved: [0.0; 2],
                gradient,
                change: None,
                moments: Vec::new(),
            }
        };
        self.accounts = Some(self.slots.iter().zip(gradients).map(account).collect());
        let loss = loss.map_or(Ok(0.0), |sum| sum.item().map(|sum| sum / batches))?;
        Ok(Step {
            loss,
            grad_norm: 0.0,
            lr,
            loss_scale: self.before().loss_scale.into(),
            skipped: false,
        })
    }
}

/// What a [`Captured`](super::Captured) step asks.
impl Optimizer {
    pub(super) fn has_custom_rule(&self) -> bool {
        self.rules.iter().any(|rule| rule.fused().is_none())
    }

    /// Hashes all that reaches the kernels by value.
    pub(super) fn hash_settings(&self, hasher: &mut impl Hasher) {
        let recipe = self.recipe();
        let dynamic = recipe.loss_scale.map(|scaling| scaling == LossScale::Dynamic);
        (recipe.forward, recipe.backward, recipe.weights, recipe.moments, dynamic).hash(hasher);
        (self.clip_norm.to_bits(), self.dice, self.audit).hash(hasher);
        self.kept.iter().flat_map(|kept| kept.iter()).for_each(|id| id.hash(hasher));
        for rule in &self.rules {
            (rule.fused().map(bytemuck::bytes_of), rule.weight_decay.to_bits()).hash(hasher);
        }
        self.slots.iter().for_each(|slot| (slot.parameter.id(), slot.group).hash(hasher));
    }

    /// A hash of where the state and the moments lie, and of the updates that the parameters of a
    /// step have missed.
    pub(super) fn places(&self, queued: &Queued) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.state.get().map(Tensor::address).hash(&mut hasher);
        for slot in queued.parts.iter().map(|part| &self.slots[part.place]) {
            let tensors = [slot.state.first(), slot.carry.as_ref()].map(|x| x.map(Tensor::address));
            (tensors, self.before().updates - slot.updates).hash(&mut hasher);
        }
        hasher.finish()
    }
}
