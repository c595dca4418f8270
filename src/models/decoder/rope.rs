//! The frequencies of rotary position embeddings, with the scalings that lengthen a model's context.

use std::f64::consts::TAU;

use crate::ops::Rotary;
use crate::{Device, Result};

/// The settings of a model's rotary position embeddings.
///
/// ```
/// use halfstep::models::{ForwardMode, Rope};
/// use halfstep::{Device, Tensor};
///
/// let stream = Tensor::randn(&[1, 5, 16], Device::Cpu)?;
/// let rotary = ForwardMode::Full.rotary(Rope::new(8, 10_000.0), &stream)?;
/// let queries = Tensor::randn(&[1, 2, 5, 8], Device::Cpu)?;
/// assert_eq!(rotary.apply(&queries)?.shape(), queries.shape());
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub(crate) head_size: usize,
    pub(crate) global: Frequencies,
    /// The frequencies of the blocks with a sliding window, if those have their own.
    pub(crate) local: Option<Frequencies>,
}

/// Pair i of a head of size d turns by base^(−2i/d) at each position, before the scaling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frequencies {
    pub base: f64,
    pub scaling: Scaling,
}

/// How the frequencies are slowed down. The fields have their names in `config.json`, and `original`
/// is the context that the model was first trained with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f64,
    },
    /// A pair that turns fewer than `low_freq_factor` times in the original context is slowed by
    /// `factor`, and one that turns more than `high_freq_factor` times is left alone.
    Llama3 {
        factor: f64,
        original: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// This is like `Llama3`, but the blend between the two is linear in the pair's index.
    Yarn {
        factor: f64,
        original: f64,
        beta_slow: f64,
        beta_fast: f64,
        truncate: bool,
        /// The cosines and sines are multiplied by this.
        attention_factor: f64,
    },
}

impl Frequencies {
    /// Returns each pair's plain frequency divided by its scaled one.
    pub fn slowdowns(self, head_size: usize) -> Vec<f64> {
        let size = head_size as f64;
        // `share` is how much of the slowed frequency is blended with the plain one.
        let blend = |factor: f64, share: f64| {
            let share = share.clamp(0.0, 1.0);
            (share / factor + 1.0 - share).recip()
        };
        let slowdown = |pair: f64| match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor,
            Scaling::Llama3 { factor, original, low_freq_factor: low, high_freq_factor: high } => {
                let turns = original / TAU / libm::pow(self.base, 2.0 * pair / size);
                blend(factor, (high - turns) / (high - low))
            }
            Scaling::Yarn { factor, original, beta_slow, beta_fast, truncate, .. } => {
                let pair_with = |turns| {
                    size * libm::log(original / (TAU * turns)) / (2.0 * libm::log(self.base))
                };
                let [low, high] = [beta_fast, beta_slow].map(pair_with);
                let [low, high] = if truncate { [low.floor(), high.ceil()] } else { [low, high] };
                let [low, high] = [low.max(0.0), high.min(size - 1.0)];
                blend(factor, (pair - low) / if high == low { 0.001 } else { high - low })
            }
        };
        (0..head_size / 2).map(|pair| slowdown(pair as f64)).collect()
    }

    /// The factor of the cosines and sines.
    pub fn gain(self) -> f64 {
        if let Scaling::Yarn { attention_factor, .. } = self.scaling {
            attention_factor
        } else {
            1.0
        }
    }
}

impl Rope {
    /// The settings for heads of an even size. `transformers` calls the base `rope_theta`.
    pub fn new(head_size: usize, base: f64) -> Self {
        Self { head_size, global: Frequencies { base, scaling: Scaling::None }, local: None }
    }

    /// Computes the embeddings at `positions`. Local frequencies follow the global ones in the same
    /// tables, from which [`Rotary::part`] picks either.
    pub(crate) fn at(
        self,
        positions: impl IntoIterator<Item = usize>,
        device: Device,
    ) -> Result<Rotary> {
        let mut periods = Vec::new();
        let mut gains = Vec::new();
        for kind in [self.global].into_iter().chain(self.local) {
            let plain = Rotary::periods(self.head_size, kind.base)?;
            periods.extend(plain.iter().zip(kind.slowdowns(self.head_size)).map(|(a, b)| a * b));
            gains.resize(periods.len(), kind.gain());
        }
        Rotary::with_periods(positions, &periods, &gains, device)
    }
}
