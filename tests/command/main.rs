//! The `halfstep` command, run as a user runs it.

mod adapters;
mod arch;
mod chat;
#[path = "../chats.rs"]
mod chats;
mod check;
mod conv;
mod data;
mod dead_runs;
mod decoding;
mod diagnose;
#[cfg(target_os = "linux")]
mod driver;
mod export;
mod fp8;
mod fuzz;
mod generations;
mod help;
#[cfg(feature = "hub")]
mod hub;
mod instruments;
mod lab;
#[cfg(target_os = "linux")]
mod limits;
mod memory;
mod moments;
mod muon;
mod projection;
mod published;
#[cfg(feature = "mpi")]
mod ranks;
mod records;
mod refusals;
mod released;
mod report;
mod resume;
mod round;
mod simd;
#[cfg(unix)]
mod stopping;
mod training;
mod tuner;
mod tuning;
mod tuning_slips;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

const TEXT: &str = "the quick brown fox jumps\nover the lazy dög. ";
/// Flags for a run that takes moments, even on the simulator.
const MICRO: &str = "--layers 1 --heads 2 --width 16 --context 8 --batch 2 --steps 3 --sample 0";

/// These flags, with `text.txt` as the data unless they name some.
fn with_text(flags: &str) -> String {
    if flags.contains("--data") { flags.into() } else { format!("{flags} --data text.txt") }
}

fn said(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// Every file under a folder, with its contents.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            all.extend(contents(&path));
        } else {
            all.insert(path.clone(), std::fs::read(path).unwrap());
        }
    }
    all
}

/// The path of the command.
fn program() -> &'static str {
    halfstep_tests::command().to_str().unwrap()
}

/// Whether there is a GPU. If not it says so, or fails if one is required.
fn has_gpu() -> bool {
    let Err(why) = halfstep::Device::cuda(0) else { return true };
    assert!(!halfstep_tests::requires_gpu(), "{why}");
    skip(&why.to_string())
}

fn has_simulator() -> bool {
    has_gpu()
        && (halfstep::Device::Cuda(0).describe().unwrap().contains("simulated")
            || skip("it is a real one"))
}

fn skip(why: &str) -> bool {
    // Straight to the stream, since the harness hides what a passing test prints.
    drop(writeln!(std::io::stderr(), "SKIPPED on the GPU: {why}"));
    false
}

fn devices() -> Vec<&'static str> {
    if has_gpu() { vec!["cpu", "cuda"] } else { vec!["cpu"] }
}

/// A working directory with `text.txt` in it.
struct Place(tempfile::TempDir);

/// The folder of a run that succeeded, and what it printed.
struct Run(PathBuf, Output);

impl Place {
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        place.write("text.txt", TEXT.repeat(40));
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn write_tokens(&self, name: &str, tokens: impl IntoIterator<Item = u16>) {
        self.write(name, tokens.into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    }

    /// Runs `halfstep`. Leading words of the form NAME=VALUE set the environment, as in a shell.
    fn halfstep(&self, line: &str) -> Output {
        let mut words = line.split_whitespace().peekable();
        let mut command = Command::new(program());
        command.env("HF_HUB_OFFLINE", "1");
        while let Some(setting) = words.next_if(|word| word.contains('=')) {
            command.envs(setting.split_once('='));
        }
        command.args(words).current_dir(&self.0).output().unwrap()
    }

    fn runs(&self) -> usize {
        self.path("runs").read_dir().map_or(0, Iterator::count)
    }

    #[track_caller]
    fn run(&self, line: &str) -> Run {
        let output = self.halfstep(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Run(self.path(&format!("runs/{:04}", self.runs())), output)
    }

    /// A micro run on the CPU, unless `flags` say otherwise.
    #[track_caller]
    fn train(&self, flags: &str) -> Run {
        self.run(&format!("train --device cpu {MICRO} {}", with_text(flags)))
    }

    /// Runs a line in `sh`, where `$0` is the command.
    #[cfg(unix)]
    fn shell(&self, line: &str) -> Output {
        Command::new("sh").args(["-c", line, program()]).current_dir(&self.0).output().unwrap()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_slice(&self.run(&format!("{line} --json")).1.stdout).unwrap()
    }

    #[track_caller]
    fn loss(&self, from: &str, data: &str) -> f64 {
        let report = self.json(&format!("eval --device cpu --from {from} --data {data}"));
        report["loss"].as_f64().unwrap()
    }

    fn records(&self, name: &str, records: impl IntoIterator<Item = Value>) {
        let lines = records.into_iter().map(|record| format!("{record}\n"));
        self.write(name, lines.collect::<String>());
    }

    /// Asserts exit status 1, and gives the run in `out`.
    #[track_caller]
    fn fails(&self, line: &str, out: &str) -> Run {
        let output = self.halfstep(&format!("{line} --out {out}"));
        assert_eq!(output.status.code(), Some(1), "{line}: {}", said(&output));
        Run(self.path(out), output)
    }

    /// Asserts exit status 2, one message that has each of `words`, and no new run.
    #[track_caller]
    fn refuses(&self, line: &str, words: &[&str]) {
        let (before, output) = (self.runs(), self.halfstep(line));
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), message.matches("error:").count()),
            (Some(2), 1),
            "{line}: {message}"
        );
        assert!(
            words.iter().all(|word| message.contains(word)),
            "{message:?} lacks one of {words:?}"
        );
        assert_eq!(self.runs(), before, "{line}");
    }
}

impl Run {
    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.join(name)).unwrap()
    }

    fn metrics(&self) -> Vec<Value> {
        let text = String::from_utf8(self.read("metrics.jsonl")).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn column(&self, key: &str) -> Vec<f64> {
        self.metrics().iter().filter_map(|line| line[key].as_f64()).collect()
    }

    fn summary(&self) -> Value {
        serde_json::from_slice(&self.read("summary.json")).unwrap()
    }

    fn timeless(&self) -> Vec<Value> {
        let mut metrics = self.metrics();
        metrics
            .iter_mut()
            .for_each(|line| line.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_ms")));
        metrics
    }

    /// Everything that the same command must repeat.
    fn bits(&self) -> (Vec<Value>, Vec<u8>) {
        (self.timeless(), self.weights("model"))
    }

    /// The weights in one of the run's folders as one safetensors file, even if they are in shards.
    fn weights(&self, folder: &str) -> Vec<u8> {
        let mut files = halfstep::models::weight_files(self.0.join(folder));
        files.retain(|file| file.extension().unwrap() == "safetensors");
        assert!(!files.is_empty(), "{folder} has no weights");
        let files = Vec::from_iter(files.iter().map(|file| std::fs::read(file).unwrap()));
        let tensors = |bytes| safetensors::SafeTensors::deserialize(bytes).unwrap().tensors();
        let format = Some([("format".into(), "pt".into())].into());
        safetensors::serialize(files.iter().flat_map(|bytes| tensors(bytes)), format).unwrap()
    }
}
