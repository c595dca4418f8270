//! Moves, logic, shifts and bit fields.

use super::decoder::{Decoded, Decoder, map3, sequence, with_integer, with_word};
use crate::exec::{Action, action, each_lane};
use crate::ptx::{Operand, Type};

const U32: Type = Type::Unsigned(32);

pub fn mov(d: &mut Decoder) -> Decoded<Action> {
    let bits = d.ty()?.bits();
    match (d.peek(0), d.peek(1)) {
        (Some(Operand::List(_)), _) => unpack(d, bits),
        (_, Some(Operand::List(_))) => pack(d, bits),
        _ => copy(d, bits),
    }
}

pub fn copy(d: &mut Decoder, bits: u32) -> Decoded<Action> {
    let (r, a) = (d.destination(bits)?, d.source(bits)?);
    Ok(with_word!(bits, T => map3(r, [a; 3], |a: T, _: T, _: T| a)))
}

fn part_width(d: &Decoder, bits: u32, parts: usize) -> Decoded<u32> {
    if matches!(parts, 2 | 4) { Ok(bits / parts as u32) } else { Err(d.unknown()) }
}

fn pack(d: &mut Decoder, bits: u32) -> Decoded<Action> {
    let (r, parts) = (d.destination(bits)?, d.list()?);
    let width = part_width(d, bits, parts.len())?;
    let parts: Vec<_> =
        parts.iter().map(|part| d.source_in(part, width)).collect::<Decoded<_>>()?;
    Ok(action(
        #[inline(always)]
        move |cx| {
            let mut rows = [[0; 32]; 2];
            for (part, offset) in parts.iter().zip((0..).step_by(width as usize)) {
                for (packed, value) in rows[offset / 32].iter_mut().zip(cx.registers.row(*part)) {
                    *packed |= (value & u32::MAX >> (32 - width)) << (offset % 32);
                }
            }
            cx.registers.set_row(r, &rows[0]);
            if bits == 64 {
                cx.registers.set_row(r.high(), &rows[1]);
            }
            Ok(())
        },
    ))
}

fn unpack(d: &mut Decoder, bits: u32) -> Decoded<Action> {
    let (parts, whole) = (d.list()?, d.source(bits)?);
    let width = part_width(d, bits, parts.len())?;
    let moves = parts.iter().zip((0..).step_by(width as usize)).map(|(part, offset)| {
        let row = if offset < 32 { whole } else { whole.high() };
        let shift = move |a: u32, _: u32, _: u32| a >> (offset % 32);
        Ok(map3(d.destination_in(part, width)?, [row; 3], shift))
    });
    Ok(sequence(moves.collect::<Decoded<_>>()?))
}

pub fn logic(d: &mut Decoder) -> Decoded<Action> {
    let bits = d.ty()?.bits();
    let (r, a) = (d.destination(bits)?, d.source(bits)?);
    let b = if d.name == "not" { d.constant(u64::MAX) } else { d.source(bits)? };
    Ok(match d.name {
        "and" => with_word!(bits, T => map3(r, [a, b, b], |a: T, b: T, _: T| a & b)),
        "or" => with_word!(bits, T => map3(r, [a, b, b], |a: T, b: T, _: T| a | b)),
        "xor" | "not" => with_word!(bits, T => map3(r, [a, b, b], |a: T, b: T, _: T| a ^ b)),
        _ => {
            let (c, table) = (d.source(32)?, d.integer()?);
            action(move |cx| {
                let [a, b, c] = [a, b, c].map(|reg| cx.registers.row(reg));
                let pick = |x: u32, set: u32| if set != 0 { x } else { !x };
                let result = each_lane(|l| {
                    let terms = (0..8).filter(|row| table >> row & 1 != 0);
                    terms.fold(0, |r, row| {
                        r | pick(a[l], row & 4) & pick(b[l], row & 2) & pick(c[l], row & 1)
                    })
                });
                cx.registers.set_row(r, &result);
                Ok(())
            })
        }
    })
}

pub fn shift(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    match d.name {
        "shl" => with_word!(ty.bits(), T => d.map2(T::unbounded_shl)),
        "shr" => with_integer!(d, ty, T => d.map2(T::unbounded_shr)),
        _ => {
            let left = d.require(&["l", "r"])? == "l";
            let mask = if d.require(&["wrap", "clamp"])? == "wrap" { 31 } else { u32::MAX };
            d.map3(move |low: u32, high: u32, n: u32| {
                let n = (n & mask).min(32);
                ((u64::from(high) << 32 | u64::from(low)) >> if left { 32 - n } else { n }) as u32
            })
        }
    }
}

pub fn field(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let (bits, signed) = (ty.bits(), matches!(ty, Type::Signed(_)));
    let ones = |length: u64| !u64::MAX.unbounded_shl(length as u32);
    match d.name {
        "popc" => d.scalar(U32, &[ty], |[a, ..]| a.count_ones().into()),
        "clz" => d.scalar(U32, &[ty], move |[a, ..]| (a.leading_zeros() + bits - 64).into()),
        "brev" => d.scalar(ty, &[ty], move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let as_shift = d.flag("shiftamt");
            d.scalar(U32, &[ty], move |[a, ..]| {
                let top = if signed && (a as i64) < 0 { !a } else { a }.checked_ilog2();
                top.map_or(u32::MAX, |top| if as_shift { bits - 1 - top } else { top }).into()
            })
        }
        "bfe" if ty == U32 => d.map3(|a: u32, start: u32, n: u32| {
            a.unbounded_shr(start & 0xff) & !u32::MAX.unbounded_shl(n & 0xff)
        }),
        "bfe" => d.scalar(ty, &[ty, U32, U32], move |[a, start, length, _]| {
            let (start, length) = (start as u32 & 0xff, length & 0xff);
            if !signed {
                return a.unbounded_shr(start) & ones(length);
            }
            let spare = 64u32.saturating_sub(length as u32);
            (a as i64).unbounded_shr(start).unbounded_shl(spare).unbounded_shr(spare) as u64
        }),
        "bfi" => d.scalar(ty, &[ty, ty, U32, U32], move |[field, base, start, length]| {
            let place = |x: u64| x.unbounded_shl(start as u32 & 0xff);
            base & !place(ones(length & 0xff)) | place(field & ones(length & 0xff))
        }),
        _ => d.map3(|a: u32, b: u32, selectors: u32| {
            (0..4).fold(0, |result, position| {
                let selector = selectors >> (4 * position);
                let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3)) & 0xff;
                result | if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff } << (8 * position)
            })
        }),
    }
}
