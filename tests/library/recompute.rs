use std::sync::atomic::{AtomicBool, Ordering};

use halfstep::{Phase, Precision, autocast, recompute, record_launches, seed};

use super::*;

#[test]
fn dropout_is_replayed_with_its_mask() {
    on_each_device(|device| {
        let x = Tensor::ones(&[100], DType::F32, device)?.tracked()?;
        let y = recompute(&x, |x| x.dropout(0.5))?;
        assert_eq!(gradient(&y, &x), values(&y));
        // Here the gradient comes from a mask that only the second run saves.
        let y = recompute(&x, |x| x * x.detach().dropout(0.5)?)?;
        x.dropout(0.5)?;
        assert_eq!(gradient(&y, &x), values(&y));
        Ok(())
    });
}

#[test]
fn autocast_is_replayed_outside_its_scope() {
    on_each_device(|device| {
        let (w, x) = (parameter(&[1.0], &[1, 1], device), tensor(&[257.0], &[1, 1], device));
        let inside = w.clone();
        let y = autocast(Precision::BF16, || recompute(&x, move |x| x.matmul(&inside.value())))?;
        assert_eq!(gradient(&y, &w.value()), [256.0]);
        Ok(())
    });
}

#[test]
fn a_captured_weight_gets_its_gradient_when_the_input_needs_none() {
    on_each_device(|device| {
        let w = parameter(&[2.0], &[], device);
        let inside = w.clone();
        let y = recompute(&tensor(&[3.0], &[], device), move |x| x * inside.value())?;
        assert_eq!(gradient(&y, &w.value()), [3.0]);
        Ok(())
    });
}

#[test]
fn nesting_changes_no_bit_and_leaves_the_random_stream_alone() {
    on_each_device(|device| {
        let run = |recomputed: bool| {
            seed(3);
            let x = Tensor::randn(&[8, 8], device)?.tracked()?;
            let inner = |x: &Tensor| x.matmul(x)?.dropout(0.2)?.gelu();
            let outer = move |x: &Tensor| {
                let hidden = x.gelu_tanh()?;
                let y = if recomputed { recompute(&hidden, inner) } else { inner(&hidden) }?;
                Ok([(&y * x)?, y])
            };
            let [a, b] = if recomputed { recompute(&x, outer) } else { outer(&x) }?;
            let (dx, launches) = record_launches(|| Ok(gradient(&(a * b)?, &x))).unwrap();
            assert_eq!(launches.iter().any(|launch| launch.phase == Phase::Recompute), recomputed);
            Ok::<_, halfstep::Error>((dx, values(&Tensor::randn(&[2], device)?)))
        };
        assert_eq!(run(true)?, run(false)?);
        Ok(())
    });
}

#[test]
fn a_closure_that_does_not_repeat_itself_is_an_error() {
    let (w, x) =
        (parameter(&[2.0], &[], Device::Cpu), tensor(&[3.0], &[], Device::Cpu).tracked().unwrap());
    let inside = w.clone();
    let y = recompute(&x, move |x| x * inside.value()).unwrap();
    w.set(&x).unwrap();
    assert_refused(y.gradients(&[&x]), &["recompute", "parameter"]);

    let again = AtomicBool::new(false);
    let y =
        recompute(&x, move |x| if again.swap(true, Ordering::Relaxed) { x.gelu() } else { x * x });
    assert_refused(y.unwrap().gradients(&[&x]), &["recompute", "ops differ"]);
}
