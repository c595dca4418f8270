//! The built-in models. Each is the one [`Decoder`] together with its config.

use std::ops::Range;

use super::{Config, GptConfig, LlamaConfig};
use crate::memory::Savings;
use crate::models::decoder::Decoder;
use crate::models::{Builder, ForwardMode, LanguageModel, Projection, Rope};
use crate::nn::{Module, Visitor};
use crate::{Device, Result, Tensor};

/// Defines a [`LanguageModel`] that is a [`Decoder`].
macro_rules! decoder_model {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            config: Config,
            decoder: Decoder,
        }

        impl $name {
            pub(crate) fn build(config: Config, builder: &mut Builder) -> Result<Self> {
                Ok(Self { decoder: Decoder::new(config.spec()?, builder)?, config })
            }
        }

        impl Module for $name {
            fn visit(&self, visitor: &mut Visitor) {
                self.decoder.visit(visitor);
            }
        }

        impl LanguageModel for $name {
            fn config(&self) -> Config {
                self.config.clone()
            }

            fn embedding(&self) -> &Projection {
                &self.decoder.embedding
            }

            fn head(&self) -> &Projection {
                &self.decoder.head
            }

            fn projections(&self, block: usize) -> Vec<&Projection> {
                self.decoder.blocks[block].projections()
            }

            fn rope(&self) -> Option<Rope> {
                self.decoder.spec.rope
            }

            fn logit_cap(&self) -> Option<f64> {
                self.decoder.spec.logit_cap
            }

            fn embed(&self, ids: &Tensor, mode: &ForwardMode) -> Result<Tensor> {
                self.decoder.embed(ids, mode)
            }

            fn run_blocks(&self, indices: Range<usize>, x: Tensor, mode: &ForwardMode) -> Result<Tensor> {
                self.decoder.run_blocks(indices, x, mode)
            }

            fn final_norm(&self, stream: &Tensor) -> Result<Tensor> {
                self.decoder.final_norm.forward(stream, [self.head()])
            }

            fn boxed_clone(&self) -> Option<Box<dyn LanguageModel>> {
                Some(Box::new(self.clone()))
            }

            fn set_savings(&mut self, savings: Savings) {
                self.decoder.savings = savings;
            }
        }
    };
}

decoder_model! {
    /// A model of any built-in family, as [`Config::create`] and [`Config::load`] return it.
    AnyModel
}

decoder_model! {
    /// A GPT-2 language model. Its parameters have the paths and shapes that `transformers` uses.
    Gpt
}

impl Gpt {
    /// Makes a model with GPT-2's initial weights. They are normal with a standard deviation of 0.02,
    /// which is divided by √(2·layers) for the projections into the residual stream.
    ///
    /// ```
    /// use halfstep::models::{Gpt, GptConfig, LanguageModel};
    /// use halfstep::nn::Module;
    /// use halfstep::optim::{AdamW, Optimizer};
    /// use halfstep::{Device, Tensor};
    ///
    /// // The sizes are the vocabulary, the context, the layers, the heads and the width.
    /// let model = Gpt::new(&GptConfig::new(50, 32, 2, 2, 16), Device::Cpu)?;
    /// let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
    /// let ids = Tensor::from_slice(&[1i64, 2, 3], &[1, 3], Device::Cpu)?;
    /// let targets = Tensor::from_slice(&[2i64, 3, 4], &[1, 3], Device::Cpu)?;
    /// for _ in 0..30 {
    ///     optimizer.backward(&model.loss(&ids, &targets)?)?;
    ///     optimizer.step()?;
    /// }
    /// assert!(model.loss(&ids, &targets)?.item()? < 2.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn new(config: &GptConfig, device: Device) -> Result<Self> {
        Config::Gpt(config.clone()).build(None, device, Self::build)
    }
}

decoder_model! {
    /// A Llama language model, which has RMS norms, rotary embeddings, grouped-query attention and a
    /// gated MLP. Its parameters have the paths and shapes that `transformers` uses.
    Llama
}

impl Llama {
    /// Makes a model whose weights are normal with a standard deviation of 0.02.
    ///
    /// ```
    /// use halfstep::models::{LanguageModel, Llama, LlamaConfig};
    /// use halfstep::{Device, Tensor};
    ///
    /// let mut config = LlamaConfig::new(50, 32, 2, 4, 16);
    /// config.shared_heads = 2;
    /// let model = Llama::new(&config, Device::Cpu)?;
    /// let ids = Tensor::from_slice(&[1i64, 2, 3], &[1, 3], Device::Cpu)?;
    /// assert_eq!(model.forward(&ids)?.shape(), [1, 3, 50]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn new(config: &LlamaConfig, device: Device) -> Result<Self> {
        Config::Llama(config.clone()).build(None, device, Self::build)
    }
}
