//! One parameter in an optimizer: its state, and the formats in which its recipe keeps both.

use std::cell::Cell;

use super::fused::packing::MIN_PACKED_LEN;
use super::fused::{Roundings, StepState};
use super::{Rule, WeightChange};
use crate::base::error::require;
use crate::tensor::Role;
use crate::tensor::pinned::{InFlight, PinnedTensor};
use crate::tensor::random::RoundingRng;
use crate::tensor::round::Round;
use crate::{DType, Format, MomentBits, Parameter, Precision, Result, Tensor, Weights, ops};

/// A parameter, with all that the optimizer keeps for it.
pub struct ParamState {
    pub parameter: Parameter,
    pub group: usize,
    /// This rank's shard of the weight as `[1, length]`, during a sharded update of a weight that is
    /// itself whole. The state then covers only the shard.
    pub shard: Option<Tensor>,
    /// The rule's tensors, from the parameter's first gradient on.
    pub state: Vec<Tensor>,
    /// The Kahan compensation: the part of past updates that rounding has kept out of the weight.
    /// It has the weight's dtype.
    pub compensation: Option<Tensor>,
    /// The state and the compensation, in that order, while they are offloaded to pinned host
    /// memory.
    pub offloaded: Vec<PinnedTensor>,
    /// Whether the last tensor of `offloaded` is the compensation.
    is_compensation_offloaded: bool,
    /// The copies of `offloaded` that are on their way back to the device.
    incoming: Vec<InFlight>,
    /// The number of updates in which this parameter had a gradient.
    pub updates: u32,
    /// The recipe to which the parameter has been converted, if any.
    pub recipe: Cell<Option<Precision>>,
    /// The size to which the moments are packed, if they are.
    pub packing: Cell<Option<MomentBits>>,
}

impl ParamState {
    pub fn new(parameter: Parameter, group: usize) -> Self {
        Self {
            parameter,
            group,
            shard: None,
            state: Vec::new(),
            compensation: None,
            offloaded: Vec::new(),
            is_compensation_offloaded: false,
            incoming: Vec::new(),
            updates: 0,
            recipe: Cell::new(None),
            packing: Cell::new(None),
        }
    }

    /// Returns the same parameter in the same group, with no state.
    pub fn emptied(&self) -> Self {
        Self::new(self.parameter.clone(), self.group)
    }

    /// Converts the parameter to the weight format of `recipe`. The conversion rounds to nearest,
    /// so that recipes which differ only in their updates start from the same weights. A frozen
    /// 16-bit parameter, such as the base of a LoRA model, stays as it is.
    pub fn apply_recipe(&self, recipe: Precision) -> Result<()> {
        let packing = self.packing_in(recipe);
        require!(
            self.state.is_empty() && self.offloaded.is_empty() || self.packing.get() == packing,
            "optimizer",
            "the moments of {:?} cannot be packed in another way after its first update",
            self.parameter
        );
        self.packing.set(packing);
        let is_base = || self.parameter.is_frozen() && self.parameter.stored().dtype().size() == 2;
        if self.recipe.get() == Some(recipe) || is_base() {
            return Ok(());
        }
        let rounding = recipe.weights.rounding().unwrap_or(Format::FP32.into());
        if rounding.dtype() == DType::F32 && !rounding.is_exact() {
            let nearest = Round::nearest(rounding);
            self.parameter
                .set(&nearest.apply(&self.parameter.stored().gathered()?, DType::F32)?)?;
        }
        self.parameter.store_as(rounding.dtype()).map(|()| self.recipe.set(Some(recipe)))
    }

    /// The tensor that this rank updates, which is its shard or else the whole weight.
    fn weight(&self) -> Tensor {
        self.shard.clone().unwrap_or_else(|| self.parameter.local())
    }

    /// Whether the update in progress covers only this rank's shard.
    pub fn updates_shard(&self) -> bool {
        self.shard.is_some() || self.parameter.is_sharded()
    }

    /// Returns an FP32 copy of the tensor that this rank updates.
    pub fn weight_in_fp32(&self) -> Result<Tensor> {
        self.weight().copied(DType::F32)
    }

    fn recipe(&self) -> Precision {
        self.recipe.get().expect("the recipe is applied before any backward pass")
    }

    pub fn roundings(&self) -> Roundings {
        let own = || Format::of(self.parameter.stored().dtype()).into();
        let Precision { weights, moments, .. } = self.recipe();
        Roundings { weight: weights.rounding().unwrap_or_else(own), moments }
    }

    fn packing_in(&self, recipe: Precision) -> Option<MomentBits> {
        recipe.moment_bits.filter(|_| self.parameter.stored().len() >= MIN_PACKED_LEN)
    }

    /// The shape and the dtype in which `recipe` keeps `count` moments for `len` of this
    /// parameter's elements.
    pub fn state_layout(&self, recipe: Precision, count: usize, len: usize) -> (Vec<usize>, DType) {
        let Precision { weights, moments, .. } = recipe;
        let roundings = Roundings { weight: weights.rounding().unwrap_or(moments), moments };
        match self.packing_in(recipe) {
            Some(bits) => (bits.shape(count, len).into(), DType::U8),
            None if roundings.is_scaled() => (vec![count, len], DType::F32),
            None => (vec![count, len], moments.dtype()),
        }
    }

    /// The length of each of the `count` shards of the parameter. It is a multiple of 8, which keeps
    /// the alignment that the kernels' widest loads need, and it cuts no block of packed moments.
    pub fn shard_len(&self, count: usize) -> usize {
        if self.parameter.is_sharded() {
            return self.parameter.local().len();
        }
        let unit = self.packing.get().map_or(8, MomentBits::block);
        self.parameter.stored().len().div_ceil(count).next_multiple_of(unit)
    }

    /// The number of the optimizer's updates, up to `latest`, in which this parameter had no
    /// gradient.
    pub fn missed_updates(&self, latest: StepState) -> u32 {
        latest.updates.saturating_sub(self.updates)
    }

    /// The state and then the compensation, as far as they are on the device.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.state.iter().chain(&self.compensation)
    }

    pub fn state_bytes(&self) -> usize {
        let offloaded = self.offloaded.iter().map(PinnedTensor::len_in_bytes);
        self.tensors().map(|x| x.len() * x.dtype().size()).chain(offloaded).sum()
    }

    /// Whether there is a Kahan compensation, on the device or offloaded.
    pub fn has_compensation(&self) -> bool {
        self.compensation.is_some() || self.is_compensation_offloaded
    }

    /// Starts to move the state to the host, and returns the copies that are in progress.
    pub fn offload(&mut self) -> Result<Vec<InFlight>> {
        let (offloaded, outgoing): (Vec<_>, _) =
            self.tensors().map(PinnedTensor::of).collect::<Result<_>>()?;
        if !offloaded.is_empty() {
            self.offloaded = offloaded;
            self.state.clear();
            self.is_compensation_offloaded = self.compensation.take().is_some();
        }
        Ok(outgoing)
    }

    /// Starts to copy offloaded state back to the device, unless that has begun.
    pub fn prefetch(&mut self) -> Result<()> {
        if self.incoming.is_empty() {
            let copies = self.offloaded.iter_mut().map(PinnedTensor::fetch);
            self.incoming = copies.collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Gets the state and the compensation ready for an update. They are brought back if they are
    /// offloaded, and made as zeros if this is their first use. `rules` has each group's rule.
    pub fn prepare(&mut self, rules: &[Rule]) -> Result<()> {
        if !self.offloaded.is_empty() {
            self.prefetch()?;
            let arrived = self.incoming.drain(..).map(|x| Ok(x.land()?.with_role(Role::Optimizer)));
            self.state = arrived.collect::<Result<_>>()?;
            self.compensation =
                self.state.pop_if(|_| std::mem::take(&mut self.is_compensation_offloaded));
            self.offloaded.clear();
        }
        let weight = self.weight();
        let zeros = |shape: &[usize], dtype| {
            Tensor::zeros(shape, dtype, weight.device()).map(|x| x.with_role(Role::Optimizer))
        };
        if let Some(count) = rules[self.group].inner.state_tensors() {
            let (shape, dtype) = self.state_layout(self.recipe(), count, weight.len());
            if self.state.is_empty() {
                self.state.push(zeros(&shape, dtype)?);
            }
            let fits = self.state[0].shape() == shape;
            require!(fits, "step", "sharding cannot change after the first step");
        }
        let is_kahan = matches!(self.recipe().weights, Weights::Kahan(_));
        self.compensation.take_if(|old| !is_kahan || old.dtype() != weight.dtype());
        if is_kahan && self.compensation.is_none() {
            self.compensation = Some(zeros(weight.shape(), weight.dtype())?);
        }
        Ok(())
    }

    /// Rounds the moments that a fused kernel has left in FP32, because the recipe is scaled.
    pub fn round_moments(&mut self, rng: RoundingRng) -> Result<()> {
        if self.packing.get().is_some() {
            return Ok(());
        }
        let moments = &self.state[0];
        let round_row = |i: usize| {
            let round = Round::with(self.recipe().moments, rng.after(1 + i as u64));
            round.apply(&moments.narrow(0, i, 1)?, DType::F32)
        };
        let rows = (0..moments.shape()[0]).map(round_row).collect::<Result<Vec<_>>>()?;
        if !rows.is_empty() {
            self.state[0] = ops::cat(&Vec::from_iter(&rows), 0)?.with_role(Role::Optimizer);
        }
        Ok(())
    }

    /// Rounds a new value as the recipe says and stores it, with the same Kahan summation as in the
    /// fused kernels. Returns the change of the weight if `wants_change` is set.
    pub fn store_weight(
        &mut self,
        new: &Tensor,
        rng: RoundingRng,
        wants_change: bool,
    ) -> Result<Option<WeightChange>> {
        let old = self.parameter.stored();
        let rounding = self.roundings().weight;
        if rounding.is_exact() && !wants_change {
            return self.parameter.set(new).map(|()| None);
        }
        let before = old.copied(DType::F32)?;
        let new = new.cast(DType::F32)?.moved(old.device())?;
        let exact = self.compensation.as_ref().map_or_else(|| Ok(new.clone()), |x| &new + x)?;
        let stored = Round::with(rounding, rng).apply(&exact, DType::F32)?;
        self.parameter.set(&stored)?;
        let mut achieved = (&stored - &before)?;
        if let Some(compensation) = &mut self.compensation {
            let remainder = Round::nearest(rounding)
                .apply(&(exact - stored)?, compensation.dtype())?
                .with_role(Role::Optimizer);
            achieved = ((achieved + &remainder)? - &*compensation)?;
            *compensation = remainder;
        }
        Ok(wants_change.then_some(WeightChange { intended: (new - &before)?, achieved, before }))
    }
}
