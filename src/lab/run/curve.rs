//! A metric over time, in memory that does not grow with the run.

const MOST_SPANS: usize = 2048;

/// A summary of a metric over some neighboring steps.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The last of the steps.
    pub step: u64,
    /// The number of values.
    pub count: u64,
    pub mean: f64,
    pub min: f64,
    pub max: f64,
}

impl Span {
    pub fn of(step: u64, value: f64) -> Self {
        Self { step, count: 1, mean: value, min: value, max: value }
    }

    /// Joins one or more spans. Those that are not finite are left out of the figures, unless no
    /// span is finite.
    pub fn joined(spans: &[Self]) -> Self {
        let last = spans[spans.len() - 1];
        let finite = spans.iter().filter(|x| x.mean.is_finite());
        let total = finite.clone().map(|x| x.count as f64).sum::<f64>();
        let parts = finite.map(|&x| Self { mean: x.mean * (x.count as f64 / total), ..x });
        let whole = parts.reduce(|a, b| Self {
            mean: a.mean + b.mean,
            min: a.min.min(b.min),
            max: a.max.max(b.max),
            ..b
        });
        Self {
            step: last.step,
            count: spans.iter().map(|x| x.count).sum(),
            ..whole.unwrap_or(last)
        }
    }

    /// Applies an increasing function to the three figures.
    pub fn map(self, f: fn(f64) -> f64) -> Self {
        Self { mean: f(self.mean), min: f(self.min), max: f(self.max), ..self }
    }
}

/// A metric's values by step. When the curve is full, neighboring spans merge. The last span always
/// holds the latest value alone.
#[derive(Clone, Debug, Default)]
pub struct Curve {
    pub spans: Vec<Span>,
    merges: u32,
}

impl Curve {
    /// Adds a value. A second value for the latest step replaces the first.
    pub fn record(&mut self, step: u64, value: f64) {
        if self.spans.pop_if(|last| last.step == step).is_none() {
            if let [.., before, last] = &mut self.spans[..]
                && before.count < 1 << self.merges
            {
                *before = Span::joined(&[*before, *last]);
                self.spans.pop();
            }
            if self.spans.len() == MOST_SPANS {
                self.spans = self.spans.chunks(2).map(Span::joined).collect();
                self.merges += 1;
            }
        }
        self.spans.push(Span::of(step, value));
    }
}

/// Returns the mean of the last twentieth of `spans`, or the latest value if that is not finite.
pub(super) fn tail(spans: &[Span]) -> Option<f64> {
    let last = spans.last()?.mean;
    let tail = &spans[spans.len() - spans.len().div_ceil(20)..];
    Some(if last.is_finite() { Span::joined(tail).mean } else { last })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_stays_small_and_keeps_its_spike_its_tail_and_its_last_value() {
        let mut curve = Curve::default();
        for step in 1..=100_000 {
            curve.record(step, -1.0);
            curve.record(
                step,
                match step {
                    777 => 1e6,
                    778 => f64::NAN,
                    _ => step as f64,
                },
            );
            assert!(
                curve.spans.capacity() <= MOST_SPANS
                    && (step > 2048 || curve.spans.len() as u64 == step)
            );
        }
        let whole = Span::joined(&curve.spans);
        assert_eq!((whole.count, whole.min, whole.max), (100_000, 1.0, 1e6));
        let last = curve.spans.last().unwrap();
        assert_eq!([last.mean, last.min, last.max], [1e5; 3]);
        assert!((tail(&curve.spans).unwrap() - 97_500.0).abs() < 64.0);
    }
}
