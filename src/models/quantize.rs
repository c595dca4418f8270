//! Packing a whole model, a block at a time.

use std::cell::RefCell;
use std::path::Path;

use super::gptq::{self, Calibration};
use super::holding::{Holding, check_bits};
use super::pass::Pass;
use super::projection::{Matrix, Projection};
use super::{LanguageModel, export, folder};
use crate::base::error::require;
use crate::nn::weights::Lazy;
use crate::ops::Packed;
use crate::{DType, Precision, Result, Tensor, autocast, eval_mode, no_grad};

/// About this many tokens of the calibration data go through a block at once.
const TOKENS_AT_ONCE: usize = 2048;

/// Writes a folder with the blocks' matrices in `bits`, 8 or 4, and the embedding and the head in 8.
/// [`Config::load`](super::Config::load) reads it, and the model then computes from the packed weights.
///
/// Without `calibration` it rounds to the nearest. With ids of `[windows, length]` it uses GPTQ, which
/// keeps each layer's outputs on them close. `progress` hears how many blocks are done. The model ends
/// as it began, and must be neither packed nor adapted.
pub fn quantize(
    model: &dyn LanguageModel,
    bits: usize,
    calibration: Option<&Tensor>,
    folder: impl AsRef<Path>,
    mut progress: impl FnMut(usize),
) -> Result<()> {
    let (mut config, folder) = (model.config(), folder.as_ref());
    let holding =
        std::mem::replace(config.holding_mut(), Holding { bits: Some(bits), ..Holding::default() });
    check_bits(bits)?;
    require!(holding.bits.is_none(), "quantize", "the model is quantized already");
    require!(holding.rank.is_none(), "quantize", "the model has adapters; save it, and load that");
    let mut tensors = export::others(model)?;
    let mut keep = |layer: &Projection, packed: Packed| {
        for (name, x) in [("codes", packed.codes()), ("scales", packed.scales())] {
            tensors.push(Lazy::tensor(format!("{}.{name}", layer.path), x.clone()));
        }
    };
    let mut work = || {
        for table in export::tables(model) {
            keep(table, gptq::pack(&table.values()?, Holding::TABLE_BITS, None)?);
        }
        let mut streams = calibration.map_or(Ok(Vec::new()), |ids| embedded(model, ids))?;
        for block in 0..config.layers() {
            let layers = model.layers(block);
            let packed = pack_block(model, block, &streams, bits)?;
            // The next block is fitted to what this one will really give it.
            with_values(&layers, &packed, || {
                for x in &mut streams {
                    *x = model.blocks(block..block + 1, x.clone(), &Pass::Plain)?;
                }
                Ok(())
            })?;
            layers.into_iter().zip(packed).for_each(|(layer, packed)| keep(layer, packed));
            progress(block + 1);
        }
        Ok::<_, crate::Error>(())
    };
    no_grad(|| eval_mode(|| autocast(Precision::FP32, &mut work)))?;
    folder::write_model(folder, &config.to_json(), tensors)
}

fn embedded(model: &dyn LanguageModel, ids: &Tensor) -> Result<Vec<Tensor>> {
    let len = super::length(ids, model.config().context())?;
    require!(!ids.is_empty(), "quantize", "there is no calibration data in {ids:?}");
    let ids = ids.moved(model.device())?;
    let (rows, step) = (ids.shape()[0], TOKENS_AT_ONCE.div_ceil(len));
    let part = |start| model.embed(&ids.narrow(0, start, step.min(rows - start))?, &Pass::Plain);
    (0..rows).step_by(step).map(part).collect()
}

fn pack_block(
    model: &dyn LanguageModel,
    block: usize,
    streams: &[Tensor],
    bits: usize,
) -> Result<Vec<Packed>> {
    // XᵀX of each distinct input, after the first layer that takes it.
    let sums = RefCell::new(Vec::<(String, Tensor)>::new());
    let latest = RefCell::new(None::<Tensor>);
    let note = |layer: &Projection, x: &Tensor| {
        if latest.replace(Some(x.clone())).is_some_and(|before| before.shares_storage(x)) {
            return Ok(());
        }
        let width = x.shape()[x.rank() - 1];
        let x = x.reshape(&[x.len() / width, width])?;
        let (square, mut sums) = (x.t()?.matmul(&x)?, sums.borrow_mut());
        match sums.iter_mut().find(|(path, _)| **path == *layer.path) {
            Some((_, sum)) => *sum = (&*sum + square)?,
            None => sums.push((layer.path.to_string(), square)),
        }
        Ok(())
    };
    for x in streams {
        model.blocks(block..block + 1, x.clone(), &Pass::Calibrating(&note))?;
    }
    // The layers are in the order in which they run, so one with no sum shares the input before it.
    let (sums, mut calibration) = (sums.into_inner(), None);
    let pack = |layer: &Projection| {
        if let Some((_, sum)) = sums.iter().find(|(path, _)| **path == *layer.path) {
            calibration = Some(Calibration::of(sum)?);
        }
        gptq::pack(&layer.values()?, bits, calibration.as_ref())
    };
    model.layers(block).into_iter().map(pack).collect()
}

/// Runs `body` while the layers hold the values of `packed`.
fn with_values(
    layers: &[&Projection],
    packed: &[Packed],
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut before = Vec::new();
    let swapped = layers.iter().zip(packed).try_for_each(|(layer, packed)| {
        let Matrix::Dense(weight) = &layer.matrix else { return Ok(()) };
        before.push((weight, weight.stored()));
        weight.set(&layer.turned(packed.unpack(DType::F32)?)?)
    });
    let outcome = swapped.and_then(|()| body());
    before.into_iter().for_each(|(weight, value)| weight.write().tensor = value);
    outcome
}
