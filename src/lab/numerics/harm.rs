//! Measuring how far a step's gradients are from FP32's, and how much of that each module causes.
//!
//! Findings and [`diagnose`](crate::lab::diagnose()) both rank modules with the code in this file.

use std::collections::HashMap;

use super::replay::Replay;
use super::watcher::squared_norm;
use crate::lab::paths::Paths;
use crate::optim::{Optimizer, UpdateStats};
use crate::{LossScale, Parameter, Precision, Result, Tensor, ranks};

/// A module's relative error counts as at most this, and so does one that is not finite.
const MOST_ERROR: f64 = 20.0;
/// An error that is noise of mean 0 counts with this share of its square, since steps average it out.
const NOISE_WEIGHT: f64 = 0.25;

/// Gradients without their loss scale, by the id of their parameter.
type Gradients = HashMap<u64, Tensor>;

/// Replays one step in several ways, and compares the gradients of each with those in FP32.
pub struct ErrorMeter<'a, 'w> {
    pub replay: Replay<'a, 'w>,
    paths: &'a Paths,
    /// The loss scale that the step used.
    loss_scale: f64,
    exact: Gradients,
    /// Each module that has a gradient in FP32, with its parameters and that gradient's squared norm.
    modules: Vec<(Vec<Parameter>, f64)>,
    /// The number of replays so far.
    pub replays: u64,
}

/// The gradient's error in a recipe, and the error that is left when each module alone is exact.
#[derive(Clone, Default)]
pub struct Ranking {
    pub error: f64,
    pub left: Vec<(String, f64)>,
}

impl Ranking {
    /// Adds the measurements of another step of the same model.
    pub fn add(&mut self, other: Self) {
        self.error += other.error;
        if self.left.is_empty() {
            self.left = other.left;
        } else {
            self.left.iter_mut().zip(other.left).for_each(|(sum, (_, left))| sum.1 += left);
        }
    }

    /// Returns the share of the error that is gone if `left` remains of it.
    pub fn removed(&self, left: f64) -> f64 {
        if self.error > 0.0 { (1.0 - left / self.error).max(0.0) } else { 0.0 }
    }

    /// Lists each module with the share of the error that it causes, from the greatest share down.
    pub fn harms(&self) -> Vec<(&str, f64)> {
        let mut harms =
            Vec::from_iter(self.left.iter().map(|(x, left)| (&**x, self.removed(*left))));
        harms.sort_by(|a, b| b.1.total_cmp(&a.1));
        harms
    }
}

fn unscaled(updates: Vec<UpdateStats>, loss_scale: f64) -> Result<Gradients> {
    let found = updates.into_iter().filter_map(|x| Some((x.parameter.id(), x.gradient?)));
    let divided = |x: Tensor| match x.shard() {
        _ if loss_scale == 1.0 => Ok(x),
        Some(shard) => Ok(Tensor::from_shard(&(shard / loss_scale)?, x.shape())),
        None => x / loss_scale,
    };
    found.map(|(id, x)| Ok((id, divided(x)?))).collect()
}

/// Returns the squared distance between two sets of gradients of `parameters`.
fn distance(parameters: &[Parameter], a: &Gradients, b: &Gradients) -> Result<f64> {
    let of_one = |parameter: &Parameter| match [a, b].map(|all| all.get(&parameter.id())) {
        [Some(a), Some(b)] => squared_norm(&(a - b)?),
        [Some(only), None] | [None, Some(only)] => squared_norm(&only.gathered()?),
        [None, None] => Ok(0.0),
    };
    parameters.iter().map(of_one).sum()
}

impl<'a, 'w> ErrorMeter<'a, 'w> {
    /// Runs the step in FP32. It returns `None` if that gives no finite gradient to compare with.
    pub fn new(
        mut replay: Replay<'a, 'w>,
        paths: &'a Paths,
        loss_scale: f64,
    ) -> Result<Option<Self>> {
        let mut exact = unscaled(replay.run(None, &[])?.1, 1.0)?;
        exact.retain(|_, gradient| !gradient.is_empty());
        let mut modules = Vec::new();
        for module in paths.modules() {
            let mut parameters = paths.parameters(&[module]);
            parameters.retain(|parameter| exact.contains_key(&parameter.id()));
            let norm = distance(&parameters, &exact, &Gradients::new())?;
            modules.extend((norm != 0.0).then_some((parameters, norm)));
        }
        let is_usable = !modules.is_empty() && modules.iter().all(|(_, norm)| norm.is_finite());
        Ok(is_usable.then_some(Self { replay, paths, loss_scale, exact, modules, replays: 1 }))
    }

    /// Replays the step, and returns its gradients. Each `draw` rounds with other random numbers.
    fn gradients(
        &mut self,
        recipe: Precision,
        loss_scale: f64,
        kept: &[Parameter],
        draw: u64,
    ) -> Result<Gradients> {
        self.replays += 1;
        let mut context = self.replay.context.clone();
        context.rng.roundings += draw << 32;
        let Replay { optimizer, work, .. } = &mut self.replay;
        let mut replay = Replay { optimizer, context: &context, work };
        unscaled(replay.run_in(recipe, Some(loss_scale), kept)?.1, loss_scale)
    }

    /// Returns each module's squared distance between `a` and `b`, relative to its exact gradient.
    fn distances(&self, a: &Gradients, b: &Gradients) -> Result<Vec<f64>> {
        self.modules.iter().map(|(own, norm)| Ok(distance(own, a, b)? / norm)).collect()
    }

    /// Averages the modules' relative errors, given their squares. Each module counts alike, because
    /// AdamW moves them alike, and the mean is of logarithms so that no one module decides it.
    fn average(squares: &[f64]) -> f64 {
        // `min` also replaces a NaN.
        let sum: f64 = squares.iter().map(|x| x.sqrt().min(MOST_ERROR).ln_1p()).sum();
        (sum / squares.len() as f64).exp_m1()
    }

    /// Measures the gradient's error in `recipe` at the step's loss scale, with `kept` in FP32.
    pub fn error(&mut self, recipe: Precision, kept: &[Parameter]) -> Result<f64> {
        let gradients = self.gradients(recipe, self.loss_scale, kept, 0)?;
        Ok(Self::average(&self.distances(&gradients, &self.exact)?))
    }

    /// Measures the error that training in `recipe` would feel. The recipe's own loss scale applies,
    /// and the noise of stochastic rounding counts for less than a bias does.
    pub fn lasting_error(&mut self, recipe: Precision) -> Result<f64> {
        let is_own = recipe.loss_scale == self.replay.optimizer.recipe().loss_scale;
        let scales = match recipe.loss_scale {
            _ if is_own => vec![self.loss_scale],
            Some(LossScale::Static(scale)) => vec![scale],
            // A dynamic scale falls until the gradients are finite.
            Some(LossScale::Dynamic) => vec![65536.0, 4096.0, 256.0, 4.0, 1.0 / 64.0],
            None => vec![1.0],
        };
        let mut squares = Vec::new();
        for scale in scales {
            let first = self.gradients(recipe, scale, &[], 0)?;
            squares = self.distances(&first, &self.exact)?;
            if squares.iter().any(|square| !square.is_finite()) {
                continue;
            }
            if recipe.roundings().iter().any(|rounding| rounding.stochastic) {
                // Two draws have the same bias, so half their squared distance is the variance.
                let second = self.gradients(recipe, scale, &[], 1)?;
                for (square, apart) in squares.iter_mut().zip(self.distances(&first, &second)?) {
                    *square = (*square - apart / 2.0).max(0.0) + NOISE_WEIGHT * apart / 2.0;
                }
            }
            break;
        }
        Ok(Self::average(&squares))
    }

    /// Replays the step once for each module, with that module alone kept in FP32.
    pub fn rank(&mut self) -> Result<Ranking> {
        let recipe = self.replay.optimizer.recipe();
        let mut ranking = Ranking { error: self.error(recipe, &[])?, left: Vec::new() };
        for module in self.paths.modules() {
            let left = self.error(recipe, &self.paths.parameters(&[module]))?;
            ranking.left.push((module.into(), left));
        }
        Ok(ranking)
    }
}

/// Runs `check`, which may ask once for the ranking that `rank` measures. Whether it asks depends on
/// this process's own readings. But sharded weights need all ranks for a replay, so rank 0 then decides.
pub fn with_ranking(
    optimizer: &Optimizer,
    rank: &mut dyn FnMut() -> Option<Ranking>,
    check: impl FnOnce(&mut dyn FnMut() -> Option<Ranking>),
) -> Result<()> {
    if !optimizer.has_sharded_weights() {
        check(rank);
        return Ok(());
    }
    let mut ask = |wants: bool| Ok(ranks::gather(&wants)?[0].then(&mut *rank).flatten());
    let mut answer: Option<Result<_>> = (ranks::rank() > 0).then(|| ask(false));
    check(&mut || answer.get_or_insert_with(|| ask(true)).as_ref().ok()?.clone());
    answer.unwrap_or_else(|| ask(false)).map(drop)
}
