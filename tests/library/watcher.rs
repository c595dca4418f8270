use halfstep::lab::{Reading, Run, tap};
use halfstep::memory::Savings;
use halfstep::models::{Config, GptConfig, LlamaConfig};
use halfstep::nn::{BatchNorm, Conv2d, Dropout, Layer, Linear, Module, Sequential};
use halfstep::ops::{Attention, cross_entropy};
use halfstep::optim::{AdamW, Captured, Optimizer, Sgd, Step};
use halfstep::{Phase, Precision, record_launches, seed};

use super::*;

/// Takes one step of `run`, with `loss` as its forward pass.
pub fn step(
    run: &mut Run,
    model: &impl Module,
    optimizer: &mut Optimizer,
    loss: impl Fn() -> Result<Tensor>,
) -> Result<Step> {
    run.step(model, optimizer, |optimizer| {
        optimizer.backward(&optimizer.autocast(&loss)?)?;
        optimizer.step()
    })
}

/// Makes a run that watches one step in `every` and prints no warnings.
pub fn quiet(every: u64) -> Run {
    let mut run = Run::new("test").watch(every);
    run.on_finding(|_| ());
    run
}

#[track_caller]
fn reading<'a>(run: &'a Run, module: &str, phase: Phase, tensor: &str) -> &'a Reading {
    let is_it = |x: &&Reading| x.module == module && x.phase == phase && x.tensor == tensor;
    run.readings().iter().find(is_it).unwrap_or_else(|| panic!("{:#?}", run.readings()))
}

const RECIPES: [&str; 5] = [
    "fp16",
    "bf16-stochastic",
    "bf16-kahan+moments=bf16-stochastic",
    "fp8+moments=fp16-scaled",
    "fp8+backward=e5m2-stochastic-scaled",
];

#[test]
fn watching_changes_no_bit_of_a_captured_language_model() {
    on_each_device(|device| {
        let configs = [
            Config::Gpt(GptConfig::new(11, 4, 1, 2, 8)),
            Config::Llama(LlamaConfig::new(11, 4, 1, 2, 8)),
        ];
        for (i, recipe) in RECIPES.into_iter().enumerate() {
            let mut config = configs[i % 2].clone();
            config.set_dropout(0.2);
            let train = |every| {
                seed(3);
                let mut model = config.create(device)?;
                model.set_savings(if i % 3 != 1 { Savings::RECOMPUTE } else { Savings::NONE });
                let mut optimizer =
                    Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(recipe.parse()?);
                let mut captured = Captured::new(|[ids, targets]| model.loss(ids, targets));
                let mut run = quiet(every);
                let mut steps = Vec::new();
                for _ in 0..7 {
                    let draw = || (Tensor::rand(&[2, 4], Device::Cpu)? * 11)?.to_dtype(DType::I64);
                    let batches = [[draw()?, draw()?], [draw()?, draw()?]];
                    let step = match every {
                        0 => captured.step(&mut optimizer, &batches),
                        _ => run.step(&*model, &mut optimizer, |x| captured.step(x, &batches)),
                    };
                    steps.push(format!("{:?}", step?));
                }
                assert_eq!(
                    run.readings().iter().any(|x| x.attention_logit.is_some() && x.step == 6),
                    every > 0
                );
                let weights: Vec<_> =
                    model.parameters().iter().map(|x| values(&x.value())).collect();
                Ok::<_, halfstep::Error>((steps, weights))
            };
            assert_eq!(train(5)?, train(0)?, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn watching_changes_no_bit_of_a_cnn_or_its_buffers() {
    on_each_device(|device| {
        for recipe in RECIPES {
            let train = |every| {
                seed(1);
                let norm = BatchNorm::new(2, device)?;
                let model = Sequential::new()
                    .then(Conv2d::new(1, 2, 3, device)?)
                    .then(norm.clone())
                    .map(|x| (x + Tensor::randn(x.shape(), x.device())?)?.relu()?.flatten(1))
                    .then(Dropout::new(0.3))
                    .then(Linear::new(8, 3, device)?);
                let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1).momentum(0.9))
                    .precision(recipe.parse()?);
                let mut run = quiet(every);
                let mut seen = Vec::new();
                for _ in 0..4 {
                    let x = Tensor::randn(&[3, 1, 4, 4], device)?;
                    let y = Tensor::arange(0..3, device)?;
                    let step = step(&mut run, &model, &mut optimizer, || {
                        cross_entropy(&model.forward(&x)?, &y)
                    })?;
                    seen.push(format!("{step:?} {:?}", values(&norm.running_mean.value())));
                }
                Ok::<_, halfstep::Error>(seen)
            };
            assert_eq!(train(1)?, train(0)?, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn a_run_that_does_not_watch_launches_nothing_more() {
    on_each_device(|device| {
        let model = Linear::new(4, 4, device)?;
        let x = Tensor::randn(&[4, 4], device)?;
        let mut optimizer =
            Optimizer::new(model.parameters(), Sgd::new(0.1)).precision(Precision::BF16);
        let mut plain = |optimizer: &mut Optimizer| {
            let y = optimizer.autocast(|| model.forward(&x))?;
            tap("y", &y)?;
            optimizer.backward(&y.sum(..)?)?;
            optimizer.step()
        };
        plain(&mut optimizer)?;
        let without = record_launches(|| plain(&mut optimizer))?.1;
        let with = record_launches(|| quiet(0).step(&model, &mut optimizer, &mut plain))?.1;
        assert!(!with.is_empty() && with.iter().map(|x| x.name).eq(without.iter().map(|x| x.name)));
        Ok(())
    });
}

#[test]
fn shares_are_of_the_values_before_a_kernel_rounded_them() {
    on_each_device(|device| {
        let model = Sequential::new().then(Linear::new(1, 4, device)?.without_bias());
        let weights = [2f32.powi(-14), 2f32.powi(-6), 1024.0, 0.0];
        model.parameters()[0].set(&tensor(&weights, &[4, 1], device))?;
        let mut optimizer =
            Optimizer::new(model.parameters(), Sgd::new(0.1)).precision(Precision::FP16_UNSCALED);
        let x = tensor(&[2f32.powi(-13), 256.0], &[2, 1], device);
        let mut run = quiet(1);
        step(&mut run, &model, &mut optimizer, || model.forward(&x)?.sum(..))?;
        // The products are 2⁻²⁷, 2⁻¹⁹, 2⁻³, 2⁻⁶, 2², 2¹⁸ and two zeros.
        let output = reading(&run, "0", Phase::Forward, "output");
        assert_eq!((output.count, output.nonzero, &*output.format), (8, 6, "fp16"));
        assert_eq!([output.underflow, output.subnormal, output.overflow], [1.0 / 6.0; 3]);
        let bins = output.histogram.bins().filter(|bin| bin.1 > 0).map(|bin| bin.0);
        assert_eq!(bins.collect::<Vec<_>>(), [-27, -19, -6, -3, 2, 18]);
        Ok(())
    });
}

#[test]
fn a_gradient_is_held_against_fp32_and_taps_show_both_passes() {
    on_each_device(|device| {
        let model = Sequential::new().then(Linear::new(1, 1, device)?.without_bias());
        model.parameters()[0].set(&tensor(&[2.0], &[1, 1], device))?;
        let mut optimizer =
            Optimizer::new(model.parameters(), Sgd::new(1.0 / 512.0)).precision(Precision::BF16);
        let x = tensor(&[257.0], &[1, 1], device);
        let mut run = quiet(1);
        step(&mut run, &model, &mut optimizer, || {
            let y = model.forward(&x)?;
            tap("mine", &y)?;
            y.sum(..)? * 0.5
        })?;
        assert_near(
            &[reading(&run, "0", Phase::Backward, "weight gradient").error.unwrap() as f32 * 257.0],
            &[1.0],
        );
        assert_eq!(reading(&run, "mine", Phase::Forward, "value").largest, 512.0);
        assert_eq!(reading(&run, "mine", Phase::Backward, "gradient").largest, 0.5);
        let update = reading(&run, "0", Phase::Optimizer, "weight");
        assert_eq!((update.update_ratio, update.lost), (Some(0.125), Some(0.0)));
        Ok(())
    });
}

#[test]
fn lost_updates_blame_neither_stochastic_rounding_nor_kahan_summation() {
    on_each_device(|device| {
        for (recipe, lost, margin) in
            [("bf16-pure", 1.0, 0.0), ("bf16-kahan", 0.0, 0.0), ("bf16-stochastic", 0.0, 0.1)]
        {
            let w = parameter(&[1.5; 1024], &[1024], device);
            let mut run = quiet(10);
            let mut optimizer =
                Optimizer::new([w.clone()], Sgd::new(1.0 / 1024.0)).precision(recipe.parse()?);
            for _ in 0..11 {
                step(&mut run, &w, &mut optimizer, || w.value().sum(..))?;
            }
            let got = reading(&run, "(model)", Phase::Optimizer, "weight").lost_so_far.unwrap();
            assert!((got - lost).abs() <= margin, "{recipe} lost {got}");
            assert_eq!(run.findings().len(), lost as usize, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn the_largest_logit_that_a_query_sees_and_log_z_come_out_of_the_fused_kernels() {
    on_each_device(|device| {
        for precision in [Precision::FP32, Precision::BF16] {
            let w = parameter(&[1.0], &[1], device);
            let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1)).precision(precision);
            let rows = |a, b| tensor(&[[a; 4], [b; 4]].concat(), &[1, 1, 2, 4], device);
            let mut run = quiet(1);
            step(&mut run, &w, &mut optimizer, || {
                // The scores are [[8, 40 but masked], [2, 10]].
                let q = (rows(4.0, 1.0) * w.value())?;
                let y = Attention::new().causal().apply(&q, &rows(1.0, 5.0), &rows(3.0, 3.0))?;
                cross_entropy(&y.reshape(&[2, 4])?, &ids(&[0, 1], &[2], device))
            })?;
            let find = |read: fn(&Reading) -> Option<f64>| {
                run.readings().iter().find_map(read).unwrap() as f32
            };
            assert_near(
                &[find(|x| x.attention_logit), find(|x| x.log_z)],
                &[10.0, 3.0 + 4f32.ln()],
            );
        }
        Ok(())
    });
}

#[test]
fn a_closure_that_is_not_one_whole_step_is_refused() {
    on_each_device(|device| {
        let w = parameter(&[1.0], &[1], device);
        let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.5));
        let once = |optimizer: &mut Optimizer| {
            optimizer.backward(&w.value().sum(..)?)?;
            optimizer.step()
        };
        let twice = |optimizer: &mut Optimizer| once(optimizer).and_then(|_| once(optimizer));
        assert_refused(quiet(1).step(&w, &mut optimizer, twice), &["only once"]);
        let mut other = Optimizer::new([w.clone()], Sgd::new(0.5));
        assert_refused(
            quiet(1).step(&w, &mut optimizer, |_| once(&mut other)),
            &["only the optimizer"],
        );
        optimizer.backward(&w.value().sum(..)?)?;
        assert_refused(quiet(0).step(&w, &mut optimizer, once), &["whole step"]);
        assert_eq!(values(&w.value()), [1.0]);
        Ok(())
    });
}
