//! Reads a weight's stored values straight into registers, at each SIMD level.

use half::{bf16, f16};

use super::Packed;
use crate::device::math::{Number, Real};
use crate::ops::matmul::vector::Vector;

// These constants say how values are stored. `PLAIN` values have the type in which they are
// computed.
pub(super) const PLAIN: u8 = 0;
pub(super) const BF16: u8 = 1;
pub(super) const F16: u8 = 2;
pub(super) const CODES_8: u8 = 3;
pub(super) const CODES_4: u8 = 4;

const HALF: usize = Packed::GROUP / 2;

/// A SIMD register that can load a weight's values from each kind of storage.
pub(super) trait Lanes<C: Real>: Vector<C> {
    const LANES: usize = size_of::<Self>() / size_of::<C>();

    /// Runs `body` with this register's instructions, which the processor must have. All that it
    /// calls must be `#[inline(always)]`.
    unsafe fn enabled(body: impl FnOnce());

    /// Loads one register of values, from the index `first` on, out of the whole group at `group`.
    /// No scale is applied.
    unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self;

    /// Loads values as [`read`](Self::read) does, and multiplies them by `scale` if they are
    /// packed.
    #[inline(always)]
    unsafe fn scaled<const STORED: u8>(group: *const u8, first: usize, scale: *const C) -> Self {
        // SAFETY: the caller promises the instructions, a whole group and its scale.
        unsafe {
            match STORED {
                CODES_4 => Self::scaled_4(group, first, *scale),
                CODES_8 => Self::read::<CODES_8>(group, first).times(*scale),
                _ => Self::read::<STORED>(group, first),
            }
        }
    }

    #[inline(always)]
    unsafe fn scaled_4(group: *const u8, first: usize, scale: C) -> Self {
        // SAFETY: the caller promises the instructions and a whole group.
        unsafe { Self::read::<CODES_4>(group, first).times(scale) }
    }

    #[inline(always)]
    unsafe fn times(self, scale: C) -> Self {
        // SAFETY: the caller promises the instructions.
        unsafe { Self::splat(C::zero()).plus_product(self, Self::splat(scale)) }
    }

    /// The sum of the lanes.
    #[inline(always)]
    unsafe fn total(self) -> C {
        // SAFETY: a register has the layout of an array of its lanes.
        let lanes = unsafe { std::slice::from_raw_parts((&raw const self).cast(), Self::LANES) };
        lanes.iter().fold(C::zero(), |sum, &x: &C| sum + x)
    }
}

impl<C: Real> Lanes<C> for [C; 4] {
    unsafe fn enabled(body: impl FnOnce()) {
        body()
    }

    #[inline(always)]
    unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self {
        // SAFETY: the caller promises a whole group, and `first` is a multiple of the lanes.
        unsafe {
            let halves = group.cast::<[u16; 4]>();
            let bytes = group.cast::<[i8; 4]>();
            let up = if first < HALF { 4 } else { 0 };
            match STORED {
                PLAIN => *group.cast::<Self>().add(first / 4),
                BF16 => {
                    (*halves.add(first / 4)).map(|x| Number::of(bf16::from_bits(x).to_f32_const()))
                }
                F16 => {
                    (*halves.add(first / 4)).map(|x| Number::of(f16::from_bits(x).to_f32_const()))
                }
                CODES_8 => (*bytes.add(first / 4)).map(Number::of),
                _ => (*bytes.add(first % HALF / 4)).map(|x| Number::of(x << up >> 4)),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::ops::matmul::vector::x86::{Avx2, Avx512};

    macro_rules! lanes {
        (
            $name:ident, $features:literal, |$sums:ident| $total:expr,
            floats: $load:ident, $from_bits:ident, $from_i32:ident, $from_f16:ident,
            integers: $load_i8:ident, $from_i8:ident, $from_u16:ident, $left:ident, $right:ident
            $(, $more:item)?
        ) => {
            impl Lanes<f32> for $name {
                $($more)?

                #[target_feature(enable = $features)]
                unsafe fn enabled(body: impl FnOnce()) {
                    body()
                }

                #[inline(always)]
                unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self {
                    // SAFETY: the caller promises the instructions and a whole group.
                    unsafe {
                        let at = |byte: usize| group.add(byte);
                        Self(match STORED {
                            PLAIN => $load(at(4 * first).cast()),
                            BF16 => $from_bits($left::<16>($from_u16(unaligned(at(2 * first))))),
                            F16 => $from_f16(unaligned(at(2 * first))),
                            CODES_8 => $from_i32($from_i8($load_i8(at(first).cast()))),
                            _ => {
                                let both = $from_i8($load_i8(at(first % HALF).cast()));
                                $from_i32(if first < HALF {
                                    $right::<28>($left::<28>(both))
                                } else {
                                    $right::<4>(both)
                                })
                            }
                        })
                    }
                }

                #[inline(always)]
                unsafe fn total(self) -> f32 {
                    let $sums = self.0;
                    // SAFETY: the caller promises the instructions.
                    unsafe { $total }
                }
            }
        };
    }

    #[inline(always)]
    unsafe fn unaligned<T>(at: *const u8) -> T {
        // SAFETY: the caller promises the bytes.
        unsafe { at.cast::<T>().read_unaligned() }
    }

    lanes!(
        Avx2, "avx2,fma,f16c",
        |sums| {
            let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        },
        floats: _mm256_loadu_ps, _mm256_castsi256_ps, _mm256_cvtepi32_ps, _mm256_cvtph_ps,
        integers: _mm_loadl_epi64, _mm256_cvtepi8_epi32, _mm256_cvtepu16_epi32,
            _mm256_slli_epi32, _mm256_srai_epi32
    );
    lanes!(
        Avx512, "avx512f,avx512bw,avx512dq,avx512vl",
        |sums| _mm512_reduce_add_ps(sums),
        floats: _mm512_loadu_ps, _mm512_castsi512_ps, _mm512_cvtepi32_ps, _mm512_cvtph_ps,
        integers: _mm_loadu_si128, _mm512_cvtepi8_epi32, _mm512_cvtepu16_epi32,
            _mm512_slli_epi32, _mm512_srai_epi32,
        /// One register holds all sixteen values that a code can stand for, so a permutation looks
        /// them up.
        #[inline(always)]
        unsafe fn scaled_4(group: *const u8, first: usize, scale: f32) -> Self {
            let codes: [f32; 16] = std::array::from_fn(|i| f32::from((i as i8) << 4 >> 4));
            // SAFETY: the caller promises the instructions and a whole group.
            unsafe {
                let both = _mm512_cvtepu8_epi32(unaligned(group));
                let own = if first < HALF { both } else { _mm512_srli_epi32::<4>(both) };
                let values = Self(_mm512_loadu_ps(codes.as_ptr())).times(scale);
                Self(_mm512_permutexvar_ps(own, values.0))
            }
        }
    );
}
