//! A step in two halves: the kernels, which a graph can replay, and what follows on the host.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::bucket::whole_of;
use super::custom::Proposal;
use super::gradients::Sums;
use super::slot::Slot;
use super::stats::{StatsBuffers, WeightChange};
use super::step::{self, DRAWS, Entry, Job, Settings, State};
use super::{Optimizer, StatsLevel, Step, UpdateStats};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::observer::Wait;
use crate::tensor::round::Round;
use crate::{DType, Error, Format, LossScale, Phase, Result, Tensor};

/// A step whose kernels have been queued.
pub(super) struct Queued {
    /// Of the slots that had a gradient.
    parts: Vec<Part>,
    books: StatsBuffers,
    /// By the slots' numbers.
    proposals: HashMap<usize, Proposal>,
}

struct Part {
    place: usize,
    chunks: Range<usize>,
    /// A new value that the host still has to round and store.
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

/// Runs part of an update: in its phase, with no autocast and no gradients.
pub(super) fn updating<R>(work: impl FnOnce() -> R) -> R {
    Context { phase: Phase::Optimizer, module: None, ..Context::internal() }.enter(work)
}

impl Optimizer {
    /// Queues the kernels that decide on the step and run the fused rules.
    pub(super) fn queue_step(&mut self, rates: &Tensor) -> Result<Queued> {
        updating(|| self.queue(rates))
    }

    fn queue(&mut self, rates: &Tensor) -> Result<Queued> {
        let state = &self.state()?.clone();
        let Some(Sums { gradients, loss: Some(loss), batches, watched, .. }) = self.sums.take()
        else {
            unreachable!("a backward pass came before")
        };
        let settings = Settings {
            clip: self.clip_norm as f32,
            batches: batches as f32,
            growth_interval: if self.scaling() == Some(LossScale::Dynamic) { 2000 } else { 0 },
            least_scale: 2f32.powi(-14),
            greatest_scale: 2f32.powi(24),
        };
        let gradients = gradients.into_iter().enumerate();
        let (places, gradients): (Vec<_>, Vec<_>) =
            gradients.filter_map(|(place, x)| Some((place, x.filter(|x| !x.is_empty())?))).unzip();
        let (mut entries, is_sharded) = (Vec::new(), self.is_sharded());
        let pieces = self.cut_weights(if is_sharded { &places } else { &[] })?;
        for (&place, grad) in places.iter().zip(gradients) {
            let slot = &mut self.slots[place];
            // Running out of memory here still leaves all as it was.
            if !self.offloads {
                slot.prepare(self.rules[slot.group].fused())?;
            }
            entries.push(Entry { first_chunk: step::chunks(&entries).end, ..Entry::of(grad) });
        }
        let books = StatsBuffers::new(self.audit, step::chunks(&entries).len(), state.device())?;
        step::decide(&entries, &settings, state, &loss, is_sharded)?;
        // Only the state on the device has moved so far, and it is made again from the host's copy.
        let proposals = self.propose(&places, &entries).inspect_err(|_| _ = self.state.take())?;

        // A group is updated at once, but an offloaded one a parameter at a time.
        let together =
            |a: &usize, b: &usize| !self.offloads && self.slots[*a].group == self.slots[*b].group;
        let runs: Vec<_> = places.chunk_by(together).collect();
        let mut queued = Queued { parts: Vec::new(), books, proposals };
        let mut entries = entries.into_iter();
        let mut leaving = Vec::new();
        for (i, run) in runs.iter().enumerate() {
            if self.offloads {
                let slot = &mut self.slots[run[0]];
                slot.prepare(self.rules[slot.group].fused())?;
                runs.get(i + 1).map_or(Ok(()), |next| self.slots[next[0]].ask_back())?;
            }
            self.update(run.iter().copied().zip(&mut entries), [state, rates], &mut queued)?;
            if self.offloads && queued.parts.last().is_some_and(|part| part.pending.is_none()) {
                leaving = self.slots[run[0]].park()?;
            }
        }
        drop(leaving);
        self.gather_weights(pieces)?;
        for part in queued.parts.iter_mut().filter(|_| !watched.is_empty()) {
            part.gradient.clone_from(&watched[part.place]);
        }
        Ok(queued)
    }

    /// The updates in which a parameter had no gradient.
    fn missed(&self, slot: &Slot) -> u32 {
        self.before().updates.saturating_sub(slot.updates)
    }

    /// Queues the update of some slots of one group, each with the entry of its gradient.
    fn update(
        &self,
        run: impl Iterator<Item = (usize, Entry)>,
        [state, rates]: [&Tensor; 2],
        queued: &mut Queued,
    ) -> Result<()> {
        let (mut entries, mut twins, mut locks) = (Vec::new(), Vec::new(), Vec::new());
        let (detailed, mut group) = (self.audit == StatsLevel::Detail, 0);
        for (place, plain) in run {
            let (slot, grad) = (&self.slots[place], plain.grad.clone());
            let (rule, chunks) = (&self.rules[slot.group], plain.first_chunk..plain.end_chunk());
            let decay =
                if slot.parameter.stored().rank() >= 2 { rule.weight_decay as f32 } else { 0.0 };
            let (missed, first_chunk) = (self.missed(slot), plain.first_chunk);
            let mut part = Part {
                place,
                chunks,
                pending: None,
                gradient: detailed.then(|| grad.clone()),
                before: None,
                moments: None,
            };
            // To see the moments before they are rounded, a twin is updated in FP32.
            if detailed && rule.fused().is_some() && !slot.roundings()[1].is_exact() {
                let moments = part.moments.insert(slot.state[0].copied(DType::F32)?).clone();
                twins.push([Entry { moments, decay, missed, ..slot.unrounded(grad.clone())? }]);
            }
            if rule.fused().is_none() {
                part.pending = queued.proposals.get(&place).map(|x| x.weight.clone());
            } else if slot.is_scaled() {
                let entry = slot.unrounded(grad)?;
                part.pending = Some(entry.weight.clone());
                entries.push(Entry { decay, missed, first_chunk, ..entry });
            } else {
                part.before = detailed.then(|| slot.weight().copied(DType::F32)).transpose()?;
                let (moments, carry, roundings) =
                    (slot.state[0].clone(), slot.carry.clone(), slot.roundings());
                let mut lock = slot.parameter.write();
                let (copy, weight) = match &slot.piece {
                    Some(piece) => (None, piece.clone()),
                    None => (lock.tensor.unshare()?, lock.tensor.clone()),
                };
                locks.push(lock);
                entries.push(Entry {
                    weight,
                    copy,
                    moments,
                    carry,
                    roundings,
                    decay,
                    missed,
                    ..plain
                });
            }
            queued.parts.push(part);
            group = slot.group;
        }
        let Some(rule) = self.rules[group].fused() else { return Ok(()) };
        let (entries, rate) = (&entries[..], &rates.narrow(0, group, 1)?);
        let job = Job { entries, rule, state, rate, dice: self.dice, books: &queued.books };
        job.run()?;
        twins
            .iter()
            .try_for_each(|entries| Job { entries, books: &StatsBuffers::default(), ..job }.run())
    }

    /// Waits for the device, and reads the latest decision.
    pub(super) fn read_state(&self) -> Result<State> {
        Ok(bytemuck::cast_slice(&self.state()?.to_vec::<f32>()?)[0])
    }

    /// Reads the decision back, counts an update that was not skipped, and applies what is pending.
    pub(super) fn finish_step(&mut self, queued: &Queued, rates: &[f64]) -> Result<Step> {
        let state = self.read_state()?;
        let skipped = self.latest.insert(state).skipped != 0;
        self.skips_in_a_row = if skipped { self.skips_in_a_row + 1 } else { 0 };
        queued.parts.iter().for_each(|part| self.slots[part.place].updates += u32::from(!skipped));
        let (totals, mut accounts) = (queued.books.moved(self.is_sharded())?, Vec::new());
        updating(|| {
            for part in &queued.parts {
                let change = match &part.pending {
                    _ if skipped => None,
                    Some(pending) => self.apply(part.place, pending, queued)?,
                    None => queued.books.change(part.chunks.start, part.before.clone())?,
                };
                accounts.extend(self.finish_part(part, change, &totals)?);
            }
            Ok::<_, Error>(())
        })?;
        self.accounts = (self.audit != StatsLevel::Off).then_some(accounts);
        self.meeting.iter_mut().for_each(|x| x.after = Wait::OtherRanks.take().as_secs_f64() * 1e3);
        let [loss, grad_norm, loss_scale] =
            [state.loss, state.grad_norm, state.used_scale].map(f64::from);
        Ok(Step { loss, grad_norm, lr: rates[0], loss_scale, skipped })
    }

    /// Offloads a slot that has been updated, and gives its account if the step is audited.
    fn finish_part(
        &mut self,
        part: &Part,
        mut change: Option<WeightChange>,
        totals: impl Fn(Range<usize>) -> [f64; 2],
    ) -> Result<Option<UpdateStats>> {
        let is_sharded = self.is_sharded();
        let (slot, mut moments) = (&mut self.slots[part.place], part.moments.clone());
        if is_sharded && part.before.is_some() {
            let weight = slot.parameter.stored();
            change = change.map(|piece| piece.gathered(weight.shape())).transpose()?;
            moments = moments.map(|piece| whole_of(&piece, weight.len())).transpose()?;
        }
        if self.offloads {
            slot.park()?;
        }
        if self.audit == StatsLevel::Off {
            return Ok(None);
        }
        let moved = match change.as_ref().filter(|_| part.pending.is_some()) {
            Some(change) => change.moved()?,
            None => totals(part.chunks.clone()),
        };
        let [rounding, of_moments] = slot.roundings();
        let nearest = Round::nearest(of_moments);
        let rows = moments.iter().flat_map(|all| (0..all.shape()[0]).map(|i| all.narrow(0, i, 1)));
        let moments = rows.map(|row| nearest.stats(&row?)).collect::<Result<_>>()?;
        let (parameter, gradient) = (slot.parameter.clone(), part.gradient.clone());
        let is_carried = slot.has_carry();
        Ok(Some(UpdateStats { parameter, rounding, is_carried, moved, gradient, change, moments }))
    }

    fn apply(
        &mut self,
        place: usize,
        new: &Tensor,
        queued: &Queued,
    ) -> Result<Option<WeightChange>> {
        let dice = self.dice.after(DRAWS * u64::from(self.before().updates));
        let slot = &mut self.slots[place];
        match queued.proposals.get(&place) {
            Some(proposal) => slot.state.clone_from(&proposal.state),
            None => slot.settle_moments(dice)?,
        }
        slot.settle(new, dice, self.audit != StatsLevel::Off)
    }

    /// An grads_only's step, which only hands over the gradients.
    pub(super) fn rehearse(&mut self, lr: f64) -> Result<Step> {
        require!(
            self.accounts.is_none(),
            "step",
            "a step that the lab may replay must step only once"
        );
        let Sums { gradients, loss, batches, .. } = self.sums.take().expect("checked by the step");
        let account = |(slot, gradient): (&Slot, _)| UpdateStats {
            parameter: slot.parameter.clone(),
            rounding: Format::FP32.into(),
            is_carried: false,
            moved: [0.0; 2],
            gradient,
            change: None,
            moments: Vec::new(),
        };
        self.accounts = Some(self.slots.iter().zip(gradients).map(account).collect());
        let loss = loss.map_or(Ok(0.0), |sum| sum.item().map(|sum| sum / batches))?;
        Ok(self.step_without_update(loss, lr))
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
        (self.clip_norm.to_bits(), self.dice, self.audit, self.offloads).hash(hasher);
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
            (tensors, self.missed(slot)).hash(&mut hasher);
        }
        hasher.finish()
    }
}
