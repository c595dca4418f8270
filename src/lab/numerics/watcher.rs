//! Turning what was seen in a watched step into readings, and following how far weights move.

use std::collections::HashMap;

use serde::{Deserialize, Serialize, Serializer};

use super::collector::{Collector, Location};
use super::reading::{Kind, Reading, share};
use crate::lab::paths::Paths;
use crate::optim::{Step, UpdateStats, WeightChange};
use crate::tensor::each;
use crate::tensor::observer::Statistic;
use crate::tensor::round::{Round, RoundingStats};
use crate::{DType, Format, Phase, Result, Tensor};

/// The names of the [metrics](StepReadings::metrics) that only a watched step has.
pub const WATCHED_METRICS: [&str; 5] =
    ["flushed", "attention_logit", "log_z_squared", "gradient_error", "lost_so_far"];

/// How far some updates asked a parameter's elements to move, and how far they went in that direction.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Movement {
    pub intended: f64,
    achieved: f64,
}

impl Movement {
    /// Returns the share of the intended movement that rounding lost.
    pub fn lost(self) -> f64 {
        share(self.intended - self.achieved, self.intended)
    }

    /// Adds a movement, unless it overflowed, in which case it says nothing about rounding.
    pub fn add(&mut self, intended: f64, achieved: f64) {
        if intended.is_finite() && achieved.is_finite() {
            self.intended += intended;
            self.achieved += achieved;
        }
    }

    /// Returns the movement since `mark`, and advances `mark` to the present.
    pub fn since(self, mark: &mut Self) -> Self {
        let earlier = std::mem::replace(mark, self);
        Self {
            intended: self.intended - earlier.intended,
            achieved: self.achieved - earlier.achieved,
        }
    }
}

/// A parameter's total movement, now and at two earlier times.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct MovementHistory {
    pub now: Movement,
    at_last_reading: Movement,
    /// The total when the diagnosis last looked for lost updates.
    pub at_last_check: Movement,
}

/// Checkpoints hold a history as nested arrays, which the derived `Deserialize` accepts.
impl Serialize for MovementHistory {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let totals = [self.now, self.at_last_reading, self.at_last_check];
        totals.map(|x| [x.intended, x.achieved]).serialize(to)
    }
}

/// How far the gradients of a module's parameters are from their values in the FP32 replay.
#[derive(Default)]
pub struct GradientError {
    pub module: String,
    pub squared_distance: f64,
    squared_norm: f64,
}

impl GradientError {
    /// Returns the distance as a share of the FP32 gradient's norm.
    pub fn relative(&self) -> f64 {
        share(self.squared_distance, self.squared_norm).sqrt()
    }

    fn add(&mut self, other: &Self) {
        self.squared_distance += other.squared_distance;
        self.squared_norm += other.squared_norm;
    }
}

/// A step that has just run under watch, with all that was recorded about it.
pub struct WatchedStep<'a> {
    pub number: u64,
    pub step: &'a Step,
    pub paths: Paths,
    pub collector: Collector,
    pub updates: &'a [UpdateStats],
    /// What the FP32 replay of the step reported, of which only the gradients are used.
    pub exact: Vec<UpdateStats>,
}

/// What a watched step showed.
#[derive(Default)]
pub struct StepReadings {
    /// The readings of the forward pass come first, then the backward pass, and then the update.
    pub readings: Vec<Reading>,
    pub errors: Vec<GradientError>,
    /// Figures for the whole model, under their names in [`WATCHED_METRICS`].
    pub metrics: Vec<(&'static str, f64)>,
}

impl StepReadings {
    fn record(&mut self, metric: &'static str, value: Option<f64>) {
        self.metrics.extend(value.map(|value| (metric, value)));
    }

    fn max(&self, figure: fn(&Reading) -> Option<f64>) -> Option<f64> {
        self.readings.iter().filter_map(figure).reduce(f64::max)
    }
}

/// The part of the watcher that outlasts a step: how far each parameter has moved, by id.
pub type Movements = HashMap<u64, MovementHistory>;

pub(super) fn squared_norm(x: &Tensor) -> Result<f64> {
    // The values are first scaled to about 1, because the squares of a tiny gradient would underflow.
    let [least, greatest] = x.ends()?;
    let unit = least.item()?.abs().max(greatest.item()?.abs()).max(f32::MIN_POSITIVE.into());
    let scaled = (x / unit)?;
    Ok((&scaled * &scaled)?.sum(..)?.item()? * unit * unit)
}

impl WatchedStep<'_> {
    pub fn read(&self, movements: &mut Movements) -> Result<StepReadings> {
        let mut out = StepReadings { readings: self.read_ops(), ..StepReadings::default() };
        let mut flushed = 0.0;
        let mut nonzero = 0.0;
        for x in &out.readings {
            if matches!(x.kind, Kind::Op(Phase::Backward, _)) && x.rounding != Format::FP32.into() {
                flushed += x.underflow * x.nonzero as f64;
                nonzero += x.nonzero as f64;
            }
        }
        out.record("flushed", Some(share(flushed, nonzero)));
        out.record("attention_logit", out.max(|x| x.attention_logit));
        out.record("log_z_squared", out.max(|x| x.log_z_squared));
        self.read_gradients(&mut out)?;
        self.read_updates(movements, &mut out)?;
        Ok(out)
    }

    /// Makes the readings of ops and taps. A tensor that was seen several times, as in several
    /// micro-batches, gets one reading.
    fn read_ops(&self) -> Vec<Reading> {
        let key = |x: &Location| (self.paths.module(x.module), x.kind, x.tensor.clone());
        let mut indices = HashMap::new();
        let mut merged = Vec::<(_, RoundingStats)>::new();
        for (location, stats) in &self.collector.roundings {
            let index = *indices.entry((key(location), stats.rounding)).or_insert(merged.len());
            match merged.get_mut(index) {
                Some((_, sum)) => sum.add(stats),
                None => merged.push((location, stats.clone())),
            }
        }
        let mut readings = Vec::new();
        for (location, stats) in merged {
            let (module, tensor) = match location.kind {
                Kind::Tap(Phase::Forward) => (&*location.tensor, "value"),
                Kind::Tap(_) => (&*location.tensor, "gradient"),
                _ => (self.paths.module(location.module), &*location.tensor),
            };
            let reading = Reading::new(self.number, module, location.kind, tensor, &stats);
            let mut logits = Vec::new();
            let mut log_z = Vec::<f64>::new();
            for (other, statistic) in &self.collector.statistics {
                match statistic {
                    _ if other.kind != location.kind || key(other) != key(location) => {}
                    Statistic::MaxLogit(logit) => logits.push(*logit),
                    Statistic::LogZ(rows) => log_z.extend(rows),
                }
            }
            let mean_square = log_z.iter().map(|x| x * x).sum::<f64>() / log_z.len() as f64;
            readings.push(Reading {
                attention_logit: logits.into_iter().reduce(f64::max),
                log_z: log_z.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())),
                log_z_squared: (!log_z.is_empty()).then_some(mean_square),
                is_tied_head: self.collector.head.ops.contains(&(location.module, reading.op)),
                ..reading
            });
        }
        readings.sort_by_key(|x| x.phase);
        readings
    }

    /// Makes the readings of the parameters' gradients, and compares each with the FP32 replay.
    fn read_gradients(&self, out: &mut StepReadings) -> Result<()> {
        let exact: HashMap<_, _> =
            self.exact.iter().map(|x| (x.parameter.id(), &x.gradient)).collect();
        for UpdateStats { parameter, gradient, .. } in self.updates {
            let Some(gradient) = gradient else { continue };
            let gradient = &gradient.gathered()?;
            let (module, name) = self.paths.split(Some(parameter.id()));
            let stats = Round::to_dtype(DType::F32).stats(gradient)?;
            let mut reading = Reading::new(
                self.number,
                module,
                Kind::Gradient,
                &format!("{name} gradient"),
                &stats,
            );
            if let Some(Some(exact)) = exact.get(&parameter.id())
                && !self.step.skipped
            {
                let exact = &exact.gathered()?;
                let error = GradientError {
                    module: module.into(),
                    squared_distance: squared_norm(&((gradient / self.step.loss_scale)? - exact)?)?,
                    squared_norm: squared_norm(exact)?,
                };
                reading.error = Some(error.relative());
                match out.errors.iter_mut().rfind(|x| x.module == module) {
                    Some(sum) => sum.add(&error),
                    None => out.errors.push(error),
                }
            }
            out.readings.push(reading);
        }
        let mut whole = GradientError::default();
        out.errors.iter().for_each(|error| whole.add(error));
        out.record("gradient_error", (!out.errors.is_empty()).then_some(whole.relative()));
        Ok(())
    }

    /// Makes the readings of each parameter's update and moments.
    fn read_updates(&self, movements: &mut Movements, out: &mut StepReadings) -> Result<()> {
        let mut whole = Movement::default();
        for update in self.updates {
            let Some(WeightChange { before, intended, achieved }) = &update.change else {
                continue;
            };
            let [before, intended, achieved] =
                &each(&[before, intended, achieved], |x| x.gathered())?;
            let id = update.parameter.id();
            let (module, name) = self.paths.split(Some(id));
            let MovementHistory { now, at_last_reading, .. } = movements.entry(id).or_default();
            // Overflow is a matter of the new weights, and the histogram is of the update itself.
            let weights = Round::nearest(update.rounding).stats(&(before + intended)?)?;
            let mut stats = Round::to_dtype(DType::F32).stats(intended)?;
            let moved = (achieved.ne(0)? * intended.ne(0)?)?.sum(..)?.item()? as u64;
            stats.flushed = stats.nonzero().saturating_sub(moved);
            stats.subnormal = 0;
            stats.rounding = update.rounding;
            out.readings.push(Reading {
                overflow: share(weights.overflowed as f64, weights.nonzero() as f64),
                range: weights.range(),
                update_ratio: Some(share(squared_norm(intended)?, squared_norm(before)?).sqrt()),
                lost: Some(now.since(at_last_reading).lost()),
                lost_so_far: Some(now.lost()),
                ..Reading::new(self.number, module, Kind::Update, name, &stats)
            });
            for (i, moment) in (1..).zip(&update.moments) {
                let tensor = format!("{i} of {name}");
                let mut reading = Reading::new(self.number, module, Kind::Moment, &tensor, moment);
                if let Some(bits) = update.packing {
                    let least = bits.least(i - 1);
                    reading.format = bits.to_string();
                    reading.range = [least, least, 1.0];
                }
                out.readings.push(reading);
            }
            whole.add(now.intended, now.achieved);
        }
        out.record("lost_so_far", (!self.step.skipped).then_some(whole.lost()));
        Ok(())
    }
}
