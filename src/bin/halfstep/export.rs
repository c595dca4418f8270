//! `halfstep export`: a model as a GGUF file, for llama.cpp and Ollama.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use halfstep::text::Gguf;

use crate::{Failure, hardware, inputs, streams};

#[derive(clap::Args)]
pub struct Flags {
    /// A model's or an adapter's folder, a run's, one of its checkpoints, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_ID")]
    from: PathBuf,
    /// The file to write. Only an earlier GGUF file is replaced
    #[arg(long, value_name = "FILE.gguf")]
    out: PathBuf,
    /// The bits of each weight in the blocks [default: 16, or those of a quantized model]
    #[arg(long)]
    #[arg(value_parser = PossibleValuesParser::new(["16", "8", "4"]).try_map(|bits| bits.parse::<usize>()))]
    bits: Option<usize>,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(Flags { from, out, bits, hardware }: &Flags) -> Result<(), Failure> {
    // The work is all on the CPU, so only the number of threads matters.
    hardware.choose()?;
    let model = inputs::model(from)?;
    if let (Some(16), Some(own)) = (bits, model.config.bits()) {
        let name = from.display();
        return Err(anyhow::anyhow!("{name} is quantized to {own} bits; leave out --bits").into());
    }
    let bits = bits.filter(|&bits| bits != 16);
    let export = inputs::reporting(|on_event| Gguf::new(&model, out, bits, on_event))?;
    let bar = streams::bar(0, "{wide_bar} tensor {pos}/{len}");
    let progress = |done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    };
    let written = export.write(progress);
    drop(bar);
    // A fault in the model's own files shows only while they are read, but it is still the input's.
    written.map_err(|error| match &error {
        halfstep::Error::File { path, .. } if path != out => Failure::Input(error.into()),
        _ => Failure::Run(error.into()),
    })?;
    let size = out.metadata().map_or(0, |file| file.len());
    say!("Saved the model in {}, which takes {}", out.display(), ByteSize(size));
    Ok(())
}
