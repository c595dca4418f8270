//! GPT-2.

use super::builder::Builder;
use super::{Config, GptConfig, LanguageModel};
use crate::memory::Savings;
use crate::nn::{Embedding, Init, Layer, LayerNorm, Linear};
use crate::ops::{self, Activation, Affine, Attention};
use crate::{Device, Parameter, Result, Tensor, impl_module};

/// A GPT-2 language model, whose parameters have the names and shapes that `transformers` uses.
#[derive(Clone, Debug)]
pub struct Gpt {
    config: GptConfig,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
    savings: Savings,
}

#[derive(Clone, Debug)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Projection,
    query_norm: Option<LayerNorm>,
    key_norm: Option<LayerNorm>,
    mix: Projection,
    mlp_norm: LayerNorm,
    up: Projection,
    down: Projection,
    heads: usize,
    score_scale: f64,
    activation: Activation,
}

/// A linear layer as GPT-2 stores it: `[inputs, outputs]`.
#[derive(Clone, Debug)]
struct Projection {
    weight: Parameter,
    bias: Parameter,
}

impl Projection {
    fn affine(&self) -> Result<Affine> {
        Ok(Affine::new(&self.weight.value().t()?, Some(&self.bias.value())))
    }
}

impl Block {
    fn attend(&self, attention: &Attention, qkv: &Tensor) -> Result<Tensor> {
        let (Some(query_norm), Some(key_norm)) = (&self.query_norm, &self.key_norm) else {
            return attention.apply_packed(qkv, self.heads);
        };
        let [batch, len, three_widths] = qkv.dims()?;
        let heads = qkv.reshape(&[batch, len, 3 * self.heads, three_widths / 3 / self.heads])?;
        let part = |i: usize| heads.narrow(2, i * self.heads, self.heads);
        let [q, k, v] = [
            query_norm.forward_rounded(&part(0)?)?,
            key_norm.forward_rounded(&part(1)?)?,
            part(2)?,
        ]
        .map(|x| x.transpose(1, 2));
        attention.apply(&q?, &k?, &v?)?.transpose(1, 2)?.flatten(2)
    }

    fn forward(&self, x: &Tensor, dropout: f64) -> Result<Tensor> {
        let attention = Attention::new().causal().scale(self.score_scale).dropout(dropout);
        // With no dropout between them, a branch's last matmul adds the residual stream.
        let branch = |x: &Tensor, last: &Projection, run: &dyn Fn(&Affine) -> Result<Tensor>| {
            if dropout == 0.0 {
                return run(&last.affine()?.plus(x));
            }
            x + run(&last.affine()?)?.dropout(dropout)?
        };
        let normal = self.attention_norm.forward_rounded(x)?;
        let attended = self.attend(&attention, &self.qkv.affine()?.apply(&normal)?)?;
        let x = branch(x, &self.mix, &|mix| mix.apply(&attended))?;
        let normal = self.mlp_norm.forward_rounded(&x)?;
        branch(&x, &self.down, &|down| ops::mlp(&normal, &self.up.affine()?, self.activation, down))
    }
}

impl Gpt {
    /// A model with GPT-2's initial weights: normal with deviation 0.02, and that ÷ √(2·layers)
    /// for the projections into the residual stream.
    pub fn new(config: &GptConfig, device: Device) -> Result<Self> {
        Self::build(config, &mut Builder::fresh(device))
    }

    pub(super) fn build(config: &GptConfig, from: &mut Builder) -> Result<Self> {
        config.check()?;
        let (width, hidden) = (config.width, config.hidden_width());
        let (plain, residual) = (0.02, 0.02 / (2.0 * config.layers as f64).sqrt());
        let norm = |from: &mut Builder, path: &str, width: usize| {
            let weight = from.parameter(path, "weight", &[width], Init::Constant(1.0))?;
            let bias = from.parameter(path, "bias", &[width], Init::Constant(0.0))?;
            Ok::<_, crate::Error>(LayerNorm { weight, bias, epsilon: config.epsilon })
        };
        let projection = |from: &mut Builder, path: &str, shape: [usize; 2], deviation| {
            let weight = from.parameter(path, "weight", &shape, Init::Normal(deviation))?;
            let bias = from.parameter(path, "bias", &shape[1..], Init::Constant(0.0))?;
            Ok::<_, crate::Error>(Projection { weight, bias })
        };
        let (tokens, head) = from.tables("wte", [config.vocabulary, width], config.tied)?;
        let weight =
            from.parameter("wpe", "weight", &[config.context, width], Init::Normal(plain))?;
        let mut blocks = Vec::new();
        for i in 0..config.layers {
            let by_head = if config.scale_by_head_size { width / config.heads } else { 1 };
            let by_layer = if config.scale_by_layer { i + 1 } else { 1 };
            let head_norm = |from: &mut Builder, name: &str| {
                let path = format!("h.{i}.attn.{name}");
                config.qk_layernorm.then(|| norm(from, &path, width / config.heads)).transpose()
            };
            blocks.push(Block {
                attention_norm: norm(from, &format!("h.{i}.ln_1"), width)?,
                qkv: projection(from, &format!("h.{i}.attn.c_attn"), [width, 3 * width], plain)?,
                query_norm: head_norm(from, "q_norm")?,
                key_norm: head_norm(from, "k_norm")?,
                mix: projection(from, &format!("h.{i}.attn.c_proj"), [width, width], residual)?,
                mlp_norm: norm(from, &format!("h.{i}.ln_2"), width)?,
                up: projection(from, &format!("h.{i}.mlp.c_fc"), [width, hidden], plain)?,
                down: projection(from, &format!("h.{i}.mlp.c_proj"), [hidden, width], residual)?,
                heads: config.heads,
                score_scale: 1.0 / ((by_head as f64).sqrt() * by_layer as f64),
                activation: config.activation,
            });
        }
        let (positions, norm) = (Embedding { weight }, norm(from, "ln_f", width)?);
        Ok(Self {
            config: config.clone(),
            tokens,
            positions,
            blocks,
            norm,
            head,
            savings: Savings::NONE,
        })
    }
}

impl LanguageModel for Gpt {
    fn config(&self) -> Config {
        Config::Gpt(self.config.clone())
    }

    fn set_savings(&mut self, savings: Savings) {
        self.savings = savings;
    }

    fn stream(&self, ids: &Tensor) -> Result<Tensor> {
        let (len, dropout) = (super::length(ids, self.config.context)?, self.config.dropout);
        let x = (self.tokens.forward(ids)? + self.positions.weight.value().narrow(0, 0, len)?)?;
        super::through(&self.blocks, x.dropout(dropout)?, self.savings, move |block, x| {
            block.forward(x, dropout)
        })
    }

    fn head(&self, stream: &Tensor) -> Result<[Tensor; 2]> {
        Ok([self.norm.forward_rounded(stream)?, self.head.weight.value()])
    }
}

impl_module!(Projection { weight, bias });
impl_module!(Block {
    attention_norm: "ln_1",
    qkv: "attn.c_attn",
    query_norm: "attn.q_norm",
    key_norm: "attn.k_norm",
    mix: "attn.c_proj",
    mlp_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj";
    heads, score_scale, activation
});
impl_module!(Gpt {
    tokens: "transformer.wte",
    positions: "transformer.wpe",
    blocks: "transformer.h",
    norm: "transformer.ln_f",
    head: "lm_head";
    config, savings
});
