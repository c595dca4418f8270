//! The tile of each SIMD level: its shape, and the checked calls of its microkernel.

use std::any::Any;

use super::microkernel::{self, Gathered, OperandA, OperandB, Output, Product};
#[cfg(target_arch = "aarch64")]
use super::vector::arm;
#[cfg(target_arch = "x86_64")]
use super::vector::x86;
use crate::DType;
use crate::device::math::Real;
use crate::device::simd;

/// The number of rows of every tile divides this.
pub(crate) const ROWS: usize = 24;
/// The number of columns of every tile divides this.
pub(crate) const COLUMNS: usize = 32;

/// A microkernel, with the shape of its tile.
#[derive(Clone, Copy)]
pub(crate) struct Tile<C> {
    pub rows: usize,
    pub columns: usize,
    /// Whether each word of the operands is two BF16 numbers.
    pub pairs: bool,
    multiply: unsafe fn(Product<C>),
    add_gathered: unsafe fn(Gathered<C>, &[C], &mut [C]),
    spin: unsafe fn(usize) -> usize,
}

/// Makes a [`Tile`] of `$rows` rows by two vectors, compiled for the given target features.
macro_rules! tile {
    ($number:ty, $vector:ty, $rows:literal, $pairs:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(product: Product<$number>) {
            // SAFETY: the caller promises the matrices and the instructions.
            unsafe { microkernel::multiply::<$number, $vector, $rows>(product) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn add_gathered(a: Gathered<$number>, b: &[$number], c: &mut [$number]) {
            // SAFETY: the caller promises the matrices and the instructions.
            unsafe { microkernel::add_gathered::<$number, $vector, $rows>(a, b, c) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn spin(turns: usize) -> usize {
            // SAFETY: the caller promises the instructions.
            unsafe { microkernel::spin::<$number, $vector>(turns) }
        }
        let columns = microkernel::width::<$number, $vector>();
        Tile { rows: $rows, columns, pairs: $pairs, multiply, add_gathered, spin }
    }};
}

impl<C: Real> Tile<C> {
    /// Returns the tile of the SIMD level in use, for operands that are stored in `dtype`.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn for_factors(dtype: DType) -> Self {
        let for_f32: Tile<f32> = match simd::level() {
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx2 => tile!(f32, x86::Avx2, 6, false, "avx2,fma"),
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx512 if dtype == DType::BF16 && simd::uses_bf16_dot() => {
                tile!(f32, x86::Dot, 8, true, "avx512f,avx512bf16")
            }
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx512 => tile!(f32, x86::Avx512, 8, false, "avx512f"),
            // The sums take 24 of the 32 registers, and a row of B takes four.
            #[cfg(target_arch = "aarch64")]
            simd::Level::Neon => tile!(f32, arm::Neon, 6, false),
            _ => tile!(f32, [f32; 4], 4, false),
        };
        // F64 is for checking, not for speed. It takes AVX-512's shape, so that packing for that
        // shape is tested on every processor.
        let for_f64: Tile<f64> = tile!(f64, [f64; 16], 8, false);
        let both: [&dyn Any; 2] = [&for_f32, &for_f64];
        *both.iter().find_map(|tile| tile.downcast_ref()).expect("f32 or f64")
    }

    /// Runs multiply-adds on registers alone, which measures the peak rate. Returns the number of
    /// floating-point operations.
    pub fn spin(&self, turns: usize) -> usize {
        // SAFETY: the tile was chosen for a SIMD level that the processor supports.
        unsafe { (self.spin)(turns) * if self.pairs { 2 } else { 1 } }
    }

    /// Describes a row-major left operand whose rows are `stride` apart.
    pub fn rows_of<'a>(&self, data: &'a [C], stride: usize) -> OperandA<'a, C> {
        OperandA { data, tile: self.rows * stride, row: stride, depth: 1 }
    }

    /// Describes a column-major left operand whose columns are `stride` apart.
    pub fn columns_of<'a>(&self, data: &'a [C], stride: usize) -> OperandA<'a, C> {
        OperandA { data, tile: self.rows, row: 1, depth: stride }
    }

    /// Describes a row-major right operand whose rows are `stride` apart.
    pub fn right<'a>(&self, data: &'a [C], stride: usize) -> OperandB<'a, C> {
        OperandB { data, panel: self.columns, row: stride }
    }

    /// Sets `c` to `a`·`b`, or adds that to `c`. The shape is `[m, n, k]`, and m and n are rounded
    /// up to whole tiles.
    pub fn product(
        &self,
        shape: [usize; 3],
        a: OperandA<C>,
        b: OperandB<C>,
        c: Output<C>,
        accumulate: bool,
    ) {
        self.run(Product { shape, a, b, c, accumulate, prefetch: None });
    }

    pub(super) fn run(&self, product: Product<C>) {
        let Product { shape: [m, n, k], a, b, ref c, .. } = product;
        let tiles = m.div_ceil(self.rows);
        let n = n.next_multiple_of(self.columns);
        assert!(tiles > 0 && k > 0 && n > 0 && n <= c.row && (a.row == 1 || a.depth == 1));
        assert!((tiles - 1) * a.tile + (self.rows - 1) * a.row + (k - 1) * a.depth < a.data.len());
        assert!((n / self.columns - 1) * b.panel + (k - 1) * b.row + self.columns <= b.data.len());
        assert!((tiles * self.rows - 1) * c.row + n <= c.data.len());
        // SAFETY: the assertions cover the last tile, and the processor supports the tile's SIMD level.
        unsafe { (self.multiply)(product) };
    }

    /// Adds `a`·`b` to `c`. Both `b` and `c` are one panel wide, and `c` has whole tiles. The panel
    /// that follows `b` in memory is prefetched.
    pub fn add_gathered_product(&self, a: Gathered<C>, b: &[C], c: &mut [C]) {
        assert!(a.last < a.data.len() && a.columns.len() * self.columns <= b.len());
        assert!(a.rows.len().next_multiple_of(self.rows) * self.columns <= c.len());
        // SAFETY: the assertions cover every tile, and the processor supports the tile's SIMD level.
        unsafe { (self.add_gathered)(a, b, c) };
    }
}

#[cfg(test)]
impl Tile<f32> {
    /// Emulates the tile of the BF16 dot instruction in plain arithmetic.
    pub fn emulated_pairs() -> Self {
        #[derive(Clone, Copy)]
        struct Dot([f32; 16]);
        impl super::vector::Vector<f32> for Dot {
            unsafe fn splat(x: f32) -> Self {
                Self([x; 16])
            }

            unsafe fn plus_product(self, a: Self, b: Self) -> Self {
                let pair = |word| bytemuck::cast::<f32, [half::bf16; 2]>(word).map(f32::from);
                let dot = |a: [f32; 2], b: [f32; 2]| a[0] * b[0] + a[1] * b[1];
                Self(std::array::from_fn(|i| self.0[i] + dot(pair(a.0[i]), pair(b.0[i]))))
            }

            unsafe fn plus(self, other: Self) -> Self {
                Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
            }
        }
        tile!(f32, Dot, 8, true)
    }
}
