//! Layers, and the trait that names a model's parameters.

mod layers;
mod module;

pub use layers::{Embedding, LayerNorm, Linear};
pub use module::{Module, Visitor};
