//! Timing each kernel in each precision, against FP32, the roofline and cuBLAS.
//!
//! ```no_run
//! use halfstep::check::bench::{Bench, Case, Row};
//! use halfstep::{Device, Precision};
//!
//! let bench = Bench::new(Device::best())?;
//! println!("{}", Row::HEADING);
//! for case in Case::with_shape(&[512, 768, 3072]) {
//!     bench.measure(&case, &[Precision::BF16], |row| match row {
//!         Ok(row) => println!("{row}"),
//!         Err(error) => eprintln!("{error}"),
//!     });
//! }
//! # Ok::<(), halfstep::Error>(())
//! ```

mod case;
mod conv;
mod fp8;
mod table;

use std::fmt;

use anyhow::ensure;
pub use case::{Case, Prepare, Work};
use fp8::Quantized;
use serde::Serialize;

use crate::lab::{self, Bound, Roofline, Timing};
use crate::{Device, Error, Precision, Result, Tensor, autocast, record_launches};

/// The measurement of one [`Case`] in one precision. It prints as a line of a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The case's kernel.
    pub kernel: &'static str,
    /// The case's shape.
    pub shape: String,
    /// The name of the precision.
    pub precision: String,
    /// How long one run takes.
    #[serde(flatten)]
    pub timing: Timing,
    /// The rate of arithmetic, in TFLOP/s.
    pub tflops: f64,
    /// The rate of memory traffic, in GB/s.
    pub gb_per_s: f64,
    /// The time in FP32 over this time.
    pub speed_up: f64,
    /// For an FP8 row that follows one in BF16, the time in BF16 over this time.
    pub bf16: Option<f64>,
    /// The relative error of the result, against F64.
    pub error: f64,
    /// Whether arithmetic or memory limits the kernel.
    pub bound: Bound,
    /// The least time that the roofline allows, over this time.
    pub roofline: f64,
    /// cuBLAS's time over this time, for a matmul on a GPU that has cuBLAS. In FP8 it is cuBLASLt's
    /// time with one scale for each factor, if all sizes are multiples of 16.
    pub cublas: Option<f64>,
    /// The portable kernels' time over this time, where Hopper's own kernels ran.
    pub portable: Option<f64>,
}

/// A device, with the baselines that its kernels are measured against.
#[derive(Debug)]
#[non_exhaustive]
pub struct Bench {
    /// The device's peak rates.
    pub roofline: Roofline,
    /// The version of cuBLAS, or the reason why there is none to compare with.
    pub cublas: Result<i32>,
    device: Device,
}

impl Bench {
    /// Measures the device's roofline, and looks for cuBLAS.
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { cublas: lab::cublas_version(device), roofline: Roofline::of(device)?, device })
    }

    /// Times a case in FP32 and then in each of `others`, and hands each row to `on_row` as soon as
    /// it is known. A row that fails does not stop the rest. Only a matmul is timed in TF32, or in a
    /// recipe that the device runs in FP8.
    pub fn measure(&self, case: &Case, others: &[Precision], mut on_row: impl FnMut(Result<Row>)) {
        let failure = |precision: &str, error: anyhow::Error| {
            Error::op(case.kernel, format!("{}{precision}: {error:#}", case.shape))
        };
        let (exact, drawn) = match case.draw().and_then(|x| Ok((case.exact(&x)?, x))) {
            Ok(both) => both,
            Err(error) => return on_row(Err(failure("", error.into()))),
        };
        let is_for_matmuls = |x: Precision| x == Precision::TF32 || self.is_fp8(x);
        let others = others.iter().filter(|&&x| case.is_matmul || !is_for_matmuls(x));
        let mut fp32_seconds = f64::NAN;
        let mut bf16_seconds = None;
        for &precision in [Precision::FP32].iter().chain(others) {
            let row = self.row(case, &drawn, &exact, precision).map(|row| {
                if precision == Precision::FP32 {
                    fp32_seconds = row.timing.seconds;
                } else if precision == Precision::BF16 {
                    bf16_seconds = Some(row.timing.seconds);
                }
                let bf16 = bf16_seconds.filter(|_| self.is_fp8(precision));
                let bf16 = bf16.map(|seconds| seconds / row.timing.seconds);
                Row { speed_up: fp32_seconds / row.timing.seconds, bf16, ..row }
            });
            on_row(row.map_err(|error| failure(&format!(" in {precision}"), error)));
        }
    }

    fn is_fp8(&self, precision: Precision) -> bool {
        precision.is_simulated() && !self.device.simulates(precision)
    }

    /// Measures one row, except for its speed-ups. `exact` holds the first entries of the result.
    fn row(
        &self,
        case: &Case,
        drawn: &[Tensor],
        exact: &Tensor,
        precision: Precision,
    ) -> anyhow::Result<Row> {
        let error =
            |result: Tensor| lab::relative_error(&result.narrow(0, 0, exact.shape()[0])?, exact);
        let inputs = case.place(drawn, precision, self.device)?;
        let mut caches = Vec::new();
        let fp8 = self.is_fp8(precision).then(|| Quantized::new(case, &inputs, precision));
        let fp8 = fp8.transpose()?;
        let mut prepare: Prepare = match &fp8 {
            Some(fp8) => Box::new(move || Ok(Box::new(move || fp8.multiply()))),
            None => case.prepare(inputs.clone(), precision, &mut caches)?,
        };
        let error_of_first = error(prepare()?()?)?;
        let launches = record_launches(prepare()?)?.1;
        let timing = lab::time(self.device, &mut prepare)?;
        let (least, bound) = self.roofline.floor(&launches);
        let has_two = case.has_hopper_kernel
            && fp8.is_none()
            && precision.dtype().has_16_bits()
            && self.device.gpu()?.is_some_and(|gpu| gpu.is_hopper());
        let portable =
            has_two.then(|| lab::with_portable_kernels(|| lab::time(self.device, prepare)));
        let portable = portable.transpose()?.map(|portable| portable.seconds / timing.seconds);
        let against = |theirs: &dyn Fn() -> Result<Tensor>, most_error: f64| {
            let wrong = error(theirs()?)?;
            ensure!(wrong < most_error, "cuBLAS is off by {wrong}, so it is no baseline");
            Ok(lab::time(self.device, || Ok(theirs))?.seconds / timing.seconds)
        };
        let cublas = if self.cublas.is_err() || !case.is_matmul {
            None
        } else if fp8.is_some() {
            // Rounding to E5M2 and E4M3 alone leaves an error of about 0.06.
            let Quantized([a, b]) = &Quantized::new(case, &inputs, Precision::FP8_TENSOR)?;
            lab::cublas_fp8_matmul(a, b)?.map(|theirs| against(&theirs, 0.2)).transpose()?
        } else {
            let theirs = || autocast(precision, || lab::cublas_matmul(&inputs[0], &inputs[1]));
            Some(against(&theirs, 0.1)?)
        };
        let rate = |amount: usize| amount as f64 / timing.seconds;
        Ok(Row {
            kernel: case.kernel,
            shape: case.shape.clone(),
            precision: precision.to_string(),
            timing,
            tflops: rate(launches.iter().map(|launch| launch.flops).sum()) / 1e12,
            gb_per_s: rate(launches.iter().map(|launch| launch.bytes).sum()) / 1e9,
            speed_up: 1.0,
            bf16: None,
            error: error_of_first,
            bound,
            roofline: least / timing.seconds,
            cublas,
            portable,
        })
    }
}

impl Row {
    /// The heading of a table of rows.
    pub const HEADING: &str = "kernel             shape                    format               ms  spread              rate  vs fp32    error  roofline  cuBLAS  vs portable  vs bf16";
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, shape, precision, speed_up, error, .. } = self;
        let rate = match self.bound {
            Bound::Arithmetic => format!("{:.3} TFLOP/s", self.tflops),
            _ => format!("{:.1} GB/s", self.gb_per_s),
        };
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        let times = |ratio: Option<f64>| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x"));
        write!(
            f,
            "{kernel:<18} {shape:<24} {precision:<11} {:>11.3} {:>7} {rate:>17} {speed_up:>7.2}x {error:>8.1e} {:>9} {:>7} {:>12} {:>8}",
            self.timing.seconds * 1e3,
            percent(self.timing.spread),
            percent(self.roofline),
            self.cublas.map_or("-".into(), percent),
            times(self.portable),
            times(self.bf16),
        )
    }
}
