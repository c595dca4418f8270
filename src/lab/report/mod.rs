//! `report.html`: one file with no script, which loads nothing. `maud` escapes all text.

mod curves;
mod tensors;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::comparison::figure;
use super::{Comparison, Finding, Outcome};

/// A comparison stops adding its runs' maps and histograms at this size.
const DETAIL_BYTES: usize = 2_500_000;

fn page(title: &str, lead: &str, body: Markup) -> Markup {
    html! {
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
    }
}

/// The error and the findings of a run, each after `prefix`.
fn troubles(run: &Outcome, prefix: &str) -> Markup {
    let card = |finding: &Finding| {
        html! {
            div.finding {
                h3 { (prefix) "step " (finding.step) ": " (finding.headline()) }
                p { (finding.evidence) }
                p { b { "Cure: " } (finding.cure) }
            }
        }
    };
    html! {
        @for finding in &run.findings { (card(finding)) }
        @if let Some(error) = &run.error {
            div.finding.failure { h3 { (prefix) "failed after " (run.steps) " steps" } p { (error) } }
        }
    }
}

fn findings(runs: &[&Outcome], cards: Markup) -> Markup {
    let unwatched = runs.iter().all(|run| run.map.columns.is_empty());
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

pub(super) fn of_run(run: &Outcome) -> Markup {
    let lead = format!(
        "{}{} steps, {} skipped · final loss {} · {:.2} ms a step · {:.2} MB at the peak",
        run.precision.map(|precision| format!("{precision} · ")).unwrap_or_default(),
        run.steps,
        run.skipped_steps,
        run.loss.map_or("none".into(), figure),
        run.step_ms,
        run.peak_bytes as f64 / 1e6
    );
    let body = html! {
        (findings(&[run], troubles(run, "")))
        h2 { "Over time" }
        (curves::of(&[run]))
        @if !run.readings.is_empty() {
            h2 { "Histograms" }
            (tensors::histograms(&run.readings))
            h2 { "Modules by steps" }
            (tensors::maps(&run.map))
        }
    };
    page(&run.name, &lead, body)
}

pub(super) fn of_comparison(all: &Comparison) -> Markup {
    // Of each variant, the first seed that had trouble stands for the rest.
    let has_trouble = |run: &&Outcome| run.error.is_some() || !run.findings.is_empty();
    let chosen =
        all.variants.iter().filter_map(|x| x.runs.iter().find(has_trouble).or(x.runs.first()));
    let runs: Vec<_> = chosen.collect();
    let cards = html! { @for run in &runs { (troubles(run, &format!("{}, ", run.name))) } };
    let (mut details, mut room) = (Vec::new(), DETAIL_BYTES);
    let (troubled, healthy): (Vec<&Outcome>, Vec<_>) =
        runs.iter().partition(|run| has_trouble(run));
    for run in troubled.into_iter().chain(healthy).filter(|run| !run.map.columns.is_empty()) {
        let detail = match room {
            // A run that finished before a resume has no readings in memory.
            _ if room == 0 || run.readings.is_empty() => {
                html! { p.note { "See this run's own report." } }
            }
            _ => html! { (tensors::histograms(&run.readings)) (tensors::maps(&run.map)) },
        };
        room = room.saturating_sub(detail.0.len());
        details.push(
            html! { details.run open[details.is_empty()] { summary { (run.name) } (detail) } },
        );
    }
    let (rows, seeds) = (all.cells(), all.seeds.len());
    let lead = match seeds {
        1 => format!("{} runs from one seed, so the spread between seeds is not known", runs.len()),
        _ => format!(
            "{} settings, {seeds} seeds each · the distance from FP32 is a mean, other figures are medians, and curves are of one seed",
            runs.len()
        ),
    };
    let body = html! {
        @if all.unfinished > 0 {
            p.note { "The sweep has not ended: " (all.unfinished) " more of its runs are to come." }
        }
        @if !runs.is_empty() { (findings(&runs, cards)) }
        h2 { "Results" }
        div.wide {
            table.results {
                tr { @for cell in &rows[0] { th { (cell) } } }
                @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
            }
        }
        h2 { "Over time" }
        (curves::of(&runs))
        @if !details.is_empty() {
            h2 { "Histograms, and modules by steps" }
            @for detail in details { (detail) }
        }
    };
    page(&all.title, &lead, body)
}
