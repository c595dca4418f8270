//! Measures what `--watch 100` costs the `tiny` preset. Two runs take turns step by step, so that
//! noise affects both alike.

use std::time::{Duration, Instant};

use halfstep::lab::Run;
use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{DType, Device, Result, Tensor};

const STEPS: usize = 1000;

fn main() -> Result<()> {
    let device = Device::best();
    let config = GptConfig::new(65, 64, 4, 4, 128);
    let models = [Gpt::new(&config, device)?, Gpt::new(&config, device)?];
    let mut runs = [(&models[0], 0), (&models[1], 100)].map(|(model, every)| {
        let optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-3));
        let captured = Captured::new(move |[ids]| model.loss(ids, ids));
        let run = Run::new("tiny").watch(every);
        (model, optimizer.precision(device.default_precision()), captured, run, Duration::ZERO)
    });
    for _ in 0..STEPS {
        let batch = [[(Tensor::rand(&[12, 64], Device::Cpu)? * 65)?.to_dtype(DType::I64)?]];
        for (model, optimizer, captured, run, time) in &mut runs {
            let start = Instant::now();
            run.step(*model, optimizer, |optimizer| captured.step(optimizer, &batch))?;
            *time += start.elapsed();
        }
    }
    let [plain, watched] = runs.map(|run| run.4);
    let ratio = watched.div_duration_f64(plain);
    println!(
        "{STEPS} steps on {device}: {plain:.1?} plain, {watched:.1?} watched, {ratio:.3} times"
    );
    Ok(())
}
