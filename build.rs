//! Compiles `kernels/*.cu` with nvcc, when there is one. See `docs/kernels.md`.
//!
//! It writes the fatbins to `$OUT_DIR`, along with `kernels.rs`, which embeds them or says why
//! there are none.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Mutex;
use std::{env, fs, thread};

type Result<T, E = Box<dyn Error + Send + Sync>> = std::result::Result<T, E>;

const OLDEST_NVCC: u32 = 12;

/// The fatbins are left uncompressed, so that the library can read kernel signatures from the PTX.
const FLAGS: &[&str] = &["-fatbin", "--no-compress", "-std=c++17", "-O3", "-Xptxas=-v"];

fn main() {
    if let Err(error) = build() {
        eprintln!("{error}");
        process::exit(1);
    }
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    println!("cargo::rerun-if-changed=kernels");

    let deny_notes = choice("HALFSTEP_SPILLS", &["deny"])?.is_some();
    let wish = choice("HALFSTEP_CUDA", &["off", "require", "ptx"])?;
    if deny_notes && wish == Some("ptx") {
        return Err(
            "HALFSTEP_SPILLS=deny needs the machine code that HALFSTEP_CUDA=ptx skips".into()
        );
    }
    let nvcc = match wish {
        Some("off") => Err("HALFSTEP_CUDA was off".to_owned()),
        _ if setting("DOCS_RS").is_some() => Err("docs.rs has no nvcc".to_owned()),
        Some(wish) => {
            let nvcc = Nvcc::find().map_err(|why| format!("HALFSTEP_CUDA={wish}, but {why}"))?;
            Ok(Nvcc { ptx_only: wish == "ptx", ..nvcc })
        }
        None => Nvcc::find()
            .inspect_err(|why| println!("cargo::warning=building for the CPU only: {why}")),
    };

    let mut fatbins = String::new();
    let mut fingerprint = DefaultHasher::new();
    if let Ok(nvcc) = &nvcc {
        let mut clean = true;
        for (stem, report) in nvcc.compile_all(&out)? {
            for note in notes(&report) {
                println!("cargo::warning=kernels/{stem}.cu: {note}");
                clean = false;
            }
            fs::read(out.join(format!("{stem}.fatbin")))?.hash(&mut fingerprint);
            fatbins +=
                &format!("    ({stem:?}, &Aligned(*include_bytes!(\"{stem}.fatbin\")).0),\n");
        }
        if deny_notes && !clean {
            return Err("HALFSTEP_SPILLS=deny, and the kernels compile with warnings".into());
        }
    }

    // This does for the example what a user's own `build.rs` would: see `docs/custom-ops.md`.
    let example = Path::new("examples/custom_op/mish.cu");
    if let Ok(nvcc) = &nvcc
        && example.exists()
    {
        println!("cargo::rerun-if-changed={}", example.display());
        nvcc.compile(example, &out)?;
    } else {
        fs::write(out.join("mish.fatbin"), "")?;
    }

    let version = nvcc.map(|nvcc| nvcc.version);
    let fingerprint = fingerprint.finish();
    let code = format!(
        "#[allow(dead_code)]\n#[repr(C, align(8))]\nstruct Aligned<T>(T);\n\
         pub(crate) const FATBINS: &[(&str, &[u8])] = &[\n{fatbins}];\n\
         pub(crate) const FINGERPRINT: u64 = {fingerprint};\n\
         pub(crate) const NVCC: core::result::Result<(u32, u32), &str> = {version:?};\n"
    );
    Ok(fs::write(out.join("kernels.rs"), code)?)
}

struct Nvcc {
    path: PathBuf,
    version: (u32, u32),
    /// Whether to leave out machine code, which the simulator does not read.
    ptx_only: bool,
}

impl Nvcc {
    /// Finds the compiler, which is `$NVCC` if that is set, and otherwise the first usable one in
    /// the usual places.
    fn find() -> Result<Self, String> {
        if let Some(path) = setting("NVCC") {
            return Self::at(path.into());
        }
        let toolkit = |name| setting(name).map(|root| Path::new(&root).join("bin"));
        // The search is lazy, so that a change of PATH causes a rebuild only if the search got that
        // far.
        let path = std::iter::once("PATH").filter_map(setting);
        let folders = (["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(toolkit))
            .chain(path.flat_map(|path| env::split_paths(&path).collect::<Vec<_>>()))
            .chain(["/usr/local/cuda/bin".into()]);
        let program = format!("nvcc{}", env::consts::EXE_SUFFIX);
        let mut refusal = None;
        for path in folders.map(|folder| folder.join(&program)).filter(|path| path.is_file()) {
            match Self::at(path) {
                Ok(nvcc) => return Ok(nvcc),
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        let places = "$NVCC, $CUDA_HOME, $CUDA_PATH, $PATH or /usr/local/cuda";
        Err(refusal.unwrap_or(format!("nvcc was not found in {places}")))
    }

    fn at(path: PathBuf) -> Result<Self, String> {
        let name = path.display();
        if path.is_file() {
            println!("cargo::rerun-if-changed={name}");
        }
        let output = Command::new(&path).arg("--version").output();
        let output = output.map_err(|error| format!("{name} does not run: {error}"))?;
        match parse_version(&String::from_utf8_lossy(&output.stdout)) {
            None => Err(format!("{name} --version names no CUDA release")),
            Some((major, minor)) if major < OLDEST_NVCC => Err(format!(
                "{name} is nvcc {major}.{minor}, and the kernels need {OLDEST_NVCC} or newer"
            )),
            Some(version) => Ok(Self { path, version, ptx_only: false }),
        }
    }

    /// Brings every fatbin up to date, and returns nvcc's report on each by file stem.
    fn compile_all(&self, out: &Path) -> Result<BTreeMap<String, String>> {
        // Editors and archivers leave hidden files beside the sources.
        let is_source = |name: &str| name.ends_with(".cu") && !name.starts_with('.');
        let entries = fs::read_dir("kernels").into_iter().flatten().flatten();
        let named = entries.filter(|entry| is_source(&entry.file_name().to_string_lossy()));
        let mut sources: Vec<_> = named.map(|entry| entry.path()).filter(|x| x.is_file()).collect();
        sources.sort();
        let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
        let workers = sources.len().min(jobs);
        let queue = Mutex::new(sources.into_iter());
        let work = || -> Vec<_> {
            let next = || queue.lock().ok()?.next();
            std::iter::from_fn(next).map(|source| self.compile(&source, out)).collect()
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
            workers.into_iter().flat_map(|w| w.join().expect("a worker panicked")).collect()
        })
    }

    /// Returns the flags that ask for PTX and for the machine code that is made from it. For cards
    /// newer than Hopper, the driver compiles Ampere's PTX.
    fn targets(&self, stem: &str) -> Vec<String> {
        let all: &[_] = if stem.starts_with("hopper_") {
            &[("90a", "sm_90a,")]
        } else if stem.starts_with("ada_") {
            &[("89", "sm_89,")]
        } else if stem.starts_with("fp8_") {
            &[("89", "sm_89,"), ("90", "sm_90,")]
        } else {
            &[("75", "sm_75,"), ("80", "sm_80,sm_90,")]
        };
        let flag = |&(ptx, machine_code)| {
            let machine_code = if self.ptx_only { "" } else { machine_code };
            format!("-gencode=arch=compute_{ptx},code=[{machine_code}compute_{ptx}]")
        };
        all.iter().map(flag).collect()
    }

    /// Puts the fatbin of `source` into `out`, and returns its file stem and nvcc's report.
    ///
    /// Both are cached under a hash of all that went into them. So a file is compiled only when
    /// that changes, and its warnings are repeated on every build.
    fn compile(&self, source: &Path, out: &Path) -> Result<(String, String)> {
        let stem = source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut texts = BTreeMap::new();
        read_with_headers(source, &mut texts);
        let texts: Vec<_> = texts.into_values().collect();
        let implicit = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"].map(setting);
        let mut hasher = DefaultHasher::new();
        (&self.path, self.version, FLAGS, self.targets(&stem), implicit, texts).hash(&mut hasher);
        let cache = setting("HALFSTEP_KERNEL_CACHE").map_or_else(|| out.join("cache"), Into::into);
        let entry = cache.join(format!("{stem}-{:016x}", hasher.finish()));

        if !entry.is_dir() {
            // An entry is moved into place when it is whole, since builds may share the cache.
            let partial = entry.with_extension(process::id().to_string());
            fs::create_dir_all(&partial)
                .map_err(|error| format!("cannot cache kernels in {}: {error}", cache.display()))?;
            let compiled = self.run(source, &stem, &partial);
            if compiled.is_err() || fs::rename(&partial, &entry).is_err() {
                fs::remove_dir_all(&partial)?;
            }
            compiled?;
        }
        fs::copy(entry.join("fatbin"), out.join(format!("{stem}.fatbin")))?;
        Ok((stem, fs::read_to_string(entry.join("report"))?))
    }

    /// Runs nvcc, and leaves the files `fatbin` and `report` in `folder`.
    fn run(&self, source: &Path, stem: &str, folder: &Path) -> Result<()> {
        let run = Command::new(&self.path)
            .args(FLAGS)
            .args(self.targets(stem))
            .arg(source)
            .arg("-o")
            .arg(folder.join("fatbin"))
            .output()?;
        let report = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
        if !run.status.success() {
            let nvcc = self.path.display();
            let source = source.display();
            let cure = "HALFSTEP_CUDA=off builds for the CPU only.";
            return Err(format!("{nvcc} could not compile {source}:\n{report}\n{cure}").into());
        }
        Ok(fs::write(folder.join("report"), report)?)
    }
}

/// Reads the version from a line such as "Cuda compilation tools, release 13.0, V13.0.88".
fn parse_version(banner: &str) -> Option<(u32, u32)> {
    let (major, minor) = banner.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Collects a file and whatever it includes in quotes. A missing one is left for nvcc to report.
fn read_with_headers(path: &Path, texts: &mut BTreeMap<PathBuf, String>) {
    let Ok(path) = path.canonicalize() else { return };
    let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
    if texts.insert(path.clone(), text.clone()).is_none() {
        let includes = text.lines().filter(|line| line.trim_start().starts_with("#include"));
        for header in includes.filter_map(|line| line.split('"').nth(1)) {
            read_with_headers(&path.with_file_name(header), texts);
        }
    }
}

/// Picks out what deserves attention in nvcc's report: use of local memory, warnings, and notes on
/// performance. The notes numbered C75xx are about `wgmma` and `setmaxnreg`.
fn notes(report: &str) -> Vec<String> {
    const NO_SPILLS: &str = " stack frame, 0 bytes spill stores, 0 bytes spill loads";
    // CUDA's sine and cosine keep a small array, which only arguments past 10⁵ touch.
    let may_have_frame = |name: &str| name.starts_with("map_sin") || name.starts_with("map_cos");
    let mut function = "";
    let mut notes = Vec::new();
    for line in report.lines().map(str::trim) {
        if let Some((_, name)) = line.split_once("Function properties for ") {
            function = name;
        } else if line.contains("bytes stack frame") {
            let frame = line.strip_suffix(NO_SPILLS);
            if !frame.is_some_and(|frame| frame == "0 bytes" || may_have_frame(function)) {
                notes.push(format!("{function}: {line}"));
            }
        } else if ["Performance Loss", "warning", "(C75"].iter().any(|word| line.contains(word)) {
            notes.push(line.to_owned());
        }
    }
    notes
}

/// Reads an environment variable, and tells cargo that the build depends on it. An empty value
/// counts as unset.
fn setting(name: &str) -> Option<std::ffi::OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

fn choice(name: &str, allowed: &[&'static str]) -> Result<Option<&'static str>> {
    let Some(value) = setting(name) else { return Ok(None) };
    let word = allowed.iter().find(|&&word| value == word);
    let refusal = format!("{name} is {value:?}: use {}, or unset it", allowed.join(" or "));
    Ok(Some(word.ok_or(refusal)?))
}
