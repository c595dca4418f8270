//! Drawing one chart as SVG: curves over the steps, or a row of dots for each variant.

use std::error::Error;
use std::ops::Range;

use plotters::prelude::*;

use crate::lab::Outcome;
use crate::lab::run::curve::Span;
use crate::lab::wording::{elided, significant};

pub const WIDTH: u32 = 520;
/// A longer curve is drawn as this many points, each the mean of some steps.
const POINTS: usize = 300;
/// More bands than this would hide one another, so a chart of more curves has none.
const MOST_BANDS: usize = 6;

/// These begin with Okabe and Ito's palette, whose colors color-blind readers can tell apart.
const COLORS: [u32; 12] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x222222, 0x882255, 0x999933,
    0x332288, 0x888888, 0xee3377,
];
const GRID: RGBColor = RGBColor(232, 232, 232);
const AXIS: RGBColor = RGBColor(150, 150, 150);
const FONT: (&str, u32) = ("sans-serif", 15);

/// How a variant is drawn in all the charts. It holds the variant's place in the table.
#[derive(Clone, Copy)]
pub struct Pen(pub usize);

impl Pen {
    fn color(self) -> RGBColor {
        let [_, red, green, blue] = COLORS[self.0 % COLORS.len()].to_be_bytes();
        RGBColor(red, green, blue)
    }

    pub fn css(self) -> String {
        format!("#{:06x}", COLORS[self.0 % COLORS.len()])
    }

    /// Whether the color has been used before, so that the line needs dashes.
    pub fn is_dashed(self) -> bool {
        self.0 >= COLORS.len()
    }
}

/// A chart as an `<svg>` element of [`WIDTH`].
pub struct Drawing {
    pub svg: String,
    pub height: u32,
}

pub type Drawn = Result<Drawing, Box<dyn Error>>;

/// What the vertical axis of a chart of curves measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// The axis is logarithmic if the values are positive and span a factor of 100.
    Any,
    /// The axis is linear, and shows at least the range from 0 to 1%.
    Share,
    /// The axis is linear, and has a line at 0. Each curve has a band from its least to its
    /// greatest value.
    Difference,
}

/// Joins a metric's spans, so that at most [`POINTS`] are left.
fn points(spans: &[Span]) -> impl Iterator<Item = Span> {
    spans.chunks(spans.len().div_ceil(POINTS).max(1)).map(Span::joined)
}

/// Keeps a value so far from overflow that an axis can be laid out for it.
fn bounded(value: f64) -> f64 {
    value.clamp(-1e100, 1e100)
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

/// Labels a tick of a linear axis, whose position may be off by a rounding error.
fn tick(value: f64, axis: &Range<f64>) -> String {
    if value.abs() < 1e-9 * (axis.end - axis.start) { "0".into() } else { significant(value, 5) }
}

/// Draws curves over `steps` steps. A `marked` run gets a line at each finding and a tick at each
/// skipped step.
pub fn curves(all: &[(Pen, &[Span])], steps: u64, axis: Axis, marked: Option<&Outcome>) -> Drawn {
    let finite = |spans| points(spans).filter(|x| x.mean.is_finite()).map(|x| x.map(bounded));
    let mut curves: Vec<Vec<_>> = all.iter().map(|(_, spans)| finite(spans).collect()).collect();
    let least =
        curves.iter().flatten().map(|x| x.min).reduce(f64::min).ok_or("No value is finite.")?;
    let is_wide = least > 0.0 && curves.iter().flatten().any(|x| x.max > 100.0 * least);
    let is_log = axis == Axis::Any && is_wide;
    if is_log {
        curves.iter_mut().flatten().for_each(|x| *x = x.map(f64::log10));
    }

    // A single run's band goes from each point's minimum to its maximum, so that a spike shows
    // however long the run is.
    let has_bands = marked.is_some() || axis == Axis::Difference && all.len() <= MOST_BANDS;
    let drawn = |x: &Span| if has_bands { [x.min, x.max] } else { [x.mean; 2] };
    let always: &[f64] = match axis {
        Axis::Any => &[],
        Axis::Share => &[0.0, 0.01],
        Axis::Difference => &[0.0],
    };
    let heights = axis_range(curves.iter().flatten().flat_map(drawn).chain(always.iter().copied()));
    let extent = heights.end - heights.start;
    let steps = steps.max(1) as f64;

    let height = 250;
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_right(24)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..steps, heights.clone())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(AXIS)
        .label_style(FONT)
        .x_desc("step")
        .x_labels(6.min(steps as usize + 1))
        .y_labels(if is_log { 6.min(extent as usize + 1) } else { 6 })
        .x_label_formatter(&|step| step.round().to_string())
        .y_label_formatter(&|&y| {
            if is_log { significant(10f64.powf(y), 5) } else { tick(y, &heights) }
        })
        .draw()?;
    let pens = all.iter().map(|&(pen, _)| pen);
    for (pen, curve) in pens.clone().zip(&curves).filter(|_| has_bands) {
        let lower = curve.iter().map(|x| (x.step as f64, x.min));
        let upper = curve.iter().map(|x| (x.step as f64, x.max));
        let band: Vec<_> = lower.chain(upper.rev()).collect();
        let opacity = if all.len() > 1 { 0.15 } else { 0.25 };
        chart.draw_series([Polygon::new(band, pen.color().mix(opacity))])?;
    }
    if axis == Axis::Difference {
        chart.draw_series([PathElement::new([(0.0, 0.0), (steps, 0.0)], BLACK.mix(0.6))])?;
    }
    if let Some(run) = marked {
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
    for (pen, curve) in pens.zip(&curves) {
        let means = curve.iter().map(|x| (x.step as f64, x.mean));
        let line = pen.color().stroke_width(2);
        if pen.is_dashed() {
            let sparse = means.clone().step_by(curve.len().div_ceil(60).max(1));
            chart.draw_series(DashedLineSeries::new(sparse, 8, 5, line))?;
        } else {
            chart.draw_series(LineSeries::new(means.clone(), line))?;
        }
        if curve.len() <= 20 {
            chart.draw_series(means.map(|point| Circle::new(point, 3, pen.color().filled())))?;
        }
    }
    area.present()?;
    drop((chart, area));
    Ok(Drawing { svg, height })
}

/// A variant's name, and one finite value from each of its seeds.
pub struct Row<'a> {
    pub pen: Pen,
    pub name: &'a str,
    pub values: Vec<f64>,
}

/// Draws each row as its name over a dot for each value, with a bar at their mean.
pub fn dots(rows: &[Row], axis: Axis) -> Drawn {
    let values = rows.iter().flat_map(|row| &row.values).map(|&value| bounded(value));
    let widths = axis_range(values.chain((axis != Axis::Any).then_some(0.0)));
    let count = rows.len() as f64;
    let height = 38 * rows.len() as u32 + 40;
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_left(68)
        .margin_right(24)
        .x_label_area_size(24)
        .build_cartesian_2d(widths.clone(), 0.0..count)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(AXIS)
        .label_style(FONT)
        .x_labels(6)
        .x_label_formatter(&|&x| tick(x, &widths))
        .draw()?;
    if axis == Axis::Difference {
        chart.draw_series([PathElement::new([(0.0, 0.0), (0.0, count)], BLACK.mix(0.3))])?;
    }
    for (i, Row { pen, name, values }) in rows.iter().enumerate() {
        let top = count - i as f64;
        let y = top - 0.7;
        let each: Vec<_> = values.iter().map(|&value| Span::of(0, bounded(value))).collect();
        let Span { mean, min, max, .. } = Span::joined(&each);
        let color = pen.color();
        chart.draw_series([Text::new(elided(name, 56), (widths.start, top - 0.1), FONT)])?;
        chart.draw_series([
            PathElement::new([(widths.start, top), (widths.end, top)], GRID.stroke_width(1)),
            PathElement::new([(min, y), (max, y)], color.mix(0.3).stroke_width(8)),
            PathElement::new([(mean, y - 0.2), (mean, y + 0.2)], color.stroke_width(2)),
        ])?;
        chart.draw_series(each.iter().map(|x| Circle::new((x.mean, y), 4, color.filled())))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(Drawing { svg, height })
}
