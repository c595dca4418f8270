//! Convolutions, their layers, and frozen batch norm. The table of ops has their values on small
//! shapes, in every precision.

use halfstep::nn::{
    BatchNorm, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Layer, Module, Sequential,
};
use halfstep::ops::{self, Window};
use halfstep::{Precision, autocast, eval_mode, lab, no_grad, seed};
use ndarray::{ArrayD, indices};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// Draws small integers, whose sums are exact in any order.
fn integers(shape: &[usize], device: Device) -> Result<Tensor> {
    (Tensor::randn(shape, device)? * 2)?.to_dtype(DType::I32)?.to_dtype(DType::F32)?.tracked()
}

/// Computes the result of a convolution, and the gradients of x and the weight from `grad`.
fn by_definition([x, weight, grad]: &[ArrayD<f32>; 3], window: Window) -> [ArrayD<f32>; 3] {
    let [mut y, mut dx, mut dw] = [grad, x, weight].map(|x| ArrayD::zeros(x.shape()));
    let &[outputs, inputs, rows, columns] = weight.shape() else { panic!("four axes") };
    for (out, &grad) in grad.indexed_iter() {
        let first = out[1] / (outputs / window.groups) * inputs;
        let pixel = |i: usize, tap: usize| {
            let padded = out[2 + i] * window.stride[i] + tap * window.dilation[i];
            padded.checked_sub(window.padding[i]).filter(|&at| at < x.shape()[2 + i])
        };
        for (i, j) in indices((rows, columns)) {
            let Some((row, column)) = pixel(0, i).zip(pixel(1, j)) else { continue };
            for c in 0..inputs {
                let at = [out[0], first + c, row, column];
                let tap = [out[1], c, i, j];
                y[&out] += x[at] * weight[tap];
                dx[at] += grad * weight[tap];
                dw[tap] += grad * x[at];
            }
        }
    }
    [y, dx, dw]
}

fn assert_exact(image: [usize; 4], filters: [usize; 4], window: Window) -> Result<()> {
    let x = integers(&image, Device::Cpu)?;
    let weight = integers(&filters, Device::Cpu)?;
    let y = ops::conv2d(&x, &weight, None, window)?;
    let grad = integers(y.shape(), Device::Cpu)?.detach();
    let [want_y, want_dx, want_dw] =
        by_definition(&[x.to_ndarray()?, weight.to_ndarray()?, grad.to_ndarray()?], window);
    // The second use of x leaves a gradient that the convolution's kernel adds to.
    let loss = ((&y * grad)?.sum(..)? + (&x * &x)?.sum(..)?)?;
    let gradients = loss.gradients(&[&x, &weight])?;
    let want_dx = want_dx + 2.0 * x.to_ndarray::<f32>()?;
    for (got, want) in [(&y, want_y), (&gradients[0], want_dx), (&gradients[1], want_dw)] {
        assert!(got.to_ndarray::<f32>()? == want, "{got:?} of {image:?}, {filters:?}, {window:?}");
    }
    Ok(())
}

#[test]
fn the_cpu_follows_the_definition_across_its_blocks() -> Result<()> {
    let same = Window::new(1, 1);
    // These have several runs of channels, blocks of outputs, blocks of windows, and parts of the
    // weight's gradient. The last two have a filter longer than a run, and a very long band.
    assert_exact([2, 70, 4, 5], [19, 70, 3, 3], same)?;
    assert_exact([1, 5, 3, 3], [270, 5, 3, 3], Window::new(2, 1))?;
    assert_exact([1, 400, 2, 3], [130, 400, 1, 1], Window::new(1, 0))?;
    assert_exact([3, 2, 29, 31], [9, 2, 3, 3], same)?;
    assert_exact([2, 37, 33, 35], [37, 1, 3, 3], same.groups(37))?;
    assert_exact([1, 2, 1, 330], [9, 2, 1, 300], Window::new(1, 0))?;
    assert_exact([2, 3, 2, 2], [2, 3, 2, 2], Window::new(300, 300))
}

#[test]
fn the_cpu_follows_the_definition_for_random_settings() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..200 {
        let mut pair =
            |range: std::ops::Range<usize>| [(); 2].map(|()| random.random_range(range.clone()));
        let [batch, groups] = pair(1..4);
        let [inputs, outputs] = pair(1..11);
        let size = pair(1..4);
        let window = Window::uneven(pair(1..5), pair(0..4)).dilation(pair(1..4)).groups(groups);
        let spare = pair(0..7);
        let side = |i: usize| {
            let extent = (size[i] - 1) * window.dilation[i] + 1;
            extent.saturating_sub(2 * window.padding[i]).max(1) + spare[i]
        };
        let filters = [groups * outputs, inputs, size[0], size[1]];
        assert_exact([batch, groups * inputs, side(0), side(1)], filters, window)?;
    }
    Ok(())
}

#[test]
fn the_number_of_threads_changes_no_bit() -> Result<()> {
    let before = halfstep::threads();
    let results = |threads| -> Result<Vec<Vec<f32>>> {
        halfstep::set_threads(threads)?;
        seed(1);
        let model = Sequential::new()
            .then(Conv2d::new(3, 20, 3, Device::Cpu)?)
            .then(BatchNorm::new(20, Device::Cpu)?)
            .then(Conv2d::new(20, 20, 3, Device::Cpu)?.groups(20)?)
            .then(ConvTranspose2d::new(20, 9, 3, Device::Cpu)?.stride(2));
        let y = model.forward(&Tensor::randn(&[3, 3, 30, 31], Device::Cpu)?)?;
        let weights = Vec::from_iter(model.parameters().iter().map(Parameter::value));
        let gradients = y.pow(2)?.sum(..)?.gradients(&Vec::from_iter(&weights))?;
        Ok(gradients.iter().chain([&y]).map(values).collect())
    };
    assert!(results(1)? == results(7)?);
    halfstep::set_threads(before)
}

#[test]
fn a_simulated_recipe_rounds_each_group_as_the_linear_layer_on_it() {
    on_each_device(|device| {
        let recipe: Precision = "mxfp4+backward=mxfp4+wide=fp32".parse()?;
        let window = Window::new(1, 0).groups(2);
        for transposed in [false, true] {
            let x = Tensor::randn(&[2, 80, 3], device)?.tracked()?;
            let shape = if transposed { [80, 36, 1] } else { [72, 40, 1] };
            let weight = Tensor::randn(&shape, device)?.tracked()?;
            let op = if transposed { ops::conv_transpose1d } else { ops::conv1d };
            let convolved = autocast(recipe, || op(&x, &weight, None, window))?;
            let linear = |(x, weight): (&Tensor, &Tensor)| {
                let weight = if transposed { weight.squeeze(2)?.t() } else { weight.squeeze(2) }?;
                autocast(recipe, || ops::linear(&x.t()?, &weight, None))?.t()
            };
            let (xs, weights) = (x.chunk::<2>(1)?, weight.chunk::<2>(0)?);
            let groups = xs.iter().zip(&weights).map(linear).collect::<Result<Vec<_>>>()?;
            let by_group = ops::cat(&[&groups[0], &groups[1]], 1)?;
            let grad = Tensor::randn(by_group.shape(), device)?;
            let mut got = convolved.gradients_from(&grad, &[&x, &weight])?;
            let mut want = by_group.gradients_from(&grad, &[&x, &weight])?;
            got.push(convolved);
            want.push(by_group);
            for (got, want) in got.iter().zip(&want) {
                assert!(lab::relative_error(got, want)? < 1e-5, "{got:?}, {transposed}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_simulated_recipe_that_holds_every_value_changes_no_derivative() {
    on_each_device(|device| {
        let window = Window::uneven([2, 1], [1, 2]).dilation([1, 2]).groups(2);
        for op in [ops::conv2d, ops::conv_transpose2d] {
            let x = integers(&[2, 4, 5, 6], device)?;
            let weight = integers(&[4, 2, 3, 2], device)?;
            let bias = integers(&[4], device)?;
            let results = |recipe: Precision| -> Result<Vec<Vec<f32>>> {
                let y = autocast(recipe, || op(&x, &weight, Some(&bias), window))?;
                let penalty = y.derivative(&x)?.pow(2)?.sum(..)?;
                let gradients = (y.sum(..)? + penalty)?.gradients(&[&x, &weight, &bias])?;
                Ok(gradients.iter().chain([&y]).map(values).collect())
            };
            assert_eq!(results("e8m20".parse()?)?, results(Precision::FP32)?);
        }
        Ok(())
    });
}

#[test]
fn settings_that_do_not_fit_are_refused() -> Result<()> {
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, Device::Cpu).unwrap();
    let image = &ones(&[1, 4, 5, 5]);
    let sequence = &ones(&[1, 4, 5]);
    let filters = &ones(&[4, 4, 3, 3]);
    let plain = Window::new(1, 0);
    let conv = |weight: &Tensor, window| ops::conv2d(image, weight, None, window);
    for groups in [0, 2, usize::MAX] {
        assert_refused(conv(filters, plain.groups(groups)), &["conv2d", "[4, 4, 3, 3]", "groups"]);
    }
    assert_refused(conv(&ones(&[3, 2, 3, 3]), plain.groups(2)), &["in 2 groups"]);
    assert_refused(conv(filters, plain.output_padding([0, 1])), &["only a transposed"]);
    for dilation in [0, 3, usize::MAX] {
        assert_refused(conv(filters, plain.dilation([1, dilation])), &["dilation", "does not fit"]);
    }

    let transposed = |window| ops::conv_transpose2d(image, filters, None, window);
    assert_refused(transposed(plain.output_padding([1, 0])), &["less than the stride"]);
    let huge = [Window::new(usize::MAX, 0), Window::new(1, usize::MAX), plain.groups(usize::MAX)];
    for window in huge.into_iter().chain([Window::new(1, 4), Window::new(0, 0)]) {
        assert_refused(transposed(window), &["conv_transpose2d", "does not fit"]);
    }
    let bias = Some(&ones(&[4]));
    assert_refused(ops::conv_transpose2d(image, filters, bias, plain.groups(2)), &["the bias"]);

    let row = &ones(&[4, 4, 3]);
    assert_refused(ops::conv1d(image, row, None, plain), &["conv1d", "[batch, channels, length]"]);
    assert_refused(ops::conv1d(sequence, filters, None, plain), &["conv1d", "[4, 4, 3, 3]"]);
    let uneven = Window::uneven([2, 1], [0, 0]);
    assert_refused(ops::conv_transpose1d(sequence, row, None, uneven), &["one direction"]);

    for window in [plain.dilation([2, 2]), plain.groups(2), plain.output_padding([1, 1])] {
        assert_refused(image.max_pool2d([2, 2], window), &["max_pool2d", "only a stride"]);
        assert_refused(image.avg_pool2d([2, 2], window), &["avg_pool2d", "only a stride"]);
    }
    assert_refused(Conv2d::new(4, 6, 3, Device::Cpu)?.groups(4), &["6 outputs", "4 groups"]);
    assert_refused(Conv1d::new(4, 4, 3, Device::Cpu)?.groups(0), &["0 groups"]);
    Ok(())
}

#[test]
fn empty_inputs_give_the_bias_and_zero_gradients() {
    on_each_device(|device| {
        let window = Window::new(1, 1);
        let cases: [[&[usize]; 3]; 4] = [
            [&[0, 2, 3, 3], &[2, 2, 3, 3], &[0, 2, 3, 3]],
            [&[1, 0, 3, 3], &[2, 0, 3, 3], &[1, 2, 3, 3]],
            [&[1, 2, 3, 3], &[0, 2, 3, 3], &[1, 0, 3, 3]],
            [&[1, 2, 0, 3], &[2, 2, 1, 3], &[1, 2, 2, 3]],
        ];
        for (i, [image, filters, result]) in cases.into_iter().enumerate() {
            let x = Tensor::randn(image, device)?.tracked()?;
            let weight = Tensor::randn(filters, device)?.tracked()?;
            let bias = Tensor::full(3.0, &filters[..1], DType::F32, device)?;
            for recipe in [Precision::FP32, Precision::FP16, Precision::MXFP4] {
                for transposed in [false, true] {
                    let y = autocast(recipe, || match transposed {
                        true => {
                            ops::conv_transpose2d(&x, &weight.transpose(0, 1)?, Some(&bias), window)
                        }
                        false => ops::conv2d(&x, &weight, Some(&bias), window),
                    });
                    if transposed && i == 3 {
                        assert_refused(y, &["does not fit"]);
                        continue;
                    }
                    let y = y?;
                    assert_eq!((y.shape(), values(&y)), (result, vec![3.0; y.len()]));
                    let gradients = y.sum(..)?.gradients(&[&x, &weight])?;
                    assert_eq!(values(&gradients[0]), vec![0.0; x.len()]);
                    assert_eq!(values(&gradients[1]), vec![0.0; weight.len()]);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn layers_have_pytorchs_shapes_and_initial_values() -> Result<()> {
    let cpu = Device::Cpu;
    let layers: [(&dyn Module, &[usize]); 4] = [
        (&Conv1d::new(24, 60, 5, cpu)?.groups(2)?.groups(3)?, &[60, 8, 5]),
        (&Conv2d::new(24, 60, [1, 5], cpu)?.groups(3)?, &[60, 8, 1, 5]),
        (&ConvTranspose1d::new(24, 60, 5, cpu)?, &[24, 60, 5]),
        (&ConvTranspose2d::new(24, 60, 2, cpu)?.groups(3)?, &[24, 20, 2, 2]),
    ];
    for (layer, shape) in layers {
        let bound = (shape[1..].iter().product::<usize>() as f64).sqrt().recip();
        let parameters = layer.named_parameters();
        let expected = [("weight", shape), ("bias", &[60])];
        assert_eq!(parameters.len(), expected.len());
        for ((name, parameter), expected) in parameters.iter().zip(expected) {
            let value = parameter.value();
            assert_eq!((name.as_str(), value.shape()), expected);
            assert!((0.8 * bound..=bound).contains(&value.abs()?.max(..)?.item()?), "{shape:?}");
        }
    }
    assert!(Conv2d::new(4, 4, 3, cpu)?.without_bias().groups(4)?.bias.is_none());
    Ok(())
}

#[test]
fn a_frozen_batch_norm_uses_and_keeps_its_running_statistics() {
    on_each_device(|device| {
        let norm = BatchNorm::new(1, device)?;
        let x = tensor(&[9.0, 11.0], &[2, 1], device).tracked()?;
        let mean = || values(&norm.running_mean.value());
        norm.freeze("")?;
        let evaluated = values(&eval_mode(|| norm.forward(&x))?);
        assert_eq!(values(&no_grad(|| norm.forward(&x))?), evaluated);
        assert_near(&gradient(&norm.forward(&x)?, &x), &[1.0, 1.0]);
        assert_eq!(mean(), [0.0]);
        // A layer that trains either parameter follows the batch, in `no_grad` too.
        norm.unfreeze("bias")?;
        assert_near(&values(&no_grad(|| norm.forward(&x))?), &[-1.0, 1.0]);
        assert_near(&mean(), &[1.0]);
        Ok(())
    });
}

#[test]
fn batch_norm_of_images_has_the_derivatives_of_its_formula() {
    on_each_device(|device| {
        let norm = BatchNorm::new(3, device)?;
        norm.weight.set(&Tensor::randn(&[3], device)?)?;
        norm.bias.set(&Tensor::randn(&[3], device)?)?;
        // A mean far from zero would cancel in a variance that is taken from the sum of squares.
        let x = (Tensor::randn(&[2, 3, 35, 33], device)? + 100)?.tracked()?;
        let [weight, bias] = [&norm.weight, &norm.bias].map(Parameter::value);
        let centered = (&x - x.mean(ops::keep([0, 2, 3]))?)?;
        let deviation = (centered.pow(2)?.mean(ops::keep([0, 2, 3]))? + 1e-5)?.sqrt()?;
        let scaled = ((centered / deviation)? * weight.reshape(&[3, 1, 1])?)?;
        let composed = (scaled + bias.reshape(&[3, 1, 1])?)?;
        let factors = Tensor::randn(x.shape(), device)?;
        let results = |y: Tensor| -> Result<Vec<Tensor>> {
            let loss = (y.pow(2)? * &factors)?.sum(..)?;
            let penalty = loss.gradients_with_graph(&[&x])?[0].pow(2)?.sum(..)?;
            Ok([(loss + penalty)?.gradients(&[&x, &weight, &bias])?, vec![y]].concat())
        };
        for (got, want) in results(norm.forward(&x)?)?.iter().zip(&results(composed)?) {
            assert!(lab::relative_error(got, want)? < 1e-4, "{got:?}");
        }
        Ok(())
    });
}
