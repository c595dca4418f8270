//! Revisions on the hub, and the repositories that hold more or less than the usual files.

use serde_json::json;

use super::*;

#[test]
fn a_branch_a_tag_or_a_commit_is_fetched_and_cached_as_python_caches_it() {
    let scene = Scene::new();
    scene.fetch("");
    let refs = scene.place.path(CACHED).join("refs");
    let hash = "4".repeat(40);
    for (revision, sent, digit) in
        [("v1.0", "v1.0", "2"), ("refs/pr/1", "refs%2Fpr%2F1", "3"), (&hash, &hash, "4")]
    {
        // Each commit has other weights.
        let run = scene.place.train(&format!("--seed {digit}"));
        scene.place.write("served/micro/model.safetensors", run.read("model/model.safetensors"));
        scene.hub.move_main(&digit.repeat(40));
        scene.hub.requests();
        let want = scene.place.run(&format!("{EVAL} served/micro")).1.stdout;
        let line = scene.line("", &format!("micro@{revision}"));
        assert_eq!(scene.place.run(&line).1.stdout, want);
        assert_eq!(
            scene.hub.requests()[0].path,
            format!("/someone/micro/resolve/{sent}/config.json")
        );
        assert_eq!(scene.place.run(&line).1.stdout, want);
        assert!(scene.hub.requests().is_empty());
        let noted = fs::read_to_string(refs.join(revision)).ok();
        assert_eq!(noted, (revision != hash).then(|| digit.repeat(40)));
    }
    assert_eq!(fs::read_to_string(refs.join("main")).unwrap(), "1".repeat(40));

    scene
        .hub
        .spoil(|_, reply| *reply = Reply::new(404, "").with("X-Error-Code", "RevisionNotFound"));
    scene.place.refuses(&scene.line("", "micro@v9"), &["no such branch, tag or commit"]);
    scene.hub.requests();
    for revision in ["", "../main", "a//b"] {
        scene
            .place
            .refuses(&scene.line("", &format!("micro@{revision}")), &["no such model folder"]);
    }
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn an_adapter_on_the_hub_brings_its_base_at_the_revision_that_it_was_trained_on() {
    let scene = Scene::new();
    let train =
        "train --device cpu --data text.txt --lora 2 --steps 2 --precision fp32 --out tuned --from";
    scene.place.run(&scene.line("", "micro@v1").replace(EVAL, train));
    fs::rename(scene.place.path("tuned/adapter"), scene.place.path("served/lora")).unwrap();
    let config = fs::read(scene.place.path("served/lora/adapter_config.json")).unwrap();
    let config: Value = serde_json::from_slice(&config).unwrap();
    assert!(config["base_model_name_or_path"] == "someone/micro" && config["revision"] == "v1");

    scene.empty_cache();
    scene.hub.requests();
    let want = scene.place.run(&format!("{EVAL} tuned/model")).1.stdout;
    assert_eq!(scene.place.run(&scene.line("", "lora")).1.stdout, want);
    assert!(scene.hub.requests().iter().any(|x| x.path.contains("/micro/resolve/v1/")));
    assert_eq!(scene.place.run(&scene.line("", "lora")).1.stdout, want);
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn the_file_that_transformers_weights_names_is_fetched() {
    let scene = Scene::new();
    let served = |name: &str| scene.place.path("served/micro").join(name);
    fs::rename(served("model.safetensors"), served("own.safetensors")).unwrap();
    let key = json!({ "transformers_weights": "own.safetensors" });
    scene.place.change_keys("served/micro/config.json", &key);
    scene.fetch("");
    assert!(scene.cached("snapshots", "own.safetensors").is_file());
}

#[test]
fn a_projection_onto_other_cards_downloads_no_weights() {
    let scene = Scene::new();
    let plan = "plan --device cpu --ranks 2 --bandwidth 1GB/s --tflops 1 --data text.txt --from";
    scene.place.run(&scene.line("", "micro").replace(EVAL, plan));
    let requests = scene.hub.requests();
    assert!(requests.iter().any(|x| x.path.ends_with("config.json")));
    assert!(!requests.iter().any(|x| x.path.contains("safetensors")));
}
