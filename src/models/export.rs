//! Writing a model as `transformers` loads it, and its adapters as `peft` does.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use super::LanguageModel;
use super::folder;
use super::projection::{Matrix, Projection};
use crate::base::error::require;
use crate::nn::all_of;
use crate::nn::weights::{self, Lazy, Weights};
use crate::ops::Affine;
use crate::tensor::Context;
use crate::{DType, Device, Result, Tensor};

/// The embedding, and the head unless that is the same.
pub(super) fn tables(model: &(impl LanguageModel + ?Sized)) -> Vec<&Projection> {
    let mut tables = model.tables().to_vec();
    tables.dedup_by_key(|table| &table.path);
    tables
}

fn projections(model: &(impl LanguageModel + ?Sized)) -> Vec<&Projection> {
    let mut all = tables(model);
    all.extend((0..model.config().layers()).flat_map(|block| model.layers(block)));
    all
}

/// All but the matrices and the adapters.
pub(super) fn others(model: &(impl LanguageModel + ?Sized)) -> Result<Vec<Lazy<'static>>> {
    let paths: HashSet<&str> = projections(model).into_iter().map(|x| &*x.path).collect();
    let is_other = |path: &str| {
        let is_matrix = |end| path.strip_suffix(end).is_some_and(|layer| paths.contains(layer));
        !path.contains(".lora_") && ![".weight", ".codes", ".scales"].into_iter().any(is_matrix)
    };
    let all = all_of(model)?.into_iter().filter(|(path, _)| is_other(path));
    Ok(all.map(|(path, x)| Lazy::parameter(path, &x)).collect())
}

/// The layer's whole weight as `[outputs, inputs]`, in FP32 on the CPU. A matrix that was rounded to
/// 16 bits for training gets its other bits back from `origin`, if it is still the same there.
fn merged(layer: &Projection, origin: Option<&mut Weights>, prefix: &str) -> Result<Tensor> {
    Context::internal().enter(|| {
        let mut original = None;
        if let (Some(origin), Matrix::Dense(weight)) = (origin, &layer.matrix) {
            let (held, name) = (weight.stored(), format!("{}.weight", layer.path));
            let name = name.strip_prefix(prefix).unwrap_or(&name);
            if let Ok(exact) = origin.take_any(name, held.shape(), DType::F32)
                && exact.cast(held.dtype())?.to_bytes()? == held.to_bytes()?
            {
                original = Some(layer.turned(exact)?);
            }
        }
        let base = original.map_or_else(|| layer.values(), Ok)?;
        let Some(adapter) = &layer.adapter else { return Ok(base) };
        let [a, b] = adapter.each_ref().map(|x| x.stored().moved(Device::Cpu)?.dense(DType::F32));
        Affine::new(&a?.t()?, None).plus(&base).apply(&b?)
    })
}

/// Every tensor in FP32, unpacked and with any adapters merged in.
pub(super) fn merged_tensors(model: &(impl LanguageModel + ?Sized)) -> Result<Vec<Lazy<'_>>> {
    let config = model.config();
    let origin = config.holding().origin.as_ref().and_then(|path| config.open_weights(path).ok());
    let (origin, prefix) = (Rc::new(RefCell::new(origin)), config.prefix());
    let mut tensors: Vec<Lazy> = others(model)?;
    for layer in projections(model) {
        let (name, origin) = (format!("{}.weight", layer.path), origin.clone());
        let value =
            Box::new(move || layer.turned(merged(layer, origin.borrow_mut().as_mut(), prefix)?));
        tensors.push(Lazy { name, dtype: DType::F32, shape: layer.shape(), value });
    }
    Ok(tensors)
}

pub(super) fn dense(model: &(impl LanguageModel + ?Sized), folder: &Path) -> Result<()> {
    let mut config = model.config();
    *config.holding_mut() = Default::default();
    folder::write_model(folder, &config.to_json(), merged_tensors(model)?)
}

pub(super) fn adapters(
    model: &(impl LanguageModel + ?Sized),
    folder: &Path,
    base: &str,
) -> Result<()> {
    let rank = model.config().holding().rank;
    require!(rank.is_some(), "save", "the model has no adapters");
    let layers = model.layers(0);
    let names: BTreeSet<_> =
        layers.iter().filter_map(|layer| layer.path.rsplit('.').next()).collect();
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": layers[0].is_transposed,
        "target_modules": names,
        "inference_mode": true,
    });
    folder::write_json(folder, folder::ADAPTER_CONFIG, &config)?;
    let all = all_of(model)?.into_iter().filter(|(path, _)| path.contains(".lora_"));
    let tensors = all.map(|(path, x)| Lazy::parameter(format!("base_model.model.{path}"), &x));
    weights::write(&folder.join("adapter_model.safetensors"), tensors)
}
