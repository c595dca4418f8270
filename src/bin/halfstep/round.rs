//! `halfstep round`: what a number format does to each tensor of a safetensors file.

use std::path::PathBuf;

use halfstep::Rounding;
use halfstep::lab::{self, RoundedTensor};
use serde_json::json;

use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// A safetensors file
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// A format, such as bf16, fp8-block, mxfp4, nvfp4, int8 or fp5e2m2-block16-pow2
    #[arg(long, value_name = "NAME")]
    format: Rounding,
    /// Write the rounded values to this safetensors file, as F32
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The seed of stochastic rounding
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    halfstep::seed(flags.seed);
    let tensors = lab::round_file(&flags.file, flags.format, flags.out.as_deref(), device)?;
    if flags.json {
        show!("{:#}", json!({ "format": flags.format.to_string(), "tensors": tensors }));
    } else {
        print_table(&tensors);
    }
    if let Some(out) = &flags.out {
        say!("Saved the values in {}, rounded to {}", out.display(), flags.format);
    }
    Ok(())
}

fn print_table(tensors: &[RoundedTensor]) {
    let header = ["tensor", "shape", "dtype", "error", "flushed"].map(String::from);
    let rows = Vec::from_iter([header].into_iter().chain(tensors.iter().map(row)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [names, shapes, dtypes] = [0, 1, 2].map(|column| width(column).unwrap_or(0));
    for [name, shape, dtype, error, flushed] in &rows {
        let line =
            format!("{name:names$}  {shape:shapes$}  {dtype:dtypes$}  {error:>9}  {flushed:>8}");
        show!("{}", line.trim_end());
    }
    for RoundedTensor { name, not_finite, .. } in tensors.iter().filter(|x| x.not_finite > 0) {
        say!("warning: in {name:?}, the rounded values that are not finite number {not_finite}");
    }
}

fn row(tensor: &RoundedTensor) -> [String; 5] {
    let len = tensor.shape.iter().product::<usize>().max(1);
    let (error, flushed) = match tensor.error {
        Some(error) => {
            let flushed = 100.0 * tensor.flushed as f64 / len as f64;
            (format!("{:.3}%", 100.0 * error), format!("{flushed:.2}%"))
        }
        None => ("copied".into(), String::new()),
    };
    // A name may hold a line break or a terminal's escape code, which must stay text.
    let name = tensor.name.escape_debug().to_string();
    [name, format!("{:?}", tensor.shape), tensor.dtype.clone(), error, flushed]
}
