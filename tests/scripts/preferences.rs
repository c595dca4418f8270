//! Direct preference optimization (DPO) of a tiny GPT, against a frozen copy of itself.

use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::ops::{self, CrossEntropy, Reduction};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Device, Result, Tensor};

const CPU: Device = Device::Cpu;
const WORDS: usize = 16;
const PROMPT: usize = 3;
const ANSWER: usize = 4;
const BETA: f64 = 0.1;

/// Draws prompts with two answers each. The chosen one has even tokens, and the rejected one odd tokens.
fn pairs(count: usize) -> Result<[Tensor; 2]> {
    let prompts = Tensor::randint(0..WORDS as i64, &[count, PROMPT], CPU)?;
    let evens = || Tensor::randint(0..WORDS as i64 / 2, &[count, ANSWER], CPU)? * 2;
    Ok([ops::cat(&[&prompts, &evens()?], 1)?, ops::cat(&[prompts, (evens()? + 1)?], 1)?])
}

/// Returns the log-probability of each row's answer, given its prompt.
fn log_probability(model: &Gpt, ids: &Tensor) -> Result<Tensor> {
    let logits = model.forward(ids)?.narrow(1, PROMPT - 1, ANSWER)?;
    let per_token = CrossEntropy::new().reduction(Reduction::None);
    -per_token.apply(&logits, &ids.narrow(1, PROMPT, ANSWER)?)?.sum(1)?
}

/// Returns by how much the reward of each chosen answer exceeds that of the rejected one.
fn margins(policy: &Gpt, reference: &Gpt, [chosen, rejected]: &[Tensor; 2]) -> Result<Tensor> {
    let reward = |ids| log_probability(policy, ids)? - log_probability(reference, ids)?;
    (reward(chosen)? - reward(rejected)?)? * BETA
}

#[test]
fn dpo_widens_the_margin_of_unseen_pairs_and_leaves_its_reference_alone() -> Result<()> {
    halfstep::seed(1);
    let policy = Gpt::new(&GptConfig::new(WORDS, PROMPT + ANSWER, 1, 2, 16), CPU)?;
    let reference = policy.deep_copy()?;
    reference.freeze("")?;
    let held_out = pairs(64)?;
    let before = log_probability(&reference, &held_out[0])?.to_vec::<f32>()?;
    assert_eq!(margins(&policy, &reference, &held_out)?.abs()?.max(..)?.item()?, 0.0);

    let mut optimizer = Optimizer::new(policy.parameters(), AdamW::new(0.01)).clip_norm(1.0);
    for _ in 0..60 {
        let loss = -margins(&policy, &reference, &pairs(16)?)?.logsigmoid()?.mean(..)?;
        optimizer.backward(&loss?)?;
        optimizer.step()?;
    }

    assert_eq!(log_probability(&reference, &held_out[0])?.to_vec::<f32>()?, before);
    assert!(margins(&policy, &reference, &held_out)?.min(..)?.item()? > 1.0);
    Ok(())
}
