//! Habits from PyTorch that would make a script silently train something else.

use halfstep::nn::{GroupNorm, Layer, LayerNorm, Linear, Module, Sequential, StateDict};
use halfstep::ops::Attention;
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Precision, autocast};

use super::*;

const CPU: Device = Device::Cpu;

#[test]
fn a_value_from_before_an_update_is_refused_unless_it_is_detached() {
    on_each_device(|device| {
        let weight = parameter(&[1.0, 2.0], &[1, 2], device);
        let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(0.1));
        let early = [weight.value(), weight.value().t()?, (weight.value() * 2)?];
        optimizer.backward(&early[0].sum(..)?)?;
        optimizer.step()?;
        for value in &early {
            let loss = (value.sum(..)? + weight.value().sum(..))?;
            assert_refused(optimizer.backward(&loss), &["before its last update", "value()"]);
        }
        optimizer.backward(&(weight.value() - early[0].detach())?.pow(2)?.sum(..)?)?;
        assert_near(&[optimizer.step()?.loss as f32], &[0.02]);
        Ok(())
    });
}

#[test]
fn an_old_value_of_another_optimizers_parameter_is_only_a_constant() -> Result<()> {
    let [a, b] = [2.0, 3.0].map(|x| parameter(&[x], &[], CPU));
    let [mut for_a, mut for_b] = [&a, &b].map(|x| Optimizer::new([x.clone()], Sgd::new(1.0)));
    let losses = [(a.value() * b.value())?, (a.value() * b.value())?];
    for (optimizer, loss) in [&mut for_a, &mut for_b].into_iter().zip(losses) {
        optimizer.backward(&loss)?;
        optimizer.step()?;
    }
    assert_eq!([a.value().item()?, b.value().item()?], [-1.0, 1.0]);
    Ok(())
}

#[test]
fn a_layer_in_a_closure_must_be_frozen_or_in_an_optimizer() -> Result<()> {
    let hidden = Linear::new(2, 2, CPU)?;
    let captured = hidden.clone();
    let model =
        Sequential::new().then(Linear::new(2, 2, CPU)?).map(move |x| x + captured.forward(x));
    let loss = || model.forward(&tensor(&[1.0, 2.0], &[1, 2], CPU))?.sum(..);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
    assert_refused(
        optimizer.backward(&loss()?),
        &["Sequential::map", "Sequential::then", "freeze"],
    );
    hidden.freeze("")?;
    optimizer.backward(&loss()?)?;

    hidden.unfreeze("")?;
    let before = values(&hidden.weight.value());
    let mut optimizer = optimizer.group(hidden.parameters(), Sgd::new(0.1));
    optimizer.backward(&loss()?)?;
    optimizer.step()?;
    assert_ne!(values(&hidden.weight.value()), before);

    // A copy would follow that layer, and an optimizer that is gone trains nothing.
    let x = tensor(&[1.0, 2.0], &[1, 2], CPU);
    assert_refused(model.deep_copy()?.forward(&x), &["shares with its original"]);
    drop(optimizer);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
    assert_refused(optimizer.backward(&loss()?), &["Sequential::map"]);
    hidden.freeze("")?;
    assert_eq!(values(&model.deep_copy()?.forward(&x)?), values(&model.forward(&x)?));
    Ok(())
}

#[test]
fn a_layer_after_the_semicolon_must_be_frozen_or_in_an_optimizer() -> Result<()> {
    struct Pair {
        first: Linear,
        second: Vec<Linear>,
        scale: f64,
    }
    halfstep::impl_module!(Pair { first; second, scale });
    let pair =
        Pair { first: Linear::new(2, 2, CPU)?, second: vec![Linear::new(2, 1, CPU)?], scale: 2.0 };
    let x = tensor(&[1.0, 2.0], &[1, 2], CPU);
    let loss = || pair.second.forward(&pair.first.forward(&x)?)? * pair.scale;
    let mut optimizer = Optimizer::new(pair.parameters(), Sgd::new(0.1));
    assert_refused(optimizer.backward(&loss()?), &["after the semicolon"]);
    pair.second.freeze("")?;
    optimizer.backward(&loss()?)
}

#[test]
fn masks_and_biases_that_are_given_twice_both_count() -> Result<()> {
    let zeros = Tensor::zeros(&[1, 1, 4, 1], DType::F32, CPU)?;
    let v = tensor(&[1.0, 2.0, 4.0, 8.0], &[1, 1, 4, 1], CPU);
    let mean =
        |attention: Attention| Result::<_>::Ok(values(&attention.apply(&zeros, &zeros, &v)?)[0]);
    let [a, b] = [[0, 1, 1, 1], [1, 1, 1, 0]].map(|x| ids(&x, &[1, 4], CPU));
    assert_near(&[mean(Attention::new().key_padding(&a).key_padding(&b))?], &[3.0]);
    assert_near(&[mean(Attention::new().mask(&a.ne(0)?).mask(&b.ne(0)?))?], &[3.0]);
    let bias = |x: &Tensor| x.ne(0)?.if_else(0.0, f64::NEG_INFINITY);
    assert_near(&[mean(Attention::new().bias(&bias(&a)?).bias(&bias(&b)?))?], &[3.0]);
    let tokens = ids(&[1, 5, 2, 0], &[1, 4], CPU);
    assert_refused(mean(Attention::new().key_padding(&tokens)), &["0 and 1", "5 at place 1"]);
    Ok(())
}

#[test]
fn soft_targets_of_three_axes_need_their_class_axis() -> Result<()> {
    let logits = Tensor::randn(&[2, 3, 5], CPU)?;
    assert_refused(halfstep::ops::cross_entropy(&logits, &logits.softmax(1)?), &["class_axis(1)"]);
    Ok(())
}

#[test]
fn a_file_that_is_overwritten_while_it_is_open_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("weights.safetensors");
    Linear::new(64, 64, CPU)?.save_weights(&file)?;
    let weights = StateDict::open(&file)?;
    std::fs::write(&file, "")?;
    assert_refused(weights.get("weight"), &["overwritten"]);
    Ok(())
}

#[test]
fn a_module_that_is_kept_in_fp32_stays_so_under_every_autocast() -> Result<()> {
    let [body, head, other] = [(); 3].map(|()| Linear::new(2, 2, CPU).unwrap());
    let [norm, other_norm] = [(); 2].map(|()| LayerNorm::new(2, CPU).unwrap());
    let x = tensor(&[1.0, 2.0], &[1, 2], CPU);
    let dtypes = || {
        let norms = [&norm, &other_norm].map(|norm| norm.forward_rounded(&x).unwrap().dtype());
        ([&body, &head, &other].map(|layer| layer.forward(&x).unwrap().dtype()), norms)
    };
    let all = || [body.parameters(), head.parameters(), norm.parameters()].concat();
    let keeping = Optimizer::new(all(), Sgd::new(0.1)).precision(Precision::BF16);
    let keeping = keeping.keep_fp32(head.parameters());
    let kept = ([DType::BF16, DType::F32, DType::BF16], [DType::F32, DType::BF16]);
    assert_eq!(autocast(Precision::BF16, dtypes), kept);
    let copy = head.deep_copy()?;
    assert_eq!(autocast(Precision::BF16, || copy.forward(&x))?.dtype(), DType::F32);
    let rival = Optimizer::new(other.parameters(), Sgd::new(0.1)).precision(Precision::BF16);
    assert_eq!(rival.autocast(dtypes), kept);

    // The latest optimizer of a model decides.
    let plain = Optimizer::new(all(), Sgd::new(0.1)).precision(Precision::BF16);
    let narrow = ([DType::BF16; 3], [DType::BF16; 2]);
    assert_eq!(autocast(Precision::BF16, dtypes), narrow);
    assert_eq!(keeping.autocast(dtypes).0, kept.0);
    assert_eq!(plain.autocast(dtypes), narrow);
    Ok(())
}

#[test]
fn losses_add_up_on_request_with_their_weights() {
    on_each_device(|device| {
        let weight = parameter(&[1.0], &[], device);
        let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(1.0)).sum_losses(true);
        optimizer.backward_weighted(&weight.value(), 4.0)?;
        optimizer.backward(&(weight.value() * 3)?)?;
        assert_eq!((optimizer.step()?.loss, weight.value().item()?), (7.0, -6.0));
        Ok(())
    });
}

#[test]
fn sizes_that_do_not_fit_an_image_are_named() -> Result<()> {
    let x = Tensor::randn(&[2, 6, 3, 3], CPU)?;
    assert_refused(GroupNorm::new(4, 6, CPU), &["4 groups", "6 channels"]);
    assert_refused(GroupNorm::new(0, 6, CPU), &["0 groups"]);
    assert_refused(GroupNorm::new(2, 4, CPU)?.forward(&x), &["group_norm", "[2, 6, 3, 3]"]);
    assert_refused(x.resize_bilinear2d([0, 2], false), &["resize_bilinear2d", "[0, 2]"]);
    assert_refused(x.adaptive_avg_pool2d([usize::MAX, 1]), &["each side"]);
    assert_refused(x.flatten(2)?.adaptive_max_pool2d([1, 1]), &["height, width"]);
    let none = x.narrow(0, 0, 0)?;
    assert_eq!(GroupNorm::new(2, 6, CPU)?.forward(&none)?.shape(), [0, 6, 3, 3]);
    assert_eq!(none.resize_bilinear2d([4, 5], true)?.shape(), [0, 6, 4, 5]);
    Ok(())
}
