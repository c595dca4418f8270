//! The loss of a model on some rows, as validation and `eval` take it.

use std::cmp::Reverse;
use std::ops::Range;

use halfstep::models::LanguageModel;
use halfstep::{Result, eval_mode, no_grad, ranks};

use super::{Rows, Tokens, positions};

pub struct Windows<'a> {
    tokens: &'a Tokens,
    /// The longest first, so that a batch needs little padding.
    rows: Vec<Range<usize>>,
    batch: usize,
}

/// A mean loss, and the number of targets that it is over.
#[derive(Clone, Copy)]
pub struct Score {
    pub loss: f64,
    pub tokens: usize,
}

impl<'a> Windows<'a> {
    /// Takes rows that are spread evenly, and have at most `most_tokens` positions together. One record
    /// is always taken whole.
    pub fn new(tokens: &'a Tokens, all: &Rows, batch: usize, most_tokens: usize) -> Self {
        let share = |count: usize, part: usize, whole: usize| {
            (count as u128 * part as u128 / whole.max(1) as u128) as usize
        };
        let spread =
            |count| Vec::from_iter((0..count).map(|i| all.get(share(i, all.len(), count))));
        let mut count = share(all.len(), most_tokens.min(all.targets()), all.targets()).max(1);
        let mut rows = spread(count.min(all.len()));
        while count > 1 && positions(&rows) > most_tokens {
            count = share(count, most_tokens, positions(&rows)).max(1);
            rows = spread(count);
        }
        if let (Rows::Stream { .. }, [only]) = (all, &mut rows[..]) {
            only.end = only.start + 1 + most_tokens.min(only.len() - 1);
        }
        rows.sort_by_key(|row| Reverse(row.len()));
        Self { tokens, rows, batch }
    }

    pub fn batches(&self) -> usize {
        self.rows.len().div_ceil(self.batch)
    }

    fn rows_of(&self, batch: usize) -> &[Range<usize>] {
        &self.rows[batch * self.batch..self.rows.len().min((batch + 1) * self.batch)]
    }

    /// The positions in one batch, without its padding.
    pub fn positions_in(&self, batch: usize) -> usize {
        positions(self.rows_of(batch))
    }

    /// The summed loss of one batch, and how many targets counted.
    pub fn total(&self, model: &dyn LanguageModel, batch: usize) -> Result<(f64, usize)> {
        let rows = self.rows_of(batch);
        // Few different shapes leave a GPU few kernels to tune.
        let len = (rows[0].len() - 1).next_multiple_of(32).min(self.rows[0].len() - 1);
        let ([ids, next], counted) = self.tokens.tensors(rows, len, model.device())?;
        let mean = no_grad(|| eval_mode(|| model.loss(&ids, &next)))?.item()?;
        Ok((mean * counted as f64, counted))
    }

    /// The ranks take turns at the batches. Before each turn, all of them call `goes_on` with the number
    /// of batches that are done, and there is no score if it says to stop.
    pub fn score(
        &self,
        model: &dyn LanguageModel,
        mut goes_on: impl FnMut(usize) -> Result<bool>,
    ) -> Result<Option<Score>> {
        let (mut total, mut counted) = (0.0, 0);
        for done in (0..self.batches()).step_by(ranks::count()) {
            if !goes_on(done)? {
                return Ok(None);
            } else if done + ranks::rank() < self.batches() {
                let own = self.total(model, done + ranks::rank())?;
                (total, counted) = (total + own.0, counted + own.1);
            }
        }
        let tokens = ranks::gather(&counted)?.into_iter().sum();
        Ok(Some(Score { loss: ranks::sum(total)? / tokens as f64, tokens }))
    }
}
