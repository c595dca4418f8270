//! A model's matrices, which are dense or packed, and may have a LoRA adapter.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ForwardMode;
use super::spec::{ProjectionKind, ProjectionSpec};
use crate::autograd::Cast;
use crate::nn::writing::Whole;
use crate::nn::{Module, Visitor};
use crate::ops::{self, Affine, INFER, Packed};
use crate::tensor::Context;
use crate::{Buffer, DType, Device, Parameter, Part, Result, Tensor, impl_module};

/// A linear layer or an embedding table of a language model. Unlike [`Linear`](crate::nn::Linear), it
/// can hold quantized weights and a LoRA adapter. A [`Builder`](crate::models::Builder) makes it, and
/// clones share their weights.
///
/// In a mixture of experts, one projection holds the matrices of all a block's experts, as a stack of
/// `[experts, outputs, inputs]`. Only its model can apply such a projection.
///
/// ```
/// use halfstep::models::{ForwardMode, Gpt, GptConfig, LanguageModel};
/// use halfstep::{Device, Tensor};
///
/// let model = Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), Device::Cpu)?;
/// let x = model.embedding().lookup(&Tensor::from_slice(&[7i64, 8], &[1, 2], Device::Cpu)?)?;
/// assert_eq!(model.head().forward(&x, None, &ForwardMode::Full)?.shape(), [1, 2, 50]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Projection {
    /// The layer's path in its model, under which its tensors are stored.
    pub(crate) path: String,
    pub(crate) matrix: Matrix,
    pub(crate) spec: ProjectionSpec,
    pub(crate) bias: Option<Parameter>,
    pub(crate) adapter: Option<Adapter>,
    /// A linear layer's index among those of its model, and their number. A table has neither.
    pub(crate) place: Option<(usize, Arc<AtomicUsize>)>,
}

#[derive(Clone, Debug)]
pub enum Matrix {
    Dense(Parameter),
    Packed(PackedMatrix),
}

/// The parts of a [`Packed`] matrix, held as buffers so that a module saves them.
#[derive(Clone, Debug)]
pub struct PackedMatrix {
    pub codes: Buffer,
    pub scales: Buffer,
    pub inputs: usize,
}
impl_module!(PackedMatrix { codes, scales; inputs });

impl PackedMatrix {
    pub fn value(&self) -> Result<Packed> {
        Packed::new(&self.codes.value(), &self.scales.value(), self.inputs)
    }
}

/// A LoRA adapter. A layer that has one computes with its matrix + scale·B·A.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The matrix A, of `[rank, inputs]`.
    pub a: Parameter,
    /// The matrix B, of `[outputs, rank]`.
    pub b: Parameter,
    pub scale: f64,
    /// The dropout rate of the adapter's input.
    pub dropout: f64,
}
impl_module!(Adapter { a: "lora_A.weight", b: "lora_B.weight"; scale, dropout });

impl Adapter {
    /// Adds scale·B·A to `weight`, which is `[outputs, inputs]` in FP32 on the CPU.
    fn merge_into(&self, weight: &Tensor) -> Result<Tensor> {
        let scaled = (on_cpu(&self.b, DType::F32)? * self.scale)?;
        let a = on_cpu(&self.a, DType::F32)?;
        // Each expert of a stack has an A and a B of its own.
        if a.rank() == 3 {
            return scaled.matmul(&a)?.reshape(weight.shape())? + weight;
        }
        Affine::new(&a.t()?, None).plus(weight).apply(&scaled)
    }

    /// Computes scale·A·x, where `multiply` applies a matrix to its input.
    pub(super) fn low_rank(
        &self,
        x: &Tensor,
        multiply: impl FnOnce(Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let product = multiply(self.a.value(), &x.dropout(self.dropout)?)?;
        if self.scale == 1.0 { Ok(product) } else { product * self.scale }
    }
}

impl Projection {
    /// Applies the layer to `x` of `[…, inputs]`. A `residual` is added in the same kernel.
    pub fn forward(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        mode: &ForwardMode,
    ) -> Result<Tensor> {
        if let ForwardMode::Calibrate(hook) = mode {
            hook(&self.path, x)?;
        }
        let is_decoding = matches!(mode, ForwardMode::Decode(_));
        let row_by_row = is_decoding || mode.cache().is_some() && self.reads_prompts_packed(x);
        let own = |residual| self.affine(residual)?.row_by_row(row_by_row).apply(x);
        let Some(adapter) = &self.adapter else { return own(residual) };
        let run =
            |affine: Affine, x: &Tensor| affine.part(self.part()).row_by_row(is_decoding).apply(x);
        let low_rank = adapter.low_rank(x, |a, x| run(Affine::new(&a, None), x))?;
        let up = residual.into_iter().fold(Affine::new(&adapter.b.value(), None), Affine::plus);
        let update = run(up, &low_rank)?;
        own(Some(&update))
    }

    /// Whether a prompt is read faster from the packed matrix as it is than from an unpacked one.
    fn reads_prompts_packed(&self, x: &Tensor) -> bool {
        let dtype = Context::current().dtype(Cast::Autocast, x.dtype());
        matches!(self.matrix, Matrix::Packed(_)) && Packed::suits_many_rows(dtype, x.device())
    }

    /// Uses the matrix as an embedding table, and returns its rows at `ids`.
    pub fn lookup(&self, ids: &Tensor) -> Result<Tensor> {
        match &self.matrix {
            Matrix::Dense(_) => ops::embedding(&self.weight()?, ids),
            Matrix::Packed(packed) => packed.value()?.rows(ids),
        }
    }

    /// The layer without its adapter, as one fused op that also adds `residual`.
    pub(crate) fn affine(&self, residual: Option<&Tensor>) -> Result<Affine> {
        let bias = self.bias.as_ref().map(Parameter::value);
        let affine = match &self.matrix {
            Matrix::Dense(_) => Affine::new(&self.weight()?, bias.as_ref()),
            Matrix::Packed(packed) => Affine::packed(&packed.value()?, bias.as_ref()),
        };
        Ok(residual.into_iter().fold(affine.part(self.part()), Affine::plus))
    }

    /// Which part of its model this layer is. A table that multiplies is the head.
    pub(super) fn part(&self) -> Part {
        match &self.place {
            Some((index, count)) => Part::Layer { index: *index, count: count.load(Relaxed) },
            None => Part::Head,
        }
    }

    /// Runs `body` with its ops counted as part of this layer. This is a
    /// [`module_scope`](crate::nn::module_scope) that does not allocate.
    pub(super) fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        Context { module: Some(self.module_id()), ..Context::current() }.enter(body)
    }

    /// The id of the parameter that stands for this layer, which is the one that its matmul reads.
    fn module_id(&self) -> u64 {
        match &self.matrix {
            Matrix::Dense(weight) => weight.id(),
            Matrix::Packed(packed) => packed.scales.0.id(),
        }
    }

    /// Whether a matmul that reads this layer's input is kept in FP32.
    pub(super) fn takes_fp32(&self, context: &Context) -> bool {
        self.spec.kind == ProjectionKind::Router
            || context.is_kept_in_fp32(self.module_id())
            || self.adapter.iter().any(|adapter| context.is_kept_in_fp32(adapter.a.id()))
    }

    /// Transposes `matrix` if this layer is stored transposed. That converts the stored order to
    /// `[outputs, inputs]`, and back.
    pub(crate) fn transposed(&self, matrix: Tensor) -> Result<Tensor> {
        if self.spec.is_transposed { matrix.t() } else { Ok(matrix) }
    }

    /// The matrix as `[outputs, inputs]`. A packed one is unpacked to the autocast dtype.
    pub(crate) fn weight(&self) -> Result<Tensor> {
        match &self.matrix {
            Matrix::Dense(weight) => self.transposed(weight.value()),
            Matrix::Packed(packed) => {
                packed.value()?.unpack(Context::current().dtype(Cast::Autocast, DType::F32))
            }
        }
    }

    /// The matrix without its adapter, as `[outputs, inputs]` in FP32 on the CPU. A stack of experts
    /// comes as one matrix, with each expert's rows after those of the one before.
    pub(crate) fn cpu_weight(&self) -> Result<Tensor> {
        match &self.matrix {
            Matrix::Dense(weight) => {
                self.transposed(on_cpu(weight, DType::F32)?)?.reshape(&[INFER, self.spec.inputs])
            }
            Matrix::Packed(PackedMatrix { codes, scales, inputs }) => {
                let codes = on_cpu(&codes.0, DType::U8)?;
                Packed::new(&codes, &on_cpu(&scales.0, DType::F16)?, *inputs)?.unpack(DType::F32)
            }
        }
    }

    /// Adds any adapter's update to `weight`, which is `[outputs, inputs]` in FP32 on the CPU.
    pub(crate) fn merge_adapter(&self, weight: Tensor) -> Result<Tensor> {
        self.adapter.iter().try_fold(weight, |weight, adapter| adapter.merge_into(&weight))
    }

    /// Does what [`Projection::merge_adapter`] does, and returns the matrix in its stored shape.
    pub(crate) fn merged(&self, weight: Tensor) -> Result<Tensor> {
        self.transposed(self.merge_adapter(weight)?)?.reshape(&self.spec.shape())
    }

    /// Returns this layer with a whole copy of each sharded matrix, its adapter's among them.
    pub(crate) fn unsharded(&self, whole: Whole) -> Result<Self> {
        let mut layer = self.clone();
        let mut matrices =
            Vec::from_iter(layer.adapter.iter_mut().flat_map(|x| [&mut x.a, &mut x.b]));
        if let Matrix::Dense(weight) = &mut layer.matrix {
            matrices.push(weight);
        }
        for matrix in matrices.into_iter().filter(|matrix| matrix.is_sharded()) {
            *matrix = Parameter::owning(whole(matrix)?, false);
        }
        Ok(layer)
    }
}

fn on_cpu(parameter: &Parameter, dtype: DType) -> Result<Tensor> {
    parameter.stored().moved(Device::Cpu)?.dense(dtype)
}

impl Module for Projection {
    fn visit(&self, visitor: &mut Visitor) {
        match &self.matrix {
            Matrix::Dense(weight) => visitor.field("weight", weight),
            Matrix::Packed(packed) => packed.visit(visitor),
        }
        visitor.field("bias", &self.bias);
        self.adapter.visit(visitor);
    }
}
