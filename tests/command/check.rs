use super::*;

/// Runs the table of ops, and returns the hardware that it ran on.
fn check(place: &Place, line: &str) -> String {
    let output = place.halfstep(line);
    let printed = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("autocast"), "{printed}{errors}");
    let report: Value = serde_json::from_str(&printed).unwrap();
    let ops = report["ops"].as_array().unwrap();
    assert!(ops.len() >= 14 && ops.iter().all(|op| op["cases"].as_u64() > Some(0)));
    report["hardware"].as_str().unwrap().into()
}

#[test]
fn every_op_is_right_at_every_simd_level() {
    let levels: &[_] = match std::env::consts::ARCH {
        "x86_64" => &["avx2", "avx512"],
        "aarch64" => &["neon"],
        _ => &[],
    };
    for &level in ["portable"].iter().chain(levels) {
        let hardware = check(
            &Place::new(),
            &format!("HALFSTEP_SIMD={level} check --device cpu --threads 3 --json"),
        );
        if !hardware.contains(level) {
            assert_ne!(level, "portable");
            writeln!(std::io::stderr(), "SKIPPED at {level}: this processor lacks it").unwrap();
        }
    }
}

#[test]
fn every_op_is_right_on_the_gpu_and_no_matmul_or_attention_has_a_bank_conflict() {
    if !has_gpu() {
        return;
    }
    let place = Place::new();
    assert!(check(&place, "HALFSTEP_SIM_COUNTS=counts check --device cuda --json").contains("sm_"));
    if !has_simulator() {
        return;
    }
    for op in ["matmul", "attention"] {
        let mut log = instruments::counted(&place);
        log.retain(|line| line["kernel"].as_str().is_some_and(|name| name.starts_with(op)));
        assert!(log.iter().any(|line| line["shared_requests"].as_u64() > Some(0)));
        assert_eq!(log.iter().find(|line| line["bank_conflicts"].as_u64() > Some(0)), None);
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
