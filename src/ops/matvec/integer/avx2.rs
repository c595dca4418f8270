//! The integer kernel in AVX2. Each half of a register holds one quarter of a group.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::portable::{GROUP, Input, Line, add_group};
use crate::device::simd::prefetch;
use crate::ops::matvec::tasks::PREFETCH_BYTES;

/// The numbers of rows and of outputs in a [`tile`].
pub const TILE: [usize; 2] = [4, 16];

/// One group of the weights of a tile's outputs, unpacked. Each register is for eight outputs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PanelGroup {
    /// Each word holds the codes that belong to two neighboring integers of the input.
    pairs: [[__m256i; 2]; GROUP / 2],
    scales: [__m256; 2],
}

/// Unpacks the quarters of two groups. `bytes` gives the 16 bytes of each from an offset on.
#[inline]
#[target_feature(enable = "avx2")]
fn quarters<const BITS: usize>(bytes: impl Fn(usize) -> __m256i) -> [__m256i; 4] {
    let first = bytes(0);
    if BITS == 8 {
        let second = bytes(16);
        let low = |x| _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(x));
        let high = |x| _mm256_srai_epi16::<8>(x);
        return [low(first), high(first), low(second), high(second)];
    }
    let top = |x| _mm256_srai_epi16::<12>(x);
    [
        top(_mm256_slli_epi16::<12>(first)),
        top(_mm256_slli_epi16::<4>(first)),
        top(_mm256_slli_epi16::<8>(first)),
        top(first),
    ]
}

/// Transposes a square of 4 × 4 words in each half of the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
    let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
    [
        _mm256_unpacklo_epi64(low[0], low[1]),
        _mm256_unpackhi_epi64(low[0], low[1]),
        _mm256_unpacklo_epi64(high[0], high[1]),
        _mm256_unpackhi_epi64(high[0], high[1]),
    ]
}

/// Sums the four words in each half of each register. The sums of register j go to word j.
#[inline]
#[target_feature(enable = "avx2")]
fn totals([a, b, c, d]: [__m256i; 4]) -> __m256i {
    let fold = |a, b| _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let first = fold(a, b);
    let second = fold(c, d);
    _mm256_add_epi32(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second))
}

/// Multiplies `x` by each line, two groups at a time.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn dots<const BITS: usize>(x: Input, lines: &[Line; 4]) -> [f32; 4] {
    let groups = x.groups.len();
    let bytes = 4 * BITS;
    assert!(lines.iter().all(|x| x.codes.len() == groups * bytes && x.scales.len() == groups));
    let by_group = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    let mut sums = _mm_setzero_ps();
    let pairs = x.groups.as_chunks::<2>().0.iter().zip(x.scales.as_chunks::<2>().0);
    for (pair, ([first, second], x_scales)) in pairs.enumerate() {
        let mut dots = [_mm256_setzero_si256(); 4];
        let mut scales = [0u32; 4];
        for (j, line) in lines.iter().enumerate() {
            // SAFETY: the line has both groups and their scales, as was checked above.
            let codes = unsafe {
                let at = line.codes.as_ptr().add(2 * pair * bytes);
                prefetch(at.wrapping_add(PREFETCH_BYTES));
                scales[j] = line.scales.as_ptr().add(2 * pair).cast::<u32>().read_unaligned();
                quarters::<BITS>(|i| {
                    _mm256_loadu2_m128i(at.add(bytes + i).cast(), at.add(i).cast())
                })
            };
            for (i, codes) in codes.into_iter().enumerate() {
                let integers = _mm256_setr_m128i(cast(first[i]), cast(second[i]));
                dots[j] = _mm256_add_epi32(dots[j], _mm256_madd_epi16(codes, integers));
            }
        }
        let scales = _mm256_cvtph_ps(_mm_shuffle_epi8(cast(scales), by_group));
        let terms: [__m128; 2] = cast(_mm256_mul_ps(_mm256_cvtepi32_ps(totals(dots)), scales));
        sums = _mm_fmadd_ps(terms[0], _mm_set1_ps(x_scales[0]), sums);
        sums = _mm_fmadd_ps(terms[1], _mm_set1_ps(x_scales[1]), sums);
    }
    let mut sums: [f32; 4] = cast(sums);
    if groups % 2 == 1 {
        for (sum, &line) in sums.iter_mut().zip(lines) {
            *sum = add_group::<BITS>(*sum, x, line, groups - 1);
        }
    }
    sums
}

/// Unpacks the lines of a tile's outputs.
#[target_feature(enable = "avx2,f16c")]
pub fn unpack<const BITS: usize>(lines: &[Line; TILE[1]], panel: &mut [PanelGroup]) {
    for (group, into) in panel.iter_mut().enumerate() {
        for (side, lines) in lines.as_chunks::<8>().0.iter().enumerate() {
            let load = |j: usize, offset: usize| -> __m128i {
                bytemuck::pod_read_unaligned(&lines[j].codes[group * 4 * BITS + offset..][..16])
            };
            let words = |at| {
                let both = |j| _mm256_setr_m128i(load(j, at), load(j + 4, at));
                transpose([both(0), both(1), both(2), both(3)])
            };
            // In 4 bits, the last 16 bytes of a group are also its first.
            for (word, (first, last)) in words(0).into_iter().zip(words(4 * BITS - 16)).enumerate()
            {
                let quarters = quarters::<BITS>(|offset| if offset == 0 { first } else { last });
                for (quarter, pairs) in quarters.into_iter().enumerate() {
                    into.pairs[4 * quarter + word][side] = pairs;
                }
            }
            let mut scales = [0; 8];
            for (scale, line) in scales.iter_mut().zip(lines) {
                *scale = line.scales[group].to_bits();
            }
            into.scales[side] = _mm256_cvtph_ps(cast(scales));
        }
    }
}

/// Multiplies each row of the input by each output of the panel.
#[target_feature(enable = "avx2,fma")]
pub fn tile(rows: &[Input; TILE[0]], panel: &[PanelGroup]) -> [[f32; TILE[1]]; TILE[0]] {
    assert!(rows.iter().all(|x| x.groups.len() == panel.len() && x.scales.len() == panel.len()));
    let mut sums = [[_mm256_setzero_ps(); 2]; TILE[0]];
    for (group, weights) in panel.iter().enumerate() {
        let mut dots = [[_mm256_setzero_si256(); 2]; TILE[0]];
        for (pair, codes) in weights.pairs.iter().enumerate() {
            for (x, dots) in rows.iter().zip(&mut dots) {
                // SAFETY: the row has this group, which is 16 pairs long.
                let both = unsafe {
                    x.groups.as_ptr().add(group).cast::<i32>().add(pair).read_unaligned()
                };
                let both = _mm256_set1_epi32(both);
                for (dot, &codes) in dots.iter_mut().zip(codes) {
                    *dot = _mm256_add_epi32(*dot, _mm256_madd_epi16(codes, both));
                }
            }
        }
        for ((x, dots), sums) in rows.iter().zip(dots).zip(&mut sums) {
            let x_scale = _mm256_set1_ps(x.scales[group]);
            for ((sum, dot), scales) in sums.iter_mut().zip(dots).zip(weights.scales) {
                *sum =
                    _mm256_fmadd_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(dot), scales), x_scale, *sum);
            }
        }
    }
    cast(sums)
}
