//! A user's own crate, with its own kernel, built as `docs/custom-ops.md` says.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

#[test]
#[ignore = "it builds the library a second time; .ci/run runs it"]
fn a_crate_outside_the_workspace_runs_its_own_kernel() {
    if let Err(why) = halfstep::Device::cuda(0) {
        assert!(!halfstep_tests::requires_gpu(), "{why}");
        return drop(writeln!(std::io::stderr(), "SKIPPED on the GPU: {why}"));
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap();
    let guide = read("docs/custom-ops.md");
    let build = guide.split_once("```rust,no_run\n").unwrap().1.split_once("```").unwrap().0;
    let manifest = format!(
        "[package]\nname = \"outside\"\nedition = \"2024\"\n[workspace]\n\
         [profile.dev]\ndebug = false\nincremental = false\n\
         [dependencies]\nhalfstep = {{ path = {root:?}, default-features = false }}\n"
    );
    for (path, text) in [
        ("Cargo.toml", manifest),
        ("Cargo.lock", read("Cargo.lock")),
        ("build.rs", build.into()),
        ("src/main.rs", read("examples/custom_op/main.rs")),
        ("src/mish.cu", read("examples/custom_op/mish.cu")),
        ("common/mod.rs", read("examples/common/mod.rs")),
    ] {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let output = Command::new(env!("CARGO"))
        .args(["run", "--offline", "--", "--device", "cuda", "--precision", "fp16"])
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside"))
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    let figures: Vec<f64> =
        printed.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    // Values reach 10, and each device's few operations round to 2⁻²⁴ of that.
    assert!(figures[0] < 1e-5, "the kernel is far from the CPU's ops: {printed}");
    assert!(figures[1] < 0.01, "the model did not learn: {printed}");
}
