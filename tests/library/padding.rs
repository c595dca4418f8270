//! Padded batches in the language models.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halfstep::memory::Savings;
use halfstep::models::{Config, LanguageModel};
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{Precision, autocast, ops};

use super::published::{Parallel, configs, lively};
use super::*;

const LENGTH: usize = 7;
/// The places of each row's real tokens: none are padded, the left is, the right is, and both sides
/// and the middle are.
const PLACES: [&[i64]; 4] = [&[0, 1, 2, 3, 4, 5, 6], &[4, 5, 6], &[0, 1], &[1, 2, 4, 5]];

/// Returns ids, their mask and their targets. The padding holds ordinary ids, which must not matter.
fn batch(device: Device) -> [Tensor; 3] {
    let table = |value: &dyn Fn(usize, i64) -> i64| {
        let places = 0..PLACES.len() * LENGTH;
        let all: Vec<_> = places.map(|i| value(i / LENGTH, (i % LENGTH) as i64)).collect();
        ids(&all, &[PLACES.len(), LENGTH], device)
    };
    [
        table(&|row, i| (5 * row as i64 + i * i) % 37),
        table(&|row, i| PLACES[row].contains(&i).into()),
        table(&|row, i| (11 * row as i64 + 3 * i) % 37),
    ]
}

/// Returns the real tokens of one row of `x`, as a batch of one.
fn real(x: &Tensor, row: usize) -> Result<Tensor> {
    x.narrow(0, row, 1)?.index_select(1, &ids(PLACES[row], &[PLACES[row].len()], x.device()))
}

pub fn gradients(model: &dyn LanguageModel, loss: impl Fn() -> Result<Tensor>) -> Result<Vec<f32>> {
    let weights: Vec<_> = model.parameters().iter().map(Parameter::value).collect();
    Ok(loss()?.gradients(&Vec::from_iter(&weights))?.iter().flat_map(values).collect())
}

fn all_configs() -> impl Iterator<Item = Config> {
    configs().into_iter().chain([Parallel::config()])
}

#[test]
fn each_sequence_of_a_padded_batch_gets_what_it_would_alone() {
    on_each_device(|device| {
        let [ids, mask, targets] = batch(device);
        for config in all_configs() {
            let model = lively(&config, device)?;
            let stream = model.stream_padded(&ids, &mask)?;
            let logits = model.forward_padded(&ids, &mask.to_dtype(DType::U8)?)?;
            assert!(values(&logits).iter().all(|x| x.is_finite()));
            for row in 0..PLACES.len() {
                let alone = real(&ids, row)?;
                assert_near(&values(&real(&stream, row)?), &values(&model.stream(&alone)?));
                assert_near(&values(&real(&logits, row)?), &values(&model.forward(&alone)?));
            }
            let padded = || model.loss_padded(&ids, &mask, &targets);
            let one_by_one = || {
                let total = |row| {
                    model.loss(&real(&ids, row)?, &real(&targets, row)?)? * PLACES[row].len() as f64
                };
                let totals = (0..PLACES.len()).map(total).collect::<Result<Vec<_>>>()?;
                ops::stack(&totals, 0)?.sum(..)? / PLACES.concat().len() as f64
            };
            assert_near(&values(&padded()?), &values(&one_by_one()?));
            assert_near(&gradients(&*model, padded)?, &gradients(&*model, one_by_one)?);
        }
        Ok(())
    });
}

#[test]
fn recomputing_a_padded_batch_changes_no_bit() {
    on_each_device(|device| {
        let [ids, mask, targets] = batch(device);
        for mut config in configs() {
            config.set_dropout(0.1);
            let mut model = lively(&config, device)?;
            let mut run = |savings| -> Result<_> {
                model.set_savings(savings);
                halfstep::seed(3);
                let loss =
                    || autocast(Precision::FP16, || model.loss_padded(&ids, &mask, &targets));
                let (gradients, launches) = halfstep::record_launches(|| gradients(&*model, loss))?;
                Ok((gradients, launches.iter().any(|x| x.phase == halfstep::Phase::Recompute)))
            };
            let (plain, _) = run(Savings::NONE)?;
            assert_eq!(run(Savings::RECOMPUTE)?, (plain, true));
        }
        Ok(())
    });
}

#[test]
fn a_captured_step_is_replayed_with_each_batchs_own_padding() {
    on_each_device(|device| {
        let [ids, mask, targets] = batch(device);
        for config in [&configs()[0], &configs()[2]] {
            let model = lively(config, device)?;
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.0));
            let calls = AtomicUsize::new(0);
            let mut captured = Captured::new(|[ids, mask, targets]: &[Tensor; 3]| {
                calls.fetch_add(1, Relaxed);
                model.loss_padded(ids, mask, targets)
            });
            for row in 0..PLACES.len() {
                let batch = [&ids, &mask, &targets].map(|x| x.narrow(0, row, 1).unwrap());
                let step = captured.step(&mut optimizer, &[batch])?;
                let alone = model.loss(&real(&ids, row)?, &real(&targets, row)?)?;
                approx::assert_abs_diff_eq!(step.loss, alone.item()?, epsilon = 1e-4);
            }
            assert_eq!(calls.load(Relaxed), if device == Device::Cpu { 4 } else { 2 });
        }
        Ok(())
    });
}

#[test]
fn a_mask_that_does_not_fit_the_ids_is_refused() -> Result<()> {
    let [ids, mask, targets] = batch(Device::Cpu);
    let model = lively(&configs()[0], Device::Cpu)?;
    for bad in [mask.t()?, mask.select(0, 0)?, mask.to_dtype(DType::F32)?] {
        assert_refused(model.forward_padded(&ids, &bad), &["padding mask", "[4, 7]"]);
    }
    assert_refused(model.loss_padded(&ids, &mask, &targets.select(0, 0)?), &["targets"]);
    assert_refused(model.loss_padded(&ids, &mask, &(targets + 30)?), &["37"]);
    Ok(())
}
