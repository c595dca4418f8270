//! Deep copies of modules, moves between devices, and moving averages.

use std::sync::Arc;

use halfstep::checkpoint::Checkpoints;
use halfstep::models::{self, Config, Gpt, GptConfig, LanguageModel, LlamaConfig};
use halfstep::nn::{BatchNorm, Ema, Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Buffer, Precision, eval_mode, no_grad};

use super::*;

/// A layer that is not `Clone`, and reads one weight under two paths.
struct Square {
    linear: Linear,
    tied: Parameter,
}
halfstep::impl_module!(Square { linear, tied });

impl Layer for Square {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.linear.forward(x)?.matmul(&self.tied.value())
    }
}

#[derive(Clone)]
struct Net {
    body: Sequential,
    head: Linear,
}
halfstep::impl_module!(Net { body, head });

impl Layer for Net {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.body.forward_recomputed(x)?)
    }
}

/// The head's weight is tied to one inside a nested `Sequential`.
fn net(device: Device) -> Result<Net> {
    halfstep::seed(1);
    let linear = Linear::new(4, 4, device)?;
    let mut head = Linear::new(4, 4, device)?;
    head.weight = linear.weight.clone();
    let inner = Sequential::new().then(Square { tied: linear.weight.clone(), linear });
    let body = Sequential::new().then(BatchNorm::new(4, device)?).map(Tensor::tanh).then(inner);
    Ok(Net { body, head })
}

fn state(module: &impl Module) -> Vec<Vec<f32>> {
    let parameters = module.parameters().into_iter().map(|x| x.value());
    parameters.chain(module.buffers().iter().map(Buffer::value)).map(|x| values(&x)).collect()
}

fn batch(device: Device) -> Tensor {
    tensor(&Vec::from_iter((0..24).map(|i| (i as f32).sin())), &[6, 4], device)
}

fn adamw(model: &impl Module, precision: Precision) -> Optimizer {
    Optimizer::new(model.parameters(), AdamW::new(0.05)).precision(precision)
}

fn step(model: &impl Layer, optimizer: &mut Optimizer, device: Device) -> Result<()> {
    let loss = optimizer.autocast(|| model.forward(&batch(device))?.pow(2)?.mean(..))?;
    optimizer.backward(&loss)?;
    optimizer.step().map(drop)
}

#[test]
fn a_deep_copy_trains_as_its_original_would_and_apart_from_it() {
    on_each_device(|device| {
        let original = net(device)?;
        original.freeze("body.0.bias")?;
        let start = state(&original);
        let copy = original.deep_copy()?;
        let frozen = |net: &Net| {
            Vec::from_iter(
                net.named_parameters().into_iter().map(|(path, x)| (path, x.is_frozen())),
            )
        };
        assert_eq!(frozen(&copy), frozen(&original));
        let train = |net: &Net| {
            let mut optimizer = adamw(net, Precision::FP32);
            (0..2).try_for_each(|_| step(net, &mut optimizer, device))
        };

        train(&copy)?;
        assert_eq!(state(&original), start);
        let trained = state(&copy);
        assert_ne!(trained.last(), start.last(), "the copy's own buffers move");
        train(&original)?;
        assert_eq!(state(&original), trained);

        // A copy of a copy, inside another `Sequential` that is copied in turn.
        let outer = Sequential::new().then(copy.deep_copy()?);
        let third = outer.deep_copy()?;
        train(&original)?;
        let mut optimizer = adamw(&third, Precision::FP32);
        (0..2).try_for_each(|_| step(&third.clone(), &mut optimizer, device))?;
        assert_eq!(state(&third), state(&original));
        assert_eq!([state(&copy), state(&outer)], [trained.clone(), trained]);
        Ok(())
    });
}

#[test]
fn a_layer_that_is_appended_to_a_copy_is_not_redirected() -> Result<()> {
    let layer = Linear::new(4, 4, Device::Cpu)?;
    let both = Sequential::new().then(layer.clone()).deep_copy()?.then(layer.clone());
    layer.weight.set_frozen(true);
    let frozen = Vec::from_iter(both.parameters().iter().map(Parameter::is_frozen));
    assert_eq!(frozen, [false, false, true, false]);
    Ok(())
}

#[test]
fn a_copy_that_would_share_a_parameter_is_refused() -> Result<()> {
    #[derive(Clone)]
    struct Shares {
        inner: Arc<Linear>,
    }
    halfstep::impl_module!(Shares { inner });
    let shares = Shares { inner: Linear::new(2, 2, Device::Cpu)?.into() };
    assert_refused(shares.deep_copy(), &["deep_copy", "inner.weight", "Arc"]);
    Ok(())
}

#[test]
fn language_models_are_copied_with_their_adapters_and_packed_weights() {
    on_each_device(|device| {
        let folder = tempfile::tempdir()?;
        let ids = ids(&[1, 2, 3], &[1, 3], device);
        let llama = Config::Llama(LlamaConfig::new(11, 8, 1, 2, 32)).create(device)?;
        models::quantize(&*llama, 4, None, &folder, |_| ())?;
        let mut config = Config::read(&folder)?;
        config.set_lora(2);
        let gpt = Gpt::new(&GptConfig::new(11, 8, 1, 2, 8), device)?;
        for model in [config.load(&folder, device)?, Box::new(gpt.deep_copy()?)] {
            let copy = model.deep_copy()?;
            let before = values(&model.forward(&ids)?);
            let mut optimizer = adamw(&model, Precision::FP32);
            optimizer.backward(&model.loss(&ids, &ids)?)?;
            optimizer.step()?;
            assert_ne!(values(&model.forward(&ids)?), before);
            assert_eq!(values(&copy.forward(&ids)?), before);
            assert_eq!(copy.parameters().len(), model.parameters().len());

            let mut ema = Ema::new(&copy, 0.0)?;
            ema.update(&model)?;
            ema.model().to_device(Device::Cpu)?;
            assert_eq!((ema.model().device(), model.device()), (Device::Cpu, device));
            let moved = ema.model().forward(&ids.to_device(Device::Cpu)?)?;
            assert_near(&values(&moved), &values(&model.forward(&ids)?));
        }
        Ok(())
    });
}

#[test]
fn a_module_moves_in_place_and_an_optimizer_that_has_run_says_so() {
    on_each_device(|device| {
        let model = net(Device::Cpu)?;
        let mut unused = adamw(&model, Precision::FP16);
        let mut used = adamw(&model, Precision::FP16);
        step(&model, &mut used, Device::Cpu)?;
        let before = state(&model);
        model.to_device(device)?;
        assert_eq!(state(&model), before);
        assert!(model.buffers().iter().all(|x| x.value().device() == device));
        step(&model, &mut unused, device)?;
        if device != Device::Cpu {
            assert_refused(step(&model, &mut used, device), &["optimizer", "after to_device"]);
            let wide = Tensor::zeros(&[1], DType::F64, Device::Cpu)?;
            let pair = [parameter(&[1.0], &[1], Device::Cpu), Parameter::new(&wide)?];
            assert_refused(pair.to_device(device), &["f64"]);
            assert_eq!(pair[0].value().device(), Device::Cpu);
        }
        Ok(())
    });
}

#[test]
fn an_average_follows_its_recurrence_and_copies_or_averages_buffers() {
    on_each_device(|device| {
        let model = net(device)?;
        let names = Vec::from_iter(model.named_buffers().into_iter().map(|(path, _)| path));
        assert_eq!(names, ["body.0.running_mean", "body.0.running_var"]);
        let mut copies = Ema::new(&model, 0.75)?;
        let mut averages = Ema::new(&model, 0.75)?.average_buffers();
        let mut want = state(&model).concat();
        let mut optimizer = adamw(&model, Precision::FP32);
        for _ in 0..3 {
            step(&model, &mut optimizer, device)?;
            copies.update(&model)?;
            averages.update(&model)?;
            want.iter_mut()
                .zip(state(&model).concat())
                .for_each(|(x, new)| *x = 0.75 * *x + 0.25 * new);
        }
        assert_near(&state(averages.model()).concat(), &want);
        let count = model.parameters().len();
        assert_eq!(state(copies.model())[..count], state(averages.model())[..count]);
        assert_eq!(state(copies.model())[count..], state(&model)[count..]);
        assert!(copies.model().parameters().iter().all(Parameter::is_frozen));

        assert_refused(Ema::new(&model, f64::NAN), &["decay", "NaN"]);
        let other = Net { head: Linear::new(4, 4, device)?, ..model };
        assert_refused(copies.update(&other), &["ema", "its average has"]);
        Ok(())
    });
}

#[test]
fn an_average_of_16_bit_weights_keeps_changes_that_16_bits_would_lose() {
    on_each_device(|device| {
        let narrowed = parameter(&[1.0], &[1], device);
        adamw(&narrowed, Precision::BF16_PURE).autocast(|| ());
        let true_half = Parameter::new(&narrowed.value().to_dtype(DType::BF16)?)?;
        let model = [narrowed, true_half];
        let mut ema = Ema::new(&model, 0.999)?;
        model.iter().try_for_each(|x| x.set(&tensor(&[2.0], &[1], device)))?;
        (0..8).try_for_each(|_| ema.update(&model))?;
        // Each update is an eighth of BF16's spacing at 1.
        assert_near(&state(ema.model()).concat(), &[2.0 - 0.999f32.powi(8), 1.0078125]);
        assert_eq!(ema.model()[1].value().dtype(), DType::BF16);
        Ok(())
    });
}

#[test]
fn a_resumed_average_has_the_bits_of_an_unbroken_one() {
    on_each_device(|device| {
        let folder = tempfile::tempdir()?;
        let run = |name: &str, last: u64| -> Result<_> {
            let model = net(device)?;
            let mut optimizer = adamw(&model, Precision::FP16_PURE);
            let mut ema = Ema::new(&model, 0.5)?;
            let mut checkpoints = Checkpoints::open(folder.path().join(name))?;
            let done = checkpoints.resume(&model, &mut [&mut optimizer, &mut ema])?;
            for number in done.unwrap_or(0) + 1..=last {
                step(&model, &mut optimizer, device)?;
                ema.update(&model)?;
                ema.set_decay(1.0 - 0.4 / number as f64)?;
            }
            checkpoints.save(last, &model, &mut [&mut optimizer, &mut ema])?;
            let mut other = Ema::new(&model.head, 0.5)?;
            assert_refused(checkpoints.resume(&model, &mut [&mut optimizer, &mut other]), &["EMA"]);
            let output = no_grad(|| eval_mode(|| ema.model().forward(&batch(device))))?;
            Ok((state(ema.model()), values(&output)))
        };
        let halfway = run("stopped", 4)?;
        let resumed = run("stopped", 6)?;
        assert_ne!(resumed.0[0], halfway.0[0]);
        assert_eq!(resumed, run("unbroken", 6)?);
        Ok(())
    });
}
