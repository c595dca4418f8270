//! Reading the keys of a `config.json` as `transformers` does.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ops::Activation;
use crate::{Error, Result};

/// The keys of a `config.json`, in their order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Json(pub Map<String, Value>);

fn unsupported(key: &str, value: &Value) -> Error {
    Error::Setting(format!("{key} {value} is not supported"))
}

/// Every name that `transformers` has for an activation. The first is the one that is written.
pub fn activation_names(activation: Activation) -> &'static [&'static str] {
    match activation {
        Activation::GeluTanh => {
            &["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"]
        }
        Activation::Gelu => &["gelu", "gelu_python"],
        Activation::Silu => &["silu", "swish"],
        Activation::Relu => &["relu"],
    }
}

impl Json {
    /// Reads the value of `key`, or returns `default` if the key is missing.
    pub fn get<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        let wrong = |error| Error::Setting(format!("{key} is wrong: {error}"));
        self.0.get(key).map_or(Ok(default), |value| T::deserialize(value).map_err(wrong))
    }

    /// Fails if `key` has any value but null and the one that is implemented.
    pub fn require(&self, key: &str, implemented: Value) -> Result<()> {
        let same = |value: &Value| {
            *value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64())
        };
        match self.0.get(key) {
            Some(value) if !value.is_null() && !same(value) => Err(unsupported(key, value)),
            _ => Ok(()),
        }
    }

    /// Reads a dropout rate, which must be at least 0 and below 1.
    pub fn rate(&self, key: &str, default: f64) -> Result<f64> {
        let rate = self.get(key, default)?;
        if (0.0..1.0).contains(&rate) { Ok(rate) } else { Err(unsupported(key, &rate.into())) }
    }

    /// Reads a number that must be above 0, or returns `None` if the key is missing or null.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get(key, None)? {
            Some(number) if !(number > 0.0 && number < f64::from(f32::MAX)) => {
                Err(unsupported(key, &self.0[key]))
            }
            number => Ok(number),
        }
    }

    /// Reads a number of layers after which something repeats, which cannot be 0.
    pub fn interval(&self, key: &str, default: usize) -> Result<usize> {
        let interval = self.get(key, default)?;
        if interval > 0 { Ok(interval) } else { Err(unsupported(key, &interval.into())) }
    }

    /// Reads an activation by its name. `default` is the name to use if the key is missing.
    pub fn activation(&self, key: &str, default: &str) -> Result<Activation> {
        let name = self.get(key, String::from(default))?;
        [Activation::GeluTanh, Activation::Gelu, Activation::Silu, Activation::Relu]
            .into_iter()
            .find(|&activation| activation_names(activation).contains(&&*name))
            .ok_or_else(|| unsupported(key, &name.into()))
    }

    /// Returns these keys updated with those of the object `changes`, for a folder of FP32 weights.
    pub fn updated(&self, changes: Value) -> Value {
        let mut all = self.0.clone();
        all.extend(changes.as_object().cloned().unwrap_or_default());
        // `torch_dtype`, the older name of `dtype`, would describe the weights as they were loaded.
        all.shift_remove("torch_dtype");
        all.insert("dtype".into(), "float32".into());
        all.into()
    }
}
