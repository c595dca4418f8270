//! Second derivatives, beyond what the table of ops checks for each op alone.

use halfstep::custom::{Backward, Forward, Gradients, Op, apply};
use halfstep::lab::Run;
use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::{Layer, LayerNorm, Linear, Module, Sequential};
use halfstep::ops::{self, Activation};
use halfstep::optim::{AdamW, Captured, Optimizer, Sgd};
use halfstep::{Format, Precision, autocast, gradcheck, offload, recompute};

use super::*;

fn critic(device: Device) -> Result<Sequential> {
    halfstep::seed(3);
    let first = Sequential::new().then(Linear::new(4, 16, device)?).map(Tensor::gelu);
    Ok(first
        .then(LayerNorm::new(16, device)?)
        .map(|x| x.dropout(0.1))
        .then(Linear::new(16, 1, device)?))
}

fn penalty(scores: &Tensor, x: &Tensor) -> Result<Tensor> {
    (scores.derivative(x)?.norm(1)? - 1)?.pow(2)?.mean(..)
}

fn weights(module: &impl Module) -> Vec<f32> {
    module.parameters().iter().flat_map(|x| values(&x.value())).collect()
}

#[test]
fn derivatives_of_any_order_end_in_zeros() {
    on_each_device(|device| {
        let x = tensor(&[2.0, 0.0, -1.0], &[3], device).tracked()?;
        let mut y = x.pow(3)?;
        for want in [[12.0, 0.0, 3.0], [12.0, 0.0, -6.0], [6.0; 3], [0.0; 3], [0.0; 3]] {
            y = y.derivative(&x)?;
            assert_near(&values(&y), &want);
        }
        Ok(())
    });
}

#[test]
fn a_derivative_by_a_tensor_that_the_pass_never_saw_is_refused() -> Result<()> {
    let x = tensor(&[1.0, 2.0], &[2], Device::Cpu).tracked()?;
    let y = x.exp()?;
    for stranger in [x.narrow(0, 0, 1)?, x.tracked()?] {
        assert_refused(y.derivative(&stranger), &["not computed from", "before the forward pass"]);
    }
    Ok(())
}

#[test]
fn a_derivative_by_an_fp16_activation_is_fp32() -> Result<()> {
    let hidden = half(&[1.0], &[1], Device::Cpu).tracked()?;
    for factor in [1e-9, 1e6] {
        let y = (hidden.to_dtype(DType::F32)? * factor)?;
        assert_eq!(values(&y.derivative(&hidden)?), [factor as f32]);
    }
    Ok(())
}

#[test]
fn third_derivatives_match_finite_differences() -> Result<()> {
    let x = Tensor::randn(&[2, 4], Device::Cpu)?;
    let model = critic(Device::Cpu)?;
    let square = Linear::new(4, 4, Device::Cpu)?;
    type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let functions: [Function; 3] = [
        &|x| model.forward(x),
        &|x| ops::swiglu(&x.tanh()?, &x.gelu_tanh()?)?.softmax(1)?.narrow(1, 1, 2)?.norm(1),
        &|x| ops::mlp(x, &square.affine(), Activation::Silu, &square.affine().plus(x)),
    ];
    for function in functions {
        gradcheck(&[&x], |x| function(&x[0])?.derivative(&x[0])?.pow(2)?.derivative(&x[0]))?;
    }
    Ok(())
}

#[test]
fn a_language_models_hessian_times_a_vector_matches_finite_differences() {
    on_each_device(|device| {
        halfstep::seed(1);
        let model = Gpt::new(&GptConfig::new(7, 4, 1, 2, 8), device)?;
        let tokens = ids(&[1, 5, 2, 6, 0, 3, 3, 4], &[2, 4], device);
        let all = model.parameters();
        let start = Vec::from_iter(all.iter().map(|x| (x.value().detach() * 8).unwrap()));
        let ways = Vec::from_iter(start.iter().map(|x| Tensor::randn(x.shape(), device).unwrap()));
        let flat = |all: Vec<Tensor>| {
            ops::cat(&Vec::from_iter(all.iter().map(|x| x.flatten(0).unwrap())), 0)
        };
        let gradient_at = |by: f64| -> Result<_> {
            for ((parameter, start), way) in all.iter().zip(&start).zip(&ways) {
                parameter.set(&(start + way * by)?)?;
            }
            let now = Vec::from_iter(all.iter().map(Parameter::value));
            let gradients =
                model.loss(&tokens, &tokens)?.gradients_with_graph(&Vec::from_iter(&now))?;
            Ok((flat(gradients)?, now))
        };
        let want = ((gradient_at(1e-4)?.0 - gradient_at(-1e-4)?.0)? / 2e-4)?;
        let (gradient, now) = gradient_at(0.0)?;
        let slope = (gradient * flat(ways.clone()))?.sum(..)?;
        let got = flat(slope.gradients(&Vec::from_iter(&now))?)?;
        assert!((got - &want)?.norm(0)?.item()? < 0.01 * want.norm(0)?.item()?);
        Ok(())
    });
}

#[test]
fn a_penalty_has_the_same_bits_under_recomputation_and_offloading() {
    on_each_device(|device| {
        let run = |mode: &str| -> Result<_> {
            let model = critic(device)?;
            let x = Tensor::randn(&[8, 4], device)?.tracked()?;
            let scores = match mode {
                "recompute" => model.forward_recomputed(&x)?,
                "offload" if device != Device::Cpu => offload(|| model.forward(&x))?,
                _ => model.forward(&x)?,
            };
            let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
            optimizer.backward(&(penalty(&scores, &x)? + scores.mean(..))?)?;
            optimizer.step().map(|_| weights(&model))
        };
        assert_eq!([run("recompute")?, run("offload")?], [run("plain")?, run("plain")?]);
        let x = tensor(&[1.0], &[1], device).tracked()?;
        assert_refused(recompute(&x, |x| x.exp()?.derivative(x)), &["inside recompute"]);
        Ok(())
    });
}

#[test]
fn a_tiny_slope_survives_fp16_and_its_penalty_is_scaled_once() {
    on_each_device(|device| {
        let gradient_norm = |precision: Precision| -> Result<_> {
            let model = critic(device)?;
            let x = Tensor::randn(&[8, 4], device)?.tracked()?;
            let mut optimizer =
                Optimizer::new(model.parameters(), Sgd::new(0.0)).precision(precision);
            loop {
                halfstep::seed(4);
                let loss = optimizer.autocast(|| {
                    // Unscaled, these gradients are far below FP16's range.
                    let scores = (model.forward(&x)?.sum(1)? * 1e-9)?;
                    (scores.derivative(&x)? * 1e9)?.pow(2)?.mean(..)
                })?;
                optimizer.backward(&loss)?;
                let step = optimizer.step()?;
                if !step.skipped {
                    return Result::Ok(step.grad_norm);
                }
            }
        };
        let want = gradient_norm(Precision::FP32)?;
        approx::assert_relative_eq!(gradient_norm(Precision::FP16)?, want, max_relative = 0.005);
        approx::assert_relative_eq!(gradient_norm(Precision::BF16)?, want, max_relative = 0.04);
        approx::assert_relative_eq!(gradient_norm(Precision::MXFP8)?, want, max_relative = 0.3);
        Ok(())
    });
}

#[test]
fn watching_or_capturing_a_step_with_a_penalty_changes_no_bit() {
    on_each_device(|device| {
        let run = |mode: &str| -> Result<_> {
            let model = critic(device)?;
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(Precision::FP16);
            let loss = |[x]: &[Tensor; 1]| {
                let x = x.tracked()?;
                penalty(&model.forward(&x)?, &x)
            };
            let mut captured = Captured::new(loss).graph(mode == "captured");
            let mut watched = Run::new("penalty").watch(2);
            for _ in 0..5 {
                let batch = [[Tensor::randn(&[8, 4], device)?]];
                if mode == "watched" {
                    watched.step(&model, &mut optimizer, |x| captured.step(x, &batch))?;
                } else {
                    captured.step(&mut optimizer, &batch)?;
                }
            }
            assert_eq!(captured.obstacle(), None);
            Result::Ok(weights(&model))
        };
        assert_eq!([run("watched")?, run("captured")?], [run("plain")?, run("plain")?]);
        Ok(())
    });
}

#[test]
fn a_rounding_passes_a_second_derivative_straight_through() -> Result<()> {
    let x = tensor(&[1.0], &[], Device::Cpu).tracked()?;
    let y = (x.round_to(Format::FP8_E4M3, Format::FP8_E4M3)?.pow(2)? * 0.15)?;
    let slope = y.derivative(&x)?;
    assert_eq!([slope.item()?, gradient(&slope, &x)[0].into()], [0.3125; 2]);
    Ok(())
}

#[test]
fn a_layer_that_multiplied_in_fp8_is_refused_by_name() -> Result<()> {
    let layer = Linear::new(16, 16, Device::Cpu)?;
    let x = Tensor::randn(&[16, 16], Device::Cpu)?.tracked()?;
    let y = autocast("fp8-tensor+accumulator=h100".parse()?, || layer.forward(&x))?;
    assert_refused(y.derivative(&x), &["FP8", "keep_fp32"]);
    Ok(())
}

/// An op of one's own for a·eᵇ, with several ways to get its gradient.
#[derive(Clone, Copy)]
enum Scaled {
    FromSaved,
    FromIntermediate,
    ByLoop,
    ByLoopOrComposed,
}

impl Op for Scaled {
    fn name(&self) -> &'static str {
        "scaled"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let power = inputs[1].exp()?;
        let result = (&inputs[0] * &power)?;
        [&inputs[0], &inputs[1], &result, &power].into_iter().for_each(|x| context.save(x));
        Ok(result)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [_, b, result, power] = context.saved_all()?;
        let power = match self {
            Self::FromSaved => halfstep::no_grad(|| b.exp())?,
            Self::FromIntermediate => power.clone(),
            _ => Tensor::from_ndarray(&b.to_ndarray::<f64>()?.exp(), b.device())?,
        };
        Ok(vec![Some((grad * power)?), Some((grad * result)?)])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let Self::ByLoopOrComposed = self else { return self.backward(grad, context) };
        let [a, b] = context.saved_all()?;
        context.composed(grad, &[Some(a), Some(b)], |x| &x[0] * x[1].exp())
    }
}

#[test]
fn an_op_of_ones_own_has_the_right_second_derivative_or_says_why_not() -> Result<()> {
    let x = Tensor::randn(&[3], Device::Cpu)?;
    let check = |op: Scaled| {
        gradcheck(&[&x, &x.sin()?], |x| {
            let y = apply(op, &[&x[0], &x[1]])?;
            y.derivative(&x[0])? * y.derivative(&x[1])
        })
    };
    check(Scaled::FromSaved)?;
    check(Scaled::ByLoopOrComposed)?;
    assert_refused(check(Scaled::FromIntermediate), &["scaled", "neither an input nor the result"]);
    assert_refused(check(Scaled::ByLoop), &["scaled", "differentiable_backward"]);

    // Both inputs have the same storage, and only one of them is tracked.
    let x = tensor(&[0.0], &[], Device::Cpu).tracked()?;
    let slope = apply(Scaled::FromSaved, &[&x, &x.detach()])?.derivative(&x)?;
    assert_eq!((slope.item()?, gradient(&slope, &x)), (1.0, vec![0.0]));
    Ok(())
}
