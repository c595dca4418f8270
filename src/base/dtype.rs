//! The types of elements.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
// The order is that of promotion, and `kernels/array.cuh` repeats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Bytes, also used for masks.
    U8,
    /// 32-bit integers.
    I32,
    /// 64-bit integers.
    I64,
    /// IEEE half precision: 5 exponent and 10 fraction bits.
    F16,
    /// Brain floating point: 8 exponent and 7 fraction bits.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision, on the CPU only.
    F64,
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self >= Self::F16
    }

    /// Whether this is F16 or BF16.
    pub(crate) fn has_16_bits(self) -> bool {
        self.size() == 2
    }

    /// The type in which kernels compute on these elements.
    pub(crate) fn wide(self) -> Self {
        self.max(if self.is_float() { Self::F32 } else { Self::I64 })
    }

    /// What a cast makes of `x`.
    pub(crate) fn nearest(self, x: f64) -> f64 {
        match self {
            Self::U8 => (x as u8).into(),
            Self::I32 => (x as i32).into(),
            Self::I64 => x as i64 as f64,
            Self::F16 => f16::from_f32(x as f32).into(),
            Self::BF16 => bf16::from_f32(x as f32).into(),
            Self::F32 => (x as f32).into(),
            Self::F64 => x,
        }
    }

    /// The type of a result that mixes the two.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::F16, Self::BF16) => Self::F32,
            (_, wider) => wider,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(u8 => U8, i32 => I32, i64 => I64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
