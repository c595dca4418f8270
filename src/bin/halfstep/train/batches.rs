//! Cutting tokens into the rows of training steps and of validation.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use halfstep::data::Prefetch;
use halfstep::models::LanguageModel;
use halfstep::{Device, Tensor, eval_mode, no_grad};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::flags::{Flags, Order};
use super::tokens::Tokens;

/// That load batches. Cutting rows is quick; it is a disk that they wait for.
pub const THREADS: usize = 2;

pub struct Batches {
    pub tokens: Tokens,
    /// Where the validation tokens start.
    split: usize,
    batch: usize,
    context: usize,
    accumulate: usize,
    order: Order,
    seed: u64,
}

impl Batches {
    pub fn new(tokens: Tokens, batch: usize, context: usize, flags: &Flags) -> Result<Self> {
        let &Flags { accumulate, order, seed, val_fraction, .. } = flags;
        let held_out = (tokens.len as f64 * val_fraction).round() as usize;
        let split = tokens.len - held_out;
        let (rows, unit) = match order {
            Order::Random => (1, "window"),
            Order::Sequential => (batch * accumulate, "sequential step"),
        };
        let needed = rows as u128 * context as u128 + 1;
        ensure!(
            split as u128 >= needed,
            "too short: {split} training tokens, where one {unit} at a context of {context} needs {needed}"
        );
        ensure!(
            val_fraction == 0.0 || held_out >= 2,
            "too short: --val-fraction {val_fraction} keeps {held_out} of {} tokens, where \
             validation needs 2; raise it, or give 0 for none",
            tokens.len
        );
        Ok(Self { tokens, split, batch, context, accumulate, order, seed })
    }

    pub fn tokens_per_step(&self) -> u64 {
        self.batch as u64 * self.accumulate as u64 * self.context as u64
    }

    /// The first token, which any sample may start from.
    pub fn first_token(&self) -> u32 {
        self.tokens.ids(0..1).sum()
    }

    /// The ids and targets of rows of `len` tokens.
    fn rows(&self, starts: &[usize], len: usize, device: Device) -> halfstep::Result<[Tensor; 2]> {
        let shifted = |by: usize| {
            let ids = starts.iter().flat_map(|start| self.tokens.ids(start + by..start + by + len));
            Tensor::from_slice(
                &ids.map(i64::from).collect::<Vec<_>>(),
                &[starts.len(), len],
                device,
            )
        };
        Ok([shifted(0)?, shifted(1)?])
    }

    /// The micro-batches of a step, counted from 0. Their rows depend on the seed and the step
    /// alone, not on how they are split into micro-batches.
    fn step(&self, step: u32) -> halfstep::Result<Vec<[Tensor; 2]>> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        // The library's draws take the streams from 0 up.
        random.set_stream(!u64::from(step));
        let (rows, mut row) = (self.batch * self.accumulate, 0);
        let mut next_start = move || match self.order {
            Order::Random => random.random_range(0..self.split - self.context),
            Order::Sequential => {
                let steps_per_pass = (self.split - 1) / (rows * self.context);
                row += 1;
                (step as usize % steps_per_pass * rows + row - 1) * self.context
            }
        };
        let micro_batch = move |_| {
            let starts: Vec<_> = (0..self.batch).map(|_| next_start()).collect();
            self.rows(&starts, self.context, Device::Cpu)
        };
        (0..self.accumulate).map(micro_batch).collect()
    }

    /// Those of some steps, loaded ahead.
    pub fn from(
        self: &Arc<Self>,
        steps: Range<u32>,
        device: Device,
    ) -> halfstep::Result<Prefetch<Vec<[Tensor; 2]>>> {
        let all = self.clone();
        Prefetch::numbered(steps.start.into()..steps.end.into(), THREADS, device, move |step| {
            all.step(step as u32)
        })
    }

    fn validation_targets(&self) -> usize {
        (self.tokens.len - self.split).saturating_sub(1)
    }

    /// Batches of whole windows, and then any short window alone.
    pub fn validation_groups(&self) -> usize {
        let targets = self.validation_targets();
        (targets / self.context).div_ceil(self.batch)
            + usize::from(!targets.is_multiple_of(self.context))
    }

    /// The summed loss of one of those.
    pub fn validate(&self, model: &dyn LanguageModel, group: usize) -> halfstep::Result<f64> {
        let (targets, first) = (self.validation_targets(), group * self.batch);
        let whole = targets / self.context;
        let (windows, len) = if first < whole {
            (first..whole.min(first + self.batch), self.context)
        } else {
            (whole..whole + 1, targets % self.context)
        };
        let starts: Vec<_> = windows.map(|window| self.split + window * self.context).collect();
        let [ids, next] = self.rows(&starts, len, model.device())?;
        Ok(no_grad(|| eval_mode(|| model.loss(&ids, &next)))?.item()? * ids.len() as f64)
    }

    /// The mean loss of every validation token after the first, in windows that do not overlap.
    pub fn validation_loss(&self, model: &dyn LanguageModel) -> halfstep::Result<Option<f64>> {
        let (groups, targets) = (0..self.validation_groups(), self.validation_targets());
        let total =
            groups.map(|group| self.validate(model, group)).sum::<halfstep::Result<f64>>()?;
        Ok((targets > 0).then(|| total / targets as f64))
    }
}
