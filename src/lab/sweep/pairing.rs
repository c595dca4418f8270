//! Holding each run against its twin, which is the FP32 run with the same seed and settings.

use super::PRECISION;
use crate::Precision;
use crate::lab::Outcome;
use crate::lab::run::curve::Span;
use crate::lab::wording::printable;

/// The metrics whose differences from FP32 are followed over time.
pub const PAIRED_METRICS: [&str; 2] = ["loss", "val_loss"];
pub const NO_FP32: &str = "No run is in fp32, so no run is paired with one.";
/// A longer difference is averaged down to this many points at most.
const MOST_POINTS: u64 = 80;

/// How a variant's runs differ from their twins.
#[derive(Clone, Debug, Default)]
pub struct Paired {
    /// The number of runs that have a twin.
    pub pairs: usize,
    /// Each run's final loss minus its twin's, if it has a twin and both have a loss.
    pub by_run: Vec<Option<f64>>,
    /// The difference in each of the [`PAIRED_METRICS`]. A span holds the mean and the range over
    /// the seeds. Both curves are empty for FP32 itself.
    pub curves: [Vec<Span>; 2],
}

impl Paired {
    /// Compares each of the `runs` with its twin.
    pub fn new(runs: &[Outcome], twins: &[Option<&Outcome>]) -> Self {
        let each = || runs.iter().zip(twins.iter().copied());
        let pairs = each().filter_map(|(own, twin)| Some((own, twin?)));
        let others: Vec<_> =
            pairs.clone().filter(|&(own, twin)| !std::ptr::eq(own, twin)).collect();
        Self {
            pairs: pairs.count(),
            by_run: each().map(|(own, twin)| Some(own.loss? - twin?.loss?)).collect(),
            curves: PAIRED_METRICS.map(|metric| difference(&others, metric)),
        }
    }
}

/// Whether one combination of a sweep is the same as `other`, except that its precision is `fp32`.
pub fn is_baseline(settings: &[(String, String)], other: &[(String, String)]) -> bool {
    let is_fp32 = |(key, value): &(String, String)| {
        key == PRECISION && value.parse().is_ok_and(|x: Precision| x == Precision::FP32)
    };
    let mut pairs = settings.iter().zip(other);
    pairs.all(|(own, theirs)| own == theirs || is_fp32(own)) && settings.iter().any(is_fp32)
}

/// Finds a run's twin among runs from anywhere, by all that they state about themselves. `notes`
/// gets the reason why the run has none, or a doubt about the one that it has.
pub fn twin<'a>(
    run: &'a Outcome,
    all: &[&'a Outcome],
    notes: &mut Vec<String>,
) -> Option<&'a Outcome> {
    let is_fp32 = |run: &Outcome| run.setup.get(PRECISION) == Some("fp32");
    if is_fp32(run) {
        return Some(run);
    }
    let obstacles = |twin: &Outcome| run.setup.obstacles(&twin.setup);
    let distance =
        |twin: &&Outcome| (obstacles(twin).len(), run.setup.distinctions(&twin.setup).len());
    let nearest = all.iter().copied().filter(|run| is_fp32(run)).min_by_key(distance);
    let note = match nearest.map(obstacles).as_deref() {
        None => Some(NO_FP32.into()),
        Some([]) if run.setup.get("data").is_some() => None,
        Some([]) => Some("Some runs are paired although they do not state their data.".into()),
        Some(obstacles) => Some(format!(
            "{} is not paired with FP32: it differs from the nearest FP32 run in {}.",
            printable(&run.name),
            obstacles.join(", ")
        )),
    };
    notes.extend(note.filter(|note| !notes.contains(note)));
    nearest.filter(|twin| obstacles(twin).is_empty())
}

/// Averages a metric over groups of `width` steps.
fn grouped(spans: &[Span], width: u64) -> Vec<Span> {
    let group = |span: &Span| span.step.div_ceil(width);
    spans.chunk_by(|a, b| group(a) == group(b)).map(Span::joined).collect()
}

/// Returns a metric's difference between each run and its twin, at the steps where every pair has
/// a finite one.
fn difference(pairs: &[(&Outcome, &Outcome)], metric: &str) -> Vec<Span> {
    let Some((_, first)) = pairs.first() else { return Vec::new() };
    // A long curve is kept as means of 2ⁿ steps, so groups of a greater 2ⁿ hold whole spans.
    let width = match first.spans(metric).len() as u64 {
        ..=MOST_POINTS => 1,
        _ => first.steps.div_ceil(MOST_POINTS).next_power_of_two(),
    };
    let mut curves = Vec::new();
    for (own, twin) in pairs {
        // How often a run validates decides which tokens it reads before the last time.
        let [every, twins] = [own, twin].map(|run| run.setup.get("eval_every"));
        if metric == "val_loss" && every != twins {
            return Vec::new();
        }
        curves.push([own, twin].map(|run| grouped(run.spans(metric), width)));
    }
    let at = |place: &Span| {
        let value = |curve: &Vec<Span>| {
            let span = curve[curve.binary_search_by_key(&place.step, |x| x.step).ok()?];
            (span.count == place.count && span.mean.is_finite()).then_some(span.mean)
        };
        let each = curves.iter().map(|[own, twin]| Some(value(own)? - value(twin)?));
        let each: Vec<_> = each.map(|x| Some(Span::of(place.step, x?))).collect::<Option<_>>()?;
        Some(Span::joined(&each))
    };
    curves[0][1].iter().filter_map(at).collect()
}
