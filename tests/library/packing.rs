//! Sliding windows and packed sequences, in attention and in the language models.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halfstep::memory::Savings;
use halfstep::models::{Config, LanguageModel};
use halfstep::ops::{Attention, KvCache, Paged, cat};
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{Precision, autocast, no_grad, ops, record_launches, seed};
use serde_json::json;

use super::attention::both_passes;
use super::families::read;
use super::padding::gradients;
use super::published::{Parallel, configs, greedy, lively, prompt, uncached};
use super::*;

/// Returns one row of positions, for sequences of these lengths.
fn positions(lengths: &[usize], device: Device) -> Tensor {
    let all = Vec::from_iter(lengths.iter().flat_map(|&length| 0..length as i64));
    ids(&all, &[1, all.len()], device)
}

/// Returns the tokens that each sequence of these lengths takes in its row.
fn spans(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, length| {
        *end += length;
        Some(*end - length..*end)
    })
}

/// Returns random queries, keys, values and a gradient of the output, for one head.
fn inputs(length: usize, size: usize, dtype: DType, device: Device) -> [Tensor; 4] {
    seed(1);
    [(); 4].map(|()| Tensor::randn(&[1, 1, length, size], device).unwrap().to_dtype(dtype).unwrap())
}

/// A product that a kernel does not skip carries NaN into its result, even with a weight of 0.
#[test]
fn neither_pass_multiplies_the_tiles_that_a_window_or_packing_hides() {
    on_each_device(|device| {
        let token = Tensor::arange(0..640, device)?.unsqueeze(1)?;
        let is_far = token.lt(128)?.maximum(token.ge(512)?)?;
        let packed = positions(&[100, 130, 70, 90, 250], device);
        for dtype in [DType::F32, DType::F16] {
            let clean = inputs(640, 8, dtype, device);
            let poisoned = clean.each_ref().map(|x| is_far.if_else(f64::NAN, x).unwrap());
            let middle = |attention: &Attention, inputs| -> Result<_> {
                Ok(values(&cat(&both_passes(attention, inputs)?, 0)?.narrow(2, 256, 128)?))
            };
            for attention in [Attention::new().window(20), Attention::new().packed(&packed)] {
                assert!(middle(&attention, &poisoned)? == middle(&attention, &clean)?, "{dtype}");
            }
        }
        // A mask hides the same scores as the window but skips none, so the poison reaches the middle.
        let [q, k, v, _] = inputs(640, 8, DType::F16, device);
        let masked = Attention::new().causal().mask(&(&token - token.t()?)?.lt(20)?);
        let out = masked.apply(&q, &k, &is_far.if_else(f64::NAN, v)?)?;
        assert!(values(&out.narrow(2, 256, 128)?).iter().all(|x| x.is_nan()));
        Ok(())
    });
}

#[test]
fn a_profile_counts_the_sum_of_the_sequences_and_a_window_in_proportion_to_its_length() {
    on_each_device(|device| {
        let flops = |attention: Attention, length| -> Result<usize> {
            let inputs = inputs(length, 8, DType::F16, device);
            let (_, launches) = record_launches(|| both_passes(&attention, &inputs))?;
            Ok(launches.iter().filter(|x| x.name.starts_with("attention")).map(|x| x.flops).sum())
        };
        let lengths = [40, 3, 21];
        let apart = lengths.map(|length| flops(Attention::new().causal(), length).unwrap());
        let packed = Attention::new().packed(&positions(&lengths, device));
        assert_eq!(flops(packed, 64)?, apart.iter().sum::<usize>());
        // Each further token has 10 scores, each of which is in seven products over a head of 8.
        let window = |length| flops(Attention::new().window(10), length);
        assert_eq!(window(64)? - window(40)?, 24 * 10 * 7 * 2 * 8);
        assert_eq!(window(3)?, apart[1]);
        Ok(())
    });
}

#[test]
fn on_the_cpu_a_packed_sequence_gets_the_very_bits_that_it_gets_alone() -> Result<()> {
    let lengths = [5, 70, 1, 33];
    let all = inputs(109, 12, DType::F32, Device::Cpu);
    let attention = Attention::new().window(40);
    let packed = both_passes(&attention.clone().packed(&positions(&lengths, Device::Cpu)), &all)?;
    for span in spans(&lengths) {
        let own = |x: &Tensor| x.narrow(2, span.start, span.len()).unwrap();
        for (got, want) in packed.iter().zip(both_passes(&attention, &all.each_ref().map(own))?) {
            assert_eq!(values(&own(got)), values(&want));
        }
    }
    Ok(())
}

#[test]
fn a_sequence_starts_wherever_a_position_does_not_follow_the_one_before() {
    on_each_device(|device| {
        let odd = [5, 6, 7, 7, -2, -1, 0, 1, 9, i64::MAX, i64::MIN + 1, 0, 0];
        let x = inputs(odd.len(), 4, DType::F32, device);
        let run = |positions: &Tensor| -> Result<_> {
            Ok(values(&cat(&both_passes(&Attention::new().packed(positions), &x)?, 0)?))
        };
        let usual = positions(&[3, 1, 4, 1, 1, 1, 1, 1], device);
        let want = run(&usual)?;
        assert_eq!(run(&ids(&odd, &[1, odd.len()], device))?, want);
        assert_eq!(run(&usual.to_dtype(DType::U8)?)?, want);
        let strided = cat(&[usual.t()?, usual.t()?], 1)?.t()?.narrow(0, 1, 1)?;
        assert_eq!(run(&strided)?, want);
        Ok(())
    });
}

#[test]
fn empty_rows_and_the_widest_window_are_taken() {
    on_each_device(|device| {
        let empty = inputs(0, 4, DType::F32, device);
        let attention = Attention::new().window(2).packed(&positions(&[], device));
        assert_eq!(both_passes(&attention, &empty)?[0].shape(), [1, 1, 0, 4]);
        let x = inputs(9, 4, DType::F32, device);
        let run = |attention| both_passes(&attention, &x).map(|all| values(&all[1]));
        assert_eq!(run(Attention::new().window(usize::MAX))?, run(Attention::new().causal())?);
        Ok(())
    });
}

#[test]
fn decoding_reads_no_block_before_its_window() {
    on_each_device(|device| {
        // The window of the last token starts in the middle of a run, at the start of a block.
        let [q, k, v, _] =
            inputs(150, 8, DType::F32, device).map(|x| x.reshape(&[150, 1, 8]).unwrap());
        let is_early = Tensor::arange(0..150, device)?.lt(88)?.reshape(&[150, 1, 1])?;
        let last = |k: &Tensor, v: &Tensor, window| {
            let mut cache = KvCache::new([1, 1, 8], DType::F32, device);
            let before = k.shape()[0] - 1;
            let mut prefill = Paged::new([&mut cache], before)?;
            prefill.store(0, &k.narrow(0, 0, before)?, &v.narrow(0, 0, before)?)?;
            let mut pass = Paged::new([&mut cache], 1)?;
            pass.store(0, &k.narrow(0, before, 1)?, &v.narrow(0, before, 1)?)?;
            pass.attend_within(window, 0, &q.narrow(0, 0, 1)?, 0.5).map(|out| values(&out))
        };
        let poisoned = |x: &Tensor| is_early.if_else(f64::NAN, x);
        let alone = last(&k.narrow(0, 88, 62)?, &v.narrow(0, 88, 62)?, None)?;
        assert_near(&last(&poisoned(&k)?, &poisoned(&v)?, Some(62))?, &alone);
        assert!(last(&k, &poisoned(&v)?, Some(63))?.iter().all(|x| x.is_nan()));
        assert_eq!(last(&k, &v, Some(usize::MAX))?, last(&k, &v, None)?);
        assert_refused(last(&k, &v, Some(0)), &["window", "at least 1"]);
        Ok(())
    });
}

/// These make a row that is longer than the context of 24, and that ends in two tokens of padding.
const LENGTHS: [usize; 5] = [7, 24, 3, 1, 1];

/// Returns ids and their targets, for one row of `length` tokens.
fn row(length: usize, device: Device) -> [Tensor; 2] {
    let all = Vec::from_iter(prompt(length + 1).into_iter().map(i64::from));
    [&all[..length], &all[1..]].map(|part| ids(part, &[1, length], device))
}

fn mistral() -> Result<Config> {
    read("mistral", json!({ "sliding_window": 4 }))
}

/// Computes the mean loss of a row's sequences, each by itself.
fn loss_one_by_one(
    model: &dyn LanguageModel,
    [ids, targets]: &[Tensor; 2],
    lengths: &[usize],
) -> Result<Tensor> {
    let total = |span: Range<usize>| {
        let own = |x: &Tensor| x.narrow(1, span.start, span.len());
        model.loss(&own(ids)?, &own(targets)?)? * span.len() as f64
    };
    let totals = spans(lengths).map(total).collect::<Result<Vec<_>>>()?;
    ops::stack(&totals, 0)?.sum(..)? / ids.len() as f64
}

#[test]
fn each_sequence_of_a_packed_row_gets_what_it_would_alone() {
    on_each_device(|device| {
        let positions = positions(&LENGTHS, device);
        let batch @ [ids, targets] = &row(positions.len(), device);
        let [gpt, _, llama] = configs();
        for config in [gpt, llama, mistral()?, Parallel::config()] {
            let model = lively(&config, device)?;
            let stream = model.stream_packed(ids, &positions)?;
            for span in spans(&LENGTHS) {
                let own = |x: &Tensor| x.narrow(1, span.start, span.len());
                assert_near(&values(&own(&stream)?), &values(&model.stream(&own(ids)?)?));
            }
            let packed = || model.loss_packed(ids, &positions, targets);
            let one_by_one = || loss_one_by_one(&*model, batch, &LENGTHS);
            assert_near(&values(&packed()?), &values(&one_by_one()?));
            assert_near(&gradients(&*model, packed)?, &gradients(&*model, one_by_one)?);
        }
        Ok(())
    });
}

#[test]
fn recomputing_a_packed_row_changes_no_bit() {
    on_each_device(|device| {
        let positions = positions(&LENGTHS, device);
        let [ids, targets] = row(positions.len(), device);
        for mut config in [configs()[0].clone(), mistral()?] {
            config.set_dropout(0.1);
            let mut model = lively(&config, device)?;
            let mut run = |savings| -> Result<_> {
                model.set_savings(savings);
                seed(3);
                let loss =
                    || autocast(Precision::FP16, || model.loss_packed(&ids, &positions, &targets));
                let (gradients, launches) = record_launches(|| gradients(&*model, loss))?;
                let searches = launches.iter().filter(|x| x.name == "attention_sequences");
                assert_eq!(searches.count(), 1);
                Ok((gradients, launches.iter().any(|x| x.phase == halfstep::Phase::Recompute)))
            };
            let (plain, _) = run(Savings::NONE)?;
            assert_eq!(run(Savings::RECOMPUTE)?, (plain, true));
        }
        Ok(())
    });
}

#[test]
fn a_captured_step_is_replayed_with_each_rows_own_sequences() {
    on_each_device(|device| {
        let batch @ [ids, targets] = &row(30, device);
        for config in [configs()[0].clone(), mistral()?] {
            let model = lively(&config, device)?;
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.0));
            let calls = AtomicUsize::new(0);
            let mut captured = Captured::new(|[ids, positions, targets]: &[Tensor; 3]| {
                calls.fetch_add(1, Relaxed);
                model.loss_packed(ids, positions, targets)
            });
            let mut step = |lengths| {
                let inputs = [ids.clone(), positions(lengths, device), targets.clone()];
                captured.step(&mut optimizer, &[inputs])
            };
            for lengths in [&[15, 15][..], &[10, 10, 10], &[24, 5, 1], &[2, 20, 8]] {
                let alone = loss_one_by_one(&*model, batch, lengths)?.item()?;
                approx::assert_abs_diff_eq!(step(lengths)?.loss, alone, epsilon = 1e-4);
            }
            assert_eq!(calls.load(Relaxed), if device == Device::Cpu { 4 } else { 2 });
            assert_refused(step(&[25, 5]), &["position 24", "context is 24"]);
        }
        Ok(())
    });
}

#[test]
fn heads_of_128_and_256_train_and_generate_within_a_window() {
    on_each_device(|device| {
        let positions = positions(&[9, 3], device);
        let batch @ [ids, targets] = &row(12, device);
        for size in [128, 256] {
            let keys = json!({ "sliding_window": 4, "head_dim": size, "num_hidden_layers": 1 });
            let model = lively(&read("mistral", keys)?, device)?;
            let want = gradients(&*model, || loss_one_by_one(&*model, batch, &[9, 3]))?;
            let packed = || model.loss_packed(ids, &positions, targets);
            assert_near(&gradients(&*model, packed)?, &want);
            // Rounding to FP16 moves the gradients by a few parts in a thousand of the largest.
            let narrow = gradients(&*model, || autocast(Precision::FP16, packed))?;
            let largest = want.iter().fold(0f32, |most, x| most.max(x.abs()));
            approx::assert_abs_diff_eq!(narrow[..], want[..], epsilon = largest / 100.0);

            let tokens = uncached(&model, &prompt(9), 4)?;
            let generate = || model.generate(&prompt(9), &greedy(4));
            assert_eq!(generate()?, tokens);
            assert_eq!(autocast(Precision::FP16, generate)?, tokens);
        }
        Ok(())
    });
}

#[test]
fn positions_and_windows_that_do_not_fit_are_refused() -> Result<()> {
    let cpu = Device::Cpu;
    let [q, k, v, _] = inputs(6, 4, DType::F32, cpu);
    let good = positions(&[4, 2], cpu);
    let packed = |positions: &Tensor| Attention::new().packed(positions);
    assert_refused(Attention::new().window(0).apply(&q, &k, &v), &["window", "at least 1"]);
    assert_refused(packed(&good.t()?).apply(&q, &k, &v), &["positions of [6, 1]"]);
    assert_refused(packed(&good).apply(&q.narrow(2, 0, 2)?, &k, &v), &["2 queries", "6 keys"]);

    let model = lively(&configs()[2], cpu)?;
    let [tokens, targets] = row(6, cpu);
    for bad in [good.select(0, 0)?, good.to_dtype(DType::F32)?] {
        assert_refused(packed(&bad).apply(&q, &k, &v), &["positions", "integers"]);
        assert_refused(model.stream_packed(&tokens, &bad), &["positions", "integers"]);
    }
    assert_refused(model.stream_packed(&tokens, &(&good - 1)?), &["position -1", "place 0"]);
    assert_refused(model.stream_packed(&tokens, &(&good + 3)?), &["position 6", "row of 6"]);
    assert_refused(model.loss_packed(&tokens, &good, &targets.t()?), &["targets"]);
    let too_long = no_grad(|| model.stream_packed(&row(25, cpu)[0], &positions(&[25], cpu)));
    assert_refused(too_long, &["position 24", "context is 24"]);
    Ok(())
}
