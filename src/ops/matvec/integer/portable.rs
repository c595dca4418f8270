//! The arithmetic of the integer kernel, in plain code. The other levels give the same bits.

use std::hint::black_box;

use half::f16;

use crate::ops::Packed;

pub const GROUP: usize = Packed::GROUP;

/// The integers of a group, in four quarters: the values 0, 2, … 14, then 1, 3, … 15, then 16, 18,
/// … 30, then 17, 19, … 31. Shifts alone unpack a weight's codes into that order.
pub type Quarters = [[i16; 8]; 4];

/// A row of the input, rounded to integers with a scale for each group.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub groups: &'a [Quarters],
    pub scales: &'a [f32],
}

/// The weights of one output.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [f16],
}

/// Rounds a group of BF16 or FP16 values to integers, and returns their scale. That is the power of
/// two that brings the largest magnitude to between 2¹⁴ and 2¹⁵, or NaN if a value is not finite.
#[inline(always)]
pub fn round(values: &[f32; GROUP], into: &mut Quarters) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let mut largest = 0;
    for x in values {
        largest = largest.max(x.abs().to_bits());
    }
    // This is the biased exponent of the scale, which stays a normal number.
    let exponent = (largest >> 23).max(15) - 14;
    let inverse = f32::from_bits((254 - exponent) << 23);
    let mut integers = [0; GROUP];
    for (integer, x) in integers.iter_mut().zip(values) {
        *integer = (x * inverse + ROUNDER).to_bits() as i16;
    }
    // The integers are hidden from the compiler, which would otherwise gather the floats one by one.
    let halves = black_box(&integers).as_chunks::<16>().0;
    for (half, [even, odd]) in halves.iter().zip(into.as_chunks_mut().0) {
        *even = std::array::from_fn(|i| half[2 * i]);
        *odd = std::array::from_fn(|i| half[2 * i + 1]);
    }
    if largest < f32::INFINITY.to_bits() { f32::from_bits(exponent << 23) } else { f32::NAN }
}

/// Adds one group's share of the product of `x` and `line` to `sum`.
#[inline(always)]
pub fn add_group<const BITS: usize>(sum: f32, x: Input, line: Line, group: usize) -> f32 {
    let bytes = &line.codes[group * 4 * BITS..][..4 * BITS];
    let words = |at: usize| bytemuck::pod_read_unaligned::<[i16; 8]>(&bytes[at..at + 16]);
    let field = |at, lowest: usize| {
        words(at).map(|x| i16::from_le(x) << (16 - BITS - lowest) >> (16 - BITS))
    };
    let codes: Quarters = match BITS {
        8 => [field(0, 0), field(0, 8), field(16, 0), field(16, 8)],
        _ => [field(0, 0), field(0, 8), field(0, 4), field(0, 12)],
    };
    // The codes are hidden from the compiler, which then makes one loop of multiply-adds.
    let pairs = black_box(&codes).as_flattened().iter().zip(x.groups[group].as_flattened());
    let dot: i32 = pairs.map(|(&code, &integer)| i32::from(code) * i32::from(integer)).sum();
    (dot as f32 * line.scales[group].to_f32_const()).mul_add(x.scales[group], sum)
}

/// Multiplies `x` by each line.
pub fn dots<const BITS: usize>(x: Input, lines: &[Line; 4]) -> [f32; 4] {
    let groups = 0..x.groups.len();
    lines.map(|line| groups.clone().fold(0.0, |sum, group| add_group::<BITS>(sum, x, line, group)))
}
