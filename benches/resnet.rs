//! Times a training step of the ResNet-18 of `examples/resnet.rs`, in FP32 on the CPU. `compare.py`
//! runs it by turns with `torch_resnet.py`, which does the same work.
//!
//!     cargo bench --bench resnet -- [SIDE [THREADS]] [--profile]
//!
//! It prints one JSON line with the median step after a warm-up.

#[path = "../examples/shared/resnet.rs"]
mod resnet;

use std::time::Instant;

use halfstep::nn::{Layer, Module};
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{DType, Device, Result, Tensor, lab, ops};

const BATCH: usize = 16;
const WARM_UP: usize = 2;
const STEPS: usize = 5;

fn main() -> Result<()> {
    let mut numbers = std::env::args().filter_map(|word| word.parse().ok());
    let side = numbers.next().unwrap_or(224);
    numbers.next().map_or(Ok(()), halfstep::set_threads)?;
    let model = resnet::resnet18(1000, Device::Cpu)?;
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.01).momentum(0.9));
    let images = Tensor::randn(&[BATCH, 3, side, side], Device::Cpu)?;
    let labels = (Tensor::rand(&[BATCH], Device::Cpu)? * 999)?.to_dtype(DType::I64)?;
    let mut step = || {
        optimizer.backward(&ops::cross_entropy(&model.forward(&images)?, &labels)?)?;
        optimizer.step()
    };
    let mut times = Vec::new();
    for _ in 0..WARM_UP + STEPS {
        let start = Instant::now();
        step()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    if std::env::args().any(|word| word == "--profile") {
        println!("{}", lab::profile(&model, step)?.1);
    }
    times[WARM_UP..].sort_by(f64::total_cmp);
    println!("{}", serde_json::json!({ "step_ms": times[WARM_UP + STEPS / 2] }));
    Ok(())
}
