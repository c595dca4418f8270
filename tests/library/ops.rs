use halfstep::ops::{self, Attention, cross_entropy, embedding, layer_norm, linear};
use halfstep::{Precision, autocast, seed};

use super::*;

#[test]
fn sums_of_16_bit_values_accumulate_in_fp32() {
    on_each_device(|device| {
        let sums = Tensor::ones(&[4096, 2], DType::F16, device)?.sum(0)?;
        assert_eq!((sums.dtype(), values(&sums)), (DType::F16, vec![4096.0, 4096.0]));
        assert_eq!(Tensor::ones(&[65536], DType::F16, device)?.mean(..)?.item()?, 1.0);
        Ok(())
    });
}

#[test]
fn norms_neither_cancel_nor_overflow() {
    on_each_device(|device| {
        let norm = |x: &Tensor| {
            let filled = |value| Tensor::full(value, x.shape(), x.dtype(), device);
            layer_norm(x, &filled(1.0)?, &filled(0.0)?, 1e-5).map(|y| values(&y))
        };
        let x = tensor(&[10000.0, 10001.0, 10002.0, 10003.0], &[4], device);
        assert_near(&norm(&x)?, &[-1.3416, -0.4472, 0.4472, 1.3416]);
        let large = half(&[300.0, -300.0], &[2], device);
        assert_eq!(norm(&large)?, [1.0, -1.0]);
        assert_eq!(
            values(&ops::rms_norm(&large, &half(&[1.0; 2], &[2], device), 1e-6)?),
            [1.0, -1.0]
        );
        assert_eq!(values(&large.norm(..)?), [424.25]);
        Ok(())
    });
}

#[test]
fn a_query_that_sees_nothing_gives_zero_and_finite_gradients() {
    on_each_device(|device| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let column = |values| tensor(values, &[1, 1, 2, 1], device).to_dtype(dtype)?.tracked();
            let q = column(&[1.0, 2.0])?;
            let v = column(&[5.0, 7.0])?;
            let mask = Tensor::from_slice(&[0u8, 0, 0, 1], &[2, 2], device)?;
            let out = Attention::new().mask(&mask).apply(&q, &q, &v)?;
            assert_eq!(values(&out), [0.0, 7.0]);
            let gradients = out.sum(..)?.gradients(&[&q, &v])?;
            assert_near(&values(&gradients[0]), &[0.0, 0.0]);
            assert_near(&values(&gradients[1]), &[0.0, 1.0]);
        }
        Ok(())
    });
}

#[test]
fn very_low_scores_after_a_masked_tile_keep_their_weights() {
    on_each_device(|device| {
        let mut keys = [0.0; 260];
        let mut one_hot = [0.0; 260];
        let mut mask = [0u8; 130];
        (keys[256], keys[258], one_hot[256], one_hot[259]) = (-100001.0, -100000.0, 1.0, 1.0);
        mask[128..].fill(1);
        let attention =
            Attention::new().scale(1.0).mask(&Tensor::from_slice(&mask, &[130], device)?);
        let [k, v] = [keys, one_hot].map(|x| tensor(&x, &[1, 1, 130, 2], device));
        let weights = attention.apply(&tensor(&[1.0, 0.0], &[1, 1, 1, 2], device), &k, &v)?;
        assert_near(&values(&weights), &[0.2689, 0.7311]);
        Ok(())
    });
}

#[test]
fn an_overflow_before_attention_shows_in_its_output() {
    on_each_device(|device| {
        let q = half(&[f32::INFINITY], &[1, 1, 1, 1], device);
        let k = half(&[-1.0, -2.0], &[1, 1, 2, 1], device);
        assert!(Attention::new().apply(&q, &k, &k)?.item()?.is_nan());
        Ok(())
    });
}

#[test]
fn gelu_has_the_right_slope_in_its_tails() {
    on_each_device(|device| {
        let far = tensor(&[-3e38, -1e15, 1e15, 3e38], &[4], device);
        for x in [half(&[-300.0, -12.0, 12.0, 300.0], &[4], device).tracked()?, far.tracked()?] {
            assert_eq!(gradient(&x.gelu()?, &x), [0.0, 0.0, 1.0, 1.0]);
            assert_eq!(gradient(&x.gelu_tanh()?, &x), [0.0, 0.0, 1.0, 1.0]);
        }
        Ok(())
    });
}

#[test]
fn cross_entropy_of_only_ignored_targets_is_zero() {
    on_each_device(|device| {
        let logits = Tensor::randn(&[2, 3], device)?.tracked()?;
        let loss = cross_entropy(&logits, &ids(&[-100, -1], &[2], device))?;
        assert_eq!((loss.item()?, gradient(&loss, &logits)), (0.0, vec![0.0; 6]));
        Ok(())
    });
}

#[test]
fn cross_entropy_takes_huge_and_excluded_logits() {
    on_each_device(|device| {
        let logits = tensor(&[f32::NEG_INFINITY, 1e6, 1e6 + 1.0], &[3], device).tracked()?;
        let loss = cross_entropy(&logits, &ids(&[2], &[], device))?;
        assert_near(&values(&loss), &[0.3133]);
        assert_near(&gradient(&loss, &logits), &[0.0, 0.2689, -0.2689]);
        Ok(())
    });
}

#[test]
fn empty_tensors_pass_through_every_op() {
    on_each_device(|device| {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, device)?.tracked();
        assert_eq!(values(&zeros(&[2, 0])?.matmul(&zeros(&[0, 3])?)?), [0.0; 6]);
        let table = zeros(&[4, 6])?;
        let vector = zeros(&[6])?;
        let none = ids(&[], &[2, 0], device);
        let x =
            layer_norm(&embedding(&table, &none)?, &vector, &vector, 1e-5)?.gelu()?.dropout(0.5)?;
        let x = Attention::new().causal().apply_packed(&x, 2)?;
        let loss = cross_entropy(&linear(&x, &table.narrow(1, 0, 2)?, None)?, &none)?;
        assert_eq!(loss.item()?, 0.0);
        let gradients = loss.gradients(&[&table, &vector])?;
        assert_eq!((values(&gradients[0]), values(&gradients[1])), (vec![0.0; 24], vec![0.0; 6]));
        let q = zeros(&[1, 1, 2, 1])?;
        let no_keys = zeros(&[1, 1, 0, 1])?;
        let out = Attention::new().apply(&q, &no_keys, &no_keys)?;
        assert_eq!((values(&out), gradient(&out, &q)), (vec![0.0; 2], vec![0.0; 2]));
        Ok(())
    });
}

#[test]
fn a_broadcast_matmul_sums_its_gradient() {
    on_each_device(|device| {
        let a = Tensor::ones(&[1, 2, 2], DType::F32, device)?.tracked()?;
        let product = a.matmul(&Tensor::ones(&[3, 2, 2], DType::F32, device)?)?;
        assert_eq!((values(&product), gradient(&product, &a)), (vec![2.0; 12], vec![6.0; 4]));
        Ok(())
    });
}

#[test]
fn more_than_65535_rows_or_matrices_work() {
    on_each_device(|device| {
        const COUNT: usize = 65_600;
        let numbers: Vec<f32> = (0..COUNT).map(|i| (i % 7) as f32).collect();
        let x = half(&numbers, &[COUNT, 1, 1], device);
        assert_eq!(values(&x.matmul(&x)?), numbers.iter().map(|x| x * x).collect::<Vec<_>>());
        let rows = Tensor::from_slice(&numbers, &[COUNT], device)?.to_dtype(DType::I32)?;
        let table = (0..14).map(|i| (i / 2 * (i % 2)) as f32).collect::<Vec<_>>();
        let logits = embedding(&tensor(&table, &[7, 2], device), &rows)?;
        let loss = cross_entropy(&logits, &Tensor::zeros(&[COUNT], DType::I64, device)?)?;
        let want = numbers.iter().map(|&x| f64::from(x).exp().ln_1p()).sum::<f64>() / COUNT as f64;
        assert_near(&values(&loss), &[want as f32]);
        Ok(())
    });
}

#[test]
fn a_size_past_2_to_the_31_is_refused_on_a_gpu() {
    on_each_device(|device| {
        if device != Device::Cpu {
            let long =
                Tensor::ones(&[1, 8], DType::F16, device)?.broadcast_to(&[(1 << 31) + 1, 8])?;
            assert_refused(long.t()?.matmul(&long), &["2147483649", "2^31"]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "takes 9 GB, and is far too slow for the simulator"]
fn logits_past_2_to_the_31_elements_are_right_in_both_passes() -> Result<()> {
    const ROWS: usize = 43_008;
    const CLASSES: usize = 50_257;
    let device = Device::best();
    // Only the last row has logits other than 0, and only it counts.
    let x = Tensor::ones(&[1, 1], DType::BF16, device)?.pad(0, [ROWS - 1, 0], 0.0)?.tracked()?;
    let weight = Tensor::full(8.0, &[1, 1], DType::BF16, device)?.pad(0, [CLASSES - 1, 0], 0.0)?;
    let targets = Tensor::full((CLASSES - 1) as f64, &[1], DType::I64, device)?.pad(
        0,
        [ROWS - 1, 0],
        -1.0,
    )?;
    let loss = cross_entropy(&halfstep::ops::linear(&x, &weight, None)?, &targets)?;
    let share = 8f64.exp() / (8f64.exp() + (CLASSES - 1) as f64);
    assert_near(&values(&loss), &[-share.ln() as f32]);
    let dx = values(&loss.gradients(&[&x])?[0]);
    assert!(dx[..ROWS - 1].iter().all(|&x| x == 0.0));
    assert!((f64::from(dx[ROWS - 1]) / (8.0 * (share - 1.0)) - 1.0).abs() < 1.0 / 256.0);
    Ok(())
}

#[test]
fn dropout_keeps_its_share_and_repeats_with_its_seed() {
    on_each_device(|device| {
        let ones = Tensor::ones(&[40_000], DType::F32, device)?;
        seed(5);
        let first = values(&ones.dropout(0.2)?);
        let second = values(&ones.dropout(0.2)?);
        assert!(first.iter().all(|&x| x == 0.0 || x == 1.25));
        // Each count is within four standard deviations of its share: 0.2 for one mask, and 0.04
        // for the elements that both masks drop.
        assert!(first.iter().filter(|&&x| x == 0.0).count().abs_diff(8000) < 320);
        assert!(
            first.iter().zip(&second).filter(|&(a, b)| a + b == 0.0).count().abs_diff(1600) < 160
        );
        seed(5);
        assert_eq!(values(&ones.to_device(Device::Cpu)?.dropout(0.2)?), first);
        Ok(())
    });
}

#[test]
fn attention_drops_each_weight_on_its_own() {
    on_each_device(|device| {
        let zeros = Tensor::zeros(&[2, 2, 64, 64], DType::F32, device)?;
        let identity = (&zeros + Tensor::from_ndarray(&ndarray::Array2::<f32>::eye(64), device)?)?;
        let weights = values(&Attention::new().dropout(0.5).apply(&zeros, &zeros, &identity)?);
        assert!(weights.iter().all(|&x| x == 0.0 || x == 2.0 / 64.0));
        // No two rows, of any head, are alike, and neighbours agree half the time.
        let rows =
            weights.chunks(64).map(|row| row.iter().map(|x| x.to_bits()).collect::<Vec<_>>());
        assert_eq!(rows.collect::<std::collections::HashSet<_>>().len(), 256);
        for distance in [1, 8, 16, 64, 8 * 64, 64 * 64] {
            let agree = weights.iter().zip(&weights[distance..]).filter(|(a, b)| a == b).count();
            assert!(agree.abs_diff((weights.len() - distance) / 2) < 256, "{distance}: {agree}");
        }
        Ok(())
    });
}

#[test]
fn autocast_narrows_matmuls_and_nothing_else() {
    on_each_device(|device| {
        let x = Tensor::randn(&[4, 4], device)?;
        let vector = Tensor::randn(&[4], device)?;
        autocast(Precision::BF16, || {
            let product = x.matmul(&x)?;
            let island = autocast(Precision::FP32, || product.matmul(&x))?;
            let others = [
                (&x + &product)?,
                product.sum(..)?,
                layer_norm(&product, &vector, &vector, 1e-5)?,
                island,
            ];
            assert_eq!(others.map(|y| y.dtype()), [DType::F32; 4]);
            assert_eq!([product.gelu()?, x.matmul(&x)?].map(|y| y.dtype()), [DType::BF16; 2]);
            Ok::<_, halfstep::Error>(())
        })?;
        assert!(
            std::panic::catch_unwind(|| autocast(Precision::FP16, || panic!("unwinds"))).is_err()
        );
        assert_eq!(x.matmul(&x)?.dtype(), DType::F32);
        Ok(())
    });
}

#[test]
fn weight_gradients_are_not_rounded_and_activation_gradients_overflow() {
    on_each_device(|device| {
        let x = tensor(&[256.0, 1.0], &[2, 1], device);
        let w = parameter(&[1.0], &[1, 1], device).value();
        assert_eq!(gradient(&autocast(Precision::BF16, || x.matmul(&w))?, &w), [257.0]);
        let y = autocast(Precision::FP16, || x.matmul(&w))?.to_dtype(DType::F32)?;
        assert_eq!(gradient(&(y * 1e5)?, &w), [f32::INFINITY]);
        Ok(())
    });
}

#[test]
fn ndarray_views_convert_both_ways() {
    on_each_device(|device| {
        let array = ndarray::array![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
        let back = Tensor::from_ndarray(&array.t(), device)?.t()?.to_ndarray::<f32>()?;
        assert_eq!(back, array.into_dyn());
        Ok(())
    });
}

#[test]
fn wrong_inputs_are_errors_that_name_the_op_and_the_values() {
    on_each_device(|device| {
        let x = Tensor::randn(&[2, 3], device)?;
        let y = Tensor::randn(&[4], device)?;
        assert_refused(x.matmul(&x), &["matmul", "f32[2, 3]"]);
        assert_refused(x.matmul(&y), &["matmul", "f32[4]"]);
        assert_refused(x.matmul(&x.t()?.to_dtype(DType::F16)?), &["matmul", "f32", "f16"]);
        assert_refused(linear(&x, &x, Some(&y)), &["bias", "f32[4]"]);
        assert_refused(&x + &y, &["add", "[2, 3]", "[4]"]);
        assert_refused(x.reshape(&[4]), &["reshape", "[4]"]);
        assert_refused(x.narrow(1, usize::MAX, 2), &["narrow"]);
        assert_refused(x.permute(&[1, -1]), &["permute", "twice"]);
        assert_refused(x.sum(2), &["sum", "axis 2"]);
        assert_refused(x.dropout(f64::NAN), &["dropout", "NaN"]);
        assert_refused(x.item(), &["item", "[2, 3]"]);
        assert_refused(layer_norm(&x, &y, &y, 1e-5), &["layer_norm", "f32[4]"]);
        assert_refused(
            embedding(&x, &ids(&[0, 2], &[2], device)),
            &["embedding", "id 2", "place 1"],
        );
        assert_refused(embedding(&x, &(ids(&[0], &[1], device) - 1)?), &["embedding", "id -1"]);
        assert_refused(cross_entropy(&x, &ids(&[3, 0], &[2], device)), &["target 3", "3 classes"]);
        assert_refused(cross_entropy(&x, &ids(&[0], &[1], device)), &["cross_entropy", "i64[1]"]);
        assert_refused(Attention::new().apply(&x, &x, &x), &["attention", "[2, 3]"]);
        assert_refused(Tensor::from_slice(&[1u8], &[2], device), &["1 values", "[2]"]);
        assert_refused(Tensor::zeros(&[1 << 40, 1 << 40], DType::F32, device), &["too large"]);
        assert_refused(Tensor::zeros(&[1 << 55], DType::F32, device), &["out of memory"]);
        if device != Device::Cpu {
            assert_refused(&x + x.to_device(Device::Cpu)?, &["different devices"]);
            assert_refused(x.to_dtype(DType::F64), &["f64", "CPU only"]);
        }
        Ok(())
    });
}
