//! Runs a test of the library, or a script, on each device.

use std::io::Write;

use halfstep::{Device, Result};

/// Runs `test` on each device. Without a GPU it says so, or fails if one is required.
pub fn on_each_device(test: impl Fn(Device) -> Result<()>) {
    test(Device::Cpu).expect("on the CPU");
    match Device::cuda(0) {
        Ok(gpu) => match test(gpu) {
            // Turing lacks two formats.
            Err(why) if why.to_string().contains("cannot multiply in") => {
                drop(writeln!(std::io::stderr(), "SKIPPED in part on the GPU: {why}"))
            }
            outcome => outcome.expect("on the GPU"),
        },
        Err(why) if halfstep_tests::requires_gpu() => {
            panic!("{why}")
        }
        // Straight to the stream, since the harness hides what a passing test prints.
        Err(why) => drop(writeln!(std::io::stderr(), "SKIPPED on the GPU: {why}")),
    }
}
