//! Reading data to train on and data to validate on, with one tokenizer for both.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::tokens::{MASKED, Part, Tokens};
use super::{Corpus, Event, Reader};
use crate::Result;

impl Reader {
    /// [Reads](Self::read) a corpus to train on and a corpus to validate on, for
    /// [`Batches::with_validation`](super::Batches::with_validation). If the tokens are characters,
    /// those that only `held_out` has get the last ids. A folder in `training` does not stand for the
    /// files of `held_out` that lie in it.
    pub fn read_pair(
        &self,
        training: &[impl AsRef<Path>],
        held_out: &[impl AsRef<Path>],
        on_event: impl Fn(Event),
    ) -> Result<[Corpus; 2]> {
        let notices = RefCell::new(HashSet::new());
        let on_event = &|event: Event| match event {
            Event::Notice(words) if !notices.borrow_mut().insert(words.to_owned()) => {}
            _ => on_event(event),
        };
        let held_out = self.files(held_out, &HashSet::new(), on_event)?;
        let excluded = held_out.iter().flat_map(|path| path.canonicalize()).collect();
        let training = self.files(training, &excluded, on_event)?;
        let is_shared = |path: &&PathBuf| path.canonicalize().is_ok_and(|x| excluded.contains(&x));
        if let Some(path) = training.iter().find(is_shared) {
            report!(on_event, Warning, "{} is both trained and validated on", path.display());
        }
        let mut training = self.read_files(&training, on_event)?;
        let mut held_out = self.read_files(&held_out, on_event)?;
        if self.tokenizer.is_some() {
            return Ok([training, held_out]);
        }
        let has_text = training.tokenizer_files.has_tokenizer();
        held_out.require(
            has_text == held_out.tokenizer_files.has_tokenizer(),
            "token files and text go together only with the tokenizer that made the tokens",
        )?;
        if has_text {
            share_characters(&mut training, &mut held_out)?;
        }
        Ok([training, held_out])
    }
}

/// Returns the characters that are a corpus's tokens, in the order of their ids.
fn characters(corpus: &Corpus) -> Result<Vec<char>> {
    let tokenizer = corpus.tokenizer_files.load()?;
    let ids = Vec::from_iter(0..tokenizer.vocabulary() as u32);
    Ok(tokenizer.decode(&ids)?.chars().collect())
}

/// Extends the characters of `training` by those of `held_out`, and renumbers the latter's tokens.
fn share_characters(training: &mut Corpus, held_out: &mut Corpus) -> Result<()> {
    let mut all = characters(training)?;
    let known: HashMap<char, usize> = all.iter().copied().zip(0..).collect();
    let mut new_ids = Vec::new();
    for character in characters(held_out)? {
        new_ids.push(known.get(&character).copied().unwrap_or(all.len()) as u32);
        all.extend((!known.contains_key(&character)).then_some(character));
    }
    let files = &mut training.tokenizer_files;
    let end = files.load()?.ends().first().copied();
    files.use_characters(&all);
    end.into_iter().for_each(|id| files.end_at(id));
    held_out.tokenizer_files = files.clone();

    let mut tokens = Tokens::default();
    for (_, name, part) in std::mem::take(&mut held_out.tokens.parts) {
        let mut ids = part.read(0..part.len())?;
        ids.iter_mut().for_each(|id| *id = new_ids[(*id & !MASKED) as usize] | *id & MASKED);
        tokens.push(&name, Part::Marked(ids))?;
    }
    held_out.tokens = tokens;
    Ok(())
}
