//! Loading, checkpointing and saving a model whose weights are sharded.

use std::fs;

use halfstep::checkpoint::Checkpoint;
use halfstep::models::weight_files;

use super::*;

/// No rank count above 2 divides the sizes of this model.
const ODD: &str = "--width 34 --layers 2";
const CONSTANT: &str = "--schedule constant --warmup 2 --eval-every 3";

fn newest_tensors(run: &Run) -> Vec<u8> {
    fs::read(Checkpoint::all(&run.0).unwrap()[0].path.join("tensors.safetensors")).unwrap()
}

fn assert_whole(run: &Path) {
    let all = Checkpoint::all(run).unwrap();
    assert!(!all.is_empty() && all.len() == run.join("checkpoints").read_dir().unwrap().count());
    all.iter().for_each(|checkpoint| checkpoint.verify().unwrap());
}

#[test]
fn any_ranks_read_a_checkpoint_and_write_it_again_with_the_same_bytes() {
    let place = Place::new();
    let mut recipes = vec![
        "--precision fp16 --keep-best",
        "--precision fp32+moments=4bit",
        "--precision bf16-kahan+moments=8bit",
    ];
    if has_simulator() {
        recipes.push("--device cuda --offload --keep-best --precision bf16");
    }
    for recipe in recipes {
        _ = fs::remove_dir_all(place.path("out"));
        let flags = |more: &str| format!("{ODD} {recipe} --steps 2 --resume --out out {more}");
        let first = place.on_ranks(3, &flags("--batch 4 --shard-weights"));
        let want = (newest_tensors(&first), first.weights("model"));
        for (count, more) in [
            (4, "--batch 3 --shard-weights"),
            (2, "--batch 6 --shard"),
            (1, "--batch 12 --shard-weights"),
            (2, "--batch 6"),
            (2, "--batch 6 --shard-weights"),
        ] {
            // A run without its model resumes, takes no step, and saves everything again.
            fs::remove_dir_all(place.path("out/model")).unwrap();
            let again = place.on_ranks(count, &flags(more));
            assert!(said(&again.1).contains("Resuming from the checkpoint of step 2"));
            assert!((newest_tensors(&again), again.weights("model")) == want, "{recipe} {more}");
        }
    }
}

#[test]
fn a_run_goes_on_with_other_ranks_and_keeps_only_its_latest_weights() {
    let place = Place::new();
    let alone = place.train(&format!("{RUN} {ODD} {CONSTANT} --batch 12 --steps 15"));
    let mut last = None;
    for (count, more) in [
        (1, "--batch 12 --steps 3"),
        (4, "--batch 3 --steps 6 --shard-weights"),
        (2, "--batch 6 --steps 9 --shard-weights"),
        (3, "--batch 4 --steps 12 --shard"),
        (3, "--batch 2 --accumulate 2 --steps 15 --shard-weights"),
    ] {
        let run = place.on_ranks(count, &format!("{ODD} {CONSTANT} --resume --out out {more}"));
        let files = weight_files(place.path("out/model"));
        if more.contains("--shard-weights") {
            let index: Value =
                serde_json::from_slice(&run.read("model/model.safetensors.index.json")).unwrap();
            let shards = index["weight_map"].as_object().unwrap().values();
            let shards = std::collections::BTreeSet::from_iter(shards.map(Value::as_str));
            assert!(shards.len() >= count && files.len() == shards.len() + 1, "{files:?}");
            assert_eq!(
                index["metadata"]["total_size"],
                4 * run.summary()["parameters"].as_u64().unwrap()
            );
        } else {
            assert_eq!(files, [place.path("out/model/model.safetensors")]);
        }
        last = Some(run);
    }
    assert_follows(&last.unwrap(), &alone, 2e-4);
    let [sharded, whole] = ["out", "runs/0001"].map(|run| place.loss(run, "text.txt"));
    approx::assert_abs_diff_eq!(sharded, whole, epsilon = 2e-4);
}

#[test]
fn a_rank_killed_in_a_step_or_a_save_ends_the_job_and_the_resumed_run_has_the_same_bits() {
    let flags = "--steps 80 --precision fp16 --dropout 0.1 --shard-weights --eval-every 0";
    let want = Place::new();
    let want = want.on_ranks(3, flags).bits();
    for (rank, in_save) in [(1, false), (2, true), (0, true)] {
        let place = Place::new();
        let every = if in_save { 2 } else { 15 };
        let (mut job, ranks) = place.job(&format!("{flags} --checkpoint-every {every}"));
        let partial = place.path("out/checkpoint.partial");
        let is_writing =
            || partial.join("tensors.safetensors").exists() && !partial.join("state.json").exists();
        // The victim is held still, so that the others cannot get past the point at which it dies.
        loop {
            assert!(job.try_wait().unwrap().is_none(), "the run ended before it was caught");
            if is_writing() == in_save {
                signal("STOP", ranks[rank]);
                std::thread::sleep(Duration::from_millis(200));
                if is_writing() == in_save {
                    break;
                }
                signal("CONT", ranks[rank]);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        signal("KILL", ranks[rank]);
        assert_ne!(ended(job).0, Some(0));
        assert_whole(&place.path("out"));
        assert!(!place.path("out/model").exists());
        let resumed = place.on_ranks(3, &format!("{flags} --resume --out out"));
        assert!(said(&resumed.1).contains("Resuming from") && resumed.bits() == want);
    }
}

#[test]
fn the_ranks_stay_in_step_when_rank_0_cannot_write() {
    let place = Place::new();
    let flags = "--shard-weights --checkpoint-every 2";
    fs::create_dir(place.path("out")).unwrap();
    place.write("out/checkpoint.partial", "in the way");
    let output = place.mpiexec(&[&format!("{flags} --out out"); 2]).output().unwrap();
    let words = said(&output);
    assert!(
        output.status.code() == Some(1) && words.contains("not the last checkpoint"),
        "{words}"
    );
    assert_eq!(words.matches("a checkpoint was not saved").count(), 2, "{words}");
    assert!(Run(place.path("out"), output).bits() == place.on_ranks(2, flags).bits());
}

#[test]
fn four_ranks_load_train_save_and_resume_where_one_process_has_no_room() {
    let place = Place::new();
    let sizes = "--layers 12 --width 64 --heads 4 --context 8";
    let base =
        place.run(&format!("train {sizes} --device cpu --data text.txt --steps 1 --sample 0"));
    // One process needs 16 bytes for each parameter, and a rank of --shard needs over 6.
    let limit = 6 * base.summary()["parameters"].as_u64().unwrap();
    let line = |more: &str| {
        let flags = "--device cpu --precision fp32 --data text.txt --sample 0 --val-tokens 32";
        format!("train --from runs/0001 {flags} {CONSTANT} --lr 1e-3 {more}")
    };
    place.refuses(&line(&format!("--memory {limit} --batch 1")), &["too large for memory"]);
    let on_ranks = |more: &str| {
        let line = line(&format!("--memory {limit} --batch 1 --resume --out out {more}"));
        let mut mpiexec = Command::new("mpiexec");
        mpiexec.args(["-n", "4", program()]).args(line.split_whitespace());
        Run(place.path("out"), mpiexec.current_dir(&place.0).output().unwrap())
    };
    assert!(said(&on_ranks("--shard --steps 3").1).contains("too large for memory"));
    for steps in [3, 6] {
        let run = on_ranks(&format!("--shard-weights --steps {steps} --checkpoint-every 2"));
        assert!(run.1.status.success() && !said(&run.1).contains("warning"), "{}", said(&run.1));
    }
    place.run(&line("--batch 4 --steps 6"));
    let [sharded, whole, before] =
        ["out", "runs/0002", "runs/0001"].map(|run| place.loss(run, "text.txt"));
    approx::assert_abs_diff_eq!(sharded, whole, epsilon = 2e-4);
    assert!(sharded < before - 0.1);
}

/// Runs a job, and returns the largest resident set of any of its processes, in bytes.
#[cfg(target_os = "linux")]
#[allow(clippy::zombie_processes, reason = "wait4 waits for it")]
fn resident_bytes(mut job: Command) -> u64 {
    let job = job.stderr(Stdio::null()).spawn().unwrap();
    let mut status = 0;
    // SAFETY: the struct holds only numbers, and both pointers are valid during the call.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        assert!(libc::wait4(job.id() as i32, &mut status, 0, &mut usage) > 0);
        usage
    };
    assert_eq!(status, 0);
    usage.ru_maxrss as u64 * 1024
}

#[test]
#[cfg(target_os = "linux")]
fn no_rank_has_a_checkpoint_or_the_whole_model_in_the_hosts_memory() {
    let place = Place::new();
    let flags =
        format!("HALFSTEP_POOL=cached {CONSTANT} --batch 1 --val-fraction 0 --shard-weights");
    let large = |steps: u32| {
        let sizes = "--layers 30 --width 256 --checkpoint-every 1 --resume --out out";
        resident_bytes(place.mpiexec(&[&format!("{flags} {sizes} --steps {steps}"); 4]))
    };
    let largest = large(2).max(large(3));
    let least = resident_bytes(place.mpiexec(&[&flags; 4]));
    let summary: Value =
        serde_json::from_slice(&fs::read(place.path("out/summary.json")).unwrap()).unwrap();
    // A rank's shards take as many bytes as the model has, and a copy of the model would double that.
    let model = 4 * summary["parameters"].as_u64().unwrap();
    assert!(largest < least + 2 * model, "{largest} bytes, and {least} for a tiny model");
}

#[test]
fn adapters_and_their_checkpoints_load_and_save_as_on_plain_ranks() {
    let place = Place::new();
    place.train(&format!("{ODD} --out base"));
    let tune = |from: &str, more: &str, out: &str| {
        let flags =
            "--device cpu --data text.txt --sample 0 --steps 3 --batch 1 --lr 0.01 --clip 0";
        let line = format!("train --from {from} {flags} {more} --out {out}");
        let mut mpiexec = Command::new("mpiexec");
        mpiexec.args(["-n", "2", program()]).args(line.split_whitespace());
        let output = mpiexec.current_dir(&place.0).output().unwrap();
        assert!(output.status.success(), "{line}: {}", said(&output));
        Run(place.path(out), output)
    };
    // A sum over two ranks has one order, so these runs must agree to the bit.
    for (index, (from, more)) in [
        ("base", "--lora 3 --keep-best --save-dtype bf16"),
        ("plain-0/checkpoints/step-00000003", "--lora 2"),
        ("plain-0/adapter", ""),
    ]
    .into_iter()
    .enumerate()
    {
        let plain = tune(from, more, &format!("plain-{index}"));
        let sharded = tune(from, &format!("{more} --shard-weights"), &format!("sharded-{index}"));
        let files =
            |run: &Run| (run.weights("model"), run.read("adapter/adapter_model.safetensors"));
        assert!(files(&plain) == files(&sharded), "{from}");
    }
}

#[test]
fn a_stopped_run_saves_its_best_weights_in_shards() {
    let place = Place::new();
    let (job, ranks) = place.job("--steps 100000 --shard-weights --keep-best --eval-every 7");
    signal("TERM", ranks[1]);
    let (status, words) = ended(job);
    assert!(status == Some(143) && words.contains("best-so-far has step"), "{words}");
    assert!(weight_files(place.path("out/best-so-far")).len() > 3);
    let text: Vec<char> = TEXT.repeat(40).chars().collect();
    place.write("tail.txt", String::from_iter(&text[text.len() * 9 / 10..]));
    let summary: Value =
        serde_json::from_slice(&fs::read(place.path("out/summary.json")).unwrap()).unwrap();
    let loss = place.loss("out/best-so-far --precision fp32", "tail.txt");
    approx::assert_abs_diff_eq!(loss, summary["best_val_loss"].as_f64().unwrap(), epsilon = 1e-5);
}

#[test]
fn the_planned_memory_is_enough_to_validate_and_save_a_model_that_is_mostly_its_embedding() {
    let place = Place::new();
    place.write_tokens("tokens.u16.bin", (0..600).map(|i| i * 97));
    let data = "--device cpu --data tokens.u16.bin --context 8 --batch 1 --steps 3 --sample 0";
    place.run(&format!("train {data} --layers 1 --width 16 --heads 2 --out base"));
    for more in ["", "--lora 2", "--precision bf16-pure --keep-best"] {
        let flags = format!("{data} --from base --save-dtype bf16 --val-tokens 48 {more}");
        let plan = place.json(&format!("plan {flags} --ranks 2 --bandwidth 1GB/s --tflops 1"));
        let needed = &plan["strategies"][2]["needed_bytes"];
        let output = place
            .shell(&format!("mpiexec -n 2 \"$0\" train {flags} --shard-weights --memory {needed}"));
        assert!(output.status.success(), "{more}: {}", said(&output));
    }
}

#[test]
fn plan_foretells_each_ranks_memory_under_each_strategy() {
    let place = Place::new();
    let sizes = "--layers 6 --width 64 --steps 2";
    let plan = format!("plan {MICRO} {RUN} {sizes} --data text.txt --ranks 3 --bandwidth 1GB/s");
    let plan = place.json(&format!("{plan} --tflops 1"));
    for (index, flag) in ["", "--shard", "--shard-weights"].into_iter().enumerate() {
        let needed = plan["strategies"][index]["needed_bytes"].as_u64().unwrap();
        let run = place.on_ranks(3, &format!("{sizes} {flag} --memory {needed}")).summary();
        assert_eq!(run["savings"]["recomputed"], 0, "{flag}");
        let peak = run["peak_bytes"].as_u64().unwrap();
        assert!(peak <= needed && needed < peak * 5 / 4, "{flag}: {peak} of {needed}");
    }
}

#[test]
fn the_others_wait_for_as_long_as_rank_0_reads_a_checkpoint() {
    let place = Place::new();
    let flags = format!("HALFSTEP_TIMEOUT=8 {CONSTANT} --shard-weights --resume --out out");
    place.on_ranks(2, &flags);
    // A named pipe stands for a slow disk. It has no bytes, so that checkpoint is then set aside.
    let pipe = place.path("out/checkpoints/step-00000007/tensors.safetensors");
    fs::create_dir(pipe.parent().unwrap()).unwrap();
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::thread::spawn(move || {
        let _writer = fs::File::create(pipe).unwrap();
        std::thread::sleep(Duration::from_secs(10));
    });
    let resumed = place.on_ranks(2, &format!("{flags} --steps 8"));
    assert!(said(&resumed.1).contains("step 7 is damaged"));
    assert_eq!(resumed.column("loss").len(), 8);
}

#[test]
fn shards_without_their_index_are_refused_by_its_name() {
    let place = Place::new();
    place.on_ranks(2, "--shard-weights --out out");
    fs::remove_file(place.path("out/model/model.safetensors.index.json")).unwrap();
    place.refuses("generate --from out/model --prompt the", &["no model.safetensors.index.json"]);
}
