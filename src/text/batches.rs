//! Drawing the batches of training steps from a corpus.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::packing::{self, PackedBatch, row_length};
use super::rows::{Rows, positions};
use super::{Corpus, Evaluation, Example, invalid};
use crate::base::words::plural;
use crate::data::Prefetch;
use crate::models::LanguageModel;
use crate::ops::CrossEntropy;
use crate::{DType, Device, Result, Tensor, ranks};

/// The number of threads that load batches. Cutting rows is quick, so they mostly wait for a disk.
const THREADS: usize = 2;
/// The search for the longest packed row draws at most this many records.
const MOST_DRAWS: u64 = 1 << 22;

/// The ids, the targets and the weight of one micro-batch, as [`Captured`](crate::optim::Captured)
/// takes them. Ids and targets are `[batch, row_len]`, and a target of −1 does not count.
///
/// The weight is an empty tensor unless a step has several micro-batches of records with prompts,
/// which differ in their numbers of targets. [`Batches::loss`] applies it.
pub type MicroBatch = [Tensor; 3];

/// How [`Batches`] splits a corpus and draws rows from it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchConfig {
    /// The rows in a micro-batch, on each rank.
    pub batch: usize,
    /// The most positions in a row.
    pub context: usize,
    /// The micro-batches in a step. The default is 1.
    pub accumulate: usize,
    /// The fraction at the end of the corpus that is held out for validation. The default is 0.1.
    pub val_fraction: f64,
    /// Whether rows follow one another. By default they are drawn at random.
    pub is_sequential: bool,
    /// The seed of the random draws. The default is 1.
    pub seed: u64,
}

impl BatchConfig {
    /// Returns the defaults for micro-batches of `batch` rows with `context` positions each.
    pub fn new(batch: usize, context: usize) -> Self {
        Self { batch, context, accumulate: 1, val_fraction: 0.1, is_sequential: false, seed: 1 }
    }

    /// The rows in a step, over all micro-batches and all ranks.
    pub fn global_batch(&self) -> usize {
        self.batch.saturating_mul(self.accumulate).saturating_mul(ranks::count())
    }

    /// How many of `count` tokens or records are left for training.
    fn training_share(&self, count: usize) -> usize {
        count - (count as f64 * self.val_fraction).round() as usize
    }

    /// Splits the corpus into a stream to train on and a stream to hold out.
    fn split_stream(&self, corpus: &Corpus) -> Result<[Rows; 2]> {
        let len = corpus.tokens();
        let mut split = self.training_share(len);
        let mut context = self.context;
        let rows = if self.is_sequential { self.global_batch() } else { 1 };
        if corpus.records > 0 {
            // Even a few short records can be trained on, in shorter rows and without validation.
            split = if len - split < 2 { len } else { split };
            context = context.min((split.saturating_sub(1) / rows).max(1));
        } else {
            let fraction = self.val_fraction;
            let kept = len - split;
            corpus.require(
                fraction == 0.0 || kept >= 2 || split <= context,
                format!("too short: a validation fraction of {fraction} keeps {kept} of {len} tokens, where validation needs 2; raise it, or give 0 for none"),
            )?;
        }
        let needed = rows as u128 * context as u128 + 1;
        let unit = if self.is_sequential { "sequential step" } else { "window" };
        let tokens = plural(split, "training token");
        corpus.require(
            split as u128 >= needed,
            format!(
                "too short: {tokens}, where one {unit} at a context of {context} needs {needed}"
            ),
        )?;
        Ok([0..split, split..len].map(|range| Rows::Stream { range, context }))
    }
}

/// The training batches and the validation rows of a corpus.
///
/// A step's rows depend only on the seed and the step's number. So a resumed run needs no saved
/// state, and the same global batch gives the same rows however it is split among ranks.
///
/// ```
/// use halfstep::text::{BatchConfig, Batches, Reader};
///
/// let corpus = Reader::default().read_str("letters", &"abcdefg".repeat(20))?;
/// let batches = Batches::new(corpus, BatchConfig::new(4, 8))?;
/// for [ids, targets, _] in batches.step(0)? {
///     assert_eq!(ids.shape(), [4, 8]);
///     assert_eq!(ids.to_vec::<i64>()?[1], targets.to_vec::<i64>()?[0]);
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Batches {
    /// The corpus that the rows come from.
    pub corpus: Arc<Corpus>,
    /// The corpus of the held-out rows. It is `corpus`, unless there is one [for validation](Self::with_validation).
    pub held_out_corpus: Arc<Corpus>,
    /// The positions in each row of a [`MicroBatch`], with any padding.
    pub row_len: usize,
    /// Sentences for the user, about records that are too long and files that are never trained on.
    pub warnings: Vec<String>,
    config: BatchConfig,
    /// A step takes listed rows as they are, and cuts its own rows out of a stream.
    training: Rows,
    held_out: Rows,
    /// The number of the latest epoch over listed rows, and the order of the rows in that epoch.
    shuffled: Mutex<Option<(u64, Vec<usize>)>>,
}

debug_with!([] Batches, corpus, config);

impl Batches {
    /// The most steps whose batches [`prefetch`](Self::prefetch) holds beside the current one's.
    pub const PREFETCHED: usize = 2 * THREADS + 1;

    /// Splits a corpus into training and validation data. It fails if there is too little of either.
    pub fn new(corpus: impl Into<Arc<Corpus>>, config: BatchConfig) -> Result<Self> {
        if config.global_batch() == 0 || !(0.0..1.0).contains(&config.val_fraction) {
            return Err(invalid(
                "a step needs a row, and val_fraction must be at least 0 and below 1",
            ));
        }
        let corpus: Arc<Corpus> = corpus.into();
        let (all, warning) = corpus.rows(0..corpus.tokens(), config.context)?;
        let [training, held_out] = match all {
            Rows::Stream { .. } => config.split_stream(&corpus)?,
            Rows::Listed(mut rows) => {
                corpus.require(!rows.is_empty(), "too short: no record has a token to learn")?;
                let held_out = rows.split_off(config.training_share(rows.len()).max(1));
                [rows, held_out].map(Rows::Listed)
            }
        };
        let row_len = match &training {
            Rows::Stream { context, .. } => *context,
            _ => {
                training.iter().chain(held_out.iter()).map(|row| row.len() - 1).fold(0, usize::max)
            }
        };
        let mut files = corpus.tokens.parts.iter();
        let unseen =
            held_out.iter().next().and_then(|row| files.find(|(start, ..)| *start >= row.start));
        let unseen = unseen.map(|(_, first, _)| {
            format!("none of the data from {first} on is trained on, since the tail is kept for validation; put it earlier, or lower the validation fraction")
        });
        let warnings = warning.into_iter().chain(unseen).collect();
        Ok(Self {
            held_out_corpus: corpus.clone(),
            corpus,
            row_len,
            warnings,
            config,
            training,
            held_out,
            shuffled: Mutex::default(),
        })
    }

    /// Trains on all of `corpus`, whatever `config.val_fraction` is, and validates on all of
    /// `held_out`. One tokenizer must have made both, as in [`Reader::read_pair`](super::Reader::read_pair).
    pub fn with_validation(
        corpus: impl Into<Arc<Corpus>>,
        held_out: impl Into<Arc<Corpus>>,
        config: BatchConfig,
    ) -> Result<Self> {
        let mut batches = Self::new(corpus, BatchConfig { val_fraction: 0.0, ..config })?;
        let corpus: Arc<Corpus> = held_out.into();
        let (rows, warning) = corpus.rows(0..corpus.tokens(), config.context)?;
        corpus.require(rows.len() > 0, "too short, since a loss needs 2 tokens")?;
        batches.warnings.extend(warning.map(|warning| format!("in {}, {warning}", corpus.name)));
        Ok(Self { held_out_corpus: corpus, held_out: rows, ..batches })
    }

    /// Whether [`packed_step`](Self::packed_step) lays records end to end, as it does if some have
    /// a prompt or turns. Otherwise the tokens are one stream.
    pub fn is_packed(&self) -> bool {
        matches!(self.training, Rows::Listed(_))
    }

    /// The number of steps that make one pass over the training data.
    pub fn steps_per_epoch(&self) -> f64 {
        let rows = match &self.training {
            Rows::Stream { .. } => self.training.targets() as f64 / self.row_len as f64,
            Rows::Listed(rows) => rows.len() as f64,
        };
        self.corpus.scale * rows / self.config.global_batch() as f64
    }

    /// The tokens in an average step, without padding.
    pub fn tokens_per_step(&self) -> f64 {
        (self.corpus.scale * self.training.targets() as f64 / self.steps_per_epoch()).round()
    }

    /// The tokens in the step with this number, without padding.
    pub fn tokens_in(&self, step: u64) -> u64 {
        match &self.training {
            Rows::Stream { context, .. } => (self.config.global_batch() * context) as u64,
            _ => positions(&self.listed_rows(step)) as u64,
        }
    }

    /// The positions of padding in the [packed step](Self::packed_step) with this number, on all ranks.
    pub fn padding_in(&self, step: u64, device: Device) -> u64 {
        let rows = if self.is_packed() { self.listed_rows(step) } else { Vec::new() };
        let tokens = rows.chunks(self.config.batch).map(positions);
        tokens.map(|tokens| (row_length(tokens, device) - tokens) as u64).sum()
    }

    /// Returns the shape of the largest ids in the first `steps` [packed steps](Self::packed_step), if
    /// their micro-batches had `batch` rows. Memory that is enough for it is enough for every step.
    pub fn largest_shape(&self, batch: usize, steps: u64, device: Device) -> [usize; 2] {
        if !self.is_packed() {
            return [batch, self.row_len];
        }
        let draws = steps.saturating_mul(self.config.global_batch().max(batch) as u64);
        let tokens = if draws > MOST_DRAWS {
            batch * self.row_len
        } else {
            self.drawn(0..draws).chunks(batch.max(1)).map(positions).fold(0, usize::max)
        };
        [1, row_length(tokens, device)]
    }

    fn random(&self, number: u64) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(self.config.seed);
        // Random ops take their streams from 0 up, so these count down from the top.
        random.set_stream(!number);
        random
    }

    /// Returns a step's listed rows. A step may straddle two epochs.
    fn listed_rows(&self, step: u64) -> Vec<Range<usize>> {
        let rows = self.config.global_batch() as u64;
        self.drawn(step * rows..(step + 1) * rows)
    }

    /// Returns the listed rows at these places of the whole run. Each row comes once in an epoch.
    fn drawn(&self, numbers: Range<u64>) -> Vec<Range<usize>> {
        let count = self.training.len() as u64;
        let mut shuffled = self.shuffled.lock();
        let row = |number: u64| {
            let epoch = number / count;
            let place = (number % count) as usize;
            if self.config.is_sequential {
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
        numbers.map(row).collect()
    }

    /// Returns the rows of a step, for all ranks.
    fn rows_of(&self, step: u64) -> Vec<Range<usize>> {
        let Rows::Stream { range, context } = &self.training else { return self.listed_rows(step) };
        let rows = self.config.global_batch();
        if self.config.is_sequential {
            let steps_per_pass = (range.end - 1) / (rows * context);
            let first = step as usize % steps_per_pass * rows;
            return (first..first + rows).map(|row| self.training.get(row)).collect();
        }
        let mut random = self.random(step);
        let mut draw = || {
            let start = random.random_range(0..range.end - context);
            start..start + context + 1
        };
        // Only a legacy corpus has prompts in a stream. A window that lies inside a prompt would
        // teach nothing, so it is drawn again.
        let teaches = |row: &Range<usize>| self.corpus.tokens.counted(row).is_ok_and(|x| x > 0);
        let row = |_| (0..10_000).map(|_| draw()).find(teaches).unwrap_or_else(&mut draw);
        (0..rows).map(row).collect()
    }

    /// Returns this rank's micro-batches of a step, on the CPU. Steps count from 0. Each record has
    /// a row of its own, with padding, which [`packed_step`](Self::packed_step) saves.
    pub fn step(&self, step: u64) -> Result<Vec<MicroBatch>> {
        let padded = |rows: &[_]| self.corpus.tokens.tensors(rows, self.row_len, Device::Cpu);
        let all = self.weighted(step, padded)?.into_iter();
        Ok(all.map(|([ids, targets], weight)| [ids, targets, weight]).collect())
    }

    /// Returns the micro-batches of [`step`](Self::step), each with its records end to end in one row.
    /// They are on the CPU, in the lengths that suit `device`: on a GPU, under a tenth of a row is padding.
    pub fn packed_step(&self, step: u64, device: Device) -> Result<Vec<PackedBatch>> {
        if !self.is_packed() {
            let empty = Tensor::zeros(&[0], DType::I64, Device::Cpu)?;
            let widen = |[ids, targets, weight]: MicroBatch| {
                [ids, empty.clone(), empty.clone(), targets, weight]
            };
            return Ok(self.step(step)?.into_iter().map(widen).collect());
        }
        let all = self.weighted(step, |rows| packing::pack(&self.corpus.tokens, rows, device))?;
        let join = |([ids, positions, places, targets], weight): ([Tensor; 4], _)| {
            [ids, positions, places, targets, weight]
        };
        Ok(all.into_iter().map(join).collect())
    }

    /// Returns what `tensors` makes of each of this rank's micro-batches, with that one's weight.
    /// `tensors` also counts the targets that enter the loss.
    fn weighted<T>(
        &self,
        step: u64,
        tensors: impl Fn(&[Range<usize>]) -> Result<(T, usize)>,
    ) -> Result<Vec<(T, Tensor)>> {
        let rows = self.rows_of(step);
        let tokens = &self.corpus.tokens;
        let total = rows.iter().map(|row| tokens.counted(row)).sum::<Result<usize>>()?;
        let all = rows.chunks(self.config.batch);
        let micro_batches = all.len();
        let len = usize::from(tokens.has_prompts && micro_batches > 1);
        let weighted = |rows| {
            let (tensors, counted) = tensors(rows)?;
            let weight = [(counted * micro_batches) as f32 / total.max(1) as f32];
            Ok((tensors, Tensor::from_slice(&weight[..len], &[len], Device::Cpu)?))
        };
        all.skip(ranks::rank() * self.config.accumulate)
            .take(self.config.accumulate)
            .map(weighted)
            .collect()
    }

    /// Loads the micro-batches of some steps on background threads, and moves them to `device`.
    pub fn prefetch(
        self: &Arc<Self>,
        steps: Range<u64>,
        device: Device,
    ) -> Result<Prefetch<Vec<MicroBatch>>> {
        let all = self.clone();
        Prefetch::numbered(steps, THREADS, device, move |step| all.step(step))
    }

    /// Loads [packed steps](Self::packed_step) as [`prefetch`](Self::prefetch) loads the others.
    pub fn prefetch_packed(
        self: &Arc<Self>,
        steps: Range<u64>,
        device: Device,
    ) -> Result<Prefetch<Vec<PackedBatch>>> {
        let all = self.clone();
        Prefetch::numbered(steps, THREADS, device, move |step| all.packed_step(step, device))
    }

    /// Computes a micro-batch's loss, weighted so that the mean over a step's micro-batches is the
    /// mean over all of the step's targets.
    pub fn loss(
        model: &dyn LanguageModel,
        loss: CrossEntropy,
        batch: &MicroBatch,
    ) -> Result<Tensor> {
        let [ids, targets, weight] = batch;
        with_weight(model.loss_by(loss, ids, targets)?, weight)
    }

    /// Computes the [loss](Self::loss) of a packed micro-batch. Only the targets that count get logits.
    pub fn packed_loss(
        model: &dyn LanguageModel,
        loss: CrossEntropy,
        batch: &PackedBatch,
    ) -> Result<Tensor> {
        let [ids, positions, places, targets, weight] = batch;
        let mean = match positions.is_empty() {
            true => model.loss_by(loss, ids, targets)?,
            false => packing::loss(model, loss, [ids, positions, places, targets])?,
        };
        with_weight(mean, weight)
    }

    /// The number of positions that are held out for validation.
    pub fn held_out_tokens(&self) -> usize {
        self.held_out.targets()
    }

    /// Returns the first held-out record that has a prompt, or else the first such record in training.
    pub fn example(&self) -> Result<Option<Example>> {
        match Example::first(&self.held_out_corpus, &self.held_out, true)? {
            None => Example::first(&self.corpus, &self.training, false),
            found => Ok(found),
        }
    }

    /// Returns held-out rows with up to `max_tokens` positions, spread evenly over all of them.
    pub fn validation(&self, max_tokens: usize) -> Evaluation<'_> {
        let Self { held_out_corpus, held_out, config, .. } = self;
        Evaluation::sample(held_out_corpus, held_out, config.batch, max_tokens.max(1))
    }

    /// Returns the shape of the largest ids in any [validation](Self::validation) of a built-in
    /// model, if it took `batch` rows at once. It has no positions if nothing is held out.
    pub fn largest_held_out_shape(&self, batch: usize, device: Device) -> [usize; 2] {
        let rows = batch.min(self.held_out.len());
        let Rows::Listed(all) = &self.held_out else {
            return [rows, self.held_out.iter().next().map_or(0, |row| row.len() - 1)];
        };
        let mut lengths = Vec::from_iter(all.iter().map(|row| row.len() - 1));
        lengths.sort_unstable();
        [1, row_length(lengths.iter().rev().take(rows).sum(), device)]
    }
}

/// Applies the weight of a micro-batch, if it has one, to its mean loss.
fn with_weight(mean: Tensor, weight: &Tensor) -> Result<Tensor> {
    if weight.is_empty() { Ok(mean) } else { mean * weight.reshape(&[])? }
}
