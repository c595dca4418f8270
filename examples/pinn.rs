//! A physics-informed network solves Poisson's equation on the unit square from the equation alone:
//! −∇²u = 2π²·sin(πx)·sin(πy), with u = 0 on the edges. The exact solution is sin(πx)·sin(πy).
//!
//!     cargo run --release --example pinn -- [--precision P] [--device D]

mod common;

use std::f64::consts::PI;

use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Result, Tensor, no_grad, ops};

const STEPS: u64 = 10_000;
const BATCH: usize = 256;

fn exact(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    (x * PI)?.sin()? * (y * PI)?.sin()?
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    halfstep::seed(1);
    let mut network = Sequential::new();
    for inputs in [2, 64, 64] {
        network = network.then(Linear::new(inputs, 64, device)?).map(Tensor::tanh);
    }
    let network = network.then(Linear::new(64, 1, device)?);
    let solution = |x: &Tensor, y: &Tensor| network.forward(&ops::cat(&[x, y], 1)?);
    let mut optimizer = Optimizer::new(network.parameters(), AdamW::new(5e-3))
        .schedule(Schedule::cosine_to(STEPS, 0.0))
        .precision(precision);

    for number in 1..=STEPS {
        let [x, y] = Tensor::rand(&[BATCH, 2], device)?.tracked()?.chunk(1)?;
        let edge = x.gt(0.5)?.if_else(1.0, 0.0)?;
        let loss = optimizer.autocast(|| {
            let u = solution(&x, &y)?;
            let laplacian = u.derivative(&x)?.derivative(&x)? + u.derivative(&y)?.derivative(&y)?;
            let residual = (laplacian + (exact(&x, &y)? * (2.0 * PI * PI))?)?;
            let on_edges = (solution(&edge, &y)?.pow(2)? + solution(&y, &edge)?.pow(2)?)?;
            (residual.pow(2)? + on_edges * 200)?.mean(..)
        })?;
        optimizer.backward(&loss)?;
        let step = optimizer.step()?;
        if number % 1000 == 0 {
            println!("step {number}: loss {:.5}", step.loss);
        }
    }

    let [x, y] = Tensor::rand(&[10_000, 2], device)?.chunk(1)?;
    let error = (no_grad(|| solution(&x, &y))? - exact(&x, &y))?.abs()?.max(..)?.item()?;
    println!("{precision} on {device}, largest error in % of the peak: {:.3}", 100.0 * error);
    Ok(())
}
