//! Writing `report.html`, which is one file that has no script and loads nothing. `maud` escapes
//! all text.

mod csv;
mod export;
mod figures;
mod plot;
mod setup;
mod tensors;
mod tensors_svg;

use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::wording::figure;
use super::{Comparison, Outcome};
use crate::base::words::plural;
use crate::{Result, disk};
use figures::Figures;

/// A comparison stops adding its runs' heatmaps and histograms once they take this many bytes.
const DETAIL_BYTES: usize = 2_500_000;
/// A comparison shows this many findings, and folds the rest so that they do not bury its results.
const MOST_CARDS: usize = 4;

fn page(title: &str, lead: &str, body: Markup) -> String {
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
    page.into_string()
}

/// Makes a card for each finding of a run, and one for its error. Each heading starts with `prefix`.
fn cards(run: &Outcome, prefix: &str) -> Vec<Markup> {
    let findings = run.findings.iter().map(|finding| {
        html! {
            div.finding {
                h3 { (prefix) "step " (finding.step) ": " (finding.headline()) }
                p { (finding.evidence) }
                p { b { "Cure: " } (finding.cure) }
            }
        }
    });
    let failure = run.error.iter().map(|error| {
        html! {
            div.finding.failure {
                h3 { (prefix) "failed after " (plural(run.steps as usize, "step")) }
                p { (error) }
            }
        }
    });
    findings.chain(failure).collect()
}

/// Lists the `cards` of some runs, and folds all but the first `unfolded`.
fn findings(runs: &[&Outcome], cards: &[Markup], unfolded: usize) -> Markup {
    let unwatched = runs.iter().all(|run| run.heatmap.columns.is_empty() && run.tensors.is_empty());
    html! {
        h2 { "Findings" }
        @if cards.is_empty() { div.finding.healthy { p { "None." } } }
        @for card in cards.iter().take(unfolded) { (card) }
        @if cards.len() > unfolded {
            details {
                summary { (plural(cards.len() - unfolded, "more finding")) }
                @for card in &cards[unfolded..] { (card) }
            }
        }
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
                @if all.len() >= DETAIL_BYTES || run.tensors.is_empty() {
                    p.note { "See this run's own report." }
                } @else {
                    (tensors::histograms(&run.tensors))
                    (tensors::heatmaps(&run.heatmap))
                }
            }
        };
        all += &section.0;
    }
    PreEscaped(all)
}

fn has_trouble(run: &Outcome) -> bool {
    run.error.is_some() || !run.findings.is_empty()
}

/// Chooses the run that stands for each variant, which is its first seed that had a finding or an
/// error, or else its first seed.
fn shown_runs(Comparison { variants, .. }: &Comparison) -> Vec<&Outcome> {
    let all = variants.iter().map(|variant| &variant.runs);
    all.filter_map(|runs| runs.iter().find(|run| has_trouble(run)).or(runs.first())).collect()
}

const SIMULATED: &str = "A simulated recipe rounds as the real one does, but multiplies in a wider \
    format, so its time and memory say nothing about hardware that has it.";

impl Outcome {
    /// Writes the run's report as one HTML file. A run with a folder has already written it there.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        disk::write(file, self.page())
    }

    fn page(&self) -> String {
        let how = if self.simulated { "simulated" } else { "native" };
        let recipe = self.precision.map(|x| x.to_string());
        let recipe = recipe.as_deref().or(self.setup.get("precision"));
        let lead = format!(
            "{}{}, {} skipped · final loss {} · {:.2} ms per step · peak memory {:.2} MB",
            recipe.map(|recipe| format!("{recipe}, {how} · ")).unwrap_or_default(),
            plural(self.steps as usize, "step"),
            self.skipped_steps,
            self.loss.map_or("none".into(), figure),
            self.step_ms,
            self.peak_bytes as f64 / 1e6
        );
        let body = html! {
            @if self.simulated { p.note { (SIMULATED) } }
            (findings(&[self], &cards(self, ""), usize::MAX))
            (setup::section(&[self]))
            h2 { "Over time" }
            p.note {
                "Red lines mark findings, and gray ticks mark skipped steps. Values that are not "
                "finite are left out."
            }
            (Figures::metrics(&[self], &[]).to_html())
            @if !self.tensors.is_empty() {
                h2 { "Histograms" }
                (tensors::histograms(&self.tensors))
            }
            @if !self.heatmap.columns.is_empty() {
                h2 { "Modules by steps" }
                (tensors::heatmaps(&self.heatmap))
            }
        };
        page(&self.name, &lead, body)
    }
}

impl Comparison {
    /// Writes the sweep's report as one HTML file. A sweep with a folder has already written it there.
    pub fn write_report(&self, file: impl AsRef<Path>) -> Result<()> {
        disk::write(file, self.page())
    }

    fn lead(&self) -> String {
        let counts = || self.variants.iter().map(|variant| variant.runs.len());
        let settings = plural(self.variants.len(), "setting");
        let seeds = match [counts().min(), counts().max()].map(|count| count.unwrap_or(1)) {
            [_, 1] => {
                let runs = plural(self.variants.len(), "run");
                let seed = if self.seeds.len() > 1 { "one seed each" } else { "one seed" };
                return format!("{runs} from {seed}, so the spread between seeds is not known");
            }
            [fewest, most] if fewest == most => most.to_string(),
            [fewest, most] => format!("{fewest} to {most}"),
        };
        format!(
            "{settings}, {seeds} seeds each · the distance from FP32 is a mean, and other figures \
             are medians"
        )
    }

    fn results(&self) -> Markup {
        let rows = self.cells();
        let any_simulated = self.variants.iter().any(|variant| variant.simulated);
        html! {
            h2 { "Results" }
            div.wide {
                table.results {
                    tr { @for cell in &rows[0] { th { (cell) } } }
                    @for row in &rows[1..] {
                        tr {
                            // A long name wraps between its parts.
                            td { @for part in row[0].split_inclusive(['+', ',']) { span { (part) } } }
                            @for cell in &row[1..] { td { (cell) } }
                        }
                    }
                }
            }
            p.note { @if any_simulated { (SIMULATED) } @else { "Every recipe ran in its native formats." } }
            @for note in &self.notes { p.caution { (note) } }
        }
    }

    fn page(&self) -> String {
        let runs = shown_runs(self);
        let every_run = Vec::from_iter(self.variants.iter().flat_map(|variant| &variant.runs));
        let cards = runs.iter().flat_map(|run| cards(run, &format!("{}, ", run.name)));
        let mut watched = runs.clone();
        watched.retain(|run| !run.heatmap.columns.is_empty() || !run.tensors.is_empty());
        watched.sort_by_key(|run| !has_trouble(run));
        let is_paired = self.variants.iter().any(|variant| !variant.paired.curves[0].is_empty());
        let body = html! {
            @if self.unfinished > 0 {
                p.note {
                    "The sweep has not ended. It has yet to finish " (self.unfinished)
                    " more of its runs."
                }
            }
            @if !runs.is_empty() { (findings(&runs, &Vec::from_iter(cards), MOST_CARDS)) }
            (self.results())
            (setup::section(&every_run))
            @if is_paired {
                h2 { "Difference from FP32" }
                p.note {
                    "Each run is held against the FP32 run of its own seed. A line is the mean over "
                    "the seeds, a band goes from the least to the greatest, and a dot is one seed."
                }
                (Figures::differences(&self.variants).to_html())
            }
            h2 { "Metrics" }
            p.note { "Each curve shows one seed. Values that are not finite are left out." }
            (Figures::metrics(&runs, &self.variants).to_html())
            @if !watched.is_empty() {
                h2 { "Histograms, and modules by steps" }
                (details(&watched))
            }
        };
        page(&self.title, &self.lead(), body)
    }
}
