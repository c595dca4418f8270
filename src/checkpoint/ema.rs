//! How an [`Ema`] is saved in a checkpoint. `docs/long-runs.md` lists the keys.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::contents::{Commit, Reader, Snapshot, Stored, Writer, from_json, to_json};
use crate::nn::Ema;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
struct SavedEma {
    decay: f64,
    averages_buffers: bool,
    /// For each path in the averaged model, the name of its tensor in the checkpoint.
    averages: BTreeMap<String, String>,
}

impl<M> Stored for Ema<M> {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        let averages = self.entries.iter().map(|entry| {
            (entry.path.clone(), to.add(&entry.path, Snapshot::of(&entry.exact.stored())))
        });
        let Self { decay, averages_buffers, .. } = *self;
        to_json(SavedEma { decay, averages_buffers, averages: averages.collect() })
    }

    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>> {
        let saved: SavedEma = from_json(saved)?;
        let differs = |what: &str| Error::Mismatch(format!("the saved EMA differs in {what}"));
        if saved.averages_buffers != self.averages_buffers {
            return Err(differs("whether it averages buffers"));
        } else if saved.averages.len() != self.entries.len() {
            return Err(differs("its number of tensors"));
        }
        let mut values = Vec::new();
        for entry in &self.entries {
            let name = saved.averages.get(&entry.path).ok_or_else(|| differs(&entry.path))?;
            let own = entry.exact.stored();
            if from.describe(name)? != (own.dtype(), own.shape()) {
                return Err(differs(&format!("the shape or the dtype of {}", entry.path)));
            }
            values.push(entry.prepare(from.local(name, &entry.exact)?)?);
        }
        Ok(Box::new(move || {
            self.decay = saved.decay;
            self.entries.iter().zip(values).for_each(|(entry, value)| entry.store(value));
        }))
    }
}
