//! What a machine's driver and toolkit may have in store: stubs, an exclusive card, little memory.

use super::*;

/// Makes the folder `stubs`, whose libraries have a toolkit's unversioned names and always fail.
fn make_stubs(place: &Place) -> PathBuf {
    let folder = place.path("stubs");
    std::fs::create_dir(&folder).unwrap();
    place.write("stub.c", "int cuInit() { return 34; } int cublasCreate_v2() { return 1; }");
    for (name, version) in [("libcuda.so", 1), ("libcublas.so", 13)] {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}.{version}"), "../stub.c"]);
        assert!(cc.args(["-o", name]).current_dir(&folder).status().unwrap().success());
    }
    folder
}

#[test]
fn a_toolkits_stubs_hide_neither_the_driver_nor_cublas() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    let stubs = make_stubs(&place);
    let path = format!("{}:{}", stubs.display(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let line = format!(
        "LD_LIBRARY_PATH={path} bench --device cuda --quick --only head --precision fp16 --json"
    );
    let report: Value = serde_json::from_slice(&place.run(&line).1.stdout).unwrap();
    assert!(report["software"]["cublas"].is_number(), "{report}");
}

#[test]
fn a_stub_alone_counts_as_no_driver() {
    let place = Place::new();
    let stubs = make_stubs(&place);
    let output = place.halfstep(&format!("LD_LIBRARY_PATH={} doctor", stubs.display()));
    let printed = String::from_utf8(output.stdout).unwrap();
    // A machine with a real driver finds that instead, and a build without kernels asks no driver.
    let outcomes = ["a toolkit's stub", "free for tensors", "no CUDA kernels"];
    assert!(outcomes.iter().any(|words| printed.contains(words)), "{printed}");
}

#[test]
fn check_leaves_a_card_in_exclusive_process_mode_to_its_children() {
    if !has_simulator() {
        return;
    }
    // With no memory each op ends at its first tensor, but only once it has had the card.
    let line = "HALFSTEP_SIM_EXCLUSIVE=card HALFSTEP_SIM_MEMORY=1 check --json";
    let report: Value = serde_json::from_slice(&Place::new().halfstep(line).stdout).unwrap();
    assert_eq!(report["device"], "cuda:0");
    let ops = report["ops"].as_array().unwrap();
    assert!(ops.iter().all(|op| op["cases"].as_u64() > Some(0)), "{report}");
}

#[test]
fn the_memory_plan_leaves_room_for_the_driver() {
    if !has_simulator() {
        return;
    }
    let line = format!("HALFSTEP_SIM_MEMORY={} train --device cuda --model gpt2", 4u64 << 30);
    Place::new().refuses(&format!("{line} --batch 4096"), &["the limit is 3.5 GiB"]);
}
