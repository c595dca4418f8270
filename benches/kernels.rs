//! The kernels of `halfstep bench` under criterion, which tells whether a change made them slower.
//! The caches are warm here. Criterion's elements are operations, so Gelem/s reads as GFLOP/s.

#[path = "../src/bin/halfstep/bench/cases.rs"]
mod cases;
#[allow(dead_code, reason = "criterion takes no shapes from the user")]
#[path = "../src/bin/halfstep/bench/rows.rs"]
mod rows;

use std::time::Duration;

use criterion::{BatchSize, Criterion, Throughput};
use halfstep::lab::{Bound, Roofline};
use halfstep::{Device, Precision, Result, Tensor, record_launches};

/// Compares the best of many runs with the peak, which is the best of several too.
fn share_of_peak(device: Device, peak: f64) -> Result<()> {
    let x = Tensor::randn(&[2048, 2048], device)?;
    let launches = record_launches(|| (0..30).try_for_each(|_| x.matmul(&x).map(drop)))?.1;
    let rate = launches.iter().map(|x| x.flops as f64 / x.time.as_secs_f64()).fold(0.0, f64::max);
    let (share, gflops) = (100.0 * rate / peak, rate / 1e9);
    println!("FP32 matmul at 2048³: {gflops:.1} GFLOP/s, {share:.0}% of the FMA peak");
    Ok(())
}

fn main() -> Result<()> {
    let criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(500));
    let mut criterion = criterion.measurement_time(Duration::from_secs(2)).configure_from_args();
    let device = Device::best();
    let roofline = Roofline::of(device)?;
    println!("{device}: {}\nroofline: {roofline}", device.describe()?);
    share_of_peak(device, roofline.fp32)?;
    for case in rows::built_in(device, false) {
        let (mut group, drawn) = (criterion.benchmark_group(case.kernel), case.draw()?);
        let all = [Precision::FP32, Precision::BF16, Precision::FP16];
        for precision in all.into_iter().filter(|&precision| device.require(precision).is_ok()) {
            let (inputs, mut caches) = (case.place(&drawn, precision, device)?, Vec::new());
            let mut prepare = case.prepare(inputs, precision, &mut caches)?;
            let launches = record_launches(prepare()?)?.1;
            group.throughput(match roofline.floor(&launches).1 {
                Bound::Arithmetic => {
                    Throughput::Elements(launches.iter().map(|x| x.flops as u64).sum())
                }
                _ => Throughput::BytesDecimal(launches.iter().map(|x| x.bytes as u64).sum()),
            });
            group.bench_function(format!("{} {precision}", case.shape), |bencher| {
                let ready =
                    || prepare().and_then(|work| device.synchronize().map(|()| work)).unwrap();
                let run = |work: cases::Work| work().and_then(|_| device.synchronize()).unwrap();
                bencher.iter_batched(ready, run, BatchSize::PerIteration);
            });
        }
    }
    criterion.final_summary();
    Ok(())
}
