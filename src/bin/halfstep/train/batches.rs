//! Cutting tokens into the rows of training steps and of validation.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use halfstep::data::Prefetch;
use halfstep::models::LanguageModel;
use halfstep::ops::CrossEntropy;
use halfstep::{Device, Tensor, ranks};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::flags::{Flags, Order};
use crate::data::{Corpus, Rows, Windows, positions};

/// That load batches. Cutting rows is quick; it is a disk that they wait for.
pub const THREADS: usize = 2;

/// Ids, targets, and the weight of their mean loss in the step's. That is empty where all weigh alike.
pub type Micro = [Tensor; 3];

pub struct Batches {
    pub corpus: Arc<Corpus>,
    /// A step takes listed rows as they are, and cuts its own out of a stream.
    training: Rows,
    pub held_out: Rows,
    /// The positions in each row of a step, with any padding.
    pub row_len: usize,
    /// If some records do not fit the context.
    pub warning: Option<String>,
    batch: usize,
    accumulate: usize,
    order: Order,
    seed: u64,
    /// The latest epoch over listed rows, and their order in it.
    shuffled: Mutex<Option<(u64, Vec<usize>)>>,
}

/// How many of `count` things are left for training.
fn training_share(count: usize, flags: &Flags) -> usize {
    count - (count as f64 * flags.val_fraction).round() as usize
}

/// Splits tokens into a stream to train on and one to hold out.
fn split_stream(corpus: &Corpus, batch: usize, context: usize, flags: &Flags) -> Result<[Rows; 2]> {
    let len = corpus.tokens.len;
    let (mut split, mut context) = (training_share(len, flags), context);
    let (rows, unit) = match flags.order {
        Order::Random => (1, "window"),
        Order::Sequential => {
            (batch as u128 * flags.accumulate as u128 * ranks::count() as u128, "sequential step")
        }
    };
    if corpus.records > 0 {
        // A few short records train too, in shorter rows and without validation.
        split = if len - split < 2 { len } else { split };
        context = context.min((split.saturating_sub(1) as u128 / rows).max(1) as usize);
    } else {
        ensure!(
            flags.val_fraction == 0.0 || len - split >= 2 || split <= context,
            "too short: --val-fraction {} keeps {} of {len} tokens, where validation needs 2; raise it, or give 0 for none",
            flags.val_fraction,
            len - split
        );
    }
    let needed = rows * context as u128 + 1;
    ensure!(
        split as u128 >= needed,
        "too short: {split} training tokens, where one {unit} at a context of {context} needs {needed}"
    );
    Ok([0..split, split..len].map(|range| Rows::Stream { range, context }))
}

impl Batches {
    pub fn new(corpus: Arc<Corpus>, batch: usize, context: usize, flags: &Flags) -> Result<Self> {
        let (all, warning) = corpus.rows(0..corpus.tokens.len, context)?;
        let [training, held_out] = match all {
            Rows::Stream { .. } => split_stream(&corpus, batch, context, flags)?,
            Rows::Listed(mut rows) => {
                ensure!(!rows.is_empty(), "too short: no record has a token to learn");
                let held_out = rows.split_off(training_share(rows.len(), flags).max(1));
                [rows, held_out].map(Rows::Listed)
            }
        };
        let row_len = match &training {
            Rows::Stream { context, .. } => *context,
            Rows::Listed(rows) => {
                let all = rows.iter().cloned().chain(held_out.iter());
                all.map(|row| row.len() - 1).max().unwrap_or(context)
            }
        };
        let &Flags { accumulate, order, seed, .. } = flags;
        let shuffled = Mutex::new(None);
        Ok(Self {
            corpus,
            training,
            held_out,
            row_len,
            warning,
            batch,
            accumulate,
            order,
            seed,
            shuffled,
        })
    }

    /// Of a step, on all ranks together.
    pub fn rows(&self) -> usize {
        self.batch * self.accumulate * ranks::count()
    }

    /// How many steps make one pass over the training data.
    pub fn steps_per_epoch(&self) -> f64 {
        let rows = match &self.training {
            Rows::Stream { .. } => self.training.targets() as f64 / self.row_len as f64,
            Rows::Listed(rows) => rows.len() as f64,
        };
        self.corpus.scale * rows / self.rows() as f64
    }

    /// Those of an average step, without padding.
    pub fn tokens_per_step(&self) -> f64 {
        (self.corpus.scale * self.training.targets() as f64 / self.steps_per_epoch()).round()
    }

    /// Those of one step, without padding.
    pub fn tokens_in(&self, step: u32) -> u64 {
        match &self.training {
            Rows::Stream { .. } => self.rows() as u64 * self.row_len as u64,
            Rows::Listed(_) => positions(&self.listed_rows(step)) as u64,
        }
    }

    fn random(&self, number: u64) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        // The library's draws take the streams from 0 up.
        random.set_stream(!number);
        random
    }

    /// Each row comes once in an epoch, and a step may straddle two epochs.
    fn listed_rows(&self, step: u32) -> Vec<Range<usize>> {
        let (count, rows) = (self.training.len() as u64, self.rows() as u64);
        let mut shuffled = self.shuffled.lock();
        let row = |number: u64| {
            let (epoch, place) = (number / count, (number % count) as usize);
            if self.order == Order::Sequential {
                return self.training.get(place);
            }
            shuffled.take_if(|(known, _)| *known != epoch);
            let (_, order) = shuffled.get_or_insert_with(|| {
                let mut order = Vec::from_iter(0..count as usize);
                order.shuffle(&mut self.random(epoch));
                (epoch, order)
            });
            self.training.get(order[place])
        };
        (u64::from(step) * rows..(u64::from(step) + 1) * rows).map(row).collect()
    }

    /// The rows of a step, on all ranks. They depend on the seed and the step alone, not on how they
    /// are split into ranks and micro-batches.
    fn rows_of(&self, step: u32) -> Vec<Range<usize>> {
        let Rows::Stream { range, context } = &self.training else { return self.listed_rows(step) };
        let rows = self.rows();
        if self.order == Order::Sequential {
            let steps_per_pass = (range.end - 1) / (rows * context);
            let first = step as usize % steps_per_pass * rows;
            return (first..first + rows).map(|row| self.training.get(row)).collect();
        }
        let mut random = self.random(step.into());
        let mut draw = || {
            let start = random.random_range(0..range.end - context);
            start..start + context + 1
        };
        // Only an older run has prompts in a stream, and a window that lies inside one would teach nothing.
        let teaches = |row: &Range<usize>| self.corpus.tokens.counted(row).is_ok_and(|x| x > 0);
        let row = |_| (0..10_000).map(|_| draw()).find(teaches).unwrap_or_else(&mut draw);
        (0..rows).map(row).collect()
    }

    /// This rank's micro-batches of a step, counted from 0.
    pub fn step(&self, step: u32) -> halfstep::Result<Vec<Micro>> {
        let (rows, tokens) = (self.rows_of(step), &self.corpus.tokens);
        let total = rows.iter().map(|row| tokens.counted(row)).sum::<halfstep::Result<usize>>()?;
        let all = rows.chunks(self.batch);
        let micro_batches = all.len();
        let len = usize::from(tokens.has_prompts && micro_batches > 1);
        let weighed = |rows| {
            let ([ids, targets], counted) = tokens.tensors(rows, self.row_len, Device::Cpu)?;
            let weight = [(counted * micro_batches) as f32 / total.max(1) as f32];
            Ok([ids, targets, Tensor::from_slice(&weight[..len], &[len], Device::Cpu)?])
        };
        all.skip(ranks::rank() * self.accumulate).take(self.accumulate).map(weighed).collect()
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

    /// The most tokens that the validations before the last one read, and that the last one does.
    /// By default they read under a sixth as many as a long run trains, and each takes under half the time.
    pub fn validation_limits(&self, flags: &Flags) -> [usize; 2] {
        let tokens = |steps: u32| (f64::from(steps) * self.tokens_per_step()) as usize;
        let tenth = tokens(flags.steps()) / 10;
        let last = flags.val_tokens.unwrap_or(tenth.max(131_072));
        let between = tokens(flags.eval_every.unwrap_or(u32::MAX)).min(tenth);
        [last.min((between / 16).max(4096)), last]
    }

    pub fn validation(&self, most_tokens: usize) -> Windows<'_> {
        Windows::new(&self.corpus.tokens, &self.held_out, self.batch, most_tokens)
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
