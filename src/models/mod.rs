//! Whole models, which load from and save to Hugging Face folders.

mod folder;
mod gpt;
mod gpt_config;
mod sample;

pub use gpt::Gpt;
pub use gpt_config::{Gelu, GptConfig};
