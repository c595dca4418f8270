//! Launches `kernels/hopper_matmul_<format>.cu` and `hopper_conv_<format>.cu`. Each kernel must
//! first pass a trial against the portable one.

use bytemuck::NoUninit;

use super::cuda::{Launch, RandomInputs};
use super::gemm::Epilogue;
use super::layout::Order;
use super::plan::{HEIGHT, Plan, Variant};
use crate::device::{Arg, Gpu, Grid, LaunchOptions, Level, TensorMap, index};
use crate::tensor::tune::same_bits;
use crate::{DType, Error, Result, Tensor};

/// The TMA descriptors of a launch. This struct mirrors `Maps` in `kernels/hopper_epilogue.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Maps {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    other: TensorMap,
}

/// This struct mirrors `Schedule` in `kernels/hopper_matmul.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Schedule {
    tiles: u32,
    cluster: u32,
    a_transposed: u32,
    b_transposed: u32,
    stores_by_copy_engine: u32,
    overlaps: u32,
}

/// Whether Hopper's kernels have the code for this launch, and their tiles would not be mostly
/// padding.
pub(super) fn supports(launch: &Launch) -> bool {
    let has_epilogue =
        launch.out.dtype() != DType::F32 || !matches!(launch.gemm.epilogue, Epilogue::Multiply(_));
    let fits = match launch.gemm.windows {
        Some(windows) => windows.im2col().is_some() && launch.plan.m >= HEIGHT / 2,
        None => launch.plan.m.min(launch.plan.n) > HEIGHT / 2,
    };
    launch.gemm.a.dtype().has_16_bits() && has_epilogue && fits
}

/// Describes a stack of matrices to the copy engine (TMA), which sees an FP32 number as two 16-bit
/// ones.
fn map(gpu: &Gpu, x: &Tensor, box_rows: usize) -> Option<TensorMap> {
    let &[batch, rows, columns] = x.shape() else { return None };
    let scale = x.dtype().size().div_ceil(2);
    let (inner, outer) = match Order::of(x) {
        Order::Rows(stride) => (columns, (rows, scale * stride)),
        Order::Columns(stride) => (rows, (columns, scale * stride)),
    };
    let step = scale * x.strides()[0];
    let axes = [(scale * inner, 1), outer, (if step == 0 { 1 } else { batch }, step), (1, 0)];
    TensorMap::new(gpu, x.dtype().size() / scale, box_rows as u32, x.address(), axes)
}

/// Runs a Hopper variant. Returns false, with nothing done, if the portable kernels must be used
/// instead.
pub(super) fn try_run(gpu: &Gpu, launch: &Launch, variant: Variant) -> Result<bool> {
    let Variant::Hopper { width, cluster, .. } = variant else { return Ok(false) };
    let name = format!("{} ({}, clusters of {cluster})", name(launch, width), launch.kind());
    Ok(gpu.trusts(&name, || trial(gpu, launch, variant))?
        && launch_on(gpu, launch, variant, gpu.multiprocessors, &[])?)
}

fn file(launch: &Launch) -> String {
    format!("hopper_{}_{}", launch.gemm.family(), launch.format())
}

fn name(launch: &Launch, width: usize) -> String {
    format!("{}_{width}", file(launch))
}

/// Launches at most `max_blocks` blocks, with `more` arguments after the usual ones. Returns false if
/// the copy engine cannot take a tensor.
pub(super) fn launch_on(
    gpu: &Gpu,
    launch: &Launch,
    variant: Variant,
    max_blocks: usize,
    more: &[&dyn Arg],
) -> Result<bool> {
    let Variant::Hopper { width, cluster, band } = variant else { return Ok(false) };
    // A failed trial may have lowered the GPU's feature level since the variant was chosen.
    let cluster = if gpu.level() >= Level::Clusters { cluster } else { 1 };
    let Launch { gemm, plan, out } = launch;
    let a_transposed = matches!(Order::of(gemm.a), Order::Columns(_));
    let b_transposed = matches!(Order::of(gemm.b), Order::Rows(_));
    let a_rows = if a_transposed { 64 } else { HEIGHT };
    let (Some(a), Some(b), Some(other), Some(out)) = (
        gemm.windows.map_or_else(|| map(gpu, gemm.a, a_rows), |x| x.map(gpu, gemm.a, a_rows)),
        map(gpu, gemm.b, if b_transposed { 64 } else { width } / cluster),
        map(gpu, gemm.epilogue.tensor().unwrap_or(out), 16),
        map(gpu, out, 16),
    ) else {
        return Ok(false);
    };
    // Unlike an operand, the epilogue's tensor cannot be one matrix that the whole batch shares.
    if plan.batch > 1 && gemm.epilogue.tensor().is_some_and(|other| other.strides()[0] == 0) {
        return Ok(false);
    }
    let tiles = plan.tiles(Variant::Hopper { width, cluster, band }) / cluster;
    let options = LaunchOptions { cluster, overlaps: gpu.level() >= Level::Overlap };
    let schedule = Schedule {
        tiles: index(tiles)?,
        cluster: cluster as u32,
        a_transposed: a_transposed.into(),
        b_transposed: b_transposed.into(),
        stores_by_copy_engine: (gpu.level() >= Level::Stores && !launch.scatters()).into(),
        overlaps: options.overlaps.into(),
    };
    let mut arguments = launch.arguments()?;
    arguments.band = (band / cluster) as u32;
    let blocks = tiles.min((max_blocks / cluster).max(1)) * cluster;
    let grid = Grid { blocks: [blocks, 1, 1], threads: 384, shared_bytes: 226 << 10 };
    let problem = launch.problem(arguments)?;
    let maps = Maps { a, b, out, other };
    let all = [&[&maps as &dyn Arg, &*problem, &schedule], more].concat();
    gpu.launch_with(&file(launch), &name(launch, width), grid, options, &all)?;
    Ok(true)
}

/// Checks `variant` against the portable kernel, on a product of the same kind as `like`. The sizes
/// are ragged and one cluster does all the work, so that its pipeline and its loop over tiles both
/// wrap around. The inputs are random, so the bits agree only if each sum is taken in the same
/// order.
fn trial(gpu: &Gpu, like: &Launch, variant: Variant) -> Result<bool> {
    // Column sums are taken only of rows that need no padding.
    let n = if like.gemm.column_sums.is_some() { 264 } else { 267 };
    let windows = like.gemm.windows.map(|windows| windows.for_trial());
    let [m, k] = windows.map_or([137, 203], |windows| windows.shape());
    let part_depth = if like.plan.parts() > 1 { 128 } else { k };
    let plan = Plan { batch: 1, m, n, k, part_depth, ..like.plan };
    let inputs = RandomInputs::like(like, plan, windows)?;
    let want = inputs.run(like, |launch| launch.run_portable(gpu, 64, 4))?;
    let got = inputs.run(like, |launch| match launch_on(gpu, launch, variant, 1, &[])? {
        true => Ok(()),
        false => Err(Error::Cuda("to describe a tensor to the copy engine".into())),
    })?;
    let same = same_bits(gpu, &want, &got);
    // The next trial may be given the same memory, and must not find the right answer there.
    want.iter().try_for_each(Tensor::spoil).and(same)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::{Gemm, Windows};
    use super::*;
    use crate::Device;
    use crate::ops::Activation;

    #[test]
    fn every_tile_of_a_convolution_gives_the_same_bits() -> Result<()> {
        let device = Device::Cuda(0);
        let Some(gpu) = device.gpu().ok().flatten().filter(|gpu| gpu.is_hopper()) else {
            _ = writeln!(
                std::io::stderr(),
                "SKIPPED on Hopper's convolution: there is no such GPU"
            );
            return Ok(());
        };
        let wide = &Tensor::empty(&[1, 8, 8], DType::F32, device)?;
        let any = Windows {
            batch: 1,
            image: [1; 2],
            channels: 8,
            count: [1; 2],
            size: [1; 2],
            stride: [1; 2],
            dilation: [1; 2],
            first_corner: [0; 2],
            is_flipped: false,
            is_transposed: false,
            pitch: None,
        };
        let dgrad = Windows { is_flipped: true, pitch: Some([1; 3]), ..any };
        let wgrad = Windows { is_transposed: true, ..any };
        let mut turn = 0;
        for width in [64, 128, 256] {
            for windows in [any, dgrad, wgrad] {
                turn += 1;
                let dtype = [DType::BF16, DType::F16][turn / 2 % 2];
                let rows = &Tensor::empty(&[1, 8, 8], dtype, device)?;
                let columns = &rows.t()?;
                let (gemm, out, part_depth) = match windows.is_transposed {
                    true => (Gemm::new(columns, rows), wide, 4),
                    false => (Gemm { bias: Some(wide), ..Gemm::new(rows, columns) }, rows, 8),
                };
                let plan = Plan { part_depth, ..Plan::for_convolution([1, 8, 8, 8], false, 2) };
                let launch = Launch { gemm: Gemm { windows: Some(windows), ..gemm }, plan, out };
                let variant = Variant::Hopper { width, cluster: 1 + turn % 2, band: 16 };
                assert!(trial(gpu, &launch, variant)?, "{variant:?} on {}", launch.kind());
            }
        }
        Ok(())
    }

    #[test]
    fn every_tile_and_epilogue_gives_the_portable_bits() -> Result<()> {
        let device = Device::Cuda(0);
        let Some(gpu) = device.gpu().ok().flatten().filter(|gpu| gpu.is_hopper()) else {
            _ = writeln!(std::io::stderr(), "SKIPPED on Hopper's matmul: there is no such GPU");
            return Ok(());
        };
        let any = &Tensor::empty(&[1, 8, 8], DType::F32, device)?;
        let activations = [Activation::GeluTanh, Activation::Gelu, Activation::Silu];
        // The tiles, clusters, orders and dtypes take turns, so that each meets several epilogues.
        let mut turn = 0;
        for (width, activation) in [128, 192, 256].into_iter().zip(activations) {
            let epilogues = [
                (Epilogue::Store, false),
                (Epilogue::Store, true),
                (Epilogue::Add(any), false),
                (Epilogue::Add(any), true),
                (Epilogue::Multiply(any), false),
                (Epilogue::Activate(activation, any), false),
                (Epilogue::Activate(Activation::Relu, any), false),
            ];
            for (epilogue, is_wide) in epilogues {
                turn += 1;
                let rows =
                    &Tensor::empty(&[1, 8, 8], [DType::BF16, DType::F16][turn % 3 % 2], device)?;
                let orders = [rows, &rows.t()?];
                let plain = Gemm::new(orders[turn % 2], orders[turn / 2 % 2]);
                let is_split = is_wide && matches!(epilogue, Epilogue::Store);
                let column_sums = matches!(epilogue, Epilogue::Multiply(_)).then_some(any);
                let bias = (!is_split).then_some(any);
                let gemm = Gemm { bias, epilogue, column_sums, ..plain };
                let plan =
                    Plan { part_depth: if is_split { 4 } else { 8 }, ..Plan::new([1, 8, 8, 8], 2) };
                let launch = Launch { gemm, plan, out: if is_wide { any } else { rows } };
                let variant = Variant::Hopper { width, cluster: 1 + turn % 5 % 2, band: 16 };
                assert!(trial(gpu, &launch, variant)?, "{variant:?} on {}", launch.kind());
            }
        }
        Ok(())
    }
}
