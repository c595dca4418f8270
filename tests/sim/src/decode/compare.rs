//! Comparisons, and the selection that uses them.

use super::decoder::{Decoded, Decoder, map3, with_integer, with_word};
use super::float::{Style, each_half};
use crate::exec::Action;
use crate::format::{Format, power_of_two};
use crate::ptx::Type;

/// A comparison is the set of outcomes for which it holds.
#[derive(Clone, Copy)]
struct Outcomes {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Outcomes {
    fn named(name: &str) -> Option<Outcomes> {
        let (less, equal, greater) = match name {
            "lt" | "ltu" | "lo" => (true, false, false),
            "le" | "leu" | "ls" => (true, true, false),
            "eq" | "equ" => (false, true, false),
            "ne" | "neu" => (true, false, true),
            "ge" | "geu" | "hs" => (false, true, true),
            "gt" | "gtu" | "hi" => (false, false, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Outcomes { less, equal, greater, unordered: name.ends_with('u') || name == "nan" })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less
            | equal & self.equal
            | greater & self.greater
            | !(less | equal | greater) & self.unordered
    }
}

/// `setp`, and `set` for the 16-bit formats.
pub fn compare(d: &mut Decoder) -> Decoded<Action> {
    let outcomes = d.modifier(Outcomes::named).ok_or_else(|| d.unknown())?;
    let result = if d.name == "set" { d.ty()? } else { Type::Pred };
    let ty = d.ty()?;
    let Some(format) = Format::of(ty) else {
        if result != Type::Pred {
            return Err(d.unknown());
        }
        return with_integer!(d, ty, T => d.map2(move |a: T, b: T| outcomes.holds(a, b)));
    };
    let style = Style { flush: d.flag("ftz"), ..Style::plain(format) };
    if (result, style) == (Type::Pred, Style::plain(Format::F32)) {
        return d.map2(move |a: f32, b: f32| outcomes.holds(a, b));
    }
    let truth = Format::of(result).map_or(u64::MAX, |format| format.encode(1.0));
    d.scalar(result, &[ty; 2], move |[a, b, ..]| {
        each_half(ty, |shift| {
            truth * u64::from(outcomes.holds(style.read(a >> shift), style.read(b >> shift)))
        })
    })
}

pub fn select(d: &mut Decoder) -> Decoded<Action> {
    let bits = d.ty()?.bits();
    let (r, sources) = (d.destination(bits)?, [d.source(bits)?, d.source(bits)?, d.source(1)?]);
    Ok(with_word!(bits, T => map3(r, sources, |a: T, b: T, first: bool| if first { a } else { b })))
}

pub fn classify(d: &mut Decoder) -> Decoded<Action> {
    let class =
        d.require(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])?;
    let ty = d.ty()?;
    let format = Format::of(ty).ok_or_else(|| d.unknown())?;
    // Zero counts as normal.
    let test: fn(f64, bool) -> bool = match class {
        "finite" => |x, _| x.is_finite(),
        "infinite" => |x, _| x.is_infinite(),
        "number" => |x, _| !x.is_nan(),
        "notanumber" => |x, _| x.is_nan(),
        "normal" => |x, subnormal| x.is_finite() && !subnormal,
        _ => |_, subnormal| subnormal,
    };
    d.scalar(Type::Pred, &[ty], move |[bits, ..]| {
        let x = format.decode(bits);
        test(x, x != 0.0 && x.abs() < power_of_two(format.least_exponent())).into()
    })
}
