//! Cases of interpolation, of small functions, and of the losses' other forms.

use anyhow::{Result, ensure};
use ndarray::{Array1, Axis, Zip, arr0};

use super::{Array, Case, Row, id_tensor, vector};
use crate::ops::{self, CrossEntropy, Loss, Reduction};
use crate::{DType, Device, Tensor};

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::from_iter(functions().into_iter().map(|case| case.row("elementary")));
    rows.push(Row::exact("elementary", steps));
    let forms = elementwise_losses().into_iter().chain(cross_entropies());
    rows.extend(forms.map(|case| case.row("loss_forms")));
    rows
}

fn softplus(x: f64) -> f64 {
    x.exp().ln_1p()
}

fn functions() -> Vec<Case> {
    let shape: &[&[usize]] = &[&[5, 27]];
    vec![
        Case::new("softplus", shape, |x| (&x[0] * 4)?.softplus(), |x| (&x[0] * 4.0).mapv(softplus)),
        Case::new(
            "logsigmoid",
            shape,
            |x| (&x[0] * 4)?.logsigmoid(),
            |x| -(&x[0] * -4.0).mapv(softplus),
        ),
        Case::new("rsqrt", shape, |x| x[0].abs()?.rsqrt(), |x| 1.0 / x[0].abs().sqrt()),
        Case::new(
            "normalize",
            shape,
            |x| x[0].normalize(0),
            |x| &x[0] / x[0].pow2().sum_axis(Axis(0)).sqrt(),
        )
        .terms(5),
        Case::new(
            "lerp by a number",
            &[&[3, 37], &[3, 37]],
            |x| x[0].lerp(&x[1], 0.3),
            |x| &x[0] * 0.7 + &x[1] * 0.3,
        )
        .same_bits(),
        Case::new(
            "lerp by a tensor",
            &[&[3, 37], &[37], &[3, 1]],
            |x| x[0].lerp(&x[1], &x[2]),
            |x| &x[0] + &x[2] * (&x[1] - &x[0]),
        )
        .terms(37),
        Case::new(
            "repeat",
            &[&[2, 3]],
            |x| x[0].repeat(&[2, 3, 2]),
            |x| Array::from_shape_fn(&[2, 6, 6][..], |at| x[0][[at[1] % 2, at[2] % 3]]),
        )
        .terms(12),
    ]
}

/// Checks the functions that have no gradient.
fn steps(device: Device) -> Result<()> {
    let values = [-2.5f32, -1.0, -0.25, 0.0, 0.75, 3.0, f32::INFINITY];
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        let x = vector(&values, device)?.to_dtype(dtype)?;
        let signs = [-1.0, -1.0, -1.0, 0.0, 1.0, 1.0, 1.0];
        for (got, want) in [(x.floor()?, values.map(f32::floor)), (x.sign()?, signs)] {
            ensure!(got.dtype() == dtype && got.to_vec::<f32>()? == want, "{got} is not {want:?}");
        }
    }
    let spaced = Tensor::linspace(1.0, -1.0, 5, device)?;
    ensure!(spaced.to_vec::<f32>()? == [1.0, 0.5, 0.0, -0.5, -1.0], "linspace gives {spaced}");
    Ok(())
}

/// Reduces `terms`, of which the mean divides by `count`.
fn reduced(terms: Array, reduction: Reduction, count: f64) -> Array {
    let divisor = match reduction {
        Reduction::None => return terms,
        Reduction::Sum => 1.0,
        Reduction::Mean => count,
        Reduction::BatchMean => terms.shape()[0] as f64,
    };
    arr0(terms.sum() / divisor).into_dyn()
}

fn elementwise_losses() -> Vec<Case> {
    const SHAPE: &[usize] = &[3, 11];
    // The targets are made positive, as probabilities are.
    let case = |loss: Loss, reduction, each: fn(f64, f64) -> f64| {
        let loss = loss.reduction(reduction);
        let reference = move |x: &[Array]| {
            let terms = Zip::from(&x[0]).and(&x[1]).map_collect(|&x, &y| each(x, y.abs()));
            reduced(terms, reduction, 33.0)
        };
        let label = format!("{loss:?}");
        Case::new(label, &[SHAPE, SHAPE], move |x| loss.apply(&x[0], &x[1].abs()?), reference)
            .terms(33)
    };
    vec![
        case(Loss::mse(), Reduction::None, |x, y| (x - y).powi(2)),
        case(Loss::l1(), Reduction::Sum, |x, y| (x - y).abs()),
        case(Loss::huber(9.0), Reduction::BatchMean, |x, y| (x - y).powi(2) / 2.0),
        case(Loss::bce_with_logits(), Reduction::None, |x, y| softplus(x) - x * y),
        case(Loss::kl_div(), Reduction::BatchMean, |x, y| y * (y.ln() - x)),
        case(Loss::kl_div_log_target(), Reduction::Mean, |x, y| y.exp() * (y - x)),
        Case::new(
            "pos_weight",
            &[SHAPE, SHAPE, &[11]],
            |x| {
                let weight = x[2].to_dtype(x[2].dtype().wide())?;
                Loss::bce_with_pos_weight(&weight).apply(&x[0], &x[1])
            },
            |x| {
                let positive = &x[1] * &x[2] * (-&x[0]).mapv(softplus);
                reduced(positive + (1.0 - &x[1]) * x[0].mapv(softplus), Reduction::Mean, 33.0)
            },
        )
        .terms(33),
    ]
}

/// The logits of these cases are `[2, CLASSES, 3]`, with the classes on axis 1.
fn cross_entropies() -> Vec<Case> {
    const CLASSES: usize = 5;
    const SHAPE: &[usize] = &[2, CLASSES, 3];
    const TARGETS: [i64; 6] = [4, -100, 0, 2, 2, 1];
    const WEIGHTS: [f32; CLASSES] = [0.5, 2.0, 1.25, 3.0, 0.0];
    let targets = |like: &Tensor| id_tensor(&TARGETS, like)?.reshape(&[2, 3]);
    let one_hot =
        || Array::from_shape_fn(SHAPE, |at| f64::from(TARGETS[at[0] * 3 + at[2]] == at[1] as i64));
    let case = |is_soft: bool, is_weighted: bool, smoothing: f64, z_loss: f64, reduction| {
        let loss = CrossEntropy::new().class_axis(1).reduction(reduction);
        let loss = loss.smoothing(smoothing).z_loss(z_loss);
        let run = move |x: &[Tensor]| {
            let targets = if is_soft { x[1].abs()? } else { targets(&x[0])? };
            match is_weighted {
                true => loss.apply_weighted(&x[0], &targets, &vector(&WEIGHTS, x[0].device())?),
                false => loss.apply(&x[0], &targets),
            }
        };
        let reference = move |x: &[Array]| {
            let weights = WEIGHTS.map(|weight| if is_weighted { weight.into() } else { 1.0 });
            let weights = Array1::from_iter(weights).insert_axis(Axis(1));
            let sum = |x: Array| x.sum_axis(Axis(1));
            let log_z = sum(x[0].exp()).ln();
            let surprises = (log_z.clone().insert_axis(Axis(1)) - &x[0]) * &weights;
            let ones = Array::ones(log_z.shape());
            let (wanted, counted, shares) = match is_soft {
                true => (x[1].abs(), ones.clone(), ones),
                false => (one_hot(), sum(one_hot()), sum(one_hot() * &weights)),
            };
            let smoothed = wanted * (1.0 - smoothing) + smoothing / CLASSES as f64;
            let terms = sum(smoothed * surprises) * counted + z_loss * log_z.pow2() * &shares;
            reduced(terms, reduction, shares.sum())
        };
        let label = format!("{loss:?}, soft {is_soft}, weighted {is_weighted}");
        Case::new(label, &[SHAPE; 2][..1 + usize::from(is_soft)], run, reference).terms(30)
    };
    vec![
        case(false, false, 0.1, 0.0, Reduction::Mean),
        case(false, false, 0.0, 0.0, Reduction::None),
        case(false, true, 0.0, 0.0, Reduction::Sum),
        case(false, true, 0.2, 0.1, Reduction::Mean),
        case(true, false, 0.0, 0.0, Reduction::None),
        case(true, true, 0.2, 0.1, Reduction::Mean),
        Case::new(
            "nll_loss",
            &[SHAPE],
            move |x| ops::nll_loss(&x[0].t()?.contiguous()?, &targets(&x[0])?),
            move |x| reduced(-(one_hot() * &x[0]), Reduction::Mean, 5.0),
        )
        .terms(6),
    ]
}
