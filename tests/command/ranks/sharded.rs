//! Training with `--shard-weights`.

use super::*;

/// No parameter of this model divides evenly among three ranks, and its rows need padding on a GPU.
const ODD: &str = "--layers 2 --width 20 --steps 3 --eval-every 3 --val-tokens 40";

/// The checksum of the last weights, and the metrics. Without clipping, the gradient's norm, which
/// depends on where the shards are cut, changes no other bit.
fn outcome(run: &Run) -> (Value, Vec<f64>, Vec<f64>) {
    let checksum = run.summary()["each_rank"][0]["weights_crc32c"].clone();
    assert!(checksum.is_u64());
    (checksum, run.column("loss"), run.column("val_loss"))
}

impl Place {
    /// Asserts that sharding the weights too changes no bit of a run, and returns both runs.
    #[track_caller]
    fn same_as_shard(&self, count: usize, flags: &str) -> [Run; 2] {
        let runs = ["--shard", "--shard-weights"]
            .map(|flag| self.on_ranks(count, &format!("{flags} --clip 0 {flag}")));
        assert_eq!(outcome(&runs[0]), outcome(&runs[1]), "{flags}");
        runs
    }
}

#[test]
fn two_to_four_ranks_follow_one_process_and_repeat_their_bits() {
    let place = Place::new();
    let alone = place.train(&format!("{RUN} {ODD} --batch 12 --clip 0.5"));
    for (count, split) in [(2, "--batch 2 --accumulate 3"), (3, "--batch 4"), (4, "--batch 3")] {
        let flags = format!("{ODD} --clip 0.5 {split} --shard-weights");
        let run = place.on_ranks(count, &flags);
        assert_follows(&run, &alone, 2e-4);
        assert!(run.bits() == place.on_ranks(count, &flags).bits(), "{flags}");
    }
}

#[test]
fn each_recipe_and_saving_gives_the_bits_of_whole_weights() {
    let place = Place::new();
    for flags in [
        "--precision bf16 --recompute all --dropout 0.1 --keep-fp32 ln_f",
        "--precision fp16 --reduce-dtype bf16",
        "--precision bf16-kahan",
        "--precision fp8-delayed",
        "--precision nvfp4",
        "--precision bf16+moments=4bit --width 40",
    ] {
        place.same_as_shard(3, &format!("{ODD} {flags}"));
    }
}

#[test]
fn so_they_do_on_gpus_with_nccl_and_without() {
    if !has_simulator() {
        return;
    }
    let place = Place::new();
    for (setting, flags) in [
        ("HALFSTEP_SIM_GPUS=3", "--precision bf16 --offload --recompute all"),
        ("", "--precision fp16 --offload"),
        ("HALFSTEP_SIM_GPUS=3 HALFSTEP_SIM_GPU=h100", "--precision fp8-delayed"),
    ] {
        let flags = format!("{setting} {ODD} --layers 1 --device cuda --sample 6 {flags}");
        let [whole, sharded] = place.same_as_shard(3, &flags);
        assert_eq!(whole.1.stdout, sharded.1.stdout, "{flags}");
    }
}

#[test]
fn adapters_train_on_packed_records_and_answer_a_prompt() {
    let place = Place::new();
    place.train("--context 48 --out base");
    let record = |i: usize| serde_json::json!({"prompt": "the fox ".repeat(i % 4 + 1), "completion": &TEXT[..i % 9 + 1]});
    place.records("records.jsonl", (0..50).map(record));
    let tune = |flag: &str| {
        let line = format!(
            "train --device cpu --from base --data records.jsonl --lora 3 --precision bf16 --batch 2 \
             --steps 4 --lr 0.01 --clip 0 --keep-best --sample 5 {flag} --out tuned{flag}"
        );
        let mut mpiexec = Command::new("mpiexec");
        mpiexec.args(["-n", "3", program()]).args(line.split_whitespace()).current_dir(&place.0);
        let output = mpiexec.output().unwrap();
        assert!(
            output.status.success() && said(&output).contains("answer is"),
            "{}",
            said(&output)
        );
        Run(place.path(&format!("tuned{flag}")), output)
    };
    let [whole, sharded] = ["--shard", "--shard-weights"].map(tune);
    assert_eq!(outcome(&whole), outcome(&sharded));
    assert_eq!(whole.1.stdout, sharded.1.stdout);
}

#[test]
fn the_watcher_reads_the_same_updates_and_finds_the_same_faults() {
    let place = Place::new();
    let [whole, sharded] =
        place.same_as_shard(3, &format!("{ODD} --precision bf16-pure --watch 2"));
    let updates = |run: &Run| {
        let text = String::from_utf8(run.read("numerics.jsonl")).unwrap();
        let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Vec::from_iter(all.filter(|x| x["phase"] == "update").map(|x| x["underflow"].clone()))
    };
    assert!(!updates(&whole).is_empty() && updates(&whole) == updates(&sharded));

    // Each of these faults makes the ranks replay a step many times.
    for flags in ["--precision fp16 --loss-scale 1e9", "--precision fp8e4m3 --watch 1"] {
        let faults = ["--shard", "--shard-weights"].map(|flag| {
            let out = format!("{}{flag}", flags.len());
            let line = format!("{ODD} --layers 1 {flags} {flag} --out {out}");
            let output = place.mpiexec(&[&line; 3]).output().unwrap();
            assert!(!said(&output).contains("out of step"), "{}", said(&output));
            let findings = Run(place.path(&out), output).summary()["findings"].clone();
            Vec::from_iter(findings.as_array().unwrap().iter().map(|x| x["fault"].clone()))
        });
        assert!(!faults[0].is_empty() && faults[0] == faults[1], "{flags}: {faults:?}");
    }
}

#[test]
fn what_needs_whole_weights_is_refused_by_name() {
    let place = Place::new();
    place.train("--out base --width 32");
    place.run("quantize --from base --bits 8 --out packed");
    for (flags, words) in [
        ("--precision fp32+moments=fp16-scaled", "scaled weights or moments"),
        ("--from packed --lora 2", "a quantized model cannot be sharded"),
    ] {
        let line = format!("train --device cpu --data text.txt --shard-weights --steps 2 {flags}");
        let mut mpiexec = Command::new("mpiexec");
        mpiexec.args(["-n", "2", program()]).args(line.split(' ')).current_dir(&place.0);
        let output = mpiexec.output().unwrap();
        assert!(
            output.status.code() == Some(2) && said(&output).contains(words),
            "{}",
            said(&output)
        );
    }
}

#[test]
fn four_ranks_need_under_a_third_of_the_memory_each() {
    let place = Place::new();
    let flags =
        "--layers 30 --heads 4 --width 256 --context 16 --batch 1 --steps 2 --val-fraction 0";
    let alone = place.train(&format!("{RUN} {flags}")).summary()["peak_bytes"].as_f64().unwrap();
    let sharded = place.on_ranks(4, &format!("{flags} --shard-weights"));
    for rank in sharded.summary()["each_rank"].as_array().unwrap() {
        assert!(rank["peak_bytes"].as_f64().unwrap() <= 0.32 * alone, "{rank} of {alone}");
    }
}

#[test]
fn the_first_weight_that_overflowed_is_blamed_however_the_ranks_shard() {
    for shard in ["", "--shard", "--shard-weights"] {
        let flags =
            format!("--layers 2 --precision fp16-pure --lr 1e5 --warmup 0 --watch 1 {shard}");
        let words = said(&Place::new().mpiexec(&[&flags; 2]).output().unwrap());
        assert!(words.contains("a non-finite value in transformer.wte (update)"), "{words}");
    }
}
