//! Opening the model of `--from` and the files of `--data`, while showing what the library reports.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use halfstep::models::Config;
use halfstep::text::{Columns, Corpus, Event, Pretrained, Reader, TokenizerFiles};
use parking_lot::Mutex;

use crate::{allocator, prompts, streams};

/// The data to train on, and any to validate on.
type Corpora = (Arc<Corpus>, Option<Arc<Corpus>>);

/// Runs `work` with a callback that shows the library's events.
pub fn reporting<R>(work: impl FnOnce(&dyn Fn(Event)) -> halfstep::Result<R>) -> Result<R> {
    let download = RefCell::new(None);
    let result = work(&|event| match event {
        Event::Notice(words) => say!("{words}"),
        Event::Warning(words) => say!("warning: {words}"),
        Event::Loading(name) => allocator::blame(Some(name)),
        Event::Download { received, total, .. } => {
            let mut bar = download.borrow_mut();
            let start =
                || streams::bar(total as usize, "{wide_bar} {bytes}/{total_bytes}, {eta} left");
            bar.get_or_insert_with(start).set_position(received);
            bar.take_if(|_| received >= total);
        }
        _ => {}
    });
    allocator::blame(None);
    Ok(result?)
}

pub fn model(from: &Path) -> Result<Pretrained> {
    reporting(|on_event| Pretrained::open(from, on_event))
}

pub fn tokenizer(name: &Path) -> Result<TokenizerFiles> {
    reporting(|on_event| TokenizerFiles::open(name, on_event))
}

/// Reads the files to train on, and any to validate on. The latest result is kept, so that the runs
/// of a sweep tokenize their data only once.
pub fn corpora(reader: Reader, paths: &[PathBuf], held_out: &[PathBuf]) -> Result<Corpora> {
    type Key = (Reader, [Vec<PathBuf>; 2]);
    static LATEST: Mutex<Option<(Key, Corpora)>> = Mutex::new(None);
    let key = (reader.clone(), [paths.to_vec(), held_out.to_vec()]);
    let mut latest = LATEST.lock();
    if let Some((_, corpora)) = latest.as_ref().filter(|(known, _)| *known == key) {
        return Ok(corpora.clone());
    }
    let corpora = reporting(|on_event| {
        if held_out.is_empty() {
            return Ok((reader.read(paths, on_event)?.into(), None));
        }
        let [corpus, held_out] = reader.read_pair(paths, held_out, on_event)?;
        Ok((corpus.into(), Some(held_out.into())))
    })?;
    Ok(latest.insert((key, corpora)).1.clone())
}

/// Reads data files with a model's tokenizer, and checks that the model has all of their tokens.
pub fn corpus_for(
    model: &Pretrained,
    paths: &[PathBuf],
    columns: &Option<Columns>,
    prompts: &prompts::Flags,
) -> Result<Arc<Corpus>> {
    let mut reader = model.reader();
    reader.columns = columns.clone().unwrap_or_default();
    reader.is_raw = prompts.raw;
    prompts.apply(&mut reader)?;
    let (corpus, _) = corpora(reader, paths, &[])?;
    corpus.check_vocabulary(model.config.vocabulary())?;
    Ok(corpus)
}

/// Returns the tokens in a window, which are as `given`, or else the model's context up to 256.
pub fn context(given: Option<usize>, config: &Config) -> Result<usize> {
    let limit = config.context();
    let context = given.unwrap_or(limit.min(256));
    let positions = streams::plural(limit, "position");
    ensure!(context <= limit, "--context {context} is past the model's {positions}");
    Ok(context)
}

/// Returns the default context for records with prompts or turns. Each takes only its own length,
/// so this limits only the memory that the longest may take.
pub fn record_context(config: &Config) -> usize {
    config.context().min(1024)
}
