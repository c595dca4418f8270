//! How an optimizer is saved in a checkpoint. `docs/long-runs.md` lists the keys.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Optimizer;
use super::param_state::ParamState;
use super::scaler::SavedScaler;
use crate::base::error::require;
use crate::checkpoint::contents::{
    Commit, Reader, Settings, Snapshot, Stored, Values, Writer, from_json, require_same, to_json,
};
use crate::tensor::Role;
use crate::tensor::random::RoundingRng;
use crate::tensor::round::history::AmaxHistory;
use crate::{DType, Error, Parameter, Result, Tensor, ranks};

#[derive(Serialize, Deserialize)]
struct SavedOptimizer {
    settings: Settings,
    /// Each group's base learning rate, which a script may have changed.
    rates: Vec<f64>,
    #[serde(flatten)]
    scaler: SavedScaler,
    #[serde(rename = "dice")]
    rounding_rng: RoundingRng,
    /// The number of backward passes in the last step among ranks.
    #[serde(default, rename = "passes")]
    accumulation_steps: u32,
    /// The paths of the parameters that stay in FP32. Older checkpoints have only their count, in
    /// `settings`.
    kept: Option<BTreeSet<String>>,
    /// The name of the tensor that holds the state of delayed scaling, if the recipe has that.
    #[serde(skip_serializing_if = "Option::is_none")]
    amax_history: Option<String>,
    parameters: Vec<SavedParam>,
}

/// One parameter's keys. Its tensors are in the checkpoint's other file, under the names given
/// here.
#[derive(Serialize, Deserialize)]
struct SavedParam {
    path: String,
    group: usize,
    updates: u32,
    state: Vec<String>,
    #[serde(rename = "carry")]
    compensation: Option<String>,
}

/// Adds a parameter's state to the checkpoint. Shards are written as whole tensors, so that any
/// number of ranks can read them.
fn save_param(
    param: &mut ParamState,
    path: String,
    is_sharded: bool,
    to: &mut Writer,
) -> Result<SavedParam> {
    let mut state = Vec::from_iter(param.tensors().map(Snapshot::of));
    for x in &mut param.offloaded {
        let values = Values::Copied(x.bytes()?);
        state.push(Snapshot { dtype: x.dtype, shape: x.shape.clone(), values, shard_rows: None });
    }
    let mut compensation = state.pop_if(|_| param.has_compensation());
    if is_sharded {
        let weight = param.parameter.stored();
        for moments in &mut state {
            match (param.packing.get(), &moments.shape[..]) {
                // Packed moments are cut as one row of blocks.
                (Some(bits), &[_, count, _]) => {
                    moments.set_whole(&bits.shape(count, weight.len()), 1)
                }
                (_, shape) => moments.set_whole(&[shape[0], weight.len()], shape[0]),
            }
        }
        compensation.iter_mut().for_each(|x| x.set_whole(weight.shape(), 1));
    }
    let state = state.into_iter().map(|x| to.add(&path, x)).collect();
    let compensation = compensation.map(|x| to.add(&path, x));
    Ok(SavedParam { path, group: param.group, updates: param.updates, state, compensation })
}

impl Optimizer {
    /// Returns the path that each of the optimizer's parameters has in the model.
    fn paths(&self, model: &[(String, Parameter)]) -> Result<Vec<String>> {
        let path = |ParamState { parameter, .. }: &ParamState| {
            let why = || format!("an optimizer has {parameter:?}, which is not in the model");
            let found = model.iter().rfind(|(_, x)| x.id() == parameter.id());
            found.map(|(path, _)| path.clone()).ok_or_else(|| Error::op("checkpoint", why()))
        };
        self.groups.params().iter().map(path).collect()
    }

    fn paths_in_fp32(&self, model: &[(String, Parameter)]) -> BTreeSet<String> {
        model
            .iter()
            .filter(|(_, x)| self.groups.is_kept_in_fp32(x))
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Returns the saved state of delayed scaling, if the recipe has that.
    fn load_amax_history(&self, name: Option<&str>, from: &Reader) -> Result<Option<AmaxHistory>> {
        let Some(own) = self.amax_history()? else { return Ok(None) };
        let saved = name.map(|name| from.tensor(name)).transpose()?;
        let fits = |x: &Tensor| x.shape() == own.state.shape() && x.dtype() == DType::F32;
        let misfit = || Error::Mismatch("the amax history is missing or does not fit".into());
        let state = saved.filter(fits).ok_or_else(misfit)?.moved(own.state.device())?;
        Ok(Some(AmaxHistory {
            places: own.places.clone(),
            state: state.with_role(Role::Optimizer),
        }))
    }

    /// Returns the parameter of `old` with its saved state, or with this rank's shard of that state.
    fn load_param(
        &self,
        old: &ParamState,
        saved: &SavedParam,
        from: &Reader,
    ) -> Result<ParamState> {
        let state =
            saved.state.iter().map(|name| from.describe(name)).collect::<Result<Vec<_>>>()?;
        let compensation = saved.compensation.as_ref().map(|x| from.describe(x)).transpose()?;
        let weight = old.parameter.stored();
        let len = weight.len();
        let fits = self.groups.rules()[old.group].inner.state_tensors().is_none_or(|count| {
            let fits = |&(dtype, shape): &(DType, &[usize])| match old.packing.get() {
                Some(bits) => shape == bits.shape(count, len) && dtype == DType::U8,
                None => shape == [count, len] && dtype.is_float(),
            };
            state.len() <= 1 && state.iter().all(fits)
        });
        // An empty parameter is never updated, so it has no state. It could not be sharded either.
        let is_stray = len == 0 && (!state.is_empty() || compensation.is_some());
        let has_other_len = |(_, shape): (_, &[usize])| shape.iter().product::<usize>() != len;
        if !fits || is_stray || compensation.is_some_and(has_other_len) {
            return Err(Error::Mismatch(format!("the state of {} does not fit it", saved.path)));
        }
        let is_sharded = self.parallel.is_sharded();
        let width = old.shard_len(ranks::count());
        let placed = |x: Result<Tensor>| Ok(x?.moved(weight.device())?.with_role(Role::Optimizer));
        let moments = |(name, (_, shape)): (&String, (DType, &[usize]))| match old.packing.get() {
            _ if !is_sharded => from.tensor(name),
            Some(bits) => from.shard(name, 1, &bits.shape(shape[1], width)),
            None => from.shard(name, shape[0], &[shape[0], width]),
        };
        let compensation = |name: &String| match is_sharded {
            true => from.shard(name, 1, &[1, width]),
            false => from.tensor(name)?.reshaped(weight.shape()),
        };
        let mut param = old.emptied();
        param.updates = saved.updates;
        param.recipe = old.recipe.clone();
        param.packing = old.packing.clone();
        param.state =
            saved.state.iter().zip(state).map(moments).map(placed).collect::<Result<_>>()?;
        param.compensation =
            saved.compensation.as_ref().map(compensation).map(placed).transpose()?;
        if self.groups.offloads() {
            param.offload()?;
        }
        Ok(param)
    }
}

impl Stored for Optimizer {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        require!(
            self.is_idle(),
            "checkpoint",
            "save between steps: this optimizer holds gradients"
        );
        let mut parameters = Vec::new();
        for (path, param) in self.paths(&to.model)?.into_iter().zip(self.groups.params_mut()) {
            parameters.push(save_param(param, path, self.parallel.is_sharded(), to)?);
        }
        // The state is copied, since the next step writes it in place while the file is written.
        let amax_history = self.amax_history()?.map(|x| x.state.copied(DType::F32)).transpose()?;
        let amax_history = amax_history.map(|x| to.add("amax_history", Snapshot::of(&x)));
        to.unhealthy_steps = to.unhealthy_steps.max(self.scaler.has_diverged().into());
        to_json(SavedOptimizer {
            settings: self.settings(),
            rates: self.groups.rules().iter().map(|rule| rule.lr).collect(),
            scaler: self.scaler.save(),
            rounding_rng: self.rounding_rng,
            accumulation_steps: self.parallel.accumulation_steps(),
            kept: Some(self.paths_in_fp32(&to.model)),
            amax_history,
            parameters,
        })
    }

    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>> {
        let saved: SavedOptimizer = from_json(saved)?;
        let old_params = self.groups.params();
        require_same(&saved.settings, &self.settings())?;
        let kept = self.paths_in_fp32(&from.model);
        if let Some(path) = saved.kept.iter().flat_map(|x| x.symmetric_difference(&kept)).next() {
            let change = if kept.contains(path) {
                "was not kept in FP32, and now is"
            } else {
                "was kept in FP32, and now is not"
            };
            return Err(Error::Mismatch(format!("{path} {change}")));
        }
        let own = self.paths(&from.model)?.into_iter().zip(old_params.iter().map(|x| x.group));
        if !own.eq(saved.parameters.iter().map(|x| (x.path.clone(), x.group))) {
            return Err(Error::Mismatch(
                "an optimizer has other parameters or groups than the one that was saved".into(),
            ));
        }
        // The recipe is applied before the saved weights arrive, so that they are not rounded
        // again.
        self.apply_recipe()?;
        self.device()?;
        let mut params = Vec::new();
        for (old, saved) in old_params.iter().zip(&saved.parameters) {
            params.push(self.load_param(old, saved, from)?);
        }
        let amax_history = self.load_amax_history(saved.amax_history.as_deref(), from)?;
        Ok(Box::new(move || {
            self.amax_history = amax_history.map_or_else(OnceLock::new, |x| Arc::new(x).into());
            self.groups.restore(params, saved.rates);
            self.scaler.restore(saved.scaler);
            self.parallel.expect_accumulation_steps(saved.accumulation_steps);
            self.rounding_rng = saved.rounding_rng;
            self.drop_gradients();
        }))
    }
}
