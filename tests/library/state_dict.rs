//! Loading with other names and sizes, a file's raw tensors, and files that are not what they should be.

use std::fs;

use halfstep::Device::Cpu;
use halfstep::models::Config;
use halfstep::nn::{Linear, Module, StateDict};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;

struct Classifier {
    blocks: Vec<Linear>,
    fc: Linear,
}
halfstep::impl_module!(Classifier { blocks, fc });

fn classifier(blocks: usize, classes: usize) -> Result<Classifier> {
    let blocks = (0..blocks).map(|_| Linear::new(2, 2, Cpu)).collect::<Result<_>>()?;
    Ok(Classifier { blocks, fc: Linear::new(2, classes, Cpu)? })
}

fn state(module: &impl Module) -> Vec<Vec<f32>> {
    module.parameters().iter().map(|x| values(&x.value())).collect()
}

/// Returns the module's weights, each with `prefix` before its path.
fn prefixed(prefix: &str, module: &impl Module) -> Result<StateDict> {
    let mut weights = StateDict::new();
    for (path, parameter) in module.named_parameters() {
        weights.insert(&format!("{prefix}{path}"), &parameter.value())?;
    }
    Ok(weights)
}

#[test]
fn a_body_loads_under_other_names_and_a_head_of_another_size_is_reported() -> Result<()> {
    let saved = classifier(2, 7)?;
    let renamed = || prefixed("net.", &saved)?.rename_prefix("net.", "");
    for weights in [renamed()?.skip("fc"), renamed()?.skip("f*"), renamed()?.skip_other_sizes()] {
        let model = classifier(2, 3)?;
        let head = state(&model.fc);
        let unmatched = weights.load(&model)?;
        assert_eq!(unmatched.to_string(), "2 skipped tensors (fc.bias, fc.weight)");
        assert_eq!([state(&model.blocks), state(&model.fc)], [state(&saved.blocks), head]);
    }

    let body = classifier(2, 3)?.blocks;
    let unmatched = renamed()?.rename(|name| name.replace("blocks.", ""))?.load_some(&body)?;
    assert_eq!(unmatched.unused, ["fc.bias", "fc.weight"]);
    assert_eq!(state(&body), state(&saved.blocks));
    Ok(())
}

#[test]
fn a_load_that_cannot_be_what_was_meant_fails_and_changes_nothing() -> Result<()> {
    let weights = || prefixed("", &classifier(2, 7)?);
    let model = classifier(2, 3)?;
    let before = state(&model);
    assert_refused(weights()?.load(&model), &["fc.weight", "[7, 2]", "[3, 2]"]);
    assert_refused(weights()?.skip("f").load(&model), &["\"f\" to skip"]);
    assert_refused(weights()?.skip("").load(&model), &["no tensor matches"]);
    assert_refused(weights()?.rename_prefix("", "x.")?.load_some(&model), &["no tensor matches"]);
    assert_refused(weights()?.rename_prefix("net.", ""), &["\"net.\"", "blocks.0.bias"]);
    assert_refused(
        weights()?.rename(|name| name.replace('1', "0")),
        &["both blocks.0.bias and blocks.1.bias"],
    );
    let mut spoiled = weights()?.skip("fc");
    spoiled.insert("blocks.1.bias", &tensor(&[0.0, f32::NAN], &[2], Cpu))?;
    assert_refused(spoiled.load(&model), &["blocks.1.bias", "not finite"]);
    assert!(spoiled.remove("blocks.1.bias"));
    assert_refused(spoiled.load(&model), &["1 missing tensor (blocks.1.bias)"]);
    assert_eq!(state(&model), before);
    Ok(())
}

#[test]
fn a_wrong_file_gets_a_short_message_with_the_prefix_that_would_fit() -> Result<()> {
    let model = classifier(200, 3)?;
    let message = |weights: StateDict| weights.load(&model).unwrap_err().to_string();
    let wrapped = message(prefixed("module.", &model)?);
    for words in ["402 missing", "402 unused", "399 more", r#"("module.", "") would match 402"#] {
        assert!(wrapped.contains(words), "{wrapped}");
    }
    assert!(wrapped.len() < 400, "{wrapped}");
    assert!(message(prefixed("", &model.blocks)?).contains(r#"("", "blocks.") would match 400"#));
    assert!(message(prefixed("h.", &model.blocks)?).contains(r#"("h.", "blocks.")"#));
    let hostile = message(prefixed(&"\x1b[2J\n".repeat(999), &Linear::new(5, 5, Cpu)?)?);
    assert!(hostile.len() < 800 && !hostile.contains(['\x1b', '\n']), "{hostile}");
    assert!(!hostile.contains("would match"));
    Ok(())
}

#[test]
fn raw_tensors_of_any_dtype_are_read_and_written_again() -> Result<()> {
    let cases: [(Dtype, &[u8], DType, [f64; 2]); 9] = [
        (Dtype::BOOL, &[1, 0], DType::U8, [1.0, 0.0]),
        (Dtype::I8, &[0x80, 5], DType::I64, [-128.0, 5.0]),
        (Dtype::I16, &[0xfe, 0xff, 0, 1], DType::I64, [-2.0, 256.0]),
        (Dtype::U16, &[0xfe, 0xff, 0, 1], DType::I64, [65534.0, 256.0]),
        (Dtype::I32, &[0xff, 0xff, 0xff, 0xff, 7, 0, 0, 0], DType::I32, [-1.0, 7.0]),
        (Dtype::BF16, &[0x80, 0x3f, 0x80, 0xff], DType::BF16, [1.0, f64::NEG_INFINITY]),
        (Dtype::F8_E4M3, &[0x7e, 0x81], DType::F32, [448.0, -1.0 / 512.0]),
        (Dtype::F8_E5M2, &[0x7b, 0xbc], DType::F32, [57344.0, -1.0]),
        (Dtype::F8_E8M0, &[127, 130], DType::F32, [1.0, 8.0]),
    ];
    let view = |dtype, bytes| (format!("{dtype}"), TensorView::new(dtype, vec![2], bytes).unwrap());
    let views = cases.iter().map(|&(dtype, bytes, ..)| view(dtype, bytes));
    let unreadable = [view(Dtype::U64, &[0xff; 16]), view(Dtype::C64, &[0; 16])];
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("raw.safetensors");
    fs::write(&file, safetensors::serialize(views.chain(unreadable), None).unwrap())?;

    let mut weights = StateDict::open(&file)?;
    weights.insert("view", &ids(&[1, 2, 3, 4], &[2, 2], Cpu).t()?)?;
    weights.save(&file)?;
    let weights = StateDict::open(&file)?;
    assert_eq!(weights.names().len(), cases.len() + 3);
    for (stored, _, dtype, want) in cases {
        let got = weights.get(&stored.to_string())?;
        assert_eq!((got.dtype(), got.to_vec::<f64>()?), (dtype, want.to_vec()), "{stored}");
    }
    assert_eq!(weights.get("view")?.to_vec::<i64>()?, [1, 3, 2, 4]);
    assert_refused(weights.get("U64"), &["U64", "too large"]);
    assert_refused(weights.get("C64"), &["C64", "cannot be read"]);
    assert_refused(weights.get("absent"), &["absent", "BF16"]);
    Ok(())
}

#[test]
fn files_of_other_formats_are_called_what_they_are_wherever_weights_are_opened() -> Result<()> {
    let zip = |entry: &str| [b"PK\x03\x04", &[0; 26][..], entry.as_bytes()].concat();
    let cases = [
        (zip("model/data.pkl"), ["a PyTorch file", "torch.load"]),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20".to_vec(), ["a pickle", "torch.load"]),
        (zip("weight.npy"), ["npz", "numpy.load"]),
        (b"GGUF\x03\0\0\0\0\0".to_vec(), ["GGUF", "gguf_file"]),
        (b"\x89HDF\r\n\x1a\n\0\0".to_vec(), ["HDF5", "h5py"]),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), ["Git LFS", "git lfs pull"]),
        (b"\n<!DOCTYPE html>".to_vec(), ["web page", "download"]),
        (Vec::new(), ["empty", "again"]),
    ];
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("model.pt");
    let model = Linear::new(2, 2, Cpu)?;
    let config = Config::Gpt(halfstep::models::GptConfig::new(4, 4, 1, 1, 4));
    for (bytes, words) in cases {
        fs::write(&file, bytes)?;
        assert_refused(model.load_weights(&file), &words);
        assert_refused(model.load_weights(&folder), &["a folder", "model.pt", words[0]]);
        assert_refused(Config::read(&file), &words);
        assert_refused(config.load(&folder, Cpu), &words);
        assert_refused(halfstep::lab::round_file(&file, "bf16".parse()?, None, Cpu), &words);
    }
    // A header of 640 bytes begins as a pickle does.
    fs::write(&file, b"\x80\x02\0\0\0\0\0\0{\"weight\":")?;
    assert_refused(model.load_weights(&file), &["cut short"]);
    model.save_weights(folder.path().join("good.safetensors"))?;
    assert_refused(model.load_weights(&folder), &["a folder", "good.safetensors"]);
    Ok(())
}
