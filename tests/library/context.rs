use halfstep::lab::with_portable_kernels;
use halfstep::nn::{Layer, Linear, Module, module_scope};
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Phase, Precision, autocast, recompute, record_launches};

use super::*;

/// A layer from one number to one, which multiplies by `weight`.
fn times(weight: f32, device: Device) -> Result<Linear> {
    let mut layer = Linear::new(1, 1, device)?;
    layer.weight.set(&tensor(&[weight], &[1, 1], device))?;
    layer.bias = None;
    Ok(layer)
}

fn fp16_but_for(kept: Vec<Parameter>) -> Optimizer {
    Optimizer::new(kept.clone(), Sgd::new(0.1)).precision(Precision::FP16).keep_fp32(kept)
}

#[test]
fn the_order_of_independent_layers_does_not_change_an_ops_precision() {
    on_each_device(|device| {
        let layers = [times(1000.0, device)?, times(1000.0, device)?, times(1.0, device)?];
        let optimizer = fp16_but_for(layers[..2].parameters());
        let x = tensor(&[1.0], &[1, 1], device);
        for order in [[0, 1, 2], [2, 0, 1], [1, 2, 0]] {
            let scores = optimizer.autocast(|| {
                let mut outputs = [None, None, None];
                for i in order {
                    outputs[i] = Some(layers[i].forward(&x)?);
                }
                let [q, k, _] = outputs.map(Option::unwrap);
                q.matmul(&k.t()?)
            })?;
            assert_eq!(values(&scores), [1e6], "{order:?}");
        }
        Ok(())
    });
}

#[test]
fn a_parameter_comes_before_a_scope_and_a_scope_before_an_input() {
    on_each_device(|device| {
        let kept = times(1.0, device)?;
        let plain = times(1.0, device)?;
        let x = tensor(&[1.0], &[1, 1], device);
        fp16_but_for(kept.parameters()).autocast(|| {
            let y = kept.forward(&x)?;
            assert_eq!(y.matmul(&x)?.dtype(), DType::F32);
            assert_eq!(x.matmul(&y)?.dtype(), DType::F32);
            assert_eq!(x.matmul(&x)?.dtype(), DType::F16);
            assert_eq!(module_scope(&plain, || y.matmul(&x))?.dtype(), DType::F16);
            assert_eq!(module_scope(&kept, || x.matmul(&x))?.dtype(), DType::F32);
            assert_eq!(module_scope(&kept, || plain.forward(&x))?.dtype(), DType::F16);
            Ok(())
        })
    });
}

#[test]
fn recomputation_runs_the_kernels_of_its_first_run() {
    on_each_device(|device| {
        let x = Tensor::randn(&[256, 256], device)?.tracked()?;
        let (_, launches) = record_launches(|| {
            let forward = || recompute(&x, |x| x.matmul(x)?.tanh());
            let y = with_portable_kernels(|| autocast(Precision::FP16, forward))?;
            y.sum(..)?.gradients(&[&x])
        })?;
        let kernels = |phase| {
            let matmul = launches.iter().find(|x| x.name == "matmul" && x.phase == phase).unwrap();
            matmul.cuda.iter().map(|kernel| kernel.name.clone()).collect::<Vec<_>>()
        };
        assert_eq!(kernels(Phase::Recompute), kernels(Phase::Forward));
        Ok(())
    });
}
