//! What is left of work that is stopped, and going on from there.

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use super::resume::{checkpoints, lines, send};
use super::*;

fn command(line: &str) -> Command {
    let mut command = Command::new(program());
    command.args(line.split_whitespace());
    command
}

/// Sends SIGTERM, and asserts that the process stops for it.
fn stop(mut child: Child) {
    send("TERM", &child);
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_hangup_that_was_ignored_at_the_start_stays_ignored() {
    let place = Place::new();
    let mut ignoring = Command::new("sh");
    let line =
        format!("trap '' HUP; exec \"$0\" train {MICRO} --device cpu --steps 9999999 --out run");
    ignoring.args(["-c", &line, program()]);
    let mut child = place.start(ignoring, "run", 1);
    send("HUP", &child);
    let logged = lines(&place.path("run"));
    while lines(&place.path("run")) < logged + 100 {
        assert!(child.try_wait().unwrap().is_none());
    }
    stop(child);
}

#[test]
fn a_signal_cuts_a_validation_short_and_a_resume_makes_up_for_it() {
    let place = Place::new();
    place.write("long.txt", TEXT.repeat(9000));
    let line = format!(
        "train {MICRO} --device cpu --data long.txt --val-fraction 0.9 --val-tokens all --eval-every 0 --steps 2"
    );
    let mut child = place.start(command(&format!("{line} --out parts")), "parts", 1);
    // The second step is over by then, and its validation has only begun.
    std::thread::sleep(Duration::from_millis(100));
    send("TERM", &child);
    assert_eq!(child.wait().unwrap().code(), Some(143));
    let whole = place.run(&line);
    let parts = Run(place.path("parts"), whole.1.clone());
    assert!(parts.summary()["status"] == "stopped" && parts.column("val_loss").is_empty());
    place.run(&format!("{line} --out parts --resume"));
    assert!(parts.bits() == whole.bits());
    assert_eq!(parts.summary()["val_tokens"], 9000 * 45 * 9 / 10 - 1);
}

#[test]
fn a_stopped_run_and_each_checkpoint_serve_as_a_model() {
    let place = Place::new();
    let line = format!(
        "train {MICRO} --device cpu --data text.txt --schedule constant --warmup 0 --lr 0.01"
    );
    stop(place.start(command(&format!("{line} --steps 9999999 --out stopped")), "stopped", 30));
    let steps = lines(&place.path("stopped"));
    place.run(&format!("{line} --steps {steps} --out whole"));
    let want = place.loss("whole/model", "text.txt");
    for from in ["whole", "stopped", &format!("stopped/checkpoints/step-{steps:08}")] {
        assert_eq!(place.loss(from, "text.txt"), want, "{from}");
    }
    let uses = |from: &str| {
        let text = place.run(&format!("generate --device cpu --prompt the --from {from}")).1.stdout;
        place.run(&format!("quantize --device cpu --bits 4 --from {from} --out {from}-4"));
        let tuned = format!(
            "train --device cpu --data text.txt --steps 3 --sample 0 --lora 2 --from {from}"
        );
        (text, place.loss(&format!("{from}-4"), "text.txt"), place.run(&tuned).bits())
    };
    assert!(uses("stopped") == uses("whole"));

    // Adapters are merged in, over a quantized model too.
    for base in ["whole", "whole-4"] {
        let flags = "--device cpu --data text.txt --steps 5 --sample 0 --lr 0.01 --precision fp32";
        let run = place.run(&format!("train {flags} --lora 2 --from {base}"));
        let [model, checkpoint] = [run.0.clone(), checkpoints(&run.0).remove(0)]
            .map(|from| place.loss(from.to_str().unwrap(), "text.txt"));
        assert!(model == checkpoint && model != place.loss(base, "text.txt"));
    }
    let tensors = checkpoints(&place.path("stopped")).remove(0).join("tensors.safetensors");
    fs::write(tensors, "cut").unwrap();
    place.refuses("eval --from stopped --data text.txt", &["damaged", "no whole checkpoint"]);
}

#[test]
fn a_run_resumes_when_the_run_that_it_began_from_has_moved_on() {
    let place = Place::new();
    let common =
        "--device cpu --data text.txt --schedule constant --warmup 0 --sample 0 --eval-every 0";
    let parent = |steps| {
        place.run(&format!(
            "train {MICRO} {common} --checkpoint-every 1 --steps {steps} --resume --out parent"
        ))
    };
    parent(3);
    let bases = ["parent", "parent/checkpoints/step-00000003"];
    let tune = |i: usize, flags: &str| {
        place.run(&format!("train {common} --val-fraction 0 --from {} {flags}", bases[i]))
    };
    let want = tune(0, "--steps 6").bits();
    (0..2).for_each(|i| drop(tune(i, &format!("--steps 3 --out {i}"))));
    parent(9);
    for i in 0..2 {
        let output = tune(i, &format!("--steps 6 --resume --out {i}")).1;
        assert!(Run(place.path(&i.to_string()), output).bits() == want);
    }
}

#[test]
fn an_interrupted_sweep_reports_what_finished_and_goes_on() {
    let place = Place::new();
    let line = format!(
        "compare {MICRO} --device cpu --data text.txt --steps 2000 --precisions fp32,bf16,fp16 --watch 500"
    );
    let losses = |run: &Run| {
        let variants = run.summary()["variants"].as_array().unwrap().clone();
        Vec::from_iter(variants.iter().map(|x| [&x["loss"], &x["from_fp32"]].map(Value::clone)))
    };
    let whole = place.run(&line);
    for out in ["stopped", "killed"] {
        let mut child =
            place.start(command(&format!("{line} --out {out}")), &format!("{out}/bf16"), 5);
        let run = Run(place.path(out), whole.1.clone());
        if out == "stopped" {
            stop(child);
            assert!(run.summary()["status"] == "stopped" && losses(&run) == losses(&whole)[..1]);
            assert_eq!(checkpoints(&run.0.join("bf16")).len(), 1);
        } else {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        assert!(String::from_utf8(run.read("report.html")).unwrap().contains("2 more of its runs"));
        let finished = contents(&run.0.join("fp32"));
        place.refuses(&format!("{line} --out {out}"), &["--resume"]);
        place.refuses(&format!("{line} --out {out} --resume --lr 0.5"), &["--lr was"]);
        place.refuses(&format!("{line} --out {out} --resume --steps 50"), &["--steps was"]);
        place.refuses(&format!("{line} --out {out} --resume --seeds 2"), &["one seed"]);
        place.run(&format!("{line} --out {out} --resume"));
        assert!(losses(&run) == losses(&whole) && contents(&run.0.join("fp32")) == finished);
        let bits = |run: &Run| Run(run.0.join("bf16"), run.1.clone()).bits();
        assert!(bits(&run) == bits(&whole) && run.summary()["status"] == "finished");
    }
}

#[test]
fn a_token_file_that_is_rewritten_ends_the_run_by_name_and_one_that_is_touched_does_not() {
    let place = Place::new();
    let tokens = |step: u16| (0..5000).map(move |i| i * step % 23);
    let line =
        format!("train {MICRO} --device cpu --data tokens.bin --schedule constant --warmup 0");
    for (out, len) in [("same-length", 5000), ("shorter", 10)] {
        place.write_tokens("tokens.bin", tokens(7));
        let mut child =
            place.start(command(&format!("{line} --steps 9999999 --out {out}")), out, 5);
        let file = fs::File::options().write(true).open(place.path("tokens.bin")).unwrap();
        file.set_modified(std::time::SystemTime::now()).unwrap();
        let (logged, start) = (lines(&place.path(out)), Instant::now());
        while lines(&place.path(out)) < logged + 20 {
            assert!(child.try_wait().unwrap().is_none() && start.elapsed().as_secs() < 60);
        }
        place.write_tokens("tokens.bin", tokens(5).take(len));
        assert_eq!(child.wait().unwrap().code(), Some(1));

        place.write_tokens("tokens.bin", tokens(7));
        let steps = lines(&place.path(out)) + 1;
        let flags = format!("{line} --steps {steps} --val-fraction 0.1 --eval-every 0");
        let whole = place.run(&flags);
        let run = Run(place.path(out), whole.1.clone());
        assert!(
            run.summary()["error"].as_str().unwrap().contains("tokens.bin: the file has changed")
        );
        let resumed = place.run(&format!("{flags} --resume --out {out}"));
        assert!(said(&resumed.1).contains("Resuming") && run.bits() == whole.bits());
    }
}

#[test]
fn a_second_quantize_on_one_folder_is_refused() {
    let place = Place::new();
    place.train("");
    // The first one waits for its data, with the folder claimed.
    let line = "quantize --device cpu --from runs/0001 --out packed";
    let mut first = command(&format!("{line} --bits 8 --data /dev/stdin"));
    let first = first.current_dir(&place.0).stdin(std::process::Stdio::piped());
    let mut first = first
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    while fs::File::open(place.path("packed.partial")).is_err() {
        assert!(first.try_wait().unwrap().is_none());
    }
    std::thread::sleep(Duration::from_millis(200));
    place.refuses(&format!("{line} --bits 4"), &["another process", "packed"]);
    first.stdin.take().unwrap().write_all(TEXT.repeat(40).as_bytes()).unwrap();
    assert!(first.wait().unwrap().success());
    assert!(fs::read_to_string(place.path("packed/config.json")).unwrap().contains("\"bits\": 8"));
}
