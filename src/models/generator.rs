//! Continuing many prompts at once.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::pass::Pass;
use super::{Config, LanguageModel, Sampling};
use crate::autograd::{Cast, Mode};
use crate::error::require;
use crate::ops::{KvCache, Paged};
use crate::{DType, Device, Result, Tensor, eval_mode, no_grad};

/// A prompt up to this long is quicker through the kernels that take a token at a time.
const SHORT: usize = 16;

/// Continues prompts side by side, with a [`KvCache`] for each. A waiting prompt joins as another ends.
/// No bit of a prompt's logits depends on the others, unless the precision scales whole tensors.
///
/// ```
/// use halfstep::models::{Generator, Gpt, GptConfig, Sampling};
/// use halfstep::{Device, Precision, autocast};
///
/// let model = Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), Device::Cpu)?;
/// let mut generator = Generator::new(&model, 16);
/// generator.add(&[1, 2, 3], &Sampling::new(5).temperature(0.8).top_k(20))?;
/// generator.add(&[4], &Sampling::new(9).temperature(0.0))?;
/// while !generator.is_done() {
///     for token in autocast(Precision::BF16, || generator.step())? {
///         println!("prompt {} goes on with {}", token.prompt, token.id);
///     }
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// Past the model's context it sees the latest tokens only. Their positions then all change, so each
/// token costs a pass over the whole window.
pub struct Generator<'a, M: ?Sized = dyn LanguageModel> {
    model: &'a M,
    config: Config,
    device: Device,
    batch: usize,
    added: usize,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    peak: [usize; 2],
}

debug_with!(['a, M: ?Sized] Generator<'a, M>, config);

/// One that a [`Generator`] chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The number that [`Generator::add`] gave.
    pub prompt: usize,
    /// The token.
    pub id: u32,
    /// Whether it is one of the [ends](Sampling::ends), and so no part of the text.
    pub is_end: bool,
    /// Whether no more follow for this prompt.
    pub is_last: bool,
}

struct Sequence {
    number: usize,
    ids: Vec<u32>,
    /// Its `max_tokens` counts down.
    sampling: Sampling,
    random: ChaCha8Rng,
    /// Of all its ids but the last, or none if they have to be read again.
    cache: Option<KvCache>,
}

impl<'a, M: LanguageModel + ?Sized> Generator<'a, M> {
    /// Runs up to `batch` prompts at once, and one at least.
    pub fn new(model: &'a M, batch: usize) -> Self {
        Self {
            model,
            config: model.config(),
            device: model.device(),
            batch: batch.max(1),
            added: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            peak: [0; 2],
        }
    }

    /// Queues a prompt, at any time, and gives its number, from 0.
    pub fn add(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<usize> {
        sampling.check()?;
        require!(!prompt.is_empty(), "generate", "the prompt is empty");
        let largest = prompt.iter().max().map_or(0, |&id| id as usize);
        let vocabulary = self.config.vocabulary();
        require!(
            largest < vocabulary,
            "generate",
            "the prompt's id {largest} is past the model's vocabulary of {vocabulary}"
        );
        if sampling.max_tokens > 0 {
            self.waiting.push_back(Sequence {
                number: self.added,
                ids: prompt.into(),
                sampling: sampling.clone(),
                random: ChaCha8Rng::seed_from_u64(sampling.seed),
                cache: None,
            });
        }
        self.added += 1;
        Ok(self.added - 1)
    }

    /// Whether every prompt has ended.
    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// The most bytes that the caches' blocks have taken at once.
    pub fn peak_cache_bytes(&self) -> usize {
        self.peak[0]
    }

    /// Those of them that then held tokens.
    pub fn used_cache_bytes(&self) -> usize {
        self.peak[1]
    }

    /// Gives the first token of a waiting prompt if there is room for it, and otherwise the next of
    /// each running one. It computes in the [`autocast`](crate::autocast) precision, which must not change.
    pub fn step(&mut self) -> Result<Vec<Token>> {
        let joining = if self.running.len() < self.batch { self.waiting.pop_front() } else { None };
        let first = if joining.is_some() { self.running.len() } else { 0 };
        self.running.extend(joining);
        let chosen = no_grad(|| eval_mode(|| self.choose(first)));
        // A pass that failed has left its caches half written.
        let ids = chosen.inspect_err(|_| self.running.iter_mut().for_each(|x| x.cache = None))?;

        let held = self.running.iter().flat_map(|x| &x.cache);
        self.peak = self
            .peak
            .max(held.fold([0; 2], |sum, x| [sum[0] + x.bytes(), sum[1] + x.used_bytes()]));
        let tokens = self.running[first..].iter_mut().zip(ids).map(|(sequence, id)| {
            let (is_end, sampling) = (sequence.sampling.ends.contains(&id), &mut sequence.sampling);
            sampling.max_tokens = if is_end { 0 } else { sampling.max_tokens - 1 };
            let is_last = sampling.max_tokens == 0;
            sequence.ids.push(id);
            sequence.cache.take_if(|_| sequence.ids.len() > self.config.context());
            Token { prompt: sequence.number, id, is_end, is_last }
        });
        let tokens = tokens.collect();
        self.running.retain(|sequence| sequence.sampling.max_tokens > 0);
        Ok(tokens)
    }

    /// The next id of each running sequence from `first` on.
    fn choose(&mut self, first: usize) -> Result<Vec<u32>> {
        let (model, device, running) = (self.model, self.device, &mut self.running[first..]);
        let (mut cached, mut fresh): (Vec<_>, Vec<_>) =
            running.iter_mut().enumerate().partition(|(_, x)| x.cache.is_some());
        let mut chosen = vec![0; cached.len() + fresh.len()];
        let mut draw = |all: &mut [(usize, &mut Sequence)], logits: Vec<f32>| {
            for ((place, x), logits) in all.iter_mut().zip(logits.chunks(self.config.vocabulary()))
            {
                chosen[*place] = x.sampling.draw(logits, &mut x.random)?;
            }
            Ok::<_, crate::Error>(())
        };
        if !cached.is_empty() {
            let ids: Vec<u32> = cached.iter().flat_map(|(_, x)| x.ids.last().copied()).collect();
            let paged = Paged::new(cached.iter_mut().flat_map(|(_, x)| &mut x.cache), 1)?;
            let logits =
                logits(model, &self.config, device, &ids, Pass::Decoding(paged.into()), ids.len())?;
            draw(&mut cached, logits)?;
        }
        for one in fresh.chunks_mut(1) {
            let Sequence { ids, cache, .. } = &mut *one[0].1;
            let window = &ids[ids.len().saturating_sub(self.config.context())..];
            let dtype = Mode::current().dtype(Cast::Autocast, DType::F32);
            let cache = cache.insert(KvCache::new(self.config.cache_shape(), dtype, device));
            let kind = if window.len() <= SHORT { Pass::Decoding } else { Pass::Prefilling };
            let pass = kind(Paged::new([cache], window.len())?.into());
            let logits = logits(model, &self.config, device, window, pass, 1)?;
            draw(one, logits)?;
        }
        Ok(chosen)
    }
}

/// Those that follow each of the `last` few of `ids`.
fn logits(
    model: &(impl LanguageModel + ?Sized),
    config: &Config,
    device: Device,
    ids: &[u32],
    pass: Pass,
    last: usize,
) -> Result<Vec<f32>> {
    let wide: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
    let x = model.embed(&Tensor::from_slice(&wide, &[1, ids.len()], device)?, &pass)?;
    let x = model.blocks(0..config.layers(), x, &pass)?.narrow(1, ids.len() - last, last)?;
    let pass = match pass {
        Pass::Prefilling(paged) => Pass::Decoding(paged),
        other => other,
    };
    // Added to these, they stay in FP32. GPT-2's are near −100, where BF16 takes steps of a half.
    let zeros = Tensor::zeros(&[1, last, config.vocabulary()], DType::F32, device)?;
    model.tables()[1].apply(&model.normalised(&x)?, Some(&zeros), &pass)?.to_vec()
}
