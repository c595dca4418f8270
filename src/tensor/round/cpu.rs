//! Rounding and its statistics on the CPU.

use parking_lot::Mutex;

use super::{CHUNK, COUNTS, FLUSHED, Job, LARGEST, OVERFLOWED, Rounder, SUBNORMAL};
use crate::Tensor;
use crate::device::simd::vectorized;
use crate::device::{math, parallel, scratch};

impl Rounder {
    /// Replaces each value with `each` of that value and, if the rounding is stochastic, its random
    /// number. The first value is element `at` of the tensor, and `at` is a multiple of 32.
    #[inline(always)]
    fn map(&self, at: usize, values: &mut [f32], mut each: impl FnMut(f32, Option<f32>) -> f32) {
        if self.stochastic == 0 {
            for x in values {
                *x = each(*x, None);
            }
            return;
        }
        for (group, values) in values.chunks_mut(32).enumerate() {
            for (x, chance) in values.iter_mut().zip(self.rng.chances(at + 32 * group)) {
                *x = each(*x, Some(chance));
            }
        }
    }

    #[inline(always)]
    pub fn round(&self, at: usize, values: &mut [f32]) {
        let params = self.params;
        self.map(
            at,
            values,
            #[inline(always)]
            |x, chance| params.round(x, chance),
        );
    }
}

/// Calls `task` with the rounder, scaled if the format is, and each chunk's offset and values.
fn each_chunk(job: &Job, task: impl Fn(&Rounder, usize, &mut [f32]) + Sync) {
    let mut rounder = job.rounder;
    if let Some(ends) = &job.ends {
        let [least, greatest] = ends.each_ref().map(|end| end.host().slice::<f32>(0, 1)[0].abs());
        rounder.params = rounder.params.fitted(math::greater(least, greatest));
    }
    parallel(job.x.len().div_ceil(CHUNK), |chunk| {
        scratch([CHUNK.min(job.x.len() - chunk * CHUNK)], |[values]| {
            job.x.host().read(chunk * CHUNK, values);
            vectorized(
                #[inline(always)]
                || task(&rounder, chunk * CHUNK, values),
            );
        });
    });
}

pub(super) fn round(job: &Job, out: &Tensor) {
    each_chunk(
        job,
        #[inline(always)]
        |rounder, at, values| {
            rounder.round(at, values);
            // SAFETY: each task has its own chunk of the output.
            unsafe { out.host().write(at, values) };
        },
    );
}

pub(super) fn stats(job: &Job, counts: &Tensor) {
    // SAFETY: the tensor is new, and the lock admits one task at a time.
    let counts = Mutex::new(unsafe { counts.host().slice_mut::<i64>(0, COUNTS) });
    each_chunk(
        job,
        #[inline(always)]
        |rounder, at, values| {
            let params = rounder.params;
            let least_normal = rounder.params.range()[1];
            let mut zeros = 0;
            let mut flushed = 0;
            let mut subnormal = 0;
            let mut overflowed = 0;
            let mut largest = 0u32;
            rounder.map(
                at,
                values,
                #[inline(always)]
                |x, chance| {
                    let snapped = params.snap(x, chance);
                    let counts = x.is_finite() & (x != 0.0);
                    zeros += u32::from(x == 0.0);
                    flushed += u32::from(counts & (snapped == 0.0));
                    subnormal +=
                        u32::from(counts & (snapped != 0.0) & (snapped.abs() < least_normal));
                    overflowed += u32::from(counts & params.is_past(snapped));
                    largest = largest.max(if counts { x.abs().to_bits() } else { 0 });
                    x
                },
            );
            // Neighbouring values often have the same exponent. With a single table, each increment
            // would have to wait for the one before it.
            let mut tables = [[0u16; 256]; 8];
            for values in values.chunks(8) {
                for (table, x) in tables.iter_mut().zip(values) {
                    table[usize::from((x.to_bits() >> 23) as u8)] += 1;
                }
            }
            let counts = &mut **counts.lock();
            for table in tables {
                counts.iter_mut().zip(table).for_each(|(sum, count)| *sum += i64::from(count));
            }
            counts[0] -= i64::from(zeros);
            counts[FLUSHED] += i64::from(flushed);
            counts[SUBNORMAL] += i64::from(subnormal);
            counts[OVERFLOWED] += i64::from(overflowed);
            counts[LARGEST] = counts[LARGEST].max(largest.into());
        },
    );
}
