//! Tests the kernels that work on rows: norms, column sums, the embedding's gradient and cross
//! entropy.

use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::{self, Affine, CrossEntropy};
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Precision, autocast, record_launches, seed};

use super::*;

/// Makes small whole numbers, whose sums are exact in any order.
fn whole_numbers(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i * 7 % 11) as f32 - 4.0).collect()
}

/// Makes ids that are as skewed as the tokens of a text: the chance of id n is proportional to 1/n.
fn skewed_ids(len: usize, count: usize) -> Result<Vec<i64>> {
    seed(3);
    let uniform = values(&Tensor::rand(&[len], Device::Cpu)?);
    Ok(uniform.into_iter().map(|x| (count as f32).powf(x) as i64 - 1).collect())
}

fn assert_embedding_gradient(picked: &[i64], shape: [usize; 2], dtype: DType, device: Device) {
    let [count, width] = shape;
    let grad = whole_numbers(picked.len() * width);
    let mut want = vec![0.0; count * width];
    for (row, &id) in grad.chunks(width).zip(picked) {
        want[id as usize * width..].iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
    }
    let table = Tensor::zeros(&shape, dtype, device).unwrap().tracked().unwrap();
    let rows = ops::embedding(&table, &ids(picked, &[picked.len()], device)).unwrap();
    let got = rows.gradients_from(&tensor(&grad, rows.shape(), device), &[&table]).unwrap();
    let want = tensor(&want, &shape, Device::Cpu).to_dtype(dtype).unwrap();
    assert!(values(&got[0]) == values(&want), "{} ids of {shape:?} in {dtype}", picked.len());
}

#[test]
fn the_embeddings_gradient_is_exact_across_segments_and_tiles() {
    on_each_device(|device| {
        for (len, width) in [(0, 4), (1, 4), (64, 132), (65, 33), (1024, 4), (1025, 1), (8300, 4)] {
            assert_embedding_gradient(&skewed_ids(len, 300)?, [300, width], DType::F32, device);
        }
        let whole_segments: Vec<_> = (0..640).map(|place| place % 5).collect();
        assert_embedding_gradient(&whole_segments, [5, 8], DType::BF16, device);
        assert_embedding_gradient(&whole_segments, [5, 3], DType::F16, device);
        Ok(())
    });
}

#[test]
fn no_warp_of_the_embeddings_gradient_makes_over_200_loads() {
    const NAME: &str = "rows::no_warp_of_the_embeddings_gradient_makes_over_200_loads";
    let gpu = Device::cuda(0).ok();
    let Some(gpu) = gpu.filter(|gpu| gpu.describe().unwrap().contains("simulated")) else {
        return writeln!(std::io::stderr(), "SKIPPED: only the simulator counts loads").unwrap();
    };
    // The simulator reads this variable as it starts, so the work needs a process of its own.
    if std::env::var_os("HALFSTEP_SIM_COUNTS").is_some() {
        // A warp takes 128 columns at most, so a wider table only has more warps.
        for picked in [skewed_ids(65536, 50257).unwrap(), vec![7; 65536]] {
            assert_embedding_gradient(&picked, [50257, 4], DType::F32, gpu);
        }
        return;
    }
    let counts = tempfile::NamedTempFile::new().unwrap();
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", NAME]).env("HALFSTEP_SIM_COUNTS", counts.path()).output();
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    let log = std::fs::read_to_string(counts.path()).unwrap();
    let lines = log.lines().filter(|line| line.contains("embedding"));
    let lines = lines.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let loads: Vec<_> = lines.filter_map(|line| line["most_loads"].as_u64()).collect();
    assert!(loads.len() >= 6 && loads.iter().all(|&loads| loads <= 200), "{loads:?}");
}

#[test]
fn sums_of_columns_are_exact_at_any_shape() {
    on_each_device(|device| {
        for shape @ [outer, len, inner] in [[1, 4100, 8], [3, 70, 36], [50, 3, 6], [1, 9, 1032]] {
            let terms = whole_numbers(outer * len * inner);
            for dtype in [DType::F32, DType::BF16] {
                let on = |device| tensor(&terms, &shape, device).to_dtype(dtype);
                let x = on(device)?;
                let want = on(Device::Cpu)?;
                assert_eq!(values(&x.sum(1)?), values(&want.sum(1)?), "{shape:?}");
                assert_eq!(values(&x.max(1)?), values(&want.max(1)?), "{shape:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_norm_rounds_and_sums_the_gradient_for_the_layer_before_it() {
    on_each_device(|device| {
        for (rows, width) in [(9, 136), (3, 1032), (3100, 4)] {
            seed(1);
            let random = |shape: &[usize]| Tensor::randn(shape, device);
            let x = random(&[rows, 8])?;
            let weight = random(&[width, 8])?.tracked()?;
            let bias = random(&[width])?.tracked()?;
            let stream = random(&[rows, width])?.tracked()?;
            let gain = random(&[width])?;
            let grad = random(&[rows, width])?;
            let layer = Affine::new(&weight, Some(&bias)).plus(&stream);
            let y = autocast(Precision::FP16, || ops::rms_norm(&layer.apply(&x)?, &gain, 1e-5))?;
            let (gradients, launches) =
                record_launches(|| y.gradients_from(&grad, &[&stream, &bias, &weight]))?;

            let rounded = gradients[0].to_dtype(DType::F16)?.to_dtype(DType::F32)?;
            let [dbias, dweight] = [&gradients[1], &gradients[2]].map(values);
            let bound = rows as f32 * f32::EPSILON * rounded.abs()?.sum(0)?.max(0)?.item()? as f32;
            approx::assert_abs_diff_eq!(dbias[..], values(&rounded.sum(0)?), epsilon = bound);
            let want = autocast(Precision::FP16, || layer.apply(&x))?;
            assert_eq!(dweight, values(&want.gradients_from(&gradients[0], &[&weight])?[0]));
            if device != Device::Cpu && rows < 100 {
                let names: Vec<_> = launches.iter().map(|launch| launch.name).collect();
                assert_eq!(names, ["norm_grad", "sum", "matmul"]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_norm_gives_a_row_the_same_bits_at_any_place_and_alignment() {
    on_each_device(|device| {
        seed(4);
        let numbers = Tensor::randn(&[7 * 136], device)?;
        let gain = Tensor::randn(&[136], device)?;
        let norm = |x: &Tensor| ops::layer_norm(x, &gain, &gain, 1e-5).map(|y| values(&y));
        let x = numbers.narrow(0, 1, 6 * 136)?.reshape(&[6, 136])?;
        for (row, want) in norm(&x)?.chunks(136).enumerate() {
            assert_eq!(norm(&(x.narrow(0, row, 1)? * 1.0)?)?, want);
        }
        Ok(())
    });
}

#[test]
fn cross_entropy_takes_16_bit_logits_of_any_size() {
    on_each_device(|device| {
        for most in [3e38, 2f32.powi(21), 2f32.powi(19), 0.0, -2f32.powi(21), -3e38] {
            // Two logits tie for the maximum, and a thread reads the lesser logits before them.
            let mut logits = vec![f32::NEG_INFINITY; 16403];
            logits[..2048].fill(-3.3e38);
            (logits[16390], logits[16402]) = (most, most);
            let logits = tensor(&logits, &[1, 16403], device).to_dtype(DType::BF16)?.tracked()?;
            let loss = ops::cross_entropy(&logits, &ids(&[16402], &[1], device))?;
            assert_near(&values(&loss), &[2f32.ln()]);
            let mut want = vec![0.0; 16403];
            (want[16390], want[16402]) = (0.5, -0.5);
            assert!(gradient(&loss, &logits) == want, "at {most}");
        }
        for bad in [f32::NAN, f32::INFINITY] {
            let mut logits = [0.0; 20];
            logits[3] = bad;
            let loss =
                ops::cross_entropy(&half(&logits, &[1, 20], device), &ids(&[0], &[1], device));
            assert!(loss?.item()?.is_nan());
        }
        Ok(())
    });
}

#[test]
fn the_chunked_head_takes_rows_too_long_for_shared_memory() {
    on_each_device(|device| {
        seed(5);
        let x = Tensor::randn(&[3, 4], device)?.tracked()?;
        let weight = Tensor::randn(&[26003, 4], device)?;
        let targets = ids(&[26002, -1, 25900], &[3], device);
        let [chunked, whole] = [2, 3].map(|chunk| {
            let loss =
                CrossEntropy::new().smoothing(0.1).apply_linear(&x, &weight, &targets, chunk);
            // A gradient other than 1 has to be corrected for.
            let loss = (loss.unwrap() * 3.0).unwrap();
            [values(&loss), gradient(&loss, &x)].concat()
        });
        assert_near(&chunked, &whole);
        Ok(())
    });
}

#[test]
fn the_watcher_sees_the_roundings_around_a_norm_and_a_chunked_head_and_changes_no_bit() {
    let train = |device, every| {
        seed(6);
        let layer = Linear::new(16, 16, device)?;
        let x = Tensor::randn(&[12, 16], device)?;
        let head = Tensor::randn(&[21, 16], device)?;
        let gain = Tensor::randn(&[16], device)?;
        let targets = Tensor::arange(0..12, device)?;
        let mut optimizer =
            Optimizer::new(layer.parameters(), Sgd::new(0.1)).precision(Precision::FP16);
        optimizer = optimizer.loss_scale(halfstep::LossScale::Static(8.0));
        let mut run = watcher::quiet(every);
        watcher::step(&mut run, &layer, &mut optimizer, || {
            let stream = layer.affine().plus(&x).apply(&layer.forward(&x)?)?;
            let normal = ops::rms_norm(&stream, &gain, 1e-5)?.to_dtype(DType::F16)?;
            CrossEntropy::new().apply_linear(&normal, &head, &targets, 5)? * 3.0
        })?;
        let weights: Vec<_> = layer.parameters().iter().map(|x| values(&x.value())).collect();
        Ok::<_, halfstep::Error>((weights, run.readings().to_vec()))
    };
    let (_, on_cpu) = train(Device::Cpu, 1).unwrap();
    on_each_device(|device| {
        let (weights, readings) = train(device, 1)?;
        assert_eq!(weights, train(device, 0)?.0);
        assert_eq!(readings.len(), on_cpu.len());
        for (got, want) in readings.iter().zip(&on_cpu) {
            let lost = |x: &halfstep::lab::Reading| x.error.is_some_and(|error| error > 0.0);
            let alike = (got.op, &got.tensor, got.count, lost(got))
                == (want.op, &want.tensor, want.count, lost(want));
            let near = (got.largest - want.largest).abs() <= want.largest / 64.0;
            assert!(alike && near, "{got:?} against {want:?}");
        }
        Ok(())
    });
}
