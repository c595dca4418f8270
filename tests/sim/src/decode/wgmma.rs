//! `wgmma`: 64 rows of A times B, of which each warp of a warpgroup takes 16, as a row of `mma`s.

use bytemuck::cast_mut;

use super::decoder::{Decoded, Decoder};
use super::matrix::{Factors, add_fp8, fp8_operand, fp8_types, fragment, transposed, whole_warp};
use crate::exec::{Action, Context, Fault, Op, Reg, Row, WARP, action};
use crate::format::Format;
use crate::fp8::Fp8;
use crate::ptx::{Operand, Type};
use crate::tensor_core::Rule;
use crate::tensor_map::swizzled;

/// An operand in shared memory, of `[outer, 16]` or, `transposed`, the other way round.
#[derive(Clone, Copy)]
struct Described {
    descriptor: Reg,
    transposed: bool,
}

/// The fields of a descriptor, in bytes.
struct Descriptor {
    start: usize,
    leading: usize,
    stride: usize,
    /// Of the swizzle, and of a row. 16 is no swizzle.
    span: usize,
    transposed: bool,
}

impl Described {
    fn read(self, cx: &Context) -> Result<Descriptor, Box<Fault>> {
        const UNUSED: u64 = !(0x3fff | 0x3fff << 16 | 0x3fff << 32 | 3 << 62);
        let of = cx.registers.read::<u64>(self.descriptor);
        let bits = of(0);
        if bits & UNUSED != 0 || (1..WARP).any(|lane| of(lane) != bits) {
            return Err(cx.fault(format!(
                "the descriptor {bits:#x} differs between lanes, or has a base offset or stray bits"
            )));
        }
        let [start, leading, stride] = [0, 16, 32].map(|at| 16 * (bits >> at & 0x3fff) as usize);
        let span = [16, 128, 64, 32][(bits >> 62) as usize];
        // A pattern that starts elsewhere needs a base offset.
        if start % (8 * span) >= span {
            return Err(cx.fault(format!(
                "misaligned: a swizzle of {span} bytes that starts at {start:#x}"
            )));
        }
        Ok(Descriptor { start, leading, stride, span, transposed: self.transposed })
    }
}

impl Descriptor {
    /// The 8 × 8 matrix at (8·`outer`, 8·`depth`), as a register of `mma` would hold it.
    #[inline(always)]
    fn matrix(&self, cx: &mut Context, outer: usize, depth: usize) -> Result<Row, Box<Fault>> {
        let Self { start, leading, stride, span, .. } = *self;
        let across = span / 16;
        let corner = start
            + match (span, self.transposed) {
                (16, _) => outer * stride + depth * leading,
                (_, false) => outer * stride + depth * 16,
                (_, true) => outer / across * leading + outer % across * 16 + depth * stride,
            };
        let mut matrix = [0; WARP];
        for (row, bytes) in cast_mut::<_, [[u8; 16]; 8]>(&mut matrix).iter_mut().enumerate() {
            *bytes = cx.operand_chunk(swizzled(corner + row * span, span))?;
        }
        Ok(if self.transposed { transposed(&matrix) } else { matrix })
    }
}

/// The formats of A and B.
#[derive(Clone, Copy)]
enum Inputs {
    Wide(Format),
    Fp8([Fp8; 2]),
}

struct Wgmma {
    inputs: Inputs,
    rule: Rule,
    /// For each 8 columns, four registers of `f32` or two of `f16` pairs.
    sums: Vec<Vec<Reg>>,
    a: Result<Described, Vec<Reg>>,
    b: Described,
    adds: Reg,
    negates: bool,
    tracked: Vec<usize>,
}

pub fn decode(d: &mut Decoder, rule: Rule, is_wrong: bool) -> Decoded<Op> {
    let action: Action = match d.require(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => Box::new(|cx| {
            cx.products.fence();
            Ok(())
        }),
        "commit_group" => Box::new(|cx| {
            cx.commit_products();
            Ok(())
        }),
        "wait_group" => {
            d.require(&["sync"])?;
            d.require(&["aligned"])?;
            let keep = d.integer()? as u32;
            return Ok(Op::WaitTogether(Box::new(move |cx| Ok(cx.wait_for_products(keep)))));
        }
        _ => {
            let mut wgmma = Wgmma::decode(d, rule)?;
            wgmma.negates ^= is_wrong;
            action(
                #[inline(always)]
                move |cx| wgmma.run(cx),
            )
        }
    };
    whole_warp(d, action)
}

impl Wgmma {
    fn decode(d: &mut Decoder, rule: Rule) -> Decoded<Wgmma> {
        let shape = d.modifier(|shape| shape.strip_prefix("m64n")?.split_once('k'));
        let (columns, depth) = shape.ok_or_else(|| d.unknown())?;
        let columns = columns.parse().ok().filter(|n| n % 8 == 0 && (8..=256).contains(n));
        let columns: usize = columns.ok_or_else(|| d.unknown())?;
        let (inputs, each) = match depth {
            "32" => (Inputs::Fp8(fp8_types(d)?), 4),
            "16" => match [d.ty()?, d.ty()?, d.ty()?] {
                [Type::F32, Type::F16, Type::F16] => (Inputs::Wide(Format::F16), 4),
                [Type::F16, Type::F16, Type::F16] => (Inputs::Wide(Format::F16), 2),
                [Type::F32, Type::Bf16, Type::Bf16] => (Inputs::Wide(Format::Bf16), 4),
                _ => return Err(d.unknown()),
            },
            _ => return Err(d.unknown()),
        };
        let sums = fragment(d, columns / 8 * each, true)?.chunks(each).map(Vec::from).collect();
        let a = match d.peek(0) {
            Some(Operand::List(_)) => Err(fragment(d, 4, false)?),
            _ => Ok(d.source(64)?),
        };
        let (b, adds, signs) = (d.source(64)?, d.source(1)?, [d.integer()?, d.integer()?]);
        // Only 16-bit operands can be transposed, so FP8 has no such flags.
        let mut described = |descriptor| {
            let transposed = matches!(inputs, Inputs::Wide(_)) && d.integer()? != 0;
            Ok::<_, String>(Described { descriptor, transposed })
        };
        let a = match a {
            Ok(descriptor) => Ok(described(descriptor)?),
            Err(registers) => Err(registers),
        };
        let (b, tracked) = (described(b)?, d.layout.tracked_in(d.statement));
        Ok(Wgmma { inputs, rule, sums, a, b, adds, negates: signs[0] != signs[1], tracked })
    }

    #[inline(always)]
    fn run(&self, cx: &mut Context) -> Result<(), Box<Fault>> {
        cx.start_product(&self.tracked)?;
        let mut a = [[0; WARP]; 4];
        for (quarter, row) in a.iter_mut().enumerate() {
            *row = match &self.a {
                Ok(a) => a.read(cx)?.matrix(
                    cx,
                    cx.first_thread / WARP % 4 * 2 + quarter % 2,
                    quarter / 2,
                )?,
                Err(registers) => *cx.registers.row(registers[quarter]),
            };
            if self.negates {
                let is_wide = matches!(self.inputs, Inputs::Wide(_));
                *row = row.map(|word| word ^ if is_wide { 0x8000_8000 } else { 0x8080_8080 });
            }
        }
        let (from, adds) = (self.b.read(cx)?, cx.registers.row(self.adds)[0] != 0);
        let decoded = match self.inputs {
            Inputs::Fp8([format, _]) => Some(fp8_operand(format, &a)),
            Inputs::Wide(_) => None,
        };
        for (outer, sums) in self.sums.iter().enumerate() {
            let b = [from.matrix(cx, outer, 0)?, from.matrix(cx, outer, 1)?];
            let addends = if adds { &sums[..] } else { &[] };
            match (self.inputs, &decoded) {
                (Inputs::Wide(format), _) => {
                    let factors = Factors { format, rule: self.rule, a: &a, b: &b };
                    factors.add(&mut cx.registers, addends, sums);
                }
                // An H100 sums all 32 products as one block.
                (Inputs::Fp8([_, format]), Some(a)) => {
                    add_fp8(a, &fp8_operand(format, &b), 32, cx, addends, sums);
                }
                (Inputs::Fp8(_), None) => unreachable!("A was decoded"),
            }
        }
        Ok(())
    }
}
