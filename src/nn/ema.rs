//! An exponential moving average of a model's weights.

use super::Module;
use super::module::{TryClone, all_of};
use crate::base::error::require;
use crate::tensor::Context;
use crate::{DType, Error, Parameter, Result, Tensor};

/// An exponential moving average of a model's weights, held in a frozen
/// [deep copy](Module::deep_copy) of the model.
///
/// The average starts at the model's weights, and is kept in FP32 even if those have 16 bits. Buffers
/// are copied from the model, as in PyTorch's `AveragedModel`. To save the average with a run, list it
/// among the [parts](crate::checkpoint::Part) of a checkpoint.
///
/// ```
/// use halfstep::nn::Ema;
/// use halfstep::{Device, Parameter, Tensor};
///
/// let model = Parameter::new(&Tensor::from_slice(&[0f32], &[], Device::Cpu)?)?;
/// let mut ema = Ema::new(&model, 0.75)?;
/// model.set(&(model.value() + 8)?)?; // An optimizer's step would do this.
/// ema.update(&model)?;
/// assert_eq!(ema.model().value().item()?, 2.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Debug)]
pub struct Ema<M> {
    model: M,
    pub(crate) entries: Vec<Entry>,
    pub(crate) decay: f64,
    pub(crate) averages_buffers: bool,
}

/// One parameter or buffer of the average.
#[derive(Debug)]
pub(crate) struct Entry {
    pub path: String,
    /// What the copy of the model reads.
    pub shown: Parameter,
    /// The average itself. It is `shown`, unless the model reads that as a 16-bit tensor.
    pub exact: Parameter,
    is_buffer: bool,
}

impl Entry {
    /// Returns what `exact` and `shown` must hold for the average to be `value`. For a sharded
    /// parameter, all of these are this rank's shards.
    pub fn prepare(&self, value: Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let shown = self.shown.stored();
        let value = value.moved(shown.device())?.into_owned()?;
        let rounded = (shown.dtype() != value.dtype()).then(|| value.copied(shown.dtype()));
        Ok((value, rounded.transpose()?))
    }

    pub fn store(&self, (exact, rounded): (Tensor, Option<Tensor>)) {
        self.exact.replace(exact);
        rounded.into_iter().for_each(|rounded| self.shown.replace(rounded));
    }
}

impl<M: Module> Ema<M> {
    /// Starts an average of `model`, which must be `Clone`. Each update keeps the share `decay` of the
    /// average, such as 0.999.
    pub fn new(model: &M, decay: f64) -> Result<Self>
    where
        M: TryClone,
    {
        let model = model.deep_copy()?;
        let buffers = Vec::from_iter(model.buffers().iter().map(|buffer| buffer.0.id()));
        let mut entries = Vec::new();
        for (path, shown) in all_of(&model)? {
            shown.set_frozen(true);
            shown.store_as(DType::F32)?;
            let exact = match shown.stored() {
                x if x.dtype().has_16_bits() => {
                    Parameter::owning(x.copy_to(DType::F32, x.device(), x.is_sharded())?, false)
                }
                _ => shown.clone(),
            };
            entries.push(Entry { path, is_buffer: buffers.contains(&shown.id()), shown, exact });
        }
        let mut ema = Self { model, entries, decay, averages_buffers: false };
        ema.set_decay(decay).map(|()| ema)
    }

    /// Averages the buffers too, as timm's `ModelEmaV3` and PyTorch's `use_buffers=True` do.
    #[must_use]
    pub fn average_buffers(self) -> Self {
        Self { averages_buffers: true, ..self }
    }

    /// Sets the decay of later updates, for example to warm it up. A checkpoint restores it.
    pub fn set_decay(&mut self, decay: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&decay) {
            return Err(Error::Setting(format!("an EMA's decay must be from 0 to 1, not {decay}")));
        }
        self.decay = decay;
        Ok(())
    }

    /// Moves the average toward `model`, which may be on another device. Call it after each step.
    pub fn update(&mut self, model: &M) -> Result<()> {
        let sources = all_of(model)?;
        let counts = [sources.len(), self.entries.len()];
        require!(
            counts[0] == counts[1],
            "ema",
            "the model has {} parameters and buffers, but its average has {}",
            counts[0],
            counts[1]
        );
        let pairs = || self.entries.iter().zip(&sources);
        for (entry, (path, source)) in pairs() {
            let [own, new] = [&entry.shown, source].map(Parameter::stored);
            require!(
                entry.path == *path && own.shape() == new.shape(),
                "ema",
                "the model has {path} of {:?} where its average has {} of {:?}",
                new.shape(),
                entry.path,
                own.shape()
            );
        }
        Context::internal().enter(|| {
            pairs().try_for_each(|(entry, (_, source))| self.update_one(entry, &source.stored()))
        })
    }

    fn update_one(&self, entry: &Entry, new: &Tensor) -> Result<()> {
        let device = entry.shown.stored().device();
        let old = entry.exact.local().moved(device)?;
        let new = match entry.exact.is_sharded() {
            true => new.copy_to(old.dtype(), device, true)?.local(),
            false => new.moved(device)?.dense(old.dtype())?,
        };
        let is_averaged = old.dtype().is_float() && (self.averages_buffers || !entry.is_buffer);
        let next = if is_averaged { old.lerp(&new, 1.0 - self.decay)? } else { new };
        entry.prepare(next).map(|next| entry.store(next))
    }

    /// The model with the averaged weights. Run it in [`eval_mode`](crate::eval_mode).
    pub fn model(&self) -> &M {
        &self.model
    }
}
