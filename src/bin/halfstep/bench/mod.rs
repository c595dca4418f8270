//! `halfstep bench`: each kernel in each precision, against FP32, F64, the roofline and cuBLAS.

mod cases;
mod rows;

use anyhow::{Result, ensure};
use cases::Case;
use halfstep::lab::{self, Bound, Roofline, Timing};
use halfstep::{Device, Precision, Tensor, autocast, record_launches};
use rows::{FAMILIES, Family};
use serde::Serialize;
use serde_json::json;

use crate::{Failure, hardware, train};

#[derive(clap::Args)]
pub struct Flags {
    /// Only the rows whose kernel and shape contain one of these, such as matmul or "2048 square"
    #[arg(long, value_name = "TEXT,TEXT", value_delimiter = ',')]
    only: Vec<String>,
    /// Your own sizes, such as 4096x768x3072, for the kernels of --only or else for matmul. It may repeat
    #[arg(long, value_name = "AxBxC", value_parser = sizes, conflicts_with = "quick")]
    shape: Vec<Shape>,
    /// What to time beside fp32 [default: bf16,fp16, and on a GPU tf32]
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

#[derive(Clone)]
struct Shape(Vec<usize>);

#[derive(Serialize)]
struct Row {
    kernel: &'static str,
    shape: String,
    precision: String,
    #[serde(flatten)]
    timing: Timing,
    tflops: f64,
    gb_per_s: f64,
    speed_up: f64,
    error: f64,
    bound: Bound,
    roofline: f64,
    /// cuBLAS's time over ours.
    cublas: Option<f64>,
    /// The portable kernels' time over that of Hopper's.
    portable: Option<f64>,
}

struct Bench {
    device: Device,
    roofline: Roofline,
    has_cublas: bool,
}

impl Bench {
    /// `exact` is the start of the result. The speed-up is left at 1.
    fn row(
        &self,
        case: &Case,
        drawn: &[Tensor],
        exact: &Tensor,
        precision: Precision,
    ) -> Result<Row> {
        let error =
            |result: Tensor| lab::relative_error(&result.narrow(0, 0, exact.shape()[0])?, exact);
        let inputs = case.place(drawn, precision, self.device)?;
        let mut caches = Vec::new();
        let mut prepare = case.prepare(inputs.clone(), precision, &mut caches)?;
        let error_of_first = error(prepare()?()?)?;
        let launches = record_launches(prepare()?)?.1;
        let (timing, (least, bound)) =
            (lab::time(self.device, &mut prepare)?, self.roofline.floor(&launches));
        let multiplies =
            launches.iter().any(|x| x.name == "matmul" || x.name.starts_with("attention"));
        let has_two = self.device.kernels()?.starts_with("hopper")
            && multiplies
            && precision.dtype().size() == 2;
        let portable =
            has_two.then(|| lab::with_portable_kernels(|| lab::time(self.device, prepare)));
        let portable = portable.transpose()?.map(|portable| portable.seconds / timing.seconds);
        let mut cublas = None;
        if self.has_cublas && case.kernel == "matmul" {
            let theirs = || autocast(precision, || lab::cublas_matmul(&inputs[0], &inputs[1]));
            let wrong = error(theirs()?)?;
            ensure!(
                wrong < 0.1,
                "cuBLAS is off by {wrong} at {}, so it is no baseline",
                case.shape
            );
            cublas = Some(lab::time(self.device, || Ok(theirs))?.seconds / timing.seconds);
        }
        let rate = |amount: usize| amount as f64 / timing.seconds;
        Ok(Row {
            kernel: case.kernel,
            shape: case.shape.clone(),
            precision: precision.to_string(),
            timing,
            tflops: rate(launches.iter().map(|launch| launch.flops).sum()) / 1e12,
            gb_per_s: rate(launches.iter().map(|launch| launch.bytes).sum()) / 1e9,
            speed_up: 1.0,
            error: error_of_first,
            bound,
            roofline: least / timing.seconds,
            cublas,
            portable,
        })
    }
}

impl Row {
    const HEADING: &str = "kernel             shape                    format          ms  spread              rate  vs fp32    error  roofline  cuBLAS  vs portable";

    fn line(&self) -> String {
        let Self { kernel, shape, precision, speed_up, error, .. } = self;
        let rate = match self.bound {
            Bound::Arithmetic => format!("{:.3} TFLOP/s", self.tflops),
            _ => format!("{:.1} GB/s", self.gb_per_s),
        };
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        format!(
            "{kernel:<18} {shape:<24} {precision:<6} {:>11.3} {:>7} {rate:>17} {speed_up:>7.2}x {error:>8.1e} {:>9} {:>7} {:>12}",
            self.timing.seconds * 1e3,
            percent(self.timing.spread),
            percent(self.roofline),
            self.cublas.map_or("-".into(), percent),
            self.portable.map_or("-".into(), |ratio| format!("{ratio:.2}x")),
        )
    }
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let choose = || {
        let device = flags.hardware.open()?;
        flags.precision.iter().try_for_each(|&precision| device.require(precision))?;
        Ok((device, chosen(flags, device)?))
    };
    let (device, cases) = choose().map_err(Failure::Input)?;
    measure(flags, device, &cases).map_err(Failure::Run)
}

fn measure(flags: &Flags, device: Device, cases: &[Case]) -> Result<()> {
    let cublas = (device != Device::Cpu).then(|| lab::cublas_version(device));
    let cublas =
        cublas.and_then(|version| version.inspect_err(|why| say!("No baseline. {why}")).ok());
    let bench = Bench { device, roofline: Roofline::of(device)?, has_cublas: cublas.is_some() };
    let mut report = hardware::description(device)?;
    report["software"]["cublas"] = cublas.into();
    if !flags.json {
        show!("{}\nroofline: {}\n\n{}", hardware::summary(&report), bench.roofline, Row::HEADING);
    }
    let wanted = |precision: &Precision| match flags.precision[..] {
        [] if device == Device::Cpu => *precision != Precision::TF32,
        [] => device.require(*precision).is_ok(),
        _ => flags.precision.contains(precision),
    };
    let others = [Precision::TF32, Precision::BF16, Precision::FP16].into_iter().filter(wanted);
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for case in cases {
        let mut fail = |row: &str, error: anyhow::Error| {
            let failure = format!("{} {}{row}: {error:#}", case.kernel, case.shape);
            say!("FAILED {failure}");
            failures.push(failure);
        };
        let prepare = || {
            let drawn = case.draw()?;
            let compared = if drawn[0].rank() > 2 { 1 } else { drawn[0].shape()[0].min(16) };
            anyhow::Ok((case.exact(&drawn, compared)?, drawn))
        };
        let Ok((exact, drawn)) = prepare().map_err(|error| fail("", error)) else { continue };
        let differs =
            |precision: &Precision| *precision != Precision::TF32 || case.kernel == "matmul";
        let mut fp32_seconds = f64::NAN;
        for precision in [Precision::FP32].into_iter().chain(others.clone().filter(differs)) {
            // One row's failure leaves the others to be timed.
            let mut row = match bench.row(case, &drawn, &exact, precision) {
                Ok(row) => row,
                Err(error) => {
                    fail(&format!(" in {precision}"), error);
                    continue;
                }
            };
            if precision == Precision::FP32 {
                fp32_seconds = row.timing.seconds;
            }
            row.speed_up = fp32_seconds / row.timing.seconds;
            match flags.json {
                true => say!("{}", row.line()),
                false => show!("{}", row.line()),
            }
            rows.push(row);
        }
    }
    if flags.json {
        report["roofline"] = json!(bench.roofline);
        report["rows"] = json!(rows);
        report["failures"] = json!(failures);
        show!("{report:#}");
    }
    ensure!(failures.is_empty(), "{} of the rows failed", failures.len());
    Ok(())
}

/// The rows that `--only` and `--shape` ask for.
fn chosen(flags: &Flags, device: Device) -> Result<Vec<Case>> {
    let only: Vec<_> = match (&flags.only[..], &flags.shape[..]) {
        ([], []) => vec![String::new()],
        ([], _) => vec!["matmul".into()],
        (texts, _) => texts.iter().map(|text| text.to_lowercase()).collect(),
    };
    let is_wanted = |case: &Case| {
        only.iter().any(|text| format!("{} {}", case.kernel, case.shape).contains(text))
    };
    let rank = |family: &Family| family.axes.split('x').count();
    let describe = |family: &Family| {
        let cases = (family.at)(&vec![1; rank(family)]);
        let mut kernels: Vec<_> = cases.iter().map(|case| case.kernel).collect();
        kernels.dedup();
        format!("\n  {}: {}", kernels.join(", "), family.axes)
    };
    let choices =
        format!("The kernels and their shapes are{}", FAMILIES.map(|x| describe(&x)).concat());
    let asked = only.join(",");
    let mut cases = Vec::new();
    if flags.shape.is_empty() {
        cases.extend(rows::built_in(device, flags.quick).into_iter().filter(is_wanted));
        ensure!(!cases.is_empty(), "no row has {asked:?}. {choices}");
    }
    for Shape(shape) in &flags.shape {
        let families = FAMILIES.iter().filter(|family| rank(family) == shape.len());
        let before = cases.len();
        cases.extend(families.flat_map(|family| (family.at)(shape)).filter(is_wanted));
        let count = shape.len();
        ensure!(cases.len() > before, "no row with {asked:?} takes {count} sizes. {choices}");
    }
    Ok(cases)
}

fn sizes(text: &str) -> Result<Shape, &'static str> {
    let sizes = text.split(['x', 'X', '×', ',']).map(train::size).collect::<Result<_, _>>();
    sizes.map(Shape).map_err(|_| "expected sizes from 1 to 16777216, as in 4096x768x3072")
}

/// A precision that has kernels of its own.
fn native(word: &str) -> Result<Precision, &'static str> {
    let all = [Precision::FP32, Precision::TF32, Precision::BF16, Precision::FP16];
    word.parse()
        .ok()
        .filter(|precision| all.contains(precision))
        .ok_or("expected fp32, tf32, bf16 or fp16")
}
