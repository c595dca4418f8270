//! The three products of a convolution on the CPU, as matmuls whose windows are never unfolded.
//!
//! A task copies a [`Band`] of a few channels at a time, with its padding, and the microkernel reads
//! each window from there through a table of offsets. The other factor is packed in panels. The
//! sums are transposed while they are in the cache, so every tensor stays contiguous.
//!
//! Every element sums the same runs in the same order, however the blocks are dealt to threads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use parking_lot::Mutex;

use super::Geometry;
use super::microkernel::{LANES, Microkernel};
use super::sweep::{Band, Segment, Sweep};
use crate::device::math::{self, Real};
use crate::device::{parallel, scratch, threads};
use crate::ops::matmul::microkernel::Gathered;
use crate::ops::matmul::pack::{pieces, round_to_tf32};
use crate::tensor::Context;
use crate::tensor::host::{Host, with_real};
use crate::tensor::launch::{Kernel, KernelKind};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

/// The most terms in a run, which is the part of a sum that stays in registers. A 3 × 3 filter has
/// this many in 32 channels.
const RUN: usize = 288;
/// The most sums that a task keeps, which fit in the L2 cache beside its bands.
const SUMS: usize = 48 << 10;
/// The most pixels in the bands of a task, unless one window of one channel covers more.
const BANDS: usize = 1 << 18;
/// The most outputs of a task.
const OUTPUTS: usize = 256;

pub(super) fn forward(
    g: &Geometry,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let x = &x.to_contiguous()?;
    let weight = &weight.to_contiguous()?;
    let out = x.new_empty(&g.out_shape(), dtype)?;
    let product = Product { source: x, weight, bias, earlier: None, out: &out };
    launch("conv", g, &[x, weight], &out, || {
        with_real!(dtype, convolve(&Sweep::forward(g), product));
    })?;
    Ok(out)
}

pub(super) fn dgrad(
    g: &Geometry,
    grad: &Tensor,
    weight: &Tensor,
    earlier: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let grad = &grad.to_contiguous()?;
    let weight = &weight.to_contiguous()?;
    let earlier = earlier.map(Tensor::to_contiguous).transpose()?;
    let earlier = earlier.as_ref();
    let out = grad.new_empty(&g.image_shape(), dtype)?;
    let product = Product { source: grad, weight, bias: None, earlier, out: &out };
    let inputs: Vec<_> = [grad, weight].into_iter().chain(earlier).collect();
    launch("conv_dgrad", g, &inputs, &out, || {
        Sweep::backward(g).for_each(|sweep| with_real!(dtype, convolve(&sweep, product)));
    })?;
    Ok(out)
}

pub(super) fn wgrad(g: &Geometry, grad: &Tensor, x: &Tensor, dtype: DType) -> Result<Tensor> {
    let grad = &grad.to_contiguous()?;
    let x = &x.to_contiguous()?;
    let sweep = &Sweep::forward(g);
    let shape = g.weight_shape();
    let len: usize = shape.iter().product();
    // A small weight has too few blocks for the threads, so parts of the windows are summed apart.
    // The parts decide the result's bits, so they depend on the shape alone.
    let parts = (16 * SUMS / len).min(sweep.windows() / 1024).clamp(1, 16);
    let sums = x.new_empty(&[parts, len], if parts == 1 { dtype } else { dtype.wide() })?;
    launch("conv_wgrad", g, &[grad, x], &sums, || {
        with_real!(dtype, correlate(sweep, grad, x, &sums));
    })?;
    if parts == 1 { sums } else { reduce(&sums, ReduceOp::Sum(1.0), |axis| axis == 0, dtype)? }
        .reshaped(&shape)
}

fn launch(
    name: &'static str,
    g: &Geometry,
    inputs: &[&Tensor],
    out: &Tensor,
    run: impl FnOnce(),
) -> Result<()> {
    let flops = 2 * g.out_shape().iter().product::<usize>() * (g.channels / g.groups * g.taps());
    Kernel { name, inputs, outputs: &[out], flops }
        .launch_as(KernelKind::Matmul, run, |_| unreachable!("a GPU has kernels of its own"))
}

/// The contiguous tensors of a forward product or a dgrad.
#[derive(Clone, Copy)]
struct Product<'a> {
    source: &'a Tensor,
    weight: &'a Tensor,
    bias: Option<&'a Tensor>,
    earlier: Option<&'a Tensor>,
    out: &'a Tensor,
}

/// A contiguous factor of a product.
#[derive(Clone, Copy)]
struct Factor<'a> {
    host: Host<'a>,
    tf32: bool,
}

impl<'a> Factor<'a> {
    fn new(x: &'a Tensor) -> Self {
        let tf32 = Context::read(|context| context.tf32) && x.dtype() == DType::F32;
        Self { host: x.host(), tf32 }
    }

    /// Rounds values that were read from this factor, as a GPU would.
    fn round<C: Real>(self, values: &mut [C]) {
        if self.tf32 {
            cast_slice_mut(values).iter_mut().for_each(|x| *x = round_to_tf32(*x));
        }
    }

    /// Copies the `segments` of each of `channels`, which lie `plane` apart, to `stride` apart.
    fn read<C: Real>(
        self,
        segments: &[Segment],
        channels: Range<usize>,
        plane: usize,
        into: &mut [C],
        stride: usize,
    ) {
        for (channel, into) in channels.zip(into.chunks_mut(stride)) {
            for segment in segments {
                let at = channel * plane + segment.tensor;
                // The processor's own prefetcher does not follow the jump to another channel.
                self.host.prefetch(at + 2 * plane, segment.len);
                self.host.read(at, &mut into[segment.buffer..][..segment.len]);
            }
            self.round(into);
        }
    }
}

/// Cuts `len` into even pieces of at most about `most`, and returns their size, a multiple of `unit`.
fn even(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most.max(1))).next_multiple_of(unit)
}

/// Cuts an array of `shape` into blocks that are no larger than about `largest`, and runs `task` on
/// each. A block's sides are multiples of `units`, and there are enough blocks for the threads.
fn each_block<const N: usize>(
    shape: [usize; N],
    largest: [usize; N],
    units: [usize; N],
    task: impl Fn([Range<usize>; N]) + Sync,
) {
    let mut sides: [usize; N] = std::array::from_fn(|i| even(shape[i], largest[i], units[i]));
    let count = |sides: [usize; N]| (0..N).map(|i| shape[i].div_ceil(sides[i])).product::<usize>();
    while count(sides) < 4 * threads() && !count(sides).is_multiple_of(threads()) {
        let longest = (0..N).filter(|&i| sides[i] > units[i]).max_by_key(|&i| sides[i]);
        let Some(i) = longest else { break };
        sides[i] = even(shape[i], sides[i] - units[i], units[i]);
    }
    parallel(count(sides), |mut index| {
        task(std::array::from_fn(|i| {
            let blocks = shape[i].div_ceil(sides[i]);
            let start = index % blocks * sides[i];
            index /= blocks;
            start..shape[i].min(start + sides[i])
        }));
    });
}

/// Limits a number of windows and of channels so that their bands fit in [`BANDS`].
fn within_bands(sweep: &Sweep, windows: usize, channels: usize) -> [usize; 2] {
    let pixels = sweep.pixels_per_window().ceil() as usize;
    let windows = windows.min(BANDS / 8 / pixels).max(1);
    [windows, channels.min(BANDS / (windows * pixels + sweep.window_len())).max(1)]
}

/// The distance between the bands or lines of two channels. An odd number of cache lines keeps them
/// from competing for one set of the cache.
fn stride_for(len: usize) -> usize {
    (len.div_ceil(16) | 1) * 16
}

/// Computes the pixels of the result that are the target of `sweep`.
fn convolve<C: Real>(sweep: &Sweep, product: Product) {
    let &Sweep { groups, inputs, outputs, .. } = sweep;
    let kernel = Microkernel::<C>::of(sweep);
    let width = kernel.width();
    let source = Factor::new(product.source);
    // With a stride, some pixels of the image may lie under no tap. Their sums have no runs.
    let taps = sweep.taps();
    let [most_windows, run] = within_bands(sweep, 2 * RUN, RUN / taps.max(1));
    let run = even(inputs, run, 1);
    let runs = if taps == 0 { 0 } else { inputs.div_ceil(run) };
    let panels = outputs.div_ceil(width);
    let panel = run * taps * width;
    let most_outputs = even(outputs, OUTPUTS, width);
    let largest =
        [most_outputs, RUN / (inputs * taps).max(1), most_windows.min(SUMS / most_outputs)];

    scratch([groups * runs * panels * panel], |[packed]: [&mut [C]; 1]| {
        pack_weight(sweep, product.weight, [run, width], packed);
        let shape = [outputs, groups, sweep.windows()];
        each_block(shape, largest, [width, 1, kernel.height()], |[own, groups, windows]| {
            let band = &sweep.band(windows);
            let stride = stride_for(band.len);
            let line = stride_for(band.corners.len().next_multiple_of(kernel.height()));
            let offsets = sweep.tap_offsets(run, stride);
            let per_panel = kernel.sums_of(band);
            let lengths =
                [run * stride + LANES, own.len().div_ceil(width) * per_panel, width * line];
            scratch(lengths, |[bands, sums, lines]: [&mut [C]; 3]| {
                bands.fill(C::zero());
                for group in groups {
                    sums.fill(C::zero());
                    let channels = pieces(group * inputs..(group + 1) * inputs, run).take(runs);
                    for (i, channels) in channels.enumerate() {
                        let columns = &offsets[..channels.len() * taps];
                        source.read(&band.source, channels, sweep.source_plane(), bands, stride);
                        let windows = Gathered::new(bands, &band.corners, columns);
                        let first = (group * runs + i) * panels + own.start / width;
                        let weights = packed[first * panel..].chunks(panel);
                        for (sums, weights) in sums.chunks_mut(per_panel).zip(weights) {
                            kernel.convolve(windows, weights, sums);
                        }
                    }
                    for (sums, own) in sums.chunks(per_panel).zip(pieces(own.clone(), width)) {
                        kernel.windows_to_lines(band, sums, lines, line);
                        for (output, line) in own.zip(lines.chunks_mut(line)) {
                            product.store(sweep, band, group * outputs + output, line);
                        }
                    }
                }
            });
        });
    });
}

/// Packs the weight as `[groups, runs, panels, run, taps, width]`, where a run is that many of the
/// sweep's inputs, and a panel is `width` of its outputs.
fn pack_weight<C: Real>(sweep: &Sweep, weight: &Tensor, [run, width]: [usize; 2], into: &mut [C]) {
    let &[_, second, height, across] = weight.shape() else { unreachable!("a weight of images") };
    let filter = height * across;
    let taps = sweep.tap_indices(across);
    let weight = Factor::new(weight);
    let runs = sweep.inputs.div_ceil(run);
    let panels = sweep.outputs.div_ceil(width);
    let panel = run * taps.len() * width;
    let count = into.len().checked_div(panel).unwrap_or(0);
    let next = Mutex::new(into.chunks_mut(panel.max(1)).enumerate());
    parallel(count, |_| {
        let (i, into) = next.lock().next().expect("one per task");
        let piece = |i: usize, size: usize, len: usize| i * size..len.min((i + 1) * size);
        let outputs = piece(i % panels, width, sweep.outputs);
        let inputs = piece(i / panels % runs, run, sweep.inputs);
        let (rows, columns, per_group) = match sweep.is_backward {
            true => (&inputs, &outputs, sweep.inputs),
            false => (&outputs, &inputs, sweep.outputs),
        };
        let at = ((i / panels / runs * per_group + rows.start) * second + columns.start) * filter;
        let len = columns.len() * filter;
        let row = stride_for(len);
        let [per_input, per_output] = if sweep.is_backward { [row, filter] } else { [filter, row] };
        scratch([rows.len() * row], |[block]: [&mut [C]; 1]| {
            weight.host.read_rows(at, second * filter, [rows.len(), len], block, row);
            weight.round(block);
            if outputs.len() < width {
                // The padding reaches no result, but stray subnormals in it would be slow.
                into.fill(C::zero());
            }
            for (input, into) in into.chunks_mut(taps.len() * width).take(inputs.len()).enumerate()
            {
                for (tap, into) in taps.iter().zip(into.chunks_mut(width)) {
                    let from = &block[input * per_input + tap..];
                    for (j, into) in into[..outputs.len()].iter_mut().enumerate() {
                        *into = from[j * per_output];
                    }
                }
            }
        });
    });
}

impl Product<'_> {
    /// Adds the bias or the earlier gradient to the sums of a band's windows, and stores them in a
    /// channel of the result.
    fn store<C: Real>(&self, sweep: &Sweep, band: &Band, channel: usize, sums: &mut [C]) {
        if let Some(bias) = self.bias {
            let bias = bias.host().slice::<C>(channel, 1)[0];
            sums[..band.corners.len()].iter_mut().for_each(|sum| *sum += bias);
        }
        let spacing = sweep.spacing();
        let start = channel * sweep.target_plane();
        if let Some(earlier) = self.earlier.map(Tensor::host) {
            scratch([band.corners.len()], |[terms]: [&mut [C]; 1]| {
                for segment in &band.target {
                    let at = start + segment.tensor;
                    let into = &mut terms[segment.buffer..][..segment.len];
                    if spacing == 1 {
                        earlier.read(at, into)
                    } else {
                        earlier.gather(at, spacing, into)
                    }
                }
                math::add(sums, terms);
            });
        }
        let out = self.out.host();
        for segment in &band.target {
            let at = start + segment.tensor;
            let sums = &sums[segment.buffer..][..segment.len];
            // SAFETY: each task has its own windows and channels.
            unsafe {
                if spacing == 1 { out.write(at, sums) } else { out.scatter(at, spacing, sums) }
            }
        }
    }
}

/// Computes the weight's gradient from each part of the windows, as a row of `out`.
fn correlate<C: Real>(sweep: &Sweep, grad: &Tensor, x: &Tensor, out: &Tensor) {
    let &Sweep { groups, inputs, outputs, .. } = sweep;
    let &[parts, weights] = out.shape() else { unreachable!("a row for each part") };
    let kernel = Microkernel::<C>::of(sweep);
    let width = kernel.width();
    let taps = sweep.taps();
    let [grad, x] = [grad, x].map(Factor::new);
    let most_outputs = even(outputs, OUTPUTS / 2, width);
    let run = if width == 1 { 4 * RUN } else { RUN };
    let [run, most_inputs] = within_bands(sweep, run, SUMS / most_outputs / taps);
    let largest = [most_outputs, most_inputs, RUN / (inputs * taps), 1];
    let shape = [outputs, inputs, groups, parts];
    each_block(shape, largest, [width, 1, 1, 1], |[own, channels, groups, part]| {
        let windows = sweep.windows() * part.start / parts..sweep.windows() * part.end / parts;
        let rows = (channels.len() * taps).next_multiple_of(kernel.height());
        let per_group = own.len().div_ceil(width) * rows * width;
        let line = stride_for(rows.max(run));
        scratch([groups.len() * per_group, width * line], |[sums, lines]: [&mut [C]; 2]| {
            sums.fill(C::zero());
            lines.fill(C::zero());
            for windows in pieces(windows.clone(), even(windows.len(), run, 1)) {
                let band = &sweep.band(windows);
                let stride = stride_for(band.len);
                let offsets = sweep.tap_offsets(channels.len(), stride);
                let lengths = [channels.len() * stride, kernel.panel_of(band)];
                scratch(lengths, |[bands, panel]: [&mut [C]; 2]| {
                    bands.fill(C::zero());
                    for (group, sums) in groups.clone().zip(sums.chunks_mut(per_group)) {
                        let channels =
                            group * inputs + channels.start..group * inputs + channels.end;
                        x.read(&band.source, channels, sweep.source_plane(), bands, stride);
                        let taps = Gathered::new(bands, &offsets, &band.corners);
                        let own =
                            pieces(group * outputs + own.start..group * outputs + own.end, width);
                        for (own, sums) in own.zip(sums.chunks_mut(rows * width)) {
                            grad.read(&band.target, own, sweep.target_plane(), lines, line);
                            kernel.pack_lines(band, lines, line, panel);
                            kernel.correlate(taps, panel, sums);
                        }
                    }
                });
            }
            for (group, sums) in groups.zip(sums.chunks(per_group)) {
                for (own, sums) in pieces(own.clone(), width).zip(sums.chunks(rows * width)) {
                    kernel.rows_to_lines(sums, lines, line);
                    for (output, line) in own.zip(lines.chunks(line)) {
                        let filter = (group * outputs + output) * inputs + channels.start;
                        let at = part.start * weights + filter * taps;
                        // SAFETY: each task has its own filters of one part.
                        unsafe { out.host().write(at, &line[..channels.len() * taps]) };
                    }
                }
            }
        });
    });
}
