//! What the test programs share. Cargo does not build one package's programs for another package's
//! tests, so the tests ask for the command and the examples here, and never meet a stale one.

#[cfg(feature = "containers")]
pub mod containers;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Whether a test that finds no GPU must fail, as it must under `scripts/test`, and not be skipped.
pub fn requires_gpu() -> bool {
    matches!(env::var("HALFSTEP_CUDA").as_deref(), Ok("require" | "ptx"))
}

/// Returns the path of the command that `HALFSTEP_COMMAND` names, or else of this checkout's.
pub fn command() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("HALFSTEP_COMMAND") {
        Some(path) => path.into(),
        None => build("--bin", "halfstep").join("halfstep"),
    });
    &PATH
}

/// The program that `examples/<name>.rs` compiles to.
pub fn example(name: &str) -> PathBuf {
    build("--example", name).join("examples").join(name)
}

/// Builds a target with the running test's features and profile, and returns that profile's folder.
fn build(kind: &str, name: &str) -> PathBuf {
    let test = env::current_exe().unwrap();
    let folder = test.ancestors().nth(2).expect("a test lies in the profile's deps/");
    let features = [
        ("default", cfg!(feature = "default")),
        ("cli", cfg!(feature = "cli")),
        ("hub", cfg!(feature = "hub")),
        ("mpi", cfg!(feature = "mpi")),
    ];
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "-p", "halfstep", "--no-default-features", kind, name]);
    cargo.args(folder.ends_with("release").then_some("--release"));
    for (feature, _) in features.iter().filter(|(_, is_on)| *is_on) {
        cargo.args(["--features", feature]);
    }
    // Cargo sets these for a test. Some build scripts watch them, and would run again.
    for (variable, _) in env::vars_os() {
        let text = variable.to_string_lossy();
        if text.starts_with("CARGO_MANIFEST_") || text.starts_with("CARGO_PKG_") {
            cargo.env_remove(variable);
        }
    }
    let status = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap();
    assert!(status.success(), "{name} does not build");
    folder.into()
}
