//! Training scripts as a user would write them, with the public API alone.

mod autoencoder;
#[path = "../devices.rs"]
mod devices;
mod gradient_penalty;
mod mixture_of_experts;
mod preferences;
mod recurrent;
mod vision_transformer;
