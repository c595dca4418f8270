//! `ldmatrix`, `stmatrix` and `mma`: how matrices are spread over the registers of a warp.
//!
//! A register holds 8 rows, each in four consecutive lanes. With two 16-bit values a lane, its
//! bytes are a row-major 8×8 matrix; with TF32, an 8×4 one; with FP8, an 8×16 one. B is held transposed.

use bytemuck::{cast, cast_ref};

use super::decoder::{Decoded, Decoder};
use super::float::Style;
use super::memory::{read, write};
use crate::exec::{
    ALL_LANES, Access, Action, Context, Op, Reg, Registers, Row, WARP, action, each_lane,
};
use crate::format::{Format, canonical, widen_f16};
use crate::fp8::{self, Fp8};
use crate::ptx::Type;
use crate::tensor_core::{Rule, Tile};

pub fn whole_warp(d: &mut Decoder, action: Action) -> Decoded<Op> {
    d.require(&["sync"])?;
    d.require(&["aligned"])?;
    Ok(Op::Together { members: d.constant(ALL_LANES.into()), excuses_exited: false, action })
}

pub fn fragment(d: &mut Decoder, length: usize, written: bool) -> Decoded<Vec<Reg>> {
    let items = d.list()?;
    if items.len() != length {
        return Err(format!("expected a fragment of {length} registers"));
    }
    items
        .iter()
        .map(|item| if written { d.destination_in(item, 32) } else { d.source_in(item, 32) })
        .collect()
}

pub fn load(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["m8n8"])?;
    d.require(&["b16"])?;
    let count = usize::from(d.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let (transpose, space) = (d.flag("trans"), d.space());
    let (results, address) = (fragment(d, count, true)?, d.address(space)?);
    let action = action(
        #[inline(always)]
        move |cx| {
            // Each lane gives the address of one row.
            let mut rows = [[0; 4]; WARP];
            let (lanes, addresses) = (ALL_LANES >> (WARP - 8 * count), address.read(&cx.registers));
            cx.locate(
                lanes,
                space,
                &addresses,
                16,
                Access::Read,
                #[inline(always)]
                |lane, start| {
                    // SAFETY: the access is four words long.
                    rows[lane] = std::array::from_fn(|index| unsafe { read::<4>(start, index) });
                },
            )?;
            for (&reg, matrix) in results.iter().zip(cast_ref::<_, [Row; 4]>(&rows)) {
                cx.registers.set_row(reg, &if transpose { transposed(matrix) } else { *matrix });
            }
            Ok(())
        },
    );
    whole_warp(d, action)
}

pub fn store(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["m8n8"])?;
    d.require(&["b16"])?;
    let count = usize::from(d.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let (transpose, space) = (d.flag("trans"), d.space());
    let (address, sources) = (d.address(space)?, fragment(d, count, false)?);
    let action: Action = Box::new(move |cx| {
        let mut matrices = [[0; WARP]; 4];
        for (matrix, &reg) in matrices.iter_mut().zip(&sources) {
            let row = cx.registers.row(reg);
            *matrix = if transpose { transposed(row) } else { *row };
        }
        // Each lane gives the address of one row.
        let rows = cast_ref::<_, [[u32; 4]; WARP]>(&matrices);
        let (lanes, addresses) = (ALL_LANES >> (WARP - 8 * count), address.read(&cx.registers));
        cx.locate(lanes, space, &addresses, 16, Access::Write, |lane, start| {
            for (index, &word) in rows[lane].iter().enumerate() {
                // SAFETY: the access is four words long.
                unsafe { write::<4>(start, index, word) };
            }
        })
    });
    whole_warp(d, action)
}

#[inline(always)]
pub fn transposed(matrix: &Row) -> Row {
    let (rows, mut columns) = (cast_ref::<_, [[u16; 8]; 8]>(matrix), [[0u16; 8]; 8]);
    for (j, column) in columns.iter_mut().enumerate() {
        for (i, value) in column.iter_mut().enumerate() {
            *value = rows[i][j];
        }
    }
    cast(columns)
}

/// The values of an `mma`'s A and B, by register.
pub struct Factors<'a> {
    pub format: Format,
    pub rule: Rule,
    pub a: &'a [Row],
    pub b: &'a [Row],
}

pub fn multiply(d: &mut Decoder, rule: Rule) -> Decoded<Op> {
    let shape = d.require(&["m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"])?;
    if [d.require(&["row", "col"])?, d.require(&["row", "col"])?] != ["row", "col"] {
        return Err(d.unknown());
    }
    if shape == "m16n8k32" {
        return multiply_fp8(d, rule);
    }
    let (format, accumulators) = match [d.ty()?, d.ty()?, d.ty()?, d.ty()?] {
        [Type::F32, Type::F16, Type::F16, Type::F32] => (Format::F16, 4),
        [Type::F16, Type::F16, Type::F16, Type::F16] => (Format::F16, 2),
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => (Format::Bf16, 4),
        [Type::F32, Type::Tf32, Type::Tf32, Type::F32] => (Format::Tf32, 4),
        _ => return Err(d.unknown()),
    };
    let steps = match (shape, format == Format::Tf32) {
        ("m16n8k4", true) | ("m16n8k8", false) => 1,
        ("m16n8k8", true) | ("m16n8k16", false) => 2,
        _ => return Err(d.unknown()),
    };
    let (results, a) = (fragment(d, accumulators, true)?, fragment(d, 2 * steps, false)?);
    let (b, c) = (fragment(d, steps, false)?, fragment(d, accumulators, false)?);
    let action = action(
        #[inline(always)]
        move |cx| {
            let mut rows = [[0; WARP]; 6];
            for (row, &reg) in rows.iter_mut().zip(a.iter().chain(&b)) {
                *row = *cx.registers.row(reg);
            }
            let (a, b) = rows[..3 * steps].split_at(2 * steps);
            Factors { format, rule, a, b }.add(&mut cx.registers, &c, &results);
            Ok(())
        },
    );
    whole_warp(d, action)
}

/// Takes the types of an FP8 product, and returns those of A and B. Its sums must be `f32`.
pub fn fp8_types(d: &mut Decoder) -> Decoded<[Fp8; 2]> {
    d.require(&["f32"])?;
    let mut next = || d.modifier(Fp8::named).ok_or_else(|| d.unknown());
    Ok([next()?, next()?])
}

fn multiply_fp8(d: &mut Decoder, rule: Rule) -> Decoded<Op> {
    let formats = fp8_types(d)?;
    d.require(&["f32"])?;
    let block = rule.fp8_block.ok_or("an FP8 mma is simulated only on Ada")?;
    let (results, a) = (fragment(d, 4, true)?, fragment(d, 4, false)?);
    let (b, c) = (fragment(d, 2, false)?, fragment(d, 4, false)?);
    let action = action(
        #[inline(always)]
        move |cx| {
            let a = fp8_operand(formats[0], &[0, 1, 2, 3].map(|i| *cx.registers.row(a[i])));
            let b = fp8_operand(formats[1], &[0, 1].map(|i| *cx.registers.row(b[i])));
            add_fp8(&a, &b, block, cx, &c, &results);
            Ok(())
        },
    );
    whole_warp(d, action)
}

/// Decodes the four registers of A, which go down and then across, or the two of B.
#[inline(always)]
pub fn fp8_operand<const N: usize>(format: Fp8, registers: &[Row]) -> fp8::Operand<N> {
    fp8::Operand::new(
        format,
        #[inline(always)]
        |outer, k| {
            let register = &registers[k / 16 * (N / 8) + outer / 8];
            cast_ref::<_, [[u8; 16]; 8]>(register)[outer % 8][k % 16]
        },
    )
}

/// Sets `results` to an FP8 product plus `addends`, of which there are four registers or none.
#[inline(always)]
pub fn add_fp8(
    a: &fp8::Operand<16>,
    b: &fp8::Operand<8>,
    block: usize,
    cx: &mut Context,
    addends: &[Reg],
    results: &[Reg],
) {
    cx.counter.iter_mut().for_each(|counter| counter.counts.fp8_products += 16 * 8 * 32);
    let registers = &mut cx.registers;
    let place = |index: usize, lane: usize| (lane % 4 * 2 + index % 2, index / 2 * 8 + lane / 4);
    let mut c = [[0f32; 16]; 8];
    for (index, &reg) in addends.iter().enumerate() {
        for (lane, &bits) in registers.row(reg).iter().enumerate() {
            let (column, row) = place(index, lane);
            c[column][row] = f32::from_bits(bits);
        }
    }
    fp8::accumulate(a, b, &mut c, block);
    for (index, &reg) in results.iter().enumerate() {
        let sums = each_lane(|lane| {
            let (column, row) = place(index, lane);
            c[column][row].to_bits()
        });
        registers.set_row(reg, &sums);
    }
}

impl Factors<'_> {
    /// Sets `results` to the product plus `addends`. Each is four registers of `f32` or two of `f16`
    /// pairs, and there may be no addends.
    #[inline(always)]
    pub fn add(&self, registers: &mut Registers, addends: &[Reg], results: &[Reg]) {
        // Register `2h + p` holds the columns of parity `p` in half `h` of the rows.
        let mut c = [[0f32; WARP]; 4];
        for (index, values) in c.iter_mut().enumerate() {
            *values = match addends {
                [] => break,
                [_, _] => registers
                    .row(addends[index / 2])
                    .map(|pair| widen_f16((pair >> (index % 2 * 16)) as u16)),
                _ => cast(*registers.row(addends[index])),
            };
        }
        if self.adds_nothing() {
            c.as_flattened_mut().iter_mut().for_each(|x| *x = canonical(*x + 0.0));
        } else {
            self.accumulate(&mut c);
        }
        for (index, &reg) in results.iter().enumerate() {
            let narrow = |x: f32| Style::plain(Format::F16).write(x.into()) as u32;
            let row = match results {
                [_, _] => each_lane(|lane| {
                    narrow(c[2 * index][lane]) | narrow(c[2 * index + 1][lane]) << 16
                }),
                _ => cast(c[index]),
            };
            registers.set_row(reg, &row);
        }
    }

    /// Whether one operand is all zeros and the other finite, as in the padding of a tile.
    #[inline(always)]
    fn adds_nothing(&self) -> bool {
        // Adding the least exponent bit to an exponent of all ones carries into the sign.
        let (signs, exponents, least): (u32, u32, u32) = match self.format {
            Format::F16 => (0x8000_8000, 0x7c00_7c00, 0x0400_0400),
            Format::Bf16 => (0x8000_8000, 0x7f80_7f80, 0x0080_0080),
            _ => (0x8000_0000, 0x7f80_0000, 0x0080_0000),
        };
        let (mut any, mut carries) = ([0; 2], 0);
        for (any, fragment) in any.iter_mut().zip([self.a, self.b]) {
            for &bits in fragment.as_flattened() {
                *any |= bits;
                carries |= (bits & exponents) + least;
            }
        }
        (any[0] & !signs == 0 || any[1] & !signs == 0) && carries & signs == 0
    }

    /// A register's 8 rows, of which TF32 fills only half.
    #[inline(always)]
    fn widen(&self, row: &Row) -> [[f32; 8]; 8] {
        let mut values = [0f32; 2 * WARP];
        let halves = values.iter_mut().zip(cast_ref::<_, [u16; 2 * WARP]>(row));
        match self.format {
            Format::F16 => halves.for_each(|(x, &bits)| *x = widen_f16(bits)),
            Format::Bf16 => {
                halves.for_each(|(x, &bits)| *x = f32::from_bits(u32::from(bits) << 16))
            }
            _ => (0..WARP).for_each(|l| {
                values[l / 4 * 8 + l % 4] = Format::Tf32.decode(row[l].into()) as f32
            }),
        }
        cast(values)
    }

    /// The tile's columns are in the order 0, 2, 4, 6, 1, 3, 5, 7, which is how C arrives.
    #[inline(always)]
    fn accumulate(&self, c: &mut [[f32; WARP]; 4]) {
        let mut tile = Tile::new(self.format, self.b.len());
        for (index, row) in self.a.iter().enumerate() {
            tile.a[index / 2][index % 2 * 8..][..8].copy_from_slice(&self.widen(row));
        }
        for (step, row) in self.b.iter().enumerate() {
            let columns = self.widen(row);
            for (k, row) in tile.b[step].iter_mut().enumerate() {
                *row = std::array::from_fn(|j| columns[j % 4 * 2 + j / 4][k]);
            }
        }
        for (i, row) in tile.c.iter_mut().enumerate() {
            for (parity, part) in row.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                *part = c[i / 8 * 2 + parity].as_chunks().0[i % 8];
            }
        }
        tile.accumulate(self.rule);
        for (i, row) in tile.c.iter().enumerate() {
            for (parity, part) in row.as_chunks::<4>().0.iter().enumerate() {
                c[i / 8 * 2 + parity].as_chunks_mut().0[i % 8] = *part;
            }
        }
    }
}
