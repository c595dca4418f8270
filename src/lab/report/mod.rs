//! Writing `report.html`, which is one file that has no script and loads nothing. `maud` escapes
//! all text.

mod curves;
mod tensors;

use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::wording::figure;
use super::{Comparison, Outcome};
use crate::base::words::plural;
use crate::{Result, disk};

/// A comparison stops adding its runs' heatmaps and histograms once they take this many bytes.
const DETAIL_BYTES: usize = 2_500_000;

fn write_page(file: &Path, title: &str, lead: &str, body: Markup) -> Result<()> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                p.lead { (lead) }
                (body)
                footer { "halfstep " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    disk::write(file, page.into_string())
}

/// Makes a card for each finding of a run, and one for its error. Each heading starts with `prefix`.
fn cards(run: &Outcome, prefix: &str) -> Markup {
    html! {
        @for finding in &run.findings {
            div.finding {
                h3 { (prefix) "step " (finding.step) ": " (finding.headline()) }
                p { (finding.evidence) }
                p { b { "Cure: " } (finding.cure) }
            }
        }
        @if let Some(error) = &run.error {
            div.finding.failure {
                h3 { (prefix) "failed after " (plural(run.steps as usize, "step")) }
                p { (error) }
            }
        }
    }
}

fn findings(runs: &[&Outcome], cards: Markup) -> Markup {
    let unwatched = runs.iter().all(|run| run.heatmap.columns.is_empty());
    html! {
        h2 { "Findings" }
        @if cards.0.is_empty() { div.finding.healthy { p { "None." } } } @else { (cards) }
        @if unwatched {
            p.note {
                "No step was watched, so underflow, lost updates and growing logits were not looked "
                "for. Add --watch 100, or Run::watch."
            }
        }
    }
}

/// Makes a section with the histograms and heatmaps of each run, of which the first is unfolded.
fn details(runs: &[&Outcome]) -> Markup {
    let mut all = String::new();
    for run in runs {
        let section = html! {
            details.run open[all.is_empty()] {
                summary { (run.name) }
                // A run that finished before a resume has no readings in memory.
                @if all.len() >= DETAIL_BYTES || run.readings.is_empty() {
                    p.note { "See this run's own report." }
                } @else {
                    (tensors::histograms(&run.readings))
                    (tensors::heatmaps(&run.heatmap))
                }
            }
        };
        all += &section.0;
    }
    PreEscaped(all)
}

impl Outcome {
    /// Writes the run's report as one HTML file. A run with a folder has already written it there.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        let lead = format!(
            "{}{}, {} skipped · final loss {} · {:.2} ms per step · peak memory {:.2} MB",
            self.precision.map(|precision| format!("{precision} · ")).unwrap_or_default(),
            plural(self.steps as usize, "step"),
            self.skipped_steps,
            self.loss.map_or("none".into(), figure),
            self.step_ms,
            self.peak_bytes as f64 / 1e6
        );
        let body = html! {
            (findings(&[self], cards(self, "")))
            h2 { "Over time" }
            (curves::charts(&[self]))
            @if !self.readings.is_empty() {
                h2 { "Histograms" }
                (tensors::histograms(&self.readings))
                h2 { "Modules by steps" }
                (tensors::heatmaps(&self.heatmap))
            }
        };
        write_page(file.as_ref(), &self.name, &lead, body)
    }
}

impl Comparison {
    /// Writes the sweep's report as one HTML file. A sweep with a folder has already written it there.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        // Each variant is shown by its first seed that had a finding or an error, or else by its
        // first seed.
        let has_trouble = |run: &&Outcome| run.error.is_some() || !run.findings.is_empty();
        let chosen =
            self.variants.iter().filter_map(|x| x.runs.iter().find(has_trouble).or(x.runs.first()));
        let runs: Vec<_> = chosen.collect();
        let all_cards = html! { @for run in &runs { (cards(run, &format!("{}, ", run.name))) } };
        let mut watched = runs.clone();
        watched.retain(|run| !run.heatmap.columns.is_empty());
        watched.sort_by_key(|run| !has_trouble(run));
        let rows = self.cells();
        let lead = match self.seeds.len() {
            1 => {
                plural(runs.len(), "run")
                    + " from one seed, so the spread between seeds is not known"
            }
            seeds => format!(
                "{}, {seeds} seeds each · the distance from FP32 is a mean, other figures are medians, \
                 and each curve shows one seed",
                plural(runs.len(), "setting")
            ),
        };
        let body = html! {
            @if self.unfinished > 0 {
                p.note {
                    "The sweep has not ended. It has yet to finish " (self.unfinished)
                    " more of its runs."
                }
            }
            @if !runs.is_empty() { (findings(&runs, all_cards)) }
            h2 { "Results" }
            div.wide {
                table.results {
                    tr { @for cell in &rows[0] { th { (cell) } } }
                    @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
                }
            }
            h2 { "Over time" }
            (curves::charts(&runs))
            @if !watched.is_empty() {
                h2 { "Histograms, and modules by steps" }
                (details(&watched))
            }
        };
        write_page(file.as_ref(), &self.title, &lead, body)
    }
}
