//! What a cure costs in wide arithmetic, in scales and in stored bytes.

use super::changes::Remedy;
use crate::lab::numerics::examination::Sizes;
use crate::optim::MIN_PACKED_LEN;
use crate::{Group, MomentBits, Part, Precision, Rounding, Scale, Weights};

/// Returns the share of the products' floating-point operations that `remedy` makes wide.
pub fn wide_flops(sizes: &Sizes, recipe: Precision, remedy: &Remedy) -> f64 {
    let kept = remedy.kept();
    let cured = remedy.recipe(recipe);
    // In a model that marks its parts, the last linear layer is the head.
    let count = sizes.products.iter().filter(|(_, is_attention, _)| !is_attention).count();
    let mut layers =
        (0..count.saturating_sub(1)).map(|index| Part::Layer { index, count: count - 1 });
    let mut wide = 0;
    let mut total = 0;
    for (path, is_attention, flops) in &sizes.products {
        let part =
            if *is_attention { Part::Attention } else { layers.next().unwrap_or(Part::Head) };
        let is_kept = sizes.modules.iter().any(|x| x.path == *path && kept.contains(&x.name));
        let is_wide = |recipe: Precision| recipe.widened(part).is_some();
        wide += if (is_kept || is_wide(cured)) && !is_wide(recipe) { *flops } else { 0 };
        total += flops;
    }
    wide as f64 / total.max(1) as f64
}

/// Returns the bits that the scales of blocks add to each value of a product's factors, when `cured`
/// replaces `recipe`. It is the mean over X, W and G.
pub fn extra_bits(recipe: Precision, cured: Precision) -> f64 {
    let of_one = |rounding: Rounding| {
        let scaling = rounding.groups()?;
        let bits = match scaling.scale {
            Scale::PowerOfTwo | Scale::Floor => 8,
            Scale::TwoLevel(format) => format.bits(),
            Scale::Float | Scale::Delayed | Scale::Mean => 32,
        };
        match scaling.group {
            Group::Block(size) => Some(f64::from(bits) / size as f64),
            Group::Tile(size) => Some(f64::from(bits) / (size as f64).powi(2)),
            Group::Tensor | Group::Row => None,
        }
    };
    let total = |recipe: Precision| {
        recipe.roundings().map(|x| of_one(x).unwrap_or(0.0)).iter().sum::<f64>()
    };
    (total(cured) - total(recipe)) / 3.0
}

/// Returns the bytes that `remedy` adds to the weights and the optimizer's state. A simulated format
/// counts with its own size, and not with that of the FP32 numbers that hold it.
pub fn extra_bytes(sizes: &Sizes, recipe: Precision, remedy: &Remedy) -> i64 {
    let bits = |recipe: Precision, values: usize| {
        let weight = match recipe.weights {
            Weights::Master => 32,
            Weights::Pure(rounding) => rounding.format.bits(),
            Weights::Kahan(rounding) => 2 * rounding.format.bits(),
        };
        let moment = match recipe.moment_bits.filter(|_| values >= MIN_PACKED_LEN) {
            Some(MomentBits::Eight) => 8,
            Some(MomentBits::Four) => 4,
            None => recipe.moments.format.bits(),
        };
        f64::from(weight) + sizes.moments * f64::from(moment)
    };
    let kept = remedy.kept();
    let extra = sizes.modules.iter().map(|module| {
        let cured =
            if kept.contains(&module.name) { Precision::FP32 } else { remedy.recipe(recipe) };
        module.values as f64 * (bits(cured, module.values) - bits(recipe, module.values))
    });
    (extra.sum::<f64>() / 8.0).round() as i64
}
