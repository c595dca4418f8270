//! The CPU's vector instructions, chosen at run time.

use std::fmt;
use std::sync::LazyLock;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    /// Kernels use only what the compiler's target guarantees.
    Portable,
    /// Kernels use AVX2 with FMA and F16C.
    Avx2,
    /// Kernels use AVX-512 F, BW, DQ and VL.
    Avx512,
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
    Level::Portable
}

/// Whether the AVX-512 level has the BF16 dot instruction, which counts subnormals as 0.
#[cfg(target_arch = "x86_64")]
pub(crate) fn has_bf16() -> bool {
    level() == Level::Avx512 && std::is_x86_feature_detected!("avx512bf16")
}

static LEVEL: LazyLock<Result<Level, String>> = LazyLock::new(|| {
    let Some(cap) = std::env::var("HALFSTEP_SIMD").ok().filter(|cap| !cap.is_empty()) else {
        return Ok(supported());
    };
    let named = |level: &Level| level.to_string().eq_ignore_ascii_case(&cap);
    let level = [Level::Portable, Level::Avx2, Level::Avx512].into_iter().find(named);
    let unknown = || format!("HALFSTEP_SIMD is {cap:?}, which is not portable, avx2 or avx512");
    Ok(level.ok_or_else(unknown)?.min(supported()))
});

/// Returns the supported level, capped by `HALFSTEP_SIMD`. If that variable is mistyped this fails,
/// and so does making any CPU tensor.
pub(crate) fn requested() -> Result<Level> {
    LEVEL.clone().map_err(Error::Setting)
}

/// The level at which kernels run.
pub(crate) fn level() -> Level {
    *LEVEL.as_ref().unwrap_or(&Level::Portable)
}

/// Runs `body`, compiled once for each level, at the level in use. Only inlined code takes the
/// level's instructions, so `body` and all that it calls must be `#[inline(always)]`.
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
            Level::Portable => {}
        }
    }
    body()
}

/// Hints that a cache line is about to be used.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}
