//! `lab::diagnose` on faults that are planted in a script's own model.

use halfstep::lab::{self, DiagnosisReport, Run, Trial, Verdict};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::mse_loss;
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{LossScale, Precision};

use super::*;

struct Net {
    stem: Linear,
    middle: Linear,
    last: Linear,
}
halfstep::impl_module!(Net { stem, middle, last });

/// Trains a regression, in which `middle` gets its input through `between`.
fn train(
    run: &mut Run,
    between: impl Fn(&Tensor) -> Result<Tensor>,
    configure: impl Fn(Optimizer, &Net) -> Result<Optimizer>,
) -> Result<()> {
    let layer = |inputs, outputs| Linear::new(inputs, outputs, Device::Cpu);
    let net = Net { stem: layer(16, 32)?, middle: layer(32, 32)?, last: layer(32, 16)? };
    let mut optimizer = configure(Optimizer::new(net.parameters(), AdamW::new(3e-3)), &net)?;
    for _ in 0..200 {
        let x = Tensor::randn(&[32, 16], Device::Cpu)?;
        run.step(&net, &mut optimizer, |optimizer| {
            let loss = optimizer.autocast(|| {
                let hidden = net.middle.forward(&between(&net.stem.forward(&x)?)?)?;
                let y = net.last.forward(&hidden.to_dtype(DType::F32)?.tanh()?)?;
                // The first token has no target, as an attention sink has none.
                mse_loss(&y.narrow(0, 1, 31)?, &x.narrow(0, 1, 31)?)
            })?;
            optimizer.backward(&loss)?;
            optimizer.step()
        })?;
    }
    Ok(())
}

fn as_asked(trial: &Trial) -> impl Fn(Optimizer, &Net) -> Result<Optimizer> {
    |optimizer, net| Ok(optimizer.precision(trial.precision()?).keep_fp32(trial.kept(net)?))
}

fn diagnose(recipe: &str, between: impl Fn(&Tensor) -> Result<Tensor>) -> Result<DiagnosisReport> {
    lab::diagnose(recipe.parse()?).quiet().run(|trial, run| train(run, &between, as_asked(trial)))
}

/// Multiplies the first token's activations by `factor`.
fn with_outliers(x: &Tensor, factor: f32) -> Result<Tensor> {
    let mut gains = [1.0; 32];
    gains[0] = factor;
    x.to_dtype(DType::F32)? * tensor(&gains, &[32, 1], Device::Cpu)
}

#[test]
fn the_module_with_outliers_comes_first_and_is_cured() -> Result<()> {
    let between = |x: &Tensor| with_outliers(x, 1e3);
    let report = diagnose("fp32+forward=int8-tensor", between)?;
    assert!(report.modules[0].module == "middle" && report.modules[0].harm > 0.7, "{report}");
    assert_eq!(report.passes[0].pass, "forward-inputs");
    assert!(report.cures[0].recovered > 0.7 && report.work <= 8.0, "{report}");

    // `middle` has 32 × 32 of the 2,048 weights, and a run of one's own gives the cure's loss.
    let kept = report.cures.iter().find(|cure| cure.keep_fp32 == ["middle"]).expect("it is tried");
    assert_eq!(kept.wide_flops, 0.5);
    halfstep::seed(1);
    let mut run = Run::new("again");
    train(&mut run, between, |optimizer, net| {
        Ok(optimizer.precision(kept.precision).keep_fp32(net.middle.parameters()))
    })?;
    assert_eq!(run.finish()?.loss, Some(kept.loss));
    Ok(())
}

#[test]
fn a_module_that_overflows_fp16_is_kept() -> Result<()> {
    let report = diagnose("fp16", |x| with_outliers(x, 1e6))?;
    assert!(report.loss.is_none() && report.error.is_some(), "{report}");
    assert!(report.modules[0].module == "middle" && report.cures[0].recovered > 0.7, "{report}");
    assert_eq!(report.cures[0].keep_fp32, ["middle"]);
    Ok(())
}

#[test]
fn kahan_summation_costs_a_second_copy_of_the_weights() -> Result<()> {
    let report = diagnose("fp32+weights=e5m2", |x| Ok(x.clone()))?;
    let kahan = report.cures.iter().find(|cure| cure.change.contains("kahan"));
    assert_eq!(kahan.map(|cure| cure.extra_bytes), Some(2048 + 80), "{report}");
    Ok(())
}

#[test]
fn a_sound_recipe_takes_little_more_than_two_runs() -> Result<()> {
    for recipe in ["bf16", "fp16"] {
        let report = diagnose(recipe, |x| Ok(x.clone()))?;
        assert!(report.verdict != Verdict::Harmed && report.cures.is_empty(), "{report}");
        assert!(report.work < 2.6 && report.modules.len() == 3, "{report:?}");
    }
    Ok(())
}

#[test]
fn a_closure_that_ignores_its_trial_is_refused() -> Result<()> {
    let diagnoser = lab::diagnose("fp32+forward=int8-tensor".parse()?).quiet();
    let with = |configure: fn(Optimizer, Precision) -> Optimizer| {
        diagnoser.run(|trial, run| {
            train(run, |x| with_outliers(x, 1e3), |x, _| Ok(configure(x, trial.precision()?)))
        })
    };
    assert_refused(with(|optimizer, _| optimizer), &["trial.precision()"]);
    assert_refused(
        with(|x, recipe| x.precision(recipe).loss_scale(LossScale::Dynamic)),
        &["loss scale"],
    );
    assert_refused(with(Optimizer::precision), &["middle", "trial.kept"]);
    assert_refused(diagnoser.run(|_, _| Ok::<_, String>(())), &["no step"]);
    assert_refused(diagnoser.run(|_, _| Err("there is no data")), &["FP32", "there is no data"]);
    Ok(())
}
