//! Moments that are packed into 8 and 4 bits. `halfstep check` has their arithmetic.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halfstep::checkpoint::Checkpoints;
use halfstep::optim::{AdamW, Captured, Optimizer, Rule, Sgd};
use halfstep::{LossScale, Precision, memory, seed};

use super::watcher::quiet;
use super::*;

/// The first is two chunks with a ragged block, and the second is too small to pack.
const SHAPES: [[usize; 2]; 3] = [[67, 127], [5, 7], [65, 65]];

pub fn weights(device: Device) -> Result<Vec<Parameter>> {
    SHAPES.iter().map(|shape| Parameter::new(&Tensor::randn(shape, device)?)).collect()
}

/// AdamW updates the first two weights, and SGD the last.
pub fn optimizer(model: &[Parameter], recipe: &str) -> Result<Optimizer> {
    let optimizer = Optimizer::new(model[..2].to_vec(), AdamW::new(0.01))
        .group(model[2..].to_vec(), Sgd::new(0.01).momentum(0.9).weight_decay(0.1));
    Ok(optimizer.precision(recipe.parse()?).loss_scale(LossScale::Static(8.0)))
}

/// Returns the gradient of a step, whose magnitudes span several powers of ten.
pub fn slopes(step: u64, device: Device) -> Result<Tensor> {
    let slope = |i: u64| (i as f32 * (step as f32 + 0.7)).sin().powi(5);
    Tensor::from_slice(&Vec::from_iter((0..67 * 127).map(slope)), &[67 * 127], device)
}

/// Returns a loss whose gradient for each weight is the start of `slopes`.
pub fn loss(model: &[Parameter], slopes: &Tensor) -> Result<Tensor> {
    let term = |weight: &Parameter| {
        let weight = weight.value().flatten(0)?.to_dtype(DType::F32)?;
        (slopes.narrow(0, 0, weight.len())? * weight)?.sum(..)
    };
    model[1..].iter().try_fold(term(&model[0])?, |sum, weight| sum + term(weight)?)
}

/// Returns the name and the bytes of each tensor of a checkpoint.
pub fn saved(folder: &Path, step: u64) -> Vec<(String, Vec<u8>)> {
    let file = folder.join(format!("checkpoints/step-{step:08}/tensors.safetensors"));
    let bytes = std::fs::read(file).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut all = Vec::from_iter(tensors.iter().map(|(name, x)| (name.into(), x.data().into())));
    all.sort();
    all
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    Resumed,
    Graph,
    Offloaded,
    Watched,
}

/// Trains for five steps, of which the fourth is skipped, and returns the last checkpoint.
fn train(recipe: &str, way: Way, device: Device) -> Result<Vec<(String, Vec<u8>)>> {
    let folder = tempfile::tempdir().unwrap();
    let ends: &[u64] = if matches!(way, Way::Resumed | Way::Offloaded) { &[2, 5] } else { &[5] };
    for &end in ends {
        seed(1);
        let model = weights(device)?;
        let mut optimizer = optimizer(&model, recipe)?.offload(way == Way::Offloaded);
        let mut checkpoints = Checkpoints::open(folder.path())?;
        let mut run = quiet(1);
        let calls = AtomicUsize::new(0);
        let mut captured = Captured::new(|[slopes]| {
            calls.fetch_add(1, Relaxed);
            loss(&model, slopes)
        })
        .graph(way == Way::Graph);
        for step in checkpoints.resume(&model, &mut [&mut optimizer])?.unwrap_or(0)..end {
            let size = if step == 3 { f64::INFINITY } else { 1.0 };
            let batch = [[(slopes(step, Device::Cpu)? * size)?]];
            let done = if way == Way::Watched {
                run.step(&model, &mut optimizer, |optimizer| captured.step(optimizer, &batch))?
            } else {
                captured.step(&mut optimizer, &batch)?
            };
            assert_eq!(done.skipped, step == 3);
        }
        if way == Way::Graph {
            assert_eq!((captured.obstacle(), calls.load(Relaxed)), (None, 2), "{recipe}");
        }
        checkpoints.save_now(end, &model, &mut [&mut optimizer])?;
    }
    Ok(saved(folder.path(), 5))
}

#[test]
fn resuming_graphs_offloading_and_watching_change_no_bit() {
    on_each_device(|device| {
        let recipes = [
            "fp32+moments=8bit",
            "fp16+weights=fp16-kahan+moments=4bit",
            "fp32+weights=bf16-stochastic+moments=8bit",
            "fp32+weights=e5m6-scaled+moments=4bit",
        ];
        for recipe in recipes {
            let plain = train(recipe, Way::Plain, device)?;
            let mut ways = vec![Way::Resumed, Way::Watched];
            if device != Device::Cpu {
                ways.push(Way::Offloaded);
                // The host rounds scaled weights, which rules out a graph.
                ways.extend((!recipe.contains("scaled")).then_some(Way::Graph));
            }
            for way in ways {
                assert!(train(recipe, way, device)? == plain, "{recipe}, {way:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn every_device_stores_the_same_codes_and_leaves_small_tensors_alone() {
    on_each_device(|device| {
        let in_fp32 = train("fp32", Way::Plain, device)?;
        for (recipe, record, block) in
            [("fp32+moments=8bit", 260, 256), ("fp32+moments=4bit", 68, 128)]
        {
            let on_cpu = train(recipe, Way::Plain, Device::Cpu)?;
            let own = train(recipe, Way::Plain, device)?;
            // The three weights come first, and then their states.
            assert_eq!(own[3].1.len(), (67usize * 127).div_ceil(block) * 2 * record);
            assert_eq!(own[5].1.len(), (65usize * 65).div_ceil(block) * record);
            assert!(own[3] == on_cpu[3] && own[5] == on_cpu[5], "{recipe}");
            assert!(own[1] == in_fp32[1] && own[4] == in_fp32[4], "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn packed_moments_take_their_bytes_and_no_more() {
    const LEN: usize = 1 << 20;
    on_each_device(|device| {
        let needs = |recipe: &str, keeps: bool, bytes: usize| {
            memory::needs(device, || {
                let w = Parameter::new(&Tensor::zeros(&[LEN], DType::F32, device)?)?;
                let mut optimizer = Optimizer::new([w.clone()], AdamW::new(0.1))
                    .precision(recipe.parse()?)
                    .keep_fp32(keeps.then(|| w.clone()));
                assert_eq!(optimizer.moment_bytes(), bytes);
                for _ in 0..2 {
                    optimizer.backward(&w.value().sum(..)?)?;
                    optimizer.step()?;
                }
                assert_eq!((optimizer.state_bytes(), device.memory()?.optimizer), (bytes, bytes));
                Ok(())
            })
        };
        let in_fp32 = needs("fp32+moments=8bit", true, 8 * LEN)?;
        for (recipe, bytes) in [
            ("fp32+moments=8bit", 2 * (LEN + LEN / 64)),
            ("fp32+moments=4bit", 2 * (LEN / 2 + LEN / 32)),
        ] {
            assert_eq!(needs(recipe, false, bytes)?.peak, in_fp32.peak - 8 * LEN + bytes);
        }
        Ok(())
    });
}

#[test]
fn the_watcher_counts_what_packing_flushes() {
    on_each_device(|device| {
        let model = vec![Parameter::new(&Tensor::zeros(&[4100], DType::F32, device)?)?];
        let mut optimizer = Optimizer::new(model.clone(), AdamW::new(0.1).betas(0.5, 0.75))
            .precision("fp32+moments=4bit".parse()?);
        let slopes = tensor(&[-8.0, 0.0, 1e-3, 2.0, 1.0].repeat(820), &[4100], device);
        let mut run = quiet(1);
        run.step(&model, &mut optimizer, |optimizer| {
            optimizer.backward(&(model[0].value() * &slopes)?.sum(..)?)?;
            optimizer.step()
        })?;
        let moments = run.readings().iter().filter(|x| x.op == "moment");
        assert_eq!(
            Vec::from_iter(moments.map(|x| (&*x.format, x.nonzero, x.underflow, x.largest))),
            [("4bit", 3280, 0.25, 1.0), ("4bit", 3280, 0.0, 1.0)]
        );
        Ok(())
    });
}

#[test]
fn a_custom_rule_and_a_change_of_size_are_refused() -> Result<()> {
    let model = weights(Device::Cpu)?;
    let loss = || loss(&model, &slopes(0, Device::Cpu)?);
    let rule = Rule::custom(0.1, |update| update.weight - update.grad);
    let mut custom = Optimizer::new(model.clone(), rule).precision("fp32+moments=4bit".parse()?);
    assert_refused(custom.backward(&loss()?), &["moments=4bit", "custom rule"]);

    let mut packed = optimizer(&model, "fp32+moments=8bit")?;
    packed.backward(&loss()?)?;
    packed.step()?;
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::open(folder.path())?;
    checkpoints.save_now(1, &model, &mut [&mut packed])?;
    let mut smaller = optimizer(&model, "fp32+moments=4bit")?;
    assert_refused(checkpoints.resume(&model, &mut [&mut smaller]), &["8bit", "4bit"]);
    assert_refused(
        packed.precision(Precision::FP32).backward(&loss()?),
        &["packed in another way"],
    );
    Ok(())
}
