//! Reading the folder of a LoRA adapter, as `peft` and halfstep save it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::utils::SysRegex;

use super::{in_file, read_to_string};
use crate::base::words::printable;
use crate::models::decoder::lora::{Lora, endings};
use crate::models::hf::json::Json;
use crate::models::hf::stacks::stack_name;
use crate::models::hf::{ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS};
use crate::models::{Config, weight_files};
use crate::nn::weights::Weights;

/// The keys that change nothing that a trained adapter computes, or only together with a key that is
/// refused.
const HARMLESS: &str = "auto_mapping peft_version inference_mode fan_in_fan_out megatron_core \
    qalora_group_size loftq_config eva_config corda_config lora_ga_config ensure_weight_tying \
    runtime_config lora_dropout";

/// The keys of `adapter_config.json` that are honoured.
#[derive(Deserialize)]
struct Settings {
    base_model_name_or_path: Option<String>,
    /// The revision of the base on the hub.
    revision: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    target_modules: Option<OneOrMore<String>>,
    exclude_modules: Option<OneOrMore<String>>,
    layers_to_transform: Option<OneOrMore<usize>>,
    /// The name of the list of blocks, of which each family has only one.
    #[serde(rename = "layers_pattern")]
    _layers_pattern: Option<Value>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

/// Tells whether a layer's path is among some modules.
type Matcher<'a> = Box<dyn Fn(&str) -> bool + 'a>;

/// Makes the test that a whole path matches a regular expression.
fn whole_match(pattern: &str) -> Result<Matcher<'static>> {
    let regex = SysRegex::new(&format!("^(?:{pattern})$")).ok();
    let regex = regex.with_context(|| format!("{pattern:?} is not a regular expression"))?;
    Ok(Box::new(move |path| regex.find_iter(path).next().is_some()))
}

/// Reads names of modules as `peft` does: a string is a regular expression, and a list has endings.
fn matcher(names: &OneOrMore<String>) -> Result<Matcher<'_>> {
    Ok(match names {
        OneOrMore::One(name) if name.eq_ignore_ascii_case("all-linear") => Box::new(|_| true),
        OneOrMore::One(pattern) => whole_match(pattern)?,
        OneOrMore::More(names) => {
            let names: BTreeSet<_> = names.iter().map(String::as_str).collect();
            Box::new(move |path| endings(path).any(|end| names.contains(end)))
        }
    })
}

/// Gives each of `paths` the number of the first pattern that matches its end, or else `usual`.
fn by_pattern(
    patterns: Option<&Map<String, Value>>,
    paths: &BTreeSet<String>,
    usual: f64,
) -> Result<Vec<f64>> {
    let mut rules = Vec::new();
    for (pattern, value) in patterns.into_iter().flatten() {
        let number = value.as_f64().filter(|&number| number > 0.0 && number < 1e7);
        let number = number.with_context(|| format!("{pattern:?} has the value {value}"))?;
        rules.push((whole_match(&format!(r"(.*\.)?({pattern})"))?, number));
    }
    let number = |path: &String| rules.iter().find(|rule| rule.0(path)).map_or(usual, |x| x.1);
    Ok(paths.iter().map(number).collect())
}

impl Settings {
    /// Fails if any other key would make `peft` compute something else than plain LoRA.
    fn refuse_others(&self) -> Result<()> {
        for (key, value) in &self.others {
            let is_one_of = |words: &[&str]| words.iter().any(|&word| value == word);
            let is_plain = match (key.as_str(), value) {
                (_, Value::Null | Value::Bool(false)) => true,
                ("peft_type", _) => value == "LORA",
                ("task_type", _) => value == "CAUSAL_LM",
                ("bias", _) => value == "none",
                // The other ways to start, such as PiSSA, also change the base's weights.
                ("init_lora_weights", _) => {
                    value == true || is_one_of(&["gaussian", "eva", "orthogonal"])
                }
                (_, Value::Array(items)) if items.is_empty() => true,
                (_, Value::Object(items)) if items.is_empty() => true,
                _ => HARMLESS.split(' ').any(|harmless| harmless == key),
            };
            ensure!(
                is_plain,
                "{} is not supported; merge the adapter with peft's merge_and_unload",
                printable(&format!("{key} {value}"))
            );
        }
        Ok(())
    }

    /// Fails if a layer has a stored adapter that `peft` would ignore, since it is not a target.
    fn require_targets(&self, paths: &BTreeSet<String>) -> Result<()> {
        let is_target = self.target_modules.as_ref().map(matcher).transpose()?;
        let is_excluded = self.exclude_modules.as_ref().map(matcher).transpose()?;
        let blocks = match &self.layers_to_transform {
            Some(OneOrMore::One(index)) => std::slice::from_ref(index),
            Some(OneOrMore::More(indices)) => indices,
            None => &[],
        };
        for path in paths {
            let block = path.split('.').find_map(|part| part.parse().ok());
            ensure!(
                is_target.iter().all(|matches| matches(path))
                    && !is_excluded.iter().any(|matches| matches(path))
                    && (blocks.is_empty() || block.is_some_and(|block| blocks.contains(&block))),
                "{} has an adapter in {ADAPTER_WEIGHTS}, but is not a target",
                printable(path)
            );
        }
        Ok(())
    }
}

/// An adapter's folder whose settings have been checked.
pub struct AdapterFolder {
    /// The base's folder or its id on the hub, with any revision.
    pub base: PathBuf,
    rank: usize,
    lora: Lora,
}

impl AdapterFolder {
    /// Whether `folder` has an adapter, and no model's weights beside it.
    pub fn is_at(folder: &Path) -> bool {
        folder.join(ADAPTER_CONFIG).exists() && weight_files(folder).is_empty()
    }

    pub fn open(folder: &Path) -> crate::Result<Self> {
        let path = folder.join(ADAPTER_CONFIG);
        let text = read_to_string(&path, 16)?;
        let (json, settings) = in_file(&path, || {
            let json: Map<_, _> = serde_json::from_str(&text)?;
            let settings: Settings = serde_json::from_str(&text)?;
            settings.refuse_others().map(|()| (Json(json), settings))
        })?;
        let file = in_file(folder, || Ok(std::path::absolute(folder.join(ADAPTER_WEIGHTS))?))?;
        let paths = adapted_layers(&file)?;
        in_file(&path, || {
            settings.require_targets(&paths)?;
            // These defaults are `peft`'s.
            let rank = settings.r.unwrap_or(8);
            let alpha = settings.lora_alpha.unwrap_or(8.0);
            let ranks = by_pattern(settings.rank_pattern.as_ref(), &paths, rank as f64);
            let ranks = ranks.context("rank_pattern")?.into_iter().map(|rank| rank.ceil() as usize);
            let alphas = by_pattern(settings.alpha_pattern.as_ref(), &paths, alpha);
            let pairs = ranks.zip(alphas.context("alpha_pattern")?);
            // The experts of a block are one layer here.
            let mut by_layer = BTreeMap::new();
            for (path, pair) in paths.iter().map(|path| stack_name(path)).zip(pairs) {
                ensure!(
                    *by_layer.entry(path).or_insert(pair) == pair,
                    "rank_pattern and alpha_pattern must treat all the experts of a block alike"
                );
            }
            let paths = by_layer.keys().cloned().collect();
            let lora = Lora {
                alpha: Some(alpha),
                rslora: settings.use_rslora == Some(true),
                by_layer: by_layer.values().any(|&own| own != (rank, alpha)).then_some(by_layer),
                targets: Some(paths),
                json,
                file: Some(file),
                ..Lora::default()
            };
            Ok(Self { base: find_base(folder, &settings)?, rank, lora })
        })
    }

    /// Makes `config`, which is the base's, load its model with this adapter.
    pub fn attach_to(self, config: &mut Config) {
        config.set_lora(self.rank);
        config.format_mut().lora = self.lora;
    }
}

/// Returns the paths of the layers that have an adapter in `file`, which must hold nothing else.
fn adapted_layers(file: &Path) -> crate::Result<BTreeSet<String>> {
    in_file(file, || {
        ensure!(
            file.exists() || !file.with_extension("bin").exists(),
            "the adapter is a pickle; convert it in Python, with from_pretrained and then \
             save_pretrained of peft"
        );
        Ok(())
    })?;
    let weights = Weights::open(file, [file.into()], ADAPTER_PREFIX)?;
    let layer = |name: &String| {
        let path = [".lora_A.weight", ".lora_B.weight"].iter().find_map(|x| name.strip_suffix(x));
        let name = printable(name);
        let path = path.filter(|&path| path != "lm_head").with_context(|| {
            format!(
                "the tensor {name} is not part of a plain adapter on a linear layer of the blocks; \
                 merge the adapter with peft's merge_and_unload"
            )
        })?;
        Ok(path.into())
    };
    in_file(file, || weights.left.keys().map(layer).collect())
}

/// Returns the name to open the base by. A relative path was written from some working directory,
/// which was most likely this one or else a folder around the adapter.
fn find_base(folder: &Path, settings: &Settings) -> Result<PathBuf> {
    let Some(name) = settings.base_model_name_or_path.as_deref().filter(|x| !x.is_empty()) else {
        bail!("base_model_name_or_path does not name the model that the adapter belongs to");
    };
    let folder = std::path::absolute(folder)?;
    let mut places = [Path::new("")].into_iter().chain(folder.ancestors()).map(|x| x.join(name));
    let is_model = |place: &PathBuf| {
        place.join("config.json").exists() || crate::checkpoint::Checkpoint::is_at(place)
    };
    Ok(places.find(is_model).unwrap_or_else(|| match &settings.revision {
        Some(revision) => format!("{name}@{revision}").into(),
        None => name.into(),
    }))
}
