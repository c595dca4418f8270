//! The weights of the step with the lowest validation loss, for `--keep-best`.

use halfstep::checkpoint::Part;
use halfstep::models::LanguageModel;
use halfstep::nn::{Ema, Module};
use halfstep::{Device, Parameter, Result};

/// A copy of a model's trainable weights in the host's memory. Checkpoints hold it, so that it
/// always belongs to the same history as the weights that a run resumes with.
pub struct BestWeights {
    trainable: Vec<Parameter>,
    /// An average that keeps nothing of its past is a copy, and one that a checkpoint can store.
    copy: Ema<Vec<Parameter>>,
}

/// Copies a parameter to the CPU. Of a sharded one, each rank copies its shard.
fn on_host(parameter: &Parameter) -> Result<Parameter> {
    if !parameter.is_sharded() {
        return Parameter::new(&parameter.value().detach().to_device(Device::Cpu)?);
    }
    let copy = parameter.deep_copy()?;
    copy.to_device(Device::Cpu).map(|()| copy)
}

impl BestWeights {
    pub fn new(model: &dyn LanguageModel) -> Result<Self> {
        let mut trainable = model.parameters();
        trainable.retain(|parameter| !parameter.is_frozen());
        let copy = Ema::new(&trainable.iter().map(on_host).collect::<Result<Vec<_>>>()?, 0.0)?;
        Ok(Self { trainable, copy })
    }

    /// Makes the model's present weights the best ones.
    pub fn keep(&mut self) -> Result<()> {
        self.copy.update(&self.trainable)
    }

    /// Exchanges the model's weights with the best ones. A second call undoes that.
    pub fn swap(&self) -> Result<()> {
        for (parameter, kept) in self.trainable.iter().zip(self.copy.model()) {
            let present = on_host(parameter)?;
            parameter.set(&kept.value())?;
            kept.set(&present.value())?;
        }
        Ok(())
    }

    pub fn part(&mut self) -> &mut dyn Part {
        &mut self.copy
    }
}
