//! Dividing a recipe's damage among its passes and its modules.
//!
//! Replays show what the products do to the gradient, but not what the stored weights and moments do
//! over many steps. So short runs first divide the gap in loss among those three.

use std::collections::HashMap;

use super::gap::Gap;
use super::results::{ModuleHarm, PassHarm};
use super::trials::Trials;
use crate::lab::numerics::examination::{ModuleSize, Probes, Sizes};
use crate::{Format, Precision, Result, Rounding, Weights};

const EXACT: Rounding = Rounding::to(Format::FP32);

/// The shares of the damage that the products, the stored weights and the moments cause.
pub struct Shares {
    pub products: f64,
    pub weights: f64,
    pub moments: f64,
}

fn rounds_weights(recipe: Precision) -> bool {
    recipe.weights.rounding().is_some_and(|rounding| !rounding.is_exact())
}

fn rounds_moments(recipe: Precision) -> bool {
    !recipe.moments.is_exact() || recipe.moment_bits.is_some()
}

/// Whether the recipe rounds anything that it stores between steps.
pub fn rounds_state(recipe: Precision) -> bool {
    rounds_weights(recipe) || rounds_moments(recipe)
}

/// Lists each pass whose products `recipe` rounds, with the recipe in which that pass is exact.
pub fn ablations(recipe: Precision) -> Vec<(&'static str, Precision)> {
    // A recipe whose passes differ is simulated, and then has no 16-bit residual stream.
    let residual = if recipe.is_simulated() { recipe.residual } else { Format::FP32 };
    // FP8 tensor cores cannot take an exact factor, so their short sums go with it.
    let accumulator = crate::Accumulator::Native;
    let forward_weights = Some(recipe.weight_rounding());
    let base = Precision { forward_weights, residual, accumulator, ..recipe };
    let all = [
        ("forward-inputs", Precision { forward: EXACT, ..base }),
        ("forward-weights", Precision { forward_weights: Some(EXACT), ..base }),
        ("backward", Precision { backward: EXACT, ..base }),
    ];
    all.into_iter().filter(|(_, ablation)| *ablation != base).collect()
}

impl Shares {
    /// The shares when there is no gap to divide, and the gradient's error is all that was measured.
    pub const OF_GRADIENT: Self = Self { products: 1.0, weights: 0.0, moments: 0.0 };

    /// Makes the moments exact and then the weights too, and sees how much of the gap each closes.
    /// A run is left out if its result is known, as when the products `are_accurate`.
    pub fn measure(
        trials: &mut Trials,
        recipe: Precision,
        gap: &Gap,
        are_accurate: bool,
    ) -> Result<Self> {
        if !rounds_state(recipe) {
            return Ok(Self::OF_GRADIENT);
        }
        let exact_moments = Precision { moments: EXACT, moment_bits: None, ..recipe };
        let exact_state = Precision { weights: Weights::Master, ..exact_moments };
        let state = match are_accurate {
            true => 1.0,
            false => {
                trials.run_short("Training with exact weights and moments", exact_state, gap)?
            }
        };
        let moments = match (rounds_weights(recipe), rounds_moments(recipe)) {
            (_, false) => 0.0,
            (false, true) => state,
            (true, true) => trials.run_short("Training with exact moments", exact_moments, gap)?,
        };
        Ok(Self { products: 1.0 - state, weights: (state - moments).max(0.0), moments })
    }

    pub fn passes(&self, recipe: Precision, probes: &Probes) -> Vec<PassHarm> {
        let mut passes = Vec::new();
        for ((pass, _), (_, left)) in ablations(recipe).into_iter().zip(&probes.ablations) {
            passes.push(PassHarm { pass, harm: self.products * probes.ranking.removed(*left) });
        }
        let weights = PassHarm { pass: "weights", harm: self.weights };
        let moments = PassHarm { pass: "moments", harm: self.moments };
        passes.extend(rounds_weights(recipe).then_some(weights));
        passes.extend(rounds_moments(recipe).then_some(moments));
        passes.sort_by(|a, b| b.harm.total_cmp(&a.harm));
        passes
    }

    pub fn modules(&self, sizes: &Sizes, probes: &Probes) -> Vec<ModuleHarm> {
        let in_products: HashMap<_, _> = probes.ranking.harms().into_iter().collect();
        // A module's part of a stored pass is its part of what that lost, or else of the values.
        let parts = |lost: &HashMap<String, f64>| {
            let has_lost = lost.values().any(|&amount| amount > 0.0);
            let amount = |x: &ModuleSize| match has_lost {
                true => lost.get(&x.path).copied().unwrap_or(0.0),
                false => x.values as f64,
            };
            let total = sizes.modules.iter().map(amount).sum::<f64>().max(f64::MIN_POSITIVE);
            Vec::from_iter(sizes.modules.iter().map(|module| amount(module) / total))
        };
        let in_weights = parts(&probes.lost_movement);
        let in_moments = parts(&probes.lost_moments);
        let harm_of = |(i, size): (usize, &ModuleSize)| ModuleHarm {
            module: size.name.clone(),
            harm: self.products * in_products.get(&*size.path).unwrap_or(&0.0)
                + self.weights * in_weights[i]
                + self.moments * in_moments[i],
            is_tied_head: size.is_tied_head,
        };
        let mut modules = Vec::from_iter(sizes.modules.iter().enumerate().map(harm_of));
        modules.sort_by(|a, b| b.harm.total_cmp(&a.harm));
        modules
    }
}
