//! `halfstep eval`: a model's loss on a file.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use halfstep::models::LanguageModel;
use halfstep::{Precision, autocast};
use serde_json::json;

use crate::data::{Score, Windows};
use crate::source::{self, Source};
use crate::train::size;
use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// Text, records in JSON, or tokens in a .bin file. Several files are read in order
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<PathBuf>,
    /// Tokens per window [default: the model's, up to 256]
    #[arg(long, value_parser = size)]
    context: Option<usize>,
    /// Windows at once
    #[arg(long, default_value_t = 4, value_parser = size)]
    batch: usize,
    /// The format to multiply in
    #[arg(long, default_value = "fp32")]
    precision: Precision,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let prepare = || {
        let (device, source) = (flags.hardware.open()?, Source::open(&flags.from)?);
        let context = source::context(flags.context, &source.config)?;
        let corpus = source.corpus(&flags.data)?;
        let (rows, warning) =
            corpus.rows(0..corpus.tokens.len, context).context(corpus.name.clone())?;
        ensure!(rows.len() > 0, "{}: too short, since a loss needs 2 tokens", corpus.name);
        warning.inspect(|warning| say!("warning: {warning}"));
        Ok((source.frozen(flags.precision, device)?, corpus, rows, context))
    };
    let (model, corpus, rows, context) = prepare().map_err(Failure::Input)?;
    let windows = Windows::new(&corpus.tokens, &rows, flags.batch, usize::MAX);
    let Score { loss, tokens: counted } =
        autocast(flags.precision, || score(&*model, &windows)).map_err(Failure::Run)?;
    let perplexity = loss.exp();
    if flags.json {
        let precision = flags.precision.to_string();
        show!(
            "{:#}",
            json!({ "loss": loss, "perplexity": perplexity, "tokens": counted, "context": context, "precision": precision })
        );
    } else {
        show!(
            "loss        {loss:.4}\nperplexity  {perplexity:.3}\ntokens      {counted}, in windows of {context}"
        );
    }
    Ok(())
}

/// With a progress bar. It fails unless the loss is finite.
pub fn score(model: &dyn LanguageModel, windows: &Windows) -> Result<Score> {
    let bar = crate::bar(windows.batches(), "{pos}/{len} batches");
    let show_progress = |done| {
        bar.set_position(done as u64);
        Ok(true)
    };
    let score = windows.score(model, show_progress)?.filter(|score| score.loss.is_finite());
    score.context("the loss is not finite; the model overflows in this precision")
}
