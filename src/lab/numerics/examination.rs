//! What [`diagnose`](crate::lab::diagnose()) does inside a run, after each of its steps.

use std::collections::HashMap;

use super::census::Census;
use super::harm::{ErrorMeter, Ranking};
use super::replay::Replay;
use crate::base::error::require;
use crate::lab::paths::Paths;
use crate::optim::{Step, UpdateStats};
use crate::tensor::observer::observe;
use crate::{Error, LossScale, Precision, Result};

/// A relative error of the gradient that does no harm. BF16's is about a hundredth.
const ACCURATE: f64 = 0.04;

/// Says whether a run should end now, given the losses of its steps so far.
pub type StopRule = Box<dyn Fn(&[f64]) -> bool + Send>;

/// The part of a run that serves a diagnosis. It changes no bit of the training.
pub struct Examination {
    /// The recipe that the run's optimizer must have.
    recipe: Precision,
    /// The modules that the run's optimizer must keep in FP32.
    kept: Vec<String>,
    pub losses: Vec<f64>,
    /// Why the run cannot stand for its trial, if its optimizer has other settings.
    pub misuse: Option<String>,
    pub stop_rule: Option<StopRule>,
    /// Whether the stop rule has ended the run.
    pub is_cut: bool,
    /// The model's sizes, which the first step fills in if they are asked for.
    pub sizes: Option<Sizes>,
    pub probes: Option<Probes>,
}

/// The sizes of a model's parts, from which the cost of a cure follows.
#[derive(Default)]
pub struct Sizes {
    pub modules: Vec<ModuleSize>,
    /// The module of each product, whether it is attention, and its floating-point operations.
    pub products: Vec<(String, bool, usize)>,
    /// The number of values in the optimizer's state, for each value of a trained parameter.
    pub moments: f64,
}

pub struct ModuleSize {
    pub path: String,
    /// The path by which a user knows the module. It differs from `path` for a tied head.
    pub name: String,
    pub is_tied_head: bool,
    /// The number of values in its parameters that are trained.
    pub values: usize,
}

/// The replays with which a few steps of the examined run are measured, and their results.
#[derive(Default)]
pub struct Probes {
    /// The number of steps between two checks. A check measures only the gradient's error.
    pub interval: u64,
    /// The most checks that become probes. A probe also ranks the modules and replays other recipes.
    pub allowed: usize,
    /// Recipes that have one pass exact, each with the sum of its errors over the probes.
    pub ablations: Vec<(Precision, f64)>,
    /// Recipes that may be cures, each with the sum of its lasting errors over the probes.
    pub candidates: Vec<(Precision, f64)>,
    /// The sum of the lasting errors of the run's own recipe.
    pub lasting_error: f64,
    pub ranking: Ranking,
    /// The gradient's error at each check.
    pub errors: Vec<f64>,
    /// A few modules that made a step finite when they were kept in FP32.
    pub overflowing: Vec<String>,
    /// For each module, how much of its intended movement the rounding of its weights lost.
    pub lost_movement: HashMap<String, f64>,
    /// For each module, how many values of its moments were flushed or clamped.
    pub lost_moments: HashMap<String, f64>,
    /// Whether a step overflowed, and not merely because a dynamic loss scale was finding its level.
    has_overflowed: bool,
    pub replays: u64,
    /// The gradient's error at each probe.
    probed_errors: Vec<f64>,
    next_check: u64,
}

impl Examination {
    pub fn new(recipe: Precision, kept: Vec<String>) -> Self {
        Self {
            recipe,
            kept,
            losses: Vec::new(),
            misuse: None,
            stop_rule: None,
            is_cut: false,
            sizes: None,
            probes: None,
        }
    }

    /// Whether the step with this number must report what rounding did to its updates.
    pub fn needs_updates(&self, number: u64) -> bool {
        self.probes.as_ref().is_some_and(|probes| number >= probes.next_check)
    }

    /// Records a step, and measures it if that is due. It fails if the run should end here.
    pub fn after_step(
        &mut self,
        step: &Step,
        updates: &[UpdateStats],
        mut replay: Replay,
        paths: &dyn Fn() -> Paths,
    ) -> Result<()> {
        if self.losses.is_empty() {
            self.misuse = self.find_misuse(&replay, &paths());
            if let Some(sizes) = &mut self.sizes {
                *sizes = Sizes::of(&mut replay, &paths())?;
            }
        }
        self.misuse.iter().try_for_each(|why| Err(Error::op("diagnose", why)))?;
        self.losses.push(step.loss);
        if let Some(probes) = &mut self.probes {
            probes.after_step(self.losses.len() as u64, step, updates, replay, paths)?;
        }
        self.is_cut |= self.stop_rule.as_ref().is_some_and(|stops| stops(&self.losses));
        require!(!self.is_cut, "diagnose", "this trial has shown enough, and ends here");
        Ok(())
    }

    fn find_misuse(&self, Replay { optimizer, .. }: &Replay, paths: &Paths) -> Option<String> {
        // No loss scale is the same as a scale of 1.
        let normal = |recipe: Precision| {
            let loss_scale = recipe.loss_scale.or(Some(LossScale::Static(1.0)));
            Precision { loss_scale, ..recipe }
        };
        if normal(optimizer.recipe()) != normal(self.recipe) {
            return Some(format!(
                "the trial is of {}, but the optimizer runs {}; give it trial.precision(), and \
                 set no loss scale apart from that",
                self.recipe,
                optimizer.recipe()
            ));
        }
        let kept = paths.parameters(&Vec::from_iter(self.kept.iter().map(String::as_str)));
        (!kept.iter().all(|parameter| optimizer.keeps_in_fp32(parameter))).then(|| {
            let kept = self.kept.join(", ");
            format!(
                "the trial keeps {kept} in FP32; give keep_fp32 the result of trial.kept(&model)"
            )
        })
    }
}

impl Sizes {
    /// Measures a model whose `replay` runs in FP32.
    fn of(replay: &mut Replay, paths: &Paths) -> Result<Self> {
        let (result, census) = observe::<Census, _>(|| replay.run(None, &[]));
        let mut trained = HashMap::new();
        for UpdateStats { parameter, gradient, .. } in result?.1 {
            *trained.entry(paths.module(Some(parameter.id()))).or_default() +=
                gradient.map_or(0, |gradient| gradient.len());
        }
        let size = |path: &str| ModuleSize {
            path: path.into(),
            name: paths.name(path).into(),
            is_tied_head: census.head.ops.iter().any(|&(id, _)| paths.module(id) == path),
            values: trained.get(path).copied().unwrap_or(0),
        };
        let products = census.products.iter();
        let products = products.map(|x| (paths.module(x.module).into(), x.is_attention, x.flops));
        let values = trained.values().sum::<usize>().max(1);
        Ok(Self {
            modules: paths.modules().into_iter().map(size).collect(),
            products: products.collect(),
            moments: replay.optimizer.state_bytes() as f64 / (4 * values) as f64,
        })
    }
}

impl Probes {
    /// The gradient's error, averaged over the checks.
    pub fn mean_error(&self) -> Option<f64> {
        (!self.errors.is_empty())
            .then(|| self.errors.iter().sum::<f64>() / self.errors.len() as f64)
    }

    /// Whether the gradients were too near FP32's to explain a gap in the loss.
    pub fn are_accurate(&self) -> bool {
        !self.has_overflowed && self.mean_error().is_some_and(|error| error < ACCURATE)
    }

    fn after_step(
        &mut self,
        number: u64,
        step: &Step,
        updates: &[UpdateStats],
        replay: Replay,
        paths: &dyn Fn() -> Paths,
    ) -> Result<()> {
        let recipe = replay.optimizer.recipe();
        let is_finite = step.loss.is_finite();
        let is_searching = recipe.loss_scale == Some(LossScale::Dynamic) && step.loss_scale > 1.0;
        if step.skipped && is_finite && is_searching {
            return Ok(());
        }
        let is_first_overflow = (step.skipped || !is_finite) && !self.has_overflowed;
        self.has_overflowed |= is_first_overflow;
        if number < self.next_check && !is_first_overflow {
            return Ok(());
        }
        self.next_check = number + self.interval;
        let paths = &paths();
        self.count_losses(updates, paths);
        let Some(mut meter) = ErrorMeter::new(replay, paths, step.loss_scale)? else {
            self.replays += 1;
            return Ok(());
        };
        let error = meter.error(recipe, &[])?;
        self.errors.push(error);

        // The first checks are probes, and one probe is saved for a fault that appears later.
        let done = self.probed_errors.len();
        let is_news = error > ACCURATE && self.probed_errors.iter().all(|&x| error > 2.0 * x);
        if done == 0 || done + 1 < self.allowed || is_news && done < self.allowed {
            self.probed_errors.push(error);
            self.probe(&mut meter)?;
        }
        if is_first_overflow && !recipe.is_simulated() {
            // An overflow may need several modules to be kept at once, which no ranking shows.
            let report = meter.replay.trace_anomaly(step.loss_scale, paths)?;
            self.replays += report.replays;
            self.overflowing = report.to_keep;
        }
        self.replays += meter.replays;
        Ok(())
    }

    fn probe(&mut self, meter: &mut ErrorMeter) -> Result<()> {
        self.ranking.add(meter.rank()?);
        self.lasting_error += meter.lasting_error(meter.replay.optimizer.recipe())?;
        // A recipe that this model or this device cannot run removes no error.
        for (recipe, sum) in &mut self.ablations {
            *sum += meter.error(*recipe, &[]).unwrap_or(f64::INFINITY);
        }
        for (recipe, sum) in &mut self.candidates {
            *sum += meter.lasting_error(*recipe).unwrap_or(f64::INFINITY);
        }
        Ok(())
    }

    /// Adds what storing the weights and the moments lost in one step.
    fn count_losses(&mut self, updates: &[UpdateStats], paths: &Paths) {
        for UpdateStats { parameter, moved: [intended, achieved], moments, .. } in updates {
            let module = paths.module(Some(parameter.id()));
            let lost = (intended - achieved).abs();
            *self.lost_movement.entry(module.into()).or_default() +=
                if lost.is_finite() { lost } else { 0.0 };
            *self.lost_moments.entry(module.into()).or_default() +=
                moments.iter().map(|x| (x.flushed + x.overflowed) as f64).sum::<f64>();
        }
    }
}
