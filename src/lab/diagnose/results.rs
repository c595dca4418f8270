//! The results of a diagnosis, and their text.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::Precision;
use crate::base::words::plural;
use crate::lab::wording::{figure, percent, printable};

/// The text lists at most this many modules.
const MOST_MODULES: usize = 5;

/// What [`diagnose`](super::diagnose) found. Each loss is an [`Outcome::loss`](crate::lab::Outcome::loss).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiagnosisReport {
    /// The recipe that was examined.
    #[serde(serialize_with = "name")]
    pub precision: Precision,
    /// Whether the recipe harms the run.
    pub verdict: Verdict,
    /// The examined run's loss, unless it failed.
    pub loss: Option<f64>,
    /// Why the examined run failed, if it did.
    pub error: Option<String>,
    /// The loss of the same run in FP32, unless that diverged.
    pub fp32_loss: Option<f64>,
    /// How the run in FP32 diverged, if it did.
    pub fp32_error: Option<String>,
    /// The relative error of a module's gradient, averaged over the modules and over some steps.
    pub gradient_error: Option<f64>,
    /// Every module, with the most harmful first.
    pub modules: Vec<ModuleHarm>,
    /// Every pass that the recipe rounds, with the most harmful first.
    pub passes: Vec<PassHarm>,
    /// The cures that closed at least a tenth of the gap in a whole run, with the lowest loss first.
    pub cures: Vec<Cure>,
    /// The changes that were tried and did too little, in words.
    pub rejected: Vec<String>,
    /// The steps and replays of the whole diagnosis, divided by the steps of one run.
    pub work: f64,
}

/// Whether a recipe harms a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// The run ends as well as in FP32.
    Sound,
    /// The run ends above FP32, but chance explains that.
    Noise,
    /// The run fails, or ends clearly above FP32.
    Harmed,
    /// The run diverges in FP32, so there is no loss for a cure to recover.
    FailsInFp32,
}

/// How much of a recipe's damage arises in one module.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleHarm {
    /// The module's path. A module that has several, as a tied head does, gets the head's.
    pub module: String,
    /// The share of the damage that goes when this module alone is exact, from 0 to 1.
    pub harm: f64,
    /// Whether the module is both an embedding and the output head.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_tied_head: bool,
}

/// How much of a recipe's damage arises in one pass.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PassHarm {
    /// The pass, by its name in a recipe: `forward-inputs`, `forward-weights`, `backward`, `weights`
    /// or `moments`.
    pub pass: &'static str,
    /// The share of the damage that goes when this pass alone is exact, from 0 to 1.
    pub harm: f64,
}

/// A change that was tried in a whole run, from the same seed as the examined one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cure {
    /// The change, in words.
    pub change: String,
    /// The recipe with the change.
    #[serde(serialize_with = "name")]
    pub precision: Precision,
    /// The modules to keep in FP32, beside any that the examined run kept.
    pub keep_fp32: Vec<String>,
    /// The words that make the change in `halfstep train`.
    pub flags: Vec<String>,
    /// The loss of the run with the change.
    pub loss: f64,
    /// The share of the gap between the examined run and FP32 that the change closed.
    pub recovered: f64,
    /// The share of the floating-point operations in products that the change makes wide.
    pub wide_flops: f64,
    /// The bits that the scales of blocks add to each value of a product's factors, on average.
    pub extra_bits: f64,
    /// The bytes that the change adds to the weights and the optimizer's state.
    pub extra_bytes: i64,
}

fn name<S: Serializer>(precision: &Precision, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(precision)
}

impl DiagnosisReport {
    fn headline(&self) -> String {
        let ending = |loss: Option<f64>, error: &Option<String>| match (loss, error) {
            (Some(loss), _) => format!("ends at a loss of {}", figure(loss)),
            (None, Some(error)) => format!("fails: {}", error.trim_end_matches('.')),
            (None, None) => "fails".into(),
        };
        let verdict = match self.verdict {
            Verdict::Sound => "There is nothing to cure.",
            Verdict::Noise => "Chance explains the difference, so there is nothing to cure.",
            Verdict::FailsInFp32 => "So the precision is not the cause, and no cure was tried.",
            Verdict::Harmed if self.cures.is_empty() => {
                "No change that was tried closes a tenth of the gap. The recipe may need more bits."
            }
            Verdict::Harmed => "The recipe harms this run.",
        };
        let own = ending(self.loss, &self.error);
        let exact = ending(self.fp32_loss, &self.fp32_error);
        format!("In {} the run {own}. In FP32 it {exact}. {verdict}", self.precision)
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.headline()];
        if let Some(error) = self.gradient_error {
            lines.push(format!(
                "A module's gradient is typically off FP32's by {:.1}% of its size.",
                100.0 * error
            ));
        }
        // Harm is a share of the damage, so it would only alarm where there is no damage to speak of.
        if self.verdict != Verdict::Harmed {
            return lines;
        }
        lines.extend(["".into(), " harm  module".into()]);
        for ModuleHarm { module, harm, is_tied_head } in self.modules.iter().take(MOST_MODULES) {
            let note = if *is_tied_head { " (the output head, tied to the embedding)" } else { "" };
            lines.push(format!("{:>5}  {module}{note}", percent(*harm)));
        }
        if let Some(rest @ 1..) = self.modules.len().checked_sub(MOST_MODULES) {
            lines.push(format!("       and {}", plural(rest, "other module")));
        }
        lines.extend(["".into(), " harm  pass".into()]);
        lines.extend(self.passes.iter().map(|x| format!("{:>5}  {}", percent(x.harm), x.pass)));
        if !self.cures.is_empty() {
            lines.extend([
                "".into(),
                "     loss  recovered  wide FLOPs  extra bits  extra MB  cure".into(),
            ]);
        }
        for cure in &self.cures {
            let loss = figure(cure.loss);
            let recovered = format!("{:.0}%", 100.0 * cure.recovered);
            let wide = percent(cure.wide_flops);
            let bits = cure.extra_bits;
            let megabytes = cure.extra_bytes as f64 / 1e6;
            let figures =
                format!("{loss:>9}  {recovered:>9}  {wide:>10}  {bits:>10.2}  {megabytes:>8.2}");
            lines.push(format!("{figures}  {}:", cure.change));
            lines.push(format!("{}    {}", " ".repeat(figures.len()), cure.flags.join(" ")));
        }
        if !self.rejected.is_empty() {
            lines.extend([
                "".into(),
                format!("These did too little: {}.", self.rejected.join("; ")),
            ]);
        }
        lines
    }
}

impl fmt::Display for DiagnosisReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.lines().iter().map(|line| printable(line))).join("\n"))
    }
}
