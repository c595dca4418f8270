//! How a model holds its weights, and how `config.json` says that they are packed.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::folder::Json;
use crate::ops::Packed;
use crate::{DType, Error, Result};

/// With a `model_type` that it knew, `transformers` would draw the missing weights at random.
const PACKED_TYPE: &str = "halfstep_packed";
const KEY: &str = "quantization_config";
const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Holding {
    /// Of the blocks' matrices, if they are packed.
    pub bits: Option<usize>,
    /// The dtype of the matrices, if the model is frozen.
    pub frozen: Option<DType>,
    /// Of the adapters.
    pub rank: Option<usize>,
    /// The folder that has the matrices as they were before they were rounded to 16 bits.
    pub origin: Option<PathBuf>,
}

impl Holding {
    /// Of the embedding and the head in a packed model, which suffer most from 4.
    pub const TABLE_BITS: usize = 8;

    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some() || self.rank.is_some() || self.bits.is_some()
    }

    /// Takes what [`Holding::mark`] added out of a config.
    pub fn read(json: &mut Json) -> Result<Self> {
        if json.get("model_type", String::new())? != PACKED_TYPE {
            return json.require(KEY, Value::Null).map(|()| Self::default());
        }
        let own = Json(json.get(KEY, Default::default())?);
        let (version, bits) = (own.get("format_version", 0)?, own.get("bits", 0)?);
        if version != FORMAT_VERSION {
            let reason = format!(
                "the packed weights have the format {version}, and this halfstep reads {FORMAT_VERSION}"
            );
            return Err(Error::Setting(reason));
        }
        own.require("group_size", Packed::GROUP.into())?;
        json.0.shift_remove(KEY);
        json.0.insert("model_type".into(), own.get("model_type", Value::Null)?);
        check_bits(bits).map(|()| Self { bits: Some(bits), ..Self::default() })
    }

    pub fn mark(&self, mut config: Value) -> Value {
        if let Some(bits) = self.bits {
            let kind = std::mem::replace(&mut config["model_type"], PACKED_TYPE.into());
            config[KEY] = json!({
                "quant_method": "halfstep",
                "format_version": FORMAT_VERSION,
                "model_type": kind,
                "bits": bits,
                "group_size": Packed::GROUP,
            });
        }
        config
    }
}

pub(super) fn check_bits(bits: usize) -> Result<()> {
    match bits {
        4 | 8 => Ok(()),
        _ => Err(Error::Setting(format!("weights are packed in 8 or 4 bits, not {bits}"))),
    }
}
