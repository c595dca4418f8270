use halfstep::optim::{AdamW, Optimizer, Rule, Schedule, Sgd, Step};
use halfstep::{Error, LossScale, Precision, autocast, no_grad, ops};

use super::*;

/// Takes one step in which `w` has the given gradient.
fn step(optimizer: &mut Optimizer, w: &Parameter, gradient: &[f32]) -> Result<Step> {
    let w = w.value();
    optimizer.backward(&(&w * tensor(gradient, w.shape(), w.device()))?.sum(..)?)?;
    optimizer.step()
}

/// Makes an optimizer that does plain gradient descent at a learning rate of 1.
fn descent(w: &Parameter) -> Optimizer {
    Optimizer::new([w.clone()], Sgd::new(1.0))
}

fn adam(parameters: &[&Parameter], lr: f64) -> Optimizer {
    Optimizer::new(parameters.iter().copied().cloned(), AdamW::new(lr).weight_decay(0.1))
}

#[test]
fn gradients_are_unscaled_before_they_are_clipped() {
    on_each_device(|device| {
        for scale in [1.0, 65536.0, 1e-30, 1e30, 3.7] {
            let w = parameter(&[0.0, 0.0], &[2], device);
            let mut optimizer = descent(&w).clip_norm(1.0).loss_scale(LossScale::Static(scale));
            assert_near(&[step(&mut optimizer, &w, &[3.0, 4.0])?.grad_norm as f32], &[5.0]);
            assert_near(&values(&w.value()), &[-0.6, -0.8]);
        }
        Ok(())
    });
}

#[test]
fn micro_batches_count_by_their_weights() {
    on_each_device(|device| {
        let w = parameter(&[1.0], &[], device);
        let mut optimizer = descent(&w);
        for (gradient, tokens) in [(9.0, 0.0), (4.0, 1.0), (0.0, 3.0)] {
            optimizer.backward_weighted(&(w.value() * gradient)?, tokens)?;
        }
        let step = optimizer.step()?;
        assert_eq!((step.grad_norm, step.loss), (1.0, 1.0));
        assert_near(&values(&w.value()), &[0.0]);
        Ok(())
    });
}

#[test]
fn endless_overflow_ends_in_an_error_at_the_floor() {
    on_each_device(|device| {
        let w = parameter(&[1.0], &[], device);
        let mut optimizer = adam(&[&w], 0.001).precision(Precision::FP16);
        for i in 0..50 {
            let step = step(&mut optimizer, &w, &[f32::INFINITY])?;
            assert_eq!((step.skipped, step.loss_scale), (true, 2f64.powi((16 - i).max(-14))));
        }
        assert!(
            matches!(step(&mut optimizer, &w, &[1.0]), Err(Error::Diverged(why)) if why.contains("floor"))
        );
        Ok(())
    });
}

#[test]
fn a_scale_that_never_overflows_stops_at_its_ceiling() {
    on_each_device(|device| {
        let w = parameter(&[1.0], &[], device);
        let mut optimizer = adam(&[&w], 0.001).precision(Precision::FP16);
        for i in 0..18_001 {
            optimizer.backward(&w.value())?;
            assert_eq!(optimizer.step()?.loss_scale, 2f64.powi((16 + i / 2000).min(24)));
        }
        Ok(())
    });
}

#[test]
fn a_skipped_step_moves_no_weight_moment_count_or_schedule() {
    on_each_device(|device| {
        for (precision, bad) in [(Precision::FP16, f32::INFINITY), (Precision::BF16, f32::NAN)] {
            let run = |gradients: &[f32]| {
                let w = parameter(&[1.0], &[1, 1], device);
                let schedule = Schedule::cosine(5).warmup(2);
                let mut optimizer = adam(&[&w], 0.1).schedule(schedule).precision(precision);
                let steps = gradients.iter().map(|&g| step(&mut optimizer, &w, &[g]).unwrap());
                let rates: Vec<_> =
                    steps.filter(|step| !step.skipped).map(|step| step.lr).collect();
                (rates, values(&w.value()))
            };
            assert_eq!(run(&[bad, 1.0, bad, bad, -2.0, 3.0]), run(&[1.0, -2.0, 3.0]));
        }
        Ok(())
    });
}

#[test]
fn a_zero_gradient_leaves_an_fp16_weight_alone() {
    on_each_device(|device| {
        let w = Parameter::new(&half(&[1.0], &[1], device))?;
        let mut optimizer = adam(&[&w], 0.001).loss_scale(LossScale::Static(1.0));
        assert!(!step(&mut optimizer, &w, &[0.0])?.skipped);
        assert_eq!(values(&w.value()), [1.0]);
        Ok(())
    });
}

#[test]
fn the_16_bit_copy_follows_every_write() {
    on_each_device(|device| {
        let w = parameter(&[2.0], &[1, 1], device);
        let x = tensor(&[3.0], &[1, 1], device);
        let forward = || autocast(Precision::BF16, || x.matmul(&w.value()));
        assert_eq!(no_grad(forward)?.item()?, 6.0);
        let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.5));
        optimizer.backward(&forward()?)?;
        assert_eq!(optimizer.step()?.grad_norm, 3.0);
        // The update wrote the copy, so this pass casts only x.
        let (y, launches) = halfstep::record_launches(forward)?;
        assert_eq!(
            (
                y.item()?,
                launches.iter().filter(|launch| launch.bytes == 6 && launch.flops == 1).count()
            ),
            (1.5, 1)
        );
        for (frozen, value) in [(true, 7.0), (false, 5.0)] {
            w.set_frozen(frozen);
            w.set(&tensor(&[value], &[1, 1], device))?;
            assert_eq!(values(&forward()?), [3.0 * value]);
        }
        // A copy that is still in use is left as it is.
        let held = w.value().to_dtype(DType::BF16)?;
        optimizer.backward(&forward()?)?;
        optimizer.step()?;
        assert_eq!((held.item()?, forward()?.item()?), (5.0, 10.5));
        Ok(())
    });
}

#[test]
fn tied_weights_are_one_parameter() {
    on_each_device(|device| {
        let table = parameter(&[1.0, 2.0], &[2, 1], device);
        let logits = || {
            ops::linear(
                &ops::embedding(&table.value(), &ids(&[0], &[1], device))?,
                &table.value(),
                None,
            )
        };
        assert_eq!(gradient(&logits()?, &table.value()), [4.0, 1.0]);
        let mut optimizer =
            Optimizer::new([table.clone(), table.clone()], AdamW::new(0.5).weight_decay(0.0));
        optimizer.backward(&logits()?.sum(..)?)?;
        assert_near(&[optimizer.step()?.grad_norm as f32], &[17f32.sqrt()]);
        assert_near(&values(&table.value()), &[0.5, 1.5]);
        Ok(())
    });
}

#[test]
fn two_optimizers_keep_their_gradients_apart() {
    on_each_device(|device| {
        let g = parameter(&[2.0], &[], device);
        let d = parameter(&[3.0], &[], device);
        let mut for_g = descent(&g).loss_scale(LossScale::Static(1024.0));
        let mut for_d = descent(&d).loss_scale(LossScale::Static(8.0));
        for_g.backward(&(g.value() * d.value())?)?;
        for_d.backward(&d.value())?;
        assert_eq!((for_g.step()?.grad_norm, for_d.step()?.grad_norm), (3.0, 1.0));
        Ok(())
    });
}

#[test]
fn a_frozen_or_unused_weight_does_not_decay() {
    on_each_device(|device| {
        let [used, frozen, unused] = [(); 3].map(|()| parameter(&[1.0], &[1, 1], device));
        frozen.set_frozen(true);
        let mut optimizer = adam(&[&used, &frozen, &unused], 1.0);
        optimizer.backward(&((used.value() * frozen.value())? * 0)?)?;
        optimizer.step()?;
        assert_eq!([&used, &frozen, &unused].map(|w| values(&w.value())[0]), [0.9, 1.0, 1.0]);
        assert_eq!(optimizer.state_bytes(), 8);
        Ok(())
    });
}

#[test]
fn a_parameter_that_joins_late_starts_its_own_count() {
    on_each_device(|device| {
        let [early, late] = [(); 2].map(|()| parameter(&[1.0], &[], device));
        let mut optimizer = adam(&[&early, &late], 0.1);
        (0..30).try_for_each(|_| step(&mut optimizer, &early, &[1.0]).map(drop))?;
        step(&mut optimizer, &late, &[5.0])?;
        assert_near(&values(&late.value()), &[0.9]);
        Ok(())
    });
}

#[test]
fn casts_of_the_16_bit_copy_follow_an_update_too() {
    on_each_device(|device| {
        let w = parameter(&[2.0], &[], device);
        let twice_cast = || w.value().to_dtype(DType::BF16)?.to_dtype(DType::F32)?.item();
        assert_eq!(twice_cast()?, 2.0);
        step(&mut descent(&w), &w, &[0.5])?;
        assert_eq!(twice_cast()?, 1.5);
        Ok(())
    });
}

#[test]
fn a_custom_rule_shares_the_scale_the_clip_the_schedule_and_the_skip() {
    on_each_device(|device| {
        let [own, fused] = [(); 2].map(|()| parameter(&[0.0], &[], device));
        // This rule descends by the sum of all gradients so far.
        let summing = Rule::custom(10.0, |update| {
            assert_eq!(update.count as usize, update.state.len() + 1);
            update.state.push(update.grad.clone());
            update.weight - (ops::stack(&update.state[..], 0)?.sum(0)? * update.lr)?
        });
        let mut optimizer = Optimizer::new([own.clone()], summing)
            .group([fused.clone()], Sgd::new(1.0))
            .schedule(Schedule::custom(|update| 1.0 / update as f64))
            .clip_norm(1.0)
            .precision(Precision::FP16);
        for (first, skipped) in [(3.0, false), (f64::NAN, true), (3.0, false)] {
            optimizer.backward(&((own.value() * first)? + (fused.value() * 4)?)?)?;
            assert_eq!(optimizer.step()?.skipped, skipped);
            optimizer.set_lr(1, 4.0)?;
        }
        assert_near(
            &[&own, &fused].map(|w| values(&w.value())[0]),
            &[-6.0 - 5.0 * 1.2, -0.8 - 2.0 * 0.8],
        );
        Ok(())
    });
}

#[test]
fn a_huge_scale_survives_accumulation() {
    on_each_device(|device| {
        let w = parameter(&[0.0], &[], device);
        let mut optimizer = descent(&w).loss_scale(LossScale::Static(1e38));
        (0..4).try_for_each(|_| optimizer.backward(&(w.value() * 0.5)?))?;
        assert_near(&[optimizer.step()?.grad_norm as f32, values(&w.value())[0]], &[0.5, -0.5]);
        Ok(())
    });
}

#[test]
fn the_usual_mistakes_are_errors_that_name_the_cure() {
    let [w, other] = [(); 2].map(|()| parameter(&[1.0], &[1, 1], Device::Cpu));
    let new = || adam(&[&w], 0.001);
    let in_fp16 = autocast(Precision::FP16, || w.value().matmul(&w.value())?.sum(..)).unwrap();
    assert_refused(new().backward(&in_fp16), &["loss scaling", "Precision::FP16"]);
    assert_refused(new().backward(&other.value()), &["none of this optimizer's parameters"]);
    assert_refused(adam(&[&w], f64::NAN).backward(&w.value()), &["learning rate", "NaN"]);
    assert_refused(
        new().group([other.clone()], AdamW::new(0.1).betas(0.9, 1.0)).check(),
        &["second beta"],
    );
    assert_refused(new().group([w.clone()], Sgd::new(0.1)).check(), &["two groups"]);
    assert_refused(new().set_lr(1, 0.1), &["no group 1"]);
    assert_refused(
        step(&mut new().schedule(Schedule::custom(|_| f64::NAN)), &w, &[1.0]),
        &["scheduled"],
    );
    assert_refused(new().loss_scale(LossScale::Static(0.0)).check(), &["loss scale"]);
    let mut optimizer = new();
    step(&mut optimizer, &w, &[1.0]).unwrap();
    assert_refused(optimizer.step(), &["call backward"]);
}
