//! The CPU's vector instructions, chosen at run time.

use std::fmt;
use std::sync::LazyLock;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    /// Kernels use only what the compiler's target guarantees.
    Portable,
    /// Kernels use NEON, which every 64-bit ARM processor has.
    Neon,
    /// Kernels use AVX2 with FMA and F16C.
    Avx2,
    /// Kernels use AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl Level {
    /// The levels of the architecture that this build is for, from the lowest up.
    pub const ALL: &[Self] = if cfg!(target_arch = "x86_64") {
        &[Self::Portable, Self::Avx2, Self::Avx512]
    } else if cfg!(target_arch = "aarch64") {
        &[Self::Portable, Self::Neon]
    } else {
        &[Self::Portable]
    };
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The best level of this processor.
pub(crate) fn supported() -> Level {
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            return if wide { Level::Avx512 } else { Level::Avx2 };
        }
    }
    if cfg!(target_arch = "aarch64") { Level::Neon } else { Level::Portable }
}

/// Whether BF16 matmuls use AVX-512's dot instruction, which counts subnormals as 0. Otherwise they
/// widen their operands to FP32.
#[cfg(any(target_arch = "x86_64", feature = "check"))]
pub(crate) fn uses_bf16_dot() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        // The answer is kept, since CPUID is slow in a virtual machine.
        static IS_FASTER: LazyLock<bool> = LazyLock::new(|| {
            #[allow(unused_unsafe, reason = "older compilers count CPUID as unsafe")]
            // SAFETY: every x86-64 processor has CPUID.
            let leaf = unsafe { std::arch::x86_64::__cpuid(0) };
            let vendor = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
            bf16_dot_is_faster(vendor.as_flattened(), std::is_x86_feature_detected!("avx512bf16"))
        });
        level() == Level::Avx512 && *IS_FASTER
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a processor multiplies faster with the BF16 dot instruction than with FP32's FMA. By
/// published figures, it is up to twice as fast on AMD's Zen 4 and later, and about half as fast on
/// Intel's Sapphire Rapids and Emerald Rapids. A timing could choose differently from run to run,
/// and the choice changes bits.
#[cfg(any(target_arch = "x86_64", test))]
fn bf16_dot_is_faster(vendor: &[u8], has_instruction: bool) -> bool {
    has_instruction && vendor == b"AuthenticAMD"
}

static LEVEL: LazyLock<Result<Level, String>> = LazyLock::new(|| {
    let Some(cap) = std::env::var("HALFSTEP_SIMD").ok().filter(|cap| !cap.is_empty()) else {
        return Ok(supported());
    };
    let names: Vec<_> = Level::ALL.iter().map(Level::to_string).collect();
    match names.iter().position(|name| name.eq_ignore_ascii_case(&cap)) {
        Some(i) => Ok(Level::ALL[i].min(supported())),
        None => Err(format!(
            "HALFSTEP_SIMD is {cap:?}, but the levels on {} are {}",
            std::env::consts::ARCH,
            names.join(", ")
        )),
    }
});

/// Returns the supported level, capped by `HALFSTEP_SIMD`. If that variable names no level of this
/// architecture this fails, and so does making any CPU tensor.
pub(crate) fn requested() -> Result<Level> {
    LEVEL.clone().map_err(Error::Setting)
}

/// The level at which kernels run.
pub(crate) fn level() -> Level {
    *LEVEL.as_ref().unwrap_or(&Level::Portable)
}

/// Runs `body`, compiled once for each level, at the level in use. Only inlined code takes the
/// level's instructions, so `body` and all that it calls must be `#[inline(always)]`. On ARM
/// there is one copy, since the compiler uses NEON everywhere.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        match level() {
            // SAFETY: the level is at most what the processor supports.
            Level::Avx2 => return unsafe { avx2(body) },
            // SAFETY: the level is at most what the processor supports.
            Level::Avx512 => return unsafe { avx512(body) },
            Level::Portable | Level::Neon => {}
        }
    }
    body()
}

/// Does what [`vectorized`] does for `body(size)`, with copies in which the sizes of small heads are
/// constants. A loop over so few elements would otherwise take longer to start than to run.
#[inline(always)]
pub(crate) fn vectorized_for(size: usize, body: impl FnOnce(usize)) {
    vectorized(
        #[inline(always)]
        move || match size {
            32 => body(32),
            64 => body(64),
            _ => body(size),
        },
    );
}

/// Hints that a cache line is about to be used.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and every 64-bit ARM processor has it.
    unsafe {
        std::arch::asm!(
            "prfm pldl2keep, [{}]",
            in(reg) _address.addr(),
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// Hints that a cache line is about to be written, so that other cores give up their copies of it.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and a processor that lacks this one takes it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_amd_processors_that_have_it_take_the_bf16_dot_instruction() {
        assert!(bf16_dot_is_faster(b"AuthenticAMD", true));
        assert!(!bf16_dot_is_faster(b"AuthenticAMD", false));
        assert!(!bf16_dot_is_faster(b"GenuineIntel", true));
        assert!(!bf16_dot_is_faster(b"CentaurHauls", true));
    }
}
