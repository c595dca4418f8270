//! One parameter in an optimizer: its moments, and how its recipe keeps both.

use std::cell::Cell;

use super::stats::WeightChange;
use super::step::{Entry, Fused};
use crate::base::error::require;
use crate::tensor::Role;
use crate::tensor::pinned::{InFlight, PinnedTensor};
use crate::tensor::random::RoundingRng;
use crate::tensor::round::Round;
use crate::{DType, Format, Parameter, Precision, Result, Rounding, Tensor, Weights, ops};

pub(super) struct Slot {
    pub parameter: Parameter,
    pub group: usize,
    /// During a sharded update, this rank's piece of the weight. The state is then of that piece alone.
    pub piece: Option<Tensor>,
    /// The rule's tensors, from the parameter's first gradient on.
    pub state: Vec<Tensor>,
    /// What Kahan summation still owes the weight, in its dtype.
    pub carry: Option<Tensor>,
    /// Those two, the carry last, while they are offloaded, and their copies back.
    pub parked: Vec<PinnedTensor>,
    has_carry: bool,
    coming: Vec<InFlight>,
    pub updates: u32,
    /// The recipe, once the parameter has been stored as it says.
    pub recipe: Cell<Option<Precision>>,
}

impl Slot {
    pub fn new(parameter: Parameter, group: usize) -> Self {
        Self {
            parameter,
            group,
            piece: None,
            state: Vec::new(),
            carry: None,
            parked: Vec::new(),
            has_carry: false,
            coming: Vec::new(),
            updates: 0,
            recipe: Cell::new(None),
        }
    }

    /// Stores the parameter as `recipe` says. That rounds to nearest, so that recipes which differ
    /// only in their updates start alike. One that is frozen in 16 bits stays as it is.
    pub fn adopt(&self, recipe: Precision) -> Result<()> {
        let is_base = || self.parameter.is_frozen() && self.parameter.stored().dtype().size() == 2;
        if self.recipe.get() == Some(recipe) || is_base() {
            return Ok(());
        }
        let rounding = recipe.weights.rounding().unwrap_or(Format::FP32.into());
        if rounding.dtype() == DType::F32 && !rounding.is_exact() {
            let nearest = Round::nearest(rounding);
            self.parameter.set(&nearest.apply(&self.parameter.stored(), DType::F32)?)?;
        }
        self.parameter.store_as(rounding.dtype()).map(|()| self.recipe.set(Some(recipe)))
    }

    /// What an update applies to.
    pub fn weight(&self) -> Tensor {
        self.piece.clone().unwrap_or_else(|| self.parameter.stored())
    }

    fn recipe(&self) -> Precision {
        self.recipe.get().expect("adopted before any backward pass")
    }

    /// Of the weight, and of the moments.
    pub fn roundings(&self) -> [Rounding; 2] {
        let own = || Format::of(self.parameter.stored().dtype()).into();
        [self.recipe().weights.rounding().unwrap_or_else(own), self.recipe().moments]
    }

    /// Whether the update must be [settled](Slot::settle) after the fused kernel, which cannot know
    /// a tensor's largest magnitude while it writes it.
    pub fn is_scaled(&self) -> bool {
        self.roundings().iter().any(|rounding| rounding.scaled)
    }

    /// Starts to move its state to the host, and gives the copies.
    pub fn park(&mut self) -> Result<Vec<InFlight>> {
        let all = self
            .state
            .iter()
            .chain(&self.carry)
            .map(PinnedTensor::of)
            .collect::<Result<Vec<_>>>()?;
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let (parked, leaving) = all.into_iter().unzip();
        (self.parked, self.state) = (parked, Vec::new());
        self.has_carry = self.carry.take().is_some();
        Ok(leaving)
    }

    /// Starts to bring it back.
    pub fn ask_back(&mut self) -> Result<()> {
        if self.coming.is_empty() {
            self.coming = self.parked.iter_mut().map(PinnedTensor::fetch).collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn unpark(&mut self) -> Result<()> {
        if !self.parked.is_empty() {
            self.ask_back()?;
            let landed =
                self.coming.drain(..).map(|copy| copy.land().map(|x| x.with_role(Role::Optimizer)));
            self.state = landed.collect::<Result<_>>()?;
            (self.carry, self.parked) = (self.state.pop_if(|_| self.has_carry), Vec::new());
        }
        Ok(())
    }

    pub fn has_carry(&self) -> bool {
        self.carry.is_some() || !self.parked.is_empty() && self.has_carry
    }

    /// Brings the moments and the carry to the device, or makes them if this is their first use.
    pub fn prepare(&mut self, rule: Option<&Fused>) -> Result<()> {
        self.unpark()?;
        let weight = self.weight();
        let fits = rule.is_none() || self.state.iter().all(|x| x.shape()[1] == weight.len());
        require!(fits, "step", "sharding cannot change after the first step");
        let zeros = |shape: &[usize], dtype| {
            Tensor::zeros(shape, dtype, weight.device()).map(|x| x.with_role(Role::Optimizer))
        };
        if let Some(rule) = rule.filter(|_| self.state.is_empty()) {
            let dtype = if self.is_scaled() { DType::F32 } else { self.recipe().moments.dtype() };
            self.state.push(zeros(&[rule.moments as usize, weight.len()], dtype)?);
        }
        let is_kahan = matches!(self.recipe().weights, Weights::Kahan(_));
        self.carry.take_if(|carry| !is_kahan || carry.dtype() != weight.dtype());
        if is_kahan && self.carry.is_none() {
            self.carry = Some(zeros(weight.shape(), weight.dtype())?);
        }
        Ok(())
    }

    /// An entry in which a fused rule leaves the new value unrounded, in a tensor of its own.
    pub fn unrounded(&self, grad: Tensor) -> Result<Entry> {
        let weight = self.weight().copied(DType::F32)?;
        Ok(Entry { weight, moments: self.state[0].clone(), ..Entry::of(grad) })
    }

    /// Rounds a fused rule's moments, which it left in FP32.
    pub fn settle_moments(&mut self, dice: RoundingRng) -> Result<()> {
        let (all, rounding) = (&self.state[0], self.recipe().moments);
        let one = |i: usize| {
            Round::with(rounding, dice.after(1 + i as u64)).apply(&all.narrow(0, i, 1)?, DType::F32)
        };
        let each = (0..all.shape()[0]).map(one).collect::<Result<Vec<_>>>()?;
        if !each.is_empty() {
            self.state[0] =
                ops::cat(&each.iter().collect::<Vec<_>>(), 0)?.with_role(Role::Optimizer);
        }
        Ok(())
    }

    /// Stores a new value as the recipe says, as the fused kernels do theirs. If `audited`, it also
    /// gives the change.
    pub fn settle(
        &mut self,
        new: &Tensor,
        dice: RoundingRng,
        audited: bool,
    ) -> Result<Option<WeightChange>> {
        let (old, [rounding, _]) = (self.parameter.stored(), self.roundings());
        if rounding.is_exact() && !audited {
            return self.parameter.set(new).map(|()| None);
        }
        let (before, new) = (old.copied(DType::F32)?, new.cast(DType::F32)?.moved(old.device())?);
        let owed = self.carry.as_ref().map_or_else(|| Ok(new.clone()), |carry| &new + carry)?;
        let stored = Round::with(rounding, dice).apply(&owed, DType::F32)?;
        self.parameter.set(&stored)?;
        let mut achieved = (&stored - &before)?;
        if let Some(carry) = &mut self.carry {
            let nearest = Round::nearest(rounding);
            let left = nearest.apply(&(owed - stored)?, carry.dtype())?.with_role(Role::Optimizer);
            achieved = ((achieved + &left)? - &*carry)?;
            *carry = left;
        }
        Ok(Some(WeightChange { intended: (new - &before)?, achieved, before }).filter(|_| audited))
    }
}
