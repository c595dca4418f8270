//! `halfstep eval`: a model's loss on a file.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use halfstep::models::LanguageModel;
use halfstep::{Precision, autocast};
use serde_json::json;

use crate::data::Windows;
use crate::source::{self, Source};
use crate::train::size;
use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, or its name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// Text, records in a .jsonl file, or u16 tokens in a .bin file
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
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
        let counted = corpus.tokens.counted(1..corpus.tokens.len);
        ensure!(counted > 0, "{}: too short, since a loss needs 2 tokens", corpus.name);
        Ok((source.frozen(flags.precision, device)?, corpus.tokens, context))
    };
    let (model, tokens, context) = prepare().map_err(Failure::Input)?;
    let windows = Windows { tokens: &tokens, range: 0..tokens.len, batch: flags.batch, context };
    let loss = autocast(flags.precision, || loss(&*model, &windows)).map_err(Failure::Run)?;
    let (perplexity, counted) = (loss.exp(), windows.counted());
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

/// With a progress bar. It fails unless that is finite.
pub fn loss(model: &dyn LanguageModel, windows: &Windows) -> Result<f64> {
    let bar = crate::bar(windows.groups(), "{pos}/{len} batches");
    let loss = windows.loss(model, || bar.inc(1))?.unwrap_or(f64::NAN);
    ensure!(loss.is_finite(), "the loss is not finite; the model overflows in this precision");
    Ok(loss)
}
