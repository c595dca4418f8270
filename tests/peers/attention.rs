//! Attention, its layers, and padded and packed batches, against what `attention.py` records.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use halfstep::models::Config;
use halfstep::nn::{Module, MultiheadAttention, StateDict, TransformerEncoderLayer};
use halfstep::ops::{Activation, Attention};
use halfstep::{Device, Result, Tensor, eval_mode};
use serde_json::Value;
use tempfile::TempDir;

#[cfg(feature = "hub")]
#[allow(dead_code)]
#[path = "../../examples/bert.rs"]
mod bert;

const CPU: Device = Device::Cpu;
const DECODERS: [&str; 3] = ["gpt", "llama", "mistral"];

fn record(what: &str, arguments: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/attention.py");
    let mut python = Command::new("python3");
    python.arg(script).arg(what).arg(folder.path()).args(arguments);
    assert!(python.status().unwrap().success());
    folder
}

struct Case {
    weights: PathBuf,
    settings: Value,
    tensors: BTreeMap<String, Tensor>,
}

impl Case {
    fn read(folder: &Path) -> Result<Self> {
        let results = StateDict::open(folder.join("results.safetensors"))?;
        let read = |name: String| results.get(&name).map(|tensor| (name, tensor));
        let tensors = results.names().into_iter().map(read).collect::<Result<_>>()?;
        let settings =
            serde_json::from_slice(&std::fs::read(folder.join("settings.json"))?).unwrap();
        Ok(Self { weights: folder.join("weights.safetensors"), settings, tensors })
    }

    /// Both sides compute in FP32, so they may differ by 2e-5 of the largest value.
    fn assert_near(&self, name: &str, got: &Tensor, want: &Tensor) -> Result<()> {
        assert_eq!(got.shape(), want.shape(), "{name} with {}", self.settings);
        let error = (got - want)?.abs()?.max(..)?.item()?;
        let limit = 2e-5 * want.abs()?.max(..)?.item()?.max(1.0);
        assert!(error <= limit, "{name} is off by {error} with {}", self.settings);
        Ok(())
    }

    /// Compares every gradient that was recorded. `named` has the tensors that they belong to.
    fn assert_gradients(&self, loss: &Tensor, named: &BTreeMap<String, Tensor>) -> Result<()> {
        let recorded = self.tensors.keys().filter_map(|name| name.strip_prefix("grad."));
        assert!(recorded.eq(named.keys()), "{:?}", named.keys());
        let gradients = loss.gradients(&Vec::from_iter(named.values()))?;
        let check = |(name, got): (&String, Tensor)| {
            self.assert_near(name, &got, &self.tensors[&format!("grad.{name}")])
        };
        named.keys().zip(gradients).try_for_each(check)
    }
}

fn values_of(module: &(impl Module + ?Sized)) -> BTreeMap<String, Tensor> {
    module.named_parameters().into_iter().map(|(path, x)| (path, x.value())).collect()
}

fn check_layer(case: &Case) -> Result<()> {
    let Case { weights, settings, tensors } = case;
    let size = |name: &str| settings[name].as_u64().unwrap() as usize;
    let mut inputs = BTreeMap::new();
    for name in ["x", "key", "value", "bias"].into_iter().filter(|&x| tensors.contains_key(x)) {
        inputs.insert(name.to_owned(), tensors[name].tracked()?);
    }
    let mut attention = inputs.get("bias").into_iter().fold(Attention::new(), Attention::bias);
    attention = attention.key_padding(&tensors["mask"]);
    if settings["causal"] == true {
        attention = attention.causal();
    }
    let (y, parameters) = if settings["kind"] == "encoder" {
        let mut layer =
            TransformerEncoderLayer::new(size("width"), size("heads"), size("feedforward"), CPU)?
                .dropout(0.0)
                .epsilon(settings["epsilon"].as_f64().unwrap());
        layer.norm_first = settings["norm_first"] == true;
        if settings["activation"] == "gelu" {
            layer = layer.activation(Activation::Gelu);
        }
        layer.load_weights(weights)?;
        (layer.forward_with(&inputs["x"], &attention)?, values_of(&layer))
    } else {
        let mut layer = MultiheadAttention::new(size("width"), size("heads"), CPU)?;
        if settings["has_bias"] == false {
            layer = layer.without_bias();
        }
        layer.load_weights(weights)?;
        let y = match inputs.get("key") {
            Some(key) => layer.attend(&inputs["x"], key, &inputs["value"], &attention)?,
            None => layer.forward_with(&inputs["x"], &attention)?,
        };
        (y, values_of(&layer))
    };
    case.assert_near("y", &y, &tensors["y"])?;
    inputs.extend(parameters);
    case.assert_gradients(&(y * &tensors["seed"])?.sum(..)?, &inputs)
}

#[test]
#[ignore = "needs PyTorch"]
fn the_attention_layers_load_pytorchs_weights_and_give_its_values_and_gradients() -> Result<()> {
    let folder = record("layers", &[]);
    for number in 0..60 {
        check_layer(&Case::read(&folder.path().join(number.to_string()))?)?;
    }
    // Initial values are constant or uniform, so their ends tell their distribution.
    let theirs = Case::read(&folder.path().join("new"))?.tensors;
    let ours = values_of(&TransformerEncoderLayer::new(256, 4, 1024, CPU)?);
    assert!(ours.keys().eq(theirs.keys()));
    for (ours, theirs) in ours.values().zip(theirs.values()) {
        for end in [|x: &Tensor| x.min(..)?.item(), |x: &Tensor| x.max(..)?.item()] {
            approx::assert_relative_eq!(end(ours)?, end(theirs)?, max_relative = 0.05);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs transformers"]
fn padded_batches_give_the_logits_loss_and_gradients_of_transformers() -> Result<()> {
    let recorded = record("decoders", &[]);
    for name in DECODERS {
        let folder = recorded.path().join(name);
        let case = Case::read(&folder)?;
        let [ids, mask, targets] = ["ids", "mask", "targets"].map(|name| &case.tensors[name]);
        let model = Config::read(&folder)?.load(&folder, CPU)?;
        let real = |logits: &Tensor| logits * mask.unsqueeze(2)?;
        let logits = eval_mode(|| model.forward_padded(ids, mask))?;
        case.assert_near(name, &real(&logits)?, &real(&case.tensors["logits"])?)?;
        let loss = eval_mode(|| model.loss_padded(ids, mask, targets))?;
        case.assert_near(name, &loss, &case.tensors["loss"])?;
        case.assert_gradients(&loss, &values_of(&*model))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs PyTorch"]
fn windows_and_packed_rows_give_the_values_and_gradients_of_pytorchs_masks() -> Result<()> {
    let folder = record("bands", &[]);
    for number in 0..40 {
        let case = Case::read(&folder.path().join(number.to_string()))?;
        let tracked = |name: &str| Ok((name.to_owned(), case.tensors[name].tracked()?));
        let inputs =
            ["q", "k", "v"].map(tracked).into_iter().collect::<Result<BTreeMap<_, _>>>()?;
        let mut attention =
            Attention::new().window(case.settings["window"].as_u64().unwrap() as usize);
        if case.settings["packed"] == true {
            attention = attention.packed(&case.tensors["positions"]);
        }
        let y = attention.apply(&inputs["q"], &inputs["k"], &inputs["v"])?;
        case.assert_near("y", &y, &case.tensors["y"])?;
        case.assert_gradients(&(y * &case.tensors["seed"])?.sum(..)?, &inputs)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs transformers"]
fn packed_rows_give_what_transformers_gives_each_sequence_alone() -> Result<()> {
    let recorded = record("packed", &[]);
    for name in DECODERS {
        let folder = recorded.path().join(name);
        let case = Case::read(&folder)?;
        let [ids, positions, targets] =
            ["ids", "positions", "targets"].map(|name| &case.tensors[name]);
        let model = Config::read(&folder)?.load(&folder, CPU)?;
        let logits = eval_mode(|| model.logits(&model.stream_packed(ids, positions)?))?;
        case.assert_near(name, &logits, &case.tensors["logits"])?;
        let loss = eval_mode(|| model.loss_packed(ids, positions, targets))?;
        case.assert_near(name, &loss, &case.tensors["loss"])?;
        case.assert_gradients(&loss, &values_of(&*model))?;
    }
    Ok(())
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "needs transformers, and DistilBERT from the hub"]
fn the_example_bert_gives_the_tokens_and_logits_of_transformers() -> Result<()> {
    use std::io::Write;

    use halfstep::text::{Tokenizer, hub};

    let folder = match hub::fetch(bert::MODEL, |_| ()) {
        Ok(folder) => folder,
        Err(why) => {
            _ = writeln!(std::io::stderr(), "SKIPPED, since the hub did not serve it: {why}");
            return Ok(());
        }
    };
    let long = "This text is far too long. ".repeat(9);
    let texts = ["The soup was cold.", "", "Unbelievably naïve, Zoë's 東京 plan ☃ [MASK]!", &long];
    let recorded = record("bert", &[&[folder.to_str().unwrap()], &texts[..]].concat());
    let case = Case::read(&recorded.path().join("bert"))?;
    let [ids, mask] = Tokenizer::open(&folder)?.encode_batch(&texts, 24, CPU)?;
    assert_eq!(ids.to_vec::<i64>()?, case.tensors["ids"].to_vec::<i64>()?);
    assert_eq!(mask.to_vec::<i64>()?, case.tensors["mask"].to_vec::<i64>()?);

    let model = bert::Classifier::pretrained(&folder, CPU)?;
    assert!(model.load_some_weights(&case.weights)?.unused.is_empty());
    let logits = eval_mode(|| model.forward(&ids, &mask))?;
    let error = (logits - &case.tensors["logits"])?.abs()?.max(..)?.item()?;
    println!("the logits differ by {error:.1e}");
    assert!(error < 1e-4);
    Ok(())
}
