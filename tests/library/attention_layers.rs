//! The masks and the bias of attention, and the layers that are built on it.

use halfstep::nn::{Layer, Module, MultiheadAttention, TransformerEncoderLayer};
use halfstep::ops::{Activation, Attention};
use halfstep::{Precision, autocast, eval_mode, record_launches, seed};

use super::*;

const CPU: Device = Device::Cpu;

#[test]
fn a_bias_that_hides_every_key_gives_zeros_and_finite_gradients() {
    on_each_device(|device| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let column = |values| tensor(values, &[1, 1, 2, 1], device).to_dtype(dtype)?.tracked();
            let q = column(&[1.0, 2.0])?;
            let v = column(&[5.0, 7.0])?;
            let hidden = f32::NEG_INFINITY;
            let bias = tensor(&[hidden, hidden, hidden, 3.0], &[2, 2], device).tracked()?;
            let out = Attention::new().bias(&bias).apply(&q, &q, &v)?;
            assert_eq!((out.dtype(), values(&out)), (dtype, vec![0.0, 7.0]));
            let gradients = out.sum(..)?.gradients(&[&q, &v, &bias])?;
            assert_near(&values(&gradients[0]), &[0.0; 2]);
            assert_near(&values(&gradients[1]), &[0.0, 1.0]);
            assert_near(&values(&gradients[2]), &[0.0; 4]);
        }
        Ok(())
    });
}

#[test]
fn scores_with_a_bias_stay_in_fp32_and_an_overflow_before_them_shows() {
    on_each_device(|device| {
        let column = |values: &[f32]| tensor(values, &[1, 1, values.len(), 1], device);
        let attention = Attention::new().bias(&tensor(&[0.0, 1.0], &[2], device));
        let attend = |q, k| {
            autocast(Precision::FP16, || {
                attention.apply(&column(q), &column(k), &column(&[0.0, 1.0]))
            })
        };
        // The scores are 90,000 and 90,001, which FP16 cannot hold.
        let out = attend(&[300.0], &[300.0, 300.0])?;
        assert_eq!(
            (out.dtype(), values(&out)),
            (DType::F16, values(&half(&[0.731_059], &[1], CPU)))
        );
        assert!(values(&attend(&[1e5], &[-1.0, -2.0])?)[0].is_nan());
        Ok(())
    });
}

#[test]
fn a_bias_works_with_empty_axes_and_with_no_axes() -> Result<()> {
    let attention = Attention::new().causal().dropout(0.5).bias(&tensor(&[1.0], &[], CPU));
    for [batch, queries, keys] in [[0, 2, 2], [2, 0, 2], [2, 2, 0]] {
        let q = Tensor::randn(&[batch, 2, queries, 3], CPU)?.tracked()?;
        let k = Tensor::randn(&[batch, 1, keys, 3], CPU)?;
        let out = attention.apply(&q, &k, &k)?;
        assert_eq!((out.shape(), values(&out)), (q.shape(), vec![0.0; q.len()]));
        assert_eq!(gradient(&out, &q), vec![0.0; q.len()]);
    }
    Ok(())
}

#[test]
fn a_mask_or_a_bias_that_could_be_misread_is_refused() -> Result<()> {
    let x = Tensor::randn(&[3, 3, 3, 4], CPU)?;
    let run = |attention: Attention| attention.apply(&x, &x, &x);
    let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, CPU).unwrap();
    let mask = |shape: &[usize]| run(Attention::new().mask(&ones(shape, DType::U8)));
    let bias = |shape: &[usize]| run(Attention::new().bias(&ones(shape, DType::F32)));
    for attend in [&mask as &dyn Fn(&[usize]) -> Result<Tensor>, &bias] {
        assert_refused(attend(&[3, 3]), &["[batch, keys]", "key_padding"]);
        assert_refused(attend(&[3, 3, 3]), &["heads or the batch", "unsqueeze(1)"]);
        assert_refused(attend(&[3, 1, 3]), &["heads or the batch"]);
        assert_refused(attend(&[2, 3]), &["does not broadcast", "[3, 3, 3, 3]"]);
        for clear in [&[3][..], &[1, 3], &[1, 3, 3], &[3, 1, 1, 3], &[1, 3, 3, 3]] {
            assert_near(&values(&attend(clear)?), &values(&run(Attention::new())?));
        }
    }
    assert_refused(run(Attention::new().mask(&ones(&[3], DType::F32))), &["`bias`"]);
    assert_refused(run(Attention::new().mask(&ones(&[3], DType::I64))), &["`key_padding`"]);
    assert_refused(run(Attention::new().bias(&ones(&[3], DType::U8))), &["`mask`"]);
    for padding in [ones(&[3], DType::I64), ones(&[3, 3], DType::F32)] {
        assert_refused(run(Attention::new().key_padding(&padding)), &["integers of [3, 3]"]);
    }
    Ok(())
}

#[test]
fn padding_of_any_integer_dtype_changes_no_real_token_of_an_encoder_layer() {
    on_each_device(|device| {
        seed(1);
        let layer = TransformerEncoderLayer::new(8, 2, 12, device)?.dropout(0.0);
        // The batch is as large as the length, so the mask also has the shape [queries, keys].
        let x = Tensor::randn(&[3, 3, 8], device)?;
        let mask = ids(&[1, 1, 1, 1, 0, 0, 0, 1, 1], &[3, 3], device);
        for dtype in [DType::U8, DType::I32, DType::I64] {
            let y =
                layer.forward_with(&x, &Attention::new().key_padding(&mask.to_dtype(dtype)?))?;
            for (row, start, len) in [(0, 0, 3), (1, 0, 1), (2, 1, 2)] {
                let real = |x: &Tensor| x.narrow(0, row, 1)?.narrow(1, start, len);
                assert_near(&values(&real(&y)?), &values(&layer.forward(&real(&x)?)?));
            }
        }
        Ok(())
    });
}

#[test]
fn cross_attention_to_its_own_input_is_self_attention() {
    on_each_device(|device| {
        seed(2);
        let layer = MultiheadAttention::new(12, 3, device)?.dropout(0.3);
        layer.in_proj_bias.as_ref().unwrap().set(&Tensor::randn(&[36], device)?)?;
        let x = Tensor::randn(&[2, 5, 12], device)?;
        let causal = Attention::new().causal();
        let run = |pass: &dyn Fn() -> Result<Tensor>| -> Result<_> {
            seed(3);
            let y = pass()?;
            Ok([values(&y), gradient(&y, &layer.in_proj_weight.value())].concat())
        };
        let own = run(&|| layer.forward_with(&x, &causal))?;
        assert_near(&run(&|| layer.attend(&x, &x, &x, &causal))?, &own);
        assert_ne!(run(&|| eval_mode(|| layer.forward_with(&x, &causal)))?, own);
        Ok(())
    });
}

#[test]
fn an_encoder_layer_fuses_its_ops_unless_dropout_comes_between() -> Result<()> {
    seed(4);
    let x = Tensor::randn(&[2, 5, 8], CPU)?;
    let post_norm = TransformerEncoderLayer::new(8, 2, 16, CPU)?.activation(Activation::Gelu);
    for layer in [post_norm.clone(), post_norm.norm_first()] {
        let (fused, launches) = record_launches(|| eval_mode(|| layer.forward(&x)))?;
        // There are four matmuls, two norms and the attention.
        assert_eq!(launches.len(), 7, "{launches:?}");
        let (_, launches) = record_launches(|| layer.forward(&x))?;
        assert_eq!(launches.iter().filter(|x| x.name == "dropout").count(), 3);
        assert_near(&values(&layer.clone().dropout(1e-9).forward(&x)?), &values(&fused));
        assert_eq!(autocast(Precision::BF16, || layer.forward(&x))?.dtype(), DType::F32);
    }
    Ok(())
}

#[test]
fn the_layers_refuse_sizes_that_do_not_fit() -> Result<()> {
    assert_refused(MultiheadAttention::new(10, 3, CPU), &["10", "3 heads"]);
    assert_refused(TransformerEncoderLayer::new(8, 0, 8, CPU), &["0 heads"]);
    let layer = TransformerEncoderLayer::new(8, 2, 8, CPU)?.norm_first();
    for shape in [&[5, 8][..], &[2, 5, 7]] {
        assert_refused(layer.forward(&Tensor::randn(shape, CPU)?), &["[batch, length, 8]"]);
    }
    assert_eq!(layer.self_attn.without_bias().parameters().len(), 2);
    Ok(())
}
