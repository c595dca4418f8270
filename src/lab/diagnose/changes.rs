//! The changes to a recipe that may cure it. None of them widens the whole recipe.

use std::fmt;
use std::mem::{Discriminant, discriminant};

use crate::{
    Accumulator, Format, Group, LossScale, MomentBits, Precision, Rounding, Scale, Scaling, Weights,
};

/// The number of values that share a scale, in a cure that scales by blocks.
const BLOCK: usize = 32;

/// The roundings of a recipe's products that a change applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum Passes {
    Forward,
    Backward,
    Both,
}

#[derive(Clone, PartialEq)]
pub enum Change {
    /// Keeps the modules of these names in FP32.
    Keep(Vec<String>),
    LossScale(LossScale),
    /// Gives each tensor that has no scale a power of two.
    ScaleTensors,
    ScaleBlocks(Passes),
    /// Replaces a scale that clamps with one that holds the largest value.
    RoundScaleUp,
    /// Takes away the margin of delayed scales.
    NoMargin,
    Stochastic(Passes),
    /// Moves this many bits from the fraction to the exponent or the integer part, or back.
    Split(Passes, i32),
    Hadamard,
    WideAttention,
    WideHead,
    WideLayers,
    PromoteSums,
    WideResidual,
    Weights(Weights),
    Moments(Rounding),
    PackMoments,
}

/// One or more changes that are tried together.
#[derive(Clone, Default, PartialEq)]
pub struct Remedy(pub Vec<Change>);

fn in_blocks(rounding: Rounding) -> Rounding {
    match rounding.groups().map(|scaling| scaling.group) {
        Some(Group::Block(..=BLOCK)) => rounding,
        Some(Group::Tile(size @ ..=BLOCK)) => {
            rounding.scaled_by(Scaling { group: Group::Block(size), ..rounding.scaling })
        }
        _ => rounding.scaled_by(Scaling::new(Group::Block(BLOCK), Scale::Float)),
    }
}

fn without_clamping(rounding: Rounding) -> Rounding {
    let scale = match rounding.groups().map(|scaling| scaling.scale) {
        Some(Scale::Floor) => Scale::PowerOfTwo,
        Some(Scale::Delayed | Scale::Mean) => Scale::Float,
        _ => return rounding,
    };
    rounding.scaled_by(Scaling::new(rounding.scaling.group, scale))
}

impl Passes {
    /// Changes each simulated rounding of these passes, unless it is as wide as BF16.
    fn map(self, recipe: &mut Precision, change: impl Fn(Rounding) -> Rounding) {
        let is_simulated = recipe.is_simulated();
        let is_wide = |x: Rounding| x.is_exact() || x.is_native() && x.format != Format::FP16;
        let change = |x: Rounding| if !is_simulated || is_wide(x) { x } else { change(x) };
        if self != Self::Backward {
            let weights = change(recipe.weight_rounding());
            recipe.forward = change(recipe.forward);
            recipe.forward_weights = (weights != recipe.forward).then_some(weights);
        }
        if self != Self::Forward {
            recipe.backward = change(recipe.backward);
        }
    }
}

impl Change {
    fn apply(&self, recipe: &mut Precision) {
        let scaled = |x: Rounding| if x.scaled { x } else { x.scaled() };
        match *self {
            Self::Keep(_) => {}
            Self::LossScale(scale) => recipe.loss_scale = Some(scale),
            Self::ScaleTensors => Passes::Both.map(recipe, scaled),
            Self::ScaleBlocks(passes) => passes.map(recipe, in_blocks),
            Self::RoundScaleUp => Passes::Both.map(recipe, without_clamping),
            Self::NoMargin => recipe.margin = 0,
            Self::Stochastic(passes) => passes.map(recipe, Rounding::stochastic),
            Self::Split(passes, bits) => passes.map(recipe, |x| {
                let format = x.format.resplit(bits).filter(|_| !x.is_native());
                Rounding { format: format.unwrap_or(x.format), ..x }
            }),
            Self::Hadamard => recipe.hadamard = recipe.hadamard.max(16),
            Self::WideAttention => recipe.wide_attention = true,
            Self::WideHead => recipe.wide_head = true,
            Self::WideLayers => recipe.wide_layers = recipe.wide_layers.max(25),
            Self::PromoteSums => {
                if let Accumulator::H100 { promoted } | Accumulator::Ada { promoted } =
                    &mut recipe.accumulator
                {
                    *promoted = true;
                }
            }
            Self::WideResidual => recipe.residual = Format::FP32,
            Self::Weights(weights) => recipe.weights = weights,
            Self::Moments(rounding) => {
                recipe.moments = rounding;
                recipe.moment_bits = None;
            }
            Self::PackMoments => {
                recipe.moments = Format::FP32.into();
                recipe.moment_bits = Some(MomentBits::Eight);
            }
        }
    }
}

impl Remedy {
    pub fn recipe(&self, mut recipe: Precision) -> Precision {
        self.0.iter().for_each(|change| change.apply(&mut recipe));
        recipe
    }

    /// The names of the modules that this keeps in FP32.
    pub fn kept(&self) -> Vec<String> {
        let lists =
            self.0.iter().map(|x| if let Change::Keep(names) = x { &names[..] } else { &[] });
        lists.flatten().cloned().collect()
    }

    fn kinds(&self) -> Vec<Discriminant<Change>> {
        // A wide head and a kept module are two ways to do one thing.
        let keep = discriminant(&Change::Keep(Vec::new()));
        let kind = |x| if x == &Change::WideHead { keep } else { discriminant(x) };
        self.0.iter().map(kind).collect()
    }

    /// Whether this has a kind of change that `other` has too.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.kinds().iter().any(|kind| other.kinds().contains(kind))
    }

    /// Whether this has the same kinds of changes as `other`.
    pub fn resembles(&self, other: &Self) -> bool {
        self.kinds() == other.kinds()
    }

    /// Whether this changes how the weights or the moments are stored.
    pub fn is_stored(&self) -> bool {
        self.0
            .iter()
            .any(|x| matches!(x, Change::Weights(_) | Change::Moments(_) | Change::PackMoments))
    }

    /// What to expect of this remedy at the least, whatever the replays say. They measure the
    /// gradient at the harmed run's own weights, which can hide what a better fit does over a run.
    pub fn least_promise(&self, recipe: Precision) -> f64 {
        match (&self.0[..], recipe.loss_scale) {
            ([Change::NoMargin], _) => 0.5,
            // A dynamic scale may overflow in a replay, since it has had no steps to come down.
            ([Change::LossScale(LossScale::Dynamic)], Some(LossScale::Static(65536.0..))) => 1.0,
            ([Change::ScaleBlocks(Passes::Both)], _) => 0.016,
            ([Change::ScaleBlocks(Passes::Forward)], _) => 0.015,
            ([Change::ScaleBlocks(_) | Change::RoundScaleUp, ..], _) => 0.01,
            _ => 0.0,
        }
    }

    pub fn and(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }
}

/// Makes remedies of those lists in which every change does something, and drops any that repeat.
fn distinct(recipe: Precision, lists: Vec<Vec<Change>>) -> Vec<Remedy> {
    let mut seen = vec![recipe];
    let mut remedies = Vec::from_iter(lists.into_iter().map(Remedy));
    remedies.retain(|remedy| {
        let changed = remedy.recipe(recipe);
        let is_new = changed.check().is_ok() && !seen.contains(&changed);
        seen.push(changed);
        is_new
    });
    remedies
}

/// Lists the remedies for the forward and backward passes of `recipe`, with the simplest first.
pub fn of_products(recipe: Precision) -> Vec<Remedy> {
    use Change::*;
    use Passes::*;
    let mut singles = vec![WideResidual];
    let scale = recipe.loss_scale.unwrap_or(crate::LossScale::Static(1.0));
    let has_short_range = !recipe.backward.scaled && recipe.backward.format.max() < 1e30;
    if has_short_range || recipe.wide == Format::FP16 || scale != crate::LossScale::Static(1.0) {
        let scales = [1.0, 1024.0].map(crate::LossScale::Static);
        let others = [crate::LossScale::Dynamic].into_iter().chain(scales).filter(|&x| x != scale);
        singles.extend(others.map(LossScale));
    }
    let mut pairs = Vec::new();
    if recipe.is_simulated() {
        singles.extend([ScaleTensors, NoMargin, RoundScaleUp, PromoteSums, Hadamard]);
        singles.extend([Backward, Forward, Both].map(Stochastic));
        singles.extend([Backward, Forward, Both].map(ScaleBlocks));
        singles.extend([WideHead, WideAttention, WideLayers]);
        for (passes, rounding) in [(Forward, recipe.forward), (Backward, recipe.backward)] {
            // An exponent bit doubles the number of binades, whereas an integer bit adds only one.
            let bits = if rounding.format.is_fixed_point() { 4 } else { 1 };
            singles.extend([Split(passes, bits), Split(passes, -bits)]);
        }
        // A format of few bits needs both a fitting range and unbiased gradients.
        pairs.extend([ScaleTensors, ScaleBlocks(Both)].map(|x| vec![x, Stochastic(Backward)]));
        // With a scale, most of a long exponent is better spent on the fraction.
        pairs.push(vec![ScaleTensors, Split(Both, -3)]);
    }
    distinct(recipe, singles.into_iter().map(|change| vec![change]).chain(pairs).collect())
}

/// Lists the remedies for the stored weights of `recipe`, with the likeliest first.
pub fn of_weights(recipe: Precision) -> Vec<Remedy> {
    let Some(own) = recipe.weights.rounding().filter(|x| !x.is_exact()) else { return Vec::new() };
    let nearest = Rounding { stochastic: false, ..own };
    let mut all = vec![Weights::Kahan(nearest), Weights::Pure(own.stochastic())];
    if !nearest.is_native() {
        // In few bits, Kahan summation's compensation is itself lost to rounding.
        all.reverse();
        let scaled = if own.scaled { nearest } else { nearest.scaled() };
        all.extend([Weights::Kahan(scaled), Weights::Kahan(scaled.stochastic())]);
        all.insert(1, Weights::Pure(in_blocks(own).stochastic()));
    }
    distinct(recipe, all.into_iter().map(|x| vec![Change::Weights(x)]).collect())
}

/// Lists the remedies for the moments of `recipe`, with the likeliest first.
pub fn of_moments(recipe: Precision) -> Vec<Remedy> {
    let own = recipe.moments;
    let bf16 = Rounding::to(Format::BF16);
    let mut all = Vec::new();
    if recipe.moment_bits.is_some() {
        all.extend([Change::PackMoments, Change::Moments(bf16)]);
    } else if !own.is_exact() {
        all.extend([Change::Moments(bf16), Change::PackMoments]);
        // A format that is smaller than 16 bits first gets the cure that costs the fewest bytes.
        all.rotate_left(usize::from(own.format.bits() < 16));
        let scaled = if own.scaled { own } else { own.scaled() };
        all.extend([scaled, own.stochastic(), scaled.stochastic()].map(Change::Moments));
    }
    distinct(recipe, all.into_iter().map(|change| vec![change]).collect())
}

impl fmt::Display for Passes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "the forward pass",
            Self::Backward => "the gradients",
            Self::Both => "both passes",
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keep(names) => write!(f, "keep {} in FP32", names.join(", ")),
            Self::LossScale(LossScale::Dynamic) => write!(f, "make the loss scale dynamic"),
            Self::LossScale(scale) => write!(f, "set the loss scale to {scale}"),
            Self::ScaleTensors => write!(f, "scale each tensor"),
            Self::ScaleBlocks(passes) => write!(f, "scale {passes} in small blocks"),
            Self::RoundScaleUp => write!(f, "use scales that hold the largest value"),
            Self::NoMargin => write!(f, "leave no margin in the delayed scales"),
            Self::Stochastic(passes) => write!(f, "round {passes} stochastically"),
            Self::Split(passes, 1..) => write!(f, "trade precision for range in {passes}"),
            Self::Split(passes, _) => write!(f, "trade range for precision in {passes}"),
            Self::Hadamard => write!(f, "add a Hadamard transform"),
            Self::WideAttention => write!(f, "keep attention's own products wide"),
            Self::WideHead => write!(f, "keep the head wide"),
            Self::WideLayers => write!(f, "keep the last quarter of the layers wide"),
            Self::PromoteSums => write!(f, "promote the sums to FP32"),
            Self::WideResidual => write!(f, "keep the residual stream in FP32"),
            Self::Weights(weights) => write!(f, "store the weights as {weights}"),
            Self::Moments(rounding) => write!(f, "store the moments as {rounding}"),
            Self::PackMoments => write!(f, "pack the moments to 8 bits"),
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&Vec::from_iter(self.0.iter().map(Change::to_string)).join(", and "))
    }
}
