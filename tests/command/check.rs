use super::*;

/// Runs the table of ops, and returns the hardware that it ran on.
fn check(line: &str) -> String {
    let output = Place::new().halfstep(line);
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_str(&printed).unwrap();
    let ops = report["ops"].as_array().unwrap();
    assert!(ops.len() >= 14 && ops.iter().all(|op| op["cases"].as_u64() > Some(0)));
    report["hardware"].as_str().unwrap().into()
}

#[test]
fn every_op_is_right_at_every_simd_level() {
    for level in ["portable", "avx2", "avx512"] {
        let hardware =
            check(&format!("HALFSTEP_SIMD={level} check --device cpu --threads 3 --json"));
        if !hardware.contains(level) {
            assert_ne!(level, "portable");
            writeln!(std::io::stderr(), "SKIPPED at {level}: this processor lacks it").unwrap();
        }
    }
}

#[test]
fn every_op_is_right_on_the_gpu() {
    if has_gpu() {
        assert!(check("check --device cuda --json").contains("sm_"));
    }
}

#[test]
fn a_check_that_hangs_or_cannot_run_fails() {
    if has_simulator() {
        for line in
            ["check --device cuda --time-limit 0", "HALFSTEP_SIM_MEMORY=64 check --device cuda"]
        {
            let output = Place::new().halfstep(line);
            assert_eq!(output.status.code(), Some(1));
            assert!(String::from_utf8_lossy(&output.stdout).contains("FAILED"));
        }
    }
}
