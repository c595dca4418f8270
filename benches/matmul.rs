//! The matmul in each precision on each device, and the CPU's FP32 rate against its FMA peak.
//!
//! Criterion's "elements" are floating-point operations, so Gelem/s reads as GFLOP/s.

use std::hint::black_box;
use std::time::Instant;

use criterion::{Criterion, Throughput};
use halfstep::{DType, Device, Tensor};

/// Runs independent multiply-adds on registers alone, and returns how many operations that was.
/// Twelve chains cover the latency of two or three units.
#[cfg(target_arch = "x86_64")]
fn multiply_adds() -> Option<u64> {
    use std::arch::x86_64::*;
    const TURNS: u64 = 1 << 24;
    macro_rules! chains {
        ($features:literal, $splat:ident, $fma:ident) => {{
            #[target_feature(enable = $features)]
            fn run() -> u64 {
                let (mut sums, factor) = black_box(([$splat(1.0); 12], $splat(0.5)));
                for _ in 0..TURNS {
                    for sum in &mut sums {
                        *sum = $fma(*sum, factor, factor);
                    }
                }
                2 * TURNS * (size_of_val(&black_box(sums)) / size_of::<f32>()) as u64
            }
            // SAFETY: the caller has detected the features.
            unsafe { run() }
        }};
    }
    if is_x86_feature_detected!("avx512f") {
        Some(chains!("avx512f", _mm512_set1_ps, _mm512_fmadd_ps))
    } else if is_x86_feature_detected!("fma") {
        Some(chains!("fma", _mm256_set1_ps, _mm256_fmadd_ps))
    } else {
        None
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn multiply_adds() -> Option<u64> {
    None
}

/// [`multiply_adds`] on as many threads as the kernels use.
fn on_every_thread() -> Option<u64> {
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..halfstep::threads()).map(|_| scope.spawn(multiply_adds)).collect();
        [multiply_adds()].into_iter().chain(others.into_iter().map(|t| t.join().unwrap())).sum()
    })
}

/// A closure that multiplies two random matrices, and returns how many operations that was.
fn product(size: usize, dtype: DType, device: Device) -> impl Fn() -> u64 {
    let [a, b] =
        [(); 2].map(|()| Tensor::randn(&[size, size], device).unwrap().to_dtype(dtype).unwrap());
    move || {
        black_box(a.matmul(&b).unwrap());
        device.synchronize().unwrap();
        2 * (size as u64).pow(3)
    }
}

/// Times the peak and the matmul by turns, so that a change in the machine's speed moves both.
fn share_of_peak() {
    let rate = |work: &dyn Fn() -> u64| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let (peak, matmul) = (|| on_every_thread().unwrap(), product(2048, DType::F32, Device::Cpu));
    let (peaks, matmuls): (Vec<_>, Vec<_>) = (0..31).map(|_| (rate(&peak), rate(&matmul))).unzip();
    let [peak, matmul] = [peaks, matmuls].map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    let share = 100.0 * matmul / peak;
    println!("FP32 matmul at 2048³: {matmul:.1} GFLOP/s, {share:.0}% of the FMA peak of {peak:.1}");
}

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    let mut group = criterion.benchmark_group("matmul");
    let gpu = Device::cuda(0).inspect_err(|why| println!("Skipping the GPU: {why}")).ok();
    for (device, size) in [(Device::Cpu, 2048)].into_iter().chain(gpu.map(|gpu| (gpu, 8192))) {
        println!("{device}: {}", device.describe().unwrap());
        group.throughput(Throughput::Elements(2 * (size as u64).pow(3)));
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            group.bench_function(format!("{device} {dtype} {size}"), |bencher| {
                bencher.iter(product(size, dtype, device));
            });
        }
    }
    match on_every_thread() {
        Some(operations) => {
            group.throughput(Throughput::Elements(operations));
            group.bench_function("cpu FMA peak", |bencher| bencher.iter(on_every_thread));
            share_of_peak();
        }
        None => println!("Skipping the FMA peak, which is measured on x86-64 with FMA only"),
    }
    group.finish();
    criterion.final_summary();
}
