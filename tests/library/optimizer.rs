use halfstep::optim::{AdamW, LossScale, Schedule, Step};
use halfstep::{Error, Precision, autocast, no_grad, ops};

use super::*;

/// One step in which `w` has the given gradient.
fn step(optimizer: &mut AdamW, w: &Parameter, gradient: &[f32]) -> Result<Step> {
    let w = w.value();
    optimizer.backward(&(&w * tensor(gradient, w.shape(), w.device()))?.sum_all()?)?;
    optimizer.step()
}

/// With no memory and an epsilon that swamps the gradient, Adam is plain descent at rate 1.
fn descent(w: &Parameter) -> AdamW {
    AdamW::new([w.clone()]).betas(0.0, 0.0).epsilon(1e9).lr(1e9).weight_decay(0.0)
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
        let mut optimizer = AdamW::new([w.clone()]).precision(Precision::Fp16);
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
        let mut optimizer = AdamW::new([w.clone()]).precision(Precision::Fp16);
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
        for (precision, bad) in [(Precision::Fp16, f32::INFINITY), (Precision::Bf16, f32::NAN)] {
            let run = |gradients: &[f32]| {
                let w = parameter(&[1.0], &[1, 1], device);
                let schedule = Schedule::cosine(5).warmup(2);
                let mut optimizer =
                    AdamW::new([w.clone()]).lr(0.1).schedule(schedule).precision(precision);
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
        let mut optimizer = AdamW::new([w.clone()]).loss_scale(LossScale::Static(1.0));
        assert!(!step(&mut optimizer, &w, &[0.0])?.skipped);
        assert_eq!(values(&w.value()), [1.0]);
        Ok(())
    });
}

#[test]
fn the_16_bit_copy_follows_every_write() {
    on_each_device(|device| {
        let (w, x) = (parameter(&[2.0], &[1, 1], device), tensor(&[3.0], &[1, 1], device));
        let forward = || autocast(Precision::Bf16, || x.matmul(&w.value()));
        assert_eq!(no_grad(forward)?.item()?, 6.0);
        let mut optimizer = descent(&w).lr(0.5e9);
        optimizer.backward(&forward()?)?;
        assert_eq!(optimizer.step()?.grad_norm, 3.0);
        // The update wrote the copy, so this pass casts only x.
        let (y, launches) = halfstep::record_launches(forward);
        assert_eq!(
            (
                y?.item()?,
                launches.iter().filter(|launch| launch.bytes == 6 && launch.flops == 1).count()
            ),
            (1.5, 1)
        );
        w.set(&tensor(&[5.0], &[1, 1], device))?;
        assert_eq!(forward()?.item()?, 15.0);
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
        let mut optimizer = AdamW::new([table.clone(), table.clone()]).lr(0.5).weight_decay(0.0);
        optimizer.backward(&logits()?.sum_all()?)?;
        assert_near(&[optimizer.step()?.grad_norm as f32], &[17f32.sqrt()]);
        assert_near(&values(&table.value()), &[0.5, 1.5]);
        Ok(())
    });
}

#[test]
fn two_optimizers_keep_their_gradients_apart() {
    on_each_device(|device| {
        let (g, d) = (parameter(&[2.0], &[], device), parameter(&[3.0], &[], device));
        let mut for_g = AdamW::new([g.clone()]).loss_scale(LossScale::Static(1024.0));
        let mut for_d = AdamW::new([d.clone()]).loss_scale(LossScale::Static(8.0));
        for_g.backward(&(g.value() * d.value())?)?;
        for_d.backward(&d.value())?;
        assert_eq!((for_g.step()?.grad_norm, for_d.step()?.grad_norm), (3.0, 1.0));
        Ok(())
    });
}

#[test]
fn an_unused_weight_does_not_decay() {
    on_each_device(|device| {
        let [used, unused] = [(); 2].map(|()| parameter(&[1.0], &[1, 1], device));
        let mut optimizer = AdamW::new([used.clone(), unused.clone()]).lr(1.0).weight_decay(0.1);
        step(&mut optimizer, &used, &[0.0])?;
        assert_eq!((values(&used.value()), values(&unused.value())), (vec![0.9], vec![1.0]));
        Ok(())
    });
}

#[test]
fn the_usual_mistakes_are_errors_that_name_the_cure() {
    let [w, other] = [(); 2].map(|()| parameter(&[1.0], &[1, 1], Device::Cpu));
    let new = || AdamW::new([w.clone()]);
    let in_fp16 = autocast(Precision::Fp16, || w.value().matmul(&w.value())?.sum_all()).unwrap();
    assert_refused(new().backward(&in_fp16), &["loss scaling", "Precision::Fp16"]);
    assert_refused(new().backward(&other.value()), &["none of this optimizer's parameters"]);
    assert_refused(new().lr(f64::NAN).backward(&w.value()), &["learning rate", "NaN"]);
    assert_refused(new().betas(0.9, 1.0).check(), &["second beta"]);
    assert_refused(new().loss_scale(LossScale::Static(0.0)).check(), &["loss scale"]);
    let mut optimizer = new();
    step(&mut optimizer, &w, &[1.0]).unwrap();
    assert_refused(optimizer.step(), &["call backward"]);
}
