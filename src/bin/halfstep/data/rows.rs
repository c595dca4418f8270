//! Cutting tokens into rows. A row of n tokens gives n − 1 ids, each with the next one as its target.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Corpus;

/// The positions that a model runs over in these rows, without padding.
pub fn positions(rows: &[Range<usize>]) -> usize {
    rows.iter().map(|row| row.len() - 1).sum()
}

/// Rows whose targets do not overlap.
pub enum Rows {
    /// Windows of `context` targets that cover a range. The last may be short.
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

    /// The positions that a model runs over, those of prompts included.
    pub fn targets(&self) -> usize {
        match self {
            Self::Stream { range, .. } => range.len().saturating_sub(1),
            Self::Listed(rows) => positions(rows),
        }
    }
}

impl Corpus {
    /// The rows in a range of tokens, and a warning if some records do not fit. A record with a prompt is
    /// a row of its own. If it is too long it loses its end, and never any of its prompt.
    pub fn rows(&self, range: Range<usize>, context: usize) -> Result<(Rows, Option<String>)> {
        let Some(spans) = &self.spans else { return Ok((Rows::Stream { range, context }, None)) };
        let (mut rows, mut longest) = (Vec::new(), 0);
        let [mut records, mut cut, mut dropped] = [0; 3];
        for span in spans {
            let own = span.range.start.max(range.start)..span.range.end.min(range.end);
            if !span.has_prompt {
                rows.extend(Rows::Stream { range: own, context }.iter());
            } else if own == span.range {
                let row = own.start..own.end.min(own.start + context + 1);
                (records, longest) = (records + 1, longest.max(own.len() - 1));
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
                "{} of {records} records are longer than the context of {context}: {cut} lose the end of their completion, and {dropped} are left out, since the prompt alone fills it. The longest needs --context {longest}",
                cut + dropped
            )
        });
        ensure!(!rows.is_empty() || warning.is_none(), "{}", warning.unwrap_or_default());
        Ok((Rows::Listed(rows), warning))
    }

    /// The nearest place at or before `at` that is not inside a record with a prompt.
    pub fn border(&self, at: usize) -> usize {
        let inside = self.spans.iter().flatten().find(|x| x.has_prompt && x.range.contains(&at));
        inside.map_or(at, |span| span.range.start)
    }
}
