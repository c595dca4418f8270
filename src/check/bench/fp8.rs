//! The FP8 rows of the benchmark. They time the product alone, on factors that are quantized already.

use super::case::Case;
use crate::ops::matmul::Fp8Factors;
use crate::ops::matmul::fp8::Fp8;
use crate::ops::matmul::fp8::quantizer::Request;
use crate::ops::matmul::layout::{matrix, operand};
use crate::tensor::round::{Factor, Round};
use crate::{Accumulator, DType, Precision, Result, Tensor};

/// The two factors of a matmul case, as a recipe quantizes them.
pub(super) struct Quantized(pub [Fp8; 2]);

impl Quantized {
    pub fn new(case: &Case, inputs: &[Tensor], recipe: Precision) -> Result<Self> {
        let quantized = |x: &Tensor, factor: Factor| {
            let round = Round::new(recipe.roundings()[factor as usize]);
            Request::by_rows(round, &operand(&matrix(x, 1)?)?)
        };
        let [left, right] = match case.shape.rsplit(' ').next() {
            Some("dx") => [Factor::G, Factor::W],
            Some("dw") => [Factor::G, Factor::X],
            _ => [Factor::X, Factor::W],
        };
        Ok(Self([quantized(&inputs[0], left)?, quantized(&inputs[1].t()?, right)?]))
    }

    pub fn multiply(&self) -> Result<Tensor> {
        let [a, b] = &self.0;
        let factors = Fp8Factors { a, b, accumulator: Accumulator::Native, next: None };
        factors.with_gemm(|gemm| gemm.run(DType::BF16))?.squeeze(0)
    }
}
