//! Tests random expressions with views and broadcasting.

use halfstep::gradcheck;
use halfstep::ops::{cat, keep};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// These shapes broadcast with one another.
const SHAPES: [&[usize]; 6] = [&[], &[3], &[3, 1], &[3, 3], &[2, 1, 3], &[2, 3, 3]];

/// Grows a list of tensors from `inputs`, each new one from earlier ones, and sums the last three.
/// Each axis keeps its size or has size 1, so that any two tensors broadcast.
fn expression(seed: u64, inputs: &[Tensor]) -> Result<Tensor> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut all = inputs.to_vec();
    for _ in 0..10 {
        let [a, b] =
            [all.len() - 3, 0].map(|from| all[random.random_range(from..all.len())].clone());
        let axis = random.random_range(-2..0i8).into();
        let square =
            a.broadcast_to(&[&a.shape()[..a.rank().saturating_sub(2)], &[3, 3]].concat())?;
        let order = ids(&[(); 3].map(|()| random.random_range(0..3)), &[3], a.device());
        let next = match random.random_range(0..18) {
            0 => a + b,
            1 => a - b,
            2 => a * b.tanh()?,
            3 => a / (b.sin()? + 2)?,
            4 => a.maximum((b.cos()? * 0.7)?),
            5 => b.gt(0.1)?.if_else(a, b),
            6 => a.gelu()?.sigmoid(),
            7 => a.leaky_relu(0.3)?.dropout(0.3),
            8 => square.t(),
            9 => square.narrow(axis, random.random_range(0..3), 1),
            10 => square.t()?.flatten(-2)?.reshape(square.shape()),
            11 => cat(&[&square.narrow(axis, 1, 2)?, &square.sum(keep(axis))?], axis),
            12 => square.index_select(axis, &order),
            13 => square.softmax(axis),
            14 => square.logsumexp(keep(axis)),
            15 => square.max(keep(axis))? - square.mean(keep(axis))?,
            16 => square.pad(axis, [1, 0], 0.5)?.narrow(axis, 0, 3),
            _ => square.tanh()?.matmul(&(&square + b)?.t()?),
        };
        all.push(next?);
    }
    all[all.len() - 3..].iter().try_fold(all[0].clone(), |sum, x| sum + x)
}

#[test]
fn gradients_match_finite_differences_and_a_gpu_matches_the_cpu() {
    on_each_device(|device| {
        for seed in 0..150 {
            halfstep::seed(seed);
            let shapes = [seed, seed / 6, seed / 36 + 3].map(|i| SHAPES[i as usize % 6]);
            let inputs = shapes.map(|shape| Tensor::randn(shape, Device::Cpu).unwrap());
            if device == Device::Cpu {
                gradcheck(&inputs.each_ref(), |x| expression(seed, x))
                    .unwrap_or_else(|why| panic!("seed {seed}: {why}"));
                continue;
            }
            let [gpu, cpu] = [device, Device::Cpu].map(|device| {
                halfstep::seed(seed);
                let inputs =
                    inputs.each_ref().map(|x| x.to_device(device).unwrap().tracked().unwrap());
                let value = expression(seed, &inputs).unwrap();
                let gradients = value.sum(..).unwrap().gradients(&inputs.each_ref()).unwrap();
                gradients.iter().chain([&value]).flat_map(values).collect::<Vec<_>>()
            });
            // There are about twenty ops in the two passes, and each is within a few roundings of
            // the largest value.
            let limit = 100.0 * f32::EPSILON * cpu.iter().fold(1f32, |most, x| most.max(x.abs()));
            assert!(
                approx::abs_diff_eq!(gpu[..], cpu[..], epsilon = limit),
                "seed {seed}: {gpu:?} {cpu:?}"
            );
        }
        Ok(())
    });
}
