//! Llama: RMS norms, rotary embeddings, grouped heads and a gated MLP.

use std::ops::Range;

use super::builder::Builder;
use super::pass::{Parts, Pass};
use super::projection::Projection;
use super::{Config, LanguageModel, LlamaConfig};
use crate::memory::Savings;
use crate::nn::{Init, RmsNorm};
use crate::ops::{self, Activation, Rotary};
use crate::{Device, Error, Result, Tensor, impl_module};

/// A Llama language model.
#[derive(Clone, Debug)]
pub struct Llama {
    config: LlamaConfig,
    tokens: Projection,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Projection,
    savings: Savings,
}

#[derive(Clone, Debug)]
struct Block {
    attention_norm: RmsNorm,
    q: Projection,
    k: Projection,
    v: Projection,
    mix: Projection,
    mlp_norm: RmsNorm,
    gate: Projection,
    up: Projection,
    down: Projection,
    number: usize,
    head_size: usize,
    activation: Activation,
}

impl Block {
    fn forward(&self, x: &Tensor, rotary: &Rotary, dropout: f64, pass: &Pass) -> Result<Tensor> {
        let normal = self.attention_norm.forward_rounded(x)?;
        let heads = |projection: &Projection| {
            let joined = projection.apply(&normal, None, pass)?;
            let [batch, len, width] = joined.dims()?;
            joined.reshape(&[batch, len, width / self.head_size, self.head_size])
        };
        let turned =
            |projection| rotary.apply(&heads(projection)?.transpose(1, 2)?)?.transpose(1, 2);
        let parts = [turned(&self.q)?, turned(&self.k)?, heads(&self.v)?];
        let scale = (self.head_size as f64).sqrt().recip();
        let x =
            self.mix.apply(&pass.attend(self.number, parts, (scale, dropout))?, Some(x), pass)?;
        let normal = self.mlp_norm.forward_rounded(&x)?;
        let (gate, up) =
            (self.gate.apply(&normal, None, pass)?, self.up.apply(&normal, None, pass)?);
        let hidden = match self.activation {
            Activation::Silu => ops::swiglu(&gate, &up)?,
            other => (other.apply(&gate)? * up)?,
        };
        self.down.apply(&hidden, Some(&x), pass)
    }
}

impl Llama {
    /// A model with normal weights of deviation 0.02.
    pub fn new(config: &LlamaConfig, device: Device) -> Result<Self> {
        Self::build(config, &mut Config::Llama(config.clone()).builder(device))
    }

    fn rotary(&self, positions: impl Iterator<Item = usize>, device: Device) -> Result<Rotary> {
        Rotary::new(positions, self.config.head_size, self.config.rotary_base, device)
    }

    pub(super) fn build(config: &LlamaConfig, from: &mut Builder) -> Result<Self> {
        config.check()?;
        let &LlamaConfig {
            width,
            intermediate_size: hidden,
            head_size,
            activation,
            attention_bias,
            mlp_bias,
            ..
        } = config;
        let (queries, shared) = (config.heads * head_size, config.shared_heads * head_size);
        let norm = |from: &mut Builder, path: &str| {
            let weight = from.parameter(path, "weight", &[width], Init::Constant(1.0))?;
            Ok::<_, Error>(RmsNorm { weight, epsilon: config.epsilon })
        };
        let [tokens, head] =
            from.tables("embed_tokens", [config.vocabulary, width], config.tied)?;
        let mut blocks = Vec::new();
        for i in 0..config.layers {
            let attention_norm = norm(from, &format!("layers.{i}.input_layernorm"))?;
            let mlp_norm = norm(from, &format!("layers.{i}.post_attention_layernorm"))?;
            let mut linear = |name: &str, inputs, outputs, biased: bool| {
                let path = format!("layers.{i}.{name}_proj");
                from.layer(&path, ([outputs, inputs], false), 0.02, biased)
            };
            blocks.push(Block {
                attention_norm,
                q: linear("self_attn.q", width, queries, attention_bias)?,
                k: linear("self_attn.k", width, shared, attention_bias)?,
                v: linear("self_attn.v", width, shared, attention_bias)?,
                mix: linear("self_attn.o", queries, width, attention_bias)?,
                mlp_norm,
                gate: linear("mlp.gate", width, hidden, mlp_bias)?,
                up: linear("mlp.up", width, hidden, mlp_bias)?,
                down: linear("mlp.down", hidden, width, mlp_bias)?,
                number: i,
                head_size,
                activation,
            });
        }
        Ok(Self {
            config: config.clone(),
            tokens,
            blocks,
            norm: norm(from, "norm")?,
            head,
            savings: Savings::NONE,
        })
    }
}

impl LanguageModel for Llama {
    fn config(&self) -> Config {
        Config::Llama(self.config.clone())
    }

    fn set_savings(&mut self, savings: Savings) {
        self.savings = savings;
    }
}

impl Parts for Llama {
    fn encode_positions(&self, positions: &[usize]) -> Result<Tensor> {
        self.rotary(positions.iter().copied(), Device::Cpu)?.to_tensor()
    }

    fn embed(&self, ids: &Tensor, _: &Pass) -> Result<Tensor> {
        let x = self.tokens.rows(ids)?;
        let Some(id) = self.config.padding_id else { return Ok(x) };
        let padding = ids.eq(id.rem_euclid(self.config.vocabulary as i32))?.unsqueeze(-1)?;
        padding.if_else(x.detach(), x)
    }

    fn blocks(&self, numbers: Range<usize>, x: Tensor, pass: &Pass) -> Result<Tensor> {
        let dropout = self.config.dropout;
        let rotary = match pass.positions() {
            Some(positions) => Rotary::from_tensor(positions)?,
            None => self.rotary(0..x.shape()[1], x.device())?,
        };
        pass.through((&self.blocks, numbers), x, self.savings, move |block, x, pass| {
            block.forward(x, &rotary, dropout, pass)
        })
    }

    fn normalised(&self, stream: &Tensor) -> Result<Tensor> {
        self.norm.forward_rounded(stream)
    }

    fn tables(&self) -> [&Projection; 2] {
        [&self.tokens, &self.head]
    }

    fn layers(&self, block: usize) -> Vec<&Projection> {
        let Block { q, k, v, mix, gate, up, down, .. } = &self.blocks[block];
        vec![q, k, v, mix, gate, up, down]
    }
}

impl_module!(Block {
    attention_norm: "input_layernorm",
    q: "self_attn.q_proj",
    k: "self_attn.k_proj",
    v: "self_attn.v_proj",
    mix: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj";
    number, head_size, activation
});
impl_module!(Llama {
    tokens: "model.embed_tokens",
    blocks: "model.layers",
    norm: "model.norm",
    head: "lm_head";
    config, savings
});
