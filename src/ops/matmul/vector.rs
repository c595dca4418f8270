//! The vector instructions that the CPU's matrix products need, for each SIMD level.

use half::bf16;

use crate::device::math::Real;
use crate::tensor::host::widen_bf16;

/// Transposes four lines of equal length: element p of line j goes to `into[p·stride + j]`.
pub(crate) fn interleave<C: Real>(lines: [&[C]; 4], into: &mut [C], stride: usize) {
    #[cfg(target_arch = "x86_64")]
    let done = x86::interleave(lines, into, stride);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for p in done..lines[0].len() {
        into[p * stride..][..4].copy_from_slice(&lines.map(|line| line[p]));
    }
}

/// Does what [`interleave`] does, and widens the elements on the way.
pub(super) fn interleave_bf16<C: Real>(lines: [&[bf16]; 4], into: &mut [C], stride: usize) {
    #[cfg(target_arch = "x86_64")]
    let done = x86::interleave_bf16(lines, into, stride);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for p in done..lines[0].len() {
        into[p * stride..][..4].copy_from_slice(&lines.map(|line| C::of(widen_bf16(line[p]))));
    }
}

/// A SIMD register of `C`. Its methods are unsafe because the processor may lack their
/// instructions.
pub(crate) trait Vector<C>: Copy {
    unsafe fn splat(x: C) -> Self;
    /// Computes `self` + `a`·`b`.
    unsafe fn plus_product(self, a: Self, b: Self) -> Self;

    #[inline(always)]
    unsafe fn plus(self, other: Self) -> Self
    where
        C: Real,
    {
        // SAFETY: the caller promises the instructions.
        unsafe { self.plus_product(other, Self::splat(C::one())) }
    }
}

impl<C: Real, const LANES: usize> Vector<C> for [C; LANES] {
    #[inline(always)]
    unsafe fn splat(x: C) -> Self {
        [x; LANES]
    }

    #[inline(always)]
    unsafe fn plus_product(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|i| self[i] + a[i] * b[i])
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{cast, cast_slice, cast_slice_mut};

    use super::{Real, Vector, bf16};

    /// Does the work of [`super::interleave`] in squares of 4 × 4, and returns how many elements of
    /// each line that covered.
    pub fn interleave<C: Real>(lines: [&[C]; 4], into: &mut [C], stride: usize) -> usize {
        if C::DTYPE != crate::DType::F32 {
            return 0;
        }
        let lines = lines.map(|line| cast_slice::<C, f32>(line).as_chunks::<4>().0);
        let into = cast_slice_mut::<C, f32>(into);
        for square in 0..lines[0].len() {
            let [mut a, mut b, mut c, mut d] = lines.map(|line| cast(line[square]));
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
            for (p, row) in [a, b, c, d].into_iter().enumerate() {
                into[(4 * square + p) * stride..][..4].copy_from_slice(&cast::<_, [f32; 4]>(row));
            }
        }
        4 * lines[0].len()
    }

    /// Does the work of [`super::interleave_bf16`] for eight elements of each line at a time, and
    /// returns how many that covered. Neighbors move together as one word, which halves the shuffles.
    pub(super) fn interleave_bf16<C: Real>(
        lines: [&[bf16]; 4],
        into: &mut [C],
        stride: usize,
    ) -> usize {
        if C::DTYPE != crate::DType::F32 {
            return 0;
        }
        let count = lines[0].len() / 8;
        let lines = lines.map(|line| &line.as_chunks::<8>().0[..count]);
        let into = cast_slice_mut::<C, f32>(into);
        for square in 0..count {
            let [mut a, mut b, mut c, mut d] = lines.map(|line| cast(line[square]));
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
            let into = &mut into[8 * square * stride..][..7 * stride + 4];
            for (pair, words) in [a, b, c, d].into_iter().enumerate() {
                // SAFETY: every x86-64 processor has SSE2.
                let rows = unsafe {
                    let words = _mm_castps_si128(words);
                    [_mm_slli_epi32(words, 16), _mm_and_si128(words, _mm_set1_epi32(-1 << 16))]
                };
                for (half, row) in rows.into_iter().enumerate() {
                    into[(2 * pair + half) * stride..][..4]
                        .copy_from_slice(&cast::<_, [f32; 4]>(row));
                }
            }
        }
        8 * count
    }

    macro_rules! vector {
        ($name:ident($type:ty), $splat:ident, $add:ident, |$sum:ident, $a:ident, $b:ident| $fused:expr) => {
            #[derive(Clone, Copy)]
            pub struct $name(pub $type);

            impl Vector<f32> for $name {
                #[inline(always)]
                unsafe fn splat(x: f32) -> Self {
                    // SAFETY: the caller promises the instruction.
                    Self(unsafe { $splat(x) })
                }

                #[inline(always)]
                unsafe fn plus_product(self, Self($a): Self, Self($b): Self) -> Self {
                    let $sum = self.0;
                    // SAFETY: the caller promises the instruction.
                    Self(unsafe { $fused })
                }

                #[inline(always)]
                unsafe fn plus(self, other: Self) -> Self {
                    // SAFETY: the caller promises the instruction.
                    Self(unsafe { $add(self.0, other.0) })
                }
            }
        };
    }
    vector!(Avx2(__m256), _mm256_set1_ps, _mm256_add_ps, |sum, a, b| _mm256_fmadd_ps(a, b, sum));
    vector!(Avx512(__m512), _mm512_set1_ps, _mm512_add_ps, |sum, a, b| _mm512_fmadd_ps(a, b, sum));
    vector!(Dot(__m512), _mm512_set1_ps, _mm512_add_ps, |sum, a, b| {
        let pairs = std::mem::transmute::<__m512, __m512bh>;
        _mm512_dpbf16_ps(sum, pairs(a), pairs(b))
    });
}
