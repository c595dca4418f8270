//! The kernels and the graph that decode a token.

use halfstep::models::{self, Config, Generator, GptConfig, LanguageModel, LlamaConfig, Sampling};
use halfstep::nn::Module;
use halfstep::ops::{Affine, KvCache, Packed, Paged, cat};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{LossScale, Precision, autocast, record_launches};
use rand::distr::weighted::WeightedIndex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

type Model = Box<dyn LanguageModel>;

fn bits(x: &Tensor) -> Vec<u32> {
    values(x).into_iter().map(f32::to_bits).collect()
}

#[test]
fn no_bit_of_a_row_depends_on_the_other_rows() {
    on_each_device(|device| {
        let codes = Tensor::randint(0..256, &[24, 9, 16], device)?.to_dtype(DType::U8)?;
        let scales = Tensor::randn(&[24, 9], device)?.to_dtype(DType::F16)?;
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let random = |shape| Tensor::randn(shape, device)?.to_dtype(dtype);
            let x = random(&[35, 270])?;
            // An FP32 residual keeps the sums from being rounded.
            let zeros = Tensor::zeros(&[35, 24], DType::F32, device)?;
            for layer in [
                Affine::new(&random(&[24, 270])?, None),
                Affine::new(&random(&[270, 24])?.t()?, None),
                Affine::packed(&Packed::new(&codes, &scales, 270)?, None),
            ] {
                let rows = |first, count| {
                    let layer = layer.clone().row_by_row(true);
                    layer.plus(&zeros.narrow(0, 0, count)?).apply(&x.narrow(0, first, count)?)
                };
                let all = rows(0, 35)?;
                for (first, count) in [(0, 1), (21, 1), (25, 10)] {
                    assert_eq!(bits(&rows(first, count)?), bits(&all.narrow(0, first, count)?));
                }
            }
        }
        Ok(())
    });
}

/// A cache that holds `keys` and `values`, which are `[tokens, 1, size]`.
fn filled(keys: &Tensor, values: &Tensor) -> Result<KvCache> {
    let [tokens, heads, size] = keys.dims()?;
    let mut cache = KvCache::new([1, heads, size], keys.dtype(), keys.device());
    Paged::new([&mut cache], tokens)?.store(0, keys, values)?;
    Ok(cache)
}

/// The attention of one more token in each cache, whose key and value are zeros.
fn attended(caches: &mut [KvCache], q: &Tensor) -> Result<Tensor> {
    let zeros = Tensor::zeros(&[caches.len(), 1, q.shape()[2]], DType::F32, q.device())?;
    let mut pass = Paged::new(caches, 1)?;
    pass.store(0, &zeros, &zeros)?;
    pass.attend(0, q, 1.0)
}

#[test]
fn a_long_sequence_is_right_and_changes_no_bit_of_a_short_one_beside_it() {
    on_each_device(|device| {
        let [k, v] = [(); 2].map(|()| Tensor::randn(&[2200, 1, 8], device).unwrap());
        let q = Tensor::randn(&[2, 3, 8], device)?;
        let cache = |len| filled(&k.narrow(0, 0, len)?, &v.narrow(0, 0, len)?);
        let both = attended(&mut [cache(2200)?, cache(70)?], &q)?;
        let alone = attended(&mut [cache(70)?], &q.narrow(0, 1, 1)?)?;
        assert_eq!(bits(&alone), bits(&both.narrow(0, 1, 1)?));

        let wide = |x: &Tensor| x.to_device(Device::Cpu)?.to_dtype(DType::F64);
        let with_last = |x: &Tensor| wide(x)?.squeeze(1)?.pad(0, [0, 1], 0.0);
        let scores = wide(&q)?.narrow(0, 0, 1)?.squeeze(0)?.matmul(&with_last(&k)?.t()?)?;
        let want = scores.softmax(-1)?.matmul(&with_last(&v)?)?;
        assert_near(&values(&both.narrow(0, 0, 1)?), &values(&want));
        Ok(())
    });
}

#[test]
fn scores_of_minus_infinity_weigh_nothing_and_a_nan_reaches_the_result() {
    on_each_device(|device| {
        let full = |value, len| Tensor::full(value, &[len, 1, 1], DType::F32, device);
        let run = |key: f64| {
            let keys = cat(&[full(key, 64)?, full(0.0, 3)?], 0)?;
            attended(&mut [filled(&keys, &full(4.0, 67)?)?], &full(1.0, 1)?)?.item()
        };
        assert_eq!(run(f64::NEG_INFINITY)?, 3.0);
        assert!(run(f64::NAN)?.is_nan() && run(f64::INFINITY)?.is_nan());
        Ok(())
    });
}

/// A model that gives these logits after any token.
fn constant(logits: &[f32], device: Device) -> Result<Model> {
    let mut config = GptConfig::new(logits.len(), 32, 1, 1, 1);
    config.tied = false;
    let model = Config::Gpt(config).create(device)?;
    // A layer norm of width 1 gives its bias.
    model.parameters_matching("ln_f.bias")?[0].set(&tensor(&[1.0], &[1], device))?;
    model.parameters_matching("lm_head")?[0].set(&tensor(logits, &[logits.len(), 1], device))?;
    Ok(model)
}

#[test]
fn each_setting_draws_from_its_distribution_with_the_seeded_stream() {
    on_each_device(|device| {
        let plain = || Sampling::new(12).seed(7);
        let uneven = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let extreme = [3e38, -3e38, 3e38, 0.0];
        let cases: [(_, _, &[(u32, f64)]); 13] = [
            (uneven, plain(), &[(0, 1.0), (1, 4.0), (2, 2.0), (3, 3.0)]),
            (uneven, plain().temperature(0.0), &[(1, 1.0)]),
            (uneven, plain().temperature(1e-300), &[(1, 1.0)]),
            (uneven, plain().temperature(0.5), &[(0, 1.0), (1, 16.0), (2, 4.0), (3, 9.0)]),
            (uneven, plain().top_k(3), &[(1, 4.0), (2, 2.0), (3, 3.0)]),
            (uneven, plain().top_p(0.75), &[(1, 4.0), (3, 3.0), (2, 2.0)]),
            (uneven, plain().top_p(1e-300), &[(1, 1.0)]),
            (uneven, plain().top_k(2).top_p(0.45), &[(1, 1.0)]),
            (uneven, plain().vocabulary(2), &[(0, 1.0), (1, 4.0)]),
            ([1.0; 4], plain().top_p(0.5), &[(0, 1.0), (1, 1.0)]),
            (extreme, plain().temperature(0.0), &[(0, 1.0)]),
            (extreme, plain().temperature(1e300), &[(0, 1.0), (1, 1.0), (2, 1.0), (3, 1.0)]),
            ([1.0, 1.0, f32::NAN, 0.0], plain().vocabulary(2), &[(0, 1.0), (1, 1.0)]),
        ];
        for (logits, sampling, weights) in cases {
            let index = WeightedIndex::new(weights.iter().map(|x| x.1)).unwrap();
            let stream = ChaCha8Rng::seed_from_u64(7).sample_iter(index);
            let want: Vec<_> = stream.take(12).map(|i| weights[i].0).collect();
            assert_eq!(constant(&logits, device)?.generate(&[0], &sampling)?, want, "{sampling:?}");
        }
        for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let model = constant(&[0.0, broken, 1.0], device)?;
            for sampling in [plain(), plain().temperature(0.0)] {
                assert_refused(model.generate(&[0], &sampling), &["not finite"]);
            }
        }
        Ok(())
    });
}

/// Adds noise to the weights that can be trained, so that each token depends on all before it.
fn shake(model: &Model) -> Result<()> {
    for parameter in model.parameters().iter().filter(|parameter| !parameter.is_frozen()) {
        let value = parameter.value();
        parameter.set(&(&value + (Tensor::randn(value.shape(), value.device())? * 0.25)?)?)?;
    }
    Ok(())
}

/// Checks that graphs change no token, while `between` runs before each step.
fn assert_replays_change_nothing(
    model: impl Fn() -> Result<Model>,
    precision: Precision,
    jobs: &[(usize, usize)],
    between: impl Fn(&Model, usize) -> Result<()>,
) -> Result<()> {
    let run = |is_observed: bool| {
        halfstep::seed(5);
        let model = model()?;
        shake(&model)?;
        let mut generator = Generator::new(&*model, 2);
        for (seed, &(len, count)) in jobs.iter().enumerate() {
            let prompt: Vec<_> = (0..len).map(|i| (i * i % 37) as u32).collect();
            let top_p = if seed == 1 { 0.9 } else { 1.0 };
            generator.add(&prompt, &Sampling::new(count).seed(seed as u64).top_p(top_p))?;
        }
        let mut steps = Vec::new();
        while !generator.is_done() {
            between(&model, steps.len())?;
            let mut step = || autocast(precision, || generator.step());
            // A step whose launches are listed is never replayed.
            steps.push(if is_observed { record_launches(step)?.0 } else { step()? });
        }
        Ok::<_, halfstep::Error>(steps)
    };
    assert_eq!(run(false)?, run(true)?);
    Ok(())
}

fn small_gpt() -> Config {
    Config::Gpt(GptConfig::new(37, 136, 1, 2, 16))
}

fn small_llama() -> Config {
    let mut config = LlamaConfig::new(37, 136, 1, 2, 16);
    config.shared_heads = 1;
    Config::Llama(config)
}

#[test]
fn graphs_change_no_token_as_caches_grow_and_sequences_end_and_join() {
    on_each_device(|device| {
        // The first sequence outgrows the table of its cache, and then the context.
        let jobs = [(122, 17), (3, 5), (5, 18)];
        for config in [small_gpt(), small_llama()] {
            let model = || config.create(device);
            assert_replays_change_nothing(model, Precision::FP16, &jobs, |_, _| Ok(()))?;
        }
        for precision in [Precision::FP8, "e4m3+forward=e4m3-stochastic".parse()?] {
            let model = || small_gpt().create(device);
            assert_replays_change_nothing(model, precision, &[(2, 6)], |_, _| Ok(()))?;
        }
        Ok(())
    });
}

#[test]
fn graphs_see_weights_that_change_between_steps() {
    on_each_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        models::quantize(&*small_llama().create(device)?, 4, None, folder.path(), |_| ())?;
        let mut adapted = Config::read(folder.path())?;
        adapted.set_lora(2);
        let change = |model: &Model, step: usize| {
            let tokens = ids(&[1, 2, 3], &[1, 3], device);
            match step {
                4 => shake(model),
                // An optimizer writes the weights and their 16-bit copies in place.
                8 => {
                    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.3))
                        .precision(Precision::FP16)
                        .loss_scale(LossScale::Static(1.0));
                    let loss = optimizer.autocast(|| model.loss(&tokens, &tokens))?;
                    optimizer.backward(&loss)?;
                    optimizer.step().map(drop)
                }
                // This replaces the 16-bit copies with others.
                11 => {
                    autocast(Precision::BF16, || model.generate(&[1], &Sampling::new(1))).map(drop)
                }
                _ => Ok(()),
            }
        };
        let dense = || small_gpt().create(device);
        assert_replays_change_nothing(dense, Precision::FP16, &[(2, 16)], change)?;
        let packed = || adapted.load(folder.path(), device);
        assert_replays_change_nothing(packed, Precision::FP16, &[(2, 16)], change)
    });
}
