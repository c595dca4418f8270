//! Continuing many prompts at once.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::pass::{Cached, Pass};
use super::replay::{Inputs, Replayer, Step};
use super::{Config, LanguageModel, Sampling};
use crate::autograd::Cast;
use crate::base::error::require;
use crate::ops::{self, Draw, KvCache, Paged};
use crate::tensor::Context;
use crate::{DType, Device, Error, Result, Tensor, eval_mode, no_grad};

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
///
/// A GPU draws the tokens itself, and replays a step that is like the last ones as one CUDA graph. The
/// graph holds one step's working memory until the generator is dropped.
pub struct Generator<'a, M: ?Sized = dyn LanguageModel> {
    model: &'a M,
    config: Config,
    device: Device,
    batch: usize,
    added: usize,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    peak: [usize; 2],
    /// It is never locked. The lock lets threads share a generator, which a graph would forbid.
    replayer: Mutex<Replayer>,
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
    /// The number from `random` that decides its next token.
    chance: f64,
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
            replayer: Mutex::default(),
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
            let mut random = ChaCha8Rng::seed_from_u64(sampling.seed);
            self.waiting.push_back(Sequence {
                number: self.added,
                ids: prompt.into(),
                sampling: sampling.clone(),
                chance: chance(&mut random),
                random,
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
            sequence.chance = chance(&mut sequence.random);
            sequence.cache.take_if(|_| sequence.ids.len() > self.config.context());
            Token { prompt: sequence.number, id, is_end, is_last }
        });
        let tokens = tokens.collect();
        self.running.retain(|sequence| sequence.sampling.max_tokens > 0);
        Ok(tokens)
    }

    /// The next id of each running sequence from `first` on.
    fn choose(&mut self, first: usize) -> Result<Vec<u32>> {
        let running = self.running[first..].iter_mut().enumerate();
        let (cached, fresh): (Vec<_>, Vec<_>) = running.partition(|(_, x)| x.cache.is_some());
        let mut chosen = vec![0; cached.len() + fresh.len()];
        let stepper = Stepper { model: self.model, config: &self.config, device: self.device };
        if !cached.is_empty() {
            let (places, cached): (Vec<_>, Vec<_>) = cached.into_iter().unzip();
            let ids: Vec<_> = cached.iter().flat_map(|x| x.ids.last().copied()).collect();
            let draws: Vec<_> = cached.iter().map(|x| x.sampling.draw(x.chance)).collect();
            let paged = Paged::without_upload(cached.into_iter().flat_map(|x| &mut x.cache), 1)?;
            let next = stepper.next_ids(&ids, paged, &draws, Some(self.replayer.get_mut()))?;
            places.into_iter().zip(next).for_each(|(place, id)| chosen[place] = id);
        }
        for (place, Sequence { ids, cache, sampling, chance, .. }) in fresh {
            let window = &ids[ids.len().saturating_sub(self.config.context())..];
            let dtype = Context::current().dtype(Cast::Autocast, DType::F32);
            let cache = cache.insert(KvCache::new(self.config.cache_shape(), dtype, self.device));
            let paged = Paged::without_upload([cache], window.len())?;
            chosen[place] = stepper.next_ids(window, paged, &[sampling.draw(*chance)], None)?[0];
        }
        Ok(chosen)
    }
}

/// A uniform number in [0, 1), from the top 52 bits of the stream's next word.
fn chance(random: &mut ChaCha8Rng) -> f64 {
    (random.next_u64() >> 12) as f64 * f64::EPSILON
}

/// A model, with what a pass would otherwise have to ask it for each token.
struct Stepper<'a, M: ?Sized> {
    model: &'a M,
    config: &'a Config,
    device: Device,
}

impl<M: LanguageModel + ?Sized> Stepper<'_, M> {
    /// Reads `ids` into their caches, and draws the next id of each sequence. The ids are either the
    /// latest token of each sequence, or a whole prompt.
    fn next_ids(
        &self,
        ids: &[u32],
        paged: Paged,
        draws: &[Draw],
        replayer: Option<&mut Replayer>,
    ) -> Result<Vec<u32>> {
        let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
        let inputs = [
            Tensor::from_slice(&ids, &[1, ids.len()], Device::Cpu)?,
            self.model.encode_positions(&paged.positions())?,
            paged.table().clone(),
            Draw::tensor(draws)?,
        ];
        let step = Step {
            inputs: &inputs,
            sequences: draws.len(),
            cache_dtype: paged.dtype(),
            device: self.device,
            work: |[ids, positions, table, draws]: &Inputs, next: &Tensor| {
                let cached = Cached { paged: paged.with_table(table).into(), positions };
                ops::sample(&self.logits(ids, cached, next.len())?, draws, next)
            },
        };
        let next = match replayer {
            Some(replayer) => replayer.run(step)?,
            None => step.run()?,
        };
        let broken = |_| Error::op("generate", "the model's logits are not finite");
        next.into_iter().map(|id| u32::try_from(id).map_err(broken)).collect()
    }

    /// The logits that follow the last token of each sequence.
    fn logits(&self, ids: &Tensor, cached: Cached, sequences: usize) -> Result<Tensor> {
        let is_short = ids.len() / sequences <= SHORT;
        let pass = if is_short { Pass::Decoding(cached) } else { Pass::Prefilling(cached) };
        let x = self.model.embed(ids, &pass)?;
        let x = self.model.blocks(0..self.config.layers(), x, &pass)?;
        let x = self.model.normalised(&x.narrow(1, ids.len() - sequences, sequences)?)?;
        let pass = match pass {
            Pass::Prefilling(cached) => Pass::Decoding(cached),
            other => other,
        };
        // Added to these, they stay in FP32. GPT-2's are near −100, where BF16 takes steps of a half.
        let zeros = Tensor::zeros(&[self.config.vocabulary()], DType::F32, self.device)?;
        let zeros = zeros.broadcast_to(&[1, sequences, zeros.len()])?;
        self.model.tables()[1].apply(&x, Some(&zeros), &pass)
    }
}
