use halfstep::data::Dataset;
use halfstep::nn::{BatchNorm, Conv2d, Dropout, Init, Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Phase, Precision, eval_mode, gradcheck, record_launches};

use super::*;

#[derive(Clone)]
struct Net {
    body: Sequential,
    body_too: Option<Linear>,
    head: Linear,
    tied: Parameter,
}
halfstep::impl_module!(Net { body, body_too, head, tied });

fn net(device: Device) -> Result<Net> {
    let body = Sequential::new()
        .then(Linear::new(3, 4, device)?)
        .map(Tensor::tanh)
        .then(BatchNorm::new(4, device)?);
    let head = Linear::new(4, 2, device)?;
    Ok(Net { body, body_too: Some(Linear::new(1, 1, device)?), tied: head.weight.clone(), head })
}

fn all_values(module: &impl Module) -> Vec<Vec<f32>> {
    module.parameters().iter().map(|parameter| values(&parameter.value())).collect()
}

#[test]
fn batch_norm_trains_on_the_batch_and_evaluates_on_its_running_statistics() {
    on_each_device(|device| {
        let mut norm = BatchNorm::new(2, device)?;
        norm.momentum = 1.0;
        norm.epsilon = 0.0;
        norm.weight.set(&tensor(&[2.0, 1.0], &[2], device))?;
        norm.bias.set(&tensor(&[0.0, 5.0], &[2], device))?;
        let x = tensor(&[1.0, 3.0, 0.0, 0.0, 1.0, 3.0, 4.0, 4.0], &[2, 2, 1, 2], device);
        assert_near(&values(&norm.forward(&x)?), &[-2.0, 2.0, 4.0, 4.0, -2.0, 2.0, 6.0, 6.0]);
        assert_near(&values(&norm.running_var.value()), &[1.3333, 5.3333]);
        let one = tensor(&[4.0, 2.0], &[1, 2], device);
        assert_near(&values(&eval_mode(|| norm.forward(&one))?), &[3.4641, 5.0]);
        assert_refused(norm.forward(&one), &["batch_norm", "more than one value"]);
        assert_refused(norm.forward(&x.flatten(1)?), &["batch_norm", "[2, 4]"]);
        Ok(())
    });
    let norm = BatchNorm::new(3, Device::Cpu).unwrap();
    gradcheck(&[&Tensor::randn(&[2, 3, 2], Device::Cpu).unwrap()], |x| norm.forward(&x[0]))
        .unwrap();
}

#[test]
fn running_statistics_move_once_under_recomputation_and_stay_finite() {
    on_each_device(|device| {
        let norm = BatchNorm::new(1, device)?;
        let mut optimizer =
            Optimizer::new(norm.parameters(), AdamW::new(0.1)).precision(Precision::FP16);
        for (batch, skipped) in [([9.0, 11.0], false), ([9.0, f32::INFINITY], true)] {
            let loss = optimizer.autocast(|| {
                norm.forward_recomputed(&tensor(&batch, &[2, 1], device))?.pow(2)?.mean(..)
            })?;
            optimizer.backward(&loss)?;
            assert_eq!(optimizer.step()?.skipped, skipped);
            assert_near(
                &[values(&norm.running_mean.value()), values(&norm.running_var.value())].concat(),
                &[1.0, 1.1],
            );
        }
        Ok(())
    });
}

#[test]
fn eval_mode_turns_dropout_off_and_is_replayed() {
    on_each_device(|device| {
        let x = Tensor::ones(&[1, 1, 50, 1], DType::F32, device)?.tracked()?;
        let layers = Sequential::new()
            .then(Dropout::new(0.5))
            .map(|x| x * halfstep::ops::Attention::new().dropout(0.5).apply(x, x, x)?);
        assert!(values(&layers.forward(&x)?).contains(&0.0));
        let y = eval_mode(|| layers.forward_recomputed(&x))?;
        assert_near(&[values(&y), gradient(&y, &x)].concat(), &[[1.0; 50], [2.0; 50]].concat());
        Ok(())
    });
}

#[test]
fn frozen_weights_keep_their_bits_and_cost_no_moments_and_no_gradient_launch() {
    on_each_device(|device| {
        let model = Sequential::new()
            .then(Conv2d::new(1, 2, 1, device)?)
            .map(|x| x.flatten(1))
            .then(Linear::new(2, 3, device)?)
            .then(Linear::new(3, 1, device)?);
        let x = Tensor::randn(&[5, 1, 1, 1], device)?.tracked()?;
        let step = || {
            let mut optimizer =
                Optimizer::new(model.parameters(), AdamW::new(0.1)).precision(Precision::BF16);
            let loss = optimizer.autocast(|| model.forward(&x)?.sum(..))?;
            let launches = record_launches(|| optimizer.backward(&loss))?.1;
            optimizer.step()?;
            let is_product = |name: &str| name == "matmul" || name.starts_with("conv");
            let matmuls =
                launches.iter().filter(|x| is_product(x.name) && x.phase == Phase::Backward);
            Ok::<_, halfstep::Error>((matmuls.count(), optimizer.state_bytes() / 8))
        };
        assert_eq!(step()?, (5, 4 + 9 + 4));
        // Gradients still pass through a frozen layer to those before it.
        model.freeze("2")?;
        let before = all_values(&model);
        assert_eq!(step()?, (4, 4 + 4));
        let kept: Vec<bool> =
            before.iter().zip(all_values(&model)).map(|(before, after)| *before == after).collect();
        assert_eq!(kept, [false, false, true, true, false, false]);
        model.freeze("")?;
        model.unfreeze("3.weight")?;
        assert_eq!(step()?, (1, 3));
        Ok(())
    });
}

#[test]
fn paths_match_whole_names_and_must_match_something() {
    let model = net(Device::Cpu).unwrap();
    let paths: Vec<_> = model.named_parameters().into_iter().map(|(path, _)| path).collect();
    assert_eq!(
        paths.join(" "),
        "body.0.weight body.0.bias body.2.weight body.2.bias body_too.weight body_too.bias head.weight head.bias"
    );
    assert_eq!(
        ["body", "body.2", "tied"].map(|path| model.parameters_at(path).unwrap().len()),
        [4, 2, 1]
    );
    for path in ["bod", "body.1", "body.2.running_mean", "weight"] {
        assert_refused(model.freeze(path), &[path, "body.0.weight"]);
    }
}

#[test]
fn weights_and_buffers_load_whole_or_in_part_and_a_failed_load_changes_nothing() {
    on_each_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let saved = net(device)?;
        let x = Tensor::randn(&[6, 3], device)?;
        let file = folder.path().join("net.safetensors");
        saved.body.forward(&x)?;
        saved.save_weights(&file)?;
        let output = |model: &Net| {
            eval_mode(|| model.head.forward(&model.body.forward(&x)?)).map(|y| values(&y))
        };
        let whole = net(device)?;
        whole.load_weights(&file)?;
        assert_eq!(output(&whole)?, output(&saved)?);

        let other = Net { body_too: None, tied: parameter(&[1.0], &[], device), ..net(device)? };
        let misshapen = Net { head: Linear::new(4, 3, device)?, ..other.clone() };
        let before = all_values(&other);
        assert_refused(other.load_weights(&file), &["net.safetensors", "tied", "body_too.weight"]);
        assert_refused(misshapen.load_some_weights(&file), &["head.weight", "[2, 4]", "[3, 4]"]);
        assert_refused(other.load_weights(folder.path().join("nothing")), &["nothing"]);
        assert_eq!(all_values(&other), before);
        let mismatch = other.load_some_weights(&file)?;
        assert_eq!(
            (mismatch.missing.join(" "), mismatch.unused.join(" ")),
            ("tied".into(), "body_too.bias body_too.weight".into())
        );
        assert_eq!(output(&other)?, output(&saved)?);
        Ok(())
    });
}

#[test]
fn initialisers_have_their_variances() {
    for (init, variance) in [
        (Init::Normal(3.0), 9.0),
        (Init::Uniform(3.0), 3.0),
        (Init::KaimingNormal, 2.0 / 80.0),
        (Init::XavierUniform, 2.0 / 880.0),
    ] {
        let x = init.tensor(&[200, 20, 2, 2], Device::Cpu).unwrap();
        // Four standard errors of the mean square of 16,000 normal values.
        approx::assert_relative_eq!(
            x.pow(2).unwrap().mean(..).unwrap().item().unwrap(),
            variance,
            max_relative = 0.045
        );
    }
}

#[test]
fn an_epoch_has_every_row_once_with_its_label() {
    on_each_device(|device| {
        let labels = Tensor::arange(0..23, device)?;
        let data =
            Dataset::new([(labels.unsqueeze(1)? * tensor(&[1.0, -1.0], &[2], device))?, labels])?;
        let (training, held_out) = data.shuffled(1).split(0.2)?;
        let epoch = |data: &Dataset<2>| {
            let batches = data.batches(8).map(Result::unwrap);
            let batches =
                batches.inspect(|[x, y]| assert_eq!(values(&x.max(1).unwrap()), values(y)));
            batches.map(|[_, y]| y.to_vec::<i64>().unwrap()).collect::<Vec<_>>()
        };
        let first = epoch(&training.shuffled(1));
        assert_eq!(first.iter().map(Vec::len).collect::<Vec<_>>(), [8, 8, 2]);
        assert!(first == epoch(&training.shuffled(1)) && first != epoch(&training.shuffled(2)));
        let mut all = [first, epoch(&held_out)].concat().concat();
        all.sort();
        assert_eq!(all, (0..23).collect::<Vec<_>>());
        assert_refused(data.batches(0).next().unwrap(), &["batches", "0"]);
        assert_refused(data.split(1.5), &["split", "1.5"]);
        assert_refused(
            Dataset::new([Tensor::arange(0..2, device)?, Tensor::arange(0..3, device)?]),
            &["i64[2]", "i64[3]"],
        );
        Ok(())
    });
}

#[test]
fn recomputation_replays_the_buffers_that_a_closure_read() {
    on_each_device(|device| {
        let count = halfstep::Buffer::new(&tensor(&[2.0], &[1], device))?;
        let weight = halfstep::Parameter::new(&tensor(&[1.0], &[1], device))?;
        let layer = move |x: &Tensor| {
            let before = count.value();
            count.update(|old| old + weight.value())?;
            (x * before)? * count.value()
        };
        let x = tensor(&[1.0], &[1], device).tracked()?;
        let y = halfstep::recompute(&x, move |x| layer(&halfstep::recompute(x, layer.clone())?))?;
        assert_eq!(values(&y.gradients(&[&x])?[0]), [2.0 * 3.0 * 3.0 * 4.0]);
        Ok(())
    });
}

#[test]
fn gradcheck_runs_layers_and_leaves_their_buffers() {
    let linear = Linear::new(3, 2, Device::Cpu).unwrap();
    let norm = BatchNorm::new(2, Device::Cpu).unwrap();
    let x = Tensor::randn(&[5, 3], Device::Cpu).unwrap();
    halfstep::gradcheck(&[&x], |x| norm.forward(&linear.forward(&x[0])?)).unwrap();
    assert_eq!(values(&norm.running_mean.value()), [0.0; 2]);
}

#[test]
fn loading_takes_infinite_buffers_and_pytorchs_count_but_no_broken_tie() -> Result<()> {
    struct Pair<A, B>(A, B, [&'static str; 2]);
    impl<A: Module, B: Module> Module for Pair<A, B> {
        fn visit(&self, visitor: &mut halfstep::nn::Visitor) {
            visitor.field(self.2[0], &self.0);
            visitor.field(self.2[1], &self.1);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("w");
    let number = |x| tensor(&[x], &[1], Device::Cpu);
    let buffer = |x| halfstep::Buffer::new(&number(x));
    let parameter = |x| halfstep::Parameter::new(&number(x));
    Pair(buffer(f32::NEG_INFINITY)?, buffer(7.0)?, ["running_mean", "num_batches_tracked"])
        .save_weights(&file)?;
    let loaded = Pair(buffer(0.0)?, None::<Linear>, ["running_mean", ""]);
    loaded.load_weights(&file)?;
    assert_eq!(values(&loaded.0.value()), [f32::NEG_INFINITY]);

    Pair(parameter(1.0)?, parameter(2.0)?, ["a", "b"]).save_weights(&file)?;
    let tied = parameter(0.0)?;
    assert_refused(Pair(tied.clone(), tied, ["a", "b"]).load_weights(&file), &["b differs"]);
    Ok(())
}
