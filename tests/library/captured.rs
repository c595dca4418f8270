use halfstep::memory::Savings;
use halfstep::models::{Config, GptConfig, LlamaConfig};
use halfstep::nn::{BatchNorm, Layer, Linear, Module, Sequential};
use halfstep::ops::{cross_entropy, mse_loss};
use halfstep::optim::{AdamW, Captured, Optimizer, Rule, Schedule, Step};
use halfstep::{LossScale, Precision, seed};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

fn weights(model: &(impl Module + ?Sized)) -> Vec<Vec<f32>> {
    model.parameters().iter().map(|parameter| values(&parameter.value())).collect()
}

/// Takes one step without capturing a graph.
fn plain<const N: usize>(
    optimizer: &mut Optimizer,
    batches: &[[Tensor; N]],
    device: Device,
    loss: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) -> Result<Step> {
    for batch in batches {
        let batch = batch.each_ref().map(|x| x.to_device(device).unwrap());
        optimizer.backward(&optimizer.autocast(|| loss(&batch))?)?;
    }
    optimizer.step()
}

#[test]
fn replays_with_new_rates_scales_and_masks_give_the_bits_of_plain_steps() {
    on_each_device(|device| {
        let configs = [
            Config::Gpt(GptConfig::new(11, 4, 1, 2, 8)),
            Config::Llama(LlamaConfig::new(11, 4, 1, 2, 8)),
        ];
        for (mut config, recomputed) in configs.into_iter().zip([true, false]) {
            config.set_dropout(0.2);
            let run = |capture: bool| {
                seed(3);
                let mut model = config.create(device)?;
                let calls = AtomicUsize::new(0);
                model.set_savings(if recomputed { Savings::RECOMPUTE } else { Savings::NONE });
                let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
                    .schedule(Schedule::cosine(12).warmup(3))
                    .clip_norm(1.0)
                    .precision(Precision::FP16);
                // So large a loss overflows until the scale has come down.
                let loss = |[ids, targets]: &[Tensor; 2]| {
                    calls.fetch_add(1, Relaxed);
                    model.loss(ids, targets)? * 40
                };
                let mut captured = Captured::new(loss);
                let mut steps = Vec::new();
                for _ in 0..12 {
                    let draw = || (Tensor::rand(&[2, 4], Device::Cpu)? * 11)?.to_dtype(DType::I64);
                    let batches = [[draw()?, draw()?], [draw()?, draw()?]];
                    let step = if capture {
                        captured.step(&mut optimizer, &batches)
                    } else {
                        plain(&mut optimizer, &batches, device, loss)
                    };
                    steps.push(format!("{:?}", step?));
                }
                Ok::<_, halfstep::Error>((steps, weights(&*model), calls.load(Relaxed)))
            };
            let (steps, trained, calls) = run(true)?;
            let expected = run(false)?;
            assert!(
                steps[2].contains("skipped: true") && steps[11].contains("skipped: false"),
                "{steps:?}"
            );
            assert_eq!((steps, trained), (expected.0, expected.1));
            assert_eq!(calls, if device == Device::Cpu { 24 } else { 4 });
        }
        Ok(())
    });
}

#[test]
fn a_replay_sees_whatever_changed_between_steps() {
    on_each_device(|device| {
        let run = |capture: bool| {
            seed(1);
            let norm = BatchNorm::new(4, device)?;
            let model = Sequential::new()
                .then(Linear::new(3, 4, device)?)
                .then(norm.clone())
                .then(Linear::new(4, 5, device)?);
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
                .precision(device.default_precision());
            let calls = AtomicUsize::new(0);
            let loss = |[x, y]: &[Tensor; 2]| {
                calls.fetch_add(1, Relaxed);
                cross_entropy(&model.forward(x)?, y)
            };
            let mut captured = Captured::new(loss);
            let mut seen = Vec::new();
            let mut snapshot = None;
            for number in 0..40 {
                let first = &model.parameters()[0];
                match number {
                    4 => optimizer.set_lr(0, 0.1)?,
                    8 => first.set(&Tensor::ones(&[4, 3], DType::F32, device)?)?,
                    12 => snapshot = Some((first.value(), values(&first.value()))),
                    16 => model.freeze("0")?,
                    20 => model.unfreeze("0")?,
                    24 => optimizer = optimizer.clip_norm(0.01),
                    _ => {}
                }
                let rows = if number == 28 { 3 } else { 6 };
                let labels = (Tensor::arange(0..rows, device)? * 0.7)?;
                let labels = if number == 32 { (labels + 9)? } else { labels };
                let batch =
                    [[Tensor::randn(&[rows as usize, 3], device)?, labels.to_dtype(DType::I64)?]];
                let step = if capture {
                    captured.step(&mut optimizer, &batch)
                } else {
                    plain(&mut optimizer, &batch, device, loss)
                };
                assert_eq!(step.is_err(), number == 32, "{step:?}");
                seen.push(format!("{step:?} {:?}", values(&norm.running_var.value())));
            }
            let (held, then) = snapshot.unwrap();
            assert_eq!(values(&held), then);
            Ok::<_, halfstep::Error>((seen, weights(&model), calls.load(Relaxed)))
        };
        let (seen, trained, calls) = run(true)?;
        let expected = run(false)?;
        assert_eq!((seen, trained), (expected.0, expected.1));
        assert!(device == Device::Cpu || calls < 20, "{calls} steps were not replays");
        Ok(())
    });
}

#[test]
fn a_step_that_a_graph_cannot_hold_runs_plainly_and_says_why() {
    on_each_device(|device| {
        for word in ["random", "reads", "custom"] {
            let run = |capture: bool| {
                seed(1);
                let model = Linear::new(3, 3, device)?;
                let descent =
                    Rule::custom(0.1, |update| update.weight - (update.grad * update.lr)?);
                let rule = if word == "custom" { descent } else { AdamW::new(0.1).into() };
                let mut optimizer =
                    Optimizer::new(model.parameters(), rule).loss_scale(LossScale::Static(2.0));
                let loss = |[x]: &[Tensor; 1]| match word {
                    "random" => mse_loss(&model.forward(x)?, &Tensor::randn(x.shape(), device)?),
                    "reads" => mse_loss(&model.forward(x)?, x)? * x.max(..)?.item()?,
                    _ => mse_loss(&model.forward(x)?, x),
                };
                let mut captured = Captured::new(loss);
                for _ in 0..5 {
                    let batch = [[Tensor::randn(&[2, 3], device)?]];
                    if capture {
                        captured.step(&mut optimizer, &batch)
                    } else {
                        plain(&mut optimizer, &batch, device, loss)
                    }?;
                }
                Ok::<_, halfstep::Error>((weights(&model), captured.obstacle()))
            };
            let (trained, obstacle) = run(true)?;
            assert_eq!(trained, run(false)?.0);
            assert_eq!(
                obstacle.is_some_and(|why| why.contains(word)),
                device != Device::Cpu,
                "{obstacle:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_replay_never_reads_a_stale_or_freed_16_bit_copy() {
    on_each_device(|device| {
        let run = |capture: bool| {
            seed(1);
            let model =
                Sequential::new().then(Linear::new(8, 8, device)?).then(Linear::new(8, 8, device)?);
            let teacher = Linear::new(8, 8, device)?.affine();
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.05)).precision(Precision::BF16);
            let calls = AtomicUsize::new(0);
            let loss = |[x]: &[Tensor; 1]| {
                calls.fetch_add(1, Relaxed);
                mse_loss(&model.forward(x)?, &teacher.apply(x)?.detach())
            };
            let mut captured = Captured::new(loss);
            let batch = [[Tensor::randn(&[8, 8], device)?]];
            let mut replayed = Vec::new();
            for number in 0..8 {
                // This loss's autograd graph holds the weights' copies through the step that is recorded.
                let held = optimizer.autocast(|| loss(&batch[0]))?;
                let held = (number == 1).then_some(held);
                if number == 6 {
                    halfstep::autocast(Precision::FP16, || teacher.apply(&batch[0][0]))?;
                }
                let before = calls.load(Relaxed);
                if capture {
                    captured.step(&mut optimizer, &batch)
                } else {
                    plain(&mut optimizer, &batch, device, loss)
                }?;
                replayed.push(calls.load(Relaxed) == before);
                drop(held);
            }
            Ok::<_, halfstep::Error>((weights(&model), replayed))
        };
        let (trained, replayed) = run(true)?;
        assert_eq!(trained, run(false)?.0);
        assert_eq!((replayed[2], replayed[6]), (false, device != Device::Cpu));
        Ok(())
    });
}

#[test]
fn a_step_that_fails_leaves_no_gradient_and_tracked_inputs_are_refused() {
    on_each_device(|device| {
        let model = Linear::new(2, 2, device)?;
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1));
        let mut captured = Captured::new(|[x, y]| cross_entropy(&model.forward(x)?, y));
        let x = Tensor::randn(&[2, 2], device)?;
        let labels = |from| Tensor::arange(from..from + 2, device);
        assert_refused(
            captured.step(&mut optimizer, &[[x.clone(), labels(0)?], [x.clone(), labels(1)?]]),
            &["target 2"],
        );
        assert_refused(optimizer.step(), &["no gradients"]);
        assert_refused(
            captured.step(&mut optimizer, &[[model.forward(&x)?, labels(0)?]]),
            &["detach"],
        );
        Ok(())
    });
}
