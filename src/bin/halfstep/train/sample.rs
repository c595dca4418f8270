//! The sample that ends a run.

use anyhow::Result;
use halfstep::checkpoint::Signals;
use halfstep::models::{Generator, Sampling};
use halfstep::text::{Completion, Example};
use halfstep::{Parameter, ranks};

use super::{Plan, TrainState};
use crate::streams::printable;

/// The temperature of a sample of plain text.
const TEMPERATURE: f64 = 0.8;
/// The most characters of a prompt or of its expected answer that are shown.
const SHOWN: usize = 400;

/// Answers a held-out prompt if the data has prompts, and otherwise continues its first token.
pub fn print(state: &TrainState, signals: &Signals) -> Result<()> {
    let TrainState { plan: Plan { flags, batches, .. }, model, optimizer, .. } = state;
    let count = flags.sample.unwrap_or_default().into();
    let files = &batches.corpus.tokenizer_files;
    let needs_all_ranks = model.parameters().iter().any(Parameter::is_sharded);
    if count == 0 || ranks::rank() > 0 && !needs_all_ranks || !files.has_tokenizer() {
        return Ok(());
    }
    if needs_all_ranks {
        // The ranks must choose the same tokens, even in a recipe that rounds stochastically.
        halfstep::seed(flags.seed);
    }
    let is_interrupted = || match needs_all_ranks {
        true => ranks::gather(&()).map(|_| signals.received().is_some()),
        false => Ok(signals.received_here().is_some()),
    };
    let tokenizer = files.load()?;
    let sampling = Sampling::new(count).seed(flags.seed).vocabulary(tokenizer.vocabulary());
    let generate = |prompt: &[u32], sampling: Sampling| -> Result<Completion> {
        let mut generator = Generator::new(&**model, 1);
        generator.add(prompt, &sampling)?;
        let mut completion = Completion::new(prompt.into());
        while !generator.is_done() && !is_interrupted()? {
            for token in optimizer.autocast(|| generator.step())? {
                completion.push(token, &tokenizer)?;
            }
        }
        Ok(completion)
    };
    let Some(Example { prompt, answer, is_held_out, .. }) = batches.example()? else {
        let completion = generate(&batches.corpus.ids(0..1)?, sampling.temperature(TEMPERATURE))?;
        let text = tokenizer.decode(&[completion.prompt(), completion.ids()].concat())?;
        say!("A sample:\n");
        show!("{}", printable(&text));
        return Ok(());
    };
    // Reading the data has added the chat template's end token to these.
    let ends = tokenizer.ends();
    let completion = generate(&prompt, sampling.temperature(0.0).ends(ends.to_owned()))?;
    let answer = answer.split(|id| ends.contains(id)).next().unwrap_or_default();
    let [prompt, answer] = [tokenizer.decode(&prompt)?, tokenizer.decode(answer)?];
    let cut = prompt.char_indices().nth_back(SHOWN).map(|(at, _)| format!("…{}", &prompt[at..]));
    let kind =
        if is_held_out { "held-out prompt" } else { "training prompt, since none is held out" };
    say!("A sample, from a {kind}:\n{}", printable(cut.unwrap_or(prompt).trim_end()));
    let cut = answer.char_indices().nth(SHOWN).map(|(at, _)| format!("{}…", &answer[..at]));
    say!("\nThe data's answer is:\n{}", printable(&cut.unwrap_or(answer)));
    say!("\nThe model's answer is:");
    show!("{}", printable(&completion.text));
    Ok(())
}
