//! The CPU's kernels at this processor's best SIMD level. `scripts/cross` runs these tests on an
//! emulated ARM processor, so they need few features and do little arithmetic.

use halfstep::models::{Config, GptConfig, LlamaConfig};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Precision, Result, Tensor, check, seed, set_threads};

const CPU: Device = Device::Cpu;

fn check_ops(ops: &[&str]) -> Result<()> {
    if cfg!(target_arch = "aarch64") && std::env::var_os("HALFSTEP_SIMD").is_none() {
        assert_eq!(CPU.kernels()?, "neon");
    }
    for op in ops {
        let outcome = check::op(op, CPU)?;
        assert!(outcome.failures.is_empty(), "{op}: {:#?}", outcome.failures);
    }
    Ok(())
}

#[test]
fn the_ops_with_vector_instructions_of_their_own_are_right() -> Result<()> {
    check_ops(&["cast", "linear", "deep_matmul", "conv2d", "matvec", "packed", "paged"])
}

#[test]
#[ignore = "it takes minutes under emulation, and the command's tests do the same without it"]
fn every_op_is_right() -> Result<()> {
    check_ops(&check::ops())
}

#[test]
fn products_of_small_integers_are_exact_in_every_layout_and_format() -> Result<()> {
    seed(1);
    // The sums are integers under 256, which every format holds.
    let integers =
        |shape: [usize; 2]| Tensor::randn(&shape, CPU)?.clamp(-1, 1)?.to_dtype(DType::I32);
    let layouts = |x: &Tensor, dtype| -> Result<_> {
        let x = x.to_dtype(dtype)?;
        Ok([x.t()?.contiguous()?.t()?, x])
    };
    // The shapes have ragged tiles, two runs along k, and enough rows for several blocks.
    for [m, k, n] in [[41, 19, 83], [47, 267, 21], [531, 13, 35]] {
        let a = integers([m, k])?;
        let b = integers([k, n])?;
        let left = a.to_vec::<f64>()?;
        let right = b.to_vec::<f64>()?;
        let sum = |at: usize| (0..k).map(|p| left[at / n * k + p] * right[p * n + at % n]).sum();
        let exact: Vec<f64> = (0..m * n).map(sum).collect();
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            for a in layouts(&a, dtype)? {
                for b in layouts(&b, dtype)? {
                    assert!(a.matmul(&b)?.to_vec::<f64>()? == exact, "{m}, {k}, {n} in {dtype}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn training_lowers_the_loss_with_the_same_bits_on_any_number_of_threads() -> Result<()> {
    let gpt = Config::Gpt(GptConfig::new(11, 24, 1, 2, 32));
    let llama = Config::Llama(LlamaConfig::new(11, 24, 1, 2, 32));
    let ids = Vec::from_iter((0..4 * 24).map(|i| i * 7 % 11));
    let ids = Tensor::from_slice::<i32>(&ids, &[4, 24], CPU)?;
    for (config, precision) in
        [(&gpt, Precision::FP32), (&llama, Precision::BF16), (&gpt, Precision::FP16)]
    {
        let losses_on = |threads| -> Result<Vec<_>> {
            set_threads(threads)?;
            seed(1);
            let model = config.create(CPU)?;
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(precision);
            let step = |_| {
                let loss = optimizer.autocast(|| model.loss(&ids, &ids))?;
                optimizer.backward(&loss)?;
                Ok(optimizer.step()?.loss)
            };
            (0..5).map(step).collect()
        };
        let losses = losses_on(1)?;
        assert!(losses[4] < 0.9 * losses[0], "{precision}: {losses:?}");
        assert_eq!(losses_on(4)?, losses, "{precision}");
    }
    Ok(())
}
