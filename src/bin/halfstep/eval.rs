//! `halfstep eval`: a model's loss on a file.

use std::path::PathBuf;

use anyhow::{Context, Result};
use halfstep::models::LanguageModel;
use halfstep::text::{Columns, Evaluation, Score};
use halfstep::{Precision, autocast};
use serde_json::json;

use crate::train::size;
use crate::{Failure, hardware, inputs, prompts, streams};

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// Text, records in JSON, CSV or Parquet, or tokens in .bin or .npy. Several files, or a folder's, are read in order
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<PathBuf>,
    /// The columns that hold a record's parts, as in prompt=question,completion=answer or text=body
    #[arg(long, value_name = "PART=COLUMN,…")]
    columns: Option<Columns>,
    /// Tokens per window [default: the model's, up to 256, or up to 1024 on records with prompts or turns]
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
    prompts: prompts::Flags,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    let source = inputs::model(&flags.from)?;
    let corpus = inputs::corpus_for(&source, &flags.data, &flags.columns, &flags.prompts)?;
    let for_records = corpus.has_prompts().then(|| inputs::record_context(&source.config));
    let context = inputs::context(flags.context.or(for_records), &source.config)?;
    let rows = Evaluation::new(&corpus, 0..corpus.tokens(), context, flags.batch)?;
    rows.warning.iter().for_each(|warning| say!("warning: {warning}"));
    let model = source.load_frozen(flags.precision, device)?;
    let Score { loss, tokens, .. } =
        autocast(flags.precision, || score(&*model, &rows)).map_err(Failure::Run)?;
    let perplexity = loss.exp();
    let precision = flags.precision.to_string();
    streams::show_as(
        flags.json,
        json!({ "loss": loss, "perplexity": perplexity, "tokens": tokens, "context": context, "precision": precision }),
        format!(
            "loss        {loss:.4}\nperplexity  {perplexity:.3}\ntokens      {tokens}, in windows of {context}"
        ),
    );
    Ok(())
}

/// Scores a model while showing a progress bar. It fails unless the loss is finite.
pub fn score(model: &dyn LanguageModel, rows: &Evaluation) -> Result<Score> {
    let bar = streams::bar(rows.batches(), "{wide_bar} batch {pos}/{len}, {eta} left");
    let show_progress = |done| {
        bar.set_position(done as u64);
        Ok(true)
    };
    let score = rows.score_while(model, show_progress)?.filter(|score| score.loss.is_finite());
    score.context("the loss is not finite; the model overflows in this precision")
}
