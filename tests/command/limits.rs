//! Disks that fill, limits on memory, and data that is large.

use std::fs;

use super::*;

const WIDE: &str =
    "--device cpu --data text.txt --layers 1 --heads 2 --width 64 --context 8 --batch 2 --sample 0";

/// Runs a line of `sh` in a mount namespace of its own, after `mounts`. It gives nothing where that is not allowed.
fn with_mounts(place: &Place, mounts: &str, line: &str) -> Option<Output> {
    let run = |line: &str| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", line, program()]);
        unshare.current_dir(&place.0).output().ok()
    };
    if run(mounts).is_none_or(|output| !output.status.success()) {
        drop(writeln!(std::io::stderr(), "SKIPPED: this user cannot mount a file system"));
        return None;
    }
    run(&format!("{mounts} && {line}"))
}

#[test]
fn the_model_is_saved_when_a_checkpoint_is_too_large_a_file() {
    let place = Place::new();
    let want = place.run(&format!("train {WIDE} --steps 6")).bits();
    // The model takes 210 kB, and a checkpoint three times that.
    let output = place.shell(&format!(
        "ulimit -f 800; exec \"$0\" train {WIDE} --steps 6 --checkpoint-every 2 --out run"
    ));
    let words = said(&output);
    assert!(
        words.find("no room for a checkpoint") < words.find("step 1/") && words.contains("no room"),
        "{words}"
    );
    let run = Run(place.path("run"), output);
    assert!(run.1.status.code() == Some(1) && run.bits() == want, "{words}");
    assert!(run.summary()["status"] == "finished" && !run.0.join("checkpoint.partial").exists());
}

#[test]
fn on_a_small_disk_the_model_comes_first_and_each_file_is_whole_or_absent() {
    let place = Place::new();
    fs::create_dir(place.path("disk")).unwrap();
    let want = place.run(&format!("train {WIDE} --steps 6")).bits();
    for kib in [100, 216, 228, 240, 500, 700] {
        let line = format!("{{ \"$0\" train {WIDE} --steps 6 --out disk/run; cp -r disk {kib}; }}");
        let Some(output) =
            with_mounts(&place, &format!("mount -t tmpfs -o size={kib}k none disk"), &line)
        else {
            return;
        };
        let (words, run) = (said(&output), Run(place.path(&format!("{kib}/run")), output));
        assert!(words.contains("room on the disk") && words.contains("error: "), "{kib}: {words}");
        if kib == 100 {
            assert!(!run.0.exists() && !words.contains("step 1/"));
            continue;
        }
        assert!(kib < 500 && !run.0.join("model").exists() || run.bits() == want, "{kib}: {words}");
        for (path, bytes) in contents(&run.0) {
            let name = path.to_str().unwrap();
            assert!(!name.contains(".partial"), "{name}");
            assert!(
                !name.ends_with(".json") || serde_json::from_slice::<Value>(&bytes).is_ok(),
                "{name}"
            );
            assert!(!name.ends_with(".html") || bytes.ends_with(b"</html>"), "{name}");
        }
    }
}

#[test]
fn a_log_that_reaches_a_limit_keeps_whole_lines_and_the_model_is_saved() {
    let place = Place::new();
    let output = place.shell(&format!("ulimit -f 100; exec \"$0\" train {MICRO} --device cpu --data text.txt --steps 2000 --out run"));
    assert!(output.status.code() == Some(1) && said(&output).contains("metrics.jsonl"));
    let run = Run(place.path("run"), output);
    assert!((100..2000).contains(&run.metrics().len()) && run.0.join("model").exists());
}

#[test]
fn neither_checkpoints_nor_the_log_take_the_models_room() {
    let place = Place::new();
    fs::create_dir(place.path("disk")).unwrap();
    // In the second there is room for two checkpoints beside the model, but not for a third.
    for (kib, steps, every, newest) in
        [(750, 40, 10, None), (2000, 35, 10, Some(35)), (500, 3000, 0, None)]
    {
        let flags = format!("{WIDE} --steps {steps} --checkpoint-every {every}");
        let line = format!("{{ \"$0\" train {flags} --out disk/run; cp -r disk {kib}; }}");
        let mount = format!("mount -t tmpfs -o size={kib}k none disk");
        let Some(output) = with_mounts(&place, &mount, &line) else { return };
        let run = Run(place.path(&format!("{kib}/run")), output);
        assert!(run.0.join("model").exists(), "{}", said(&run.1));
        assert!(
            run.read("model/model.safetensors") == place.run(&format!("train {flags}")).bits().1
        );
        assert!(
            newest.is_none_or(|step| run.0.join(format!("checkpoints/step-{step:08}")).exists())
        );
    }
}

#[test]
fn the_limit_of_the_processs_own_cgroup_counts() {
    let place = Place::new();
    place.write("groups", "0::/job/step\n");
    let mounts = "mount -t tmpfs none /sys/fs/cgroup && mkdir -p /sys/fs/cgroup/job/step && \
                  echo 209715200 >/sys/fs/cgroup/job/memory.max && mount --bind groups /proc/$$/cgroup";
    let run = |line| with_mounts(&place, mounts, &format!("exec \"$0\" {line} --device cpu"));
    let Some(doctor) = run("doctor") else { return };
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("allows 200.0 MiB"));
    let train = run("train --model small --batch 32").unwrap();
    assert!(
        train.status.code() == Some(2) && said(&train).contains("the limit is 200.0 MiB"),
        "{}",
        said(&train)
    );
}

#[test]
fn large_text_takes_little_more_than_its_size_and_validation_reads_a_bounded_part() {
    let place = Place::new();
    // About 64 MiB.
    place.write("large.txt", TEXT.repeat(1_460_000));
    let train = |kib: usize, flags: &str| {
        let line = format!("train {MICRO} --batch 64 --device cpu --threads 1 {flags}");
        // Threads reserve much address space for their own heaps, which this is not about.
        place.shell(&format!("ulimit -v {kib}; MALLOC_ARENA_MAX=1 exec \"$0\" {line}"))
    };
    // The least multiple of 16 MiB in which the program runs at all.
    let mut limits = (1..100).map(|i| i << 14);
    let least = limits.find(|&kib| train(kib, "--data text.txt").status.success()).unwrap();
    let output = train(least + (8 << 10), "--data large.txt");
    assert!(
        output.status.code() == Some(2) && said(&output).contains("large.txt: it does not fit"),
        "{}",
        said(&output)
    );
    let output = train(least + (2 << 16), "--data large.txt --out run");
    assert!(output.status.success(), "{}", said(&output));
    let run = Run(place.path("run"), output);
    assert_eq!(run.summary()["val_tokens"], 131_072);
    // The earlier validations read the smaller sample, whichever step they follow.
    let sample = place.train("--batch 64 --threads 1 --data large.txt --val-tokens 4096");
    assert_eq!(run.column("val_loss")[..2], sample.column("val_loss")[..2]);
    for (limit, want) in [(1003, 1000), (5, 5)] {
        let run = place.train(&format!("--data large.txt --val-tokens {limit}"));
        assert_eq!(run.summary()["val_tokens"], want);
    }
}
