//! The CPU kernel of sampling.

use super::SampleParams;
use crate::Tensor;
use crate::device::simd::vectorized;
use crate::device::{math, parallel};

pub(super) fn sample(logits: &Tensor, draws: &Tensor, ids: &Tensor) {
    let width = logits.len() / ids.len();
    let draws: &[SampleParams] = bytemuck::cast_slice(draws.host().slice::<i64>(0, draws.len()));
    parallel(ids.len(), |row| {
        let draw = &draws[row];
        let count = draw.vocabulary.min(width as u64) as usize;
        let id = choose(logits.host().slice(row * width, count), draw).map_or(-1, i64::from);
        // SAFETY: each task has its own element of the output.
        unsafe { ids.host().write(row, &[id]) };
    });
}

fn choose(logits: &[f32], draw: &SampleParams) -> Option<u32> {
    let top = vectorized(
        #[inline(always)]
        || logits.iter().fold(true, |all, x| all & x.is_finite()).then_some(math::max(logits)),
    )?;
    let likelier =
        |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let best = (0..).zip(logits).filter(|(_, x)| **x == top).map(|x| x.0).min_by(likelier)?;
    if draw.temperature == 0.0 {
        return Some(best);
    }
    let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
    if draw.top_k < ids.len() as u64 {
        ids.select_nth_unstable_by(draw.top_k as usize, likelier);
        ids.truncate(draw.top_k as usize);
        ids.sort_unstable();
    }
    let gap = |id: u32| f64::from(logits[id as usize]) - f64::from(logits[best as usize]);
    let mut weighted: Vec<_> =
        ids.into_iter().map(|id| (id, libm::exp(gap(id) / draw.temperature))).collect();
    let total = |weighted: &[(u32, f64)]| weighted.iter().map(|x| x.1).sum::<f64>();
    if draw.top_p < 1.0 {
        let total = total(&weighted);
        // The tokens below this weight together weigh less than top-p cuts anyway, so they are
        // dropped before the sort.
        let least = ((1.0 - draw.top_p) * total / weighted.len() as f64).min(1.0);
        weighted.retain(|x| x.1 >= least);
        weighted.sort_unstable_by(|a, b| likelier(&a.0, &b.0));
        let mut sum = 0.0;
        weighted.retain(|x| {
            let is_needed = sum < draw.top_p * total;
            sum += x.1;
            is_needed
        });
    }
    let target = draw.chance * total(&weighted);
    let mut sum = 0.0;
    let passed = weighted.iter().find(|x| {
        sum += x.1;
        sum > target
    });
    passed.or(weighted.last()).map(|x| x.0)
}
