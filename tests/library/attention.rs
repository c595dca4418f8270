//! Tests the paths of the attention kernels that ordinary scores do not take.

use halfstep::ops::{Attention, linear};
use halfstep::{record_launches, seed};

use super::*;

/// Returns the output and the three gradients, given the output's gradient `seed`.
pub fn both_passes(attention: &Attention, [q, k, v, seed]: &[Tensor; 4]) -> Result<Vec<Tensor>> {
    let q = q.tracked()?;
    let k = k.tracked()?;
    let v = v.tracked()?;
    let out = attention.apply(&q, &k, &v)?;
    let mut results = out.gradients_from(seed, &[&q, &k, &v])?;
    results.insert(0, out);
    Ok(results)
}

/// Checks FP16 on `device` against FP32 on the CPU. Each result may be off by four roundings of its
/// largest element: those of the weights, the output, the scores' gradient, and the result itself.
fn assert_fp16_follows_fp32(
    attention: &Attention,
    inputs: [Tensor; 4],
    device: Device,
) -> Result<()> {
    let inputs = inputs.map(|x| x.to_dtype(DType::F16).unwrap());
    let got = both_passes(attention, &inputs.each_ref().map(|x| x.to_device(device).unwrap()))?;
    let want = both_passes(attention, &inputs.map(|x| x.to_dtype(DType::F32).unwrap()))?;
    for (got, want) in got.iter().zip(&want) {
        let largest = values(want).iter().fold(0f32, |most, x| most.max(x.abs()));
        let epsilon = 4.0 * largest / 2048.0;
        approx::assert_abs_diff_eq!(values(got)[..], values(want)[..], epsilon = epsilon);
    }
    Ok(())
}

fn random(shapes: [[usize; 4]; 4]) -> [Tensor; 4] {
    seed(1);
    shapes.map(|shape| Tensor::randn(&shape, Device::Cpu).unwrap())
}

#[test]
fn the_scale_may_be_negative_or_zero() {
    on_each_device(|device| {
        for scale in [-0.5, 0.0] {
            let attention = Attention::new().causal().scale(scale);
            assert_fp16_follows_fp32(&attention, random([[1, 1, 130, 8]; 4]), device)?;
        }
        Ok(())
    });
}

#[test]
fn scores_that_keep_rising_shrink_what_was_summed() {
    on_each_device(|device| {
        // Over 64 keys, the queries' scores rise by anything from 0 to 8.
        let [_, _, v, dout] =
            random([[1, 1, 16, 1], [1, 1, 200, 1], [1, 1, 200, 1], [1, 1, 16, 1]]);
        let ramp = |len: usize, step: f32| {
            let values: Vec<_> = (0..len).map(|i| (i as f32 - (len - 1) as f32) * step).collect();
            tensor(&values, &[1, 1, len, 1], Device::Cpu)
        };
        let inputs = [ramp(16, -0.125), ramp(200, 0.0625), v, dout];
        assert_fp16_follows_fp32(&Attention::new(), inputs, device)
    });
}

#[test]
fn huge_scores_beside_small_ones_keep_their_weights_in_16_bits() {
    on_each_device(|device| {
        // The first query's scores are 3.6e9 and 0, and the second's are both 0.
        let column = |values| half(values, &[1, 1, 2, 1], device);
        let inputs = [&[6e4, 0.0], &[6e4, 0.0], &[5.0, 7.0], &[1.0, 2.0]].map(|x| column(x));
        let results = both_passes(&Attention::new(), &inputs)?;
        assert_eq!(values(&results[0]), [5.0, 6.0]);
        assert_eq!(values(&results[3]), [2.0, 1.0]);
        Ok(())
    });
}

#[test]
fn a_gpu_sums_the_projections_bias_gradient_as_it_stores_the_gradient() {
    on_each_device(|device| {
        for (len, heads, size) in [(140, 2, 8), (70, 1, 136), (5, 8, 5)] {
            seed(2);
            let columns = 3 * heads * size;
            let random = |shape: &[usize]| Tensor::randn(shape, device)?.to_dtype(DType::F16);
            let bias = Tensor::zeros(&[columns], DType::F32, device)?.tracked()?;
            let qkv = linear(&random(&[2, len, 1])?, &random(&[columns, 1])?, Some(&bias))?;
            let out = Attention::new().causal().apply_packed(&qkv, heads)?;
            let dout = random(out.shape())?;
            let (gradients, launches) =
                record_launches(|| out.gradients_from(&dout, &[&qkv, &bias]))?;

            let rows = values(&gradients[0]);
            for (column, got) in values(&gradients[1]).into_iter().enumerate() {
                let terms = || rows[column..].iter().step_by(columns).map(|&x| f64::from(x));
                let limit =
                    terms().map(f64::abs).sum::<f64>() * len as f64 * f64::from(f32::EPSILON);
                assert!((f64::from(got) - terms().sum::<f64>()).abs() <= limit, "column {column}");
            }
            let summed = launches.iter().filter(|x| x.name == "sum").map(|x| x.bytes).max();
            assert_eq!(summed.unwrap() < 2 * rows.len(), device != Device::Cpu);
        }
        Ok(())
    });
}
