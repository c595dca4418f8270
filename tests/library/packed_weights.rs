//! Packed weights times 16-bit inputs, which the CPU multiplies as integers.

use halfstep::models::{self, Config, Sampling};
use halfstep::nn::Module;
use halfstep::ops::{Affine, Packed};
use halfstep::{Precision, autocast};

use super::published::{configs, lively, prompt, uncached};
use super::*;

/// Multiplies a row by one output's `codes` and `scales` by the rule in docs/kernels/generation.md.
fn by_the_rule(x: &[f32], codes: &[i32], scales: &[f32]) -> f32 {
    let groups = x.chunks(Packed::GROUP).zip(codes.chunks(Packed::GROUP)).zip(scales);
    groups.fold(0.0, |sum, ((x, codes), scale)| {
        let largest = x.iter().fold(0f64, |most, &x| most.max(x.abs().into()));
        let step = (largest.log2().floor() - 14.0).max(-126.0).exp2();
        let integers = x.iter().map(|&x| (f64::from(x) / step).round_ties_even() as i32);
        let dot: i32 = integers.zip(codes).map(|(x, code)| x * code).sum();
        (dot as f32 * scale).mul_add(step as f32, sum)
    })
}

#[test]
fn any_number_of_rows_of_any_magnitude_gets_the_bits_of_the_rule() -> Result<()> {
    let [outputs, groups, inputs] = [21, 5, 150];
    let cpu = Device::Cpu;
    halfstep::seed(3);
    let scales = Tensor::randn(&[outputs, groups], cpu)?.to_dtype(DType::F16)?;
    let ones = Tensor::ones(&[outputs, groups], DType::F16, cpu)?;
    let magnitudes = tensor(&[1.0, 1e-3, 300.0, 0.0, 1e-37, 1e28, 1.0], &[7, 1], cpu);
    let x = (Tensor::randn(&[7, inputs], cpu)?.pow(3.0)? * magnitudes)?;
    for bytes in [32, 16] {
        let stored =
            Tensor::randint(0..256, &[outputs, groups, bytes], cpu)?.to_dtype(DType::U8)?;
        let codes = Packed::new(&stored, &ones, inputs)?.unpack(DType::F32)?.to_vec::<i32>()?;
        let layer = Affine::packed(&Packed::new(&stored, &scales, inputs)?, None).row_by_row(true);
        let scales = values(&scales);
        for (dtype, rows) in [(DType::BF16, 1), (DType::F16, 2), (DType::BF16, 7)] {
            let x = x.narrow(0, 0, rows)?.to_dtype(dtype)?;
            let mut want = Vec::new();
            for row in values(&x).chunks(inputs) {
                let lines = codes.chunks(inputs).zip(scales.chunks(groups));
                want.extend(lines.map(|(codes, scales)| by_the_rule(row, codes, scales)));
            }
            // An FP32 residual keeps the sums from being rounded.
            let zeros = Tensor::zeros(&[rows, outputs], DType::F32, cpu)?;
            assert_eq!(values(&layer.clone().plus(&zeros).apply(&x)?), want, "{bytes}, {rows}");
        }
    }
    Ok(())
}

#[test]
fn a_long_prompt_through_packed_weights_and_adapters_gives_the_tokens_of_whole_passes() -> Result<()>
{
    for (config, bits) in configs().iter().zip([4, 8, 4]) {
        let folder = tempfile::tempdir().unwrap();
        models::quantize(&*lively(config, Device::Cpu)?, bits, None, folder.path(), |_| ())?;
        let mut config = Config::read(folder.path())?;
        config.set_lora(2);
        let model = config.load(folder.path(), Device::Cpu)?;
        for adapter in model.parameters_matching("lora_B")? {
            adapter.set(&Tensor::randn(adapter.value().shape(), Device::Cpu)?)?;
        }
        let greedy = Sampling::new(4).temperature(0.0);
        let tokens = autocast(Precision::FP16, || model.generate(&prompt(19), &greedy))?;
        assert_eq!(tokens, uncached(&model, &prompt(19), 4)?);
    }
    Ok(())
}
