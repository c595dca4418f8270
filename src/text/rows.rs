//! Cutting tokens into rows. A row of n tokens gives the model n − 1 ids, and the target of each is
//! the next token.

use std::ops::Range;

use super::Corpus;
use crate::base::words::plural;
use crate::{Error, Result};

/// Counts the positions that a model runs over in these rows, without padding.
pub fn positions(rows: &[Range<usize>]) -> usize {
    rows.iter().map(|row| row.len() - 1).sum()
}

/// Rows whose targets do not overlap.
pub enum Rows {
    /// Windows of `context` targets that cover a range. The last window may be short.
    Stream {
        range: Range<usize>,
        context: usize,
    },
    Listed(Vec<Range<usize>>),
}

impl Rows {
    pub fn len(&self) -> usize {
        match self {
            Self::Stream { context, .. } => self.targets().div_ceil(*context),
            Self::Listed(rows) => rows.len(),
        }
    }

    pub fn get(&self, number: usize) -> Range<usize> {
        match self {
            Self::Stream { range, context } => {
                let start = range.start + number * context;
                start..range.end.min(start + context + 1)
            }
            Self::Listed(rows) => rows[number].clone(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.len()).map(|number| self.get(number))
    }

    /// Counts the positions that a model runs over, including those in prompts.
    pub fn targets(&self) -> usize {
        match self {
            Self::Stream { range, .. } => range.len().saturating_sub(1),
            Self::Listed(rows) => positions(rows),
        }
    }
}

impl Corpus {
    /// Cuts a range of tokens into rows, and also returns a warning if some records do not fit. A
    /// record with a prompt is a row of its own. If it is too long, it loses the end of its
    /// completion, but never any of its prompt.
    pub(super) fn rows(
        &self,
        range: Range<usize>,
        context: usize,
    ) -> Result<(Rows, Option<String>)> {
        self.require(context > 0, "the context must be at least 1")?;
        let Some(spans) = &self.spans else { return Ok((Rows::Stream { range, context }, None)) };
        let mut rows = Vec::new();
        let mut longest = 0;
        let mut records = 0;
        let mut cut = 0;
        let mut dropped = 0;
        for span in spans {
            let own = span.range.start.max(range.start)..span.range.end.min(range.end);
            if !span.has_prompt {
                rows.extend(Rows::Stream { range: own, context }.iter());
            } else if own == span.range {
                let row = own.start..own.end.min(own.start + context + 1);
                records += 1;
                longest = longest.max(own.len() - 1);
                if self.tokens.counted(&row)? == 0 {
                    dropped += 1;
                } else {
                    cut += usize::from(row != own);
                    rows.push(row);
                }
            }
        }
        let warning = (cut + dropped > 0).then(|| {
            format!(
                "{} of {} will not fit the context of {context}: {cut} will lose the end of the completion, and {dropped} will be left out, since the prompt alone fills it. The longest needs a context of {longest}",
                cut + dropped,
                plural(records, "record")
            )
        });
        self.require(
            !rows.is_empty() || warning.is_none(),
            warning.as_deref().unwrap_or_default(),
        )?;
        Ok((Rows::Listed(rows), warning))
    }

    /// Fails with an error that names the data, unless the condition holds.
    pub(super) fn require(&self, holds: bool, reason: impl ToString) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::file(&self.name, reason)) }
    }

    /// Whether some records have a prompt or turns, so that each record is scored alone. Otherwise
    /// the tokens are one stream.
    pub fn has_prompts(&self) -> bool {
        self.spans.is_some()
    }

    /// Returns the nearest index at or before `at` where the corpus can be split without cutting
    /// a record that has a prompt.
    pub fn split_point(&self, at: usize) -> usize {
        let spans = self.spans.as_deref().unwrap_or_default();
        let inside = spans.get(spans.partition_point(|span| span.range.end <= at));
        inside.filter(|span| span.has_prompt).map_or(at, |span| span.range.start)
    }
}
