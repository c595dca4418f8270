//! `halfstep diagnose`: what a recipe harms, and which flags of `train` cure it.

use anyhow::{Result, ensure};
use halfstep::lab::{self, Run, Trial};
use halfstep::{LossScale, Precision};
use serde_json::json;

use crate::folder::Folder;
use crate::train::{self, Plan, TrainState};
use crate::{Command, Failure, hardware, streams};

const UNSCALED: LossScale = LossScale::Static(1.0);

#[derive(clap::Args)]
#[command(mut_args = train::hiding(&["sample", "watch", "tensorboard", "resume", "checkpoint_every"]))]
#[command(mut_arg("out", |flag| flag.help("A folder in which to save the JSON, as summary.json [default: nothing is saved]")))]
pub struct Flags {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub train: train::Flags,
}

pub fn run(Flags { json, train: given }: Flags) -> Result<(), Failure> {
    let Plan { flags, device, .. } = plan(&given)?;
    let mut recipe = flags.precision();
    // As in the optimizer, a scale of 1 adds nothing to a recipe that has no loss scale.
    let scale = given.loss_scale.filter(|&scale| scale != UNSCALED || recipe.loss_scale.is_some());
    recipe.loss_scale = scale.or(recipe.loss_scale);
    let words = |cured, kept: &[String]| words(&given, flags.precision(), recipe, cured, kept);
    let folder = given.out.clone().map(|out| Folder::create(Some(out))).transpose()?;

    // A trial gets the very words that a cure's `flags` will have, so that they give its loss.
    let train = |trial: &Trial, run: &mut Run| {
        let kept = trial.settings.iter().filter(|(key, _)| key == "keep-fp32");
        let kept = Vec::from_iter(kept.map(|(_, module)| module.clone()));
        let Command::Diagnose(mut flags) = crate::command(&words(trial.precision()?, &kept))?
        else {
            unreachable!("the subcommand is the same")
        };
        flags.train.out = None;
        flags.train.seed = trial.seed;
        train::rehearse(&mut TrainState::new(Plan::new(flags.train)?)?, run)
    };
    let mut report = match lab::diagnose(recipe).seed(flags.seed).run(train) {
        Ok(report) => report,
        Err(error) => {
            folder.into_iter().for_each(Folder::discard);
            return Err(Failure::Run(error.into()));
        }
    };
    report.cures.iter_mut().for_each(|cure| cure.flags = words(cure.precision, &cure.keep_fp32));

    let mut summary = hardware::described(json!(report), device)?;
    summary["settings"] = json!(flags);
    streams::show_as(json, &summary, &report);
    folder.map_or(Ok(()), |folder| folder.write_summary(summary)).map_err(Failure::Run)
}

/// Checks the flags and the data before any run, and fills in the defaults.
fn plan(given: &train::Flags) -> Result<Plan> {
    ensure!(!given.resume, "diagnose trains from step 1, so it cannot --resume");
    Plan::new(given.clone())
}

/// Returns the words that change the `given` command, so that it trains in `cured` and keeps `kept`.
/// `named` is the command's `--precision`, and `recipe` is that with the command's `--loss-scale`.
fn words(
    given: &train::Flags,
    named: Precision,
    recipe: Precision,
    cured: Precision,
    kept: &[String],
) -> Vec<String> {
    let mut words = Vec::new();
    let mut add = |flag: &str, value: String| words.extend([flag.into(), value]);
    // `--loss-scale` is refused beside a recipe that names a scale, so this is `cured` without one.
    let scales =
        [named.loss_scale, cured.loss_scale, None, Some(UNSCALED), Some(LossScale::Dynamic)];
    let mut variants = scales.into_iter().map(|scale| {
        let mut variant = cured;
        variant.loss_scale = scale;
        variant
    });
    let plain = variants.find(|variant| !variant.has_own_loss_scale()).unwrap_or(cured);
    if given.loss_scale.is_some() || plain == named {
        if plain != named {
            add("--precision", plain.to_string());
        }
        let scale = |recipe: Precision| recipe.loss_scale.unwrap_or(UNSCALED);
        if scale(cured) != scale(recipe) {
            add("--loss-scale", scale(cured).to_string());
        }
    } else if cured != named {
        add("--precision", cured.to_string());
    }
    // The flag would replace the modules that a TOML file keeps, so those are named again.
    let earlier = given.keep_fp32.iter().filter(|_| !kept.is_empty() && given.has_file());
    earlier.chain(kept).for_each(|module| add("--keep-fp32", module.clone()));
    words
}
