//! Choosing a report's charts: the differences from FP32, and each metric that is not flat.

use std::collections::HashSet;

use maud::{Markup, PreEscaped, html};

use super::plot::{self, Axis, Drawing, Drawn, Pen, Row, WIDTH};
use crate::lab::run::curve::Span;
use crate::lab::sweep::pairing::PAIRED_METRICS;
use crate::lab::wording::{elided, significant};
use crate::lab::{Outcome, Variant};

const MOST_VARIANTS: usize = 24;
const MOST_METRICS: usize = 48;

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

const SHARES: [&str; 3] = ["gradient_error", "flushed", "lost_so_far"];
/// A share that varies by less than this would not leave its line on an axis from 0 to 1%.
const LEAST_SHARE: f64 = 1e-4;

/// A chart with its title.
pub struct Figure {
    /// The stem of the figure's file.
    pub name: String,
    title: String,
    drawing: Drawing,
    /// The name of each curve, if there are several.
    legend: Vec<(Pen, String)>,
}

/// The figures under one heading of a report.
#[derive(Default)]
pub struct Figures {
    pub all: Vec<Figure>,
    /// The title of each figure that is left out, with the reason.
    left_out: Vec<String>,
}

/// Draws a short piece of a pen's line, from `x` to the right at the height `y`.
fn sample(pen: Pen, x: u32, y: u32) -> Markup {
    html! {
        path d=(format!("M{x} {y}h22")) stroke=(pen.css()) stroke-width="3"
            stroke-dasharray=[pen.is_dashed().then_some("8 5")] {}
    }
}

/// Makes a stand-alone SVG file, which has a title and then `body` from the height of 30 down.
pub fn svg_file(title: &str, width: u32, height: u32, body: Markup) -> String {
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height + 30)
            viewBox=(format!("0 0 {width} {}", height + 30)) font-family="sans-serif" font-size="12" {
            title { (elided(title, 1000)) }
            rect width="100%" height="100%" fill="#fff" {}
            text x="8" y="20" font-size="14" font-weight="bold" { (elided(title, width as usize / 9)) }
            g transform="translate(0 30)" { (body) }
        }
    };
    svg.0 + "\n"
}

impl Figure {
    pub fn to_svg_file(&self) -> String {
        let Drawing { svg, height } = &self.drawing;
        let body = html! {
            (PreEscaped(svg))
            @for (y, (pen, name)) in (height + 10..).step_by(18).zip(&self.legend) {
                (sample(*pen, 68, y))
                text x="98" y=(y + 4) { (elided(name, 58)) }
            }
        };
        svg_file(&self.title, WIDTH, height + 18 * self.legend.len() as u32 + 6, body)
    }
}

/// Returns the least and the greatest finite value.
fn ends(values: impl Iterator<Item = f64> + Clone) -> Option<[f64; 2]> {
    let finite = values.filter(|value| value.is_finite());
    Some([finite.clone().reduce(f64::min)?, finite.reduce(f64::max)?])
}

fn is_flat(values: impl Iterator<Item = f64> + Clone, axis: Axis) -> bool {
    let least_visible =
        |most: f64| if axis == Axis::Share { LEAST_SHARE } else { 1e-9 * most.abs() };
    ends(values).is_none_or(|[least, most]| most - least <= least_visible(most))
}

fn heights(spans: &[Span]) -> impl Iterator<Item = f64> + Clone {
    spans.iter().flat_map(|span| [span.min, span.max])
}

impl Figures {
    fn add(&mut self, name: &str, title: &str, drawn: Drawn, legend: Vec<(Pen, String)>) {
        let legend = if legend.len() > 1 { legend } else { Vec::new() };
        match drawn {
            Ok(drawing) => {
                self.all.push(Figure { name: name.into(), title: title.into(), drawing, legend })
            }
            Err(why) => self.left_out.push(format!("{title} ({why})")),
        }
    }

    fn leave_out(&mut self, title: &str, values: impl Iterator<Item = f64> + Clone) {
        let values = match ends(values).map(|ends| ends.map(|end| significant(end, 5))) {
            None => "no value is finite".into(),
            Some([least, most]) if least == most => most,
            Some([least, most]) => format!("{least} to {most}"),
        };
        self.left_out.push(format!("{title} ({values})"));
    }

    /// Adds a row of dots for each variant that has `values`, unless all the values are the same.
    fn add_dots(
        &mut self,
        [name, title]: [&str; 2],
        variants: &[Variant],
        axis: Axis,
        values: impl Fn(&Variant) -> Vec<f64>,
    ) {
        let mut rows = Vec::new();
        for (i, variant) in variants.iter().enumerate() {
            let values: Vec<_> = values(variant).into_iter().filter(|x| x.is_finite()).collect();
            rows.extend((!values.is_empty()).then_some(Row {
                pen: Pen(i),
                name: &variant.name,
                values,
            }));
        }
        let all = rows.iter().flat_map(|row| &row.values).copied();
        match is_flat(all.clone().chain((axis == Axis::Difference).then_some(0.0)), axis) {
            true => self.leave_out(title, all),
            false => self.add(name, title, plot::dots(&rows, axis), Vec::new()),
        }
    }

    /// Draws each variant's difference from FP32: at the end, over time together with the others,
    /// and over time on a scale of its own.
    pub fn differences(variants: &[Variant]) -> Self {
        let variants = &variants[..variants.len().min(MOST_VARIANTS)];
        let mut figures = Self::default();
        let is_paired = |variant: &Variant| !variant.paired.curves[0].is_empty();
        if !variants.iter().any(is_paired) {
            return figures;
        }
        let finals = |x: &Variant| {
            x.paired.by_run.iter().flatten().copied().filter(|_| is_paired(x)).collect()
        };
        let names = ["final_loss-from-fp32", "Final loss minus FP32's"];
        figures.add_dots(names, variants, Axis::Difference, finals);

        let steps = variants.iter().flat_map(|x| &x.runs).map(|run| run.steps).max().unwrap_or(0);
        let moves = |spans: &[Span]| spans.len() > 1 && heights(spans).any(|x| x != 0.0);
        let curves_of = |metric: usize| {
            let all =
                variants.iter().enumerate().map(|(i, x)| (Pen(i), &x.paired.curves[metric][..]));
            Vec::from_iter(all.filter(|(_, spans)| moves(spans)))
        };
        for (i, (metric, title)) in PAIRED_METRICS.iter().zip(TITLES.map(|x| x.1)).enumerate() {
            let curves = curves_of(i);
            if !curves.is_empty() {
                let drawn = plot::curves(&curves, steps, Axis::Difference, None);
                let legend = curves.iter().map(|&(pen, _)| (pen, variants[pen.0].name.clone()));
                let whose = if let [(pen, _)] = curves[..] {
                    &format!(" of {}", variants[pen.0].name)
                } else {
                    ""
                };
                let title = format!("{title}{whose} minus FP32's");
                figures.add(&format!("{metric}-from-fp32"), &title, drawn, legend.collect());
            }
        }
        let alone = curves_of(0);
        for curve in alone.iter().filter(|_| alone.len() > 1) {
            let name = &variants[curve.0.0].name;
            let drawn = plot::curves(&[*curve], steps, Axis::Difference, None);
            let title = format!("Loss of {name} minus FP32's");
            figures.add(&format!("loss-from-fp32-{name}"), &title, drawn, Vec::new());
        }
        figures
    }

    /// Draws each metric, with a curve for each of the `runs`. In a comparison there is one run for
    /// each of the `variants`, and a metric that runs log only once gets a dot for every seed.
    pub fn metrics(runs: &[&Outcome], variants: &[Variant]) -> Self {
        let mut figures = Self::default();
        let shown = &runs[..runs.len().min(MOST_VARIANTS)];
        let variants = &variants[..variants.len().min(MOST_VARIANTS)];
        let mut seen: HashSet<_> =
            TITLES.iter().map(|&(name, _)| name).chain(["skipped", "tokens"]).collect();
        let names = shown.iter().flat_map(|run| &run.curves).map(|(name, _)| &**name);
        let own: Vec<_> = names.filter(|name| seen.insert(name)).map(|name| (name, name)).collect();
        let metrics = TITLES[..4].iter().chain(&own).chain(&TITLES[4..]);
        let mut metrics =
            metrics.filter(|(name, _)| shown.iter().any(|run| !run.spans(name).is_empty()));
        let steps = shown.iter().map(|run| run.steps).max().unwrap_or(0);
        for &(name, title) in metrics.by_ref().take(MOST_METRICS) {
            let axis = if SHARES.contains(&name) { Axis::Share } else { Axis::Any };
            let curves = shown.iter().enumerate().map(|(i, run)| (Pen(i), run.spans(name)));
            let curves: Vec<_> = curves.filter(|(_, spans)| !spans.is_empty()).collect();
            if variants.len() > 1 && curves.iter().all(|(_, spans)| spans.len() == 1) {
                let values = |x: &Variant| x.runs.iter().filter_map(|run| run.last(name)).collect();
                figures.add_dots([name, title], variants, axis, values);
            } else if curves.iter().all(|(_, spans)| is_flat(heights(spans), axis)) {
                figures.leave_out(title, curves.iter().flat_map(|(_, spans)| heights(spans)));
            } else {
                let marked = (runs.len() == 1).then(|| runs[0]);
                let legend = curves.iter().map(|&(pen, _)| (pen, runs[pen.0].name.clone()));
                figures.add(
                    name,
                    title,
                    plot::curves(&curves, steps, axis, marked),
                    legend.collect(),
                );
            }
        }
        if metrics.next().is_some() {
            figures.left_out.push(format!("the metrics after the first {MOST_METRICS}"));
        }
        if runs.len() > shown.len() {
            figures.left_out.push(format!("the runs after the first {MOST_VARIANTS}"));
        }
        figures
    }

    /// Lays the figures out on a page, under one legend for them all.
    pub fn to_html(&self) -> Markup {
        let mut legend = Vec::from_iter(self.all.iter().flat_map(|figure| &figure.legend));
        legend.sort_by_key(|(pen, _)| pen.0);
        legend.dedup_by_key(|(pen, _)| pen.0);
        html! {
            @if !legend.is_empty() {
                p.legend {
                    @for (pen, name) in legend {
                        span { svg width="22" height="10" { (sample(*pen, 0, 5)) } " " (name) }
                    }
                }
            }
            div.charts {
                @for Figure { title, drawing, .. } in &self.all {
                    figure.tall[drawing.height > 350] { figcaption { (title) } (PreEscaped(&drawing.svg)) }
                }
            }
            @if !self.left_out.is_empty() {
                p.note { "Flat or left out: " (self.left_out.join("; ")) "." }
            }
        }
    }
}
