//! Generation, adapters and packed weights.

use std::ops::Range;
use std::path::Path;

use halfstep::checkpoint::{Checkpoint, Checkpoints};
use halfstep::models::{self, Config, Generator, GptConfig, LanguageModel, LlamaConfig, Sampling};
use halfstep::models::{Builder, CustomConfig, ForwardMode, Projection, Rope};
use halfstep::nn::{Init, Module};
use halfstep::ops::{KvCache, Paged, rms_norm};
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{Precision, autocast, no_grad, record_launches};

use super::*;

type Model = Box<dyn LanguageModel>;

const CONTEXT: usize = 24;

pub fn configs() -> [Config; 3] {
    let gpt = GptConfig::new(37, CONTEXT, 2, 2, 24);
    let mut normed = gpt.clone();
    normed.qk_layernorm = true;
    normed.scale_by_layer = true;
    normed.tied = false;
    let mut llama = LlamaConfig::new(37, CONTEXT, 2, 4, 40);
    llama.shared_heads = 2;
    llama.attention_bias = true;
    llama.padding_id = Some(3);
    [Config::Gpt(gpt), Config::Gpt(normed), Config::Llama(llama)]
}

/// Makes a model of any config. A custom config stands for a [`Parallel`].
fn build(config: &Config, folder: Option<&Path>, device: Device) -> Result<Model> {
    match (config, folder) {
        (Config::Custom(_), _) => Ok(Box::new(config.build(folder, device, Parallel::new)?)),
        (_, Some(folder)) => config.load(folder, device),
        (_, None) => config.create(device),
    }
}

/// Makes a model with weights so large that each token depends on all before it.
pub fn lively(config: &Config, device: Device) -> Result<Model> {
    halfstep::seed(5);
    let model = build(config, None, device)?;
    for parameter in model.parameters() {
        let value = parameter.value();
        parameter.set(&(&value + (Tensor::randn(value.shape(), device)? * 0.25)?)?)?;
    }
    Ok(model)
}

pub fn prompt(len: usize) -> Vec<u32> {
    (0..len).map(|i| ((i * i + 7 * len) % 37) as u32).collect()
}

fn batch(rows: usize, device: Device) -> [Tensor; 2] {
    let all: Vec<i64> = prompt(rows * 12 + 1).into_iter().map(Into::into).collect();
    [&all[..rows * 12], &all[1..]].map(|part| ids(part, &[rows, 12], device))
}

fn logits(model: &Model) -> Result<Vec<f32>> {
    no_grad(|| model.forward(&batch(2, model.device())[0]))?.to_vec()
}

fn load(folder: &Path, device: Device, change: impl Fn(&mut Config)) -> Result<Model> {
    let mut config = Config::read(folder)?;
    change(&mut config);
    build(&config, Some(folder), device)
}

/// Generates greedily, with a whole pass for each token.
pub fn uncached(model: &Model, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
    let mut all: Vec<i64> = prompt.iter().map(|&id| id.into()).collect();
    for _ in 0..count {
        let window = &all[all.len().saturating_sub(CONTEXT)..];
        let logits = no_grad(|| model.forward(&ids(window, &[1, window.len()], model.device())))?;
        all.push(logits.narrow(1, window.len() - 1, 1)?.argmax(-1)?.item()? as i64);
    }
    Ok(all[prompt.len()..].iter().map(|&id| id as u32).collect())
}

pub fn greedy(count: usize) -> Sampling {
    Sampling::new(count).temperature(0.0)
}

#[test]
fn the_cache_changes_no_token_up_to_the_context_and_past_it() {
    on_each_device(|device| {
        for config in configs() {
            let model = lively(&config, device)?;
            for (len, count) in [(1, 10), (17, 10), (30, 2)] {
                let cached = model.generate(&prompt(len), &greedy(count))?;
                assert_eq!(cached, uncached(&model, &prompt(len), count)?, "{config:?}, {len}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_prompt_gives_the_same_tokens_in_any_batch_and_others_join_as_it_ends() {
    on_each_device(|device| {
        for config in &configs()[1..] {
            let model = lively(config, device)?;
            let jobs = [(3, 2), (18, 8), (1, 9), (7, 1), (9, 5), (2, 6), (4, 0)];
            let sampling = |count| Sampling::new(count).top_k(30).top_p(0.98).seed(9);
            autocast(Precision::FP16, || {
                let mut generator = Generator::new(&*model, 5);
                let mut texts = jobs.map(|_| Vec::new());
                jobs.iter().try_for_each(|&(len, count)| {
                    generator.add(&prompt(len), &sampling(count)).map(drop)
                })?;
                let mut order = Vec::new();
                while !generator.is_done() {
                    for token in generator.step()? {
                        texts[token.prompt].push(token.id);
                        order.push(token.prompt);
                    }
                }
                assert!(order.iter().position(|&x| x == 5) < order.iter().rposition(|&x| x == 1));
                for ((len, count), text) in jobs.into_iter().zip(texts) {
                    assert_eq!(
                        (text.len(), text),
                        (count, model.generate(&prompt(len), &sampling(count))?)
                    );
                }
                Ok::<_, halfstep::Error>(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn sixteen_prompts_leave_under_a_tenth_of_the_cache_unused() -> Result<()> {
    let model = lively(&Config::Gpt(GptConfig::new(37, 128, 1, 1, 8)), Device::Cpu)?;
    let mut generator = Generator::new(&*model, 16);
    (0..16).try_for_each(|i| generator.add(&prompt(2 + 5 * i), &greedy(32)).map(drop))?;
    while !generator.is_done() {
        generator.step()?;
    }
    let taken = generator.peak_cache_bytes();
    let used = generator.used_cache_bytes();
    let held = (0..16).map(|i| 2 + 5 * i + 31).sum::<usize>() * 2 * 8 * 4;
    assert!(used <= held && used > held * 9 / 10 && taken - used < taken / 10, "{used} of {taken}");
    Ok(())
}

#[test]
fn generation_stops_at_an_end_token_and_refuses_what_it_cannot_do() -> Result<()> {
    let model = lively(&configs()[2], Device::Cpu)?;
    let free = model.generate(&prompt(2), &greedy(8))?;
    let stop = free.iter().position(|&id| id == free[4]).unwrap();
    assert_eq!(model.generate(&prompt(2), &greedy(8).ends([free[4]]))?, free[..stop]);
    assert_refused(model.generate(&[], &greedy(1)), &["empty"]);
    assert_refused(model.generate(&[37], &greedy(1)), &["37", "vocabulary"]);
    assert_refused(model.generate(&[1], &greedy(1).top_p(0.0)), &["top-p"]);
    assert_refused(model.generate(&[1], &Sampling::new(1).temperature(f64::NAN)), &["temperature"]);

    let mut cache = KvCache::new([1, 2, 4], DType::F32, Device::Cpu);
    let x = Tensor::randn(&[1, 2, 4], Device::Cpu)?;
    let mut pass = Paged::new([&mut cache], 1)?;
    assert_refused(pass.store(1, &x, &x), &["layer 1"]);
    assert_refused(pass.store(0, &x, &x.t()?), &["[1, 4, 2]"]);
    assert_refused(pass.attend(0, &x.tracked()?, 1.0), &["no gradient"]);
    Ok(())
}

/// Trains adapters on the model in `folder`, and checks that nothing else moves or costs memory.
fn adapted(folder: &Path, device: Device) -> Result<Model> {
    let model = load(folder, device, |config| {
        config.set_lora(2);
        config.freeze_in(Precision::FP16);
    })?;
    let mut optimizer =
        Optimizer::new(model.parameters(), AdamW::new(0.02)).precision(Precision::FP16);
    optimizer = optimizer.loss_scale(halfstep::LossScale::Static(64.0));
    let mut captured = Captured::new(|[ids, targets]| model.loss(ids, targets));
    let losses = (0..4).map(|_| Ok(captured.step(&mut optimizer, &[batch(1, device)])?.loss));
    let losses = losses.collect::<Result<Vec<_>>>()?;
    assert!(losses[3] < losses[0] - 0.1 && captured.obstacle().is_none(), "{losses:?}");
    for (path, parameter) in model.named_parameters() {
        assert_eq!(parameter.is_frozen(), !path.contains("lora_"), "{path}");
        let is_base =
            parameter.is_frozen() && parameter.value().rank() == 2 && !path.contains("wpe");
        assert_eq!(format!("{parameter:?}").contains("f16"), is_base, "{path}");
    }
    drop(captured);
    Ok(model)
}

#[test]
fn adapters_merge_into_the_base_as_it_was_before_rounding() {
    on_each_device(|device| {
        for config in [&configs()[0], &configs()[2]] {
            let base = lively(config, device)?;
            let folder = tempfile::tempdir().unwrap();
            let [from, merged] = ["from", "merged"].map(|name| folder.path().join(name));
            base.save(&from)?;
            let model = adapted(&from, device)?;
            let count: usize = model.parameters().iter().map(|x| x.value().len()).sum();
            assert_eq!(model.config().parameter_count(), count as u128);
            model.save(&merged)?;

            // The same adapters on the base in FP32.
            let exact = load(&from, device, |config| config.set_lora(2))?;
            assert_near(&logits(&exact)?, &logits(&base)?);
            for (to, from) in
                exact.parameters_matching("lora_")?.iter().zip(model.parameters_matching("lora_")?)
            {
                to.set(&from.value())?;
            }
            let merged = load(&merged, device, |_| ())?;
            assert_near(&logits(&merged)?, &logits(&exact)?);
            assert_eq!(exact.generate(&prompt(3), &greedy(4))?, uncached(&merged, &prompt(3), 4)?);

            std::fs::remove_dir_all(&from).unwrap();
            model.save(&from)?;
            assert_near(&logits(&load(&from, device, |_| ())?)?, &logits(&model)?);
            assert_refused(base.save_adapters(&from, "base"), &["no adapters"]);
        }
        Ok(())
    });
}

#[test]
fn a_packed_model_computes_what_its_unpacked_copy_does_and_takes_adapters() {
    on_each_device(|device| {
        for (config, bits) in configs().iter().zip([4, 8, 4]) {
            let base = lively(config, device)?;
            let folder = tempfile::tempdir().unwrap();
            let before = logits(&base)?;
            let [small, again] = ["small", "again"].map(|name| folder.path().join(name));
            models::quantize(&*base, bits, Some(&batch(3, Device::Cpu)[0]), &small, |_| ())?;
            assert_eq!(logits(&base)?, before);
            let packed = load(&small, device, |_| ())?;
            assert_eq!(packed.config().bits(), Some(bits));
            packed.save(&again)?;
            let unpacked = load(&again, device, |_| ())?;
            assert_near(&logits(&packed)?, &logits(&unpacked)?);
            let (tokens, launches) = record_launches(|| packed.generate(&prompt(2), &greedy(4)))?;
            assert_eq!(tokens, uncached(&unpacked, &prompt(2), 4)?);
            let count = |name| launches.iter().filter(|launch| launch.name == name).count();
            assert_eq!([count("matmul"), count("unpack")], [0, 4]);
            adapted(&small, device)?;
            assert_refused(models::quantize(&*packed, 8, None, &again, |_| ()), &["already"]);
            assert_refused(models::quantize(&*base, 3, None, &again, |_| ()), &["not 3"]);
        }
        Ok(())
    });
}

#[test]
fn calibration_and_more_bits_each_bring_a_packed_model_closer() -> Result<()> {
    for config in configs() {
        let base = lively(&config, Device::Cpu)?;
        let folder = tempfile::tempdir().unwrap();
        let want = logits(&base)?;
        let data = &batch(2, Device::Cpu)[0];
        let [plain, calibrated, wide] =
            [(4, None), (4, Some(data)), (8, None)].map(|(bits, data)| {
                models::quantize(&*base, bits, data, &folder, |_| ()).unwrap();
                let got = logits(&load(folder.path(), Device::Cpu, |_| ()).unwrap()).unwrap();
                got.iter().zip(&want).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
            });
        assert!(calibrated < 0.8 * plain && wide < plain / 8.0, "{plain}, {calibrated}, {wide}");
    }
    Ok(())
}

/// A model that no built-in family expresses. As in GPT-J, attention and the MLP read one norm.
pub struct Parallel {
    config: Config,
    tokens: Projection,
    blocks: Vec<ParallelBlock>,
    gain: Parameter,
}
halfstep::impl_module!(Parallel { tokens, blocks, gain; config });

struct ParallelBlock {
    gain: Parameter,
    qkv: Projection,
    out: Projection,
    up: Projection,
    down: Projection,
}
halfstep::impl_module!(ParallelBlock { gain, qkv, out, up, down });

const HEAD_SIZE: usize = 8;

impl Parallel {
    pub fn config() -> Config {
        Config::Custom(CustomConfig::new(37, CONTEXT, 2, 3, 3 * HEAD_SIZE))
    }

    fn new(config: Config, builder: &mut Builder) -> Result<Self> {
        let width = config.width();
        let mut blocks = Vec::new();
        for i in 0..config.layers() {
            blocks.push(ParallelBlock {
                gain: builder.parameter(
                    &format!("blocks.{i}.gain"),
                    &[width],
                    Init::Constant(1.0),
                )?,
                qkv: builder.projection(&format!("blocks.{i}.qkv"), width, 3 * width, true)?,
                out: builder.projection(&format!("blocks.{i}.out"), width, width, false)?,
                up: builder.projection(&format!("blocks.{i}.up"), width, 40, false)?,
                down: builder.projection(&format!("blocks.{i}.down"), 40, width, false)?,
            });
        }
        let tokens = builder.table("tokens", config.vocabulary(), width)?;
        let gain = builder.parameter("gain", &[width], Init::Constant(1.0))?;
        Ok(Self { config, tokens, blocks, gain })
    }
}

impl LanguageModel for Parallel {
    fn config(&self) -> Config {
        self.config.clone()
    }

    fn embedding(&self) -> &Projection {
        &self.tokens
    }

    fn head(&self) -> &Projection {
        &self.tokens
    }

    /// The order here is not the order in which the layers run, which must not matter.
    fn projections(&self, block: usize) -> Vec<&Projection> {
        let ParallelBlock { qkv, out, up, down, .. } = &self.blocks[block];
        vec![down, up, out, qkv]
    }

    fn rope(&self) -> Option<Rope> {
        Some(Rope::new(HEAD_SIZE, 100.0))
    }

    fn embed(&self, ids: &Tensor, _: &ForwardMode) -> Result<Tensor> {
        self.tokens.lookup(ids)
    }

    fn run_blocks(
        &self,
        indices: Range<usize>,
        mut x: Tensor,
        mode: &ForwardMode,
    ) -> Result<Tensor> {
        let rotary = mode.rotary(self.rope().unwrap(), &x)?;
        let rotate = |x: &Tensor| rotary.apply(&x.transpose(1, 2)?)?.transpose(1, 2);
        let [batch, length, _] = x.dims()?;
        for i in indices {
            let block = &self.blocks[i];
            let normed = rms_norm(&x, &block.gain.value(), 1e-6)?;
            let qkv = block.qkv.forward(&normed, None, mode)?;
            let hidden = block.up.forward(&normed, None, mode)?.relu()?;
            let [q, k, v] = qkv.reshape(&[batch, length, 9, HEAD_SIZE])?.chunk(2)?;
            let attended = mode.attend(i, &rotate(&q)?, &rotate(&k)?, &v, 0.35, 0.0)?;
            x = block.out.forward(&attended, Some(&x), mode)?;
            x = block.down.forward(&hidden, Some(&x), mode)?;
        }
        Ok(x)
    }

    fn final_norm(&self, stream: &Tensor) -> Result<Tensor> {
        rms_norm(stream, &self.gain.value(), 1e-6)
    }
}

#[test]
fn a_users_own_model_generates_takes_adapters_and_is_quantized() {
    on_each_device(|device| {
        let base = lively(&Parallel::config(), device)?;
        for (len, count) in [(1, 8), (17, 10)] {
            let cached = base.generate(&prompt(len), &greedy(count))?;
            assert_eq!(cached, uncached(&base, &prompt(len), count)?);
        }
        assert_refused(Parallel::config().create(device), &["Config::build"]);

        let folder = tempfile::tempdir().unwrap();
        let [from, merged, small] =
            ["from", "merged", "small"].map(|name| folder.path().join(name));
        base.save(&from)?;
        assert_eq!(Config::read(&from)?, Parallel::config());
        let tuned = adapted(&from, device)?;
        assert_eq!(tuned.parameters_matching("lora_")?.len(), 2 * 4 * 2);
        tuned.save_adapters(folder.path().join("adapter"), "from")?;
        tuned.save(&merged)?;
        let [ids, targets] = batch(1, device);
        let loss = |model: &Model| no_grad(|| model.loss(&ids, &targets))?.item();
        assert!(loss(&load(&merged, device, |_| ())?)? < loss(&base)? - 0.1);
        // A checkpoint loads with its adapters merged in.
        let run = folder.path().join("run");
        Checkpoints::open(&run)?.save_now(1, &tuned, &mut [])?;
        let checkpoint = &Checkpoint::all(&run)?[0].path;
        let restored = build(&Parallel::config(), Some(checkpoint), device)?;
        assert_near(&logits(&restored)?, &logits(&tuned)?);

        let error = |calibration| {
            models::quantize(&*base, 4, calibration, &small, |_| ())?;
            let packed = load(&small, device, |_| ())?;
            assert_eq!(packed.config().bits(), Some(4));
            assert_eq!(packed.generate(&prompt(2), &greedy(4))?, uncached(&packed, &prompt(2), 4)?);
            let differences = logits(&packed)?.into_iter().zip(logits(&base)?).map(|(a, b)| a - b);
            Ok::<_, halfstep::Error>(differences.map(|x| x * x).sum::<f32>().sqrt())
        };
        let [data, _] = batch(2, Device::Cpu);
        assert!(error(Some(&data))? < 0.8 * error(None)?);
        Ok(())
    });
}
