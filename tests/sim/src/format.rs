//! Floating-point formats. An `f64` holds any value of each, so results are worked out in it and
//! then rounded once.

use half::{bf16, f16};

use crate::ptx::Type;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    Nearest,
    /// To nearest, with ties away from zero.
    Away,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Rounding> {
        Some(match name {
            "rn" => Rounding::Nearest,
            "rna" => Rounding::Away,
            "rz" => Rounding::Zero,
            "rm" => Rounding::Down,
            "rp" => Rounding::Up,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Rounding::Nearest => x.round_ties_even(),
            Rounding::Away => x.round(),
            Rounding::Zero => x.trunc(),
            Rounding::Down => x.floor(),
            Rounding::Up => x.ceil(),
        }
    }

    /// `a + b`, with the last bit set if it is inexact. Rounding that to a narrower format gives
    /// what rounding the exact sum would.
    #[inline(always)]
    pub fn sum(self, a: f64, b: f64) -> f64 {
        // Only when rounding down do opposites cancel to -0.
        let sum = if self == Rounding::Down { -(-a - b) } else { a + b };
        let error = (a - (sum - (sum - a))) + (b - (sum - a));
        let inexact = u64::from(error.abs() > 0.0);
        let overshot = u64::from((error < 0.0) != (sum < 0.0)) & inexact;
        f64::from_bits(sum.to_bits().wrapping_sub(overshot) | inexact)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    Tf32,
    F32,
    F64,
}

#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The GPU's only NaN of 32 bits.
#[inline(always)]
pub fn canonical(x: f32) -> f32 {
    if x.is_nan() { f32::from_bits(0x7fff_ffff) } else { x }
}

/// Unlike `half`'s conversion, this one vectorises.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits >> 15) << 31, u32::from(bits & 0x7fff));
    let widened = match magnitude {
        0x7c00.. => magnitude << 13 | 0x7f80_0000,
        0x0400.. => (magnitude << 13) + ((127 - 15) << 23),
        _ => (magnitude as i32 as f32 / (1 << 24) as f32).to_bits(),
    };
    f32::from_bits(sign | widened)
}

impl Format {
    /// The format of a type, or of each half of a pair.
    pub fn of(ty: Type) -> Option<Format> {
        Some(match ty {
            Type::F16 | Type::F16x2 => Format::F16,
            Type::Bf16 | Type::Bf16x2 => Format::Bf16,
            Type::Tf32 => Format::Tf32,
            Type::F32 => Format::F32,
            Type::F64 => Format::F64,
            _ => return None,
        })
    }

    /// The number of fraction bits, and the exponent of the least normal value.
    #[inline(always)]
    const fn shape(self) -> (i32, i32) {
        match self {
            Format::F16 => (10, -14),
            Format::Bf16 => (7, -126),
            Format::Tf32 => (10, -126),
            Format::F32 => (23, -126),
            Format::F64 => (52, -1022),
        }
    }

    #[inline(always)]
    pub const fn least_exponent(self) -> i32 {
        self.shape().1
    }

    /// Subnormals count at the least exponent.
    #[inline(always)]
    pub fn exponent(self, x: f64) -> i32 {
        ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(self.least_exponent())
    }

    #[inline(always)]
    pub fn flush(self, x: f64) -> f64 {
        if x.abs() < power_of_two(self.least_exponent()) { 0f64.copysign(x) } else { x }
    }

    #[inline(always)]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Format::F16 => widen_f16(bits as u16).into(),
            Format::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Format::Tf32 => f32::from_bits(bits as u32 & !0x1fff).into(),
            Format::F32 => f32::from_bits(bits as u32).into(),
            Format::F64 => f64::from_bits(bits),
        }
    }

    /// The bits of a value that the format holds exactly.
    #[inline(always)]
    pub fn encode(self, x: f64) -> u64 {
        match self {
            Format::F16 | Format::Bf16 if x.is_nan() => 0x7fff,
            Format::F16 => f16::from_f32_const(x as f32).to_bits().into(),
            Format::Bf16 => bf16::from_f32_const(x as f32).to_bits().into(),
            Format::Tf32 | Format::F32 => canonical(x as f32).to_bits().into(),
            Format::F64 => x.to_bits(),
        }
    }

    #[inline(always)]
    pub fn round(self, x: f64, rounding: Rounding) -> f64 {
        if self == Format::F64 {
            return x;
        }
        let (fraction, least) = self.shape();
        let unit = self.exponent(x) - fraction;
        let rounded = rounding.to_integer(x * power_of_two(-unit)) * power_of_two(unit);
        let largest = (2.0 - power_of_two(-fraction)) * power_of_two(1 - least);
        if rounded.abs() > largest && x.is_finite() {
            let away = rounding.to_integer(0.75f64.copysign(x)) != 0.0;
            if away { f64::INFINITY } else { largest }.copysign(x)
        } else {
            rounded
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            let expected = canonical(f16::from_bits(bits).to_f32());
            assert_eq!(canonical(widen_f16(bits)).to_bits(), expected.to_bits());
        }
    }

    #[test]
    fn rounding_agrees_with_the_host_and_brackets_the_value() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let x = (random.f64() - 0.5) * power_of_two(random.i32(-160..140));
            let round = |rounding| Format::F32.round(x, rounding) as f32;
            assert_eq!(round(Rounding::Nearest).to_bits(), (x as f32).to_bits());
            let (down, up) = (round(Rounding::Down), round(Rounding::Up));
            assert!(f64::from(down) <= x && x <= f64::from(up) && up <= down.next_up(), "{x:e}");
            assert_eq!(round(Rounding::Zero), if x < 0.0 { up } else { down });
            let x = x as f32;
            assert_eq!(Format::F16.round(x.into(), Rounding::Nearest), f16::from_f32(x).to_f64());
            assert_eq!(Format::Bf16.round(x.into(), Rounding::Nearest), bf16::from_f32(x).to_f64());
        }
    }

    #[test]
    fn a_sum_remembers_what_it_lost() {
        let add = |rounding: Rounding, a, b| Format::F32.round(rounding.sum(a, b), rounding) as f32;
        assert_eq!(add(Rounding::Up, 1.0, 1e-30), 1f32.next_up());
        assert_eq!(add(Rounding::Zero, -1.0, 1e-30), (-1f32).next_up());
        assert_eq!(add(Rounding::Nearest, 1.0 + power_of_two(-24), 1e-30), 1f32.next_up());
        assert_eq!(add(Rounding::Down, 1.0, -1.0).to_bits(), (-0f32).to_bits());
    }
}
