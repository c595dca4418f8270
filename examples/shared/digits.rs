//! The 1,797 handwritten digits of 8 × 8 pixels that `smartcore` carries, from the UCI repository.

use halfstep::data::Dataset;
use halfstep::nn::Layer;
use halfstep::{DType, Device, Result, Tensor, eval_mode, no_grad, ranks};

/// Loads the images, as `[count, 1, 8, 8]` with values from 0 to 1, and their labels.
pub fn digits(device: Device) -> Result<Dataset<2>> {
    let all = smartcore::dataset::digits::load_dataset();
    let images = Tensor::from_slice(&all.data, &[all.num_samples, 1, 8, 8], device)?;
    let labels = Tensor::from_slice(&all.target, &[all.num_samples], device)?;
    Dataset::new([(images / 16)?, labels.to_dtype(DType::I64)?])
}

/// Computes the percentage of images that `model` labels correctly. Among ranks, each scores its
/// share.
#[allow(dead_code)]
pub fn accuracy(model: &impl Layer, data: &Dataset<2>) -> Result<f64> {
    let mut right = 0.0;
    let mut seen = 0.0;
    for batch in data.batches(256) {
        let [images, labels] = batch?;
        let logits = no_grad(|| eval_mode(|| model.forward(&images)))?;
        seen += labels.len() as f64;
        right += logits.argmax(1)?.eq(labels)?.sum(..)?.item()?;
    }
    Ok(100.0 * ranks::sum(right)? / ranks::sum(seen)?)
}
