//! The watcher's part of a report: each tensor's histogram against the range of its format, and
//! heatmaps of modules by steps.

use std::ops::Range;

use maud::{Markup, html};

use crate::Phase;
use crate::base::words::plural;
use crate::lab::numerics::heatmap::{Heatmap, LAYERS};
use crate::lab::numerics::reading::{Kind, Reading, phase_name};
use crate::lab::wording::{percent, significant};

/// If a model has more tensors or modules than this, only the worst are drawn.
const MOST_TENSORS: usize = 500;
const MOST_MODULES: usize = 150;
/// Each shade of a heatmap begins at one of these shares.
const SHADES: [f32; 6] = [0.003, 0.01, 0.03, 0.1, 0.3, 0.6];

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
fn axis(readings: &[&Reading]) -> Range<i32> {
    let ends = readings.iter().flat_map(|x| {
        let bins = x.histogram.bins().filter(|bin| bin.1 > x.nonzero / 500).map(|bin| bin.0);
        let limits = [x.range[0], x.range[2]].map(|limit| limit.log2().round() as i32);
        let top = x.histogram.bins().last().map(|bin| bin.0);
        bins.chain(top).chain(limits.into_iter().filter(|limit| limit.abs() < 64))
    });
    let (least, most) = ends.fold((-8, 4), |(least, most), x| (x.min(least), x.max(most)));
    (least - 3).div_euclid(4) * 4..(most + 7).div_euclid(4) * 4
}

/// Draws one histogram over the zones in which its format flushes, is subnormal and overflows.
fn bars(x: &Reading, axis: &Range<i32>) -> Markup {
    let tallest = x.histogram.counts.iter().copied().max().unwrap_or(1) as f64;
    // A bar's height is the square root of its count, so that the tails show.
    let height = |count: u64| (20.0 * (count as f64 / tallest).sqrt()).ceil();
    let outline: String =
        x.histogram.bins().map(|bin| format!("V{}h1", 21.0 - height(bin.1))).collect();
    let [least, normal, most] = x.range.map(f32::log2);
    let start = axis.start as f32;
    let end = axis.end as f32;
    let zones = [("out", start, least - 1.0), ("thin", least - 1.0, normal), ("out", most, end)];
    html! {
        svg.bars viewBox=(format!("{} 0 {} 21", axis.start, axis.len())) preserveAspectRatio="none" {
            // An update gets no zones, because what matters is its size beside its weight.
            @for (class, from, to) in zones.into_iter().filter(|_| x.kind != Kind::Update) {
                @if from.max(start) < to.min(end) {
                    rect class=(class) x=(from.max(start)) width=(to.min(end) - from.max(start)) height="21" {}
                }
            }
            path d=(format!("M{} 21{outline}V21z", x.histogram.first)) {}
        }
    }
}

/// Makes a table cell for a share, which is highlighted if it is at least `notable`.
fn share_cell(share: Option<f64>, notable: f64) -> Markup {
    html! { td.number.bad[share.is_some_and(|x| x >= notable)] { (share.map(percent).unwrap_or_default()) } }
}

fn table(readings: &[&Reading], phase: Phase) -> Markup {
    let axis = axis(readings);
    let step = (axis.len() as i32 / 24 + 1) * 4;
    let ticks = axis.clone().skip(1).filter(|exponent| exponent % step == 0);
    let place =
        |exponent: i32| format!("left:{}%", 100 * (exponent - axis.start) as usize / axis.len());
    let columns: &[&str] = match phase {
        Phase::Optimizer => &["flushed", "lost so far", "size ÷ weight"],
        Phase::Backward => &["flushed", "subnormal", "overflowed", "error"],
        _ => &["flushed", "subnormal", "overflowed"],
    };
    html! {
        div.wide {
            table.tensors {
                tr {
                    th { "module" } th { "tensor" } th { "format" }
                    th.axis { @for x in ticks { span style=(place(x)) { "2" sup { (x) } } } }
                    @for name in columns { th.number { (name) } }
                }
                @for x in readings {
                    tr {
                        td { (x.module) @if x.is_tied_head { " (output head)" } }
                        td { (x.label()) }
                        td { (x.format) }
                        td { (bars(x, &axis)) }
                        @if phase == Phase::Optimizer {
                            (share_cell(Some(x.underflow), if x.kind == Kind::Update { f64::INFINITY } else { 0.2 }))
                            (share_cell(x.lost_so_far, 0.5))
                            td.number { @if let Some(ratio) = x.update_ratio { (significant(ratio, 2)) } }
                        } @else {
                            (share_cell(Some(x.underflow), 0.2))
                            (share_cell(Some(x.subnormal), f64::INFINITY))
                            (share_cell(Some(x.overflow), f64::MIN_POSITIVE))
                            @if phase == Phase::Backward { (share_cell(x.error, 0.25)) }
                        }
                    }
                }
            }
        }
    }
}

/// Draws a table of histograms for each phase. The phase with the most harm starts unfolded.
pub fn histograms(readings: &[Reading]) -> Markup {
    let harm = |x: &&Reading| match x.lost_so_far {
        Some(lost) => lost,
        None => x.underflow + 100.0 * x.overflow + x.error.unwrap_or(0.0),
    };
    let phases = [Phase::Forward, Phase::Backward, Phase::Optimizer];
    let all = |phase| readings.iter().filter(move |x| x.phase == phase);
    let drawn = |phase| worst(all(phase), MOST_TENSORS, harm);
    let total = |&phase: &Phase| drawn(phase).iter().map(harm).sum::<f64>();
    let opened = phases.into_iter().max_by(|a, b| total(a).total_cmp(&total(b)));
    html! {
        p.note {
            "These are the magnitudes before rounding at step " (readings[0].step) ". Gradients "
            "include the loss scale. Values in the " span.out { "red" } " zones are flushed or "
            "overflow, and values in the " span.thin { "amber" } " zone are subnormal."
        }
        @for phase in phases {
            @let count = all(phase).count();
            @if count > 0 {
                details open[opened == Some(phase)] {
                    summary {
                        (phase_name(phase)) ": "
                        @if count > MOST_TENSORS { "the worst " (MOST_TENSORS) " of " }
                        (plural(count, "tensor"))
                    }
                    (table(&drawn(phase), phase))
                }
            }
        }
    }
}

/// Returns the CSS class that colors a share.
fn shade(share: f32) -> String {
    format!("s{}", SHADES.partition_point(|&from| from <= share))
}

/// Draws the legend, and a table of modules by steps for each layer of the heatmap.
pub fn heatmaps(heatmap: &Heatmap) -> Markup {
    html! {
        p.note.shades {
            "Each cell shows the worst of a module's tensors at the watched steps: "
            span.s0 { "under 0.3%" }
            @for from in SHADES { span class=(shade(from)) { (percent(from.into())) } }
        }
        @for layer in 0..LAYERS.len() { (heatmap_layer(heatmap, layer)) }
    }
}

fn heatmap_layer(Heatmap { modules, columns, .. }: &Heatmap, layer: usize) -> Markup {
    let cells = |row: usize| columns.iter().map(move |column| column.cells.get(row)?[layer]);
    let peaks =
        (0..modules.len()).filter_map(|row| Some((row, cells(row).flatten().reduce(f32::max)?)));
    let rows = worst(peaks, MOST_MODULES, |&(_, peak)| peak.into());
    let most = rows.iter().map(|&(_, peak)| peak).fold(0.0, f32::max);
    html! {
        @if !rows.is_empty() {
            details open[most >= SHADES[0]] {
                summary { (LAYERS[layer]) ": up to " (percent(most.into())) }
                table.map {
                    @for (row, _) in rows {
                        tr {
                            th { (modules[row]) }
                            @for x in cells(row) {
                                td class=[x.map(shade)] title=[x.map(|x| percent(x.into()))] {}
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
