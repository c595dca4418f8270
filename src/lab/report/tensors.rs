//! The watcher's part of a report: histograms against each format's range, and maps of modules by steps.

use std::ops::Range;

use maud::{Markup, html};

use crate::Phase;
use crate::lab::Reading;
use crate::lab::outcome::Map;
use crate::lab::reading::phase_name;

/// Of a larger model, the worst are drawn.
const MOST_TENSORS: usize = 500;
const MOST_MODULES: usize = 150;
/// A map's shades begin at these shares.
const SHADES: [f32; 6] = [0.003, 0.01, 0.03, 0.1, 0.3, 0.6];

fn percent(share: f64) -> String {
    match 100.0 * share {
        0.0 => "0".into(),
        x if x.abs() < 0.1 => "<0.1%".into(),
        x if x.abs() < 10.0 => format!("{x:.1}%"),
        x if x.abs() < 1e4 => format!("{x:.0}%"),
        x => format!("{x:.0e}%"),
    }
}

/// The `most` items of the greatest `harm`, in their own order.
fn worst<T>(items: impl Iterator<Item = T>, most: usize, harm: impl Fn(&T) -> f64) -> Vec<T> {
    let mut items: Vec<_> = items.enumerate().collect();
    items.sort_by(|a, b| harm(&b.1).total_cmp(&harm(&a.1)));
    items.truncate(most);
    items.sort_by_key(|item| item.0);
    items.into_iter().map(|item| item.1).collect()
}

/// Exponents that show all but the thinnest low tails, and the ends of any narrow format.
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

fn bars(x: &Reading, axis: &Range<i32>) -> Markup {
    let tallest = x.histogram.counts.iter().copied().max().unwrap_or(1) as f64;
    // By the root, so that a tail shows.
    let height = |count: u64| (20.0 * (count as f64 / tallest).sqrt()).ceil();
    let outline: String =
        x.histogram.bins().map(|bin| format!("V{}h1", 21.0 - height(bin.1))).collect();
    let [least, normal, most] = x.range.map(f32::log2);
    let (start, end) = (axis.start as f32, axis.end as f32);
    let zones = [("out", start, least - 1.0), ("thin", least - 1.0, normal), ("out", most, end)];
    html! {
        svg.bars viewBox=(format!("{} 0 {} 21", axis.start, axis.len())) preserveAspectRatio="none" {
            // An update's size is to be held against its weight's, not against the format's ends.
            @for (class, from, to) in zones.into_iter().filter(|_| x.lost.is_none()) {
                @if from.max(start) < to.min(end) {
                    rect class=(class) x=(from.max(start)) width=(to.min(end) - from.max(start)) height="21" {}
                }
            }
            path d=(format!("M{} 21{outline}V21z", x.histogram.first)) {}
        }
    }
}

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
                        td { (x.module) }
                        td { @if !["parameter", "update", "tap"].contains(&x.op) { (x.op) " " } (x.tensor) }
                        td { (x.format) }
                        td { (bars(x, &axis)) }
                        @if phase == Phase::Optimizer {
                            (share_cell(Some(x.underflow), if x.lost.is_some() { f64::INFINITY } else { 0.2 }))
                            (share_cell(x.lost_so_far, 0.5))
                            td.number { @if let Some(ratio) = x.update_ratio { (format!("{ratio:.1e}")) } }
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

pub(super) fn histograms(readings: &[Reading]) -> Markup {
    let harm = |x: &&Reading| match x.lost_so_far {
        Some(lost) => lost,
        None => x.underflow + 100.0 * x.overflow + x.error.unwrap_or(0.0),
    };
    let phases = [Phase::Forward, Phase::Backward, Phase::Optimizer].map(|phase| {
        let all = readings.iter().filter(|x| x.phase == phase);
        (phase, all.clone().count(), worst(all, MOST_TENSORS, harm))
    });
    let total = |drawn: &[&Reading]| drawn.iter().map(harm).sum::<f64>();
    let opened = phases.iter().max_by(|a, b| total(&a.2).total_cmp(&total(&b.2))).map(|x| x.0);
    html! {
        p.note {
            "Magnitudes before rounding at step " (readings[0].step) ", gradients with their loss scale. "
            span.out { "Red" } " is flushed or overflows; " span.thin { "amber" } " is subnormal."
        }
        @for (phase, count, drawn) in phases.iter().filter(|x| x.1 > 0) {
            details open[opened == Some(*phase)] {
                summary {
                    (phase_name(*phase)) ": "
                    @if drawn.len() < *count { "the worst " (drawn.len()) " of " }
                    (count) " tensors"
                }
                (table(drawn, *phase))
            }
        }
    }
}

pub(super) fn maps(map: &Map) -> Markup {
    let cell = |column: usize, row: usize, layer: usize| {
        map.columns[column].cells.get(row).and_then(|cell| cell[layer])
    };
    let (columns, every) = (0..map.columns.len(), map.columns.len().div_ceil(6));
    let peak = |row, layer| columns.clone().filter_map(|i| cell(i, row, layer)).reduce(f32::max);
    let shade = |x: f32| format!("s{}", SHADES.partition_point(|&from| from <= x));
    let layers = Map::LAYERS.iter().enumerate().map(|(layer, title)| {
        let rows = (0..map.modules.len()).filter_map(|row| Some((row, peak(row, layer)?)));
        let rows = worst(rows, MOST_MODULES, |row| row.1.into());
        (layer, title, rows.iter().map(|row| row.1).fold(0.0, f32::max), rows)
    });
    html! {
        p.note.shades {
            "The worst of a module's tensors, at the watched steps: "
            span.s0 { "under 0.3%" }
            @for from in SHADES { span class=(shade(from)) { (percent(from.into())) } }
        }
        @for (layer, title, most, rows) in layers.filter(|layer| !layer.3.is_empty()) {
            details open[most >= SHADES[0]] {
                summary { (title) ": up to " (percent(most.into())) }
                table.map {
                    @for (row, _) in rows {
                        tr {
                            th { (map.modules[row]) }
                            @for x in columns.clone().map(|i| cell(i, row, layer)) {
                                td class=[x.map(shade)] title=[x.map(|x| percent(x.into()))] {}
                            }
                        }
                    }
                    tr.steps {
                        th { "step" }
                        @for group in map.columns.chunks(every) { td colspan=(group.len()) { (group[0].steps[0]) } }
                    }
                }
            }
        }
    }
}
