//! Writes each comparison's outcome between the kernel names in `HALFSTEP_LAUNCH_LOG`, so that a
//! reader of the log can tell which kernels are behind a failure.

use std::fs::File;
use std::io::Write;

use crate::Device;

/// Appends the line `# text`, if there is a log and `device` launches kernels into it.
pub fn note(device: Device, text: &str) {
    let path = std::env::var_os("HALFSTEP_LAUNCH_LOG").filter(|_| device != Device::Cpu);
    // A failure is ignored here, because every launch already reports a log that cannot be written.
    if let Some(Ok(mut file)) = path.map(|path| File::options().append(true).open(path)) {
        _ = file.write_all(format!("# {text}\n").as_bytes());
    }
}

/// Notes how the launches since the last outcome turned out, and passes `result` on.
pub fn outcome<T, E>(device: Device, result: Result<T, E>) -> Result<T, E> {
    note(device, if result.is_ok() { "passed" } else { "failed" });
    result
}
