//! Loads, stores, atomics and asynchronous copies.
//!
//! Blocks run on several host threads, so memory is reached through relaxed atomics, which cost no
//! more than plain moves.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{self, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::decoder::{Address, Decoded, Decoder};
use crate::exec::{Access, Action, AsyncCopy, Reg, Row, WARP, action, each_lane, resolve, window};
use crate::ptx::{Operand, Space, Type};

/// An access is at most 16 bytes, and so at most four pieces of up to 32 bits.
const MAX_PIECES: usize = 4;

/// Reads piece `index` of `BYTES` bytes.
///
/// # Safety
/// The piece must lie within an access that `Context::locate` has checked.
#[inline(always)]
pub unsafe fn read<const BYTES: usize>(start: *mut u8, index: usize) -> u32 {
    // SAFETY: the access is in bounds and aligned to its size, so each piece of it is.
    unsafe {
        let at = start.add(index * BYTES);
        match BYTES {
            1 => AtomicU8::from_ptr(at).load(Relaxed).into(),
            2 => AtomicU16::from_ptr(at.cast()).load(Relaxed).into(),
            _ => AtomicU32::from_ptr(at.cast()).load(Relaxed),
        }
    }
}

/// # Safety
/// As for [`read`].
#[inline(always)]
pub unsafe fn write<const BYTES: usize>(start: *mut u8, index: usize, value: u32) {
    // SAFETY: as in `read`.
    unsafe {
        let at = start.add(index * BYTES);
        match BYTES {
            1 => AtomicU8::from_ptr(at).store(value as u8, Relaxed),
            2 => AtomicU16::from_ptr(at.cast()).store(value as u16, Relaxed),
            _ => AtomicU32::from_ptr(at.cast()).store(value, Relaxed),
        }
    }
}

/// Takes the modifiers that only steer caches, which are not simulated.
fn skip_cache_hints(d: &mut Decoder) {
    let hints = [
        "volatile",
        "nc",
        "ca",
        "cg",
        "cs",
        "lu",
        "cv",
        "wb",
        "wt",
        "L1::evict_first",
        "L1::evict_last",
        "L1::no_allocate",
        "L2::64B",
        "L2::128B",
        "L2::256B",
    ];
    while d.one_of(&hints).is_some() {}
}

fn vector<'a>(d: &mut Decoder<'a, '_>, ty: Type) -> Decoded<&'a [Operand<'a>]> {
    let length = d.one_of(&["v2", "v4"]).map_or(1, |name| if name == "v2" { 2 } else { 4 });
    let items = d.list()?;
    let fits = items.len() == length && (8..=128).contains(&(ty.bits() as usize * length));
    if fits { Ok(items) } else { Err(d.unknown()) }
}

fn note_store(d: &mut Decoder, space: Space, bytes: usize) {
    if matches!(space, Space::Shared | Space::Generic) {
        d.layout.shared.narrowest_store = d.layout.shared.narrowest_store.min(bytes);
    }
}

/// Calls a function that is generic over the size and the number of pieces.
macro_rules! by_pieces {
    ($ty:expr, $pieces:expr, $f:ident $arguments:tt) => {
        match ($ty.bits(), $pieces) {
            (8, 1) => $f::<1, 1> $arguments,
            (8, 2) => $f::<1, 2> $arguments,
            (8, _) => $f::<1, MAX_PIECES> $arguments,
            (16, 1) => $f::<2, 1> $arguments,
            (16, 2) => $f::<2, 2> $arguments,
            (16, _) => $f::<2, MAX_PIECES> $arguments,
            (_, 1) => $f::<4, 1> $arguments,
            (_, 2) => $f::<4, 2> $arguments,
            _ => $f::<4, MAX_PIECES> $arguments,
        }
    };
}

pub fn load(d: &mut Decoder) -> Decoded<Action> {
    skip_cache_hints(d);
    let (space, ty) = (d.space(), d.ty()?);
    // Each piece's row, and whether it is the low half of a register that it must fill.
    let mut pieces = Vec::new();
    for item in vector(d, ty)? {
        let destination = d.roomy_destination(item, ty.bits())?;
        pieces.push((destination.reg, destination.wide && ty.bits() < 64));
        pieces.extend((ty.bits() == 64).then_some((destination.reg.high(), false)));
    }
    let (address, signed) = (d.address(space)?, matches!(ty, Type::Signed(_)));
    Ok(by_pieces!(ty, pieces.len(), load_pieces(space, address, signed, pieces)))
}

fn load_pieces<const BYTES: usize, const N: usize>(
    space: Space,
    address: Address,
    signed: bool,
    pieces: Vec<(Reg, bool)>,
) -> Action {
    action(
        #[inline(always)]
        move |cx| {
            let mut rows = [[0; WARP]; N];
            let (addresses, first) = (address.read(&cx.registers), cx.first_lane());
            // No one writes a parameter, so one lane can read it for all that want the same.
            let uniform = space == Space::Param
                && addresses.iter().fold(0, |bits, at| bits | at ^ addresses[first]) == 0;
            let lanes = if uniform { 1 << first } else { cx.registers.active };
            cx.locate(
                lanes,
                space,
                &addresses,
                BYTES * N,
                Access::Read,
                #[inline(always)]
                |lane, start| {
                    for (index, row) in rows.iter_mut().enumerate() {
                        // SAFETY: the access is `N` pieces long.
                        row[lane] = unsafe { read::<BYTES>(start, index) };
                    }
                },
            )?;
            for (row, &(reg, fill)) in rows.iter_mut().zip(&pieces) {
                if uniform {
                    *row = [row[first]; WARP];
                }
                if signed {
                    let spare = 32 - 8 * BYTES;
                    *row = each_lane(|lane| ((row[lane] << spare) as i32 >> spare) as u32);
                }
                cx.registers.set_row(reg, row);
                if fill {
                    let high =
                        each_lane(|lane| if signed { (row[lane] as i32 >> 31) as u32 } else { 0 });
                    cx.registers.set_row(reg.high(), &high);
                }
            }
            Ok(())
        },
    )
}

/// A store that `is_wrong` adds one to the top byte of each piece that it writes to global memory.
pub fn store(d: &mut Decoder, is_wrong: bool) -> Decoded<Action> {
    skip_cache_hints(d);
    let (space, ty) = (d.space(), d.ty()?);
    if matches!(space, Space::Param | Space::Const) {
        return Err("function calls are not simulated: use __forceinline__".into());
    }
    let address = d.address(space)?;
    let mut pieces = Vec::new();
    let items = vector(d, ty)?;
    for item in items {
        let reg = d.source_in(item, ty.bits())?;
        pieces.push(reg);
        pieces.extend((ty.bits() == 64).then_some(reg.high()));
    }
    note_store(d, space, items.len() * ty.bits() as usize / 8);
    Ok(by_pieces!(ty, pieces.len(), store_pieces(space, address, pieces, is_wrong)))
}

fn store_pieces<const BYTES: usize, const N: usize>(
    space: Space,
    address: Address,
    pieces: Vec<Reg>,
    is_wrong: bool,
) -> Action {
    action(
        #[inline(always)]
        move |cx| {
            let mut rows: [Row; N] = std::array::from_fn(|index| *cx.registers.row(pieces[index]));
            let (lanes, addresses) = (cx.registers.active, address.read(&cx.registers));
            if is_wrong {
                let home = if space == Space::Generic {
                    resolve(addresses[cx.first_lane()]).0
                } else {
                    space
                };
                let error = u32::from(home == Space::Global) << (8 * BYTES - 8);
                rows.as_flattened_mut().iter_mut().for_each(|x| *x = x.wrapping_add(error));
            }
            cx.locate(
                lanes,
                space,
                &addresses,
                BYTES * N,
                Access::Write,
                #[inline(always)]
                |lane, start| {
                    for (index, row) in rows.iter().enumerate() {
                        // SAFETY: the access is `N` pieces long.
                        unsafe { write::<BYTES>(start, index, row[lane]) };
                    }
                },
            )
        },
    )
}

pub fn atomic(d: &mut Decoder) -> Decoded<Action> {
    d.one_of(&["relaxed", "acquire", "release", "acq_rel"]);
    d.one_of(&["cta", "gpu", "sys"]);
    let name = d.require(&["add", "min", "max", "inc", "and", "or", "xor", "exch", "cas"])?;
    let (space, ty) = (d.space(), d.ty()?);
    let update: fn(u64, u64, u64) -> u64 = match (name, ty) {
        ("add", Type::F32) => {
            |old, b, _| (f32::from_bits(old as u32) + f32::from_bits(b as u32)).to_bits().into()
        }
        _ if ty.is_float() || ty.bits() < 32 => return Err(d.unknown()),
        ("add", _) => |old, b, _| old.wrapping_add(b),
        ("min", Type::Signed(_)) => |old, b, _| (old as i64).min(b as i64) as u64,
        ("max", Type::Signed(_)) => |old, b, _| (old as i64).max(b as i64) as u64,
        ("min", _) => |old, b, _| old.min(b),
        ("max", _) => |old, b, _| old.max(b),
        ("inc", _) => |old, b, _| if old >= b { 0 } else { old + 1 },
        ("and", _) => |old, b, _| old & b,
        ("or", _) => |old, b, _| old | b,
        ("xor", _) => |old, b, _| old ^ b,
        ("exch", _) => |_, b, _| b,
        _ => |old, b, c| if old == b { c } else { old },
    };
    let (bits, size) = (ty.bits(), ty.bits() as usize / 8);
    let result = if d.name == "atom" { d.operand()? } else { &Operand::Name("_", 0) };
    let (result, address, b) =
        (d.roomy_destination(result, bits)?, d.address(space)?, d.source(bits)?);
    let c = if name == "cas" { d.source(bits)? } else { b };
    note_store(d, space, size);
    Ok(Box::new(move |cx| {
        let [b, c] = [b, c].map(|reg| cx.registers.extended(reg, ty));
        let (lanes, addresses) = (cx.registers.active, address.read(&cx.registers));
        let mut olds = [0; WARP];
        cx.locate(lanes, space, &addresses, size, Access::Atomic, |lane, at| {
            let new = |old| update(ty.extend(old), b[lane], c[lane]);
            // SAFETY: `at` points to `size` aligned bytes.
            let old = unsafe {
                match size {
                    8 => AtomicU64::from_ptr(at.cast())
                        .fetch_update(SeqCst, SeqCst, |old| Some(new(old)))
                        .ok(),
                    _ => AtomicU32::from_ptr(at.cast())
                        .fetch_update(SeqCst, SeqCst, |old| Some(new(old.into()) as u32))
                        .ok()
                        .map(u64::from),
                }
            };
            olds[lane] = old.expect("the update always gives a value");
        })?;
        result.write(&mut cx.registers, &olds);
        Ok(())
    }))
}

pub fn fence(d: &mut Decoder) -> Decoded<Action> {
    d.one_of(&["sc", "acq_rel"]);
    d.require(&["cta", "cluster", "gl", "gpu", "sys"])?;
    Ok(Box::new(|_| {
        atomic::fence(SeqCst);
        Ok(())
    }))
}

/// A prefetch only steers caches, and never faults.
pub fn prefetch(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"])?;
    let space = d.space();
    d.address(space)?;
    Ok(Box::new(|_| Ok(())))
}

pub fn convert_address(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["u64"])?;
    let start = window(d.space());
    let shift = if d.flag("to") { start.wrapping_neg() } else { start };
    d.map1(move |address: u64| address.wrapping_add(shift))
}

pub fn copy(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["async"])?;
    if let Some(step) = d.one_of(&["commit_group", "wait_group", "wait_all"]) {
        let keep = if step == "wait_group" { d.integer()? as u32 } else { 0 };
        let (commits, waits) = (step != "wait_group", step != "commit_group");
        return Ok(Box::new(move |cx| {
            if commits {
                cx.commit_copies();
            }
            if waits {
                cx.wait_for_copies(keep);
            }
            Ok(())
        }));
    }
    skip_cache_hints(d);
    if (d.space(), d.space()) != (Space::Shared, Space::Global) {
        return Err(d.unknown());
    }
    let (to, from, size) = (d.address(Space::Shared)?, d.address(Space::Global)?, d.integer()?);
    if !matches!(size, 4 | 8 | 16) {
        return Err(format!("a copy of {size} bytes"));
    }
    // The last operand is either the source's size or a predicate that says to ignore the source.
    let ignores =
        matches!(d.peek(0), Some(&Operand::Register(r)) if d.body.registers[r] == Type::Pred);
    let last = if d.peek(0).is_some() { d.source(32)? } else { d.constant(size) };
    note_store(d, Space::Shared, size as usize);
    Ok(action(
        #[inline(always)]
        move |cx| {
            let last = cx.registers.row(last);
            cx.start_copies(&AsyncCopy {
                destinations: to.read(&cx.registers),
                sources: from.read(&cx.registers),
                source_sizes: if ignores {
                    each_lane(|lane| !last[lane] & size as u32)
                } else {
                    *last
                },
                size: size as usize,
            })
        },
    ))
}
