//! Training scripts as a user would write them, with the public API alone.

mod autoencoder;
mod preferences;
mod recurrent;
mod vision_transformer;
