//! The defaults that depend on the data and on the model: a run's context, length, rate and adapters.

use anyhow::{Result, ensure};
use halfstep::models::Config;
use halfstep::text::{Batches, Corpus};

use super::flags::{Flags, STEPS};
use super::previous::Previous;
use crate::inputs;

/// A published model is tuned on records for this many epochs.
const EPOCHS: f64 = 3.0;
/// That is never fewer steps than this, which it takes to learn anything.
const MIN_STEPS: u32 = 20;
/// Adapters start from nothing, and take about this many steps to learn the answers of a few records.
const ADAPTER_STEPS: u32 = 200;
/// They get no more epochs than this for those steps, since more would teach them nothing new.
const ADAPTER_EPOCHS: f64 = 15.0;
/// Up to this width, adapters on few records take twice the usual rate, since their run is short.
const SMALL_WIDTH: usize = 1024;
/// With one alpha for all ranks, the same learning rate suits them all.
const ALPHA: f64 = 32.0;

impl Flags {
    /// Whether the run takes the defaults for tuning a model on records with prompts or turns.
    fn tunes_on_prompts(&self, corpus: &Corpus) -> bool {
        self.from.is_some() && corpus.has_prompts() && !self.has_old_tuning
    }

    pub(super) fn fill_context(&mut self, config: &Config, corpus: &Corpus) -> Result<()> {
        let for_records = self.tunes_on_prompts(corpus).then(|| inputs::record_context(config));
        self.context = Some(inputs::context(self.context.or(for_records), config)?);
        Ok(())
    }

    /// Gives the config the adapters that the flags ask for. If it has an adapter from `--from`, that
    /// one is trained further, and the flags take its settings.
    pub(super) fn fill_lora(&mut self, config: &mut Config, corpus: &Corpus) -> Result<()> {
        if let Some((rank, alpha)) = config.lora_rank().zip(config.lora_alpha()) {
            let agrees = *self.lora.get_or_insert(rank) == rank
                && *self.lora_alpha.get_or_insert(alpha) == alpha
                && self.lora_targets.is_none();
            ensure!(
                agrees,
                "--from is an adapter of rank {rank} and alpha {alpha}, which is trained further as it is; leave out --lora, --lora-alpha and --lora-targets"
            );
            return Ok(());
        }
        let Some(rank) = self.lora else {
            let is_given = self.lora_alpha.is_some() || self.lora_targets.is_some();
            ensure!(!is_given, "--lora-alpha and --lora-targets need --lora, the adapters' rank");
            return Ok(());
        };
        config.set_lora(rank);
        self.lora_alpha = self.lora_alpha.or(self.tunes_on_prompts(corpus).then_some(ALPHA));
        if let Some(alpha) = self.lora_alpha {
            config.set_lora_alpha(alpha);
        }
        if let Some(targets) = &self.lora_targets {
            config.set_lora_targets(&Vec::from_iter(targets));
        }
        Ok(config.check()?)
    }

    pub(super) fn fill_rate(&mut self, config: &Config, batches: &Batches) {
        let moves_published_weights =
            self.from.is_some() && (self.lora.is_none() || self.reader.is_legacy);
        let has_few_records = self.tunes_on_prompts(&batches.corpus)
            && EPOCHS * batches.steps_per_epoch() < ADAPTER_STEPS.into();
        self.lr.get_or_insert(if moves_published_weights {
            5e-5
        } else if has_few_records && config.width() <= SMALL_WIDTH {
            2e-3
        } else {
            // Adapters start from nothing, so they take the learning rate of a new model.
            1e-3
        });
    }

    /// Fills in the number of steps and the warm-up.
    pub(super) fn fill_length(&mut self, batches: &Batches, previous: &Previous) -> Result<()> {
        if let Some(epochs) = self.epochs {
            // The margin keeps the division's rounding from adding a step to a whole number.
            let steps = (epochs * batches.steps_per_epoch() * (1.0 - 1e-12)).ceil().max(1.0);
            ensure!(steps <= u32::MAX.into(), "--epochs comes to more than {} steps", u32::MAX);
            self.steps = Some(steps as u32);
        }
        // Only `--steps` or `--epochs` extends a finished run.
        let finished = previous.finished.filter(|_| !self.is_trial);
        let steps = self.steps.or(finished).unwrap_or_else(|| self.default_steps(batches));
        self.steps = Some(steps);
        // A run that is made longer keeps its warm-up.
        let warmup = previous.number("--warmup").filter(|_| previous.is_binding(self));
        self.warmup.get_or_insert(warmup.unwrap_or(steps / 20));
        Ok(())
    }

    fn default_steps(&self, batches: &Batches) -> u32 {
        if self.from.is_none() || batches.corpus.records == 0 || self.reader.is_legacy {
            return STEPS;
        }
        let steps_of = |epochs: f64| (epochs * batches.steps_per_epoch()).ceil() as u32;
        let steps = steps_of(EPOCHS).clamp(MIN_STEPS, STEPS);
        if !self.tunes_on_prompts(&batches.corpus) {
            return steps;
        }
        let for_adapters = self.lora.map(|_| steps_of(ADAPTER_EPOCHS).min(ADAPTER_STEPS));
        // However many records there are, each is seen.
        steps.max(for_adapters.unwrap_or(0)).max(steps_of(1.0))
    }
}
