//! The choice of the CPU's vector instructions.

use super::*;

#[test]
fn a_level_of_another_architecture_is_refused() {
    let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
    let line = format!("HALFSTEP_SIMD={foreign} train {MICRO} --device cpu");
    Place::new().refuses(&line, &["HALFSTEP_SIMD", std::env::consts::ARCH, "portable"]);
}

#[test]
fn doctor_says_how_bf16_is_multiplied() {
    let output = Place::new().halfstep("HALFSTEP_SIMD=portable doctor --device cpu --json");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["facts"]["bf16"].as_str().unwrap().contains("FP32"));
}
