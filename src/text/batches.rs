//! Drawing the batches of training steps from a corpus.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::rows::{Rows, positions};
use super::{Corpus, Evaluation, invalid};
use crate::base::words::plural;
use crate::data::Prefetch;
use crate::models::LanguageModel;
use crate::ops::CrossEntropy;
use crate::{Device, Result, Tensor, ranks};

/// The number of threads that load batches. Cutting rows is quick, so they mostly wait for a disk.
const THREADS: usize = 2;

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
    /// The positions in each row of a step, with any padding.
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
            corpus,
            row_len,
            warnings,
            config,
            training,
            held_out,
            shuffled: Mutex::default(),
        })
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

    fn random(&self, number: u64) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(self.config.seed);
        // Random ops take their streams from 0 up, so these count down from the top.
        random.set_stream(!number);
        random
    }

    /// Returns a step's listed rows. Each row comes once in an epoch, and a step may straddle two
    /// epochs.
    fn listed_rows(&self, step: u64) -> Vec<Range<usize>> {
        let count = self.training.len() as u64;
        let rows = self.config.global_batch() as u64;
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
        (step * rows..(step + 1) * rows).map(row).collect()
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

    /// Returns this rank's micro-batches of a step, on the CPU. Steps count from 0.
    pub fn step(&self, step: u64) -> Result<Vec<MicroBatch>> {
        let rows = self.rows_of(step);
        let tokens = &self.corpus.tokens;
        let total = rows.iter().map(|row| tokens.counted(row)).sum::<Result<usize>>()?;
        let all = rows.chunks(self.config.batch);
        let micro_batches = all.len();
        let len = usize::from(tokens.has_prompts && micro_batches > 1);
        let weighted = |rows| {
            let ([ids, targets], counted) = tokens.tensors(rows, self.row_len, Device::Cpu)?;
            let weight = [(counted * micro_batches) as f32 / total.max(1) as f32];
            Ok([ids, targets, Tensor::from_slice(&weight[..len], &[len], Device::Cpu)?])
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

    /// Computes a micro-batch's loss, weighted so that the mean over a step's micro-batches is the
    /// mean over all of the step's targets.
    pub fn loss(
        model: &dyn LanguageModel,
        loss: CrossEntropy,
        batch: &MicroBatch,
    ) -> Result<Tensor> {
        let [ids, targets, weight] = batch;
        let mean = model.loss_by(loss, ids, targets)?;
        if weight.is_empty() { Ok(mean) } else { mean * weight.reshape(&[])? }
    }

    /// The number of positions that are held out for validation.
    pub fn held_out_tokens(&self) -> usize {
        self.held_out.targets()
    }

    /// Returns held-out rows with up to `max_tokens` positions, spread evenly over all of them.
    pub fn validation(&self, max_tokens: usize) -> Evaluation<'_> {
        Evaluation::sample(&self.corpus, &self.held_out, self.config.batch, max_tokens.max(1))
    }
}
