use halfstep::models::{Config, GptConfig, LlamaConfig};
use halfstep::nn::Module;
use halfstep::ops::{self, Activation, Affine};
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{
    LossScale, Parameter, Phase, Precision, autocast, no_grad, recompute, record_launches, seed,
};

use super::*;

/// Names the kernels that a second block adds to both passes of a model, in alphabetical order.
fn kernels_of_a_block(config: fn(usize) -> Config, device: Device) -> halfstep::Result<String> {
    let ids = Tensor::from_slice(&[1i64, 2, 3], &[1, 3], device)?;
    let names = |layers| {
        let model = config(layers).create(device)?;
        let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
        let launches = record_launches(|| optimizer.backward(&model.loss(&ids, &ids)?))?.1;
        Ok::<_, halfstep::Error>(launches.into_iter().map(|launch| launch.name).collect::<Vec<_>>())
    };
    let mut added = names(2)?;
    for name in names(1)? {
        added.remove(added.iter().position(|&other| other == name).unwrap());
    }
    added.sort_unstable();
    added.dedup();
    Ok(added.join(" "))
}

#[test]
fn a_block_launches_no_elementwise_kernel_in_fp32() {
    on_each_device(|device| {
        let config = |layers| Config::Gpt(GptConfig::new(8, 4, layers, 2, 8));
        let fused = "attention attention_grad layer_norm matmul norm_grad sum";
        assert_eq!(kernels_of_a_block(config, device)?, fused);
        Ok(())
    });
}

#[test]
fn a_block_of_qwen3_fuses_its_heads_norms_and_its_gates_gradients() {
    on_each_device(|device| {
        let config = |layers| Config::Llama(LlamaConfig::qwen3(8, 4, layers, 2, 24));
        let fused = "attention attention_grad matmul norm_grad rms_norm rms_norm_rotary \
                     rms_norm_rotary_grad sum swiglu swiglu_grad";
        assert_eq!(kernels_of_a_block(config, device)?, fused);
        Ok(())
    });
}

#[test]
fn a_block_of_gemma_fuses_its_gate() {
    on_each_device(|device| {
        let config = |layers: usize| {
            super::families::read("gemma3_text", serde_json::json!({ "num_hidden_layers": layers }))
                .unwrap()
        };
        let kernels = kernels_of_a_block(config, device)?;
        assert!(kernels.contains(" geglu geglu_grad ") && !kernels.contains("gelu"), "{kernels}");
        Ok(())
    });
}

#[test]
fn the_chunked_head_holds_one_chunk_of_logits() {
    let x = Tensor::randn(&[512, 4], Device::Cpu).unwrap();
    let weight = Tensor::randn(&[1000, 4], Device::Cpu).unwrap();
    let x = x.tracked().unwrap();
    let targets = Tensor::arange(0..512, Device::Cpu).unwrap();
    let both_passes =
        || ops::CrossEntropy::new().apply_linear(&x, &weight, &targets, 32)?.gradients(&[&x]);
    let launches = record_launches(both_passes).unwrap().1;
    let largest = launches.iter().map(|launch| launch.bytes).max().unwrap();
    assert_eq!(largest, 2 * 32 * 1000 * 4, "the gradient reads and writes a chunk");
    assert!(
        launches.iter().all(|launch| (launch.name, launch.phase) != ("matmul", Phase::Backward))
    );
}

#[test]
fn the_chunked_head_rounds_its_gradient_at_the_loss_scale() {
    on_each_device(|device| {
        seed(2);
        let x = Tensor::randn(&[9, 8], device)?;
        let targets = Tensor::arange(0..9, device)?;
        let start = Tensor::randn(&[20, 8], device)?;
        let step = |scale: f64, chunk: usize, recomputed: bool| {
            let weight = Parameter::new(&start)?;
            let optimizer =
                Optimizer::new([weight.clone()], Sgd::new(0.1)).precision(Precision::FP16);
            let mut optimizer = optimizer.loss_scale(LossScale::Static(scale));
            let targets = targets.clone();
            let head = move |x: &Tensor| {
                ops::CrossEntropy::new().apply_linear(x, &weight.value(), &targets, chunk)
            };
            let unwatched = no_grad(|| optimizer.autocast(|| head(&x)))?.item()?;
            optimizer.backward(
                &optimizer.autocast(|| if recomputed { recompute(&x, head) } else { head(&x) })?,
            )?;
            optimizer.step().inspect(|step| assert_eq!(step.loss, unwatched))
        };
        for scale in [1e-9, 1e-5, 1024.0] {
            let chunked = step(scale, 4, false)?;
            let whole = step(scale, 9, false)?;
            assert_near(&[chunked.grad_norm as f32], &[whole.grad_norm as f32]);
            assert_eq!(chunked.grad_norm == 0.0, scale == 1e-9);
            assert_eq!(chunked, step(scale, 4, true)?);
        }
        assert!(step(1e9, 4, false)?.skipped);
        Ok(())
    });
}

#[test]
fn tf32_rounds_a_matmuls_inputs_in_both_passes_and_nothing_else() {
    on_each_device(|device| {
        // This value is halfway between two TF32 numbers.
        let given = 1.0 + 2f32.powi(-11);
        let rounded = 1.0 + 2f32.powi(-10);
        let a = tensor(&[given], &[1, 1], device);
        let b = tensor(&[1.0], &[1, 1], device).tracked()?;
        let y = autocast(Precision::TF32, || a.matmul(&b))?;
        assert_eq!((y.dtype(), values(&y)), (DType::F32, vec![rounded]));
        assert_eq!(values(&y.gradients(&[&b])?[0]), [rounded]);
        assert_eq!(values(&autocast(Precision::TF32, || &a * &b)?), [given]);
        assert_eq!(
            values(&autocast(Precision::TF32, || autocast(Precision::FP32, || a.matmul(&b)))?),
            [given]
        );
        Ok(())
    });
}

#[test]
fn what_does_not_fit_a_fused_op_is_named() {
    on_each_device(|device| {
        let x = Tensor::randn(&[3, 4], device)?;
        let weight = Tensor::randn(&[5, 4], device)?;
        let layer = Affine::new(&weight, None);
        let targets = Tensor::arange(3..6, device)?;
        assert_refused(layer.clone().plus(&x).apply(&x), &["residual", "[3, 4]", "[3, 5]"]);
        assert_refused(ops::mlp(&x, &layer, Activation::Relu, &layer), &["linear", "[3, 5]"]);
        assert_refused(ops::mlp(&x, &layer.clone().plus(&x), Activation::Relu, &layer), &["mlp"]);
        assert_refused(
            ops::CrossEntropy::new().apply_linear(&x, &weight, &targets, 2),
            &["target 5"],
        );
        assert_refused(ops::CrossEntropy::new().apply_linear(&x, &weight, &targets, 0), &["chunk"]);
        Ok(())
    });
}

#[test]
fn the_chunked_head_loses_nothing_to_a_scale_that_it_could_not_expect() {
    on_each_device(|device| {
        let x = Tensor::ones(&[64, 1], DType::F32, device)?;
        let weight = tensor(&[0.0, -15.0], &[2, 1], device).tracked()?;
        let targets = Tensor::zeros(&[64], DType::I64, device)?;
        let loss = autocast(Precision::FP16, || {
            ops::CrossEntropy::new().apply_linear(&x, &weight, &targets, 8)
        })?;
        // Each row's share of this gradient is far below FP16's least number.
        let gradient = values(&(loss * 65536)?.gradients(&[&weight])?[0])[1];
        assert!((gradient / 65536.0 / (-15f32).exp() - 1.0).abs() < 1.0 / 1024.0, "{gradient}");
        Ok(())
    });
}

#[test]
fn fp16_inside_a_fused_op_needs_loss_scaling_too() {
    let x = Tensor::randn(&[4, 3], Device::Cpu).unwrap();
    let weight = Parameter::new(&Tensor::randn(&[3, 3], Device::Cpu).unwrap()).unwrap();
    let loss = autocast(Precision::FP16, || {
        Affine::new(&weight.value(), None).plus(&x).apply(&x)?.sum(..)
    });
    assert_refused(
        Optimizer::new([weight], Sgd::new(0.1)).backward(&loss.unwrap()),
        &["loss scaling"],
    );
}
