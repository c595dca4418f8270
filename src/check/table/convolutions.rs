//! Cases of the convolutions. On the CPU, a group with many outputs takes the matmul's tile, and one
//! with few takes the direct loop, so each setting is run with both.

use ndarray::Axis;

use super::{Array, Case, reference};
use crate::ops::{self, Window};
use crate::{Result, Tensor};

type Convolution = fn(&Tensor, &Tensor, Option<&Tensor>, Window) -> Result<Tensor>;
type Reference = fn(&Array, &Array, Option<&Array>, Window) -> Array;

const UNEVEN: Window = Window::uneven([2, 3], [1, 0]);

/// Makes a case from the shapes of the input and the weight, and of a bias unless that is empty.
fn case(op: Convolution, reference: Reference, shapes: [&[usize]; 3], window: Window) -> Case {
    let is_sequence = shapes[0].len() == 3;
    let reference = move |x: &[Array]| {
        if !is_sequence {
            return reference(&x[0], &x[1], x.get(2), window);
        }
        let [x_row, weight_row] = [0, 1].map(|i| x[i].clone().insert_axis(Axis(2)));
        let along = Window::uneven([1, window.stride[1]], [0, window.padding[1]])
            .dilation(window.dilation)
            .groups(window.groups)
            .output_padding([0, window.output_padding[1]]);
        reference(&x_row, &weight_row, x.get(2), along).remove_axis(Axis(2))
    };
    let pixels = shapes[0].iter().product::<usize>() / shapes[0][1];
    Case::new(
        format!("{window:?}"),
        &shapes[..if shapes[2].is_empty() { 2 } else { 3 }],
        move |x| op(&x[0], &x[1], x.get(2), window),
        reference,
    )
    .terms(pixels)
}

pub fn images() -> Vec<Case> {
    let case = |shapes, window| case(ops::conv2d, reference::conv2d, shapes, window);
    vec![
        case([&[2, 3, 7, 9], &[5, 3, 3, 3], &[5]], Window::new(1, 1)),
        case([&[3, 2, 8, 11], &[4, 2, 3, 2], &[]], UNEVEN),
        case([&[1, 9, 5, 5], &[3, 9, 1, 1], &[3]], Window::new(2, 2)),
        case([&[2, 6, 7, 9], &[18, 3, 3, 2], &[18]], UNEVEN.dilation([2, 3]).groups(2)),
        case([&[2, 3, 7, 9], &[3, 1, 3, 3], &[3]], Window::new(1, 1).groups(3)),
        case([&[2, 3, 8, 9], &[6, 1, 2, 3], &[]], Window::new(2, 2).dilation([2, 1]).groups(3)),
    ]
}

pub fn sequences() -> Vec<Case> {
    let case = |shapes, window| case(ops::conv1d, reference::conv2d, shapes, window);
    vec![
        case([&[2, 3, 19], &[9, 3, 4], &[9]], Window::new(2, 3)),
        case([&[2, 4, 21], &[4, 1, 3], &[]], Window::new(1, 4).dilation([4, 4]).groups(4)),
    ]
}

pub fn transposed_images() -> Vec<Case> {
    let case =
        |shapes, window| case(ops::conv_transpose2d, reference::conv_transpose2d, shapes, window);
    let spread = UNEVEN.dilation([3, 2]).output_padding([2, 1]).groups(2);
    vec![
        case([&[2, 3, 4, 5], &[3, 9, 4, 4], &[9]], Window::new(2, 1)),
        case([&[2, 6, 4, 5], &[6, 2, 3, 2], &[4]], spread),
        case([&[3, 3, 4, 5], &[3, 1, 3, 3], &[]], Window::new(1, 2).groups(3)),
    ]
}

pub fn transposed_sequences() -> Vec<Case> {
    let case =
        |shapes, window| case(ops::conv_transpose1d, reference::conv_transpose2d, shapes, window);
    let spread = Window::new(3, 1).dilation([2, 2]).output_padding([2, 2]).groups(2);
    vec![case([&[2, 4, 11], &[4, 3, 2], &[6]], spread)]
}
