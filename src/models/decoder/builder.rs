//! The source of a model's parameters, which is either random values or a folder.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::projection::{Adapter, Matrix, PackedMatrix, Projection};
use super::spec::{ProjectionKind, ProjectionSpec};
use crate::models::hf::format::WeightFormat;
use crate::models::hf::stacks;
use crate::nn::Init;
use crate::nn::weights::Weights;
use crate::ops::Packed;
use crate::tensor::paths;
use crate::{Buffer, DType, Device, Error, Parameter, Result, Tensor};

/// Makes the layers of a model, inside [`Config::build`](crate::models::Config::build).
///
/// The same code builds a new model and loads a saved one, so a missing weight is an error and is
/// never drawn at random. The builder also applies the config's LoRA rank, its freezing and its
/// quantization. Each `path` must be the layer's path in the model's [`Module`](crate::nn::Module).
///
/// [`CustomConfig`](crate::models::CustomConfig) has an example.
pub struct Builder {
    /// The stored tensors that have not been used yet, or `None` for a new model.
    pub(crate) weights: Option<Weights>,
    pub(crate) format: WeightFormat,
    pub(crate) device: Device,
    /// The number of linear layers so far. Each layer shares it, and so learns the final count.
    pub(crate) layers: Arc<AtomicUsize>,
}

debug_with!([] Builder, device);

impl Builder {
    /// Makes a linear layer of a block. It gets an adapter under LoRA, and is packed in a quantized
    /// model. New weights are normal with a standard deviation of 0.02, and a new bias is 0.
    pub fn projection(
        &mut self,
        path: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Projection> {
        self.linear(path, ProjectionSpec::new("", inputs, outputs, has_bias))
    }

    /// Makes the token embedding or the output head, of `[vocabulary, width]`. It never gets an
    /// adapter, and has 8 bits in a quantized model.
    pub fn table(&mut self, path: &str, vocabulary: usize, width: usize) -> Result<Projection> {
        let bits = self.format.bits.and(Some(WeightFormat::TABLE_BITS));
        self.matrix(path, ProjectionSpec::new("", width, vocabulary, false), bits)
    }

    /// Makes any other parameter, such as a norm's weight. It is FP32, even in a quantized model.
    pub fn parameter(&mut self, path: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.parameter_in(path, shape, init, DType::F32)
    }

    /// Reads a stored tensor onto the device, or returns `None` if the model is new.
    fn load(&mut self, path: &str, shape: &[usize], dtype: DType) -> Result<Option<Tensor>> {
        let Some(weights) = &mut self.weights else { return Ok(None) };
        stacks::take(weights, path, shape, dtype)?.moved(self.device).map(Some)
    }

    /// Makes an FP32 parameter that is held in `dtype`.
    fn parameter_in(
        &mut self,
        path: &str,
        shape: &[usize],
        init: Init,
        dtype: DType,
    ) -> Result<Parameter> {
        let value = match self.load(path, shape, dtype)? {
            Some(value) => value,
            None => init.tensor(shape, self.device)?.dense(dtype)?,
        };
        let parameter = Parameter::owning(value, dtype != DType::F32);
        parameter.set_frozen(self.format.is_frozen());
        paths::remember(parameter.id(), path);
        Ok(parameter)
    }

    /// Loads one part of a packed matrix. Only a dry run can do without the stored values.
    fn buffer(&mut self, path: &str, shape: &[usize], dtype: DType) -> Result<Buffer> {
        let value = match self.load(path, shape, dtype)? {
            Some(value) => value,
            None if crate::device::is_dry() => Tensor::empty(shape, dtype, self.device)?,
            None => return Err(Error::op("model", "a quantized model can only be loaded")),
        };
        Ok(Buffer::of(Parameter::owning(value, false)))
    }

    /// Makes a projection with no bias and no adapter. It is packed if there are `bits`.
    fn matrix(
        &mut self,
        path: &str,
        spec: ProjectionSpec,
        bits: Option<usize>,
    ) -> Result<Projection> {
        let ProjectionSpec { inputs, outputs, .. } = spec;
        let matrix = if let Some(bits) = bits {
            let rows = spec.matrices() * outputs;
            let shape = [rows, inputs.div_ceil(Packed::GROUP), Packed::GROUP * bits / 8];
            let codes = self.buffer(&format!("{path}.codes"), &shape, DType::U8)?;
            let scales = self.buffer(&format!("{path}.scales"), &shape[..2], DType::F16)?;
            Matrix::Packed(PackedMatrix { codes, scales, inputs })
        } else {
            let dtype = self.format.frozen_dtype.unwrap_or(DType::F32);
            let name = format!("{path}.weight");
            Matrix::Dense(self.parameter_in(
                &name,
                &spec.shape(),
                Init::Normal(spec.init_std),
                dtype,
            )?)
        };
        Ok(Projection { path: path.into(), matrix, spec, bias: None, adapter: None, place: None })
    }

    /// Makes a linear layer of a block, with its bias and its adapter. Its path is `parent` followed by
    /// the path in `spec`.
    pub(super) fn linear(&mut self, parent: &str, spec: ProjectionSpec) -> Result<Projection> {
        let path = &format!("{parent}{}", spec.path);
        let ProjectionSpec { inputs, outputs, .. } = spec;
        let is_router = spec.kind == ProjectionKind::Router;
        let mut layer = self.matrix(path, spec, self.format.bits.filter(|_| !is_router))?;
        layer.place = Some((self.layers.fetch_add(1, Relaxed), self.layers.clone()));
        let zeros = Init::Constant(0.0);
        if spec.has_bias {
            layer.bias = Some(self.parameter(&format!("{path}.bias"), &[outputs], zeros)?);
        }
        if let Some(rank) = self.format.lora_rank.filter(|_| !is_router) {
            // These are `peft`'s initial values. Since B is 0, a new adapter changes nothing.
            let uniform = Init::Uniform((inputs as f64).sqrt().recip());
            layer.adapter = Some(Adapter {
                a: self.adapter(
                    &format!("{path}.lora_A.weight"),
                    &spec.stacked([rank, inputs]),
                    uniform,
                )?,
                b: self.adapter(
                    &format!("{path}.lora_B.weight"),
                    &spec.stacked([outputs, rank]),
                    zeros,
                )?,
            });
        }
        Ok(layer)
    }

    /// Makes one matrix of an adapter. It may be missing from the weights, since only a checkpoint has
    /// adapters.
    fn adapter(&mut self, path: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        if let Some(weights) = &mut self.weights
            && weights.left.contains_key(weights.key(path))
        {
            return Parameter::new(&weights.take(path, shape, DType::F32)?.moved(self.device)?);
        }
        init.parameter(shape, self.device)
    }
}
