//! Tokenizers, data files and the Hugging Face hub.
