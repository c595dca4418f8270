//! The settings of LoRA adapters: which layers have one, and how much each one weighs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::words::printable;
use crate::models::hf::json::Json;
use crate::{Error, Result};

/// The target that stands for every linear layer of the blocks, as in `peft`.
pub const ALL_LINEAR: &str = "all-linear";

/// Everything about a model's adapters but their rank. A checkpoint stores the serialized fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lora {
    /// The update B·A is multiplied by alpha over the rank. `None` stands for the rank.
    pub alpha: Option<f64>,
    /// Whether alpha is divided by the rank's square root instead.
    pub rslora: bool,
    /// The ends of the paths of the layers that have an adapter. `None` stands for all layers.
    pub targets: Option<BTreeSet<String>>,
    /// Each layer's rank and alpha by its path, if they differ among the layers.
    pub by_layer: Option<BTreeMap<String, (usize, f64)>>,
    /// The dropout rate of the adapters' inputs.
    #[serde(skip)]
    pub dropout: f64,
    /// The `adapter_config.json` that was read, which is saved again with the adapters.
    #[serde(skip)]
    pub json: Json,
    /// The file that has the adapters' values, unless they are new.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// Whether the adapters in `file` are added to the matrices as they load, and then dropped.
    #[serde(skip)]
    pub is_merged: bool,
}

/// Returns `path`, and each end of it that follows a dot. These are the targets that match it.
pub fn endings(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('.').map(|(dot, _)| &path[dot + 1..]))
}

impl Lora {
    /// Returns the rank and the scale of the adapter of the layer at `path`, if that layer has one.
    /// `rank` is the model's.
    pub fn of_layer(&self, path: &str, rank: usize) -> Option<(usize, f64)> {
        if self.targets.as_ref().is_some_and(|all| !endings(path).any(|end| all.contains(end))) {
            return None;
        }
        let own = self.by_layer.as_ref().and_then(|all| all.get(path).copied());
        let (rank, alpha) = own.unwrap_or((rank, self.alpha.unwrap_or(rank as f64)));
        let divisor = if self.rslora { (rank as f64).sqrt() } else { rank as f64 };
        Some((rank, alpha / divisor))
    }

    /// Fails unless alpha is usable, and each target matches one of the linear layers at `paths`.
    pub fn check(&self, paths: &[String]) -> Result<()> {
        if let Some(alpha) = self.alpha.filter(|&alpha| !(alpha > 0.0 && alpha < f32::MAX.into())) {
            return Err(Error::Setting(format!("LoRA's alpha must be positive, not {alpha}")));
        }
        let Some(targets) = &self.targets else { return Ok(()) };
        let is_target = |path: &str| endings(path).any(|end| targets.contains(end));
        for block in paths.iter().filter_map(|path| path.strip_suffix(".experts.gate_proj")) {
            let has = |name| is_target(&format!("{block}.experts.{name}_proj"));
            if has("gate") != has("up") || has("up") && !has("down") {
                let reason = "of the experts' layers, LoRA's targets must have down_proj alone, or \
                              gate_proj, up_proj and down_proj, since peft loads no other adapter";
                return Err(Error::Setting(reason.into()));
            }
        }
        let known: BTreeSet<_> = paths.iter().flat_map(|path| endings(path)).collect();
        let fault = match targets.iter().find(|target| !known.contains(target.as_str())) {
            Some(target) => format!("LoRA's target \"{}\" matches no layer", printable(target)),
            None if targets.is_empty() => "LoRA has no targets".into(),
            None => return Ok(()),
        };
        let names: BTreeSet<_> = paths.iter().filter_map(|path| endings(path).last()).collect();
        let names = Vec::from_iter(names).join(", ");
        Err(Error::Setting(format!(
            "{fault}; the linear layers of the blocks are {names}, and {ALL_LINEAR} names them all"
        )))
    }
}
