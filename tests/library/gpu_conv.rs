//! The GPU's convolutions: their results at random settings, and the bytes that they move.

use std::io::Write;
use std::sync::Mutex;

use halfstep::check::bench::Case;
use halfstep::nn::{self, Layer, Module};
use halfstep::ops::{self, Window};
use halfstep::{Launch, Precision, autocast, memory, record_launches};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

fn on_the_gpu(test: impl Fn(Device) -> Result<()>) {
    on_each_device(|device| if device == Device::Cpu { Ok(()) } else { test(device) });
}

/// Draws small integers, whose sums are exact in every format and in any order.
fn integers(shape: &[usize], generator: &mut ChaCha8Rng) -> Tensor {
    let draw = |_| f32::from(generator.random_range(-1i8..=1));
    tensor(&Vec::from_iter((0..shape.iter().product()).map(draw)), shape, Device::Cpu)
}

/// Compares a convolution of integers and its gradients with the CPU's. `shapes` are those of the
/// images and of the weight.
fn assert_exact(
    gpu: Device,
    shapes: [[usize; 4]; 2],
    window: Window,
    precision: Precision,
) -> Result<()> {
    let generator = &mut ChaCha8Rng::seed_from_u64(2);
    let [x, weight] = shapes.map(|shape| integers(&shape, generator));
    let bias = integers(&shapes[1][..1], generator);
    let grad = integers(ops::conv2d(&x, &weight, None, window)?.shape(), generator);
    let results = |device| -> Result<Vec<_>> {
        let moved = |x: &Tensor| x.to_device(device)?.to_dtype(precision.dtype())?.tracked();
        let [x, weight, bias] = [moved(&x)?, moved(&weight)?, moved(&bias)?];
        let y = autocast(precision, || ops::conv2d(&x, &weight, Some(&bias), window))?;
        // The second use of x gives the convolution an earlier gradient to add.
        let loss = ((&y * moved(&grad)?)?.sum(..)? + (&x * &x)?.sum(..)?)?;
        let gradients = loss.gradients(&[&x, &weight, &bias])?;
        Ok([y].iter().chain(&gradients).map(values).collect())
    };
    assert!(results(gpu)? == results(Device::Cpu)?, "{shapes:?} with {window:?} in {precision}");
    Ok(())
}

#[test]
fn random_settings_give_the_cpus_exact_results() {
    on_the_gpu(|gpu| {
        let generator = &mut ChaCha8Rng::seed_from_u64(1);
        for turn in 0..60 {
            let mut pair = |range: std::ops::Range<usize>| {
                [(); 2].map(|()| generator.random_range(range.clone()))
            };
            let [size, stride, dilation, padding] = [1..4, 1..4, 1..4, 0..3].map(&mut pair);
            let [size, stride, padding] =
                if turn % 6 == 0 { [[1; 2], [1; 2], [0; 2]] } else { [size, stride, padding] };
            let [batch, groups] = pair(1..3);
            let spare = pair(1..9);
            let [height, width] = [0, 1].map(|i| (size[i] - 1) * dilation[i] + spare[i]);
            let [inputs, outputs] = [(); 2].map(|()| *[1, 3, 8, 12, 64].choose(generator).unwrap());
            let window = Window::uneven(stride, padding).dilation(dilation).groups(groups);
            let image = [batch, groups * inputs, height, width];
            let filters = [groups * outputs, inputs, size[0], size[1]];
            let precision = if turn % 5 < 2 { Precision::FP32 } else { Precision::FP16 };
            assert_exact(gpu, [image, filters], window, precision)?;
        }
        Ok(())
    });
}

#[test]
fn the_large_portable_tiles_give_the_cpus_exact_results() {
    on_the_gpu(|gpu| {
        for precision in [Precision::FP32, Precision::FP16, Precision::BF16, Precision::TF32] {
            // The first result has 64 large tiles, and so has the second weight's gradient.
            for shapes in [[[1, 1, 91, 91], [65, 1, 1, 2]], [[1, 8, 33, 34], [65, 8, 32, 32]]] {
                assert_exact(gpu, shapes, Window::new(1, 0), precision)?;
            }
        }
        Ok(())
    });
}

/// Calls `record` in a dry run, and returns the launches that it lists.
fn dry_launches(
    gpu: Device,
    record: impl FnOnce() -> Result<Vec<Launch>> + Send,
) -> Result<Vec<Launch>> {
    let launches = Mutex::new(Vec::new());
    memory::needs(gpu, || record().map(|recorded| *launches.lock().unwrap() = recorded))?;
    Ok(launches.into_inner().unwrap())
}

#[test]
fn resnet_50_moves_little_more_than_its_tensors_and_multiplies_on_tensor_cores() {
    on_the_gpu(|gpu| {
        let [mut moved, mut least] = [0; 2];
        for case in Case::built_in(gpu, false).iter().filter(|x| x.kernel.starts_with("conv2d")) {
            let launches = dry_launches(gpu, || {
                case.with_work(Precision::FP16, gpu, |mut next| Ok(record_launches(next()?)?.1))
            })?;
            let numbers = case.shape.split(['x', ' ', '*']).filter_map(|x| x.parse::<usize>().ok());
            let [batch, inputs, side, outputs, size, stride, layers] =
                Vec::from_iter(numbers).try_into().unwrap();
            let pixels = batch * side * side;
            let tensors = pixels * inputs + pixels / stride.pow(2) * outputs;
            let bytes: usize = launches.iter().map(|launch| launch.bytes).sum();
            least += layers * 2 * (tensors + inputs * outputs * size * size);
            moved += layers * bytes;
            if std::env::var("SHOW").is_ok() {
                eprintln!(
                    "{} {} {:.1} {:.1} {:?}",
                    case.kernel,
                    case.shape,
                    bytes as f64 / 1e6,
                    2e-6 * (tensors + inputs * outputs * size * size) as f64,
                    launches
                        .iter()
                        .flat_map(|l| &l.cuda)
                        .map(|k| format!("{}/{}", k.name, k.blocks))
                        .collect::<Vec<_>>()
                );
            }
            let products = launches.iter().filter(|x| matches!(x.name, "conv" | "matmul"));
            let flops: usize = products.clone().map(|launch| launch.flops).sum();
            // A stride adds no products with zeros. Only the first layer's channels are padded.
            let padded = inputs.next_multiple_of(8);
            assert_eq!(flops, 2 * pixels / stride.pow(2) * padded * outputs * size * size);
            assert!(products.flat_map(|launch| &launch.cuda).all(|x| x.name.contains("_f16_")));
        }
        _ = writeln!(std::io::stderr(), "ResNet-50's convolutions move {moved} bytes for {least}");
        assert!(least > 0 && 4 * moved < 5 * least);
        Ok(())
    });
}

#[test]
fn images_keep_their_layout_from_one_convolution_to_the_next() {
    on_the_gpu(|gpu| {
        let shape = [8, 64, 32, 32];
        let launches = dry_launches(gpu, || {
            let conv = || nn::Conv2d::new(64, 64, 3, gpu).map(|layer| layer.padding(1));
            let [first, second, third] = [conv()?, conv()?, conv()?];
            let norm = nn::BatchNorm::new(64, gpu)?;
            let x = Tensor::randn(&shape, gpu)?;
            let step = || {
                let y = autocast(Precision::FP16, || {
                    let x = first.forward(&x)?.relu()?;
                    let branch = norm.forward(&second.forward(&x)?)?.silu()?;
                    third.forward(&(x + branch)?)
                })?;
                (&y * &y)?.sum(..)?.gradients(&[&first.parameters()[0].value()])
            };
            Ok(record_launches(step)?.1)
        })?;
        let image: usize = shape.iter().product();
        let copies = launches.iter().filter(|x| x.name == "transpose" && x.bytes >= 2 * image);
        // Only the input has to be transposed.
        assert_eq!(copies.count(), 1);
        Ok(())
    });
}
