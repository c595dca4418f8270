//! The GPU's convolutions, by the simulator's counts.

use super::*;

/// Runs the quick benchmark of convolutions, and returns what it printed and the counts of the
/// kernels that multiplied.
fn bench(variables: &str) -> (Output, Vec<Value>) {
    let place = Place::new();
    let output = place.halfstep(&format!(
        "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_COUNTS=counts {variables} \
         bench --device cuda --quick --json --precision bf16 --only conv2d_wgrad"
    ));
    assert!(output.status.success(), "{}", said(&output));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rows = report["rows"].as_array().unwrap();
    // Both factors and the result are rounded to BF16.
    assert!(rows.len() == 2 && rows.iter().all(|row| row["error"].as_f64() < Some(3.0 / 512.0)));
    let mut log = instruments::counted(&place);
    log.retain(|line| line["call"].is_null() && line["kernel"].as_str().unwrap().contains("conv_"));
    (output, log)
}

#[test]
fn hopper_convolves_with_wgmma_and_no_kernel_has_a_bank_conflict() {
    if !has_simulator() {
        return;
    }
    let (output, log) = bench("");
    assert!(!said(&output).contains("warning"), "{}", said(&output));
    assert!(log.iter().any(|line| line["wgmma"].as_u64() > Some(0)));
    assert!(log.iter().any(|line| line["kernel"] == "conv_bf16_64_cr"));
    assert_eq!(log.iter().find(|line| line["bank_conflicts"] != 0), None);
}

#[test]
fn the_check_reaches_hoppers_kernels() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    place.run(
        "HALFSTEP_SIM_GPU=h100 HALFSTEP_SIM_COUNTS=counts check --device cuda --only conv_tiles",
    );
    let log = instruments::counted(&place);
    for kernel in ["hopper_conv_bf16_64", "hopper_conv_f16_64", "conv_tf32_64_cr", "transpose"] {
        let runs =
            Vec::from_iter(log.iter().filter(|x| x["kernel"] == kernel && x["call"].is_null()));
        assert!(
            !runs.is_empty() && runs.iter().all(|line| line["bank_conflicts"] == 0),
            "{kernel}"
        );
    }
}

#[test]
fn a_convolution_that_fails_its_trial_gives_way_to_the_portable_one() {
    if !has_simulator() {
        return;
    }
    for wrong in ["hopper_conv", "cuTensorMapEncodeIm2col"] {
        let said = said(&bench(&format!("HALFSTEP_SIM_WRONG={wrong}")).0);
        assert!(said.contains("hopper_conv") && said.contains("Using the portable"), "{said}");
    }
}
