//! What the tuner remembers of a GPU: the variant that it chose for each problem.
//!
//! Choices are appended to a file for the card, the driver and the build, one line each with a
//! checksum. The file is only a cache, so whatever cannot be read or written is passed over.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File, OpenOptions};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::hash::hash_of;

/// A process may spend this long on tuning, and a hundredth of its running time beyond that. So a program
/// whose shapes never repeat does not spend its time here.
const ALLOWANCE: Duration = Duration::from_secs(10);
/// At most this many bytes of a cache file are read.
const MOST_BYTES: u64 = 16 << 20;

/// The setting of `HALFSTEP_TUNE`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TuneMode {
    Timed,
    Off,
    Random(u64),
}

impl TuneMode {
    pub(super) fn from_environment() -> Result<Self, String> {
        let setting = env::var_os("HALFSTEP_TUNE").unwrap_or_default();
        let word = setting.to_string_lossy().trim().to_lowercase();
        let seed = word.strip_prefix("random:").and_then(|seed| seed.trim().parse().ok());
        match word.as_str() {
            "" | "on" => Ok(Self::Timed),
            "off" => Ok(Self::Off),
            _ => seed.map(Self::Random).ok_or(format!(
                "HALFSTEP_TUNE is {setting:?}, not on, off or random:SEED with a whole number"
            )),
        }
    }

    /// Draws one of `count` variants for `problem`, if the mode is random.
    pub fn draw(self, problem: &str, count: usize) -> Option<usize> {
        let Self::Random(seed) = self else { return None };
        Some((hash_of((seed, problem)) % count as u64) as usize)
    }
}

pub(crate) struct Tuner {
    pub mode: TuneMode,
    /// Only timed choices have a file.
    file: Option<PathBuf>,
    opened: Instant,
    spent: Mutex<Duration>,
    choices: Mutex<HashMap<String, String>>,
}

impl Tuner {
    /// `identity` must change whenever the card or the kernels do.
    pub(super) fn new(mode: TuneMode, identity: impl Hash) -> Self {
        // CUDA's interface gives only the driver's CUDA version, and Linux has its exact release.
        let driver = fs::read("/proc/driver/nvidia/version").ok();
        let name = format!("{:016x}.txt", hash_of((identity, driver, env!("CARGO_PKG_VERSION"))));
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|x| x.is_absolute());
        let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
        let file = caches.filter(|_| mode == TuneMode::Timed);
        let file = file.map(|caches| caches.join("halfstep").join("tuning").join(name));
        let choices = file.as_deref().and_then(|file| read(file).ok()).unwrap_or_default();
        Self {
            mode,
            file,
            opened: Instant::now(),
            spent: Mutex::default(),
            choices: choices.into(),
        }
    }

    /// Returns the name of the variant that was chosen for `problem`, if one was.
    pub fn recall(&self, problem: &str) -> Option<String> {
        self.choices.lock().get(problem).cloned()
    }

    /// Whether another problem may be tuned now.
    pub fn has_time(&self) -> bool {
        self.mode != TuneMode::Timed || *self.spent.lock() < ALLOWANCE + self.opened.elapsed() / 100
    }

    /// Notes a choice that took `time` to make. One that `lasts` is kept for later processes too.
    pub fn remember(&self, problem: &str, variant: &str, time: Duration, lasts: bool) {
        *self.spent.lock() += time;
        self.choices.lock().insert(problem.into(), variant.into());
        if let Some(file) = self.file.as_deref().filter(|_| lasts) {
            _ = append(file, &format!("{problem}\t{variant}"));
        }
    }
}

fn checksum(entry: &str) -> String {
    format!("{:08x}", crc32c::crc32c(entry.as_bytes()))
}

/// Reads the lines of a cache that are whole. A later choice for a problem replaces an earlier one.
fn read(file: &Path) -> io::Result<HashMap<String, String>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
    let choice = |line: &str| {
        let (entry, sum) = line.rsplit_once('\t')?;
        let (problem, variant) = entry.split_once('\t').filter(|_| checksum(entry) == sum)?;
        Some((problem.to_owned(), variant.to_owned()))
    };
    Ok(String::from_utf8_lossy(&bytes).lines().filter_map(choice).collect())
}

/// Adds a line with a single write, so that processes can share the file. The line break comes
/// first, which keeps the entry apart from a damaged end.
fn append(path: &Path, entry: &str) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file = OpenOptions::new().create(true).append(true).open(path)?;
    if file.metadata()?.len() > MOST_BYTES {
        // Windows cannot shorten a file through a handle that appends.
        fs::write(path, "")?;
    }
    file.write_all(format!("\n{entry}\t{}", checksum(entry)).as_bytes())
}
