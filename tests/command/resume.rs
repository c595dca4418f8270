//! Runs that are killed, stopped or damaged, and go on.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use rand::{Rng, SeedableRng};

use super::*;

/// Its loss scale starts too high, so some steps are skipped.
const RUN: &str = "--device cpu --precision fp16 --dropout 0.1 --lr 0.03";

pub fn lines(folder: &Path) -> usize {
    fs::read(folder.join("metrics.jsonl"))
        .map_or(0, |bytes| bytes.iter().filter(|&&x| x == b'\n').count())
}

pub fn checkpoints(folder: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> =
        folder.join("checkpoints").read_dir().unwrap().map(|x| x.unwrap().path()).collect();
    all.sort();
    all
}

pub fn send(signal: &str, child: &Child) {
    let line = format!("kill -s {signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
}

impl Place {
    /// Starts a run in `out`, and returns once it has logged this many steps, or has ended.
    pub fn start(&self, mut command: Command, out: &str, steps: usize) -> Child {
        // Tests that run under `nohup` would otherwise pass on their ignored SIGHUP.
        #[cfg(unix)]
        // SAFETY: `signal` may be called between fork and exec.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                for signal in [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            });
        }
        let mut child = command
            .current_dir(&self.0)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while lines(&self.path(out)) < steps && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        child
    }

    /// Kills a run of 1,000 steps in `broken` at 50 random moments, and then lets it end.
    fn kill_50_times(&self, command: impl Fn() -> Command) {
        let (mut random, mut in_saves) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), 0);
        for turn in 0..50 {
            let mut child = self.start(command(), "broken", 10 * turn + random.random_range(0..20));
            std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
            child.kill().unwrap();
            assert_eq!(child.wait().unwrap().code(), None, "it ended by itself in turn {turn}");
            in_saves += usize::from(self.path("broken/checkpoint.partial").exists());
        }
        assert!(in_saves > 0 && !self.path("broken/damaged").exists());
        assert!(self.start(command(), "broken", 0).wait().unwrap().success());
    }

    #[track_caller]
    fn train_in(&self, out: &str, flags: &str) -> Run {
        Run(
            self.path(out),
            self.run(&format!("train {MICRO} {RUN} --out {out} {}", with_text(flags))).1,
        )
    }

    /// A run of 20 steps with checkpoints of 10 and 20, whose model was never written.
    fn unfinished(&self, out: &str) -> Vec<PathBuf> {
        self.train_in(out, "--steps 20 --checkpoint-every 10");
        fs::remove_dir_all(self.path(out).join("model")).unwrap();
        checkpoints(&self.path(out))
    }
}

fn train(flags: &str) -> Command {
    let mut command = Command::new(program());
    command.args(format!("train {MICRO} {RUN} {}", with_text(flags)).split_whitespace());
    command
}

#[test]
fn a_run_that_is_killed_50_times_has_the_bits_of_an_unbroken_one() {
    let (place, flags) = (Place::new(), "--steps 1000 --watch 7 --loss-scale dynamic --z-loss 0.9");
    let whole = place.train_in("whole", flags);
    place.kill_50_times(|| train(&format!("{flags} --checkpoint-every 2 --resume --out broken")));
    let broken = Run(place.path("broken"), whole.1.clone());
    assert!(whole.summary()["skipped_steps"].as_u64() > Some(0));
    assert!(
        broken.bits() == whole.bits()
            && broken.read("numerics.jsonl") == whole.read("numerics.jsonl")
    );
    for key in ["findings", "steps", "skipped_steps", "val_loss"] {
        assert_eq!(broken.summary()[key], whole.summary()[key]);
    }
    assert_eq!(checkpoints(&broken.0).len(), 2);
}

#[test]
fn so_has_an_example_with_its_own_loop_and_batch_norm() {
    let program = halfstep_tests::example("long_run");
    let example = |folder| {
        let mut command = Command::new(&program);
        command.args([folder, "--device", "cpu", "--precision", "fp16"]);
        command
    };
    let place = Place::new();
    let whole = Run(place.path("whole"), example("whole").current_dir(&place.0).output().unwrap());
    place.kill_50_times(|| example("broken"));
    let broken = Run(place.path("broken"), whole.1.clone());
    assert!(whole.metrics().len() == 1000 && whole.column("best accuracy")[9] > 95.0);
    assert!(
        broken.timeless() == whole.timeless()
            && broken.read("weights.safetensors") == whole.read("weights.safetensors")
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_signal_leaves_a_checkpoint_and_no_second_process_gets_in() {
    let place = Place::new();
    let whole = place.train_in("whole", "--steps 3000");
    for (signal, status) in
        [("INT", 130), ("TERM", 143), ("HUP", 129), ("USR1", 138), ("USR2", 140), ("XCPU", 152)]
    {
        let mut child = place.start(
            train("--steps 3000 --resume --out broken"),
            "broken",
            lines(&place.path("broken")) + 5,
        );
        send("STOP", &child);
        place.refuses(
            &format!("train {MICRO} {RUN} --data text.txt --steps 3000 --resume --out broken"),
            &["broken", "another process"],
        );
        send(signal, &child);
        send("CONT", &child);
        assert_eq!(child.wait().unwrap().code(), Some(status));
        let last = format!("step-{:08}", lines(&place.path("broken")));
        assert!(
            checkpoints(&place.path("broken")).last().unwrap().ends_with(last)
                && !place.path("broken/model").exists()
        );
    }
    let before = fs::read(place.path("broken/metrics.jsonl")).unwrap();
    let resumed = place.train_in("broken", "--steps 3000 --resume --recompute all --threads 1");
    assert!(resumed.bits() == whole.bits() && resumed.read("metrics.jsonl").starts_with(&before));
}

#[test]
#[cfg(target_os = "linux")]
fn an_interrupt_that_comes_twice_at_once_still_leaves_a_checkpoint() {
    let place = Place::new();
    let mut child = place.start(train("--steps 9000000 --out broken"), "broken", 1);
    let twice = format!("kill -s INT {0}; kill -s INT {0}; kill -s INT {0}", child.id());
    Command::new("sh").args(["-c", &twice]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(!checkpoints(&place.path("broken")).is_empty());
}

#[test]
fn resuming_spares_what_is_not_its_own_and_knows_its_base() {
    let place = Place::new();
    place.train_in("a", "--steps 4");
    place.write("a/model/README.md", "mine");
    assert_eq!(place.train_in("a", "--steps 4 --resume").read("model/README.md"), b"mine");
    place
        .run(&format!("compare {MICRO} --data text.txt --device cpu --precisions fp32 --out both"));
    place.refuses(&format!("train {MICRO} {RUN} --out both --resume"), &["already holds"]);

    place.train_in("b", "--steps 5");
    let line = "train --data text.txt --device cpu --steps 40 --schedule constant --sample 0 --out tuned --resume";
    place.run(&format!("{line} --from a/model"));
    place.refuses(&format!("{line} --from b/model"), &["--from was weights with the checksum"]);
    place.refuses(&format!("{line} --from a/model --steps 60 --warmup 3"), &["--warmup was 2"]);
    place.run(&format!("{line} --from a/model --steps 60"));
}

#[test]
fn resuming_refuses_a_strangers_folder_and_changes_nothing_in_it() {
    let place = Place::new();
    let theirs = [
        &["metrics.jsonl"][..],
        &["numerics.jsonl"],
        &[".lock", "report.html"],
        &["checkpoints/epoch-1.pt", "summary.json", "model/config.json"],
        &["checkpoints/step-00000010/state.json", "report.html"],
        &["checkpoints/last.ckpt", ".lock", "metrics.jsonl"],
    ];
    for (i, files) in theirs.into_iter().enumerate() {
        for file in files.iter().map(|file| place.path(&format!("{i}/{file}"))) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, r#"{"step": 1, "loss": 2}"#).unwrap();
        }
        let before = contents(&place.path(&i.to_string()));
        for command in ["train", "compare"] {
            place.refuses(
                &format!("{command} {MICRO} {RUN} --out {i} --resume"),
                &["already holds"],
            );
        }
        assert!(contents(&place.path(&i.to_string())) == before);
    }
}

#[test]
fn a_finished_run_stays_as_it_is_unless_more_steps_extend_it() {
    let place = Place::new();
    let first = place.train_in("run", "--steps 40");
    let (log, config) = (first.read("metrics.jsonl"), first.read("model/config.json"));
    place.write("run/model/config.json", [&config[..], b"\n\n"].concat());
    let before = contents(&first.0);
    for flags in ["--steps 40", "--steps 30", "--steps 40 --sample 9 --watch 1"] {
        place.train_in("run", &format!("{flags} --resume"));
        assert!(contents(&first.0) == before, "{flags}");
    }
    let other = format!("train {MICRO} {RUN} --data text.txt --steps 40 --lr 1 --resume --out run");
    place.refuses(&other, &["--lr was 0.03"]);

    let longer = place.train_in("run", "--steps 60 --resume");
    assert!(longer.read("metrics.jsonl").starts_with(&log) && longer.metrics().len() == 60);
    assert!(
        longer.summary()["status"] == "finished" && longer.summary()["settings"]["warmup"] == 2
    );
    fs::remove_dir_all(place.path("run/checkpoints")).unwrap();
    let before = contents(&first.0);
    place.train_in("run", "--steps 60 --resume");
    assert!(contents(&first.0) == before);
}

#[test]
fn a_run_goes_on_with_its_own_built_in_text_and_a_log_that_an_editor_saved() {
    let place = Place::new();
    let line = format!("train {MICRO} --device cpu --schedule constant --warmup 0");
    place.run(&format!("{line} --val-fraction 0 --out new"));
    let kept = fs::read_to_string(place.path("new/built-in.txt")).unwrap();
    assert!(kept == include_str!("../../assets/corpus.txt"));

    // As a build whose text was `text.txt` would have left it.
    place.run(&format!("{line} --data text.txt --eval-every 3 --out old"));
    fs::copy(place.path("text.txt"), place.path("old/built-in.txt")).unwrap();
    let log = fs::read_to_string(place.path("old/metrics.jsonl")).unwrap();
    place.write("old/metrics.jsonl", format!("\u{feff}{}", log.replace('\n', "\r\n")));
    let line = format!("{line} --steps 6 --eval-every 3");
    let old = Run(place.path("old"), place.run(&format!("{line} --out old --resume")).1);
    assert!(old.bits() == place.run(&format!("{line} --data text.txt")).bits());
    assert!(old.metrics().len() == 6 && old.read("metrics.jsonl").starts_with(log.as_bytes()));
    assert_eq!(old.read("built-in.txt"), TEXT.repeat(40).as_bytes());
}

#[test]
fn a_damaged_checkpoint_is_set_aside_for_the_one_before() {
    let place = Place::new();
    let whole = place.train_in("whole", "--steps 20").bits();
    let damages: [fn(&mut Vec<u8>); 6] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.clear(),
        |bytes| bytes[12] ^= 1,
        |bytes| bytes[200] ^= 1,
        |bytes| *bytes.iter_mut().nth_back(3).unwrap() ^= 4,
        |_| (),
    ];
    for (name, (i, damage)) in ["state.json", "tensors.safetensors"]
        .into_iter()
        .flat_map(|name| damages.iter().enumerate().map(move |x| (name, x)))
    {
        let out = format!("{name}-{i}");
        let file = place.unfinished(&out)[1].join(name);
        let mut bytes = fs::read(&file).unwrap();
        damage(&mut bytes);
        if i == 5 { fs::remove_file(file) } else { fs::write(file, bytes) }.unwrap();
        let run = place.train_in(&out, "--steps 20 --resume");
        let said = said(&run.1);
        assert!(
            said.contains("step 20 is damaged")
                && said.contains(name)
                && said.contains("checkpoint of step 10"),
            "{said}"
        );
        assert!(run.bits() == whole && run.0.join("damaged").exists());
    }
}

#[test]
#[cfg(unix)]
fn a_model_that_cannot_be_saved_ends_the_run_and_spares_the_checkpoint_before() {
    let place = Place::new();
    let flags = "--schedule constant --warmup 0 --width 64 --eval-every 0 --val-fraction 0";
    let whole = place.train_in("whole", &format!("{flags} --steps 20"));
    place.train_in("full", &format!("{flags} --steps 10"));
    // No file may pass 100 KiB.
    let line = format!(
        "ulimit -f 200; exec \"$0\" train {MICRO} {RUN} {flags} --data text.txt --steps 20 --checkpoint-every 3 --resume --out full"
    );
    let output = place.shell(&line);
    assert!(
        output.status.code() == Some(1)
            && said(&output).contains("tensors.safetensors")
            && said(&output).contains("too large"),
        "{}",
        said(&output)
    );
    assert!(
        checkpoints(&place.path("full")).len() == 1
            && !place.path("full/checkpoint.partial").exists()
    );
    assert!(place.train_in("full", &format!("{flags} --steps 20 --resume")).bits() == whole.bits());
}

#[test]
fn a_resume_that_would_change_the_run_is_refused_and_changes_nothing() {
    let place = Place::new();
    place.unfinished("run");
    place.write("other.txt", TEXT.repeat(39) + &TEXT.replace("fox", "dog"));
    let before = fs::read(place.path("run/metrics.jsonl")).unwrap();
    for (flags, words) in [
        ("--lr 0.01", "--lr was 0.03, and is now 0.01"),
        ("--steps 40", "--steps was 20"),
        ("--seed 2", "--seed"),
        ("--batch 3", "--batch"),
        ("--width 32", "--width"),
        ("--heads 4", "n_head"),
        ("--precision bf16", "--precision"),
        ("--data other.txt", "--data"),
    ] {
        place.refuses(
            &format!("train {MICRO} {RUN} --steps 20 --out run --resume {}", with_text(flags)),
            &["cannot resume", words],
        );
    }
    place.refuses(&format!("train {MICRO} {RUN} --steps 20 --out run"), &["--resume"]);
    place.refuses(&format!("train {MICRO} {RUN} --resume"), &["--out"]);
    assert_eq!(fs::read(place.path("run/metrics.jsonl")).unwrap(), before);

    fs::copy(place.path("text.txt"), place.path("moved.txt")).unwrap();
    assert_eq!(
        place.train_in("run", "--steps 20 --resume --data moved.txt").read("metrics.jsonl"),
        before
    );
    fs::remove_dir_all(place.path("run/checkpoints")).unwrap();
    let longer = format!("train {MICRO} {RUN} --data text.txt --steps 40 --out run --resume");
    place.refuses(&longer, &["finished model"]);
}

#[test]
fn a_checkpoint_moves_between_the_cpu_and_a_gpu() {
    if !has_gpu() {
        return;
    }
    let (place, flags) = (
        Place::new(),
        "--precision bf16-kahan --lr 0.003 --schedule constant --warmup 0 --val-fraction 0",
    );
    let whole = place.train_in("whole", &format!("{flags} --steps 9")).column("loss");
    for (steps, more) in [(3, "cpu"), (6, "cuda --offload"), (9, "cpu")] {
        place.train_in("moved", &format!("{flags} --steps {steps} --resume --device {more}"));
    }
    let moved = place.train_in("moved", &format!("{flags} --steps 9 --resume")).column("loss");
    approx::assert_abs_diff_eq!(moved[..], whole[..], epsilon = 0.01);

    let whole = place.train_in("gpu", &format!("{flags} --steps 8 --device cuda"));
    place.train_in("parts", &format!("{flags} --steps 4 --device cuda"));
    assert!(
        place.train_in("parts", &format!("{flags} --steps 8 --device cuda --resume")).bits()
            == whole.bits()
    );
}

/// The fixture is a run of 12 steps with these flags. Its twin of 14 steps gave the losses.
#[test]
fn a_checkpoint_of_format_1_goes_on() {
    let (place, fixture) =
        (Place::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/run-1"));
    fs::create_dir_all(place.path("old/checkpoints/step-00000012")).unwrap();
    for name in [
        "metrics.jsonl",
        "checkpoints/step-00000012/state.json",
        "checkpoints/step-00000012/tensors.safetensors",
    ] {
        fs::copy(fixture.join(name), place.path("old").join(name)).unwrap();
    }
    let flags = "--width 4 --precision fp16+weights=fp16-kahan --schedule constant --warmup 2 --watch 5 --eval-every 0";
    let run = place.train_in("old", &format!("{flags} --steps 14 --resume"));
    assert!(said(&run.1).contains("checkpoint of step 12"));
    approx::assert_abs_diff_eq!(run.column("loss")[12..], [2.85676, 3.00181][..], epsilon = 2e-3);
}
