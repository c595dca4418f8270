//! `halfstep quantize`: a model in 8 or 4 bits, and what that cost it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use halfstep::models::{self, LanguageModel};
use halfstep::{Device, Precision, Tensor};
use serde_json::json;

use crate::data::{Corpus, Files, Windows};
use crate::source::{self, Source};
use crate::staging::{self, Staging};
use crate::train::size;
use crate::{Failure, eval, hardware};

/// The last tenth of the data is kept out of the calibration to be scored, up to this many tokens.
const SCORED: usize = 8192;

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// Of each weight in the blocks. The embedding and the head have 8
    #[arg(long, required_unless_present = "unpack")]
    #[arg(value_parser = PossibleValuesParser::new(["8", "4"]).try_map(|bits| bits.parse::<usize>()))]
    bits: Option<usize>,
    /// Write a quantized model's values in FP32 instead, as transformers loads them
    #[arg(long, conflicts_with_all = ["bits", "data"])]
    unpack: bool,
    /// Text, records or tokens to calibrate on, by GPTQ. Without it, weights are rounded to the nearest
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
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
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let prepare = || {
        let (out, name) = (&flags.out, flags.from.display());
        // The claim comes first, so that no other process can finish between it and the check.
        let staging = Staging::claim(out);
        let is_free = staging::is_empty(out);
        ensure!(is_free, "{} is not a new or empty folder; choose another --out", out.display());
        let staging = staging?;
        let (device, source) = (flags.hardware.open()?, Source::open(&flags.from)?);
        let is_packed = source.config.bits().is_some();
        ensure!(!is_packed || flags.unpack, "{name} is quantized already; start from the original");
        ensure!(is_packed || !flags.unpack, "{name} is not quantized");
        let context = source::context(flags.context, &source.config)?;
        let corpus = (!flags.data.is_empty()).then(|| source.corpus(&flags.data)).transpose()?;
        if let Some(corpus) = &corpus {
            let (name, len) = (&corpus.name, corpus.tokens.len);
            ensure!(len >= 20, "{name}: too short, with {len} tokens where 20 are needed");
            ensure!(split(corpus) > 1, "{name}: too short, with one record where two are needed");
        }
        Ok((source.frozen(Precision::FP32, device)?, source.files, corpus, context, staging))
    };
    let (model, files, corpus, context, staging) = prepare().map_err(Failure::Input)?;
    convert(flags, model, &files, corpus.as_deref(), context, staging).map_err(Failure::Run)
}

/// Where the tokens that are scored begin.
fn split(corpus: &Corpus) -> usize {
    let len = corpus.tokens.len;
    corpus.border(len - (len / 10).min(SCORED))
}

/// The ids of the windows to calibrate on, and the windows to score, if any fit the context.
fn divide(
    corpus: &Corpus,
    most_windows: usize,
    context: usize,
) -> Result<(Tensor, Option<Windows<'_>>)> {
    let (tokens, split) = (&corpus.tokens, split(corpus));
    let len = context.min(split);
    let count = most_windows.min(split / len);
    say!(
        "Calibrating on {count} windows of {len} tokens, and scoring on the last {}",
        tokens.len - split
    );
    let rows: Vec<_> = (0..count).map(|i| i * (split / count)).map(|at| at..at + len + 1).collect();
    let ([ids, _], _) = tokens.tensors(&rows, len, Device::Cpu)?;
    let scored = corpus.rows(split..tokens.len, context);
    let scored = scored.inspect_err(|why| say!("warning: there is no score, since {why}")).ok();
    if let Some((_, Some(warning))) = &scored {
        say!("warning: of those that are scored, {warning}");
    }
    Ok((ids, scored.map(|(rows, _)| Windows::new(tokens, &rows, 4, usize::MAX))))
}

fn convert(
    flags: &Flags,
    model: Box<dyn LanguageModel>,
    files: &Files,
    corpus: Option<&Corpus>,
    context: usize,
    staging: Staging,
) -> Result<()> {
    let (config, device) = (model.config(), model.device());
    let divided = corpus.map(|corpus| divide(corpus, flags.windows, context)).transpose()?;
    let (calibration, scored) = divided.unzip();
    let scored = scored.flatten();
    let perplexity = |model: &dyn LanguageModel| {
        scored.as_ref().map(|x| eval::score(model, x).map(|score| score.loss.exp())).transpose()
    };
    let (before, folder) = (perplexity(&*model)?, &staging.partial);
    match flags.bits {
        Some(bits) => {
            let bar = crate::bar(config.layers(), "{pos}/{len} blocks");
            models::quantize(&*model, bits, calibration.as_ref(), folder, |_| bar.inc(1))?
        }
        None => model.save(folder)?,
    }
    files.save(folder)?;
    staging.commit()?;
    drop(model);
    let after = perplexity(&*Source::open(&flags.out)?.frozen(Precision::FP32, device)?)?;

    let bytes =
        flags.out.join("model.safetensors").metadata().context("the weights are gone")?.len();
    let full = 4 * config.parameter_count() as u64;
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
