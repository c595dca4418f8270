//! The flags with which `generate` and `chat` choose each token.

use halfstep::Precision;
use halfstep::models::Sampling;

use crate::train::not_negative;

#[derive(clap::Args)]
#[group(id = "sampling")]
pub struct Flags {
    /// The most tokens to generate for each prompt
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub max_tokens: usize,
    /// What the logits are divided by; 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8, value_parser = not_negative)]
    pub temperature: f64,
    /// Draw from this many of the likeliest tokens; 0 for all
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub top_k: usize,
    /// Draw from the fewest of the likeliest tokens that have this share of the probability. It
    /// applies after --top-k
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    pub top_p: f64,
    /// The seed of each prompt's draws
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The format to multiply in [default: bf16, or fp16 on a GPU without it]
    #[arg(long)]
    pub precision: Option<Precision>,
}

impl Flags {
    pub fn settings(&self) -> Sampling {
        Sampling::new(self.max_tokens)
            .temperature(self.temperature)
            .top_k(if self.top_k == 0 { usize::MAX } else { self.top_k })
            .top_p(self.top_p)
            .seed(self.seed)
    }
}
