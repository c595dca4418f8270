//! The description of a decoder-only transformer, as plain values.
//!
//! A family turns its settings into a [`DecoderSpec`], and the decoder is built from that alone. Each
//! block has its own [`BlockSpec`], so the blocks of one model may differ.

use super::rope::Rope;
use crate::models::hf::format::WeightFormat;
use crate::ops::Activation;

/// The structure of a whole model. Its paths are the ones that `transformers` uses.
#[derive(Clone, Debug)]
pub struct DecoderSpec {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    /// The start of every path but the head's. Some folders leave it out of their tensors' names.
    pub prefix: &'static str,
    pub embedding_path: &'static str,
    /// Whether the output head shares the token embedding's matrix.
    pub tied: bool,
    /// The token whose embedding gets no gradient as an input. A negative id counts from the end.
    pub padding_id: Option<i32>,
    /// The factor by which looked-up embeddings are multiplied.
    pub embedding_scale: f64,
    /// With a cap c, each logit x becomes c·tanh(x/c).
    pub logit_cap: Option<f64>,
    /// The path of the learned position embeddings, a parameter of `[context, width]`, if there are any.
    pub positions_path: Option<&'static str>,
    /// The rotary embeddings of the blocks that [use them](BlockSpec::rope).
    pub rope: Option<Rope>,
    pub embedding_dropout: f64,
    /// The path of the list of blocks. Block i is at `{blocks_path}.{i}`.
    pub blocks_path: &'static str,
    pub blocks: Vec<BlockSpec>,
    pub final_norm: NormSpec,
}

/// One pre-norm block: attention and then an MLP, each of which is added to the residual stream.
/// The paths inside it are relative to the block.
#[derive(Clone, Debug)]
pub struct BlockSpec {
    pub attention_norm: NormSpec,
    /// The projections of the queries, keys and values. There is one fused projection, or three.
    pub qkv: Vec<ProjectionSpec>,
    /// The norms of each head's queries and keys, in that order. It is empty if there are none.
    pub qk_norms: Vec<NormSpec>,
    pub head_size: usize,
    /// Which frequencies of the model's [`Rope`] the block uses: 0 for the global ones, and 1 for the local.
    pub rope: Option<usize>,
    /// The most keys that a query sees, its own among them.
    pub window: Option<usize>,
    /// The factor by which attention scores are multiplied before the softmax.
    pub score_scale: f64,
    pub attention_dropout: f64,
    pub o_proj: ProjectionSpec,
    pub mlp_norm: NormSpec,
    /// The norms of attention's result and of the MLP's, in that order. It is empty if there are none.
    pub branch_norms: Vec<NormSpec>,
    /// Whether `mlp_norm` is created before the attention's weights. Ranks fill their gradient buckets
    /// in the order of creation, so changing this for a family would change the bits of its runs.
    pub creates_norms_first: bool,
    /// With a router, the MLP is a mixture of experts, and its three projections are their stacks.
    pub router: Option<RouterSpec>,
    /// With a gate, the MLP is `down(activation(gate(x)) * up(x))`. Without one, it is
    /// `down(activation(up(x)))`.
    pub gate: Option<ProjectionSpec>,
    pub up: ProjectionSpec,
    pub down: ProjectionSpec,
    pub activation: Activation,
    /// The dropout rate of each branch's result, before it is added to the residual stream.
    pub residual_dropout: f64,
}

impl BlockSpec {
    /// Normalizes each head's queries and keys as the block normalizes its input.
    pub fn add_qk_norms(&mut self) {
        let norm = |path| NormSpec { path, width: self.head_size, ..self.attention_norm };
        self.qk_norms = vec![norm("self_attn.q_norm"), norm("self_attn.k_norm")];
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    /// A layer norm subtracts the mean and has a bias. An RMS norm does neither.
    Layer,
    Rms,
    /// An RMS norm that multiplies by 1 + its weight, as Gemma's do.
    ZeroCenteredRms,
}

/// A norm of the last axis.
#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    pub path: &'static str,
    pub width: usize,
    pub kind: NormKind,
    pub epsilon: f64,
}

/// The router of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    /// The layer that scores the experts, with an output for each.
    pub layer: ProjectionSpec,
    /// The number of experts that each token goes to.
    pub chosen: usize,
    /// Whether the chosen experts' probabilities are divided by their sum.
    pub normalizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProjectionKind {
    Plain,
    /// A router is tiny, and a small error in it changes a token's experts. So it is never packed,
    /// and it computes in FP32 in every precision.
    Router,
    /// The layer has a stack of matrices, with one for each of so many experts. Packed, they are the
    /// consecutive rows of one matrix.
    Experts(usize),
}

/// A linear layer.
#[derive(Clone, Copy, Debug)]
pub struct ProjectionSpec {
    pub path: &'static str,
    pub kind: ProjectionKind,
    pub inputs: usize,
    pub outputs: usize,
    pub has_bias: bool,
    /// Whether the matrix is stored as `[inputs, outputs]`, as GPT-2's are.
    pub is_transposed: bool,
    /// The standard deviation of the initial weights.
    pub init_std: f64,
}

/// The standard deviation of initial weights, which `transformers` calls `initializer_range`.
pub const INIT_STD: f64 = 0.02;

impl ProjectionSpec {
    /// A layer that is stored as PyTorch's `Linear` is, with the usual initial weights.
    pub fn new(path: &'static str, inputs: usize, outputs: usize, has_bias: bool) -> Self {
        let kind = ProjectionKind::Plain;
        Self { path, kind, inputs, outputs, has_bias, is_transposed: false, init_std: INIT_STD }
    }

    /// The shape of the matrix when it is stored dense.
    pub fn shape(self) -> Vec<usize> {
        let Self { inputs, outputs, .. } = self;
        self.stacked(if self.is_transposed { [inputs, outputs] } else { [outputs, inputs] })
    }

    /// The number of experts, if the layer is their stack.
    pub fn experts(self) -> Option<usize> {
        if let ProjectionKind::Experts(count) = self.kind { Some(count) } else { None }
    }

    /// The number of matrices in the layer, which is 1 unless it is a stack.
    pub fn matrices(self) -> usize {
        self.experts().unwrap_or(1)
    }

    /// The shape of a tensor that has a `matrix` of this shape for each of the layer's matrices.
    pub fn stacked(self, matrix: [usize; 2]) -> Vec<usize> {
        self.experts().into_iter().chain(matrix).collect()
    }
}

impl DecoderSpec {
    /// Counts the model's parameters, with those of the LoRA adapters that `format` asks for.
    pub fn parameter_count(&self, format: &WeightFormat) -> u128 {
        // The sizes may not have been checked yet, so they are capped to keep the sum from overflowing.
        let area = |rows: usize, columns: usize| (rows as u128 * columns as u128).min(1 << 100);
        let norm =
            |norm: &NormSpec| area(1 + usize::from(norm.kind == NormKind::Layer), norm.width);
        let mut count = area(self.vocabulary, self.width) * if self.tied { 1 } else { 2 };
        count += area(self.positions_path.map_or(0, |_| self.context), self.width);
        for (index, block) in self.blocks.iter().enumerate() {
            let norms = block.qk_norms.iter().chain([&block.attention_norm, &block.mlp_norm]);
            count += norms.chain(&block.branch_norms).map(norm).sum::<u128>();
            let others = [&block.o_proj, &block.up, &block.down];
            let router = block.router.as_ref().map(|router| &router.layer);
            for layer in block.qkv.iter().chain(router).chain(&block.gate).chain(others) {
                let mut each =
                    area(layer.inputs, layer.outputs) + area(layer.has_bias.into(), layer.outputs);
                let path = format!("{}.{index}.{}", self.blocks_path, layer.path);
                let rank = format.adapter(&path).map_or(0, |(rank, _)| rank);
                each += area(rank, layer.inputs.saturating_add(layer.outputs));
                count += (each * layer.matrices() as u128).min(1 << 102);
            }
        }
        count + norm(&self.final_norm)
    }
}
