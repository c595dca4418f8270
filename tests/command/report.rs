//! `halfstep report`, and what the reports and summaries of the other commands state.

use std::fs;

use super::*;

fn page(place: &Place, name: &str) -> String {
    fs::read_to_string(place.path(name)).unwrap()
}

#[test]
fn train_says_whether_its_recipe_is_simulated() {
    let place = Place::new();
    for (recipe, is_simulated) in [("tf32", false), ("bf16", false), ("mxfp8", true)] {
        let run = place.train(&format!("--precision {recipe}"));
        let report = String::from_utf8(run.read("report.html")).unwrap();
        assert_eq!(run.summary()["simulated"], is_simulated);
        assert_eq!(said(&run.1).contains("is simulated"), is_simulated);
        assert_eq!(report.contains(&format!("{recipe}, simulated")), is_simulated);
        for words in [">text.txt<", "tokens with the checksum", ">gpt2<", "AdamW", ">0.001<"] {
            assert!(report.contains(words), "{words}");
        }
    }
    let line = format!("compare --precisions fp32,nvfp4 --data text.txt --device cpu {MICRO}");
    let summary = place.run(&line).summary();
    let said =
        [&summary, &summary["variants"][0], &summary["variants"][1]].map(|x| &x["simulated"]);
    assert_eq!(said, [true, false, true]);
}

#[test]
fn a_redrawn_report_is_the_one_that_was_written_and_changes_nothing() {
    let place = Place::new();
    let flags = format!("--data text.txt --device cpu {MICRO} --watch 2");
    place.run(&format!("train {flags} --precision e4m3 --out one"));
    place.run(&format!("compare {flags} --precisions fp32,e4m3 --seeds 2 --out all"));
    for (name, out) in [("one", "reports/0001"), ("all", "reports/0002")] {
        let before = contents(&place.path(name));
        let output = place.run(&format!("report {name}")).1;
        assert!(said(&output).contains(out));
        assert!(
            page(&place, &format!("{out}/report.html"))
                == page(&place, &format!("{name}/report.html"))
        );
        assert!(page(&place, &format!("{out}/figures/loss.svg")).starts_with("<svg xmlns="));
        place.refuses(&format!("report {name} --out {name}"), &["already holds report.html"]);
        place.refuses(&format!("report {name} --out {name}/report.html"), &["already exists"]);
        assert!(contents(&place.path(name)) == before);
    }
    assert_eq!(page(&place, "reports/0002/runs.csv").lines().count(), 5);
    place.run("report one --out one.html --title Mine");
    assert!(page(&place, "one.html").contains("<h1>Mine</h1>"));
}

#[test]
fn separate_runs_join_into_the_table_that_compare_gives() {
    let place = Place::new();
    let flags = format!("--data text.txt --device cpu {MICRO}");
    let want = place.json(&format!("compare {flags} --precisions fp32,fp16 --seeds 2 --out all"));
    place.run(&format!("compare {flags} --precisions fp32,fp16 --out first"));
    place.run(&format!("train {flags} --precision fp32 --seed 2 --watch 1 --out exact"));
    // The same text under another name is the same data.
    place.write("copy.txt", TEXT.repeat(40));
    place.train("--data copy.txt --precision fp16 --seed 2 --recompute all --out half");
    let got = place.json("report first half exact");
    assert!(got["notes"].is_null(), "{got}");
    for key in ["name", "loss", "from_fp32", "from_fp32_range", "seed_spread"] {
        assert_eq!(got["variants"][1][key], want["variants"][1][key], "{key}");
    }
    // This folder holds both sweeps and both runs, so each of the four runs is there twice.
    let whole = place.json("report .");
    assert_eq!(whole["variants"][1]["from_fp32"], want["variants"][1]["from_fp32"]);
    assert_eq!(whole["notes"].as_array().unwrap().len(), 4);
}

#[test]
fn runs_of_other_data_models_or_lengths_are_drawn_but_not_paired() {
    let place = Place::new();
    place.train("--precision fp32 --out exact");
    for (i, (flags, cause)) in [
        ("--width 32", "width (32 against 16)"),
        ("--steps 4", "steps (4 against 3)"),
        ("", "checksum"),
    ]
    .into_iter()
    .enumerate()
    {
        if flags.is_empty() {
            place.write("text.txt", TEXT.repeat(41));
        }
        place.train(&format!("{flags} --out other-{i}"));
        let output = place.run(&format!("report exact other-{i} --json --out {i}")).1;
        let table: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            table["variants"][1]["loss"].is_f64() && table["variants"][1]["from_fp32"].is_null()
        );
        let report = page(&place, &format!("{i}/report.html"));
        assert!(said(&output).contains(cause) && report.contains(cause), "{}", said(&output));
        assert!(!report.contains("Difference from FP32"));
    }
}

#[test]
fn the_finished_runs_of_an_older_release_are_read_and_its_others_are_named() {
    let place = Place::new();
    for (path, bytes) in
        contents(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/runs-9aa2a29"))
    {
        let copy = place.path(path.to_str().unwrap().split_once("runs-9aa2a29/").unwrap().1);
        fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::write(copy, bytes)).unwrap();
    }
    place.refuses("report base json", &["json: the run has not finished", "after step 5"]);
    place.refuses("report sweep", &["lr=0.02: the run has not finished"]);
    fs::remove_dir_all(place.path("sweep/lr=0.02")).unwrap();
    let table = place.json("report base sweep --out both");
    let losses = [0, 1].map(|i| table["variants"][i]["loss"].as_f64().unwrap());
    assert_eq!(losses, [3.357438932765614, 2.595635927640475]);
    let report = page(&place, "both/report.html");
    assert!(
        ["records.jsonl", "text.txt", "base/model", "lr=0.01"].iter().all(|x| report.contains(x))
    );
}

#[test]
fn a_diverged_run_is_reported_and_a_wrong_folder_is_refused() {
    let place = Place::new();
    let line =
        format!("train {MICRO} --data text.txt --device cpu --precision fp16 --lr 3000 --steps 80");
    place.fails(&line, "dead");
    place.run("report dead --out dead.html");
    assert!(page(&place, "dead.html").contains("failed after"));

    place.train("--out good");
    fs::create_dir(place.path("theirs")).unwrap();
    place.write("theirs/metrics.jsonl", "{\"epoch\": 1}\n");
    place.write("theirs/summary.json", "{\"accuracy\": 0.9}");
    for (folder, cause) in [
        ("nowhere", "nowhere: "),
        ("text.txt", "text.txt: it is a file"),
        ("good/model", "good/model: it holds no run"),
        ("theirs", "theirs/summary.json: it is damaged, or not halfstep's"),
    ] {
        place.refuses(&format!("report good {folder}"), &[cause]);
    }
    assert!(!place.path("reports").exists());
}
