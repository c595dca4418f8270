//! What `--resume` finds in its folder, and which settings a resumed run must share with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use halfstep::checkpoint::Checkpoint;
use halfstep::ranks;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flags, together};
use crate::folder::{self, MODEL};

/// A run's settings, by the names that messages use for them.
pub type Settings = BTreeMap<String, String>;

/// The name of a setting that every run has, unless it began with the first version of the
/// defaults. The third version changed only how a model of `--from` is tuned, so other runs have the second.
pub const VERSION: &str = "the version of the defaults";

/// The name of a setting that a run has only if its prompts go through a chat template.
pub const TURNS: &str = "the form of prompts (--raw)";

/// The name of the setting in which a run with adapters keeps the checksum that its base had at
/// the start.
pub const BASE_CHECKSUM: &str = "the checksum of the adapters' base";

/// The flags that are not compared, because ranks may differ in them or another setting covers
/// them.
const UNCOMPARED: &str = "tensorboard sample recompute offload memory data from model layers heads \
    width qk_layernorm tokenizer val_data epochs save_dtype lora_alpha lora_targets raw chat_var \
    columns arch";

/// The settings that a resumed run may change. Whether `--steps` may is decided by the
/// checkpointer.
const CHANGEABLE: &str = "--eval-every --val-tokens --checkpoint-every --resume --watch --shard \
    --shard-weights --reduce-dtype --batch --accumulate --steps";

/// Extracts the settings from flags that have been serialized as JSON.
pub fn of_flags(flags: &Value) -> Settings {
    let flags = flags.as_object().into_iter().flatten();
    let flags = flags.filter(|(key, _)| !UNCOMPARED.split(' ').any(|name| name == *key));
    flags.map(|(key, value)| (format!("--{}", key.replace('_', "-")), value.to_string())).collect()
}

/// Returns the settings that a resumed run must share with the run that it continues.
pub fn fixed(settings: &Settings) -> Settings {
    let mut fixed = settings.clone();
    fixed.retain(|name, _| !CHANGEABLE.split(' ').any(|free| free == name));
    fixed
}

/// What an earlier process left in the folder of a run that is resumed.
#[derive(Default, Serialize, Deserialize)]
pub struct Previous {
    /// The run's settings. They are empty if no file records them.
    pub settings: Settings,
    /// Whether `settings` has only the flags, which is all that an older summary records.
    is_partial: bool,
    /// How many steps the run took, if it has finished.
    pub finished: Option<u32>,
    /// What `--steps` was, if that is known.
    pub planned: Option<u32>,
    pub has_model: bool,
    /// The `--save-dtype` of that model, if one was given.
    save_dtype: Option<String>,
    pub has_checkpoint: bool,
    /// The built-in text that the run began with.
    text: Option<String>,
}

impl Previous {
    /// Reads the folder on rank 0, and gives the result to all ranks.
    pub fn read(folder: Option<&Path>) -> Result<Self> {
        let own = folder.filter(|_| ranks::rank() == 0).map(Self::read_alone).transpose();
        Ok(ranks::gather(&together(own)?.unwrap_or_default())?.swap_remove(0))
    }

    fn read_alone(folder: &Path) -> Result<Self> {
        let summary = folder::read_summary(folder);
        let has_model = folder.join(MODEL).exists();
        let has_ended = match summary["status"].as_str() {
            Some(status) => status == "finished",
            None => summary["error"].is_null() && summary["steps"] == summary["settings"]["steps"],
        };
        let count = |value| u32::deserialize(value).ok();
        let finished = count(&summary["steps"]).filter(|_| has_ended && has_model);
        // A path that is not a folder is refused later, when the run tries to start in it.
        let newest = folder.is_dir().then(|| Checkpoint::all(folder)).transpose()?;
        let newest = newest.into_iter().flatten().next().map(|checkpoint| checkpoint.settings);
        let has_checkpoint = newest.is_some();
        let in_checkpoint = newest.as_ref().and_then(|all| all.get("--steps")?.parse().ok());
        let whole = newest.or_else(|| Settings::deserialize(&summary["fixed_settings"]).ok());
        Ok(Self {
            is_partial: whole.is_none(),
            settings: whole.unwrap_or_else(|| of_flags(&summary["settings"])),
            finished,
            planned: count(&summary["settings"]["steps"]).or(in_checkpoint),
            has_model,
            save_dtype: summary["settings"]["save_dtype"].as_str().map(String::from),
            has_checkpoint,
            text: folder::kept_text(folder)?,
        })
    }

    /// Whether the run was begun with the first version of the defaults, which it then keeps.
    pub fn is_legacy(&self) -> bool {
        !self.settings.is_empty() && !self.settings.contains_key(VERSION)
    }

    /// Whether the run was begun on a model of `--from` with the second version of the defaults.
    pub fn has_old_tuning(&self) -> bool {
        self.settings.contains_key("--from") && self.number(VERSION) == Some(2)
    }

    /// Whether the run took its prompts as they are, as every run of an earlier release did.
    pub fn was_raw(&self, flags: &Flags) -> bool {
        flags.has_old_tuning || self.is_binding(flags) && !self.settings.contains_key(TURNS)
    }

    /// Whether `--save-dtype` asks for another format than the finished run's `model/` has.
    pub fn must_convert(&self, flags: &Flags) -> bool {
        let saved = self.save_dtype.as_deref().unwrap_or("fp32");
        flags.save_dtype.is_some_and(|wanted| serde_json::json!(wanted) != saved)
    }

    /// Whether the new run must have the same settings. If the folder has no checkpoint and no
    /// model, nothing is lost by starting over with others.
    pub fn is_binding(&self, flags: &Flags) -> bool {
        !self.settings.is_empty() && (self.has_checkpoint || self.has_model || flags.is_trial)
    }

    /// Returns the text to train on without `--data`, which is the run's own copy if it has one.
    pub fn built_in_text(&self) -> &str {
        self.text.as_deref().unwrap_or(include_str!("../../../../assets/corpus.txt"))
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.settings.get(name)?.parse().ok()
    }

    /// Fails if any fixed setting differs, and lists each that does.
    pub fn require_same(&self, settings: &Settings) -> Result<()> {
        let [then, now] = [&self.settings, settings].map(fixed);
        let names: BTreeSet<_> =
            then.keys().chain(now.keys().filter(|_| !self.is_partial)).collect();
        let differs = |name: &String| {
            let [was, is] =
                [&then, &now].map(|all| all.get(name).map_or("not set", String::as_str));
            (was != is).then(|| format!("{name} was {was}, and is now {is}"))
        };
        let differences: Vec<_> = names.into_iter().filter_map(differs).collect();
        ensure!(differences.is_empty(), "cannot resume: {}", differences.join("; "));
        Ok(())
    }
}
