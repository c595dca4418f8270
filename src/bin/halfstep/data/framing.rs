//! The ids of a prompt or a record: the start token, the border between prompt and completion, and the end token.

use anyhow::{Context, Result, bail};

use super::records::Record;
use super::tokenizer::{Tokenizer, in_parallel};

/// A record's ids, and how many of them are its prompt's.
pub type Framed = (Vec<u32>, usize);

impl Tokenizer {
    /// What must come before some ids: the tokenizer's start token, unless they have it.
    fn lead(&self, ids: &[u32]) -> &[u32] {
        if ids.starts_with(&self.start) { &[] } else { &self.start }
    }

    /// The ids of a prompt, as a record with that prompt begins. `ends` are the end tokens.
    pub fn encode_prompt(&self, prompt: &str, ends: &[u32]) -> Result<Vec<u32>> {
        if let Some(c) = self.first_unknown(prompt) {
            bail!("the model's tokenizer has no token for the prompt's {c:?}");
        }
        let ids = self.in_pieces(prompt)?;
        let mut ids = [self.lead(&ids), &ids].concat();
        // In the training text, a new document follows an end token.
        ids.extend(ends.first().filter(|_| prompt.is_empty() && ids.is_empty()));
        Ok(ids)
    }

    /// The ids of a prompt and its completion. They decode to the two in a row, and if they can, they
    /// begin with the prompt's own, since the model will be given the prompt alone.
    fn joined(&self, prompt: &str, completion: &str, is_legacy: bool) -> Result<Framed> {
        let (own, whole) =
            (self.in_pieces(prompt)?, self.in_pieces(&format!("{prompt}{completion}"))?);
        if whole.starts_with(&own) {
            return Ok((whole, own.len()));
        }
        // Some tokenizers put a space before whatever they are given. A lead that is cut off again takes it.
        for lead in ["", "\n", "0", ".", "a"] {
            let (Ok(cut), Ok(led)) =
                (self.in_pieces(lead), self.in_pieces(&format!("{lead}{completion}")))
            else {
                continue;
            };
            let Some(rest) = led.strip_prefix(&cut[..]) else { continue };
            let ids = [&own, rest].concat();
            if is_legacy || self.decode(&ids)? == self.decode(&whole)? {
                return Ok((ids, own.len()));
            }
        }
        let shared = own.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        Ok((whole, shared))
    }

    /// Each record from its start token to its end token, for which a newline stands in if there is none.
    /// With `is_legacy` it has no start token, and gets an end token even if it has one.
    pub fn encode_records(
        &self,
        records: &[Record],
        ends: &[u32],
        is_legacy: bool,
    ) -> Result<Vec<Framed>> {
        let all = records.iter().flat_map(|x| [x.prompt(), &x.text]);
        if let Some(c) = self.first_unknown(&all.collect::<String>()) {
            let record = records.iter().find(|x| x.prompt().contains(c) || x.text.contains(c));
            let line = record.map_or(0, |x| x.line);
            bail!("line {line}: the model's tokenizer has no token for {c:?}");
        }
        let newline = || self.in_pieces("\n").ok().filter(|ids| !ids.is_empty());
        let end = ends.first().map(|&id| vec![id]).or_else(newline).context(
            "the model's tokenizer has neither an end token nor a newline, to put after each record",
        )?;
        in_parallel(records, |record| {
            let (ids, prompt_len) = self.joined(record.prompt(), &record.text, is_legacy)?;
            if is_legacy {
                return Ok(([ids, end.clone()].concat(), prompt_len));
            }
            let mut lead = self.lead(&ids);
            let has_prompt = record.prompt.is_some();
            if has_prompt && prompt_len == 0 && self.start.is_empty() {
                lead = &end;
            }
            let has_end = ids[prompt_len..].last().is_some_and(|id| ends.contains(id));
            let prompt_len = if has_prompt { (lead.len() + prompt_len).max(1) } else { 0 };
            Ok(([lead, &ids, if has_end { &[] } else { &end }].concat(), prompt_len))
        })
    }
}
