//! An optimizer's parameters and rules, and the stages of a step that update the parameters.

use std::collections::HashSet;
use std::sync::Arc;

use super::fused::{CHUNK, DRAWS, Entry, FusedUpdate, Roundings, StepState, chunks};
use super::param_state::ParamState;
use super::rules::not_negative;
use super::scaler::GradScaler;
use super::update::{QueuedStep, launch_fused};
use super::{Rule, Sgd, Update, UpdateStats};
use crate::autograd::Node;
use crate::base::error::require;
use crate::base::hash::hash_of;
use crate::tensor::pinned::require_gpu;
use crate::tensor::{Role, kept};
use crate::{DType, Device, Error, Format, Parameter, Precision, Result, Tensor};

/// The parameters of an optimizer, with their state and with each group's rule.
///
/// Throughout `optim`, a parameter's *index* is its position in [`Self::params`].
#[derive(Default)]
pub struct ParamGroups {
    /// The parameters of all groups, in the order of the groups.
    params: Vec<ParamState>,
    rules: Vec<Rule>,
    /// The ids of the parameters whose modules stay in FP32, if there are any.
    kept_in_fp32: Option<Arc<HashSet<u64>>>,
    /// Whether state stays in pinned host memory between updates.
    offloads: bool,
    /// By this token the parameters know whether their optimizer still exists.
    token: Arc<()>,
}

debug_with!([] ParamGroups, rules);

impl ParamGroups {
    pub fn add(&mut self, parameters: Vec<Parameter>, rule: Rule) {
        parameters.iter().for_each(|parameter| parameter.join_optimizer(&self.token));
        self.params.extend(parameters.into_iter().map(|x| ParamState::new(x, self.rules.len())));
        self.rules.push(rule);
    }

    /// Returns the same groups with no state, and with plain SGD in place of each rule.
    pub fn without_state(&self) -> Self {
        Self {
            params: self.params.iter().map(ParamState::emptied).collect(),
            rules: self.rules.iter().map(|rule| Sgd::new(rule.lr).into()).collect(),
            kept_in_fp32: self.kept_in_fp32.clone(),
            offloads: false,
            token: self.token.clone(),
        }
    }

    pub fn params(&self) -> &[ParamState] {
        &self.params
    }

    pub fn params_mut(&mut self) -> &mut [ParamState] {
        &mut self.params
    }

    /// The parameters' leaves in the graph.
    pub fn leaves(&self) -> Vec<&Node> {
        self.params.iter().map(|param| &*param.parameter.leaf).collect()
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        self.require_same_run()?;
        not_negative("the learning rate", lr)?;
        let groups = self.rules.len();
        require!(group < groups, "set_lr", "there is no group {group} among {groups}");
        self.rules[group].lr = lr;
        Ok(())
    }

    pub fn set_offload(&mut self, offloads: bool) {
        self.offloads = offloads;
    }

    pub fn offloads(&self) -> bool {
        self.offloads
    }

    pub fn keep_in_fp32(&mut self, parameter: &Parameter) {
        Arc::make_mut(self.kept_in_fp32.get_or_insert_default()).insert(parameter.id());
    }

    /// Makes autocast scopes that are not this optimizer's keep the same modules in FP32.
    pub fn announce_kept(&self) {
        kept::announce(self.params.iter().map(|x| x.parameter.id()), self.kept_in_fp32.as_deref());
    }

    pub fn kept_in_fp32(&self) -> Option<&Arc<HashSet<u64>>> {
        self.kept_in_fp32.as_ref()
    }

    pub fn is_kept_in_fp32(&self, parameter: &Parameter) -> bool {
        self.kept_in_fp32().is_some_and(|kept| kept.contains(&parameter.id()))
    }

    /// The indices of the parameters that stay in FP32.
    pub fn indices_in_fp32(&self) -> Vec<usize> {
        (0..self.params.len())
            .filter(|&i| self.is_kept_in_fp32(&self.params[i].parameter))
            .collect()
    }

    /// Takes the parameters' state and the groups' learning rates from a checkpoint.
    pub fn restore(&mut self, params: Vec<ParamState>, rates: Vec<f64>) {
        self.params = params;
        self.rules.iter_mut().zip(rates).for_each(|(rule, lr)| rule.lr = lr);
    }

    pub fn device(&self) -> Result<Device> {
        require!(!self.params.is_empty(), "optimizer", "there are no parameters to train");
        Ok(self.params[0].parameter.stored().device())
    }

    /// Fails for real parameters inside a dry run, and for a dry run's parameters outside it.
    pub fn require_same_run(&self) -> Result<()> {
        self.params.first().map_or(Ok(()), |param| param.parameter.stored().require_same_run())
    }

    /// Fails if a rule's setting is out of range, or if the parameters cannot be updated together.
    pub fn check(&self, recipe: Precision) -> Result<()> {
        self.rules.iter().try_for_each(Rule::check)?;
        if let Some(bits) = recipe.moment_bits.filter(|_| !self.is_fused()) {
            return Err(Error::Setting(format!(
                "moments={bits} packs the moments of AdamW, Muon and SGD, but a custom rule keeps \
                 its own state; leave that out of the recipe, or give the rule an optimizer of its own"
            )));
        }
        let mut seen = HashSet::new();
        let mut device = None;
        for ParamState { parameter, group, .. } in &self.params {
            self.rules[*group].inner.check_parameter(parameter)?;
            let value = parameter.stored();
            require!(
                value.device() == *device.get_or_insert(value.device())
                    && value.dtype() != DType::F64,
                "optimizer",
                "parameters must be FP32 or 16-bit, and on one device: {value:?}"
            );
            require!(seen.insert(parameter.id()), "optimizer", "{parameter:?} is in two groups");
        }
        device.filter(|_| self.offloads).map(require_gpu).transpose().map(drop)
    }

    /// Converts each parameter to the weight format of `recipe`, or to FP32 if it is exempt.
    pub fn apply_recipe(&self, recipe: Precision) -> Result<()> {
        self.params.iter().try_for_each(|param| param.apply_recipe(self.recipe_of(param, recipe)))
    }

    fn recipe_of(&self, param: &ParamState, recipe: Precision) -> Precision {
        if self.is_kept_in_fp32(&param.parameter) { Precision::FP32 } else { recipe }
    }

    /// The bytes of the whole moments that `recipe` gives the parameters that are not frozen.
    pub fn moment_bytes(&self, recipe: Precision) -> usize {
        let bytes = |param: &ParamState| {
            let count = self.rules[param.group].inner.state_tensors().unwrap_or(0);
            let len = param.parameter.stored().len();
            let (shape, dtype) = param.state_layout(self.recipe_of(param, recipe), count, len);
            shape.iter().product::<usize>() * dtype.size()
        };
        self.params.iter().filter(|param| !param.parameter.is_frozen()).map(bytes).sum()
    }

    /// Whether every group's rule has a fused kernel.
    pub fn is_fused(&self) -> bool {
        self.rules.iter().all(|rule| rule.inner.fused().is_some())
    }

    /// Hashes the settings that reach the kernels by value.
    pub fn hash_settings(&self) -> u64 {
        let rule = |rule: &Rule| {
            let args = rule.inner.fused().map(|fused| hash_of(bytemuck::bytes_of(&fused.args)));
            (args, rule.weight_decay.to_bits())
        };
        hash_of((
            self.offloads,
            self.kept_in_fp32.as_deref().map(Vec::from_iter),
            Vec::from_iter(self.rules.iter().map(rule)),
            Vec::from_iter(self.params.iter().map(|x| (x.parameter.id(), x.group))),
        ))
    }

    /// Makes an entry of the kernels' table for each parameter that has a gradient. The norm reads
    /// only gradients, so the weight and the moments are placeholders until [`launch_fused`] fills
    /// them in.
    pub fn entries(&self, gradients: Vec<Option<Tensor>>, scaler: &GradScaler) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (index, grad) in gradients.into_iter().enumerate() {
            let Some(grad) = grad.filter(|x| !x.is_empty()) else { continue };
            let param = &self.params[index];
            let decays = param.parameter.stored().rank() >= 2;
            let start = chunks(&entries).end;
            entries.push(Entry {
                index,
                chunks: start..start + grad.len().div_ceil(CHUNK),
                len: grad.len(),
                packing: param.packing.get(),
                weight: grad.clone(),
                copy: None,
                moments: grad.clone(),
                grad,
                compensation: None,
                roundings: Roundings { weight: Format::FP32.into(), moments: Format::FP32.into() },
                decay: if decays { self.rules[param.group].weight_decay as f32 } else { 0.0 },
                missed_updates: param.missed_updates(scaler.latest()),
            });
        }
        entries
    }

    /// Allocates any state that the parameters of `entries` lack. With offloading, that waits for
    /// each parameter's turn.
    pub fn allocate_state(&mut self, entries: &[Entry]) -> Result<()> {
        if self.offloads {
            return Ok(());
        }
        entries.iter().try_for_each(|entry| self.params[entry.index].prepare(&self.rules))
    }

    /// Runs the rules that have no fused kernel, and leaves their results in `queued`. No parameter
    /// changes yet, so a rule that fails leaves no half of a step behind.
    pub fn run_unfused_rules(
        &mut self,
        entries: &[Entry],
        queued: &mut QueuedStep,
        scaler: &GradScaler,
        rates: &[f64],
    ) -> Result<()> {
        if self.is_fused() {
            return Ok(());
        }
        let decision = scaler.read_decision()?;
        for (entry, update) in entries.iter().zip(&mut queued.updates) {
            let param = &mut self.params[entry.index];
            let rule = &self.rules[param.group].inner;
            if decision.is_skipped() || rule.fused().is_some() {
                continue;
            }
            param.prepare(&self.rules)?;
            let weight = &param.parameter.value().detach();
            let mut state = param.state.clone();
            let new_weight = rule.update(Update {
                weight,
                grad: &((&entry.grad / decision.used_scale)? * decision.factor)?,
                state: &mut state,
                lr: rates[param.group],
                count: param.updates + 1,
            })?;
            require!(
                new_weight.shape() == weight.shape(),
                "step",
                "the custom rule's result {new_weight:?} does not fit the parameter {weight:?}"
            );
            update.new_weight = Some(new_weight);
            update.new_state =
                Some(state.into_iter().map(|x| x.with_role(Role::Optimizer)).collect());
        }
        // These checks wait for the device, so they come after all the rules have been queued.
        queued.updates.iter().try_for_each(|update| update.require_finite(&self.params))
    }

    /// Launches the kernels of the fused rules, which do nothing if the step is skipped. One launch
    /// updates a whole group. With offloading it updates one parameter, while the state of the next
    /// parameter is copied in and that of the previous one is copied out.
    pub fn launch_fused_rules(
        &mut self,
        mut entries: Vec<Entry>,
        queued: &mut QueuedStep,
        scaler: &GradScaler,
        rates: &Tensor,
    ) -> Result<()> {
        let mut remaining = &mut queued.updates[..];
        // This holds the latest copies to the host. Dropping them makes later kernels wait for
        // them.
        let mut _outgoing;
        while let Some(&Entry { index, .. }) = entries.first() {
            let group = self.params[index].group;
            let in_group = entries.partition_point(|x| self.params[x.index].group == group);
            let len = if self.offloads { 1 } else { in_group };
            // The entries are drained, so that each gradient is freed after its update.
            let batch = Vec::from_iter(entries.drain(..len));
            let updates = remaining.split_off_mut(..len).expect("each entry has an update");
            if self.offloads {
                self.params[index].prepare(&self.rules)?;
                entries.first().map_or(Ok(()), |next| self.params[next.index].prefetch())?;
            }
            if let Some(rule) = self.rules[group].inner.fused() {
                let launch = FusedUpdate {
                    entries: &batch,
                    rule,
                    state: scaler.state(),
                    rate: &rates.narrow(0, group, 1)?,
                    rounding_rng: queued.rounding_rng,
                    stats: &queued.stats,
                };
                launch_fused(launch, &self.params, updates)?;
            }
            if self.offloads && updates[0].new_weight.is_none() {
                _outgoing = self.params[index].offload()?;
            }
        }
        Ok(())
    }

    /// Counts the update unless it was skipped, and stores the weights that no kernel has written.
    /// Returns each parameter's statistics, if the step collects any.
    pub fn finish_updates(
        &mut self,
        queued: &QueuedStep,
        decision: StepState,
        is_sharded: bool,
    ) -> Result<Option<Vec<UpdateStats>>> {
        for update in &queued.updates {
            self.params[update.index].updates += u32::from(!decision.is_skipped());
        }
        let totals = queued.stats.read_totals(is_sharded)?;
        let rng = queued.rounding_rng.after(DRAWS * u64::from(decision.updates));
        let mut all_stats = Vec::new();
        for update in &queued.updates {
            let param = &mut self.params[update.index];
            let change = if decision.is_skipped() {
                None
            } else {
                update.commit(param, &queued.stats, rng)?
            };
            if self.offloads {
                param.offload()?;
            }
            if let Some(totals) = &totals {
                all_stats.push(update.stats(param, change, &queued.stats, totals, is_sharded)?);
            }
        }
        Ok(totals.map(|_| all_stats))
    }
}
