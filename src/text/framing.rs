//! Framing a prompt or a record: its start token, the end of its prompt, and its end token.

use super::invalid;
use super::records::Record;
use super::tokenizer::{Tokenizer, in_parallel};
use crate::Result;

/// The tokens of one record.
pub struct Framed {
    pub ids: Vec<u32>,
    /// How many of the ids are not learned, because they belong to the prompt.
    pub prompt_len: usize,
}

impl Tokenizer {
    /// Returns what must come before `ids`, which is the start token unless they begin with it.
    fn lead(&self, ids: &[u32]) -> &[u32] {
        if ids.starts_with(&self.start) { &[] } else { &self.start }
    }

    /// Returns the ids to generate from. They are the ids that a training record with this prompt
    /// begins with, so they include the start token if the tokenizer has one. CRLF is read as LF.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let prompt = &prompt.replace("\r\n", "\n");
        if let Some(c) = self.first_unknown(prompt) {
            return Err(invalid(format!(
                "the model's tokenizer has no token for the prompt's {c:?}"
            )));
        }
        let ids = self.in_pieces(prompt)?;
        let mut ids = [self.lead(&ids), &ids].concat();
        // In the training text, a new document follows an end token.
        ids.extend(self.ends().first().filter(|_| prompt.is_empty() && ids.is_empty()));
        Ok(ids)
    }

    /// Encodes a prompt and its completion. The ids decode to the two texts in a row. Where
    /// possible they begin with the prompt's own ids, since the model will later get the prompt
    /// alone.
    fn joined(&self, prompt: &str, completion: &str, is_legacy: bool) -> Result<Framed> {
        let own = self.in_pieces(prompt)?;
        let whole = self.in_pieces(&format!("{prompt}{completion}"))?;
        if whole.starts_with(&own) {
            return Ok(Framed { ids: whole, prompt_len: own.len() });
        }
        // Some tokenizers put a space before whatever they are given. So the completion is encoded
        // after a short lead, which takes that space and is then cut off.
        for lead in ["", "\n", "0", ".", "a"] {
            let Ok(cut) = self.in_pieces(lead) else { continue };
            let Ok(led) = self.in_pieces(&format!("{lead}{completion}")) else { continue };
            let Some(rest) = led.strip_prefix(&cut[..]) else { continue };
            let ids = [&own, rest].concat();
            if is_legacy || self.decode(&ids)? == self.decode(&whole)? {
                return Ok(Framed { ids, prompt_len: own.len() });
            }
        }
        let prompt_len = own.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        Ok(Framed { ids: whole, prompt_len })
    }

    /// Encodes each record from its start token to its end token. A tokenizer without an end token
    /// uses a newline. With `is_legacy`, a record gets no start token, and always gets an end
    /// token, even if it already has one.
    pub(super) fn encode_records(
        &self,
        records: &[Record],
        is_legacy: bool,
    ) -> Result<Vec<Framed>> {
        let ends = self.ends();
        let all = records.iter().flat_map(|x| [x.prompt(), &x.text]);
        if let Some(c) = self.first_unknown(&all.collect::<String>()) {
            let record = records.iter().find(|x| x.prompt().contains(c) || x.text.contains(c));
            let line = record.map_or(0, |x| x.line);
            return Err(invalid(format!(
                "line {line}: the model's tokenizer has no token for {c:?}"
            )));
        }
        let newline = || self.in_pieces("\n").ok().filter(|ids| !ids.is_empty());
        let end = ends.first().map(|&id| vec![id]).or_else(newline).ok_or_else(|| {
            invalid("the model's tokenizer has neither an end token nor a newline, to put after each record")
        })?;
        in_parallel(records, |record| {
            let Framed { ids, prompt_len } =
                self.joined(record.prompt(), &record.text, is_legacy)?;
            if is_legacy {
                return Ok(Framed { ids: [ids, end.clone()].concat(), prompt_len });
            }
            let mut lead = self.lead(&ids);
            let has_prompt = record.prompt.is_some();
            if has_prompt && prompt_len == 0 && self.start.is_empty() {
                lead = &end;
            }
            let has_end = ids[prompt_len..].last().is_some_and(|id| ends.contains(id));
            let prompt_len = if has_prompt { (lead.len() + prompt_len).max(1) } else { 0 };
            Ok(Framed { ids: [lead, &ids, if has_end { &[] } else { &end }].concat(), prompt_len })
        })
    }
}
