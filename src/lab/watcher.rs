//! Running a step under watch, and making readings of what was seen.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::Reading;
use super::collector::{Collector, Location, TAP};
use super::paths::Paths;
use super::reading::share;
use crate::optim::{Step, UpdateStats, WeightChange};
use crate::tensor::observer::Statistic;
use crate::tensor::round::{Round, RoundingStats};
use crate::{DType, Phase, Result, Rounding, Tensor};

/// The op of the reading of a moment that the recipe rounds.
pub(super) const MOMENT: &str = "moment";

/// Sums of [`UpdateStats::moved`].
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Movement([f64; 2]);

impl Movement {
    pub fn intended(self) -> f64 {
        self.0[0]
    }

    pub fn lost(self) -> f64 {
        share(self.0[0] - self.0[1], self.0[0])
    }

    /// An update that overflowed says nothing of what rounding loses.
    fn add(&mut self, moved: [f64; 2]) {
        if moved.iter().all(|x| x.is_finite()) {
            self.0 = [self.0[0] + moved[0], self.0[1] + moved[1]];
        }
    }

    fn since(self, earlier: Self) -> Self {
        Self([self.0[0] - earlier.0[0], self.0[1] - earlier.0[1]])
    }
}

/// The names of [`StepReadings::gauges`].
pub(super) const GAUGES: [&str; 5] =
    ["flushed", "attention_logit", "log_z_squared", "gradient_error", "lost_so_far"];

/// How far a module's gradient is from that of the FP32 replay.
pub(super) struct GradientError {
    pub module: String,
    /// As [`Reading::error`] has a parameter's.
    pub share: f64,
    pub distance: f64,
}

/// What a watched step showed.
#[derive(Default)]
pub(super) struct StepReadings {
    /// In the order of the passes.
    pub readings: Vec<Reading>,
    pub errors: Vec<GradientError>,
    /// Figures of the whole model.
    pub gauges: Vec<(&'static str, f64)>,
}

/// How far each parameter has moved, by id: so far, as of the last reading, and as the diagnosis's window began.
#[derive(Default)]
pub(super) struct Watcher(pub HashMap<u64, [Movement; 3]>);

fn squares(x: &Tensor) -> Result<f64> {
    // Brought near 1 first, since the squares of a gradient that has underflowed would too.
    let [least, greatest] = x.ends()?.map(|end| end.item());
    let unit = least?.abs().max(greatest?.abs()).max(f32::MIN_POSITIVE.into());
    let scaled = (x / unit)?;
    Ok((&scaled * &scaled)?.sum(..)?.item()? * unit * unit)
}

impl Watcher {
    pub fn add(&mut self, accounts: &[UpdateStats]) {
        accounts.iter().for_each(|x| self.0.entry(x.parameter.id()).or_default()[0].add(x.moved));
    }

    /// How far it has moved so far, and since the last call.
    pub fn close_window(&mut self, account: &UpdateStats) -> [Movement; 2] {
        let [moved, _, start] = self.0.entry(account.parameter.id()).or_default();
        [*moved, moved.since(std::mem::replace(start, *moved))]
    }

    /// The readings of step `number`, whose FP32 replay gave the gradients in `exact`.
    pub fn read(
        &mut self,
        (number, step): (u64, &Step),
        paths: &Paths,
        watch: &Collector,
        [accounts, exact]: [&[UpdateStats]; 2],
    ) -> Result<StepReadings> {
        let mut sight =
            StepReadings { readings: of_ops(number, paths, watch), ..StepReadings::default() };
        let rounded = sight.readings.iter().filter(|x| x.phase == Phase::Backward && x.op != TAP);
        let (flushed, nonzero) =
            rounded.filter(|x| x.format != "fp32").fold((0.0, 0.0), |sum, x| {
                (sum.0 + x.underflow * x.nonzero as f64, sum.1 + x.nonzero as f64)
            });
        sight.gauges.push(("flushed", share(flushed, nonzero)));
        let logits = sight.readings.iter().filter_map(|x| x.attention_logit);
        sight.gauges.extend(logits.reduce(f64::max).map(|x| ("attention_logit", x)));
        let squares = sight.readings.iter().filter_map(|x| x.log_z_squared);
        sight.gauges.extend(squares.reduce(f64::max).map(|x| ("log_z_squared", x)));
        of_gradients(&mut sight, (number, step), paths, [accounts, exact])?;

        let mut whole = Movement::default();
        for account in accounts {
            let Some(change) = &account.change else { continue };
            let (module, name) = paths.split(Some(account.parameter.id()));
            let [moved, earlier, _] = self.0.entry(account.parameter.id()).or_default();
            let (lost, lost_so_far) = (Some(moved.since(*earlier).lost()), Some(moved.lost()));
            let reading = of_update(number, (module, name), account.rounding, change)?;
            sight.readings.push(Reading { lost, lost_so_far, ..reading });
            for (i, moment) in account.moments.iter().enumerate() {
                let site = (module, Phase::Optimizer, MOMENT, &*format!("{} of {name}", i + 1));
                sight.readings.push(Reading::new(number, site, moment));
            }
            whole.add(moved.0);
            *earlier = *moved;
        }
        sight.gauges.extend((!step.skipped).then(|| ("lost_so_far", whole.lost())));
        Ok(sight)
    }
}

/// A tensor that was seen several times, as in several micro-batches, has one reading.
fn of_ops(number: u64, paths: &Paths, watch: &Collector) -> Vec<Reading> {
    let name = |Location { module, phase, op, tensor }: &Location| match (*op, phase) {
        (TAP, Phase::Forward) => (tensor.clone(), *phase, *op, "value".to_owned()),
        (TAP, _) => (tensor.clone(), *phase, *op, "gradient".to_owned()),
        _ => (paths.module(*module).to_owned(), *phase, *op, tensor.clone()),
    };
    let (mut places, mut merged) = (HashMap::<_, usize>::new(), Vec::<(_, RoundingStats)>::new());
    for (site, census) in &watch.roundings {
        match places.entry((name(site), census.rounding)) {
            Entry::Occupied(place) => merged[*place.get()].1.add(census),
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push((name(site), census.clone()));
            }
        }
    }
    merged.sort_by_key(|((_, phase, ..), _)| *phase);
    let reading = |(key, census): &((String, Phase, &'static str, String), RoundingStats)| {
        let here = |site: &Location| site.op == key.2 && name(site) == *key;
        let mut logits = Vec::new();
        let mut logs = Vec::<f64>::new();
        for (_, statistic) in watch.statistics.iter().filter(|(site, _)| here(site)) {
            match statistic {
                Statistic::MaxLogit(logit) => logits.push(*logit),
                Statistic::LogZ(rows) => logs.extend(rows),
            }
        }
        let mean_square = logs.iter().map(|x| x * x).sum::<f64>() / logs.len() as f64;
        Reading {
            attention_logit: logits.into_iter().reduce(f64::max),
            log_z: logs.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())),
            log_z_squared: (!logs.is_empty()).then_some(mean_square),
            ..Reading::new(number, (&key.0, key.1, key.2, &key.3), census)
        }
    };
    merged.iter().map(reading).collect()
}

fn of_gradients(
    sight: &mut StepReadings,
    (number, step): (u64, &Step),
    paths: &Paths,
    [accounts, exact]: [&[UpdateStats]; 2],
) -> Result<()> {
    let exact = exact.iter().filter_map(|x| Some((x.parameter.id(), x.gradient.as_ref()?)));
    let exact: HashMap<_, _> = exact.collect();
    let mut modules: Vec<(&str, [f64; 2])> = Vec::new();
    let error = |[distance, norm]: [f64; 2]| share(distance, norm).sqrt();
    for UpdateStats { parameter, gradient, .. } in accounts {
        let Some(gradient) = gradient else { continue };
        let (module, name) = paths.split(Some(parameter.id()));
        let site = (module, Phase::Backward, "parameter", &*format!("{name} gradient"));
        let mut reading = Reading::new(number, site, &Round::to_dtype(DType::F32).stats(gradient)?);
        if let Some(&exact) = exact.get(&parameter.id()).filter(|_| !step.skipped) {
            let [distance, norm] =
                [squares(&((gradient / step.loss_scale)? - exact)?)?, squares(exact)?];
            reading.error = Some(error([distance, norm]));
            match modules.iter_mut().rfind(|(known, _)| *known == module) {
                Some((_, sums)) => *sums = [sums[0] + distance, sums[1] + norm],
                None => modules.push((module, [distance, norm])),
            }
        }
        sight.readings.push(reading);
    }
    let whole = [0, 1].map(|i| modules.iter().map(|(_, sums)| sums[i]).sum());
    sight.gauges.extend((!modules.is_empty()).then(|| ("gradient_error", error(whole))));
    for (module, sums) in modules {
        let (share, distance) = (error(sums), sums[0].sqrt());
        sight.errors.push(GradientError { module: module.into(), share, distance });
    }
    Ok(())
}

fn of_update(
    number: u64,
    (module, name): (&str, &str),
    rounding: Rounding,
    WeightChange { before, intended, achieved }: &WeightChange,
) -> Result<Reading> {
    let nearest = Round::nearest(rounding);
    let weights = nearest.stats(&(before + intended)?)?;
    let mut census = Round::to_dtype(DType::F32).stats(intended)?;
    let traces = (achieved.ne(0)? * intended.ne(0)?)?.sum(..)?.item()? as u64;
    (census.flushed, census.subnormal) = (census.nonzero().saturating_sub(traces), 0);
    let site = (module, Phase::Optimizer, "update", name);
    Ok(Reading {
        format: rounding.to_string(),
        overflow: share(weights.overflowed as f64, weights.nonzero() as f64),
        range: weights.range(),
        update_ratio: Some(share(squares(intended)?, squares(before)?).sqrt()),
        ..Reading::new(number, site, &census)
    })
}
