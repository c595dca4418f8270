//! What a report states and plots, its SVG and CSV files, and reading runs back to join them.

use std::fs::{self, read_to_string};
use std::path::{Path, PathBuf};

use halfstep::lab::{self, Comparison, Outcome, Run, Sweep};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Error, Precision};

use super::*;

/// Fits a linear layer to the identity.
fn fit(run: &mut Run, recipe: Precision, steps: u64) -> Result<()> {
    let model = Linear::new(4, 4, Device::Cpu)?;
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.02)).precision(recipe);
    for _ in 0..steps {
        let x = Tensor::randn(&[8, 4], Device::Cpu)?;
        run.step(&model, &mut optimizer, |optimizer| {
            let loss = optimizer.autocast(|| halfstep::ops::mse_loss(&model.forward(&x)?, &x))?;
            optimizer.backward(&loss)?;
            optimizer.step()
        })?;
    }
    Ok(())
}

/// Stores a run of its own in `folder`.
fn stored(folder: PathBuf, recipe: &str, seed: u64, data: &str, steps: u64) -> Result<PathBuf> {
    let mut run = Run::new("alone").in_folder(&folder)?;
    run.describe("data", data)?;
    halfstep::seed(seed);
    fit(&mut run, recipe.parse()?, steps)?;
    run.finish().map(|_| folder)
}

fn text(folder: &Path, name: &str) -> String {
    read_to_string(folder.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// Returns the numbers in the records of a CSV file that begin with `start`, after that start.
fn numbers(folder: &Path, name: &str, start: &str) -> Vec<Vec<f64>> {
    let cells = |rest: &str| rest.split(',').map(|cell| cell.parse().unwrap()).collect();
    text(folder, name).lines().filter_map(|line| line.strip_prefix(start)).map(cells).collect()
}

#[test]
fn the_band_spans_each_seeds_difference_from_its_own_fp32_run() -> Result<()> {
    // The longer run's curves are averaged in memory, and again for the plot.
    for (steps, width) in [(20, 1), (2500, 32)] {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let sweep = lab::compare([Precision::FP8, Precision::FP32]).seeds(1..=3).quiet();
        let table =
            sweep.in_folder(folder).run(|trial, run| fit(run, trial.precision()?, steps))?;
        table.export(folder.join("out"))?;

        let losses = |recipe: &str, seed: u64| -> Vec<f64> {
            let lines = text(folder, &format!("{recipe}/seed-{seed}/metrics.jsonl"));
            let loss =
                |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["loss"].as_f64();
            lines.lines().filter_map(loss).collect()
        };
        let pairs = [1, 2, 3].map(|seed| [losses("fp8", seed), losses("fp32", seed)]);
        let points = numbers(folder, "out/differences.csv", "\"fp8\",\"loss\",");
        assert_eq!(points.len() as u64, steps.div_ceil(width));
        for (i, point) in points.iter().enumerate() {
            let group = i * width as usize..point[0] as usize;
            let mut each = pairs.each_ref().map(|[own, exact]| {
                group.clone().map(|step| own[step] - exact[step]).sum::<f64>() / group.len() as f64
            });
            each.sort_by(f64::total_cmp);
            let want = [3.0, each.iter().sum::<f64>() / 3.0, each[0], each[2]];
            approx::assert_abs_diff_eq!(point[1..], want[..], epsilon = 1e-12);
        }
        let figure = text(folder, "out/figures/loss-from-fp32.svg");
        assert!(figure.contains("<polygon") && figure.contains("Loss of fp8 minus FP32"));
    }
    Ok(())
}

#[test]
fn a_report_states_the_setup_and_what_was_simulated_and_has_no_flat_panel() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let sweep =
        lab::compare([Precision::BF16, Precision::FP8]).seeds([7]).quiet().in_folder(folder);
    let table = sweep.run(|trial, run| {
        run.describe("data", "white noise")?;
        run.describe("augmentations", ["flip", "crop"])?;
        fit(run, trial.precision()?, 5)
    })?;
    assert_eq!(Vec::from_iter(table.variants.iter().map(|x| x.simulated)), [false, true]);
    assert!(text(folder, "bf16/report.html").contains("bf16, native"));
    assert!(text(folder, "fp8/report.html").contains("fp8, simulated"));
    for page in ["report.html", "fp8/report.html"].map(|name| text(folder, name)) {
        for (name, value) in [
            ("parameters", "20"),
            ("data", "white noise"),
            ("augmentations", "flip, crop"),
            ("optimizer", "SGD (momentum 0)"),
            ("lr", "0.02"),
            ("seed", "7"),
            ("steps", "5"),
        ] {
            assert!(page.contains(&format!(">{name}</span> <span class=\"\">{value}<")), "{name}");
        }
        assert!(page.contains("<figcaption>Loss<") && page.contains("Learning rate (0.02)"));
        assert!(!page.contains("<figcaption>Learning") && !page.contains("<figcaption>Loss scale"));
    }
    Ok(())
}

#[test]
fn a_sweep_that_is_read_back_draws_the_report_that_it_wrote() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let sweep = Sweep::new("Mine").set("precision", ["e4m3", "fp32"]).set("fails", [0, 3, 99]);
    let sweep = sweep.seeds([4, 2]).show("flushed").watch(2).quiet().in_folder(folder);
    sweep.run(|trial, run| {
        let fails_after: u64 = trial.get("fails")?;
        fit(run, trial.precision()?, fails_after.min(6))?;
        if fails_after < 6 { Err(Error::op("fit", "the disk is full")) } else { Ok(()) }
    })?;
    Comparison::read([folder])?.export(folder.join("again"))?;
    assert!(text(folder, "again/report.html") == text(folder, "report.html"));

    let one = folder.join("precision=e4m3,fails=99/seed-2");
    let read = Comparison::read([&one])?;
    read.variants[0].runs[0].export(folder.join("one"))?;
    assert!(text(folder, "one/report.html") == text(&one, "report.html"));
    assert!(text(folder, "one/figures/histograms-backward.svg").contains("weight gradient"));
    assert!(text(folder, "one/modules.csv").contains("\"Flushed to zero\",\"weight\",1,1,"));
    Ok(())
}

#[test]
fn joined_runs_are_paired_by_seed_and_only_if_nothing_but_the_recipe_differs() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let runs = [
        ("fp32", 2, "a", 5),
        ("fp32", 1, "a", 5),
        ("bf16", 1, "a", 5),
        ("bf16", 2, "a", 5),
        ("bf16", 3, "a", 5),
        ("fp32", 1, "a", 5),
        ("fp8", 1, "b", 5),
        ("fp8", 1, "a", 6),
    ];
    let mut folders = Vec::new();
    for (i, (recipe, seed, data, steps)) in runs.into_iter().enumerate() {
        folders.push(stored(folder.path().join(i.to_string()), recipe, seed, data, steps)?);
    }
    let table = Comparison::read(&folders)?;
    let [exact, half, other_data, longer] = &table.variants[..] else { panic!("{table}") };
    assert_eq!([exact.runs.len(), half.runs.len()], [2, 3]);
    assert_eq!([&other_data.name, &longer.name], ["precision=fp8,data=b", "precision=fp8,data=a"]);
    let alone =
        |i: usize| Ok::<_, Error>(Comparison::read([&folders[i]])?.variants[0].loss.unwrap());
    let mean = f64::midpoint(alone(2)? - alone(1)?, alone(3)? - alone(0)?);
    approx::assert_abs_diff_eq!(half.from_fp32.unwrap(), mean, epsilon = 1e-15);
    assert_eq!([other_data.from_fp32, longer.from_fp32], [None; 2]);

    table.write_report(folder.path().join("joined.html"))?;
    let page = text(folder.path(), "joined.html");
    assert_eq!(table.notes.len(), 4, "{:?}", table.notes);
    for words in ["counts once", "seed (3 against 1)", "data (b against a)", "steps (6 against 5)"]
    {
        assert!(page.contains(words), "{words} is not in {:?}", table.notes);
    }
    Ok(())
}

#[test]
fn runs_that_began_at_other_places_in_the_random_stream_are_not_paired() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for recipe in [Precision::FP32, Precision::BF16] {
        fit(&mut Run::new("").in_folder(folder.path().join(recipe.to_string()))?, recipe, 2)?;
    }
    let table = Comparison::read([&folder])?;
    assert!(
        table.variants[0].from_fp32.is_none() && table.notes[0].contains("draws_before_step_1")
    );
    Ok(())
}

#[test]
fn a_damaged_or_unfinished_folder_is_named_in_the_error() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let cut = |text: String| text[..text.len() / 2 + 1].to_owned();
    let without_line_2 =
        |text: String| text.replace(text.split_inclusive('\n').nth(1).unwrap(), "");
    let shorter = |text: String| text.split_inclusive('\n').take(2).collect();
    let longer = |text: String| text + "{\"step\":4}\n";
    type Damage = fn(String) -> String;
    let damages: [(&str, Damage, &str); 7] = [
        ("metrics.jsonl", cut, "line 2 is damaged"),
        ("metrics.jsonl", without_line_2, "step 3 after step 1"),
        ("metrics.jsonl", shorter, "only 2 of the run's 3 steps"),
        ("metrics.jsonl", longer, "has not finished"),
        ("outcome.json", cut, "outcome.json: the file is damaged"),
        ("outcome.json", |_| "{}".into(), "outcome.json: it is damaged"),
        ("outcome.json", |text| text.replace("finished", "stopped"), "stopped after step 3"),
    ];
    for (i, (file, damage, words)) in damages.into_iter().enumerate() {
        let name = format!("run-{i}");
        let run = stored(folder.path().join(&name), "fp32", 1, "a", 3)?;
        fs::write(run.join(file), damage(text(&run, file))).unwrap();
        assert_refused(Comparison::read([run]), &[&name, words]);
    }

    let sweep = lab::compare([Precision::FP32, Precision::BF16]).quiet();
    sweep.clone().in_folder(folder.path().join("cut")).run(|trial, run| {
        if trial.precision()? == Precision::BF16 {
            run.stop();
        }
        fit(run, trial.precision()?, 2)
    })?;
    assert_refused(Comparison::read([folder.path().join("cut")]), &["cut", "lacks 1 run"]);
    sweep.in_folder(folder.path().join("all")).run(|trial, run| fit(run, trial.precision()?, 2))?;
    fs::remove_dir_all(folder.path().join("all/bf16")).unwrap();
    assert_refused(Comparison::read([folder.path().join("all")]), &["bf16", "missing"]);
    assert_refused(Comparison::read([""; 0]), &["at least one run"]);
    Ok(())
}

#[test]
fn exported_names_stay_text_and_no_file_is_replaced() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let name = "=HYPERLINK(\"x\",1)</text><script>\x1b\n";
    let mut run = Run::new(name);
    run.describe(name, " @sum")?;
    run.describe("shift", -1.5)?;
    for value in [1.0, 2.0] {
        fit(&mut run, Precision::FP32, 1)?;
        run.log(name, value).and(run.log("../../up", value))?;
    }
    let outcome: Outcome = run.finish()?;
    outcome.export(&out)?;

    let cell = "\"'=HYPERLINK(\"\"x\"\",1)</text><script>\u{fffd}\u{fffd}\"";
    let settings = text(&out, "settings.csv");
    assert!(settings.contains(&format!("{cell},0,{cell},\"' @sum\"\n")), "{settings}");
    assert!(settings.contains("\"shift\",\"-1.5\"\n"));
    assert_eq!(numbers(&out, "curves.csv", &format!("{cell},0,{cell},")), [[1.0; 2], [2.0; 2]]);
    let figures = out.join("figures").read_dir().unwrap();
    let figures = Vec::from_iter(figures.map(|x| read_to_string(x.unwrap().path()).unwrap()));
    assert!(figures.iter().all(|svg| !svg.contains("<script") && !svg.contains('\x1b')));
    for title in ["&lt;script&gt;", "../../up"] {
        assert!(figures.iter().any(|svg| svg.contains(title)), "{title}");
    }

    let theirs = folder.path().join("theirs");
    fs::create_dir(&theirs).and_then(|()| fs::write(theirs.join("curves.csv"), "mine")).unwrap();
    assert_refused(outcome.export(&theirs), &["theirs", "already holds curves.csv"]);
    assert_eq!((theirs.read_dir().unwrap().count(), &*text(&theirs, "curves.csv")), (1, "mine"));
    Ok(())
}
