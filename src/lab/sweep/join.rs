//! Making one comparison of the runs in several folders.

use std::collections::HashSet;
use std::path::Path;

use super::comparison::Variant;
use super::stored::{holds_run, read_runs_inside, read_sweep};
use super::{Comparison, MANIFEST, PRECISION, label};
use crate::lab::Outcome;
use crate::lab::run::finished;
use crate::lab::wording::printable;
use crate::{Error, Result};

impl Comparison {
    /// Reads finished runs and compares them. Each of the `folders` holds a run, a sweep, or the
    /// folders of some runs, and none of them is changed.
    ///
    /// Runs that differ only in their seeds become one [`Variant`]. A run is paired with an FP32
    /// run only if they differ in nothing but the recipe, and [`Comparison::notes`] says why one is
    /// not. A folder that is damaged, or whose run has not finished, is an error.
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # use halfstep::{Device, Parameter, Tensor};
    /// use halfstep::Precision;
    /// use halfstep::lab::{Comparison, Run};
    ///
    /// # let runs = tempfile::tempdir().unwrap();
    /// # let runs = runs.path();
    /// # let train = |precision, run: &mut Run| {
    /// #     halfstep::seed(1);
    /// #     let w = Parameter::new(&Tensor::randn(&[4, 4], Device::Cpu)?)?;
    /// #     let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1)).precision(precision);
    /// #     run.step(&w, &mut optimizer, |optimizer| {
    /// #         optimizer.backward(&optimizer.autocast(|| w.value().matmul(&w.value())?.sum(..))?)?;
    /// #         optimizer.step()
    /// #     })
    /// # };
    /// for (name, precision) in [("exact", Precision::FP32), ("half", Precision::BF16)] {
    ///     let mut run = Run::new(name).in_folder(runs.join(name))?;
    ///     train(precision, &mut run)?;
    ///     run.finish()?;
    /// }
    /// let both = Comparison::read([runs.join("exact"), runs.join("half")])?;
    /// assert!(both.variants[1].from_fp32.is_some());
    /// both.export(runs.join("both"))?;
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn read(folders: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        let folders = Vec::from_iter(folders);
        let mut found = Vec::new();
        let mut shown = Vec::new();
        for folder in folders.iter().map(AsRef::as_ref) {
            if !folder.metadata().map_err(|error| Error::file(folder, error))?.is_dir() {
                return Err(Error::file(
                    folder,
                    "it is a file; name the folder of a run or a sweep",
                ));
            } else if holds_run(folder) {
                found.push(Variant::new(&[], &[finished::read(folder)?]));
            } else if folder.join(MANIFEST).exists() {
                let sweep = read_sweep(folder)?;
                if folders.len() == 1 {
                    return Ok(sweep);
                }
                shown.extend(sweep.shown);
                found.extend(sweep.variants);
            } else {
                let inside = read_runs_inside(folder)?;
                if inside.is_empty() {
                    let reason = "it holds no run of train, compare, sweep or a script";
                    return Err(Error::file(folder, reason));
                }
                found.extend(inside);
            }
        }
        if found.is_empty() {
            return Err(Error::Setting("a comparison needs the folder of at least one run".into()));
        }
        let mut seen = HashSet::new();
        shown.retain(|metric| seen.insert(metric.clone()));
        let mut notes = Vec::new();
        let groups = merge_seeds(found, &mut notes);
        Ok(Self::of_variants(name_apart(groups), shown, notes))
    }
}

fn place(run: &Outcome) -> String {
    run.folder.as_ref().map_or(run.name.clone(), |folder| folder.display().to_string())
}

/// Merges the variants that differ only in their seeds. A run that repeats another to the bit, as
/// the FP32 runs of two comparisons do, is left out, so that it does not count as a second seed.
fn merge_seeds(found: Vec<Variant>, notes: &mut Vec<String>) -> Vec<Variant> {
    let bits = |run: &Outcome| {
        let losses = run.spans("loss").iter().map(|span| span.mean).chain(run.loss);
        Vec::from_iter(losses.map(f64::to_bits))
    };
    let is_alike = |a: &Outcome, b: &Outcome| a.setup.distinctions(&b.setup).is_empty();
    let same_seed = |a: &Outcome, b: &Outcome| a.setup.seed() == b.setup.seed();
    let mut groups = Vec::<Variant>::new();
    for mut variant in found {
        variant.runs.retain(|run| {
            let mut earlier = groups.iter().flat_map(|group| &group.runs);
            let same =
                earlier.find(|x| same_seed(x, run) && is_alike(x, run) && bits(x) == bits(run));
            let note = |x| format!("{} repeats {}, and counts once.", place(run), place(x));
            notes.extend(same.map(|x| printable(&note(x))));
            same.is_none()
        });
        let Some(first) = variant.runs.first() else { continue };
        let fits = |group: &&mut Variant| {
            let is_new_seed = |x: &Outcome| !variant.runs.iter().any(|run| same_seed(x, run));
            group.runs.iter().all(|x| is_alike(x, first) && is_new_seed(x))
        };
        match groups.iter_mut().find(fits) {
            Some(group) => group.runs.extend(variant.runs),
            None => groups.push(variant),
        }
    }
    groups
}

/// Names each group by its recipe and its sweep's keys. Groups that would share a name get more
/// of their settings in it, and as a last resort their folders.
fn name_apart(mut groups: Vec<Variant>) -> Vec<Variant> {
    for group in &mut groups {
        group.runs.sort_by_key(|run| run.setup.seed());
        let recipe = group.runs[0].setup.get(PRECISION).map(String::from);
        if !group.settings.iter().any(|(key, _)| key == PRECISION) {
            group.settings.splice(0..0, recipe.map(|recipe| (PRECISION.into(), recipe)));
        }
    }
    for i in 0..groups.len() {
        let shares_name = |all: &[Variant], j: usize| all[i].settings == all[j].settings;
        while let Some(other) = (i + 1..groups.len()).find(|&j| shares_name(&groups, j)) {
            let [a, b] = [i, other].map(|j| &groups[j].runs[0].setup);
            let is_new = |key: &&str| groups[i].settings.iter().all(|(known, _)| known != key);
            let mut keys = a.distinctions(b).into_iter().filter(is_new);
            let key = keys.find(|&key| a.get(key) != b.get(key)).map(String::from);
            for j in Vec::from_iter((i..groups.len()).filter(|&j| shares_name(&groups, j))) {
                let run = &groups[j].runs[0];
                let setting = match &key {
                    Some(key) => (key.clone(), run.setup.get(key).unwrap_or("none").into()),
                    // Runs that failed before their first step may have no folder.
                    None if place(&groups[i].runs[0]) == place(&groups[other].runs[0]) => {
                        ("run".into(), (j + 1).to_string())
                    }
                    None => ("run".into(), place(run)),
                };
                groups[j].settings.push(setting);
            }
        }
    }
    let has_seeds = groups.iter().any(|group| group.runs.len() > 1);
    if groups.len() > 1 || has_seeds {
        for Variant { settings, runs, .. } in &mut groups {
            for run in runs {
                let seed = run.setup.seed().filter(|_| has_seeds).map(|x| format!(", seed {x}"));
                run.name = label(settings) + &seed.unwrap_or_default();
            }
        }
    }
    groups.iter().map(|group| Variant::new(&group.settings, &group.runs)).collect()
}
