//! Formats with a scale for each group, and the published recipes. `halfstep check` holds their
//! values against the published rules.

use halfstep::memory::Savings;
use halfstep::models::{Config, GptConfig};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::{self, Attention, Window};
use halfstep::optim::{AdamW, Captured, Optimizer, Sgd};
use halfstep::{Format, Group, Part, Precision, Rounding, Scale, Scaling, autocast, no_grad, seed};

use super::*;

const PRESETS: [&str; 10] = [
    "fp8-tensor",
    "fp8-delayed",
    "fp8-row",
    "fp8-block",
    "mxfp8",
    "mxfp6",
    "mxfp4",
    "nvfp4",
    "int8",
    "bitnet",
];

fn rounded(x: &Tensor, name: &str) -> Tensor {
    x.round_to(name.parse::<Rounding>().unwrap(), Format::FP32).unwrap()
}

fn error(got: &Tensor, want: &Tensor) -> f64 {
    halfstep::lab::relative_error(got, want).unwrap()
}

#[test]
fn each_format_has_its_published_error_on_normal_values() -> Result<()> {
    let published = [
        ("mxfp8", 2.66),
        ("mxfp8-e5m2", 5.29),
        ("mxfp6", 2.83),
        ("mxfp6-e3m2", 5.29),
        ("mxfp4", 11.54),
        ("mxfp8-floor", 2.94),
        ("mxfp8-e5m2-floor", 5.40),
        ("mxfp6-floor", 2.84),
        ("mxfp6-e3m2-floor", 5.40),
        ("mxfp4-floor", 11.51),
        ("nvfp4", 9.51),
        ("nvfp4-tile16", 11.13),
        ("nvfp4-stochastic", 13.74),
        ("fp8-tensor", 2.65),
        ("fp8-row", 2.64),
        ("fp8-block", 2.57),
        ("fp8-tile", 2.65),
        ("int8", 0.787),
        ("ternary", 51.3),
    ];
    let x = Tensor::randn(&[1024, 1024], Device::Cpu)?;
    for (name, percent) in published {
        let got = 100.0 * ((rounded(&x, name) - &x)?.norm(..)? / x.norm(..)?)?.item()?;
        assert!((got / percent - 1.0).abs() < 0.01, "{name}: {got}, not {percent}");
    }
    Ok(())
}

#[test]
fn a_name_is_written_as_it_is_read() -> Result<()> {
    let roundings = [
        "mxfp8",
        "mxfp6-e3m2-floor",
        "nvfp4-stochastic",
        "nvfp4-tile16",
        "fp8e5m2-tensor",
        "fp8-delayed",
        "int8",
        "int4-block32",
        "int8-eps5",
        "int8-unscaled",
        "ternary",
        "ternary-row",
        "fp5e2m2-block8-pow2",
        "fp4e3m0-scaled",
        "e3m2-row",
        "fp8e4m3-stochastic-scaled",
        "nvfp4-fp8e5m2",
        "fp8-tensor-noeps",
    ];
    for name in roundings {
        assert_eq!(name.parse::<Rounding>()?.to_string(), name);
    }
    let recipes = [
        "nvfp4+hadamard=0",
        "nvfp4+backward=nvfp4",
        "nvfp4+forward-weights=nvfp4",
        "nvfp4+wide-layers=0%",
        "nvfp4+forward=fp32",
        "bitnet+forward-inputs=int4",
        "mxfp8+attention=narrow+head=narrow",
        "fp8+attention=wide",
        "fp8-delayed+amax-history=16+margin=1",
        "fp8-block+accumulator=h100-unpromoted",
        "bf16+moments=8bit",
        "mxfp8+wide=fp32",
        "bf16+forward-inputs=int8",
        "mxfp8+forward=mxfp8-floor+backward=mxfp8-floor",
        "fp8-row+forward=fp8-row+backward=fp8-row",
        "mxfp8+forward=e3m2-row+backward=e3m2-row",
        "fp8+forward=e2m1-scaled+backward=e2m1-scaled",
        "int8+requantize=false",
    ];
    for name in PRESETS.into_iter().chain(recipes) {
        assert_eq!(name.parse::<Precision>()?.to_string(), name);
    }
    assert_eq!(" NVFP4 + Wide_Layers = 15 % ".parse::<Precision>()?, Precision::NVFP4);
    let spelled_out = "fp4e2m1+forward=fp4e2m1-scaled+backward=fp4e2m1-scaled";
    assert_eq!("fp4e2m1-scaled".parse::<Precision>()?, spelled_out.parse()?);
    Ok(())
}

#[test]
fn a_recipe_that_cannot_run_is_refused_with_the_cause() {
    let refused = [
        ("mxfp8+forward=mxfp8-block0", "1 to 65536"),
        ("mxfp8+forward=fp8-row-delayed", "whole tensor"),
        ("mxfp8+forward=mxfp8-mean", "mean"),
        ("mxfp8+forward=nvfp4-fp16", "finite float"),
        ("mxfp8+forward=mxfp8-e2m1", "as many bits"),
        ("mxfp8+forward=fp7e2m1", "write fp4e2m1"),
        ("nvfp4+hadamard=12", "power of two"),
        ("nvfp4+wide-layers=2", "percentage"),
        ("nvfp4+attention=bf16", "wide or narrow"),
        ("nvfp4+wide=e4m3", "fp32, bf16 or fp16"),
        ("bitnet+hadamard=16", "requantize"),
        ("fp32+moments=fp8-delayed", "delayed"),
        ("fp8-delayed+amax-history=0", "amax-history"),
        ("mxfp8-floor", "mxfp8+forward=mxfp8-floor"),
    ];
    for (name, cause) in refused {
        assert_refused(name.parse::<Precision>(), &[cause]);
    }
    // A script can set the same things without a name.
    let x = tensor(&[1.0], &[1, 1], Device::Cpu);
    let empty_blocks = Rounding::NVFP4.scaled_by(Scaling::new(Group::Block(0), Scale::Float));
    assert_refused(x.round_to(empty_blocks, Format::FP32), &["1 to 65536"]);
    let mut recipe = Precision::NVFP4;
    recipe.hadamard = 3;
    assert_refused(autocast(recipe, || x.matmul(&x)), &["power of two"]);
}

#[test]
fn zeros_stay_zeros_and_any_shape_rounds() {
    on_each_device(|device| {
        for name in ["mxfp8", "nvfp4", "fp8-tensor-noeps", "fp8-tile", "int8", "ternary"] {
            let zeros = rounded(&tensor(&[0.0, -0.0, 0.0, 0.0], &[2, 1, 2], device), name);
            let bits = Vec::from_iter(values(&zeros).into_iter().map(f32::to_bits));
            assert_eq!(bits, [0, 1 << 31, 0, 0], "{name}");
            assert_near(&values(&rounded(&tensor(&[-0.75], &[], device), name)), &[-0.75]);
            assert_eq!(rounded(&tensor(&[], &[3, 0], device), name).shape(), [3, 0]);
            let extremes = rounded(&tensor(&[1e-44, 0.0, 1e38, 1.0], &[2, 2], device), name);
            assert!(values(&extremes).iter().all(|x| x.is_finite()), "{name}");
        }
        let huge = rounded(&tensor(&[5e37; 64], &[64], device), "ternary");
        assert!(values(&huge).iter().all(|x| (x / 5e37 - 1.0).abs() < 1e-5));
        // A tile ends with its matrix.
        let stack = tensor(&[1.0, 1e-20], &[2, 1, 1], device);
        assert!(values(&rounded(&stack, "mxfp4-tile32"))[1] > 0.0);
        Ok(())
    });
}

#[test]
fn an_infinity_in_any_factor_reaches_the_optimizer() {
    on_each_device(|device| {
        for name in PRESETS {
            for poisoned in 0..3 {
                let factor = |i: usize| {
                    let last = if i == poisoned { f32::INFINITY } else { 1.0 };
                    tensor(&[0.5, 1.0, 2.0, last], &[2, 2], device)
                };
                let input = Parameter::new(&factor(0))?;
                let weight = Parameter::new(&factor(1))?;
                let mut optimizer = Optimizer::new([input.clone(), weight.clone()], Sgd::new(0.1))
                    .precision(name.parse()?);
                let x = (input.value() * 1)?;
                let y = optimizer.autocast(|| ops::linear(&x, &weight.value(), None))?;
                optimizer.backward(&(y * factor(2))?.sum(..)?)?;
                assert!(optimizer.step()?.skipped, "{name}, factor {poisoned}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_delayed_scale_comes_from_the_steps_before() {
    on_each_device(|device| {
        for (margin, after_a_rise) in [(0, 2.0), (1, 4.0)] {
            let weight = parameter(&[1.0], &[1, 1], device);
            let recipe = format!("fp8-delayed+amax-history=2+margin={margin}").parse()?;
            let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(0.0)).precision(recipe);
            let forward = |optimizer: &Optimizer, x: f32| {
                let x = tensor(&[x], &[1, 1], device);
                optimizer.autocast(|| ops::linear(&x, &weight.value(), None)?.sum(..))
            };
            let mut step = |x: f32| {
                // A validation leaves no trace in the history.
                no_grad(|| forward(&optimizer, 1e6))?;
                optimizer.backward(&forward(&optimizer, x)?)?;
                Ok::<_, halfstep::Error>(optimizer.step()?.loss)
            };
            // The scale starts at 1, where E4M3 ends at 448.
            assert_eq!(step(1024.0)?, 448.0);
            assert_eq!([step(1024.0)?, step(2.0)?, step(2.0)?], [1024.0, 2.0, 2.0]);
            // By now 1,024 has left the history, so a sudden rise is clamped.
            assert_eq!([step(64.0)?, step(64.0)?], [after_a_rise, 64.0]);
            // An amax of 0 leaves the scale as it was.
            assert_eq!([step(0.0)?, step(0.0)?, step(0.0)?], [0.0; 3]);
            assert_eq!(step(4096.0)?, 32.0 * after_a_rise);
        }
        Ok(())
    });
}

#[test]
fn wide_parts_run_as_bf16_has_them_and_each_can_be_changed_alone() -> Result<()> {
    let model = Config::Gpt(GptConfig::new(11, 8, 2, 2, 32)).create(Device::Cpu)?;
    let tokens = Tensor::randint(0..11, &[2, 8], Device::Cpu)?;
    let logits = |name: &str| {
        let logits = autocast(name.parse().unwrap(), || model.forward(&tokens)).unwrap();
        values(&logits)
    };
    assert_eq!(logits("nvfp4+wide-layers=100%"), logits("bf16"));
    for change in ["head=narrow", "attention=narrow", "wide-layers=90%"] {
        assert_ne!(logits(&format!("nvfp4+wide-layers=100%+{change}")), logits("bf16"), "{change}");
    }
    assert_ne!(logits("fp8+attention=wide"), logits("fp8"));

    // Of eight linear layers, 15% is the last one.
    let x = Tensor::randn(&[4, 128], Device::Cpu)?;
    for (block, is_wide) in [(0, false), (1, true)] {
        let down = model.projections(block)[3];
        let run = |recipe| {
            autocast(recipe, || down.forward(&x, None, &halfstep::models::ForwardMode::Full))
        };
        assert_eq!(values(&run(Precision::NVFP4)?) == values(&run(Precision::BF16)?), is_wide);
    }

    // Attention is exempt whether it is fused or written by hand, and so is a script's own head.
    let q = Tensor::randn(&[1, 2, 8, 16], Device::Cpu)?;
    let head = Linear::new(16, 4, Device::Cpu)?;
    let parts = |recipe| {
        let parts = autocast(recipe, || {
            [
                Attention::new().apply(&q, &q, &q),
                q.matmul(&q.t().unwrap()),
                Part::Head.run(|| head.forward(&q)),
            ]
        });
        parts.map(|x| values(&x.unwrap()))
    };
    assert_eq!(parts(Precision::MXFP4), parts(Precision::BF16));
    Ok(())
}

#[test]
fn a_convolution_rounds_as_the_linear_layer_on_its_windows_does() {
    on_each_device(|device| {
        for name in ["mxfp4+backward=mxfp4+wide=fp32", "int8+wide=fp32", "bitnet+wide=fp32"] {
            let recipe = name.parse()?;
            let x = Tensor::randn(&[2, 40, 5, 5], device)?.tracked()?;
            let weight = Tensor::randn(&[36, 40, 1, 1], device)?.tracked()?;
            let g = Tensor::randn(&[2, 36, 5, 5], device)?;
            let convolved = autocast(recipe, || ops::conv2d(&x, &weight, None, Window::new(1, 0)))?;
            let by_pixel = autocast(recipe, || {
                ops::linear(&x.permute(&[0, 2, 3, 1])?, &weight.reshape(&[36, 40])?, None)?
                    .permute(&[0, 3, 1, 2])
            })?;
            assert!(error(&convolved, &by_pixel) < 1e-5, "{name}");
            let want = by_pixel.gradients_from(&g, &[&x, &weight])?;
            for (got, want) in convolved.gradients_from(&g, &[&x, &weight])?.iter().zip(&want) {
                assert!(error(got, want) < 1e-5, "{name}");
            }
        }
        Ok(())
    });
}

#[test]
fn recomputation_and_graphs_change_no_bit() {
    on_each_device(|device| {
        for name in [
            "nvfp4",
            "fp8-delayed+amax-history=2",
            "fp8-block",
            "bitnet",
            "fp8+backward=fp8e5m2-stochastic-scaled",
        ] {
            let run = |saves_work: bool| {
                seed(5);
                let mut model = Config::Gpt(GptConfig::new(11, 6, 1, 2, 16)).create(device)?;
                model.set_savings(if saves_work { Savings::RECOMPUTE } else { Savings::NONE });
                let mut optimizer =
                    Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(name.parse()?);
                let mut captured =
                    Captured::new(|[ids, targets]| model.loss(ids, targets)).graph(saves_work);
                let mut losses = Vec::new();
                for _ in 0..6 {
                    let draw = || (Tensor::rand(&[3, 6], Device::Cpu)? * 11)?.to_dtype(DType::I64);
                    losses.push(captured.step(&mut optimizer, &[[draw()?, draw()?]])?.loss);
                }
                assert_eq!(captured.obstacle(), None, "{name}");
                let weights = Vec::from_iter(model.parameters().iter().map(|x| values(&x.value())));
                Ok::<_, halfstep::Error>((losses, weights))
            };
            assert!(run(true)? == run(false)?, "{name}");
        }
        Ok(())
    });
}
