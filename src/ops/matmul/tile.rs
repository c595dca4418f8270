//! The microkernel of the CPU matmul. A tile of the product stays in vector registers while the
//! operands stream past along k. One loop serves every SIMD level.

use std::any::Any;
use std::hint::black_box;

use super::vector::Vector;
#[cfg(target_arch = "x86_64")]
use super::vector::x86;
use crate::DType;
use crate::device::math::Real;
use crate::device::simd;

/// The number of rows of every tile divides this.
pub(crate) const ROWS: usize = 24;
/// The number of columns of every tile divides this.
pub(crate) const COLUMNS: usize = 32;

/// The length of a run, which is the part of k that is packed at once. BLIS calls it `KC`.
pub(crate) const DEPTH: usize = 256;
/// The stride of a packed row. The extra cache line puts a tile's rows in different cache sets.
pub(crate) const PACKED_ROW: usize = DEPTH + 16;
/// The number of steps along k in one iteration of the loop.
const UNROLL: usize = 4;

/// The right operand, in panels that are one tile wide. Row p of panel j starts at j·`panel` +
/// p·`row`.
#[derive(Clone, Copy)]
pub(crate) struct OperandB<'a, C> {
    pub data: &'a [C],
    pub panel: usize,
    pub row: usize,
}

/// The left operand. If a tile has r rows, element (i, p) lies at (i ÷ r)·`tile` + (i mod r)·`row`
/// + p·`depth`.
#[derive(Clone, Copy)]
pub(crate) struct OperandA<'a, C> {
    pub data: &'a [C],
    pub tile: usize,
    pub row: usize,
    pub depth: usize,
}

/// A left operand that is read where it lies, as the windows of a convolution are. Element (i, p) is
/// at `rows[i]` + `columns[p]`.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a, C> {
    pub data: &'a [C],
    pub rows: &'a [usize],
    pub columns: &'a [usize],
    /// The greatest of `rows` plus the greatest of `columns`.
    last: usize,
}

impl<'a, C> Gathered<'a, C> {
    pub fn new(data: &'a [C], rows: &'a [usize], columns: &'a [usize]) -> Self {
        let greatest = |offsets: &[usize]| offsets.iter().copied().fold(0, usize::max);
        Self { data, rows, columns, last: greatest(rows) + greatest(columns) }
    }
}

/// The result of a product. It is row-major, and its rows are `row` elements apart.
pub(crate) struct Output<'a, C> {
    pub data: &'a mut [C],
    pub row: usize,
}

/// The arguments of the microkernel for one tile. Strides count elements.
struct TileArgs<C> {
    depth: usize,
    a: *const C,
    a_row: usize,
    a_depth: usize,
    b: *const C,
    b_row: usize,
    /// The part of the next panel of B that this tile prefetches.
    prefetch: *const u8,
    /// The bytes by which the prefetch advances in each iteration of the loop.
    prefetch_step: usize,
    c: *mut C,
    c_row: usize,
    accumulate: bool,
}

/// A microkernel, with the shape of its tile.
#[derive(Clone, Copy)]
pub(crate) struct Tile<C> {
    pub rows: usize,
    pub columns: usize,
    /// Whether each word of the operands is two BF16 numbers.
    pub pairs: bool,
    run: unsafe fn(&TileArgs<C>),
    gather: unsafe fn(&TileArgs<C>, &[usize], &[usize]),
    spin: unsafe fn(usize) -> usize,
}

/// Makes a [`Tile`] of `$rows` rows by two vectors, compiled for the given target features.
macro_rules! tile {
    ($number:ty, $vector:ty, $rows:literal, $pairs:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn run(args: &TileArgs<$number>) {
            // SAFETY: the caller promises what `multiply` needs.
            unsafe { multiply::<$number, $vector, $rows, 2>(args) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn gather(args: &TileArgs<$number>, rows: &[usize], columns: &[usize]) {
            // SAFETY: the caller promises what `gathered` needs.
            unsafe { gathered::<$number, $vector, $rows, 2>(args, rows, columns) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn turn(turns: usize) -> usize {
            // SAFETY: the caller promises the instructions.
            unsafe { spin::<$number, $vector>(turns) }
        }
        let columns = 2 * size_of::<$vector>() / size_of::<$number>();
        Tile { rows: $rows, columns, pairs: $pairs, run, gather, spin: turn }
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
            simd::Level::Avx512 if dtype == DType::BF16 && simd::has_bf16() => {
                tile!(f32, x86::Dot, 8, true, "avx512f,avx512bf16")
            }
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx512 => tile!(f32, x86::Avx512, 8, false, "avx512f"),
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
        self.product_with_prefetch(shape, a, b, c, accumulate, || ());
    }

    /// Does what [`Tile::product`] does, and calls `fetch` before each tile.
    #[inline(always)]
    pub fn product_with_prefetch(
        &self,
        [m, n, k]: [usize; 3],
        a: OperandA<C>,
        b: OperandB<C>,
        c: Output<C>,
        accumulate: bool,
        mut fetch: impl FnMut(),
    ) {
        let Output { data: c, row: c_row } = c;
        let tiles = m.div_ceil(self.rows);
        let n = n.next_multiple_of(self.columns);
        assert!(tiles > 0 && k > 0 && n > 0 && n <= c_row);
        assert!((tiles - 1) * a.tile + (self.rows - 1) * a.row + (k - 1) * a.depth < a.data.len());
        assert!((n / self.columns - 1) * b.panel + (k - 1) * b.row + self.columns <= b.data.len());
        assert!((tiles * self.rows - 1) * c_row + n <= c.len());
        let per_turn = (UNROLL * self.columns * size_of::<C>()).div_ceil(tiles);
        for (panel, column) in (0..n).step_by(self.columns).enumerate() {
            let next = b.data.as_ptr().wrapping_add((panel + 1) * b.panel).cast::<u8>();
            for tile in 0..tiles {
                fetch();
                let args = TileArgs {
                    depth: k,
                    a: a.data[tile * a.tile..].as_ptr(),
                    a_row: a.row,
                    a_depth: a.depth,
                    b: b.data[panel * b.panel..].as_ptr(),
                    b_row: b.row,
                    prefetch: next.wrapping_add(tile * (k / UNROLL) * per_turn),
                    prefetch_step: per_turn,
                    c: c[tile * self.rows * c_row + column..].as_mut_ptr(),
                    c_row,
                    accumulate,
                };
                // SAFETY: the assertions cover the last tile, and the processor supports the tile's
                // SIMD level.
                unsafe { (self.run)(&args) };
            }
        }
    }

    /// Adds `a`·`b` to `c`. Both `b` and `c` are one panel wide, and `c` has whole tiles. The panel
    /// that follows `b` in memory is prefetched.
    pub fn add_gathered_product(&self, a: Gathered<C>, b: &[C], c: &mut [C]) {
        let k = a.columns.len();
        let tiles = a.rows.len().div_ceil(self.rows);
        assert!(a.last < a.data.len() && k * self.columns <= b.len());
        assert!(tiles * self.rows * self.columns <= c.len());
        let per_turn = (UNROLL * self.columns * size_of::<C>()).div_ceil(tiles);
        let next = b.as_ptr_range().end.cast::<u8>();
        for (tile, rows) in a.rows.chunks(self.rows).enumerate() {
            let args = TileArgs {
                depth: k,
                a: a.data.as_ptr(),
                a_row: 0,
                a_depth: 0,
                b: b.as_ptr(),
                b_row: self.columns,
                prefetch: next.wrapping_add(tile * (k / UNROLL) * per_turn),
                prefetch_step: per_turn,
                c: c[tile * self.rows * self.columns..].as_mut_ptr(),
                c_row: self.columns,
                accumulate: true,
            };
            // SAFETY: the assertions cover every tile, and the processor supports the tile's SIMD
            // level.
            unsafe { (self.gather)(&args, rows, a.columns) };
        }
    }
}

/// Computes a tile of `R` rows by `W` vectors. Each step along k loads `W` vectors and `R` numbers
/// for `R`·`W` independent multiply-adds, which hides their latency.
///
/// # Safety
/// The matrices in `args` must cover the tile, and the processor must have `V`'s instructions.
#[inline(always)]
unsafe fn multiply<C: Real, V: Vector<C>, const R: usize, const W: usize>(args: &TileArgs<C>) {
    // With a packed layout's strides as constants, the loop spends no instruction on addresses.
    let width = W * size_of::<V>() / size_of::<C>();
    // SAFETY: the caller promises the matrices and the instructions.
    unsafe {
        match [args.a_row, args.a_depth, args.b_row] {
            same if same == [PACKED_ROW, 1, width] => {
                strided::<C, V, R, W>(args, PACKED_ROW, 1, width)
            }
            same if same == [1, R, width] => strided::<C, V, R, W>(args, 1, R, width),
            [a_row, a_depth, b_row] => strided::<C, V, R, W>(args, a_row, a_depth, b_row),
        }
    }
}

#[inline(always)]
unsafe fn strided<C: Real, V: Vector<C>, const R: usize, const W: usize>(
    args: &TileArgs<C>,
    a_row: usize,
    a_depth: usize,
    b_row: usize,
) {
    // SAFETY: the caller promises what `multiply` needs.
    unsafe {
        sum_products::<C, V, R, W>(
            args,
            b_row,
            #[inline(always)]
            |i, p| *args.a.add(p * a_depth).add(i * a_row),
        );
    }
}

/// Does what [`multiply`] does, where element (i, p) of A is at `rows[i]` + `columns[p]`. The last of
/// `rows` stands for any that the tile has beyond them.
///
/// # Safety
/// As for [`multiply`], and there must be a column for each step along k.
#[inline(always)]
unsafe fn gathered<C: Real, V: Vector<C>, const R: usize, const W: usize>(
    args: &TileArgs<C>,
    rows: &[usize],
    columns: &[usize],
) {
    // The pointers are hidden from the compiler, which would otherwise keep their common base and
    // spend an addition on each element.
    let rows: [*const C; R] =
        black_box(std::array::from_fn(|i| args.a.wrapping_add(rows[i.min(rows.len() - 1)])));
    // SAFETY: the caller promises the matrices and the instructions.
    unsafe {
        sum_products::<C, V, R, W>(
            args,
            W * size_of::<V>() / size_of::<C>(),
            #[inline(always)]
            |i, p| *rows[i].add(*columns.get_unchecked(p)),
        );
    }
}

/// The loop of a tile, where `a` reads element (i, p) of A.
#[inline(always)]
unsafe fn sum_products<C: Real, V: Vector<C>, const R: usize, const W: usize>(
    args: &TileArgs<C>,
    b_row: usize,
    a: impl Fn(usize, usize) -> C,
) {
    // SAFETY: the caller promises what `multiply` needs.
    unsafe {
        let mut sums = [[V::splat(C::zero()); W]; R];
        let mut step = std::convert::identity(
            #[inline(always)]
            |p: usize| {
                let b = args.b.add(p * b_row).cast::<V>();
                let b: [V; W] = std::array::from_fn(|j| b.add(j).read_unaligned());
                for (i, sums) in sums.iter_mut().enumerate() {
                    let a = V::splat(a(i, p));
                    for (sum, b) in sums.iter_mut().zip(b) {
                        *sum = sum.plus_product(a, b);
                    }
                }
            },
        );
        if args.accumulate {
            for i in 0..R {
                simd::prefetch(args.c.add(i * args.c_row));
            }
        }
        for turn in 0..args.depth / UNROLL {
            simd::prefetch(args.prefetch.wrapping_add(turn * args.prefetch_step));
            for p in 0..UNROLL {
                step(turn * UNROLL + p);
            }
        }
        for p in args.depth / UNROLL * UNROLL..args.depth {
            step(p);
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, mut sum) in sums.into_iter().enumerate() {
                let c = args.c.add(i * args.c_row).cast::<V>().add(j);
                if args.accumulate {
                    sum = sum.plus(c.read_unaligned());
                }
                c.write_unaligned(sum);
            }
        }
    }
}

/// Runs twelve independent chains of multiply-adds, which cover the latency of two or three FMA
/// units.
///
/// # Safety
/// The processor must have `V`'s instructions.
#[inline(always)]
unsafe fn spin<C: Real, V: Vector<C>>(turns: usize) -> usize {
    // SAFETY: the caller promises the instructions.
    unsafe {
        let (mut sums, factor) = black_box(([V::splat(C::one()); 12], V::splat(C::of(0.5))));
        for _ in 0..turns {
            sums.iter_mut().for_each(|sum| *sum = sum.plus_product(factor, factor));
        }
        2 * turns * size_of_val(&black_box(sums)) / size_of::<C>()
    }
}

#[cfg(test)]
impl Tile<f32> {
    /// Emulates the tile of the BF16 dot instruction in plain arithmetic.
    pub fn emulated_pairs() -> Self {
        #[derive(Clone, Copy)]
        struct Dot([f32; 16]);
        impl Vector<f32> for Dot {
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
