//! Scripts on several ranks. Each test starts itself again under `mpiexec`.

mod muon;
mod sharded;
mod storing;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use halfstep::checkpoint::Checkpoints;
use halfstep::data::Dataset;
use halfstep::lab::{Fault, Run};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::optim::{AdamW, Optimizer, Rule, Sgd};
use halfstep::{Phase, Precision, ops, ranks};

use super::*;

/// Runs `body` on `count` ranks, on the CPU and then on simulated GPUs with and without NCCL. It is
/// given a folder that all ranks share.
fn on_ranks(count: usize, name: &str, body: impl Fn(Device, PathBuf) -> Result<()>) {
    if let Ok(device) = std::env::var("RANKS_DEVICE") {
        ranks::join().unwrap();
        assert_eq!(ranks::count(), count);
        return body(device.parse().unwrap(), std::env::current_dir().unwrap()).unwrap();
    }
    on_each_device(|device| {
        let kind = if device == Device::Cpu { "cpu" } else { "cuda" };
        let gpus: &[usize] = if device == Device::Cpu { &[1] } else { &[1, count] };
        for gpus in gpus {
            let folder = tempfile::tempdir().unwrap();
            let mut mpiexec = Command::new("mpiexec");
            mpiexec.args(["-n", &count.to_string()]).arg(std::env::current_exe().unwrap());
            mpiexec
                .args(["--include-ignored", "--exact", &format!("ranks::{name}")])
                .current_dir(&folder);
            let settings = [
                ("RANKS_DEVICE", kind),
                ("HALFSTEP_SIM_GPUS", &gpus.to_string()),
                ("HALFSTEP_TIMEOUT", "100"),
            ];
            let output = mpiexec.envs(settings).output().unwrap();
            let words =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(
                output.status.success() && words.matches("1 passed").count() == count,
                "{kind}, {gpus}: {words}"
            );
        }
        Ok(())
    });
}

#[track_caller]
fn assert_same_on_all(x: &Tensor) {
    let all = ranks::gather(&Vec::from_iter(values(x).into_iter().map(f32::to_bits))).unwrap();
    assert!(all.iter().all(|bits| *bits == all[0]));
}

/// Returns this rank's choice.
fn own<T: Copy>(choices: &[T]) -> T {
    choices[ranks::rank()]
}

#[test]
fn all_skip_when_only_rank_1_overflows() {
    on_ranks(3, "all_skip_when_only_rank_1_overflows", |device, _| {
        for shards in [false, true] {
            let model = Linear::new(4, 4, device)?;
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1))
                .precision(Precision::FP16)
                .shard(shards);
            let before = values(&model.parameters()[0].value());
            let mut run = Run::new("");
            let mut step = |size: f64| {
                let x = Tensor::full(size, &[2, 4], DType::F32, device)?;
                run.step(&model, &mut optimizer, |optimizer| {
                    optimizer.backward(&optimizer.autocast(|| model.forward(&x)?.mean(..))?)?;
                    optimizer.step()
                })
            };
            let first = step(own(&[1.0, 1e5, 1.0]))?;
            assert!(first.skipped && first.loss_scale == 65536.0);
            assert_eq!(values(&model.parameters()[0].value()), before);
            let second = step(own(&[0.1, 0.2, 0.3]))?;
            assert!(!second.skipped && second.loss_scale == 32768.0);
            assert_same_on_all(&model.parameters()[0].value());
            assert!(run.findings()[0].evidence.contains("on rank 1"), "{:?}", run.findings());
        }
        Ok(())
    });
}

#[test]
fn losses_weigh_by_their_counts_though_a_rank_has_none() {
    on_ranks(3, "losses_weigh_by_their_counts_though_a_rank_has_none", |device, _| {
        let labels = [[0, 1, 2], [-1, -1, -1], [2, -1, -1]];
        let rows = [1.0, 2.0, -1.0, 0.5, 0.0, 3.0, 2.0, 2.0, 1.0];
        let loss = |w: &Tensor, rank: usize| {
            ops::cross_entropy(
                &(tensor(&rows, &[3, 3], device) * w)?,
                &ids(&labels[rank], &[3], device),
            )
        };
        let start = tensor(&[0.5, -1.0, 2.0], &[3], device).tracked()?;
        let mean = ((loss(&start, 0)? * 0.75)? + (loss(&start, 2)? * 0.25)?)?;
        let want = mean.item()?;
        let moved = (&start - &mean.gradients(&[&start])?[0])?;
        for shards in [false, true] {
            let w = Parameter::new(&start)?;
            let mut optimizer = Optimizer::new([w.clone()], Sgd::new(1.0)).shard(shards);
            optimizer
                .backward_weighted(&loss(&w.value(), ranks::rank())?, own(&[3.0, 0.0, 1.0]))?;
            assert_near(&[optimizer.step()?.loss as f32], &[want as f32]);
            // In this step, no rank has any target.
            optimizer.backward_weighted(&loss(&w.value(), 1)?, 0.0)?;
            assert_eq!(optimizer.step()?.loss, 0.0);
            assert_near(&values(&w.value()), &values(&moved));
        }
        Ok(())
    });
}

#[test]
fn ranks_may_take_unequal_passes_and_reach_other_parameters() {
    on_ranks(2, "ranks_may_take_unequal_passes_and_reach_other_parameters", |device, _| {
        for shards in [false, true] {
            let [both, second, neither] = [(); 3].map(|()| parameter(&[0.0; 20], &[4, 5], device));
            neither.set(&Tensor::ones(&[4, 5], DType::F32, device)?)?;
            let all = [both.clone(), second.clone(), neither.clone()];
            let mut optimizer = Optimizer::new(all, Sgd::new(1.0).weight_decay(0.5)).shard(shards);
            let mut want = [0.0; 2];
            for passes in [[1, 1], [1, 1], [3, 1], [1, 2], [2, 2], [1, 1]] {
                for pass in 1..=own(&passes) {
                    let reached = if ranks::rank() == 1 {
                        (both.value() + second.value())?
                    } else {
                        both.value()
                    };
                    optimizer.backward(&(reached.sum(..)? * f64::from(pass))?)?;
                }
                optimizer.step()?;
                let [of_0, of_1] =
                    passes.map(|n| (n * (n + 1) / 2) as f32 / (passes[0] + passes[1]) as f32);
                want = [0.5 * want[0] - of_0 - of_1, 0.5 * want[1] - of_1];
                assert_near(&values(&both.value()), &[want[0]; 20]);
                assert_near(&values(&second.value()), &[want[1]; 20]);
            }
            assert_eq!(values(&neither.value()), [1.0; 20]);
        }
        Ok(())
    });
}

#[test]
fn buckets_leave_while_the_last_backward_pass_runs_and_only_then() {
    on_ranks(2, "buckets_leave_while_the_last_backward_pass_runs_and_only_then", |device, _| {
        if device != Device::Cpu {
            return Ok(());
        }
        let layers = [(); 4].map(|()| Linear::new(1500, 1500, device).unwrap());
        let x = Tensor::ones(&[1, 1500], DType::F32, device)?;
        let mut optimizer =
            Optimizer::new(layers.iter().flat_map(Module::parameters), Sgd::new(1e-3)).shard(true);
        let pass = |optimizer: &mut Optimizer| {
            let loss = layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?.sum(..)?;
            halfstep::record_launches(|| optimizer.backward(&loss)).map(|x| x.1)
        };
        (0..2).try_for_each(|_| pass(&mut optimizer).map(drop))?;
        optimizer.step()?;
        let first = pass(&mut optimizer)?;
        let last = pass(&mut optimizer)?;
        // Only a bucket's buffer is filled with zeros. A fill reads nothing, so its bytes are those of
        // its output.
        let is_bucket =
            |x: &halfstep::Launch| x.name == "copy" && x.bytes == 4 * x.flops && x.flops > 1 << 21;
        assert!(!first.iter().any(is_bucket));
        let sent = last.iter().position(is_bucket).unwrap();
        let later =
            last[sent..].iter().filter(|x| x.name == "matmul" && x.phase == Phase::Backward);
        assert!(later.count() >= 4);
        optimizer.step()?;

        assert_same_on_all(&layers[0].parameters()[0].value());
        Ok(())
    });
}

#[test]
fn a_script_needs_only_to_join() {
    on_ranks(3, "a_script_needs_only_to_join", |device, folder| {
        let data = Dataset::new([Tensor::arange(0..14, Device::Cpu)?])?.shuffled(1);
        let batches = data.batches(2).map(|x| x?[0].to_vec::<i64>()).collect::<Result<Vec<_>>>()?;
        let mut seen = ranks::gather(&batches)?.concat().concat();
        assert_eq!((batches.len(), seen.len()), (3, 15));
        seen.sort();
        seen.dedup();
        assert_eq!(seen, Vec::from_iter(0..14));

        assert_same_on_all(&Tensor::randn(&[4], device)?);
        halfstep::seed(ranks::rank() as u64);
        let model = Linear::new(3, 2, device)?;
        halfstep::seed(1);
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1))
            .precision(Precision::BF16_STOCHASTIC);
        assert_same_on_all(&model.parameters()[0].value());
        let masked = Tensor::ones(&[64], DType::F32, device)?.dropout(0.5)?;
        for own in [masked, Tensor::randn(&[4], device)?] {
            let all = ranks::gather(&values(&own))?;
            assert!(all[0] != all[1] && all[1] != all[2]);
        }
        let folder = halfstep::lab::new_folder(folder)?;
        let mut run = Run::new("").in_folder(&folder)?;
        for _ in 0..3 {
            let x = Tensor::randn(&[4, 3], device)?;
            run.step(&model, &mut optimizer, |optimizer| {
                optimizer.backward(&model.forward(&x)?.norm(..)?)?;
                optimizer.step()
            })?;
        }
        assert_same_on_all(&model.parameters()[0].value());
        model.save_weights(folder.join(format!("{}.safetensors", ranks::rank())))?;
        run.finish()?;
        assert_eq!(ranks::sum(1.0)?, 3.0);
        assert!(folder.ends_with("0001") && folder.read_dir().unwrap().count() == 4);
        assert_eq!(
            std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap().lines().count(),
            3
        );
        Ok(())
    });
}

#[test]
fn sharding_changes_no_bit_of_a_recipe_or_of_its_resume() {
    on_ranks(3, "sharding_changes_no_bit_of_a_recipe_or_of_its_resume", |device, folder| {
        let cases: [(_, fn() -> _); 3] = [
            ("fp16+weights=fp16-kahan", || AdamW::new(0.01).weight_decay(0.1).into()),
            ("fp16+moments=bf16", || AdamW::new(0.01).into()),
            ("fp32", || Rule::from(Sgd::new(0.01))),
        ];
        // NCCL adds in another order when it scatters.
        let is_exact = !ranks::carrier(device)?.unwrap().starts_with("NCCL");
        for (recipe, rule) in cases {
            let train = |shards: bool, name: &str, steps: u64| {
                halfstep::seed(1);
                let model = Linear::new(7, 5, device)?;
                let mut optimizer = Optimizer::new(model.parameters(), rule())
                    .precision(recipe.parse()?)
                    .loss_scale(halfstep::LossScale::Static(8.0))
                    .keep_fp32([model.parameters()[1].clone()])
                    .offload(device != Device::Cpu && name == "broken")
                    .shard(shards);
                let mut checkpoints = Checkpoints::open(folder.join(recipe).join(name))?;
                let mut run = Run::new("").watch(1);
                for _ in checkpoints.resume(&model, &mut [&mut optimizer])?.unwrap_or(0)..steps {
                    let x = Tensor::randn(&[4, 7], device)?;
                    run.step(&model, &mut optimizer, |optimizer| {
                        optimizer.backward(&optimizer.autocast(|| model.forward(&x)?.norm(..))?)?;
                        optimizer.step()
                    })?;
                }
                checkpoints.save(steps, &model, &mut [&mut optimizer])?;
                assert_same_on_all(&model.parameters()[0].value());
                let readings = run.readings().iter().map(|x| (x.nonzero, x.update_ratio, x.error));
                Ok::<_, halfstep::Error>((
                    values(&model.parameters()[0].value()),
                    readings.collect::<Vec<_>>(),
                ))
            };
            let plain = train(false, "plain", 4)?;
            let sharded = train(true, "sharded", 4)?;
            approx::assert_abs_diff_eq!(plain.0[..], sharded.0[..], epsilon = 1e-3);
            assert!(plain == sharded || !is_exact, "{recipe}: {plain:?} {sharded:?}");
            train(true, "broken", 2)?;
            assert_eq!(train(true, "broken", 4)?.0, sharded.0, "{recipe}");
            train(true, "changed", 2)?;
            assert!(train(false, "changed", 4)?.0 == plain.0 || !is_exact, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn shards_of_packed_moments_hold_the_blocks_of_the_whole() {
    on_ranks(3, "shards_of_packed_moments_hold_the_blocks_of_the_whole", |device, folder| {
        for recipe in ["fp32+moments=4bit", "fp16+weights=fp16-kahan+moments=8bit"] {
            let train = |shards: bool, name: &str, steps: u64| {
                halfstep::seed(1);
                let model = moments::weights(device)?;
                let mut optimizer = moments::optimizer(&model, recipe)?
                    .offload(device != Device::Cpu && name == "changed")
                    .shard(shards);
                let folder = folder.join(recipe).join(name);
                let mut checkpoints = Checkpoints::open(&folder)?;
                let mut run = Run::new("").watch(1);
                for step in checkpoints.resume(&model, &mut [&mut optimizer])?.unwrap_or(0)..steps {
                    // Only one rank's gradient is not 0, so the order of the sum does not matter.
                    let size = f64::from(step as usize % 3 == ranks::rank());
                    let slopes = (moments::slopes(step, device)? * size)?;
                    run.step(&model, &mut optimizer, |optimizer| {
                        optimizer.backward(&moments::loss(&model, &slopes)?)?;
                        optimizer.step()
                    })?;
                }
                checkpoints.save_now(steps, &model, &mut [&mut optimizer])?;
                ranks::sum(0.0)?;
                let readings = run.readings().iter().filter(|x| x.op == "moment");
                let readings = Vec::from_iter(
                    readings.map(|x| (x.nonzero, x.underflow, x.histogram.counts.clone())),
                );
                Ok::<_, halfstep::Error>((
                    moments::saved(&folder, steps),
                    readings,
                    optimizer.state_bytes(),
                ))
            };
            let plain = train(false, "plain", 3)?;
            let sharded = train(true, "sharded", 3)?;
            assert!(sharded.0 == plain.0 && !plain.1.is_empty(), "{recipe}");
            assert_eq!(sharded.1, plain.1, "{recipe}");
            assert!(sharded.2 < plain.2 * 2 / 5);
            train(true, "changed", 1)?;
            train(false, "changed", 2)?;
            assert!(train(true, "changed", 3)?.0 == plain.0, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn a_run_names_a_straggler_and_notices_equal_batches() {
    on_ranks(3, "a_run_names_a_straggler_and_notices_equal_batches", |device, folder| {
        let model = Linear::new(2, 2, device)?;
        let x = Tensor::ones(&[1, 2], DType::F32, device)?;
        let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.01));
        let mut run = Run::new("").in_folder(&folder)?;
        for _ in 0..12 {
            run.step(&model, &mut optimizer, |optimizer| {
                std::thread::sleep(Duration::from_millis(own(&[0, 0, 150])));
                optimizer.backward(&model.forward(&x)?.norm(..)?)?;
                optimizer.step()
            })?;
        }
        let outcome = run.finish()?;
        if ranks::rank() == 0 {
            assert_eq!(
                Vec::from_iter(outcome.findings.iter().map(|x| x.fault)),
                [Fault::Straggler, Fault::SameBatches]
            );
            assert!(
                std::fs::read_to_string(folder.join("report.html"))
                    .unwrap()
                    .contains("waited for rank 2")
            );
            assert!(outcome.last("wait_ms") > Some(0.0) && outcome.last("comm_ms") > Some(0.0));
        }
        Ok(())
    });
}

#[test]
fn ranks_that_differ_or_end_are_named() {
    on_ranks(2, "ranks_that_differ_or_end_are_named", |device, _| {
        let step = |width: usize, lr: f64, clip: f64| {
            let w = Parameter::new(&Tensor::ones(&[width], DType::F32, device)?)?;
            let mut optimizer = Optimizer::new([w.clone()], Sgd::new(lr)).clip_norm(clip);
            optimizer.backward(&w.value().sum(..)?).and_then(|()| optimizer.step())
        };
        assert_refused(
            step(own(&[2, 3]), 0.1, 1.0),
            &["parameter 0 is f32[2] on rank 0, and f32[3] on rank 1"],
        );
        assert_refused(
            step(2, 0.1, own(&[1.0, 2.0])),
            &["clip norm is 1 on rank 0, and 2 on rank 1"],
        );
        assert_refused(step(2, own(&[0.1, 0.2]), 1.0), &["different learning rates"]);
        if ranks::rank() == 0 {
            assert_refused(step(2, 0.1, 1.0), &["rank 1 has ended"]);
            assert_refused(ranks::sum(1.0), &["rank 1 has ended"]);
        }
        Ok(())
    });
}

#[test]
fn a_sweep_goes_on_after_a_failure_of_all_ranks_and_ends_at_that_of_one() {
    on_ranks(2, "a_sweep_goes_on_after_a_failure_of_all_ranks_and_ends_at_that_of_one", |_, _| {
        let sweep = halfstep::lab::Sweep::new("").set("failing", ["all", "one", "none"]);
        let mut started = 0;
        let outcome = sweep.run(|trial, _| {
            started += 1;
            match (&*trial.settings[0].1, ranks::rank()) {
                ("all", _) | ("one", 1) => Err("the disk is full".to_owned()),
                _ => ranks::sum(1.0).map(drop).map_err(|error| error.to_string()),
            }
        });
        assert_refused(outcome, &[own(&["out of step", "the disk is full"])]);
        assert_eq!(started, 2);
        Ok(())
    });
}

#[test]
fn ranks_that_are_out_of_step_fail_together() {
    on_ranks(2, "ranks_that_are_out_of_step_fail_together", |device, _| {
        let w = parameter(&[1.0], &[1], device);
        let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1));
        optimizer.backward(&w.value())?;
        let outcome =
            if ranks::rank() == 0 { optimizer.step().map(drop) } else { ranks::sum(1.0).map(drop) };
        assert_refused(outcome, &["out of step", "rank 0 is summing gradients"]);
        Ok(())
    });
}
