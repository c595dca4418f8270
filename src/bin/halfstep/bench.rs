//! `halfstep bench`: each kernel in each precision, against FP32, F64, the roofline and cuBLAS.

use anyhow::{Context, Result, anyhow, ensure};
use halfstep::check::Machine;
use halfstep::check::bench::{Bench, Case, Row};
use halfstep::{Device, Precision};
use serde_json::json;

use crate::streams::plural;
use crate::{Failure, hardware, train};

#[derive(clap::Args)]
pub struct Flags {
    /// Only the rows whose kernel and shape contain one of these, such as matmul or "2048 square"
    #[arg(long, value_name = "TEXT,TEXT", value_delimiter = ',')]
    only: Vec<String>,
    /// Your own sizes, such as 4096x768x3072, for the kernels of --only or else for matmul. It may repeat
    #[arg(long, value_name = "AxBxC", value_parser = sizes, conflicts_with = "quick")]
    shape: Vec<Shape>,
    /// What to time beside fp32 [default: bf16,fp16, on a GPU tf32, and on Hopper and Ada fp8-tensor,fp8-block]
    #[arg(long, value_delimiter = ',', value_name = "A,B", value_parser = native)]
    precision: Vec<Precision>,
    /// Tiny shapes, to try the command out or to run it on the simulator
    #[arg(long)]
    quick: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

/// The precisions that have kernels of their own, in the order of their rows.
const NATIVE: [Precision; 8] = [
    Precision::FP32,
    Precision::TF32,
    Precision::BF16,
    Precision::FP16,
    Precision::FP8_TENSOR,
    Precision::FP8_DELAYED,
    Precision::FP8_ROW,
    Precision::FP8_BLOCK,
];

/// The alias keeps clap from treating each size as a value of its own.
type Shape = Vec<usize>;

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let device = flags.hardware.open()?;
    flags.precision.iter().try_for_each(|&precision| device.require(precision))?;
    if let Some(recipe) = flags.precision.iter().find(|&&x| x.is_simulated() && device.simulates(x))
    {
        let hardware = device.describe()?;
        let why =
            anyhow!("only a Hopper or Ada GPU has kernels for {recipe}, and this is {hardware}");
        return Err(why.into());
    }
    let cases = chosen(flags, device)?;
    measure(flags, device, &cases).map_err(Failure::Run)
}

fn measure(flags: &Flags, device: Device, cases: &[Case]) -> Result<()> {
    let bench = Bench::new(device)?;
    if let Some(why) = bench.cublas.as_ref().err().filter(|_| device != Device::Cpu) {
        say!("No baseline. {why}");
    }
    let cublas = bench.cublas.as_ref().ok();
    if !flags.json {
        let cublas = cublas.map_or(String::new(), |version| format!(", cuBLAS {version}"));
        show!("{}{cublas}\nroofline: {}\n\n{}", Machine::of(device)?, bench.roofline, Row::HEADING);
    }
    let wanted = |precision: &Precision| match flags.precision[..] {
        [] if precision.is_simulated() => {
            [Precision::FP8_TENSOR, Precision::FP8_BLOCK].contains(precision)
                && !device.simulates(*precision)
        }
        [] if device == Device::Cpu => *precision != Precision::TF32,
        [] => device.require(*precision).is_ok(),
        _ => flags.precision.contains(precision),
    };
    let others = Vec::from_iter(NATIVE[1..].iter().copied().filter(wanted));
    let mut rows = Vec::new();
    let mut failures = Vec::new();
    for case in cases {
        bench.measure(case, &others, |row| match row {
            Ok(row) => {
                if flags.json {
                    say!("{row}")
                } else {
                    show!("{row}")
                }
                rows.push(row);
            }
            Err(error) => {
                say!("FAILED {error}");
                failures.push(error.to_string());
            }
        });
    }
    if flags.json {
        let figures = json!({ "roofline": bench.roofline, "rows": rows, "failures": failures });
        let mut report = hardware::described(figures, device)?;
        report["software"]["cublas"] = json!(cublas);
        show!("{report:#}");
    }
    ensure!(failures.is_empty(), "{} of the rows failed", failures.len());
    Ok(())
}

/// Returns the cases that `--only` and `--shape` ask for.
fn chosen(flags: &Flags, device: Device) -> Result<Vec<Case>> {
    let mut only: Vec<_> = flags.only.iter().map(|text| text.to_lowercase()).collect();
    if only.is_empty() {
        only.push(if flags.shape.is_empty() { "" } else { "matmul" }.into());
    }
    let is_wanted = |case: &Case| {
        only.iter().any(|text| format!("{} {}", case.kernel, case.shape).contains(text))
    };
    let choices = format!("The kernels and their shapes are\n  {}", Case::shapes().join("\n  "));
    let asked = only.join(",");
    let mut cases = Vec::new();
    if flags.shape.is_empty() {
        cases.extend(Case::built_in(device, flags.quick).into_iter().filter(is_wanted));
        ensure!(!cases.is_empty(), "no row has {asked:?}. {choices}");
    }
    for shape in &flags.shape {
        let before = cases.len();
        cases.extend(Case::with_shape(shape).into_iter().filter(is_wanted));
        let sizes = plural(shape.len(), "size");
        ensure!(cases.len() > before, "no row with {asked:?} takes {sizes}. {choices}");
    }
    Ok(cases)
}

fn sizes(text: &str) -> Result<Shape> {
    let sizes = text.split(['x', 'X', '×', ',']).map(train::size).collect::<Result<_>>();
    sizes.context("expected sizes from 1 to 16777216, as in 4096x768x3072")
}

/// Parses a precision that has kernels of its own.
fn native(word: &str) -> Result<Precision> {
    word.parse()
        .ok()
        .filter(|precision| NATIVE.contains(precision))
        .context("expected fp32, tf32, bf16, fp16, fp8-tensor, fp8-delayed, fp8-row or fp8-block")
}
