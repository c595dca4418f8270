//! Rounding a matrix to a few bits, either to the nearest or by GPTQ (Frantar and others, 2022).
//!
//! GPTQ rounds one column at a time, and adjusts the remaining columns to make up for its error.
//! With H = XᵀX = L·Lᵀ, a row's errors e change its outputs by ‖e·L‖. Element k of e·L is
//! e_k·L_kk + Σ_{j>k} e_j·L_jk, so the columns are rounded from the last to the first, and each
//! is shifted to bring its own element near 0. This form (Chee and others, 2023) needs no inverse of H.

use half::f16;
use ndarray::{Array2, s};
use parking_lot::Mutex;

use crate::base::error::require;
use crate::device::simd::vectorized;
use crate::device::{math, parallel};
use crate::ops::Packed;
use crate::{Device, Result, Tensor};

const GROUP: usize = Packed::GROUP;
/// The number of rows that are rounded side by side, one in each vector lane.
const LANES: usize = 32;
/// This share of the mean of H's diagonal is added to the diagonal, so that rare inputs are not
/// trusted too far.
const DAMPING: f64 = 0.01;

/// What GPTQ knows of a layer's inputs, which tells it the rounding errors that matter most.
pub struct Calibration {
    /// Each input's mean square, relative to the average of all inputs.
    importance: Vec<f32>,
    /// The indices of the inputs from the weakest to the strongest. The strongest is rounded first.
    order: Vec<usize>,
    /// Row k holds L_jk / L_kk for each j > k, where j and k are places in `order`.
    feedback: Vec<Vec<f32>>,
}

impl Calibration {
    /// Factors the Hessian XᵀX of the inputs X.
    ///
    /// An expert may have seen only a few tokens, whose number it gives. GPTQ would then push its errors
    /// into every direction that those miss. So they are joined by as many imagined tokens as there
    /// are inputs, which point in all directions alike.
    pub fn new(hessian: &Tensor, expert_tokens: Option<usize>) -> Result<Self> {
        let n = hessian.shape()[0];
        let h = hessian.to_vec::<f64>()?;
        let mean = (0..n).map(|i| h[i * n + i]).sum::<f64>() / n as f64;
        let imagined = expert_tokens.map_or(0.0, |tokens| n as f64 / tokens as f64);
        let damping = (DAMPING + imagined) * mean + f64::from(f32::MIN_POSITIVE);
        let mut order: Vec<_> = (0..n).collect();
        order.sort_by(|&a, &b| h[a * n + a].total_cmp(&h[b * n + b]));
        // This is the Cholesky factorization of H, with its rows and columns in `order`.
        let mut lower = Array2::<f64>::zeros([n, n]);
        for i in 0..n {
            for j in 0..=i {
                let rest = h[order[i] * n + order[j]]
                    - lower.slice(s![i, ..j]).dot(&lower.slice(s![j, ..j]));
                lower[[i, j]] = if i == j { (rest + damping).sqrt() } else { rest / lower[[j, j]] };
            }
            require!(
                lower[[i, i]].is_normal(),
                "quantize",
                "the model's activations are not finite on this data"
            );
        }
        let column =
            |k: usize| (k + 1..n).map(|j| (lower[[j, k]] / lower[[k, k]]) as f32).collect();
        let importance =
            (0..n).map(|i| ((h[i * n + i] + damping) / (mean + damping)) as f32).collect();
        Ok(Self { importance, feedback: (0..n).map(column).collect(), order })
    }
}

/// Returns the code from −`half` to `half` − 1 whose multiple of `scale` is nearest to `x`.
#[inline(always)]
fn code(x: f32, scale: f32, half: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { (x / scale).round_ties_even().max(-half).min(half - 1.0) }
}

/// Chooses a group's scale. It tries scales that map the value of greatest magnitude near the lowest
/// code, and returns the one with the least weighted error. The scale may be negative, so that the
/// extra negative code can serve either end of the group.
#[inline(always)]
fn best_scale(values: &[f32], importance: &[f32], half: f32) -> f16 {
    let peak = values.iter().fold(0f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak });
    let mut best = f16::from_f32_const(-peak / half);
    let mut least_error = f32::INFINITY;
    for step in -4..=6 {
        let rounded = f16::from_f32_const(-peak / (half + step as f32 / 4.0));
        let scale = rounded.to_f32_const();
        let miss = |x: f32, weight: f32| weight * (x - code(x, scale, half) * scale).powi(2);
        let error = math::fold(values, importance, 0.0, miss, |a, b| a + b);
        if error < least_error {
            least_error = error;
            best = rounded;
        }
    }
    best
}

/// Rounds at most [`LANES`] rows, and writes their `codes` and `scales`.
#[inline(always)]
fn round_rows(
    rows: &[f32],
    columns: usize,
    bits: usize,
    calibration: Option<&Calibration>,
    codes: &mut [u8],
    scales: &mut [f16],
) {
    let groups = columns.div_ceil(GROUP);
    let group_bytes = GROUP * bits / 8;
    let half = (1 << (bits - 1)) as f32;
    for (row, scales) in rows.chunks(columns).zip(scales.chunks_mut(groups)) {
        for (group, values) in row.chunks(GROUP).enumerate() {
            let importance =
                calibration.map_or(&[1.0; GROUP][..], |x| &x.importance[group * GROUP..]);
            scales[group] = best_scale(values, &importance[..values.len()], half);
        }
    }
    let mut errors = vec![[0f32; LANES]; columns];
    for k in (0..columns).rev() {
        let column = calibration.map_or(k, |x| x.order[k]);
        // Each row is shifted to make up for the errors of its columns that are rounded already.
        let mut shift = [0f32; LANES];
        for (errors, &share) in
            errors[k + 1..].iter().zip(calibration.map_or(&[][..], |x| &x.feedback[k]))
        {
            math::add_times(&mut shift, errors, share);
        }
        let shift = std::hint::black_box(shift);
        for (lane, row) in rows.chunks(columns).enumerate() {
            let group = lane * groups + column / GROUP;
            let scale = scales[group].to_f32_const();
            let inside = column % GROUP;
            let code = code(row[column] + shift[lane], scale, half);
            errors[k][lane] = row[column] - code * scale;
            codes[group * group_bytes + inside % group_bytes] |=
                (code as i8 as u8 & u8::MAX >> (8 - bits)) << (inside / group_bytes * 4);
        }
    }
}

/// Packs a `weight` of `[outputs, inputs]` into `bits` bits, on the CPU.
pub fn pack(weight: &Tensor, bits: usize, calibration: Option<&Calibration>) -> Result<Packed> {
    let [rows, columns] = weight.dims()?;
    let values = weight.to_vec::<f32>()?;
    let shape = [rows, columns.div_ceil(GROUP), GROUP * bits / 8];
    let mut codes = vec![0u8; shape.iter().product()];
    let mut scales = vec![f16::ZERO; rows * shape[1]];
    let parts =
        codes.chunks_mut(LANES * shape[1] * shape[2]).zip(scales.chunks_mut(LANES * shape[1]));
    let parts: Vec<_> = values.chunks(LANES * columns).zip(parts.map(Mutex::new)).collect();
    parallel(parts.len(), |i| {
        let (codes, scales) = &mut *parts[i].1.lock();
        vectorized(
            #[inline(always)]
            || round_rows(parts[i].0, columns, bits, calibration, codes, scales),
        );
    });
    require!(
        scales.iter().all(|scale| scale.is_finite()),
        "quantize",
        "a weight is too large for a 16-bit scale"
    );
    let scales = Tensor::from_slice(&scales, &shape[..2], Device::Cpu)?;
    Packed::new(&Tensor::from_slice(&codes, &shape, Device::Cpu)?, &scales, columns)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn calibration_moves_the_error_to_where_the_inputs_do_not_see_it() -> Result<()> {
        crate::seed(3);
        let random = |shape: &[usize]| Tensor::randn(shape, Device::Cpu);
        let x = (random(&[500, 10])?.matmul(&random(&[10, 70])?)? + (random(&[500, 70])? * 0.3)?)?;
        let weight = random(&[45, 70])?;
        let calibration = Calibration::new(&x.t()?.matmul(&x)?, None)?;
        for bits in [8, 4] {
            let error =
                |calibration| &weight - pack(&weight, bits, calibration)?.unpack(DType::F32)?;
            let plain = error(None)?;
            let calibrated = error(Some(&calibration))?;
            // A group's peak is about 2.4 standard deviations, and the standard deviation of a
            // rounding error is 0.29 of a step.
            let step = 2.4 / f64::from(1 << (bits - 1));
            assert!(plain.var(..)?.item()?.sqrt() < 0.3 * step);
            let seen = |error: &Tensor| x.matmul(&error.t()?)?.norm(..)?.item();
            assert!(seen(&calibrated)? < 0.5 * seen(&plain)?);
        }
        Ok(())
    }

    #[test]
    fn an_expert_with_few_tokens_is_hardly_worse_on_new_tokens_than_plain_rounding() -> Result<()> {
        crate::seed(3);
        let weight = Tensor::randn(&[64, 96], Device::Cpu)?;
        // New tokens point in all directions, so they see the whole error.
        let error = |calibration: Option<&Calibration>| {
            (&weight - pack(&weight, 4, calibration)?.unpack(DType::F32)?)?.norm(..)?.item()
        };
        let plain = error(None)?;
        for tokens in [1, 5, 30, 100] {
            let x = Tensor::randn(&[tokens, 96], Device::Cpu)?;
            let hessian = x.t()?.matmul(&x)?;
            let expert = error(Some(&Calibration::new(&hessian, Some(tokens))?))?;
            let trusting = error(Some(&Calibration::new(&hessian, None)?))?;
            assert!(expert < 1.1 * plain && expert < trusting, "{expert}, {trusting}, {plain}");
        }
        Ok(())
    }

    #[test]
    fn zeros_and_dead_inputs_are_rounded_and_a_huge_weight_is_refused() -> Result<()> {
        let full = |value| Tensor::full(value, &[3, 3], DType::F32, Device::Cpu);
        for value in [0.0, 2.0] {
            let packed = pack(&full(value)?, 4, Some(&Calibration::new(&full(0.0)?, None)?))?;
            assert_eq!(packed.unpack(DType::F32)?.to_vec::<f64>()?, [value; 9]);
        }
        assert!(
            pack(&full(1e9)?, 8, None).is_err()
                && Calibration::new(&full(f64::NAN)?, None).is_err()
        );
        Ok(())
    }
}
