//! The tensors of a GGUF file: their names, and where in the model each one comes from.

use super::architecture::Architecture;
use super::values::Values;
use crate::models::decoder::spec::{BlockSpec, NormKind, NormSpec, ProjectionKind, ProjectionSpec};
use crate::models::hf::format::WeightFormat;
use crate::models::{Builder, decoder};
use crate::nn::Init;
use crate::{Device, Result, Tensor};

/// A tensor that has not been read yet.
pub struct Planned {
    pub name: String,
    pub shape: Vec<usize>,
    source: Source,
    /// The size of the heads whose two halves are interleaved along the first axis, if they are.
    pub interleaved: Option<usize>,
}

enum Source {
    /// The parameter at `path`, of which (`offset` + value) · `gain` is stored in FP32.
    Parameter {
        path: String,
        offset: f64,
        gain: f64,
    },
    /// The embedding or the head at this path.
    Table(&'static str),
    /// The matrix of a linear layer in the block with this path.
    Linear(String, ProjectionSpec),
    Constant(Vec<f32>),
}

impl Source {
    fn plain(path: String) -> Self {
        Self::Parameter { path, offset: 0.0, gain: 1.0 }
    }
}

impl Planned {
    /// Whether the tensor is stored in 16 bits or fewer.
    pub fn is_matrix(&self) -> bool {
        match &self.source {
            Source::Table(_) => true,
            Source::Linear(_, spec) => spec.kind != ProjectionKind::Router,
            Source::Parameter { .. } | Source::Constant(_) => false,
        }
    }

    /// Takes the tensor's values from `builder`. In a file of `bits` bits, a matrix is packed.
    pub fn read(&self, builder: &mut Builder, bits: Option<usize>) -> Result<Values> {
        match &self.source {
            Source::Parameter { path, offset, gain } => {
                let value = builder.parameter(path, &self.shape, Init::Constant(0.0))?.stored();
                Ok(Values::Exact(((value + *offset)? * *gain)?))
            }
            Source::Table(path) => {
                let table = builder.table(path, self.shape[0], self.shape[1])?;
                Values::of_matrix(&table, bits.and(Some(WeightFormat::TABLE_BITS)))
            }
            Source::Linear(block, spec) => {
                let layer = builder.linear(block, ProjectionSpec { has_bias: false, ..*spec })?;
                match spec.kind {
                    ProjectionKind::Router => {
                        layer.merge_adapter(layer.cpu_weight()?).map(Values::Exact)
                    }
                    _ => Values::of_matrix(&layer, bits),
                }
            }
            Source::Constant(values) => {
                Tensor::from_slice(values, &self.shape, Device::Cpu).map(Values::Exact)
            }
        }
    }
}

/// Lists the model's tensors, in the order in which they are written.
pub fn plan(architecture: &Architecture) -> Vec<Planned> {
    let spec = &architecture.spec;
    let mut plan = Plan { tensors: Vec::new(), ours: String::new(), theirs: String::new() };
    let table = vec![spec.vocabulary, spec.width];
    plan.add("token_embd.weight", table.clone(), Source::Table(spec.embedding_path));
    if let Some(path) = spec.positions_path {
        plan.add(
            "position_embd.weight",
            vec![spec.context, spec.width],
            Source::plain(path.into()),
        );
    }
    if let Some(slowdowns) = architecture.slowdowns() {
        plan.add("rope_freqs.weight", vec![slowdowns.len()], Source::Constant(slowdowns));
    }
    plan.norm("output_norm", spec.final_norm, 1.0);
    if !spec.tied {
        plan.add("output.weight", table, Source::Table(decoder::HEAD_PATH));
    }
    for (index, block) in spec.blocks.iter().enumerate() {
        plan.ours = format!("{}.{index}.", spec.blocks_path);
        plan.theirs = format!("blk.{index}.");
        plan.attention(block, architecture);
        plan.mlp(block);
    }
    plan.tensors
}

/// The list so far, with the start of the current block's paths in the model and in the file.
struct Plan {
    tensors: Vec<Planned>,
    ours: String,
    theirs: String,
}

impl Plan {
    fn add(&mut self, name: &str, shape: Vec<usize>, source: Source) {
        let name = format!("{}{name}", self.theirs);
        self.tensors.push(Planned { name, shape, source, interleaved: None });
    }

    fn bias(&mut self, name: &str, path: &str, size: usize) {
        let source = Source::plain(format!("{}{path}.bias", self.ours));
        self.add(&format!("{name}.bias"), vec![size], source);
    }

    /// Adds a norm whose result is multiplied by `gain`.
    fn norm(&mut self, name: &str, norm: NormSpec, gain: f64) {
        let path = format!("{}{}.weight", self.ours, norm.path);
        let offset = if norm.kind == NormKind::ZeroCenteredRms { 1.0 } else { 0.0 };
        self.add(
            &format!("{name}.weight"),
            vec![norm.width],
            Source::Parameter { path, offset, gain },
        );
        if norm.kind == NormKind::Layer {
            self.bias(name, norm.path, norm.width);
        }
    }

    fn linear(&mut self, name: &str, layer: ProjectionSpec) {
        let suffix = if layer.experts().is_some() { "_exps" } else { "" };
        let shape = layer.stacked([layer.outputs, layer.inputs]);
        self.add(
            &format!("{name}{suffix}.weight"),
            shape,
            Source::Linear(self.ours.clone(), layer),
        );
        if layer.has_bias {
            self.bias(name, layer.path, layer.outputs);
        }
    }

    fn attention(&mut self, block: &BlockSpec, architecture: &Architecture) {
        self.norm("attn_norm", block.attention_norm, 1.0);
        if let [q, k, v] = block.qkv[..] {
            let start = self.tensors.len();
            self.linear("attn_q", q);
            self.linear("attn_k", k);
            for tensor in &mut self.tensors[start..] {
                tensor.interleaved = architecture.turns_neighbours().then_some(block.head_size);
            }
            self.linear("attn_v", v);
        } else {
            self.linear("attn_qkv", block.qkv[0]);
        }
        if let [q, k] = block.qk_norms[..] {
            self.norm("attn_q_norm", q, architecture.query_gain(block));
            self.norm("attn_k_norm", k, 1.0);
        }
        self.linear("attn_output", block.o_proj);
        for (name, &norm) in
            ["post_attention_norm", "post_ffw_norm"].iter().zip(&block.branch_norms)
        {
            self.norm(name, norm, 1.0);
        }
    }

    fn mlp(&mut self, block: &BlockSpec) {
        self.norm("ffn_norm", block.mlp_norm, 1.0);
        if let Some(router) = block.router {
            self.linear("ffn_gate_inp", router.layer);
        }
        if let Some(gate) = block.gate {
            self.linear("ffn_gate", gate);
        }
        self.linear("ffn_up", block.up);
        self.linear("ffn_down", block.down);
    }
}
