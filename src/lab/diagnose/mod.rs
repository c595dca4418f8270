//! Finding what a recipe harms, and testing cures for it.
//!
//! A diagnosis trains in FP32 and in the recipe, and measures a few steps of the second run by
//! replays. If there is a `gap` between their losses that `chance` does not explain, `blame` divides
//! it among the passes and the modules, and `search` tries the `changes` that the replays favour.

mod blame;
mod chance;
mod changes;
mod cost;
mod gap;
pub mod results;
mod search;
mod trials;

use std::fmt::Display;

use super::numerics::examination::{Probes, Sizes};
use super::{Run, Trial};
use crate::base::error::require;
use crate::{Error, Precision, Result, ranks};
use blame::Shares;
use gap::Gap;
use results::{DiagnosisReport, Verdict};
use search::Search;
use trials::Trials;

/// Makes a [`Diagnoser`], which finds what `precision` harms in your training and tests cures.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{AdamW, Optimizer};
/// use halfstep::{Device, Precision, Tensor, lab, ops};
///
/// let report = lab::diagnose(Precision::BF16_PURE).run(|trial, run| {
///     let model = Linear::new(8, 8, Device::Cpu)?;
///     let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-4))
///         .precision(trial.precision()?)
///         .keep_fp32(trial.kept(&model)?);
///     for _ in 0..200 {
///         let x = Tensor::randn(&[32, 8], Device::Cpu)?;
///         run.step(&model, &mut optimizer, |optimizer| {
///             let loss = optimizer.autocast(|| ops::mse_loss(&model.forward(&x)?, &x))?;
///             optimizer.backward(&loss)?;
///             optimizer.step()
///         })?;
///     }
///     Ok::<_, halfstep::Error>(())
/// })?;
/// println!("{report}");
/// assert_eq!(report.passes[0].pass, "weights");
/// assert!(report.cures[0].recovered > 0.9);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn diagnose(precision: Precision) -> Diagnoser {
    Diagnoser { precision, seed: 1, quiet: false }
}

/// The settings of a diagnosis, which [`diagnose`] makes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Diagnoser {
    precision: Precision,
    seed: u64,
    quiet: bool,
}

impl Diagnoser {
    /// Sets the [seed](crate::seed) from which every run starts. It is 1 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Stops the diagnosis from printing a line as each run begins.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Calls `train` for the run in FP32, for the run in the recipe, and for each cure that is tried.
    ///
    /// `train` builds a model, gives its optimizer [`Trial::precision`] and [`Trial::kept`], and takes
    /// its steps through the [`Run`]. It must return the error of a step, because that is how a trial
    /// is cut short. All trials together take at most eight times the steps of one whole run, unless
    /// a run has fewer steps than about twice the number of modules.
    ///
    /// A run that diverges is a result like any other. This fails if the run in FP32 returns any other
    /// error, if the recipe cannot take a single step, or if there are several [ranks].
    pub fn run<E: Display>(
        &self,
        mut train: impl FnMut(&Trial, &mut Run) -> Result<(), E>,
    ) -> Result<DiagnosisReport> {
        require!(
            ranks::count() == 1,
            "diagnose",
            "it runs on one rank; start it without a launcher"
        );
        self.precision.check()?;
        let train =
            &mut |trial: &Trial, run: &mut Run| train(trial, run).map_err(|x| format!("{x:#}"));
        examine(self.precision, &mut Trials { train, seed: self.seed, quiet: self.quiet, spent: 0 })
    }
}

/// Plans the replays in a run of `steps` steps, so that they take about as long as half of the run.
fn plan_probes(recipe: Precision, sizes: &Sizes, steps: u64) -> Probes {
    let mut probes = Probes::default();
    probes.ablations.extend(blame::ablations(recipe).into_iter().map(|(_, x)| (x, 0.0)));
    probes.candidates.extend(changes::of_products(recipe).iter().map(|x| (x.recipe(recipe), 0.0)));
    let replays = sizes.modules.len() + probes.ablations.len() + probes.candidates.len();
    probes.allowed = (steps as usize / (2 * replays).max(1)).clamp(1, 4);
    probes.interval = steps.div_ceil(8).max(10);
    probes
}

fn examine(recipe: Precision, trials: &mut Trials) -> Result<DiagnosisReport> {
    let failed = |what: &str, error: Option<String>| {
        let reason = error.unwrap_or("it took no step through the Run that it was given".into());
        Error::op("diagnose", format!("the run in {what} failed: {reason}"))
    };
    let exact = trials.run("Training in FP32", Precision::FP32, Vec::new(), |examination| {
        examination.sizes = Some(Sizes::default());
    })?;
    let steps = exact.seen.losses.len() as u64;
    if steps == 0 || exact.loss.is_none() && !exact.has_diverged {
        return Err(failed("FP32", exact.error));
    }
    let sizes = &exact.seen.sizes.unwrap_or_default();
    let examined =
        trials.run(&format!("Training in {recipe}"), recipe, Vec::new(), |examination| {
            examination.probes = Some(plan_probes(recipe, sizes, steps));
        })?;
    if examined.seen.losses.is_empty() {
        return Err(failed(&recipe.to_string(), examined.error));
    }
    let probes = &examined.seen.probes.unwrap_or_default();
    let mut report = DiagnosisReport {
        precision: recipe,
        verdict: Verdict::FailsInFp32,
        loss: examined.loss,
        error: examined.error,
        fp32_loss: exact.loss,
        fp32_error: exact.error,
        gradient_error: probes.mean_error(),
        modules: Shares::OF_GRADIENT.modules(sizes, probes),
        passes: Shares::OF_GRADIENT.passes(recipe, probes),
        cures: Vec::new(),
        rejected: Vec::new(),
        work: 0.0,
    };

    if let Some(exact_loss) = exact.loss {
        let gap = &Gap::new((&exact.seen.losses, exact_loss), (&examined.seen.losses, report.loss));
        let is_in_question = report.loss.is_some() && gap.size() > gap.tolerance();
        let noise = if is_in_question { chance::noise(trials, recipe, gap, probes)? } else { 0.0 };
        report.verdict = match gap.size() {
            _ if report.loss.is_none() => Verdict::Harmed,
            size if size <= gap.tolerance() => Verdict::Sound,
            size if size <= noise => Verdict::Noise,
            _ => Verdict::Harmed,
        };
        if report.verdict == Verdict::Harmed {
            let shares = Shares::measure(trials, recipe, gap, probes.are_accurate())?;
            report.modules = shares.modules(sizes, probes);
            report.passes = shares.passes(recipe, probes);
            let mut search = Search::new(recipe, sizes, gap);
            search.propose_all(&shares, probes, &report.modules);
            // A run that ended early was cheap, so its diagnosis settles for one good cure.
            let wanted = if (examined.seen.losses.len() as u64) < steps { 1 } else { 3 };
            search.run(trials, steps, noise / 2.0, wanted)?;
            report.cures = search.cures;
            report.rejected = search.rejected;
        }
    }
    report.work = trials.spent as f64 / steps as f64;
    Ok(report)
}
