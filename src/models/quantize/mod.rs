//! Quantizing a whole model, one block at a time.

pub mod gptq;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;

use gptq::Calibration;

use super::decoder::projection::Matrix;
use super::decoder::spec::ProjectionKind;
use super::hf::export;
use super::hf::format::WeightFormat;
use super::hf::stacks::expert_name;
use super::{ForwardMode, LanguageModel, Projection, check_ids};
use crate::base::error::require;
use crate::nn::writing::{Lazy, with_whole};
use crate::ops::{self, Packed};
use crate::{DType, Precision, Result, Tensor, autocast, eval_mode, no_grad};

/// About this many tokens of the calibration data go through a block at once.
const TOKENS_AT_ONCE: usize = 2048;

/// Writes a folder in which the blocks' matrices have `bits` bits, 8 or 4, and the embedding and the
/// head have 8. A model that is [loaded](super::Config::load) from it computes from the packed weights.
/// The routers of a mixture of experts stay in FP32.
///
/// Without `calibration`, weights are rounded to the nearest. With ids of `[windows, length]` they are
/// rounded by GPTQ, which keeps each layer's outputs on those ids close to what they were. `progress` is
/// called with the number of finished blocks. `model` is left as it was, and must not be quantized
/// already or have adapters.
///
/// ```
/// use halfstep::models::{Config, Gpt, GptConfig, quantize};
/// use halfstep::{Device, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// let model = Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), Device::Cpu)?;
/// let calibration = Tensor::randint(0..50, &[4, 32], Device::Cpu)?;
/// quantize(&model, 4, Some(&calibration), folder, |_| ())?;
/// let small = Config::read(folder)?.load(folder, Device::Cpu)?;
/// assert_eq!(small.config().bits(), Some(4));
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn quantize(
    model: &dyn LanguageModel,
    bits: usize,
    calibration: Option<&Tensor>,
    folder: impl AsRef<Path>,
    mut progress: impl FnMut(usize),
) -> Result<()> {
    let mut config = model.config();
    let old = std::mem::replace(config.format_mut(), WeightFormat::packed(bits)?);
    require!(old.bits.is_none(), "quantize", "the model is quantized already");
    require!(old.lora_rank.is_none(), "quantize", "the model has adapters; save it, and load that");
    let mut tensors = Vec::new();
    let mut keep = |layer: &Projection, packed: Packed| {
        for (name, x) in [("codes", packed.codes()), ("scales", packed.scales())] {
            tensors.push(Lazy::tensor(format!("{}.{name}", layer.path), x.clone()));
        }
    };
    let mut routers = Vec::new();
    let work = || {
        for table in export::tables(model) {
            keep(table, gptq::pack(&table.cpu_weight()?, WeightFormat::TABLE_BITS, None)?);
        }
        let mut streams = calibration.map_or(Ok(Vec::new()), |ids| embed_batches(model, ids))?;
        for block in 0..config.layers() {
            let run = |x: &Tensor, mode: &ForwardMode| {
                model.run_blocks(block..block + 1, x.clone(), mode)
            };
            let hessians = RefCell::new(Hessians::default());
            for x in &streams {
                run(x, &ForwardMode::Calibrate(&|path, x| hessians.borrow_mut().add(path, x)))?;
            }
            let mut layers = model.projections(block);
            for router in layers.extract_if(.., |x| x.spec.kind == ProjectionKind::Router) {
                routers.push(Lazy::tensor(format!("{}.weight", router.path), router.cpu_weight()?));
            }
            let packed = hessians.take().pack(&layers, bits)?;
            // The next block is calibrated on what this one will give it once it is quantized.
            with_weights(&layers, &packed, || {
                for x in &mut streams {
                    *x = run(x, &ForwardMode::Full)?;
                }
                Ok(())
            })?;
            layers.into_iter().zip(packed).for_each(|(layer, packed)| keep(layer, packed));
            progress(block + 1);
        }
        Ok::<_, crate::Error>(())
    };
    no_grad(|| eval_mode(|| autocast(Precision::FP32, work)))?;
    tensors.extend(routers);
    with_whole(&model.parameters(), |whole| {
        let all = export::other_tensors(model, whole)?.into_iter().chain(tensors);
        export::write_model(folder.as_ref(), &config.to_json(), all.collect(), 1)
    })
}

/// Splits the calibration data into batches, and returns each one's stream before the first block.
fn embed_batches(model: &dyn LanguageModel, ids: &Tensor) -> Result<Vec<Tensor>> {
    check_ids(ids, model.config().context())?;
    require!(!ids.is_empty(), "quantize", "there is no calibration data in {ids:?}");
    let ids = ids.moved(model.device())?;
    let [rows, length] = ids.dims()?;
    let step = TOKENS_AT_ONCE.div_ceil(length);
    let batch =
        |start| model.embed(&ids.narrow(0, start, step.min(rows - start))?, &ForwardMode::Full);
    (0..rows).step_by(step).map(batch).collect()
}

/// The Hessians XᵀX of the inputs of one block's layers. Layers that read the same tensor one after
/// another, as the query, key and value projections do, share one Hessian.
#[derive(Default)]
struct Hessians {
    /// The Hessian of each distinct input and its number of tokens, under the path of the first layer
    /// that reads it. Each expert has a path of its own.
    sums: HashMap<String, (Tensor, usize)>,
    /// For each layer's path, the key of its Hessian in `sums`.
    keys: HashMap<String, String>,
    latest_input: Option<Tensor>,
    latest_key: String,
}

impl Hessians {
    /// Adds a batch `x` of the inputs of the layer at `path`.
    fn add(&mut self, path: &str, x: &Tensor) -> Result<()> {
        let previous = self.latest_input.replace(x.clone());
        if !previous.is_some_and(|other| other.shares_storage(x) && other.layout == x.layout) {
            let width = x.shape()[x.rank() - 1];
            let x = x.reshape(&[x.len() / width, width])?;
            let mut sum = x.t()?.matmul(&x)?;
            let mut tokens = x.shape()[0];
            if let Some((earlier, earlier_tokens)) = self.sums.get(path) {
                sum = (earlier + sum)?;
                tokens += earlier_tokens;
            }
            self.sums.insert(path.into(), (sum, tokens));
            self.latest_key = path.into();
        }
        self.keys.insert(path.into(), self.latest_key.clone());
        Ok(())
    }

    /// Packs each layer by GPTQ. A layer or an expert that saw no input is rounded to the nearest.
    fn pack(&self, layers: &[&Projection], bits: usize) -> Result<Vec<Packed>> {
        let mut calibrations = HashMap::new();
        let mut pack_matrix = |path: &str, weight: &Tensor, is_expert: bool| {
            let Some(key) = self.keys.get(path) else { return gptq::pack(weight, bits, None) };
            if !calibrations.contains_key(key) {
                let (sum, tokens) = &self.sums[key];
                calibrations.insert(key, Calibration::new(sum, is_expert.then_some(*tokens))?);
            }
            gptq::pack(weight, bits, calibrations.get(key))
        };
        let pack = |layer: &&Projection| {
            let weight = layer.cpu_weight()?;
            let Some(experts) = layer.spec.experts() else {
                return pack_matrix(&layer.path, &weight, false);
            };
            let rows = layer.spec.outputs;
            let pack_expert = |expert| {
                let own = weight.narrow(0, expert * rows, rows)?;
                pack_matrix(&expert_name(&layer.path, expert), &own, true)
            };
            let each = (0..experts).map(pack_expert).collect::<Result<Vec<_>>>()?;
            let codes = ops::cat(&Vec::from_iter(each.iter().map(Packed::codes)), 0)?;
            let scales = ops::cat(&Vec::from_iter(each.iter().map(Packed::scales)), 0)?;
            Packed::new(&codes, &scales, layer.spec.inputs)
        };
        layers.iter().map(pack).collect()
    }
}

/// Runs `body` while the layers hold the values of `packed`, and then restores their own weights.
fn with_weights(
    layers: &[&Projection],
    packed: &[Packed],
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut before = Vec::new();
    let swapped = layers.iter().zip(packed).try_for_each(|(layer, packed)| {
        let Matrix::Dense(weight) = &layer.matrix else { return Ok(()) };
        before.push((weight, weight.local()));
        weight.set(&layer.transposed(packed.unpack(DType::F32)?)?.reshape(&layer.spec.shape())?)
    });
    let outcome = swapped.and_then(|()| body());
    before.into_iter().for_each(|(weight, value)| weight.write().tensor = value);
    outcome
}
