//! A run's model, data and settings, and which of them two runs must share to be compared.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Precision;
use crate::lab::wording::printable;

/// The names of the facts about the model, in the order in which a report lists them.
const MODEL: &str = "model arch architecture from from_fingerprint lora parameters trainable \
    layers heads width vocabulary qk_layernorm dropout";
/// The names of the facts about the data. A fact in neither list is a setting.
const DATA: &str = "data data_fingerprint batch context accumulate order val_fraction val_tokens";
/// These facts make up a recipe and where it ran, so a run may differ in them from its FP32 twin.
const RECIPE: &str = "precision loss_scale keep_fp32 reduce_dtype device simulated";
/// These facts say where in the random stream a run began.
const RANDOM: &str = "seed draws_before_step_1";
/// These facts change no bit of a run's losses, or follow from others.
const INCIDENTAL: &str = "recompute offload memory shard eval_every checkpoint_every resume watch \
    tensorboard sample hardware trainable";
/// A report does not list these facts with the others.
const UNLISTED: &str = "simulated draws_before_step_1 defaults_version checkpoint_every resume \
    tensorboard sample";

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// Returns the heading under which a report lists a fact, and the fact's place under it.
pub fn heading(name: &str) -> Option<(&'static str, usize)> {
    let place = |names: &str| names.split(' ').position(|listed| listed == name);
    match (place(MODEL), place(DATA)) {
        (Some(place), _) => Some(("Model", place)),
        (_, Some(place)) => Some(("Data", place)),
        _ => (!lists(UNLISTED, name)).then_some(("Settings", 0)),
    }
}

/// Writes a value as a person would read it.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string().trim_end_matches(".0").into(),
        Value::Array(items) if !items.is_empty() => {
            Vec::from_iter(items.iter().map(text)).join(", ")
        }
        Value::Null | Value::Array(_) => "none".into(),
        other => other.to_string(),
    }
}

/// The facts about a run, each with a name and a value as text. A fact that `train` has a flag for
/// is named as in `summary.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup(Map<String, Value>);

impl Setup {
    /// Collects the facts of a run that an older release stored, from its `summary.json` and the
    /// settings that `--resume` compares.
    pub fn of_summary(summary: &Value, fixed: &Value) -> Self {
        let mut setup = Self::default();
        for (name, value) in summary["settings"].as_object().into_iter().flatten() {
            setup.set(name, value.clone());
        }
        if summary["settings"]["data"].is_null() {
            setup.set("data", "the built-in text");
        }
        let version = fixed["the version of the defaults"].as_str().unwrap_or("1");
        setup.set("defaults_version", version);
        let others = [
            ("parameters", &summary["parameters"]),
            ("ranks", &summary["ranks"]),
            ("device", &summary["device"]),
            ("hardware", &summary["hardware"]["device"]),
            ("data_fingerprint", &fixed["--data"]),
            ("from_fingerprint", &fixed["--from"]),
            ("layers", &fixed["--layers"]),
            ("width", &fixed["--width"]),
        ];
        for (name, value) in others.into_iter().filter(|(_, value)| !value.is_null()) {
            setup.set(name, value.clone());
        }
        setup
    }

    /// Records a fact, in place of any earlier one of that name.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        let mut value = text(&value.into());
        if name == "precision"
            && let Ok(recipe) = value.parse::<Precision>()
        {
            value = recipe.to_string();
        }
        self.0.insert(name.replace('-', "_"), value.into());
    }

    /// Records a fact, unless there is one of that name already.
    pub fn fill(&mut self, name: &str, value: impl Into<Value>) {
        if self.get(name).is_none() {
            self.set(name, value);
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&name.replace('-', "_"))?.as_str()
    }

    pub fn facts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)))
    }

    pub fn seed(&self) -> Option<u64> {
        self.get("seed")?.parse().ok()
    }

    pub fn precision(&self) -> Option<Precision> {
        self.get("precision")?.parse().ok()
    }

    /// Whether two runs differ in a fact. A fact that only one of them states is no difference,
    /// unless it is the data. Files are told apart by their fingerprints if both runs have those,
    /// and otherwise by their names.
    fn differs_in(&self, other: &Self, name: &str) -> bool {
        let both = |name: &str| self.get(name).zip(other.get(name));
        match both(&format!("{name}_fingerprint")).or(both(name)) {
            Some((own, theirs)) => own != theirs,
            None => name == "data" && self.get(name) != other.get(name),
        }
    }

    /// Names the facts in which two runs differ, apart from the incidental ones.
    fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let only_theirs = other.facts().filter(|(name, _)| self.get(name).is_none());
        let names = self.facts().chain(only_theirs).map(|(name, _)| name);
        names.filter(|name| !lists(INCIDENTAL, name) && self.differs_in(other, name))
    }

    /// Names the facts which make two runs different experiments, and not two seeds of one.
    pub fn distinctions<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        self.differences(other).filter(|name| !lists(RANDOM, name)).collect()
    }

    /// Describes each difference from `twin`, other than the recipe, that could move the loss.
    pub fn obstacles(&self, twin: &Self) -> Vec<String> {
        let described = |name: &str| {
            let [own, theirs] = [self, twin].map(|setup| setup.get(name).unwrap_or("not stated"));
            (own != theirs).then(|| printable(&format!("{name} ({own} against {theirs})")))
        };
        self.differences(twin).filter(|name| !lists(RECIPE, name)).filter_map(described).collect()
    }
}
