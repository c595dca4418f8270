//! Writing a model as `transformers` loads it, and its adapters as `peft` does.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use super::{ADAPTER_CONFIG, stacks, write_json};
use crate::models::LanguageModel;
use crate::models::decoder::projection::{Matrix, Projection};
use crate::nn::all_of;
use crate::nn::weights::{self, Lazy, Weights};
use crate::tensor::Context;
use crate::{DType, Error, Result, Tensor};

/// Returns the embedding, and the head unless it is tied to the embedding.
pub fn tables(model: &(impl LanguageModel + ?Sized)) -> Vec<&Projection> {
    let mut tables = vec![model.embedding(), model.head()];
    tables.dedup_by_key(|table| &table.path);
    tables
}

/// Returns the tables, and then the linear layers of every block.
fn all_projections(model: &(impl LanguageModel + ?Sized)) -> Vec<&Projection> {
    let mut all = tables(model);
    all.extend((0..model.config().layers()).flat_map(|block| model.projections(block)));
    all
}

/// Returns every tensor that is neither a projection's matrix nor an adapter, such as norms and
/// biases. These are always written as they are.
pub fn other_tensors(model: &(impl LanguageModel + ?Sized)) -> Result<Vec<Lazy<'static>>> {
    let mut matrices = HashSet::new();
    for layer in all_projections(model) {
        let without_bias = Projection { bias: None, ..layer.clone() };
        matrices.extend(all_of(&without_bias)?.iter().map(|(_, x)| x.id()));
    }
    let others = all_of(model)?.into_iter().filter(|(_, x)| !matrices.contains(&x.id()));
    Ok(others.map(|(path, x)| Lazy::tensor(path, x.stored())).collect())
}

/// Returns the layer's matrix as `[outputs, inputs]`, in FP32 on the CPU. A matrix that was rounded
/// to 16 bits gets its other bits back from `origin`, if the tensor there still rounds to it.
fn unrounded(layer: &Projection, origin: Option<&Weights>) -> Result<Tensor> {
    if let Some(origin) = origin
        && let Matrix::Dense(weight) = &layer.matrix
        && let rounded = weight.stored()
        && let Ok(exact) =
            stacks::read(origin, &format!("{}.weight", layer.path), rounded.shape(), DType::F32)
        && exact.cast(rounded.dtype())?.to_bytes()? == rounded.to_bytes()?
    {
        return layer.transposed(exact);
    }
    layer.cpu_weight()
}

/// Returns every tensor in FP32, unpacked and with any adapters merged in.
pub fn merged_tensors(model: &(impl LanguageModel + ?Sized)) -> Result<Vec<Lazy<'_>>> {
    let config = model.config();
    let origin = config.format().origin.as_ref().and_then(|path| config.open_weights(path).ok());
    let origin = Rc::new(origin);
    let mut tensors = other_tensors(model)?;
    for layer in all_projections(model) {
        let name = format!("{}.weight", layer.path);
        let origin = origin.clone();
        let value = Box::new(move || {
            Context::internal().enter(|| {
                let weight = unrounded(layer, Option::as_ref(&origin))?;
                layer.transposed(layer.merge_adapter(weight)?)
            })
        });
        tensors.extend(stacks::split(Lazy {
            name,
            dtype: DType::F32,
            shape: layer.spec.shape(),
            value,
        }));
    }
    Ok(tensors)
}

/// Implements [`LanguageModel::save_adapters`].
pub fn save_adapters(
    model: &(impl LanguageModel + ?Sized),
    folder: &Path,
    base: &str,
) -> Result<()> {
    let mut layers = all_projections(model);
    layers.retain(|layer| layer.adapter.is_some());
    let first = layers.first().ok_or_else(|| Error::op("save", "the model has no adapters"))?;
    let rank = model.config().format().lora_rank;
    let names: BTreeSet<_> = layers.iter().filter_map(|x| x.path.rsplit('.').next()).collect();
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": first.spec.is_transposed,
        "target_modules": names,
        "inference_mode": true,
    });
    write_json(folder, ADAPTER_CONFIG, &config)?;
    let mut tensors = Vec::new();
    for layer in layers {
        for (name, x) in all_of(&layer.adapter)? {
            let name = format!("base_model.model.{}.{name}", layer.path);
            tensors.extend(stacks::split(Lazy::tensor(name, x.stored())));
        }
    }
    weights::write(&folder.join("adapter_model.safetensors"), tensors)
}
