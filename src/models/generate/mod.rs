//! Generating text for many prompts at once, with a KV cache for each.

mod replay;
mod sampling;

use std::collections::VecDeque;

use parking_lot::Mutex;
use replay::{Replayer, Step};
pub use sampling::Sampling;

use super::decoder::mode::CacheState;
use super::{Config, ForwardMode, LanguageModel, capped};
use crate::autograd::Cast;
use crate::base::error::require;
use crate::ops::{self, KvCache, Paged, SampleParams};
use crate::tensor::Context;
use crate::{DType, Device, Error, Result, Tensor, eval_mode, no_grad};

/// A prompt of up to this many tokens is read faster by the decoding kernels, which take one token at
/// a time.
const SHORT_PROMPT: usize = 16;

/// Continues prompts side by side, with a [`KvCache`] for each. When one prompt ends, a waiting one
/// takes its place. No bit of a prompt's logits depends on the other prompts, unless the precision
/// scales whole tensors.
///
/// ```
/// use halfstep::models::{Generator, Gpt, GptConfig, Sampling};
/// use halfstep::{Device, Precision, autocast};
///
/// let model = Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), Device::Cpu)?;
/// let mut generator = Generator::new(&model, 16);
/// generator.add(&[1, 2, 3], &Sampling::new(5).temperature(0.8).top_k(20))?;
/// generator.add(&[4], &Sampling::new(9).temperature(0.0))?;
/// let mut texts = [Vec::new(), Vec::new()];
/// while !generator.is_done() {
///     for token in autocast(Precision::BF16, || generator.step())? {
///         texts[token.prompt].push(token.id);
///     }
/// }
/// assert_eq!(texts.map(|ids| ids.len()), [5, 9]);
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// Once a sequence is longer than the model's context, the model sees only its latest tokens. Their
/// positions then change at every step, so each new token costs a pass over the whole window.
///
/// A GPU samples the tokens itself, and replays a step that is like the last ones as one CUDA graph.
/// The graph holds one step's working memory until the generator is dropped.
pub struct Generator<'a, M: ?Sized = dyn LanguageModel> {
    model: &'a M,
    /// The model's config and device, which are too slow to ask it for at every token.
    config: Config,
    device: Device,
    batch: usize,
    /// The number of prompts that have been added.
    added: usize,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// The size of the caches when they were largest.
    peak: CacheBytes,
    /// Whether a prompt may take over the cache of the last one that ended.
    reuses_caches: bool,
    /// That cache, with the ids whose keys and values it holds.
    spare: Option<(Vec<u32>, KvCache)>,
    /// The mutex makes the generator `Sync`, which a CUDA graph is not.
    replayer: Mutex<Replayer>,
}

debug_with!(['a, M: ?Sized] Generator<'a, M>, config);

/// A token that a [`Generator`] chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The number that [`Generator::add`] returned for the prompt.
    pub prompt: usize,
    /// The token's id.
    pub id: u32,
    /// Whether this is an [end token](Sampling::ends), which is not part of the text.
    pub is_end: bool,
    /// Whether this is the last token for its prompt.
    pub is_last: bool,
}

/// The size of the running caches. The comparison looks at `allocated` first.
#[derive(Default, PartialEq, PartialOrd)]
struct CacheBytes {
    allocated: usize,
    used: usize,
}

/// A prompt with the tokens that have been generated for it.
struct Sequence {
    number: usize,
    ids: Vec<u32>,
    sampling: Sampling,
    /// The number of tokens that have been generated.
    generated: usize,
    is_done: bool,
    /// The keys and values of all the ids but the last, or `None` if the ids must be read again.
    /// An inherited cache has fewer of them, until the first step.
    cache: Option<KvCache>,
}

impl<'a, M: LanguageModel + ?Sized> Generator<'a, M> {
    /// Makes a generator that runs up to `batch` prompts at once. A `batch` of 0 counts as 1.
    pub fn new(model: &'a M, batch: usize) -> Self {
        Self {
            model,
            config: model.config(),
            device: model.device(),
            batch: batch.max(1),
            added: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            peak: CacheBytes::default(),
            reuses_caches: false,
            spare: None,
            replayer: Mutex::default(),
        }
    }

    /// Lets a prompt that begins as the last one did, like the next turn of a chat, take over its
    /// cache. The last bits of its logits then depend on that prompt.
    #[cfg(feature = "text")]
    pub(crate) fn reusing_caches(self) -> Self {
        Self { reuses_caches: true, ..self }
    }

    /// Drops the prompts that have not ended.
    #[cfg(feature = "text")]
    pub(crate) fn cancel(&mut self) {
        self.waiting.clear();
        self.running.clear();
    }

    /// Gives a new sequence the part of the spare cache that holds its first tokens. The rest of them
    /// take the decoding kernels, which are slower on many tokens, so that rest must be short.
    fn inherit(&mut self, mut sequence: Sequence) -> Sequence {
        if let Some((ids, mut cache)) = self.spare.take() {
            let before_last = &sequence.ids[..sequence.ids.len() - 1];
            let shared = ids.iter().zip(before_last).take_while(|(a, b)| a == b).count();
            let new = sequence.ids.len() - shared;
            if new <= shared / 2 && sequence.ids.len() <= self.config.context() {
                cache.truncate(shared);
                sequence.cache = Some(cache);
            }
        }
        sequence
    }

    /// Queues a prompt, and returns its number, counted from 0. Prompts can be added between steps.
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
                generated: 0,
                is_done: false,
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
        self.peak.allocated
    }

    /// The part of [`Generator::peak_cache_bytes`] that held tokens at that moment.
    pub fn used_cache_bytes(&self) -> usize {
        self.peak.used
    }

    /// Returns the first token of a waiting prompt if there is room for it, and otherwise the next token
    /// of each running prompt. It computes in the [`autocast`](crate::autocast) precision, which must be
    /// the same in every step.
    pub fn step(&mut self) -> Result<Vec<Token>> {
        let joining = if self.running.len() < self.batch { self.waiting.pop_front() } else { None };
        let first = if joining.is_some() { self.running.len() } else { 0 };
        let joining = joining.map(|sequence| self.inherit(sequence));
        self.running.extend(joining);
        let mut running = std::mem::take(&mut self.running);
        let chosen = no_grad(|| eval_mode(|| self.choose(&mut running[first..])));
        self.running = running;
        // A pass that failed has left its caches half written.
        let ids = chosen.inspect_err(|_| self.running.iter_mut().for_each(|x| x.cache = None))?;

        let mut bytes = CacheBytes::default();
        for cache in self.running.iter().flat_map(|x| &x.cache) {
            bytes.allocated += cache.bytes();
            bytes.used += cache.used_bytes();
        }
        if bytes > self.peak {
            self.peak = bytes;
        }
        let tokens = self.running[first..].iter_mut().zip(ids).map(|(x, id)| {
            let is_end = x.sampling.ends.contains(&id);
            x.ids.push(id);
            x.generated += 1;
            x.is_done = is_end || x.generated == x.sampling.max_tokens;
            x.cache.take_if(|_| x.ids.len() > self.config.context());
            Token { prompt: x.number, id, is_end, is_last: x.is_done }
        });
        let tokens = tokens.collect();
        for Sequence { mut ids, cache, .. } in self.running.extract_if(.., |x| x.is_done) {
            ids.pop();
            self.spare = cache.filter(|_| self.reuses_caches).map(|cache| (ids, cache));
        }
        Ok(tokens)
    }

    /// Chooses the next id of each of the `sequences`.
    fn choose(&self, sequences: &mut [Sequence]) -> Result<Vec<u32>> {
        // A sequence that has just inherited a cache reads the rest of its prompt.
        if let [Sequence { generated: 0, ids, sampling, cache: Some(cache), .. }] = sequences {
            let rest = &ids[cache.tokens()..];
            let paged = Paged::without_upload([cache], rest.len())?;
            return self.next_ids(rest, paged, &[sampling.draw(0)], false);
        }

        // The sequences that have a cache take their step together.
        let cached = sequences.iter().filter(|x| x.cache.is_some());
        let ids: Vec<_> = cached.clone().flat_map(|x| x.ids.last().copied()).collect();
        let draws: Vec<_> = cached.map(|x| x.sampling.draw(x.generated)).collect();
        let mut chosen = Vec::new();
        if !ids.is_empty() {
            let paged = Paged::without_upload(sequences.iter_mut().flat_map(|x| &mut x.cache), 1)?;
            chosen = self.next_ids(&ids, paged, &draws, true)?;
        }

        // Each of the others reads its prompt, or its latest window, into a new cache.
        for (index, x) in sequences.iter_mut().enumerate().filter(|(_, x)| x.cache.is_none()) {
            let window = &x.ids[x.ids.len().saturating_sub(self.config.context())..];
            let dtype = Context::current().dtype(Cast::Autocast, DType::F32);
            let cache = x.cache.insert(KvCache::new(self.config.cache_shape(), dtype, self.device));
            let paged = Paged::without_upload([cache], window.len())?;
            let next = self.next_ids(window, paged, &[x.sampling.draw(x.generated)], false)?;
            chosen.insert(index, next[0]);
        }
        Ok(chosen)
    }

    /// Reads `ids` into their caches, and samples the next id of each sequence. The ids are either the
    /// latest token of each sequence, or a whole prompt.
    fn next_ids(
        &self,
        ids: &[u32],
        paged: Paged,
        draws: &[SampleParams],
        may_replay: bool,
    ) -> Result<Vec<u32>> {
        let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
        let inputs = [
            Tensor::from_slice(&ids, &[1, ids.len()], Device::Cpu)?,
            self.encode_positions(paged.positions())?,
            paged.table().clone(),
            SampleParams::tensor(draws)?,
        ];
        let step = Step {
            inputs: &inputs,
            sequences: draws.len(),
            cache_dtype: paged.dtype(),
            device: self.device,
            work: Box::new(|[ids, positions, table, draws], next| {
                let cache = CacheState { paged: paged.with_table(table).into(), positions };
                ops::sample(&self.logits(ids, cache, next.len())?, draws, next)
            }),
        };
        let next = if may_replay { self.replayer.lock().run(step) } else { step.run() }?;
        let broken = |_| Error::op("generate", "the model's logits are not finite");
        next.into_iter().map(|id| u32::try_from(id).map_err(broken)).collect()
    }

    /// Makes the [`CacheState::positions`] of tokens at these positions, on the CPU.
    fn encode_positions(&self, positions: Vec<usize>) -> Result<Tensor> {
        if let Some(rope) = self.model.rope() {
            return rope.at(positions, Device::Cpu)?.to_tensor();
        }
        let positions: Vec<_> = positions.iter().map(|&position| position as i64).collect();
        Tensor::from_slice(&positions, &[positions.len()], Device::Cpu)
    }

    /// Computes the logits that follow the last token of each sequence.
    fn logits(&self, ids: &Tensor, cache: CacheState, sequences: usize) -> Result<Tensor> {
        let Self { model, config, device, .. } = self;
        let is_short = ids.len() / sequences <= SHORT_PROMPT;
        // Prefill attends only among the new tokens.
        let is_first = cache.paged.borrow().positions()[0] == 0;
        let mode = if is_short || !is_first {
            ForwardMode::Decode(cache)
        } else {
            ForwardMode::Prefill(cache)
        };
        let x = model.run_blocks(0..config.layers(), model.embed(ids, &mode)?, &mode)?;
        let x = model.final_norm(&x.narrow(1, ids.len() - sequences, sequences)?)?;
        // Adding the logits to FP32 zeros keeps them from being rounded. GPT-2's logits are near −100,
        // where neighboring BF16 values are 0.5 apart.
        let zeros = Tensor::zeros(&[config.vocabulary()], DType::F32, *device)?;
        let zeros = zeros.broadcast_to(&[1, sequences, zeros.len()])?;
        // The head has one row for each sequence, so it always takes the decoding kernel.
        capped(model.head().affine(Some(&zeros))?.row_by_row(true).apply(&x)?, model.logit_cap())
    }
}
