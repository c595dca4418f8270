//! Linear layers in FP8: the CPU's short accumulator, and a GPU's kernels against it.

use std::io::Write;

use halfstep::lab::relative_error;
use halfstep::ops::{self, Activation, Affine};
use halfstep::{
    Accumulator, DType, Device, Format, Parameter, Precision, Result, Tensor, autocast,
};

const RECIPES: [Precision; 4] =
    [Precision::FP8_TENSOR, Precision::FP8_DELAYED, Precision::FP8_ROW, Precision::FP8_BLOCK];

/// Returns the GPU if it has FP8 kernels, and otherwise says that the test is skipped.
fn fp8_gpu() -> Option<Device> {
    let gpu = Device::cuda(0).ok().filter(|gpu| !gpu.simulates(Precision::FP8_TENSOR));
    if gpu.is_none() {
        _ = writeln!(std::io::stderr(), "SKIPPED on FP8 tensor cores: there is no such GPU");
    }
    gpu
}

fn with_accumulator(mut recipe: Precision, accumulator: Accumulator) -> Precision {
    recipe.accumulator = accumulator;
    recipe
}

/// Runs a layer with a residual, and returns its result and the gradients of `x` and `weight`.
fn products(
    recipe: Precision,
    [x, weight, grad]: [&Tensor; 3],
    device: Device,
) -> Result<Vec<Tensor>> {
    let x = x.to_device(device)?.tracked()?;
    // The weight is stored transposed, as GPT-2's are.
    let weight = weight.t()?.contiguous()?.to_device(device)?.tracked()?;
    let grad = grad.to_device(device)?;
    let y = autocast(recipe, || Affine::new(&weight.t()?, None).plus(&grad).apply(&x))?;
    Ok([y.gradients_from(&grad, &[&x, &weight])?, vec![y]].concat())
}

/// The figures are those of the H100's rule on 4,096 products in E4M3, scaled per tensor.
#[test]
fn promotion_cures_the_error_of_a_long_short_sum() -> Result<()> {
    halfstep::seed(1);
    let shape = [48, 4096];
    let normal = || Tensor::randn(&shape, Device::Cpu);
    let uniform = || Tensor::rand(&shape, Device::Cpu);
    for ([x, weight], percents) in
        [([normal()?, normal()?], [0.13, 0.013]), ([uniform()?, uniform()?], [7.5, 0.055])]
    {
        let rounded = |x: &Tensor| {
            x.round_to(Precision::FP8_TENSOR.forward, Format::FP32)?.to_dtype(DType::F64)
        };
        let exact = rounded(&x)?.matmul(&rounded(&weight)?.t()?)?;
        for (name, percent) in ["h100-unpromoted", "h100"].into_iter().zip(percents) {
            let recipe: Precision = format!("fp8-tensor+wide=fp32+accumulator={name}").parse()?;
            let got = autocast(recipe, || ops::linear(&x, &weight, None))?;
            let error = 100.0 * relative_error(&got, &exact)?;
            assert!(
                (error / percent - 1.0).abs() < 0.1,
                "{name} is off by {error}%, not {percent}%"
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs recorded results in $HALFSTEP_SHARED/data/tensor_core"]
fn the_short_accumulator_gives_every_result_recorded_on_an_h100() -> Result<()> {
    let shared = std::env::var("HALFSTEP_SHARED").expect("HALFSTEP_SHARED is not set");
    for format in ["e4m3", "e5m2"] {
        let recipe: Precision = format!("fp8{format}+accumulator=h100").parse()?;
        let path = format!("{shared}/data/tensor_core/h100_{format}.txt");
        let text = std::fs::read_to_string(path).unwrap();
        assert!(text.lines().count() >= 1000);
        // A line has 32 values of each factor, an addend of 0, and the result.
        for line in text.lines() {
            let words =
                line.split_whitespace().filter_map(|word| u32::from_str_radix(word, 16).ok());
            let values = Vec::from_iter(words.map(f32::from_bits));
            let row =
                |start: usize| super::tensor(&values[start..start + 32], &[1, 32], Device::Cpu);
            let got = autocast(recipe, || ops::linear(&row(0), &row(32), None))?;
            assert_eq!(got.to_vec::<f32>()?, [values[65]], "{line}");
        }
    }
    Ok(())
}

#[test]
fn a_simulated_gpu_gives_the_bits_of_the_cpus_short_accumulator() -> Result<()> {
    let Some(gpu) = fp8_gpu() else { return Ok(()) };
    // A real GPU may differ where no recorded result has tested the rule.
    let accumulator = match gpu.describe()? {
        name if name.contains("H100 (simulated)") => Accumulator::H100 { promoted: true },
        name if name.contains("(simulated)") => Accumulator::Ada { promoted: true },
        _ => return Ok(_ = writeln!(std::io::stderr(), "SKIPPED on the GPU: it is a real one")),
    };
    halfstep::seed(1);
    let [x, weight, grad] = [[131, 261], [135, 261], [131, 135]]
        .map(|shape| Tensor::randn(&shape, Device::Cpu).unwrap());
    for recipe in RECIPES {
        let want =
            products(with_accumulator(recipe, accumulator), [&x, &weight, &grad], Device::Cpu)?;
        for (got, want) in products(recipe, [&x, &weight, &grad], gpu)?.iter().zip(want) {
            assert!(got.to_vec::<f32>()? == want.to_vec::<f32>()?, "{got:?} in {recipe}");
        }
    }
    Ok(())
}

#[test]
fn an_infinity_or_a_nan_in_any_factor_reaches_both_of_its_products() -> Result<()> {
    let ada = Accumulator::Ada { promoted: true };
    let on_cpu = RECIPES.map(|recipe| (with_accumulator(recipe, ada), Device::Cpu));
    let on_gpu = fp8_gpu().into_iter().flat_map(|gpu| RECIPES.map(|recipe| (recipe, gpu)));
    for (recipe, device) in on_cpu.into_iter().chain(on_gpu) {
        for (place, bad) in [f32::INFINITY, f32::NAN, f32::NEG_INFINITY].into_iter().enumerate() {
            let factors = [0, 1, 2].map(|i| {
                let last = if i == place { bad } else { 1.0 };
                super::tensor(&[1.0, 2.0, 0.5, last], &[2, 2], Device::Cpu)
            });
            // The results are dX, dW and Y, and each lacks one factor. Y has G as its residual.
            for (index, result) in products(recipe, factors.each_ref(), device)?.iter().enumerate()
            {
                let is_finite = result.to_vec::<f32>()?.iter().all(|x| x.is_finite());
                assert_eq!(is_finite, index == place && place < 2, "{bad} in {recipe} on {device}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_delayed_scale_clamps_a_rise_but_not_an_infinity() -> Result<()> {
    use halfstep::optim::{Optimizer, Sgd};
    let Some(gpu) = fp8_gpu() else { return Ok(()) };
    let weight = Parameter::new(&super::tensor(&[1.0, 1.0], &[1, 2], gpu))?;
    let optimizer =
        Optimizer::new([weight.clone()], Sgd::new(0.1)).precision(Precision::FP8_DELAYED);
    let y = |first: f32| {
        let x = super::tensor(&[first, 0.0], &[1, 2], gpu);
        optimizer.autocast(|| ops::linear(&x, &weight.value(), None))?.item()
    };
    // The scale starts at 1.
    assert_eq!(y(1e6)?, 448.0);
    assert!(y(f32::INFINITY)?.is_nan());
    Ok(())
}

#[test]
fn backward_holds_one_byte_for_each_input_and_a_changed_weight_is_quantized_again() -> Result<()> {
    let Some(gpu) = fp8_gpu() else { return Ok(()) };
    halfstep::seed(1);
    let x = Tensor::randn(&[128, 32], gpu)?;
    let up = Parameter::new(&Tensor::randn(&[32, 32], gpu)?)?;
    let run = || {
        let layer = Affine::new(&up.value(), None);
        autocast(Precision::FP8_BLOCK, || ops::mlp(&x, &layer, Activation::Relu, &layer))
    };
    let before = run()?.to_vec::<f32>()?;
    up.set(&(up.value().detach() * 2.0)?)?;
    assert_eq!(run()?.to_vec::<f32>()?, Vec::from_iter(before.iter().map(|y| 4.0 * y)));

    // A dry run has a pool of its own, so no other test adds to the count.
    let needs = halfstep::memory::needs(gpu, || {
        let x = Tensor::zeros(&[256, 512], DType::BF16, gpu)?;
        let weight = Parameter::new(&Tensor::zeros(&[64, 512], DType::F32, gpu)?)?;
        autocast(Precision::FP8_TENSOR, || ops::linear(&x, &weight.value(), None)).map(drop)
    })?;
    assert_eq!(needs.peak_saved, 256 * 512 + 4);
    Ok(())
}

#[test]
fn the_amax_that_a_norm_leaves_is_the_one_that_a_pass_would_find() -> Result<()> {
    use halfstep::nn::{Layer, LayerNorm, Linear};
    let Some(gpu) = fp8_gpu() else { return Ok(()) };
    halfstep::seed(1);
    let layers = [Linear::new(24, 24, gpu)?, Linear::new(24, 24, gpu)?];
    let norm = LayerNorm::new(24, gpu)?;
    let x = Tensor::randn(&[37, 24], gpu)?;
    // Multiplying by 1 makes a new tensor, with which nothing was left, in each pass.
    let results = |between: fn(Tensor) -> Result<Tensor>| -> Result<_> {
        let x = x.tracked()?;
        let y = autocast(Precision::FP8_TENSOR, || {
            let stream = between(layers[0].affine().plus(&x).apply(&x)?)?;
            layers[1].forward(&between(norm.forward_rounded(&stream)?)?)
        })?;
        let (gradients, launches) = halfstep::record_launches(|| y.gradients_from(&y, &[&x]))?;
        let passes = launches.iter().filter(|launch| launch.name == "amax").count();
        Result::Ok(([y.to_vec::<f32>()?, gradients[0].to_vec()?], passes))
    };
    let (fused, fewer) = results(Ok)?;
    let (apart, more) = results(|x| x * 1.0)?;
    assert!(fused == apart && (fewer, more) == (1, 2), "{fewer} and {more} passes");
    Ok(())
}

#[test]
fn a_run_with_a_convolution_is_simulated_on_fp8_tensor_cores_too() -> Result<()> {
    let Some(gpu) = fp8_gpu() else { return Ok(()) };
    let x = Tensor::randn(&[2, 4, 4, 4], gpu)?;
    for convolves in [false, true] {
        let shape: &[usize] = if convolves { &[4, 4, 1, 1] } else { &[4, 4] };
        let weight = Parameter::new(&Tensor::randn(shape, gpu)?)?;
        let mut optimizer =
            halfstep::optim::Optimizer::new([weight.clone()], halfstep::optim::Sgd::new(0.1))
                .precision(Precision::FP8_ROW);
        let mut run = halfstep::lab::Run::new("");
        run.step(&weight, &mut optimizer, |optimizer| {
            let y = optimizer.autocast(|| match convolves {
                true => halfstep::ops::conv2d(
                    &x,
                    &weight.value(),
                    None,
                    halfstep::ops::Window::new(1, 0),
                ),
                false => halfstep::ops::linear(&x, &weight.value(), None),
            })?;
            optimizer.backward(&y.mean(..)?)?;
            optimizer.step()
        })?;
        assert_eq!(run.finish()?.simulated, convolves);
    }
    Ok(())
}
