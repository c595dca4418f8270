//! The benchmark's convolutions, which are those of ResNet-50.

use super::case::{Case, Input, Kind, case, labeled};
use crate::ops::{self, Window};
use crate::{Device, Result, Tensor};

/// Each row has the input's channels and side, the output's channels, the window's side, the stride,
/// and the number of such layers in the network.
const RESNET_50: [[usize; 6]; 23] = [
    [3, 224, 64, 7, 2, 1],
    [64, 56, 64, 1, 1, 1],
    [64, 56, 64, 3, 1, 3],
    [64, 56, 256, 1, 1, 4],
    [256, 56, 64, 1, 1, 2],
    [256, 56, 128, 1, 1, 1],
    [256, 56, 512, 1, 2, 1],
    [128, 56, 128, 3, 2, 1],
    [128, 28, 128, 3, 1, 3],
    [128, 28, 512, 1, 1, 4],
    [512, 28, 128, 1, 1, 3],
    [512, 28, 256, 1, 1, 1],
    [512, 28, 1024, 1, 2, 1],
    [256, 28, 256, 3, 2, 1],
    [256, 14, 256, 3, 1, 5],
    [256, 14, 1024, 1, 1, 6],
    [1024, 14, 256, 1, 1, 5],
    [1024, 14, 512, 1, 1, 1],
    [1024, 14, 2048, 1, 2, 1],
    [512, 14, 512, 3, 2, 1],
    [512, 7, 512, 3, 1, 2],
    [512, 7, 2048, 1, 1, 3],
    [2048, 7, 512, 1, 1, 2],
];

/// Returns the cases of every layer for a GPU, and of the most common 3 × 3 layer for the CPU.
pub(super) fn cases(device: Device, quick: bool) -> Vec<Case> {
    let (batch, layers): (_, &[_]) = match device {
        _ if quick => (1, &[[64, 9, 8, 2, 1, 1]]),
        Device::Cpu => (8, &[[256, 14, 256, 3, 1, 5]]),
        _ => (64, &RESNET_50),
    };
    let of_layer = |layer: &[usize; 6]| match layer[4] {
        1 => products::<1>(batch, *layer, device),
        _ => products::<2>(batch, *layer, device),
    };
    layers.iter().flat_map(of_layer).collect()
}

fn convolve<const STRIDE: usize>(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    ops::conv2d(x, weight, None, Window::new(STRIDE, weight.shape()[2] / 2))
}

/// Makes the cases of a layer's result and of its two gradients. On a GPU the images have their
/// channels last, as a convolution leaves them. A case's shape ends in the number of such layers.
fn products<const STRIDE: usize>(batch: usize, layer: [usize; 6], device: Device) -> Vec<Case> {
    let [inputs, side, outputs, size, _, count] = layer;
    let out = (side + size / 2 * 2 - size) / STRIDE + 1;
    let stored = |shape: [usize; 4], order| Input { order: Some(order), ..Input::batched(&shape) };
    let order = if device == Device::Cpu { [0, 1, 2, 3] } else { [0, 2, 3, 1] };
    let x = stored([batch, inputs, side, side], order);
    let weight = stored([outputs, inputs, size, size], [0, 1, 2, 3]);
    let grad = stored([batch, outputs, out, out], order);
    // The weight's gradient is checked for its first filter, so here the filters are the first axis.
    let by_filter = stored([outputs, batch, out, out], order.map(|axis| [1, 0, 2, 3][axis]));
    let shared = |input: &Input| Input { batched: false, ..input.clone() };
    let product = |kernel, tensors, kind| {
        let case = case(kernel, &[batch, inputs, side, outputs, size, STRIDE], tensors, kind);
        labeled(Case { has_hopper_kernel: true, ..case }, &format!("*{count}"))
    };
    let forward = |x: &[Tensor]| convolve::<STRIDE>(&x[0], &x[1]);
    let of_weight = |x: &[Tensor]| convolve::<STRIDE>(&x[1], &x[0])?.transpose(0, 1);
    let mut cases =
        vec![product("conv2d", vec![x.clone(), shared(&weight)], Kind::Forward(forward))];
    // The network's own input takes no gradient.
    if inputs > 3 {
        let tensors = vec![x.clone(), shared(&weight), grad];
        cases.push(product("conv2d_dgrad", tensors, Kind::Backward(forward)));
    }
    let tensors = vec![weight, shared(&x), by_filter];
    cases.push(product("conv2d_wgrad", tensors, Kind::Backward(of_weight)));
    cases
}
