//! Llama: RMS norms, rotary embeddings, grouped heads and a gated MLP.

use super::builder::Builder;
use super::{Config, LanguageModel, LlamaConfig};
use crate::memory::Savings;
use crate::nn::{Embedding, Init, Layer, Linear, RmsNorm};
use crate::ops::{self, Activation, Attention, Rotary};
use crate::{Device, Error, Result, Tensor, impl_module};

/// A Llama language model.
#[derive(Clone, Debug)]
pub struct Llama {
    config: LlamaConfig,
    tokens: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    savings: Savings,
}

#[derive(Clone, Debug)]
struct Block {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    mix: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_size: usize,
    activation: Activation,
}

impl Block {
    fn forward(&self, x: &Tensor, rotary: &Rotary, dropout: f64) -> Result<Tensor> {
        let normal = self.attention_norm.forward_rounded(x)?;
        let heads = |projection: &Linear| {
            let joined = projection.forward(&normal)?;
            let [batch, len, width] = joined.dims()?;
            joined.reshape(&[batch, len, width / self.head_size, self.head_size])?.transpose(1, 2)
        };
        let (q, k) = (rotary.apply(&heads(&self.q)?)?, rotary.apply(&heads(&self.k)?)?);
        let attended =
            Attention::new().causal().dropout(dropout).apply(&q, &k, &heads(&self.v)?)?;
        let x = self.mix.affine().plus(x).apply(&attended.transpose(1, 2)?.flatten(2)?)?;
        let normal = self.mlp_norm.forward_rounded(&x)?;
        let (gate, up) = (self.gate.forward(&normal)?, self.up.forward(&normal)?);
        let hidden = match self.activation {
            Activation::Silu => ops::swiglu(&gate, &up)?,
            other => (other.apply(&gate)? * up)?,
        };
        self.down.affine().plus(&x).apply(&hidden)
    }
}

impl Llama {
    /// A model with normal weights of deviation 0.02.
    pub fn new(config: &LlamaConfig, device: Device) -> Result<Self> {
        Self::build(config, &mut Builder::fresh(device))
    }

    pub(super) fn build(config: &LlamaConfig, from: &mut Builder) -> Result<Self> {
        config.check()?;
        let &LlamaConfig { width, hidden, head_size, activation, attention_bias, mlp_bias, .. } =
            config;
        let (queries, shared) = (config.heads * head_size, config.shared_heads * head_size);
        let norm = |from: &mut Builder, path: &str| {
            let weight = from.parameter(path, "weight", &[width], Init::Constant(1.0))?;
            Ok::<_, Error>(RmsNorm { weight, epsilon: config.epsilon })
        };
        let (tokens, head) =
            from.tables("embed_tokens", [config.vocabulary, width], config.tied)?;
        let mut blocks = Vec::new();
        for i in 0..config.layers {
            let attention_norm = norm(from, &format!("layers.{i}.input_layernorm"))?;
            let mlp_norm = norm(from, &format!("layers.{i}.post_attention_layernorm"))?;
            let mut linear = |name: &str, inputs, outputs, biased: bool| {
                let path = format!("layers.{i}.{name}_proj");
                let weight =
                    from.parameter(&path, "weight", &[outputs, inputs], Init::Normal(0.02))?;
                let bias =
                    biased.then(|| from.parameter(&path, "bias", &[outputs], Init::Constant(0.0)));
                Ok::<_, Error>(Linear { weight, bias: bias.transpose()? })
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

    fn stream(&self, ids: &Tensor) -> Result<Tensor> {
        let LlamaConfig { context, head_size, rotary_base, dropout, .. } = self.config;
        let rotary =
            Rotary::new(0..super::length(ids, context)?, head_size, rotary_base, ids.device())?;
        let mut x = self.tokens.forward(ids)?;
        if let Some(id) = self.config.padding_id {
            let padding = ids.eq(id.rem_euclid(self.config.vocabulary as i32))?.unsqueeze(-1)?;
            x = padding.if_else(x.detach(), x)?;
        }
        super::through(&self.blocks, x, self.savings, move |block, x| {
            block.forward(x, &rotary, dropout)
        })
    }

    fn head(&self, stream: &Tensor) -> Result<[Tensor; 2]> {
        Ok([self.norm.forward_rounded(stream)?, self.head.weight.value()])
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
    head_size, activation
});
impl_module!(Llama {
    tokens: "model.embed_tokens",
    blocks: "model.layers",
    norm: "model.norm",
    head: "lm_head";
    config, savings
});
