use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Phase, no_grad, record_launches};

use super::*;

#[test]
fn a_deep_graph_runs_backward_and_drops_on_a_small_stack() {
    let deep = || {
        let x = tensor(&[1.0], &[], Device::Cpu).tracked().unwrap();
        let y = (0..200_000).fold(x.clone(), |y, _| (y + 1).unwrap());
        assert_eq!((values(&y), gradient(&y, &x)), (vec![200_001.0], vec![1.0]));
        // Each closure holds the node before it.
        let link = |y: Tensor, _| halfstep::recompute(&x, move |x| x * &y).unwrap();
        drop((0..50_000).fold(y, link));
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(deep).unwrap().join().unwrap();
}

#[test]
fn gradients_add_over_paths_and_reach_inner_tensors() {
    on_each_device(|device| {
        let [x, unused] = [(); 2].map(|()| tensor(&[3.0], &[], device).tracked().unwrap());
        let square = (&x * &x)?;
        let y = ((&square * 2)? + (x.detach() * &x)?)?;
        let gradients = y.gradients(&[&x, &square, &unused])?;
        assert_eq!(gradients.iter().flat_map(values).collect::<Vec<_>>(), [15.0, 2.0, 0.0]);
        Ok(())
    });
}

#[test]
fn gradients_flow_back_across_devices() {
    on_each_device(|device| {
        let x = tensor(&[3.0], &[], Device::Cpu).tracked()?;
        let gradient = (x.to_device(device)? * 2)?.gradients(&[&x])?.remove(0);
        assert_eq!((gradient.device(), gradient.item()?), (Device::Cpu, 2.0));
        Ok(())
    });
}

#[test]
fn only_the_gradients_asked_for_are_computed() {
    on_each_device(|device| {
        let [a, b] = [(); 2].map(|()| Tensor::randn(&[2, 2], device).unwrap().tracked().unwrap());
        let (_, launches) = record_launches(|| Ok(gradient(&a.matmul(&b)?, &a)))?;
        let matmuls = launches.iter().filter(|launch| launch.name == "matmul");
        let matmuls: Vec<_> =
            matmuls.map(|launch| (launch.phase, launch.flops, launch.bytes)).collect();
        assert_eq!(matmuls, [(Phase::Forward, 16, 48), (Phase::Backward, 16, 48)]);
        Ok(())
    });
}

#[test]
fn a_saved_weight_keeps_the_value_that_the_forward_pass_used() {
    on_each_device(|device| {
        let (w, x) = (parameter(&[2.0], &[1], device), tensor(&[3.0], &[1], device).tracked()?);
        let y = (w.value() * &x)?;
        let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.5));
        optimizer.backward(&w.value())?;
        optimizer.step()?;
        assert_near(&values(&w.value()), &[1.5]);
        assert_eq!(gradient(&y, &x), [2.0]);
        Ok(())
    });
}

#[test]
fn misuse_of_backward_names_the_cure() {
    let x = tensor(&[1.0, 2.0], &[2], Device::Cpu).tracked().unwrap();
    let loss = (&x * &x).unwrap().sum(..).unwrap();
    assert_refused(x.gradients(&[&x]), &["one element"]);
    assert_refused(loss.gradients(&[&x.detach()]), &["not tracked"]);
    assert_refused(no_grad(|| x.sum(..)).unwrap().gradients(&[&x]), &["no_grad"]);
    loss.gradients(&[&x]).unwrap();
    assert_refused(loss.gradients(&[&x]), &["mul", "run the forward pass again"]);
}
