//! How CPU kernels read and write tensors: a run of elements at a time, converted between the
//! stored dtype and the type of the arithmetic. So each kernel is written once for all dtypes.

use std::marker::PhantomData;

use bytemuck::Pod;
use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::Tensor;
use crate::DType;
use crate::device::math::Number;
use crate::device::simd::{self, vectorized, vectorized_for};

/// A CPU tensor's storage from its first element on. Every access is checked against its end.
#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    start: *mut u8,
    bytes: usize,
    dtype: DType,
    tensor: PhantomData<&'a Tensor>,
}

// SAFETY: reads are of storage that nothing writes, and the writing methods are unsafe.
unsafe impl Sync for Host<'_> {}

impl Tensor {
    pub(crate) fn host(&self) -> Host<'_> {
        assert!(!self.is_cuda() && !self.is_meta());
        let bytes = self.storage.buffer.bytes - self.layout.offset * self.dtype().size();
        Host { start: self.address() as *mut u8, bytes, dtype: self.dtype(), tensor: PhantomData }
    }
}

/// Calls `function::<f64>` on F64 tensors and `function::<f32>` on other floats.
macro_rules! with_real {
    ($dtype:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {
        match $dtype {
            $crate::DType::F64 => $($function)::+::<f64>($($argument),*),
            _ => $($function)::+::<f32>($($argument),*),
        }
    };
}
pub(crate) use with_real;

/// Calls `function::<i64>` on integer tensors, and treats floats as [`with_real`] does.
macro_rules! with_number {
    ($dtype:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {
        match $dtype.wide() {
            $crate::DType::I64 => $($function)::+::<i64>($($argument),*),
            wide => $crate::tensor::host::with_real!(wide, $($function)::+($($argument),*)),
        }
    };
}
pub(crate) use with_number;

impl<'a> Host<'a> {
    fn pointer<T>(self, at: usize, len: usize) -> *mut T {
        assert!((at + len) * size_of::<T>() <= self.bytes && size_of::<T>() <= self.dtype.size());
        self.start.cast::<T>().wrapping_add(at)
    }

    /// Returns the stored elements `at..at + len`, unconverted.
    pub fn slice<T: Pod>(self, at: usize, len: usize) -> &'a [T] {
        // SAFETY: the range is inside initialized storage, and aligned since `T` is no wider than
        // the dtype. Writers promise that nothing reads what they write.
        unsafe { std::slice::from_raw_parts(self.pointer(at, len), len) }
    }

    /// Returns the stored elements `at..at + len` for writing.
    ///
    /// # Safety
    /// Nothing else may read or write these elements while the slice lives. That holds for a
    /// kernel's output, when each task keeps to its own part.
    pub unsafe fn slice_mut<T: Pod>(self, at: usize, len: usize) -> &'a mut [T] {
        // SAFETY: as in `slice`, and the caller promises that the access is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(at, len), len) }
    }

    /// Starts to bring the elements `at..at + len` into the cache. They need not exist.
    #[inline(always)]
    pub fn prefetch(self, at: usize, len: usize) {
        for byte in (0..len * self.dtype.size()).step_by(64) {
            simd::prefetch(self.start.wrapping_add(at * self.dtype.size() + byte));
        }
    }

    /// Prefetches for a kernel that writes row after row, and has come to the `len` elements at `at`.
    /// Other cores then give up their copies of a later row before the kernel reaches it.
    #[inline(always)]
    pub fn prefetch_later_output(self, at: usize, len: usize) {
        const AHEAD: usize = 1024;
        let later = self.start.wrapping_add((at + AHEAD) * self.dtype.size());
        for byte in (0..len * self.dtype.size()).step_by(64) {
            simd::prefetch_to_write(later.wrapping_add(byte));
        }
    }

    /// Fills `into` with the elements from `at` on.
    pub fn read<C: Number>(self, at: usize, into: &mut [C]) {
        let len = into.len();
        match self.dtype {
            dtype if dtype == C::DTYPE => into.copy_from_slice(self.slice(at, len)),
            DType::U8 => convert(self.slice::<u8>(at, len), into, C::of),
            DType::I32 => convert(self.slice::<i32>(at, len), into, C::of),
            DType::I64 => convert(self.slice::<i64>(at, len), into, C::of),
            DType::F32 => convert(self.slice::<f32>(at, len), into, C::of),
            DType::F64 => convert(self.slice::<f64>(at, len), into, C::of),
            DType::BF16 => convert(self.slice(at, len), into, |x| C::of(widen_bf16(x))),
            DType::F16 => {
                let from = self.slice::<f16>(at, len);
                let done = hardware::widen(from, into);
                convert(&from[done..], &mut into[done..], |x| C::of(x.to_f32_const()));
            }
        }
    }

    /// Returns as many elements from `at` on as `buffer` holds. They are converted into `buffer`, unless
    /// they already have its type.
    #[inline(always)]
    pub fn view<'b, C: Number>(self, at: usize, buffer: &'b mut [C]) -> &'b [C]
    where
        'a: 'b,
    {
        if self.dtype == C::DTYPE {
            return self.slice(at, buffer.len());
        }
        self.read(at, buffer);
        buffer
    }

    /// Stores `from` at `at`, rounding to nearest.
    ///
    /// # Safety
    /// The rule of [`Host::slice_mut`] must hold for the elements that are written.
    pub unsafe fn write<C: Number>(self, at: usize, from: &[C]) {
        let len = from.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                dtype if dtype == C::DTYPE => self.slice_mut(at, len).copy_from_slice(from),
                DType::U8 => convert(from, self.slice_mut(at, len), AsPrimitive::<u8>::as_),
                DType::I32 => convert(from, self.slice_mut(at, len), AsPrimitive::<i32>::as_),
                DType::I64 => convert(from, self.slice_mut(at, len), i64::of),
                DType::F32 => convert(from, self.slice_mut(at, len), f32::of),
                DType::F64 => convert(from, self.slice_mut(at, len), f64::of),
                DType::BF16 => convert(from, self.slice_mut(at, len), |x| round_bf16(f32::of(x))),
                DType::F16 => {
                    let into = self.slice_mut::<f16>(at, len);
                    let done = hardware::round(from, into);
                    convert(&from[done..], &mut into[done..], |x| f16::from_f32_const(f32::of(x)));
                }
            }
        }
    }

    /// Reads `rows` rows of `len` elements. They start at `at` and are `step` apart in the tensor, and
    /// are `stride` apart in `into`.
    pub fn read_rows<C: Number>(
        self,
        at: usize,
        step: usize,
        [rows, len]: [usize; 2],
        into: &mut [C],
        stride: usize,
    ) {
        vectorized_for(
            len,
            #[inline(always)]
            move |len| {
                for row in 0..rows {
                    // The processor's own prefetcher does not follow such long strides.
                    self.prefetch(at + (row + 1 + 256 / len.max(32)) * step, len);
                    let at = at + row * step;
                    let into = &mut into[row * stride..][..len];
                    match self.dtype {
                        dtype if dtype == C::DTYPE => into.copy_from_slice(self.slice(at, len)),
                        DType::BF16 => convert(self.slice(at, len), into, |x| C::of(widen_bf16(x))),
                        _ => self.read(at, into),
                    }
                }
            },
        );
    }

    /// Writes rows that are laid out as in [`Host::read_rows`].
    ///
    /// # Safety
    /// The rule of [`Host::slice_mut`] must hold for the elements that are written.
    pub unsafe fn write_rows<C: Number>(
        self,
        at: usize,
        step: usize,
        [rows, len]: [usize; 2],
        from: &[C],
        stride: usize,
    ) {
        vectorized_for(
            len,
            #[inline(always)]
            move |len| {
                for row in 0..rows {
                    let at = at + row * step;
                    let from = &from[row * stride..][..len];
                    // SAFETY: the caller's promise.
                    unsafe {
                        match self.dtype {
                            dtype if dtype == C::DTYPE => {
                                self.slice_mut(at, len).copy_from_slice(from)
                            }
                            DType::BF16 => {
                                convert(from, self.slice_mut(at, len), |x| round_bf16(f32::of(x)))
                            }
                            _ => self.write(at, from),
                        }
                    }
                }
            },
        );
    }

    /// Fills `into` with elements that are `stride` apart.
    pub fn gather<C: Number>(self, at: usize, stride: usize, into: &mut [C]) {
        for (i, part) in into.chunks_mut(STAGED).enumerate() {
            let from = (self, at + i * STAGED * stride, stride);
            self.staged(|stage| {
                // SAFETY: the stage is this call's own.
                unsafe { copy_strided(from, (stage, 0, 1), part.len()) };
                stage.read(0, part);
            });
        }
    }

    /// Stores `from` in elements that are `stride` apart.
    ///
    /// # Safety
    /// The rule of [`Host::slice_mut`] must hold for the elements that are written.
    pub unsafe fn scatter<C: Number>(self, at: usize, stride: usize, from: &[C]) {
        for (i, part) in from.chunks(STAGED).enumerate() {
            // SAFETY: the stage is this call's own, and the caller's promise covers the rest.
            self.staged(|stage| unsafe {
                stage.write(0, part);
                copy_strided((stage, 0, 1), (self, at + i * STAGED * stride, stride), part.len());
            });
        }
    }

    /// Lends `body` room for a few elements of this dtype.
    fn staged(self, body: impl FnOnce(Host)) {
        let mut room = [0u64; STAGED];
        body(Host { start: room.as_mut_ptr().cast(), bytes: size_of_val(&room), ..self });
    }

    /// Lets `fill` compute as many elements from `at` on as `buffer` holds. It computes them in
    /// place if they need no conversion, and otherwise in `buffer`.
    ///
    /// # Safety
    /// The rule of [`Host::slice_mut`] must hold for the elements that are written.
    #[inline(always)]
    pub unsafe fn fill<C: Number>(self, at: usize, buffer: &mut [C], fill: impl FnOnce(&mut [C])) {
        let direct = self.dtype == C::DTYPE;
        // SAFETY: the caller's promise.
        unsafe {
            fill(if direct { self.slice_mut(at, buffer.len()) } else { &mut *buffer });
            if !direct {
                self.write(at, buffer);
            }
        }
    }
}

/// Strided elements are converted this many at a time.
const STAGED: usize = 64;

/// A tensor, the index of a first element, and the stride between elements.
type Run<'a> = (Host<'a>, usize, usize);

/// Copies `len` elements without converting them.
///
/// # Safety
/// The rule of [`Host::slice_mut`] must hold for the elements that are written.
unsafe fn copy_strided(from: Run, to: Run, len: usize) {
    unsafe fn typed<T: Pod>((from, at, step): Run, (to, to_at, to_step): Run, len: usize) {
        let from = from.pointer::<T>(at, (len - 1) * step + 1);
        let to = to.pointer::<T>(to_at, (len - 1) * to_step + 1);
        // SAFETY: both spans were just checked, and the caller promises the rest.
        (0..len).for_each(|i| unsafe { *to.add(i * to_step) = *from.add(i * step) });
    }
    // SAFETY: the caller's promise.
    unsafe {
        match from.0.dtype.size() {
            1 => typed::<u8>(from, to, len),
            2 => typed::<u16>(from, to, len),
            4 => typed::<u32>(from, to, len),
            _ => typed::<u64>(from, to, len),
        }
    }
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], into: &mut [B], each: impl Fn(A) -> B) {
    vectorized(
        #[inline(always)]
        || {
            for (into, &from) in into.iter_mut().zip(from) {
                *into = each(from);
            }
        },
    );
}

// The `half` crate's BF16 conversions branch, which keeps loops over them from vectorizing.
#[inline(always)]
pub(crate) fn widen_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
pub(crate) fn round_bf16(x: f32) -> bf16 {
    let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16;
    bf16::from_bits(if x.is_nan() { 0x7fc0 } else { rounded as u16 })
}

/// FP16 conversion in hardware. Each function converts what it can, and returns how many elements.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) mod hardware {
    use bytemuck::{cast_slice, cast_slice_mut};

    use super::{DType, Number, f16};
    use crate::device::simd::{Level, level};

    fn usable<C: Number>() -> bool {
        C::DTYPE == DType::F32 && level() > Level::Portable
    }

    pub(super) fn widen<C: Number>(from: &[f16], into: &mut [C]) -> usize {
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "f16c"))]
        unsafe fn run(from: &[[f16; 8]], into: &mut [[f32; 8]]) -> usize {
            into.iter_mut().zip(from).for_each(|(y, &x)| *y = widen_eight(x));
            from.len() * 8
        }
        if !usable::<C>() {
            return 0;
        }
        // SAFETY: every level above the portable one has the instruction.
        unsafe { run(from.as_chunks().0, cast_slice_mut(into).as_chunks_mut().0) }
    }

    pub(super) fn round<C: Number>(from: &[C], into: &mut [f16]) -> usize {
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "f16c"))]
        unsafe fn run(from: &[[f32; 8]], into: &mut [[f16; 8]]) -> usize {
            into.iter_mut().zip(from).for_each(|(y, &x)| *y = round_eight(x));
            from.len() * 8
        }
        if !usable::<C>() {
            return 0;
        }
        // SAFETY: every level above the portable one has the instruction.
        unsafe { run(cast_slice(from).as_chunks().0, into.as_chunks_mut().0) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "f16c")]
    #[inline]
    fn widen_eight(x: [f16; 8]) -> [f32; 8] {
        bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(x)))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "f16c")]
    #[inline]
    fn round_eight(x: [f32; 8]) -> [f16; 8] {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
        bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(x)))
    }

    // ARM's conversions are assembly, since Rust 1.89 has no stable intrinsics for them.
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    pub fn widen_eight(x: [f16; 8]) -> [f32; 8] {
        use std::arch::aarch64::{float32x4_t, uint16x8_t};
        let low: float32x4_t;
        let high: float32x4_t;
        // SAFETY: every 64-bit ARM processor has these instructions, which touch only the registers
        // that are named. A register has the layout of its lanes.
        unsafe {
            std::arch::asm!(
                "fcvtl {low:v}.4s, {x:v}.4h",
                "fcvtl2 {high:v}.4s, {x:v}.8h",
                x = in(vreg) std::mem::transmute::<[f16; 8], uint16x8_t>(x),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
            std::mem::transmute([low, high])
        }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn round_eight(x: [f32; 8]) -> [f16; 8] {
        use std::arch::aarch64::{float32x4_t, uint16x8_t};
        let rounded: uint16x8_t;
        // SAFETY: as in `widen_eight`.
        unsafe {
            let [low, high] = std::mem::transmute::<[f32; 8], [float32x4_t; 2]>(x);
            std::arch::asm!(
                "fcvtn {rounded:v}.4h, {low:v}.4s",
                "fcvtn2 {rounded:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                rounded = out(vreg) rounded,
                options(pure, nomem, nostack),
            );
            std::mem::transmute(rounded)
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod hardware {
    pub fn widen<A, B>(_from: &[A], _into: &mut [B]) -> usize {
        0
    }
    pub use widen as round;
}
