//! A stand-in for the few calls of NVML that `halfstep doctor` makes. With `HALFSTEP_SIM_TROUBLE` set,
//! the card is hot, shared, in MIG mode and on a narrow link.

use super::Out;

fn is_troubled() -> bool {
    std::env::var_os("HALFSTEP_SIM_TROUBLE").is_some()
}

fn give<T>(out: Out<T>, well: T, troubled: T) -> u32 {
    const INVALID_ARGUMENT: u32 = 2;
    out.map_or(INVALID_ARGUMENT, |out| {
        out.write(if is_troubled() { troubled } else { well });
        0
    })
}

macro_rules! readings {
    ($($name:ident: $type:ty = $well:expr, $troubled:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(_device: usize, out: Out<$type>) -> u32 {
            give(out, $well, $troubled)
        }
    )*};
}

readings! {
    nvmlDeviceGetCurrPcieLinkWidth: u32 = 16, 4;
    nvmlDeviceGetMaxPcieLinkWidth: u32 = 16, 16;
    nvmlDeviceGetCurrPcieLinkGeneration: u32 = 4, 4;
    nvmlDeviceGetMaxPcieLinkGeneration: u32 = 4, 4;
    // Idle, or slowed by the hardware for its heat.
    nvmlDeviceGetCurrentClocksThrottleReasons: u64 = 0x1, 0x40;
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> u32 {
    give(count, 1, 1)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(_index: u32, device: Out<usize>) -> u32 {
    give(device, 1, 1)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(_device: usize, current: Out<u32>, pending: Out<u32>) -> u32 {
    give(current, 0, 1) | give(pending, 0, 1)
}

/// It only counts them.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    _device: usize,
    count: Out<u32>,
    _all: usize,
) -> u32 {
    const INSUFFICIENT_SIZE: u32 = 7;
    give(count, 0, 2) | if is_troubled() { INSUFFICIENT_SIZE } else { 0 }
}
