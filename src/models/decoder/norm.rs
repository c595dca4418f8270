//! The norms of the decoder.

use super::spec::{NormKind, NormSpec};
use super::{Builder, Projection};
use crate::nn::Init;
use crate::ops::Rotary;
use crate::tensor::Context;
use crate::{Parameter, Result, Tensor, impl_module, ops};

/// A layer norm if it has a bias, and otherwise an RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    pub path: String,
    weight: Parameter,
    bias: Option<Parameter>,
    epsilon: f64,
    /// The norm multiplies by its weight plus this.
    offset: f64,
}
impl_module!(Norm { weight, bias; path, epsilon, offset });

impl Norm {
    /// Builds the norm. `parent` is the start of its path, with the dot that follows.
    pub fn new(spec: NormSpec, parent: &str, builder: &mut Builder) -> Result<Self> {
        let path = format!("{parent}{}", spec.path);
        let mut vector = |name, value| {
            builder.parameter(&format!("{path}.{name}"), &[spec.width], Init::Constant(value))
        };
        let offset = if spec.kind == NormKind::ZeroCenteredRms { 1.0 } else { 0.0 };
        let weight = vector("weight", 1.0 - offset)?;
        let bias = (spec.kind == NormKind::Layer).then(|| vector("bias", 0.0)).transpose()?;
        Ok(Self { path, weight, bias, epsilon: spec.epsilon, offset })
    }

    /// Normalizes `x` for the layers in `readers`. Under autocast the result is rounded to the dtype
    /// that matmuls take, unless this norm or one of its readers is kept in FP32.
    pub fn forward<'a>(
        &self,
        x: &Tensor,
        readers: impl IntoIterator<Item = &'a Projection>,
    ) -> Result<Tensor> {
        self.apply(x, self.rounds(readers), ops::normalize)
    }

    /// Does what [`Norm::forward`] does to the heads `x`, of `[batch, length, heads, size]`, and
    /// then rotates them.
    pub fn rotated(&self, x: &Tensor, readers: &[Projection], rotary: &Rotary) -> Result<Tensor> {
        self.apply(x, self.rounds(readers), |inputs, epsilon, offset, rounded| {
            rotary.apply_to_normalized(inputs, epsilon, offset, rounded)
        })
    }

    /// Normalizes `x` for the residual stream, which is FP32 under autocast.
    pub fn unrounded(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x, false, ops::normalize)
    }

    fn rounds<'a>(&self, readers: impl IntoIterator<Item = &'a Projection>) -> bool {
        let context = Context::current();
        !context.is_kept_in_fp32(self.weight.id())
            && !readers.into_iter().any(|layer| layer.takes_fp32(&context))
    }

    /// Calls `op`, which takes the arguments of [`ops::normalize`].
    fn apply(
        &self,
        x: &Tensor,
        rounded: bool,
        op: impl FnOnce(&[&Tensor], f64, f64, bool) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let weight = self.weight.value();
        let bias = self.bias.as_ref().map(Parameter::value);
        let inputs: Vec<_> = [x, &weight].into_iter().chain(&bias).collect();
        op(&inputs, self.epsilon, self.offset, rounded)
    }
}
