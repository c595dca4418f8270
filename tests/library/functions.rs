//! Tests the edge cases of the general ops. Their ordinary values are in the table that
//! `halfstep check` runs.

use halfstep::ops::{self, Rotary, Window, keep};
use halfstep::{Precision, autocast};

use super::*;

#[test]
fn sigmoid_and_silu_have_the_right_slopes_in_their_tails() {
    on_each_device(|device| {
        for x in [
            tensor(&[-100.0, 100.0], &[2], device).tracked()?,
            half(&[-100.0, 100.0], &[2], device).tracked()?,
        ] {
            assert_near(&gradient(&x.sigmoid()?, &x), &[0.0, 0.0]);
            assert_near(&gradient(&x.silu()?, &x), &[0.0, 1.0]);
            assert_near(&gradient(&x.tanh()?, &x), &[0.0, 0.0]);
            let loss = ops::bce_with_logits(&x, &tensor(&[1.0, 1.0], &[2], device))?;
            assert_near(&[values(&loss), gradient(&loss, &x)].concat(), &[50.0, -0.5, 0.0]);
        }
        Ok(())
    });
}

#[test]
fn parts_of_an_axis_and_operators_on_results_keep_their_order() {
    on_each_device(|device| {
        let x = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3], device).tracked()?;
        let [a, b, c] = x.chunk(-1)?;
        let y = (&c - &a * &b - &a)?.select(0, 1)?;
        assert_eq!((y.shape(), y.item()?), (&[1][..], 6.0 - 4.0 * 5.0 - 4.0));
        assert_eq!(gradient(&y, &x), [0.0, 0.0, 0.0, -6.0, -4.0, 1.0]);
        let drawn = Tensor::randint(-1..2, &[100], device)?.to_vec::<i64>()?;
        assert_eq!(std::collections::BTreeSet::from_iter(drawn), [-1, 0, 1].into());
        Ok(())
    });
}

#[test]
fn softmax_has_a_gradient_and_takes_extreme_inputs() {
    on_each_device(|device| {
        let x = tensor(&[0.0, 0.0], &[2], device).tracked()?;
        assert_eq!(gradient(&x.softmax(0)?.narrow(0, 0, 1)?, &x), [0.25, -0.25]);
        let x = tensor(&[f32::NEG_INFINITY, 1e6, 1e6 + 1.0], &[3], device);
        assert_near(&values(&x.softmax(0)?), &[0.0, 0.2689, 0.7311]);
        assert_near(&values(&x.log_softmax(0)?)[1..], &[-1.3133, -0.3133]);
        assert_eq!(x.narrow(0, 0, 1)?.logsumexp(0)?.item()?, f64::NEG_INFINITY);
        Ok(())
    });
}

#[test]
fn the_first_of_equal_maxima_gets_the_whole_gradient() {
    on_each_device(|device| {
        let x = Tensor::ones(&[1, 1, 2, 2], DType::F32, device)?.tracked()?;
        assert_eq!(gradient(&x.max_pool2d([2, 2], Window::new(2, 0))?, &x), [1.0, 0.0, 0.0, 0.0]);
        assert_eq!(gradient(&x.min(-1)?, &x), [1.0, 0.0, 1.0, 0.0]);
        assert_eq!(gradient(&x.clamp(1, 1)?, &x), [1.0; 4]);
        Ok(())
    });
}

#[test]
fn kinks_at_zero_have_finite_gradients() {
    on_each_device(|device| {
        let x = Tensor::zeros(&[2], DType::F32, device)?.tracked()?;
        for y in [x.norm(..)?, x.abs()?, x.relu()?, x.pow(2)?, x.pow(0)?] {
            assert_eq!(gradient(&y, &x), [0.0; 2]);
        }
        Ok(())
    });
}

#[test]
fn no_op_hides_a_nan_from_the_loss_scaler() {
    on_each_device(|device| {
        let x = tensor(&[1.0, f32::NAN, 2.0, 3.0], &[1, 1, 2, 2], device);
        let pooled = x.max_pool2d([2, 2], Window::new(1, 0))?;
        for y in [
            x.relu()?,
            x.clamp(0, 1)?,
            x.max(..)?,
            x.min(2)?,
            x.tanh()?,
            x.sigmoid()?,
            x.softmax(3)?,
            pooled,
        ] {
            assert!(y.sum(..)?.item()?.is_nan(), "{y}");
        }
        Ok(())
    });
}

#[test]
fn sines_of_large_angles_are_right() {
    on_each_device(|device| {
        let angles = [1e-10, 3.0, 1000.0, -123_456.7, 1e7];
        let x = tensor(&angles, &[5], device);
        approx::assert_abs_diff_eq!(
            values(&x.sin()?)[..],
            angles.map(f32::sin)[..],
            epsilon = 2.0 * f32::EPSILON
        );
        approx::assert_abs_diff_eq!(
            values(&x.cos()?)[..],
            angles.map(f32::cos)[..],
            epsilon = 2.0 * f32::EPSILON
        );
        Ok(())
    });
}

#[test]
fn autocast_leaves_wide_ranges_in_fp32() {
    on_each_device(|device| {
        let x = half(&[300.0, -300.0, 20.0, 1.0], &[1, 1, 2, 2], device);
        let dtypes = |results: &[Result<Tensor>]| {
            results.iter().map(|y| y.as_ref().unwrap().dtype()).collect::<Vec<_>>()
        };
        let wide =
            || [x.exp(), x.log(), x.pow(2), x.var(..), x.norm(2), x.softmax(3), x.logsumexp(3)];
        assert_eq!(dtypes(&autocast(Precision::FP16, wide)), [DType::F32; 7]);
        assert_eq!(dtypes(&wide()), [DType::F16; 7]);
        let filter = x.to_dtype(DType::F32)?;
        let narrow = || {
            [
                x.relu(),
                x.max(3),
                x.avg_pool2d([2, 2], Window::new(1, 0)),
                ops::conv2d(&filter, &filter, None, Window::new(1, 0)),
            ]
        };
        assert_eq!(dtypes(&autocast(Precision::FP16, narrow)), [DType::F16; 4]);
        assert_eq!(ops::mse_loss(&x, &(-&x)?)?.item()?, 180_401.0);
        Ok(())
    });
}

#[test]
fn an_empty_batch_passes_through_images_and_reductions() {
    on_each_device(|device| {
        let x = Tensor::zeros(&[0, 2, 4, 4], DType::F32, device)?.tracked()?;
        let filters = Tensor::randn(&[3, 2, 3, 3], device)?.tracked()?;
        let y = ops::conv2d(&x, &filters, None, Window::new(1, 1))?
            .max_pool2d([2, 2], Window::new(2, 0))?;
        let y = y.upsample_nearest2d(2)?.flatten(1)?.softmax(0)?.max(keep(1))?;
        let loss = ops::l1_loss(&y, &y.detach())?;
        assert_eq!((y.shape(), loss.item()?), (&[0, 1][..], 0.0));
        assert_eq!(values(&loss.gradients(&[&x, &filters])?[1]), [0.0; 54]);
        Ok(())
    });
}

#[test]
fn random_tensors_have_their_distributions_on_every_device() {
    on_each_device(|device| {
        let draw = |device| {
            halfstep::seed(9);
            [Tensor::rand(&[10_000], device).unwrap(), Tensor::randn(&[10_000], device).unwrap()]
        };
        let [uniform, normal] = draw(device);
        assert_eq!([values(&uniform), values(&normal)], draw(Device::Cpu).each_ref().map(values));
        assert!(uniform.min(..)?.item()? >= 0.0 && uniform.max(..)?.item()? < 1.0);
        // The bounds are four standard errors.
        assert!(
            (uniform.mean(..)?.item()? - 0.5).abs() < 0.012
                && (normal.var(..)?.item()? - 1.0).abs() < 0.057
        );
        Ok(())
    });
}

#[test]
fn tensors_print_readably() {
    let x = tensor(&[1.0, -2.5, 3.0, 4.0], &[2, 2], Device::Cpu);
    assert_eq!(format!("{x:.1}"), "[[1.0, -2.5],\n [3.0, 4.0]]\nf32[2, 2] on cpu");
    assert_eq!(tensor(&[3e-9], &[], Device::Cpu).to_string(), "3.0000e-9 f32[] on cpu");
    let long = Tensor::arange(0..10_000, Device::Cpu).unwrap().to_string();
    assert!(
        long.starts_with("[0, 1, 2")
            && long.ends_with("9999] i64[10000] on cpu")
            && long.len() < 100,
        "{long}"
    );
}

#[test]
fn a_second_derivative_of_plain_gradients_names_the_cure() {
    let x = tensor(&[3.0], &[], Device::Cpu).tracked().unwrap();
    let slope = x.pow(3).unwrap().gradients(&[&x]).unwrap().remove(0);
    assert_refused((&slope + &x).unwrap().gradients(&[&x]), &["gradients_with_graph"]);
    assert_eq!(gradient(&(slope.detach() * &x).unwrap(), &x), [27.0]);
}

#[test]
fn wrong_shapes_dtypes_axes_and_indices_are_named() {
    on_each_device(|device| {
        let x = Tensor::randn(&[2, 3], device)?;
        let column = Tensor::randn(&[2, 1], device)?;
        let image = Tensor::randn(&[1, 2, 3, 3], device)?;
        let integers = ids(&[0, 3], &[2], device);
        let window = Window::new(1, 0);
        for loss in [ops::mse_loss, ops::l1_loss, ops::bce_with_logits, |a: &Tensor, b: &Tensor| {
            ops::huber_loss(a, b, 1.0)
        }] {
            assert_refused(loss(&column, &column.squeeze(1)?), &["[2, 1]", "[2]"]);
        }
        assert_refused(ops::huber_loss(&x, &x, 0.0), &["huber_loss", "delta"]);
        assert_refused(
            ops::CrossEntropy::new().smoothing(2.0).apply(&x, &integers),
            &["smoothing 2"],
        );
        assert_refused(ops::CrossEntropy::new().z_loss(-1.0).apply(&x, &integers), &["z-loss"]);
        assert_refused(integers.exp(), &["exp", "i64[2]"]);
        assert_refused(integers.softmax(0), &["softmax", "i64[2]"]);
        assert_refused(x.softmax(2), &["softmax", "axis 2"]);
        assert_refused(x.argmax([0, -2]), &["argmax", "twice"]);
        assert_refused(x.narrow(0, 0, 0)?.max(0), &["max", "[0, 3]"]);
        assert_refused(x.clamp(2.0, 1.0), &["clamp", "from 2 to 1"]);
        assert_refused(x.lt(&integers), &["lt", "[2, 3]", "[2]"]);
        assert_refused(x.if_else(1, 0), &["if_else", "u8"]);
        assert_refused(x.squeeze(0), &["squeeze", "axis 0"]);
        assert_refused(x.select(0, 2), &["select", "entry 2"]);
        assert_refused(x.chunk::<2>(1).map(|[x, _]| x), &["chunk", "2 equal parts"]);
        assert_refused(Tensor::randint(3..3, &[1], device), &["randint", "3..3"]);
        assert_refused(&x + x.squeeze(0), &["squeeze"]);
        assert_refused(x.squeeze(0) * &x, &["squeeze"]);
        assert_refused(x.unsqueeze(3), &["unsqueeze", "3"]);
        assert_refused(ops::cat(&[&x, &column], 0), &["cat", "[2, 1]"]);
        assert_refused(ops::stack(&[&x; 0], 0), &["stack"]);
        assert_refused(x.pad(0, [usize::MAX, 1], 0.0), &["pad"]);
        assert_refused(x.index_select(1, &integers), &["index_select", "id 3", "3 entries"]);
        assert_refused(x.gather(1, &integers.unsqueeze(1)?), &["gather", "id 3"]);
        assert_refused(x.gather(1, &integers), &["gather", "i64[2]"]);
        assert_refused(
            ops::conv2d(&image, &image.transpose(0, 1)?, None, window),
            &["conv2d", "[2, 1, 3, 3]"],
        );
        assert_refused(
            ops::conv2d(&image, &image, None, Window::new(0, 0)),
            &["conv2d", "stride: [0, 0]"],
        );
        assert_refused(image.max_pool2d([4, 4], window), &["max_pool2d", "[4, 4]"]);
        assert_refused(x.upsample_nearest2d(2), &["upsample_nearest2d", "[2, 3]"]);
        assert_refused(Rotary::new(0..2, 4, 100.0, device)?.apply(&x), &["rotary", "[2, 4]"]);
        assert_refused(
            ops::Attention::new().apply(&image.pad(1, [0, 1], 0.0)?, &image, &image),
            &["attention", "[1, 3, 3, 3]"],
        );
        Ok(())
    });
}

#[test]
fn arithmetic_on_a_comparison_does_not_wrap() {
    on_each_device(|device| {
        let x = tensor(&[-1.0, 1.0], &[2], device);
        let above = x.gt(0)?;
        let below = x.lt(0)?;
        for signs in
            [((&above * 2)? - 1)?, (&above - &below)?, ((-&below)? + &above)?, (1 - (&below * 2)?)?]
        {
            assert_eq!(values(&signs), [-1.0, 1.0]);
        }
        assert_eq!(values(&(&above * -10000)?), [0.0, -10000.0]);
        assert_eq!((&above * &below)?.dtype(), DType::U8);
        Ok(())
    });
}

#[test]
fn numbers_convert_as_casts_do() {
    on_each_device(|device| {
        let full = |value, dtype| Tensor::full(value, &[1], dtype, device);
        assert_eq!(values(&full(0.1, DType::F16)?.eq(0.1)?), [1.0]);
        assert_eq!(values(&full(1.0, DType::BF16)?.clamp(0, 0.1)?.le(0.1)?), [1.0]);
        assert_eq!(values(&full(300.0, DType::U8)?), [255.0]);
        assert_eq!(full(f64::NEG_INFINITY, DType::I32)?.to_vec::<i32>()?, [i32::MIN]);
        Ok(())
    });
}

#[test]
fn max_pooling_keeps_nan_and_never_picks_padding() {
    on_each_device(|device| {
        let x = tensor(&[f32::NEG_INFINITY, 1.0, f32::NAN], &[1, 1, 1, 3], device).tracked()?;
        let window = halfstep::ops::Window::uneven([1, 2], [0, 1]);
        let y = x.max_pool2d([1, 2], window)?;
        assert_eq!(format!("{:?}", values(&y)), "[-inf, NaN]");
        assert_eq!(values(&y.sum(..)?.gradients(&[&x])?[0]), [1.0, 0.0, 1.0]);
        let far = halfstep::ops::Window::new(1 << 20, 1 << 20);
        assert_refused(halfstep::ops::conv2d(&x, &x, None, far), &["conv2d", "2^28"]);
        Ok(())
    });
}

#[test]
fn small_powers_are_products_quotients_and_roots() {
    type Function = fn(f32) -> f32;
    let powers: [(f64, Function, Function); 8] = [
        (0.0, |_| 1.0, |_| 0.0),
        (1.0, |x| x, |_| 1.0),
        (2.0, |x| x * x, |x| 2.0 * x),
        (3.0, |x| x * x * x, |x| 3.0 * (x * x)),
        (-1.0, |x| 1.0 / x, |x| -1.0 / (x * x)),
        (-2.0, |x| 1.0 / (x * x), |x| -2.0 / (x * x * x)),
        (0.5, f32::sqrt, |x| 0.5 / x.sqrt()),
        (-0.5, |x| 1.0 / x.sqrt(), |x| -0.5 / (x * x.sqrt())),
    ];
    let mut bases: Vec<_> = (-50..50).map(|i| i as f32 / 7.0).collect();
    bases.extend([-0.0, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
    // The debug form tells −0 from 0, and has all NaNs alike.
    let want = |f: Function| format!("{:?}", bases.iter().copied().map(f).collect::<Vec<_>>());
    on_each_device(|device| {
        let x = tensor(&bases, &[bases.len()], device).tracked()?;
        for (exponent, value, slope) in powers {
            let y = x.pow(exponent)?;
            assert_eq!(format!("{:?}", values(&y)), want(value), "{exponent}");
            assert_eq!(format!("{:?}", gradient(&y, &x)), want(slope), "{exponent}");
        }
        assert_eq!(values(&ids(&[-3, 5], &[2], device).pow(2)?), [9.0, 25.0]);
        Ok(())
    });
}
