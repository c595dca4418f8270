//! A GRU that names the latest cue of a mostly blank stream, trained by truncated backpropagation.

use halfstep::nn::{Embedding, Layer, Linear, Module};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Precision, Result, Tensor, no_grad, ops};

const CPU: Device = Device::Cpu;
const CUES: usize = 4;
const BLANK: usize = CUES;
const WIDTH: usize = 24;
const WINDOW: usize = 8;

struct Gru {
    input: Embedding,
    hidden: Linear,
    head: Linear,
}
halfstep::impl_module!(Gru { input, hidden, head });

impl Gru {
    /// The logits for `ids` of `[time, streams]`, and the state after them.
    fn forward(&self, ids: &Tensor, mut state: Tensor) -> Result<(Tensor, Tensor)> {
        let inputs = self.input.forward(ids)?;
        let mut states = Vec::new();
        for time in 0..ids.shape()[0] {
            let [x_reset, x_update, x_new] = inputs.select(0, time)?.chunk(1)?;
            let [h_reset, h_update, h_new] = self.hidden.forward(&state)?.chunk(1)?;
            let reset = (x_reset + h_reset)?.sigmoid()?;
            let update = (x_update + h_update)?.sigmoid()?;
            let new = (x_new + reset * h_new)?.tanh()?;
            state = (&new + update * (state - &new))?;
            states.push(state.clone());
        }
        Ok((self.head.forward(&ops::stack(&states, 0)?)?, state))
    }
}

/// Symbols and the latest cue among them, each `[length, count]`. Every stream opens with a cue.
fn streams(length: usize, count: usize, cue_rate: f64) -> Result<[Tensor; 2]> {
    let cues = Tensor::randint(0..CUES as i64, &[length, count], CPU)?;
    let shown = Tensor::rand(&[length - 1, count], CPU)?.lt(cue_rate)?.pad(0, [1, 0], 1.0)?;
    let ids = shown.if_else(cues, BLANK)?;
    let mut latest = ids.to_vec::<i64>()?;
    for at in count..latest.len() {
        if latest[at] == BLANK as i64 {
            latest[at] = latest[at - count];
        }
    }
    Ok([ids, Tensor::from_slice(&latest, &[length, count], CPU)?])
}

#[test]
fn a_gru_in_bf16_with_kahan_weights_recalls_a_cue_from_two_windows_before() -> Result<()> {
    halfstep::seed(1);
    let model = Gru {
        input: Embedding::new(CUES + 1, 3 * WIDTH, CPU)?,
        hidden: Linear::new(WIDTH, 3 * WIDTH, CPU)?,
        head: Linear::new(WIDTH, CUES, CPU)?,
    };
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
        .clip_norm(1.0)
        .precision(Precision::BF16_KAHAN);
    let zeros = |count| Tensor::zeros(&[count, WIDTH], DType::F32, CPU);

    let [ids, latest] = streams(200 * WINDOW, 32, 0.08)?;
    let mut state = zeros(32)?;
    for start in (0..ids.shape()[0]).step_by(WINDOW) {
        let (x, y) = (ids.narrow(0, start, WINDOW)?, latest.narrow(0, start, WINDOW)?);
        let (logits, next) = optimizer.autocast(|| model.forward(&x, state))?;
        optimizer.backward(&ops::cross_entropy(&logits, &y)?)?;
        optimizer.step()?;
        state = next.detach();
    }

    // One cue and then only blanks, so in the last window the carried state is the only clue.
    let [ids, latest] = streams(3 * WINDOW, 256, 0.0)?;
    let (before, last) = (ids.narrow(0, 0, 2 * WINDOW)?, ids.narrow(0, 2 * WINDOW, WINDOW)?);
    let accuracy = |state| {
        let (logits, _) = no_grad(|| model.forward(&last, state))?;
        logits.argmax(-1)?.eq(latest.narrow(0, 2 * WINDOW, WINDOW)?)?.mean(..)?.item()
    };
    let (_, state) = no_grad(|| model.forward(&before, zeros(256)?))?;
    let (carried, forgotten) = (accuracy(state)?, accuracy(zeros(256)?)?);
    assert!(carried > 0.9, "an accuracy of {carried}, and 1 in {CUES} for a guess");
    assert!(forgotten < 0.4, "an accuracy of {forgotten} with no state, so the task is too easy");
    Ok(())
}
