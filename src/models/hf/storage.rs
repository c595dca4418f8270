//! The keys of a `config.json` that say how a folder stores its weights. They describe that one folder,
//! so a folder that is saved from it does not have them.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::json::Json;
use super::{CONFIG, read_json};
use crate::nn::weights::Weights;
use crate::{DType, Error, Result, Tensor};

const QUANTIZATION: &str = "quantization_config";
pub const FILE: &str = "transformers_weights";
/// The name of a matrix's scales is the matrix's name followed by this.
const SCALES: &str = "_scale_inv";

#[derive(Clone, Debug, Default)]
pub struct Storage {
    /// The folder whose `config.json` had these keys, if there was one.
    pub folder: Option<PathBuf>,
    /// The file with the weights or with their index, if it does not have the usual name.
    pub file: Option<String>,
    /// The rows and columns that share a scale, if matrices are in FP8. A size may exceed the matrix's.
    pub fp8_block: Option<[usize; 2]>,
}

/// Two configs describe the same model, however their folders store it.
impl PartialEq for Storage {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Storage {
    /// Reads the keys in the `config.json` of `folder`, which may be missing.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let keys = if path.exists() { read_json(&path)? } else { Default::default() };
        Self::take_from(&mut Json(keys))
    }

    /// Takes the keys out of `json`. A `quantization_config` stays unless its method is `fp8`.
    pub fn take_from(json: &mut Json) -> Result<Self> {
        let file: Option<String> = json.get(FILE, None)?;
        json.0.shift_remove(FILE);
        if let Some(name) = &file {
            let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            let is_known =
                name.strip_suffix(".index.json").unwrap_or(name).ends_with(".safetensors");
            if !is_known || !Path::new(name).components().all(is_inside) {
                let reason = "is not a safetensors file or index inside the model's folder";
                return Err(Error::Setting(format!("{FILE} {name:?} {reason}")));
            }
        }
        if json.0.get(QUANTIZATION).is_none_or(|keys| keys["quant_method"] != "fp8") {
            return Ok(Self { file, ..Self::default() });
        }
        let keys = Json(json.get(QUANTIZATION, Default::default())?);
        json.0.shift_remove(QUANTIZATION);
        keys.require("expert_dtype", Value::from("fp8"))?;
        let block = keys.get("weight_block_size", Some([128; 2]))?.unwrap_or([usize::MAX; 2]);
        if block.contains(&0) {
            return Err(Error::Setting("weight_block_size cannot have a 0".into()));
        }
        Ok(Self { folder: None, file, fp8_block: Some(block) })
    }

    /// Makes `weights` multiply each FP8 matrix by its scales as it is read. The scales of activations
    /// are dropped, since the model then computes as an unquantized one does.
    pub fn apply(&self, weights: &mut Weights) -> Result<()> {
        let Some(block) = self.fp8_block else { return Ok(()) };
        weights.left.retain(|name, _| !name.ends_with(".activation_scale"));
        let names = weights.left.keys().filter_map(|name| name.strip_suffix(SCALES));
        for name in Vec::from_iter(names.map(String::from)) {
            let key = format!("{name}{SCALES}");
            let scales = weights.read(&key, &[])?;
            // A byte is a power of two, as in MXFP8.
            let scales = match scales.dtype() {
                DType::U8 => Tensor::from_slice(&[2f32], &[], scales.device())?
                    .pow((scales.dense(DType::F32)? - 127)?)?,
                _ => scales.dense(DType::F32)?,
            };
            weights.left.remove(&key);
            let decode = move |codes: &Tensor, shape: &[usize], window: &[Range<usize>]| {
                codes * spread(&scales, block, shape, window)?
            };
            weights.decoders.insert(name, Box::new(decode));
        }
        Ok(())
    }
}

/// Returns the scale of each code in a `window` of a tensor of `shape`, whose last two axes are cut
/// into blocks.
fn spread(
    scales: &Tensor,
    block: [usize; 2],
    shape: &[usize],
    window: &[Range<usize>],
) -> Result<Tensor> {
    if scales.len() == 1 {
        return scales.reshape(&[]);
    }
    let misfit = || Error::Setting(format!("its scales of {:?} do not fit it", scales.shape()));
    let first = shape.len().checked_sub(2).ok_or_else(misfit)?;
    if scales.rank() != shape.len() || scales.shape()[..first] != shape[..first] {
        return Err(misfit());
    }
    let mut spread = scales.clone();
    for (axis, block) in std::iter::repeat_n(1, first).chain(block).enumerate() {
        let size = shape[axis];
        let count = scales.shape()[axis];
        // The last block may be short. Scales that do not match the config's blocks must divide evenly.
        let block = match size.div_ceil(block) == count {
            true => block,
            false => size.checked_div(count).filter(|x| x * count == size).ok_or_else(misfit)?,
        };
        let indices = window.get(axis).cloned().unwrap_or(0..size);
        let places = Vec::from_iter(indices.map(|index| (index / block) as i64));
        let places = Tensor::from_slice(&places, &[places.len()], scales.device())?;
        spread = spread.index_select(axis as isize, &places)?;
    }
    Ok(spread)
}
