//! The inner loops of the CPU matmul. A tile of the product stays in vector registers while the
//! operands stream past along k. They are written once, and `tile.rs` compiles them for each SIMD
//! level. A tile has `R` rows of two vectors `V`.

use std::hint::black_box;

use super::prefetch::Walk;
use super::vector::Vector;
use crate::device::math::Real;
use crate::device::simd::{prefetch, prefetch_to_write};

/// The length of a run, which is the part of k that a tile sums at once. BLIS calls it `KC`.
pub(super) const DEPTH: usize = 256;
/// The stride of a packed row. The extra cache line puts a tile's rows in different cache sets.
pub(super) const PACKED_ROW: usize = DEPTH + 16;
/// The number of steps along k in one *turn* of the loop.
const UNROLL: usize = 4;
/// The number of rows of the short tile, which takes the last rows of a product if they fit.
const SHORT: usize = 4;

/// The left operand. If a tile has r rows, element (i, p) lies at (i ÷ r)·`tile` + (i mod r)·`row`
/// + p·`depth`. One of `row` and `depth` is 1.
#[derive(Clone, Copy)]
pub(crate) struct OperandA<'a, C> {
    pub data: &'a [C],
    pub tile: usize,
    pub row: usize,
    pub depth: usize,
}

/// The right operand, in panels that are one tile wide. Row p of panel j starts at j·`panel` +
/// p·`row`.
#[derive(Clone, Copy)]
pub(crate) struct OperandB<'a, C> {
    pub data: &'a [C],
    pub panel: usize,
    pub row: usize,
}

/// A left operand that is read where it lies, as the windows of a convolution are. Element (i, p) is
/// at `rows[i]` + `columns[p]`.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a, C> {
    pub data: &'a [C],
    pub rows: &'a [usize],
    pub columns: &'a [usize],
    /// The greatest of `rows` plus the greatest of `columns`.
    pub(super) last: usize,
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

/// Sets `c` to `a`·`b`, or with `accumulate` adds that to `c`.
pub(super) struct Product<'a, C> {
    /// The sizes `[m, n, k]`. Both m and n count as rounded up to whole tiles.
    pub shape: [usize; 3],
    pub a: OperandA<'a, C>,
    pub b: OperandB<'a, C>,
    pub c: Output<'a, C>,
    pub accumulate: bool,
    /// The cache lines to prefetch meanwhile, for reading and for writing. A product that has them must
    /// have operands as `pack.rs` lays them out.
    pub prefetch: Option<[&'a [usize]; 2]>,
}

/// The number of columns in a tile.
pub(super) const fn width<C, V>() -> usize {
    2 * size_of::<V>() / size_of::<C>()
}

/// Computes a product.
///
/// # Safety
/// The matrices must cover the tiles, and the processor must have `V`'s instructions.
#[inline(always)]
pub(super) unsafe fn multiply<C: Real, V: Vector<C>, const R: usize>(product: Product<C>) {
    let width = width::<C, V>();
    let [m, n, k] = product.shape;
    let OperandA { row, depth, .. } = product.a;
    let b_row = product.b.row;
    // Where a stride is a constant, the loop spends no instruction on it.
    // SAFETY: the caller promises the matrices and the instructions.
    unsafe {
        let Some(lines) = product.prefetch else {
            return match depth {
                1 => each_tile::<C, V, R>(product, [row, 1, b_row], || ()),
                _ => each_tile::<C, V, R>(product, [1, depth, b_row], || ()),
            };
        };
        assert!(b_row == width && (depth == 1 || depth == R));
        let turns = m.div_ceil(R) * n.div_ceil(width) * (k / UNROLL);
        let [mut inputs, mut outputs] = lines.map(|lines| Walk::new(lines, turns));
        let fetch = std::convert::identity(
            #[inline(always)]
            || {
                prefetch(inputs.step());
                prefetch_to_write(outputs.step());
            },
        );
        match (row, depth) {
            (PACKED_ROW, 1) => each_tile::<C, V, R>(product, [PACKED_ROW, 1, width], fetch),
            (_, 1) => each_tile::<C, V, R>(product, [row, 1, width], fetch),
            _ => each_tile::<C, V, R>(product, [1, R, width], fetch),
        }
    }
}

/// Does the work of [`multiply`], given the strides of A's rows, A's columns and B's rows. A tile's
/// rows of A stay in the L1 cache while one panel of B after another passes.
#[inline(always)]
unsafe fn each_tile<C: Real, V: Vector<C>, const R: usize>(
    Product { shape: [m, n, k], a, b, c, accumulate, .. }: Product<C>,
    [a_row, a_depth, b_row]: [usize; 3],
    mut each_turn: impl FnMut(),
) {
    let width = width::<C, V>();
    for tile in 0..m.div_ceil(R) {
        for panel in 0..n.div_ceil(width) {
            // SAFETY: the caller promises what `multiply` needs.
            unsafe {
                let args = TileArgs {
                    depth: k,
                    b: b.data.as_ptr().add(panel * b.panel),
                    b_row,
                    c: c.data.as_mut_ptr().add(tile * R * c.row + panel * width),
                    c_row: c.row,
                    accumulate,
                };
                let first = a.data.as_ptr().add(tile * a.tile);
                let element = std::convert::identity(
                    #[inline(always)]
                    |i: usize, p: usize| *first.add(p * a_depth).add(i * a_row),
                );
                if R > SHORT && m - tile * R <= SHORT {
                    one_tile::<C, V, SHORT>(args, element, &mut each_turn);
                } else {
                    one_tile::<C, V, R>(args, element, &mut each_turn);
                }
            }
        }
    }
}

/// Adds `a`·`b` to `c`, which are both one panel wide, and prefetches the panel that follows `b`.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
pub(super) unsafe fn add_gathered<C: Real, V: Vector<C>, const R: usize>(
    a: Gathered<C>,
    b: &[C],
    c: &mut [C],
) {
    let width = width::<C, V>();
    let per_turn = (UNROLL * width * size_of::<C>()).div_ceil(a.rows.len().div_ceil(R));
    let mut next = b.as_ptr_range().end.cast::<u8>();
    for (rows, c) in a.rows.chunks(R).zip(c.chunks_mut(R * width)) {
        // The pointers are hidden from the compiler, which would otherwise keep their common base and
        // spend an addition on each element. The last row stands for any that the tile has beyond it.
        let start = |i: usize| a.data.as_ptr().wrapping_add(rows[i.min(rows.len() - 1)]);
        let rows: [*const C; R] = black_box(std::array::from_fn(start));
        let args = TileArgs {
            depth: a.columns.len(),
            b: b.as_ptr(),
            b_row: width,
            c: c.as_mut_ptr(),
            c_row: width,
            accumulate: true,
        };
        // SAFETY: the caller promises the matrices and the instructions.
        unsafe {
            one_tile::<C, V, R>(
                args,
                #[inline(always)]
                |i, p| *rows[i].add(*a.columns.get_unchecked(p)),
                #[inline(always)]
                || {
                    prefetch(next);
                    next = next.wrapping_add(per_turn);
                },
            );
        }
    }
}

/// One tile's part of B and of the result. Strides count elements.
struct TileArgs<C> {
    depth: usize,
    b: *const C,
    b_row: usize,
    c: *mut C,
    c_row: usize,
    accumulate: bool,
}

/// Computes one tile, where `a` reads element (i, p) of A. Each step along k loads two vectors and `R`
/// numbers for 2·`R` independent multiply-adds, which hides their latency.
#[inline(always)]
unsafe fn one_tile<C: Real, V: Vector<C>, const R: usize>(
    args: TileArgs<C>,
    a: impl Fn(usize, usize) -> C,
    mut each_turn: impl FnMut(),
) {
    // SAFETY: the caller promises what `multiply` needs.
    unsafe {
        let mut sums = [[V::splat(C::zero()); 2]; R];
        let mut step = std::convert::identity(
            #[inline(always)]
            |p: usize| {
                let b = args.b.add(p * args.b_row).cast::<V>();
                let b = [b.read_unaligned(), b.add(1).read_unaligned()];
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
                prefetch(args.c.add(i * args.c_row));
            }
        }
        for turn in 0..args.depth / UNROLL {
            each_turn();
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
pub(super) unsafe fn spin<C: Real, V: Vector<C>>(turns: usize) -> usize {
    // SAFETY: the caller promises the instructions.
    unsafe {
        let (mut sums, factor) = black_box(([V::splat(C::one()); 12], V::splat(C::of(0.5))));
        for _ in 0..turns {
            sums.iter_mut().for_each(|sum| *sum = sum.plus_product(factor, factor));
        }
        2 * turns * size_of_val(&black_box(sums)) / size_of::<C>()
    }
}
