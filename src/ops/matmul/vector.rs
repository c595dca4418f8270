//! The vector instructions that the CPU's matrix products need, for each SIMD level.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::bf16;

use crate::DType;
use crate::device::math::Real;
use crate::tensor::host::widen_bf16;
#[cfg(target_arch = "aarch64")]
use arm::{split_pairs, transpose};
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
use portable::{split_pairs, transpose};
#[cfg(target_arch = "x86_64")]
use x86::{split_pairs, transpose};

/// Four rows of four words, each of which fits a register.
type Square = [[f32; 4]; 4];

/// Transposes four lines of equal length: element p of line j goes to `into[p·stride + j]`.
pub(crate) fn interleave<C: Real>(lines: [&[C]; 4], into: &mut [C], stride: usize) {
    let mut squares = 0;
    if C::DTYPE == DType::F32 {
        squares = lines[0].len() / 4;
        let lines = lines.map(|line| &cast_slice::<C, f32>(line).as_chunks::<4>().0[..squares]);
        let into = cast_slice_mut::<C, f32>(into);
        for square in 0..squares {
            let into = &mut into[4 * square * stride..][..3 * stride + 4];
            for (p, row) in transpose(lines.map(|line| line[square])).iter().enumerate() {
                into[p * stride..][..4].copy_from_slice(row);
            }
        }
    }
    for p in 4 * squares..lines[0].len() {
        into[p * stride..][..4].copy_from_slice(&lines.map(|line| line[p]));
    }
}

/// Does what [`interleave`] does, and widens the elements on the way. Neighbors move together as one
/// word, which halves the shuffles.
pub(super) fn interleave_bf16<C: Real>(lines: [&[bf16]; 4], into: &mut [C], stride: usize) {
    let mut squares = 0;
    if C::DTYPE == DType::F32 {
        squares = lines[0].len() / 8;
        let lines = lines.map(|line| &line.as_chunks::<8>().0[..squares]);
        let into = cast_slice_mut::<C, f32>(into);
        for square in 0..squares {
            let into = &mut into[8 * square * stride..][..7 * stride + 4];
            let rows = transpose(lines.map(|line| cast(line[square])));
            for (pair, words) in rows.into_iter().enumerate() {
                for (half, row) in split_pairs(words).iter().enumerate() {
                    into[(2 * pair + half) * stride..][..4].copy_from_slice(row);
                }
            }
        }
    }
    for p in 8 * squares..lines[0].len() {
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

#[cfg(any(test, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod portable {
    use super::{Square, bf16, cast, widen_bf16};

    pub fn transpose(square: Square) -> Square {
        std::array::from_fn(|column| square.map(|row| row[column]))
    }

    /// Takes words that each hold two BF16 numbers, and widens the first ones and the second ones.
    pub fn split_pairs(words: [f32; 4]) -> [[f32; 4]; 2] {
        [0, 1].map(|half| words.map(|word| widen_bf16(cast::<_, [bf16; 2]>(word)[half])))
    }
}

#[cfg(target_arch = "aarch64")]
pub(crate) mod arm {
    use std::arch::aarch64::*;
    use std::mem::transmute;

    use super::{Square, Vector};

    #[inline(always)]
    pub(super) fn transpose(square: Square) -> Square {
        // SAFETY: every 64-bit ARM processor has NEON, and a register has the layout of its lanes.
        unsafe {
            let [a, b, c, d] = transmute::<Square, [float32x4_t; 4]>(square);
            let first = vzipq_f32(a, c);
            let second = vzipq_f32(b, d);
            transmute([vzipq_f32(first.0, second.0), vzipq_f32(first.1, second.1)])
        }
    }

    #[inline(always)]
    pub(super) fn split_pairs(words: [f32; 4]) -> [[f32; 4]; 2] {
        // SAFETY: every 64-bit ARM processor has NEON, and a register has the layout of its lanes.
        unsafe {
            let words = transmute::<[f32; 4], uint32x4_t>(words);
            transmute([vshlq_n_u32::<16>(words), vandq_u32(words, vdupq_n_u32(!0 << 16))])
        }
    }

    /// Two registers that act as one of eight lanes, so that kernels have the shapes of AVX2's.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct Neon(pub [float32x4_t; 2]);

    impl Vector<f32> for Neon {
        #[inline(always)]
        unsafe fn splat(x: f32) -> Self {
            // SAFETY: every 64-bit ARM processor has NEON.
            Self([unsafe { vdupq_n_f32(x) }; 2])
        }

        #[inline(always)]
        unsafe fn plus_product(self, Self(a): Self, Self(b): Self) -> Self {
            // SAFETY: every 64-bit ARM processor has NEON, and the assembly is only a comment.
            unsafe {
                let mut low = vfmaq_f32(self.0[0], a[0], b[0]);
                let mut high = vfmaq_f32(self.0[1], a[1], b[1]);
                // This keeps the multiply-adds in order. The compiler would otherwise overlap the
                // steps of a tile, and run out of registers.
                std::arch::asm!(
                    "/* {:v} {:v} */",
                    inout(vreg) low,
                    inout(vreg) high,
                    options(nomem, nostack, preserves_flags),
                );
                Self([low, high])
            }
        }

        #[inline(always)]
        unsafe fn plus(self, Self(other): Self) -> Self {
            // SAFETY: every 64-bit ARM processor has NEON.
            Self(unsafe { [vaddq_f32(self.0[0], other[0]), vaddq_f32(self.0[1], other[1])] })
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::*;

    use super::{Square, Vector, cast};

    #[inline(always)]
    pub(super) fn transpose(square: Square) -> Square {
        let [mut a, mut b, mut c, mut d] = cast::<_, [__m128; 4]>(square);
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        cast([a, b, c, d])
    }

    #[inline(always)]
    pub(super) fn split_pairs(words: [f32; 4]) -> [[f32; 4]; 2] {
        let words = cast(words);
        // SAFETY: every x86-64 processor has SSE2.
        cast(unsafe { [_mm_slli_epi32(words, 16), _mm_and_si128(words, _mm_set1_epi32(-1 << 16))] })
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
    vector!(Avx512(__m512), _mm512_set1_ps, _mm512_add_ps, |sum, a, b| {
        in_order(_mm512_fmadd_ps(a, b, sum))
    });
    vector!(Dot(__m512), _mm512_set1_ps, _mm512_add_ps, |sum, a, b| {
        let pairs = std::mem::transmute::<__m512, __m512bh>;
        in_order(_mm512_dpbf16_ps(sum, pairs(a), pairs(b)))
    });

    /// Keeps the multiply-adds in the order of the source. The compiler would otherwise load all of a
    /// turn's operands first, and run out of registers.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn in_order(mut sum: __m512) -> __m512 {
        // SAFETY: the assembly is only a comment.
        unsafe {
            std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags));
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shuffles_agree_with_the_portable_ones() {
        let square: Square = cast(std::array::from_fn::<_, 32, _>(|i| bf16::from(i as i8 - 16)));
        assert_eq!(transpose(square), portable::transpose(square));
        assert_eq!(square.map(split_pairs), square.map(portable::split_pairs));
    }
}
