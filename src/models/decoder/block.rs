//! One block of the decoder, which is attention and then an MLP.

use super::experts::Router;
use super::spec::{BlockSpec, NormSpec};
use super::{Builder, ForwardMode, Norm, Projection};
use crate::nn::{Module, Visitor};
use crate::ops::{self, Rotary};
use crate::{Result, Tensor};

/// The weights of a block. The fields of [`BlockSpec`] with the same names describe them.
#[derive(Clone, Debug)]
pub struct Block {
    spec: BlockSpec,
    /// The block's place in the model, which selects its layer of the KV cache.
    index: usize,
    attention_norm: Norm,
    qkv: Vec<Projection>,
    qk_norms: Vec<Norm>,
    o_proj: Projection,
    mlp_norm: Norm,
    branch_norms: Vec<Norm>,
    router: Option<Router>,
    gate: Option<Projection>,
    up: Projection,
    down: Projection,
}

impl Block {
    /// Builds the block. Random weights are drawn in the order of this code.
    pub fn new(spec: BlockSpec, parent: &str, index: usize, builder: &mut Builder) -> Result<Self> {
        let path = &format!("{parent}.{index}.");
        let attention_norm = Norm::new(spec.attention_norm, path, builder)?;
        let early_norm = spec.creates_norms_first.then(|| Norm::new(spec.mlp_norm, path, builder));
        let qkv =
            spec.qkv.iter().map(|&layer| builder.linear(path, layer)).collect::<Result<_>>()?;
        let norms = |specs: &[NormSpec], builder: &mut Builder| -> Result<Vec<_>> {
            specs.iter().map(|&norm| Norm::new(norm, path, builder)).collect()
        };
        Ok(Self {
            attention_norm,
            qkv,
            qk_norms: norms(&spec.qk_norms, builder)?,
            o_proj: builder.linear(path, spec.o_proj)?,
            mlp_norm: early_norm.unwrap_or_else(|| Norm::new(spec.mlp_norm, path, builder))?,
            branch_norms: norms(&spec.branch_norms, builder)?,
            router: spec.router.map(|router| Router::new(router, path, builder)).transpose()?,
            gate: spec.gate.map(|layer| builder.linear(path, layer)).transpose()?,
            up: builder.linear(path, spec.up)?,
            down: builder.linear(path, spec.down)?,
            spec,
            index,
        })
    }

    /// The block's linear layers, in the order in which they run.
    pub fn projections(&self) -> Vec<&Projection> {
        self.qkv
            .iter()
            .chain([&self.o_proj])
            .chain(self.mlp_readers())
            .chain([&self.down])
            .collect()
    }

    /// The layers that read the MLP's input.
    fn mlp_readers(&self) -> impl Iterator<Item = &Projection> {
        self.router.iter().map(|router| &router.layer).chain(&self.gate).chain([&self.up])
    }

    /// Takes the residual stream `x`, of `[batch, length, width]`, through the block.
    pub fn forward(
        &self,
        x: &Tensor,
        rotary: Option<&Rotary>,
        mode: &ForwardMode,
    ) -> Result<Tensor> {
        let normed = self.attention_norm.forward(x, &self.qkv)?;
        let x = self.add_branch(x, &self.o_proj, self.branch_norms.first(), |residual| {
            self.o_proj.forward(&self.attention(&normed, rotary, mode)?, residual, mode)
        })?;
        let normed = self.mlp_norm.forward(&x, self.mlp_readers())?;
        self.add_branch(&x, &self.down, self.branch_norms.last(), |residual| {
            self.mlp(&normed, residual, mode)
        })
    }

    /// Adds a branch's result to the residual stream `x`. With no norm or dropout between them, the branch is
    /// given `x` and adds it in its last matmul. Either way, the sum belongs to the branch's `last` layer.
    fn add_branch(
        &self,
        x: &Tensor,
        last: &Projection,
        norm: Option<&Norm>,
        branch: impl FnOnce(Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let rate = self.spec.residual_dropout;
        if rate == 0.0 && norm.is_none() {
            return branch(Some(x));
        }
        let mut result = branch(None)?;
        if let Some(norm) = norm {
            result = norm.unrounded(&result)?;
        }
        let dropped = result.dropout(rate)?;
        last.scope(|| x + dropped)
    }

    /// Computes the attention of the normalized stream `x`, up to the output projection. The attention
    /// op belongs to the projection of the queries, so keeping that layer in FP32 keeps the op too.
    fn attention(&self, x: &Tensor, rotary: Option<&Rotary>, mode: &ForwardMode) -> Result<Tensor> {
        let BlockSpec { head_size, score_scale, attention_dropout, o_proj, window, .. } = self.spec;
        let rotary = rotary.zip(self.spec.rope).map(|(all, index)| all.part(index, head_size));
        let rotary = rotary.transpose()?;
        let heads = o_proj.inputs / head_size;
        let split_heads = |x: Tensor| {
            let [batch, length, width] = x.dims()?;
            x.reshape(&[batch, length, width / head_size, head_size])
        };
        let mut fused = None;
        if let [layer] = &self.qkv[..] {
            let qkv = layer.forward(x, None, mode)?;
            let is_plain = self.qk_norms.is_empty() && rotary.is_none() && window.is_none();
            if is_plain && mode.cache().is_none() {
                // Nothing comes between the projection and the op, which reads its result as it is.
                return mode.attention(score_scale, attention_dropout).apply_packed(&qkv, heads);
            }
            fused = Some(split_heads(qkv)?);
        }
        // The parts 0, 1 and 2 are the queries, the keys and the values.
        let project = |part: usize| match &fused {
            Some(qkv) => qkv.narrow(2, part * heads, heads),
            None => split_heads(self.qkv[part].forward(x, None, mode)?),
        };
        let project_and_rotate = |part: usize| {
            let x = project(part)?;
            match (self.qk_norms.get(part), &rotary) {
                (Some(norm), Some(rotary)) => norm.rotated(&x, &self.qkv[..1], rotary),
                (Some(norm), None) => norm.forward(&x, &self.qkv[..1]),
                (None, Some(rotary)) => rotary.apply_to_heads(&x),
                (None, None) => Ok(x),
            }
        };
        let q = project_and_rotate(0)?;
        let k = project_and_rotate(1)?;
        let v = project(2)?;
        self.qkv[0].scope(|| {
            mode.attend_within(window, self.index, &q, &k, &v, score_scale, attention_dropout)
        })
    }

    /// Computes the MLP of the normalized stream `x`, plus any `residual`. The activation belongs to
    /// the layer whose result it takes.
    fn mlp(&self, x: &Tensor, residual: Option<&Tensor>, mode: &ForwardMode) -> Result<Tensor> {
        let Self { up, down, .. } = self;
        let activation = self.spec.activation;
        let hidden = if let Some(gate) = &self.gate {
            if let Some(router) = &self.router {
                return router.mix([gate, up, down], activation, x, residual, mode);
            }
            activation.gate(&gate.forward(x, None, mode)?, &up.forward(x, None, mode)?)
        } else if mode.trains() && up.adapter.is_none() {
            return ops::mlp(x, &up.affine(None)?, activation, &down.affine(residual)?);
        } else {
            activation.apply(&up.forward(x, None, mode)?)
        };
        down.forward(&hidden?, residual, mode)
    }
}

/// Each layer knows its whole path, so the decoder visits a block without giving it a name.
impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field(&self.attention_norm.path, &self.attention_norm);
        for layer in &self.qkv {
            visitor.field(&layer.path, layer);
        }
        for norm in &self.qk_norms {
            visitor.field(&norm.path, norm);
        }
        visitor.field(&self.o_proj.path, &self.o_proj);
        for norm in [&self.mlp_norm].into_iter().chain(&self.branch_norms) {
            visitor.field(&norm.path, norm);
        }
        for layer in self.mlp_readers().chain([&self.down]) {
            visitor.field(&layer.path, layer);
        }
    }
}
