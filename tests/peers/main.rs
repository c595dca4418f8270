//! Our results in other people's programs. They need Chromium and the Python packages that `.ci/run`
//! fetches, so they run only with `--ignored`.

mod attention;
mod chat;
#[path = "../chats.rs"]
mod chats;
mod export;
#[cfg(feature = "hub")]
mod resnet;

#[path = "../devices.rs"]
mod devices;
mod random_ops;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use halfstep::lab::{self, Run};
use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Format, Precision, Result, Tensor};
use serde_json::{Value, json};

fn python(script: &str, path: &Path) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(script);
    assert!(Command::new("python3").arg(script).arg(path).status().unwrap().success());
}

#[test]
#[ignore = "needs transformers and peft"]
fn transformers_and_peft_give_our_losses_and_text() {
    python("folders.py", halfstep_tests::command());
}

#[test]
#[ignore = "needs transformers and peft"]
fn every_familys_settings_mean_what_they_do_in_transformers() {
    python("families.py", halfstep_tests::command());
}

#[test]
#[ignore = "needs transformers and peft"]
fn experts_and_their_adapters_mean_what_they_do_in_transformers() {
    python("experts.py", halfstep_tests::command());
}

#[test]
#[cfg(feature = "mpi")]
#[ignore = "needs transformers and peft"]
fn transformers_opens_what_ranks_with_sharded_weights_load_and_save() {
    python("sharded.py", halfstep_tests::command());
}

#[test]
#[ignore = "needs transformers"]
fn a_tuned_models_tokenizer_behaves_as_its_bases_does() {
    python("tuned_tokenizers.py", halfstep_tests::command());
}

#[test]
#[cfg(feature = "containers")]
#[ignore = "needs pyarrow and pandas"]
fn the_files_of_pyarrow_pandas_and_numpy_are_read() {
    python("data_files.py", halfstep_tests::command());
}

/// The expected losses are those of `transformers`, on each record alone.
#[test]
#[ignore = "needs distilgpt2 from the hub"]
fn distilgpt2_scores_each_record_alone_and_with_one_end_token() {
    let folder = tempfile::tempdir().unwrap();
    let sentence = "the purple walrus juggles seven rusty anchors.";
    let pair = json!({ "prompt": format!("Repeat: {sentence}\n"), "completion": sentence });
    let ended = json!({ "text": "Hi there<|endoftext|>" }).to_string();
    let twice = format!("{pair}\n{pair}\n");
    for (records, context, want) in
        [(&twice, "40", 1.6485), (&twice, "64", 1.6485), (&ended, "64", 8.9559)]
    {
        let data = folder.path().join("records.jsonl");
        std::fs::write(&data, records).unwrap();
        let mut eval = Command::new(halfstep_tests::command());
        eval.args(["eval", "--json", "--device", "cpu", "--from", "distilbert/distilgpt2"]);
        let output = eval.args(["--context", context, "--data"]).arg(data).output().unwrap();
        let words = String::from_utf8_lossy(&output.stderr);
        if words.contains("taken for a model on the hub") {
            return drop(writeln!(
                std::io::stderr(),
                "SKIPPED, since the hub did not serve it: {words}"
            ));
        }
        let report: Value = serde_json::from_slice(&output.stdout).expect(&words);
        approx::assert_abs_diff_eq!(report["loss"].as_f64().unwrap(), want, epsilon = 1e-4);
    }
}

#[test]
#[ignore = "needs ml_dtypes"]
fn rounding_agrees_with_ml_dtypes() -> Result<()> {
    // The upper 20 bits hold every code and tie of these formats; then come both their sides.
    let bits = (0..1u32 << 20).flat_map(|i| [0, 1, u32::MAX].map(|by| (i << 12).wrapping_add(by)));
    let inputs: Vec<f32> = bits.map(f32::from_bits).collect();
    let x = Tensor::from_slice(&inputs, &[inputs.len()], Device::Cpu)?;
    let folder = tempfile::tempdir().unwrap();
    for name in ["fp32", "fp16", "bf16", "fp8e4m3", "fp8e5m2", "e5m2", "e4m3", "e3m4"] {
        let rounded = x.round_to(name.parse::<Format>()?, Format::FP32)?.to_vec::<f32>()?;
        std::fs::write(folder.path().join(name), bytemuck::cast_slice(&rounded)).unwrap();
    }
    python("formats.py", folder.path());
    Ok(())
}

fn train(precision: Precision, run: &mut Run) -> Result<()> {
    let model = Gpt::new(&GptConfig::new(11, 8, 2, 2, 16), Device::Cpu)?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-2)).precision(precision);
    for number in 1..=60 {
        let ids = (Tensor::rand(&[64, 8], Device::Cpu)? * 11)?.to_dtype(DType::I64)?;
        run.step(&model, &mut optimizer, |optimizer| {
            optimizer.backward(&optimizer.autocast(|| model.loss(&ids, &ids))?)?;
            optimizer.step()
        })?;
        run.log("<b>own</b>", number.into())?;
    }
    Ok(())
}

#[test]
#[ignore = "needs TensorBoard"]
fn tensorboard_reads_the_event_files() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::new("run").watch(20).tensorboard().in_folder(&folder)?;
    train(Precision::FP16, &mut run).and_then(|()| run.finish())?;
    python("events.py", folder.path());
    Ok(())
}

#[test]
#[ignore = "needs Chromium and Playwright"]
fn chromium_shows_the_reports() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::new("<script>").watch(20).in_folder(folder.path().join("run"))?;
    train("e4m3".parse()?, &mut run).and_then(|()| run.finish())?;
    let sweep =
        lab::Sweep::new("<script>").set("precision", ["fp32", "e4m3", "fp16+loss-scale=1e30"]);
    let sweep = sweep.watch(20).quiet().in_folder(folder.path().join("comparison"));
    sweep.run(|trial, run| train(trial.precision()?, run))?;
    lab::Comparison::read([folder.path().join("comparison")])?
        .export(folder.path().join("redrawn"))?;
    python("reports.py", folder.path());
    Ok(())
}
