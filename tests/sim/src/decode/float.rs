//! Floating-point arithmetic. An `.approx` instruction gives the host's nearly exact result.

use super::decoder::{Decoded, Decoder};
use crate::exec::Action;
use crate::format::{Format, Rounding, canonical};
use crate::ptx::Type;

/// How an instruction reads and writes its values.
#[derive(Clone, Copy, PartialEq)]
pub struct Style {
    pub format: Format,
    pub rounding: Rounding,
    /// `.ftz`
    pub flush: bool,
    /// `.sat`
    pub saturate: bool,
    pub relu: bool,
}

impl Style {
    pub const fn plain(format: Format) -> Style {
        Style { format, rounding: Rounding::Nearest, flush: false, saturate: false, relu: false }
    }

    pub fn parse(d: &mut Decoder, format: Format) -> Style {
        let rounding = d.modifier(Rounding::named).unwrap_or(Rounding::Nearest);
        Style {
            format,
            rounding,
            flush: d.flag("ftz"),
            saturate: d.flag("sat"),
            relu: d.flag("relu"),
        }
    }

    #[inline(always)]
    pub fn read(self, bits: u64) -> f64 {
        let x = self.format.decode(bits);
        if self.flush { self.format.flush(x) } else { x }
    }

    #[inline(always)]
    pub fn write(self, exact: f64) -> u64 {
        let x = self.format.round(exact, self.rounding);
        let x = if self.flush { self.format.flush(x) } else { x };
        self.format.encode(match x {
            1.0.. if self.saturate => 1.0,
            ..=0.0 if self.saturate || self.relu => 0.0,
            _ if self.saturate && x.is_nan() => 0.0,
            _ => x,
        })
    }
}

#[inline(always)]
fn minimum(a: f64, b: f64) -> f64 {
    if a < b || b.is_nan() || a == b && a.is_sign_negative() { a } else { b }
}

#[inline(always)]
fn maximum(a: f64, b: f64) -> f64 {
    -minimum(-a, -b)
}

/// An operation, worked out precisely enough to be rounded once.
type Exact = fn(Rounding, [f64; 3]) -> f64;

pub fn decode(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let format = Format::of(ty).ok_or_else(|| d.unknown())?;
    let style = Style::parse(d, format);
    if format == Format::F64 && style.rounding != Rounding::Nearest {
        return Err(d.unknown());
    }
    let keep_nan = matches!(d.name, "min" | "max") && d.flag("NaN");
    if matches!(d.name, "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh") {
        d.one_of(&["approx", "full"]);
    }
    if !keep_nan && let Some(action) = common(d, style) {
        return action;
    }
    let (arity, exact): (usize, Exact) = match (d.name, format) {
        ("add", Format::F64) => (2, |_, [a, b, _]| a + b),
        ("sub", Format::F64) => (2, |_, [a, b, _]| a - b),
        ("fma" | "mad", Format::F64) => (3, |_, [a, b, c]| a.mul_add(b, c)),
        ("add", _) => (2, |r, [a, b, _]| r.sum(a, b)),
        ("sub", _) => (2, |r, [a, b, _]| r.sum(a, -b)),
        ("fma" | "mad", _) => (3, |r, [a, b, c]| r.sum(a * b, c)),
        ("mul", _) => (2, |_, [a, b, _]| a * b),
        ("div", _) => (2, |_, [a, b, _]| a / b),
        ("min", _) => (2, |_, [a, b, _]| minimum(a, b)),
        ("max", _) => (2, |_, [a, b, _]| maximum(a, b)),
        ("copysign", _) => (2, |_, [a, b, _]| b.copysign(a)),
        ("abs", _) => (1, |_, [a, ..]| a.abs()),
        ("neg", _) => (1, |_, [a, ..]| -a),
        ("rcp", _) => (1, |_, [a, ..]| a.recip()),
        ("sqrt", _) => (1, |_, [a, ..]| a.sqrt()),
        ("rsqrt", _) => (1, |_, [a, ..]| a.sqrt().recip()),
        ("ex2", _) => (1, |_, [a, ..]| a.exp2()),
        ("lg2", _) => (1, |_, [a, ..]| a.log2()),
        ("sin", _) => (1, |_, [a, ..]| a.sin()),
        ("cos", _) => (1, |_, [a, ..]| a.cos()),
        ("tanh", _) => (1, |_, [a, ..]| a.tanh()),
        _ => return Err(d.unknown()),
    };
    d.scalar(ty, &[ty; 3][..arity], move |[a, b, c, _]| {
        each_half(ty, |shift| {
            let values = [a, b, c].map(|bits| style.read(bits >> shift));
            let nan = keep_nan && values.iter().any(|x| x.is_nan());
            style.write(if nan { f64::NAN } else { exact(style.rounding, values) })
        })
    })
}

/// Calls `f` with the bit offset of each value in a type, and packs the results.
pub fn each_half(ty: Type, f: impl Fn(u32) -> u64) -> u64 {
    if matches!(ty, Type::F16x2 | Type::Bf16x2) { f(16) << 16 | f(0) & 0xffff } else { f(0) }
}

/// Vectorised forms of the `f32` instructions that kernels spend their time in.
fn common(d: &mut Decoder, style: Style) -> Option<Decoded<Action>> {
    const PLAIN: Style = Style::plain(Format::F32);
    const FLUSH: Style = Style { flush: true, ..PLAIN };
    const DOWN: Style = Style { rounding: Rounding::Down, ..PLAIN };
    let flush = |x: f32| if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x };
    Some(match (d.name, style) {
        ("add", PLAIN) => d.map2(|a: f32, b: f32| canonical(a + b)),
        ("sub", PLAIN) => d.map2(|a: f32, b: f32| canonical(a - b)),
        ("mul", PLAIN) => d.map2(|a: f32, b: f32| canonical(a * b)),
        ("div", PLAIN) => d.map2(|a: f32, b: f32| canonical(a / b)),
        ("fma", PLAIN) => d.map3(|a: f32, b, c| canonical(a.mul_add(b, c))),
        ("min", PLAIN) => d.map2(|a: f32, b: f32| canonical(minimum(a.into(), b.into()) as f32)),
        ("max", PLAIN) => d.map2(|a: f32, b: f32| canonical(maximum(a.into(), b.into()) as f32)),
        ("copysign", PLAIN) => d.map2(|a: f32, b: f32| b.copysign(a)),
        ("abs", PLAIN) => d.map1(f32::abs),
        ("neg", PLAIN) => d.map1(|a: f32| -a),
        ("sqrt", PLAIN) => d.map1(|a: f32| canonical(a.sqrt())),
        ("rcp", PLAIN) => d.map1(|a: f32| canonical(a.recip())),
        ("rcp", FLUSH) => d.map1(move |a: f32| canonical(flush(flush(a).recip()))),
        ("tanh", PLAIN) => d.map1(|a: f32| canonical(f64::from(a).tanh() as f32)),
        // These two are in every `expf`.
        ("ex2", FLUSH) => d.map1(move |a: f32| canonical(flush(a.exp2()))),
        ("fma", DOWN) => d.map3(
            #[inline(always)]
            |a: f32, b: f32, c: f32| {
                DOWN.write(Rounding::Down.sum(f64::from(a) * f64::from(b), c.into())) as u32
            },
        ),
        _ => return None,
    })
}
