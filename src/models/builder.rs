//! Where a model's parameters come from: fresh values, or a folder. A model is built one way for
//! both, so nothing is ever drawn at random in place of a missing weight.

use super::holding::Holding;
use super::projection::{Matrix, PackedMatrix, Projection};
use crate::nn::Init;
use crate::nn::weights::Weights;
use crate::ops::Packed;
use crate::{Buffer, DType, Device, Error, Parameter, Result, Tensor};

const HEAD: &str = "lm_head";

pub(super) struct Builder {
    pub weights: Option<Weights>,
    pub holding: Holding,
    /// Of the path of all but the head.
    pub prefix: &'static str,
    pub device: Device,
}

impl Builder {
    /// An FP32 parameter that is held in `dtype`.
    fn held(&mut self, name: &str, shape: &[usize], init: Init, dtype: DType) -> Result<Parameter> {
        let value = match &mut self.weights {
            Some(weights) => weights.take(name, shape, dtype)?.moved(self.device)?,
            None => init.tensor(shape, self.device)?.dense(dtype)?,
        };
        let parameter = Parameter::owning(value, dtype != DType::F32);
        parameter.set_frozen(self.holding.is_frozen());
        Ok(parameter)
    }

    pub fn parameter(
        &mut self,
        path: &str,
        name: &str,
        shape: &[usize],
        init: Init,
    ) -> Result<Parameter> {
        self.held(&format!("{path}.{name}"), shape, init, DType::F32)
    }

    /// Part of a packed matrix, which only a dry run can do without.
    fn buffer(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Buffer> {
        let value = match &mut self.weights {
            Some(weights) => weights.take(name, shape, dtype)?.moved(self.device)?,
            None if crate::device::is_dry() => Tensor::empty(shape, dtype, self.device)?,
            None => return Err(Error::op("model", "a quantized model can only be loaded")),
        };
        Ok(Buffer::of(Parameter::owning(value, false)))
    }

    fn packed(&mut self, path: &str, [outputs, inputs]: [usize; 2], bits: usize) -> Result<Matrix> {
        let shape = [outputs, inputs.div_ceil(Packed::GROUP), Packed::GROUP * bits / 8];
        let codes = self.buffer(&format!("{path}.codes"), &shape, DType::U8)?;
        let scales = self.buffer(&format!("{path}.scales"), &shape[..2], DType::F16)?;
        Ok(Matrix::Packed(PackedMatrix { codes, scales, inputs }))
    }

    /// With no bias and no adapter, in `bits` if the model is packed.
    fn bare(
        &mut self,
        path: &str,
        ([outputs, inputs], is_transposed): ([usize; 2], bool),
        deviation: f64,
        bits: Option<usize>,
    ) -> Result<Projection> {
        let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let (name, dtype) = (format!("{path}.weight"), self.holding.frozen.unwrap_or(DType::F32));
        let matrix = match bits {
            Some(bits) => self.packed(path, [outputs, inputs], bits)?,
            None => Matrix::Dense(self.held(&name, &shape, Init::Normal(deviation), dtype)?),
        };
        let path = format!("{}{path}", if path == HEAD { "" } else { self.prefix }).into();
        Ok(Projection { path, matrix, is_transposed, bias: None, adapter: None })
    }

    /// A block's linear layer of `[outputs, inputs]`, which may be stored transposed.
    pub fn layer(
        &mut self,
        path: &str,
        (shape, is_transposed): ([usize; 2], bool),
        deviation: f64,
        has_bias: bool,
    ) -> Result<Projection> {
        let bare = self.bare(path, (shape, is_transposed), deviation, self.holding.bits)?;
        let bias = has_bias.then(|| self.parameter(path, "bias", &shape[..1], Init::Constant(0.0)));
        // As `peft` starts them, so that they change nothing yet.
        let adapter = self.holding.rank.map(|rank| {
            let [a, b] = ["lora_A", "lora_B"].map(|name| format!("{path}.{name}.weight"));
            // Only a checkpoint has them already.
            if let Some(weights) = self.weights.as_mut().filter(|x| x.left.contains_key(&a)) {
                let mut take = |name: &str, shape: [usize; 2]| {
                    Parameter::new(&weights.take(name, &shape, DType::F32)?.moved(self.device)?)
                };
                return Ok([take(&a, [rank, shape[1]])?, take(&b, [shape[0], rank])?]);
            }
            let a = Init::Uniform((shape[1] as f64).sqrt().recip())
                .parameter(&[rank, shape[1]], self.device)?;
            Ok::<_, Error>([a, Init::Constant(0.0).parameter(&[shape[0], rank], self.device)?])
        });
        Ok(Projection { bias: bias.transpose()?, adapter: adapter.transpose()?, ..bare })
    }

    /// The token embedding at `path`, and the output head. A tied table may be stored under either
    /// of its names, or under both.
    pub fn tables(&mut self, path: &str, shape: [usize; 2], tied: bool) -> Result<[Projection; 2]> {
        if let Some(weights) = self.weights.as_mut().filter(|_| tied) {
            weights.tie(&format!("{path}.weight"), &format!("{HEAD}.weight"))?;
        }
        let bits = self.holding.bits.map(|_| Holding::TABLE_BITS);
        let tokens = self.bare(path, (shape, false), 0.02, bits)?;
        let head = if tied { tokens.clone() } else { self.bare(HEAD, (shape, false), 0.02, bits)? };
        Ok([tokens, head])
    }

    /// Fails if a stored tensor was not used.
    pub fn finish(self) -> Result<()> {
        let Some(Weights { source, left, .. }) = &self.weights else { return Ok(()) };
        match left.keys().next() {
            Some(name) => {
                Err(Error::file(source, format!("config.json has no place for the tensor {name}")))
            }
            None => Ok(()),
        }
    }
}
