//! Muon. The row `muon` of the table of ops holds its arithmetic against the formulas.

use halfstep::checkpoint::Checkpoints;
use halfstep::lab::Run;
use halfstep::models::{Config, GptConfig};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::optim::{AdamW, Captured, Muon, Optimizer, Schedule};
use halfstep::{Precision, record_launches, seed};
use serde_json::json;

use super::families::read;
use super::*;

/// Takes a step in which the parameters have these gradients.
fn step_with(optimizer: &mut Optimizer, pairs: &[(Parameter, Tensor)]) -> Result<()> {
    let mut terms = pairs.iter().map(|(w, gradient)| (w.value() * gradient)?.sum(..));
    let first = terms.next().unwrap()?;
    optimizer.backward(&terms.try_fold(first, |sum, term| sum + term?)?)?;
    optimizer.step().map(drop)
}

/// Returns what one step makes of weights that start at zero.
fn first_updates(gradients: &[Tensor]) -> Result<Vec<Vec<f32>>> {
    let pair = |g: &Tensor| Ok((Parameter::new(&(g * 0)?)?, g.clone()));
    let pairs = gradients.iter().map(pair).collect::<Result<Vec<_>>>()?;
    step_with(&mut Optimizer::new(pairs.iter().map(|x| x.0.clone()), Muon::new(1.0)), &pairs)?;
    Ok(pairs.iter().map(|(w, _)| values(&w.value())).collect())
}

#[test]
fn a_matrix_gets_the_same_bits_alone_among_others_and_in_a_stack() {
    on_each_device(|device| {
        seed(1);
        // A GPU would split the sums of such a long matrix if it were free to.
        let stack = Tensor::randn(&[3, 4, 2200], device)?;
        let matrices = (0..3).map(|i| stack.select(0, i)).collect::<Result<Vec<_>>>()?;
        let together = first_updates(&matrices)?;
        assert_eq!(together[1], first_updates(&matrices[1..2])?[0]);
        assert_eq!(together.concat(), first_updates(&[stack])?[0]);
        Ok(())
    });
}

#[test]
fn a_gradient_of_rank_one_stays_of_rank_one_at_any_size() {
    // The only singular value starts at 1, and five iterations take it here.
    let singular = (0..5).fold(1f64, |s, _| 3.4445 * s - 4.775 * s.powi(3) + 2.0315 * s.powi(5));
    on_each_device(|device| {
        seed(2);
        // With over 24 rows, the CPU mirrors a part of its symmetric products.
        let outer = (Tensor::randn(&[40, 1], device)? * Tensor::randn(&[1, 64], device)?)?;
        let want = ((&outer / outer.norm(..)?)? * (-0.2 * 8.0 * singular))?;
        for size in [1e-5, 1e12] {
            let got = tensor(&first_updates(&[(&outer * size)?])?[0], &[40, 64], device);
            // The iterations multiply the rounding errors outside that rank by 3.4445⁵, which is 485.
            // The CPU rounds at each term of a sum of 64 in FP32, and a GPU rounds once to FP16.
            let roundoff =
                if device == Device::Cpu { 64.0 * 2f64.powi(-24) } else { 2f64.powi(-11) };
            let error = ((got - &want)?.norm(..)? / want.norm(..)?)?.item()?;
            assert!(error < 485.0 * roundoff, "{error}");
        }
        Ok(())
    });
}

#[test]
fn the_launches_do_not_grow_with_the_matrices_of_a_shape() {
    on_each_device(|device| {
        let products = |count: usize| {
            let gradients = vec![Tensor::randn(&[8, 8], device)?; count];
            let (_, launches) = record_launches(|| first_updates(&gradients))?;
            Result::<_>::Ok(launches.iter().filter(|launch| launch.name == "matmul").count())
        };
        assert_eq!([products(1)?, products(6)?], [15, 15]);
        Ok(())
    });
}

#[test]
fn a_graph_replays_the_bits_of_plain_steps_with_skipped_ones_among_them() {
    on_each_device(|device| {
        let train = |records: bool| {
            seed(3);
            let model = Config::Gpt(GptConfig::new(11, 4, 1, 2, 8)).create(device)?;
            let (matrices, others) = model.partition_parameters();
            let mut optimizer = Optimizer::new(matrices, Muon::new(0.01))
                .group(others, AdamW::new(0.01))
                .schedule(Schedule::cosine(9))
                .clip_norm(1.0)
                .precision(Precision::FP16);
            // So large a loss overflows until the scale has come down.
            let loss = |[ids]: &[Tensor; 1]| model.loss(ids, ids)? * 20;
            let mut captured = Captured::new(loss).graph(records);
            let mut steps = Vec::new();
            for i in 0..9 {
                let batch = [[ids(&[i, 1, 2, 10 - i], &[1, 4], Device::Cpu)]];
                steps.push(captured.step(&mut optimizer, &batch)?);
            }
            assert_eq!(captured.obstacle(), None);
            assert!(steps[1].skipped && !steps[7].skipped, "{steps:?}");
            Result::<_>::Ok(Vec::from_iter(model.parameters().iter().map(|x| values(&x.value()))))
        };
        assert_eq!(train(true)?, train(false)?);
        Ok(())
    });
}

#[test]
fn each_recipe_follows_fp32_and_keeps_its_bits_when_watched_offloaded_and_resumed() {
    on_each_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let train = |recipe: &str, name: &str, steps: u64| {
            seed(4);
            // The first weight is large enough for its momentum to be packed.
            let model = vec![Linear::new(520, 8, device)?, Linear::new(8, 7, device)?];
            let before = model[0].weight.value();
            let x = Tensor::randn(&[16, 520], device)?;
            let is_plain = name == "plain";
            let matrices = model.iter().map(|layer| layer.weight.clone());
            let mut optimizer = Optimizer::new(matrices, Muon::new(0.02))
                .precision(recipe.parse()?)
                .offload(device != Device::Cpu && !is_plain);
            let mut checkpoints = Checkpoints::open(folder.path().join(recipe).join(name))?;
            let mut run = Run::new("").watch((!is_plain).into());
            for _ in checkpoints.resume(&model, &mut [&mut optimizer])?.unwrap_or(0)..steps {
                run.step(&model, &mut optimizer, |optimizer| {
                    optimizer.backward(&optimizer.autocast(|| model.forward(&x)?.norm(..))?)?;
                    optimizer.step()
                })?;
            }
            checkpoints.save(steps, &model, &mut [&mut optimizer])?;
            assert_eq!(
                optimizer.state_bytes() > optimizer.moment_bytes(),
                recipe.contains("kahan")
            );
            model[0].weight.value() - before
        };
        let exact = train("fp32", "plain", 2)?;
        for recipe in ["bf16-kahan", "bf16-stochastic+moments=bf16", "fp32+moments=8bit"] {
            let plain = train(recipe, "plain", 2)?;
            let cosine =
                ((&plain * &exact)?.sum(..)? / (plain.norm(..)? * exact.norm(..)?)?)?.item()?;
            assert!(cosine > 0.9, "{recipe}: {cosine}");
            train(recipe, "broken", 1)?;
            assert_eq!(values(&train(recipe, "broken", 2)?), values(&plain), "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn muon_gets_the_matrices_of_the_blocks_with_routers_experts_and_adapters() -> Result<()> {
    let counts = |config: &Config| {
        let (matrices, others) = config.create(Device::Cpu)?.partition_parameters();
        let has_rank = |x: &&Parameter, rank| x.value().rank() == rank;
        let count = |all: &[Parameter], rank| all.iter().filter(|x| has_rank(x, rank)).count();
        Result::<_>::Ok([
            count(&matrices, 1),
            count(&matrices, 2),
            count(&matrices, 3),
            count(&others, 2),
        ])
    };
    let mut gpt = Config::Gpt(GptConfig::new(11, 4, 2, 2, 8));
    assert_eq!(counts(&gpt)?, [0, 8, 0, 2]);
    gpt.set_lora(2);
    assert_eq!(counts(&gpt)?, [0, 24, 0, 2]);
    let keys = json!({
        "num_hidden_layers": 1, "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12,
        "tie_word_embeddings": false,
    });
    assert_eq!(counts(&read("qwen3_moe", keys)?)?, [0, 5, 3, 2]);
    Ok(())
}

#[test]
fn a_parameter_that_is_no_matrix_and_a_bad_momentum_are_refused() {
    let check = |shape: &[usize], rule: Muon| {
        Optimizer::new([parameter(&[0.0; 4], shape, Device::Cpu)], rule).check()
    };
    assert_refused(check(&[4], Muon::new(0.1)), &["Muon", "only matrices", "AdamW"]);
    assert_refused(check(&[1, 1, 2, 2], Muon::new(0.1)), &["Muon", "only matrices"]);
    assert_refused(check(&[2, 2], Muon::new(0.1).momentum(1.0)), &["momentum", "below 1"]);
}
