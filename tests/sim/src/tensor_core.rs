//! The arithmetic of tensor cores, bit for bit.
//!
//! Products are exact, and the exponent of one is the sum of its inputs' exponents. A block of
//! products and the accumulator are aligned to the largest exponent and each cut toward zero. They
//! are summed exactly, and the sum is cut toward zero to `f32`. Blocks chain in order.

use std::ops::Range;

use crate::format::{Format, Rounding, canonical, power_of_two};

/// How a generation of tensor cores sums.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// Of each aligned term.
    fraction_bits: i32,
    steps_per_block: usize,
    /// The products in a block of an FP8 `mma`, on a card whose results were recorded.
    pub(crate) fp8_block: Option<usize>,
}

impl Rule {
    pub const A100: Rule = Rule { fraction_bits: 24, steps_per_block: 1, fp8_block: None };
    pub const ADA: Rule = Rule { fp8_block: Some(16), ..Rule::A100 };
    pub const H100: Rule = Rule { fraction_bits: 25, steps_per_block: 2, fp8_block: None };
}

/// C (16×8) += A·B. The sum has one or two steps of 8 products; with TF32, four of each are zero.
#[derive(Clone)]
pub struct Tile {
    /// By step, row and product.
    pub a: [[[f32; 8]; 16]; 2],
    /// By step, product and column.
    pub b: [[[f32; 8]; 8]; 2],
    pub c: [[f32; 8]; 16],
    format: Format,
    steps: usize,
}

impl Tile {
    #[inline(always)]
    pub fn new(format: Format, steps: usize) -> Tile {
        Tile { a: Default::default(), b: Default::default(), c: Default::default(), format, steps }
    }

    pub fn accumulate(&mut self, rule: Rule) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the host has the features.
        if crate::exec::has_avx2() && unsafe { avx2::accumulate(self, rule) } {
            return;
        }
        self.accumulate_plainly(rule);
    }

    fn blocks(&self, rule: Rule) -> impl Iterator<Item = Range<usize>> + use<> {
        let (steps, size) = (self.steps, rule.steps_per_block);
        (0..steps).step_by(size).map(move |start| start..steps.min(start + size))
    }

    fn accumulate_plainly(&mut self, rule: Rule) {
        for block in self.blocks(rule) {
            for (i, j) in (0..16).flat_map(|i| (0..8).map(move |j| (i, j))) {
                let products = block.clone().flat_map(|step| (0..8).map(move |k| (step, k))).map(
                    |(step, k)| {
                        let (a, b) = (f64::from(self.a[step][i][k]), f64::from(self.b[step][k][j]));
                        (a * b, self.format.exponent(a) + self.format.exponent(b))
                    },
                );
                let c = f64::from(self.c[i][j]);
                self.c[i][j] = sum(products.chain([(c, Format::F32.exponent(c))]), rule);
            }
        }
    }
}

/// Sums values, each given with its exponent.
fn sum(terms: impl Iterator<Item = (f64, i32)> + Clone, rule: Rule) -> f32 {
    let plain: f64 = terms.clone().map(|(value, _)| value).sum();
    if !plain.is_finite() {
        return canonical(plain as f32);
    }
    let largest =
        terms.clone().filter(|&(value, _)| value != 0.0).map(|(_, exponent)| exponent).max();
    let unit = power_of_two(largest.unwrap_or(0) - rule.fraction_bits);
    let exact = terms.map(|(value, _)| (value / unit) as i64).sum::<i64>() as f64 * unit;
    // Though it is cut toward zero, a sum past the range becomes infinite.
    if exact.abs() >= power_of_two(128) {
        exact as f32
    } else {
        Format::F32.round(exact, Rounding::Zero) as f32
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Format, Rule, Tile};

    /// Inputs within 2^±50 and accumulators below 2^100 keep every step here exact and normal.
    const RANGE: i32 = 50;
    /// Stands for the exponent of zero.
    const NONE: i32 = -1000;

    #[target_feature(enable = "avx2")]
    fn exponents(values: [f32; 8], format: Format) -> __m256i {
        let magnitude = _mm256_slli_epi32::<1>(cast(values));
        let exponent = _mm256_sub_epi32(_mm256_srli_epi32::<24>(magnitude), _mm256_set1_epi32(127));
        let exponent = _mm256_max_epi32(exponent, _mm256_set1_epi32(format.least_exponent()));
        let zero = _mm256_cmpeq_epi32(magnitude, _mm256_setzero_si256());
        _mm256_blendv_epi8(exponent, _mm256_set1_epi32(NONE), zero)
    }

    #[target_feature(enable = "avx2")]
    fn power_of_two(exponent: __m256i) -> __m256 {
        cast(_mm256_slli_epi32::<23>(_mm256_add_epi32(exponent, _mm256_set1_epi32(127))))
    }

    /// `a + b`, which may overflow 32 bits, cut toward zero to `f32`.
    #[target_feature(enable = "avx2")]
    fn cut_sum(a: __m256i, b: __m256i) -> __m256 {
        let half = |a, b| {
            let sum = _mm256_add_pd(_mm256_cvtepi32_pd(a), _mm256_cvtepi32_pd(b));
            _mm256_cvtpd_ps(_mm256_and_pd(sum, cast(_mm256_set1_epi64x(-1 << 29))))
        };
        let ([a0, a1], [b0, b1]) = (cast::<_, [__m128i; 2]>(a), cast::<_, [__m128i; 2]>(b));
        _mm256_set_m128(half(a1, b1), half(a0, b0))
    }

    /// The rule, for a row of C at a time. Does nothing and returns false if a value is out of range.
    #[target_feature(enable = "avx2")]
    pub fn accumulate(tile: &mut Tile, rule: Rule) -> bool {
        let mut outside = _mm256_setzero_si256();
        let mut checked = |values, format, range| {
            let exponent = exponents(values, format);
            let far = _mm256_cmpgt_epi32(_mm256_abs_epi32(exponent), _mm256_set1_epi32(range));
            let zero = _mm256_cmpeq_epi32(exponent, _mm256_set1_epi32(NONE));
            outside = _mm256_or_si256(outside, _mm256_andnot_si256(zero, far));
            cast::<_, [i32; 8]>(exponent)
        };
        let (mut a_exponents, mut b_exponents) = ([[[0; 8]; 16]; 2], [[[0; 8]; 8]; 2]);
        for step in 0..tile.steps {
            for (exponents, &row) in a_exponents[step].iter_mut().zip(&tile.a[step]) {
                *exponents = checked(row, tile.format, RANGE);
            }
            for (exponents, &row) in b_exponents[step].iter_mut().zip(&tile.b[step]) {
                *exponents = checked(row, tile.format, RANGE);
            }
        }
        for &row in &tile.c {
            checked(row, Format::F32, 2 * RANGE);
        }
        if _mm256_movemask_epi8(outside) != 0 {
            return false;
        }

        for block in tile.blocks(rule) {
            for (i, c) in tile.c.iter_mut().enumerate() {
                let mut largest =
                    _mm256_max_epi32(exponents(*c, Format::F32), _mm256_set1_epi32(-2 * RANGE));
                for step in block.clone() {
                    for (&a, &b) in a_exponents[step][i].iter().zip(&b_exponents[step]) {
                        largest = _mm256_max_epi32(
                            largest,
                            _mm256_add_epi32(_mm256_set1_epi32(a), cast(b)),
                        );
                    }
                }
                let unit = _mm256_sub_epi32(largest, _mm256_set1_epi32(rule.fraction_bits));
                let scale = power_of_two(_mm256_sub_epi32(_mm256_setzero_si256(), unit));
                let cut = |term| _mm256_cvttps_epi32(_mm256_mul_ps(term, scale));
                let mut products = _mm256_setzero_si256();
                for step in block.clone() {
                    for (&a, &b) in tile.a[step][i].iter().zip(&tile.b[step]) {
                        products = _mm256_add_epi32(
                            products,
                            cut(_mm256_mul_ps(_mm256_set1_ps(a), cast(b))),
                        );
                    }
                }
                *c = cast(_mm256_mul_ps(cut_sum(products, cut(cast(*c))), power_of_two(unit)));
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vectorised_rule_gives_the_bits_of_the_plain_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..3000 {
            let format = [Format::F16, Format::Bf16, Format::Tf32][round % 3];
            let rule = if random.bool() { Rule::A100 } else { Rule::H100 };
            let mut tile = Tile::new(format, random.usize(1..=2));
            let (centre, spread) = (random.i32(-52..52), random.i32(0..12));
            let mut fill = |values: &mut [[f32; 8]], format: Format, centre: i32| {
                for value in values.as_flattened_mut() {
                    let x = (random.f64() - 0.5) * power_of_two(centre + random.i32(0..=spread));
                    *value = if random.u8(..5) == 0 {
                        0.0
                    } else {
                        format.round(x, Rounding::Zero) as f32
                    };
                }
            };
            fill(tile.a.as_flattened_mut(), format, centre);
            fill(tile.b.as_flattened_mut(), format, centre);
            fill(&mut tile.c, Format::F32, 2 * centre);
            let mut plain = tile.clone();
            plain.accumulate_plainly(rule);
            tile.accumulate(rule);
            assert_eq!(
                tile.c.map(|row| row.map(f32::to_bits)),
                plain.c.map(|row| row.map(f32::to_bits))
            );
        }
    }

    #[test]
    fn the_largest_terms_do_not_overflow_the_sum() {
        let most = 2.0 - 1.0 / 1024.0;
        let mut tile = Tile {
            a: [[[most; 8]; 16]; 2],
            b: [[[most; 8]; 8]; 2],
            c: [[most; 8]; 16],
            format: Format::F16,
            steps: 2,
        };
        tile.accumulate(Rule::H100);
        assert_eq!(tile.c[0][0], 16.0 * most * most + most);
    }
}
