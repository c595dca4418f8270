//! GPT-2.

use std::path::Path;

use super::folder::{self, Weights};
use super::{Gelu, GptConfig};
use crate::error::require;
use crate::nn::{Embedding, LayerNorm, Linear, Module, Visitor};
use crate::ops::{self, Attention};
use crate::{DType, Device, Error, Parameter, Result, Tensor, recompute};

/// A GPT-2 language model, whose parameters have the names and shapes that `transformers` uses.
#[derive(Clone, Debug)]
pub struct Gpt {
    config: GptConfig,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
    recomputed: bool,
}

#[derive(Clone, Debug)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Projection,
    mix: Projection,
    mlp_norm: LayerNorm,
    up: Projection,
    down: Projection,
    heads: usize,
    score_scale: f64,
    gelu: Gelu,
}

/// A linear layer as GPT-2 stores it: `[inputs, outputs]`.
#[derive(Clone, Debug)]
struct Projection {
    weight: Parameter,
    bias: Parameter,
}

impl Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::affine(x, &self.weight.value(), Some(&self.bias.value()))
    }
}

impl Block {
    fn forward(&self, x: &Tensor, dropout: f64) -> Result<Tensor> {
        let attention = Attention::new().causal().scale(self.score_scale).dropout(dropout);
        let qkv = self.qkv.forward(&self.attention_norm.forward_rounded(x)?)?;
        let x = (x + self
            .mix
            .forward(&attention.apply_packed(&qkv, self.heads)?)?
            .dropout(dropout)?)?;
        let hidden = self.up.forward(&self.mlp_norm.forward_rounded(&x)?)?;
        let hidden = match self.gelu {
            Gelu::Tanh => hidden.gelu_tanh()?,
            Gelu::Erf => hidden.gelu()?,
        };
        x + self.down.forward(&hidden)?.dropout(dropout)?
    }
}

/// How a new parameter starts.
enum Start {
    Normal(f64),
    Constant(f64),
}

impl Gpt {
    /// A model with GPT-2's initial weights: normal with deviation 0.02, and that ÷ √(2·layers)
    /// for the projections into the residual stream.
    pub fn new(config: &GptConfig, device: Device) -> Result<Self> {
        Self::build(config, |_, shape, start| match start {
            Start::Normal(deviation) => Tensor::randn(shape, device)? * deviation,
            Start::Constant(value) => Tensor::full(value, shape, DType::F32, device),
        })
    }

    /// Reads the weights of a Hugging Face folder, in any float dtype, as FP32. `config` comes from
    /// [`GptConfig::load`], and may have had its dropout set. Every tensor must be there, and used.
    pub fn load(folder: impl AsRef<Path>, config: &GptConfig, device: Device) -> Result<Self> {
        const TIED: [&str; 2] = ["wte.weight", "lm_head.weight"];
        let (folder, table) = (folder.as_ref(), [config.vocabulary, config.width]);
        let mut weights = Weights::open(folder, "transformer.")?;
        // Older folders hold each block's causal mask.
        weights.left.retain(|name, _| {
            !name.ends_with(".attn.bias") && !name.ends_with(".attn.masked_bias")
        });
        // A tied table is stored under either of its names, or under both.
        let mut head = None;
        if config.tied && weights.left.contains_key(TIED[1]) {
            head = Some(weights.take(TIED[1], &table)?);
        }
        let model = Self::build(config, |name, shape, _| {
            let tensor = match head.take_if(|_| name == TIED[0]) {
                Some(head) if !weights.left.contains_key(name) => head,
                Some(head)
                    if head.to_vec::<f32>()? == weights.take(name, shape)?.to_vec::<f32>()? =>
                {
                    head
                }
                Some(_) => {
                    return Err(Error::file(
                        folder,
                        format!("tie_word_embeddings is true, but {TIED:?} differ"),
                    ));
                }
                None => weights.take(name, shape)?,
            };
            tensor.moved(device)
        })?;
        match weights.left.keys().next() {
            Some(name) => {
                Err(Error::file(folder, format!("config.json has no place for the tensor {name}")))
            }
            None => Ok(model),
        }
    }

    /// Writes `config.json` and `model.safetensors`, which `transformers` loads as they are.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let tensors =
            self.named_parameters().into_iter().map(|(name, weight)| (name, weight.value()));
        folder::write(folder.as_ref(), &self.config.to_json(), tensors)
    }

    fn build(
        config: &GptConfig,
        source: impl FnMut(&str, &[usize], Start) -> Result<Tensor>,
    ) -> Result<Self> {
        config.check()?;
        let (width, hidden, mut from) = (config.width, config.hidden_width(), Builder(source));
        let (plain, residual) = (0.02, 0.02 / (2.0 * config.layers as f64).sqrt());
        let tokens = from.table("wte", [config.vocabulary, width])?;
        let positions = from.table("wpe", [config.context, width])?;
        let mut blocks = Vec::new();
        for i in 0..config.layers {
            let by_head = if config.scale_by_head_size { width / config.heads } else { 1 };
            let by_layer = if config.scale_by_layer { i + 1 } else { 1 };
            blocks.push(Block {
                attention_norm: from.norm(&format!("h.{i}.ln_1"), config)?,
                qkv: from.projection(&format!("h.{i}.attn.c_attn"), [width, 3 * width], plain)?,
                mix: from.projection(&format!("h.{i}.attn.c_proj"), [width, width], residual)?,
                mlp_norm: from.norm(&format!("h.{i}.ln_2"), config)?,
                up: from.projection(&format!("h.{i}.mlp.c_fc"), [width, hidden], plain)?,
                down: from.projection(&format!("h.{i}.mlp.c_proj"), [hidden, width], residual)?,
                heads: config.heads,
                score_scale: 1.0 / ((by_head as f64).sqrt() * by_layer as f64),
                gelu: config.gelu,
            });
        }
        let norm = from.norm("ln_f", config)?;
        let head = if config.tied {
            tokens.clone()
        } else {
            from.table("lm_head", [config.vocabulary, width])?
        };
        let head = Linear { weight: head.weight, bias: None };
        Ok(Self {
            config: config.clone(),
            tokens,
            positions,
            blocks,
            norm,
            head,
            recomputed: false,
        })
    }

    /// The settings that the model was made with.
    pub fn config(&self) -> &GptConfig {
        &self.config
    }

    /// Where the parameters live.
    pub fn device(&self) -> Device {
        self.tokens.weight.value().device()
    }

    /// Sets whether each block's activations are [recomputed](recompute) in the backward pass.
    pub fn recompute(self, recomputed: bool) -> Self {
        Self { recomputed, ..self }
    }

    /// The same parameters without dropout, for validation and generation.
    pub fn without_dropout(&self) -> Self {
        let mut model = self.clone();
        model.config.dropout = 0.0;
        model
    }

    /// The residual stream after the last block, `[batch, length, width]`.
    pub(super) fn stream(&self, ids: &Tensor) -> Result<Tensor> {
        let GptConfig { context, dropout, .. } = self.config;
        let fits = ids.rank() == 2 && ids.shape()[1] <= context;
        require!(
            fits,
            "gpt",
            "ids must be [batch, length] with a length up to {context}, not {ids:?}"
        );
        let positions = self.positions.weight.value().narrow(0, 0, ids.shape()[1])?;
        let mut x = (self.tokens.forward(ids)? + positions)?.dropout(dropout)?;
        for block in &self.blocks {
            x = if self.recomputed {
                let block = block.clone();
                recompute(&x, move |x| block.forward(x, dropout))?
            } else {
                block.forward(&x, dropout)?
            };
        }
        Ok(x)
    }

    pub(super) fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.norm.forward_rounded(stream)?)
    }

    /// The logits of each next token, `[batch, length, vocabulary]`, for `ids` of `[batch, length]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.logits(&self.stream(ids)?)
    }

    /// The mean [cross entropy](ops::cross_entropy) of `targets`, which have the shape of `ids`.
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        ops::cross_entropy(&self.forward(ids)?, targets)
    }
}

/// Makes layers from a source of tensors, which gets each one's name, shape and start.
struct Builder<F>(F);

impl<F: FnMut(&str, &[usize], Start) -> Result<Tensor>> Builder<F> {
    fn parameter(
        &mut self,
        path: &str,
        name: &str,
        shape: &[usize],
        start: Start,
    ) -> Result<Parameter> {
        Parameter::new(&self.0(&format!("{path}.{name}"), shape, start)?)
    }

    fn table(&mut self, path: &str, shape: [usize; 2]) -> Result<Embedding> {
        Ok(Embedding { weight: self.parameter(path, "weight", &shape, Start::Normal(0.02))? })
    }

    fn norm(&mut self, path: &str, config: &GptConfig) -> Result<LayerNorm> {
        Ok(LayerNorm {
            weight: self.parameter(path, "weight", &[config.width], Start::Constant(1.0))?,
            bias: self.parameter(path, "bias", &[config.width], Start::Constant(0.0))?,
            epsilon: config.epsilon,
        })
    }

    fn projection(&mut self, path: &str, shape: [usize; 2], deviation: f64) -> Result<Projection> {
        Ok(Projection {
            weight: self.parameter(path, "weight", &shape, Start::Normal(deviation))?,
            bias: self.parameter(path, "bias", &shape[1..], Start::Constant(0.0))?,
        })
    }
}

impl Module for Projection {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("weight", &self.weight);
        visitor.field("bias", &self.bias);
    }
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("ln_1", &self.attention_norm);
        visitor.field("attn.c_attn", &self.qkv);
        visitor.field("attn.c_proj", &self.mix);
        visitor.field("ln_2", &self.mlp_norm);
        visitor.field("mlp.c_fc", &self.up);
        visitor.field("mlp.c_proj", &self.down);
    }
}

impl Module for Gpt {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("transformer.wte", &self.tokens);
        visitor.field("transformer.wpe", &self.positions);
        visitor.field("transformer.h", &self.blocks);
        visitor.field("transformer.ln_f", &self.norm);
        visitor.field("lm_head", &self.head);
    }
}
