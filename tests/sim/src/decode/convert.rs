//! `cvt`, between any two integer and floating-point types.

use half::f16;

use super::bits;
use super::decoder::{Decoded, Decoder};
use super::float::Style;
use crate::exec::Action;
use crate::format::{Format, Rounding, canonical, widen_f16};
use crate::fp8::Fp8;
use crate::ptx::{Operand, Type};

pub fn decode(d: &mut Decoder) -> Decoded<Action> {
    if let Some(format) = d.modifier(|name| Fp8::named(name.strip_suffix("x2")?)) {
        for required in ["rn", "satfinite", "f32"] {
            d.require(&[required])?;
        }
        return d.map2(move |a, b| u16::from_be_bytes([format.encode(a), format.encode(b)]));
    }
    let (to, from) = (d.ty()?, d.ty()?);
    let whole = d.modifier(|name| Rounding::named(name.strip_suffix('i')?));
    match (Format::of(to), Format::of(from), whole) {
        (None, None, None) => integer_to_integer(d, to, from),
        (Some(format), None, None) => integer_to_float(d, to, from, format),
        (None, Some(format), Some(rounding)) => float_to_integer(d, to, from, format, rounding),
        (Some(format), Some(source), _) => {
            let style = Style::parse(d, format);
            if whole.is_none()
                && let Some(action) = common(d, to, from, style)
            {
                return action;
            }
            // `.ftz` concerns only the sides that are `f32`.
            let input = Style { flush: style.flush && from == Type::F32, ..Style::plain(source) };
            let output = Style { flush: style.flush && to == Type::F32, ..style };
            let convert = move |bits| {
                let x = input.read(bits);
                output.write(whole.map_or(x, |rounding| rounding.to_integer(x)))
            };
            match to {
                Type::F16x2 | Type::Bf16x2 => {
                    d.scalar(to, &[from; 2], move |[a, b, ..]| convert(a) << 16 | convert(b))
                }
                _ => d.scalar(to, &[from], move |[a, ..]| convert(a)),
            }
        }
        _ => Err(d.unknown()),
    }
}

/// Vectorised forms of the conversions that kernels spend their time in.
fn common(d: &mut Decoder, to: Type, from: Type, style: Style) -> Option<Decoded<Action>> {
    let to_f16 =
        |x: f32| if x.is_nan() { 0x7fff } else { u32::from(f16::from_f32_const(x).to_bits()) };
    let to_bf16 = |x: f32| {
        let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16;
        if x.is_nan() { 0x7fff } else { rounded }
    };
    let plain = Style::plain(style.format);
    Some(match (to, from) {
        (Type::F32, Type::F32) if style == Style { saturate: true, ..plain } => {
            d.map1(|x: f32| if x > 0.0 { x.min(1.0) } else { 0.0 })
        }
        _ if style != plain => return None,
        (Type::F32, Type::F16) => d.map1(|bits| canonical(widen_f16(bits))),
        (Type::F16, Type::F32) => d.map1(to_f16),
        (Type::Bf16, Type::F32) => d.map1(to_bf16),
        (Type::F16x2, Type::F32) => d.map2(move |a, b| to_f16(a) << 16 | to_f16(b)),
        (Type::Bf16x2, Type::F32) => d.map2(move |a, b| to_bf16(a) << 16 | to_bf16(b)),
        _ => return None,
    })
}

/// The value of extended bits.
fn value(ty: Type, bits: u64) -> i128 {
    if let Type::Signed(_) = ty { (bits as i64).into() } else { bits.into() }
}

fn saturate(ty: Type, n: i128) -> u64 {
    let clamped = match ty {
        Type::Signed(bits) => n.clamp(-1 << (bits - 1), (1 << (bits - 1)) - 1),
        _ => n.clamp(0, (1 << ty.bits()) - 1),
    };
    clamped as u64
}

fn integer_to_integer(d: &mut Decoder, to: Type, from: Type) -> Decoded<Action> {
    if d.flag("sat") {
        return d.scalar(to, &[from], move |[a, ..]| saturate(to, value(from, a)));
    }
    // The register may be wider than the type.
    let fills =
        matches!(d.peek(0), Some(&Operand::Register(r)) if d.body.registers[r].bits() == to.bits());
    match (to.bits(), from) {
        (64, Type::Signed(32)) => d.map1(|a: i32| i64::from(a)),
        (64, Type::Unsigned(32)) => d.map1(|a: u32| u64::from(a)),
        (32, Type::Unsigned(16)) if fills => d.map1(|a: u16| u32::from(a)),
        (bits, _) if fills && bits <= from.bits() => bits::copy(d, bits),
        _ => d.scalar(to, &[from], |[a, ..]| a),
    }
}

fn integer_to_float(d: &mut Decoder, to: Type, from: Type, format: Format) -> Decoded<Action> {
    let style = Style::parse(d, format);
    match (from, format) {
        (Type::Signed(32), _) if style == Style::plain(Format::F32) => d.map1(|a: i32| a as f32),
        (Type::Unsigned(32), _) if style == Style::plain(Format::F32) => d.map1(|a: u32| a as f32),
        (_, Format::F64) if style.rounding != Rounding::Nearest => Err(d.unknown()),
        (_, Format::F64) => {
            d.scalar(to, &[from], move |[a, ..]| style.write(value(from, a) as f64))
        }
        _ => d.scalar(to, &[from], move |[a, ..]| {
            // Two parts that an `f64` holds exactly.
            let (n, low) = (value(from, a), a as u32);
            style.write(Rounding::Nearest.sum((n - i128::from(low)) as f64, low.into()))
        }),
    }
}

fn float_to_integer(
    d: &mut Decoder,
    to: Type,
    from: Type,
    format: Format,
    rounding: Rounding,
) -> Decoded<Action> {
    // It saturates with or without the modifier.
    d.flag("sat");
    let input = Style { flush: d.flag("ftz"), ..Style::plain(format) };
    let nan = if to.bits() == 64 || format == Format::F64 { 1 << (to.bits() - 1) } else { 0 };
    d.scalar(to, &[from], move |[a, ..]| {
        let x = rounding.to_integer(input.read(a));
        if x.is_nan() { nan } else { saturate(to, x as i128) }
    })
}
