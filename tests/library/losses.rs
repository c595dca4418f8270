//! The losses' other forms at their edges. The table of ops has their usual values.

use halfstep::ops::{self, CrossEntropy, Loss, Reduction, cross_entropy};
use halfstep::{DType, Tensor};

use crate::{assert_near, assert_refused, gradient, half, ids, on_each_device, tensor, values};

#[test]
fn logits_whose_classes_could_be_on_axis_1_need_a_class_axis() {
    on_each_device(|device| {
        let logits = Tensor::randn(&[2, 3, 3, 3], device)?;
        let targets = Tensor::randint(0..3, &[2, 3, 3], device)?;
        let cure = &["could be on axis 1", "class_axis(1)", "class_axis(-1)"];
        assert_refused(cross_entropy(&logits, &targets), cure);
        assert_refused(ops::nll_loss(&logits, &targets), cure);
        assert_refused(cross_entropy(&logits, &logits.softmax(1)?), cure);
        for axis in [1, -1] {
            let picked = logits.log_softmax(axis)?.gather(axis, &targets.unsqueeze(axis)?)?;
            let loss = CrossEntropy::new().class_axis(axis).apply(&logits, &targets)?;
            assert_near(&values(&loss), &values(&(-picked.mean(..)?)?));
        }
        let more_classes = Tensor::randn(&[2, 4, 3, 3], device)?;
        assert_refused(cross_entropy(&more_classes, &targets), &["only if", "class_axis(1)"]);
        cross_entropy(&more_classes.permute(&[0, 2, 3, 1])?, &targets)?;
        assert_refused(CrossEntropy::new().class_axis(4).apply(&logits, &targets), &["no axis 4"]);

        // A head's classes are always last.
        let head = Tensor::randn(&[3, 3], device)?;
        CrossEntropy::new().apply_linear(&logits, &head, &targets, 100)?;
        let moved = CrossEntropy::new().class_axis(1);
        assert_refused(moved.apply_linear(&logits, &head, &targets, 2), &["last axis"]);
        Ok(())
    });
}

#[test]
fn a_language_model_may_have_as_many_positions_as_classes_unless_it_transposes_them() {
    on_each_device(|device| {
        let logits = Tensor::randn(&[2, 4, 4], device)?;
        let targets = Tensor::randint(0..4, &[2, 4], device)?;
        let loss = cross_entropy(&logits, &targets)?;
        assert_refused(cross_entropy(&logits.t()?, &targets), &["class_axis(1)"]);
        let ported = CrossEntropy::new().class_axis(1).apply(&logits.t()?, &targets)?;
        assert_eq!(values(&ported), values(&loss));
        let soft = targets.one_hot(4)?.to_dtype(DType::F32)?;
        let last = CrossEntropy::new().class_axis(-1);
        assert_near(&values(&last.apply(&logits, &soft)?), &values(&loss));
        Ok(())
    });
}

/// The expected values are PyTorch's.
#[test]
fn weighted_means_divide_as_pytorchs_do() {
    on_each_device(|device| {
        let logits = tensor(&[1.0, 2.0, 0.5, 0.0, -1.0, 3.0, 2.0, 2.0, 2.0], &[3, 3], device);
        let weights = tensor(&[0.5, 2.0, 1.0], &[3], device);
        let loss = CrossEntropy::new().smoothing(0.1);
        let hard = loss.apply_weighted(&logits, &ids(&[1, 0, -100], &[3], device), &weights)?;
        assert_near(&values(&hard), &[1.0643]);
        let soft = loss.apply_weighted(&logits, &logits.flip(1)?.softmax(1)?, &weights)?;
        assert_near(&values(&soft), &[1.3911]);
        assert_near(
            &values(&ops::kl_div(&logits.log_softmax(1)?, &logits.flip(1)?.softmax(1)?)?),
            &[0.9048],
        );
        Ok(())
    });
}

#[test]
fn ignored_rows_and_absent_classes_add_nothing_whatever_their_logits() {
    on_each_device(|device| {
        const MASKED: f32 = f32::NEG_INFINITY;
        let logits = half(&[0.0, 0.0, MASKED, f32::NAN, 1.0, MASKED], &[2, 3], device).tracked()?;
        let each = CrossEntropy::new().reduction(Reduction::None);
        let losses = each.apply(&logits, &ids(&[1, -1], &[2], device))?;
        assert_eq!(losses.dtype(), DType::F32);
        assert_near(&values(&losses), &[2f32.ln(), 0.0]);
        assert_near(&gradient(&losses, &logits), &[0.5, -0.5, 0.0, 0.0, 0.0, 0.0]);

        let weights = Tensor::ones(&[3], DType::F32, device)?;
        let loss = CrossEntropy::new().smoothing(0.1);
        let nothing = loss.apply_weighted(&logits, &ids(&[-1, -1], &[2], device), &weights)?;
        assert_eq!((nothing.item()?, gradient(&nothing, &logits)), (0.0, vec![0.0; 6]));

        let logs = tensor(&[-1.0, MASKED], &[1, 2], device).tracked()?;
        let target = tensor(&[1.0, 0.0], &[1, 2], device);
        let divergence = ops::kl_div(&logs, &target)?;
        assert_eq!((divergence.item()?, gradient(&divergence, &logs)), (1.0, vec![-1.0, 0.0]));
        assert_eq!(Loss::kl_div_log_target().apply(&logs, &target.log()?)?.item()?, 1.0);

        let empty = Tensor::zeros(&[0, 3], DType::F32, device)?;
        assert_eq!(ops::kl_div(&empty, &empty)?.item()?, 0.0);
        assert_eq!(cross_entropy(&empty, &empty)?.item()?, 0.0);
        assert_eq!(each.apply(&empty, &ids(&[], &[0], device))?.shape(), [0]);
        Ok(())
    });
}

#[test]
fn a_head_gives_each_rows_loss_whatever_its_chunk() {
    on_each_device(|device| {
        let x = Tensor::randn(&[2, 3, 4], device)?;
        let head = Tensor::randn(&[5, 4], device)?;
        let targets = Tensor::randint(0..5, &[2, 3], device)?;
        let loss = CrossEntropy::new();
        let each = loss.reduction(Reduction::None).apply_linear(&x, &head, &targets, 2)?;
        assert_eq!(each.shape(), [2, 3]);
        assert_near(&values(&each.mean(..)?), &values(&loss.apply_linear(&x, &head, &targets, 2)?));
        Ok(())
    });
}

#[test]
fn logsigmoid_softplus_and_lerp_are_exact_at_their_ends() {
    on_each_device(|device| {
        const FAR: f32 = f32::INFINITY;
        let x = tensor(&[-FAR, -200.0, 200.0, FAR], &[4], device).tracked()?;
        assert_eq!(values(&x.softplus()?), [0.0, 0.0, 200.0, FAR]);
        assert_eq!(values(&x.logsigmoid()?), [-FAR, -200.0, 0.0, 0.0]);
        assert_eq!(gradient(&x.logsigmoid()?, &x), [1.0, 1.0, 0.0, 0.0]);
        let start = tensor(&[1e8, 0.1], &[2], device);
        let end = tensor(&[0.3, -1e8], &[2], device);
        assert_eq!(values(&start.lerp(&end, 0)?), values(&start));
        assert_eq!(values(&start.lerp(&end, 1)?), values(&end));
        assert_eq!(ids(&[0], &[1], device).lerp(&ids(&[3], &[1], device), 0.5)?.item()?, 1.5);
        Ok(())
    });
}

#[test]
fn targets_and_weights_that_do_not_fit_are_refused() {
    on_each_device(|device| {
        let logits = Tensor::zeros(&[2, 3], DType::F32, device)?;
        let pair = tensor(&[0.0, 1.0], &[2], device);
        let targets = ids(&[0, 3], &[2], device);
        let each = CrossEntropy::new().reduction(Reduction::None);
        assert_refused(cross_entropy(&logits, &pair), &["integers, or probabilities"]);
        assert_refused(each.apply(&logits, &targets), &["target 3", "3 classes"]);
        assert_refused(ops::nll_loss(&logits, &targets), &["nll_loss", "target 3"]);
        assert_refused(each.apply_weighted(&logits, &logits, &pair), &["f32[2]", "3 classes"]);
        assert_refused(Loss::bce_with_pos_weight(&pair).apply(&logits, &logits), &["pos_weight"]);
        assert_refused(ops::kl_div(&logits, &pair), &["kl_div", "differ in shape"]);
        assert_refused(targets.logsigmoid(), &["logsigmoid", "floats"]);
        Ok(())
    });
}
