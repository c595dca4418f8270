//! Sorting, scans, scatters and masks at their edges. The table of ops has their usual values.

use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::INFER;
use halfstep::optim::{AdamW, Captured, Optimizer};
use halfstep::{DType, Device, Result, Tensor};

use crate::{assert_refused, gradient, half, ids, on_each_device, tensor, values};

fn integers(x: &Tensor) -> Vec<i64> {
    x.to_vec().unwrap()
}

#[test]
fn reshape_infers_one_axis_if_only_one_size_fits() -> Result<()> {
    let x = Tensor::arange(0..12, Device::Cpu)?;
    assert_eq!(x.reshape(&[2, INFER, 3])?.shape(), [2, 2, 3]);
    assert_refused(x.reshape(&[INFER, 5]), &["reshape", "i64[12]", "[INFER, 5]"]);
    assert_refused(x.reshape(&[INFER, INFER]), &["[INFER, INFER]"]);
    let empty = x.narrow(0, 0, 0)?;
    assert_eq!(empty.reshape(&[INFER, 4])?.shape(), [0, 4]);
    assert_refused(empty.reshape(&[INFER, 0]), &["reshape"]);
    Ok(())
}

#[test]
fn the_last_of_repeated_ids_wins_a_scatter_and_only_it_gets_a_gradient() {
    on_each_device(|device| {
        let x = tensor(&[1.0, f32::NAN, 3.0], &[3], device).tracked()?;
        let source = tensor(&[f32::INFINITY, -0.0, 20.0], &[3], device).tracked()?;
        let y = x.scatter(0, &ids(&[1, 0, 1], &[3], device), &source)?;
        assert_eq!(values(&y), [0.0, 20.0, 3.0]);
        assert!(values(&y)[0].is_sign_negative());
        assert_eq!(gradient(&y, &source), [0.0, 1.0, 1.0]);
        let y = x.scatter(0, &ids(&[1], &[1], device), 5)?;
        assert_eq!(gradient(&y, &x), [1.0, 0.0, 1.0]);
        Ok(())
    });
}

#[test]
fn sums_by_index_and_running_sums_accumulate_in_fp32() {
    on_each_device(|device| {
        let ones = Tensor::ones(&[4096], DType::F16, device)?;
        let first = Tensor::zeros(&[4096], DType::I64, device)?;
        let sums = half(&[0.0], &[1], device).index_add(0, &first, &ones)?;
        assert_eq!((sums.dtype(), sums.item()?), (DType::F16, 4096.0));
        assert_eq!(ones.cumsum(0)?.select(0, 4095)?.item()?, 4096.0);
        // Counting with a number keeps the dtype, and mixed dtypes promote.
        let counts = ids(&[0, 0], &[2], device).scatter_add(0, &first, 1)?;
        assert_eq!((counts.dtype(), integers(&counts)), (DType::I64, vec![4096, 0]));
        assert_eq!(values(&counts.index_add(0, &first, &(ones / 2)?)?), [6144.0, 0.0]);
        assert_eq!(values(&sums.index_add(0, &first, &first.ones_like()?)?), [8192.0]);
        Ok(())
    });
}

#[test]
fn the_gradient_of_cumprod_is_right_at_and_after_zeros() {
    on_each_device(|device| {
        let x = tensor(&[2.0, 0.0, 3.0, 5.0, 2.0, 0.0, 3.0, 0.0], &[2, 4], device).tracked()?;
        assert_eq!(gradient(&x.cumprod(1)?, &x), [1.0, 38.0, 0.0, 0.0, 1.0, 8.0, 0.0, 0.0]);
        Ok(())
    });
}

#[test]
fn a_row_of_a_million_is_sorted_scanned_and_differentiated() -> Result<()> {
    const LEN: usize = 1 << 20;
    let shuffled = Vec::from_iter((0..LEN as i64).map(|i| i * 7919 % LEN as i64));
    let x = ids(&shuffled, &[LEN], Device::Cpu);
    assert!(integers(&x.sort(0)?[0]).into_iter().eq(0..LEN as i64));
    assert_eq!(integers(&x.topk(2, 0)?[0]), [LEN as i64 - 1, LEN as i64 - 2]);
    let tenths = Tensor::full(0.1, &[LEN], DType::F32, Device::Cpu)?;
    assert_eq!(values(&tenths.cumsum(0)?)[LEN - 1], 0.1 * LEN as f32);
    let ones = tenths.ones_like()?.tracked()?;
    let falling = (1..=LEN).rev().map(|count| count as f32);
    assert!(gradient(&ones.cumprod(0)?, &ones).into_iter().eq(falling));
    Ok(())
}

#[test]
fn empty_tensors_pass_through_with_their_gradients() {
    on_each_device(|device| {
        for shape in [[0, 3], [3, 0]] {
            let x = Tensor::zeros(&shape, DType::F32, device)?.tracked()?;
            let order = x.argsort(1)?;
            let [sorted, _] = x.sort(0)?;
            let results = [
                sorted,
                x.cumsum(1)?,
                x.cumprod(1)?,
                x.flip(1)?,
                x.scatter(1, &order, &x)?,
                x.scatter_add(1, &order, &x)?,
                x.tril(0)?,
                x.normalize(1)?,
                x.repeat(&[1, 1])?,
                x.lerp(&x, &x)?,
            ];
            for y in results {
                assert_eq!((y.shape(), gradient(&y, &x).len()), (&shape[..], 0));
            }
            assert_eq!(x.nonzero()?.shape(), [0, 2]);
            assert_eq!((x.any(..)?.item()?, x.all(..)?.item()?), (0.0, 1.0));
        }
        let x = tensor(&[0.0, 0.0], &[2], device).tracked()?;
        let [none, no_ids] = x.topk(0, 0)?;
        assert_eq!(gradient(&none, &x), [0.0, 0.0]);
        let none = x.narrow(0, 0, 0)?;
        assert_eq!(gradient(&x.scatter(0, &no_ids, &none)?, &x), [1.0, 1.0]);
        assert_eq!(gradient(&x.index_add(0, &no_ids, &x.narrow(0, 0, 0)?)?, &x), [1.0, 1.0]);
        assert_eq!(x.nonzero()?.shape(), [0, 1]);
        assert_eq!(tensor(&[2.0], &[], device).nonzero()?.shape(), [1, 0]);
        assert_eq!(values(&Tensor::linspace(2.0, 3.0, 1, device)?), [2.0]);
        assert!(Tensor::linspace(2.0, 3.0, 0, device)?.is_empty());
        Ok(())
    });
}

#[test]
fn broadcast_views_are_read_as_their_values() {
    on_each_device(|device| {
        let x = ids(&[2, 0, 1], &[3], device).broadcast_to(&[2, 3])?;
        assert_eq!(integers(&x.argsort(0)?), [0, 0, 0, 1, 1, 1]);
        assert_eq!(integers(&x.cumsum(0)?), [2, 0, 1, 4, 0, 2]);
        assert_eq!(integers(&x.scatter(1, &x, &x)?), [0, 1, 2, 0, 1, 2]);
        assert_eq!(integers(&x.scatter_add(1, &x, &x)?), [2, 1, 3, 2, 1, 3]);
        assert_eq!(integers(&x.t()?.nonzero()?), [0, 0, 0, 1, 2, 0, 2, 1]);
        Ok(())
    });
}

#[test]
fn bad_arguments_are_refused_by_name() {
    on_each_device(|device| {
        let x = Tensor::zeros(&[2, 3], DType::F32, device)?;
        let column = |values| ids(values, &[2, 1], device);
        let vector = ids(&[0, 2], &[2], device);
        assert_refused(x.topk(4, 1), &["topk", "fewer than 4"]);
        assert_refused(x.sort(2), &["sort", "no axis 2"]);
        assert_refused(x.cumprod(-3), &["cumprod", "no axis -3"]);
        assert_refused(x.flip(2), &["flip", "no axis 2"]);
        assert_refused(x.any(2), &["any", "no axis 2"]);
        assert_refused(x.scatter(1, &column(&[0, 3]), 1), &["scatter", "id 3", "3 entries"]);
        assert_refused(x.scatter_add(1, &column(&[-1, 0]), 1), &["scatter_add", "id -1"]);
        assert_refused(x.scatter(1, &x, 1), &["scatter", "integers"]);
        assert_refused(x.scatter(1, &vector, 1), &["scatter", "do not fit"]);
        let short = x.narrow(0, 0, 1)?;
        assert_refused(x.scatter(1, &column(&[0, 1]), &short), &["scatter", "does not cover"]);
        assert_refused(x.index_add(0, &vector, &x), &["index_add", "id 2"]);
        assert_refused(x.index_add(1, &vector, &x), &["index_add", "must be [2, 2]"]);
        // Bounds that are too wide for the next op do not excuse its ids from the check.
        assert_refused(x.t()?.gather(1, &x.argsort(1)?), &["gather", "id 2"]);
        assert_refused(vector.one_hot(2), &["one_hot", "id 2"]);
        assert_refused(vector.one_hot(usize::MAX), &["one_hot", "too many"]);
        assert_refused(vector.tril(0), &["tril", "two axes"]);
        assert_refused(x.logical_and(&vector), &["logical_and", "do not broadcast"]);
        assert_refused(short.masked_fill(&x.eq(0)?, 1), &["masked_fill", "u8[2, 3]"]);
        assert_refused(x.nonzero_tuple::<1>(), &["nonzero_tuple", "f32[2, 3]"]);
        assert_refused(x.repeat(&[2]), &["repeat", "lacks an axis"]);
        assert_refused(x.repeat(&[usize::MAX, 2]), &["repeat", "too many"]);
        assert_refused(x.lerp(&vector, 0.5), &["lerp", "do not broadcast"]);
        assert_refused(vector.randn_like(), &["randn_like", "floats"]);
        assert_refused(Tensor::linspace(0.0, f64::NAN, 3, device), &["linspace", "finite"]);
        Ok(())
    });
}

/// A graph cannot hold a read-back, so a step that becomes one has checked its ids without any.
#[test]
fn a_step_that_routes_by_ids_made_on_the_device_becomes_a_graph() {
    on_each_device(|device| {
        let run = |capture: bool| -> Result<_> {
            halfstep::seed(1);
            let model = Linear::new(3, 4, device)?;
            let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1));
            let loss = |[x]: &[Tensor; 1]| {
                let scores = model.forward(x)?;
                let [best, chosen] = scores.topk(2, 1)?;
                let [by_expert, order] = chosen.t()?.flatten(0)?.sort(0)?;
                let sorted = best.t()?.flatten(0)?.index_select(0, &order)?;
                let totals = scores.mean(0)?.index_add(0, &by_expert, &sorted)?;
                let masked = scores.scatter(1, &chosen, 0)?.cumsum(1)?;
                let hot = scores.argmin(1)?.one_hot(4)?;
                let entropy = halfstep::ops::cross_entropy(&masked, &scores.argmax(1)?)?;
                entropy + (scores.gather(1, &hot)? * totals)?.mean(..)?
            };
            let mut captured = Captured::new(loss);
            for _ in 0..5 {
                let batch = [Tensor::randn(&[5, 3], device)?];
                if capture {
                    captured.step(&mut optimizer, &[batch])?;
                } else {
                    optimizer.backward(&loss(&batch)?)?;
                    optimizer.step()?;
                }
            }
            assert_eq!(captured.obstacle(), None);
            Ok(values(&model.parameters()[0].value()))
        };
        assert_eq!(run(true)?, run(false)?);
        Ok(())
    });
}
