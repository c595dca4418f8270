use halfstep::memory::Savings;
use halfstep::models::{Config, Gpt, GptConfig, LanguageModel};
use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::ops::{CrossEntropy, linear};
use halfstep::optim::{AdamW, Optimizer, Rule, Sgd};
use halfstep::{Precision, seed};

use super::*;

#[test]
fn small_updates_are_lost_by_pure_weights_and_kept_by_both_cures() {
    on_each_device(|device| {
        let rules: [fn(f64) -> Rule; 2] =
            [|lr| Sgd::new(lr).into(), |lr| Rule::custom(lr, |x| x.weight - (x.grad * x.lr)?)];
        for rule in rules {
            // Each update is an eighth of the weight's unit in the last place.
            let train = |recipe| {
                let w = parameter(&[1.5; 512], &[512], device);
                let mut optimizer =
                    Optimizer::new([w.clone()], rule(1.0 / 1024.0)).precision(recipe);
                for _ in 0..32 {
                    optimizer.backward(&w.value().sum(..)?)?;
                    optimizer.step()?;
                }
                Ok::<_, halfstep::Error>((
                    1.5 - w.value().mean(..)?.item()?,
                    optimizer.state_bytes(),
                ))
            };
            assert_eq!(train(Precision::BF16)?, (1.0 / 32.0, 0));
            assert_eq!(train(Precision::BF16_PURE)?, (0.0, 0));
            assert_eq!(train(Precision::BF16_KAHAN)?, (1.0 / 32.0, 1024));
            // The mean of 512 × 32 draws has a deviation of 2% here.
            let (moved, _) = train(Precision::BF16_STOCHASTIC)?;
            assert!((moved * 32.0 - 1.0).abs() < 0.08, "{moved}");
        }
        Ok(())
    });
}

#[test]
fn narrow_moments_take_half_the_bytes_and_a_skipped_step_moves_no_compensation() {
    on_each_device(|device| {
        let train = |recipe: &str, slopes: &[f32]| {
            seed(1);
            let w = parameter(&[1.0; 8], &[8], device);
            let mut optimizer =
                Optimizer::new([w.clone()], AdamW::new(1e-3)).precision(recipe.parse()?);
            for &slope in slopes {
                optimizer.backward(&(w.value().sum(..)? * slope)?)?;
                optimizer.step()?;
            }
            Ok::<_, halfstep::Error>((values(&w.value()), optimizer.state_bytes()))
        };
        assert_eq!((train("bf16", &[1.0])?.1, train("bf16+moments=bf16", &[1.0])?.1), (64, 32));
        for recipe in
            ["bf16-kahan", "bf16-stochastic+moments=bf16-stochastic", "bf16+moments=e4m3-scaled"]
        {
            let plain = train(recipe, &[1.0, 2.0, 1.0, 3.0])?;
            assert_eq!(train(recipe, &[1.0, 2.0, f32::NAN, 1.0, 3.0])?, plain, "{recipe}");
            assert!(plain.0.iter().any(|&w| w < 1.0), "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn a_simulated_recipe_rounds_a_matmuls_inputs_and_its_gradient() {
    on_each_device(|device| {
        let x = tensor(&[0.3], &[1, 1], device);
        let w = parameter(&[1.1], &[1, 1], device);
        let y = halfstep::autocast(Precision::FP8, || linear(&x, &w.value(), None))?;
        assert_eq!(values(&y), [0.3125 * 1.125]);
        assert_eq!(gradient(&(y * 0.7)?, &w.value()), [0.75 * 0.3125]);
        Ok(())
    });
}

#[test]
fn a_kept_module_computes_and_stays_in_fp32_and_the_rest_does_not() {
    on_each_device(|device| {
        let layers =
            [Linear::new(1, 1, device)?, Linear::new(1, 1, device)?].map(Linear::without_bias);
        layers.iter().try_for_each(|layer| layer.weight.set(&tensor(&[1.001], &[1, 1], device)))?;
        let model = Sequential::new().then(layers[0].clone()).then(layers[1].clone());
        let optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1))
            .precision(Precision::BF16_PURE)
            .keep_fp32(model.parameters_matching("1.")?);
        let y = optimizer.autocast(|| model.forward(&tensor(&[257.0], &[1, 1], device)))?;
        assert_eq!((y.dtype(), values(&y)), (DType::F32, vec![256.0 * 1.001]));
        assert_eq!(layers.map(|layer| values(&layer.weight.value())[0]), [1.0, 1.001]);
        assert_refused(model.parameters_matching("head"), &["head", "0.weight"]);
        Ok(())
    });
}

#[test]
fn keeping_every_module_of_a_gpt_gives_the_bits_of_fp32() {
    on_each_device(|device| {
        let train = |recipe| {
            seed(1);
            let mut model = Gpt::new(&GptConfig::new(11, 4, 1, 2, 8), device)?;
            model.set_savings(Savings::RECOMPUTE);
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
                .precision(recipe)
                .keep_fp32(model.parameters());
            let tokens = ids(&[1, 5, 2, 9], &[1, 4], device);
            let mut step = || {
                optimizer.backward(&optimizer.autocast(|| model.loss(&tokens, &tokens))?)?;
                optimizer.step()
            };
            Ok::<_, halfstep::Error>([step()?, step()?])
        };
        for recipe in [Precision::BF16_PURE, Precision::FP8] {
            assert_eq!(train(recipe)?, train(Precision::FP32)?, "{recipe}");
        }
        Ok(())
    });
}

#[test]
fn a_z_loss_adds_the_square_of_log_z() {
    on_each_device(|device| {
        let logits = parameter(&[2.0, 2.0], &[1, 2], device).value();
        let loss = CrossEntropy::new().z_loss(0.1).apply(&logits, &ids(&[0], &[1], device))?;
        let log_z = 2.0 + 2f32.ln();
        assert_near(&values(&loss), &[2f32.ln() + 0.1 * log_z * log_z]);
        assert_near(&gradient(&loss, &logits), &[0.1 * log_z - 0.5, 0.1 * log_z + 0.5]);
        Ok(())
    });
}

#[test]
fn a_gpt_with_qk_layernorm_loads_again_and_is_not_saved_as_gpt2() {
    on_each_device(|device| {
        let mut config = GptConfig::new(11, 4, 1, 2, 8);
        config.qk_layernorm = true;
        let model = Gpt::new(&config, device)?;
        let folder = tempfile::tempdir().unwrap();
        model.save(folder.path())?;
        let saved = std::fs::read_to_string(folder.path().join("config.json")).unwrap();
        assert!(!saved.to_lowercase().contains("gpt2"), "{saved}");
        let again = Config::read(&folder)?.load(&folder, device)?;
        let tokens = ids(&[1, 5, 2, 9], &[1, 4], device);
        assert_eq!(again.loss(&tokens, &tokens)?.item()?, model.loss(&tokens, &tokens)?.item()?);
        let count: usize = again.parameters().iter().map(|x| x.value().len()).sum();
        assert_eq!(again.config().parameter_count(), count as u128);
        Ok(())
    });
}

#[test]
fn a_16_bit_residual_stream_saves_fewer_bytes_and_gives_nearly_the_same_step() {
    on_each_device(|device| {
        let step = |recipe: &str| {
            seed(3);
            let model = Gpt::new(&GptConfig::new(11, 8, 2, 2, 16), device)?;
            let tokens = Tensor::arange(0..8, device)?.reshape(&[1, 8])?;
            let mut optimizer =
                Optimizer::new(model.parameters(), Sgd::new(0.1)).precision(recipe.parse()?);
            let (loss, launches) =
                halfstep::record_launches(|| optimizer.autocast(|| model.loss(&tokens, &tokens)))?;
            let norms = launches.iter().filter(|launch| launch.name == "layer_norm");
            let bytes: usize = norms.map(|launch| launch.bytes).sum();
            optimizer.backward(&loss)?;
            Ok::<_, halfstep::Error>((optimizer.step()?, bytes))
        };
        let (wide, wide_bytes) = step("bf16")?;
        let (narrow, narrow_bytes) = step("bf16+residual=bf16")?;
        // Each of five norms reads 8 × 16 numbers in two bytes less.
        assert_eq!(wide_bytes - narrow_bytes, 5 * 8 * 16 * 2);
        assert!(narrow.loss != wide.loss && (narrow.loss / wide.loss - 1.0).abs() < 1.0 / 256.0);
        assert!((narrow.grad_norm / wide.grad_norm - 1.0).abs() < 5.0 / 256.0);
        Ok(())
    });
    let recipe: Precision = "BF16 + residual=bf16".parse().unwrap();
    assert_eq!(recipe.to_string(), "bf16+residual=bf16");
    for name in
        ["fp32+residual=bf16", "bf16+residual=fp16", "fp8+residual=bf16", "bf16+residual=e4m3"]
    {
        assert_refused(name.parse::<Precision>(), &["residual stream", "bf16+residual=bf16"]);
    }
}
