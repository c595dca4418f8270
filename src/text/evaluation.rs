//! Measuring a model's loss on held-out tokens.

use std::cmp::Reverse;
use std::ops::Range;

use super::rows::{Rows, positions};
use super::{Corpus, packing};
use crate::models::{Config, LanguageModel};
use crate::ops::CrossEntropy;
use crate::tensor::Context;
use crate::{Parameter, Result, Tensor, eval_mode, no_grad, ranks};

/// A fixed set of rows on which to measure a model's loss.
///
/// The rows are windows that do not overlap, or else whole records if those have prompts. A built-in
/// model takes a batch of records [packed](super::PackedBatch) into one row.
///
/// ```
/// use halfstep::models::{Gpt, GptConfig};
/// use halfstep::text::{Evaluation, Reader};
///
/// let corpus = Reader::default().read_str("letters", &"abcd".repeat(10))?;
/// let model = Gpt::new(&GptConfig::new(4, 8, 1, 2, 16), halfstep::Device::Cpu)?;
/// let score = Evaluation::new(&corpus, 0..corpus.tokens(), 8, 4)?.score(&model)?;
/// // Every token but the first is a target.
/// assert_eq!(score.tokens, 39);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Debug)]
pub struct Evaluation<'a> {
    /// A sentence for the user, if some records are longer than the context.
    pub warning: Option<String>,
    corpus: &'a Corpus,
    /// The rows, longest first, so that a batch needs little padding.
    rows: Vec<Range<usize>>,
    batch: usize,
    /// Whether the rows are records, which differ in length.
    are_records: bool,
}

/// The result of an [`Evaluation`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Score {
    /// The mean cross-entropy of a target. Its exponential is the perplexity.
    pub loss: f64,
    /// The number of targets.
    pub tokens: usize,
}

impl<'a> Evaluation<'a> {
    /// Takes a range of the corpus's tokens in rows of up to `context` positions, of which the
    /// model will run `batch` at once.
    pub fn new(
        corpus: &'a Corpus,
        range: Range<usize>,
        context: usize,
        batch: usize,
    ) -> Result<Self> {
        let (rows, warning) = corpus.rows(range.start..range.end.min(corpus.tokens()), context)?;
        corpus.require(rows.len() > 0, "too short, since a loss needs 2 tokens")?;
        Ok(Self { warning, ..Self::sample(corpus, &rows, batch.max(1), usize::MAX) })
    }

    /// Takes rows that are spread evenly over `all`, and have at most `max_tokens` positions
    /// together. At least one row is taken, and a record is never cut to meet the limit.
    pub(super) fn sample(corpus: &'a Corpus, all: &Rows, batch: usize, max_tokens: usize) -> Self {
        let share = |count: usize, part: usize, whole: usize| {
            (count as u128 * part as u128 / whole.max(1) as u128) as usize
        };
        let spread =
            |count| Vec::from_iter((0..count).map(|i| all.get(share(i, all.len(), count))));
        let mut count = share(all.len(), max_tokens.min(all.targets()), all.targets()).max(1);
        let mut rows = spread(count.min(all.len()));
        while count > 1 && positions(&rows) > max_tokens {
            count = share(count, max_tokens, positions(&rows)).max(1);
            rows = spread(count);
        }
        if let (Rows::Stream { .. }, [only]) = (all, &mut rows[..]) {
            only.end = only.start + 1 + max_tokens.min(only.len() - 1);
        }
        rows.sort_by_key(|row| Reverse(row.len()));
        Self { warning: None, corpus, rows, batch, are_records: matches!(all, Rows::Listed(_)) }
    }

    /// The number of batches.
    pub fn batches(&self) -> usize {
        self.rows.len().div_ceil(self.batch)
    }

    /// The number of positions in the first `batches` batches, without padding.
    pub fn positions(&self, batches: usize) -> usize {
        self.rows.chunks(self.batch).take(batches).map(positions).sum()
    }

    /// Measures the loss, without gradients or dropout. Among ranks, each takes a share of the
    /// batches, and all get the same score.
    pub fn score(&self, model: &dyn LanguageModel) -> Result<Score> {
        Ok(self.score_while(model, |_| Ok(true))?.expect("nothing stops it"))
    }

    /// Measures the loss as [`score`](Self::score) does, but first asks `goes_on` before each batch,
    /// with the number of batches that are done. It returns `None` if the answer is false. All ranks
    /// ask at the same points, and must give the same answers.
    pub fn score_while(
        &self,
        model: &dyn LanguageModel,
        mut goes_on: impl FnMut(usize) -> Result<bool>,
    ) -> Result<Option<Score>> {
        // A user's model may mix tokens in ways of its own, which packing would not keep apart.
        let packs = self.are_records && !matches!(model.config(), Config::Custom(_));
        let mut total = 0.0;
        let mut targets = 0;
        let is_sharded = model.parameters().iter().any(Parameter::is_sharded);
        for done in (0..self.batches()).step_by(ranks::count()) {
            if !goes_on(done)? {
                return Ok(None);
            } else if let Some(rows) = self.rows.chunks(self.batch).nth(done + ranks::rank()) {
                let (loss, count) = no_grad(|| eval_mode(|| self.loss_of(model, rows, packs)))?;
                total += loss.item()? * count as f64;
                targets += count;
            } else if is_sharded {
                // No batch is left for this rank, but the others need its shards of the weights.
                let shortest = &self.rows[self.rows.len() - 1..];
                let context = Context { no_grad: true, eval_mode: true, ..Context::current() };
                context.replay(|| self.loss_of(model, shortest, packs))?;
            }
        }
        let tokens = ranks::gather(&targets)?.into_iter().sum();
        Ok(Some(Score { loss: ranks::sum(total)? / tokens as f64, tokens }))
    }

    /// Returns the mean loss of one batch, and the number of its targets.
    fn loss_of(
        &self,
        model: &dyn LanguageModel,
        rows: &[Range<usize>],
        packs: bool,
    ) -> Result<(Tensor, usize)> {
        let tokens = &self.corpus.tokens;
        let device = model.device();
        if packs {
            let (packed, count) = packing::pack(tokens, rows, device)?;
            let packed = crate::tensor::each(&packed, |x| x.to_device(device))?;
            return Ok((packing::loss(model, CrossEntropy::new(), packed.each_ref())?, count));
        }
        // Rounding the length up leaves a GPU few shapes to tune its kernels for.
        let len = (rows[0].len() - 1).next_multiple_of(32).min(self.rows[0].len() - 1);
        let ([ids, next], count) = tokens.tensors(rows, len, device)?;
        Ok((model.loss(&ids, &next)?, count))
    }
}
