//! Cases of the grouped matmul, which the experts of a mixture run on.

use anyhow::Result;
use ndarray::{Axis, s};

use super::{Array, Case, Row, decoding, id_tensor, ids, reference};
use crate::check::differentiable::{compare, random, rounded, roundoff, seeded, upload};
use crate::ops::{Groups, Stack, grouped_linear};
use crate::{DType, Device, Tensor};

/// Multiplies each row of `x` by the transpose of the matrix of `stack` that `chosen` names.
fn by_rows(x: &Array, stack: &Array, chosen: &[i64]) -> Array {
    let mut out = Array::zeros(vec![chosen.len(), stack.shape()[1]]);
    for (group, matrix) in stack.axis_iter(Axis(0)).enumerate() {
        let all = reference::linear(x, &matrix.to_owned());
        for row in (0..chosen.len()).filter(|&row| chosen[row] == group as i64) {
            out.slice_mut(s![row, ..]).assign(&all.slice(s![row, ..]));
        }
    }
    out
}

/// Makes a case with groups of these sizes. With `bits`, the stack is packed.
fn case(sizes: &[usize], [inputs, outputs]: [usize; 2], bits: Option<usize>) -> Case {
    let count = sizes.len();
    let chosen = Vec::from_iter((0..).zip(sizes).flat_map(|(group, &size)| vec![group; size]));
    let ends = Vec::from_iter((1..=count).map(|end| sizes[..end].iter().sum::<usize>() as i64));
    let groups = move |x: &Tensor| id_tensor(&ends, x).map(Groups::Ends);
    let rows = chosen.len();
    let label = format!("groups of {sizes:?}, packed in {bits:?} bits");
    let shape = [count, outputs, inputs];
    let case = if let Some(bits) = bits {
        let (pack, values) = decoding::matrix(bits, [count * outputs, inputs]);
        let values = values.into_shape_with_order(&shape[..]).expect("as many values");
        let run = move |x: &[Tensor]| {
            let stack = Stack::Packed(pack(x[0].device())?, count);
            grouped_linear(&x[0], &stack, &groups(&x[0])?, None)
        };
        Case::new(label, &[&[rows, inputs]], run, move |x| by_rows(&x[0], &values, &chosen))
    } else {
        // The second product adds to the first one's result, and to its gradients.
        let run = move |x: &[Tensor]| {
            let stack = Stack::Dense(x[1].clone());
            let first = grouped_linear(&x[0], &stack, &groups(&x[0])?, None)?;
            grouped_linear(&x[0], &stack, &groups(&x[0])?, Some(&first))
        };
        let twice = move |x: &[Array]| by_rows(&x[0], &x[1], &chosen) * 2.0;
        Case::new(label, &[&[rows, inputs], &shape], run, twice).roundings(1)
    };
    case.terms(rows.max(inputs).max(outputs))
}

pub fn cases() -> Vec<Case> {
    vec![
        case(&[3], [1, 1], None),
        case(&[0, 5, 0, 0, 1, 0], [7, 3], None),
        case(&[63, 66, 0, 64, 2], [70, 9], None),
        case(&[131, 126], [129, 130], None),
        case(&[2, 0, 7], [37, 5], Some(8)),
        case(&[0, 4], [64, 9], Some(4)),
    ]
}

/// Checks the kernel of decoding, in which each row names its matrix.
fn row_by_row(shape: [usize; 3], bits: Option<usize>, dtype: DType, device: Device) -> Result<f64> {
    let [count, outputs, inputs] = shape;
    let chosen = ids(11, count);
    let mut generator = seeded();
    let mut draw = |shape: &[usize]| rounded(&random(shape, &mut generator), dtype);
    let x = draw(&[chosen.len(), inputs]);
    let residual = draw(&[chosen.len(), outputs]);
    let (stack, values) = if let Some(bits) = bits {
        let (pack, values) = decoding::matrix(bits, [count * outputs, inputs]);
        (Stack::Packed(pack(device)?, count), values.into_shape_with_order(&shape[..])?)
    } else {
        let values = draw(&shape);
        (Stack::Dense(upload(&values, dtype, device)?), values)
    };
    let want = by_rows(&x, &values, &chosen) + &residual;
    let x = upload(&x, dtype, device)?;
    let groups = Groups::RowByRow(id_tensor(&chosen, &x)?);
    let got = grouped_linear(&x, &stack, &groups, Some(&upload(&residual, dtype, device)?))?;
    let largest = want.fold(1f64, |most, x| most.max(x.abs()));
    let arithmetic = roundoff(DType::F32) * (16 + inputs) as f64 * largest;
    compare(&got, &want, |want| roundoff(dtype) * want.abs() + arithmetic)
}

/// Lists the checks of decoding, which has no gradient.
pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (shape, bits) in [([3, 37, 141], None), ([5, 18, 40], Some(8)), ([4, 3, 160], Some(4))] {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            rows.push(Row::new("grouped_linear", move |x| row_by_row(shape, bits, dtype, x)));
        }
    }
    rows
}
