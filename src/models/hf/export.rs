//! Writing a model as `transformers` loads it, and its adapters as `peft` does.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde_json::{Value, json};

use super::format::WeightFormat;
use super::{
    ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, CONFIG, create, files, stacks, write_json,
};
use crate::models::decoder::lora::Lora;
use crate::models::decoder::projection::{Matrix, Projection};
use crate::models::{Builder, LanguageModel};
use crate::nn::all_of;
use crate::nn::writing::{self, Lazy, Whole, with_whole};
use crate::ops::INFER;
use crate::tensor::Context;
use crate::{DType, Device, Error, Parameter, Result, Tensor, ranks};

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
pub fn other_tensors<'a>(
    model: &(impl LanguageModel + ?Sized),
    whole: Whole<'a>,
) -> Result<Vec<Lazy<'a>>> {
    let mut matrices = HashSet::new();
    for layer in all_projections(model) {
        let without_bias = Projection { bias: None, ..layer.clone() };
        matrices.extend(all_of(&without_bias)?.iter().map(|(_, x)| x.id()));
    }
    let others = all_of(model)?.into_iter().filter(|(_, x)| !matrices.contains(&x.id()));
    Ok(others.map(|(path, x)| Lazy::parameter(path, x, whole)).collect())
}

/// Reads the matrix of `layer` from the folder or the checkpoint of `origin`, in FP32.
fn original(layer: &Projection, origin: &mut Builder) -> Option<Tensor> {
    let name = format!("{}.weight", layer.path);
    let unpacked = origin.unpacked(&layer.path, layer.spec).ok()?;
    let weights = origin.weights.as_ref()?;
    unpacked.or_else(|| stacks::read(weights, &name, &layer.spec.shape(), DType::F32, None).ok())
}

/// Returns the layer's matrix as `[outputs, inputs]`, in FP32 on the CPU. A matrix that was rounded
/// to 16 bits gets its other bits back from `origin`, if the tensor there still rounds to it.
fn unrounded(layer: &Projection, origin: &mut Builder) -> Result<Tensor> {
    if let Matrix::Dense(weight) = &layer.matrix
        && let rounded = weight.stored()
        && let Some(exact) = original(layer, origin)
        && exact.cast(rounded.dtype())?.to_bytes()? == rounded.to_bytes()?
    {
        return layer.transposed(exact)?.reshape(&[INFER, layer.spec.inputs]);
    }
    layer.cpu_weight()
}

/// Returns every tensor in FP32, unpacked and with any adapters merged in.
fn merged_tensors<'a>(
    model: &'a (impl LanguageModel + ?Sized),
    origin: &'a RefCell<Builder>,
    whole: Whole<'a>,
) -> Result<Vec<Lazy<'a>>> {
    let mut tensors = other_tensors(model, whole)?;
    for layer in all_projections(model) {
        let name = format!("{}.weight", layer.path);
        let value = Box::new(move || {
            Context::internal().enter(|| {
                let layer = layer.unsharded(whole)?;
                layer.merged(unrounded(&layer, &mut origin.borrow_mut())?)
            })
        });
        let shape = layer.spec.shape();
        tensors.extend(stacks::split(Lazy { name, dtype: DType::F32, shape, value }));
    }
    Ok(tensors)
}

/// Makes a float tensor be written in a 16-bit `dtype`. That fails if a value is too large for it.
fn narrowed(tensor: Lazy<'_>, dtype: DType) -> Lazy<'_> {
    if !tensor.dtype.is_float() {
        return tensor;
    }
    let name = tensor.name.clone();
    let value = Box::new(move || {
        Context::internal().enter(|| {
            let exact = (tensor.value)()?;
            let rounded = exact.dense(dtype)?;
            if !rounded.is_empty() && !rounded.abs()?.max(..)?.item()?.is_finite() {
                let largest = exact.abs()?.max(..)?.item()?;
                let reason = format!(
                    "{name} has a value of size {largest:e}, which is not finite in {dtype}; save in BF16 or FP32"
                );
                return Err(Error::op("save", reason));
            }
            Ok(rounded)
        })
    });
    Lazy { name: tensor.name, dtype, shape: tensor.shape, value }
}

/// Implements [`LanguageModel::save_as`].
pub fn save(model: &(impl LanguageModel + ?Sized), folder: &Path, dtype: DType) -> Result<()> {
    let mut config = model.config();
    let format = std::mem::take(config.format_mut());
    let mut json = config.to_json();
    if dtype != DType::F32 {
        json["dtype"] = match dtype {
            DType::BF16 => "bfloat16".into(),
            DType::F16 => "float16".into(),
            _ => {
                let reason = format!("a model is saved in F32, BF16 or F16, and not in {dtype}");
                return Err(Error::op("save", reason));
            }
        };
    }
    let parameters = model.parameters();
    // The files of a sharded model are no larger than a rank's share of it, so there are several.
    let shares = if parameters.iter().any(Parameter::is_sharded) { ranks::count() } else { 1 };
    with_whole(&parameters, |whole| {
        let origin = format.origin.and_then(|path| config.open_weights(&path).ok());
        let origin = Builder::new(origin, &WeightFormat::default(), Device::Cpu)?.into();
        let mut tensors = merged_tensors(model, &origin, whole)?;
        if dtype != DType::F32 {
            tensors = tensors.into_iter().map(|tensor| narrowed(tensor, dtype)).collect();
        }
        write_model(folder, &json, tensors, shares)
    })
}

/// Writes a model's folder. No file of weights has more than one in so many `shares` of their bytes,
/// unless it holds a single tensor.
pub fn write_model(folder: &Path, config: &Value, tensors: Vec<Lazy>, shares: usize) -> Result<()> {
    create(folder)?;
    // The weights come first, so that a full disk leaves an earlier model with its own config.
    files::write(folder, tensors, shares)?;
    write_json(folder, CONFIG, config)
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
    let config = model.config();
    let Lora { json: file, targets, .. } = &config.format().lora;
    let names: BTreeSet<_> = layers.iter().filter_map(|x| x.path.rsplit('.').next()).collect();
    let mut keys = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": first.spec.is_transposed,
        "target_modules": targets.as_ref().map_or(json!(names), |targets| json!(targets)),
        "inference_mode": true,
    });
    file.0.iter().for_each(|(key, value)| keys[key] = value.clone());
    // `peft` has a key of its own for the base's revision on the hub.
    let at_revision = base.split_once('@').filter(|_| !Path::new(base).exists());
    keys["base_model_name_or_path"] = at_revision.map_or(base, |(id, _)| id).into();
    keys["revision"] = at_revision.map(|(_, revision)| revision).into();
    keys["r"] = config.lora_rank().into();
    let alpha = config.lora_alpha().unwrap_or_default();
    keys["lora_alpha"] =
        if alpha == f64::from(alpha as u32) { json!(alpha as u32) } else { json!(alpha) };
    with_whole(&model.parameters(), |whole| {
        create(folder)?;
        let mut tensors = Vec::new();
        for layer in layers {
            for (name, x) in all_of(&layer.adapter)? {
                let name = format!("{ADAPTER_PREFIX}{}.{name}", layer.path);
                tensors.extend(stacks::split(Lazy::parameter(name, x, whole)));
            }
        }
        writing::write(&folder.join(ADAPTER_WEIGHTS), tensors)?;
        write_json(folder, ADAPTER_CONFIG, &keys)
    })
}
