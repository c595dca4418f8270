use approx::assert_abs_diff_eq;

use super::*;

#[test]
fn a_model_learns_a_text_in_every_precision_on_every_device() {
    let place = Place::new();
    for device in devices() {
        for precision in ["fp32", "bf16", "fp16"] {
            // The other tests bypass the pool.
            let run = place.run(&format!(
                "HALFSTEP_POOL= train --data text.txt {MICRO} --batch 8 --steps 150 --lr 0.02 \
                 --eval-every 100 --sample 40 --device {device} --precision {precision}"
            ));
            let (summary, sample) = (run.summary(), String::from_utf8_lossy(&run.1.stdout));
            assert!(summary["device"].as_str().unwrap().starts_with(device));
            // Guessing from the last character alone gives 0.62.
            assert!(summary["val_loss"].as_f64().unwrap() < 0.4, "{summary}");
            assert!(
                TEXT.split_whitespace().filter(|word| sample.contains(word)).count() >= 3,
                "{sample}"
            );
            assert_eq!(run.column("step"), (1..=150).map(f64::from).collect::<Vec<_>>());
            assert_eq!((run.column("tokens")[149], run.column("val_loss").len()), (9600.0, 2));
            assert_eq!(
                run.column("loss_scale")[0],
                if precision == "fp16" { 65536.0 } else { 1.0 }
            );
        }
    }
}

#[test]
fn threads_and_recomputation_change_no_bit() {
    let place = Place::new();
    for precision in ["fp32", "bf16", "fp16"] {
        let flags = format!(
            "--layers 2 --width 96 --context 70 --batch 8 --accumulate 2 --dropout 0.1 --precision {precision}"
        );
        let first = place.train(&format!("{flags} --threads 1")).bits();
        for change in ["--threads 2", "--threads 5", "--threads 2 --recompute all"] {
            assert!(
                place.train(&format!("{flags} {change}")).bits() == first,
                "{precision} {change}"
            );
        }
        for change in ["--seed 2", "--dropout 0"] {
            assert!(
                place.train(&format!("{flags} {change}")).bits() != first,
                "{precision} {change}"
            );
        }
    }
}

#[test]
fn a_gpu_repeats_its_bits_in_any_order_of_blocks_and_follows_the_cpu() {
    if has_gpu() {
        let place = Place::new();
        let line = format!(
            "train --data text.txt {MICRO} --layers 2 --context 40 --batch 8 --dropout 0.1 --device cuda"
        );
        let again = place.run(&format!("HALFSTEP_SIM_SEED=9 {line} --recompute all"));
        assert!(place.run(&line).bits() == again.bits());
        let [gpu, cpu] = ["cuda", "cpu"].map(|device| {
            place.run(&format!("{line} --precision fp32 --device {device}")).column("loss")
        });
        assert_abs_diff_eq!(gpu[..], cpu[..], epsilon = 1e-5);
    }
}

#[test]
fn accumulation_equals_a_larger_batch() {
    let place = Place::new();
    let [whole, parts] = ["--batch 6", "--batch 2 --accumulate 3"]
        .map(|flags| place.train(&format!("--precision fp32 {flags}")));
    for key in ["loss", "grad_norm", "tokens"] {
        assert_abs_diff_eq!(whole.column(key)[..], parts.column(key)[..], epsilon = 1e-5);
    }
}

#[test]
fn bf16_and_recomputation_cut_the_saved_bytes() {
    let place = Place::new();
    let [fp32, bf16, recomputed] = ["--precision fp32", "", "--recompute all"].map(|flags| {
        let line = format!("train --device cpu --data text.txt --model small --batch 1 --steps 2 --val-fraction 0 --sample 0 {flags}");
        place.run(&line).summary()["saved_bytes"].as_f64().unwrap()
    });
    assert!(bf16 <= 0.62 * fp32 && recomputed <= 0.35 * bf16, "{fp32} {bf16} {recomputed}");
}

#[test]
fn memory_does_not_grow_with_the_steps() {
    let place = Place::new();
    let [short, long] =
        [2, 40].map(|steps| place.train(&format!("--recompute all --steps {steps}")).summary());
    assert_eq!(short["saved_bytes"], long["saved_bytes"]);
    // Up to five batches of 256 bytes are loaded ahead.
    let [short, long] = [short, long].map(|summary| summary["peak_bytes"].as_u64().unwrap());
    assert!(short.abs_diff(long) <= 5 * 256);
}

#[test]
fn every_rate_is_positive_and_at_most_the_full_one() {
    let place = Place::new();
    for (flags, last) in
        [("--steps 10 --warmup 0", 0.001), ("--steps 10 --warmup 10", 0.01), ("--steps 1", 0.001)]
    {
        let run = place.train(&format!("--lr 0.01 {flags}"));
        let rates = run.column("lr");
        assert!(
            rates.len() == run.metrics().len() && rates.iter().all(|&lr| lr > 0.0 && lr <= 0.01)
        );
        assert_abs_diff_eq!(rates[rates.len() - 1], last);
    }
}

#[test]
fn flags_override_the_settings_file() {
    let place = Place::new();
    place.write(
        "run.toml",
        "\u{feff}weight_decay = 0.5\r\nBetas = [0.8, 0.9]\r\nlr = 5\r\nprecision = \"FP16\"\r\n",
    );
    let from_file = place.train("run.toml --lr 0.01").bits();
    assert!(
        from_file
            == place.train("--weight-decay 0.5 --betas 0.8,0.9 --lr 0.01 --precision fp16").bits()
    );
}

#[test]
fn a_saved_model_goes_on_from_where_it_ended() {
    let place = Place::new();
    let first = place.train("--lr 0.05");
    let second = place.run(
        "train --device cpu --from runs/0001/model --data text.txt --steps 1 --batch 2 --lr 1e-30",
    );
    assert_eq!(second.summary()["val_loss"], first.summary()["val_loss"]);
    assert_eq!(
        second.read("model/tokenizer_config.json"),
        first.read("model/tokenizer_config.json")
    );
}

#[test]
fn fifty_skipped_steps_fail_the_run() {
    let place = Place::new();
    let output = place.halfstep(&format!(
        "train --device cpu {MICRO} --steps 99 --val-fraction 0 --precision fp16 --loss-scale 1e30"
    ));
    assert_eq!(output.status.code(), Some(1));
    let run = Run(place.path("runs/0001"), output);
    assert!(
        run.metrics().iter().all(|line| line["skipped"] == true && line["grad_norm"].is_null())
    );
    assert_eq!(run.metrics().len(), 50);
    assert!(
        run.summary()["error"].as_str().unwrap().contains("loss scale")
            && !run.0.join("model").exists()
    );
}

#[test]
#[cfg(target_os = "linux")]
fn one_allowed_core_means_one_thread() {
    let place = Place::new();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let core = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    let mut command = Command::new("taskset");
    command.args(["-c", core, program(), "train", "--device", "cpu"]).args(MICRO.split(' '));
    let output = command.current_dir(&place.0).output().unwrap();
    assert_eq!(Run(place.path("runs/0001"), output).summary()["threads"], 1);
}

#[test]
fn a_llama_trains_from_a_folder_and_recomputation_changes_no_bit() {
    use halfstep::models::{Config, LlamaConfig};
    let (place, mut config) = (Place::new(), LlamaConfig::new(23, 16, 2, 4, 24));
    config.shared_heads = 2;
    Config::Llama(config).create(halfstep::Device::Cpu).unwrap().save(place.path("llama")).unwrap();
    place.write("llama/merges.txt", "kept");
    place.write_tokens("tokens.bin", (0..300).map(|i| i * 7 % 23));
    for device in devices() {
        let line = format!(
            "train --from llama --data tokens.bin --steps 20 --eval-every 0 --lr 0.02 --dropout 0.1 --device {device}"
        );
        let run = place.run(&line);
        assert!(run.column("val_loss")[0] < 0.5 * run.column("loss")[0]);
        assert!(run.bits() == place.run(&format!("{line} --recompute all --threads 3")).bits());
        assert_eq!(run.read("model/merges.txt"), b"kept");
    }
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_to_be_one_of_several_ranks() {
    let place = Place::new();
    for launcher in ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        place.refuses(&format!("{launcher}=4 train"), &["4 ranks", "--features mpi"]);
    }
    place.refuses("PMIX_RANK=0 train", &["PMIX_RANK", "--features mpi"]);
    place.run(&format!("PMI_SIZE=1 SLURM_NTASKS=4 train {MICRO} --device cpu"));
    place.refuses("PMI_SIZE=1 PMIX_RANK=0 train", &["PMIX_RANK"]);
    place.run(&format!("OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 train {MICRO} --device cpu"));
}

#[test]
fn an_inherited_size_of_1_hides_no_launcher_and_a_shell_from_srun_is_one_process() {
    let place = Place::new();
    for launcher in ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        place.refuses(&format!("PMI_SIZE=1 {launcher}=4 train"), &["4 ranks", launcher]);
    }
    for shell in ["SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1"] {
        for line in ["--version", "train --help", "doctor --device cpu"] {
            assert!(!place.run(&format!("{shell} {line}")).1.stdout.is_empty());
        }
        place.refuses(&format!("{shell} train"), &["unset SLURM_STEP_NUM_TASKS"]);
    }
}

#[test]
fn nccl_cannot_be_required_on_the_cpu() {
    Place::new().refuses("HALFSTEP_NCCL=require train --device cpu", &["NCCL is required", "CPU"]);
}

#[test]
fn one_rank_through_nccl_has_the_bits_of_a_plain_run() {
    if !has_simulator() {
        return;
    }
    let (place, flags) = (Place::new(), "--device cuda --precision fp16 --clip 0");
    let plain = place.train(flags);
    for shard in ["", "--shard"] {
        let run = place
            .run(&format!("HALFSTEP_NCCL=require train --data text.txt {MICRO} {flags} {shard}"));
        assert!(run.summary()["carrier"].as_str().unwrap().starts_with("NCCL"));
        assert!(run.column("loss") == plain.column("loss") && run.bits().1 == plain.bits().1);
    }
}
