//! The command under `mpiexec`.

mod sharded;
mod storing;

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use super::*;

const RUN: &str = "--device cpu --precision fp32 --lr 0.01 --steps 6";

impl Place {
    /// One rank for each of `flags`. Leading words of the form NAME=VALUE set that rank's environment.
    fn mpiexec(&self, flags: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new("mpiexec");
        for (rank, flags) in flags.iter().enumerate() {
            let flags = with_text(flags.as_ref());
            let mut words = flags.split_whitespace().peekable();
            command.args((rank > 0).then_some(":")).args([
                "-n",
                "1",
                "env",
                &format!("TEST_RANK={rank}"),
            ]);
            command.args(std::iter::from_fn(|| words.next_if(|word| word.contains('='))));
            command.arg(program()).args(format!("train {MICRO} {RUN}").split(' ')).args(words);
        }
        command.current_dir(&self.0);
        command
    }

    #[track_caller]
    fn on_ranks(&self, count: usize, flags: &str) -> Run {
        let output = self.mpiexec(&vec![flags; count]).output().unwrap();
        assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
        let out =
            flags.split_once("--out ").map(|(_, rest)| rest.split(' ').next().unwrap().to_owned());
        Run(self.path(&out.unwrap_or(format!("runs/{:04}", self.runs()))), output)
    }

    /// Starts three ranks in `out`, and gives the job and their process ids once it has logged 20 steps.
    fn job(&self, flags: &str) -> (Child, Vec<sysinfo::Pid>) {
        let mut command = self.mpiexec(&[&format!("{flags} --out out"); 3]);
        let mut job = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let metrics = self.path("out/metrics.jsonl");
        while std::fs::read_to_string(&metrics).map_or(0, |text| text.lines().count()) < 20 {
            assert!(job.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        let system = sysinfo::System::new_all();
        let is_ours = |x: &&sysinfo::Process| {
            x.thread_kind().is_none() && x.cwd() == self.path("").canonicalize().ok().as_deref()
        };
        let of_rank = |rank| {
            let mut ours = system.processes().values().filter(is_ours);
            ours.find(|x| x.environ().contains(&format!("TEST_RANK={rank}").into())).unwrap().pid()
        };
        (job, (0..3).map(of_rank).collect())
    }
}

fn signal(name: &str, process: sysinfo::Pid) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {process}")])
            .status()
            .unwrap()
            .success()
    );
}

fn ended(mut job: Child) -> (Option<i32>, String) {
    let start = Instant::now();
    while job.try_wait().unwrap().is_none() {
        assert!(start.elapsed() < Duration::from_secs(120), "it hangs");
        std::thread::sleep(Duration::from_millis(10));
    }
    let output = job.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn assert_follows(run: &Run, alone: &Run, epsilon: f64) {
    for key in ["loss", "val_loss", "grad_norm", "tokens"] {
        approx::assert_abs_diff_eq!(run.column(key)[..], alone.column(key)[..], epsilon = epsilon);
    }
}

#[test]
fn ranks_follow_one_process_hold_the_same_bits_and_repeat_them() {
    let place = Place::new();
    let mut ways = vec![("", "cpu", "MPI")];
    if has_simulator() {
        ways.extend([
            ("HALFSTEP_SIM_GPUS=3", "cuda", "NCCL"),
            ("", "cuda", "pinned memory and MPI, since ranks share"),
        ]);
    }
    for (setting, device, carrier) in ways {
        let alone = place.train(&format!("{RUN} --device {device} --batch 6 --clip 0.5"));
        for (count, split) in [(2, "--batch 1 --accumulate 3"), (3, "--batch 2")] {
            for shard in ["", "--shard"] {
                let flags = format!("{setting} --device {device} --clip 0.5 {split} {shard}");
                let run = place.on_ranks(count, &flags);
                assert_follows(&run, &alone, 2e-4);
                assert!(run.bits() == place.on_ranks(count, &flags).bits(), "{flags}");
                assert_eq!([run.column("comm_ms").len(), run.column("wait_ms").len()], [6, 6]);
                let summary = run.summary();
                assert!(summary["carrier"].as_str().unwrap().starts_with(carrier), "{summary}");
                let each = summary["each_rank"].as_array().unwrap();
                assert!(
                    each.len() == count
                        && each.iter().all(|x| x["weights_crc32c"] == each[0]["weights_crc32c"])
                );
                assert!(carrier != "NCCL" || each[1]["device"] == "cuda:1");
                assert_eq!(each[1]["threads"], (halfstep::threads() / count).max(1));
                assert_eq!(String::from_utf8_lossy(&run.1.stderr).matches("Training").count(), 1);
            }
        }
    }
}

#[test]
fn ranks_join_under_an_inherited_size_of_1_and_diverge_together() {
    let place = Place::new();
    let mut job = place.mpiexec(&["--out out"; 2]);
    let output = job.env("SLURM_STEP_NUM_TASKS", "1").env("PMI_SIZE", "1").output().unwrap();
    assert_eq!(Run(place.path("out"), output).summary()["ranks"], 2);
    let output = place.mpiexec(&["--lr 10 --steps 60 --out dead"; 2]).output().unwrap();
    assert!(output.status.code() == Some(1) && !place.path("dead/model").exists());
    assert_eq!(said(&output).matches("error: training diverged").count(), 1, "{}", said(&output));
}

#[test]
fn a_launcher_that_gives_no_size_is_joined_too() {
    let place = Place::new();
    let plain = place.mpiexec(&["--out out"; 2]);
    let mut by_port = Command::new("mpiexec");
    let output = by_port
        .env("PMI_SIZE", "1")
        .arg("-pmi-port")
        .args(plain.get_args())
        .current_dir(&place.0)
        .output();
    assert_eq!(Run(place.path("out"), output.unwrap()).summary()["ranks"], 2);
}

#[test]
fn so_they_do_in_order_in_16_bits_and_with_prompts() {
    let place = Place::new();
    let record = |i: usize| {
        format!(
            "{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n",
            "a question ".repeat(i % 4),
            &TEXT[..i % 9 + 1]
        )
    };
    place.write("records.jsonl", (0..60).map(record).collect::<String>());
    for flags in [
        "--order sequential",
        "--order sequential --data records.jsonl --context 48 --steps 24",
        "--data records.jsonl --context 48",
    ] {
        let alone = place.train(&format!("{RUN} --batch 3 {flags}"));
        assert_follows(&place.on_ranks(3, &format!("--batch 1 {flags}")), &alone, 2e-4);
    }
    let alone = place.train(&format!("{RUN} --batch 4"));
    for device in devices() {
        for shard in ["", "--shard"] {
            let run = place.on_ranks(
                2,
                &format!("HALFSTEP_SIM_GPUS=2 --device {device} --reduce-dtype bf16 {shard}"),
            );
            assert_follows(&run, &alone, 4.0 * 2f64.powi(-8));
            assert!((run.column("grad_norm")[0] - alone.column("grad_norm")[0]).abs() > 1e-6);
        }
    }
}

#[test]
fn four_sharded_ranks_hold_a_quarter_of_the_state_each() {
    let (place, flags) =
        (Place::new(), "--width 256 --layers 4 --steps 2 --batch 1 --val-fraction 0");
    let whole = place.train(&format!("{RUN} {flags} --accumulate 4"));
    let sharded = place.on_ranks(4, &format!("{flags} --shard"));
    assert_follows(&sharded, &whole, 2e-4);
    for rank in sharded.summary()["each_rank"].as_array().unwrap() {
        let share =
            |key: &str| rank[key].as_f64().unwrap() / whole.summary()[key].as_f64().unwrap();
        assert!(share("optimizer_bytes") < 0.251 && share("peak_bytes") < 0.8, "{rank}");
    }
}

#[test]
fn a_checkpoint_resumes_at_any_rank_count_that_keeps_the_global_batch() {
    let (place, constant) = (Place::new(), "--schedule constant --warmup 2 --eval-every 3");
    let alone = place.train(&format!("{RUN} {constant} --batch 6 --steps 12"));
    let flags = |more: &str| format!("{constant} --resume --out out {more}");
    place.on_ranks(3, &flags("--batch 2 --steps 3 --shard"));
    place.on_ranks(2, &flags("--batch 3 --steps 6 --shard"));
    place.on_ranks(1, &flags("--batch 3 --accumulate 2 --steps 9"));
    let output = place
        .mpiexec(&[flags("--batch 2 --steps 12"), flags("--batch 2 --steps 12")])
        .output()
        .unwrap();
    let words = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && words.contains("ranks) was 6, and is now 4"),
        "{words}"
    );
    // Only rank 0 has to see the folder.
    let own = flags("--batch 3 --steps 12");
    let output = place.mpiexec(&[own.clone(), format!("{own} --out elsewhere")]).output().unwrap();
    assert!(output.status.success() && !place.path("elsewhere").exists());
    assert_follows(&Run(place.path("out"), output), &alone, 2e-4);
}

#[test]
fn packed_moments_resume_on_another_number_of_ranks() {
    let place = Place::new();
    let recipe =
        "--schedule constant --warmup 2 --eval-every 3 --width 40 --precision fp32+moments=8bit";
    let alone = place.train(&format!("{RUN} {recipe} --batch 6 --steps 9"));
    let flags = |more: &str| format!("{recipe} --resume --out out {more}");
    place.on_ranks(3, &flags("--batch 2 --steps 3 --shard"));
    place.on_ranks(2, &flags("--batch 3 --steps 6 --shard"));
    assert_follows(&place.on_ranks(1, &flags("--batch 6 --steps 9")), &alone, 2e-4);
}

#[test]
fn a_signal_to_one_rank_checkpoints_all_and_they_go_on_to_the_same_bits() {
    let (place, flags) =
        (Place::new(), "--steps 400 --precision fp16 --dropout 0.1 --shard --eval-every 0");
    let (job, ranks) = place.job(flags);
    signal("TERM", ranks[2]);
    let (status, words) = ended(job);
    assert!(
        status == Some(143) && words.contains("Stopped with a checkpoint"),
        "{status:?}: {words}"
    );
    let resumed = place.on_ranks(3, &format!("{flags} --resume --out out"));
    assert!(String::from_utf8_lossy(&resumed.1.stderr).contains("Resuming from"));
    assert!(resumed.bits() == place.on_ranks(3, flags).bits());
}

#[test]
fn a_rank_that_is_killed_or_stuck_ends_the_job_with_a_whole_checkpoint() {
    for (name, rank, every) in
        [("KILL", 1, ""), ("KILL", 0, "--checkpoint-every 1"), ("STOP", 2, "--checkpoint-every 3")]
    {
        let (place, flags) = (Place::new(), "--schedule constant --warmup 0 --shard");
        let (job, ranks) =
            place.job(&format!("HALFSTEP_TIMEOUT=8 {flags} --steps 1000000 {every}"));
        while !place.path("out/checkpoints").exists() {
            std::thread::sleep(Duration::from_millis(1));
        }
        signal(name, ranks[rank]);
        let (status, words) = ended(job);
        assert!(
            status != Some(0) && (name == "KILL" || words.contains("dead or stuck")),
            "{words}"
        );
        let steps =
            std::fs::read_to_string(place.path("out/metrics.jsonl")).unwrap().lines().count() + 2;
        let resumed =
            place.on_ranks(2, &format!("{flags} --batch 3 --steps {steps} --resume --out out"));
        assert!(String::from_utf8_lossy(&resumed.1.stderr).contains("Resuming from"));
        assert!(resumed.metrics().len() == steps && !place.path("out/damaged").exists());
    }
}

#[test]
fn ranks_that_differ_stop_at_once_with_one_message() {
    let place = Place::new();
    place.write("other.txt", TEXT.repeat(39) + &TEXT.replace("fox", "xof"));
    for (flags, words) in [
        (["", "--lr 0.02"], "--lr is 0.01 on rank 0, and 0.02 on rank 1"),
        (["--shard", ""], "--shard is true on rank 0"),
        (["", "--width 32"], "--width is 16 on rank 0"),
        (["", "--data other.txt"], "--data is 1800 tokens with the checksum"),
        (["", "--data absent.txt"], "on rank 1: absent.txt"),
        (["--data /dev/stdin"; 2], "must be a file and not a pipe"),
        (["", "--nonsense"], "on rank 1: unexpected argument"),
        (["", "HALFSTEP_TIMEOUT=soon"], "on rank 1: HALFSTEP_TIMEOUT is"),
        (["--steps 0", "--steps 0"], "error: invalid value '0'"),
        (["--out text.txt/out", ""], "cannot start a run in"),
        (["--shard --precision fp32+moments=fp16-scaled"; 2], "cannot be sharded"),
    ] {
        let output = place.mpiexec(&flags).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            message.contains(words)
                && message.matches("error:").count() == 1 + usize::from(words.contains("TIMEOUT")),
            "{flags:?}: {message}"
        );
        assert_eq!((output.status.code(), place.runs()), (Some(2), 0), "{flags:?}");
    }
    place.refuses("SLURM_STEP_NUM_TASKS=2 train", &["started 2 ranks", "--mpi=pmi2"]);
}

#[test]
fn a_rank_that_never_joins_is_waited_for_only_so_long() {
    let mut mpiexec = Command::new("mpiexec");
    mpiexec.args(["-n", "1", program(), "train", ":", "-n", "1", "true"]);
    let (status, words) =
        ended(mpiexec.env("HALFSTEP_TIMEOUT", "1").stderr(Stdio::piped()).spawn().unwrap());
    assert!(status != Some(0) && words.contains("the others to start"), "{words}");
}

#[test]
fn a_comparison_runs_on_ranks_and_other_subcommands_refuse_to() {
    let place = Place::new();
    let run = |line: &str| {
        let mut mpiexec = Command::new("mpiexec");
        mpiexec.args(["-n", "2", program()]).args(line.split(' '));
        mpiexec.current_dir(&place.0).output().unwrap()
    };
    let output = run(&format!("compare {MICRO} --data text.txt --device cpu --watch 2 --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap();
    assert_eq!(Run(place.path("runs/0001/bf16"), output).summary()["ranks"], 2);
    assert_eq!(run("doctor").status.code(), Some(2));
    let (compare, other) = (format!("compare {MICRO} --device cpu"), program());
    for (line, word) in [
        (format!("{compare} --seed 3"), "--seed is"),
        (format!("{compare} --precisions bf16"), "--precisions is"),
        ("train".into(), "subcommand"),
    ] {
        let output = run(&format!("{compare} : -n 1 {other} {line}"));
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains(word),
            "{line}"
        );
    }
}

#[test]
fn delayed_scales_and_stochastic_gradients_resume_on_ranks_with_the_same_bits() {
    let place = Place::new();
    let mut cases =
        vec![("delayed", "--precision fp8-delayed"), ("stochastic", "--precision nvfp4")];
    if has_simulator() {
        cases.push(("real", "HALFSTEP_SIM_GPU=h100 --precision fp8-delayed --device cuda"));
    }
    for (out, recipe) in cases {
        let flags = format!("{recipe} --schedule constant --warmup 0 --shard");
        let whole = place.on_ranks(2, &flags);
        let flags = format!("{flags} --checkpoint-every 3 --out {out}");
        place.on_ranks(2, &format!("{flags} --steps 3"));
        assert!(
            place.on_ranks(2, &format!("{flags} --resume")).bits().1 == whole.bits().1,
            "{recipe}"
        );
    }
}
