//! The histograms and the heatmaps of a watched run as stand-alone SVG files. On a page they are
//! tables, which can fold and fit its width.

use maud::{Markup, html};

use super::figures::svg_file;
use super::tensors::{PHASES, SHADES, axis, bars, drawn_modules, drawn_tensors, shade, ticks};
use crate::lab::Outcome;
use crate::lab::numerics::heatmap::{Heatmap, LAYERS};
use crate::lab::run::tensor_row::TensorRow;
use crate::lab::wording::{elided, percent};

const WIDTH: u32 = 1000;
/// The labels of the rows lie left of this, and the drawing lies right of it.
const LEFT: f32 = 480.0;
const DRAWING: f32 = 500.0;
const ROW: u32 = 22;

fn label(row: u32, text: &str) -> Markup {
    html! { text x="8" y=(row * ROW + 16) { (elided(text, 72)) } }
}

fn histograms(rows: &[&TensorRow]) -> Markup {
    let axis = axis(rows);
    let place = |exponent: i32| LEFT + DRAWING * (exponent - axis.start) as f32 / axis.len() as f32;
    html! {
        @for exponent in ticks(&axis) {
            text x=(place(exponent)) y="16" text-anchor="middle" {
                "2" tspan dy="-5" font-size="9" { (exponent) }
            }
        }
        @for (row, x) in (1..).zip(rows) {
            (label(row, &format!("{}: {} in {}", x.module, x.label(), x.format)))
            svg x=(LEFT) y=(row * ROW) width=(DRAWING) height=(ROW - 1) preserveAspectRatio="none"
                viewBox=(format!("{} 0 {} 21", axis.start, axis.len())) { (bars(x, &axis)) }
        }
    }
}

fn heatmap(Heatmap { modules, columns, .. }: &Heatmap, layer: usize, rows: &[usize]) -> Markup {
    let width = DRAWING / columns.len() as f32;
    let place = |column: usize| LEFT + width * column as f32;
    let end = rows.len() as u32;
    html! {
        @for (row, &module) in (0..).zip(rows) {
            (label(row, &modules[module]))
            @for (i, column) in columns.iter().enumerate() {
                @if let Some(share) = column.cells.get(module).and_then(|cells| cells[layer]) {
                    rect x=(place(i)) y=(row * ROW) width=(width - 1.0) height=(ROW - 1) fill=(shade(share)) {}
                }
            }
        }
        (label(end, "step"))
        @for (i, column) in columns.iter().enumerate().step_by(columns.len().div_ceil(6)) {
            text x=(place(i)) y=(end * ROW + 16) { (column.steps[0]) }
        }
        (label(end + 1, "at least"))
        @for (i, (from, color)) in SHADES.into_iter().enumerate() {
            @let x = LEFT + 70.0 * i as f32;
            rect x=(x) y=((end + 1) * ROW + 4) width="16" height="16" fill=(color) {}
            text x=(x + 20.0) y=((end + 1) * ROW + 16) { (percent(from.into())) }
        }
    }
}

/// Returns the stem and the contents of each file. In a comparison, both get the run's `name`.
pub fn of(run: &Outcome, name: Option<&str>) -> Vec<(String, String)> {
    let file = |stem: String, title: String, rows: usize, body| {
        let stem = name.map_or(stem.clone(), |name| format!("{stem}-{name}"));
        let title = name.map_or(title.clone(), |name| format!("{title}: {name}"));
        (stem, svg_file(&title, WIDTH, (rows as u32 + 2) * ROW + 6, body))
    };
    let mut files = Vec::new();
    for phase in PHASES {
        let rows = drawn_tensors(&run.tensors, phase);
        if let Some(first) = rows.first() {
            let title = format!("Magnitudes before rounding at step {}, {phase}", first.step);
            files.push(file(format!("histograms-{phase}"), title, rows.len(), histograms(&rows)));
        }
    }
    for (layer, title) in LAYERS.into_iter().enumerate() {
        let (rows, _) = drawn_modules(&run.heatmap, layer);
        if !rows.is_empty() {
            let stem = format!("heatmap-{}", title.to_lowercase());
            files.push(file(stem, title.into(), rows.len(), heatmap(&run.heatmap, layer, &rows)));
        }
    }
    files
}
