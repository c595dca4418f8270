//! Faults that are planted in small networks, and what the lab says about them.

use halfstep::lab::{Fault, Finding, Outcome};
use halfstep::nn::{Embedding, Layer, LayerNorm, Linear, Module};
use halfstep::ops::{cross_entropy, linear, mse_loss};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Phase, seed};

use super::watcher::{quiet, step};
use super::*;

struct Net {
    stem: Linear,
    middle: Linear,
    norm: LayerNorm,
    head: Linear,
}
halfstep::impl_module!(Net { stem, middle, norm, head });

#[derive(Clone, Copy)]
struct Plan {
    recipe: &'static str,
    kept: Option<&'static str>,
    /// The factor on the middle layer's initial weights. The norm after that layer takes it out
    /// again.
    gain: f64,
    /// The activation after the stem, which also gets the step's number.
    stem: fn(&Tensor, u64) -> Result<Tensor>,
    lr: f64,
    steps: u64,
}

const HEALTHY: Plan =
    Plan { recipe: "fp16", kept: None, gain: 1.0, stem: |x, _| x.tanh(), lr: 0.02, steps: 12 };

/// Trains the network, and returns the outcome and the text of its report.
fn train(plan: Plan, device: Device) -> Result<(Outcome, String)> {
    seed(1);
    let layer = |inputs, outputs| Linear::new(inputs, outputs, device);
    let stem = layer(4, 16)?;
    let middle = layer(16, 16)?;
    let head = layer(16, 1)?;
    middle.weight.set(&(middle.weight.value() * plan.gain)?)?;
    let net = Net { stem, middle, norm: LayerNorm::new(16, device)?, head };
    let mut optimizer = Optimizer::new(net.parameters(), AdamW::new(plan.lr).weight_decay(0.0))
        .precision(plan.recipe.parse()?)
        .keep_fp32(plan.kept.map_or(Ok(Vec::new()), |path| net.parameters_matching(path))?);
    let folder = tempfile::tempdir().unwrap();
    let mut run = quiet(5).in_folder(&folder)?;
    for number in 1..=plan.steps {
        let x = Tensor::randn(&[32, 4], device)?;
        let y = x.sum(halfstep::ops::keep(1))?;
        step(&mut run, &net, &mut optimizer, || {
            let hidden = net.middle.forward(&(plan.stem)(&net.stem.forward(&x)?, number)?)?;
            mse_loss(&net.head.forward(&net.norm.forward(&hidden)?)?, &y)
        })?;
    }
    Ok((run.finish()?, std::fs::read_to_string(folder.path().join("report.html")).unwrap()))
}

/// Asserts what the most serious finding is, that the report shows it, and that each of `cures`
/// leaves no finding.
#[track_caller]
fn assert_found(plan: Plan, want: (Fault, &str, Phase), advice: &str, cures: &[Plan]) {
    on_each_device(|device| {
        let (outcome, report) = train(plan, device)?;
        let Finding { fault, module, phase, cure, .. } =
            outcome.findings.first().expect("a finding");
        let got = (*fault, module.as_deref().unwrap(), phase.unwrap());
        assert!(got == want && cure.contains(advice), "{:#?}", outcome.findings);
        assert!(report.contains(&format!("{fault} in {}", want.1)) && report.contains(advice));
        for &cure in cures {
            let findings = train(cure, device)?.0.findings;
            assert!(findings.is_empty(), "{}: {findings:#?}", cure.recipe);
        }
        Ok(())
    });
}

#[test]
fn a_healthy_run_raises_nothing() {
    on_each_device(|device| {
        for recipe in ["fp32", "tf32", "bf16", "fp16", "bf16-kahan", "bf16-stochastic", "fp8"] {
            let steps = if device == Device::Cpu { 400 } else { 12 };
            let (outcome, report) = train(Plan { recipe, steps, ..HEALTHY }, device)?;
            assert!(outcome.findings.is_empty(), "{recipe}: {:#?}", outcome.findings);
            assert!(
                outcome.loss.unwrap() < outcome.curve("loss")[0].1 / 2.0
                    && report.contains("None.")
            );
        }
        Ok(())
    });
}

#[test]
fn a_layer_that_overflows_fp16_is_named() {
    let plan = Plan { gain: 2e5, ..HEALTHY };
    let cures = [Plan { recipe: "bf16", ..plan }, Plan { kept: Some("middle"), ..plan }];
    assert_found(plan, (Fault::NotFinite, "middle", Phase::Forward), "--keep-fp32", &cures);
}

#[test]
fn gradients_that_underflow_are_named() {
    // Only the stem's gradients are tiny. The layers after it get gradients of a usual size.
    let stem = |x: &Tensor, _| x.tanh()?.detach() + (x * 2e-7)?;
    let plan = Plan { recipe: "fp16-unscaled", stem, ..HEALTHY };
    let cures = [Plan { recipe: "fp16", ..plan }, Plan { recipe: "bf16", ..plan }];
    assert_found(plan, (Fault::Underflow, "stem", Phase::Backward), "loss scale", &cures);
}

#[test]
fn updates_that_are_lost_are_named() {
    let plan = Plan { recipe: "bf16-pure", gain: 1e3, ..HEALTHY };
    let cures = [
        Plan { recipe: "bf16-kahan", ..plan },
        Plan { recipe: "bf16-stochastic", ..plan },
        Plan { kept: Some("middle"), ..plan },
    ];
    assert_found(plan, (Fault::LostUpdates, "middle", Phase::Optimizer), "bf16-kahan", &cures);
}

#[test]
fn a_fault_that_fp32_has_too_is_not_blamed_on_the_format() {
    let plan = Plan { stem: |x, step| if step < 4 { x.tanh() } else { x.log() }, ..HEALTHY };
    assert_found(plan, (Fault::NotFinite, "stem", Phase::Forward), "guard", &[]);
    let plan = Plan { recipe: "bf16", stem: |x, _| (x * 0)?.sqrt(), ..HEALTHY };
    assert_found(plan, (Fault::NotFinite, "stem", Phase::Backward), "guard", &[]);
    assert_eq!(train(plan, Device::Cpu).unwrap().0.findings[0].op.as_deref(), Some("sqrt"));
}

#[test]
fn a_static_scale_that_is_too_high_and_a_dynamic_one_that_collapses_are_told_apart() {
    let plan = Plan { recipe: "fp16+loss-scale=1e9", ..HEALTHY };
    assert_found(plan, (Fault::NotFinite, "head", Phase::Backward), "lower the loss scale", &[]);
    // The stem's output is of a usual size, and only its gradient is large.
    let stem = |x: &Tensor, _| {
        let steep = (x.to_dtype(DType::F32)? * 1e8)?;
        (&steep - steep.detach())? + x.tanh()?
    };
    let plan = Plan { stem, steps: 20, ..HEALTHY };
    assert_found(plan, (Fault::ScaleCollapse, "stem", Phase::Backward), "bf16", &[]);
}

#[test]
fn a_spike_is_found_at_its_step() {
    let stem = |x: &Tensor, step| x.tanh()? * if step == 90 { -1.0 } else { 1.0 };
    let findings = train(Plan { stem, steps: 100, ..HEALTHY }, Device::Cpu).unwrap().0.findings;
    assert_eq!(
        findings.iter().map(|x| (x.fault, x.step)).collect::<Vec<_>>(),
        [(Fault::LossSpike, 90)]
    );
}

#[test]
fn the_modules_that_a_cure_names_make_the_step_finite() {
    type Case = (&'static str, [f32; 3], fn(&[Linear; 3], &Tensor) -> Result<Tensor>);
    let chain = |net: &[Linear; 3], x: &Tensor| {
        net.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))
    };
    let cases: [Case; 4] = [
        // The gradient that overflows is that of the first layer's output.
        ("keep 0 in", [1e-3, 3e4, 3e1], chain),
        ("keep 2, 1 in", [1e3, 1e3, 1e-4], chain),
        ("keep 0 in", [1e3, 1.0, 1.0], |net, x| {
            let large = net[0].forward(x)?;
            let other = net[1].forward(x)?;
            (&large * &large)?.log()? + other
        }),
        ("inside autocast", [1.0; 3], |net, x| {
            net[0].forward(&(x * 1e3)?.matmul(&(x * 1e3)?)?.log()?)
        }),
    ];
    on_each_device(|device| {
        for (advice, weights, forward) in cases {
            let net = weights.map(|w| {
                let layer = Linear::new(1, 1, device).unwrap().without_bias();
                layer.weight.set(&tensor(&[w], &[1, 1], device)).map(|()| layer).unwrap()
            });
            let mut optimizer = Optimizer::new(net.parameters(), AdamW::new(0.0))
                .precision("fp16-unscaled".parse()?);
            let x = tensor(&[1.0], &[1, 1], device);
            let mut run = quiet(0);
            step(&mut run, &net, &mut optimizer, || forward(&net, &x)?.sum(..))?;
            let Finding { cure, module, .. } = &run.findings()[0];
            assert!(cure.contains(advice), "{:?}", run.findings());
            assert!(weights != [1e3, 1.0, 1.0] || module.as_deref() == Some("0"));
        }
        Ok(())
    });
}

#[test]
fn moments_that_underflow_are_named() {
    let plan = Plan {
        recipe: "bf16+moments=fp8e4m3",
        stem: |x, _| (x * 1e-3)?.tanh(),
        steps: 1,
        ..HEALTHY
    };
    on_each_device(|device| {
        let findings = train(plan, device)?.0.findings;
        assert!(
            findings[0].op.as_deref() == Some("moment") && findings[0].cure.contains("moments"),
            "{findings:?}"
        );
        assert!(train(Plan { recipe: "bf16+moments=bf16", ..plan }, device)?.0.findings.is_empty());
        Ok(())
    });
}

#[test]
fn a_cast_of_the_models_own_does_not_round_in_the_fp32_replay() {
    let stem = |x: &Tensor, _| (x.to_dtype(DType::F32)? * 1e6)?.to_dtype(DType::F16)? * 1e-6;
    let plan = Plan { stem, steps: 1, ..HEALTHY };
    assert_found(plan, (Fault::NotFinite, "stem", Phase::Forward), "inside autocast", &[]);
}

#[test]
fn a_gradient_that_vanishes_at_a_minimum_is_not_called_inexact() -> Result<()> {
    let model = Linear::new(8, 8, Device::Cpu)?;
    let mut run = quiet(5);
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01).weight_decay(0.0))
        .precision("bf16".parse()?);
    for _ in 0..1000 {
        let x = Tensor::randn(&[32, 8], Device::Cpu)?;
        step(&mut run, &model, &mut optimizer, || mse_loss(&model.forward(&x)?, &x)? - 2)?;
    }
    let outcome = run.finish()?;
    assert!(
        outcome.last("gradient_error") > Some(0.5) && outcome.findings.is_empty(),
        "{:?}",
        outcome.findings
    );
    Ok(())
}

#[test]
fn gradients_that_too_few_fraction_bits_spoil_are_found() {
    let findings =
        train(Plan { recipe: "e8m0", steps: 30, ..HEALTHY }, Device::Cpu).unwrap().0.findings;
    assert_eq!(findings.iter().map(|x| x.fault).collect::<Vec<_>>(), [Fault::GradientError]);
}

#[test]
fn findings_and_reports_write_numbers_as_a_person_would() -> Result<()> {
    let texts = |plan| {
        let (outcome, report) = train(plan, Device::Cpu)?;
        Ok::<_, halfstep::Error>((outcome.findings[0].to_string(), report))
    };
    let (finding, report) = texts(Plan { gain: 2e5, steps: 1, ..HEALTHY })?;
    assert!(finding.contains("overflows fp16, whose largest value is 65504."), "{finding}");
    assert!(report.contains("1 step, 1 skipped") && !report.contains("1 steps"));

    // In FP32 the terms of the gradient nearly cancel. With `x` flushed to zero, they do not.
    let w = parameter(&[1.0], &[1, 1], Device::Cpu);
    let mut optimizer = Optimizer::new([w.clone()], AdamW::new(0.0)).precision("e3m2".parse()?);
    let mut run = quiet(1);
    let x = tensor(&[0.01], &[1, 1], Device::Cpu);
    step(&mut run, &w, &mut optimizer, || {
        let difference = (linear(&x, &w.value(), None)? - 0.01)?;
        (difference * w.value())?.sum(..)? - (w.value() * 0.01005)?.sum(..)?
    })?;
    let evidence = &run.findings()[0].evidence;
    assert_eq!(
        evidence,
        "100% of the values in its linear input are too small for e3m2, whose smallest positive \
         value is 0.0625, and compared with FP32, the gradient of (model) is off by 400 times \
         its size. In this step, keeping (model) in FP32 removes 100% of the gradient's error, the \
         most of any module. What keeping it does to a whole run has not been tested."
    );
    Ok(())
}

#[test]
fn the_cure_for_underflow_suits_the_kind_of_format() -> Result<()> {
    // Each of these formats keeps the first input, and flushes the others to zero.
    let mut inputs = [0.2 / 256.0; 256];
    inputs[0] = 3.0 / 256.0;
    let x = tensor(&inputs, &[1, 256], Device::Cpu);
    for (recipe, advice) in [
        ("fp32+forward=fixed16.8", "+forward=fixed16.8-stochastic"),
        ("fp32+forward-inputs=fixed16.8", "+forward-inputs=fixed16.8-stochastic"),
        ("fp32+forward=e2m1-scaled", "Cure: scale smaller groups"),
        ("fp32+forward=fp8e4m3", "Cure: scale each tensor"),
    ] {
        let w = parameter(&[1.0; 256], &[1, 256], Device::Cpu);
        let mut optimizer = Optimizer::new([w.clone()], AdamW::new(0.0)).precision(recipe.parse()?);
        let mut run = quiet(1);
        step(&mut run, &w, &mut optimizer, || linear(&x, &w.value(), None)?.sum(..))?;
        let finding = run.findings()[0].to_string();
        assert!(finding.contains(advice), "{recipe}: {finding}");
    }
    Ok(())
}

#[test]
fn a_tied_output_head_is_told_from_its_embedding() {
    struct Tied {
        tokens: Embedding,
        middle: Linear,
    }
    halfstep::impl_module!(Tied { tokens, middle });

    on_each_device(|device| {
        // `early` scales what leaves the embedding, `late` what enters the head, and `last` the loss.
        let finding = |early: f64, late: f64, last: f64| {
            seed(1);
            let net =
                Tied { tokens: Embedding::new(8, 8, device)?, middle: Linear::new(8, 8, device)? };
            let mut optimizer = Optimizer::new(net.parameters(), AdamW::new(0.0))
                .precision("fp16-unscaled".parse()?);
            let ids = Tensor::arange(0..8, device)?;
            let mut run = quiet(1);
            step(&mut run, &net, &mut optimizer, || {
                let x = (net.tokens.forward(&ids)? * early)?;
                let x = (net.middle.forward(&x)?.to_dtype(DType::F32)? * late)?;
                cross_entropy(&linear(&x, &net.tokens.weight.value(), None)?, &ids)? * last
            })?;
            let finding = run.findings()[0].clone();
            // The path stays one that `keep_fp32` can be given.
            assert_eq!(finding.module.as_deref(), Some("tokens"), "{finding}");
            let stored: Finding = serde_json::from_value(serde_json::json!(finding)).unwrap();
            Ok::<_, halfstep::Error>(stored.to_string())
        };
        for (text, want) in [
            (finding(f64::INFINITY, 1.0, 1.0)?, "a non-finite value in tokens (mul"),
            (
                finding(1.0, 1e6, 1.0)?,
                "in the output head (linear, forward), which shares the weights of tokens.",
            ),
            (
                finding(1.0, 1.0, 1e-9)?,
                "underflow in the output head (cross_entropy, backward), which",
            ),
        ] {
            assert!(text.contains(want), "{text}");
        }
        Ok(())
    });
}
