//! Saving a report together with its figures as SVG and its numbers as CSV.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use super::figures::Figures;
use super::{csv, shown_runs, tensors_svg};
use crate::lab::run::files::REPORT;
use crate::lab::wording::file_name;
use crate::lab::{Comparison, Outcome};
use crate::{Error, Result, disk};

const FIGURES: &str = "figures";

/// The name and the contents of a file.
type File = (String, String);

fn charts(figures: Figures) -> impl Iterator<Item = File> {
    figures.all.into_iter().map(|figure| (figure.name.clone(), figure.to_svg_file()))
}

/// Writes the page, the `tables` and the `figures`, unless any of their names is taken.
fn write(
    folder: &Path,
    page: String,
    tables: Vec<File>,
    figures: impl Iterator<Item = File>,
) -> Result<()> {
    if !disk::is_writable() {
        return Ok(());
    }
    let mut taken = HashSet::from([String::new()]);
    let figures = figures.map(|(name, svg)| {
        (format!("{FIGURES}/{}.svg", file_name(name.trim_start_matches('.'), &mut taken)), svg)
    });
    let files: Vec<_> = [(REPORT.into(), page)].into_iter().chain(tables).chain(figures).collect();
    if let Some((name, _)) = files.iter().find(|x| folder.join(&x.0).symlink_metadata().is_ok()) {
        return Err(Error::file(folder, format!("it already holds {name}; choose another folder")));
    }
    let figures = folder.join(FIGURES);
    fs::create_dir_all(&figures).map_err(|error| Error::file(&figures, error))?;
    files.iter().try_for_each(|(name, contents)| disk::write(folder.join(name), contents))
}

impl Outcome {
    /// Writes `report.html` in `folder`, with its numbers as CSV files and its figures as SVG files
    /// in `figures/`. If any of those files exists, it fails and writes none.
    pub fn export(&self, folder: impl AsRef<Path>) -> Result<()> {
        let tables = csv::of_runs([(&*self.name, self, None)]);
        let figures = charts(Figures::metrics(&[self], &[])).chain(tensors_svg::of(self, None));
        write(folder.as_ref(), self.page(), tables, figures)
    }
}

impl Comparison {
    /// Writes `report.html` in `folder`, with its numbers as CSV files and its figures as SVG files
    /// in `figures/`. If any of those files exists, it fails and writes none.
    pub fn export(&self, folder: impl AsRef<Path>) -> Result<()> {
        let runs = shown_runs(self);
        let figures = charts(Figures::differences(&self.variants))
            .chain(charts(Figures::metrics(&runs, &self.variants)))
            .chain(runs.iter().flat_map(|run| tensors_svg::of(run, Some(&run.name))));
        write(folder.as_ref(), self.page(), csv::of_comparison(self), figures)
    }
}
