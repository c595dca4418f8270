//! A metric over time, in memory that does not grow with the run.

const MOST_SPANS: usize = 2048;

/// The values of neighbouring steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    /// The last of them.
    pub step: u64,
    count: u64,
    /// Their mean, least and greatest.
    pub values: [f64; 3],
}

impl Span {
    /// Of at least one. Values that are not finite are left out, unless all are.
    pub fn joined(spans: &[Self]) -> Self {
        let (last, finite) =
            (spans[spans.len() - 1], spans.iter().filter(|x| x.values[0].is_finite()));
        let total = finite.clone().map(|x| x.count as f64).sum::<f64>();
        let parts =
            finite.map(|x| [x.values[0] * (x.count as f64 / total), x.values[1], x.values[2]]);
        let values = parts.reduce(|a, b| [a[0] + b[0], a[1].min(b[1]), a[2].max(b[2])]);
        Self {
            step: last.step,
            count: spans.iter().map(|x| x.count).sum(),
            values: values.unwrap_or(last.values),
        }
    }
}

/// As it fills, neighbouring spans merge. The last is always the latest value alone.
#[derive(Clone, Debug, Default)]
pub(super) struct Curve {
    pub spans: Vec<Span>,
    merges: u32,
}

impl Curve {
    /// A second value for the latest step replaces the first.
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
        self.spans.push(Span { step, count: 1, values: [value; 3] });
    }

    /// The mean of the last twentieth, which is not finite if the latest value is not.
    pub fn tail(&self) -> Option<f64> {
        let (last, len) = (self.spans.last()?.values[0], self.spans.len());
        Some(if last.is_finite() {
            Span::joined(&self.spans[len - len.div_ceil(20)..]).values[0]
        } else {
            last
        })
    }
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
        assert_eq!((whole.count, whole.values[1], whole.values[2]), (100_000, 1.0, 1e6));
        assert_eq!(curve.spans.last().unwrap().values, [1e5; 3]);
        assert!((curve.tail().unwrap() - 97_500.0).abs() < 64.0);
    }
}
