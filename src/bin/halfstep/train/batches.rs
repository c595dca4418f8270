//! Cutting tokens into the rows of training steps and of validation.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use halfstep::data::Prefetch;
use halfstep::models::LanguageModel;
use halfstep::ops::CrossEntropy;
use halfstep::{Device, Tensor, ranks};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::flags::{Flags, Order};
use crate::data::{Tokens, Windows};

/// That load batches. Cutting rows is quick; it is a disk that they wait for.
pub const THREADS: usize = 2;

/// Ids, targets, and the weight of their mean loss in the step's. That is empty where all weigh alike.
pub type Micro = [Tensor; 3];

pub struct Batches {
    pub tokens: Arc<Tokens>,
    /// Where the validation tokens start.
    split: usize,
    batch: usize,
    context: usize,
    accumulate: usize,
    order: Order,
    seed: u64,
}

impl Batches {
    pub fn new(tokens: Arc<Tokens>, batch: usize, context: usize, flags: &Flags) -> Result<Self> {
        let &Flags { accumulate, order, seed, val_fraction, .. } = flags;
        let held_out = (tokens.len as f64 * val_fraction).round() as usize;
        let split = tokens.len - held_out;
        let (rows, unit) = match order {
            Order::Random => (1, "window"),
            Order::Sequential => {
                (batch as u128 * accumulate as u128 * ranks::count() as u128, "sequential step")
            }
        };
        let needed = rows * context as u128 + 1;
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

    /// Of a step, on all ranks together.
    pub fn rows(&self) -> usize {
        self.batch * self.accumulate * ranks::count()
    }

    pub fn tokens_per_step(&self) -> u64 {
        self.rows() as u64 * self.context as u64
    }

    /// The first token, which any sample may start from.
    pub fn first_token(&self) -> u32 {
        self.tokens.ids(0..1).sum()
    }

    /// Where the rows of a step start, on all ranks. They depend on the seed and the step alone, not
    /// on how they are split into ranks and micro-batches.
    fn starts(&self, step: u32) -> Vec<usize> {
        let rows = self.rows();
        if self.order == Order::Sequential {
            let steps_per_pass = (self.split - 1) / (rows * self.context);
            let first = step as usize % steps_per_pass * rows;
            return (first..first + rows).map(|row| row * self.context).collect();
        }
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        // The library's draws take the streams from 0 up.
        random.set_stream(!u64::from(step));
        let mut draw = || random.random_range(0..self.split - self.context);
        let start = |_| {
            // A window that lies inside a prompt would teach nothing.
            let useful = (0..10_000).map(|_| draw()).find(|&start| self.counted(start) > 0);
            useful.unwrap_or_else(&mut draw)
        };
        (0..rows).map(start).collect()
    }

    /// This rank's micro-batches of a step, counted from 0.
    pub fn step(&self, step: u32) -> halfstep::Result<Vec<Micro>> {
        let starts = self.starts(step);
        let total = starts.iter().map(|&start| self.counted(start)).sum::<usize>().max(1);
        let all = starts.chunks(self.batch);
        let micro_batches = all.len();
        let len = usize::from(self.tokens.has_prompts && micro_batches > 1);
        let weighed = |starts| {
            let ([ids, targets], counted) = self.tokens.rows(starts, self.context, Device::Cpu)?;
            let weight = [(counted * micro_batches) as f32 / total as f32];
            Ok([ids, targets, Tensor::from_slice(&weight[..len], &[len], Device::Cpu)?])
        };
        all.skip(ranks::rank() * self.accumulate).take(self.accumulate).map(weighed).collect()
    }

    /// The targets that count in the row from `start`.
    fn counted(&self, start: usize) -> usize {
        self.tokens.counted(start + 1..start + 1 + self.context)
    }

    /// Those of some steps, loaded ahead.
    pub fn from(
        self: &Arc<Self>,
        steps: Range<u32>,
        device: Device,
    ) -> halfstep::Result<Prefetch<Vec<Micro>>> {
        let all = self.clone();
        Prefetch::numbered(steps.start.into()..steps.end.into(), THREADS, device, move |step| {
            all.step(step as u32)
        })
    }

    pub fn validation(&self) -> Windows<'_> {
        let (batch, context) = (self.batch, self.context);
        Windows { tokens: &self.tokens, range: self.split..self.tokens.len, batch, context }
    }
}

/// The loss that the flags ask for.
pub fn loss<'a>(
    model: &'a dyn LanguageModel,
    flags: &Flags,
) -> impl Fn(&Micro) -> halfstep::Result<Tensor> + Sync + use<'a> {
    let loss = CrossEntropy::new().z_loss(flags.z_loss);
    move |[ids, targets, weight]| {
        let mean = model.loss_by(loss, ids, targets)?;
        if weight.is_empty() { Ok(mean) } else { mean * weight.reshape(&[])? }
    }
}
