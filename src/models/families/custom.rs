//! The settings of a model that a user wrote.

use serde::{Deserialize, Serialize};

use super::Extras;

/// The sizes of a model of your own, which generation and quantization need to know.
///
/// Wrap it in [`Config::Custom`](super::Config::Custom), and make the model with
/// [`Config::build`](super::Config::build). The guide `docs/published.md` has a whole model.
///
/// ```
/// use halfstep::Device;
/// use halfstep::models::{Config, CustomConfig};
/// use halfstep::nn::Module;
///
/// let mut config = Config::Custom(CustomConfig::new(50, 32, 1, 2, 16));
/// config.set_lora(4);
/// let layer = config.build(None, Device::Cpu, |_, builder| builder.projection("up", 16, 64, false))?;
/// assert_eq!(layer.parameters_matching("lora_")?.len(), 2);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "model_type", rename = "halfstep_custom")]
#[non_exhaustive]
pub struct CustomConfig {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The greatest length of a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of key and value heads in each block.
    pub shared_heads: usize,
    /// The size of each attention head.
    pub head_size: usize,
    /// The width of the residual stream.
    pub width: usize,
    #[serde(skip)]
    pub(super) extras: Extras,
}

impl CustomConfig {
    /// Returns the sizes of a model with a key and value head for each query head.
    pub fn new(
        vocabulary: usize,
        context: usize,
        layers: usize,
        heads: usize,
        width: usize,
    ) -> Self {
        Self {
            vocabulary,
            context,
            layers,
            shared_heads: heads,
            head_size: width / heads.max(1),
            width,
            extras: Extras::default(),
        }
    }
}
