//! The two 8-bit formats, and the arithmetic of tensor cores on them.
//!
//! The rule is that of `tensor_core.rs`, with two changes. Each term is cut to 13 fraction bits
//! below the block's largest exponent, and the sum is cut to 13 fraction bits too.

use std::sync::LazyLock;

use crate::format::{Rounding, canonical, power_of_two};

const FRACTION_BITS: i32 = 13;
/// Stands for the exponent of zero.
const NONE: i32 = -1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8 {
    E4m3,
    E5m2,
}

impl Fp8 {
    pub fn named(name: &str) -> Option<Fp8> {
        match name {
            "e4m3" => Some(Fp8::E4m3),
            "e5m2" => Some(Fp8::E5m2),
            _ => None,
        }
    }

    /// The number of fraction bits, the exponent of the least normal value, and the code of the
    /// greatest finite one.
    const fn shape(self) -> (i32, i32, u8) {
        match self {
            Fp8::E4m3 => (3, -6, 0x7e),
            Fp8::E5m2 => (2, -14, 0x7b),
        }
    }

    /// The value of each code, with its exponent. Subnormals count at the least exponent.
    pub fn table(self) -> &'static [(f32, i32); 256] {
        static TABLES: LazyLock<[[(f32, i32); 256]; 2]> = LazyLock::new(|| {
            [Fp8::E4m3, Fp8::E5m2].map(|format| std::array::from_fn(|x| format.decode(x as u8)))
        });
        &TABLES[self as usize]
    }

    fn decode(self, code: u8) -> (f32, i32) {
        let (fraction, least, greatest) = self.shape();
        let magnitude = code & 0x7f;
        let binades = (i32::from(magnitude >> fraction) - 1).max(0);
        let steps = i32::from(magnitude) - (binades << fraction);
        let value = match magnitude {
            0x7c if self == Fp8::E5m2 => f32::INFINITY,
            _ if magnitude > greatest => f32::NAN,
            _ => (f64::from(steps) * power_of_two(least + binades - fraction)) as f32,
        };
        let exponent = if magnitude == 0 { NONE } else { least + binades };
        (if code > 0x7f { -value } else { value }, exponent)
    }

    /// Rounds as `cvt.rn.satfinite` does, which clamps even an infinity.
    pub fn encode(self, x: f32) -> u8 {
        if x.is_nan() {
            return 0x7f;
        }
        let (fraction, least, greatest) = self.shape();
        let magnitude = f64::from(x.abs().min(1e6));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(least);
        let steps = Rounding::Nearest.to_integer(magnitude * power_of_two(fraction - exponent));
        let code = ((exponent - least) << fraction) + steps as i32;
        code.min(greatest.into()) as u8 | u8::from(x.is_sign_negative()) << 7
    }
}

/// The codes of `N` rows or columns, 32 deep, decoded by depth.
pub struct Operand<const N: usize> {
    values: [[f32; N]; 32],
    exponents: [[i32; N]; 32],
}

impl<const N: usize> Operand<N> {
    /// Takes the code at each row or column and depth.
    #[inline(always)]
    pub fn new(format: Fp8, code: impl Fn(usize, usize) -> u8) -> Self {
        let table = format.table();
        let mut operand = Self { values: [[0.0; N]; 32], exponents: [[0; N]; 32] };
        for k in 0..32 {
            for outer in 0..N {
                (operand.values[k][outer], operand.exponents[k][outer]) =
                    table[usize::from(code(outer, k))];
            }
        }
        operand
    }
}

/// Adds A·B to C, which is given by columns, in blocks of `block` products that chain in order.
#[inline(always)]
pub fn accumulate(a: &Operand<16>, b: &Operand<8>, c: &mut [[f32; 16]; 8], block: usize) {
    let power = |exponent: i32| f32::from_bits(((exponent + 127) as u32) << 23);
    for (j, c) in c.iter_mut().enumerate() {
        for first in (0..32).step_by(block) {
            // The floor keeps the scale in range, and lies below the exponent of any product.
            let mut largest = c.map(|c| ((c.to_bits() >> 23 & 0xff) as i32 - 127).max(-113));
            let mut plain = *c;
            for k in first..first + block {
                for i in 0..16 {
                    largest[i] = largest[i].max(a.exponents[k][i] + b.exponents[k][j]);
                    plain[i] += a.values[k][i] * b.values[k][j];
                }
            }
            let scale = largest.map(|exponent| power(FRACTION_BITS - exponent));
            // The cut terms are whole numbers whose sum stays below 2^21, so it is exact.
            let mut sum: [f32; 16] = std::array::from_fn(|i| (c[i] * scale[i]).trunc() + 0.0);
            for k in first..first + block {
                for i in 0..16 {
                    sum[i] += (a.values[k][i] * b.values[k][j] * scale[i]).trunc();
                }
            }
            for i in 0..16 {
                let cut = f32::from_bits(sum[i].to_bits() & !0 << (23 - FRACTION_BITS));
                c[i] = if plain[i].is_finite() { cut / scale[i] } else { canonical(plain[i]) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e5m2_is_the_upper_byte_of_f16_and_e4m3_has_its_published_ends() {
        for (code, &(value, _)) in Fp8::E5m2.table().iter().enumerate() {
            let expected = half::f16::from_bits((code as u16) << 8).to_f32();
            assert_eq!(canonical(value).to_bits(), canonical(expected).to_bits());
        }
        let e4m3 = |code: usize| Fp8::E4m3.table()[code].0;
        assert_eq!([1, 8, 0x38, 0xfe].map(e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, -448.0]);
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }

    #[test]
    fn encoding_takes_the_nearest_code_and_the_even_one_on_a_tie() {
        for format in [Fp8::E4m3, Fp8::E5m2] {
            let greatest = format.shape().2;
            for code in 0..greatest {
                let [low, high] = [code, code + 1].map(|x| format.table()[usize::from(x)].0);
                let middle = (low + high) / 2.0;
                let tried = [low, -low, middle.next_down(), middle, middle.next_up()];
                let expected = [code, code | 0x80, code, code.next_multiple_of(2), code + 1];
                assert_eq!(tried.map(|x| format.encode(x)), expected);
            }
            let outside = [1e5, f32::NEG_INFINITY, f32::NAN].map(|x| format.encode(x));
            assert_eq!(outside, [greatest, greatest | 0x80, 0x7f]);
        }
    }
}
