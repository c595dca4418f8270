//! Scripts lose no work, and get no wrong verdict, under the default settings.

use std::path::Path;

use halfstep::checkpoint::{Checkpoint, Checkpoints};
use halfstep::data::Prefetch;
use halfstep::lab::{self, Fault, Run, Sweep};
use halfstep::models::{Config, GptConfig};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::mse_loss;
use halfstep::optim::{AdamW, Optimizer, Rule, Schedule, Sgd};
use halfstep::{Error, Precision, autocast, memory, seed};

use super::watcher::{quiet, step};
use super::*;

fn weights(model: &impl Module) -> Vec<Vec<f32>> {
    model.parameters().iter().map(|x| values(&x.value())).collect()
}

fn files(folder: &Path) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let mut all = Vec::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        all.push((path.clone(), std::fs::read(&path).unwrap_or_default()));
        all.extend(if path.is_dir() { files(&path) } else { Vec::new() });
    }
    all.sort();
    all
}

fn steps(folder: &Path) -> Vec<u64> {
    Checkpoint::all(folder).unwrap().iter().map(|checkpoint| checkpoint.step).collect()
}

/// Returns the faults that the lab finds in a run with these losses.
fn faults(losses: impl IntoIterator<Item = f64>) -> Result<Vec<Fault>> {
    let w = parameter(&[0.0], &[1], Device::Cpu);
    let mut run = quiet(0);
    let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.0));
    for loss in losses {
        step(&mut run, &w, &mut optimizer, || w.value().sum(..)? + loss)?;
    }
    Ok(run.finish()?.findings.iter().map(|finding| finding.fault).collect())
}

#[test]
fn a_script_that_ends_worse_than_it_began_gets_a_finding_and_a_noisy_one_does_not() -> Result<()> {
    let noise = |i: i32| f64::from(i * 7 % 11 - 5) / 25.0;
    assert_eq!(
        faults((0..100).map(|i| 2.0 + f64::from(i) / 100.0 + noise(i)))?,
        [Fault::WorseThanStart]
    );
    assert_eq!(faults([2.0, 9.0, 30.0])?, [Fault::WorseThanStart]);
    for first in 0..11 {
        assert_eq!(faults((first..first + 100).map(|i| 2.0 + noise(i)))?, []);
    }
    Ok(())
}

#[test]
fn a_precision_that_never_ran_is_found() {
    on_each_device(|device| {
        let model = Linear::new(4, 4, device)?;
        let x = Tensor::randn(&[8, 4], device)?;
        for (precision, scope, is_found) in [
            (Precision::FP8, None, true),
            (Precision::FP8, Some(Precision::FP32), true),
            (Precision::FP16, None, true),
            (Precision::FP8, Some(Precision::FP8), false),
            ("fp32+moments=bf16".parse()?, None, false),
        ] {
            let mut optimizer =
                Optimizer::new(model.parameters(), Sgd::new(0.0)).precision(precision);
            let mut run = quiet(1);
            run.step(&model, &mut optimizer, |optimizer| {
                let forward = || mse_loss(&model.forward(&x)?, &x);
                optimizer
                    .backward(&scope.map_or_else(forward, |scope| autocast(scope, forward))?)?;
                optimizer.step()
            })?;
            let found = run.findings().iter().any(|x| x.fault == Fault::UnusedPrecision);
            assert_eq!(found, is_found, "{precision}");
        }
        Ok(())
    });
}

#[test]
fn a_bare_optimizer_warns_once_of_a_precision_that_never_ran() -> Result<()> {
    if std::env::var_os("HALFSTEP_TEST_CHILD").is_none() {
        let name = "safe_defaults::a_bare_optimizer_warns_once_of_a_precision_that_never_ran";
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--exact", name]).env("HALFSTEP_TEST_CHILD", "1").output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stderr).matches("optimizer.autocast").count(),
            1
        );
        return Ok(());
    }
    let w = parameter(&[1.0], &[1], Device::Cpu);
    let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1)).precision(Precision::FP8);
    (0..3).try_for_each(|_| {
        optimizer.backward(&w.value().sum(..)?).and_then(|()| optimizer.step()).map(drop)
    })
}

#[test]
fn a_sweep_gives_the_mean_of_its_paired_differences_and_resumes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut calls = 0;
    let sweep = lab::compare([Precision::FP32, Precision::BF16]).seeds(0..3).quiet();
    let mut train = |sweep: Sweep, stop_at: usize| {
        sweep.run(|trial, run| {
            calls += 1;
            let w = parameter(&[1.0], &[1], Device::Cpu);
            step(run, &w, &mut Optimizer::new([w.clone()], Sgd::new(0.0)), || w.value().sum(..))?;
            let more = if trial.precision()? == Precision::FP32 {
                [0.0; 3]
            } else {
                [0.121, 0.007, -0.032]
            };
            if calls == stop_at {
                run.stop();
            }
            run.log("val_loss", [1.0, 3.0, 2.0][trial.seed as usize] + more[trial.seed as usize])
        })
    };
    assert_eq!(train(sweep.clone().in_folder(&folder), 5)?.unfinished, 2);
    let table = train(sweep.resuming_in(&folder), 0)?;
    let bf16 = &table.variants[1];
    approx::assert_abs_diff_eq!(bf16.from_fp32.unwrap(), 0.032, epsilon = 1e-12);
    assert!(table.to_string().contains("-0.0320…+0.1210") && calls == 7, "{table}");
    Ok(())
}

#[test]
fn a_dry_run_changes_no_file_no_log_and_no_real_model() -> Result<()> {
    let place = tempfile::tempdir().unwrap();
    let cpu = Device::Cpu;
    let folder = place.path();
    let model = Linear::new(2, 2, cpu)?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1));
    let mut checkpoints = Checkpoints::open(folder)?;
    let mut run = quiet(1).in_folder(folder)?;
    let loss = |model: &Linear| model.weight.value().norm(..);
    step(&mut run, &model, &mut optimizer, || loss(&model))?;
    checkpoints.save_now(1, &model, &mut [&mut optimizer, &mut run])?;
    model.save_weights(folder.join("weights"))?;
    let before = (files(folder), weights(&model));

    memory::needs(cpu, || {
        let own = Linear::new(2, 2, cpu)?;
        let mut its = Optimizer::new(own.parameters(), AdamW::new(0.1));
        let mut inner = Run::new("inner").in_folder(lab::new_folder(folder.join("runs"))?)?;
        for number in 2..5 {
            step(&mut run, &own, &mut its, || loss(&own))?;
            step(&mut inner, &own, &mut its, || loss(&own))?;
            run.log("own", 1.0).and_then(|()| run.flush())?;
            checkpoints.save(number, &own, &mut [&mut its, &mut run])?;
            Checkpoints::open(folder.join("other"))?.save(number, &own, &mut [])?;
        }
        inner.finish()?.write_report(folder.join("report.html"))?;
        own.save_weights(folder.join("weights"))?;
        Config::Gpt(GptConfig::new(4, 4, 1, 1, 4)).create(cpu)?.save(folder.join("gpt"))?;
        model.freeze("weight")?;
        assert_refused(model.weight.set(&own.weight.value()), &["dry run"]);
        assert_refused(model.load_weights(folder.join("weights")), &["dry run"]);
        assert_refused(optimizer.set_lr(0, 9.0), &["dry run"]);
        assert_refused(optimizer.backward(&loss(&own)?), &["dry run"]);
        Ok(())
    })?;
    assert!((files(folder), weights(&model)) == before && !model.weight.is_frozen());
    assert_eq!(step(&mut run, &model, &mut optimizer, || loss(&model))?.lr, 0.1);
    assert_eq!(run.finish()?.steps, 2);
    Ok(())
}

#[test]
fn an_older_step_is_refused_and_a_step_can_be_saved_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = parameter(&[1.0], &[1], Device::Cpu);
    let mut checkpoints = Checkpoints::open(&folder)?;
    for (number, mut mark) in [(100, 1), (200, 2), (200, 3)] {
        checkpoints.save(number, &model, &mut [&mut mark])?;
    }
    assert_refused(checkpoints.save(5, &model, &mut [&mut 0]), &["step 5", "step 200"]);
    drop(checkpoints);
    // This is what a kill leaves behind between the two renames of a second save.
    let place = folder.path().join("checkpoints/step-00000200");
    let aside = folder.path().join("checkpoint.replaced");
    std::fs::rename(place, aside).unwrap();
    let mut checkpoints = Checkpoints::open(&folder)?;
    let mut mark = 0;
    assert_eq!((checkpoints.resume(&model, &mut [&mut mark])?, mark), (Some(200), 3));
    assert_refused(checkpoints.save(150, &model, &mut [&mut 0]), &["step 200"]);
    assert_eq!(steps(folder.path()), [200, 100]);
    Ok(())
}

#[test]
fn the_checkpoints_of_a_script_that_blows_up_push_out_no_healthy_one() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let w = parameter(&[0.0], &[1], Device::Cpu);
    let mut checkpoints = Checkpoints::open(&folder)?;
    let mut run = quiet(0);
    let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.0));
    for (number, loss) in (1..).zip([2.0, 1.5, 1.0, 50.0, 900.0, f64::NAN, f64::NAN]) {
        step(&mut run, &w, &mut optimizer, || w.value().sum(..)? + loss)?;
        checkpoints.save_now(number, &w, &mut [&mut optimizer, &mut run])?;
    }
    // Step 4's loss is that of the weights which step 3 left.
    assert_eq!(steps(folder.path()), [7, 6, 2]);
    assert!(matches!(run.verdict(|| Ok(Vec::new())), Err(Error::Diverged(_))));
    Ok(())
}

#[test]
fn a_custom_rule_that_fails_moves_nothing() {
    on_each_device(|device| {
        // The rule goes wrong for the second of its parameters, in that one's second update.
        type Fail = fn(&Tensor, &mut Vec<Tensor>) -> Result<Tensor>;
        let train = |fail: Option<Fail>| {
            seed(1);
            let model = [Linear::new(2, 3, device)?, Linear::new(3, 1, device)?];
            let pending = parking_lot::Mutex::new(fail);
            let rule = Rule::custom(0.1, move |update| {
                let sum =
                    update.state.pop().map_or(Ok(update.grad.clone()), |x| x + update.grad)?;
                update.state.push(sum.clone());
                let is_due = update.count == 2 && update.weight.rank() == 1;
                match pending.lock().take_if(|_| is_due) {
                    Some(fail) => fail(update.weight, update.state),
                    None => update.weight - (sum * update.lr)?,
                }
            });
            let mut optimizer = Optimizer::new(model[0].parameters(), AdamW::new(0.1))
                .group(model[1].parameters(), rule)
                .schedule(Schedule::cosine(4));
            let x = Tensor::randn(&[4, 2], device)?;
            for number in 1..4 + u32::from(fail.is_some()) {
                let before = weights(&model);
                optimizer.backward(&model[1].forward(&model[0].forward(&x)?)?.norm(..)?)?;
                let has_failed = optimizer.step().is_err();
                assert_eq!(has_failed, fail.is_some() && number == 2);
                assert_eq!(has_failed, weights(&model) == before);
            }
            Ok::<_, Error>(weights(&model))
        };
        let fails: [Fail; 5] = [
            |_, _| Err(Error::op("rule", "it fails")),
            |weight, _| weight * f64::NAN,
            |weight, _| weight + f64::INFINITY,
            |weight, _| weight.unsqueeze(0),
            |weight, state| (weight * f64::NAN).map(|x| state.push(x)).map(|()| weight.clone()),
        ];
        for fail in fails {
            assert_eq!(train(Some(fail))?, train(None)?);
        }
        Ok(())
    });
}

#[test]
fn resuming_with_other_parameters_kept_in_fp32_is_refused() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = [Linear::new(2, 2, Device::Cpu)?, Linear::new(2, 2, Device::Cpu)?];
    let keeping = |i: usize| {
        let optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1));
        optimizer.precision(Precision::BF16).keep_fp32(model[i].parameters())
    };
    let mut checkpoints = Checkpoints::open(&folder)?;
    checkpoints.save(1, &model, &mut [&mut keeping(0)])?;
    assert_refused(
        checkpoints.resume(&model, &mut [&mut keeping(1)]),
        &["0.bias was kept in FP32"],
    );
    assert_eq!(checkpoints.resume(&model, &mut [&mut keeping(0)])?, Some(1));
    Ok(())
}

#[test]
fn a_slow_loader_is_still_waited_for() -> Result<()> {
    let w = parameter(&[1.0], &[1], Device::Cpu);
    let mut run = quiet(0);
    let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.0));
    let load = |_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        Tensor::zeros(&[1], DType::F32, Device::Cpu)
    };
    for batch in Prefetch::numbered(0..4, 1, Device::Cpu, load)? {
        batch.and_then(|_| step(&mut run, &w, &mut optimizer, || w.value().sum(..)))?;
    }
    assert!(run.finish()?.curve("data_ms").iter().map(|x| x.1).sum::<f64>() > 50.0);
    Ok(())
}
