//! How a model holds its weights, and how `config.json` says that they are packed.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::json::Json;
use crate::models::decoder::lora::Lora;
use crate::ops::Packed;
use crate::{DType, Error, Result};

/// The `model_type` of a quantized model. If `transformers` knew the type, it would load the folder
/// and draw the weights that it misses at random.
const PACKED_TYPE: &str = "halfstep_packed";
const KEY: &str = "quantization_config";
const FORMAT_VERSION: u64 = 1;

/// How a model holds its weights. The default is dense FP32 weights that all train.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WeightFormat {
    /// The bits of each weight in the blocks' matrices, if they are packed.
    pub bits: Option<usize>,
    /// The dtype of the dense matrices, if [`freeze_in`](crate::models::Config::freeze_in) set one.
    pub frozen_dtype: Option<DType>,
    /// The rank of the LoRA adapters, if there are any.
    pub lora_rank: Option<usize>,
    pub lora: Lora,
    /// The folder that has the matrices as they were before they were rounded to 16 bits.
    pub origin: Option<PathBuf>,
}

impl WeightFormat {
    /// The bits of the embedding and the head in any packed model, since they suffer most from 4 bits.
    pub const TABLE_BITS: usize = 8;

    /// Whether every parameter but the adapters is frozen.
    pub fn is_frozen(&self) -> bool {
        self.frozen_dtype.is_some() || self.lora_rank.is_some() || self.bits.is_some()
    }

    /// Returns the rank and the scale of the adapter of the linear layer at `path`, if it has one.
    pub fn adapter(&self, path: &str) -> Option<(usize, f64)> {
        self.lora.of_layer(path, self.lora_rank?)
    }

    /// The format of a model whose blocks are packed in `bits`.
    pub fn packed(bits: usize) -> Result<Self> {
        match bits {
            4 | 8 => Ok(Self { bits: Some(bits), ..Self::default() }),
            _ => Err(Error::Setting(format!("weights are packed in 8 or 4 bits, not {bits}"))),
        }
    }

    /// Reads the format from a config, and removes what [`WeightFormat::add_to`] added to it.
    pub fn take_from(json: &mut Json) -> Result<Self> {
        if json.get("model_type", String::new())? != PACKED_TYPE {
            return json.require(KEY, Value::Null).map(|()| Self::default());
        }
        let packing = Json(json.get(KEY, Default::default())?);
        let version = packing.get("format_version", 0)?;
        if version != FORMAT_VERSION {
            return Err(Error::Setting(format!(
                "the packed weights have the format {version}, and this halfstep reads {FORMAT_VERSION}"
            )));
        }
        packing.require("group_size", Packed::GROUP.into())?;
        json.0.shift_remove(KEY);
        json.0.insert("model_type".into(), packing.get("model_type", Value::Null)?);
        Self::packed(packing.get("bits", 0)?)
    }

    /// Adds the keys of a packed model to `config`. Other formats leave it as it is.
    pub fn add_to(&self, mut config: Value) -> Value {
        if let Some(bits) = self.bits {
            let model_type = std::mem::replace(&mut config["model_type"], PACKED_TYPE.into());
            config[KEY] = json!({
                "quant_method": "halfstep",
                "format_version": FORMAT_VERSION,
                "model_type": model_type,
                "bits": bits,
                "group_size": Packed::GROUP,
            });
        }
        config
    }
}
