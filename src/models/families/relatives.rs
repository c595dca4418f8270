//! What the families that derive from Llama have in common.

use serde_json::Value;

use super::ensure;
use crate::models::decoder::spec::DecoderSpec;
use crate::models::hf::json::Json;
use crate::{Error, Result};

/// A family whose settings are a [`LlamaConfig`](super::LlamaConfig).
#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// The name of the model's class in `transformers`.
    pub class: &'static str,
    /// Returns the values of missing keys, where they are not Llama's.
    pub defaults: fn() -> Value,
    /// Which of `attention_bias` and `mlp_bias` the family has. `transformers` ignores the others.
    pub bias_keys: &'static [&'static str],
    pub activation_key: &'static str,
    /// Turns Llama's layers into the family's, by the keys of its `config.json`.
    pub adapt: fn(&mut DecoderSpec, &Json) -> Result<()>,
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.model_type == other.model_type
    }
}

/// Gives `window` to the blocks that `layer_types` calls sliding or, without that key, to those for
/// whose index `slides` holds.
pub fn set_windows(
    spec: &mut DecoderSpec,
    json: &Json,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<()> {
    let layers = spec.blocks.len();
    let types: Option<Vec<String>> = json.get("layer_types", None)?;
    let listed = types.as_ref().map_or(layers, Vec::len);
    ensure(listed == layers, format!("layer_types has {listed} entries for {layers} layers"))?;
    for (index, block) in spec.blocks.iter_mut().enumerate() {
        let is_sliding = match types.as_ref().map(|types| types[index].as_str()) {
            None => slides(index),
            Some("full_attention") => false,
            Some("sliding_attention") => true,
            Some(other) => {
                return Err(Error::Setting(format!("{other:?} in layer_types is not supported")));
            }
        };
        if is_sliding {
            let reason = "a layer has sliding attention, but no sliding_window above 0 is in use";
            ensure(window.is_some_and(|keys| keys > 0), reason.into())?;
            block.window = window;
        }
    }
    Ok(())
}
