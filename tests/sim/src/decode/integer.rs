//! Integer arithmetic.

use super::decoder::{Decoded, Decoder, with_integer, with_word};
use crate::exec::{Action, WARP};
use crate::ptx::Type;

pub fn decode(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    if !matches!(ty, Type::Signed(16..) | Type::Unsigned(16..)) {
        return Err(d.unknown());
    }
    let carry_out = d.flag("cc");
    if carry_out || d.name.ends_with('c') {
        return with_carry(d, ty, carry_out);
    }
    let bits = ty.bits();
    match d.name {
        "add" => with_word!(bits, T => d.map2(T::wrapping_add)),
        "sub" => with_word!(bits, T => d.map2(T::wrapping_sub)),
        "neg" => with_word!(bits, T => d.map1(T::wrapping_neg)),
        "abs" => d.scalar(ty, &[ty], |[a, ..]| (a as i64).unsigned_abs()),
        "min" => with_integer!(d, ty, T => d.map2(T::min)),
        "max" => with_integer!(d, ty, T => d.map2(T::max)),
        // Dividing by zero is no fault. What it gives is unspecified.
        "div" => {
            with_integer!(d, ty, T => d.map2(|a: T, b| if b == 0 { !0 } else { a.wrapping_div(b) }))
        }
        "rem" => {
            with_integer!(d, ty, T => d.map2(|a: T, b| if b == 0 { !0 } else { a.wrapping_rem(b) }))
        }
        "mul24" if bits == 32 => {
            d.require(&["lo"])?;
            let narrow =
                if let Type::Signed(_) = ty { Type::Signed(24) } else { Type::Unsigned(24) };
            d.scalar(ty, &[narrow; 2], |[a, b, ..]| a.wrapping_mul(b))
        }
        "mul" | "mad" => multiply(d, ty),
        _ => Err(d.unknown()),
    }
}

fn multiply(d: &mut Decoder, ty: Type) -> Decoded<Action> {
    let (bits, adds) = (ty.bits(), d.name == "mad");
    let signed = |a: i32, b: i32| i64::from(a) * i64::from(b);
    let unsigned = |a: u32, b: u32| u64::from(a) * u64::from(b);
    match (d.require(&["lo", "hi", "wide"])?, adds, ty) {
        ("lo", false, _) => with_word!(bits, T => d.map2(T::wrapping_mul)),
        ("lo", true, _) => {
            with_word!(bits, T => d.map3(|a: T, b, c| a.wrapping_mul(b).wrapping_add(c)))
        }
        ("wide", false, Type::Signed(32)) => d.map2(signed),
        ("wide", false, Type::Unsigned(32)) => d.map2(unsigned),
        ("wide", true, Type::Signed(32)) => d.map3(move |a, b, c| signed(a, b).wrapping_add(c)),
        ("wide", true, Type::Unsigned(32)) => d.map3(move |a, b, c| unsigned(a, b).wrapping_add(c)),
        ("hi", false, Type::Signed(32)) => d.map2(move |a, b| (signed(a, b) >> 32) as i32),
        ("hi", false, Type::Unsigned(32)) => d.map2(move |a, b| (unsigned(a, b) >> 32) as u32),
        ("wide", ..) if bits == 64 => Err(d.unknown()),
        (half, ..) => {
            let (result, shift) = if half == "wide" { (Type::Unsigned(32), 0) } else { (ty, bits) };
            let sources = &[ty, ty, result][..2 + usize::from(adds)];
            d.scalar(result, sources, move |[a, b, c, _]| product(ty, a, b, shift).wrapping_add(c))
        }
    }
}

/// The full product of two extended values, shifted right.
fn product(ty: Type, a: u64, b: u64, shift: u32) -> u64 {
    let widen = |x: u64| if let Type::Signed(_) = ty { x as i64 as u128 } else { x.into() };
    (widen(a).wrapping_mul(widen(b)) >> shift) as u64
}

/// `add.cc`, `addc`, `sub.cc`, `subc`, `mad.cc` and `madc`.
fn with_carry(d: &mut Decoder, ty: Type, carry_out: bool) -> Decoded<Action> {
    let (name, bits, carry) = (d.name.trim_end_matches('c'), ty.bits(), d.layout.carry);
    let carry_in = if d.name.ends_with('c') { carry } else { d.constant(0) };
    let result = d.destination(bits)?;
    let (a, b, shift) = match name {
        "add" | "sub" => (d.source(bits)?, d.constant(1), 0),
        "mad" => (
            d.source(bits)?,
            d.source(bits)?,
            if d.require(&["lo", "hi"])? == "hi" { bits } else { 0 },
        ),
        _ => return Err(d.unknown()),
    };
    let (c, sign) = (d.source(bits)?, if name == "sub" { -1 } else { 1 });
    Ok(Box::new(move |cx| {
        let [a, b, c] = [a, b, c].map(|reg| cx.registers.extended(reg, ty));
        let unsigned = |x| i128::from(Type::Unsigned(bits).extend(x));
        let sums: [i128; WARP] = std::array::from_fn(|lane| {
            let term = unsigned(c[lane]) + i128::from(cx.registers.row(carry_in)[lane] & 1);
            unsigned(product(ty, a[lane], b[lane], shift)) + sign * term
        });
        with_word!(bits, T => cx.registers.write(result, &sums.map(|sum| sum as T)));
        if carry_out {
            cx.registers.write(carry, &sums.map(|sum| sum >> bits != 0));
        }
        Ok(())
    }))
}
