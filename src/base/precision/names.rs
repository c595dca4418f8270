//! The names of recipes, such as `nvfp4+hadamard=0`: a preset or a format, and then any changes.
//!
//! Checkpoints store a recipe's name and compare it as text, so a recipe's name can never change.

use std::fmt;
use std::str::FromStr;

use super::{MomentBits, Precision};
use crate::{Error, Result, Rounding};

const GENERAL: [(&str, Precision); 10] = [
    ("fp32", Precision::FP32),
    ("tf32", Precision::TF32),
    ("bf16", Precision::BF16),
    ("fp16", Precision::FP16),
    ("fp16-unscaled", Precision::FP16_UNSCALED),
    ("fp16-pure", Precision::FP16_PURE),
    ("bf16-pure", Precision::BF16_PURE),
    ("bf16-stochastic", Precision::BF16_STOCHASTIC),
    ("bf16-kahan", Precision::BF16_KAHAN),
    ("fp8", Precision::FP8),
];

/// The published recipes. Of those that are equally near to a recipe, the first one names it.
const PUBLISHED: [(&str, Precision); 10] = [
    ("mxfp8", Precision::MXFP8),
    ("fp8-tensor", Precision::FP8_TENSOR),
    ("fp8-delayed", Precision::FP8_DELAYED),
    ("fp8-row", Precision::FP8_ROW),
    ("fp8-block", Precision::FP8_BLOCK),
    ("mxfp6", Precision::MXFP6),
    ("mxfp4", Precision::MXFP4),
    ("nvfp4", Precision::NVFP4),
    ("int8", Precision::INT8),
    ("bitnet", Precision::BITNET),
];

/// A part of a recipe that `+name=value` sets.
struct Field {
    name: &'static str,
    get: fn(&Precision) -> String,
    set: fn(&mut Precision, &str) -> Result<()>,
}

/// Makes the [`Field`] for a member of `Precision` that `parse` reads and `Display` writes.
macro_rules! field {
    ($name:literal, $member:ident, $parse:expr) => {
        Field {
            name: $name,
            get: |recipe| recipe.$member.to_string(),
            set: |recipe, value| $parse(value).map(|value| recipe.$member = value),
        }
    };
}

/// The parts, in the order in which a name lists them.
const FIELDS: [Field; 17] = [
    Field {
        name: "forward",
        get: |recipe| recipe.forward.to_string(),
        set: |recipe, value| value.parse().map(|x| recipe.set_forward(x, x)),
    },
    field!("backward", backward, str::parse),
    Field {
        name: "forward-inputs",
        get: |recipe| recipe.forward.to_string(),
        set: |recipe, value| value.parse().map(|x| recipe.set_forward(x, recipe.weight_rounding())),
    },
    Field {
        name: "forward-weights",
        get: |recipe| recipe.weight_rounding().to_string(),
        set: |recipe, value| value.parse().map(|x| recipe.set_forward(recipe.forward, x)),
    },
    field!("requantize", requantize, |word| either(word, ["true", "false"])),
    field!("hadamard", hadamard, whole_number),
    field!("wide", wide, str::parse),
    Field {
        name: "attention",
        get: |recipe| WIDTHS[usize::from(!recipe.wide_attention)].into(),
        set: |recipe, value| either(value, WIDTHS).map(|wide| recipe.wide_attention = wide),
    },
    Field {
        name: "head",
        get: |recipe| WIDTHS[usize::from(!recipe.wide_head)].into(),
        set: |recipe, value| either(value, WIDTHS).map(|wide| recipe.wide_head = wide),
    },
    Field {
        name: "wide-layers",
        get: |recipe| format!("{}%", recipe.wide_layers),
        set: |recipe, value| percentage(value).map(|share| recipe.wide_layers = share),
    },
    field!("amax-history", amax_history, whole_number),
    field!("margin", margin, whole_number),
    field!("accumulator", accumulator, str::parse),
    field!("weights", weights, str::parse),
    Field {
        name: "moments",
        get: |x| x.moment_bits.map_or_else(|| x.moments.to_string(), |bits| bits.to_string()),
        set: |recipe, value| {
            let sizes = [MomentBits::Eight, MomentBits::Four];
            recipe.moment_bits = sizes.into_iter().find(|bits| bits.to_string() == value);
            recipe.moments = if recipe.moment_bits.is_some() { "fp32" } else { value }.parse()?;
            Ok(())
        },
    },
    field!("residual", residual, str::parse),
    Field {
        name: "loss-scale",
        get: |recipe| recipe.loss_scale.map_or("none".into(), |scale| scale.to_string()),
        set: |recipe, value| {
            recipe.loss_scale = (value != "none").then(|| value.parse()).transpose()?;
            Ok(())
        },
    },
];

const WIDTHS: [&str; 2] = ["wide", "narrow"];

/// Reads `word` as true if it is the first of two choices, and as false if it is the second.
fn either(word: &str, [yes, no]: [&str; 2]) -> Result<bool> {
    if word != yes && word != no {
        return Err(Error::Setting(format!("{word:?} is not {yes} or {no}")));
    }
    Ok(word == yes)
}

fn whole_number<T: FromStr>(word: &str) -> Result<T> {
    word.parse().map_err(|_| Error::Setting(format!("{word:?} is not a whole number in range")))
}

/// Reads a percentage. The sign is required, since a bare 2 could also mean two layers.
fn percentage(word: &str) -> Result<u32> {
    let number = word.strip_suffix('%').or((word == "0").then_some(word));
    let share = number.and_then(|number| number.trim().parse().ok());
    share.ok_or_else(|| Error::Setting(format!("{word:?} is not a whole percentage, such as 15%")))
}

impl Precision {
    /// Whether this recipe sets a loss scale of its own, as `fp16+loss-scale=256` does.
    pub fn has_own_loss_scale(self) -> bool {
        self.loss_scale != self.name().1.loss_scale
    }

    fn set_forward(&mut self, inputs: Rounding, weights: Rounding) {
        self.forward = inputs;
        self.forward_weights = (weights != inputs).then_some(weights);
    }

    /// Returns this recipe's name, and the recipe that the name starts from. That is a published
    /// recipe if one needs fewer changes, and otherwise whatever gives the shortest name.
    fn name(self) -> (String, Self) {
        let named = |(name, base): (&str, Self)| (format!("{name}{}", self.suffixes(base)), base);
        let changes = |(name, _): &(String, Self)| name.matches('+').count();
        let format = self.forward.format.to_string();
        let plain = Self::base(&format).ok().filter(|_| !self.forward.format.is_integer());
        let general = GENERAL.into_iter().chain(plain.map(|base| (&*format, base))).map(named);
        let shortest = general.min_by_key(|(name, _)| name.len());
        // A variation of a published format is named after that format's own recipe.
        let forward = self.forward.to_string();
        let mut published = PUBLISHED;
        published.sort_by_key(|(name, _)| !forward.starts_with(name));
        shortest
            .into_iter()
            .chain(published.map(named))
            .min_by_key(changes)
            .expect("there are presets")
    }

    /// Lists the `+field=value` suffixes that turn `base` into this recipe.
    fn suffixes(self, mut base: Self) -> String {
        let keeps_weights = self.forward_weights == Some(base.weight_rounding());
        let mut suffixes = String::new();
        for Field { name, get, set } in FIELDS {
            let value = get(&self);
            if value != get(&base) && !(name == "forward" && keeps_weights) {
                suffixes += &format!("+{name}={value}");
                // A value that is out of range is written all the same, for the error that names it.
                _ = set(&mut base, &value);
            }
        }
        suffixes
    }

    /// Applies one `field=value` from a recipe's name.
    fn with_change(mut self, change: &str) -> Result<Self> {
        let (name, value) = change.split_once('=').unwrap_or((change, ""));
        let name = name.trim().replace('_', "-");
        let Some(field) = FIELDS.iter().find(|field| field.name == name) else {
            let known = FIELDS.map(|field| field.name).join(", ");
            return Err(Error::Setting(format!("{change:?} does not set one of {known}")));
        };
        (field.set)(&mut self, value.trim())
            .map_err(|error| Error::Setting(format!("cannot set {name}: {error}")))?;
        Ok(self)
    }

    /// Reads the part of a name before the first `+`.
    fn base(word: &str) -> Result<Self> {
        let presets = [GENERAL, PUBLISHED].concat();
        if let Some((_, preset)) = presets.iter().find(|(name, _)| *name == word.replace('_', "-"))
        {
            return Ok(*preset);
        }
        let rounding: Rounding = word.parse().map_err(|error| {
            let known = Vec::from_iter(presets.iter().map(|(name, _)| *name)).join(", ");
            Error::Setting(format!("{word:?} is not a preset ({known}), and {error}"))
        })?;
        let format = rounding.format;
        if rounding == format.into() {
            return Ok(Self::unscaled(format));
        }
        if word == format!("{format}-scaled") {
            let plain = Self::base(&format.to_string()).ok().filter(|_| !format.is_integer());
            let plain = plain.unwrap_or(Self::unscaled(format));
            return Ok(Self { forward: rounding, backward: rounding, ..plain });
        }
        let preset = if rounding.groups().is_some() { "mxfp8".into() } else { format.to_string() };
        Err(Error::Setting(format!(
            "{word:?} does not say which tensors to round that way; write {preset}+forward={word}, \
             or name backward, weights or moments"
        )))
    }
}

/// Writes a name that parses to this recipe.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().0)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lowered = name.to_lowercase();
        let mut words = lowered.split('+').map(str::trim);
        let base = Self::base(words.next().unwrap_or_default())?;
        let recipe = words.try_fold(base, Self::with_change)?;
        recipe.check().and(Ok(recipe))
    }
}
