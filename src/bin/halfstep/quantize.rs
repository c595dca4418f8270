//! `halfstep quantize`: a model in 8 or 4 bits, and what that cost it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use halfstep::models::{self, LanguageModel};
use halfstep::text::{Columns, Corpus, Evaluation, Pretrained};
use halfstep::{Device, Precision};
use serde_json::json;

use crate::staging::{self, Staging};
use crate::streams::{self, plural};
use crate::train::size;
use crate::{Failure, eval, hardware, inputs, prompts};

/// The last tenth of the data, up to this many tokens, is scored and not used for calibration.
const SCORED: usize = 8192;

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// The bits of each weight in the blocks. The embedding and the head always have 8
    #[arg(long, required_unless_present = "unpack")]
    #[arg(value_parser = PossibleValuesParser::new(["8", "4"]).try_map(|bits| bits.parse::<usize>()))]
    bits: Option<usize>,
    /// Write a quantized model's values in FP32 instead, as transformers loads them
    #[arg(long, conflicts_with_all = ["bits", "data"])]
    unpack: bool,
    /// Text, records or tokens to calibrate on, by GPTQ. Without it, weights are rounded to the nearest
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// The columns that hold a record's parts, as in prompt=question,completion=answer or text=body
    #[arg(long, value_name = "PART=COLUMN,…", requires = "data")]
    columns: Option<Columns>,
    /// Tokens per window [default: the model's, up to 256]
    #[arg(long, value_parser = size)]
    context: Option<usize>,
    /// The most windows to calibrate on, spread over the data
    #[arg(long, default_value_t = 64, value_parser = size)]
    windows: usize,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    prompts: prompts::Flags,
    #[command(flatten)]
    hardware: hardware::Flags,
}

/// Everything that is opened and checked before the work begins.
struct Job {
    source: Pretrained,
    model: Box<dyn LanguageModel>,
    corpus: Option<Arc<Corpus>>,
    context: usize,
    staging: Staging,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    convert(flags, prepare(flags)?).map_err(Failure::Run)
}

fn prepare(flags: &Flags) -> Result<Job> {
    let Flags { from, out, data, .. } = flags;
    // The folder is claimed before it is checked, so that no other process can fill it in between.
    let staging = Staging::claim(out);
    let is_free = staging::is_empty(out);
    ensure!(is_free, "{} is not a new or empty folder; choose another --out", out.display());
    let staging = staging?;
    let device = flags.hardware.open()?;
    let source = inputs::model(from)?;
    let name = from.display();
    let is_packed = source.config.bits().is_some();
    ensure!(!is_packed || flags.unpack, "{name} is quantized already; start from the original");
    ensure!(is_packed || !flags.unpack, "{name} is not quantized");
    let context = inputs::context(flags.context, &source.config)?;
    let corpus = (!data.is_empty())
        .then(|| inputs::corpus_for(&source, data, &flags.columns, &flags.prompts))
        .transpose()?;
    if let Some(corpus @ Corpus { name, .. }) = corpus.as_deref() {
        let tokens = plural(corpus.tokens(), "token");
        ensure!(corpus.tokens() >= 20, "{name}: too short, with {tokens} where 20 are needed");
        ensure!(split(corpus) > 1, "{name}: too short, with one record where two are needed");
    }
    let model = source.load_frozen(Precision::FP32, device)?;
    Ok(Job { source, model, corpus, context, staging })
}

/// Returns the index at which the tokens that are scored begin.
fn split(corpus: &Corpus) -> usize {
    corpus.split_point(corpus.tokens() - (corpus.tokens() / 10).min(SCORED))
}

fn convert(flags: &Flags, Job { source, model, corpus, context, staging }: Job) -> Result<()> {
    let device = model.device();
    let mut calibration = None;
    let mut scored = None;
    if let Some(corpus) = &corpus {
        let split = split(corpus);
        let len = context.min(split);
        let count = flags.windows.min(split / len);
        let windows = format!("{} of {}", plural(count, "window"), plural(len, "token"));
        say!("Calibrating on {windows}, and scoring on the last {}", corpus.tokens() - split);
        let starts: Vec<_> = (0..count).map(|i| i * (split / count)).collect();
        let [ids, _] = corpus.windows(&starts, len, Device::Cpu)?;
        calibration = Some(ids);
        let rows = Evaluation::new(corpus, split..corpus.tokens(), context, 4);
        scored = rows.inspect_err(|why| say!("warning: there is no score for {why}")).ok();
    }
    if let Some(Evaluation { warning: Some(warning), .. }) = &scored {
        say!("warning: in the data that is scored, {warning}");
    }
    let perplexity = |model: &dyn LanguageModel| {
        scored.as_ref().map(|x| eval::score(model, x).map(|score| score.loss.exp())).transpose()
    };
    let before = perplexity(&*model)?;
    let folder = &staging.partial;
    match flags.bits {
        Some(bits) => {
            let bar =
                streams::bar(source.config.layers(), "{wide_bar} block {pos}/{len}, {eta} left");
            models::quantize(&*model, bits, calibration.as_ref(), folder, |_| bar.inc(1))?
        }
        None => model.save(folder)?,
    }
    source.tokenizer_files.save(folder)?;
    staging.commit()?;
    drop(model);
    let after = perplexity(&*inputs::model(&flags.out)?.load_frozen(Precision::FP32, device)?)?;

    let sizes = models::weight_files(&flags.out).into_iter().map(|file| Ok(file.metadata()?.len()));
    let bytes = sizes.sum::<Result<u64>>().context("the weights are gone")?;
    let full = 4 * source.config.parameter_count() as u64;
    if flags.json {
        let report = json!({ "bits": flags.bits, "bytes": bytes, "fp32_bytes": full, "perplexity_before": before, "perplexity_after": after });
        show!("{report:#}");
    } else {
        let share = bytes as f64 / full as f64;
        show!("size        {}, {share:.3} of {} in FP32", ByteSize(bytes), ByteSize(full));
        if let Some((before, after)) = before.zip(after) {
            let change = 100.0 * (after / before - 1.0);
            show!("perplexity  {before:.3} before, {after:.3} after ({change:+.2}%)");
        }
    }
    say!("Saved the model in {}", flags.out.display());
    Ok(())
}
