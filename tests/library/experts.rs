//! Mixtures of experts. tests/peers/experts.py holds their arithmetic against `transformers`.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halfstep::memory::{self, Savings};
use halfstep::models::{Config, ForwardMode, Generator, LanguageModel, Projection, Rope, quantize};
use halfstep::nn::{Module, Visitor};
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{Precision, autocast, no_grad, record_launches};
use serde_json::{Value, json};

use super::families::read;
use super::published::{greedy, lively, prompt, uncached};
use super::*;

type Model = Box<dyn LanguageModel>;

/// Reads the config of a model with one block, of 5 experts unless `keys` say otherwise.
fn mixture(keys: Value) -> Result<Config> {
    let mut all = json!({
        "num_hidden_layers": 1, "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12,
    });
    keys.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
    read("qwen3_moe", all)
}

fn tokens(len: usize, device: Device) -> Tensor {
    ids(&Vec::from_iter(prompt(len).into_iter().map(i64::from)), &[1, len], device)
}

fn logits(model: &Model) -> Result<Tensor> {
    no_grad(|| model.forward(&tokens(20, model.device())))
}

fn step(model: &Model, optimizer: &mut Optimizer, ids: &Tensor) -> Result<()> {
    optimizer.backward(&optimizer.autocast(|| model.loss(ids, ids))?)?;
    optimizer.step().map(drop)
}

#[test]
fn an_expert_without_tokens_has_a_zero_gradient_and_still_decays() {
    on_each_device(|device| {
        let model = lively(&mixture(json!({}))?, device)?;
        let stack = &model.parameters_matching("experts.up_proj")?[0];
        let before = stack.value();
        let token = ids(&[7], &[1, 1], device);
        let gradient = model.loss(&token, &token)?.gradients(&[&before])?.remove(0);
        let is_idle = gradient.abs()?.max([1, 2])?.eq(0)?.to_vec::<u8>()?;
        assert_eq!(is_idle.iter().sum::<u8>(), 2);
        let rule = AdamW::new(0.5).weight_decay(0.2);
        step(&model, &mut Optimizer::new(model.parameters(), rule), &token)?;
        for expert in (0..5).filter(|&expert| is_idle[expert] == 1) {
            let decayed = (before.select(0, expert)? * 0.9)?;
            assert_near(&values(&stack.value().select(0, expert)?), &values(&decayed));
        }
        Ok(())
    });
}

#[test]
fn more_experts_add_no_launches_and_no_arithmetic_of_their_own() {
    on_each_device(|device| {
        let counts = |experts: usize| {
            let model = mixture(json!({ "num_experts": experts }))?.create(device)?;
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
            let ids = tokens(8, device);
            let (_, launches) = record_launches(|| step(&model, &mut optimizer, &ids))?;
            let grouped = launches.iter().filter(|launch| launch.name == "grouped_matmul");
            let flops: usize = grouped.map(|launch| launch.flops).sum();
            assert_eq!(flops, 9 * 2 * (8 * 3) * 16 * 12);
            Result::<_>::Ok(launches.len())
        };
        assert_eq!(counts(4)?, counts(64)?);
        Ok(())
    });
}

#[test]
fn replays_with_new_routes_and_recomputation_give_the_bits_of_plain_steps() {
    on_each_device(|device| {
        let run = |is_captured: bool| {
            let mut model = lively(&mixture(json!({ "norm_topk_prob": true }))?, device)?;
            model.set_savings(if is_captured { Savings::RECOMPUTE } else { Savings::NONE });
            let precision = device.default_precision();
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(precision);
            let calls = AtomicUsize::new(0);
            let mut captured = Captured::new(|[ids]: &[Tensor; 1]| {
                calls.fetch_add(1, Relaxed);
                model.loss(ids, ids)
            });
            for _ in 0..6 {
                let ids = Tensor::randint(0..37, &[1, 5], Device::Cpu)?;
                if is_captured {
                    captured.step(&mut optimizer, &[[ids]])?;
                } else {
                    step(&model, &mut optimizer, &ids.to_device(device)?)?;
                }
            }
            Result::<_>::Ok((values(&logits(&model)?), calls.load(Relaxed)))
        };
        let (trained, calls) = run(true)?;
        assert_eq!(trained, run(false)?.0);
        assert_eq!(calls, if device == Device::Cpu { 6 } else { 2 });
        Ok(())
    });
}

#[test]
fn a_dry_run_counts_the_memory_of_every_expert() -> Result<()> {
    let config = mixture(json!({ "num_experts": 1000, "moe_intermediate_size": 100_000 }))?;
    let needs = memory::needs(Device::Cpu, || {
        let model = config.create(Device::Cpu)?;
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
        step(&model, &mut optimizer, &tokens(8, Device::Cpu))
    })?;
    // A weight, its gradient and its two moments take 16 bytes.
    let share = needs.peak as f64 / (16 * config.parameter_count()) as f64;
    assert!((1.0..1.01).contains(&share), "{share}");
    Ok(())
}

/// A model that shows a function each residual stream from which it computes logits.
struct Showing<F>(Model, F);

impl<F> Module for Showing<F> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl<F: Fn(&Tensor) + Send + Sync> LanguageModel for Showing<F> {
    fn config(&self) -> Config {
        self.0.config()
    }

    fn embedding(&self) -> &Projection {
        self.0.embedding()
    }

    fn head(&self) -> &Projection {
        self.0.head()
    }

    fn projections(&self, block: usize) -> Vec<&Projection> {
        self.0.projections(block)
    }

    fn rope(&self) -> Option<Rope> {
        self.0.rope()
    }

    fn embed(&self, ids: &Tensor, mode: &ForwardMode) -> Result<Tensor> {
        self.0.embed(ids, mode)
    }

    fn run_blocks(&self, indices: Range<usize>, x: Tensor, mode: &ForwardMode) -> Result<Tensor> {
        self.0.run_blocks(indices, x, mode)
    }

    fn final_norm(&self, stream: &Tensor) -> Result<Tensor> {
        (self.1)(stream);
        self.0.final_norm(stream)
    }
}

#[test]
fn no_bit_of_a_prompts_stream_depends_on_the_other_prompts() {
    on_each_device(|device| {
        let seen = Mutex::new(Vec::new());
        let note = |x: &Tensor| seen.lock().unwrap().extend(values(x).chunks(16).map(Vec::from));
        let model = Showing(lively(&mixture(json!({}))?, device)?, note);
        let streams = |lengths: &[usize]| {
            let mut generator = Generator::new(&model, lengths.len());
            lengths
                .iter()
                .try_for_each(|&len| generator.add(&prompt(len), &greedy(3)).map(drop))?;
            while !generator.is_done() {
                generator.step()?;
            }
            Result::<_>::Ok(std::mem::take(&mut *seen.lock().unwrap()))
        };
        let together = streams(&[3, 18, 1, 2, 4, 5, 6])?;
        let alone = [streams(&[18])?, streams(&[5])?].concat();
        assert!(alone.len() == 6 && alone.iter().all(|stream| together.contains(stream)));
        Ok(())
    });
}

#[test]
fn a_gpu_replays_decoding_steps_whichever_experts_they_choose() {
    on_each_device(|device| {
        let passes = AtomicUsize::new(0);
        let count = |_: &Tensor| _ = passes.fetch_add(1, Relaxed);
        let model = Showing(lively(&mixture(json!({}))?, device)?, count);
        assert_eq!(model.generate(&prompt(2), &greedy(10))?, uncached(&model.0, &prompt(2), 10)?);
        assert_eq!(passes.load(Relaxed), if device == Device::Cpu { 10 } else { 3 });
        Ok(())
    });
}

/// Makes a model whose adapters are not zero.
fn adapted(mut config: Config, folder: &std::path::Path, device: Device) -> Result<Model> {
    config.set_lora(3);
    config.set_lora_alpha(5.0);
    let model = config.load(folder, device)?;
    for b in model.parameters_matching("lora_B")? {
        b.set(&(Tensor::randn(b.value().shape(), device)? * 0.2)?)?;
    }
    Ok(model)
}

fn distance(a: &Model, b: &Model) -> Result<f64> {
    let want = logits(b)?;
    ((logits(a)? - &want)?.norm(..)? / want.norm(..)?)?.item()
}

#[test]
fn packed_and_adapted_experts_generate_and_save_what_they_compute() {
    on_each_device(|device| {
        let config = mixture(json!({ "num_hidden_layers": 2, "decoder_sparse_step": 2 }))?;
        let dense = lively(&config, device)?;
        let [folder, saved] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        // One token reaches only three of the five experts.
        for (bits, calibration) in [(8, None), (8, Some(1)), (4, Some(24))] {
            let calibration = calibration.map(|len| tokens(len, device));
            quantize(&*dense, bits, calibration.as_ref(), &folder, |_| ())?;
            let packed = Config::read(&folder)?.load(&folder, device)?;
            packed.save(&saved)?;
            let unpacked = Config::read(&saved)?.load(&saved, device)?;
            assert!(distance(&packed, &unpacked)? < 1e-5);
            let errors = |path| -> Result<_> {
                let [got, want] = [&unpacked, &dense].map(|x| x.parameters_matching(path).unwrap());
                let want = want[0].value().flatten(1)?;
                let error = (got[0].value().flatten(1)? - &want)?;
                (error.norm(1)? / want.norm(1)?)?.to_vec::<f64>()
            };
            assert_eq!(errors("mlp.gate.weight")?, [0.0; 5]);
            // A group's peak is at most about 2.4 standard deviations, and a rounding error's standard
            // deviation is 0.29 of a step.
            let most = 0.29 * 2.4 / f64::from(1 << (bits - 1));
            for path in ["experts.gate_proj", "experts.up_proj", "experts.down_proj"] {
                assert!(errors(path)?.iter().all(|&x| x > 0.0 && x < most), "{:?}", errors(path));
            }
        }
        let tuned = adapted(Config::read(&folder)?, folder.path(), device)?;
        for model in [dense, tuned] {
            for len in [2, 18] {
                let cached = model.generate(&prompt(len), &greedy(5))?;
                assert_eq!(cached, uncached(&model, &prompt(len), 5)?);
            }
            model.save(&saved)?;
            let again = Config::read(&saved)?.load(&saved, device)?;
            assert!(distance(&again, &model)? < 1e-5);
        }
        Ok(())
    });
}

#[test]
fn the_count_of_parameters_has_every_expert_and_adapter() -> Result<()> {
    let mut config = mixture(json!({ "num_hidden_layers": 3, "mlp_only_layers": [1] }))?;
    for rank in [None, Some(2)] {
        rank.inspect(|&rank| config.set_lora(rank));
        let model = config.create(Device::Cpu)?;
        let count: usize = model.parameters().iter().map(|x| x.value().len()).sum();
        assert_eq!(config.parameter_count(), count as u128);
        assert_eq!(model.parameters_matching("experts.up_proj.weight")?.len(), 2);
    }
    Ok(())
}

#[test]
fn a_simulated_recipe_rounds_the_experts_factors_or_is_refused() -> Result<()> {
    let model = lively(&mixture(json!({}))?, Device::Cpu)?;
    let ids = tokens(20, Device::Cpu);
    let stack = model.parameters_matching("experts.down_proj")?[0].value();
    let gradient = |recipe: &str| {
        let loss = autocast(recipe.parse::<Precision>()?, || model.loss(&ids, &ids))?;
        Result::<_>::Ok(loss.gradients(&[&stack])?.remove(0))
    };
    let exact = gradient("fp32")?;
    for recipe in ["fp8", "fp8-row", "mxfp8"] {
        let error = ((gradient(recipe)? - &exact)?.norm(..)? / exact.norm(..)?)?.item()?;
        assert!((0.02..0.5).contains(&error), "{recipe}: {error}");
    }
    assert_refused(gradient("mxfp8+hadamard=16"), &["Hadamard", "experts"]);
    Ok(())
}

#[test]
fn a_setting_of_the_experts_that_is_not_honoured_is_refused_by_name() {
    let cases = [
        json!({ "output_router_logits": true }),
        json!({ "num_local_experts": 6 }),
        json!({ "num_experts": 1u64 << 40 }),
        json!({ "num_experts_per_tok": 6 }),
        json!({ "num_experts_per_tok": 0 }),
        json!({ "moe_intermediate_size": 0 }),
        json!({ "decoder_sparse_step": 0 }),
        json!({ "mlp_only_layers": "1" }),
    ];
    for keys in cases {
        let key = keys.as_object().unwrap().keys().next().unwrap();
        assert_refused(mixture(keys.clone()), &["config.json", key]);
    }
}
