//! The innermost CPU matmul: a tile of the product that stays in vector registers while the whole
//! depth streams past. One loop serves every SIMD level.

use std::any::Any;
use std::hint::black_box;

use super::vector::Vector;
pub(crate) use super::vector::interleave;
#[cfg(target_arch = "x86_64")]
use super::vector::x86;
use crate::DType;
use crate::device::math::Real;
use crate::device::simd;

/// A multiple of every tile's rows.
pub(crate) const ROWS: usize = 24;
/// A multiple of every tile's columns.
pub(crate) const COLUMNS: usize = 32;

/// The depth of a packed run.
pub(crate) const DEPTH: usize = 256;
/// The stride of a packed row: a cache line more, so that a tile's rows fall in different sets.
pub(crate) const PACKED_ROW: usize = DEPTH + 16;
/// Steps of the depth in one turn of the loop.
const UNROLL: usize = 4;

/// The right factor: row p of panel j, which is one tile wide, starts at j·`panel` + p·`row`.
#[derive(Clone, Copy)]
pub(crate) struct Right<'a, C> {
    pub data: &'a [C],
    pub panel: usize,
    pub row: usize,
}

/// The left factor: element (i, p) lies at (i ÷ rows)·`tile` + (i mod rows)·`row` + p·`depth`,
/// for a tile of `rows` rows.
#[derive(Clone, Copy)]
pub(crate) struct Left<'a, C> {
    pub data: &'a [C],
    pub tile: usize,
    pub row: usize,
    pub depth: usize,
}

/// One tile's work, with strides in elements.
struct Job<C> {
    depth: usize,
    a: *const C,
    a_row: usize,
    a_depth: usize,
    b: *const C,
    b_row: usize,
    /// Part of the next panel, to fetch meanwhile, and how many bytes of it at each turn of the loop.
    ahead: (*const u8, usize),
    c: *mut C,
    c_row: usize,
    accumulate: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Tile<C> {
    pub rows: usize,
    pub columns: usize,
    /// Whether each word of the factors is two BF16 numbers.
    pub pairs: bool,
    run: unsafe fn(&Job<C>),
    spin: unsafe fn(usize) -> usize,
}

/// A tile of `$rows` rows by two vectors, compiled for some target features.
macro_rules! tile {
    ($number:ty, $vector:ty, $rows:literal, $pairs:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn run(job: &Job<$number>) {
            // SAFETY: the caller's promise, as for `multiply`.
            unsafe { multiply::<$number, $vector, $rows, 2>(job) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn turn(turns: usize) -> usize {
            // SAFETY: the caller promises the instructions.
            unsafe { spin::<$number, $vector>(turns) }
        }
        let columns = 2 * size_of::<$vector>() / size_of::<$number>();
        Tile { rows: $rows, columns, pairs: $pairs, run, spin: turn }
    }};
}

impl<C: Real> Tile<C> {
    /// The tile of the SIMD level in use, for factors of `C`.
    pub fn best() -> Self {
        Self::for_factors(C::DTYPE)
    }

    /// The same, for factors that are stored in `dtype`.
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

    /// Runs multiply-adds on registers alone, and returns how many operations that was.
    pub fn spin(&self, turns: usize) -> usize {
        // SAFETY: the level is supported.
        unsafe { (self.spin)(turns) * if self.pairs { 2 } else { 1 } }
    }

    /// A row-major left factor whose rows are `stride` apart.
    pub fn rows_of<'a>(&self, data: &'a [C], stride: usize) -> Left<'a, C> {
        Left { data, tile: self.rows * stride, row: stride, depth: 1 }
    }

    /// The transpose of that.
    pub fn columns_of<'a>(&self, data: &'a [C], stride: usize) -> Left<'a, C> {
        Left { data, tile: self.rows, row: 1, depth: stride }
    }

    /// A row-major right factor whose rows are `stride` apart.
    pub fn right<'a>(&self, data: &'a [C], stride: usize) -> Right<'a, C> {
        Right { data, panel: self.columns, row: stride }
    }

    /// Sets `c` to `a`·`b`, or adds that to it, for `[m, n, k]` with m and n rounded up to whole
    /// tiles. `c` is row-major, with its stride.
    pub fn product(
        &self,
        shape: [usize; 3],
        a: Left<C>,
        b: Right<C>,
        c: (&mut [C], usize),
        accumulate: bool,
    ) {
        self.product_while(shape, a, b, c, accumulate, || ());
    }

    /// As [`Tile::product`]. It calls `fetch` before each tile.
    #[inline(always)]
    pub fn product_while(
        &self,
        [m, n, k]: [usize; 3],
        a: Left<C>,
        b: Right<C>,
        (c, c_row): (&mut [C], usize),
        accumulate: bool,
        mut fetch: impl FnMut(),
    ) {
        let (tiles, n) = (m.div_ceil(self.rows), n.next_multiple_of(self.columns));
        assert!(tiles > 0 && k > 0 && n > 0 && n <= c_row);
        assert!((tiles - 1) * a.tile + (self.rows - 1) * a.row + (k - 1) * a.depth < a.data.len());
        assert!((n / self.columns - 1) * b.panel + (k - 1) * b.row + self.columns <= b.data.len());
        assert!((tiles * self.rows - 1) * c_row + n <= c.len());
        let per_turn = (UNROLL * self.columns * size_of::<C>()).div_ceil(tiles);
        for (panel, column) in (0..n).step_by(self.columns).enumerate() {
            let next = b.data.as_ptr().wrapping_add((panel + 1) * b.panel).cast::<u8>();
            for tile in 0..tiles {
                fetch();
                let job = Job {
                    depth: k,
                    a: a.data[tile * a.tile..].as_ptr(),
                    a_row: a.row,
                    a_depth: a.depth,
                    b: b.data[panel * b.panel..].as_ptr(),
                    b_row: b.row,
                    ahead: (next.wrapping_add(tile * (k / UNROLL) * per_turn), per_turn),
                    c: c[tile * self.rows * c_row + column..].as_mut_ptr(),
                    c_row,
                    accumulate,
                };
                // SAFETY: the assertions cover the last tile, and the level is supported.
                unsafe { (self.run)(&job) };
            }
        }
    }
}

/// A tile of `R` rows by `W` vectors. Each step of the depth loads `W` vectors and `R` numbers for
/// `R`·`W` independent multiply-adds, which hides their latency.
///
/// # Safety
/// The job's matrices must cover the tile, and the processor must have `V`'s instructions.
#[inline(always)]
unsafe fn multiply<C: Real, V: Vector<C>, const R: usize, const W: usize>(job: &Job<C>) {
    // With a packed layout's strides as constants, the loop spends no instruction on addresses.
    let width = W * size_of::<V>() / size_of::<C>();
    // SAFETY: the caller's promise.
    unsafe {
        match [job.a_row, job.a_depth, job.b_row] {
            same if same == [PACKED_ROW, 1, width] => {
                strided::<C, V, R, W>(job, [PACKED_ROW, 1, width])
            }
            same if same == [1, R, width] => strided::<C, V, R, W>(job, [1, R, width]),
            other => strided::<C, V, R, W>(job, other),
        }
    }
}

#[inline(always)]
unsafe fn strided<C: Real, V: Vector<C>, const R: usize, const W: usize>(
    job: &Job<C>,
    [a_row, a_depth, b_row]: [usize; 3],
) {
    // SAFETY: as for `multiply`.
    unsafe {
        let mut sums = [[V::splat(C::zero()); W]; R];
        let mut step = std::convert::identity(
            #[inline(always)]
            |p: usize| {
                let (a, b) = (job.a.add(p * a_depth), job.b.add(p * b_row).cast::<V>());
                let b: [V; W] = std::array::from_fn(|j| b.add(j).read_unaligned());
                for (i, sums) in sums.iter_mut().enumerate() {
                    let a = V::splat(*a.add(i * a_row));
                    for (sum, b) in sums.iter_mut().zip(b) {
                        *sum = sum.plus_product(a, b);
                    }
                }
            },
        );
        if job.accumulate {
            for i in 0..R {
                simd::prefetch(job.c.add(i * job.c_row));
            }
        }
        for turn in 0..job.depth / UNROLL {
            simd::prefetch(job.ahead.0.wrapping_add(turn * job.ahead.1));
            for p in 0..UNROLL {
                step(turn * UNROLL + p);
            }
        }
        for p in job.depth / UNROLL * UNROLL..job.depth {
            step(p);
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, mut sum) in sums.into_iter().enumerate() {
                let c = job.c.add(i * job.c_row).cast::<V>().add(j);
                if job.accumulate {
                    sum = sum.plus(c.read_unaligned());
                }
                c.write_unaligned(sum);
            }
        }
    }
}

/// Twelve chains cover the latency of two or three units.
///
/// # Safety
/// The processor must have `V`'s instructions.
#[inline(always)]
unsafe fn spin<C: Real, V: Vector<C>>(turns: usize) -> usize {
    // SAFETY: the caller's promise.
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
    /// The dot instruction's tile in plain arithmetic.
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
