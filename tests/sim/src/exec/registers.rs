//! A warp's registers, as rows of 32 lanes that the compiler vectorises.

use super::{ALL_LANES, Predicate, WARP};
use crate::ptx::Type;

pub type Row = [u32; WARP];

/// A row that does not straddle more cache lines than it must.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct AlignedRow(pub Row);

/// The index of a row. A 64-bit register keeps its high halves in the next row. Above a narrower
/// value, a row holds anything.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Reg(pub u32);

impl Reg {
    #[inline(always)]
    pub fn high(self) -> Reg {
        Reg(self.0 + 1)
    }
}

/// A value that a lane can hold.
pub trait Lane: Copy + Default + Send + Sync + 'static {
    const BITS: u32;
    fn from_bits(bits: u64) -> Self;
    /// Sign-extended, if the type is signed.
    fn to_bits(self) -> u64;
}

macro_rules! lanes {
    ($($ty:ty, $bits:expr, $from:expr, $to:expr;)*) => {$(
        impl Lane for $ty {
            const BITS: u32 = $bits;
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                $from(bits)
            }
            #[inline(always)]
            fn to_bits(self) -> u64 {
                $to(self)
            }
        }
    )*};
    ($($ty:ty),*) => { lanes! { $($ty, <$ty>::BITS, |bits| bits as $ty, |x| x as u64;)* } };
}

lanes!(u16, i16, u32, i32, u64, i64);
lanes! {
    // True is all ones, so that predicates share the bitwise instructions.
    bool, 1, |bits| bits as u32 != 0, |x| u64::from(x).wrapping_neg();
    f32, 32, |bits| f32::from_bits(bits as u32), |x| f32::to_bits(x).into();
    f64, 64, f64::from_bits, f64::to_bits;
}

/// Like `array::from_fn`, but certain to be inlined.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; WARP] {
    let mut values = [T::default(); WARP];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub struct Registers<'a> {
    pub rows: &'a mut [AlignedRow],
    /// The lanes that writes reach.
    pub active: u32,
}

impl Registers<'_> {
    #[inline(always)]
    pub fn row(&self, reg: Reg) -> &Row {
        &self.rows[reg.0 as usize].0
    }

    #[inline(always)]
    pub fn set_row(&mut self, reg: Reg, values: &Row) {
        let (row, active) = (&mut self.rows[reg.0 as usize].0, self.active);
        if active == ALL_LANES {
            *row = *values;
        } else {
            for lane in 0..WARP {
                let keep = u32::from(active & 1 << lane == 0).wrapping_neg();
                row[lane] = row[lane] & keep | values[lane] & !keep;
            }
        }
    }

    /// A function from a lane to its value.
    #[inline(always)]
    pub fn read<T: Lane>(&self, reg: Reg) -> impl Fn(usize) -> T {
        let low = self.row(reg);
        let high = if T::BITS == 64 { self.row(reg.high()) } else { low };
        move |lane| T::from_bits(u64::from(high[lane]) << 32 | u64::from(low[lane]))
    }

    /// The values of a type that is known only at run time.
    pub fn extended(&self, reg: Reg, ty: Type) -> [u64; WARP] {
        if ty.bits() == 64 {
            return each_lane(self.read(reg));
        }
        self.row(reg).map(|bits| ty.extend(bits.into()))
    }

    #[inline(always)]
    pub fn write<T: Lane>(&mut self, reg: Reg, values: &[T; WARP]) {
        self.set_row(reg, &each_lane(|lane| values[lane].to_bits() as u32));
        if T::BITS == 64 {
            self.set_row(reg.high(), &each_lane(|lane| (values[lane].to_bits() >> 32) as u32));
        }
    }

    /// The active lanes in which a predicate holds.
    #[inline(always)]
    pub fn ballot(&self, predicate: Predicate) -> u32 {
        let row = self.row(predicate.reg);
        let set = (0..WARP).fold(0, |set, lane| set | row[lane] & 1 << lane);
        self.active & if predicate.negated { !set } else { set }
    }
}
