//! `plan --ranks` for models that do not fit the machine.

use serde_json::json;

use super::*;

const PLAN: &str = "plan --device cpu --bandwidth 100GB/s --latency 0";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn fits(report: &Value) -> Vec<bool> {
    report["strategies"].as_array().unwrap().iter().map(|x| x["fits"] == true).collect()
}

#[test]
fn a_config_of_70_billion_parameters_is_planned_without_weights() {
    let place = Place::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "max_position_embeddings": 4096, "tie_word_embeddings": false,
    });
    std::fs::create_dir(place.path("llama")).unwrap();
    place.write("llama/config.json", config.to_string());
    let plan = format!("{PLAN} --from llama --batch 1 --context 512 --memory 78GiB --tflops 400");
    let report = place.json(&format!("{plan} --ranks 32"));
    assert_eq!(report["parameters"], 68_976_648_192u64);
    assert_eq!(fits(&report), [false, false, true]);
    let parameters = number(&report["parameters"]);
    let sharded = &report["strategies"][2];
    assert_eq!(sharded["recomputes"], false);
    // A rank has its share of the weights, the gradients and two moments.
    assert!(number(&sharded["needed_bytes"]) > 16.0 * parameters / 32.0);
    // It sends its share of the BF16 weights twice, and of the FP32 gradients once, to each other rank.
    let sent = (2.0 + 2.0 + 4.0) * parameters * 31.0 / 32.0;
    approx::assert_relative_eq!(number(&sharded["sent_bytes"]), sent, max_relative = 1e-9);
    approx::assert_relative_eq!(
        number(&sharded["communication_ms"]),
        sent / 1e8,
        max_relative = 1e-9
    );
    // A step takes six FLOPs for each parameter and token, and attention adds a few percent.
    let compute_ms = number(&sharded["step_ms"]) - number(&sharded["exposed_ms"]);
    approx::assert_relative_eq!(compute_ms, 6.0 * parameters * 512.0 / 4e11, max_relative = 0.05);

    assert_eq!(fits(&place.json(&format!("{plan} --ranks 8"))), [false; 3]);
    assert_eq!(fits(&place.json(&format!("{plan} --ranks 8 --lora 8"))), [false, false, true]);
}

#[test]
fn the_verdicts_follow_the_size_of_the_cards() {
    let place = Place::new();
    let plan = format!("{PLAN} --layers 8 --width 64 --batch 1 --context 32 --ranks 8 --tflops 1");
    let roomy = place.json(&plan);
    assert_eq!(fits(&roomy), [true; 3]);
    let needed = |index: usize| roomy["strategies"][index]["needed_bytes"].as_u64().unwrap();
    assert_eq!(fits(&place.json(&format!("{plan} --memory {}", needed(1)))), [false, true, true]);
    let tight = format!("{plan} --memory {}", needed(2) - 1);
    let report = place.json(&tight);
    assert_eq!(fits(&report), [false, false, true]);
    assert!(
        number(&report["strategies"][2]["step_ms"]) > number(&roomy["strategies"][2]["step_ms"])
    );
    let table = String::from_utf8(place.run(&tight).1.stdout).unwrap();
    assert!(
        table.contains("not a measurement") && table.contains("with --recompute all"),
        "{table}"
    );

    let refused = place.json(&format!("{plan} --precision fp32+moments=fp16-scaled"));
    assert_eq!(fits(&refused), [true, false, false]);
    assert!(refused["strategies"][1]["refusal"].as_str().unwrap().contains("cannot be sharded"));
    let priced = &place.json(&format!("{plan} --price 450"))["strategies"][2];
    approx::assert_relative_eq!(number(&priced["cost"]), number(&priced["total_s"]));
    place.refuses(&format!("{plan} --tflops 0"), &["--tflops", "above 0"]);
    place.refuses(&format!("{plan} --tflops 1e-320"), &["--tflops", "from 1e-6"]);
    place.refuses(&format!("{plan} --latency 1e308"), &["--latency", "at most"]);
    place.refuses(&format!("{plan} --width 16777216 --heads 1"), &["too large"]);
}

#[test]
fn without_a_speed_a_model_too_large_to_run_takes_this_devices_peak_rates() {
    let sizes = "--layers 4 --width 131072 --heads 1024 --batch 1 --context 8";
    let report = Place::new().json(&format!("{PLAN} {sizes} --ranks 2"));
    assert!(report["projected_from"].as_str().unwrap().contains("peak rates of cpu"));
    assert!(report.get("step_ms").is_none() && number(&report["projection"][0]["step_ms"]) > 0.0);
}
