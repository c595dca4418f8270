//! `halfstep quantize`: a model in 8 or 4 bits, and what that cost it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use halfstep::models::{self, LanguageModel};
use halfstep::{Device, Precision};
use serde_json::json;

use crate::data::{Corpus, Files, Tokens, Windows};
use crate::source::{self, Source};
use crate::train::{size, write_whole};
use crate::{Failure, eval, hardware};

/// The last tenth of the data is kept out of the calibration to be scored, up to this many tokens.
const SCORED: usize = 8192;

#[derive(clap::Args)]
pub struct Flags {
    /// A model's folder, or its name on the Hugging Face hub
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
    data: Option<PathBuf>,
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
        let is_free = out.read_dir().map_or(!out.exists(), |mut all| all.next().is_none());
        ensure!(is_free, "{} is not a new or empty folder; choose another --out", out.display());
        let (device, source) = (flags.hardware.open()?, Source::open(&flags.from)?);
        let is_packed = source.config.bits().is_some();
        ensure!(!is_packed || flags.unpack, "{name} is quantized already; start from the original");
        ensure!(is_packed || !flags.unpack, "{name} is not quantized");
        let context = source::context(flags.context, &source.config)?;
        let corpus = flags.data.as_deref().map(|data| source.corpus(data)).transpose()?;
        if let Some(Corpus { name, tokens, .. }) = &corpus {
            let len = tokens.len;
            ensure!(len >= 20, "{name}: too short, with {len} tokens where 20 are needed");
        }
        Ok((source.frozen(Precision::FP32, device)?, Files::read(&source.folder)?, corpus, context))
    };
    let (model, files, corpus, context) = prepare().map_err(Failure::Input)?;
    convert(flags, model, &files, corpus.as_ref().map(|x| &*x.tokens), context)
        .map_err(Failure::Run)
}

fn convert(
    flags: &Flags,
    model: Box<dyn LanguageModel>,
    files: &Files,
    tokens: Option<&Tokens>,
    context: usize,
) -> Result<()> {
    let (config, device) = (model.config(), model.device());
    let scored = tokens.map(|tokens| Windows {
        tokens,
        range: tokens.len - (tokens.len / 10).min(SCORED)..tokens.len,
        batch: 4,
        context,
    });
    let calibration = scored.as_ref().map(|Windows { tokens, range, .. }| {
        let len = context.min(range.start);
        let count = flags.windows.min(range.start / len);
        say!(
            "Calibrating on {count} windows of {len} tokens, and scoring on the last {}",
            range.len()
        );
        let starts: Vec<_> = (0..count).map(|i| i * (range.start / count)).collect();
        tokens.rows(&starts, len, Device::Cpu).map(|([ids, _], _)| ids)
    });
    let calibration = calibration.transpose()?;
    let perplexity = |model: &dyn LanguageModel| {
        scored.as_ref().map(|x| eval::loss(model, x).map(f64::exp)).transpose()
    };
    let before = perplexity(&*model)?;
    write_whole(&flags.out, |folder| {
        let bar = crate::bar(config.layers(), "{pos}/{len} blocks");
        match flags.bits {
            Some(bits) => {
                models::quantize(&*model, bits, calibration.as_ref(), folder, |_| bar.inc(1))?
            }
            None => model.save(folder)?,
        }
        files.save(folder)
    })?;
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
