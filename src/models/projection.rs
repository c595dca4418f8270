//! A model's matrices: dense or packed, with or without a low-rank adapter.

use super::pass::Pass;
use crate::autograd::Cast;
use crate::nn::{Module, Visitor};
use crate::ops::{self, Activation, Affine, Packed};
use crate::tensor::Context;
use crate::{Buffer, DType, Device, Parameter, Result, Tensor};

/// A linear layer, or a table of embeddings.
#[derive(Clone, Debug)]
pub struct Projection {
    /// As `transformers` has it.
    pub(super) path: std::sync::Arc<str>,
    pub(super) matrix: Matrix,
    /// Whether a dense matrix is `[inputs, outputs]`, as GPT-2's are.
    pub(super) is_transposed: bool,
    pub(super) bias: Option<Parameter>,
    /// A of `[rank, inputs]` and B of `[outputs, rank]`. The layer's weight is the matrix + B·A.
    pub(super) adapter: Option<[Parameter; 2]>,
}

#[derive(Clone, Debug)]
pub(super) enum Matrix {
    Dense(Parameter),
    Packed(PackedMatrix),
}

/// The parts of a [`Packed`], as a module holds them.
#[derive(Clone, Debug)]
pub(super) struct PackedMatrix {
    pub codes: Buffer,
    pub scales: Buffer,
    pub inputs: usize,
}

impl PackedMatrix {
    fn value(&self) -> Result<Packed> {
        Packed::new(&self.codes.value(), &self.scales.value(), self.inputs)
    }
}

impl Projection {
    /// That of the matrix when it is stored dense.
    pub(super) fn shape(&self) -> Vec<usize> {
        match &self.matrix {
            Matrix::Dense(weight) => weight.stored().shape().to_vec(),
            Matrix::Packed(PackedMatrix { codes, inputs, .. }) => {
                let outputs = codes.0.stored().shape()[0];
                if self.is_transposed { vec![*inputs, outputs] } else { vec![outputs, *inputs] }
            }
        }
    }

    /// From the order in which a dense matrix is stored to `[outputs, inputs]`, or back.
    pub(super) fn turned(&self, matrix: Tensor) -> Result<Tensor> {
        if self.is_transposed { matrix.t() } else { Ok(matrix) }
    }

    /// The matrix as `[outputs, inputs]`, unpacked if need be.
    pub(super) fn weight(&self) -> Result<Tensor> {
        let dtype = Context::current().dtype(Cast::Autocast, DType::F32);
        match &self.matrix {
            Matrix::Dense(weight) => self.turned(weight.value()),
            Matrix::Packed(packed) => packed.value()?.unpack(dtype),
        }
    }

    /// The matrix as it is held, without the adapter, as `[outputs, inputs]` in FP32 on the CPU.
    pub(super) fn values(&self) -> Result<Tensor> {
        match &self.matrix {
            Matrix::Dense(weight) => {
                self.turned(weight.stored().moved(Device::Cpu)?.dense(DType::F32)?)
            }
            Matrix::Packed(PackedMatrix { codes, scales, inputs }) => {
                let [codes, scales] = [codes, scales].map(|x| x.0.stored().moved(Device::Cpu));
                Packed::new(&codes?, &scales?, *inputs)?.unpack(DType::F32)
            }
        }
    }

    /// The embeddings of `ids`.
    pub(super) fn rows(&self, ids: &Tensor) -> Result<Tensor> {
        match &self.matrix {
            Matrix::Dense(table) => ops::embedding(&self.turned(table.value())?, ids),
            Matrix::Packed(packed) => packed.value()?.rows(ids),
        }
    }

    fn affine(&self, residual: Option<&Tensor>) -> Result<Affine> {
        let bias = self.bias.as_ref().map(Parameter::value);
        let affine = match &self.matrix {
            Matrix::Dense(weight) => Affine::new(&self.turned(weight.value())?, bias.as_ref()),
            Matrix::Packed(packed) => Affine::packed(&packed.value()?, bias.as_ref()),
        };
        Ok(residual.into_iter().fold(affine, Affine::plus))
    }

    /// The layer's result, plus any residual.
    pub(super) fn apply(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        pass: &Pass,
    ) -> Result<Tensor> {
        if let Pass::Calibrating(note) = pass {
            note(self, x)?;
        }
        let run = |affine: Affine, x: &Tensor| affine.row_by_row(pass.is_decoding()).apply(x);
        let Some([a, b]) = &self.adapter else { return run(self.affine(residual)?, x) };
        let narrow = run(Affine::new(&a.value(), None), x)?;
        let change =
            run(residual.into_iter().fold(Affine::new(&b.value(), None), Affine::plus), &narrow)?;
        run(self.affine(Some(&change))?, x)
    }

    /// `down` of the activation of this layer, plus any residual.
    pub(super) fn mlp(
        &self,
        x: &Tensor,
        (activation, down): (Activation, &Self),
        residual: Option<&Tensor>,
        pass: &Pass,
    ) -> Result<Tensor> {
        if matches!(pass, Pass::Plain) && self.adapter.is_none() {
            return ops::mlp(x, &self.affine(None)?, activation, &down.affine(residual)?);
        }
        down.apply(&activation.apply(&self.apply(x, None, pass)?)?, residual, pass)
    }
}

impl Module for Projection {
    fn visit(&self, visitor: &mut Visitor) {
        match &self.matrix {
            Matrix::Dense(weight) => visitor.field("weight", weight),
            Matrix::Packed(PackedMatrix { codes, scales, .. }) => {
                visitor.field("codes", codes);
                visitor.field("scales", scales);
            }
        }
        visitor.field("bias", &self.bias);
        if let Some([a, b]) = &self.adapter {
            visitor.field("lora_A.weight", a);
            visitor.field("lora_B.weight", b);
        }
    }
}
