//! The description of one matrix product with its epilogue. `dispatch.rs` runs it.

use super::fp8::Fp8;
use super::fp8::quantizer::Pass;
use super::windows::Windows;
use crate::ops::Activation;
use crate::tensor::Context;
use crate::{Accumulator, DType, Result, Tensor};

/// What is applied to the FP32 accumulators before the result is rounded and stored. The tensor of
/// an epilogue has the result's shape and dtype, and [aligned](Tensor::aligned) rows.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Store,
    /// Adds the tensor, which may be the result itself.
    Add(&'a Tensor),
    /// Applies the activation, and writes the activation's derivative to the tensor.
    Activate(Activation, &'a Tensor),
    /// Multiplies by the tensor, element by element.
    Multiply(&'a Tensor),
}

impl<'a> Epilogue<'a> {
    /// Makes the epilogue that adds `tensor`, if there is one.
    pub fn add(tensor: Option<&'a Tensor>) -> Self {
        tensor.map_or(Self::Store, Self::Add)
    }

    pub(super) fn tensor(self) -> Option<&'a Tensor> {
        match self {
            Self::Store => None,
            Self::Add(x) | Self::Activate(_, x) | Self::Multiply(x) => Some(x),
        }
    }

    /// Makes an epilogue of this kind on another tensor.
    pub(super) fn with(self, tensor: &Tensor) -> Epilogue<'_> {
        match self {
            Self::Store => Epilogue::Store,
            Self::Add(_) => Epilogue::Add(tensor),
            Self::Activate(activation, _) => Epilogue::Activate(activation, tensor),
            Self::Multiply(_) => Epilogue::Multiply(tensor),
        }
    }

    /// The name under which the tuner stores its choices for this epilogue.
    pub(super) fn name(self) -> String {
        match self {
            Self::Store => "store".into(),
            Self::Add(_) => "add".into(),
            Self::Activate(activation, _) => format!("{activation:?}"),
            Self::Multiply(_) => "times".into(),
        }
    }
}

/// A product outside the graph: `a` of `[batch, m, k]` times `b` of `[batch, k, n]`, plus a bias,
/// and then the epilogue.
#[derive(Clone, Copy)]
pub(crate) struct Gemm<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    /// The bias is `[n]`, contiguous, and in the dtype of the accumulators.
    pub bias: Option<&'a Tensor>,
    pub epilogue: Epilogue<'a>,
    /// A GPU fills this tensor with partial sums of the result's columns. Only
    /// [`Epilogue::Multiply`] can do that.
    pub column_sums: Option<&'a Tensor>,
    pub tf32: bool,
    /// Whether a GPU may use split-K, with which a matrix's bits depend on the size of its batch.
    pub may_split: bool,
    /// Whether the result is symmetric but for rounding. The CPU then computes little more than half of
    /// it, and mirrors that. There can be no bias, and the epilogue can only store.
    pub is_symmetric: bool,
    /// In an FP8 product, `a` and `b` are the codes of these factors.
    pub fp8: Option<Fp8Factors<'a>>,
    /// In a convolution on a GPU, `a` holds the pixels of these windows, which are the left operand.
    /// The bias then has `n` elements for each matrix, and the epilogue can only store.
    pub windows: Option<Windows>,
}

/// The factors of the FP8 product `a`·`b`ᵀ.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Factors<'a> {
    pub a: &'a Fp8,
    pub b: &'a Fp8,
    /// The tensor cores that the CPU is to simulate.
    pub accumulator: Accumulator,
    /// A GPU also runs this pass over the result, which must then be BF16.
    pub next: Option<&'a Pass>,
}

impl Fp8Factors<'_> {
    /// Calls `run` with the plain product of these factors.
    pub fn with_gemm<R>(self, run: impl FnOnce(Gemm) -> Result<R>) -> Result<R> {
        run(Gemm { fp8: Some(self), ..Gemm::new(&self.a.codes, &self.b.codes.t()?) })
    }
}

impl<'a> Gemm<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        let tf32 = Context::read(|context| context.tf32) && a.dtype() == DType::F32;
        Self {
            a,
            b,
            bias: None,
            epilogue: Epilogue::Store,
            column_sums: None,
            tf32,
            may_split: true,
            is_symmetric: false,
            fp8: None,
            windows: None,
        }
    }

    /// The word with which the names of this product's kernels begin.
    pub(super) fn family(&self) -> &'static str {
        if self.windows.is_some() { "conv" } else { "matmul" }
    }

    /// The dtype of a result that is not left in that of the accumulators.
    pub fn dtype(&self) -> DType {
        if self.fp8.is_some() { DType::BF16 } else { self.a.dtype() }
    }
}
