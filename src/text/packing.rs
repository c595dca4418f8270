//! Laying records end to end in one row, so that no time goes to padding.

use std::ops::Range;

use super::rows::positions;
use super::tokens::{MASKED, Tokens};
use crate::models::{LanguageModel, loss_at};
use crate::ops::CrossEntropy;
use crate::{Device, Result, Tensor};

/// One micro-batch whose records lie end to end in one row, as [`Captured`](crate::optim::Captured)
/// takes it. [`Batches::packed_loss`](super::Batches::packed_loss) scores each record as if it were
/// alone. These are the tensors, in order:
///
/// 1. The ids, of `[1, length]`.
/// 2. Each token's position in its own record, of `[1, length]`.
/// 3. A vector of the places in the row whose next token counts in the loss.
/// 4. The target of each of those places. On a GPU, a few at the end may be −1, and do not count.
/// 5. The weight, as in a [`MicroBatch`](super::MicroBatch).
///
/// A stream of tokens has no padding to save. Its ids and its targets are those of a `MicroBatch`,
/// and its positions and its places are empty.
pub type PackedBatch = [Tensor; 5];

/// Returns the length of the row that holds this many tokens. The CPU takes any length. A GPU tunes
/// its kernels and records a graph for each, so it gets nine from one power of two to the next, which
/// keeps padding under a tenth of the row.
pub fn row_length(tokens: usize, device: Device) -> usize {
    match device {
        Device::Cpu => tokens,
        _ => tokens.next_multiple_of(1 << (tokens / 9).max(1).ilog2()),
    }
}

/// Returns the first four tensors of a [`PackedBatch`], on the CPU and in the sizes that suit
/// `device`, and how many of the targets enter the loss.
pub fn pack(
    tokens: &Tokens,
    rows: &[Range<usize>],
    device: Device,
) -> Result<([Tensor; 4], usize)> {
    let mut ids = Vec::new();
    let mut in_record = Vec::new();
    let mut places = Vec::new();
    let mut targets = Vec::new();
    for row in rows {
        for (position, pair) in tokens.marked(row.clone())?.windows(2).enumerate() {
            if pair[1] < MASKED {
                places.push(ids.len() as i64);
                targets.push(i64::from(pair[1]));
            }
            ids.push(i64::from(pair[0] & !MASKED));
            in_record.push(position as i64);
        }
    }
    // Each token of padding is a sequence of its own, which no other token sees.
    let length = row_length(positions(rows), device);
    ids.resize(length, 0);
    in_record.resize(length, 0);
    let counted = targets.len();
    if device != Device::Cpu {
        // The head takes whole quarters of the row, so that each length has few shapes.
        let scored = counted.next_multiple_of(length.div_ceil(4)).min(length);
        places.resize(scored, 0);
        targets.resize(scored, -1);
    }
    let row = |values: &[i64]| Tensor::from_slice(values, &[1, length], Device::Cpu);
    let vector = |values: &[i64]| Tensor::from_slice(values, &[values.len()], Device::Cpu);
    Ok(([row(&ids)?, row(&in_record)?, vector(&places)?, vector(&targets)?], counted))
}

/// Computes the mean loss of what [`pack`] returned.
pub fn loss(
    model: &dyn LanguageModel,
    loss: CrossEntropy,
    [ids, positions, places, targets]: [&Tensor; 4],
) -> Result<Tensor> {
    loss_at(model, loss, &model.stream_packed(ids, positions)?, places, targets)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_gpu_gets_few_lengths_and_nine_tenths_of_each_are_real() {
        let length = |tokens| row_length(tokens, Device::Cuda(0));
        for tokens in 1..70_000 {
            assert!(tokens <= length(tokens) && 9 * length(tokens) <= 10 * tokens, "{tokens}");
            // The memory of a run is planned for its longest row alone.
            assert!(length(tokens - 1) <= length(tokens), "{tokens}");
        }
        assert_eq!(BTreeSet::from_iter((1025..=2048).map(length)).len(), 9);
    }
}
