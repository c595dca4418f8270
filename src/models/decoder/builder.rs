//! The source of a model's parameters, which is either random values or a folder.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::projection::{Adapter, Matrix, PackedMatrix, Projection};
use super::spec::{ProjectionKind, ProjectionSpec};
use crate::base::words::printable;
use crate::models::hf::ADAPTER_PREFIX;
use crate::models::hf::format::WeightFormat;
use crate::models::hf::stacks;
use crate::nn::Init;
use crate::nn::weights::Weights;
use crate::ops::Packed;
use crate::ranks::shard::slice;
use crate::tensor::{Context, paths};
use crate::{Buffer, DType, Device, Error, Parameter, Result, Tensor};

/// The stored tensors that a model is made from.
pub(crate) struct Source {
    pub weights: Weights,
    /// For a checkpoint, the settings of any adapters in it. Its matrices load as the model would have
    /// saved them: unpacked, and with those adapters merged in.
    pub trained: Option<WeightFormat>,
}

/// Makes the layers of a model, inside [`Config::build`](crate::models::Config::build).
///
/// The same code builds a new model and loads a saved one, so a missing weight is an error and is
/// never drawn at random. The builder also applies the config's LoRA settings, its freezing and its
/// quantization. Each `path` must be the layer's path in the model's [`Module`](crate::nn::Module).
///
/// [`CustomConfig`](crate::models::CustomConfig) has an example.
pub struct Builder {
    /// The stored tensors that have not been used yet, or `None` for a new model.
    pub(crate) weights: Option<Weights>,
    /// This is [`Source::trained`].
    trained: Option<WeightFormat>,
    /// The unused tensors of an adapter's folder, if the config came from one.
    adapters: Option<Weights>,
    pub(crate) format: WeightFormat,
    pub(crate) device: Device,
    /// The number of linear layers so far. Each layer shares it, and so learns the final count.
    pub(crate) layers: Arc<AtomicUsize>,
    /// The paths of those layers.
    paths: Vec<String>,
}

debug_with!([] Builder, device);

impl Builder {
    /// Makes a builder that takes its values from `source`, or else draws them.
    pub(crate) fn new(
        source: Option<Source>,
        format: &WeightFormat,
        device: Device,
    ) -> Result<Self> {
        let (weights, trained) = source.map(|source| (source.weights, source.trained)).unzip();
        let file = format.lora.file.as_ref().filter(|_| weights.is_some());
        let adapters = file.map(|file| Weights::open(file, [file.clone()], ADAPTER_PREFIX));
        Ok(Self {
            weights,
            trained: trained.flatten(),
            adapters: adapters.transpose()?,
            format: format.clone(),
            device,
            layers: Arc::default(),
            paths: Vec::new(),
        })
    }

    /// Fails if a stored tensor has not been used, or if a LoRA target has matched no layer.
    pub(crate) fn finish(self) -> Result<()> {
        for weights in self.weights.iter().chain(&self.adapters) {
            if let Some(name) = weights.left.keys().next() {
                let reason = format!("config.json has no place for the tensor {}", printable(name));
                return Err(Error::file(&weights.source, reason));
            }
        }
        self.format.lora_rank.map_or(Ok(()), |_| self.format.lora.check(&self.paths))
    }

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
        take(weights, path, shape, dtype, self.device).map(Some)
    }

    /// Takes the layer at `path` from a checkpoint in which it is packed or has an adapter, and returns
    /// its matrix as it would be saved, in FP32 on the CPU. For any other layer it returns `None`.
    pub(crate) fn unpacked(&mut self, path: &str, spec: ProjectionSpec) -> Result<Option<Tensor>> {
        let Some((weights, trained)) = self.weights.as_ref().zip(self.trained.as_ref()) else {
            return Ok(None);
        };
        let stored = |name: &str| weights.shape(&format!("{path}.{name}"));
        let bits = stored("codes").map(|x| if x.last() == Some(&Packed::GROUP) { 8 } else { 4 });
        let lora = stored("lora_B.weight").and(trained.adapter(path));
        if bits.is_none() && lora.is_none() {
            return Ok(None);
        }
        let mut inner = Self::new(None, trained, Device::Cpu)?;
        inner.weights = self.weights.take();
        let matrix = Context { shards_weights: false, ..Context::internal() }.enter(|| {
            let mut layer = inner.matrix(path, spec, bits)?;
            if let Some((rank, scale)) = lora {
                layer.adapter = Some(inner.adapter(path, spec, rank, scale)?);
            }
            layer.merged(layer.cpu_weight()?)
        });
        self.weights = inner.weights;
        matrix.map(Some)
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
        self.holding(path, value)
    }

    /// Makes the FP32 parameter that is held as `value`.
    fn holding(&self, path: &str, mut value: Tensor) -> Result<Parameter> {
        if Context::read(|context| context.shards_weights) && !value.is_sharded() {
            value = value.copy_to(value.dtype(), value.device(), true)?;
        }
        let is_rounded = value.dtype() != DType::F32;
        let parameter = Parameter::owning(value, is_rounded);
        parameter.set_frozen(self.format.is_frozen());
        paths::remember(parameter.id(), path);
        Ok(parameter)
    }

    /// Loads one part of a packed matrix. Only a dry run can do without the stored values.
    fn buffer(&mut self, path: &str, shape: &[usize], dtype: DType) -> Result<Buffer> {
        if Context::read(|context| context.shards_weights) {
            let reason = "the weights of a quantized model cannot be sharded; shard the model that it \
                          was made from, or only the optimizer's state";
            return Err(Error::Setting(reason.into()));
        }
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
        let may_round = spec.kind != ProjectionKind::Router;
        let matrix = if let Some(bits) = bits.filter(|_| may_round) {
            let rows = spec.matrices() * outputs;
            let shape = [rows, inputs.div_ceil(Packed::GROUP), Packed::GROUP * bits / 8];
            let codes = self.buffer(&format!("{path}.codes"), &shape, DType::U8)?;
            let scales = self.buffer(&format!("{path}.scales"), &shape[..2], DType::F16)?;
            Matrix::Packed(PackedMatrix { codes, scales, inputs })
        } else {
            let dtype = self.format.frozen_dtype.filter(|_| may_round).unwrap_or(DType::F32);
            let name = format!("{path}.weight");
            Matrix::Dense(match self.unpacked(path, spec)? {
                Some(value) => {
                    let value = value.dense(dtype)?;
                    self.weights.iter().try_for_each(|x| x.require_finite(x.key(&name), &value))?;
                    self.holding(&name, value.moved(self.device)?)?
                }
                None => {
                    self.parameter_in(&name, &spec.shape(), Init::Normal(spec.init_std), dtype)?
                }
            })
        };
        Ok(Projection { path: path.into(), matrix, spec, bias: None, adapter: None, place: None })
    }

    /// Makes a linear layer of a block, with its bias and its adapter. Its path is `parent` followed by
    /// the path in `spec`.
    pub(crate) fn linear(&mut self, parent: &str, spec: ProjectionSpec) -> Result<Projection> {
        let path = &format!("{parent}{}", spec.path);
        let mut layer = match self.format.adapter(path) {
            Some((rank, scale)) if self.format.lora.is_merged => {
                self.merged(path, spec, rank, scale)?
            }
            _ => self.matrix(path, spec, self.format.bits)?,
        };
        layer.place = Some((self.layers.fetch_add(1, Relaxed), self.layers.clone()));
        self.paths.push(path.clone());
        if spec.has_bias {
            let zeros = Init::Constant(0.0);
            layer.bias = Some(self.parameter(&format!("{path}.bias"), &[spec.outputs], zeros)?);
        }
        if let Some((rank, scale)) = self.format.adapter(path)
            && !self.format.lora.is_merged
        {
            layer.adapter = Some(self.adapter(path, spec, rank, scale)?);
        }
        Ok(layer)
    }

    /// Makes a dense projection whose stored adapter is added to the matrix before that is rounded.
    fn merged(
        &mut self,
        path: &str,
        spec: ProjectionSpec,
        rank: usize,
        scale: f64,
    ) -> Result<Projection> {
        let dtype = self.format.frozen_dtype.replace(DType::F32);
        let exact = self.matrix(path, spec, None);
        self.format.frozen_dtype = dtype;
        let exact = exact?;
        let adapter = Some(self.adapter(path, spec, rank, scale)?);
        let dtype = dtype.filter(|_| spec.kind != ProjectionKind::Router);
        let sum = Context::internal().enter(|| {
            let sum = Projection { adapter, ..exact.clone() }.merged(exact.cpu_weight()?)?;
            sum.dense(dtype.unwrap_or(DType::F32))?.moved(self.device)
        })?;
        let matrix = Matrix::Dense(self.holding(&format!("{path}.weight"), sum)?);
        Ok(Projection { matrix, ..exact })
    }

    fn adapter(
        &mut self,
        path: &str,
        spec: ProjectionSpec,
        rank: usize,
        scale: f64,
    ) -> Result<Adapter> {
        // These are `peft`'s initial values. Since B is 0, a new adapter changes nothing.
        let uniform = Init::Uniform((spec.inputs as f64).sqrt().recip());
        let zeros = Init::Constant(0.0);
        Ok(Adapter {
            a: self.factor(
                &format!("{path}.lora_A.weight"),
                &spec.stacked([rank, spec.inputs]),
                uniform,
            )?,
            b: self.factor(
                &format!("{path}.lora_B.weight"),
                &spec.stacked([spec.outputs, rank]),
                zeros,
            )?,
            scale,
            dropout: self.format.lora.dropout,
        })
    }

    /// Makes one matrix of an adapter. It is new unless it comes from an adapter's folder or from a
    /// checkpoint.
    fn factor(&mut self, path: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        let checkpoint = self.weights.as_mut().filter(|x| x.shape(path).is_some());
        match self.adapters.as_mut().or(checkpoint) {
            Some(stored) => Parameter::new(&take(stored, path, shape, DType::F32, self.device)?),
            None => init.parameter(shape, self.device),
        }
    }
}

/// Takes a stored tensor onto `device`. While weights are being [sharded](crate::nn::shard_weights), a
/// rank reads only the rows that its shard is in.
fn take(
    weights: &mut Weights,
    path: &str,
    shape: &[usize],
    dtype: DType,
    device: Device,
) -> Result<Tensor> {
    if !Context::read(|context| context.shards_weights) || shape.is_empty() || shape.contains(&0) {
        return stacks::take(weights, path, shape, dtype, None)?.moved(device);
    }
    let row: usize = shape[1..].iter().product();
    Tensor::from_own_range(shape, dtype, device, |own| {
        let rows = own.start / row..own.end.div_ceil(row);
        let values = stacks::take(weights, path, shape, dtype, Some(rows))?;
        let skipped = own.start % row;
        Ok(slice(&values.reshaped(&[values.len()])?, 0, skipped..skipped + own.len()))
    })
}
