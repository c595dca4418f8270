//! The kernels of `halfstep bench` under criterion, which tells whether a change made them slower.
//! The caches are warm here. Criterion's elements are operations, so Gelem/s reads as GFLOP/s.

use std::time::Duration;

use criterion::{BatchSize, Criterion, Throughput};
use halfstep::check::bench::{Case, Work};
use halfstep::lab::{Bound, Roofline};
use halfstep::{Device, Precision, Result, Tensor, record_launches};

/// Compares the best of many runs with the peak, which is the best of several too.
fn share_of_peak(device: Device, peak: f64) -> Result<()> {
    let x = Tensor::randn(&[2048, 2048], device)?;
    let launches = record_launches(|| (0..30).try_for_each(|_| x.matmul(&x).map(drop)))?.1;
    let rate = launches.iter().map(|x| x.flops as f64 / x.time.as_secs_f64()).fold(0.0, f64::max);
    let share = 100.0 * rate / peak;
    let gflops = rate / 1e9;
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
    for case in Case::built_in(device, false) {
        let mut group = criterion.benchmark_group(case.kernel);
        let all = [Precision::FP32, Precision::BF16, Precision::FP16];
        for precision in all.into_iter().filter(|&precision| device.require(precision).is_ok()) {
            case.with_work(precision, device, |mut prepare| {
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
                    let run = |work: Work| work().and_then(|_| device.synchronize()).unwrap();
                    bencher.iter_batched(ready, run, BatchSize::PerIteration);
                });
                Ok(())
            })?;
        }
    }
    criterion.final_summary();
    Ok(())
}
