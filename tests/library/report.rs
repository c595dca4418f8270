//! The files that runs and sweeps leave behind. `tests/peers` opens them in other programs.

use std::fs::read_to_string;

use halfstep::Precision;
use halfstep::lab::{self, Run, Sweep};
use halfstep::optim::{Optimizer, Sgd};

use super::watcher::step;
use super::*;

/// Descends on a parabola, which diverges at a rate above 1.
fn descend(run: &mut Run, recipe: Precision, lr: f64, steps: u64) -> Result<()> {
    let w = Parameter::new(&(Tensor::rand(&[4], Device::Cpu)? + 1)?)?;
    let mut optimizer = Optimizer::new([w.clone()], Sgd::new(lr)).precision(recipe);
    for _ in 0..steps {
        let step = step(run, &w, &mut optimizer, || (w.value() * w.value())?.sum(..))?;
        run.log("half the loss", step.loss / 2.0)?;
    }
    Ok(())
}

#[test]
fn a_run_of_100_000_steps_makes_a_report_under_5_mb() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::new("long").watch(100).in_folder(&folder)?;
    descend(&mut run, Precision::BF16, 1e-5, 100_000)?;
    assert_eq!(run.finish()?.steps, 100_000);
    let [report, metrics] =
        ["report.html", "metrics.jsonl"].map(|x| read_to_string(folder.path().join(x)).unwrap());
    assert!(report.len() < 5_000_000 && report.contains("half the loss"), "{} bytes", report.len());
    assert_eq!(metrics.lines().filter(|line| line.contains("\"half the loss\":")).count(), 100_000);
    Ok(())
}

#[test]
fn names_stay_text_and_in_their_folder() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let name = "<script>\x1b\n";
    let sweep =
        Sweep::new(name).set(name, [name, "../../x", "..\\..\\X"]).show(name).watch(1).quiet();
    let table = sweep.in_folder(folder.path().join("all")).run(|_, run| {
        let w = parameter(&[1.0], &[1], Device::Cpu);
        step(run, &w, &mut Optimizer::new([w.clone()], Sgd::new(0.1)), || {
            lab::tap(name, &w.value())?;
            w.value().sum(..)
        })
        .and(run.log(name, 1.0))
        .map_or_else(|error| panic!("{error}"), |()| Err(name))
    })?;
    assert!(table.to_string().lines().count() == 4 && !table.to_string().contains('\x1b'));
    let all = folder.path().join("all");
    let runs = table.variants.iter().map(|x| x.runs[0].folder.clone().unwrap());
    for folder in runs.inspect(|run| assert_eq!(run.parent(), Some(&*all))).chain([all.clone()]) {
        let report = read_to_string(folder.join("report.html")).unwrap();
        assert!(report.contains("&lt;script&gt;") && !report.contains("<script"));
    }
    assert_eq!(all.read_dir().unwrap().count(), 5);
    Ok(())
}

#[test]
fn a_sweep_holds_each_run_against_its_fp32_twin_and_survives_one_that_diverges() -> Result<()> {
    let sweep =
        lab::compare([Precision::FP32, Precision::BF16_PURE]).set("lr", [1e-4, 9.0]).seeds(1..=3);
    let table =
        sweep.quiet().run(|trial, run| descend(run, trial.precision()?, trial.get("lr")?, 100))?;
    let [exact, diverged, pure, _] = &table.variants[..] else { panic!("{table}") };
    let mut losses: Vec<f64> = exact.runs.iter().map(|run| run.loss.unwrap()).collect();
    losses.sort_by(f64::total_cmp);
    assert_eq!((exact.loss, exact.seed_spread), (Some(losses[1]), Some(losses[2] - losses[0])));
    let total = |runs: &[lab::Outcome]| runs.iter().map(|run| run.loss.unwrap()).sum::<f64>();
    let mean = (total(&pure.runs) - total(&exact.runs)) / 3.0;
    approx::assert_abs_diff_eq!(pure.from_fp32.unwrap(), mean, epsilon = 1e-12);
    assert!(pure.from_fp32 > Some(0.2) && pure.peak_bytes > 0, "{table}");
    for (a, b) in exact.runs.iter().zip(&diverged.runs) {
        assert_eq!(a.curve("loss")[0], b.curve("loss")[0]);
        assert!(b.error.as_ref().unwrap().contains("50 steps in a row") && b.skipped_steps == 50);
    }
    assert!(diverged.loss.is_none() && table.to_string().contains("3 of 3 failed"));
    Ok(())
}

#[test]
fn a_bad_sweep_is_refused_and_an_earlier_run_is_not_overwritten() -> Result<()> {
    let sweep = || Sweep::new("bad").set("a", [1, 2]);
    assert_refused(sweep().set("a", [3]).trials(), &["\"a\"", "twice"]);
    assert_refused(sweep().set("b", [3, 3]).trials(), &["\"3\" twice"]);
    assert_refused(sweep().seeds([]).trials(), &["no values"]);
    assert_refused(sweep().seeds(0..).trials(), &["at most 10000"]);
    assert_refused(sweep().trials()?[0].get::<f64>("lr"), &["no key \"lr\""]);
    let folder = tempfile::tempdir().unwrap();
    descend(&mut Run::new("first").in_folder(&folder)?, Precision::FP32, 0.1, 1)?;
    assert!(folder.path().join("report.html").exists());
    assert_refused(Run::new("second").in_folder(&folder), &["already holds a run"]);
    assert_refused(sweep().in_folder(&folder).trials(), &["already holds a run"]);
    Ok(())
}

#[test]
fn a_report_counts_one_of_anything_in_the_singular() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let sweep = lab::compare([Precision::FP32]).watch(1).quiet().in_folder(&folder);
    sweep.run(|_, run| descend(run, Precision::FP32, 0.1, 1).map_or(Ok(()), |()| Err("stop")))?;
    let report = read_to_string(folder.path().join("report.html")).unwrap();
    for words in ["1 run from one seed", "failed after 1 step<", "update: 1 tensor<"] {
        assert!(report.contains(words), "{words}");
    }
    Ok(())
}
