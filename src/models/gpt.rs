//! GPT-2.

use std::ops::Range;

use super::builder::Builder;
use super::pass::{Parts, Pass};
use super::projection::Projection;
use super::{Config, GptConfig, LanguageModel};
use crate::memory::Savings;
use crate::nn::{Embedding, Init, LayerNorm};
use crate::ops::{self, Activation, Attention};
use crate::{Device, Result, Tensor, impl_module};

/// A GPT-2 language model, whose parameters have the names and shapes that `transformers` uses.
#[derive(Clone, Debug)]
pub struct Gpt {
    config: GptConfig,
    tokens: Projection,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Projection,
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
    number: usize,
    heads: usize,
    score_scale: f64,
    activation: Activation,
}

impl Block {
    fn attend(&self, qkv: &Tensor, dropout: f64, pass: &Pass) -> Result<Tensor> {
        if self.query_norm.is_none() && !pass.is_cached() {
            let attention = Attention::new().causal().scale(self.score_scale).dropout(dropout);
            return attention.apply_packed(qkv, self.heads);
        }
        let [batch, len, three_widths] = qkv.dims()?;
        let heads = qkv.reshape(&[batch, len, 3 * self.heads, three_widths / 3 / self.heads])?;
        let part = |i: usize, norm: &Option<LayerNorm>| {
            let part = heads.narrow(2, i * self.heads, self.heads)?;
            norm.iter().try_fold(part, |part, norm| norm.forward_rounded(&part))
        };
        let parts = [part(0, &self.query_norm)?, part(1, &self.key_norm)?, part(2, &None)?];
        pass.attend(self.number, parts, (self.score_scale, dropout))
    }

    fn forward(&self, x: &Tensor, rates: [f64; 3], pass: &Pass) -> Result<Tensor> {
        let [attention_dropout, _, dropout] = rates;
        // With no dropout between them, a branch's last matmul adds the residual stream.
        let branch = |x: &Tensor, run: &dyn Fn(Option<&Tensor>) -> Result<Tensor>| {
            if dropout == 0.0 { run(Some(x)) } else { x + run(None)?.dropout(dropout)? }
        };
        let normal = self.attention_norm.forward_rounded(x)?;
        let attended =
            self.attend(&self.qkv.apply(&normal, None, pass)?, attention_dropout, pass)?;
        let x = branch(x, &|residual| self.mix.apply(&attended, residual, pass))?;
        let normal = self.mlp_norm.forward_rounded(&x)?;
        branch(&x, &|residual| self.up.mlp(&normal, (self.activation, &self.down), residual, pass))
    }
}

impl Gpt {
    /// A model with GPT-2's initial weights: normal with deviation 0.02, and that ÷ √(2·layers)
    /// for the projections into the residual stream.
    pub fn new(config: &GptConfig, device: Device) -> Result<Self> {
        Self::build(config, &mut Config::Gpt(config.clone()).builder(device))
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
        let projection =
            |from: &mut Builder, path: &str, [inputs, outputs]: [usize; 2], deviation| {
                from.layer(path, ([outputs, inputs], true), deviation, true)
            };
        let [tokens, head] = from.tables("wte", [config.vocabulary, width], config.tied)?;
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
                number: i,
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
}

impl Parts for Gpt {
    fn encode_positions(&self, positions: &[usize]) -> Result<Tensor> {
        let positions: Vec<i64> = positions.iter().map(|&position| position as i64).collect();
        Tensor::from_slice(&positions, &[positions.len()], Device::Cpu)
    }

    fn embed(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        let (len, table) = (ids.shape()[1], self.positions.weight.value());
        let tokens = self.tokens.rows(ids)?;
        let positions = match pass.positions() {
            Some(positions) => ops::embedding(&table, positions),
            None => table.narrow(0, 0, len),
        };
        let [_, dropout, _] = self.config.rates();
        (tokens + positions?)?.dropout(dropout)
    }

    fn blocks(&self, numbers: Range<usize>, x: Tensor, pass: &Pass) -> Result<Tensor> {
        let rates = self.config.rates();
        pass.through((&self.blocks, numbers), x, self.savings, move |block, x, pass| {
            block.forward(x, rates, pass)
        })
    }

    fn normalised(&self, stream: &Tensor) -> Result<Tensor> {
        self.norm.forward_rounded(stream)
    }

    fn tables(&self) -> [&Projection; 2] {
        [&self.tokens, &self.head]
    }

    fn layers(&self, block: usize) -> Vec<&Projection> {
        let Block { qkv, mix, up, down, .. } = &self.blocks[block];
        vec![qkv, mix, up, down]
    }
}

impl_module!(Block {
    attention_norm: "ln_1",
    qkv: "attn.c_attn",
    query_norm: "attn.q_norm",
    key_norm: "attn.k_norm",
    mix: "attn.c_proj",
    mlp_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj";
    number, heads, score_scale, activation
});
impl_module!(Gpt {
    tokens: "transformer.wte",
    positions: "transformer.wpe",
    blocks: "transformer.h",
    norm: "transformer.ln_f",
    head: "lm_head";
    config, savings
});
