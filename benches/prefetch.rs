//! Measures how much of a slow loader's time prefetching hides. The loader sleeps for half a step,
//! as if it waited for a disk. The runs with and without prefetching take turns, so that noise
//! affects both alike.

use std::time::{Duration, Instant};

use halfstep::data::Prefetch;
use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Result, Tensor};

const STEPS: u32 = 100;

fn loader(pause: Duration) -> impl Iterator<Item = Result<Tensor>> {
    (0..STEPS).map(move |_| {
        std::thread::sleep(pause);
        (Tensor::rand(&[12, 64], Device::Cpu)? * 65)?.to_dtype(DType::I64)
    })
}

fn main() -> Result<()> {
    let device = Device::best();
    let model = Gpt::new(&GptConfig::new(65, 64, 4, 4, 128), device)?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-3));
    // The time in steps, and the time between them.
    let mut train = |batches: &mut dyn Iterator<Item = Result<Tensor>>| -> Result<_> {
        let start = Instant::now();
        let mut stepping = Duration::ZERO;
        for ids in batches {
            let ids = ids?.to_device(device)?;
            let start = Instant::now();
            optimizer.backward(&model.loss(&ids, &ids)?)?;
            stepping += optimizer.step().map(|_| start.elapsed())?;
        }
        Result::Ok((stepping, start.elapsed() - stepping))
    };
    let pause = train(&mut loader(Duration::ZERO))?.0 / (2 * STEPS);
    for _ in 0..3 {
        let plain = train(&mut loader(pause))?;
        let ahead = train(&mut Prefetch::new(loader(pause), device)?)?;
        let hidden = 100.0 * (1.0 - ahead.1.div_duration_f64(plain.1));
        println!(
            "steps and waits: {plain:.2?} plain, {ahead:.2?} prefetched; {hidden:.1}% of the wait is hidden"
        );
    }
    Ok(())
}
