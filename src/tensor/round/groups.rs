//! Rounding with a scale for each group of values. One kernel finds each group's amax, and a second
//! scales and rounds. `kernels/round_groups.cu` has both for a GPU.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{Round, Rounder};
use crate::base::scaling::ScaleParams;
use crate::device::simd::vectorized;
use crate::device::{Grid, parallel, scratch};
use crate::tensor::launch::Kernel;
use crate::tensor::map::{Function, Input, PRODUCT, function};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::tensor::{Array, Tensor};
use crate::{DType, Group, Result, Scale, Scaling};

// These mirror `kernels/round_groups.cu`.
const THREADS: usize = 256;
/// The number of values of one group whose amax a thread finds.
const RUN: usize = 16;

/// A CPU task takes at most this many rows and columns.
const TASK: [usize; 2] = [32, 2048];

static ABS: Function<1> = function!("abs", |x| x.abs());
/// Magnitudes are multiplied by this before they are summed for a mean, so that the sum is finite.
const HEADROOM: f64 = 1.0 / (1u64 << 32) as f64;

/// The axis of a matrix that a product sums over, and so the one along which groups run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SumOver {
    Rows,
    Columns,
}

/// How a contiguous stack of matrices is cut into groups, each of which is a rectangle in one matrix.
/// The groups are numbered row by row.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Groups {
    matrices: usize,
    rows: usize,
    columns: usize,
    height: usize,
    width: usize,
}

impl Groups {
    /// Cuts up a tensor that is not empty. Its matrices are its last two axes.
    pub fn new(shape: &[usize], group: Group, summed: SumOver) -> Self {
        let size = |from_end| shape.iter().nth_back(from_end).map_or(1, |&size| size);
        let columns = size(0);
        let all_rows = shape.iter().product::<usize>() / columns;
        let rows = if group == Group::Tensor { all_rows } else { size(1) };
        let [height, width] = match (group, summed) {
            (Group::Tensor, _) => [rows, columns],
            (Group::Row, SumOver::Rows) => [rows, 1],
            (Group::Row, SumOver::Columns) => [1, columns],
            (Group::Block(size), SumOver::Rows) => [size, 1],
            (Group::Block(size), SumOver::Columns) => [1, size],
            (Group::Tile(size), _) => [size, size],
        };
        Self { matrices: all_rows / rows, rows, columns, height, width }
    }

    fn count(&self) -> usize {
        self.first_of_row(self.matrices * self.rows)
    }

    /// The number of the first group in a row. Rows are counted through all the matrices.
    fn first_of_row(&self, row: usize) -> usize {
        let above =
            row / self.rows * self.rows.div_ceil(self.height) + row % self.rows / self.height;
        above * self.columns.div_ceil(self.width)
    }

    /// Splits `columns` into the parts that lie in each group, counted from the first of them.
    /// Each part comes with its group's place in the row.
    #[inline(always)]
    fn split(&self, columns: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let Range { start, end } = *columns;
        let width = self.width;
        (start / width..end.div_ceil(width))
            .map(move |i| (i, (i * width).max(start) - start..((i + 1) * width).min(end) - start))
    }

    /// Calls `task` on the CPU's threads, with the rows and the columns of each piece of the tensor.
    fn each_task(&self, task: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let rows = self.matrices * self.rows;
        let across = self.columns.div_ceil(TASK[1]);
        let part =
            |index: usize, size: usize, len: usize| index * size..len.min((index + 1) * size);
        parallel(rows.div_ceil(TASK[0]) * across, |i| {
            task(part(i / across, TASK[0], rows), part(i % across, TASK[1], self.columns));
        });
    }

    /// Returns each group's largest magnitude, which is NaN if any of its values is.
    pub fn amax(&self, x: &Tensor) -> Result<Tensor> {
        let amax = Tensor::zeros(&[self.count()], DType::F32, x.device())?;
        self.raise_amax(x, &amax).map(|()| amax)
    }

    /// Raises each entry of `amax`, in place, to its group's largest magnitude.
    pub fn raise_amax(&self, x: &Tensor, amax: &Tensor) -> Result<()> {
        let Self { matrices, rows, columns, width, .. } = *self;
        let runs = if width == 1 {
            (matrices * rows).div_ceil(RUN) * columns
        } else {
            matrices * rows * columns.div_ceil(RUN)
        };
        Kernel { name: "amax", inputs: &[x], outputs: &[amax], flops: x.len() }.launch(
            || self.raise_amax_on_cpu(x, amax),
            |gpu| {
                let grid = Grid::over(runs, THREADS, THREADS);
                gpu.launch("round_groups", "amax", grid, &[&x.array(), self, &amax.address()])
            },
        )
    }

    /// The bits of a magnitude sort as the magnitude does, with NaN last. So this compares integers.
    fn raise_amax_on_cpu(&self, x: &Tensor, amax: &Tensor) {
        // SAFETY: only this kernel uses the tensor now, and it does so only through these atomics,
        // which have the size and the alignment of its elements.
        let amax = unsafe {
            &*(amax.host().slice_mut::<u32>(0, amax.len()) as *mut [u32] as *const [AtomicU32])
        };
        self.each_task(|rows, columns| {
            scratch([columns.len(); 2], |[buffer, largest]: [&mut [f32]; 2]| {
                let largest: &mut [u32] = bytemuck::cast_slice_mut(largest);
                largest.fill(0);
                vectorized(
                    #[inline(always)]
                    || {
                        for row in rows.clone() {
                            let values = x.host().view(row * self.columns + columns.start, buffer);
                            for (largest, x) in largest.iter_mut().zip(values) {
                                *largest = x.abs().to_bits().max(*largest);
                            }
                            let first = self.first_of_row(row);
                            if row + 1 < rows.end && self.first_of_row(row + 1) == first {
                                continue;
                            }
                            for (i, part) in self.split(&columns) {
                                let bits = largest[part].iter().fold(0, |a, &b| a.max(b));
                                amax[first + i].fetch_max(bits, Relaxed);
                            }
                            largest.fill(0);
                        }
                    },
                );
            });
        });
    }
}

/// A tensor with all that is needed to scale its groups.
pub(crate) struct Scaled {
    /// The values, which are contiguous and not empty.
    pub x: Tensor,
    pub groups: Groups,
    pub params: ScaleParams,
    /// Each group's amax, or its mean magnitude if that is the rule.
    pub sizes: Tensor,
    /// The whole tensor's amax, if the scales have two levels.
    tensor_amax: Option<Tensor>,
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    x: Array,
    groups: Groups,
    params: ScaleParams,
    sizes: u64,
    tensor_amax: u64,
    rounder: Rounder,
    draw_offset: u64,
    rounds: u64,
}

impl Scaled {
    /// Measures the groups of `x`, which is not empty, as `round` asks.
    pub fn new(round: &Round, scaling: Scaling, x: &Tensor, summed: SumOver) -> Result<Self> {
        round.rounding.check()?;
        let x = x.dense(x.dtype().min(DType::F32))?;
        let groups = Groups::new(x.shape(), scaling.group, summed);
        let sizes = match (&round.delayed, scaling.scale) {
            (Some(delayed), _) => {
                delayed.seen.iter().try_for_each(|seen| groups.raise_amax(&x, seen))?;
                delayed.past.clone()
            }
            (None, Scale::Mean) => {
                let Groups { matrices, rows, columns, height, width } = groups;
                let magnitudes = ABS.to(DType::F32, [&x])?.reshaped(&[matrices, rows, columns])?;
                let magnitudes =
                    PRODUCT.to(DType::F32, [(&magnitudes).into(), Input::Number(HEADROOM)])?;
                let mean = ReduceOp::Sum((height * width) as f64 * HEADROOM);
                reduce(&magnitudes, mean, |axis| [1, height, width][axis] > 1, DType::F32)?
            }
            (None, _) => groups.amax(&x)?,
        };
        let tensor_amax = matches!(scaling.scale, Scale::TwoLevel(_))
            .then(|| Groups::new(sizes.shape(), Group::Tensor, summed).amax(&sizes))
            .transpose()?;
        Ok(Self { x, groups, params: scaling.params(round.rounding.format), sizes, tensor_amax })
    }

    /// Returns the values as `round` leaves them. If `rounds` is false, it returns them scaled to the
    /// format's range instead, as they are just before they are rounded.
    pub fn apply(&self, round: &Round, rounds: bool, dtype: DType) -> Result<Tensor> {
        let Self { x, groups, params, sizes, tensor_amax } = self;
        let out = x.empty_like(dtype)?;
        let rounder = round.rounder();
        Kernel { name: "round_to", inputs: &[x, sizes], outputs: &[&out], flops: x.len() }.launch(
            || self.apply_on_cpu(rounds.then_some(&rounder), &out),
            |gpu| {
                let args = Args {
                    x: x.array(),
                    groups: *groups,
                    params: *params,
                    sizes: sizes.address(),
                    tensor_amax: tensor_amax.as_ref().unwrap_or(sizes).address(),
                    rounder,
                    draw_offset: round.draw_offset,
                    rounds: rounds.into(),
                };
                let grid = Grid::over(x.len(), 4 * THREADS, THREADS);
                gpu.launch("round_groups", "round_groups", grid, &[&args, &out.array()])
            },
        )?;
        Ok(out)
    }

    fn apply_on_cpu(&self, rounder: Option<&Rounder>, out: &Tensor) {
        let Self { x, groups, params, sizes, tensor_amax } = self;
        let tensor_amax = tensor_amax.as_ref().unwrap_or(sizes).host().slice::<f32>(0, 1)[0];
        let sizes = sizes.host().slice::<f32>(0, sizes.len());
        groups.each_task(|rows, columns| {
            let len = columns.len();
            scratch([len, len, len, len + 64], |[values, multipliers, scales, chances]| {
                let mut scaled_for = None;
                vectorized(
                    #[inline(always)]
                    || {
                        for row in rows {
                            let first = groups.first_of_row(row);
                            if scaled_for.replace(first) != Some(first) {
                                for (i, part) in groups.split(&columns) {
                                    let factors = params.factors(sizes[first + i], tensor_amax);
                                    multipliers[part.clone()].fill(factors[0]);
                                    scales[part].fill(factors[1]);
                                }
                            }
                            let at = row * groups.columns + columns.start;
                            x.host().read(at, values);
                            round_run(rounder, at, values, [multipliers, scales], chances);
                            // SAFETY: each task has its own part of the output.
                            unsafe { out.host().write(at, values) };
                        }
                    },
                );
            });
        });
    }
}

/// Scales and rounds `values`, which start at element `at` of their tensor. Without a `rounder` it
/// only multiplies them. `chances` is scratch memory.
#[inline(always)]
fn round_run(
    rounder: Option<&Rounder>,
    at: usize,
    values: &mut [f32],
    [multipliers, scales]: [&[f32]; 2],
    chances: &mut [f32],
) {
    let Some(Rounder { params, stochastic, rng }) = rounder else {
        values.iter_mut().zip(multipliers).for_each(|(x, multiplier)| *x *= multiplier);
        return;
    };
    let len = values.len();
    let each = values.iter_mut().zip(multipliers.iter().zip(scales));
    if *stochastic == 0 {
        for (x, (&multiplier, &scale)) in each {
            *x = params.round_scaled(*x, [multiplier, scale], None);
        }
        return;
    }
    // The random numbers come in blocks of four, and a row need not start on a block.
    let skipped = at % 4;
    for (i, part) in chances[..(skipped + len).next_multiple_of(32)].chunks_mut(32).enumerate() {
        part.copy_from_slice(&rng.chances(at - skipped + 32 * i));
    }
    for ((x, (&multiplier, &scale)), &chance) in each.zip(&chances[skipped..]) {
        *x = params.round_scaled(*x, [multiplier, scale], Some(chance));
    }
}
