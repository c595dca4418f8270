use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use halfstep::checkpoint::Checkpoints;
use halfstep::data::{Prefetch, loading};
use halfstep::lab::Fault;
use halfstep::nn::{Layer, Linear, Module};
use halfstep::optim::{AdamW, Optimizer, Rule};
use halfstep::{Error, Precision, memory, offload, recompute, seed};

use super::watcher::{quiet, step};
use super::*;

#[test]
fn two_optimizers_a_custom_rule_and_changes_on_the_way_all_resume() {
    on_each_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let train = |folder: &std::path::Path, until: u64| {
            seed(1);
            let model = [Linear::new(3, 3, device)?, Linear::new(3, 3, device)?];
            let averaged = Rule::custom(0.1, |update| {
                let mean = update
                    .state
                    .pop()
                    .map_or_else(|| Ok(update.grad.clone()), |old| (old + update.grad)? / 2)?;
                update.state.push(mean.clone());
                update.weight - (mean * update.lr)?
            });
            let recipe = "fp8+backward=e5m2-stochastic-scaled+weights=fixed12.8-stochastic-scaled"
                .parse()?;
            let mut first =
                Optimizer::new(model[0].parameters(), AdamW::new(0.1)).precision(recipe);
            let mut second = Optimizer::new(model[1].parameters(), averaged);
            let mut checkpoints = Checkpoints::open(folder)?;
            let mut losses = Vec::<f64>::new();
            let done = checkpoints.resume(&model, &mut [&mut first, &mut second, &mut losses])?;
            for number in done.unwrap_or(0) + 1..=until {
                if number == 2 {
                    first.set_lr(0, 0.01)?;
                    model.freeze("1.bias")?;
                }
                for optimizer in [&mut first, &mut second] {
                    let x = Tensor::randn(&[4, 3], device)?;
                    optimizer.backward(&optimizer.autocast(|| {
                        model[1].forward(&model[0].forward(&x)?.dropout(0.2)?)?.norm(..)
                    })?)?;
                    losses.push(optimizer.step()?.loss);
                }
                checkpoints.save(number, &model, &mut [&mut first, &mut second, &mut losses])?;
            }
            checkpoints.wait()?;
            Ok::<_, Error>((
                losses,
                model.parameters().iter().map(|x| values(&x.value())).collect::<Vec<_>>(),
            ))
        };
        train(&folder.path().join("parts"), 3)?;
        assert_eq!(
            train(&folder.path().join("parts"), 6)?,
            train(&folder.path().join("whole"), 6)?
        );
        Ok(())
    });
}

#[test]
fn what_could_not_be_resumed_is_refused() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let layer = |width| Linear::new(width, 1, Device::Cpu);
    let model = layer(2)?;
    let mut checkpoints = Checkpoints::open(&folder)?;
    let adam = |model: &Linear| Optimizer::new(model.parameters(), AdamW::new(0.1));
    assert_refused(Checkpoints::open(&folder), &["another process"]);
    assert_refused(checkpoints.save(1, &model, &mut [&mut { f64::INFINITY }]), &["infinity"]);
    assert_refused(
        checkpoints.save(1, &model, &mut [&mut adam(&layer(2)?)]),
        &["not in the model"],
    );
    let mut optimizer = adam(&model);
    optimizer.backward(&model.weight.value().sum(..)?)?;
    assert_refused(checkpoints.save(1, &model, &mut [&mut optimizer]), &["between steps"]);
    optimizer.step()?;
    checkpoints.save(1, &model, &mut [&mut optimizer])?;
    drop(checkpoints);

    let other = layer(2)?;
    let wider = layer(3)?;
    let mut checkpoints = Checkpoints::open(&folder)?;
    let before = values(&other.weight.value());
    assert_refused(checkpoints.save(2, &other, &mut []), &["earlier run"]);
    assert_refused(
        checkpoints.resume(&wider, &mut [&mut adam(&wider)]),
        &["weight was [1, 2], and is now [1, 3]"],
    );
    assert_refused(
        checkpoints.resume(&other, &mut []),
        &["the number of parts was 1, and is now 0"],
    );
    assert_refused(checkpoints.resume(&other, &mut [&mut 0u8]), &["not of the kind"]);
    assert_refused(
        checkpoints.resume(&other, &mut [&mut adam(&other).precision(Precision::BF16)]),
        &["fp32", "bf16"],
    );
    assert_eq!(values(&other.weight.value()), before);
    Ok(())
}

#[test]
fn every_flipped_bit_of_a_checkpoint_is_caught() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = parameter(&[1.0], &[1], Device::Cpu);
    let mut checkpoints = Checkpoints::open(&folder)?;
    checkpoints.save(1, &model, &mut [&mut 7]).and_then(|()| checkpoints.wait())?;
    let whole = folder.path().join("checkpoints/step-00000001");
    let aside = folder.path().join("damaged/step-00000001-1");
    for file in ["state.json", "tensors.safetensors"].map(|name| whole.join(name)) {
        let bytes = std::fs::read(&file).unwrap();
        // One bit of each byte is flipped in turn.
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            std::fs::write(&file, flipped).unwrap();
            assert_eq!(checkpoints.resume(&model, &mut [&mut 0])?, None, "byte {at} of {file:?}");
            std::fs::rename(&aside, &whole).unwrap();
        }
        std::fs::write(&file, bytes).unwrap();
    }
    assert_eq!(checkpoints.resume(&model, &mut [&mut 0])?, Some(1));
    Ok(())
}

#[test]
fn prefetched_batches_come_in_order_whatever_the_threads_and_the_start() {
    on_each_device(|device| {
        let all = |from, threads| {
            seed(1);
            let load = |number: u64| {
                std::thread::sleep(Duration::from_millis(number * 7 % 3));
                Ok((
                    Tensor::randn(&[2, 3], Device::Cpu)?.t()?,
                    Tensor::arange(0..number as i64, Device::Cpu)?,
                ))
            };
            let read = |(x, ids): (Tensor, Tensor)| (x.device(), values(&x), values(&ids));
            Prefetch::numbered(from..9, threads, device, load)?
                .map(|batch| batch.map(read))
                .collect::<Result<Vec<_>>>()
        };
        let whole = all(0, 1)?;
        assert!(
            whole.iter().enumerate().all(|(i, x)| x.0 == device && x.2.len() == i)
                && whole[0].1 != whole[1].1
        );
        assert_eq!((whole.len(), all(0, 4)?, &all(5, 3)?[..]), (9, whole.clone(), &whole[5..]));
        Ok(())
    });
}

#[test]
fn a_loader_runs_ahead_but_not_far_and_its_errors_and_panics_arrive() {
    let made = Arc::new(AtomicU64::new(0));
    let count = made.clone();
    let loader = (0..).map(move |i| {
        count.fetch_add(1, Relaxed);
        assert!(i < 4, "the loader's own");
        Tensor::from_slice(&[1f32], &[if i == 1 { 2 } else { 1 }], Device::Cpu)
    });
    let mut batches = Prefetch::new(loader, Device::Cpu).unwrap();
    while made.load(Relaxed) < 2 {
        std::thread::yield_now();
    }
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(made.load(Relaxed), 2);
    assert_eq!(
        batches.by_ref().take(4).map(|x| x.is_ok()).collect::<Vec<_>>(),
        [true, false, true, true]
    );
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| batches.next())).is_err());
}

#[test]
fn a_run_that_waits_for_data_says_so() -> Result<()> {
    let w = parameter(&[1.0], &[1], Device::Cpu);
    let mut run = quiet(0);
    let mut optimizer = Optimizer::new([w.clone()], AdamW::new(0.0));
    for _ in 0..10 {
        loading(|| std::thread::sleep(Duration::from_millis(310)));
        step(&mut run, &w, &mut optimizer, || w.value().sum(..))?;
    }
    let outcome = run.finish()?;
    assert!(
        outcome.findings[0].fault == Fault::DataWait
            && outcome.curve("data_ms").iter().all(|x| x.1 >= 310.0)
    );
    Ok(())
}

#[test]
fn offloading_nests_with_recomputation_and_changes_no_gradient() {
    on_each_device(|device| {
        let layer = Linear::new(5, 5, device)?;
        let x = Tensor::randn(&[6, 5], device)?.tracked()?;
        let gradients = |away: bool| {
            let scope =
                |body: &dyn Fn() -> Result<Tensor>| if away { offload(body) } else { body() };
            let mut y = x.clone();
            for _ in 0..4 {
                let input = y.clone();
                let layer = layer.clone();
                y = scope(&|| {
                    let layer = layer.clone();
                    let inner = scope(&|| input.t()?.tanh()?.t())?;
                    recompute(&(&inner * &inner)?, move |x| layer.forward(x)?.gelu())? * &input
                })?;
            }
            Ok::<_, Error>(
                y.sum(..)?
                    .gradients(&[&x, &layer.weight.value()])?
                    .iter()
                    .map(values)
                    .collect::<Vec<_>>(),
            )
        };
        match device {
            Device::Cpu => assert_refused(gradients(true), &["nothing to offload"]),
            _ => assert_eq!(gradients(true)?, gradients(false)?),
        }
        Ok(())
    });
}

#[test]
fn a_dry_run_counts_what_no_machine_has_and_touches_nothing_real() {
    on_each_device(|device| {
        let needs = memory::needs(device, || {
            let all =
                (0..512).map(|_| Tensor::randn(&[1 << 30], device)).collect::<Result<Vec<_>>>()?;
            all[0].sum(..)?.item().map(drop)
        })?;
        assert!((2 << 40..(2 << 40) + (1 << 30)).contains(&needs.reserved), "{needs}");
        let real = tensor(&[1.0], &[1], device);
        let mut escaped = None;
        assert_refused(memory::needs(device, || real.exp().map(drop)), &["dry run"]);
        memory::needs(device, || {
            Tensor::ones(&[1], DType::F32, device).map(|x| escaped = Some(x))
        })?;
        assert_refused(escaped.clone().unwrap().exp(), &["dry run"]);
        assert_refused(escaped.unwrap().to_vec::<f32>(), &["dry run"]);
        Ok(())
    });
}
