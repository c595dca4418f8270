//! A report's charts of metrics over time.

use std::collections::HashSet;
use std::error::Error;
use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::lab::Outcome;
use crate::lab::run::curve::Span;
use crate::lab::wording::significant;

/// A longer curve is drawn as this many points, each the mean of some steps.
const POINTS: usize = 300;
const MOST_CURVES: usize = 24;
const MOST_CHARTS: usize = 48;

/// These begin with Okabe and Ito's palette, whose colors color-blind readers can tell apart.
const COLORS: [u32; 12] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x222222, 0x882255, 0x999933,
    0x332288, 0x888888, 0xee3377,
];

/// The name and title of each built-in metric. A user's own metrics are drawn after the first four.
const TITLES: [(&str, &str); 14] = [
    ("loss", "Loss"),
    ("val_loss", "Validation loss"),
    ("grad_norm", "Gradient norm"),
    ("loss_scale", "Loss scale"),
    ("gradient_error", "Gradient error against FP32"),
    ("flushed", "Share of gradients flushed to zero"),
    ("lost_so_far", "Share of the update lost so far"),
    ("attention_logit", "Largest attention logit"),
    ("log_z_squared", "Mean log²Z"),
    ("lr", "Learning rate"),
    ("step_ms", "Milliseconds a step"),
    ("data_ms", "Milliseconds of waiting for data"),
    ("comm_ms", "Milliseconds of communication that backward did not hide"),
    ("wait_ms", "Milliseconds of waiting for the slowest rank"),
];

/// These metrics are shares. Their axes are linear, and show at least the range from 0 to 1%.
const SHARES: [&str; 3] = ["gradient_error", "flushed", "lost_so_far"];

fn color(number: usize) -> RGBColor {
    let [_, red, green, blue] = COLORS[number % COLORS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// Draws a chart of each metric, with a curve for each run.
pub fn charts(all: &[&Outcome]) -> Markup {
    let runs = &all[..all.len().min(MOST_CURVES)];
    let mut seen: HashSet<_> =
        TITLES.iter().map(|&(name, _)| name).chain(["skipped", "tokens"]).collect();
    let names = runs.iter().flat_map(|run| &run.curves).map(|(name, _)| &**name);
    let own: Vec<_> = names.filter(|name| seen.insert(name)).map(|name| (name, name)).collect();
    let metrics = TITLES[..4].iter().chain(&own).chain(&TITLES[4..]);
    let metrics: Vec<_> =
        metrics.filter(|(name, _)| runs.iter().any(|run| !run.spans(name).is_empty())).collect();
    html! {
        @if all.len() > 1 {
            p.legend {
                @for (i, run) in runs.iter().enumerate() {
                    span {
                        i style=(format!("color:#{:06x}", COLORS[i % COLORS.len()])) {
                            @if i < COLORS.len() { "━━" } @else { "╍╍" }
                        }
                        " " (run.name)
                    }
                }
            }
        }
        div.charts {
            @for (name, title) in metrics.iter().take(MOST_CHARTS) {
                figure {
                    figcaption { (title) }
                    @match chart(runs, name) {
                        Ok(svg) => (PreEscaped(svg)),
                        Err(why) => p.note { (why) },
                    }
                }
            }
        }
        p.note {
            @if all.len() == 1 { "Red lines mark findings, and gray ticks mark skipped steps. " }
            "Values that are not finite are left out."
            @if all.len() > runs.len() { " So are the runs after the first " (MOST_CURVES) "." }
            @if metrics.len() > MOST_CHARTS { " So are the metrics after the first " (MOST_CHARTS) "." }
        }
    }
}

/// Joins a metric's spans, so that at most [`POINTS`] are left.
fn points(spans: &[Span]) -> impl Iterator<Item = Span> {
    spans.chunks(spans.len().div_ceil(POINTS).max(1)).map(Span::joined)
}

/// Returns a range that holds `values` with a margin. It is never empty, since an axis must have
/// ticks.
fn axis_range(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let least = values.clone().fold(f64::NAN, f64::min);
    let most = values.fold(f64::NAN, f64::max);
    let is_flat = most - least <= 1e-9 * most.abs().max(1e-30);
    let margin = if is_flat { 0.1 * most.abs().max(1e-3) } else { 0.04 * (most - least) };
    least - margin..most + margin
}

/// Draws one metric of all the runs as SVG.
fn chart(runs: &[&Outcome], metric: &str) -> Result<String, Box<dyn Error>> {
    let finite = |run: &&Outcome| {
        let all = points(run.spans(metric)).filter(|x| x.mean.is_finite());
        all.map(|x| x.map(|y| y.clamp(-1e100, 1e100))).collect::<Vec<_>>()
    };
    let mut curves: Vec<_> = runs.iter().map(finite).collect();
    let least =
        curves.iter().flatten().map(|x| x.min).reduce(f64::min).ok_or("No value is finite.")?;
    let is_share = SHARES.contains(&metric);
    let is_log = !is_share && least > 0.0 && curves.iter().flatten().any(|x| x.max > 100.0 * least);
    if is_log {
        curves.iter_mut().flatten().for_each(|x| *x = x.map(f64::log10));
    }

    // A single run also gets a band from each point's minimum to its maximum, so that a spike shows
    // however long the run is.
    let drawn = |x: &Span| if runs.len() == 1 { [x.min, x.max] } else { [x.mean; 2] };
    let heights = curves.iter().flatten().flat_map(drawn);
    let heights = axis_range(heights.chain([0.0, 0.01].into_iter().filter(|_| is_share)));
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
            _ if is_log => significant(10f64.powf(y), 5),
            _ if y.abs() < 1e-9 * extent => "0".into(),
            _ => significant(y, 5),
        })
        .draw()?;
    if let ([run], [curve]) = (runs, &curves[..]) {
        let lower = curve.iter().map(|x| (x.step as f64, x.min));
        let upper = curve.iter().map(|x| (x.step as f64, x.max));
        let band: Vec<_> = lower.chain(upper.rev()).collect();
        chart.draw_series([Polygon::new(band, color(0).mix(0.25))])?;
        let vertical_line = |step: u64, share: f64, color: RGBColor| {
            let top = heights.start + share * extent;
            PathElement::new([heights.start, top].map(|y| (step as f64, y)), color)
        };
        let skips = points(run.spans("skipped")).filter(|x| x.max > 0.0);
        chart.draw_series(skips.map(|x| vertical_line(x.step, 0.04, RGBColor(120, 120, 120))))?;
        chart.draw_series(
            run.findings.iter().map(|x| vertical_line(x.step, 1.0, RGBColor(200, 30, 30))),
        )?;
    }
    for (i, curve) in curves.iter().enumerate() {
        let means = curve.iter().map(|x| (x.step as f64, x.mean));
        let pen = color(i).stroke_width(2);
        if i < COLORS.len() {
            chart.draw_series(LineSeries::new(means.clone(), pen))?;
        } else {
            let sparse = means.clone().step_by(curve.len().div_ceil(60).max(1));
            chart.draw_series(DashedLineSeries::new(sparse, 8, 5, pen))?;
        }
        if curve.len() <= 20 {
            chart.draw_series(means.map(|point| Circle::new(point, 3, color(i).filled())))?;
        }
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
