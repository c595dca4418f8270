//! Choosing which remedies to try, and trying them while the budget lasts.

use super::blame::Shares;
use super::changes::{self, Change, Remedy};
use super::cost::{extra_bits, extra_bytes, wide_flops};
use super::gap::Gap;
use super::results::{Cure, ModuleHarm};
use super::trials::Trials;
use crate::lab::numerics::examination::{Probes, Sizes};
use crate::{LossScale, Precision, Result};

/// A diagnosis starts no run that would take its steps past this many times those of one run. That
/// leaves room under ten times the examined run's time, though a cure's steps may be slower.
const BUDGET: u64 = 8;
/// A change must close this share of the gap to be a cure.
const LEAST_RECOVERED: f64 = 0.1;
/// A cure that closes this share of the gap needs no other change beside it.
const ENOUGH: f64 = 0.9;
/// A candidate of less promise than this is tried only while no cure is enough.
const PROMISING: f64 = 0.02;
/// Keeping several modules may make at most this share of the products wide.
const MOST_WIDE: f64 = 0.5;

/// A remedy, with the share of the gap that it is expected to close or has been found to close.
struct Candidate {
    remedy: Remedy,
    promise: f64,
    is_tried: bool,
}

pub struct Search<'a> {
    recipe: Precision,
    sizes: &'a Sizes,
    gap: &'a Gap,
    candidates: Vec<Candidate>,
    /// The most of the gap that any cure had closed at the telling step.
    lead: f64,
    pub cures: Vec<Cure>,
    pub rejected: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn new(recipe: Precision, sizes: &'a Sizes, gap: &'a Gap) -> Self {
        let candidates = Vec::new();
        Self { recipe, sizes, gap, candidates, lead: 0.0, cures: Vec::new(), rejected: Vec::new() }
    }

    fn propose(&mut self, remedy: Remedy, promise: f64) {
        let is_known = self.candidates.iter().any(|x| x.remedy == remedy);
        let least = remedy.least_promise(self.recipe);
        // Widening the whole recipe is no cure.
        let is_narrow = wide_flops(self.sizes, self.recipe, &remedy) < 1.0;
        if (promise >= PROMISING || least > 0.0) && !is_known && is_narrow {
            let promise = promise.max(least);
            self.candidates.push(Candidate { remedy, promise, is_tried: false });
        }
    }

    /// Lists the candidates, each with what the measurements so far let one expect of it.
    pub fn propose_all(&mut self, shares: &Shares, probes: &Probes, modules: &[ModuleHarm]) {
        let recipe = self.recipe;
        let keep = |names: Vec<String>| Remedy(vec![Change::Keep(names)]);
        let harmful = Vec::from_iter(modules.iter().take(4).filter(|x| x.harm >= 0.05));
        for count in 1..=harmful.len() {
            let remedy = keep(harmful[..count].iter().map(|x| x.module.clone()).collect());
            let harm = harmful[..count].iter().map(|x| x.harm).sum::<f64>().min(1.0);
            let wide = wide_flops(self.sizes, recipe, &remedy);
            if count == 1 || wide <= MOST_WIDE {
                self.propose(remedy, harm * (1.0 - wide));
            }
        }
        let overflowing =
            self.sizes.modules.iter().filter(|x| probes.overflowing.contains(&x.path));
        let remedy = keep(overflowing.map(|x| x.name.clone()).collect());
        if !probes.overflowing.is_empty() {
            let wide = wide_flops(self.sizes, recipe, &remedy);
            self.propose(remedy, 1.0 - wide);
        }
        for (remedy, (_, left)) in changes::of_products(recipe).into_iter().zip(&probes.candidates)
        {
            let removed = 1.0 - left / probes.lasting_error;
            // Of two remedies that promise the same, the simpler or the sturdier goes first.
            let is_static = matches!(remedy.0[0], Change::LossScale(LossScale::Static(_)));
            let discount = if is_static || remedy.0.len() > 1 { 0.95 } else { 1.0 };
            let wide = wide_flops(self.sizes, recipe, &remedy);
            self.propose(remedy, shares.products * removed * discount * (1.0 - wide));
        }
        self.propose_for_state(shares);
    }

    /// Lists the remedies for the stored weights and moments. No replay can test those, so they go in
    /// the order of their lists.
    fn propose_for_state(&mut self, shares: &Shares) {
        let weights = changes::of_weights(self.recipe);
        let moments = changes::of_moments(self.recipe);
        // One fault can hide another, so that no cure helps alone. Hence one candidate treats all.
        let products =
            self.highest(|x| (x.remedy.kept().is_empty() && x.promise >= 0.1).then_some(x.promise));
        let products = products.map(|index| &self.candidates[index].remedy);
        let firsts =
            Vec::from_iter([products, weights.first(), moments.first()].into_iter().flatten());
        if firsts.len() > 1 {
            self.propose(firsts.into_iter().fold(Remedy::default(), |all, x| all.and(x)), 1.0);
        }
        for (remedies, share) in [(weights, shares.weights), (moments, shares.moments)] {
            for (place, remedy) in (0..).zip(remedies) {
                self.propose(remedy, share.max(0.05) * 0.9f64.powi(place));
            }
        }
    }

    fn best(&self) -> f64 {
        self.cures.first().map_or(0.0, |cure| cure.recovered)
    }

    /// Returns the index of the first candidate with the highest score. One without a score is left out.
    fn highest(&self, score: impl Fn(&Candidate) -> Option<f64>) -> Option<usize> {
        let scored = self.candidates.iter().enumerate().filter_map(|(i, x)| Some((i, score(x)?)));
        scored.reduce(|a, b| if b.1 > a.1 { b } else { a }).map(|(i, _)| i)
    }

    /// Chooses the untried candidate of the most promise. One that is like an earlier trial counts
    /// for less, so that the user gets cures of several kinds.
    fn next_single(&self) -> Option<usize> {
        self.highest(|candidate| {
            let tried = self.candidates.iter().filter(|x| x.is_tried);
            let factor = |x: &Candidate| match &candidate.remedy {
                own if own.resembles(&x.remedy) && own.is_stored() => 0.9,
                own if own.resembles(&x.remedy) => 0.4,
                own if own.overlaps(&x.remedy) => 0.7,
                _ => 1.0,
            };
            let novelty = tried.map(factor).fold(1.0, f64::min);
            let is_wanted = candidate.promise >= PROMISING || self.best() < ENOUGH;
            (is_wanted && !candidate.is_tried).then_some(candidate.promise * novelty)
        })
    }

    /// Adds the best cure so far, joined with the best candidate of another kind, and returns its index.
    fn next_pair(&mut self) -> Option<usize> {
        let best = self.highest(|x| x.is_tried.then_some(x.promise))?;
        let best = &self.candidates[best].remedy;
        let partner = self.highest(|other| {
            let joined = best.and(&other.remedy);
            let is_new = self.candidates.iter().all(|x| {
                x.remedy.recipe(self.recipe) != joined.recipe(self.recipe)
                    || x.remedy.kept() != joined.kept()
                    || !x.is_tried
            });
            let is_cheap = wide_flops(self.sizes, self.recipe, &joined)
                <= MOST_WIDE.max(wide_flops(self.sizes, self.recipe, best));
            let is_valid = joined.recipe(self.recipe).check().is_ok();
            (is_new && is_cheap && is_valid && !best.overlaps(&other.remedy))
                .then_some(other.promise)
        })?;
        let remedy = best.and(&self.candidates[partner].remedy);
        self.candidates.push(Candidate { remedy, promise: 0.0, is_tried: false });
        Some(self.candidates.len() - 1)
    }

    /// Tries candidates in runs of `steps` steps. An improvement of less than `noise` does not count.
    /// It stops at the `wanted` number of cures, if one of those is enough.
    pub fn run(
        &mut self,
        trials: &mut Trials,
        steps: u64,
        noise: f64,
        wanted: usize,
    ) -> Result<()> {
        while self.best() < ENOUGH || self.cures.len() < wanted {
            let runs_left = (BUDGET * steps).saturating_sub(trials.spent) / steps;
            let tried = self.cures.len() + self.rejected.len();
            // Even if replays have used up the budget of a very short run, one cure is tried.
            if runs_left == 0 && tried > 0 {
                break;
            }
            let wants_pair = self.best() < ENOUGH && !self.cures.is_empty() && runs_left <= 2;
            let pair = wants_pair.then(|| self.next_pair()).flatten();
            let single = pair.or_else(|| self.next_single());
            let last = || (self.best() < ENOUGH).then(|| self.next_pair()).flatten();
            let Some(index) = single.or_else(last) else { break };
            self.try_one(trials, index, noise)?;
        }
        Ok(())
    }

    fn try_one(&mut self, trials: &mut Trials, index: usize, noise: f64) -> Result<()> {
        let Self { recipe, sizes, gap, .. } = *self;
        let candidate = &mut self.candidates[index];
        let remedy = &candidate.remedy;
        let least = LEAST_RECOVERED.max(0.4 * self.lead);
        let ending = trials.run_remedy(recipe, remedy, gap, least)?;
        let early = gap.recovered_at(&ending.seen.losses, gap.telling_step()).min(1.0);
        let recovered = ending.loss.map(|loss| gap.recovered(loss));
        candidate.is_tried = true;
        candidate.promise = recovered.unwrap_or(if ending.seen.is_cut { early } else { 0.0 });

        let counts = |share: &f64| *share >= LEAST_RECOVERED && share * gap.size() > noise;
        let Some((loss, recovered)) = ending.loss.zip(recovered.filter(counts)) else {
            self.rejected.push(remedy.to_string());
            return Ok(());
        };
        self.lead = self.lead.max(early);
        let precision = remedy.recipe(recipe);
        let mut flags = Vec::new();
        if precision != recipe {
            flags.extend(["--precision".into(), precision.to_string()]);
        }
        flags.extend(remedy.kept().into_iter().flat_map(|name| ["--keep-fp32".into(), name]));
        self.cures.push(Cure {
            change: remedy.to_string(),
            precision,
            keep_fp32: remedy.kept(),
            flags,
            loss,
            recovered,
            wide_flops: wide_flops(sizes, recipe, remedy),
            extra_bits: extra_bits(recipe, precision),
            extra_bytes: extra_bytes(sizes, recipe, remedy),
        });
        self.cures.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        Ok(())
    }
}
