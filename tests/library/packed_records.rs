//! Records that are laid end to end in one row.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use approx::{assert_abs_diff_eq, assert_relative_eq};
use halfstep::models::{Config, GptConfig, LlamaConfig};
use halfstep::ops::CrossEntropy;
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::text::{BatchConfig, Batches, Corpus, PackedBatch, Reader};
use halfstep::{Precision, seed};

use super::*;

const CONTEXT: usize = 24;

/// Returns records of mixed length, of which one has an empty prompt and one is plain text.
fn records(count: usize) -> Result<Arc<Corpus>> {
    let letters = "abcdefg".repeat(4);
    let record = |i: usize| match i {
        2 => serde_json::json!({ "text": letters[..9] }),
        _ => {
            serde_json::json!({ "prompt": letters[..i * 5 % 11], "completion": letters[3..4 + i * 7 % 12] })
        }
    };
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("records.jsonl");
    std::fs::write(&path, String::from_iter((0..count).map(|i| format!("{}\n", record(i)))))?;
    Ok(Reader::default().read(&[path], |_| ())?.into())
}

fn moved<const N: usize>(batch: &[Tensor; N], device: Device) -> [Tensor; N] {
    batch.each_ref().map(|x| x.to_device(device).unwrap())
}

#[test]
fn a_packed_step_has_the_loss_and_the_gradient_of_a_padded_one() -> Result<()> {
    let corpus = records(6)?;
    let mut config = BatchConfig::new(3, CONTEXT);
    config.accumulate = 2;
    config.val_fraction = 0.0;
    let batches = Batches::new(corpus.clone(), config)?;
    on_each_device(|device| {
        for config in [
            Config::Gpt(GptConfig::new(corpus.vocabulary(), CONTEXT, 1, 2, 16)),
            Config::Llama(LlamaConfig::new(corpus.vocabulary(), CONTEXT, 1, 2, 16)),
        ] {
            seed(1);
            let model = config.create(device)?;
            let weight = &model.parameters()[0];
            for (padded, packed) in batches.step(0)?.iter().zip(batches.packed_step(0, device)?) {
                let loss = CrossEntropy::new();
                let want = Batches::loss(&*model, loss, &moved(padded, device))?;
                let got = Batches::packed_loss(&*model, loss, &moved(&packed, device))?;
                assert_relative_eq!(got.item()?, want.item()?, max_relative = 1e-5);
                let [got, want] = [got, want].map(|loss| gradient(&loss, &weight.value()));
                assert_abs_diff_eq!(got[..], want[..], epsilon = 1e-5);
            }
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn nine_tenths_of_every_packed_row_are_real_and_the_largest_shape_is_known() -> Result<()> {
    let batches = Batches::new(records(50)?, BatchConfig::new(7, CONTEXT))?;
    // The lengths depend only on the kind of device, so this needs no GPU.
    for device in [Device::Cpu, Device::Cuda(0)] {
        let mut longest = 0;
        for step in 0..40 {
            let [ids, ..] = &batches.packed_step(step, device)?[0];
            let length = ids.len() as u64;
            assert_eq!(length, batches.tokens_in(step) + batches.padding_in(step, device));
            assert!(10 * batches.tokens_in(step) >= 9 * length);
            longest = longest.max(ids.len());
        }
        assert_eq!(batches.largest_shape(7, 40, device), [1, longest]);
    }
    Ok(())
}

#[test]
fn steps_of_several_shapes_each_get_a_graph_and_keep_their_bits() -> Result<()> {
    let corpus = records(6)?;
    let mut config = BatchConfig::new(2, CONTEXT);
    config.is_sequential = true;
    config.val_fraction = 0.0;
    let batches = Batches::new(corpus.clone(), config)?;
    on_each_device(|device| {
        let run = |graphs| {
            seed(2);
            let mut config = Config::Gpt(GptConfig::new(corpus.vocabulary(), CONTEXT, 1, 2, 8));
            config.set_dropout(0.2);
            let model = config.create(device)?;
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(Precision::BF16);
            let calls = AtomicUsize::new(0);
            let loss = |batch: &PackedBatch| {
                calls.fetch_add(1, Relaxed);
                Batches::packed_loss(&*model, CrossEntropy::new(), batch)
            };
            let mut captured = Captured::new(loss).graphs(graphs);
            let mut losses = Vec::new();
            for step in 0..12 {
                losses
                    .push(captured.step(&mut optimizer, &batches.packed_step(step, device)?)?.loss);
            }
            Ok::<_, halfstep::Error>((losses, calls.load(Relaxed)))
        };
        let (losses, calls) = run(3)?;
        assert_eq!(losses, run(0)?.0);
        // An epoch has three shapes. Each runs plainly once, and is recorded in the second epoch.
        assert_eq!(calls, if device == Device::Cpu { 12 } else { 6 });
        Ok(())
    });
    Ok(())
}
