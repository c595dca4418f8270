//! Compiles test kernels and runs them on a simulated device.
#![allow(dead_code, reason = "each test file uses a part")]

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use halfstep_sim::{Device, Error, Gpu, Module, Result, Shape, Status, Stream};

/// Compiles `tests/kernels/NAME.cu` as the product does, or gives `None` without `$NVCC`.
pub fn compile(name: &str, flags: &[&str]) -> Option<Vec<u8>> {
    let nvcc = env::var_os("NVCC").filter(|path| !path.is_empty())?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/kernels/{name}.cu"));
    let target = if name.contains("hopper") { "90a" } else { "80" };
    let fatbin = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(nvcc)
        .args(["-std=c++17", "-O3", "-fatbin", "--no-compress"])
        .arg(format!("-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]"))
        .args(flags)
        .arg(source)
        .arg("-o")
        .arg(fatbin.path())
        .output()
        .expect("$NVCC should run");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(std::fs::read(fatbin).unwrap())
}

/// Writes past the test harness, which would hide the message of a test that passes.
pub fn say_skipped() {
    let message = format!("SKIPPED {}: NVCC is not set\n", thread::current().name().unwrap());
    std::io::stderr().write_all(message.as_bytes()).unwrap();
}

/// The fatbin in a `LazyLock` of [`compile`]'s result. Without one, the test is skipped.
#[macro_export]
macro_rules! or_skip {
    ($fatbin:expr) => {
        match $fatbin.as_deref() {
            Some(fatbin) => fatbin,
            None => return common::say_skipped(),
        }
    };
}

const CHILD: &str = "HALFSTEP_SIM_TEST_CHILD";

/// Runs the calling test again with the simulator as its `libcuda.so`, and returns its stderr.
/// In that second process, runs `body` and returns `None`.
pub fn simulated(settings: &[(&str, &str)], body: fn()) -> Option<String> {
    if env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let (this, folder) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let library = this.with_file_name("libhalfstep_sim.so");
    for name in ["libcuda.so", "libcublas.so"] {
        std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
    }
    let output = Command::new(this)
        .args(["--exact", thread::current().name().unwrap()])
        .env_clear()
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", folder.path())
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(out.contains("1 passed"), "{out}{err}");
    Some(err)
}

/// A copy of `values` in pinned memory, which is never freed. The thread needs a context.
pub fn pinned<T: Pod>(values: &[T]) -> &'static [T] {
    // SAFETY: the allocation is aligned for any scalar, and is filled before the slice is made.
    unsafe {
        let start =
            cudarc::driver::result::malloc_host(size_of_val(values), 0).unwrap().cast::<T>();
        start.copy_from(values.as_ptr(), values.len());
        std::slice::from_raw_parts(start, values.len())
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, expected: Status, words: &[&str]) {
    let Error { status, report } = outcome.err().expect("it should fail");
    assert!(status == expected && words.iter().all(|w| report.contains(w)), "{status:?}: {report}");
}

/// The first count of this name in a file of counts.
pub fn field(line: &str, key: &str) -> u64 {
    let (_, rest) = line.split_once(&format!("\"{key}\":")).unwrap();
    rest.split([',', '}']).next().unwrap().parse().unwrap()
}

pub fn shape(blocks: u32, threads: u32) -> Shape {
    Shape::new([blocks, 1, 1], [threads, 1, 1], 0)
}

/// A device with one module.
pub struct Rig {
    pub device: Device,
    pub module: Module,
}

impl Rig {
    pub fn new(image: &[u8]) -> Rig {
        Rig::on(Gpu::named("a100").unwrap(), image).unwrap()
    }

    pub fn on(gpu: Gpu, image: &[u8]) -> Result<Rig> {
        let mut device = Device::new(gpu);
        Ok(Rig { module: device.load(image)?, device })
    }

    pub fn h100(image: &[u8]) -> Rig {
        Rig::on(Gpu::named("h100").unwrap(), image).unwrap()
    }

    /// Returns the address as a kernel argument.
    pub fn upload<T: Pod>(&mut self, values: &[T]) -> [u8; 8] {
        let address = self.device.allocate(size_of_val(values)).unwrap();
        self.device.upload(Stream::default(), address, cast_slice(values)).unwrap();
        address.to_ne_bytes()
    }

    pub fn download<T: Pod>(&mut self, address: [u8; 8], count: usize) -> Vec<T> {
        let (address, size) = (u64::from_ne_bytes(address), count * size_of::<T>());
        pod_collect_to_vec(self.device.download(Stream::default(), address, size).unwrap())
    }

    pub fn run(&mut self, name: &str, shape: Shape, arguments: &[&[u8]]) -> Result<()> {
        let function = self.device.function(self.module, name)?;
        self.device.launch(Stream::default(), function, shape, arguments)?;
        self.device.synchronize(Stream::default())
    }

    /// Runs a kernel of `mma.cu` on as many tiles as `c` holds.
    pub fn mma(&mut self, name: &str, a: &[f32], b: &[f32], c: &[f32]) -> Vec<f32> {
        let [a, b, d] = [a, b, c].map(|values| self.upload(values));
        self.run(name, shape(c.len() as u32 / 128, 32), &[&a, &b, &d]).unwrap();
        self.download(d, c.len())
    }

    /// Runs a kernel whose only parameter is an array, and returns the array.
    pub fn apply<T: Pod>(&mut self, name: &str, shape: Shape, values: &[T]) -> Result<Vec<T>> {
        let address = self.upload(values);
        self.run(name, shape, &[&address])?;
        Ok(self.download(address, values.len()))
    }
}

/// A module whose kernel `test` has the address of its array in `%array`.
pub fn ptx(body: &str) -> String {
    format!(
        ".version 7.8\n.target sm_80\n.address_size 64\n.entry test(.param .u64 array) {{
        .reg .b64 %array;\nld.param.u64 %array, [array];\n{body}\n}}"
    )
}
