//! Convolutions that are large enough for each path of a GPU's implicit matmul.

use super::{Case, reference};
use crate::ops::{self, Window};

pub fn cases() -> Vec<Case> {
    let case = |image: [usize; 4], filters: [usize; 4], window: Window| {
        let pixels = image[0] * image[2] * image[3];
        Case::new(
            format!("{window:?}"),
            &[&image, &filters, &filters[..1]],
            move |x| ops::conv2d(&x[0], &x[1], Some(&x[2]), window),
            move |x| reference::conv2d(&x[0], &x[1], Some(&x[2]), window),
        )
        .terms(pixels.max(filters[0].max(filters[1]) * filters[2] * filters[3]))
    };
    vec![
        // With 64 channels on both sides, Hopper's kernels take all three products.
        case([2, 64, 10, 11], [64, 64, 2, 2], Window::uneven([1, 1], [1, 0])),
        // The image's gradient has two phases, of which each scatters its rows.
        case([2, 8, 19, 11], [64, 8, 2, 3], Window::uneven([2, 1], [1, 0])),
        // Each group has a bias of its own.
        case([1, 128, 10, 13], [16, 64, 2, 3], Window::new(1, 0).groups(2)),
        // The channels are padded, and the weight's gradient is split along k.
        case([2, 3, 29, 31], [2, 3, 2, 2], Window::new(1, 1)),
        // All three products are plain matmuls.
        case([2, 11, 6, 7], [13, 11, 1, 1], Window::new(1, 0)),
    ]
}
