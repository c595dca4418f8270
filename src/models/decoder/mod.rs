//! The one transformer decoder that every built-in family uses, and the layers that it shares with
//! users' own models.

mod block;
pub mod builder;
mod experts;
pub mod lora;
pub mod mode;
mod norm;
pub mod padding;
pub mod projection;
pub mod rope;
pub mod spec;

use std::ops::Range;
use std::sync::Arc;

use block::Block;
use builder::Builder;
use mode::ForwardMode;
use norm::Norm;
use projection::Projection;
use spec::{DecoderSpec, INIT_STD};

use crate::memory::Savings;
use crate::nn::{Init, Module, Visitor};
use crate::{Parameter, Result, Tensor};

/// The path of the output head in every family.
pub const HEAD_PATH: &str = "lm_head";

/// The weights of a decoder-only transformer, and its forward pass. Clones share the weights.
#[derive(Debug)]
pub struct Decoder {
    /// The model's structure. Its `blocks` have moved into the blocks themselves.
    pub spec: DecoderSpec,
    pub embedding: Projection,
    /// The learned position embeddings, of `[context, width]`.
    positions: Option<Parameter>,
    pub blocks: Vec<Arc<Block>>,
    pub final_norm: Norm,
    pub head: Projection,
    pub savings: Savings,
}

impl Decoder {
    /// Builds the model that `spec` describes. Random weights are drawn in the order of this code.
    pub fn new(mut spec: DecoderSpec, builder: &mut Builder) -> Result<Self> {
        let DecoderSpec { vocabulary, width, embedding_path, tied, .. } = spec;
        // A tied table may be stored under the embedding's path, under the head's, or under both.
        if tied && let Some(weights) = &mut builder.weights {
            weights.tie(&format!("{embedding_path}.weight"), &format!("{HEAD_PATH}.weight"))?;
        }
        let embedding = builder.table(embedding_path, vocabulary, width)?;
        let head =
            if tied { embedding.clone() } else { builder.table(HEAD_PATH, vocabulary, width)? };
        let shape = [spec.context, width];
        let positions =
            spec.positions_path.map(|path| builder.parameter(path, &shape, Init::Normal(INIT_STD)));
        let positions = positions.transpose()?;
        let mut blocks = Vec::new();
        for block in spec.blocks.drain(..) {
            blocks.push(Arc::new(Block::new(block, spec.blocks_path, blocks.len(), builder)?));
        }
        let final_norm = Norm::new(spec.final_norm, "", builder)?;
        Ok(Self { spec, embedding, positions, blocks, final_norm, head, savings: Savings::NONE })
    }

    /// Returns the residual stream before the first block.
    pub fn embed(&self, ids: &Tensor, mode: &ForwardMode) -> Result<Tensor> {
        let positions = self.positions.as_ref().map(Parameter::value);
        let mut x = self.embedding.lookup(ids)?;
        if let Some(id) = self.spec.padding_id {
            let is_padding = ids.eq(id.rem_euclid(self.spec.vocabulary as i32))?.unsqueeze(-1)?;
            x = is_padding.if_else(x.detach(), x)?;
        }
        if self.spec.embedding_scale != 1.0 {
            x = self.embedding.scope(|| x.to_residual()? * self.spec.embedding_scale)?;
        }
        if let Some(table) = positions {
            x = (x + mode.position_embeddings(&table, ids)?)?;
        }
        x.dropout(self.spec.embedding_dropout)
    }

    /// Takes the residual stream through the blocks with these `indices`.
    pub fn run_blocks(
        &self,
        indices: Range<usize>,
        mut x: Tensor,
        mode: &ForwardMode,
    ) -> Result<Tensor> {
        let rotary = self.spec.rope.map(|rope| mode.rotary(rope, &x)).transpose()?;
        for index in indices {
            let block = self.blocks[index].clone();
            let rotary = rotary.clone();
            let input = x.to_residual()?;
            x = if mode.trains() {
                let padding = mode.padding().cloned();
                self.savings.block(index, &input, move |x| {
                    let mode = padding.as_ref().map_or(ForwardMode::Full, ForwardMode::Padded);
                    block.forward(x, rotary.as_ref(), &mode)
                })
            } else {
                block.forward(&input, rotary.as_ref(), mode)
            }?;
        }
        Ok(x)
    }
}

/// The blocks are cloned too, and not only their `Arc`s, so that a deep copy reaches their parameters.
impl Clone for Decoder {
    fn clone(&self) -> Self {
        Self {
            spec: self.spec.clone(),
            embedding: self.embedding.clone(),
            positions: self.positions.clone(),
            blocks: self.blocks.iter().map(|block| Arc::new(Block::clone(block))).collect(),
            final_norm: self.final_norm.clone(),
            head: self.head.clone(),
            savings: self.savings,
        }
    }
}

impl Module for Decoder {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field(&self.embedding.path, &self.embedding);
        if let Some(path) = self.spec.positions_path {
            visitor.field(path, &self.positions);
        }
        self.blocks.iter().for_each(|block| block.visit(visitor));
        visitor.field(&self.final_norm.path, &self.final_norm);
        visitor.field(HEAD_PATH, &self.head);
    }
}
