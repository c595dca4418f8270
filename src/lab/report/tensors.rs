//! The watcher's part of a report: each tensor's histogram against the range of its format, and
//! heatmaps of modules by steps.

use std::ops::Range;

use maud::{Markup, html};

use crate::base::words::plural;
use crate::lab::numerics::heatmap::{Heatmap, LAYERS};
use crate::lab::run::tensor_row::TensorRow;
use crate::lab::wording::{percent, significant};

/// If a model has more tensors or modules than this, only the worst are drawn.
const MOST_TENSORS: usize = 500;
const MOST_MODULES: usize = 150;
/// The share at which each shade of a heatmap begins, and its color.
pub const SHADES: [(f32, &str); 7] = [
    (0.0, "#eef2f5"),
    (0.003, "#fff3c4"),
    (0.01, "#fedc8c"),
    (0.03, "#fdb462"),
    (0.1, "#f47f3f"),
    (0.3, "#d7401f"),
    (0.6, "#8f0a12"),
];
/// The colors of the zones in which a format flushes or overflows, and in which it is subnormal.
const RED: &str = "#f7cfcf";
const AMBER: &str = "#fdebc2";
pub const PHASES: [&str; 3] = ["forward", "backward", "update"];

/// Returns the `most` items with the greatest `harm`, in their original order.
fn worst<T>(items: impl Iterator<Item = T>, most: usize, harm: impl Fn(&T) -> f64) -> Vec<T> {
    let mut items: Vec<_> = items.enumerate().collect();
    items.sort_by(|a, b| harm(&b.1).total_cmp(&harm(&a.1)));
    items.truncate(most);
    items.sort_by_key(|item| item.0);
    items.into_iter().map(|item| item.1).collect()
}

/// Returns a range of exponents that shows the limits of any narrow format, and every histogram
/// except for thin tails at its low end.
pub fn axis(readings: &[&TensorRow]) -> Range<i32> {
    let ends = readings.iter().flat_map(|x| {
        let bins = x.bins().filter(|bin| bin.1 > x.nonzero / 500).map(|bin| bin.0);
        let limits =
            [x.range[0], x.range[2]].into_iter().flatten().map(|x| x.log2().round() as i32);
        let top = x.bins().last().map(|bin| bin.0);
        bins.chain(top).chain(limits.filter(|limit| limit.unsigned_abs() < 64))
    });
    let (least, most) = ends.fold((-8, 4), |(least, most), x| (x.min(least), x.max(most)));
    (least - 3).div_euclid(4) * 4..(most + 7).div_euclid(4) * 4
}

/// Returns the exponents that get a label.
pub fn ticks(axis: &Range<i32>) -> impl Iterator<Item = i32> {
    let step = (axis.len() as i32 / 24 + 1) * 4;
    axis.clone().skip(1).filter(move |exponent| exponent % step == 0)
}

/// Draws one histogram over the zones in which its format flushes, is subnormal and overflows.
/// The drawing is 21 high, and as wide as `axis`.
pub fn bars(x: &TensorRow, axis: &Range<i32>) -> Markup {
    let tallest = x.histogram.counts.iter().copied().max().unwrap_or(1) as f64;
    // A bar's height is the square root of its count, so that the tails show.
    let height = |count: u64| (20.0 * (count as f64 / tallest).sqrt()).ceil();
    let outline: String = x.bins().map(|bin| format!("V{}h1", 21.0 - height(bin.1))).collect();
    let [least, normal, most] = x.range.map(|limit| limit.unwrap_or(f32::INFINITY).log2());
    let start = axis.start as f32;
    let end = axis.end as f32;
    let zones = [(RED, start, least - 1.0), (AMBER, least - 1.0, normal), (RED, most, end)];
    html! {
        // An update gets no zones, because what matters is its size beside its weight.
        @for (color, from, to) in zones.into_iter().filter(|_| !x.is_update()) {
            @if from.max(start) < to.min(end) {
                rect fill=(color) x=(from.max(start)) width=(to.min(end) - from.max(start)) height="21" {}
            }
        }
        path fill="#0072b2" d=(format!("M{} 21{outline}V21z", x.histogram.first)) {}
    }
}

/// Makes a table cell for a share, which is highlighted if it is at least `notable`.
fn share_cell(share: Option<f64>, notable: f64) -> Markup {
    html! { td.number.bad[share.is_some_and(|x| x >= notable)] { (share.map(percent).unwrap_or_default()) } }
}

fn table(readings: &[&TensorRow], phase: &str) -> Markup {
    let axis = axis(readings);
    let place =
        |exponent: i32| format!("left:{}%", 100 * (exponent - axis.start) as usize / axis.len());
    let columns: &[&str] = match phase {
        "update" => &["flushed", "lost so far", "size ÷ weight"],
        "backward" => &["flushed", "subnormal", "overflowed", "error"],
        _ => &["flushed", "subnormal", "overflowed"],
    };
    html! {
        div.wide {
            table.tensors {
                tr {
                    th { "module" } th { "tensor" } th { "format" }
                    th.axis { @for x in ticks(&axis) { span style=(place(x)) { "2" sup { (x) } } } }
                    @for name in columns { th.number { (name) } }
                }
                @for x in readings {
                    tr {
                        td { (x.module) @if x.is_tied_head { " (output head)" } }
                        td { (x.label()) }
                        td { (x.format) }
                        td {
                            svg.bars viewBox=(format!("{} 0 {} 21", axis.start, axis.len()))
                                preserveAspectRatio="none" { (bars(x, &axis)) }
                        }
                        @if phase == "update" {
                            (share_cell(x.underflow, if x.is_update() { f64::INFINITY } else { 0.2 }))
                            (share_cell(x.lost_so_far, 0.5))
                            td.number { @if let Some(ratio) = x.update_ratio { (significant(ratio, 2)) } }
                        } @else {
                            (share_cell(x.underflow, 0.2))
                            (share_cell(x.subnormal, f64::INFINITY))
                            (share_cell(x.overflow, f64::MIN_POSITIVE))
                            @if phase == "backward" { (share_cell(x.error, 0.25)) }
                        }
                    }
                }
            }
        }
    }
}

fn harm(x: &&TensorRow) -> f64 {
    let [underflow, overflow, error] = [x.underflow, x.overflow, x.error].map(|x| x.unwrap_or(0.0));
    x.lost_so_far.unwrap_or(underflow + 100.0 * overflow + error)
}

/// Returns the tensors of a phase that a report draws.
pub fn drawn_tensors<'a>(readings: &'a [TensorRow], phase: &str) -> Vec<&'a TensorRow> {
    worst(readings.iter().filter(|x| x.phase == phase), MOST_TENSORS, harm)
}

/// Draws a table of histograms for each phase. The phase with the most harm starts unfolded.
pub fn histograms(readings: &[TensorRow]) -> Markup {
    let total = |phase: &str| drawn_tensors(readings, phase).iter().map(harm).sum::<f64>();
    let opened = PHASES.into_iter().max_by(|a, b| total(a).total_cmp(&total(b)));
    html! {
        p.note {
            "These are the magnitudes before rounding at step " (readings[0].step) ". Gradients "
            "include the loss scale. Values in the " (swatch("red", RED)) " zones are flushed or "
            "overflow, and values in the " (swatch("amber", AMBER)) " zone are subnormal."
        }
        @for phase in PHASES {
            @let count = readings.iter().filter(|x| x.phase == phase).count();
            @if count > 0 {
                details open[opened == Some(phase)] {
                    summary {
                        (phase) ": "
                        @if count > MOST_TENSORS { "the worst " (MOST_TENSORS) " of " }
                        (plural(count, "tensor"))
                    }
                    (table(&drawn_tensors(readings, phase), phase))
                }
            }
        }
    }
}

fn swatch(text: &str, color: &str) -> Markup {
    let is_dark = SHADES[5..].iter().any(|&(_, dark)| dark == color);
    html! { span.swatch.dark[is_dark] style=(format!("background:{color}")) { (text) } }
}

/// Returns the color of a share.
pub fn shade(share: f32) -> &'static str {
    SHADES[SHADES[1..].partition_point(|&(from, _)| from <= share)].1
}

/// Draws the legend, and a table of modules by steps for each layer of the heatmap.
pub fn heatmaps(heatmap: &Heatmap) -> Markup {
    html! {
        p.note {
            "Each cell shows the worst of a module's tensors at the watched steps: "
            (swatch("under 0.3%", SHADES[0].1))
            @for &(from, color) in &SHADES[1..] { (swatch(&percent(from.into()), color)) }
        }
        @for layer in 0..LAYERS.len() { (heatmap_layer(heatmap, layer)) }
    }
}

/// Returns one module's figure in each column.
fn cells(heatmap: &Heatmap, layer: usize, row: usize) -> impl Iterator<Item = Option<f32>> {
    heatmap.columns.iter().map(move |column| column.cells.get(row)?[layer])
}

/// Returns the rows of a layer that a report draws, and the greatest figure in them. A layer that
/// would be all of the palest shade has no rows.
pub fn drawn_modules(heatmap: &Heatmap, layer: usize) -> (Vec<usize>, f32) {
    let peak = |row| Some((row, cells(heatmap, layer, row).flatten().reduce(f32::max)?));
    let rows = worst((0..heatmap.modules.len()).filter_map(peak), MOST_MODULES, |x| x.1.into());
    let most = rows.iter().map(|&(_, peak)| peak).fold(0.0, f32::max);
    (rows.into_iter().map(|(row, _)| row).filter(|_| most >= SHADES[1].0).collect(), most)
}

fn heatmap_layer(heatmap: &Heatmap, layer: usize) -> Markup {
    let Heatmap { modules, columns, .. } = heatmap;
    let (rows, most) = drawn_modules(heatmap, layer);
    html! {
        @if rows.is_empty() {
            p.note { (LAYERS[layer]) ": up to " (percent(most.into())) }
        } @else {
            details open {
                summary { (LAYERS[layer]) ": up to " (percent(most.into())) }
                table.map {
                    @for row in rows {
                        tr {
                            th { (modules[row]) }
                            @for x in cells(heatmap, layer, row) {
                                td style=[x.map(|x| format!("background:{}", shade(x)))]
                                    title=[x.map(|x| percent(x.into()))] {}
                            }
                        }
                    }
                    tr.steps {
                        th { "step" }
                        @for group in columns.chunks(columns.len().div_ceil(6)) {
                            td colspan=(group.len()) { (group[0].steps[0]) }
                        }
                    }
                }
            }
        }
    }
}
