//! The types of a tensor's elements, and the Rust types that match them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// An elementwise op on two dtypes gives the one that is listed later here, except that F16 with
/// BF16 gives F32. There is no `bool`: comparisons give U8.
///
/// ```
/// use halfstep::{DType, Device, Tensor};
///
/// let x = Tensor::ones(&[4], DType::BF16, Device::Cpu)?;
/// assert_eq!(x.dtype().size(), 2);
/// assert_eq!((&x + x.to_dtype(DType::F16)?)?.dtype(), DType::F32);
/// assert_eq!(x.gt(0)?.dtype(), DType::U8);
/// # Ok::<(), halfstep::Error>(())
/// ```
// Type promotion relies on the order of the variants, and `kernels/array.cuh` repeats that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Unsigned bytes, which also serve as booleans.
    U8,
    /// 32-bit integers.
    I32,
    /// 64-bit integers.
    I64,
    /// IEEE half precision: 5 exponent and 10 fraction bits.
    F16,
    /// bfloat16: 8 exponent and 7 fraction bits.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision, on the CPU only.
    F64,
}

impl DType {
    /// The size of one element, in bytes.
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

    /// The dtype in which kernels compute on these elements, which PyTorch calls `opmath_type`.
    pub(crate) fn wide(self) -> Self {
        self.max(if self.is_float() { Self::F32 } else { Self::I64 })
    }

    /// The value that `x` has after a cast to this dtype.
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

    /// The dtype of the result of an op on this dtype and `other`, as in `torch.promote_types`.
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

/// A Rust type that a tensor can hold. [`Tensor::from_slice`](crate::Tensor::from_slice) and
/// [`Tensor::to_vec`](crate::Tensor::to_vec) take any of them.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The dtype of a tensor that holds this type.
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
