//! Launches `kernels/hopper_matmul_<format>.cu`, after its trial.

use bytemuck::NoUninit;

use super::cuda::{Inputs, Job};
use super::plan::{HEIGHT, Plan, Variant};
use super::product::{Order, Then};
use crate::device::{Gpu, Grid, LaunchOptions, Level, TensorMap, index};
use crate::tensor::tune::same_bits;
use crate::{DType, Error, Result, Tensor};

/// Mirrors `Maps` in `kernels/hopper_epilogue.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Maps {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    other: TensorMap,
}

/// Mirrors `Schedule` in `kernels/hopper_matmul.cuh`.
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

/// Whether Hopper's kernels have the code for this job, and would not be mostly padding.
pub(super) fn takes(job: &Job) -> bool {
    let has_epilogue = job.out.dtype() != DType::F32 || !matches!(job.product.then, Then::Times(_));
    job.product.a.dtype().has_16_bits() && has_epilogue && job.plan.m.min(job.plan.n) > HEIGHT / 2
}

/// Describes a stack of matrices to the copy engine, which sees an FP32 number as two of 16 bits.
fn map(gpu: &Gpu, x: &Tensor, box_rows: usize) -> Option<TensorMap> {
    let &[batch, rows, columns] = x.shape() else { return None };
    let scale = x.dtype().size() / 2;
    let (inner, outer) = match Order::of(x) {
        Order::Rows(stride) => (columns, (rows, scale * stride)),
        Order::Columns(stride) => (rows, (columns, scale * stride)),
    };
    let step = scale * x.strides()[0];
    let axes = [(scale * inner, 1), outer, (if step == 0 { 1 } else { batch }, step), (1, 0)];
    TensorMap::new(gpu, box_rows as u32, x.address(), axes)
}

/// Returns false, with nothing done, if the job has to go to the portable kernels.
pub(super) fn launch(gpu: &Gpu, job: &Job, variant: Variant) -> Result<bool> {
    let Variant::Hopper { width, cluster, .. } = variant else { return Ok(false) };
    let name = format!("{} ({}, clusters of {cluster})", name(job, width), job.kind());
    Ok(gpu.trusts(&name, || trial(gpu, job, variant))?
        && launch_on(gpu, job, variant, gpu.multiprocessors)?)
}

fn name(job: &Job, width: usize) -> String {
    format!("hopper_matmul_{}_{width}", job.format())
}

/// Launches at most `most_blocks` blocks. Returns false if the copy engine cannot take a tensor.
fn launch_on(gpu: &Gpu, job: &Job, variant: Variant, most_blocks: usize) -> Result<bool> {
    let Variant::Hopper { width, cluster, band } = variant else { return Ok(false) };
    // A trial may have lowered the level since the variant was chosen.
    let cluster = if gpu.level() >= Level::Clusters { cluster } else { 1 };
    let Job { product, plan, out } = job;
    let a_transposed = matches!(Order::of(product.a), Order::Columns(_));
    let b_transposed = matches!(Order::of(product.b), Order::Rows(_));
    let (Some(a), Some(b), Some(other), Some(out)) = (
        map(gpu, product.a, if a_transposed { 64 } else { HEIGHT }),
        map(gpu, product.b, if b_transposed { 64 } else { width } / cluster),
        map(gpu, product.then.tensor().unwrap_or(out), 16),
        map(gpu, out, 16),
    ) else {
        return Ok(false);
    };
    // Unlike a factor, the epilogue's second tensor cannot be one matrix for the whole batch.
    if plan.batch > 1 && product.then.tensor().is_some_and(|other| other.strides()[0] == 0) {
        return Ok(false);
    }
    let tiles = plan.tiles(Variant::Hopper { width, cluster, band }) / cluster;
    let options = LaunchOptions { cluster, overlaps: gpu.level() >= Level::Overlap };
    let schedule = Schedule {
        tiles: index(tiles)?,
        cluster: cluster as u32,
        a_transposed: a_transposed.into(),
        b_transposed: b_transposed.into(),
        stores_by_copy_engine: (gpu.level() >= Level::Stores).into(),
        overlaps: options.overlaps.into(),
    };
    let mut arguments = job.arguments()?;
    arguments.band = (band / cluster) as u32;
    let blocks = tiles.min((most_blocks / cluster).max(1)) * cluster;
    let grid = Grid { blocks: [blocks, 1, 1], threads: 384, shared_bytes: 225 << 10 };
    let file = format!("hopper_matmul_{}", job.format());
    let maps = Maps { a, b, out, other };
    gpu.launch_with(&file, &name(job, width), grid, options, &[&maps, &arguments, &schedule])?;
    Ok(true)
}

/// Runs a ragged product of the same kind as `like` on one cluster, so that its ring and its loop
/// over tiles both wrap. The inputs are random, so the portable kernel's bits come out only if each
/// sum is taken in the same order.
fn trial(gpu: &Gpu, like: &Job, variant: Variant) -> Result<bool> {
    // Column sums are taken only of rows that need no padding.
    let n = if like.product.column_sums.is_some() { 264 } else { 267 };
    let part_depth = if like.plan.parts() > 1 { 128 } else { 203 };
    let inputs = Inputs::like(like, Plan { batch: 1, m: 137, n, k: 203, part_depth, ..like.plan })?;
    let want =
        inputs.run(like, |job| job.launch(gpu, Variant::Portable { size: 64, stages: 4 }))?;
    let got = inputs.run(like, |job| match launch_on(gpu, job, variant, 1)? {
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

    use super::super::product::Product;
    use super::*;
    use crate::Device;
    use crate::ops::Activation;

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
                (Then::Store, false),
                (Then::Store, true),
                (Then::Add(any), false),
                (Then::Add(any), true),
                (Then::Times(any), false),
                (Then::Activate(activation, any), false),
                (Then::Activate(Activation::Relu, any), false),
            ];
            for (then, is_wide) in epilogues {
                turn += 1;
                let rows =
                    &Tensor::empty(&[1, 8, 8], [DType::BF16, DType::F16][turn % 3 % 2], device)?;
                let orders = [rows, &rows.t()?];
                let plain = Product::of(orders[turn % 2], orders[turn / 2 % 2]).then(then);
                let is_split = is_wide && matches!(then, Then::Store);
                let column_sums = matches!(then, Then::Times(_)).then_some(any);
                let product = Product { column_sums, ..plain.plus((!is_split).then_some(any)) };
                let plan =
                    Plan { part_depth: if is_split { 4 } else { 8 }, ..Plan::new([1, 8, 8, 8], 2) };
                let job = Job { product, plan, out: if is_wide { any } else { rows } };
                let variant = Variant::Hopper { width, cluster: 1 + turn % 5 % 2, band: 16 };
                assert!(trial(gpu, &job, variant)?, "{variant:?} on {}", job.kind());
            }
        }
        Ok(())
    }
}
