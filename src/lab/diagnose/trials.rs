//! The paired runs of a diagnosis, and the count of the steps that they take.

use super::changes::Remedy;
use super::gap::Gap;
use crate::lab::numerics::examination::Examination;
use crate::lab::paths::Paths;
use crate::lab::wording::{printable, say};
use crate::lab::{Fault, Run, Trial};
use crate::nn::Module;
use crate::{Error, Parameter, Precision, Result};

const KEEP: &str = "keep-fp32";

impl Trial {
    /// Returns the parameters that this trial keeps in FP32, for
    /// [`Optimizer::keep_fp32`](crate::optim::Optimizer::keep_fp32). They are those of each module
    /// that a key `keep-fp32` names, and there are none without that key.
    pub fn kept(&self, model: &(impl Module + ?Sized)) -> Result<Vec<Parameter>> {
        let paths = Paths::of(model);
        let mut kept = Vec::new();
        for (_, module) in self.settings.iter().filter(|(key, _)| key == KEEP) {
            let own = paths.parameters(&[module]);
            kept.extend(if own.is_empty() { model.parameters_at(module)? } else { own });
        }
        Ok(kept)
    }
}

/// The user's closure, with its error as text.
pub type Train<'a> = dyn FnMut(&Trial, &mut Run) -> Result<(), String> + 'a;

/// Runs the trials of a diagnosis, all from one seed.
pub struct Trials<'a> {
    pub train: &'a mut Train<'a>,
    pub seed: u64,
    pub quiet: bool,
    /// The steps and replays so far.
    pub spent: u64,
}

/// How a trial ended.
pub struct Ending {
    pub loss: Option<f64>,
    pub error: Option<String>,
    pub has_diverged: bool,
    pub seen: Examination,
}

impl Trials<'_> {
    /// Runs one trial. `prepare` says what to measure in it, and when to cut it short.
    pub fn run(
        &mut self,
        purpose: &str,
        recipe: Precision,
        kept: Vec<String>,
        prepare: impl FnOnce(&mut Examination),
    ) -> Result<Ending> {
        if !self.quiet {
            say(printable(purpose));
        }
        let mut settings = vec![("precision".to_owned(), recipe.to_string())];
        settings.extend(kept.iter().map(|module| (KEEP.into(), module.clone())));
        let mut run = Run::new(purpose);
        run.on_finding(|_| ());
        if recipe != Precision::FP32 {
            // Tracing these faults takes replays, and the diagnosis makes its own.
            run.ignore(Fault::NotFinite);
        }
        prepare(run.examination.insert(Examination::new(recipe, kept)));

        crate::seed(self.seed);
        let result = (self.train)(&Trial { settings, seed: self.seed, folder: None }, &mut run);
        let seen = run.examination.take().filter(|_| !run.is_stopped);
        let seen =
            seen.ok_or_else(|| Error::op("diagnose", "a run was stopped, or was replaced"))?;
        seen.misuse.iter().try_for_each(|why| Err(Error::op("diagnose", why)))?;
        self.spent += seen.losses.len() as u64 + seen.probes.as_ref().map_or(0, |x| x.replays);
        match result {
            Err(error) => run.fail(error),
            // A script need not ask for a verdict, so its run is judged here.
            Ok(()) if !run.has_diverged => _ = run.verdict(|| Ok(Vec::new())),
            Ok(()) => {}
        }
        let has_diverged = run.has_diverged;
        let outcome = run.finish()?;
        Ok(Ending { loss: outcome.loss, error: outcome.error, has_diverged, seen })
    }

    /// Runs `recipe` until the gap shows, and returns the share of the gap that it has closed.
    pub fn run_short(&mut self, purpose: &str, recipe: Precision, gap: &Gap) -> Result<f64> {
        let step = gap.telling_step();
        let ending = self.run(purpose, recipe, Vec::new(), |examination| {
            examination.stop_rule = Some(Box::new(move |losses| losses.len() >= step));
        })?;
        Ok(gap.recovered_at(&ending.seen.losses, step).clamp(0.0, 1.0))
    }

    /// Runs a remedy, but cuts it short if it has not closed `least` of the gap when that shows.
    pub fn run_remedy(
        &mut self,
        recipe: Precision,
        remedy: &Remedy,
        gap: &Gap,
        least: f64,
    ) -> Result<Ending> {
        let step = gap.telling_step();
        let gap = gap.clone();
        let is_hopeless =
            move |losses: &[f64]| losses.len() == step && gap.recovered_at(losses, step) < least;
        self.run(&format!("Trying to {remedy}"), remedy.recipe(recipe), remedy.kept(), |x| {
            x.stop_rule = Some(Box::new(is_hopeless));
        })
    }
}
