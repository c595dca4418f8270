//! The keys of a `config.json` that describe rotary embeddings.
//!
//! Version 4 of `transformers` writes `rope_theta` beside `rope_scaling`, and version 5 writes both
//! inside `rope_parameters`. halfstep reads either, and writes both.

use serde_json::{Map, Value, json};

use super::ensure;
use crate::models::decoder::rope::{Frequencies, Scaling};
use crate::models::hf::json::Json;
use crate::{Error, Result};

/// The base of one kind of rotary embedding, with the other keys of its object.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeKeys {
    pub base: f64,
    pub scaling: Json,
}

/// Takes the object under `key` out of `json`. It is empty if there is none.
pub fn take_object(json: &mut Json, key: &str) -> Result<Json> {
    let object = json.get::<Option<Map<_, _>>>(key, None)?;
    json.0.shift_remove(key);
    Ok(Json(object.unwrap_or_default()))
}

fn kind(scaling: &Json) -> Result<String> {
    scaling.get("rope_type", scaling.get("type", String::from("default"))?)
}

impl RopeKeys {
    /// Takes the keys of a model with one kind of rotary embedding. As in `transformers`,
    /// `rope_scaling` replaces the whole of `rope_parameters`.
    pub fn take(json: &mut Json, default_base: f64) -> Result<Self> {
        let new = take_object(json, "rope_parameters")?;
        let old = take_object(json, "rope_scaling")?;
        Self::new(if old.0.is_empty() { new } else { old }, json.get("rope_theta", default_base)?)
    }

    /// Reads one object, whose own `rope_theta` comes before `base`.
    pub fn new(mut scaling: Json, base: f64) -> Result<Self> {
        scaling.require("partial_rotary_factor", json!(1))?;
        if let Some((key, _)) = scaling.0.iter().find(|(_, value)| value.is_object()) {
            return Err(Error::Setting(format!("rope_parameters for {key:?} are not supported")));
        }
        let base = scaling.get("rope_theta", base)?;
        scaling.0.shift_remove("rope_theta");
        match kind(&scaling)?.as_str() {
            "default" => scaling.0.clear(),
            other => drop(scaling.0.shift_insert(0, "rope_type".into(), other.into())),
        }
        Ok(Self { base, scaling })
    }

    /// The object as version 5 writes it.
    pub fn parameters(&self) -> Value {
        let mut all = json!({ "rope_theta": self.base, "rope_type": "default" });
        self.scaling.0.iter().for_each(|(key, value)| all[key] = value.clone());
        all
    }

    /// Checks and interprets the keys, for a model with this `context` and the other keys in `file`.
    pub fn frequencies(&self, context: usize, file: &Json) -> Result<Frequencies> {
        let base = self.base;
        ensure(base > 0.0 && base.is_finite(), format!("rope_theta must be positive, not {base}"))?;
        let scaling = self.read_scaling(context as f64, file).map_err(|error| {
            Error::Setting(format!("in rope_parameters or rope_scaling, {error}"))
        })?;
        Ok(Frequencies { base, scaling })
    }

    fn read_scaling(&self, context: f64, file: &Json) -> Result<Scaling> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let keys = &self.scaling;
        let required = |key: &str| {
            keys.positive(key)?.ok_or_else(|| Error::Setting(format!("{key} is missing")))
        };
        let original = || Ok::<_, Error>(file.positive(ORIGINAL)?.or(keys.positive(ORIGINAL)?));
        match kind(keys)?.as_str() {
            "default" => Ok(Scaling::None),
            "linear" => Ok(Scaling::Linear { factor: required("factor")? }),
            "llama3" => {
                let low_freq_factor = required("low_freq_factor")?;
                let high_freq_factor = required("high_freq_factor")?;
                let reason = "high_freq_factor must be above low_freq_factor";
                ensure(high_freq_factor > low_freq_factor, reason.into())?;
                let original = original()?.unwrap_or(context);
                let factor = required("factor")?;
                Ok(Scaling::Llama3 { factor, original, low_freq_factor, high_freq_factor })
            }
            "yarn" => {
                ensure(self.base > 1.0, "yarn needs a rope_theta above 1".into())?;
                let original = original()?.unwrap_or(context);
                let factor = keys.positive("factor")?.unwrap_or(context / original);
                // `transformers` takes a 0 under these keys for a missing value.
                let optional = |key| match keys.get(key, None)? {
                    Some(0.0) => Ok(None),
                    _ => keys.positive(key),
                };
                let gain = |mscale: f64| 1.0 + 0.1 * mscale * libm::log(factor.max(1.0));
                let mscales = optional("mscale")?.zip(optional("mscale_all_dim")?);
                let usual = mscales.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
                Ok(Scaling::Yarn {
                    factor,
                    original,
                    beta_slow: optional("beta_slow")?.unwrap_or(1.0),
                    beta_fast: optional("beta_fast")?.unwrap_or(32.0),
                    truncate: keys.get("truncate", true)?,
                    attention_factor: keys.positive("attention_factor")?.unwrap_or(usual),
                })
            }
            other => Err(Error::Setting(format!(
                "rope_type {other:?} is not supported; halfstep has default, linear, llama3 and yarn"
            ))),
        }
    }
}
