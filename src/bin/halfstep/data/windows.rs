//! The loss of a stretch of tokens, in windows that do not overlap.

use std::ops::Range;

use halfstep::models::LanguageModel;
use halfstep::{Result, eval_mode, no_grad, ranks};

use super::Tokens;

pub struct Windows<'a> {
    pub tokens: &'a Tokens,
    pub range: Range<usize>,
    pub batch: usize,
    pub context: usize,
}

impl Windows<'_> {
    fn targets(&self) -> usize {
        self.range.len().saturating_sub(1)
    }

    /// The targets whose loss counts: all tokens after the first, but for prompts.
    pub fn counted(&self) -> usize {
        self.tokens.counted(self.range.end - self.targets()..self.range.end)
    }

    /// Batches of whole windows, and then any short window alone.
    pub fn groups(&self) -> usize {
        let targets = self.targets();
        (targets / self.context).div_ceil(self.batch)
            + usize::from(!targets.is_multiple_of(self.context))
    }

    /// The summed loss of one of those.
    pub fn total(&self, model: &dyn LanguageModel, group: usize) -> Result<f64> {
        let (targets, first) = (self.targets(), group * self.batch);
        let whole = targets / self.context;
        let (windows, len) = if first < whole {
            (first..whole.min(first + self.batch), self.context)
        } else {
            (whole..whole + 1, targets % self.context)
        };
        let starts: Vec<_> =
            windows.map(|window| self.range.start + window * self.context).collect();
        let ([ids, next], counted) = self.tokens.rows(&starts, len, model.device())?;
        Ok(no_grad(|| eval_mode(|| model.loss(&ids, &next)))?.item()? * counted as f64)
    }

    /// The mean, if any target counts. The ranks take turns at the groups, and `progress` is called after each.
    pub fn loss(&self, model: &dyn LanguageModel, progress: impl Fn()) -> Result<Option<f64>> {
        let totals = (ranks::rank()..self.groups())
            .step_by(ranks::count())
            .map(|group| self.total(model, group).inspect(|_| progress()));
        let (total, counted) = (ranks::sum(totals.sum::<Result<f64>>()?)?, self.counted());
        Ok((counted > 0).then(|| total / counted as f64))
    }
}
