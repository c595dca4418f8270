//! The methods of [`Config`] that read and change the settings of its LoRA adapters.

use std::collections::BTreeSet;

use super::Config;
use crate::models::decoder::lora::ALL_LINEAR;

impl Config {
    /// The rank of the LoRA adapters, if the model has any.
    pub fn lora_rank(&self) -> Option<usize> {
        self.format().lora_rank
    }

    /// The alpha of the LoRA adapters, if the model has any.
    pub fn lora_alpha(&self) -> Option<f64> {
        self.lora_rank().map(|rank| self.format().lora.alpha.unwrap_or(rank as f64))
    }

    /// Makes the layers that have [adapters](Config::set_lora) compute with W + (alpha / rank)·B·A.
    /// By default alpha equals the rank.
    pub fn set_lora_alpha(&mut self, alpha: f64) {
        let lora = &mut self.format_mut().lora;
        lora.alpha = Some(alpha);
        lora.by_layer.iter_mut().flatten().for_each(|(_, own)| own.1 = alpha);
        lora.json.0.shift_remove("alpha_pattern");
    }

    /// Gives [adapters](Config::set_lora) only to the layers that `targets` name. As in `peft`, a
    /// target is a layer's path, or an end of it that follows a dot, and `all-linear` stands for
    /// every linear layer of the blocks. Making the model fails if a target matches no such layer.
    ///
    /// ```
    /// use halfstep::Device;
    /// use halfstep::models::{Config, LlamaConfig};
    /// use halfstep::nn::Module;
    ///
    /// let mut config = Config::Llama(LlamaConfig::new(50, 32, 1, 2, 16));
    /// config.set_lora(4);
    /// config.set_lora_alpha(16.0);
    /// config.set_lora_targets(&["q_proj", "self_attn.v_proj"]);
    /// assert_eq!(config.create(Device::Cpu)?.parameters_matching("lora_A")?.len(), 2);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn set_lora_targets(&mut self, targets: &[impl AsRef<str>]) {
        let targets: BTreeSet<String> = targets.iter().map(|x| x.as_ref().into()).collect();
        let is_all =
            targets.len() == 1 && targets.iter().all(|x| x.eq_ignore_ascii_case(ALL_LINEAR));
        let lora = &mut self.format_mut().lora;
        lora.targets = (!is_all).then_some(targets);
        for key in ["target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"] {
            lora.json.0.shift_remove(key);
        }
    }
}
