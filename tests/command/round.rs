//! `halfstep round`, and the published recipes in `train`.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::*;

impl Place {
    fn write_tensors(&self, name: &str, tensors: &[(&str, Dtype, &[usize], &[u8])]) {
        let view = |&(name, dtype, shape, bytes): &(_, _, &[usize], _)| {
            (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
        };
        self.write(name, safetensors::serialize(tensors.iter().map(view), None).unwrap());
    }

    /// The dtype and the bytes of a tensor in a file.
    fn tensor_in(&self, file: &str, name: &str) -> (Dtype, Vec<u8>) {
        let bytes = std::fs::read(self.path(file)).unwrap();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        (tensor.dtype(), tensor.data().into())
    }
}

fn floats(values: &[f32]) -> (Dtype, Vec<u8>) {
    (Dtype::F32, bytemuck::cast_slice(values).into())
}

#[test]
fn it_rounds_every_kind_of_float_and_copies_the_rest() {
    let place = Place::new();
    place.write_tensors(
        "in.safetensors",
        &[
            ("rows", Dtype::F32, &[2, 2], bytemuck::cast_slice(&[6f32, 2.4, 0.1, 96.0])),
            ("half", Dtype::BF16, &[], &half::bf16::from_f32(-1.5).to_le_bytes()),
            ("e4m3", Dtype::F8_E4M3, &[2, 1], &[0x01, 0xfc]),
            ("e5m2", Dtype::F8_E5M2, &[1], &[0x3e]),
            ("empty", Dtype::F16, &[0, 4], &[]),
            ("mask\u{1b}[2J", Dtype::BOOL, &[3], &[1, 0, 1]),
        ],
    );
    for device in devices() {
        let line = format!("round in.safetensors --format MXFP4 --device {device}");
        let printed = place.run(&format!("{line} --out out.safetensors")).1.stdout;
        assert!(!printed.contains(&0x1b) && String::from_utf8_lossy(&printed).contains("0.429%"));
        let out = |name| place.tensor_in("out.safetensors", name);
        assert_eq!(out("rows"), floats(&[6.0, 2.0, 0.0, 96.0]));
        assert_eq!(out("half"), floats(&[-1.5]));
        assert_eq!(out("e4m3"), floats(&[1.0 / 512.0, -384.0]));
        assert_eq!(out("e5m2"), floats(&[1.5]));
        assert_eq!(out("empty"), floats(&[]));
        assert_eq!(out("mask\u{1b}[2J"), (Dtype::BOOL, vec![1, 0, 1]));
        let report = place.json(&line);
        assert_eq!(report["tensors"][5]["flushed"], 1);
        assert_eq!(report["tensors"][4]["error"], Value::Null);
    }
}

#[test]
fn it_names_the_cause_of_a_refusal_and_spares_the_files() {
    let place = Place::new();
    place.write_tensors("in.safetensors", &[("x", Dtype::F32, &[1], &[0, 0, 1, 63])]);
    let before = contents(&place.path(""));
    let round = "round --device cpu --format";
    place.refuses(&format!("{round} mxfp5 in.safetensors"), &["mxfp5", "nvfp4"]);
    place.refuses(
        &format!("{round} nvfp4 text.txt --out in.safetensors"),
        &["text.txt", "not safetensors"],
    );
    place.refuses(&format!("{round} nvfp4 ."), &["folder"]);
    place.refuses(&format!("{round} nvfp4 in.safetensors --out ./in.safetensors"), &["replace"]);
    place.refuses(&format!("{round} nvfp4 in.safetensors --out no/such"), &["no/such"]);
    assert_eq!(contents(&place.path("")), before);
}

#[test]
fn a_recipe_with_state_resumes_and_is_watched_with_the_same_bits() {
    let place = Place::new();
    for (i, recipe) in ["fp8-delayed+amax-history=3", "nvfp4"].into_iter().enumerate() {
        for device in devices() {
            let flags = format!(
                "--precision {recipe} --device {device} --schedule constant --warmup 0 --sample 4"
            );
            let whole = place.train(&format!("{flags} --steps 5")).bits().1;
            assert!(
                place.train(&format!("{flags} --steps 5 --watch 2")).bits().1 == whole,
                "{recipe}"
            );
            let out = format!("{device}{i}");
            place.train(&format!("{flags} --steps 2 --checkpoint-every 2 --out {out}"));
            place.train(&format!("{flags} --steps 5 --checkpoint-every 2 --out {out} --resume"));
            let resumed = std::fs::read(place.path(&format!("{out}/model/model.safetensors")));
            assert!(resumed.unwrap() == whole, "{recipe} on {device}");
        }
    }
}

/// The cases were recorded with torchao, and are in the folder that `HALFSTEP_SHARED` names.
#[test]
#[ignore = "needs the recorded cases"]
fn every_recorded_case_matches_to_the_bit() {
    let place = Place::new();
    let folder = Path::new(&std::env::var_os("HALFSTEP_SHARED").unwrap()).join("reference/formats");
    let files = contents(&folder);
    assert!(!files.is_empty());
    for (path, text) in files {
        let cases: Vec<Value> = serde_json::from_slice(&text).unwrap();
        let numbers = |case: &Value, key: &str| {
            serde_json::from_value::<Vec<u32>>(case[key].clone()).unwrap()
        };
        let inputs = Vec::from_iter(cases.iter().enumerate().map(|(i, case)| {
            let shape =
                Vec::from_iter(numbers(case, "shape").into_iter().map(|size| size as usize));
            (i.to_string(), shape, numbers(case, "input"))
        }));
        let tensors = inputs
            .iter()
            .map(|(name, shape, bits)| (&**name, Dtype::F32, &**shape, bytemuck::cast_slice(bits)));
        place.write_tensors("in.safetensors", &Vec::from_iter(tensors));
        let format = cases[0]["format"].as_str().unwrap();
        for device in devices() {
            place.run(&format!(
                "round in.safetensors --format {format} --device {device} --out out"
            ));
            for (i, case) in cases.iter().enumerate() {
                let got = place.tensor_in("out", &i.to_string()).1;
                let is_same = got == bytemuck::cast_slice::<_, u8>(&numbers(case, "output"));
                assert!(is_same, "case {i} of {} on {device}", path.display());
            }
        }
        println!("{format}: {} cases match", cases.len());
    }
}
