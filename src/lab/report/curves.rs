//! Metrics over time.

use std::collections::HashSet;
use std::error::Error;
use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::lab::Outcome;
use crate::lab::curve::Span;

/// A curve of more steps is drawn as this many means.
const POINTS: usize = 300;
const MOST_CURVES: usize = 24;
const MOST_CHARTS: usize = 48;

/// Okabe and Ito's, which the colour-blind can tell apart, and some more.
const COLOURS: [u32; 12] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x222222, 0x882255, 0x999933,
    0x332288, 0x888888, 0xee3377,
];

/// The metrics that have a title, and whether each is a share, whose axis shows 0 to 1% at least.
const KNOWN: [(&str, &str, bool); 14] = [
    ("loss", "Loss", false),
    ("val_loss", "Validation loss", false),
    ("grad_norm", "Gradient norm", false),
    ("loss_scale", "Loss scale", false),
    ("gradient_error", "Gradient error against FP32", true),
    ("flushed", "Share of gradients flushed to zero", true),
    ("lost_so_far", "Share of the update lost so far", true),
    ("attention_logit", "Largest attention logit", false),
    ("log_z_squared", "Mean log²Z", false),
    ("lr", "Learning rate", false),
    ("step_ms", "Milliseconds a step", false),
    ("data_ms", "Milliseconds of waiting for data", false),
    ("comm_ms", "Milliseconds of communication that backward did not hide", false),
    ("wait_ms", "Milliseconds of waiting for the slowest rank", false),
];

/// The steps, the mean, the least and the greatest of some neighbouring points.
type Bucket = (f64, [f64; 3]);

fn colour(number: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[number % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

pub(super) fn of(all: &[&Outcome]) -> Markup {
    let runs = &all[..all.len().min(MOST_CURVES)];
    let mut seen: HashSet<_> =
        KNOWN.iter().map(|known| known.0).chain(["skipped", "tokens"]).collect();
    let names = runs.iter().flat_map(|run| &run.curves).map(|(name, _)| &**name);
    let own: Vec<_> =
        names.filter(|name| seen.insert(name)).map(|name| (name, name, false)).collect();
    let metrics = KNOWN[..4].iter().chain(&own).chain(&KNOWN[4..]);
    let metrics: Vec<_> =
        metrics.filter(|x| runs.iter().any(|run| !run.spans(x.0).is_empty())).collect();
    html! {
        @if all.len() > 1 {
            p.legend {
                @for (i, run) in runs.iter().enumerate() {
                    span {
                        i style=(format!("color:#{:06x}", COLOURS[i % COLOURS.len()])) {
                            @if i < COLOURS.len() { "━━" } @else { "╍╍" }
                        }
                        " " (run.name)
                    }
                }
            }
        }
        div.charts {
            @for (name, title, is_share) in metrics.iter().take(MOST_CHARTS) {
                figure {
                    figcaption { (title) }
                    @match chart(runs, name, *is_share) {
                        Ok(svg) => (PreEscaped(svg)),
                        Err(why) => p.note { (why) },
                    }
                }
            }
        }
        p.note {
            @if all.len() == 1 { "Red lines mark findings, and grey ticks skipped steps. " }
            "Values that are not finite are left out."
            @if all.len() > runs.len() { " So are the runs after the first " (MOST_CURVES) "." }
            @if metrics.len() > MOST_CHARTS { " So are the metrics after the first " (MOST_CHARTS) "." }
        }
    }
}

fn buckets(spans: &[Span]) -> Vec<Bucket> {
    let joined = spans.chunks(spans.len().div_ceil(POINTS).max(1)).map(Span::joined);
    joined.map(|span| (span.step as f64, span.values)).collect()
}

/// Never empty, since an axis must have ticks.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let [least, most] = [f64::min, f64::max].map(|pick| values.clone().fold(f64::NAN, pick));
    let is_flat = most - least <= 1e-9 * most.abs().max(1e-30);
    let margin = if is_flat { 0.1 * most.abs().max(1e-3) } else { 0.04 * (most - least) };
    least - margin..most + margin
}

/// Of five significant digits at most.
fn tick(x: f64) -> String {
    let short: f64 = format!("{x:.4e}").parse().unwrap_or(x);
    match short.abs() {
        0.0 | 1e-3..1e6 => (short + 0.0).to_string(),
        _ => format!("{short:e}"),
    }
}

fn chart(runs: &[&Outcome], metric: &str, is_share: bool) -> Result<String, Box<dyn Error>> {
    let finite = |run: &&Outcome| {
        let all = buckets(run.spans(metric)).into_iter().filter(|bucket| bucket.1[0].is_finite());
        all.map(|(step, values)| (step, values.map(|x| x.clamp(-1e100, 1e100)))).collect::<Vec<_>>()
    };
    let mut curves: Vec<_> = runs.iter().map(finite).collect();
    let values = || curves.iter().flatten().flat_map(|bucket| bucket.1);
    let least = values().reduce(f64::min).ok_or("No value is finite.")?;
    let most = values().fold(least, f64::max);
    let is_log = !is_share && least > 0.0 && most > 100.0 * least;
    if is_log {
        curves.iter_mut().flatten().for_each(|bucket| bucket.1 = bucket.1.map(f64::log10));
    }

    // One run has a band from the least to the greatest, in which a spike shows however long the run.
    let drawn = if runs.len() == 1 { 3 } else { 1 };
    let heights = curves.iter().flatten().flat_map(|bucket| &bucket.1[..drawn]).copied();
    let heights = span(heights.chain([0.0, 0.01].into_iter().filter(|_| is_share)));
    let extent = heights.end - heights.start;
    let steps = runs.iter().map(|run| run.steps).max().unwrap_or(0).max(1) as f64;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (520, 250)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_right(24)
        .x_label_area_size(22)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..steps, heights.clone())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(RGBColor(232, 232, 232))
        .axis_style(RGBColor(150, 150, 150))
        .label_style(("sans-serif", 15))
        .x_labels(6.min(steps as usize + 1))
        .y_labels(if is_log { 6.min(extent as usize + 1) } else { 6 })
        .x_label_formatter(&|step| step.round().to_string())
        .y_label_formatter(&|&y| match y {
            _ if is_log => tick(10f64.powf(y)),
            _ if y.abs() < 1e-9 * extent => tick(0.0),
            _ => tick(y),
        })
        .draw()?;
    if let ([run], [curve]) = (runs, &curves[..]) {
        let edge = |i: usize| curve.iter().map(move |(step, values)| (*step, values[i]));
        let band: Vec<_> = edge(1).chain(edge(2).rev()).collect();
        chart.draw_series([Polygon::new(band, colour(0).mix(0.25))])?;
        let upright = |step: f64, share: f64, colour: RGBColor| {
            let top = heights.start + share * extent;
            PathElement::new([(step, heights.start), (step, top)], colour)
        };
        let skips = buckets(run.spans("skipped")).into_iter().filter(|bucket| bucket.1[2] > 0.0);
        chart.draw_series(skips.map(|bucket| upright(bucket.0, 0.04, RGBColor(120, 120, 120))))?;
        chart.draw_series(
            run.findings.iter().map(|x| upright(x.step as f64, 1.0, RGBColor(200, 30, 30))),
        )?;
    }
    for (i, curve) in curves.iter().enumerate() {
        let (means, pen) =
            (curve.iter().map(|(step, values)| (*step, values[0])), colour(i).stroke_width(2));
        if i < COLOURS.len() {
            chart.draw_series(LineSeries::new(means.clone(), pen))?;
        } else {
            let sparse = means.clone().step_by(curve.len().div_ceil(60).max(1));
            chart.draw_series(DashedLineSeries::new(sparse, 8, 5, pen))?;
        }
        if curve.len() <= 20 {
            chart.draw_series(means.map(|point| Circle::new(point, 3, colour(i).filled())))?;
        }
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
